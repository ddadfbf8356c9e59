"""These tensor expressions move data."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx, topi
from tvm.tirx import Expr

from topi_ext import sizes
from topi_ext.sizes import Extent

# A longer sum is a loop, and is not written out.
_MOST_TERMS = 16

size = sizes.to_tir
Margins = Sequence[tuple[Extent, Extent]]


@dataclass(frozen=True)
class Span:
    count: Extent
    start: Extent = 0
    step: int = 1


def shape_of(tensor: te.Tensor) -> tuple[Extent, ...]:
    return sizes.of_shape(tensor.shape)


def reduce_axis(extent: Extent) -> tirx.IterVar:
    return te.reduce_axis((0, size(extent)), "k")


def flat_index(at: Sequence[Expr], shape: Sequence[Extent]) -> Expr:
    return functools.reduce(
        lambda a, b: a * size(b[1]) + b[0], zip(at, shape, strict=True), size(0)
    )


def clamp(position: Expr, extent: Extent) -> Expr:
    return tirx.max(tirx.min(position, size(extent - 1)), size(0))


def compute(shape: Sequence[Extent], element: Callable[..., Expr], name: str) -> te.Tensor:
    """Call `te.compute` with 64-bit indices."""
    return te.compute([size(extent) for extent in shape], element, name)


def table(elements: np.ndarray, dtype: str) -> te.Tensor:
    """Return a tensor that holds a few numbers and sizes."""

    def element(*at: Expr) -> Expr:
        values = [
            tirx.const(x, dtype) if sizes.is_fixed(x) else size(x).astype(dtype)
            for x in elements.flat
        ]
        result, position = values.pop(), flat_index(at, elements.shape)
        for number, value in enumerate(values):
            result = tirx.Select(tirx.EQ(position, size(number)), value, result)
        return result

    return compute(elements.shape, element, "table")


def elementwise(function: Callable[..., Expr], *tensors: te.Tensor) -> te.Tensor:
    """Apply `function` to the elements of tensors of one shape."""
    return te.compute(tensors[0].shape, lambda *at: function(*(x(*at) for x in tensors)), "map")


def reshape(x: te.Tensor, shape: Sequence[Extent]) -> te.Tensor:
    """Reshape `x`, dividing the indices of only those axes that are merged or split."""
    old, shape = shape_of(x), list(map(sizes.current, shape))
    if sizes.is_fixed(*old, *shape) or 0 in old:
        return topi.reshape(x, [size(extent) for extent in shape])
    cuts = [(0, 0)]
    for i, j in itertools.product(range(1, len(old)), range(1, len(shape))):
        is_later = i > cuts[-1][0] and j > cuts[-1][1]
        if is_later and sizes.same(math.prod(old[:i]), math.prod(shape[:j])):
            cuts.append((i, j))

    def element(*at: Expr) -> Expr:
        where: list[Expr] = []
        for (i, j), (to, until) in itertools.pairwise([*cuts, (len(old), len(shape))]):
            rest, part = flat_index(at[j:until], shape[j:until]), []
            for axis in reversed(range(i, to)):
                is_first = sizes.same(math.prod(old[i:axis]), 1)
                part.append(rest if is_first else rest % size(old[axis]))
                rest = size(0) if is_first else rest // size(old[axis])
            where += part[::-1]
        return x(*where)

    return compute(shape, element, "reshape")


def unpacked(x: te.Tensor, bits: int, shape: Sequence[Extent]) -> te.Tensor:
    """Return a byte for each field of `bits` in a vector of bytes, whose low bits come first."""
    each = 8 // bits

    def element(*at: Expr) -> Expr:
        flat = flat_index(at, shape)
        shifted = x(flat // each).astype("int32") >> (flat % each * bits).astype("int32")
        return (shifted & tirx.const((1 << bits) - 1, "int32")).astype("uint8")

    return compute(shape, element, "unpacked")


def strided(x: te.Tensor, spans: Sequence[Span]) -> te.Tensor:
    """Return the elements of `x` at `spans`, which has a span for every axis."""

    def element(*at: Expr) -> Expr:
        return x(*(i * size(s.step) + size(s.start) for i, s in zip(at, spans, strict=True)))

    return compute([span.count for span in spans], element, "slice")


def concatenate(tensors: Sequence[te.Tensor], axis: int) -> te.Tensor:
    """Concatenate as TOPI does, but by a balanced tree of tests, which stays shallow."""
    starts = list(itertools.accumulate((shape_of(x)[axis] for x in tensors), initial=0))
    shape = list(shape_of(tensors[0]))
    shape[axis] = starts[-1]

    def pick(at: Sequence[Expr], first: int, stop: int) -> Expr:
        if stop - first == 1:
            where = list(at)
            where[axis] -= size(starts[first])
            return tensors[first](*where)
        middle = (first + stop) // 2
        is_left = at[axis] < size(starts[middle])
        return tirx.if_then_else(is_left, pick(at, first, middle), pick(at, middle, stop))

    return compute(shape, lambda *at: pick(at, 0, len(tensors)), "concatenate")


def _adds(margin: Extent) -> bool:
    return not sizes.at_least(0, margin)


def _padded_shape(x: te.Tensor, margins: Margins) -> list[Extent]:
    return [extent + sum(pair) for extent, pair in zip(shape_of(x), margins, strict=True)]


def pad(x: te.Tensor, margins: Margins, fill: Expr | te.Tensor) -> te.Tensor:
    """Add `fill`, a scalar, before and after each axis. A negative margin crops."""

    def element(*at: Expr) -> Expr:
        where = [i - before for i, (before, _) in zip(at, margins, strict=True)]
        inside = [i >= 0 for i, pair in zip(where, margins, strict=True) if _adds(pair[0])]
        inside += [
            i < n for i, n, pair in zip(where, x.shape, margins, strict=True) if _adds(pair[1])
        ]
        if not inside:
            return x(*where)
        outside = fill() if isinstance(fill, te.Tensor) else fill
        return tirx.if_then_else(functools.reduce(tirx.And, inside), x(*where), outside)

    return compute(_padded_shape(x, margins), element, "pad")


def extend(x: te.Tensor, margins: Margins, mode: str) -> te.Tensor:
    """Pad with the tensor's own elements, as NumPy's modes `edge`, `reflect` and `wrap` do."""

    def source(i: Expr, extent: Extent, pair: tuple[Extent, Extent]) -> Expr:
        i -= pair[0]
        if not any(map(_adds, pair)):
            return i
        if mode == "edge":
            return clamp(i, extent)
        if mode == "wrap":
            return i % extent
        period = sizes.maximum(2 * (extent - 1), 1)
        return tirx.min(i % period, period - i % period)

    return compute(
        _padded_shape(x, margins), lambda *at: x(*map(source, at, shape_of(x), margins)), "extend"
    )


def interpolate(x: te.Tensor, sources: te.Tensor, weights: te.Tensor, axis: int) -> te.Tensor:
    """Sum `weights[i, j] * x[sources[i, j]]` over `j`, for each element `i` along `axis`."""
    shape = list(shape_of(x))
    shape[axis], taps = shape_of(sources)

    def element(*at: Expr) -> Expr:
        def term(j: Expr) -> Expr:
            return weights(at[axis], j) * x(*at[:axis], sources(at[axis], j), *at[axis + 1 :])

        if sizes.is_fixed(taps) and taps <= _MOST_TERMS:
            return functools.reduce(tirx.Add, map(term, range(taps)))
        return te.sum(term((k := reduce_axis(taps)).var), axis=k)

    return compute(shape, element, "interpolate")
