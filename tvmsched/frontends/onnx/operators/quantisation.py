"""This module converts quantised operators. Their contractions are summed exactly, in int32."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr

from topi_ext import blocks, nn, sizes, transform
from topi_ext.math import shared
from tvmsched.frontends.onnx import support
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.frontends.onnx.operators.windows import convolve, with_bias
from tvmsched.graph.graph import shape_of

# In a group of a convolution, for dot-product instructions to be of use.
_FEWEST_CHANNELS = 4


def _spread(node: Node, position: int, like: int, axis: int) -> relax.Expr:
    """Return a scale or a zero point, shaped to broadcast against the input at position `like`."""
    own, shape = node.shape(position), node.shape(like)
    if block := node.get("block_size", 0):
        axis = node.axis(axis)
        due = (*shape[:axis], (shape[axis] + block - 1) // block, *shape[axis + 1 :])
        node.require(own == due, f"{own} is not a value for each block of {block} in {shape}")

        def element(x: te.Tensor, *at: Expr) -> Expr:
            return x(*at[:axis], at[axis] // block, *at[axis + 1 :])

        return node.formula(shape, element, node[position])
    if len(own) > 1:
        return node[position]
    if own in ((), (1,)):
        return node.reshape(node[position], [])
    node.require(-len(shape) <= axis < len(shape), f"axis {axis} is out of range for {shape}")
    node.require(
        own[0] == shape[axis], f"{own} is not a value for each step of axis {axis} of {shape}"
    )
    return node.reshape(node[position], [*own, *[1] * (len(shape) - 1 - axis % len(shape))])


def _centred(node: Node, position: int, zero: int, axis: int, dtype: str) -> relax.Expr:
    x = node.cast(node[position], dtype)
    if node[zero] is None:
        return x
    offset = node.cast(_spread(node, zero, position, axis), dtype)
    return node.emit(op.subtract(*node.aligned(x, offset)))


def _rounded(node: Node, x: relax.Expr, zero: relax.Expr | None, dtype: str) -> relax.Expr:
    x = node.cast(x if "float" in dtype else op.round(x), "float32")
    x = x if zero is None else op.add(*node.aligned(x, node.cast(zero, "float32")))
    if "float" in dtype:
        return node.cast(x, dtype, saturate=bool(node.get("saturate", 1)))
    limits = ml_dtypes.iinfo(dtype)
    low, high = (tirx.const(int(x), "float32") for x in (limits.min, limits.max))

    def saturate(x: Expr) -> Expr:
        """Clamp to the type's range. A NaN becomes the lowest value, as in ONNX Runtime."""
        return tirx.Select(x > low, tirx.Select(x < high, x, high), low).astype("int32")

    return node.cast(node.te(transform.elementwise, lambda x: shared(x, saturate), x), dtype)


def _named_type(node: Node, attribute: str, default: str) -> str:
    return support.dtype_name(node.get(attribute), str(node)) if node.get(attribute) else default


def _keep_out_of_code(node: Node, position: int, dtype: str) -> None:
    """Have kernels read a scale or a zero point, so that layers that differ in it share code.

    A constant of one element would be written into the code, so this stores it twice.
    """
    if (known := node.known(position)) is not None and known.size == 1:
        pair = node.constant(np.repeat(known.astype(dtype), 2))
        node.inputs[position] = node.formula(known.shape, lambda x, *_: x(0), pair)


@converts("QuantizeLinear")
def _quantise(node: Node) -> relax.Expr:
    axis, scale_type = node.get("axis", 1), node.dtype(1)
    working = _named_type(node, "precision", scale_type if "float" in scale_type else "float32")
    working = "float32" if working.startswith("float8") else working
    dtype = _named_type(node, "output_dtype", "uint8") if node[2] is None else node.dtype(2)
    _keep_out_of_code(node, 1, "float32")
    _keep_out_of_code(node, 2, "float32")
    # Rounding the operands and the quotient to the working type is dividing in that type.
    node.inputs = [x if x is None else node.cast(x, "float32") for x in node.inputs]
    x, scale = (
        node.cast(node.cast(x, working), "float32") for x in (node[0], _spread(node, 1, 0, axis))
    )
    zero = None if node[2] is None else _spread(node, 2, 0, axis)
    quotient = node.cast(op.divide(*node.aligned(x, scale)), working)
    return _rounded(node, node.cast(quotient, "float32"), zero, dtype)


@converts("DequantizeLinear")
def _dequantise(node: Node) -> relax.Expr:
    axis = node.get("axis", 1)
    exact = "float32" if "float" in node.dtype() else "int32"
    _keep_out_of_code(node, 1, node.dtype(1))
    _keep_out_of_code(node, 2, exact)
    x = node.cast(_centred(node, 0, 2, axis, exact), "float32")
    return op.multiply(*node.aligned(x, _spread(node, 1, 0, axis)))


@converts("DequantizePacked")
def _dequantise_blocks(node: Node) -> relax.Expr:
    name, shape = node.get("format", ""), node.get("shape")
    if not name.startswith("gguf:") or (form := blocks.FORMATS.get(name[5:])) is None:
        raise node.unsupported(f"the format {name!r}")
    fits = form.fits(node.shape(), shape)
    node.require(fits, f"its bytes are not whole blocks of {name} for a shape of {shape}")
    values = node.te(lambda x: blocks.dequantise(x, form, shape), node[0])
    return node.cast(values, _named_type(node, "output_dtype", "float32"))


@converts("DynamicQuantizeLinear")
def _quantise_dynamically(node: Node) -> list[relax.Expr]:
    zero = node.scalar(0)
    low, high = node.emit(op.minimum(op.min(node[0]), zero)), op.maximum(op.max(node[0]), zero)
    span = node.emit(op.subtract(high, low))
    scale = op.where(op.equal(span, zero), node.scalar(1), op.divide(span, node.scalar(255)))
    offset = _rounded(node, op.negative(op.divide(low, scale := node.emit(scale))), None, "uint8")
    return [_rounded(node, op.divide(node[0], scale), offset, "uint8"), scale, offset]


def _as_bytes(
    node: Node, position: int, zero: int, axis: int, dtype: str
) -> tuple[relax.Expr, relax.Expr | None]:
    """Return an operand moved into the range of `dtype`, and its int32 zero point, or None for 0.

    CPUs multiply unsigned bytes by signed ones. The zero points are then taken off the sums.
    """
    x, shift = node[position], int(np.iinfo(dtype).min - np.iinfo(node.dtype(position)).min)
    offset = node.scalar(shift, "int32")
    if shift:
        x = node.cast(op.add(node.cast(x, "int32"), offset), dtype)
    if node[zero] is not None:
        offset = node.emit(op.add(node.cast(_spread(node, zero, position, axis), "int32"), offset))
    known = np.zeros(1) if node[zero] is None else node.known(zero)
    return x, None if known is not None and np.all(known.astype(int) == -shift) else offset


def _less(node: Node, total: relax.Expr, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    return node.emit(op.subtract(*node.aligned(total, op.multiply(*node.aligned(a, b)))))


def _integer_matmul(node: Node, a: int, b: int, zeros: tuple[int, int]) -> relax.Expr:
    if min(len(node.shape(a)), len(node.shape(b))) < 2:
        operands = (
            _centred(node, a, zeros[0], -2, "int16"),
            _centred(node, b, zeros[1], -1, "int16"),
        )
        return node.te(nn.matmul, *operands, "int32")
    left, left_zero = _as_bytes(node, a, zeros[0], -2, "uint8")
    right, right_zero = _as_bytes(node, b, zeros[1], -1, "int8")
    for zero, summed in ((left_zero, slice(-1, None)), (right_zero, slice(-2, -1))):
        is_valid = zero is None or shape_of(zero)[summed] in ((), (1,))
        node.require(is_valid, "its zero points must be for rows of A and for columns of B")
    total = node.te(nn.matmul, left, right, "int32")
    if left_zero is not None:
        centred = _centred(node, b, zeros[1], -1, "int32")
        total = _less(node, total, left_zero, op.sum(centred, [-2], keepdims=True))
    if right_zero is not None:
        total = _less(
            node, total, right_zero, op.sum(node.cast(left, "int32"), [-1], keepdims=True)
        )
    return total


def _integer_conv(node: Node, x: int, w: int, zeros: tuple[int, int]) -> relax.Expr:
    (count, *window), groups = map(int, node.shape(w)), node.get("group", 1)
    is_plain = all(node[i] is None or len(node.shape(i)) < 2 for i in zeros)
    is_plain &= node[zeros[0]] is None or node.shape(zeros[0]) in ((), (1,))
    if (window[0] < _FEWEST_CHANNELS and groups > 1) or not is_plain:
        operands = _centred(node, x, zeros[0], 1, "int16"), _centred(node, w, zeros[1], 0, "int16")
        return convolve(node, *operands, "int32")
    data, data_zero = _as_bytes(node, x, zeros[0], 1, "uint8")
    weights, weight_zero = _as_bytes(node, w, zeros[1], 0, "int8")
    fill = None if data_zero is None else node.cast(data_zero, "uint8")
    total = convolve(node, data, weights, "int32", fill)

    def by_channel(values: relax.Expr) -> relax.Expr:
        return node.reshape(values, [math.prod(shape_of(values)), *[1] * len(window[1:])])

    if data_zero is not None:
        sums = op.sum(_centred(node, w, zeros[1], 0, "int32"), list(range(1, len(window) + 1)))
        total = _less(node, total, data_zero, by_channel(node.emit(sums)))
    if weight_zero is not None:
        ones = node.formula([groups, *window], lambda *_: tirx.const(1, "int8"))
        sums = node.formula(
            shape_of(total),
            lambda of, n, c, *at: of(n, c // (count // groups), *at),
            convolve(node, data, ones, "int32", fill),
        )
        total = _less(node, total, by_channel(weight_zero), sums)
    return total


def _requantised(node: Node, sums: relax.Expr, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    node.require(
        all(sizes.same(x, 1) for x in (*node.shape(6), *node.shape(7))),
        "its result needs one scale",
    )
    scale = op.divide(op.multiply(*node.aligned(a, b)), node.reshape(node[6], []))
    scaled = op.multiply(*node.aligned(node.cast(sums, "float32"), scale))
    return _rounded(node, scaled, node.reshape(node[7], []), node.dtype(7))


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> relax.Expr:
    return _integer_matmul(node, 0, 1, (2, 3))


@converts("ConvInteger")
def _conv_integer(node: Node) -> relax.Expr:
    return _integer_conv(node, 0, 1, (2, 3))


@converts("QLinearMatMul")
def _qlinear_matmul(node: Node) -> relax.Expr:
    sums = _integer_matmul(node, 0, 3, (2, 5))
    return _requantised(node, sums, _spread(node, 1, 0, -2), _spread(node, 4, 3, -1))


@converts("QLinearConv")
def _qlinear_conv(node: Node) -> relax.Expr:
    sums = with_bias(node, _integer_conv(node, 0, 3, (2, 5)), node[8])
    scale = _spread(node, 4, 3, 0)
    return _requantised(
        node, sums, node.reshape(node[1], []), node.reshape(scale, shape_of(scale)[:-1])
    )
