"""Control flow. A model runs in parts where a shape or a branch depends on computed values.

A plan then ends with a sequel: loops to run, and the rest of the model. That is compiled like any
model once the values are there, with those that decide shapes as its free sizes.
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
class Part:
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
    body: Part
    trips: str
    condition: str
    """Either may be left out, as ''."""
    carried: Sequence[str]
    results: Sequence[str]
    stacks: Sequence[tuple[str, Sequence[int]]]
    """The dtype and shape of each stack, should it stay empty."""


@dataclass(frozen=True)
class Sequel:
    names: Sequence[str]
    """Of the plan's results."""
    loops: Sequence[Loop]
    rest: Part

    @staticmethod
    def decode(content: Mapping[str, Any]) -> Sequel:
        def part(entry: Mapping[str, Any]) -> Part:
            fields = ((tuple(x) if isinstance(x, list) else x for x in y) for y in entry["inputs"])
            return Part(entry["key"], entry["program"], [Operand(*x) for x in fields])  # type: ignore[arg-type]

        loops = [Loop(**x | {"body": part(x["body"])}) for x in content["loops"]]
        return Sequel(content["names"], loops, part(content["rest"]))


RunPart = Callable[[Part, Sequence[np.ndarray]], tuple[list[np.ndarray], Sequel | None]]


def follow(
    sequel: Sequel | None, given: dict[str, np.ndarray], results: list[np.ndarray], run: RunPart
) -> list[np.ndarray]:
    """Go on to the end, from a part that took `given` and made `results`."""
    while sequel:
        given.update(zip(sequel.names, results, strict=True))
        for loop in sequel.loops:
            given.update(zip(loop.results, _repeat(loop, given, run), strict=True))
        given = {x.name: given[x.name] for x in sequel.rest.inputs}
        results, sequel = run(sequel.rest, list(given.values()))
    return results


def _repeat(loop: Loop, given: Mapping[str, np.ndarray], run: RunPart) -> list[np.ndarray]:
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
        results, sequel = run(loop.body, arrays)
        condition, *made = follow(sequel, dict(zip(names, arrays, strict=True)), results, run)
        count, goes_on, carried = count + 1, scalar(condition, "condition"), made[: len(carried)]
        steps += [made[len(carried) :]] if loop.stacks else []
    if not steps:
        return [*carried, *(np.empty(shape, dtype) for dtype, shape in loop.stacks)]
    try:
        return [*carried, *map(np.stack, zip(*steps, strict=True))]
    except ValueError:
        raise InputError(f"the steps of node {loop.node!r} give slices of unlike shapes") from None
