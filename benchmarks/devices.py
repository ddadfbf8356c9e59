"""Measure what a split between CPU devices costs, and OpenCL beside stock dlight schedules.

python -m benchmarks.devices [MODEL ...]
"""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

import tvmsched as ts
from benchmarks.models import MODELS, Feed, add_arguments, chosen
from benchmarks.run import check, compared, compiler

_CUTS = 10


def _compare(path: Path, feed: Feed) -> None:
    compile_ = compiler(path, feed)
    whole = compile_()
    expected = whole(**feed)[0]

    # The cuts are evenly spaced among the nodes, so some fall inside what would be one kernel.
    names = list(whole.placement.pins)
    split = compile_(
        pin={x: f"cpu:{i * (_CUTS + 1) // len(names) % 2}" for i, x in enumerate(names)}
    )
    check(split(**feed)[0], expected)
    copies = sum(not step.nodes for step in split.placement)
    label = f"cut at {_CUTS} places ({copies} copies), over whole"
    print(
        f"  {label:44}",
        compared(functools.partial(split, **feed), functools.partial(whole, **feed), 15),
        flush=True,
    )

    if not ts.device("opencl").exist:
        print(f"  opencl:0 is absent: {ts.device('opencl').why_absent}")
        return
    from benchmarks import dlight

    ours = compile_(devices="opencl", fallback=None)
    check(ours(**feed)[0], expected)
    check((peer := dlight.compile_model(path, feed))(), expected)
    print(
        f"  {'OpenCL, over dlight':44}",
        compared(functools.partial(ours, **feed), peer, 3),
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, ["resnet50", "minilm"])
    options = parser.parse_args()
    print("The first time, the second, and the median ratio of first to second")
    for name, path in chosen(parser, options).items():
        print(name)
        _compare(path, MODELS[name].feed())


if __name__ == "__main__":
    main()
