"""This module defines ATen's sorts, searches, histograms and running totals."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tvmsched.frontends.ops.table import Tensor, Writer, ints
from tvmsched.frontends.pytorch.table import (
    along_an_axis,
    defines,
    filled,
    product,
    require,
    shaped,
    size,
    sizes,
    typed,
    vector,
)


@defines("topk")
@along_an_axis
def _top(g: Writer, _: str, x: Tensor, count: Any, dim: int, largest: bool, *__: Any) -> Any:
    require(isinstance(count, int), "a dynamic count")
    return g.TopK(x, ints(count), axis=dim, largest=int(largest), outputs=2)


@defines("sort", cpu_only=True)
@along_an_axis
def _sort(g: Writer, _: str, x: Tensor, dim: int, descending: bool) -> Any:
    """Sort stably, with NaN as the largest."""
    return g.TopK(x, vector(g, size(g, x, dim)), axis=dim, largest=int(descending), outputs=2)


defines("sort.stable", cpu_only=True)(lambda g, dtype, x, _, *more: _sort(g, dtype, x, *more))


def _running(function: str) -> Any:
    return along_an_axis(
        lambda g, dtype, x, dim, *_: g.Running(g.cast(x, dtype), function=function, axis=dim)
    )


def _running_extremum(function: str) -> Any:
    def definition(g: Writer, _: str, x: Tensor, dim: int) -> list[Tensor]:
        """Find each extremum, and the last place that has it, or that has a NaN."""
        values = g.Running(x, function=function, axis=dim)
        places = g.Range(*(typed(g, each, "int64") for each in (0, size(g, x, dim), 1)))
        places = shaped(g, places, [-1, *[1] * (x.rank - 1 - x.axis(dim))])
        is_record = g.Or(g.Equal(x, values), g.Not(g.Equal(x, x)))
        return [values, g.Running(g.Where(is_record, places, 0), function="max", axis=dim)]

    return along_an_axis(definition)


defines("cumsum")(
    along_an_axis(lambda g, dtype, x, dim, _: g.CumSum(g.cast(x, dtype), np.array(dim)))
)
defines("cumprod", cpu_only=True)(_running("prod"))
defines("logcumsumexp", cpu_only=True)(_running("logsumexp"))
defines("cummax", cpu_only=True)(_running_extremum("max"))
defines("cummin", cpu_only=True)(_running_extremum("min"))


def _example(x: Any) -> Any:
    """Return a value that PyTorch promotes as it does `x`."""
    if not isinstance(x, Tensor):
        return x
    return torch.empty([1] * x.rank, dtype=getattr(torch, x.dtype), device="meta")


@defines("searchsorted.Tensor searchsorted.Scalar", cpu_only=True)
def _search(g: Writer, _: str, rows: Tensor, values: Any, *more: Any) -> Tensor:
    _, right, side, order = more
    with torch.utils._python_dispatch._disable_current_modes():
        dtype = str(torch.result_type(_example(rows), _example(values))).removeprefix("torch.")
    shape = sizes(g, values) if isinstance(values, Tensor) else []
    (*outer, length), wide = sizes(g, rows), "float64" if "float" in dtype else "int64"
    if order is not None:
        rows = g.GatherElements(rows, order, axis=-1)
    rows, values = (g.cast(typed(g, x, dtype), wide) for x in (rows, values))
    rows = shaped(g, rows, [height := product(g, outer), length])
    values = shaped(g, values, [height, product(g, shape[len(outer) :])])
    function = "right" if right or side == "right" else "left"
    return shaped(g, g.Search(rows, values, function=function), shape)


@defines("bucketize.Tensor bucketize.Scalar", cpu_only=True)
def _bucketize(g: Writer, dtype: str, values: Any, rows: Tensor, *more: Any) -> Tensor:
    return _search(g, dtype, rows, values, *more, None, None)


@defines("repeat_interleave.Tensor", cpu_only=True)
def _repeated_places(g: Writer, _: str, counts: Tensor, total: Any) -> Tensor:
    require(total is not None, "no output_size")
    counts, total = g.cast(counts, "int64"), typed(g, total, "int64")
    fits = g.And(g.GreaterOrEqual(counts, 0), g.Equal(g.ReduceSum(counts), total))
    fault = "the repeats must not be negative, and must add up to output_size"
    counts = g.Require(counts, fits, fault=fault)
    return _search(
        g, _, g.CumSum(counts, np.array(0)), g.Range(0, total, 1), False, True, None, None
    )


@defines("histc", cpu_only=True)
def _histogram(g: Writer, dtype: str, x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    require(x.dtype in ("float32", "float64") and low <= high, "such a type or range")
    x, is_given = shaped(g, x, [product(g, sizes(g, x))]), low != high or 0 in x.shape
    low, high = (typed(g, end, dtype) for end in (low, high))
    low, high = (low, high) if is_given else (g.ReduceMin(x), g.ReduceMax(x))
    margin = g.cast(g.Equal(low, high), dtype)
    low, high = g.Sub(low, margin), g.Add(high, margin)
    is_finite = g.And(g.Greater(low, -np.inf), g.Less(high, np.inf))
    low = g.Require(low, is_finite, fault="a histogram's range must be finite")
    is_inside = g.And(g.GreaterOrEqual(x, low), g.LessOrEqual(x, high))
    places = g.Where(is_inside, g.Div(g.Mul(g.Sub(x, low), bins), g.Sub(high, low)), 0)
    places, counts = g.Clip(g.cast(places, "int64"), 0, bins - 1), filled(g, 0, [bins], "int64")
    return g.ScatterElements(counts, places, g.cast(is_inside, "int64"), reduction="add")
