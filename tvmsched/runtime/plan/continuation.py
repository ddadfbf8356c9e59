"""A plan ends with a continuation where the shapes that follow depend on computed values.

The continuation has loops to run, and the rest of the model as a subgraph. Each is compiled
like any model once its inputs are there, with the values that decide shapes as symbolic sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Guess = tuple[int | str | None, ...]
"""A guess has the numbers likely to be the same in all calls, and names or None for others."""


class Operand(NamedTuple):
    name: str
    dtype: str
    shape: Guess | None
    elements: Guess | None = None
    """This is given only if the compiler must see the operand's value."""
    fed_by: tuple[str, ...] = ()
    """The operand depends on these inputs of the model."""


@dataclass(frozen=True)
class Subgraph:
    key: str
    """This names the subgraph by its content."""
    program: str = field(compare=False, repr=False)
    inputs: Sequence[Operand] = field(compare=False, repr=False)


@dataclass(frozen=True)
class Loop:
    """This is a loop that can't be nested in a plan, as when its shapes change from step to step.

    Its body takes the count, the condition, the carried values and then its other inputs. The
    `outputs` of the body are the condition, the carried values, and slices to stack.
    """

    node: str
    body: Subgraph
    outputs: Sequence[str]
    trips: str
    condition: str
    """The trips or the condition may be left out, as ''."""
    carried: Sequence[str]
    results: Sequence[str]
    stacks: Sequence[tuple[str, Sequence[int]]]
    """Each stack has this dtype and shape if it stays empty."""


@dataclass(frozen=True)
class Continuation:
    loops: Sequence[Loop]
    rest: Subgraph
    first: str = ""
    """This is the first node that had to wait for a value."""

    @functools.cached_property
    def reads(self) -> dict[str, bool]:
        """Map each tensor that is read later to whether the host must see its value."""
        operands = [x for each in (*(x.body for x in self.loops), self.rest) for x in each.inputs]
        found = dict.fromkeys(
            [*(x.name for x in operands), *(y for x in self.loops for y in x.carried)], False
        )
        found |= {x.name: True for x in operands if x.elements is not None}
        return found | {name: True for x in self.loops for name in (x.trips, x.condition) if name}

    @staticmethod
    def decode(content: Mapping[str, Any]) -> Continuation:
        def subgraph(entry: Mapping[str, Any]) -> Subgraph:
            fields = ((tuple(x) if isinstance(x, list) else x for x in y) for y in entry["inputs"])
            return Subgraph(entry["key"], entry["program"], [Operand(*x) for x in fields])  # type: ignore[arg-type]

        loops = [Loop(**x | {"body": subgraph(x["body"])}) for x in content["loops"]]
        return Continuation(loops, subgraph(content["rest"]), content["first"])
