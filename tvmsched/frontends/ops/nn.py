"""This module defines neural networks' layers for inference, but for those with windows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tvmsched.errors import ModelError
from tvmsched.frontends.ops.table import (
    OPERATORS,
    Tensor,
    Writer,
    as_scalar,
    ints,
    library,
    one_of,
    operator,
    widened,
)
from tvmsched.frontends.ops.transform import counting, cut, shaped

operator("nn.relu")(lambda g, data: g.Relu(data))
operator("nn.gelu")(lambda g, data: g.Gelu(data))
operator("nn.dropout")(lambda g, data, rate=0.5: g.Identity(data))
operator("nn.softmax")(lambda g, data, axis=-1: g.Softmax(data, axis=axis))
operator("nn.log_softmax")(lambda g, data, axis=-1: g.LogSoftmax(data, axis=axis))
operator("nn.batch_flatten")(lambda g, data: g.Flatten(data, axis=1))
operator("nn.dropout_raw", results=2)(
    lambda g, data, rate=0.5: [g.Identity(data), OPERATORS["ones_like"](g, data)]
)
operator("nn.leaky_relu")(lambda g, data, alpha=0.01: g.LeakyRelu(data, alpha=float(alpha)))


def _along(g: Writer, vector: Tensor, data: Tensor, axis: int) -> Tensor:
    """Shape a vector with a number for each position on `axis` to broadcast against `data`."""
    at = data.axis(axis)
    require_shape(g, vector, [data.shape[at]], data)
    return shaped(g, vector, [data.shape[at], *[1] * (data.rank - at - 1)])


def require_shape(g: Writer, weight: Tensor, shape: list[Any], data: Tensor) -> None:
    """Check a weight against `shape`, where None allows any size. An unshaped weight takes it."""
    g.declare(weight, shape, data.dtype)
    pairs = zip(shape, weight.shape, strict=False)
    if weight.rank != len(shape) or any(due not in (None, size) for due, size in pairs):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ModelError(f"on {data.shape} it needs weights of ({wanted}), not {weight.shape}")


operator("nn.bias_add", 2)(lambda g, data, bias, axis=1: g.Add(data, _along(g, bias, data, axis)))


@operator("nn.prelu", 2)
def prelu(g: Writer, data: Tensor, alpha: Tensor, axis: int = 1) -> Tensor:
    return g.PRelu(data, alpha if alpha.known_shape == (1,) else _along(g, alpha, data, axis))


def is_of_bytes(a: Tensor, b: Tensor, dtype: Any) -> bool:
    """Return whether a product takes bytes and gives int32, which CPUs have instructions for."""
    return {a.dtype, b.dtype} <= {"int8", "uint8"} and dtype == "int32"


def _matmul(g: Writer, a: Tensor, b: Tensor, transposed: tuple[bool, bool], dtype: Any) -> Tensor:
    operands = []
    for x, turned in zip((a, b), transposed, strict=True):
        order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        operands.append(g.Transpose(x, perm=order) if turned else x)
    if is_of_bytes(a, b, dtype):
        return g.MatMulInteger(*operands)
    return g.MatMul(*(g.cast(x, dtype) for x in operands))


@operator("nn.dense", 2)
def dense(
    g: Writer, data: Tensor, weight: Tensor, units: int | None = None, out_dtype: Any = None
) -> Tensor:
    """Compute `data @ weight.T`."""
    require_shape(g, weight, [units, data.shape[data.axis(-1)]], data)
    return _matmul(g, data, weight, (False, True), out_dtype)


@operator("nn.matmul", 2)
def matmul(
    g: Writer,
    a: Tensor,
    b: Tensor,
    *,
    units: int | None = None,
    out_dtype: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    if units is not None:
        due = [a.shape[a.axis(-2 if transpose_a else -1)], units]
        require_shape(g, b, due[:: -1 if transpose_b else 1], a)
    return _matmul(g, a, b, (transpose_a, transpose_b), out_dtype)


@operator("nn.batch_matmul", 2)
def batch_matmul(
    g: Writer,
    a: Tensor,
    b: Tensor,
    out_dtype: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Tensor:
    return _matmul(g, a, b, (transpose_a, transpose_b), out_dtype)


def bit_planes(g: Writer, data: Tensor, bits: int, signed: bool = False) -> Tensor:
    """Return the low `bits` of integers as int32. If `signed`, a bit of 0 counts as -1."""
    low = g.BitwiseAnd(g.cast(data, "int32"), (1 << bits) - 1)
    return g.Sub(g.Add(low, low), (1 << bits) - 1) if signed else low


@operator("nn.bitserial_dense", 2)
def bitserial_dense(
    g: Writer,
    data: Tensor,
    weight: Tensor,
    units: int | None = None,
    data_bits: int = 1,
    weight_bits: int = 1,
    pack_dtype: str = "uint32",
    out_dtype: str = "int16",
    unipolar: bool = True,
) -> Tensor:
    factors = bit_planes(g, data, data_bits), bit_planes(g, weight, weight_bits, unipolar)
    return g.cast(dense(g, *factors, units), out_dtype)


@operator("nn.bitpack")
def bitpack(
    g: Writer,
    data: Tensor,
    bits: int = 1,
    pack_axis: int = 1,
    bit_axis: int = 2,
    pack_type: str = "uint32",
    name: str = "BitPack",
) -> Tensor:
    """Pack each of the low `bits` along an axis into words, with a new axis for the bits."""
    axes = {"pack_axis": pack_axis, "bit_axis": bit_axis}
    return library(g, "bitpack", data, bits=bits, pack_type=pack_type, **axes)


@operator("nn.pad", either="pad_value")
def pad(
    g: Writer, data: Tensor, pad_width: Any, pad_value: Any = 0, pad_mode: str = "constant"
) -> Tensor:
    """Pad each axis by its pair in `pad_width`. The mode is constant, edge or reflect."""
    before, after = zip(*pad_width, strict=True)
    return g.Pad(data, ints(before + after), as_scalar(g, pad_value, data.dtype), mode=pad_mode)


@operator("nn.mirror_pad")
def mirror_pad(g: Writer, data: Tensor, pad_width: Any, mode: str = "SYMMETRIC") -> Tensor:
    """Pad with the mirror image, which repeats the edge if it is SYMMETRIC and not if REFLECT."""
    if one_of("mode", mode, ("SYMMETRIC", "REFLECT")) == "REFLECT":
        return pad(g, data, pad_width, 0, "reflect")
    for axis, (size, (before, after)) in enumerate(zip(data.shape, pad_width, strict=True)):
        if before or after:
            places = g.Mod(g.Sub(counting(g, before + size + after), before), 2 * size)
            data = g.Gather(data, g.Min(places, g.Sub(2 * size - 1, places)), axis=axis)
    return data


operator("nn.dilate")(
    lambda g, data, strides, dilation_value=0.0: library(
        g, "dilate", data, strides=strides, dilation_value=dilation_value
    )
)


@operator("nn.fifo_buffer", 2)
def fifo_buffer(g: Writer, data: Tensor, buffer: Tensor, axis: int) -> Tensor:
    """Return `buffer` with `data` pushed in at its end, and as much dropped from its start."""
    return cut(g, g.Concat(buffer, data, axis=axis), axis, data.shape[data.axis(axis)], None)


def _affine(
    g: Writer, data: Tensor, axis: int, given: tuple[Tensor, ...], scale: bool, center: bool
) -> list[Tensor]:
    """Check and return gamma, beta and any more vectors, making neutral those turned off."""
    size = data.shape[data.axis(axis)]
    for each in given:
        require_shape(g, each, [size], data)
    gamma = given[0] if scale else g.constant(np.ones(size, data.dtype))
    return [gamma, given[1] if center else g.constant(np.zeros(size, data.dtype)), *given[2:]]


def _with_axis_at(
    g: Writer, data: Tensor, axis: int, place: int, layer: Callable[[Tensor], Tensor]
) -> Tensor:
    order = list(range(data.rank))
    order[axis], order[place] = order[place], order[axis]
    if order == sorted(order):
        return layer(data)
    return g.Transpose(layer(g.Transpose(data, perm=order)), perm=order)


@operator("nn.batch_norm", 5, results=3)
def batch_norm(
    g: Writer,
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    moving_mean: Tensor,
    moving_var: Tensor,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> list[Tensor]:
    """Return the normalised data, and then the mean and the variance as they were given."""
    vectors = _affine(g, data, axis, (gamma, beta, moving_mean, moving_var), scale, center)

    def layer(x: Tensor) -> Tensor:
        return g.BatchNormalization(x, *vectors, epsilon=float(epsilon))

    return [_with_axis_at(g, data, axis, 1, layer), moving_mean, moving_var]


@operator("nn.layer_norm", 3)
def layer_norm(
    g: Writer,
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    axis: int = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    """Normalise over `axis` alone."""
    vectors = _affine(g, data, axis, (gamma, beta), scale, center)
    return _with_axis_at(
        g, data, axis, -1, lambda x: g.LayerNormalization(x, *vectors, epsilon=float(epsilon))
    )


@operator("nn.instance_norm", 3)
def instance_norm(
    g: Writer,
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    """Normalise over all axes but the first and `axis`."""
    channels = data.shape[data.axis(axis)]
    return group_norm(g, data, gamma, beta, channels, axis, epsilon, center, scale)


@operator("nn.group_norm", 3)
def group_norm(
    g: Writer,
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    num_groups: int,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    vectors = _affine(g, data, axis, (gamma, beta), scale, center)
    options = {"num_groups": int(num_groups), "epsilon": float(epsilon)}
    return _with_axis_at(g, data, axis, 1, lambda x: g.GroupNormalization(x, *vectors, **options))


@operator("nn.lrn")
def lrn(
    g: Writer,
    data: Tensor,
    size: int = 5,
    axis: int = 1,
    bias: float = 2,
    alpha: float = 1e-5,
    beta: float = 0.75,
) -> Tensor:
    options = {"size": size, "bias": float(bias), "alpha": float(alpha), "beta": float(beta)}
    return _with_axis_at(g, data, axis, 1, lambda x: g.LRN(x, **options))


@operator("nn.l2_normalize")
def l2_normalize(g: Writer, data: Tensor, eps: float, axis: Any = None) -> Tensor:
    """Divide by the root of the sum of squares, or of `eps` if that is larger."""
    x = widened(g, data)
    squares = OPERATORS["sum"](g, g.Mul(x, x), axis, True)
    return g.cast(g.Div(x, g.Sqrt(g.Max(squares, eps))), data.dtype)


@operator("nn.cross_entropy_with_logits", 2)
def cross_entropy_with_logits(g: Writer, predictions: Tensor, targets: Tensor) -> Tensor:
    """Return the mean over rows of the cross entropy, given the logarithms of probabilities."""
    if predictions.rank != 2 or predictions.shape != targets.shape:
        raise ModelError(
            f"it takes matrices of one shape, not {predictions.shape}, {targets.shape}"
        )
    return g.Div(g.ReduceSum(g.Mul(predictions, targets), keepdims=0), -predictions.shape[0])


operator("nn.cross_entropy", 2)(
    lambda g, predictions, targets: cross_entropy_with_logits(g, g.Log(predictions), targets)
)


@operator("nn.nll_loss", 3)
def nll_loss(
    g: Writer,
    predictions: Tensor,
    targets: Tensor,
    weights: Tensor,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    if predictions.rank == 1:
        loss = nll_loss(
            g,
            *(g.Unsqueeze(x, ints(0)) for x in (predictions, targets)),
            weights,
            reduction,
            ignore_index,
        )
        return shaped(g, loss, [])
    options = {"reduction": one_of("reduction", reduction, ("mean", "sum", "none"))}
    given = predictions, g.cast(targets, "int64"), weights
    return g.NegativeLogLikelihoodLoss(*given, ignore_index=ignore_index, **options)
