"""This module fuses each body of a loop or a branch, and lays it out in line between markers.

What a loop carries or stacks, and what a branch gives, are variables: buffers that stores write.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tvmsched.graph.graph import Control
from tvmsched.graph.operators import Dataflow, Operator, Value
from tvmsched.graph.passes.fusion import Kernel


@dataclass(eq=False)
class Store:
    """A store copies a value to a variable, or to the row of it that `position` holds."""

    source: Value
    variable: Value
    position: Value | None = None


@dataclass(eq=False)
class Marker:
    """This is one of the markers in `runtime.plan.nesting`."""

    name: str
    operands: Sequence[Value] = ()
    defines: Mapping[Value, Value] = field(default_factory=dict)
    """From here on, each of these values can be read from the variable that it maps to."""


Instruction: TypeAlias = Kernel | Store | Marker
Fuse = Callable[[Dataflow], list[Kernel]]
Line = dict[Instruction, tuple[Operator, ...]]
"""A line has instructions in order, each with the loops and branches that it is in."""


def linearise(flow: Dataflow, fuse: Fuse, within: tuple[Operator, ...] = ()) -> Line:
    line: Line = {}
    for kernel in fuse(flow):
        operator = kernel.anchor
        if operator.control is None:
            line[kernel] = within
            continue
        write = _branch if operator.control.bodies[1:] else _loop
        for each in write(operator, operator.control):
            if isinstance(each, Dataflow):
                line |= linearise(each, fuse, (*within, operator))
            else:
                line[each] = (*within, operator)
    return line


def _branch(operator: Operator, control: Control[Dataflow]) -> list[Instruction | Dataflow]:
    first, second = control.bodies
    end = Marker("end", defines={result: result for result in operator.results})
    return [
        Marker("if", operator.operands[:1]),
        first,
        *map(Store, first.results, operator.results),
        Marker("else"),
        second,
        *map(Store, second.results, operator.results),
        end,
    ]


def _loop(operator: Operator, control: Control[Dataflow]) -> list[Instruction | Dataflow]:
    (body,), (trips, *starts) = control.bodies, operator.operands
    variables, count = body.inputs, len(body.inputs)
    stacks, done = operator.results[count:], Value((), "int64", False)
    counter = None if control.counter is None else variables[control.counter]
    stacking = [
        Store(x, stack, counter) for x, stack in zip(body.results[count:], stacks, strict=True)
    ]
    # One variable's next value may be another's present one, which must then be set aside first.
    pairs = [(x, own) for x, own in zip(body.results, variables, strict=False) if x is not own]
    aside = {x: Value(x.shape, x.dtype, False) for x, _ in pairs if x in variables}
    return [
        *map(Store, starts, variables),
        Marker("enter", [done]),
        Marker("loop", [done, trips], {variable: variable for variable in variables}),
        *([] if control.flag is None else [Marker("while", [variables[control.flag]])]),
        body,
        *stacking,
        *map(Store, aside, aside.values()),
        *(Store(aside.get(x, x), own) for x, own in pairs),
        Marker("repeat"),
        Marker("end", defines=dict(zip(operator.results, (*variables, *stacks), strict=True))),
    ]
