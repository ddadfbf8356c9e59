"""This module converts convolutions and pools.

Padding is worked out here, since TVM's is wrong in several cases.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tvm import relax, te, tirx
from tvm.relax import op

from topi_ext import nn, sizes, transform
from topi_ext.sizes import Extent
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.frontends.onnx.operators.reductions import lp_norm
from tvmsched.graph.graph import dtype_of, shape_of


def _steps(node: Node, kernel: Sequence[int]) -> tuple[list[int], list[int], list[int], str]:
    rank = len(node.shape()) - 2
    strides, dilations = node.get("strides") or [1] * rank, node.get("dilations") or [1] * rank
    pads, mode = node.get("pads") or [0] * 2 * rank, node.get("auto_pad") or "NOTSET"
    node.require(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"no auto_pad {mode!r}")
    node.require(
        rank > 0 and len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank,
        f"its window doesn't have the {rank} spatial axes of its input {node.shape()}",
    )
    node.require(min(*kernel, *strides, *dilations) > 0 <= min(pads), "its window is malformed")
    return strides, dilations, [0] * 2 * rank if mode == "VALID" else pads, mode


def _halves(total: Extent, mode: str) -> tuple[Extent, Extent]:
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return before, total - before


def _windows(node: Node, kernel: Sequence[int]) -> list[nn.Window]:
    strides, dilations, pads, mode = _steps(node, kernel)
    windows = []
    for i, extent in enumerate(node.shape()[2:]):
        stride, span = strides[i], (kernel[i] - 1) * dilations[i] + 1
        before, after = pads[i :: len(kernel)]
        if mode.startswith("SAME"):
            before, after = _halves(
                sizes.maximum((extent - 1) // stride * stride + span - extent, 0), mode
            )
        room = extent + before + after - span
        positions = room // stride + 1
        # Rounding up adds a window, unless it would start in the padding.
        if node.get("ceil_mode", 0):
            up = sizes.minimum((room - 1) // stride + 2, (extent + before - 1) // stride + 1)
            positions = sizes.maximum(positions, up)
        # ONNX Runtime divides toward zero, so a pool's one window may pass its input by a little.
        if is_pool := "Pool" in node.operator:
            positions = positions if room >= 0 else sizes.maximum(positions, 1 - -room // stride)
        is_valid = positions > 0 or (is_pool and positions == 0)
        node.require(is_valid, f"its window of {span} is larger than its input {node.shape()}")
        windows.append(nn.Window(kernel[i], stride, dilations[i], before, after, positions))
    return windows


def _kernel(node: Node, weights: Sequence[Extent], channels: Extent) -> list[int]:
    groups, kernel = node.get("group", 1), list(map(int, weights[2:]))
    node.require(
        groups > 0 and node.shape()[1] == channels and weights[0] % groups == 0,
        f"weights {weights} in {groups} groups don't fit its input {node.shape()}",
    )
    node.require(node.get("kernel_shape", kernel) == kernel, "kernel_shape isn't its weights'")
    return kernel


def with_bias(node: Node, result: relax.Expr, bias: relax.Expr | None) -> relax.Expr:
    if bias is None:
        return result
    _, channels, *space = shape_of(result)
    node.require(shape_of(bias) == (channels,), "it needs a bias for each channel")
    return op.add(result, node.reshape(bias, [channels, *[1] * len(space)]))


def convolve(
    node: Node,
    x: relax.Expr,
    weights: relax.Expr,
    dtype: str | None = None,
    fill: relax.Expr | None = None,
) -> relax.Expr:
    """Convolve as the node's attributes say. `fill` is a scalar to pad with, in place of zero."""
    groups, shape = node.get("group", 1), tuple(map(int, shape_of(weights)))
    windows = _windows(node, _kernel(node, shape, shape[1] * groups))
    if len(windows) > 3:
        raise node.unsupported("more than three spatial axes")
    margins = [(window.before, window.after) for window in windows]
    if fill is not None or not all(sizes.is_fixed(*pair) for pair in margins):
        fill = node.scalar(0, dtype_of(x)) if fill is None else fill
        x = node.te(transform.pad, x, [(0, 0), (0, 0), *margins], fill)
        margins = [(0, 0)] * len(margins)
    result = getattr(op.nn, f"conv{len(windows)}d")(
        x,
        weights,
        strides=[window.stride for window in windows],
        padding=[pair[side] for side in (0, 1) for pair in margins],
        dilation=[window.dilation for window in windows],
        groups=groups,
        out_dtype=dtype,
    )
    return node.emit(result)


@converts("Conv")
def _conv(node: Node) -> relax.Expr:
    return with_bias(node, convolve(node, node[0], node[1]), node[2])


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> relax.Expr:
    kernel, space = _kernel(node, node.shape(1), node.shape(1)[0]), node.shape()[2:]
    strides, dilations, pads, mode = _steps(node, kernel)
    extra, wanted = node.get("output_padding") or [0] * len(space), node.get("output_shape")
    unpadded = node.te(
        nn.conv_transpose, node[0], node[1], strides, dilations, node.get("group", 1)
    )
    margins = [(0, 0), (0, 0)]
    for i, extent in enumerate(space):
        before, after = pads[i :: len(space)]
        whole = (extent - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1 + extra[i]
        if wanted or mode.startswith("SAME"):
            excess = whole - (wanted[i - len(space)] if wanted else extent * strides[i])
            before, after = _halves(excess, mode) if excess > 0 else (0, excess if wanted else 0)
        margins.append((-before, whole - after - shape_of(unpadded)[2 + i]))
    return with_bias(node, node.te(transform.pad, unpadded, margins, node.scalar(0)), node[2])


@converts("MaxPool")
def _max_pool(node: Node) -> list[relax.Expr]:
    windows, by_columns = _windows(node, node.get("kernel_shape")), bool(node.get("storage_order"))
    peaks = node.te(nn.max_pool, node[0], windows)
    if not node.gives(1):
        return [peaks]
    return [peaks, node.te(nn.max_pool_positions, node[0], peaks, windows, by_columns=by_columns)]


@converts("LpPool")
def _lp_pool(node: Node) -> relax.Expr:
    windows = _windows(node, node.get("kernel_shape"))
    return lp_norm(node, lambda x: node.te(nn.sum_pool, x, windows))


@converts("AveragePool")
def _average_pool(node: Node) -> relax.Expr:
    windows = _windows(node, node.get("kernel_shape"))
    count_padding = bool(node.get("count_include_pad", 0))
    spans = zip(windows, node.shape()[2:], strict=True)
    if count_padding and any(w.dilation > 1 and w.reach > w.before + n + w.after for w, n in spans):
        # ONNX's test data counts the overhang, and ONNX Runtime doesn't.
        raise node.unsupported("count_include_pad on a dilated window that passes the padding")
    if count_padding and node.opset < 19 and not node.get("ceil_mode", 0):
        # There ONNX Runtime counts the whole of a window that is larger than the input.
        pairs = zip(windows, node.shape()[2:], strict=True)
        windows = [replace(w, after=w.reach - w.before - n) for w, n in pairs]
    return node.te(nn.average_pool, node[0], windows, count_padding=count_padding)


@converts("Col2Im", knowing=[1, 2])
def _col2im(node: Node) -> relax.Expr:
    (batch, depth, count), image, block = node.shape(), node.parameter(1), node.parameter(2)
    rank, block = len(image), list(map(int, block))
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads, area = node.get("pads") or [0] * 2 * rank, math.prod(block)
    steps = list(zip(block, strides, dilations, pads[:rank], strict=True))
    grid = [
        (image[i] + p + pads[rank + i] - (k - 1) * d - 1) // s + 1
        for i, (k, s, d, p) in enumerate(steps)
    ]
    fits = depth % area == 0 and all(n > 0 for n in grid) and math.prod(grid) == count
    node.require(fits, f"{node.shape()} is not the blocks {block} of an image {image}")

    def element(x: te.Tensor, n: tirx.Expr, c: tirx.Expr, *at: tirx.Expr) -> tirx.Expr:
        taps, where, tests = list(map(transform.reduce_axis, block)), [], []
        for i, k, (_, stride, dilation, before), extent in zip(at, taps, steps, grid, strict=True):
            start = i + before - k.var * dilation
            where.append(transform.clamp(start // stride, extent))
            tests.append(tirx.EQ(where[-1] * stride, start))
        row = c * area + transform.flat_index([k.var for k in taps], block)
        value = x(n, row, transform.flat_index(where, grid))
        return te.sum(tirx.Select(tirx.all(*tests), value, tirx.const(0, node.dtype())), axis=taps)

    return node.formula([batch, depth // area, *image], element, node[0])
