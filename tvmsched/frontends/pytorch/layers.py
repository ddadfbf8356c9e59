"""This module defines ATen's matmuls, convolutions, pools, normalisations and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmsched.frontends.ops.table import OPERATORS, Tensor, Writer, ints, listed
from tvmsched.frontends.pytorch.table import (
    defines,
    filled,
    product,
    require,
    shaped,
    sizes,
    typed,
)

_FEWEST_FOR_BLAS = 400
_PADDINGS = ("zeros", "border", "reflection")

defines("mm bmm")(lambda g, _, a, b: g.MatMul(a, b))


def _scaled_product(
    g: Writer, dtype: str, bias: Tensor, a: Tensor, b: Tensor, *more: Any
) -> Tensor:
    """Round to the result's type only once, since the product alone may not fit in it."""
    (beta, alpha), bias = more, g.cast(bias, dtype)
    result = g.MatMul(g.cast(a, dtype), g.cast(b, dtype))
    result = result if alpha == 1 else g.Mul(result, alpha)
    return result if beta == 0 else g.Add(result, bias if beta == 1 else g.Mul(bias, beta))


@defines("addmm addmv baddbmm")
def _addmm(g: Writer, dtype: str, bias: Tensor, a: Tensor, b: Tensor, *more: Any) -> Tensor:
    beta, alpha = more
    # With no share in the result, BLAS reads neither factor. PyTorch's own loops, which take
    # float16 and small batched products, let a NaN through.
    is_batched = a.rank == 3 and None not in (extents := (*a.shape[1:], b.shape[-1]))
    if alpha != 0 or a.dtype == "float16" or (is_batched and math.prod(extents) < _FEWEST_FOR_BLAS):
        return _scaled_product(g, dtype, bias, a, b, beta, alpha)
    shape = [*sizes(g, a)[:-1], *sizes(g, b)[a.rank - 1 :]]
    return filled(g, 0 if beta == 0 else g.Mul(bias, beta), shape, dtype)


def _window(rank: int, strides: Any, padding: Any, dilation: Any) -> dict[str, list[int]]:
    window = {"strides": listed(strides, rank), "dilations": listed(dilation, rank)}
    return window | {"pads": listed(padding, rank) * 2}


@defines("convolution")
def _convolution(g: Writer, _: str, x: Tensor, weights: Tensor, bias: Any, *more: Any) -> Tensor:
    *steps, is_transposed, output_padding, groups = more
    window = _window(x.rank - 2, *steps)
    if is_transposed:
        window["output_padding"] = listed(output_padding, x.rank - 2)
    return (g.ConvTranspose if is_transposed else g.Conv)(x, weights, bias, group=groups, **window)


def _pool(
    g: Writer, onnx: str, rank: int, x: Tensor, window: Any, *more: Any, **options: Any
) -> Any:
    """Write a pool, whose input may lack the batch axis, as PyTorch allows."""
    strides, padding, dilation, is_rounded_up = more
    options |= _window(rank, strides or window, padding, dilation)
    options |= {"kernel_shape": listed(window, rank), "ceil_mode": int(is_rounded_up)}
    if x.rank == rank + 2:
        return getattr(g, onnx)(x, **options)
    return [
        g.Squeeze(each, ints(0)) for each in getattr(g, onnx)(g.Unsqueeze(x, ints(0)), **options)
    ]


def _max_pool(rank: int, g: Writer, x: Tensor, *given: Any) -> list[Tensor]:
    peaks, places = _pool(g, "MaxPool", rank, x, *given, outputs=2)
    plane = typed(g, product(g, sizes(g, x)[-rank:]), "int64")
    return [peaks, g.Sub(places, g.Mul(g.Div(places, plane), plane))]


def _sum_pool(rank: int, g: Writer, x: Tensor, *given: Any) -> Tensor:
    """Convolve with ones, which is exact where an average times its count is not."""
    require(x.dtype.startswith("float"), "integers")
    window, strides, before = (listed(each, rank) for each in given[:3])
    after = list(before)
    for i, extent in enumerate(x.shape[-rank:] if given[3] else ()):
        spare = -(extent + 2 * before[i] - window[i]) % strides[i]
        after[i] += spare if before[i] + spare < window[i] else 0
    x, outer = g.cast(x, "float32" if x.dtype == "float16" else None), sizes(g, x)[:-rank]
    planes = shaped(g, x, [product(g, outer), 1, *sizes(g, x)[-rank:]])
    ones = np.ones([1, 1, *window], x.dtype)
    total = g.Conv(planes, ones, strides=strides, pads=before + after)
    require(None not in x.shape[-rank:], "dynamic sizes")
    return shaped(g, total, [*outer, *total.shape[2:]])


def _average_pool(rank: int, g: Writer, x: Tensor, *given: Any) -> Tensor:
    window, strides, padding, is_rounded_up, counts_padding, divisor = given
    if divisor is not None:
        total = _sum_pool(rank, g, x, window, strides or window, padding, is_rounded_up)
        return g.Div(total, divisor)
    steps, options = (
        (strides, padding, 1, is_rounded_up),
        {"count_include_pad": int(counts_padding)},
    )
    return _pool(g, "AveragePool", rank, x, window, *steps, outputs=1, **options)[0]


defines("max_pool2d_with_indices")(lambda g, _, *given: _max_pool(2, g, *given))
defines("max_pool3d_with_indices")(lambda g, _, *given: _max_pool(3, g, *given))
defines("avg_pool2d")(lambda g, _, *given: _average_pool(2, g, *given))
defines("avg_pool3d")(lambda g, _, *given: _average_pool(3, g, *given))


def _adaptive_windows(extent: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's positions, with its last repeated to fill a row, and which are not."""
    cuts = np.arange(count + 1) * extent
    starts, ends = cuts[:-1, None] // count, -(-cuts[1:, None] // count)
    places = starts + np.arange((ends - starts).max())
    return np.minimum(places, ends - 1), places < ends


@defines("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(g: Writer, dtype: str, x: Tensor, counts: Sequence[int]) -> Tensor:
    """Average an axis at a time: gather each window's elements, and mask those past its end."""
    x, shape = g.cast(x, dtype), x.shape
    for axis, count in enumerate(counts, x.rank - len(counts)):
        if count != shape[axis]:
            places, is_inside = _adaptive_windows(shape[axis], count)
            spread = (..., *[None] * (x.rank - axis - 1))
            taken = g.Where(is_inside[spread], g.Gather(x, places, axis=axis), 0)
            total = g.ReduceSum(taken, ints(axis + 1), keepdims=0)
            x = g.Div(total, is_inside.sum(1)[spread].astype(dtype))
    return x


@defines("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(g: Writer, _: str, x: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """Gather each window from its flattened image, and find its first largest element."""
    rank, table = len(counts), np.zeros((1, 1), np.int64)
    for extent, count in zip(x.shape[-rank:], counts, strict=True):
        places = _adaptive_windows(extent, count)[0]
        table = table[:, None, :, None] * extent + places[:, None, :]
        table = table.reshape(len(table) * count, -1)
    outer = sizes(g, x)[:-rank]
    taken = g.Gather(shaped(g, x, [*outer, math.prod(x.shape[-rank:])]), table, axis=-1)
    starts = np.arange(len(table)) * table.shape[1]
    found = g.Gather(table.ravel(), g.Add(g.ArgMax(taken, axis=-1, keepdims=0), starts))
    return [shaped(g, y, [*outer, *counts]) for y in (g.ReduceMax(taken, ints(-1)), found)]


@defines("_upsample_bilinear2d_aa")
def _antialiased(g: Writer, dtype: str, x: Tensor, counts: Sequence[int], *more: Any) -> Tensor:
    """Resize an axis at a time, under a triangle that is as wide as two of the larger pixels."""
    require(x.dtype.startswith("float"), "integers")
    (corners, *factors), shape, x = more, x.shape, g.cast(x, dtype)
    for axis, count, factor in zip((2, 3), counts, factors, strict=True):
        if count == (extent := shape[axis]):
            continue
        scale = 1 / factor if factor else extent / count
        scale = ((extent - 1) / (count - 1) if count > 1 else 0) if corners else scale
        centres, reach = scale * (np.arange(count)[:, None] + 0.5), max(scale, 1)
        starts = np.maximum(centres - reach + 0.5, 0).astype(np.int64)
        ends = np.minimum(centres + reach + 0.5, extent).astype(np.int64)
        places = starts + np.arange((ends - starts).max())
        shares = np.maximum(1 - abs(places + 0.5 - centres) / reach, 0) * (places < ends)
        shares, spread = shares / shares.sum(1, keepdims=True), (..., *[None] * (3 - axis))
        taken = g.Gather(x, np.minimum(places, ends - 1), axis=axis)
        terms = g.Where((places < ends)[spread], g.Mul(taken, shares[spread].astype(dtype)), 0)
        x = g.ReduceSum(terms, ints(axis + 1), keepdims=0)
    return x


@defines("grid_sampler_2d grid_sampler_3d")
def _grid_sample(g: Writer, _: str, x: Tensor, grid: Tensor, *given: Any) -> Tensor:
    mode, padding = ("linear", "nearest", "cubic")[given[0]], _PADDINGS[given[1]]
    if mode == "nearest":  # PyTorch takes a NaN as outside the image, where ONNX gives a NaN
        grid = g.Where(g.Equal(grid, grid), grid, -1 if given[1] else -math.inf)
    return g.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=int(given[2]))


@defines("_native_batch_norm_legit_no_training")
def _batch_norm(g: Writer, dtype: str, x: Tensor, scale: Any, bias: Any, *more: Any) -> Any:
    mean, variance, _, epsilon = more
    scale = scale or filled(g, 1, mean.shape, x.dtype)
    bias = bias or filled(g, 0, mean.shape, x.dtype)
    nothing = g.constant(np.empty(0, dtype))
    return [g.BatchNormalization(x, scale, bias, mean, variance, epsilon=epsilon), nothing, nothing]


@defines("native_batch_norm")
def _batch_norm_unless_training(*given: Any) -> Any:
    require(not given[-3], "training")
    return _batch_norm(*given[:-3], *given[-2:])


def _standardised(g: Writer, x: Tensor, count: int, epsilon: float) -> list[Tensor]:
    """Return `x` standardised over its last `count` axes, its mean, and 1 / its deviation."""
    axes = ints([*range(-count, 0)])
    centred = g.Sub(x, mean := g.ReduceMean(x, axes))
    inverse = g.Reciprocal(g.Sqrt(g.Add(g.ReduceMean(g.Mul(centred, centred), axes), epsilon)))
    return [g.Mul(centred, inverse), mean, inverse]


def _affine(g: Writer, x: Tensor, scale: Any, bias: Any, shape: Sequence[Any]) -> Tensor:
    for how, given in ((g.Mul, scale), (g.Add, bias)):
        x = x if given is None else how(x, shaped(g, g.cast(given, x.dtype), shape))
    return x


@defines("native_layer_norm")
def _layer_norm(g: Writer, dtype: str, x: Tensor, shape: Sequence[Any], *more: Any) -> Any:
    scale, bias, epsilon = more
    result, *statistics = _standardised(g, g.cast(x, dtype), len(shape), epsilon)
    return [_affine(g, result, scale, bias, shape), *statistics]


@defines("native_group_norm")
def _group_norm(g: Writer, dtype: str, x: Tensor, scale: Any, bias: Any, *more: Any) -> Any:
    _, channels, _, groups, epsilon = more
    batch, _, *space = sizes(g, x)
    grouped = shaped(g, g.cast(x, dtype), [batch, groups, channels // groups, *space])
    result, *statistics = _standardised(g, grouped, x.rank - 1, epsilon)
    result = _affine(g, result, scale, bias, [groups, channels // groups, *[1] * len(space)])
    return [
        shaped(g, result, sizes(g, x)),
        *(shaped(g, each, [batch, groups]) for each in statistics),
    ]


@defines("_scaled_dot_product_flash_attention_for_cpu")
def _attention(g: Writer, dtype: str, query: Tensor, key: Tensor, value: Tensor, *more: Any) -> Any:
    dropout, is_causal, mask, scale = more
    require(not dropout, "dropout")
    operands = [g.cast(x, dtype) for x in (query, key, value)]
    mask = mask and g.cast(mask, dtype)
    if mask and mask.shape[-1] == 1:  # a mask with fewer keys would hide the others
        mask = g.Expand(mask, g.Shape(key, start=2, end=3))
    result, _, _, scores, _ = g.Attend(
        *operands, mask, outputs=5, scale=scale and float(scale), right=0 if is_causal else -1
    )
    totals = OPERATORS["logsumexp"](g, scores, -1)
    return [result, g.Where(g.Equal(totals, -math.inf), 0, totals)]
