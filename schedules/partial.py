"""This module splits a long reduction in two steps, so that threads can share the first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from schedules.nest import Axis, Nest, flat_index, volume
from topi_ext import expr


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
