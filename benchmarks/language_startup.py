"""Measure a language model's time to its first token, and its peak memory. For Linux.

Each is taken in a new process: with an empty cache, and then again.

python -m benchmarks.language_startup MODEL [MODEL ...]
"""

from __future__ import annotations

import argparse
import importlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def _megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def _measure(name: str, how: str, launched: float) -> None:
    from tvmsched import llm

    for module in ("tokenizers", "jinja2.sandbox", *["tvm.relax"] * (how == "cold")):
        importlib.import_module(module)
    imports, lm = _megabytes("VmRSS"), llm.load(name, weights="int4")
    weights = sum(lm.memory.values()) / 1e6
    next(reply := lm.generate("Why is the sky blue?", max_tokens=64))
    seconds = time.time() - launched
    list(reply)
    figures = seconds, imports, weights, _megabytes("VmHWM") - imports
    print(f"{how:6}", *(f"{x:9.1f}" for x in figures), f"{figures[3] / weights:9.2f}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    columns = "seconds", "imports", "weights", "peak more", "ratio"
    print(f"{'':6}", *(f"{x:>9}" for x in columns), flush=True)
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            for how in ("cold", "warm"):
                given = name, how, time.time()
                call = f"from benchmarks.language_startup import _measure; _measure{given!r}"
                environment = os.environ | {"TVMSCHED_CACHE_DIR": folder}
                subprocess.run([sys.executable, "-c", call], env=environment, check=True)


if __name__ == "__main__":
    main()
