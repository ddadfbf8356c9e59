"""These are the operators of ONNX Runtime's quantisers, for 8 bits and for blocks of fewer."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from topi_ext import narrow
from tvmsched.frontends.onnx.definitions import fused
from tvmsched.frontends.onnx.definitions.body import (
    MICROSOFT,
    Body,
    attributes,
    defines,
    optional,
    refuse,
)
from tvmsched.frontends.onnx.node import Node


def _quantised(g: Body, x: str, scale: str, zero: str, dtype: str) -> str:
    return str(g.QuantizeLinear(x, scale, zero or np.zeros((), dtype)))


@defines(MICROSOFT + "QuantizeLinear", MICROSOFT + "DequantizeLinear")
def _standard(g: Body, node: Node, *inputs: str) -> str:
    return str(getattr(g, node.proto.op_type)(*inputs, **attributes(node)))


@defines(MICROSOFT + "QLinearAdd", MICROSOFT + "QLinearMul")
def _binary(g: Body, node: Node, *inputs: str) -> str:
    a, b, result = (optional(inputs[i : i + n], n) for i, n in ((0, 3), (3, 3), (6, 2)))
    combine = g.Add if node.proto.op_type == "QLinearAdd" else g.Mul
    y = combine(g.DequantizeLinear(*a), g.DequantizeLinear(*b))
    return _quantised(g, y, result[0], result[1], node.dtype())


_UNARY = "AveragePool GlobalAveragePool LeakyRelu Sigmoid Softmax".split()


@defines(*(f"{MICROSOFT}QLinear{name}" for name in _UNARY))
def _unary(g: Body, node: Node, *inputs: str) -> str:
    *given, scale, zero = optional(inputs, 5)
    name, rank = node.proto.op_type.removeprefix("QLinear"), len(node.shape())
    x, options = g.DequantizeLinear(*given), attributes(node, "channels_last", "opset")
    if node.get("channels_last"):
        y = getattr(g, name)(fused.channels_first(g, x, rank), **options)
        y = fused.channels_last(g, y, rank)
    elif name == "Softmax" and node.get("opset", 13) < 13:  # it spans all the later axes too
        y = g.Reshape(g.Softmax(g.Flatten(x, axis=node.get("axis", -1))), g.Shape(x))
    else:
        y = getattr(g, name)(x, **options)
    return _quantised(g, y, scale, zero, node.dtype())


@defines(MICROSOFT + "QLinearConcat")
def _concat(g: Body, node: Node, scale: str, zero: str, *inputs: str) -> str:
    parts = (g.DequantizeLinear(*inputs[i : i + 3]) for i in range(0, len(inputs), 3))
    return _quantised(g, g.Concat(*parts, **attributes(node)), scale, zero, node.dtype(2))


@defines(MICROSOFT + "QLinearWhere")
def _where(g: Body, node: Node, condition: str, *inputs: str) -> str:
    a, b = (g.DequantizeLinear(*inputs[i : i + 3]) for i in (0, 3))
    scale, zero = optional(inputs[6:], 2)
    return _quantised(g, g.Where(condition, a, b), scale, zero, node.dtype(1))


@defines(MICROSOFT + "QLinearConv")
def _conv(g: Body, node: Node, x: str, *more: str) -> str:
    rank, options = len(node.shape()), attributes(node, "channels_last")
    if not node.get("channels_last"):
        return str(g.QLinearConv(x, *more, **options))
    y = g.QLinearConv(fused.channels_first(g, x, rank), *more, **options)
    return fused.channels_last(g, y, rank)


@defines(MICROSOFT + "QGemm")
def _gemm(g: Body, node: Node, *inputs: str) -> str:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = optional(inputs, 9)
    a, b = (g.Transpose(x) if node.get(f"trans{n}") else x for x, n in ((a, "A"), (b, "B")))
    sums = g.cast(g.plus(g.MatMulInteger(a, b, a_zero, b_zero), bias), "float32")
    factor = g.Mul(g.Mul(a_scale, node.get("alpha", 1.0)), b_scale)
    if not scale:
        return str(g.Mul(sums, factor))
    y = g.Mul(sums, g.Div(factor, scale))
    return _quantised(g, y, g.Constant(value_float=1.0), zero, node.dtype())


def scaled_matmul(g: Body, a: str, b: str, *more: str) -> str:
    """Return the outputs of MatMulIntegerToFloat in float32, given all its inputs."""
    a_scale, b_scale, a_zero, b_zero, bias = optional(more, 5)
    sums = g.cast(g.MatMulInteger(a, b, a_zero, b_zero), "float32")
    return g.plus(g.Mul(sums, g.Mul(*g.wide(a_scale, b_scale))), *g.wide(bias))


@defines(MICROSOFT + "MatMulIntegerToFloat")
def _integer_matmul(g: Body, node: Node, a: str, b: str, *more: str) -> str:
    return g.cast(scaled_matmul(g, a, b, *more), node.dtype(2))


@defines(MICROSOFT + "DynamicQuantizeMatMul")
def _dynamic_matmul(g: Body, _: Node, a: str, b: str, scale: str, *more: str) -> str:
    (a, a_scale, a_zero), (zero, bias) = g.DynamicQuantizeLinear(a, outputs=3), optional(more, 2)
    return scaled_matmul(g, a, b, a_scale, scale, a_zero, zero, bias)


@defines(MICROSOFT + "DynamicQuantizeLSTM")
def _lstm(g: Body, node: Node, x: str, w: str, r: str, *more: str) -> list[str]:
    """The weights are dequantised, and unlike in ONNX Runtime the activations stay float32."""
    *others, w_scale, w_zero, r_scale, r_zero = optional(more, 9)

    def matrix(x: str, *parameters: str) -> str:
        scale, zero = (g.Reshape(g.cast(each, "float32"), [0, 1, -1]) for each in parameters)
        return str(g.Transpose(g.Mul(g.Sub(g.cast(x, "float32"), zero), scale), perm=[0, 2, 1]))

    matrices = matrix(w, w_scale, w_zero), matrix(r, r_scale, r_zero)
    return list(g.LSTM(x, *matrices, *others, outputs=3, **attributes(node)))


@defines(MICROSOFT + "QEmbedLayerNormalization")
def _embed(g: Body, node: Node, ids: str, segments: str, *more: str) -> list[str]:
    more = tuple(optional(more, 16))
    parts = zip(more[:5], more[6:11], more[11:], strict=True)
    tables = (x and g.DequantizeLinear(x, scale, zero) for x, scale, zero in parts)
    return fused.embedded(g, node, "float32", ids, segments, *tables, more[5])[:2]


def _fields(g: Body, x: str, bits: int, count: int, rank: int) -> str:
    """Return the first `count` fields of `bits` along the last axis, whose low bits come first."""
    if bits < 8:
        shifted = g.BitShift(
            g.Unsqueeze(x, [-1]), np.arange(0, 8, bits, dtype=np.uint8), direction="RIGHT"
        )
        x = g.Reshape(g.BitwiseAnd(shifted, np.uint8((1 << bits) - 1)), [*[0] * (rank - 1), -1])
    return str(g.Slice(x, [0], [count], [-1]))


def _bits(node: Node) -> int:
    if (bits := node.get("bits", 4)) not in (2, 4, 8):
        raise node.unsupported(f"{bits} bits")
    return int(bits)


@defines(MICROSOFT + "MatMulNBits")
def _block_matmul(g: Body, node: Node, a: str, b: str, scales: str, *more: str) -> str:
    """The weights are packed, unless `groups` scatters each block among the inputs."""
    refuse(node, weight_prepacked=0)
    (zeros, groups, bias), bits = optional(more, 3), _bits(node)
    k, n, block = (node.get(name, 0) for name in ("K", "N", "block_size"))
    node.require(min(k, n, block) > 0, "K, N and block_size must be positive")
    if not groups:
        options = {"K": k, "N": n, "bits": bits, "block_size": block, "format": "nbits"}
        y = g.PackedMatMul(a, b, scales, zeros, rounds=node.get("accuracy_level") == 4, **options)
        return g.cast(g.plus(y, *g.wide(bias)), node.dtype())
    blocks = -(-k // block)
    due = n * blocks * block * bits // 8, n * blocks
    fits = (math.prod(node.shape(1)), math.prod(node.shape(2))) == due
    node.require(fits, f"its weights and scales are not {n} rows of {k} in blocks of {block}")
    is_packed = bool(zeros) and node.dtype(3) == "uint8"
    zeros = zeros and g.Reshape(zeros, [n, -1])
    zeros = _fields(g, zeros, bits, blocks, 2) if is_packed else zeros

    def spread(x: str) -> Any:
        x = g.Reshape(g.cast(x, "float32"), [n, blocks])
        return g.Gather(x, g.Slice(groups, [0], [k]), axis=1)

    codes = g.cast(_fields(g, g.Reshape(b, [n, -1]), bits, k, 2), "float32")
    weights = g.Mul(g.Sub(codes, spread(zeros) if zeros else float(1 << bits - 1)), spread(scales))
    a, bias = g.wide(a, bias)
    return g.cast(g.plus(g.MatMul(a, g.Transpose(weights)), bias), node.dtype())


@defines(MICROSOFT + "GatherBlockQuantized")
def _block_gather(g: Body, node: Node, x: str, rows: str, scales: str, zeros: str = "") -> str:
    """The rows are gathered before they are dequantised, so that the table stays small."""
    taken, axis = (
        node.axis(node.get(*each)) for each in (("gather_axis", 0), ("quantize_axis", 1))
    )
    rank, block = len(node.shape()), node.get("block_size", 128)
    bits, is_packed = _bits(node), node.dtype() == "uint8"
    node.require(
        not is_packed or taken < axis == rank - 1, "bytes must have blocks in their last axis"
    )
    x, zeros = (
        each and g.cast(each, narrow.wider(node.dtype())) if not is_packed else each
        for each in (x, zeros)
    )
    if taken != axis:
        x, scales, zeros = (
            each and g.Gather(each, rows, axis=taken) for each in (x, scales, zeros)
        )
        more = len(node.shape(1)) - 1
        rank, axis = rank + more, axis + more * (axis > taken)
    if is_packed:
        x = _fields(g, x, bits, int(node.shape()[-1]) * 8 // bits, rank)
        usual = g.Expand(np.uint8(1 << bits - 1), g.Shape(scales))
        zeros = _fields(g, zeros, bits, int(node.shape(2)[-1]), rank) if zeros else usual
    y = g.DequantizeLinear(x, scales, zeros, axis=axis, block_size=block)
    is_gathered = node.axis(node.get("quantize_axis", 1)) != taken
    return str(y if is_gathered else g.Gather(y, rows, axis=taken))
