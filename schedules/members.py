"""This module finds whether several nests work on the same rows, each keeping within its row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tvm import ir
from tvm.tirx import Expr, Var

from schedules.nest import (
    Axis,
    Nest,
    analyzer_over,
    flat_index,
    merge_contiguous,
    positions,
    volume,
)
from topi_ext import expr, sizes
from topi_ext.sizes import Extent


@dataclass(frozen=True)
class Member:
    """A member is a nest whose rows are numbered by `outer` and then `row`."""

    nest: Nest
    outer: Sequence[Axis]
    row: Axis

    def row_size(self, buffer: Var) -> Extent:
        """Return the size of a row of `buffer`, or None unless the buffer divides into the rows."""
        return sizes.exact_quotient(expr.size_of(buffer), volume((*self.outer, self.row)))

    def within_row(self, access: Expr) -> Expr | None:
        """Return a load's offset within the row being computed, or None if it may lie outside."""
        rows, offset, size = (
            (*self.outer, self.row),
            access.indices[0],
            self.row_size(access.source),
        )
        if size is None or not expr.is_positional(offset):
            return None
        start = flat_index([axis for axis in rows if not axis.is_single]) * expr.index(size)
        rest = analyzer_over(rows).simplify(offset - start, 3)
        if not expr.variables(rest).isdisjoint(axis.var for axis in rows):
            return None
        # Unguarded, an offset is in bounds in the first row and the last, so within its row.
        roots = self.nest.expressions
        guarded = expr.variables(*expr.guards(*roots), *self.nest.limits)
        tests = (x.args[0] for x in expr.walk(*roots) if expr.is_call(x, "prim.if_then_else"))
        if guarded.isdisjoint(axis.var for axis in rows) and all(map(expr.is_positional, tests)):
            return rest
        analyzer = analyzer_over((*self.nest.axes, *self.nest.reduce_axes))
        return rest if analyzer.is_within(rest, expr.index(size)) else None

    def block(self, group: Expr, top: Expr, height: Extent, private: Mapping[Var, Var]) -> Nest:
        """Return a nest for `height` rows. `private` maps buffers to scratch for those rows."""
        nest, row = self.nest, Axis.new("row", height)
        rows = [] if row.is_single else [row]

        def to_scratch(node: Expr) -> Expr | None:
            if type(node) is not ir.TensorLoad or node.source not in private:
                return None
            rest = self.within_row(node) if self.row in nest.axes else None
            rest = expr.rewrite(node.indices[0], to_scratch) if rest is None else rest
            start = flat_index(rows) * expr.index(self.row_size(node.source))
            return expr.load(private[node.source], start + rest)

        moved = nest.map(lambda root: expr.rewrite(root, to_scratch))
        if (home := to_scratch(expr.load(nest.buffer, nest.offset))) is not None:
            moved = replace(moved, buffer=home.source, offset=home.indices[0])
        # Merged first, since what the outer axes become isn't linear.
        moved = moved.replace_axis(self.row, rows, top + flat_index(rows))
        inner = merge_contiguous(moved.with_axes(moved.axes[len(self.outer) :], nest.reduce_axes))
        return inner.substitute(positions(self.outer, group))


def align(nests: Sequence[Nest], rows: Sequence[Axis]) -> list[Member] | None:
    """Return the nests as members with these rows, or None if one reads another's other rows."""
    if not rows:
        return [Member(nest, (), Axis.new("unit", 1)) for nest in nests]
    members, written = [], {nest.buffer for nest in nests}
    for nest in nests:
        ends = (i for i, axis in enumerate(nest.axes) if sizes.same(axis.extent, rows[-1].extent))
        end = next((i for i in ends if sizes.same(volume(nest.axes[:i]), volume(rows[:-1]))), None)
        if end is None:
            return None
        members.append(member := Member(nest, nest.axes[:end], nest.axes[end]))
        shared = (x for x in expr.loads(*nest.expressions) if x.source in written)
        if any(member.within_row(access) is None for access in shared):
            return None
    return members
