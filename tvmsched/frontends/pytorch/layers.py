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

defines("mm bmm")(lambda g, _, a, b: g.MatMul(a, b))


@defines("addmm baddbmm")
def _addmm(g: Writer, _: str, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    result = g.MatMul(a, b) if alpha == 1 else g.Mul(g.MatMul(a, b), alpha)
    return result if beta == 0 else g.Add(result, bias if beta == 1 else g.Mul(bias, beta))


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


def _average_pool(rank: int, g: Writer, x: Tensor, *given: Any) -> Tensor:
    window, strides, padding, is_rounded_up, counts_padding, divisor = given
    require(divisor is None, "divisor_override")
    steps, options = (
        (strides, padding, 1, is_rounded_up),
        {"count_include_pad": int(counts_padding)},
    )
    return _pool(g, "AveragePool", rank, x, window, *steps, outputs=1, **options)[0]


defines("max_pool2d_with_indices")(lambda g, _, *given: _max_pool(2, g, *given))
defines("max_pool3d_with_indices")(lambda g, _, *given: _max_pool(3, g, *given))
defines("avg_pool2d")(lambda g, _, *given: _average_pool(2, g, *given))
defines("avg_pool3d")(lambda g, _, *given: _average_pool(3, g, *given))


@defines("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(g: Writer, dtype: str, x: Tensor, counts: Sequence[int]) -> Tensor:
    """Average an axis at a time: gather each window's elements, and mask those past its end."""
    x, shape = g.cast(x, dtype), x.shape
    for axis, count in enumerate(counts, x.rank - len(counts)):
        cuts = np.arange(count + 1) * shape[axis]
        starts, ends = cuts[:-1, None] // count, -(-cuts[1:, None] // count)
        if count != shape[axis]:
            places, spread = (
                starts + np.arange((ends - starts).max()),
                (..., *[None] * (x.rank - axis - 1)),
            )
            taken = g.Gather(x, np.minimum(places, ends - 1), axis=axis)
            total = g.ReduceSum(
                g.Where((places < ends)[spread], taken, 0), ints(axis + 1), keepdims=0
            )
            x = g.Div(total, (ends - starts)[:, 0][spread].astype(dtype))
    return x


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
