"""This module defines ATen's operators that make, view, join and index tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmsched.frontends.ops.table import OPERATORS, Tensor, Writer, ints
from tvmsched.frontends.pytorch.table import (
    defines,
    filled,
    require,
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
    return g.Tile(shaped(g, x, [*[1] * (len(counts) - x.rank), *sizes(g, x)]), vector(g, *counts))


@defines("flip")
def _flip(g: Writer, _: str, x: Tensor, dims: Sequence[int]) -> Tensor:
    ones = np.ones(len(dims), np.int64)
    return g.Slice(x, -ones, -_END * ones, ints(dims), -ones) if dims and x.rank else x


@defines("constant_pad_nd")
def _pad(g: Writer, dtype: str, x: Tensor, pads: Sequence[Any], value: Any) -> Tensor:
    axes = [x.rank - 1 - i for i in range(len(pads) // 2)]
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


def _from_the_front(g: Writer, indices: Tensor, x: Tensor, dim: int) -> Tensor:
    """Push negative indices out of range: these operators refuse them, but ONNX would wrap them."""
    indices = g.cast(indices, "int64")
    return g.Where(g.Less(indices, 0), g.Sub(indices, size(g, x, dim)), indices)


@defines("embedding")
def _embedding(g: Writer, _: str, table: Tensor, indices: Tensor, *__: Any) -> Tensor:
    return g.Gather(table, _from_the_front(g, indices, table, 0))


@defines("index_select")
def _index_select(g: Writer, _: str, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    return g.Gather(x, _from_the_front(g, shaped(g, indices, [-1]), x, dim), axis=dim)


@defines("gather")
def _gather(g: Writer, _: str, x: Tensor, dim: int, indices: Tensor, __: bool) -> Tensor:
    return g.GatherElements(x, _from_the_front(g, indices, x, dim), axis=dim)


def _scatter(reduction: str, g: Writer, x: Tensor, dim: int, indices: Tensor, new: Any) -> Tensor:
    shape = sizes(g, indices)
    if isinstance(new, Tensor) and new.rank:
        new = g.Slice(new, ints([0] * len(shape)), vector(g, *shape))
    places = _from_the_front(g, indices, x, dim)
    return g.ScatterElements(
        x, places, filled(g, new, shape, x.dtype), axis=dim, reduction=reduction
    )


defines("scatter.src scatter.value")(lambda g, _, *given: _scatter("none", g, *given))
defines("scatter_add")(lambda g, _, *given: _scatter("add", g, *given))


@defines("index.Tensor _unsafe_index.Tensor")
def _index(g: Writer, _: str, x: Tensor, given: Sequence[Tensor | None]) -> Tensor:
    found = {axis: each for axis, each in enumerate(given) if each is not None}
    require(all(each.dtype in ("int32", "int64") for each in found.values()), "a mask")
    axes, indices = list(found), [g.cast(each, "int64") for each in found.values()]
    if len(axes) == 1:
        return g.Gather(x, indices[0], axis=axes[0])
    shape = g.Shape(g.Max(*indices))
    places = g.Concat(*(g.Unsqueeze(g.Expand(each, shape), ints(-1)) for each in indices), axis=-1)
    moved = g.Transpose(x, perm=[*axes, *(axis for axis in range(x.rank) if axis not in found)])
    result, count = g.GatherND(moved, places), places.rank - 1
    # Indices that stand together keep their place, and others go first.
    before = axes[0] if all(b == a + 1 for a, b in itertools.pairwise(axes)) else 0
    order = [*range(count, count + before), *range(count), *range(count + before, result.rank)]
    return OPERATORS["transpose"](g, result, order)
