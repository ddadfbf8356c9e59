"""Measure the time to a model's first answer beside OpenVINO's, and its memory. For Linux.

Each is taken in a new process, and each time is the least of a few rounds of turns. "Steady" is
when a cold start has its optimised code.

python -m benchmarks.startup [MODEL ...]
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.models import DEPLOYED, HEADLINE, MODELS, add_arguments, chosen


def resident_megabytes() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def _measure(name: str, path: Path, calls: int, save_as: Path) -> None:
    feed = MODELS[name].feed()
    shapes = {name: x.shape for name, x in feed.items()}
    before, began = resident_megabytes(), time.perf_counter()
    import tvmsched as ts

    model = ts.load(path) if path.suffix == ".tvms" else ts.compile(path, shapes=shapes)
    model(**feed)
    first = time.perf_counter() - began
    model.wait()
    figures = [first, time.perf_counter() - began, resident_megabytes() - before]
    for _ in range(calls):
        model(**feed)
    print(json.dumps([*figures, resident_megabytes() - before]))
    if not save_as.exists():
        model.save(save_as)


def _measure_peer(name: str, path: Path, *_: object) -> None:
    feed, began = MODELS[name].feed(), time.perf_counter()
    import openvino

    model = (core := openvino.Core()).read_model(path)
    model.reshape({name: list(x.shape) for name, x in feed.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    core.compile_model(model, "CPU", settings).create_infer_request().infer(feed)
    print(json.dumps([time.perf_counter() - began]))


def _in_new_process(
    name: str, path: Path, calls: int, folder: str, how: str = "_measure"
) -> list[float]:
    call = f"{how}({name!r}, Path({str(path)!r}), {calls}, Path({folder!r}, 'model.tvms'))"
    command = [sys.executable, "-c", f"from benchmarks.startup import {how}, Path; {call}"]
    environment = os.environ | {"TVMSCHED_CACHE_DIR": folder}
    return list(json.loads(subprocess.check_output(command, env=environment)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, HEADLINE | DEPLOYED)
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    paths = chosen(parser, options)
    print(f"{'':14} {'seconds to the first answer':^53} {'MB':^33}")
    columns = "OpenVINO", "cold", "steady", "cached", "saved", "cold/OV"
    sizes = "file", "loaded", f"{options.calls} calls"
    print(f"{'model':14}", *(f"{x:>8}" for x in columns), *(f"{x:>10}" for x in sizes))
    ratios = []
    for name, path in paths.items():
        rounds = []
        for left in reversed(range(options.rounds)):
            with tempfile.TemporaryDirectory() as folder:
                (peer,) = _in_new_process(name, path, 0, folder, "_measure_peer")
                cold, cached = (_in_new_process(name, path, 0, folder) for _ in range(2))
                calls, file = 0 if left else options.calls, Path(folder, "model.tvms")
                saved, _, *memory = _in_new_process(name, file, calls, folder)
            rounds.append((peer, *cold[:2], cached[0], saved))
        times = list(map(min, zip(*rounds, strict=True)))
        ratios.append(times[1] / times[0])
        megabytes = (f"{size:10.1f}" for size in (path.stat().st_size / 1e6, *memory))
        print(f"{name:14}", *(f"{x:8.2f}" for x in (*times, ratios[-1])), *megabytes, flush=True)
    print(f"{'geometric mean':59} {statistics.geometric_mean(ratios):8.2f}")


if __name__ == "__main__":
    main()
