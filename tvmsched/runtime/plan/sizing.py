"""This module says which calls a plan serves, and works out its sizes for each."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tvmsched.runtime.plan.sizes import Size, evaluate

ENTROPY, DRAW = "entropy", "draw"
"""Random operators find these among the sizes: a random number, and a count of their runs."""


class Values(dict[str, int]):
    """These are the sizes of one call. Each is worked out when it is first needed."""

    def __init__(self, formulas: Mapping[str, Size], given: Mapping[str, int]) -> None:
        super().__init__(given)
        self.formulas = formulas

    def __missing__(self, name: str) -> int:
        self[name] = evaluate(self.formulas[name], self)
        return self[name]

    def __call__(self, size: Size) -> int:
        return self[size] if isinstance(size, str) else size


@dataclass(frozen=True)
class Sizing:
    pattern: Sequence[int | str]
    """Each number of a call is here as itself, as the name of a positive one, or as `-name`."""
    formulas: Mapping[str, Size] = field(default_factory=dict)
    guards: Sequence[tuple[str, Size]] = ()
    """Each guard is `ge`, `eq` or `ne`, and a size that must compare so with zero."""
    table: Sequence[str] = ()
    """Kernels read these sizes from a table."""

    def match(self, numbers: Sequence[int]) -> Values | None:
        values = Values(self.formulas, {ENTROPY: 1, DRAW: 1})
        if len(numbers) != len(self.pattern):
            return None
        for due, number in zip(self.pattern, numbers, strict=True):
            if isinstance(due, str):
                number = -number if due[0] == "-" else number
                if number < 1 or values.setdefault(due.lstrip("-"), number) != number:
                    return None
            elif due != number:
                return None
        # In their order, so that a divisor is tested before what is divided by it.
        holds = (getattr(operator, how)(evaluate(x, values), 0) for how, x in self.guards)
        return values if all(holds) else None
