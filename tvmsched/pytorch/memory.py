"""This module holds the memory that a DeviceTensor shares with its views.

The memory is one eager tensor, which never changes: a write makes another, and all the views see
the new one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tvmsched.eager import Tensor, values
from tvmsched.eager.kernels import Primitive
from tvmsched.frontends.ops import table
from tvmsched.frontends.ops.table import Writer, ints
from tvmsched.pytorch import threads


class Window(NamedTuple):
    """A Window says which elements of its memory a tensor has."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Any) -> Window:
        return Window(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    @property
    def order(self) -> tuple[int, ...]:
        """Return the axes in order from the longest stride. Axes of size 1 stay where they are."""
        long = [i for i, size in enumerate(self.shape) if size > 1]
        ranked = iter(sorted(long, key=lambda i: -self.strides[i]))
        return tuple(next(ranked) if i in long else i for i in range(len(self.shape)))

    @property
    def steps(self) -> list[tuple[int, int]]:
        """Return the size and stride of each axis longer than 1, from the longest stride."""
        return [(self.shape[i], self.strides[i]) for i in self.order if self.shape[i] > 1]

    def fills(self, size: int) -> bool:
        """Return whether the window has each of a memory's `size` elements exactly once."""
        steps = [(1, size), *self.steps, (1, 1)]
        is_dense = all(a[1] == b[0] * b[1] for a, b in itertools.pairwise(steps[:-1]))
        return is_dense and steps[-2][1] == 1 and math.prod(self.shape) == size and not self.offset

    @property
    def is_nested(self) -> bool:
        """Return whether each stride passes all that the shorter strides can add."""
        steps = self.steps
        return all(
            s > sum((n - 1) * t for n, t in steps[i + 1 :]) for i, (_, s) in enumerate(steps)
        )


@dataclass(eq=False)
class Memory:
    flat: Tensor

    def in_its_order(self, window: Window) -> tuple[Tensor, tuple[int, ...]]:
        """Return the window's elements, and the transposition that gives them its shape."""
        if window.fills(self.flat.size):
            shape = [window.shape[axis] for axis in window.order]
            return self.flat.reshape(shape), tuple(np.argsort(window.order).tolist())
        if 0 in window.shape:
            taken = Tensor(np.empty(window.shape, self.flat.dtype), self.flat.device)
        else:
            long = [pair for pair in zip(window.shape, window.strides, strict=True) if pair[0] > 1]
            sizes, strides = zip(*long or [(1, 1)], strict=True)
            places = Tensor([window.offset, *strides], self.flat.device)
            view = threads.limited(Primitive("view", _read, (), sizes))
            taken = values.apply(view, self.flat, places)
        return taken.detach().reshape(window.shape), tuple(range(len(window.shape)))

    def read(self, window: Window) -> Tensor:
        elements, order = self.in_its_order(window)
        return elements.transpose(order).detach()

    def write(self, window: Window, new: Tensor) -> None:
        """Store `new`, whose axes are in stride order, in a window that `is_nested`."""
        new = values.moved(new, self.flat._kind.device).reshape(new.size)
        if new.size and not window.fills(self.flat.size):
            layout = Tensor([window.offset, *np.ravel(window.steps).tolist()], self.flat.device)
            write = threads.limited(Primitive("write", _write, (len(window.steps),)))
            new = values.apply(write, self.flat, new, layout)
        self.flat = new.detach() if new.size else self.flat


def _element(g: Writer, vector: table.Tensor, position: int) -> table.Tensor:
    return g.Squeeze(g.Slice(vector, ints(position), ints(position + 1)))


def _read(g: Writer, given: Sequence[table.Tensor]) -> table.Tensor:
    flat, layout, sizes = given
    places = _element(g, layout, 0)
    for axis in range(sizes.shape[0]):
        steps = g.Mul(g.Range(0, _element(g, sizes, axis), 1), _element(g, layout, axis + 1))
        places = g.Add(g.Unsqueeze(places, ints(-1)), steps)
    return g.Gather(flat, places)


def _write(g: Writer, given: Sequence[table.Tensor], rank: int) -> table.Tensor:
    """Have each element find whether it is in the window, since a scatter can't run on a GPU."""
    flat, new, layout = given
    rest = g.Sub(g.Range(0, g.Size(flat), 1), _element(g, layout, 0))
    inside, place = g.GreaterOrEqual(rest, 0), g.scalar(0, "int64")
    for axis in range(rank):
        size, stride = (_element(g, layout, 2 * axis + i) for i in (1, 2))
        digit = g.Div(rest, stride)
        inside, rest = g.And(inside, g.Less(digit, size)), g.Sub(rest, g.Mul(digit, stride))
        place = g.Add(g.Mul(place, size), digit)
    inside = g.And(inside, g.Equal(rest, 0))
    return g.Where(inside, g.Gather(new, g.Where(inside, place, 0)), flat)
