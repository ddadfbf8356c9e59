"""This module defines ATen's operators that gather and scatter."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmsched.frontends.ops.table import OPERATORS, Tensor, Writer, ints
from tvmsched.frontends.pytorch.table import (
    along_an_axis,
    defines,
    filled,
    lifted,
    product,
    require,
    shaped,
    size,
    sizes,
    vector,
)

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _from_the_front(g: Writer, indices: Tensor, x: Tensor, dim: int) -> Tensor:
    """Push negative indices out of range: these operators refuse them, but ONNX would wrap them."""
    indices = g.cast(indices, "int64")
    return g.Where(g.Less(indices, 0), g.Sub(indices, size(g, x, dim)), indices)


@defines("embedding")
def _embedding(g: Writer, _: str, table: Tensor, indices: Tensor, *__: Any) -> Tensor:
    return g.Gather(table, _from_the_front(g, indices, table, 0))


@defines("index_select")
@along_an_axis
def _index_select(g: Writer, _: str, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    return g.Gather(x, _from_the_front(g, shaped(g, indices, [-1]), x, dim), axis=dim)


@defines("gather")
def _gather(g: Writer, _: str, x: Tensor, dim: int, indices: Tensor, __: bool) -> Tensor:
    x = lifted(g, x)
    result = g.GatherElements(x, _from_the_front(g, lifted(g, indices), x, dim), axis=dim)
    return result if indices.rank else shaped(g, result, [])


def _scatter(g: Writer, x: Tensor, dim: int, indices: Tensor, new: Any, reduction: str) -> Tensor:
    if 0 in indices.shape:
        return x
    shape = sizes(g, indices := lifted(g, indices))
    if isinstance(new, Tensor) and new.rank:
        new = g.Slice(new, ints([0] * len(shape)), vector(g, *shape))
    places = _from_the_front(g, indices, x, dim)
    return g.ScatterElements(
        x, places, filled(g, new, shape, x.dtype), axis=dim, reduction=reduction
    )


@defines("scatter.src scatter.value")
@defines("scatter.reduce scatter.value_reduce", cpu_only=True)
@along_an_axis
def _scatter_into(g: Writer, _: str, x: Tensor, dim: int, indices: Tensor, *more: Any) -> Tensor:
    reduction = {"add": "add", "multiply": "mul"}[more[1]] if more[1:] else "none"
    return _scatter(g, x, dim, indices, more[0], reduction)


defines("scatter_add")(lambda *given: _scatter_into(*given, "add"))


def _neutral(reduction: str, dtype: str) -> Any:
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    if dtype == "bool":
        return reduction == "min"
    is_float = dtype.startswith("float")
    low, high = (-math.inf, math.inf) if is_float else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if reduction == "max" else high


@defines("scatter_reduce.two", cpu_only=True)
@along_an_axis
def _scatter_reduce(g: Writer, dtype: str, x: Tensor, dim: int, indices: Tensor, *more: Any) -> Any:
    (new, name, includes_old), shape = more, sizes(g, x)
    result, reduction = g.cast(x, dtype), _REDUCTIONS[name]
    if not includes_old:
        result = _scatter(g, result, dim, indices, _neutral(reduction, dtype), "none")
    result = _scatter(g, result, dim, indices, new, reduction)
    if name != "mean":
        return result
    counts = _scatter(g, filled(g, int(includes_old), shape, "int64"), dim, indices, 1, "add")
    if dtype.startswith("float"):
        return g.Div(result, g.cast(g.Max(counts, 1), dtype))
    return OPERATORS["floor_divide"](g, g.cast(result, "int64"), g.Max(counts, 1))


def _indexed(g: Writer, given: Sequence[Tensor | None]) -> tuple[list[int], list[Tensor]]:
    """Return the axes that have indices, and those indices."""
    found = {axis: each for axis, each in enumerate(given) if each is not None}
    require(all(each.dtype in ("int32", "int64") for each in found.values()), "a mask")
    return list(found), [g.cast(each, "int64") for each in found.values()]


def _coordinates(g: Writer, indices: Sequence[Tensor]) -> Tensor:
    shape = g.Shape(g.Max(*indices))
    return g.Concat(*(g.Unsqueeze(g.Expand(each, shape), ints(-1)) for each in indices), axis=-1)


def _to_the_front(x: Tensor, axes: Sequence[int]) -> list[int]:
    return [*axes, *(axis for axis in range(x.rank) if axis not in axes)]


def _as_numpy_has_it(axes: Sequence[int], count: int, rank: int) -> list[int]:
    """Return the order of a result whose first `count` axes are those of the indices.

    Indices that stand together keep their place, and others go first.
    """
    before = axes[0] if all(b == a + 1 for a, b in itertools.pairwise(axes)) else 0
    return [*range(count, count + before), *range(count), *range(count + before, rank)]


@defines("index.Tensor _unsafe_index.Tensor")
def _index(g: Writer, _: str, x: Tensor, given: Sequence[Tensor | None]) -> Tensor:
    axes, indices = _indexed(g, given)
    if len(axes) == 1:
        return g.Gather(x, indices[0], axis=axes[0])
    places = _coordinates(g, indices)
    result = g.GatherND(g.Transpose(x, perm=_to_the_front(x, axes)), places)
    return OPERATORS["transpose"](g, result, _as_numpy_has_it(axes, places.rank - 1, result.rank))


def _masked_put(g: Writer, x: Tensor, given: Sequence[Any], new: Tensor, adds: bool) -> Tensor:
    """Write where a mask is true. Each such place finds its value by counting those before it."""
    *skipped, mask = given
    require(not any(skipped), "a mask among other indices")
    axis, shape = len(skipped), sizes(g, x)
    after, length = shape[axis + mask.rank :], product(g, sizes(g, mask))
    x, mask = shaped(g, x, [*shape[:axis], length, *after]), shaped(g, mask, [length])
    new = shaped(g, new, [*[1] * x.rank, *sizes(g, new)][-x.rank :])
    if new.shape[axis] != 1:
        flags, fault = g.cast(mask, "int64"), "the mask must be true once for each value"
        fits = g.Equal(g.ReduceSum(flags), count := size(g, new, axis))
        flags = g.Require(flags, fits, fault=fault)
        places = g.Min(g.CumSum(flags, np.array(0)), count)
        new = g.Gather(new, g.Max(g.Sub(places, 1), 0), axis=axis)
    mask = shaped(g, mask, [length, *[1] * len(after)])
    return shaped(g, g.Where(mask, g.Add(x, new) if adds else new, x), shape)


@defines("index_put", cpu_only=True)
def _index_put(g: Writer, _: str, x: Tensor, given: Sequence[Any], new: Tensor, adds: bool) -> Any:
    new = g.cast(new, x.dtype)
    if given[-1] and given[-1].dtype == "bool":
        return _masked_put(g, x, given, new, adds)
    axes, indices = _indexed(g, given)
    places, order, transpose = (
        _coordinates(g, indices),
        _to_the_front(x, axes),
        OPERATORS["transpose"],
    )
    spread = [g.Gather(g.Shape(places), ints(i).reshape(())) for i in range(places.rank - 1)]
    shape = [*spread, *(size(g, x, axis) for axis in order[len(axes) :])]
    shown = _as_numpy_has_it(axes, places.rank - 1, len(shape))
    if new.rank > len(shape):
        new = g.Squeeze(new, ints([*range(new.rank - len(shape))]))
    new = filled(g, new, [shape[i] for i in shown], x.dtype)
    new, reduction = transpose(g, new, np.argsort(shown).tolist()), "add" if adds else "none"
    result = g.ScatterND(transpose(g, x, order), places, new, reduction=reduction)
    return transpose(g, result, np.argsort(order).tolist())
