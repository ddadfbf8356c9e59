"""This module converts GridSample and RoiAlign, which read an image at computed positions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from tvm import relax, te, tirx
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Expr, Select

from topi_ext import serial
from topi_ext.math import extremum, isnan, shared
from topi_ext.sizes import Extent
from topi_ext.transform import clamp, size
from tvmsched.frontends.onnx.node import Node, converts

_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
_FAR = 2.0**30
# Along each side of a bin. Only a region far larger than any image asks for more.
_MOST_SAMPLES = 4096


def cubic_weight(distance: Expr, a: float) -> Expr:
    def weight(d: Expr) -> Expr:
        one, k = tirx.const(1, str(d.ty)), tirx.const(a, str(d.ty))
        near, far = ((k + 2) * d - k - 3) * d * d + one, k * (((d - 5) * d + 8) * d - 4)
        return Select(d <= one, near, Select(d >= 2, one - one, far))

    return shared(distance, weight)


def _whole(x: Expr) -> Expr:
    """Cast a float to an index. NaN, or a value too large, lands far outside the image."""
    far = tirx.const(_FAR, str(x.ty))
    return shared(x, lambda x: Select(x < far, Select(x > -far, x, -far), far).astype("int64"))


@converts("GridSample")
def _grid_sample(node: Node) -> relax.Expr:
    (n, channels, *space), (images, *points, rank) = node.shape(), node.shape(1)
    mode, padding = node.get("mode", "linear"), node.get("padding_mode", "zeros")
    node.require(
        n == images and rank == len(space) == len(points), "its grid doesn't fit its input"
    )
    node.require(
        mode in _TAPS and padding in ("zeros", "border", "reflection"), "it has no such mode"
    )
    taps, corners = _TAPS[mode], node.get("align_corners", 0)
    dtype = node.dtype() if node.dtype().startswith("float") else "float64"
    grid, zero = node.cast(node[1], dtype), tirx.const(0, dtype)

    def position(grid: te.Tensor, at: Sequence[Expr], axis: int) -> Expr:
        x, extent = grid(*at, len(space) - 1 - axis) + 1, size(space[axis]).astype(dtype)
        x = x / 2 * (extent - 1) if corners else (x * extent - 1) / 2
        if padding == "zeros" or taps == 4:
            return x
        if padding == "reflection":
            low, span = (zero, extent - 1) if corners else (zero - 0.5, extent)
            folded = tirx.Mod(tirx.abs(x - low), span * 2)
            x = Select(
                span > 0, shared(folded, lambda y: Select(y > span, span * 2 - y, y)) + low, zero
            )
        return extremum(tirx.Min, extremum(tirx.Max, x, zero), extent - 1)

    def source(x: Expr, j: Expr) -> Expr:
        return (
            _whole(tirx.nearbyint(x)) if taps == 1 else _whole(tirx.floor(x)) + j + (1 - taps // 2)
        )

    def inside(i: Expr, extent: Extent) -> Expr:
        if padding == "reflection":
            period = tirx.max(size(2 * extent - 2 * corners), size(1))
            i = shared(i % period, lambda i: Select(i < extent, i, period - i - (1 - corners)))
        return clamp(i, extent)

    def weight(x: Expr, j: Expr) -> Expr:
        d = tirx.abs(x - tirx.floor(x) - (j + (1 - taps // 2)).astype(dtype))
        return (
            cubic_weight(d, -0.75)
            if taps == 4
            else 1 - d
            if taps == 2
            else Select(isnan(x), x, zero + 1)
        )

    tables = []
    for axis in range(len(space)):
        where = node.formula([n, *points], lambda g, *at, axis=axis: position(g, at, axis), grid)
        for make in (source, weight):
            tables.append(
                node.formula(
                    [n, *points, taps], lambda x, *at, f=make: f(x(*at[:-1]), at[-1]), where
                )
            )

    def element(x: te.Tensor, *given: Expr) -> Expr:
        own, (image, channel, *at) = given[: len(tables)], given[len(tables) :]
        terms = []
        for steps in itertools.product(range(taps), repeat=len(space)):
            sources, weights = (
                [t(image, *at, j) for t, j in zip(own[k::2], steps, strict=True)] for k in (0, 1)
            )
            value = x(image, channel, *map(inside, sources, space)).astype(dtype)
            if padding == "zeros":
                tests = (
                    tirx.all(i >= 0, i < extent) for i, extent in zip(sources, space, strict=True)
                )
                value = Select(tirx.all(*tests), value, zero)
            terms.append(functools.reduce(tirx.Mul, weights, value))
        return functools.reduce(tirx.Add, terms)

    return node.cast(node.formula([n, channels, *points], element, node[0], *tables), node.dtype())


@converts("RoiAlign")
def _roi_align(node: Node) -> relax.Expr:
    (images, channels, *space), (count, four), dtype = node.shape(), node.shape(1), node.dtype()
    node.require(
        four == 4 and node.shape(2) == (count,) and len(space) == 2, "its regions are malformed"
    )
    bins, mode = (
        (node.get("output_height", 1), node.get("output_width", 1)),
        node.get("mode", "avg"),
    )
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    is_centred = node.get("coordinate_transformation_mode", default) == "half_pixel"
    node.require(mode in ("avg", "max"), f"there is no mode {mode!r}")
    node.check_range(2, node[2], 0, images - 1, "image {value} is not in a batch of {size}")
    scale, ratio = tirx.const(node.get("spatial_scale", 1.0), dtype), node.get("sampling_ratio", 0)
    zero, one = tirx.const(0, dtype), tirx.const(1, dtype)

    def sample(x: te.Tensor, lead: Sequence[Expr], at: Sequence[Expr]) -> Expr:
        sides = []
        for position, extent in zip(at, space, strict=True):
            last = size(extent - 1).astype(dtype)
            low = tirx.floor(kept := tirx.min(tirx.max(position, zero), last))
            sides.append(
                [
                    (clamp(_whole(low) + j, extent), kept - low if j else 1 - (kept - low))
                    for j in (0, 1)
                ]
            )
        terms = [a * b * x(*lead, i, j) for (i, a), (j, b) in itertools.product(*sides)]
        total = functools.reduce(
            tirx.Add if mode == "avg" else functools.partial(extremum, tirx.Max), terms
        )
        outside = (
            tirx.any(p < -1, p > size(n).astype(dtype)) for p, n in zip(at, space, strict=True)
        )
        return Select(tirx.any(*outside), zero, total)

    def write(x: te.Tensor, rois: te.Tensor, owners: te.Tensor, result: te.Tensor) -> None:
        with serial.each(count, T.parallel) as r:
            starts = [rois[r, k] * scale - (0.5 if is_centred else 0) for k in (1, 0)]
            spans = [
                (rois[r, k + 2] * scale - (0.5 if is_centred else 0)) - s
                for k, s in zip((1, 0), starts, strict=True)
            ]
            steps = [
                (s if is_centred else tirx.max(s, one)) / n
                for s, n in zip(spans, bins, strict=True)
            ]
            grid, at, total = serial.cells(2), serial.cells(2, dtype), serial.cells(1, dtype)
            for k in (0, 1):
                wanted = size(ratio) if ratio > 0 else _whole(tirx.ceil(steps[k]))
                grid[k] = tirx.max(tirx.min(wanted, size(_MOST_SAMPLES)), size(0))
            samples, lead = grid[0] * grid[1], clamp(owners[r], images)
            with serial.each(channels) as c, serial.each(bins[0]) as i, serial.each(bins[1]) as j:
                total[0] = (
                    zero
                    if mode == "avg"
                    else Select(samples > 0, tirx.const(-math.inf, dtype), zero)
                )
                with serial.each(grid[0]) as a, serial.each(grid[1]) as b:
                    for k, (cell, part) in enumerate(((i, a), (j, b))):
                        within = (part.astype(dtype) + 0.5) * steps[k] / grid[k].astype(dtype)
                        at[k] = starts[k] + cell.astype(dtype) * steps[k] + within
                    value = sample(lambda *where: x[where], (lead, c), (at[0], at[1]))
                    total[0] = (
                        total[0] + value if mode == "avg" else extremum(tirx.Max, total[0], value)
                    )
                result[r, c, i, j] = (
                    total[0] / tirx.max(samples, 1).astype(dtype) if mode == "avg" else total[0]
                )

    outputs = [((count, channels, *bins), dtype)]
    return node.te(lambda *given: serial.by_loops(write, given, outputs), *node.every())
