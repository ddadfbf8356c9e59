"""Compressed sparse row matrices have placeholders, arrays, and products with dense ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from topi_ext import sparse_layers
from topi_ext.library import require_rank, require_same
from tvmsched.errors import InputError, reason
from tvmsched.runtime.devices import arrays

__all__ = ["array", "csrmm", "csrmv", "placeholder", "spmm", "spmv"]


@dataclass(eq=False)
class CSRPlaceholder:
    """This stands for a CSR matrix. A function takes its `data`, `indices` and `indptr`."""

    shape: tuple[Any, Any]
    dtype: str
    data: te.Tensor
    indices: te.Tensor
    indptr: te.Tensor
    stype: str = "csr"


def placeholder(
    shape: Any, nonzeros: Any = None, dtype: str = "float32", name: str = "placeholder"
) -> CSRPlaceholder:
    """Return a placeholder for a CSR matrix, whose sizes may be `te.var`s.

    By default the number of non-zeros is a `te.var`, so that any matrix fits.
    """
    if len(shape) != 2:
        raise InputError(f"a CSR matrix has two axes, not the shape {shape}")
    rows, columns = map(tirx.convert, shape)
    count = te.var(f"{name}_nonzeros") if nonzeros is None else nonzeros
    data = te.placeholder((count,), dtype, f"{name}_data")
    indices = te.placeholder((count,), "int32", f"{name}_indices")
    indptr = te.placeholder((rows + 1,), "int32", f"{name}_indptr")
    return CSRPlaceholder((rows, columns), str(dtype), data, indices, indptr)


@dataclass(eq=False)
class CSRArray:
    """A CSR matrix is three arrays on one device."""

    shape: tuple[int, int]
    data: arrays.Array
    indices: arrays.Array
    indptr: arrays.Array
    stype: str = "csr"

    @property
    def dtype(self) -> str:
        return self.data.dtype

    def scipy(self) -> Any:
        """Return a copy, as a `scipy.sparse.csr_array`."""
        return _checked(
            tuple(x.numpy() for x in (self.data, self.indices, self.indptr)), self.shape
        )

    def numpy(self) -> np.ndarray:
        """Return a dense copy."""
        return self.scipy().toarray()

    asnumpy = numpy


def _checked(source: Any, shape: Any = None) -> Any:
    import scipy.sparse

    try:
        matrix = scipy.sparse.csr_array(source, shape=shape)
        matrix.check_format(full_check=True)  # the kernels trust the indices
    except (TypeError, ValueError) as error:
        raise InputError(f"not a valid sparse matrix: {reason(error)}") from None
    if matrix.ndim != 2 or max(*matrix.shape, matrix.nnz) >= 1 << 31:
        raise InputError(f"a CSR matrix has two axes and int32 indices: {matrix.shape} won't do")
    return matrix


def array(source: Any, device: Any = "cpu", shape: Any = None) -> CSRArray:
    """Return a copy of any `scipy.sparse` matrix, a dense one, or `(data, indices, indptr)`."""
    matrix = _checked(source, shape)
    parts = matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    data, indices, indptr = (arrays.array(part, device) for part in parts)
    return CSRArray(matrix.shape, data, indices, indptr)


def _matmul(name: str, a: CSRPlaceholder, b: te.Tensor) -> te.Tensor:
    if not isinstance(a, CSRPlaceholder):
        raise InputError(f"{name}: the matrix must be a sparse.placeholder, not {type(a).__name__}")
    require_same(f"{name}: the inner sizes", a.shape[1], b.shape[0])
    require_same(f"{name}: the dtypes", a.dtype, str(b.dtype))
    return sparse_layers.matmul(a.data, a.indices, a.indptr, b, name)


def spmv(a: CSRPlaceholder, x: te.Tensor) -> te.Tensor:
    """Return `a @ x`, for a vector or a single column `x`."""
    require_rank("spmv: x", x, 1, 2)
    return _matmul("spmv", a, x)


def spmm(a: CSRPlaceholder, b: te.Tensor) -> te.Tensor:
    """Return `a @ b`, for a dense matrix `b`."""
    require_rank("spmm: b", b, 2)
    return _matmul("spmm", a, b)


csrmv, csrmm = spmv, spmm
