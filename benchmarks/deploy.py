"""Measure the ways to deploy: in the place of ONNX Runtime, from C, and on a remote device.

python -m benchmarks.deploy [call] [clients] [library] [remote]
"""

from __future__ import annotations

import functools
import importlib.metadata
import json
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime

import tvmsched as ts
from benchmarks import exports
from benchmarks.models import MODELS
from benchmarks.run import check, compared, interleave, run_parts
from tvmsched import ort

_TINY = """<ir_version: 10, opset_import: ["": 18]>
g (float[n, 4] a, float[n, 4] b) => (float[n, 4] y, float[n, 4] z) { y = Add(a, b) z = Neg(y) }"""
_CLASSIFY = Path(__file__).parents[1] / "tutorials" / "classify.c"
_ROUNDS = 15


def _call(_: Path) -> None:
    """Time a model that does next to nothing, so that only the cost of a call is left."""
    data = onnx.parser.parse_model(_TINY).SerializeToString()
    feed = dict(zip("ab", np.ones((2, 1, 4), np.float32), strict=True))
    model, session = ts.compile(data), ort.InferenceSession(data)
    pairs = {
        "all outputs": (lambda: model(**feed), lambda: session.run(None, feed)),
        "one output": (lambda: model(**feed), lambda: session.run(["y"], feed)),
    }
    for name, calls in pairs.items():
        own, through = (statistics.median(x) * 1e6 for x in interleave(calls, 5))
        print(f"{name}: {own:.1f} µs by ts.compile, and {through:.1f} µs by tvmsched.ort")


def _clients(_: Path) -> None:
    """Time RapidOCR on a page of ten lines, and Silero VAD's model on a second of sound."""
    import cv2
    import rapidocr.inference_engine.onnxruntime.main as sessions
    from rapidocr import RapidOCR

    page = np.full((736, 960, 3), 255, np.uint8)
    for row in range(1, 11):
        line = f"Line {row}: the quick brown fox"
        cv2.putText(page, line, (30, 68 * row), cv2.FONT_HERSHEY_DUPLEX, 1.3, (0, 0, 0), 2)
    wheel = importlib.metadata.distribution("silero-vad")
    path = str(wheel.locate_file("silero_vad/data/silero_vad.onnx"))
    frames = np.random.default_rng(0).standard_normal((32, 1, 576), np.float32) / 10

    def listen(session: Any) -> np.ndarray:
        state, rate = np.zeros((2, 1, 128), np.float32), np.array(16000)
        for frame in frames:
            _, state = session.run(None, {"input": frame, "state": state, "sr": rate})
        return state

    readers, listeners = [], []
    for module in (onnxruntime, ort):
        for name in ("InferenceSession", "SessionOptions", "GraphOptimizationLevel"):
            setattr(sessions, name, getattr(module, name))
        readers.append(functools.partial(RapidOCR(params={"Global.log_level": "error"}), page))
        readers[-1]()  # it opens its sessions when they are first used
        (options := module.SessionOptions()).intra_op_num_threads = 1  # as Silero sets it
        listeners.append(functools.partial(listen, module.InferenceSession(path, options)))
    np.testing.assert_equal(readers[1]().txts, readers[0]().txts)
    check(listeners[1](), listeners[0]())
    print("RapidOCR on ONNX Runtime, and here:", compared(readers[0], readers[1], 7))
    print("Silero VAD likewise:", compared(listeners[0], listeners[1], _ROUNDS))


def _library(models: Path) -> None:
    """Time the tutorial's C program, in turns with the same model in Python."""
    model = ts.compile(exports.path_of("resnet50", models, MODELS["resnet50"].write))
    call = functools.partial(model, **MODELS["resnet50"].feed())
    with tempfile.TemporaryDirectory() as folder:
        model.export_library(library := Path(folder, "resnet50.so"))
        Path(folder, "image.ppm").write_bytes(b"P6 224 224 255\n" + np.random.bytes(3 * 224 * 224))
        subprocess.run(["cc", "-O2", "-I.", _CLASSIFY, "./resnet50.so"], cwd=folder, check=True)
        environment, rounds = {"LD_LIBRARY_PATH": folder}, []
        for _ in range(_ROUNDS):
            in_python = statistics.median(timeit.repeat(call, number=1, repeat=21)) * 1e3
            printed = subprocess.check_output(["./a.out", "image.ppm"], cwd=folder, env=environment)
            rounds.append((in_python, float(printed.splitlines()[-1].split()[0])))
        (ours, in_c), ratio = np.median(rounds, 0), statistics.median(b / a for a, b in rounds)
        figures = f"{in_c:.1f} ms from C, {ours:.1f} ms from Python, ratio {ratio:.2f}"
        print(f"ResNet-50 as a library of {library.stat().st_size / 1e6:.0f} MB: {figures}")


def _remote(_: Path) -> None:
    """Time copies to a server on loopback, and back into a new array."""
    command = [sys.executable, "-m", "tvmsched", "serve", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            device = json.loads(server.stdout.readline())["device"]
            for size in (64 << 10, 1 << 20, 64 << 20):
                there = ts.array(data := np.frombuffer(np.random.bytes(size), np.uint8), device)
                np.testing.assert_array_equal(there.numpy(), data)
                times = interleave([functools.partial(there.copyfrom, data), there.numpy], 5)
                up, down = (size / statistics.median(x) / 1e6 for x in times)
                print(f"{size >> 10:6,} KiB: {up:,.0f} MB/s there, and {down:,.0f} MB/s back")
        finally:
            server.terminate()


def main() -> None:
    parts = {"call": _call, "clients": _clients, "library": _library, "remote": _remote}
    run_parts(__doc__, parts)


if __name__ == "__main__":
    main()
