"""This module says which calls a plan serves, and works out its sizes for each."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvmsched.runtime.plan.sizes import OPERATIONS, Operations, Size, evaluate

ENTROPY, DRAW = "entropy", "draw"
"""Random operators find these among the sizes: a random number, and a count of their runs."""


class Values(dict[str, int]):
    """These are the sizes of one call. Each is worked out when it is first needed."""

    def __init__(
        self,
        formulas: Mapping[str, Size],
        given: Mapping[str, int],
        operations: Operations = OPERATIONS,
    ) -> None:
        super().__init__(given)
        self.formulas, self.operations = formulas, operations

    def __missing__(self, name: str) -> int:
        self[name] = evaluate(self.formulas[name], self, self.operations)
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

    def blank(self, operations: Operations = OPERATIONS) -> Values:
        """Return values for `conditions` to name a call's numbers in."""
        return Values(self.formulas, {ENTROPY: 1, DRAW: 1}, operations)

    def conditions(self, numbers: Sequence[Any], values: Values) -> Iterator[tuple[str, Any, Any]]:
        """Yield the comparisons that a call's numbers must pass, and name the numbers in `values`.

        They come in order, so that a divisor is tested before what is divided by it.
        """
        for due, number in zip(self.pattern, numbers, strict=True):
            if isinstance(due, str):
                number = values.operations["Sub"](0, number) if due[0] == "-" else number
                yield "ge", number, 1
                due = values.setdefault(due.lstrip("-"), number)
            if due is not number:
                yield "eq", number, due
        for how, size in self.guards:
            yield how, evaluate(size, values, values.operations), 0

    def match(self, numbers: Sequence[int]) -> Values | None:
        if len(numbers) != len(self.pattern):
            return None
        conditions = self.conditions(numbers, values := self.blank())
        return values if all(getattr(operator, how)(a, b) for how, a, b in conditions) else None
