"""A thread computes several neighbouring elements, so that it moves up to 16 bytes at a time."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from schedules.gpu.kernel import Kernel, quotient
from schedules.nest import Axis, Nest
from topi_ext import expr, sizes
from topi_ext.expr import Index

BYTES = 16
Held = dict[Hashable, Var]
"""This has the registers that earlier reads in a block of statements have filled."""


def widest(axes: Sequence[Axis], most: int) -> int:
    """Return the largest power of two, up to `most`, that divides the last axis."""
    while most > 1 and not (axes and sizes.exact_quotient(axes[-1].extent, most) is not None):
        most //= 2
    return max(most, 1)


def in_vectors(axes: Sequence[Axis], width: int) -> list[Axis]:
    """Return the axes with the last one counted in vectors."""
    if width == 1:
        return list(axes)
    return [*axes[:-1], Axis(axes[-1].var, sizes.exact_quotient(axes[-1].extent, width))]


def start_of(offset: Expr, lane: Var, width: int) -> Expr | None:
    """Return the offset of lane 0, if the lanes lie side by side at a multiple of `width`."""
    form = expr.linear(offset)
    if lane in expr.variables(*form.others) or not sizes.same(form.strides.get(lane, 0), 1):
        return None
    start = expr.substitute(offset, {lane: 0})
    return None if quotient(start, width) is None else start


class Vector:
    """A vector is `width` neighbours along an axis. Formulas tell them apart by `lane`."""

    def __init__(self, kernel: Kernel, width: int) -> None:
        self._kernel, self.width = kernel, width
        self.lane = kernel.variable("lane", width) if width > 1 else expr.index(0)

    def positions(self, axes: Sequence[Axis], number: Index) -> dict[Var, Index]:
        """Return where the axes stand in each lane of the vector with this number."""
        where = self._kernel.positions(in_vectors(axes, self.width), number)
        if axes:
            where[axes[-1].var] = where[axes[-1].var] * self.width + self.lane
        return where

    @contextmanager
    def lanes(self) -> Iterator[dict[Var, Index]]:
        with self._kernel.unrolled("lane", self.width) as each:
            yield {self.lane: each} if self.width > 1 else {}

    def _pieces(self, access: Expr) -> tuple[Expr, int] | None:
        """Return where a global access starts, and how many of its lanes can move at once."""
        most = min(self.width, BYTES // expr.element_bytes(expr.dtype_of(access)))
        for width in (x for x in (16, 8, 4, 2) if x <= most and access.source.scope() == "global"):
            if (start := start_of(access.indices[0], self.lane, width)) is not None:
                return start, width
        return None

    def read(self, root: Expr, where: Mapping[Var, Index], known: Held) -> Expr:
        """Read a formula's vectors into registers, and return the formula over those."""
        kernel = self._kernel
        root = kernel.at(root, where)
        named = expr.bound(root)

        def visit(node: Expr, tests: tuple[Expr, ...]) -> Expr:
            if parts := expr.branches(node):
                test, first, second = parts
                if expr.is_positional(test) and expr.variables(test).isdisjoint(
                    {self.lane, *named}
                ):
                    arms = visit(first, (*tests, test)), visit(second, (*tests, tirx.Not(test)))
                    return expr.rebuild(node, [test, *arms])
                return expr.rebuild(node, [visit(test, tests), first, second])
            found = type(node) is ir.TensorLoad and self._pieces(node)
            if not found or expr.variables(node) & named:
                return expr.rebuild(node, [visit(x, tests) for x in expr.children(node)])
            (start, width), key = found, tuple(map(expr.spelling, (node, *tests)))
            if key not in known:
                held = known[key] = kernel.local("held", self.width, expr.dtype_of(node))
                if tests:  # OpenCL's `select` is undefined if even the value not chosen is
                    with kernel.unrolled("lane", self.width) as lane:
                        kernel.store(held, lane, tirx.const(0, expr.dtype_of(node)))
                with kernel.only_if(tests), kernel.unrolled("piece", self.width // width) as i:
                    source = expr.load(node.source, start + i * width)
                    kernel.copy(expr.load(held, i * width), source, width)
            return expr.load(known[key], self.lane)

        return visit(root, ()) if self.width > 1 else root

    def write(self, nest: Nest, where: Mapping[Var, Index], totals: Sequence[Expr] = ()) -> None:
        """Store a nest's value, given the totals of its reduction in each lane."""
        kernel, results = self._kernel, nest.reduction.results if nest.reduction else ()
        value = self.read(nest.value, {**where, **dict(zip(results, totals, strict=False))}, {})
        home = kernel.at(expr.load(nest.buffer, nest.offset), where)
        found = self._pieces(home)
        held = kernel.local("result", self.width, expr.dtype_of(value)) if found else None
        with self.lanes() as each:
            target = expr.substitute(home if held is None else expr.load(held, self.lane), each)
            kernel.store(target.source, target.indices[0], expr.substitute(value, each))
        if found:
            start, width = found
            with kernel.unrolled("piece", self.width // width) as i:
                source = expr.load(held, i * width)
                kernel.copy(expr.load(nest.buffer, start + i * width), source, width)
