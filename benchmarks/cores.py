"""Bound the speed-up on many cores from each launch's tasks and its time on one thread.

python -m benchmarks.cores [MODEL ...] [--cores 16 64]

It is a bound, not a measurement: it leaves out memory's bandwidth and the wait after each launch.
"""

from __future__ import annotations

import argparse
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

import tvmsched as ts
from benchmarks.models import MODELS, Feed, add_arguments, chosen
from benchmarks.run import check, compiler
from tvmsched import api

_ROUNDS = 3


def by_launches(model: ts.Model) -> tuple[ts.Model, list[int]]:
    """Return a model on one thread with a step for each launch, and the tasks of each."""
    (plan,) = model._specialiser.plans()
    steps = [replace(step, launches=[x]) for step in plan.steps for x in step.launches]
    alone = api.prepare(model._source, [replace(plan, steps=steps)], None, 1)
    return alone, [int(step.launches[0].tasks) for step in steps]


def _bounds(path: Path, feed: Feed, counts: list[int], *, verbose: bool) -> list[float]:
    """The time on one core is of code made for one, so that finer tasks pay for what they cost."""
    made = [by_launches(compiler(path, feed)(threads=count)) for count in (1, *counts)]
    expected = made[0][0](**feed)[0]
    for model, _ in made * 3:  # the third call has optimised code
        check(model(**feed)[0], expected)
    rounds = [[model.profile(**feed) for model, _ in made] for _ in range(_ROUNDS)]
    times = [
        np.median([[x.seconds for x in run] for run in own], 0) for own in zip(*rounds, strict=True)
    ]
    bounds = []
    for cores, (_, tasks), seconds, steps in list(
        zip((1, *counts), made, times, rounds[0], strict=True)
    )[1:]:
        spans = seconds * [math.ceil(n / cores) / n for n in tasks]
        bounds.append(times[0].sum() / spans.sum())
        for i in np.argsort(seconds / cores - spans)[: 8 * verbose]:
            print(f"  {spans[i] / spans.sum():5.1%} in {tasks[i]:4} tasks: {steps[i].nodes[-1]}")
    return bounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, ["resnet50", "vit"])
    parser.add_argument("--cores", type=int, nargs="+", default=[8, 16, 64])
    parser.add_argument("--kernels", action="store_true", help="show those that idle most cores")
    options = parser.parse_args()
    paths = chosen(parser, options)
    print(f"{'cores':16}", *(f"{count:6}" for count in options.cores))
    for name, path in paths.items():
        bounds = _bounds(path, MODELS[name].feed(), options.cores, verbose=options.kernels)
        print(f"{name:16}", *(f"{x:6.1f}" for x in bounds), flush=True)


if __name__ == "__main__":
    main()
