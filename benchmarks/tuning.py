"""Measure what tuning gains over the default schedule: by XGBoost, at random, and MetaSchedule.

python -m benchmarks.tuning [OPERATOR ...] [--seconds 60]
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable

import numpy as np

from benchmarks import metaschedule
from benchmarks.run import check, interleave
from tvmsched import tc
from tvmsched.frontends.tc import lowering, syntax
from tvmsched.graph.graph import placeholder

# The first seven are no sums of products, so they get the generic schedule.
_OPERATORS = {
    "distance": ("O(m, n) +=! fabs(A(m, k) - B(n, k))", (384, 256), (384, 256)),
    "min-plus": ("O(m, n) min=! A(m, k) + B(k, n)", (384, 384), (384, 384)),
    "dilation": ("O(c, h, w) max=! A(c, h + y, w + x) + B(c, y, x)", (16, 132, 132), (16, 5, 5)),
    "block matching": (
        "O(d, h, w) +=! fabs(A(h + y, w + x) - B(h + y, w + x + d)) where y in 0:5, x in 0:5",
        (100, 260),
        (100, 291),
    ),
    "kernel sum": ("O(m) +=! exp(-(A(m) - B(n)) * (A(m) - B(n)))", (2048,), (2048,)),
    "nearest": ("O(m, k) min=! fabs(A(m, k) - B(k, n))", (512, 48), (48, 1000)),
    "adder layer": (
        "O(o, h, w) +=! fabs(A(c, h + y, w + x) - B(o, c, y, x))",
        (32, 30, 30),
        (64, 32, 3, 3),
    ),
    "matmul": ("O(m, n) +=! A(m, k) * B(k, n)", (256, 768), (768, 512)),
    "batched matmul": ("O(b, m, n) +=! A(b, m, k) * B(b, n, k)", (500, 26, 72), (500, 26, 72)),
    "convolution": (
        "O(o, h, w) +=! A(c, h + y, w + x) * B(o, c, y, x)",
        (64, 58, 58),
        (64, 64, 3, 3),
    ),
}
_GENERIC = list(_OPERATORS)[:7]
_SEARCHES = "xgboost", "random", "metaschedule"


def _gains(name: str, seconds: float, searches: list[str]) -> list[float]:
    body, *shapes = _OPERATORS[name]
    a, b = (f"float({', '.join(map(str, shape))})" for shape in shapes)
    source = f"def f({a} A, {b} B) -> (O) {{ {body} }}"
    inputs = [np.random.default_rng(i).random(shape, np.float32) for i, shape in enumerate(shapes)]
    default = functools.partial(tc.define(source).f, *inputs)

    def tuned(search: str) -> Callable[[], object] | None:
        if search == "metaschedule":
            given = [placeholder(shape, "float32") for shape in shapes]
            result = lowering.lower(syntax.parse(source)["f"], given, {}).tensors["O"]
            return metaschedule.tuned([*given, result], [*inputs, default()], seconds)
        (op := tc.define(source).f).autotune(*inputs, seconds=seconds, search=search)
        check(op(*inputs), default())
        return functools.partial(op, *inputs)

    calls = list(map(tuned, searches))
    before, *after = interleave([default, *(call or default for call in calls)], 15)
    pairs = zip(calls, after, strict=True)
    return [float(np.median(np.divide(before, each))) if call else np.nan for call, each in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", help=f"default: {', '.join(_OPERATORS)}")
    parser.add_argument("--seconds", type=float, default=60, help="for each search")
    parser.add_argument("--searches", nargs="+", choices=_SEARCHES, default=_SEARCHES)
    options = parser.parse_args()
    if unknown := set(options.operators) - _OPERATORS.keys():
        parser.error(f"no operator {min(unknown)!r}")
    print(f"{'default time over':24}", *(f"{name:>12}" for name in options.searches))
    rows = {}
    for name in options.operators or _OPERATORS:
        rows[name] = _gains(name, options.seconds, options.searches)
        print(f"{name:24}", *(f"{gain:12.2f}" for gain in rows[name]), flush=True)
    columns = zip(*(gains for name, gains in rows.items() if name in _GENERIC), strict=True)
    print(
        f"{'mean of the generic ones':24}",
        *(f"{statistics.geometric_mean(x):12.2f}" for x in columns),
    )


if __name__ == "__main__":
    main()
