"""Score a data set with Ray Data on a saved model, and carry on when a worker is killed.

python tutorials/score_with_ray.py

It needs `pip install "ray[data]"`, and starts a cluster on this machine. On a real one, every node
needs the same release of tvmsched, and the saved file at the same path.
"""

import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
import ray

import tvmsched as ts

ROWS, BATCH, WORKERS = 20_000, 512, 2
MODEL = """<ir_version: 10, opset_import: ["": 18]>
scorer (float[n, 64] x) => (float[n, 10] y) { product = MatMul(x, w)  y = Tanh(product) }"""
Batch = dict[str, np.ndarray]


class Scorer:
    """Ray makes one of these in each worker, and a new one if that worker dies."""

    def __init__(self, path: Path) -> None:
        # Ray gives the worker one core, but doesn't keep it from the others.
        self.model = ts.load(path, threads=1)
        self.mark = path.with_name("killed")

    def __call__(self, batch: Batch) -> Batch:
        if ROWS // 2 in batch["row"] and not self.mark.exists():  # only to show what happens
            self.mark.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        (scores,) = self.model(batch["features"])
        return {"row": batch["row"], "scores": scores}


def main() -> None:
    rng = np.random.default_rng(0)
    weights, features = (rng.standard_normal(x, np.float32) / 8 for x in ((64, 10), (ROWS, 64)))
    # The batch is dynamic, since Ray's last one is shorter than the rest.
    proto = onnx.parser.parse_model(MODEL)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    model = ts.compile(proto)

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(address="local", num_cpus=WORKERS + 1, include_dashboard=False)
    with tempfile.TemporaryDirectory() as folder:
        # The file holds the code, so workers compile nothing unless their CPU is another kind.
        model.save(path := Path(folder, "scorer.tvms"))
        rows = [{"row": row, "features": each} for row, each in enumerate(features)]
        scored = ray.data.from_items(rows, override_num_blocks=16).map_batches(
            Scorer,
            fn_constructor_args=(path,),
            batch_size=BATCH,
            num_cpus=1,
            compute=ray.data.ActorPoolStrategy(size=WORKERS),
        )
        results = list(scored.iter_batches(batch_size=None))
        killed = path.with_name("killed").read_text()
    ray.shutdown()

    order, scores = (np.concatenate([x[key] for x in results]) for key in ("row", "scores"))
    np.testing.assert_array_equal(np.sort(order), np.arange(ROWS))
    np.testing.assert_allclose(scores, np.tanh(features @ weights)[order], atol=1e-5)
    print(f"scored each of {ROWS:,} rows once, though the worker {killed} was killed")


if __name__ == "__main__":
    main()
