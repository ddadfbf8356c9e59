"""Runs several nests row by row, as softmax and layer norm want, while the row is in cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvm import ir
from tvm.tirx import Expr, Var

from schedules import expr
from schedules.cpu import generic, vector
from schedules.hardware import Cpu
from schedules.loops import Loops, Phase
from schedules.nest import (
    Axis,
    Nest,
    analyzer_over,
    flat_index,
    merge_contiguous,
    positions,
    sure_volume,
    typical_volume,
    volume,
)
from topi_ext import sizes

_FEWEST_ROWS = 4


def schedule(nests: Sequence[Nest], cpu: Cpu, needed_later: set[Var]) -> Phase | None:
    """One phase for all of `nests`, or None unless they share leading axes and keep within them."""
    deepest = min(len(nest.axes) - (not vector.reduces_along_memory(nest, cpu)) for nest in nests)
    cost = sum(map(vector.cost, nests))
    is_small = cost < generic.SERIAL_BELOW and all(nest.is_fixed for nest in nests)
    for depth in range(max(deepest, 0), -1, -1):
        rows = nests[0].axes[:depth]
        is_free = not all(row.is_fixed for row in rows)
        are_short = is_free and cost // typical_volume(rows) < generic.SERIAL_BELOW
        if not (is_small or are_short) and sure_volume(rows) < _FEWEST_ROWS:
            break
        aligned = _align(nests, rows)
        if aligned and _stays_in_row(aligned, rows):
            return _phase(aligned, rows, cpu, needed_later, serial=is_small)
    return None


def _align(nests: Sequence[Nest], rows: Sequence[Axis]) -> list[Nest] | None:
    """The nests without their leading axes, which all become `rows`."""
    leading = [list(zip(nest.axes, rows, strict=False)) for nest in nests]
    if not all(sizes.same(axis.extent, row.extent) for pairs in leading for axis, row in pairs):
        return None
    return [
        nest.substitute({axis.var: row.var for axis, row in pairs})
        for nest, pairs in zip(nests, leading, strict=True)
    ]


def _within_row(buffer: Var, offset: Expr, rows: Sequence[Axis]) -> Expr:
    row_size = expr.size_of(buffer) // volume(rows)
    return analyzer_over(rows).simplify(offset - flat_index(rows) * row_size, 3)


def _stays_in_row(nests: Sequence[Nest], rows: Sequence[Axis]) -> bool:
    written = {nest.buffer for nest in nests}
    row_vars = {row.var for row in rows}
    for nest in nests:
        guarded = row_vars & expr.variables(*expr.guards(*nest.expressions))
        for access in expr.loads(*nest.expressions):
            if access.source not in written or not rows:
                continue
            # Unguarded, an offset is in bounds in the first row and the last, so within its row.
            offset = access.indices[0]
            if guarded or not expr.is_positional(offset):
                return False
            if row_vars & expr.variables(_within_row(access.source, offset, rows)):
                return False
    return True


def _phase(
    nests: Sequence[Nest], rows: Sequence[Axis], cpu: Cpu, needed_later: set[Var], *, serial: bool
) -> Phase:
    loops = Loops()
    private = {
        nest.buffer: loops.scratch("row", volume(nest.axes), str(nest.buffer.dtype))
        for nest in nests
        if nest.buffer not in needed_later
    }

    def to_scratch(node: Expr) -> Expr | None:
        if type(node) is ir.TensorLoad and node.source in private:
            offset = expr.rewrite(node.indices[0], to_scratch)
            return expr.load(private[node.source], _within_row(node.source, offset, rows))
        return None

    tasks = 1 if serial else volume(rows)
    task = loops.variable("task", tasks)
    with loops.loop("row", volume(rows) if serial else 1) as row:
        where = positions(rows, row if serial else task)
        for nest in nests:
            moved = nest.map(lambda root: expr.rewrite(root, to_scratch))
            if nest.buffer in private:
                moved = replace(moved, buffer=private[nest.buffer], offset=flat_index(nest.axes))
            vector.emit(loops, merge_contiguous(moved).substitute(where), cpu)
    return loops.phase(task, tasks, *(nest.buffer for nest in nests if nest.buffer not in private))
