"""This module writes the loops of a `te.scan`: for each step in turn, every stage of its cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import tvm_ffi
from tvm import te, tirx
from tvm.tirx import Expr, ForKind, Var

from schedules import ieee
from schedules.loops import Loops
from schedules.lowered import HAND_WRITTEN
from schedules.stages.bounds import Formulas
from schedules.stages.schedule import as_tensors
from topi_ext import expr, tensors
from tvmsched.errors import ScheduleError

Slot = Callable[[te.Tensor, Sequence[Expr]], tuple[Var, Expr]]
"""This gives the buffer and the offset of a tensor's element."""


def write(op: te.ScanOp, loops: Loops, formulas: Formulas, slot: Slot) -> None:
    """Write a scan. Its states and updates must lie where its results do."""
    cell = list(dict.fromkeys(x.op for x in tensors.cell_of(op)))
    is_apart = _check(op, cell)
    with ExitStack() as outer:
        outer.enter_context(loops.block(lambda x: tirx.AttrStmt(0, HAND_WRITTEN, tirx.const(1), x)))
        given = {}
        if is_apart:
            width = formulas.size(op.output(0).shape[1], {})
            given[1] = outer.enter_context(loops.loop("column", width, ForKind.PARALLEL))

        def positions(stack: ExitStack, shape: Sequence[Expr]) -> list[Expr]:
            return [
                given[i]
                if i in given
                else stack.enter_context(loops.loop("i", formulas.size(n, {})))
                for i, n in enumerate(shape)
            ]

        for first, result in zip(op.init, as_tensors(op), strict=True):
            with ExitStack() as stack:
                at = positions(stack, first.shape)
                loops.store(*slot(result, at), formulas.formula(first(*at), {x: x for x in at}))
        start, count = (
            formulas.size(x, {}) for x in (op.scan_axis.dom.min, op.scan_axis.dom.extent)
        )
        with loops.loop("step", count) as step:
            given[0] = start + step
            for each in cell:
                with ExitStack() as stack:
                    at = positions(stack, each.output(0).shape)
                    _element(each, at, loops, formulas, slot)


def _element(
    op: te.ComputeOp, at: Sequence[Expr], loops: Loops, formulas: Formulas, slot: Slot
) -> None:
    values = {axis.var: i for axis, i in zip(op.axis, at, strict=True)}
    places = [slot(x, at) for x in as_tensors(op)]

    def formula(node: Expr) -> Expr:
        return ieee.exact(formulas.formula(node, values))

    def store(results: Sequence[Expr]) -> None:
        for place, result in zip(places, list(map(loops.keep, results)), strict=True):
            loops.store(*place, result)

    if not op.reduce_axis:
        store(list(map(formula, op.body)))
        return
    reduction = formulas.reduction(node := op.body[0])
    store(list(map(formula, node.init)) or reduction.identities)
    with ExitStack() as stack:
        for axis in op.reduce_axis:
            k = stack.enter_context(loops.loop("k", formulas.size(axis.dom.extent, values)))
            values[axis.var] = formulas.size(axis.dom.min, values) + k
        stack.enter_context(loops.only_if([formula(node.condition)]))
        running = [expr.load(*place) for place in places]
        store(reduction.combine(running, list(map(formula, node.source))))


def _check(op: te.ScanOp, cell: Sequence[te.tensor.Operation]) -> bool:
    """Refuse a cell that isn't one step. Return whether its columns, along axis 1, never meet."""
    states, is_apart = {x.op for x in op.state_placeholder}, True
    for each in cell:
        if not isinstance(each, te.ComputeOp) or not each.axis:
            raise ScheduleError(f"{each.name}, in {op.name}, must be a te.compute with time first")
        shapes = [list(x.output(0).shape)[1:2] for x in (each, op)]
        is_apart &= all(shapes) and tvm_ffi.structural_equal(shapes[0][0], shapes[1][0])
        for read in filter(tensors.is_read, expr.walk(*tensors.formulas(each))):
            source, *indices = read.args
            if source.op in cell and not indices[0].same_as(each.axis[0].var):
                raise ScheduleError(
                    f"{each.name}, in {op.name}, reads {source.name} at another step: only a "
                    "state can be read so"
                )
            if is_apart and (source.op in cell or source.op in states):
                is_apart = len(indices) > 1 and indices[1].same_as(each.axis[1].var)
    return is_apart and not any(x.op in cell or x.op in states for x in op.init)
