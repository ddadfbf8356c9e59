"""This module converts Resize an axis at a time, by tables of source positions and weights."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr, Select

from topi_ext import expr, sizes, transform
from topi_ext.sizes import Extent
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.frontends.onnx.operators.indexing import take
from tvmsched.frontends.onnx.operators.sampling import cubic_weight

# ONNX Runtime takes a position that is this near to halfway for a tie.
_TIE = 1e-6
# A symbolic size that is scaled stays symbolic up to this.
_LONGEST = 1 << 22


def _nearest(x: Expr, mode: str, scale: Expr) -> Expr:
    low = tirx.floor(x)
    past = tirx.Sub(tirx.Sub(x, low), _float(0.5))
    goes_up = {
        "round_prefer_floor": past > _TIE,
        "round_prefer_ceil": past >= -_TIE,
        "floor": tirx.const(False),
        "ceil": x > low,
        "by_direction": tirx.all(x > low, scale < 1),
    }
    return low.astype("int64") + goes_up[mode].astype("int64")


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Extent
    new: Extent
    scale: relax.Expr
    """This is a float32 scalar, which may be computed."""
    is_unscaled: bool = False
    known_scale: float | None = None


def _float(value: Extent | float) -> Expr:
    """Cast a number to float32, the scales' type, which decides how a nearest position rounds."""
    is_number = isinstance(value, int | float)
    return tirx.const(value, "float32") if is_number else transform.size(value).astype("float32")


@functools.cache
def _as_fraction(scale: float) -> tuple[Fraction, int]:
    """Return a fraction, and the size below which it scales just as float32 arithmetic does."""
    extents = np.arange(_LONGEST)
    due = (extents.astype(np.float32) * np.float32(scale)).astype(np.int64)

    def reach(ratio: Fraction) -> int:
        wrong = np.flatnonzero(extents * ratio.numerator // ratio.denominator != due)
        return int(wrong[0]) if wrong.size else _LONGEST

    ratios = {Fraction(scale).limit_denominator(1 << bits) for bits in (12, 24)}
    return max(
        ((x, reach(x)) for x in sorted(ratios, key=lambda x: x.denominator)), key=lambda x: x[1]
    )


def _scaled(extent: Extent, scale: float) -> Extent:
    if not sizes.is_fixed(extent) and scale < 1 << 16:
        if scale == 1:
            return extent
        ratio, limit = _as_fraction(scale)
        if extent < limit:
            return extent * ratio.numerator // ratio.denominator
    return int(np.float32(int(extent)) * np.float32(scale))


def _axes(node: Node) -> list[_Axis]:
    is_computed, wanted = node.operator == "ResizeTo", node.parameter(3)
    scales = None if is_computed else node.parameter(1 if node.opset < 11 else 2, "scales")
    numbers = list(map(node.axis, node.get("axes") or range(len(node.shape()))))
    olds = [node.shape()[i] for i in numbers]
    is_valid = len(wanted or scales or ()) == len(olds) and (
        all(new >= 0 and (old > 0 or new == 0) for old, new in zip(olds, wanted, strict=True))
        if wanted
        else all(x > 0 for x in scales or ())
    )
    node.require(is_valid, f"it can't resize {olds} by {wanted or scales}")

    def by(number: int, old: Extent, new: Extent, scale: float) -> _Axis:
        return _Axis(number, old, new, node.scalar(scale, "float32"), scale == 1, scale)

    def to(place: int, old: Extent, new: Extent) -> _Axis:
        if is_computed:
            return _Axis(numbers[place], old, new, node.formula((), lambda x: x(place), node[2]))
        ratio = node.formula((), lambda: tirx.Div(_float(new), _float(old)))
        return _Axis(numbers[place], old, new, ratio, sizes.same(old, new))

    if not wanted:
        given = [x if isinstance(x, float) else float(int(x)) for x in scales or ()]
        return list(map(by, numbers, olds, map(_scaled, olds, given), given))
    if (policy := node.get("keep_aspect_ratio_policy", "stretch")) == "stretch" or is_computed:
        return list(map(to, range(len(olds)), olds, wanted))
    node.require(policy in ("not_larger", "not_smaller"), f"there is no policy {policy!r}")
    ratios = list(zip(wanted, olds, strict=True))
    above, below = ratios[0]
    for new, old in ratios[1:]:
        if (new * below < above * old) == (policy == "not_larger"):
            above, below = new, old
    scale = node.formula((), lambda: tirx.Div(_float(above), _float(below)))
    news = [above if old is below else (2 * old * above + below) // (2 * below) for old in olds]
    return [_Axis(*each, scale) for each in zip(numbers, olds, news, strict=True)]


@converts("Resize", knowing=[2, 3])
def _resize(node: Node) -> relax.Expr:
    mode, is_old, dtype = node.get("mode", "nearest"), node.opset < 11, node.dtype()
    node.require(mode in ("nearest", "linear", "cubic"), f"there is no mode {mode!r}")
    is_crop = node.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    is_rounded = mode != "nearest" and "float" not in dtype
    is_wide = dtype == "float64" or "float" not in dtype
    working = "float64" if is_rounded else dtype if is_wide else "float32"
    result, axes, outside = node.cast(node[0], working), _axes(node), []
    node.ignore(1)  # only a crop has a region
    news = {axis.number: axis.new for axis in axes}
    if 0 in (shape := [news.get(i, extent) for i, extent in enumerate(node.shape())]):
        return node.formula(shape, lambda *_: tirx.const(0, dtype))
    for place, axis in enumerate(axes):
        if axis.is_unscaled and not is_crop:
            continue
        at = _cropped(node, axis, place, len(axes)) if is_crop else _positions(node, axis)
        if mode == "nearest":
            way = node.get("nearest_mode", "by_direction" if is_old else "round_prefer_floor")
            nearest = node.formula(
                [axis.new],
                lambda x, scale, i, way=way: _nearest(x(i), way, scale()),
                at,
                axis.scale,
            )
            result = take(node, result, nearest, axis.number)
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
# Our own form has scales that are computed, and the sizes that they give.
converts("ResizeTo", knowing=[3])(_resize)


def _positions(node: Node, axis: _Axis) -> relax.Expr:
    """Return the position in the input of each element along an axis of the result."""
    mode = node.get(
        "coordinate_transformation_mode", "asymmetric" if node.opset < 11 else "half_pixel"
    )

    def position(given: te.Tensor, i: Expr) -> Expr:
        x, old, new, scale = _float(i), _float(axis.old), _float(axis.new), given()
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

    return node.formula([axis.new], position, axis.scale)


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
    widens = bool(node.get("antialias", 0)) and (axis.known_scale or 0) < 1
    reach = 1 + is_cubic
    if widens and axis.known_scale:
        reach = math.ceil(reach / axis.known_scale)
    elif widens:  # a size that was rounded to the nearest may be half a step over the scale's
        reach = sizes.maximum(expr.ceil_div(2 * reach * axis.old, 2 * axis.new - 1), reach)

    def source(at: te.Tensor, i: Expr, j: Expr) -> Expr:
        return tirx.floor(at(i)).astype("int64") + j + (1 - reach)

    def weight(at: te.Tensor, scale: te.Tensor, i: Expr, j: Expr) -> Expr:
        where = source(at, i, j)
        d = tirx.abs(at(i).astype(dtype) - where.astype(dtype))
        d = d * tirx.Min(scale(), _float(1)).astype(dtype) if widens else d
        zero = tirx.const(0, dtype)
        value = (
            cubic_weight(d, node.get("cubic_coeff_a", -0.75)) if is_cubic else tirx.max(1 - d, zero)
        )
        if node.get("exclude_outside", 0):
            return Select(tirx.all(where >= 0, where < axis.old), value, zero)
        return value

    shape = axis.new, 2 * reach
    weights = node.formula(shape, weight, at, axis.scale)
    if widens or node.get("exclude_outside", 0):
        weights = op.divide(weights, op.sum(weights, [1], keepdims=True))
    return node.formula(shape, lambda *x: transform.clamp(source(*x), axis.old), at), weights
