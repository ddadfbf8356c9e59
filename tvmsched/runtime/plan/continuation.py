"""Control flow. A model runs in parts where a shape or a branch depends on computed values.

A plan then ends with a continuation: loops to run, and the rest of the model.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tvmsched.errors import InputError

Guess = tuple[int | str | None, ...]
"""Numbers that are likely to be the same in all calls, names for others, and None for the rest."""


class Operand(NamedTuple):
    name: str
    dtype: str
    shape: Guess | None
    elements: Guess | None = None
    """If the compiler must see its value."""
    fed_by: tuple[str, ...] = ()
    """The model's inputs that it depends on."""


@dataclass(frozen=True)
class Subgraph:
    key: str
    """Names it by its content."""
    program: str = field(compare=False, repr=False)
    inputs: Sequence[Operand] = field(compare=False, repr=False)

    def __post_init__(self) -> None:
        seen = [i for i, operand in enumerate(self.inputs) if operand.elements is not None]
        object.__setattr__(self, "_seen", seen)

    def numbers(self, arrays: Sequence[np.ndarray]) -> tuple[int, ...]:
        """The values that the compiler must see. A float gives its bits."""
        seen = (arrays[i] for i in vars(self)["_seen"])
        views = (x if x.dtype.kind in "iu" else x.view(f"u{x.itemsize}") for x in seen)
        return tuple(number for x in views for number in x.ravel().tolist())


@dataclass(frozen=True)
class Loop:
    """Its body takes the count, the condition, the carried values and then its other inputs.

    It gives the condition, the carried values, and slices to stack.
    """

    node: str
    body: Subgraph
    trips: str
    condition: str
    """Either may be left out, as ''."""
    carried: Sequence[str]
    results: Sequence[str]
    stacks: Sequence[tuple[str, Sequence[int]]]
    """The dtype and shape of each stack, should it stay empty."""


@dataclass(frozen=True)
class Continuation:
    names: Sequence[str]
    """Of the plan's results."""
    loops: Sequence[Loop]
    rest: Subgraph

    @staticmethod
    def decode(content: Mapping[str, Any]) -> Continuation:
        def part(entry: Mapping[str, Any]) -> Subgraph:
            fields = ((tuple(x) if isinstance(x, list) else x for x in y) for y in entry["inputs"])
            return Subgraph(entry["key"], entry["program"], [Operand(*x) for x in fields])  # type: ignore[arg-type]

        loops = [Loop(**x | {"body": part(x["body"])}) for x in content["loops"]]
        return Continuation(content["names"], loops, part(content["rest"]))


RunSubgraph = Callable[
    [Subgraph, Sequence[np.ndarray]], tuple[list[np.ndarray], Continuation | None]
]


def follow(
    continuation: Continuation | None,
    given: dict[str, np.ndarray],
    results: list[np.ndarray],
    run: RunSubgraph,
) -> list[np.ndarray]:
    """Go on to the end, from a part that took `given` and made `results`."""
    while continuation:
        given.update(zip(continuation.names, results, strict=True))
        for loop in continuation.loops:
            given.update(zip(loop.results, _repeat(loop, given, run), strict=True))
        given = {x.name: given[x.name] for x in continuation.rest.inputs}
        results, continuation = run(continuation.rest, list(given.values()))
    return results


def _repeat(loop: Loop, given: Mapping[str, np.ndarray], run: RunSubgraph) -> list[np.ndarray]:
    def scalar(array: np.ndarray, what: str) -> Any:
        if array.size != 1:
            raise InputError(f"the {what} of node {loop.node!r} has shape {array.shape}")
        return array.item()

    trips = scalar(given[loop.trips], "trip count") if loop.trips else math.inf
    goes_on = scalar(given[loop.condition], "condition") if loop.condition else True
    carried, names = [given[name] for name in loop.carried], [x.name for x in loop.body.inputs]
    others = [given[name] for name in names[2 + len(carried) :]]
    counter, flag = ((1,) * len(x.shape or ()) for x in loop.body.inputs[:2])
    count, steps = 0, []
    while goes_on and count < trips:
        arrays = [np.full(counter, count, np.int64), np.ones(flag, bool), *carried, *others]
        results, continuation = run(loop.body, arrays)
        condition, *made = follow(continuation, dict(zip(names, arrays, strict=True)), results, run)
        count, goes_on, carried = count + 1, scalar(condition, "condition"), made[: len(carried)]
        steps += [made[len(carried) :]] if loop.stacks else []
    if not steps:
        return [*carried, *(np.empty(shape, dtype) for dtype, shape in loop.stacks)]
    try:
        return [*carried, *map(np.stack, zip(*steps, strict=True))]
    except ValueError:
        raise InputError(f"the steps of node {loop.node!r} give slices of unlike shapes") from None
