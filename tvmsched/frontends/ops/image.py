"""This module defines the operators that resize, sample and rearrange images."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from topi_ext import sizes
from tvmsched.errors import ModelError
from tvmsched.frontends.ops.indexing import in_range
from tvmsched.frontends.ops.layouts import SPACES, in_layout, relaid
from tvmsched.frontends.ops.table import (
    Tensor,
    Writer,
    ints,
    library,
    listed,
    one_of,
    operator,
    widened,
)
from tvmsched.frontends.ops.transform import counting, cut, shaped

_METHODS = {"nearest_neighbor": "nearest", "nearest": "nearest"}
_METHODS |= {x + y: y for x, y in (("", "linear"), ("bi", "linear"), ("tri", "linear"))}
_METHODS |= {"cubic": "cubic", "bicubic": "cubic"}


def _nearest(g: Writer, old: Any, new: Any, mode: str, rounding: str) -> Tensor:
    """Return the element that each new one is taken from, worked out exactly in integers."""
    centred = 2 * old, old - new, 2 * new
    positions = {
        "asymmetric": (old, 0, new),
        "half_pixel": centred,
        "pytorch_half_pixel": centred if mode != "pytorch_half_pixel" or new > 1 else (0, 0, 1),
        "tf_half_pixel_for_nn": (2 * old, old, 2 * new),
        "align_corners": (old - 1, 0, sizes.maximum(new - 1, 1)),
    }
    step, start, unit = one_of("coordinate_transformation_mode", mode, positions)
    halves = {"floor": 0, "ceil": 2 * unit - 1, "round_prefer_floor": unit - 1}
    halves |= {"round": unit, "round_prefer_ceil": unit}
    rounding = rounding or ("round" if mode == "align_corners" else "floor")
    start = 2 * start + one_of("rounding_method", rounding, halves)
    return g.Clip(g.Div(g.Add(g.Mul(counting(g, new), 2 * step), start), 2 * unit), 0, old - 1)


def _resize(space: str) -> Any:
    def definition(
        g: Writer,
        data: Tensor,
        size: Any,
        layout: str = "NC" + space,
        method: str = "linear",
        coordinate_transformation_mode: str = "half_pixel",
        rounding_method: str = "",
        cubic_alpha: float = -0.5,
        cubic_exclude: int = 0,
        out_dtype: Any = None,
        *,
        roi: Any = None,
        extrapolation_value: float = 0.0,
    ) -> Tensor:
        mode, how = coordinate_transformation_mode, one_of("method", method, _METHODS)
        news, is_crop = listed(size, len(space)), mode == "tf_crop_and_resize"

        def layer(x: Tensor) -> Tensor:
            pairs = list(zip(x.shape[2:], news, strict=True))
            if how == "nearest" and not is_crop:
                for axis, pair in enumerate(pairs, 2):
                    x = g.Gather(x, _nearest(g, *pair, mode, rounding_method), axis=axis)
                return x
            ties = {"": "floor", "round": "round_prefer_ceil"}
            return g.Resize(
                x if "float" in x.dtype else g.cast(x, "float32"),
                *(np.array(roi, np.float32) if is_crop else None, None, ints(news)),
                axes=list(range(2, x.rank)),
                mode=how,
                coordinate_transformation_mode=mode,
                nearest_mode=ties.get(rounding_method, rounding_method),
                cubic_coeff_a=float(cubic_alpha),
                exclude_outside=int(cubic_exclude),
                extrapolation_value=float(extrapolation_value),
            )

        return g.cast(in_layout(g, data, layout, layer), out_dtype or data.dtype)

    return operator(f"image.resize{len(space)}d")(definition)


_RESIZE = {len(space): _resize(space) for space in SPACES}


def _upsampled(g: Writer, data: Tensor, scales: Any, layout: str, method: str, mode: str) -> Tensor:
    def scaled(size: Any, scale: Any) -> Any:
        (scale,) = listed(scale)
        ratio = Fraction(scale if sizes.is_fixed(scale) else int(scale)).limit_denominator(1 << 20)
        return (2 * size * ratio.numerator + ratio.denominator) // (2 * ratio.denominator)

    def layer(x: Tensor) -> Tensor:
        news = [scaled(*pair) for pair in zip(x.shape[2:], scales, strict=True)]
        return _RESIZE[len(scales)](g, x, news, method=method, coordinate_transformation_mode=mode)

    return in_layout(g, data, layout, layer)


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
    mode = "align_corners" if align_corners else "asymmetric"
    return _upsampled(g, data, (scale_h, scale_w), layout, method, mode)


@operator("nn.upsampling3d")
def upsampling3d(
    g: Writer,
    data: Tensor,
    scale_d: float = 1,
    scale_h: float = 1,
    scale_w: float = 1,
    layout: str = "NCDHW",
    method: str = "nearest_neighbor",
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    scales = scale_d, scale_h, scale_w
    return _upsampled(g, data, scales, layout, method, coordinate_transformation_mode)


@operator("image.crop_and_resize", 3)
def crop_and_resize(
    g: Writer,
    data: Tensor,
    boxes: Tensor,
    box_indices: Tensor,
    crop_size: Any,
    layout: str,
    method: str = "bilinear",
    extrapolation_value: float = 0,
    out_dtype: Any = None,
) -> Tensor:
    """Resize boxes of top, left, bottom and right, from 0 to 1, each from its own image."""
    if boxes.shape != (*box_indices.shape, 4) or boxes.rank != 2:
        raise ModelError(f"the boxes {boxes.shape} don't fit their indices {box_indices.shape}")

    def layer(x: Tensor) -> Tensor:
        return library(
            g,
            "crop_and_resize",
            *(x, g.cast(boxes, "float32"), in_range(g, box_indices, x.shape[0])),
            crop_size=listed(crop_size, 2),
            method=one_of("method", method, ("bilinear", "nearest_neighbor")),
            extrapolation_value=float(extrapolation_value),
            out_dtype=out_dtype or data.dtype,
        )

    return in_layout(g, data, layout, layer)


@operator("image.affine_grid")
def affine_grid(g: Writer, data: Tensor, target_shape: Any = None) -> Tensor:
    """Return for matrices of 2 by 3 the x and the y, from -1 to 1, that each pixel comes from."""
    if data.shape[1:] != (2, 3):
        raise ModelError(f"it takes matrices of 2 by 3, not {data.shape}")
    grid = library(g, "affine_grid", widened(g, data), target_shape=listed(target_shape))
    return g.cast(grid, data.dtype)


@operator("image.grid_sample", 2)
def grid_sample(
    g: Writer,
    data: Tensor,
    grid: Tensor,
    method: str = "bilinear",
    layout: str = "NCHW",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Tensor:
    if grid.shape[0] != data.shape[0]:
        raise ModelError(f"the grid {grid.shape} doesn't fit the images {data.shape}")
    options = {"padding_mode": padding_mode, "align_corners": int(align_corners)}
    points = g.Transpose(grid, perm=[0, *range(2, grid.rank), 1])
    how = one_of("method", method, _METHODS)
    return in_layout(g, data, layout, lambda x: g.GridSample(x, points, mode=how, **options))


@operator("image.dilation2d", 2)
def dilation2d(
    g: Writer,
    data: Tensor,
    weight: Tensor,
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    dilations: Any = (1, 1),
    data_layout: str = "NCHW",
    kernel_layout: str = "IHW",
    out_dtype: Any = "",
) -> Tensor:
    """Return the greatest sum of a weight and an element in each window."""
    filters = g.cast(relaid(g, weight, kernel_layout, "IHW"), out_dtype)
    steps = {"stride": listed(strides, 2)[:2], "dilations": listed(dilations, 2)[:2]}

    def layer(x: Tensor) -> Tensor:
        if x.shape[1] != filters.shape[0]:
            raise ModelError(f"the weights {weight.shape} don't fit the channels of {data.shape}")
        given = g.cast(x, out_dtype), filters
        return library(g, "dilation2d_nchw", *given, padding=listed(padding, 2), **steps)

    return in_layout(g, data, data_layout, layer)


@operator("nn.depth_to_space")
def depth_to_space(
    g: Writer, data: Tensor, block_size: int, layout: str = "NCHW", mode: str = "DCR"
) -> Tensor:
    order = one_of("mode", mode, {"DCR": "DCR", "CDR": "CRD"})
    return in_layout(g, data, layout, lambda x: g.DepthToSpace(x, blocksize=block_size, mode=order))


operator("nn.space_to_depth")(
    lambda g, data, block_size, layout="NCHW": in_layout(
        g, data, layout, lambda x: g.SpaceToDepth(x, blocksize=block_size)
    )
)


@operator("nn.space_to_batch_nd")
def space_to_batch_nd(
    g: Writer, data: Tensor, block_shape: Any, paddings: Any, pad_value: float = 0
) -> Tensor:
    """Pad the axes after the first, and move each position within their blocks into the batch."""
    count, (before, after) = len(block_shape), zip(*paddings, strict=True)
    data = g.Pad(data, ints(before + after), pad_value, ints(list(range(1, count + 1))))
    batch, space, rest = data.shape[0], data.shape[1 : count + 1], data.shape[count + 1 :]
    pairs = [(size // block, block) for size, block in zip(space, block_shape, strict=True)]
    if any(size % block for size, block in zip(space, block_shape, strict=True)):
        raise ModelError(f"the blocks {block_shape} don't divide the padded sizes {space}")
    split = shaped(g, data, [batch, *(x for pair in pairs for x in pair), math.prod(rest)])
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)]
    shape = [batch * math.prod(block_shape), *(size for size, _ in pairs), *rest]
    return shaped(g, g.Transpose(split, perm=order), shape)


@operator("nn.batch_to_space_nd")
def batch_to_space_nd(g: Writer, data: Tensor, block_shape: Any, crops: Any) -> Tensor:
    """Undo `space_to_batch_nd`."""
    count, (batch, spare) = len(block_shape), divmod(data.shape[0], math.prod(block_shape))
    if spare:
        raise ModelError(f"the blocks {block_shape} don't divide the batch of {data.shape}")
    space, rest = data.shape[1 : count + 1], data.shape[count + 1 :]
    split = shaped(g, data, [*block_shape, batch, *space, math.prod(rest)])
    order = [count, *(x for i in range(count) for x in (count + 1 + i, i)), 2 * count + 1]
    joined = [size * block for size, block in zip(space, block_shape, strict=True)]
    data = shaped(g, g.Transpose(split, perm=order), [batch, *joined, *rest])
    for axis, (size, (before, after)) in enumerate(zip(joined, crops, strict=True), 1):
        data = cut(g, data, axis, before, size - after)
    return data
