"""This module defines the operators on sparse tensors, as lists of coordinates or as CSR."""

from __future__ import annotations

import math
from typing import Any

from tvmsched.errors import ModelError
from tvmsched.frontends.ops.indexing import in_range, strides_of, topk, unravel_index
from tvmsched.frontends.ops.table import (
    OPERATORS,
    Shortened,
    Tensor,
    Writer,
    as_scalar,
    ints,
    library,
    listed,
    operator,
)
from tvmsched.frontends.ops.transform import counting, cut, shaped


@operator("sparse_to_dense", 2, either="default_value")
def sparse_to_dense(
    g: Writer,
    sparse_indices: Tensor,
    sparse_values: Tensor,
    output_shape: Any,
    default_value: Any = 0,
) -> Tensor:
    count = math.prod(sparse_indices.shape[:1])
    places = shaped(g, g.cast(sparse_indices, "int64"), [count, len(listed(output_shape))])
    filled = g.Expand(as_scalar(g, default_value, sparse_values.dtype), ints(output_shape))
    return g.ScatterND(filled, places, OPERATORS["broadcast_to"](g, sparse_values, [count]))


@operator("sparse_reshape", 3, results=2)
def sparse_reshape(
    g: Writer, sparse_indices: Tensor, prev_shape: Tensor, new_shape: Tensor
) -> list[Tensor]:
    """Return the coordinates in a new shape, and that shape with its -1 worked out."""
    old, new, places = (g.cast(x, "int64") for x in (prev_shape, new_shape, sparse_indices))
    if places.shape[1:] != old.shape:
        raise ModelError(f"the coordinates {places.shape} don't fit a shape of {old.shape}")
    rest = g.Div(g.ReduceProd(old), g.Max(g.Abs(g.ReduceProd(new)), 1))
    new = g.Where(g.Less(new, 0), rest, new)
    flat = OPERATORS["sum"](g, g.Mul(places, strides_of(g, old)), 1)
    places = g.Transpose(unravel_index(g, flat, new), perm=[1, 0])
    return [g.cast(places, sparse_indices.dtype), g.cast(new, new_shape.dtype)]


@operator("sparse_fill_empty_rows", 3, results=3, shortens=True)
def sparse_fill_empty_rows(
    g: Writer,
    sparse_indices: Tensor,
    sparse_values: Tensor,
    default_value: Tensor,
    rows: Any,
) -> list[Any]:
    """Give each row that has no entry one at its start.

    Returns the coordinates and the values, in order of their rows, and which rows were empty.
    """
    count, rank = sparse_indices.shape
    given, every = g.cast(sparse_indices, "int64"), counting(g, rows)
    owners = shaped(g, cut(g, given, 1, 0, 1), [count])
    ones, zeros = OPERATORS["ones"](g, [rows], "int64"), OPERATORS["zeros"](g, [count], "int64")
    is_empty = g.cast(empty := g.ScatterElements(ones, owners, zeros), "bool")
    keys = g.Concat(owners, g.Where(is_empty, every, rows), axis=0)
    order = topk(g, keys, 0, 0, "indices", True, "int64")
    starts = g.Pad(shaped(g, every, [rows, 1]), ints([0, 0, 0, rank - 1]))
    filling = g.Expand(as_scalar(g, default_value, sparse_values.dtype), ints(rows))
    joined = (
        g.cast(g.Concat(given, starts, axis=0), sparse_indices.dtype),
        g.Concat(sparse_values, filling, axis=0),
    )
    total = g.Add(g.ReduceSum(empty), count)
    return [*(Shortened(g.Gather(x, order), total) for x in joined), is_empty]


def _csr(g: Writer, data: Tensor, indices: Tensor, indptr: Tensor, width: Any) -> list[Tensor]:
    """Return a matrix's three tensors, checked so that no kernel reads out of range."""
    if indices.shape != data.shape[:1] or indptr.rank != 1:
        raise ModelError(f"{data.shape}, {indices.shape} and {indptr.shape} are no CSR matrix")
    blocks = width // (data.shape[2] if data.rank == 3 else 1)
    return [data, in_range(g, indices, blocks), in_range(g, indptr, data.shape[0] + 1)]


@operator("nn.sparse_dense", 4)
def sparse_dense(
    g: Writer,
    dense: Tensor,
    data: Tensor,
    indices: Tensor,
    indptr: Tensor,
    sparse_lhs: bool = False,
) -> Tensor:
    parts = _csr(g, data, indices, indptr, dense.shape[-1])
    return library(g, "sparse_dense", dense, *parts, sparse_lhs=sparse_lhs)


@operator("nn.sparse_add", 4)
def sparse_add(g: Writer, dense: Tensor, data: Tensor, indices: Tensor, indptr: Tensor) -> Tensor:
    if indptr.shape != (dense.shape[0] + 1,):
        raise ModelError(f"an indptr of {indptr.shape} doesn't fit the rows of {dense.shape}")
    return library(g, "sparse_add", dense, *_csr(g, data, indices, indptr, dense.shape[-1]))


@operator("nn.sparse_transpose", 3, results=3)
def sparse_transpose(g: Writer, data: Tensor, indices: Tensor, indptr: Tensor) -> list[Tensor]:
    parts = _csr(g, data, indices, indptr, indptr.shape[0] - 1)
    return library(g, "sparse_transpose", *parts, outputs=3)
