"""This module divides a long reduction among threads, and keeps a long sum from drifting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from schedules.nest import Axis, Nest, flat_index, typical_volume, volume
from topi_ext import expr

# A float32 that takes this many equal terms is off by some 2e-5 of their sum.
_LONGEST_RUN = 2048


def widened(nest: Nest, accumulators: int) -> Nest:
    """Return the nest with its sum in float64, if each accumulator would take too many terms."""
    old = nest.reduction
    if not old or not old.is_sum or old.is_ordered or expr.dtype_of(old.results[0]) != "float32":
        return nest
    if typical_volume(old.axes) <= _LONGEST_RUN * accumulators:
        return nest
    total, term = tirx.Var("total", "float64"), tirx.Var("term", "float64")
    new = replace(
        old,
        sources=(old.sources[0].astype("float64"),),
        identities=(old.identities[0].astype("float64"),),
        results=(total,),
        operands=(term,),
        updates=(tirx.Add(total, term),),
    )
    value = expr.substitute(nest.value, {old.results[0]: total.astype("float32")})
    return replace(nest, value=value, reduction=new)


def in_parts(nest: Nest, count: int) -> list[Nest]:
    """Return nests that reduce about `count` parts of the first axis, and then the parts."""
    reduction = nest.reduction
    if reduction is None or len(reduction.results) > 1 or not reduction.axes or nest.is_ordered:
        return [nest]
    axis = reduction.axes[0]
    count = min(count, axis.extent) if axis.is_fixed else 0
    if count < 8:
        return [nest]
    length = axis.extent // count
    (total,) = reduction.results

    def partial(parts: Sequence[Axis], start: int, extent: int) -> Nest:
        piece = Axis.new("k", extent)
        shifted = nest.replace_axis(axis, [piece], flat_index((*parts, piece)) + start)
        axes = (*parts, *nest.axes)
        buffer = expr.buffer("partial", volume(axes), expr.dtype_of(total))
        return Nest(axes, buffer, flat_index(axes), total, shifted.reduction)

    part = Axis.new("part", axis.extent // length)
    nests = [partial([part], 0, length)]
    value = nest.value
    if rest := axis.extent % length:
        nests.append(partial([], axis.extent - rest, rest))
        (both,) = reduction.combine([total], [expr.load(nests[1].buffer, nests[1].offset)])
        value = expr.substitute(value, {total: both})
    sources = (expr.load(nests[0].buffer, nests[0].offset),)
    final = replace(nest, value=value, reduction=replace(reduction, axes=(part,), sources=sources))
    return [*nests, final]
