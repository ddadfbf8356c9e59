"""This module defines ATen's operators that make, view, pad and join tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmsched.frontends.ops.table import OPERATORS, Tensor, Writer, ints
from tvmsched.frontends.pytorch.table import (
    defines,
    filled,
    shaped,
    size,
    sizes,
    typed,
    vector,
)

_END = (1 << 63) - 1

defines("alias clone detach lift_fresh lift_fresh_copy _to_copy")(lambda g, dtype, x, *_: x)
defines("view _unsafe_view")(lambda g, _, x, shape: shaped(g, x, shape))
defines("permute")(lambda g, _, x, dims: OPERATORS["transpose"](g, x, dims))
defines("unsqueeze")(lambda g, _, x, dim: g.Unsqueeze(x, ints(dim)))
defines("sym_size.int")(lambda g, _, x, dim: typed(g, size(g, x, dim), "int64"))
defines("scalar_tensor")(lambda g, dtype, value, *_: typed(g, value, dtype))
defines("full")(lambda g, dtype, shape, value, *_: filled(g, value, shape, dtype))
defines("full_like fill.Scalar")(
    lambda g, dtype, x, value, *_: filled(g, value, sizes(g, x), dtype)
)
defines("empty.memory_format empty_strided empty_permuted")(
    lambda g, dtype, shape, *_: filled(g, 0, shape, dtype)
)
defines("copy")(lambda g, dtype, x, source, _: filled(g, source, sizes(g, x), dtype))


@defines("arange.start_step")
def _arange(g: Writer, dtype: str, *given: Any) -> Tensor:
    wide = "float64" if any(isinstance(x, float) for x in given[:3]) else "int64"
    return g.Range(*(typed(g, x, wide) for x in given[:3]))


@defines("expand")
def _expand(g: Writer, _: str, x: Tensor, shape: Sequence[Any], __: bool) -> Tensor:
    return g.Expand(x, vector(g, *(1 if each == -1 else each for each in shape)))


@defines("squeeze.dims")
def _squeeze(g: Writer, _: str, x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = [dim for dim in dims if x.rank and x.shape[dim] == 1]
    return g.Squeeze(x, ints(axes)) if axes else x


@defines("slice.Tensor")
def _slice(g: Writer, _: str, x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    bounds = start or 0, _END if end is None else end, dim, step
    return g.Slice(x, *(vector(g, each) for each in bounds))


@defines("select.int")
def _select(g: Writer, _: str, x: Tensor, dim: int, index: Any) -> Tensor:
    if isinstance(index, Tensor):
        return g.Gather(x, index, axis=dim)
    return g.Squeeze(_slice(g, _, x, dim, index, index + 1 or None, 1), ints(dim))


@defines("split_with_sizes")
def _split(g: Writer, _: str, x: Tensor, lengths: Sequence[Any], dim: int) -> list[Tensor]:
    return g.Split(x, vector(g, *lengths), axis=dim, outputs=len(lengths))


@defines("cat")
def _cat(g: Writer, dtype: str, tensors: Sequence[Tensor], dim: int) -> Tensor:
    kept = [x for x in tensors if x.shape != (0,)] or tensors  # PyTorch skips these
    return g.Concat(*(g.cast(x, dtype) for x in kept), axis=dim)


@defines("repeat")
def _repeat(g: Writer, _: str, x: Tensor, counts: Sequence[Any]) -> Tensor:
    if not counts:
        return x
    return g.Tile(shaped(g, x, [*[1] * (len(counts) - x.rank), *sizes(g, x)]), vector(g, *counts))


@defines("flip")
def _flip(g: Writer, _: str, x: Tensor, dims: Sequence[int]) -> Tensor:
    ones = np.ones(len(dims), np.int64)
    return g.Slice(x, -ones, -_END * ones, ints(dims), -ones) if dims and x.rank else x


@defines("constant_pad_nd")
def _pad(g: Writer, dtype: str, x: Tensor, pads: Sequence[Any], value: Any) -> Tensor:
    axes = [x.rank - 1 - i for i in range(len(pads) // 2)]
    if not axes:
        return x
    return g.Pad(x, vector(g, *pads[::2], *pads[1::2]), typed(g, value, x.dtype), ints(axes))


@defines("slice_scatter")
def _slice_scatter(g: Writer, _: str, x: Tensor, new: Tensor, dim: int, *span: Any) -> Tensor:
    kept = range(length := x.shape[dim])[slice(*span)]
    if not kept:
        return x
    if kept.step == 1:
        parts = _slice(g, _, x, dim, 0, kept.start, 1), _slice(g, _, x, dim, kept.stop, None, 1)
        return g.Concat(parts[0], g.cast(new, x.dtype), parts[1], axis=dim)
    places = np.arange(length)
    places[kept] = length + np.arange(len(kept))
    return g.Gather(g.Concat(x, g.cast(new, x.dtype), axis=dim), places, axis=dim)
