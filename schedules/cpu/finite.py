"""Keeping a NaN doubles the work of a minimum or a maximum, and finite inputs may give none.

So where each input is read many times, one pass counts those that aren't finite. If there are none,
the reduction runs without its tests.
"""

from __future__ import annotations

from dataclasses import replace

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from schedules import knobs
from schedules.cpu.intrinsics import is_fenced
from schedules.nest import Axis, Nest, Reduction, typical_volume
from topi_ext import expr, math

# How often each input must be read, on average, for the pass to pay.
_REUSE = 16


def shortcut(nest: Nest) -> tuple[list[Nest], Nest] | None:
    """Return nests that count infinities and NaNs, and a quicker `nest` for when there are none."""
    reduction = nest.reduction
    if not (reduction and nest.is_fixed and _is_extremum(reduction)):
        return None
    inputs = dict.fromkeys(access.source for access in expr.loads(*nest.sources))
    if not (inputs and _is_never_nan(nest.sources[0])):
        return None
    terms = typical_volume((*nest.axes, *nest.reduce_axes))
    reuse = terms / max(sum(map(expr.typical_size, inputs)), 1)
    if reuse < 2 or not knobs.choose("check_finite", reuse >= _REUSE, (False, True)):
        return None
    bare = replace(reduction, updates=(reduction.updates[0].false_value,))
    return list(map(_counting, inputs)), replace(nest, reduction=bare)


def _is_extremum(reduction: Reduction) -> bool:
    (update, *others), start = reduction.updates, reduction.identities[0]
    if others or type(update) is not tirx.Select or expr.dtype_of(update).endswith("float16"):
        return False
    pick = update.false_value
    return (
        type(pick) in (tirx.Min, tirx.Max)
        and {pick.a, pick.b} == {*reduction.results, *reduction.operands}
        and expr.spelling(update) == expr.spelling(math.native_extremum(type(pick), pick.a, pick.b))
        and type(start) is tirx.FloatImm
        and start.value == start.value
    )


def _bare(value: Expr) -> Expr:
    is_wrapped = expr.is_call(value, "tirx.fabs") or is_fenced(value)
    return _bare(value.args[-1]) if is_wrapped else value


def _is_finite(value: Expr) -> bool:
    return type(value := _bare(value)) is ir.TensorLoad and not expr.loads(*value.indices)


def _is_never_nan(value: Expr) -> bool:
    """Return whether finite inputs never make `value` NaN: that takes two operations in a row."""
    is_one = type(value := _bare(value)) in (tirx.Add, tirx.Sub, tirx.Mul)
    return all(map(_is_finite, expr.children(value) if is_one else [value]))


def _counting(buffer: Var) -> Nest:
    """Return a nest that counts non-finite elements, in floats so that it never wraps to 0."""
    axis = Axis.new("k", expr.size_of(buffer))
    element = expr.load(buffer, axis.var)
    zero, one = (tirx.const(x, str(buffer.dtype)) for x in (0, 1))
    term = tirx.Select(tirx.EQ(tirx.Sub(element, element), zero), zero, one)
    total, operand = Var("total", zero.ty), Var("term", zero.ty)
    adding = Reduction((axis,), (term,), (zero,), (total,), (operand,), (tirx.Add(total, operand),))
    return Nest((), expr.buffer("infinite", 1, str(buffer.dtype)), expr.index(0), total, adding)
