"""This module converts normalisations.

Variance is taken about the mean, since TVM's E[x²] - E[x]² cancels badly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import ir, relax, tirx
from tvm.relax import op

from topi_ext import nn, transform
from tvmsched.frontends.onnx.node import Node, converts


def _standardise(
    node: Node, x: relax.Expr, axes: Sequence[int], *, centred: bool = True
) -> tuple[relax.Expr, relax.Expr, relax.Expr]:
    """Return `x` with mean 0 and variance 1, its mean, and the reciprocal of its deviation."""
    mean = node.emit(op.mean(x, axes, keepdims=True))
    deviations = node.emit(op.subtract(x, mean)) if centred else x
    variance = op.mean(op.square(deviations), axes, keepdims=True)
    inverse = node.emit(op.rsqrt(op.add(variance, node.scalar(node.get("epsilon", 1e-5)))))
    return node.emit(op.multiply(deviations, inverse)), mean, inverse


@converts("LayerNormalization", "RMSNormalization")
def _layer_norm(node: Node) -> list[relax.Expr]:
    axes = list(range(node.axis(node.get("axis", -1)), len(node.shape())))
    centred = node.operator == "LayerNormalization"
    x, *statistics = _standardise(node, node[0], axes, centred=centred)
    result = op.multiply(*node.aligned(node.cast(x, node.dtype(1)), node[1]))
    result = result if node[2] is None else op.add(*node.aligned(result, node[2]))
    return [result, *(node.cast(each, "float32") for each in statistics)]


@converts("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node) -> relax.Expr:
    batch, channels, *space = node.shape()
    groups = node.get("num_groups", channels := int(channels))
    node.require(
        groups > 0 and channels % groups == 0, f"{channels} channels aren't {groups} groups"
    )
    grouped = node.reshape(node[0], [batch, groups, channels // groups, *space])
    x, _, _ = _standardise(node, grouped, list(range(2, len(space) + 3)))
    scale, bias = (
        node.reshape(node[i], [groups, channels // groups, *[1] * len(space)]) for i in (1, 2)
    )
    return node.reshape(op.add(op.multiply(x, scale), bias), node.shape())


@converts("BatchNormalization")
def _batch_norm(node: Node) -> relax.Expr | list[relax.Expr]:
    if not node.get("spatial", 1):
        raise node.unsupported("spatial=0: export the model with a later opset")
    operands, channels = [node.cast(x, node.dtype()) for x in node.every()], node.shape()[1:2]
    node.require(
        all(node.shape(i) == channels for i in range(1, 5)), "it needs a value for each channel"
    )
    if node.get("training_mode", 0) or (node.opset < 14 and any(node.proto.output[1:])):
        return _by_the_batch(node, *operands)
    norm = op.nn.batch_norm(*operands, axis=1, epsilon=node.get("epsilon", 1e-5), training=False)
    return ir.TupleGetItem(node.emit(norm), 0)


def _by_the_batch(node: Node, x: relax.Expr, *parameters: relax.Expr) -> list[relax.Expr]:
    """Normalise by the batch's own statistics, and return the running ones as they move on."""
    (_, channels, *space), momentum = node.shape(), node.get("momentum", 0.9)
    axes = [0, *range(2, len(space) + 2)]
    result, mean, _ = _standardise(node, x, axes)
    variance = op.mean(op.square(op.subtract(x, mean)), axes)
    scale, bias = (node.reshape(each, [channels, *[1] * len(space)]) for each in parameters[:2])
    pairs = zip(parameters[2:], (node.reshape(mean, [channels]), variance), strict=True)
    kept, gained = node.scalar(momentum), node.scalar(1 - momentum)
    running = [op.add(op.multiply(old, kept), op.multiply(new, gained)) for old, new in pairs]
    return [op.add(op.multiply(result, scale), bias), *running]


def _softmax_axes(node: Node) -> list[int]:
    axis = node.axis(node.get("axis", -1 if node.opset >= 13 else 1))
    return [axis] if node.opset >= 13 else list(range(axis, len(node.shape())))


@converts("Softmax", "Hardmax")
def _softmax(node: Node) -> relax.Expr:
    (axis, *more), x = _softmax_axes(node), node[0]
    shape = [*node.shape()[:axis], math.prod(node.shape()[axis:])] if more else node.shape()
    x = node.reshape(x, shape) if more else x
    if node.operator == "Softmax":
        result = node.te(nn.softmax, x, axis)
    else:
        first = node.te(nn.arg_extremum, x, axis, largest=True, last=False)
        result = node.cast(op.equal(node.formula(shape, lambda *at: at[axis]), first), node.dtype())
    return node.reshape(result, node.shape()) if more else result


@converts("LpNormalization")
def _lp_normalization(node: Node) -> relax.Expr:
    axes, p, zero = [node.axis(node.get("axis", -1))], node.get("p", 2), node.scalar(0)
    node.require(p in (1, 2), "p must be 1 or 2")
    total = op.sum(op.abs(node[0]) if p == 1 else op.square(node[0]), axes, keepdims=True)
    norm = node.emit(total if p == 1 else op.sqrt(total))
    return op.where(op.equal(norm, zero), zero, op.divide(node[0], norm))


@converts("LogSoftmax")
def _log_softmax(node: Node) -> relax.Expr:
    axes = _softmax_axes(node)
    below = node.emit(op.subtract(node[0], op.max(node[0], axes, keepdims=True)))
    # The largest term is 1. It is kept out of the sum, so that a small logarithm stays exact.
    is_peak = node.emit(op.equal(below, node.scalar(0)))
    others = op.sum(op.where(is_peak, node.scalar(0), op.exp(below)), axes, keepdims=True)
    ties = op.subtract(
        op.sum(op.astype(is_peak, node.dtype()), axes, keepdims=True), node.scalar(1)
    )
    return op.subtract(below, node.te(transform.elementwise, tirx.log1p, op.add(others, ties)))


@converts("LRN")
def _local_response_norm(node: Node) -> relax.Expr:
    size, (batch, channels, *space) = node.get("size"), node.shape()
    windows = [nn.Window(size, 1, 1, (size - 1) // 2, size // 2, channels)]
    windows += [nn.Window(1, 1, 1, 0, 0, extent) for extent in space]
    squares = node.te(transform.reshape, op.square(node[0]), [batch, 1, channels, *space])
    mean = node.reshape(
        node.te(nn.average_pool, squares, windows, count_padding=True), node.shape()
    )
    alpha, beta, bias = (
        node.scalar(node.get(*default))
        for default in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1))
    )
    return op.divide(node[0], op.power(op.add(op.multiply(mean, alpha), bias), beta))
