"""This module converts products of quantised tensors. They are summed exactly, in int32."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from topi_ext import nn, sizes
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.frontends.onnx.operators import parameters
from tvmsched.frontends.onnx.operators.parameters import Parameter, combined, mapped
from tvmsched.frontends.onnx.operators.quantisation import (
    centred,
    in_range_of,
    rounded,
    spread,
    zero_point,
)
from tvmsched.frontends.onnx.operators.windows import convolve
from tvmsched.graph.graph import shape_of

# In a group of a convolution, for dot-product instructions to be of use.
_FEWEST_CHANNELS = 4
_NONE = np.zeros((), np.int32)


class Sums(NamedTuple):
    """A product is `total + rest`, kept apart so that a bias can join the smaller."""

    total: relax.Expr
    rest: Parameter = _NONE

    def plus(self, node: Node, bias: Parameter) -> Sums:
        is_first = parameters.is_zero(self.rest)
        return Sums(self.total, bias if is_first else combined(node, operator.add, self.rest, bias))

    def whole(self, node: Node) -> relax.Expr:
        return self.total if parameters.is_zero(self.rest) else mapped(node, operator.add, *self)


def as_bytes(
    node: Node, position: int, zero: int, axis: int, dtype: str
) -> tuple[relax.Expr, Parameter]:
    """Return an operand moved into the range of `dtype`, and its zero point in int32.

    CPUs multiply unsigned bytes by signed ones. The zero points are then taken off the sums.
    """
    shift = int(np.iinfo(dtype).min - np.iinfo(node.dtype(position)).min)
    point = zero_point(node, zero, position, axis, "int32")
    return in_range_of(node, node[position], dtype), combined(node, lambda x: x + shift, point)


def _negated_product(node: Node, a: Parameter, b: relax.Expr) -> relax.Expr:
    return mapped(node, lambda a, b: 0 - a * b, a, node.emit(b))


def matmul(node: Node, a: int, b: int, zeros: tuple[int, int]) -> Sums:
    if min(len(node.shape(a)), len(node.shape(b))) < 2:
        operands = centred(node, a, zeros[0], -2, "int16"), centred(node, b, zeros[1], -1, "int16")
        return Sums(node.te(nn.matmul, *operands, "int32"))
    left, left_zero = as_bytes(node, a, zeros[0], -2, "uint8")
    right, right_zero = as_bytes(node, b, zeros[1], -1, "int8")
    for zero, summed in ((left_zero, slice(-1, None)), (right_zero, slice(-2, -1))):
        is_valid = parameters.is_zero(zero) or parameters.shape(zero)[summed] in ((), (1,))
        node.require(is_valid, "its zero points must be for rows of A and for columns of B")
    sums = Sums(node.te(nn.matmul, left, right, "int32"))
    if not parameters.is_zero(right_zero):
        rows = op.sum(node.cast(left, "int32"), [-1], keepdims=True)
        sums = Sums(Sums(sums.total, _negated_product(node, right_zero, rows)).whole(node))
    if parameters.is_zero(left_zero):
        return sums
    columns = op.sum(centred(node, b, zeros[1], -1, "int32"), [-2], keepdims=True)
    return sums.plus(node, _negated_product(node, left_zero, columns))


def by_channel(node: Node, values: Parameter, rank: int) -> Parameter:
    """Return a scalar or a vector, shaped to broadcast against a convolution's result."""
    count = math.prod(parameters.shape(values))
    return parameters.reshaped(node, values, [count, *[1] * (rank - 2)])


def conv(node: Node, x: int, w: int, zeros: tuple[int, int]) -> Sums:
    (count, *window), groups = map(int, node.shape(w)), node.get("group", 1)
    is_plain = all(node[i] is None or len(node.shape(i)) < 2 for i in zeros)
    if not is_plain or (node[zeros[0]] is not None and node.shape(zeros[0]) not in ((), (1,))):
        operands = centred(node, x, zeros[0], 1, "int16"), centred(node, w, zeros[1], 0, "int16")
        return Sums(convolve(node, *operands, "int32"))
    data, data_zero = as_bytes(node, x, zeros[0], 1, "uint8")
    if window[0] < _FEWEST_CHANNELS and groups > 1:
        weights, weight_zero = centred(node, w, zeros[1], 0, "int16"), _NONE
    else:
        weights, weight_zero = as_bytes(node, w, zeros[1], 0, "int8")
    fill, rank = None, len(window) + 1
    if not parameters.is_zero(data_zero):
        fill = mapped(node, lambda x: x, parameters.cast(node, data_zero, "uint8"))
    sums = Sums(convolve(node, data, weights, "int32", fill))
    if not parameters.is_zero(weight_zero):
        ones = node.formula([groups, *window], lambda *_: tirx.const(1, "int8"))
        windows = node.formula(
            shape_of(sums.total),
            lambda of, n, c, *at: of(n, c // (count // groups), *at),
            convolve(node, data, ones, "int32", fill),
        )
        excess = _negated_product(node, by_channel(node, weight_zero, rank), windows)
        sums = Sums(Sums(sums.total, excess).whole(node))
    if fill is None:
        return sums
    filters = node.emit(op.sum(centred(node, w, zeros[1], 0, "int32"), list(range(1, rank))))
    return sums.plus(node, _negated_product(node, data_zero, by_channel(node, filters, rank)))


def _requantised(node: Node, sums: Sums, a: Parameter, b: Parameter) -> relax.Expr:
    node.require(
        all(sizes.same(x, 1) for x in (*node.shape(6), *node.shape(7))),
        "its result needs one scale",
    )
    scale, zero = (parameters.reshaped(node, parameters.parameter(node[i]), []) for i in (6, 7))
    factor = combined(node, lambda a, b, scale: a * b / scale, a, b, scale)
    scaled = mapped(node, lambda x, by: tirx.Mul(x.astype("float32"), by), sums.whole(node), factor)
    return rounded(node, scaled, parameters.cast(node, zero, "float32"), node.dtype(7))


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> relax.Expr:
    return matmul(node, 0, 1, (2, 3)).whole(node)


@converts("ConvInteger")
def _conv_integer(node: Node) -> relax.Expr:
    return conv(node, 0, 1, (2, 3)).whole(node)


@converts("QLinearMatMul")
def _qlinear_matmul(node: Node) -> relax.Expr:
    sums = matmul(node, 0, 3, (2, 5))
    return _requantised(node, sums, spread(node, 1, 0, -2), spread(node, 4, 3, -1))


@converts("QLinearConv")
def _qlinear_conv(node: Node) -> relax.Expr:
    sums, rank = conv(node, 0, 3, (2, 5)), len(node.shape())
    if node[8] is not None:
        node.require(node.shape(8) == node.shape(3)[:1], "it needs a bias for each channel")
        sums = sums.plus(node, by_channel(node, parameters.parameter(node[8]), rank))
    scale = parameters.reshaped(node, parameters.parameter(node[1]), [])
    return _requantised(node, sums, scale, by_channel(node, spread(node, 4, 3, 0), rank))
