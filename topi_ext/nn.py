"""These tensor expressions are contractions, pools and reductions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import te, tirx, topi
from tvm.tirx import Expr

from topi_ext import sizes, transform
from topi_ext.math import isnan
from topi_ext.sizes import Extent

product = te.comm_reducer(lambda a, b: tirx.Mul(a, b), lambda dtype: tirx.const(1, dtype), "prod")

IN_ORDER = "in order"
"""This tag marks a reduction that must take its elements one by one."""


def matmul(a: te.Tensor, b: te.Tensor, dtype: str | None = None) -> te.Tensor:
    """Return NumPy's `matmul`: leading axes broadcast, and either operand may be a vector."""
    dtype = dtype or str(a.dtype.dtype)
    a_shape, b_shape = transform.shape_of(a), transform.shape_of(b)
    if a_shape[-1] != b_shape[-2:][0]:
        raise ValueError(f"a matrix product can't take {a_shape} and {b_shape}")
    batch = sizes.broadcast(a_shape[:-2], b_shape[:-2])
    rows, columns = a_shape[-2:-1], b_shape[-1:] if b.ndim > 1 else ()
    k = te.reduce_axis((0, a.shape[-1]), "k")

    def element(*at: Expr) -> Expr:
        def leading(shape: Sequence[Extent]) -> list[Expr]:
            own = at[len(batch) - len(shape[:-2]) : len(batch)]
            return [0 if sizes.same(n, 1) else i for i, n in zip(own, shape, strict=False)]

        row, column = at[len(batch) :][: len(rows)], at[len(batch) + len(rows) :]
        left, right = a(*leading(a_shape), *row, k.var), b(*leading(b_shape), k.var, *column)
        return te.sum(left.astype(dtype) * right.astype(dtype), axis=k)

    return transform.compute((*batch, *rows, *columns), element, "matmul")


def conv_transpose(
    x: te.Tensor, weights: te.Tensor, strides: Sequence[int], dilations: Sequence[int], groups: int
) -> te.Tensor:
    """Return the unpadded transposed convolution, with zeros up to a multiple of each stride.

    Positions with the same remainder by the stride meet the same few weights, so this is one
    small ordinary convolution per remainder. TOPI's multiplies by inserted zeros instead.
    """
    batch, channels, *space = transform.shape_of(x)
    per_group = transform.shape_of(weights)[1]
    if max(dilations) > 1:
        weights = topi.nn.dilate(weights, [1, 1, *dilations])
    kernel = transform.shape_of(weights)[2:]
    counts = [-(-size // stride) for size, stride in zip(kernel, strides, strict=True)]
    zero, whole = tirx.const(0, str(x.dtype.dtype)), [(0, 0), (0, 0)]
    padded = transform.pad(x, whole + [(count - 1, count - 1) for count in counts], zero)
    spare = [(0, n * s - size) for n, s, size in zip(counts, strides, kernel, strict=True)]
    weights = transform.pad(weights, whole + spare, zero)
    c, *taps = (te.reduce_axis((0, transform.size(n)), "k") for n in (channels // groups, *counts))

    def element(n: Expr, o: Expr, *at: Expr) -> Expr:
        channel = o // per_group * (channels // groups) + c.var if groups > 1 else c.var
        steps = list(zip(at, taps, counts, strides, strict=True))
        value = padded(n, channel, *(i // s + k.var for i, k, _, s in steps))
        where = ((count - 1 - k.var) * s + i % s for i, k, count, s in steps)
        return te.sum(value * weights(channel, o % per_group, *where), axis=[c, *taps])

    lengths = [(n + count - 1) * s for n, count, s in zip(space, counts, strides, strict=True)]
    return transform.compute((batch, per_group * groups, *lengths), element, "conv_transpose")


@dataclass(frozen=True)
class Window:
    """A window slides along one axis. With rounding up, it may overhang even the padding."""

    size: int
    stride: int
    dilation: int
    before: Extent
    after: Extent
    positions: Extent

    @property
    def reach(self) -> Extent:
        """Return the length that all the window's positions cover."""
        return (self.positions - 1) * self.stride + (self.size - 1) * self.dilation + 1


def _pool(
    x: te.Tensor, windows: Sequence[Window], reduce: Callable[..., Expr], fill: Expr
) -> te.Tensor:
    shape = transform.shape_of(x)
    margins = [(w.before, w.reach - w.before - n) for w, n in zip(windows, shape[2:], strict=True)]
    padded = transform.pad(x, [(0, 0), (0, 0), *margins], fill)
    taps = [te.reduce_axis((0, transform.size(window.size)), "k") for window in windows]

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        steps = zip(at, taps, windows, strict=True)
        value = padded(n, c, *(i * w.stride + k.var * w.dilation for i, k, w in steps))
        return reduce(value, axis=taps)

    return transform.compute((*shape[:2], *(w.positions for w in windows)), element, "pool")


def max_pool(x: te.Tensor, windows: Sequence[Window]) -> te.Tensor:
    """Return each window's maximum, over the axes after the first two."""
    dtype = str(x.dtype.dtype)
    lowest = tirx.const(-math.inf, dtype) if "float" in dtype else tirx.min_value(dtype)
    return _pool(x, windows, te.max, lowest)


def max_pool_positions(
    x: te.Tensor, peaks: te.Tensor, windows: Sequence[Window], *, by_columns: bool
) -> te.Tensor:
    """Return where in `x`, taken as flat, each window first has its peak."""
    shape = transform.shape_of(x)
    order = slice(None, None, -1 if by_columns else 1)

    def where(at: Sequence[Expr], tap: Expr) -> list[Expr]:
        steps = topi.utils.unravel_index(tap, [w.size for w in windows])
        return [
            i * w.stride + k * w.dilation - w.before
            for i, k, w in zip(at, steps, windows, strict=True)
        ]

    def first(n: Expr, c: Expr, *at: Expr) -> Expr:
        k = transform.reduce_axis(count := math.prod(w.size for w in windows))
        pairs = list(zip(where(at, k.var), shape[2:], strict=True))
        value = x(n, c, *(transform.clamp(i, extent) for i, extent in pairs))
        is_peak = tirx.any(tirx.EQ(value, peaks(n, c, *at)), isnan(value))
        counts = tirx.all(is_peak, *(tirx.all(i >= 0, i < extent) for i, extent in pairs))
        return te.min(tirx.Select(counts, k.var, transform.size(count - 1)), axis=k)

    taps = te.compute(peaks.shape, first, "tap")

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        found = [n, c, *where(at, taps(n, c, *at))[order]]
        return transform.flat_index(found, [*shape[:2], *shape[2:][order]])

    return te.compute(peaks.shape, element, "position")


def einsum(
    labels: Sequence[Sequence[object]], kept: Sequence[object], *tensors: te.Tensor
) -> te.Tensor:
    """Return the product of tensors whose axes have `labels`, summed over those not `kept`."""
    extents: dict[object, Extent] = {}
    for own, tensor in zip(labels, tensors, strict=True):
        for label, extent in zip(own, transform.shape_of(tensor), strict=True):
            (extents[label],) = sizes.broadcast([extents.get(label, 1)], [extent])
    summed = {x: transform.reduce_axis(n) for x, n in extents.items() if x not in kept}

    def element(*at: Expr) -> Expr:
        where = dict(zip(kept, at, strict=True)) | {x: k.var for x, k in summed.items()}
        factors = [
            tensor(
                *(
                    0 if sizes.same(n, 1) else where[x]
                    for x, n in zip(own, transform.shape_of(tensor), strict=True)
                )
            )
            for own, tensor in zip(labels, tensors, strict=True)
        ]
        product = functools.reduce(tirx.Mul, factors)
        return te.sum(product, axis=list(summed.values())) if summed else product

    return transform.compute([extents[label] for label in kept], element, "einsum")


def sum_pool(x: te.Tensor, windows: Sequence[Window]) -> te.Tensor:
    return _pool(x, windows, te.sum, tirx.const(0, str(x.dtype.dtype)))


def average_pool(x: te.Tensor, windows: Sequence[Window], *, count_padding: bool) -> te.Tensor:
    dtype = str(x.dtype.dtype)
    total = sum_pool(x, windows)

    def counted(position: Expr, w: Window, extent: Extent) -> Expr:
        low, high = (
            (0, w.before + extent + w.after) if count_padding else (w.before, w.before + extent)
        )
        if sizes.same(low, 0) and sizes.at_least(high, w.reach):
            return transform.size(w.size)
        start = position * w.stride
        first = tirx.max((low - start + w.dilation - 1) // w.dilation, 0)
        return tirx.min((high - 1 - start) // w.dilation + 1, w.size) - first

    def element(*at: Expr) -> Expr:
        counts = map(counted, at[2:], windows, transform.shape_of(x)[2:])
        return total(*at) / functools.reduce(operator.mul, counts).astype(dtype)

    return te.compute(total.shape, element, "average")


def softmax(x: te.Tensor, axis: int) -> te.Tensor:
    dtype, shape = str(x.dtype.dtype), transform.shape_of(x)
    # The peak may miss a NaN, since the sum won't.
    peak = te.comm_reducer(
        lambda a, b: tirx.Select(a > b, a, b), lambda _: tirx.const(-math.inf, dtype), "peak"
    )

    def reduced(reduce: Callable[..., Expr], of: te.Tensor) -> te.Tensor:
        k = transform.reduce_axis(shape[axis])
        rest = (*shape[:axis], *shape[axis + 1 :])
        return transform.compute(rest, lambda *at: reduce(of(*at[:axis], k.var, *at[axis:]), k), "")

    def each(change: Callable[[Expr, Expr], Expr], of: te.Tensor, by: te.Tensor) -> te.Tensor:
        def element(*at: Expr) -> Expr:
            return change(of(*at), by(*at[:axis], *at[axis + 1 :]))

        return transform.compute(shape, element, "softmax")

    # Saying that it is never positive allows a faster exponential.
    zero, one = tirx.const(0, dtype), tirx.const(1, dtype)
    powers = each(lambda x, top: tirx.exp(tirx.Min(zero, tirx.Sub(x, top))), x, reduced(peak, x))
    inverse = transform.elementwise(lambda total: tirx.Div(one, total), reduced(te.sum, powers))
    return each(tirx.Mul, powers, inverse)


def arg_extremum(x: te.Tensor, axis: int, *, largest: bool, last: bool) -> te.Tensor:
    """Return NumPy's `argmax` or `argmin`, keeping the axis. A NaN wins, and `last` breaks ties."""
    dtype, shape = str(x.dtype.dtype), list(x.shape)

    def combine(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        preferred = a[0] > b[0] if last else a[0] < b[0]
        beats = a[1] > b[1] if largest else a[1] < b[1]
        wins = tirx.any(beats, tirx.all(tirx.EQ(a[1], b[1]), preferred))
        if "float" in dtype:
            wins = tirx.any(wins, tirx.all(isnan(a[1]), tirx.any(tirx.Not(isnan(b[1])), preferred)))
        return [tirx.Select(wins, *pair) for pair in zip(a, b, strict=True)]

    def identity(*_: object) -> list[Expr]:
        worst = (tirx.min_value if largest else tirx.max_value)(dtype)
        return [transform.size(-1 if last else 1 << 62), worst]

    k = te.reduce_axis((0, x.shape[axis]), "k")
    reducer = te.comm_reducer(combine, identity, "best")

    def element(*at: Expr) -> Expr:
        return reducer((k.var.astype("int64"), x(*at[:axis], k.var, *at[axis + 1 :])), axis=k)

    return te.compute((*shape[:axis], 1, *shape[axis + 1 :]), element, "best")[0]


def fold(rows: Sequence[te.Tensor], combine: Callable[..., Sequence[Expr]]) -> list[te.Tensor]:
    """Fold the last axis in order by `combine(*totals, *elements)`, from its first element."""
    *shape, length = transform.shape_of(rows[0])
    k = transform.reduce_axis(length)

    def step(old: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
        pairs = zip(new[1:], combine(*old[1:], *new[1:]), strict=True)
        return [new[0], *(tirx.Select(new[0] > 0, later, first) for first, later in pairs)]

    reducer = te.comm_reducer(step, lambda *types: [tirx.const(0, x) for x in types], "fold")

    def element(*at: Expr) -> Expr:
        return reducer((tirx.min(k.var, 1).astype("int32"), *(x(*at, k.var) for x in rows)), axis=k)

    return list(te.compute(list(map(transform.size, shape)), element, "fold", IN_ORDER))[1:]


def outlier(x: te.Tensor, low: Extent, high: Extent) -> te.Tensor:
    """Return an element of the int64 tensor `x` outside `low..high`, or `low` if there is none."""
    bounds = transform.size(low), transform.size(high)
    reducer = te.comm_reducer(
        lambda a, b: tirx.Select(tirx.any(b < bounds[0], b > bounds[1]), b, a),
        lambda _: bounds[0],
        "outlier",
    )
    axes = list(map(transform.reduce_axis, transform.shape_of(x) or [1]))
    at = [k.var for k in axes[: x.ndim]]
    return te.compute((), lambda: reducer(x(*at), axis=axes), "outlier")
