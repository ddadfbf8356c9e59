"""An exported plan works out its sizes and offsets by a list of operations on 64-bit integers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tvmsched.runtime.plan import layout, sizes

_FOLDING = {
    **{name: sizes.OPERATIONS[name] for name in ("Add", "Sub", "Mul", "FloorDiv", "Min", "Max")},
    **{name: getattr(operator, name) for name in ("ge", "eq", "ne")},
}
CODES = ("Constant", "Given", *_FOLDING)


class Node(NamedTuple):
    """A node is the result of the operation at this position."""

    position: int


Integer = int | Node


class Arithmetic:
    """This lists each operation once, after its operands. Those on constants are done at once."""

    def __init__(self) -> None:
        self.rows: dict[tuple[str, int, int], int] = {}
        self.operations = {name: functools.partial(self.apply, name) for name in _FOLDING}

    def _node(self, code: str, a: int, b: int = 0) -> Node:
        return Node(self.rows.setdefault((code, a, b), len(self.rows)))

    def given(self, position: int) -> Node:
        """Return one of the sizes of a call's inputs."""
        return self._node("Given", position)

    def position(self, value: Integer) -> int:
        return (value if isinstance(value, Node) else self._node("Constant", value)).position

    def apply(self, code: str, a: Integer, b: Integer) -> Integer:
        if not (isinstance(a, Node) or isinstance(b, Node)):
            return int(_FOLDING[code](a, b))
        return self._node(code, self.position(a), self.position(b))

    def fold(self, code: str, first: Integer, rest: Iterable[Integer]) -> Integer:
        """Apply an operation whose order doesn't matter, to the constants first."""
        values = sorted((first, *rest), key=lambda x: isinstance(x, Node))
        return functools.reduce(self.operations[code], values)

    def aligned(self, size: Integer) -> Integer:
        padded = self.apply("Add", size, layout.ALIGNMENT - 1)
        return self.apply("Mul", self.apply("FloorDiv", padded, layout.ALIGNMENT), layout.ALIGNMENT)

    def pack(
        self,
        uses: Sequence[Sequence[int]],
        sizes: Mapping[int, Integer],
        examples: Mapping[int, int],
    ) -> tuple[dict[int, Integer], Integer]:
        """Return each buffer's offset in an arena, and the arena's size, for a call of any sizes.

        The buffers keep the order that they have for the `examples` of their sizes, and each lies
        just above those before it that are in use at the same time.
        """
        order = sorted((packed := layout.pack(uses, examples)[0]), key=packed.__getitem__)
        moments = [(b, time) for time, buffers in enumerate(uses) for b in buffers]
        firsts, lasts = (
            np.array([x[b] for b in order]) for x in map(dict, (moments[::-1], moments))
        )
        offsets, ends = dict[int, Integer](), list[Integer]()
        for at, b in enumerate(order):
            beneath = np.flatnonzero((firsts[:at] <= lasts[at]) & (lasts[:at] >= firsts[at]))
            offsets[b] = self.fold("Max", 0, dict.fromkeys(ends[x] for x in beneath))
            ends.append(self.apply("Add", offsets[b], self.aligned(sizes[b])))
        return offsets, self.fold("Max", 0, dict.fromkeys(ends))
