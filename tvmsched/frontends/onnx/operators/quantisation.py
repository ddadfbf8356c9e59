"""Quantised operators. Products are summed exactly, in int32."""

from __future__ import annotations

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr

from topi_ext import nn, sizes, transform
from topi_ext.math import shared
from tvmsched.frontends.onnx import support
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.frontends.onnx.operators.windows import convolve, with_bias
from tvmsched.graph.graph import dtype_of, shape_of


def _spread(node: Node, position: int, like: int, axis: int) -> relax.Expr:
    """A scale or zero point, shaped to broadcast against the input `like`."""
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
    x = node.cast(op.round(x), "float32")
    x = x if zero is None else op.add(*node.aligned(x, node.cast(zero, "float32")))
    low, high = (tirx.const(x, "float32") for x in (np.iinfo(dtype).min, np.iinfo(dtype).max))

    def saturate(x: Expr) -> Expr:
        """A NaN becomes the lowest value, as in ONNX Runtime."""
        return tirx.Select(x > low, tirx.Select(x < high, x, high), low).astype("int32")

    return node.cast(node.te(transform.elementwise, lambda x: shared(x, saturate), x), dtype)


def _named_type(node: Node, attribute: str, default: str) -> str:
    return support.dtype_name(node.get(attribute), str(node)) if node.get(attribute) else default


@converts("QuantizeLinear")
def _quantise(node: Node) -> relax.Expr:
    axis, scale_type = node.get("axis", 1), node.dtype(1)
    working = _named_type(node, "precision", scale_type if "float" in scale_type else "float32")
    x, scale = node.aligned(*(node.cast(x, working) for x in (node[0], _spread(node, 1, 0, axis))))
    zero = None if node[2] is None else _spread(node, 2, 0, axis)
    dtype = _named_type(node, "output_dtype", "uint8") if zero is None else dtype_of(zero)
    return _rounded(node, node.cast(op.divide(x, scale), "float32"), zero, dtype)


@converts("DequantizeLinear")
def _dequantise(node: Node) -> relax.Expr:
    axis = node.get("axis", 1)
    x = node.cast(_centred(node, 0, 2, axis, "int32"), "float32")
    return op.multiply(*node.aligned(x, _spread(node, 1, 0, axis)))


@converts("DynamicQuantizeLinear")
def _quantise_dynamically(node: Node) -> list[relax.Expr]:
    zero = node.scalar(0)
    low, high = node.emit(op.minimum(op.min(node[0]), zero)), op.maximum(op.max(node[0]), zero)
    span = node.emit(op.subtract(high, low))
    scale = op.where(op.equal(span, zero), node.scalar(1), op.divide(span, node.scalar(255)))
    offset = _rounded(node, op.negative(op.divide(low, scale := node.emit(scale))), None, "uint8")
    return [_rounded(node, op.divide(node[0], scale), offset, "uint8"), scale, offset]


def _integer_matmul(node: Node, a: int, b: int, zeros: tuple[int, int]) -> relax.Expr:
    left, right = _centred(node, a, zeros[0], -2, "int16"), _centred(node, b, zeros[1], -1, "int16")
    return node.te(nn.matmul, left, right, "int32")


def _integer_conv(node: Node, x: int, w: int, zeros: tuple[int, int]) -> relax.Expr:
    data, weights = _centred(node, x, zeros[0], 1, "int16"), _centred(node, w, zeros[1], 0, "int16")
    return convolve(node, data, weights, "int32")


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
