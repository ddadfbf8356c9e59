"""This module defines neural networks' layers for inference. A layout is a word such as "NHWC"."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tvmsched.errors import ModelError
from tvmsched.frontends.ops.table import Tensor, Writer, ints, listed, operator
from tvmsched.frontends.ops.transform import shaped

operator("nn.relu")(lambda g, data: g.Relu(data))
operator("nn.gelu")(lambda g, data: g.Gelu(data))
operator("nn.dropout")(lambda g, data, rate=0.5: g.Identity(data))
operator("nn.softmax")(lambda g, data, axis=-1: g.Softmax(data, axis=axis))
operator("nn.log_softmax")(lambda g, data, axis=-1: g.LogSoftmax(data, axis=axis))
operator("nn.batch_flatten")(lambda g, data: g.Flatten(data, axis=1))
operator("nn.leaky_relu")(lambda g, data, alpha=0.01: g.LeakyRelu(data, alpha=float(alpha)))


def _along(g: Writer, vector: Tensor, data: Tensor, axis: int) -> Tensor:
    """Shape a vector with a number for each position on `axis` to broadcast against `data`."""
    at = data.axis(axis)
    _require(g, vector, [data.shape[at]], data)
    return shaped(g, vector, [data.shape[at], *[1] * (data.rank - at - 1)])


def _require(g: Writer, weight: Tensor, shape: list[Any], data: Tensor) -> None:
    """Check a weight against `shape`, where None allows any size. An unshaped weight takes it."""
    g.declare(weight, shape, data.dtype)
    pairs = zip(shape, weight.shape, strict=False)
    if weight.rank != len(shape) or any(due not in (None, size) for due, size in pairs):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ModelError(f"on {data.shape} it needs weights of ({wanted}), not {weight.shape}")


operator("nn.bias_add", 2)(lambda g, data, bias, axis=1: g.Add(data, _along(g, bias, data, axis)))
operator("nn.prelu", 2)(lambda g, data, alpha, axis=1: g.PRelu(data, _along(g, alpha, data, axis)))


def _matmul(g: Writer, a: Tensor, b: Tensor, transposed: tuple[bool, bool], dtype: Any) -> Tensor:
    operands = []
    for x, turned in zip((a, b), transposed, strict=True):
        order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        operands.append(g.cast(g.Transpose(x, perm=order) if turned else x, dtype))
    return g.MatMul(*operands)


@operator("nn.dense", 2)
def dense(
    g: Writer, data: Tensor, weight: Tensor, units: int | None = None, out_dtype: Any = None
) -> Tensor:
    """Compute `data @ weight.T`."""
    _require(g, weight, [units, data.shape[data.axis(-1)]], data)
    return _matmul(g, data, weight, (False, True), out_dtype)


@operator("nn.matmul", 2)
def matmul(
    g: Writer, a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    return _matmul(g, a, b, (transpose_a, transpose_b), None)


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


def _relaid(g: Writer, x: Tensor, old: str, new: str) -> Tensor:
    if sorted(old) != sorted(new) or x.rank != len(old):
        raise ModelError(f"{x.shape} in the layout {old} is not an order of {new}")
    return x if old == new else g.Transpose(x, perm=list(map(old.index, new)))


def _window(rank: int, strides: Any, padding: Any, dilation: Any) -> dict[str, list[int]]:
    """Return ONNX's attributes for a sliding window.

    `padding` is one number, one for each axis, or all those before and then all those after.
    """
    pads = listed(padding, rank)
    window = {"strides": listed(strides, rank), "dilations": listed(dilation, rank)}
    return window | {"pads": pads * 2 if len(pads) == rank else pads}


def _convolution(name: str, space: str, *, transposed: bool = False) -> None:
    rank, usual, filters = len(space), "NC" + space, ("IO" if transposed else "OI") + space

    def definition(
        g: Writer,
        data: Tensor,
        weight: Tensor,
        strides: Any = (1,) * rank,
        padding: Any = (0,) * rank,
        dilation: Any = (1,) * rank,
        groups: int = 1,
        channels: int | None = None,
        kernel_size: Any = None,
        data_layout: str = usual,
        kernel_layout: str = filters,
        out_layout: str = "",
        out_dtype: Any = None,
        *,
        output_padding: Any = 0,
    ) -> Tensor:
        x = _relaid(g, data, data_layout, usual)
        outer, inner = (x.shape[1], channels) if transposed else (channels, x.shape[1])
        due = outer, inner and inner // groups, *listed(kernel_size, rank)
        if sorted(kernel_layout) != sorted(filters) or len(due) != len(filters):
            raise ModelError(f"it needs an order of {filters}, and {rank} kernel sizes")
        _require(g, weight, [due[filters.index(axis)] for axis in kernel_layout], data)
        operands = (
            g.cast(each, out_dtype) for each in (x, _relaid(g, weight, kernel_layout, filters))
        )
        window = _window(rank, strides, padding, dilation)
        if any(listed(output_padding)):
            window["output_padding"] = listed(output_padding, rank)
        result = (g.ConvTranspose if transposed else g.Conv)(*operands, group=groups, **window)
        return _relaid(g, result, usual, out_layout or data_layout)

    operator(name, 2)(definition)


_convolution("nn.conv1d", "W")
_convolution("nn.conv2d", "HW")
_convolution("nn.conv3d", "DHW")
_convolution("nn.conv2d_transpose", "HW", transposed=True)


def _pool(name: str, onnx: str, space: str) -> None:
    rank, usual = len(space), "NC" + space

    def definition(
        g: Writer,
        data: Tensor,
        pool_size: Any = (1,) * rank,
        strides: Any = (1,) * rank,
        *,
        dilation: Any = (1,) * rank,
        padding: Any = (0,) * rank,
        layout: str = usual,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
    ) -> Tensor:
        options: dict[str, Any] = _window(rank, strides, padding, dilation)
        options |= {"kernel_shape": listed(pool_size, rank), "ceil_mode": int(ceil_mode)}
        options |= {"count_include_pad": 1} if count_include_pad else {}
        pooled = getattr(g, onnx)(_relaid(g, data, layout, usual), **options)
        return _relaid(g, pooled, usual, layout)

    operator(name)(definition)


for _space in ("W", "HW", "DHW"):
    _pool(f"nn.max_pool{len(_space)}d", "MaxPool", _space)
    _pool(f"nn.avg_pool{len(_space)}d", "AveragePool", _space)


def _on_images(g: Writer, data: Tensor, layout: str, layer: Callable[[Tensor], Tensor]) -> Tensor:
    return _relaid(g, layer(_relaid(g, data, layout, "NCHW")), "NCHW", layout)


operator("nn.global_avg_pool2d")(
    lambda g, data, layout="NCHW": _on_images(g, data, layout, g.GlobalAveragePool)
)
operator("nn.global_max_pool2d")(
    lambda g, data, layout="NCHW": _on_images(g, data, layout, g.GlobalMaxPool)
)


@operator("nn.adaptive_avg_pool2d")
def adaptive_avg_pool2d(g: Writer, data: Tensor, output_size: Any, layout: str = "NCHW") -> Tensor:
    """Average each image down to `output_size`, whose sizes must divide the input's."""

    def layer(x: Tensor) -> Tensor:
        pairs = list(zip(x.shape[2:], listed(output_size, 2), strict=True))
        if any(size % parts for size, parts in pairs):
            raise ModelError(f"the output size {output_size} must divide {x.shape[2:]}")
        window = [size // parts for size, parts in pairs]
        return g.AveragePool(x, kernel_shape=window, strides=window)

    return _on_images(g, data, layout, layer)


@operator("nn.upsampling")
def upsampling(
    g: Writer,
    data: Tensor,
    scale_h: float = 1,
    scale_w: float = 1,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
) -> Tensor:
    modes = {"nearest_neighbor": "nearest", "bilinear": "linear"}
    if method not in modes:
        raise ModelError(f"the method is {' or '.join(modes)}, not {method!r}")

    def layer(x: Tensor) -> Tensor:
        scaled = (n * scale for n, scale in zip(x.shape[2:], (scale_h, scale_w), strict=True))
        sizes = ints([*x.shape[:2], *(math.floor(n + 0.5) for n in scaled)])
        return g.Resize(
            *(x, None, None, sizes),
            mode=modes[method],
            coordinate_transformation_mode="align_corners" if align_corners else "asymmetric",
            nearest_mode="round_prefer_ceil" if align_corners else "floor",
        )

    return _on_images(g, data, layout, layer)


@operator("nn.pad")
def pad(
    g: Writer, data: Tensor, pad_width: Any, pad_value: float = 0, pad_mode: str = "constant"
) -> Tensor:
    """Pad each axis by its pair in `pad_width`. The mode is constant, edge or reflect."""
    before, after = zip(*pad_width, strict=True)
    return g.Pad(data, ints(before + after), pad_value, mode=pad_mode)


def _affine(
    g: Writer, data: Tensor, axis: int, given: tuple[Tensor, ...], scale: bool, center: bool
) -> list[Tensor]:
    """Check and return gamma, beta and any more vectors, making neutral those turned off."""
    size = data.shape[data.axis(axis)]
    for each in given:
        _require(g, each, [size], data)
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


@operator("nn.batch_norm", 5)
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
