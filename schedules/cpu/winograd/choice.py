"""This module finds the convolutions that Winograd's method suits, and says how it wins."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tvm import ir
from tvm.tirx import Expr, Var

from schedules.cpu.winograd.transforms import SPANS
from schedules.hardware import Cpu
from schedules.nest import Axis, Nest, by_stride, volume
from topi_ext import expr, sizes
from topi_ext.expr import ceil_div

# In cycles: to take a vector through the input's transform, and through the result's.
_INTO, _OUT_OF = 3.5, 3.0
# Bytes that a core gets from memory in a cycle. A model's weights seldom stay in any cache.
_BANDWIDTH = 4.0
# It rounds more and takes more memory, so it must be clearly faster.
_MARGIN = 0.85


@dataclass(frozen=True, eq=False)
class Window:
    """A window's `tap` moves through the input just as an `axis` of the output does."""

    axis: Axis
    tap: Axis
    outputs: int
    """A tile has this many outputs along the axis."""

    @property
    def span(self) -> int:
        return self.outputs + self.tap.extent - 1


@dataclass(frozen=True, eq=False)
class Convolution:
    nest: Nest
    """This nest has the channels as its last axis, wherever they are in memory."""
    data: Expr
    weights: Expr
    windows: Sequence[Window]
    depth: Sequence[Axis]
    """These are the sum's axes that are not taps. The last is the input's channels."""

    @property
    def points(self) -> int:
        return math.prod(window.span for window in self.windows)

    def grid(self) -> list[Axis]:
        """Return all the output's axes but the last, counted in tiles."""
        steps = {window.axis: window.outputs for window in self.windows}
        return [Axis(x.var, ceil_div(x.extent, steps.get(x, 1))) for x in self.nest.axes[:-1]]


def match(nest: Nest, constants: Collection[Var], cpu: Cpu) -> Convolution | None:
    factors = nest.reduction.factors if nest.reduction else None
    if not factors or len(nest.axes) < 2 or expr.dtype_of(factors[0]) != "float32":
        return None
    data, weights = sorted(factors, key=lambda x: all(y.source in constants for y in expr.loads(x)))
    if type(data) is not ir.TensorLoad or any(
        x.source not in constants for x in expr.loads(weights)
    ):
        return None
    space = [axis for axis in nest.axes if axis.var not in expr.variables(weights)]
    if len(space) != len(nest.axes) - 1:
        return None
    (channels,) = (axis for axis in nest.axes if axis not in space)
    nest = nest.with_axes([*space, channels], nest.reduce_axes)
    offset, summed = expr.linear(data.indices[0]), by_stride(nest.reduce_axes, data)
    is_plain = not offset.others and channels.var not in offset.strides
    is_plain &= all(axis.is_fixed for axis in (channels, *summed))
    if not (is_plain and summed and expr.stride(data, summed[-1].var) == 1):
        return None

    options: dict[Axis, list[Window]] = {}
    for tap, axis in itertools.product(summed[:-1], space):
        step = offset.strides.get(tap.var, 0)
        if not sizes.same(step, 0) and sizes.same(step, offset.strides.get(axis.var, 0)):
            spans = [span for span in SPANS if span > tap.extent > 2]
            is_taken = any(x[0].tap is tap for x in options.values())
            if spans and not is_taken:
                options[axis] = [Window(axis, tap, span - tap.extent + 1) for span in spans]
    # A third axis would cost too much accuracy.
    chosen = list(options.values())[-2:]
    depth = [axis for axis in summed if not any(x[0].tap is axis for x in chosen)]
    found = [Convolution(nest, data, weights, x, depth) for x in itertools.product(*chosen)]
    best = min(found, key=lambda each: _cycles(each, cpu))
    direct = Convolution(nest, data, weights, (), summed)
    return best if chosen and _cycles(best, cpu) < _MARGIN * _cycles(direct, cpu) else None


def _cycles(conv: Convolution, cpu: Cpu) -> float:
    """Estimate the cycles for the call at hand, since batches of 1 and of 100 are far apart."""
    lanes, (*outer, channels) = cpu.lanes(4), conv.depth
    depth, vectors = volume(conv.depth), ceil_div(conv.nest.axes[-1].extent, lanes)
    tiles = sizes.example(volume(conv.grid()))
    work = tiles * depth * vectors / cpu.multiplies
    if conv.windows:
        taken = volume(outer) * ceil_div(channels.extent, lanes)
        work += tiles * (taken * _INTO + vectors * _OUT_OF)
    fetch = depth * vectors * lanes * 4 / _BANDWIDTH
    speed = 2 if cpu.isa.rounds and not conv.windows else 1
    return conv.points * (max(work, fetch) + 0.3 * min(work, fetch)) / speed
