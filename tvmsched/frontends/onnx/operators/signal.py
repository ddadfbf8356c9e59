"""This module converts Fourier transforms to matmuls, which suits frames but not long signals."""

from __future__ import annotations

import math

from tvm import relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr, Select

from topi_ext import nn, sizes, transform
from topi_ext.sizes import Extent
from topi_ext.transform import Span, size
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.frontends.onnx.operators.shapes import along
from tvmsched.graph.graph import shape_of

_LONGEST = 8192


def _transform(
    node: Node, x: relax.Expr, axis: int, length: Extent, *, is_onesided: bool
) -> relax.Expr:
    """Transform along `axis`. The last axis of `x` has the real part, and any imaginary part."""
    is_inverse, shape = node.get("inverse", 0), shape_of(x)
    node.require(length > 0 and shape[-1] in (1, 2), "its signal is malformed")
    if length > _LONGEST:
        raise node.unsupported(f"a length over {_LONGEST}")
    if is_inverse and not is_onesided:
        # ONNX's cases for it hold the rounding errors of one FFT, so they can't vouch for this one.
        raise node.unsupported("inverse, unless it is onesided")
    is_real, half = is_inverse and is_onesided, length // 2 + 1
    used = sizes.minimum(shape[axis], half if is_real else length)
    count = half if is_onesided and not is_inverse else length

    def entry(n: Expr, given: Expr, k: Expr, made: Expr) -> Expr:
        turn = tirx.const((2 if is_inverse else -2) * math.pi, "float64")
        angle = (n * k % length).astype("float64") / size(length).astype("float64") * turn
        # At a quarter turn each is exact, so that a real signal's highest frequency stays real.
        is_quarter = tirx.EQ(n * k * 4 % length, size(0))
        sine, cosine = (
            Select(is_quarter, tirx.round(x), x) for x in (tirx.sin(angle), tirx.cos(angle))
        )
        value = Select(tirx.EQ(given, made), cosine, Select(given < made, sine, -sine))
        if is_real:  # each frequency also stands for its mirror image
            value = Select(tirx.any(n < 1, tirx.EQ(n * 2, size(length))), value, value * 2)
        return (value / size(length).astype("float64") if is_inverse else value).astype(
            node.dtype()
        )

    matrix = node.formula([used, shape[-1], count, 1 if is_real else 2], entry)
    labels: list[object] = [*range(len(shape) - 1), "given"]
    kept = [*labels[:axis], "k", *labels[axis + 1 : -1], "made"]
    x = along(node, x, {axis: Span(used)})
    return node.te(nn.einsum, [labels, [axis, "given", "k", "made"]], kept, x, matrix)


@converts("DFT", knowing=[1, 2])
def _dft(node: Node) -> relax.Expr:
    axis = node.axis(node.number(2, "axis", -2 if node.opset >= 20 else 1))
    node.require(axis < len(node.shape()) - 1, "its last axis holds the parts of a number")
    extent, is_onesided = node.shape()[axis], bool(node.get("onesided", 0))
    usual = 2 * (extent - 1) if is_onesided and node.get("inverse", 0) else extent
    return _transform(node, node[0], axis, node.number(1, default=usual), is_onesided=is_onesided)


@converts("STFT", knowing=[1, 3])
def _stft(node: Node) -> relax.Expr:
    (batch, samples, parts), hop, window = node.shape(), node.number(1), node[2]
    length = node.number(3, default=samples if window is None else node.shape(2)[0])
    fits = hop > 0 and 0 < length <= samples and (window is None or node.shape(2) == (length,))
    node.require(fits, "its frames don't fit its signal and its window")

    def element(x: te.Tensor, n: Expr, frame: Expr, i: Expr, part: Expr) -> Expr:
        return x(n, frame * hop + i, part)

    frames = node.formula([batch, (samples - length) // hop + 1, length, parts], element, node[0])
    if window is not None:
        frames = node.emit(op.multiply(frames, node.te(transform.reshape, window, [length, 1])))
    return _transform(node, frames, 2, length, is_onesided=bool(node.get("onesided", 1)))
