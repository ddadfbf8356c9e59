"""Measure how good predictions and automatic placement are, and what a second device gains.

python -m benchmarks.placement [MODEL ...]
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

import tvmsched as ts
from benchmarks.models import MODELS, add_arguments, chosen
from benchmarks.run import check, compared, compiler, interleave
from tvmsched.frontends.relay import analysis, expr
from tvmsched.relay import nn

_ROUNDS, _REQUESTS = 15, 24
_ONE: dict[str, Any] = {"threads": 1}
_TWO: dict[str, Any] = {"threads": 1, "devices": ["cpu:0", "cpu:1"]}


def _predictions(name: str, path: Path) -> None:
    compile_ = compiler(path, feed := MODELS[name].feed())
    automatic, alone = compile_(devices="auto"), compile_()
    predicted = [model.placement.seconds for model in (automatic, compile_(measure=True))]
    (times,) = interleave([functools.partial(alone, **feed)], _ROUNDS)
    shares = " ".join(f"{each / statistics.median(times):9.2f}" for each in predicted)
    singles = [compile_(devices=[device]) for device in ts.devices()]
    for single in singles[1:]:
        seconds = single.time_evaluator(1, 5)(**feed).median
        shares += f" {single.placement.seconds / seconds:9.2f}"
    best = min(singles, key=lambda model: model.time_evaluator(1, 3)(**feed).min)
    check(automatic(**feed)[0], best(**feed)[0])
    ratio = compared(functools.partial(automatic, **feed), functools.partial(best, **feed), _ROUNDS)
    print(f"{name:12} {shares}   {ratio}", flush=True)


def _two_branches() -> tuple[expr.Function, np.ndarray]:
    """Build two towers of four convolutions each, and add their results."""
    rng, towers = np.random.default_rng(0), []
    image = expr.var("image", shape=(1, 64, 56, 56))
    for _ in range(2):
        x = image
        for _ in range(4):
            weights = rng.standard_normal((64, 64, 3, 3), np.float32) / 17
            x = nn.relu(nn.conv2d(x, weights, padding=1))
        towers.append(x)
    body = towers[0] + towers[1]
    return expr.Function(analysis.free_vars(body), body), rng.random((1, 64, 56, 56), np.float32)


def _overlap(path: Path) -> None:
    function, image = _two_branches()
    one, two = (ts.compile(function, **options) for options in (_ONE, _TWO))
    check(two(image)[0], one(image)[0])
    print(f"{'two branches':32}", compared(lambda: one(image), lambda: two(image), _ROUNDS))

    compile_ = compiler(path, feed := MODELS["resnet50"].feed())
    one, two = (compile_(**options) for options in (_ONE, _TWO))
    check(next(two.stream([feed]))[0], one(**feed)[0])
    streams = (
        lambda model=model: deque(model.stream([feed] * _REQUESTS), 0) for model in (one, two)
    )
    print(f"{f'a stream of {_REQUESTS} ResNet-50s':32}", compared(next(streams), next(streams), 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    paths = chosen(parser, parser.parse_args())
    print("Predicted over measured time: estimated, with measure=True, and on each other device.")
    print('Then devices="auto", the best single device, and their ratio.')
    for name, path in paths.items():
        _predictions(name, path)
    if "resnet50" in paths:
        print("One single-core device, two, and their ratio.")
        _overlap(paths["resnet50"])


if __name__ == "__main__":
    main()
