"""These operators take a sparse matrix as its three tensors: `data`, `indices` and `indptr`.

The matrix is in compressed sparse rows. Where `data` has three axes, each entry is a block of the
last two. The kernels trust the indices.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import sym, te, tirx, topi
from tvm.tirx import Expr

from topi_ext import serial, sorting
from topi_ext.library import require_rank


def _height(data: te.Tensor, indptr: te.Tensor) -> Expr:
    return sym.Analyzer().simplify((indptr.shape[0] - 1) * (data.shape[1] if data.ndim > 1 else 1))


def _dot(parts: Sequence[te.Tensor], row: Expr, dense: Callable[[Expr], Expr]) -> Expr:
    """Return the product of one of the matrix's rows with the vector whose elements are `dense`."""
    data, indices, indptr = parts
    require_rank("a sparse matrix's data", data, 1, 2, 3)
    within = [row % data.shape[1]] if data.ndim > 1 else []
    row = row // data.shape[1] if within else row
    start = indptr(row)
    k = te.reduce_axis((0, indptr(row + 1) - start), "k")
    if data.ndim < 3:
        return te.sum(data(start + k, *within) * dense(indices(start + k)), axis=k)
    c = te.reduce_axis((0, data.shape[2]), "c")
    column = indices(start + k) * data.shape[2] + c
    return te.sum(data(start + k, *within, c) * dense(column), axis=[k, c])


def matmul(
    data: te.Tensor, indices: te.Tensor, indptr: te.Tensor, b: te.Tensor, name: str = "spmm"
) -> te.Tensor:
    """Return the sparse matrix times the matrix or vector `b`."""

    def element(row: Expr, *column: Expr) -> Expr:
        return _dot((data, indices, indptr), row, lambda k: b(k, *column))

    return te.compute((_height(data, indptr), *list(b.shape)[1:]), element, name)


def _along(x: te.Tensor, parts: Sequence[te.Tensor], axis: int) -> te.Tensor:
    """Apply the sparse matrix to each of the vectors that lie along an axis of `x`."""
    shape = list(x.shape)
    shape[axis] = _height(parts[0], parts[2])

    def element(*at: Expr) -> Expr:
        return _dot(parts, at[axis], lambda k: x(*at[:axis], k, *at[axis + 1 :]))

    return te.compute(shape, element, "sparse_dense")


def sparse_dense(
    dense_data: te.Tensor,
    sparse_data: te.Tensor,
    sparse_indices: te.Tensor,
    sparse_indptr: te.Tensor,
    sparse_lhs: bool = False,
) -> te.Tensor:
    """Return `dense @ sparse.T`, or with `sparse_lhs`, `sparse @ dense.T`."""
    require_rank("sparse_dense: the dense matrix", dense_data, 2)
    parts = sparse_data, sparse_indices, sparse_indptr
    if not sparse_lhs:
        return _along(dense_data, parts, 1)
    shape = _height(sparse_data, sparse_indptr), dense_data.shape[0]
    return te.compute(
        shape, lambda i, j: _dot(parts, i, lambda k: dense_data(j, k)), "sparse_dense"
    )


def sparse_conv2d(
    dense_data: te.Tensor,
    sparse_data: te.Tensor,
    sparse_indices: te.Tensor,
    sparse_indptr: te.Tensor,
    layout: str = "NHWC",
) -> te.Tensor:
    """Convolve with a window of 1 by 1, whose weights have a row for each output channel."""
    require_rank("sparse_conv2d: the images", dense_data, 4)
    return _along(dense_data, (sparse_data, sparse_indices, sparse_indptr), layout.index("C"))


def sparse_add(
    dense_data: te.Tensor,
    sparse_data: te.Tensor,
    sparse_indices: te.Tensor,
    sparse_indptr: te.Tensor,
) -> te.Tensor:
    """Return the sum of a dense matrix and a sparse one."""
    require_rank("sparse_add: the dense matrix", dense_data, 2)
    dtype = str(sparse_data.dtype)
    require_rank("sparse_add: the sparse matrix's data", sparse_data, 1)

    def element(i: Expr, j: Expr) -> Expr:
        start = sparse_indptr(i)
        k = te.reduce_axis((0, sparse_indptr(i + 1) - start), "k")
        is_here = tirx.EQ(sparse_indices(start + k).astype("int64"), j.astype("int64"))
        return te.sum(tirx.Select(is_here, sparse_data(start + k), tirx.const(0, dtype)), axis=k)

    return topi.add(dense_data, te.compute(dense_data.shape, element, "sparse_add"))


def sparse_transpose(
    sparse_data: te.Tensor, sparse_indices: te.Tensor, sparse_indptr: te.Tensor
) -> list[te.Tensor]:
    """Return the three tensors of a square matrix's transpose."""
    require_rank("sparse_transpose: the data", sparse_data, 1)
    order = sorting.argsort(sparse_indices, dtype="int64")
    entries, rows = sparse_data.shape, sparse_indptr.shape

    def row_of(shape: Sequence[Expr], element: Callable[[Expr], Expr]) -> te.Tensor:
        return te.compute((1, *shape), lambda _, i: element(i).astype("int64"), "row")

    owners = serial.search(row_of(rows, sparse_indptr), row_of(entries, order), right=True)
    columns = row_of(entries, lambda i: sparse_indices(order(i)))
    starts = serial.search(columns, row_of(rows, lambda i: i), right=False)
    return [
        te.compute(entries, lambda i: sparse_data(order(i)), "data"),
        te.compute(entries, lambda i: (owners(0, i) - 1).astype("int32"), "indices"),
        te.compute(rows, lambda i: starts(0, i).astype("int32"), "indptr"),
    ]
