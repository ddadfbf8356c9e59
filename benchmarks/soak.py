"""Watch memory, threads and file handles over many calls and compiles, on Linux.

python -m benchmarks.soak [--calls 100000] [--compiles 200]
"""

from __future__ import annotations

import argparse
import gc
import os
import tempfile
from pathlib import Path

import numpy as np

import tvmsched as ts
from benchmarks.run import check
from benchmarks.startup import resident_megabytes
from tvmsched import eager, relay

_REPORTS = 10


def _network(width: int) -> tuple[ts.Model, np.ndarray, np.ndarray]:
    """Compile a network. Each width needs new code, and is enough work for several threads."""
    rng = np.random.default_rng(width)
    given, weights = rng.random((64, 128), np.float32), rng.random((width, 128), np.float32) / 64
    x = relay.var("x", shape=given.shape)
    model = ts.compile(relay.Function([x], relay.sum(relay.tanh(relay.nn.dense(x, weights)), 1)))
    return model, given, np.tanh(given @ weights.T).sum(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--compiles", type=int, default=200)
    options = parser.parse_args()
    calls, compiles = options.calls // _REPORTS, options.compiles // _REPORTS
    print(f"{'calls':>8} {'compiles':>8} {'MB':>8} {'threads':>8} {'handles':>8}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TVMSCHED_CACHE_DIR"] = folder
        kept, x, expected = _network(128)
        for report in range(1, _REPORTS + 1):
            for number in range(report * compiles, (report + 1) * compiles):
                model, given, due = _network(129 + number)
                model.save(path := Path(folder, "model.tvms"))
                check(ts.load(path)(given)[0], due)
            for _ in range(calls):
                (result,) = kept(x)
                doubled = eager.Tensor(result) * 2
            check(doubled.np(), 2 * expected)
            gc.collect()
            counts = (f"{len(os.listdir(f'/proc/self/{name}')):8}" for name in ("task", "fd"))
            print(f"{report * calls:8} {report * compiles:8} {resident_megabytes():8.1f}", *counts)


if __name__ == "__main__":
    main()
