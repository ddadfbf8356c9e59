"""A size that only a call decides is JSON: a number, a variable's name, or `[operation, a, b]`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

Size = Any
Operations = Mapping[str, Callable[[Any, Any], Any]]
"""These compute with integers, or with what stands for them, such as arrays."""


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


OPERATIONS: Operations = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Div": _truncated,
    "Mod": lambda a, b: a - b * _truncated(a, b),
    "Min": min,
    "Max": max,
}


def evaluate(size: Size, variables: Mapping[str, Any], operations: Operations = OPERATIONS) -> Any:
    if isinstance(size, list):
        name, a, b = size
        return operations[name](
            evaluate(a, variables, operations), evaluate(b, variables, operations)
        )
    return variables[size] if isinstance(size, str) else size
