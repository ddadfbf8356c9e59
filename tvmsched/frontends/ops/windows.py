"""This module defines the layers that slide a window over images: convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmsched.errors import ModelError
from tvmsched.frontends.ops.layouts import SPACES, in_layout, relaid, shape_in
from tvmsched.frontends.ops.nn import bit_planes, is_of_bytes, require_shape
from tvmsched.frontends.ops.table import (
    OPERATORS,
    Tensor,
    Writer,
    ints,
    library,
    listed,
    one_of,
    operator,
    widened,
)
from tvmsched.frontends.ops.transform import shaped


def _window(rank: int, strides: Any, padding: Any, dilation: Any) -> dict[str, list[int]]:
    """Return ONNX's attributes for a sliding window.

    `padding` is one number, one for each axis, or all those before and then all those after.
    """
    pads = listed(padding, rank)
    window = {"strides": listed(strides, rank), "dilations": listed(dilation, rank)}
    return window | {"pads": pads * 2 if len(pads) == rank else pads}


def _room(size: Any, kernel: Sequence[int], window: dict[str, list[int]], axis: int) -> Any:
    """Return how far a window can move along an axis, with its padding."""
    margins = sum(window["pads"][axis :: len(kernel)])
    return size + margins - (kernel[axis] - 1) * window["dilations"][axis] - 1


def _filters(
    g: Writer, weight: Tensor, layout: str, usual: str, due: Sequence[Any], data: Tensor
) -> Tensor:
    """Return weights in their `usual` layout, in which their shape must be `due`."""
    if len(due) != len(usual):
        raise ModelError(f"it needs {len(usual) - 2} kernel sizes")
    require_shape(g, weight, shape_in(layout, dict(zip(usual, due, strict=True))), data)
    return relaid(g, weight, layout, usual)


def _convolved(
    g: Writer, x: Tensor, filters: Tensor, dtype: Any, groups: int, window: Any
) -> Tensor:
    if is_of_bytes(x, filters, dtype):
        return g.ConvInteger(x, filters, group=groups, **window)
    x, filters = g.cast(x, dtype), g.cast(filters, dtype)
    if "int" not in x.dtype or x.dtype != filters.dtype:
        return g.Conv(x, filters, group=groups, **window)
    layout = "NC" + SPACES[x.rank - 3]
    steps = {
        "stride": window["strides"],
        "padding": window["pads"],
        "dilation": window["dilations"],
    }
    return library(g, "conv", x, filters, groups=groups, data_layout=layout, **steps)


def _spread(g: Writer, x: Tensor, filters: Tensor, dtype: Any, groups: int, window: Any) -> Tensor:
    """Return a transposed convolution. Integers of up to 16 bits are summed exactly in float64."""
    is_short = all("int" in each.dtype and np.iinfo(each.dtype).bits <= 16 for each in (x, filters))
    operands = (g.cast(each, "float64" if is_short else dtype) for each in (x, filters))
    result = g.ConvTranspose(*operands, group=groups, **window)
    return g.cast(g.cast(result, "int64"), dtype or x.dtype) if is_short else result


def _convolution(name: str, space: str, *, transposed: bool = False) -> None:
    rank, usual = len(space), ("IO" if transposed else "OI") + space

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
        data_layout: str = "NC" + space,
        kernel_layout: str = usual,
        out_layout: str = "",
        out_dtype: Any = None,
        *,
        output_padding: Any = 0,
    ) -> Tensor:
        window, kernel = _window(rank, strides, padding, dilation), listed(kernel_size, rank)
        if any(listed(output_padding)):
            window["output_padding"] = listed(output_padding, rank)
        # But for two axes, Relay called the input channels of a transposed convolution O.
        layout = (
            usual if transposed and rank != 2 and kernel_layout == "OI" + space else kernel_layout
        )

        def layer(x: Tensor) -> Tensor:
            outer, inner = (x.shape[1], channels) if transposed else (channels, x.shape[1])
            due = [outer, inner and inner // groups, *kernel]
            if not transposed and groups > 1 and weight.known_shape and x.shape[1] == groups:
                # A depthwise one may have its channels first, and then their multiplier.
                given = relaid(g, weight, layout, usual)
                if given.shape[0] == groups and given.shape[1] != 1:
                    given = shaped(g, given, [groups * given.shape[1], 1, *given.shape[2:]])
                filters = _filters(g, given, usual, usual, due, data)
            else:
                filters = _filters(g, weight, layout, usual, due, data)
            return (_spread if transposed else _convolved)(g, x, filters, out_dtype, groups, window)

        return in_layout(g, data, data_layout, layer, out_layout)

    operator(name, 2)(definition)


for _space in SPACES:
    _convolution(f"nn.conv{len(_space)}d", _space)
    _convolution(f"nn.conv{len(_space)}d_transpose", _space, transposed=True)


@operator("nn.deformable_conv2d", 3)
def deformable_conv2d(
    g: Writer,
    data: Tensor,
    offset: Tensor,
    weight: Tensor,
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    deformable_groups: int = 1,
    groups: int = 1,
    channels: int | None = None,
    kernel_size: Any = None,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    out_layout: str = "",
    out_dtype: Any = None,
) -> Tensor:
    """Convolve, with each tap of each window moved by its own offsets down and across."""
    window = _window(2, strides, padding, dilation)

    def layer(x: Tensor) -> Tensor:
        due = channels, x.shape[1] // groups, *listed(kernel_size, 2)
        filters = _filters(g, weight, kernel_layout, "OIHW", due, data)
        kernel = filters.shape[2:]
        space = [
            _room(x.shape[2 + i], kernel, window, i) // window["strides"][i] + 1 for i in (0, 1)
        ]
        due = x.shape[0], 2 * math.prod(kernel) * deformable_groups, *space
        moves = _filters(g, offset, data_layout, "NCHW", due, data)
        operands = (g.cast(each, out_dtype) for each in (x, filters, moves))
        return g.DeformConv(*operands, group=groups, offset_group=deformable_groups, **window)

    return in_layout(g, data, data_layout, layer, out_layout)


@operator("nn.bitserial_conv2d", 2)
def bitserial_conv2d(
    g: Writer,
    data: Tensor,
    weight: Tensor,
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    channels: int | None = None,
    kernel_size: Any = (3, 3),
    activation_bits: int = 1,
    weight_bits: int = 1,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    pack_dtype: str = "uint32",
    out_dtype: str = "int16",
    unipolar: bool = True,
) -> Tensor:
    """Convolve the low bits of integers, as `bit_planes` reads them."""
    x, filters = bit_planes(g, data, activation_bits), bit_planes(g, weight, weight_bits, unipolar)
    given = strides, padding, 1, 1, channels, kernel_size, data_layout, kernel_layout
    return g.cast(OPERATORS["nn.conv2d"](g, x, filters, *given), out_dtype)


@operator("nn.correlation", 2)
def correlation(
    g: Writer,
    data1: Tensor,
    data2: Tensor,
    kernel_size: int,
    max_displacement: int,
    stride1: int,
    stride2: int,
    padding: Any,
    is_multiply: bool,
    layout: str,
) -> Tensor:
    """Compare each patch of one image with those around it in another, as FlowNet does."""
    if data1.shape != data2.shape:
        raise ModelError(f"the images differ in shape: {data1.shape} and {data2.shape}")

    def layer(x: Tensor) -> Tensor:
        return library(
            g,
            "correlation_nchw",
            *(x, relaid(g, data2, layout, "NCHW")),
            kernel_size=kernel_size,
            max_displacement=max_displacement,
            stride1=stride1,
            stride2=stride2,
            padding=_window(2, 1, padding, 1)["pads"],
            is_multiply=is_multiply,
        )

    return in_layout(g, data1, layout, layer)


def _pool(kind: str, space: str) -> None:
    rank, usual = len(space), "NC" + space
    onnx = {"max": "MaxPool", "avg": "AveragePool"}[kind]

    def definition(
        g: Writer,
        data: Tensor,
        pool_size: Any = (1,) * rank,
        strides: Any = (1,) * rank,
        *,
        dilation: Any = (1,) * rank,
        padding: Any = (0,) * rank,
        layout: str = usual,
        out_layout: str = "",
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        keeps_empty: bool = False,
    ) -> Tensor:
        """Pool. If `keeps_empty`, `ceil_mode` also gives a last window that has only padding."""
        window, kernel = _window(rank, strides, padding, dilation), listed(pool_size, rank)
        flags = {"ceil_mode": int(ceil_mode)} | (
            {"count_include_pad": 1} if count_include_pad else {}
        )

        def layer(x: Tensor) -> Tensor:
            if "float" in x.dtype or (kind == "max" and x.dtype in ("int8", "uint8")):
                pooled = getattr(g, onnx)(x, kernel_shape=kernel, **window, **flags)
            else:
                pooled = library(
                    g,
                    f"pool{rank}d",
                    x if kind == "max" else g.cast(x, "int64"),
                    **dict(zip(("stride", "dilation", "padding"), window.values(), strict=True)),
                    kernel=kernel,
                    pool_type=kind,
                    ceil_mode=bool(ceil_mode),
                    count_include_pad=bool(count_include_pad),
                )
            if not (ceil_mode and keeps_empty):
                return g.cast(pooled, x.dtype)
            rooms = (_room(x.shape[2 + i], kernel, window, i) for i in range(rank))
            due = (1 - -room // step for room, step in zip(rooms, window["strides"], strict=True))
            extra = [a - b for a, b in zip(due, pooled.shape[2:], strict=True)]
            limits = np.finfo(x.dtype) if "float" in x.dtype else np.iinfo(x.dtype)
            fill = g.scalar(limits.min if kind == "max" else 0, x.dtype)
            return g.Pad(g.cast(pooled, x.dtype), ints([0] * (rank + 4) + extra), fill)

        return in_layout(g, data, layout, layer, out_layout)

    def adaptive(
        g: Writer, data: Tensor, output_size: Any, layout: str = usual, *, out_layout: str = ""
    ) -> Tensor:
        """Pool each image down to `output_size`, in windows that may overlap."""

        def layer(x: Tensor) -> Tensor:
            parts = x.shape[2:] if output_size in (None, ()) else listed(output_size, rank)
            pairs = list(zip(x.shape[2:], parts, strict=True))
            if "float" in x.dtype and all(part == 1 for part in parts):
                return getattr(g, f"Global{onnx}")(x)
            if all(isinstance(size, int) and size % part == 0 for size, part in pairs):
                kernel = [size // part for size, part in pairs]
                return definition(g, x, kernel, kernel)
            name = "adaptive_pool" + f"{rank}d" * (rank != 2)
            wide = g.cast(x, "int64") if "int" in x.dtype and kind == "avg" else widened(g, x)
            return g.cast(library(g, name, wide, output_size=list(parts), pool_type=kind), x.dtype)

        return in_layout(g, data, layout, layer, out_layout)

    def whole(g: Writer, data: Tensor, layout: str = usual, *, out_layout: str = "") -> Tensor:
        return adaptive(g, data, 1, layout, out_layout=out_layout)

    def gradient(
        g: Writer,
        out_grad: Tensor,
        data: Tensor,
        pool_size: Any = (1, 1),
        strides: Any = (1, 1),
        padding: Any = (0, 0),
        layout: str = "NCHW",
        out_layout: str = "",
        ceil_mode: bool = False,
        count_include_pad: bool = False,
    ) -> Tensor:
        """Return the gradient of a pool's input, given that of its result."""
        options: Any = {"padding": _window(2, 1, padding, 1)["pads"], "ceil_mode": bool(ceil_mode)}
        steps = {"kernel": listed(pool_size, 2), "stride": listed(strides, 2), "pool_type": kind}

        def layer(x: Tensor) -> Tensor:
            heads = relaid(g, out_grad, layout, usual)
            due = definition(g, x, pool_size, strides, keeps_empty=True, **options).shape
            if heads.shape != due:
                raise ModelError(f"the pool gives {due}, but its gradient is {heads.shape}")
            counts = bool(count_include_pad)
            list(map(int, x.shape[2:]))  # TOPI's formula needs these sizes to be fixed
            return library(g, "pool_grad", heads, x, count_include_pad=counts, **steps, **options)

        return in_layout(g, data, one_of("layout", layout, ("NCHW", "NHWC")), layer, out_layout)

    operator(f"nn.{kind}_pool{rank}d")(definition)
    operator(f"nn.adaptive_{kind}_pool{rank}d")(adaptive)
    operator(f"nn.global_{kind}_pool{rank}d")(whole)
    if rank == 2:
        operator(f"nn.{kind}_pool2d_grad", 2)(gradient)


for _space in SPACES:
    _pool("max", _space)
    _pool("avg", _space)
