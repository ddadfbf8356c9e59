"""This module converts Resize an axis at a time, by tables of source positions and weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr, Select

from topi_ext import sizes, transform
from topi_ext.sizes import Extent
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.frontends.onnx.operators.indexing import take
from tvmsched.frontends.onnx.operators.sampling import cubic_weight

_ROUNDING: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: tirx.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: tirx.floor(x + 0.5),
    "floor": tirx.floor,
    "ceil": tirx.ceil,
}


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Extent
    new: Extent
    given_scale: float | None

    @property
    def scale(self) -> float:
        """Return the scale. Unless a scale was given, this fixes the axis's symbolic sizes."""
        return self.given_scale or int(self.new) / int(self.old)


def _float(value: Extent | float) -> Expr:
    """Cast a number to float32, the scales' type, which decides how a nearest position rounds."""
    is_number = isinstance(value, int | float)
    return tirx.const(value, "float32") if is_number else transform.size(value).astype("float32")


def _scaled(extent: Extent, scale: float) -> Extent:
    above, below = scale.as_integer_ratio()
    if not sizes.is_fixed(extent) and above < 256 and extent * above < 1 << 24:
        return extent * above // below
    return int(np.float32(int(extent)) * np.float32(scale))


def _axes(node: Node) -> list[_Axis]:
    scales, wanted = node.parameter(1 if node.opset < 11 else 2, "scales"), node.parameter(3)
    numbers = list(map(node.axis, node.get("axes") or range(len(node.shape()))))
    olds, policy = (
        [node.shape()[i] for i in numbers],
        node.get("keep_aspect_ratio_policy", "stretch"),
    )
    is_valid = len(wanted or scales or ()) == len(olds) and all(
        x > 0 for x in (*(wanted or scales), *olds)
    )
    node.require(is_valid, f"it can't resize {olds} by {wanted or scales}")
    if not wanted:
        scales = [x if isinstance(x, float) else float(int(x)) for x in scales]
        return list(map(_Axis, numbers, olds, map(_scaled, olds, scales), scales))
    if policy == "stretch":
        return list(map(_Axis, numbers, olds, wanted, [None] * len(olds)))
    node.require(policy in ("not_larger", "not_smaller"), f"there is no policy {policy!r}")
    scale = (min if policy == "not_larger" else max)(
        int(a) / int(b) for a, b in zip(wanted, olds, strict=True)
    )
    return [
        _Axis(i, old, int(int(old) * scale + 0.5), scale)
        for i, old in zip(numbers, olds, strict=True)
    ]


@converts("Resize", knowing=[2, 3])
def _resize(node: Node) -> relax.Expr:
    mode, is_old, dtype = node.get("mode", "nearest"), node.opset < 11, node.dtype()
    node.require(mode in ("nearest", "linear", "cubic"), f"there is no mode {mode!r}")
    is_crop = node.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    is_rounded = mode != "nearest" and not dtype.startswith("float")
    working = "float64" if is_rounded else dtype
    result, axes, outside = node.cast(node[0], working), _axes(node), []
    node.ignore(1)  # only a crop has a region
    for place, axis in enumerate(axes):
        if sizes.same(axis.new, axis.old) and axis.given_scale in (1, None) and not is_crop:
            continue
        at = _cropped(node, axis, place, len(axes)) if is_crop else _positions(node, axis)
        if mode == "nearest":
            default = "round_prefer_floor" if not is_old else "floor" if axis.scale >= 1 else "ceil"
            nearest = node.te(
                transform.elementwise, _ROUNDING[node.get("nearest_mode", default)], at
            )
            result = take(node, result, node.cast(nearest, "int64"), axis.number)
        else:
            result = node.te(
                transform.interpolate, result, *_taps(node, axis, at, working), axis.number
            )
        if is_crop:
            mask = op.logical_or(
                op.less(at, node.scalar(0, "float32")),
                op.greater(at, node.scalar(axis.old - 1, "float32")),
            )
            outside.append(
                node.reshape(mask, [axis.new] + [1] * (len(node.shape()) - axis.number - 1))
            )
    for mask in outside:
        result = op.where(mask, node.scalar(node.get("extrapolation_value", 0), working), result)
    if is_rounded:
        low, high = (node.scalar(x, working) for x in (np.iinfo(dtype).min, np.iinfo(dtype).max))
        result = op.minimum(op.maximum(op.round(result), low), high)
    return node.cast(result, dtype)


converts("Upsample", knowing=[1])(_resize)


def _positions(node: Node, axis: _Axis) -> relax.Expr:
    """Return the position in the input of each element along an axis of the result."""
    mode = node.get(
        "coordinate_transformation_mode", "asymmetric" if node.opset < 11 else "half_pixel"
    )

    def position(i: Expr) -> Expr:
        x, old, new = _float(i), _float(axis.old), _float(axis.new)
        scale = _float(axis.given_scale) if axis.given_scale else tirx.Div(new, old)
        centred = (x + 0.5) / scale - 0.5
        choices = {
            "asymmetric": x / scale,
            "half_pixel": centred,
            "half_pixel_symmetric": centred + old / 2 * (1 - new / (scale * old)),
            "pytorch_half_pixel": Select(new > 1, centred, x),
            "tf_half_pixel_for_nn": (x + 0.5) / scale,
            "align_corners": x * (old - 1) / _float(sizes.maximum(axis.new - 1, 1)),
        }
        if mode not in choices:
            raise node.unsupported(f"coordinate_transformation_mode {mode!r}")
        return choices[mode]

    return node.formula([axis.new], position)


def _cropped(node: Node, axis: _Axis, place: int, count: int) -> relax.Expr:
    node.require(node[1] is not None and node.shape(1) == (2 * count,), "its roi is malformed")

    def position(roi: te.Tensor, i: Expr) -> Expr:
        start, span, last = roi(place), roi(count + place) - roi(place), _float(axis.old - 1)
        stepped = _float(i) * span * last / _float(sizes.maximum(axis.new - 1, 1))
        return start * last + Select(_float(axis.new) > 1, stepped, span * last / 2)

    return node.formula([axis.new], position, node.cast(node[1], "float32"))


def _taps(node: Node, axis: _Axis, at: relax.Expr, dtype: str) -> tuple[relax.Expr, relax.Expr]:
    is_cubic = node.get("mode") == "cubic"
    # Against aliasing, the filter widens as the image shrinks.
    narrowing = min(axis.scale, 1.0) if node.get("antialias", 0) else 1.0
    reach = math.ceil((1 + is_cubic) / narrowing)

    def source(at: te.Tensor, i: Expr, j: Expr) -> Expr:
        return tirx.floor(at(i)).astype("int64") + j + (1 - reach)

    def weight(at: te.Tensor, i: Expr, j: Expr) -> Expr:
        where = source(at, i, j)
        d = tirx.abs(at(i).astype(dtype) - where.astype(dtype)) * tirx.const(narrowing, dtype)
        zero = tirx.const(0, dtype)
        value = (
            cubic_weight(d, node.get("cubic_coeff_a", -0.75)) if is_cubic else tirx.max(1 - d, zero)
        )
        if node.get("exclude_outside", 0):
            return Select(tirx.all(where >= 0, where < axis.old), value, zero)
        return value

    shape = axis.new, 2 * reach
    weights = node.formula(shape, weight, at)
    if narrowing < 1 or node.get("exclude_outside", 0):
        weights = op.divide(weights, op.sum(weights, [1], keepdims=True))
    return node.formula(shape, lambda *x: transform.clamp(source(*x), axis.old), at), weights
