"""This module counts a kernel's arithmetic by kind, and its bytes, for estimates of its time."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from schedules import hardware
from schedules.cpu.winograd import choice
from topi_ext import sizes
from tvmsched.graph.operators import CONTRACTING, Kind, Operator, Value
from tvmsched.runtime.plan import Work

_PARTS = ("in_float16", "in_int8", "in_windows", "spared")
_spared = functools.lru_cache(1024)(choice.spared)


def work_of(
    operators: Sequence[Operator], operands: Sequence[Value], written: sizes.Extent
) -> Work:
    contractions = sum(x.operations for x in operators if x.kind in CONTRACTING)
    others = sum(x.operations for x in operators) - contractions
    most = max(written, 4 * (contractions + others), key=sizes.example)
    # A gather reads little of its table.
    read = sum(min(x.nbytes, most, key=sizes.example) for x in operands)
    views = {x.results[0]: x for x in operators if x.kind in (Kind.VIEW, Kind.PATCHWORK)}

    def stored(value: Value) -> str:
        is_view = value in views and views[value].operands
        return stored(views[value].operands[0]) if is_view else value.dtype

    parts = dict.fromkeys(_PARTS, 0)
    for x in (x for x in operators if x.kind is Kind.CONTRACTION):
        shapes = [sizes.examples(value.shape) for value in (*x.results, *x.operands[:2])]
        types = set(map(stored, x.operands[:2]))
        result, data, weights = shapes if _is_convolution(x, shapes) else ((), (), ())
        if weights and weights[1] == 1 < data[1]:
            parts["in_windows"] += x.operations
        elif types <= {"float16"} or types <= {"int8", "uint8"}:
            parts["in_float16" if "float16" in types else "in_int8"] += x.operations
        elif weights and types == {"float32"} and weights[1] == data[1]:
            steps = zip(data[2:], result[2:], weights[2:], strict=True)
            if all(before - after < taps for before, after, taps in steps):  # it has no stride
                share = _spared(tuple(result), tuple(weights), hardware.host_cpu())
                parts["spared"] += x.operations * int(100 * share) // 100
    return Work(contractions, others, written + read, **parts)


def _is_convolution(operator: Operator, shapes: Sequence[Sequence[int]]) -> bool:
    if len(shapes) != 3 or not operator.operands[1].constant:
        return False
    result, data, weights = shapes
    return len(result) == len(data) == len(weights) > 2 and result[1] == weights[0]
