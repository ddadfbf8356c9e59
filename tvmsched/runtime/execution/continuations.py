"""This module follows a plan's continuation to the model's end. Tensors stay on their devices."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvmsched.errors import InputError
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.devices.arrays import Tensor
from tvmsched.runtime.plan.continuation import Continuation, Loop, Subgraph

Tensors = dict[str, Any]
RunSubgraph = Callable[[Subgraph, Sequence[Tensor], bool], tuple[Tensors, Continuation | None]]
"""This runs a subgraph, told whether it is in a loop, and returns its results by name."""


def numbers(subgraph: Subgraph, inputs: Sequence[Tensor]) -> tuple[int, ...]:
    """Return the values that the compiler must see. A float gives its bits."""
    pairs = zip(inputs, subgraph.inputs, strict=True)
    seen = (arrays.to_numpy(x) for x, operand in pairs if operand.elements is not None)
    views = (x if x.dtype.kind in "iu" else x.view(f"u{x.itemsize}") for x in seen)
    return tuple(number for x in views for number in x.ravel().tolist())


def follow(
    continuation: Continuation | None,
    given: Tensors,
    outputs: Sequence[str],
    run: RunSubgraph,
    *,
    in_loop: bool = False,
) -> list[Any]:
    """Return the `outputs`, from a plan whose inputs and results are `given`."""
    while continuation:
        for loop in continuation.loops:
            given.update(zip(loop.results, _repeat(loop, given, run), strict=True))
        rest = continuation.rest
        inputs = {x.name: given[x.name] for x in rest.inputs}
        given = {name: given[name] for name in outputs if name in given} | inputs
        results, continuation = run(rest, list(inputs.values()), in_loop)
        given |= results
    return [given[name] for name in outputs]


def _repeat(loop: Loop, given: Mapping[str, Tensor], run: RunSubgraph) -> list[Tensor]:
    def scalar(tensor: Tensor, what: str) -> Any:
        if math.prod(tensor.shape) != 1:
            raise InputError(f"the {what} of node {loop.node!r} has shape {tensor.shape}")
        return arrays.to_numpy(tensor).item()

    trips = scalar(given[loop.trips], "trip count") if loop.trips else math.inf
    goes_on = scalar(given[loop.condition], "condition") if loop.condition else True
    carried, names = [given[name] for name in loop.carried], [x.name for x in loop.body.inputs]
    others = [given[name] for name in names[2 + len(carried) :]]
    counter, flag = ((1,) * len(x.shape or ()) for x in loop.body.inputs[:2])
    count, steps = 0, []
    while goes_on and count < trips:
        inputs = [np.full(counter, count, np.int64), np.ones(flag, bool), *carried, *others]
        results, continuation = run(loop.body, inputs, True)
        known = dict(zip(names, inputs, strict=True)) | results
        condition, *made = follow(continuation, known, loop.outputs, run, in_loop=True)
        count, goes_on, carried = count + 1, scalar(condition, "condition"), made[: len(carried)]
        steps += [list(map(arrays.to_numpy, made[len(carried) :]))] if loop.stacks else []
    if not steps:
        return [*carried, *(np.empty(shape, dtype) for dtype, shape in loop.stacks)]
    try:
        return [*carried, *map(np.stack, zip(*steps, strict=True))]
    except ValueError:
        raise InputError(f"the steps of node {loop.node!r} give slices of unlike shapes") from None
