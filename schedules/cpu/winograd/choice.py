"""This module finds the convolutions that Winograd's method suits, and says how it wins."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tvm import ir, tirx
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
# Four times a sum of so many products of bytes fits in 32 bits.
_LONGEST_INTEGER_SUM = 8192
# About this much of the estimated gain is measured.
_REALISED = 0.95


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
    def is_integer(self) -> bool:
        return not expr.is_float(self.data)

    @property
    def points(self) -> int:
        return math.prod(window.span for window in self.windows)

    def grid(self) -> list[Axis]:
        """Return all the output's axes but the last, counted in tiles."""
        steps = {window.axis: window.outputs for window in self.windows}
        return [Axis(x.var, ceil_div(x.extent, steps.get(x, 1))) for x in self.nest.axes[:-1]]


def _is_byte(factor: Expr) -> bool:
    is_widened = type(factor) is tirx.Cast and expr.dtype_of(factor) == "int32"
    return is_widened and expr.dtype_of(factor.value) in ("int8", "uint8")


def match(nest: Nest, constants: Collection[Var], cpu: Cpu, *, exact: bool) -> Convolution | None:
    """Return the best way to apply the method, or None. It rounds floats, so not if `exact`.

    On bytes it is exact, and pays on a CPU that multiplies them in 16 bits anyway.
    """
    factors = nest.reduction.factors if nest.reduction else None
    if not factors or len(nest.axes) < 2:
        return None
    if is_integer := cpu.isa.dot == 2 and all(map(_is_byte, factors)):
        factors = factors[0].value, factors[1].value
    elif exact or expr.dtype_of(factors[0]) != "float32":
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
    if is_integer and (summed[-1].extent % 2 or volume(summed) > _LONGEST_INTEGER_SUM):
        return None

    options: dict[Axis, list[Window]] = {}
    for tap, axis in itertools.product(summed[:-1], space):
        step = offset.strides.get(tap.var, 0)
        if not sizes.same(step, 0) and sizes.same(step, offset.strides.get(axis.var, 0)):
            spans = [x for x in SPANS[: 1 if is_integer else None] if x > tap.extent > 2]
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
    (*outer, channels), tiles = conv.depth, sizes.example(volume(conv.grid()))
    # Two integers of 16 bits take the room and the time of one float.
    depth = volume(outer), channels.extent // (2 if conv.is_integer else 1)
    return _cycles_of(conv.points, tiles, depth, conv.nest.axes[-1].extent, cpu)


def _cycles_of(points: int, tiles: int, depth: tuple[int, int], outputs: int, cpu: Cpu) -> float:
    """A direct convolution has one point. `depth` is the other summed steps, and the channels."""
    lanes, (outer, channels) = cpu.lanes(4), depth
    vectors = ceil_div(outputs, lanes)
    work = tiles * outer * channels * vectors / cpu.multiplies
    if points > 1:
        work += tiles * (outer * ceil_div(channels, lanes) * _INTO + vectors * _OUT_OF)
    fetch = outer * channels * vectors * lanes * 4 / _BANDWIDTH
    speed = (8 if cpu.isa.has_tiles else 2) if cpu.isa.rounds and points == 1 else 1
    return points * (max(work, fetch) + 0.3 * min(work, fetch)) / speed


def spared(result: Sequence[int], weights: Sequence[int], cpu: Cpu) -> float:
    """Estimate the share of a convolution's time that the method spares, from its shapes alone."""
    (batch, outputs, *space), (_, channels, *taps) = result, weights
    cycles = []
    for spans in itertools.product(*([1, *(x for x in SPANS if x > n > 2)] for n in taps)):
        steps = (max(span - n + 1, 1) for span, n in zip(spans, taps, strict=True))
        tiles = batch * math.prod(map(ceil_div, space, steps))
        outer = math.prod(n for span, n in zip(spans, taps, strict=True) if span == 1)
        cycles.append(_cycles_of(math.prod(spans), tiles, (outer, channels), outputs, cpu))
    return _REALISED * (1 - min(cycles) / cycles[0]) if min(cycles) < _MARGIN * cycles[0] else 0
