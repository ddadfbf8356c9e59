"""Measure the time to a model's first answer, and its memory, each in a new process. For Linux.

python -m benchmarks.startup [MODEL ...]
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.models import MODELS, add_arguments, chosen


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
    figures = [time.perf_counter() - began, resident_megabytes() - before]
    for _ in range(calls):
        model(**feed)
    print(json.dumps([*figures, resident_megabytes() - before]))
    if not save_as.exists():
        model.save(save_as)


def _in_new_process(name: str, path: Path, calls: int, folder: str) -> list[float]:
    call = f"_measure({name!r}, Path({str(path)!r}), {calls}, Path({folder!r}, 'model.tvms'))"
    command = [sys.executable, "-c", f"from benchmarks.startup import _measure, Path; {call}"]
    environment = os.environ | {"TVMSCHED_CACHE_DIR": folder}
    return list(json.loads(subprocess.check_output(command, env=environment)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--calls", type=int, default=1000)
    options = parser.parse_args()
    paths = chosen(parser, options)
    print(f"{'':12} {'seconds to the first answer':^26} {'MB':^34}")
    columns = "cold", "cached", "saved", "file", "loaded", f"{options.calls} calls"
    print(f"{'model':12}", *(f"{name:>{8 if i < 3 else 10}}" for i, name in enumerate(columns)))
    for name, path in paths.items():
        with tempfile.TemporaryDirectory() as folder:
            cold, cached = (_in_new_process(name, path, 0, folder)[0] for _ in range(2))
            saved, *memory = _in_new_process(
                name, Path(folder, "model.tvms"), options.calls, folder
            )
        sizes = (f"{size:10.1f}" for size in (path.stat().st_size / 1e6, *memory))
        print(f"{name:12} {cold:8.2f} {cached:8.2f} {saved:8.2f}", *sizes, flush=True)


if __name__ == "__main__":
    main()
