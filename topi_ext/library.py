"""These are the library's dense operators. They take dynamic shapes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from tvm import sym, te, tirx, topi
from tvm.tirx import Expr

from topi_ext import nn
from tvmsched.errors import InputError


def require_rank(what: str, tensor: Any, *ranks: int) -> None:
    if not isinstance(tensor, te.Tensor) or tensor.ndim not in ranks:
        given = f"rank {tensor.ndim}" if isinstance(tensor, te.Tensor) else type(tensor).__name__
        raise InputError(
            f"{what} must be a tensor of rank {' or '.join(map(str, ranks))}, not {given}"
        )


def require_same(what: str, a: Any, b: Any) -> None:
    """Require equal sizes or types. Different variables fail, since nothing checks them later."""
    is_size = isinstance(a, Expr)
    if not (
        sym.Analyzer().can_prove_equal(a.astype("int64"), b.astype("int64")) if is_size else a == b
    ):
        raise InputError(f"{what} must be the same, not {a} and {b}")


def gemm(a: te.Tensor, b: te.Tensor, trans_a: bool = False, trans_b: bool = False) -> te.Tensor:
    """Return the product of two matrices, either of which may be stored transposed."""
    require_rank("gemm: a", a, 2)
    require_rank("gemm: b", b, 2)
    (m, depth), (other, n) = (
        list(a.shape)[:: -1 if trans_a else 1],
        list(b.shape)[:: -1 if trans_b else 1],
    )
    require_same("gemm: the inner sizes", depth, other)
    require_same("gemm: the dtypes", str(a.dtype), str(b.dtype))
    k = te.reduce_axis((0, depth), "k")

    def element(i: Expr, j: Expr) -> Expr:
        return te.sum((a[k, i] if trans_a else a[i, k]) * (b[j, k] if trans_b else b[k, j]), axis=k)

    return te.compute((m, n), element, "gemm")


def multiply(a: Any, b: Any) -> Any:
    """Multiply as TOPI does, but keep NaN and infinity when a scalar operand is 0."""
    tensor, scalar = (a, b) if isinstance(a, te.Tensor) else (b, a)
    if isinstance(tensor, te.Tensor) and isinstance(scalar, int | float) and scalar == 0:
        zero = tirx.const(scalar, str(tensor.dtype))
        return te.compute(tensor.shape, lambda *at: tirx.Mul(tensor(*at), zero), "multiply")
    return topi.multiply(a, b)


def _axes(x: te.Tensor, axis: int | Sequence[int] | None) -> list[int]:
    axes = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    if not all(-x.ndim <= each < x.ndim for each in axes):
        raise InputError(f"axis {axis} is out of range for rank {x.ndim}")
    return [each % x.ndim for each in axes]


def mean(
    x: te.Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False
) -> te.Tensor:
    count = functools.reduce(
        operator.mul, (x.shape[i] for i in _axes(x, axis)), tirx.const(1, "int64")
    )
    total = topi.sum(x, axis, keepdims)
    return te.compute(total.shape, lambda *at: tirx.div(total(*at), count.astype(x.dtype)), "mean")


def _arg_extremum(x: te.Tensor, axis: int | None, keepdims: bool, *, largest: bool) -> te.Tensor:
    ones = [1] * x.ndim
    if axis is None:
        x = topi.reshape(x, [functools.reduce(operator.mul, x.shape, 1)])
    (along,) = _axes(x, axis)
    best = nn.arg_extremum(x, along, largest=largest, last=False)
    if keepdims:
        return best if axis is not None else topi.reshape(best, ones)
    shape = [size for i, size in enumerate(x.shape) if i != along]
    return te.compute(shape, lambda *at: best(*at[:along], 0, *at[along:]), "index")


def argmax(x: te.Tensor, axis: int | None = None, keepdims: bool = False) -> te.Tensor:
    """Return the int64 index of the first maximum, or of the first NaN, as NumPy does."""
    return _arg_extremum(x, axis, keepdims, largest=True)


def argmin(x: te.Tensor, axis: int | None = None, keepdims: bool = False) -> te.Tensor:
    """Return the int64 index of the first minimum, or of the first NaN, as NumPy does."""
    return _arg_extremum(x, axis, keepdims, largest=False)


def conv2d_NCHWc(
    data: te.Tensor,
    kernel: te.Tensor,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    layout: str | None = None,
    out_layout: str | None = None,
    out_dtype: Any = None,
    *,
    bias: te.Tensor | None = None,
    relu: bool = False,
) -> te.Tensor:
    """Convolve `[N, C/c, H, W, c]` with `[O/o, C/c, KH, KW, c, o]`, giving `[N, O/o, H', W', o]`.

    `padding` has 1, 2 or 4 numbers (top, left, bottom, right). `bias` broadcasts against the
    result, so it is `[O/o, 1, 1, o]`. The layouts, such as "NCHW8c", are only checked.
    """
    require_rank("conv2d_NCHWc: data", data, 5)
    require_rank("conv2d_NCHWc: kernel", kernel, 6)
    batch, chunks, *space, block = data.shape
    out_chunks, kernel_chunks, *window, kernel_block, out_block = kernel.shape
    require_same("conv2d_NCHWc: the numbers of input chunks", chunks, kernel_chunks)
    require_same("conv2d_NCHWc: the input blocks", block, kernel_block)
    for given, size in ((layout, block), (out_layout, out_block)):
        require_same(
            "conv2d_NCHWc: a layout and its shape", given or f"NCHW{size}c", f"NCHW{size}c"
        )
    strides, dilations, pads = (
        [x] * n if isinstance(x, int) else list(x) * (n // len(x) if len(x) else 0)
        for x, n in ((stride, 2), (dilation, 2), (padding, 4))
    )
    if (len(strides), len(dilations), len(pads)) != (2, 2, 4) or min(
        *strides, *dilations, min(pads) + 1
    ) < 1:
        raise InputError(
            f"conv2d_NCHWc: bad stride {stride}, dilation {dilation} or padding {padding}"
        )
    sizes = [
        (space[i] + pads[i] + pads[i + 2] - (window[i] - 1) * dilations[i] - 1) // strides[i] + 1
        for i in range(2)
    ]
    if any(isinstance(size, tirx.IntImm) and size.value < 1 for size in sizes):
        raise InputError(f"conv2d_NCHWc: the kernel {window} is larger than the image {space}")
    dtype = str(out_dtype or data.dtype)
    padded = topi.nn.pad(data, [0, 0, *pads[:2], 0], [0, 0, *pads[2:], 0]) if any(pads) else data
    chunk, dy, dx, c = (te.reduce_axis((0, n), "k") for n in (chunks, *window, block))

    def element(n: Expr, outer: Expr, y: Expr, x: Expr, inner: Expr) -> Expr:
        at = y * strides[0] + dy * dilations[0], x * strides[1] + dx * dilations[1]
        term = padded(n, chunk, *at, c).astype(dtype) * kernel(
            outer, chunk, dy, dx, c, inner
        ).astype(dtype)
        return te.sum(term, axis=[chunk, dy, dx, c])

    result = te.compute((batch, out_chunks, *sizes, out_block), element, "conv2d_NCHWc")
    result = result if bias is None else topi.add(result, bias)
    return topi.nn.relu(result) if relu else result
