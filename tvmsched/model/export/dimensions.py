"""This module names a model's symbolic dimensions, and reads the bounds that a user gives them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from tvmsched.errors import InputError
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import signature
from tvmsched.runtime.plan.signature import CallSignature

LARGEST = (1 << 31) - 1
"""The compiler keeps no larger size symbolic."""


class Dimensions:
    """A dimension with no name is called after its input and its axis, as in "image[2]".

    The axes that states grow along are all one dimension. Their other symbolic axes are those of
    the inputs that they start from.
    """

    def __init__(self, source: Source, bounds: Any) -> None:
        self.states = {state.input: state for state in source.state}
        self.shapes: dict[str, list[int | str]] = {
            x.name: [f"{x.name}[{i}]" if y is None else y for i, y in enumerate(x.shape or ())]
            for x in source.inputs
        }
        """Each input has numbers and dimensions' names, in the order that the model declares."""
        given = {name: shape for name, shape in self.shapes.items() if name not in self.states}
        self.first = signature.first_shapes(source.inputs, source.state, given)
        self.batches = {shape[0] for shape in given.values() if shape}
        self.growing: str | None = None
        aliases: dict[str, str] = {}
        for name, first in self.first.items():
            for axis, own in enumerate(self.shapes[name]):
                if isinstance(own, str):
                    if first[axis] == 0:
                        self.growing = self.growing or own
                    other = self.growing if first[axis] == 0 else first[axis]
                    self.shapes[name][axis] = aliases[own] = (
                        other if isinstance(other, str) else own
                    )
        names = (x for shape in self.shapes.values() for x in shape if isinstance(x, str))
        self.ranges = {x: range(x != self.growing, LARGEST + 1) for x in names}
        self.bounded: set[str] = set()
        if not isinstance(bounds, Mapping | None):
            raise InputError('bounds= maps dimensions to sizes, such as {"batch": (1, 8)}')
        for key, sizes in (bounds or {}).items():
            name = aliases.get(key) or key
            if name not in self.ranges:
                raise signature.unknown_name(key, list(self.ranges), "symbolic dimension")
            self.ranges[name] = _range(key, sizes, grows=name == self.growing)
            self.bounded.add(name)

    def stored(self, name: str, shape: Sequence[Any]) -> list[Any]:
        """Return an input's shape in the order that its axes are stored in."""
        order = self.states[name].order(len(shape)) if name in self.states else range(len(shape))
        return [shape[axis] for axis in order]

    def call(self, point: Sequence[Any]) -> CallSignature:
        """Return the call that has these sizes, which are in the order of `ranges`."""
        sizes: dict[int | str, Any] = dict(zip(self.ranges, point, strict=True))
        shapes = (self.stored(*pair) for pair in self.shapes.items())
        return CallSignature(tuple(tuple(sizes.get(x, x) for x in shape) for shape in shapes))

    def point(self, call: CallSignature) -> tuple[int, ...] | None:
        """Return a call's sizes, or None if they are outside the bounds."""
        names = (x for pair in self.shapes.items() for x in self.stored(*pair))
        sizes = dict(zip(names, (x for shape in call.shapes for x in shape), strict=True))
        point = tuple(sizes[name] for name in self.ranges)
        return point if all(map(operator.contains, self.ranges.values(), point)) else None

    def describe(self, point: Sequence[int]) -> str:
        return ", ".join(f"{name} = {size}" for name, size in zip(self.ranges, point, strict=True))


def _range(name: str, given: Any, *, grows: bool) -> range:
    try:
        ends = given if isinstance(given, list | tuple) else (1, given)
        least, most = (0, 0) if isinstance(given, range) else map(operator.index, ends)
        sizes = given if isinstance(given, range) else range(least, most + 1)
    except (TypeError, ValueError):
        sizes = range(0)
    if not (sizes and sizes.step > 0 and sizes[0] >= 0 and sizes[-1] <= LARGEST):
        raise InputError(
            f"the bound of {name!r} is its largest size, (least, largest) or a rising range, "
            f"within 0 to {LARGEST:,}: not {given!r}"
        )
    return range(0, sizes[-1] + 1, sizes.step) if grows else sizes  # a session starts empty
