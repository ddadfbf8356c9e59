"""Checks tvmsched's answers against ONNX Runtime's, and compares their speed.

python -m benchmarks.run [MODEL ...]
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

import tvmsched as ts
from benchmarks.models import MODELS, Feed, add_arguments, chosen
from tvmsched import cli

TOLERANCE = 1e-4
_TURN_SECONDS = 0.25
# Both runtimes keep threads spinning after a call, which would slow the other's turn.
_SETTLE_SECONDS = 0.15


def interleave(calls: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    """For each of `calls`, its median time in each round. They take turns, in alternating order."""
    medians: list[list[float]] = [[] for _ in calls]
    for number in range(rounds):
        for call, results in list(zip(calls, medians, strict=True))[:: (-1) ** number]:
            time.sleep(_SETTLE_SECONDS)
            call()
            times: list[float] = []
            while sum(times) < _TURN_SECONDS or len(times) < 3:
                began = time.perf_counter()
                call()
                times.append(time.perf_counter() - began)
            results.append(statistics.median(times))
    return medians


def compared(first: Callable[[], object], second: Callable[[], object], rounds: int) -> str:
    """The median time of each, and the median ratio of the first to the second."""
    a, b = interleave([first, second], rounds)
    times = " ".join(f"{statistics.median(each) * 1e3:8.1f} ms" for each in (a, b))
    return f"{times} {statistics.median(np.divide(a, b)):5.2f}"


def check(result: np.ndarray, expected: np.ndarray) -> None:
    np.testing.assert_allclose(result, expected, rtol=0, atol=TOLERANCE * abs(expected).max())


def error_of(results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest difference, relative to the largest of that output. Integers must be equal."""

    def one(a: np.ndarray, b: np.ndarray) -> float:
        if a.shape != b.shape or b.dtype.kind != "f":
            return 0 if np.array_equal(a, b) else np.inf
        return np.abs(a - b).max() / np.abs(b).max()

    return float(np.max(list(itertools.starmap(one, zip(results, expected, strict=True)))))


def session_for(path: Path, threads: int, optimised: bool = True) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    if not optimised:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])


def compiler(path: Path, feed: Feed) -> Callable[..., ts.Model]:
    return functools.partial(ts.compile, path, shapes={name: x.shape for name, x in feed.items()})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--threads", type=int, help="for both sides; default: every usable core")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    paths = chosen(parser, options)

    cli.main(["devices"])
    print(f"ONNX Runtime {onnxruntime.__version__}; the ratio is its time over ours\n")
    print(f"{'model':12} {'tvmsched':>11} {'ORT':>11} {'ratio':>6} {'quartiles':>10} {'error':>8}")
    ratios, errors = [], []
    for name, path in paths.items():
        feed = MODELS[name].feed()
        model = compiler(path, feed)(threads=options.threads)
        session = session_for(path, model.threads)
        calls = functools.partial(model, **feed), functools.partial(session.run, None, feed)
        errors.append(error_of(calls[0](), calls[1]()))
        ours, theirs = interleave(calls, options.rounds)
        low, ratio, high = np.percentile(np.divide(theirs, ours), (25, 50, 75))
        ratios.append(ratio)
        times = (f"{statistics.median(each) * 1e3:8.1f} ms" for each in (ours, theirs))
        figures = f"{ratio:6.2f}  {low:.2f}-{high:.2f} {errors[-1]:8.1e}"
        print(f"{name:12}", *times, figures, flush=True)
    print(f"{'geometric mean':36} {statistics.geometric_mean(ratios):6.2f}")
    if not all(error <= TOLERANCE for error in errors):
        print(f"an error is over {TOLERANCE} of the largest output", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
