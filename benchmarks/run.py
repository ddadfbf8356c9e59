"""Check tvmsched's answers against ONNX Runtime's, and its speed against that and OpenVINO.

python -m benchmarks.run [MODEL ...]
"""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import importlib.util
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

import tvmsched as ts
from benchmarks import peers
from benchmarks.models import FOLDER, MODELS, QUANTISED, Feed, add_arguments, chosen
from tvmsched import cli
from tvmsched.runtime.devices.cpu import UNOPTIMISED_RUNS
from tvmsched.runtime.host import cpu

TOLERANCE = 1e-4
# Once one rounding differs, any two runs of a quantised model end about as far apart. So our error
# is held to this much of that between ONNX Runtime's optimised and plain modes.
_AS_CLOSE = 1.2
_TURN_SECONDS = 0.25
# The runtimes keep threads spinning after a call, which would slow the next one's turn.
_SETTLE_SECONDS = 0.15


def interleave(calls: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    """Return each call's median time in each round. The calls take turns, in alternating order."""
    medians: list[list[float]] = [[] for _ in calls]
    for call in [*calls] * UNOPTIMISED_RUNS:  # the next call waits for optimised code
        call()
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
    """Describe the median time of each call, and the median ratio of the first to the second."""
    a, b = interleave([first, second], rounds)
    times = " ".join(f"{statistics.median(each) * 1e3:8.1f} ms" for each in (a, b))
    return f"{times} {statistics.median(np.divide(a, b)):5.2f}"


def check(result: np.ndarray, expected: np.ndarray) -> None:
    np.testing.assert_allclose(result, expected, rtol=0, atol=TOLERANCE * abs(expected).max())


def error_of(results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Return the largest difference, relative to its output's scale. Integers must be equal."""

    def one(a: np.ndarray, b: np.ndarray) -> float:
        if a.shape != b.shape or b.dtype.kind != "f":
            return 0 if np.array_equal(a, b) else np.inf
        return np.abs(a - b).max() / np.abs(b).max()

    return float(np.max(list(itertools.starmap(one, zip(results, expected, strict=True)))))


def compiler(path: Path, feed: Feed) -> Callable[..., ts.Model]:
    return functools.partial(ts.compile, path, shapes={name: x.shape for name, x in feed.items()})


def run_parts(about: str | None, parts: Mapping[str, Callable[[Path], None]]) -> None:
    """Run those of a benchmark's parts that the command line names, given the models' folder."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where to keep the models")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no part {min(unknown)!r}: choose from {', '.join(parts)}")
    for name in options.parts or parts:
        parts[name](options.folder)


def _quantised_errors(model: ts.Model, path: Path, feed: Feed) -> tuple[float, float]:
    """Return our error from the nearer of ONNX Runtime's two modes, and how much is allowed.

    A quantised model magnifies each rounding, so these are root mean squares over several inputs.
    """
    rng, modes = np.random.default_rng(0), [peers.session_for(path, 1, x) for x in (True, False)]
    feeds = [
        {k: rng.standard_normal(x.shape, np.float32) for k, x in feed.items()} for _ in range(16)
    ]
    ours = np.array([model(**each)[0] for each in feeds])
    first, second = (np.array([x.run(None, each)[0] for each in feeds]) for x in modes)
    pairs = (ours, first), (ours, second), (first, second)
    *errors, own = (float(np.linalg.norm(a - b) / np.linalg.norm(second)) for a, b in pairs)
    return min(errors), _AS_CLOSE * own


def _print_kernels(model: ts.Model, feed: Feed, peak: float) -> None:
    for step in model.profile(**feed):
        figures = f"{step.seconds * 1e3:8.3f} ms {step.gflops / peak:5.0%} of the peak"
        name = step.nodes[-1] if step.nodes else "a copy"
        print(f"   {figures}  {name} ({', '.join(step.operators)})"[:140])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--threads", type=int, help="for all three; default: every usable core")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--avx2", action="store_true", help="hold tvmsched and OpenVINO to it")
    parser.add_argument("--dynamic", action="store_true", help="leave our shapes symbolic")
    parser.add_argument("--bfloat16", action="store_true", help="let us and OpenVINO round to it")
    parser.add_argument("--kernels", action="store_true", help="show each one's share of the peak")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if importlib.util.find_spec("openvino") is None:
        parser.error("openvino is missing: pip install --no-deps openvino")
    if options.avx2:
        os.environ |= {"TVMSCHED_CPU_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    paths, threads = chosen(parser, options), cpu.thread_count(options.threads)

    cli.main(["devices"])
    peak = peers.peak_gflops(threads)
    print(*(f"{x} {importlib.metadata.version(x)}" for x in ("onnxruntime", "openvino")), sep=", ")
    print(f"The peak is {peak:.0f} GFLOP/s. The ratio is the faster peer's time over ours.\n")
    names = (f"{name:>11}" for name in ("tvmsched", "ORT", "OpenVINO"))
    print(f"{'model':16}", *names, f"{'ratio':>6} {'quartiles':>10} {'error':>8} {'allowed':>8}")
    ratios, wrong = [], []
    for name, path in paths.items():
        feed = MODELS[name].feed(options.batch)
        compile_ = functools.partial(ts.compile, path) if options.dynamic else compiler(path, feed)
        model = compile_(threads=threads, precision="bfloat16" if options.bfloat16 else None)
        others = [
            peers.onnx_runtime(path, feed, threads),
            peers.open_vino(path, feed, threads, "bf16" if options.bfloat16 else "f32"),
        ]
        error, allowed = error_of(model(**feed), others[0]()), TOLERANCE
        if options.bfloat16:
            allowed = 2 * error_of(others[1](), others[0]())
        elif name in QUANTISED:
            error, allowed = _quantised_errors(model, path, feed)
        wrong += [name] * (not error <= allowed)
        ours, *theirs = interleave([functools.partial(model, **feed), *others], options.rounds)
        faster = min(theirs, key=statistics.median)
        low, ratio, high = np.percentile(np.divide(faster, ours), (25, 50, 75))
        ratios.append(ratio)
        times = (f"{statistics.median(each) * 1e3:8.1f} ms" for each in (ours, *theirs))
        figures = f"{ratio:6.2f}  {low:.2f}-{high:.2f} {error:8.1e} {allowed:8.1e}"
        print(f"{name:16}", *times, figures, flush=True)
        if options.kernels:
            _print_kernels(model, feed, peak)
    print(f"{'geometric mean':52} {statistics.geometric_mean(ratios):6.2f}")
    if wrong:
        print(f"too far from ONNX Runtime: {', '.join(wrong)}", file=sys.stderr)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
