"""These are forms of standard operators that are best written as other forms.

Exporters write some that ONNX's checker refuses, though ONNX Runtime runs them. In others a float
decides a size, which is then computed as an integer, so that one plan serves all its values.
"""

from __future__ import annotations

import numpy as np

from tvmsched.frontends.onnx.definitions.body import Body, attributes, defines
from tvmsched.frontends.onnx.node import Node


@defines("LayerNormalization", when=lambda node: node.opset < 17)
def _early_layer_norm(g: Body, node: Node, *inputs: str) -> list[str]:
    return list(g.LayerNormalization(*inputs, outputs=3, **attributes(node)))


@defines("GroupNormalization", when=lambda node: node.opset < 21)
def _early_group_norm(g: Body, node: Node, x: str, scale: str, bias: str) -> str:
    """Before opset 21, a group's channels share their scale and bias."""
    each = g.Div(g.size(x, 1), g.size(scale, 0))
    spread = (g.Reshape(g.Expand(g.Unsqueeze(y, [1]), each), [-1]) for y in (scale, bias))
    return str(g.GroupNormalization(x, *spread, **attributes(node)))


@defines("STFT", when=lambda node: bool(node.inputs) and len(node.shape()) == 2)
def _stft_of_real_numbers(g: Body, node: Node, signal: str, *more: str) -> str:
    return str(g.STFT(g.Unsqueeze(signal, [2]), *more, **attributes(node)))


def _takes_none(node: Node) -> bool:
    k = node.elements[1] if len(node.elements) > 1 else node.get("k")
    return k is not None and np.size(k) == 1 and bool(np.ravel(k)[0] == 0)


@defines("TopK", when=_takes_none)
def _top_none(g: Body, node: Node, x: str, *k: str) -> list[str]:
    g.ignored += k
    values = g.Slice(x, [0], [0], [node.axis(node.get("axis", -1))])
    return [values, g.cast(values, "int64")]


def _has_computed_floats(node: Node) -> bool:
    """Return whether a float is among the bounds that is neither a constant nor a known size."""
    is_whole = len(node.inputs) == 3 and all(x is not None for x in node.inputs)
    return is_whole and "float" in node.dtype() and any(x is None for x in node.elements)


@defines("Range", when=_has_computed_floats)
def _range(g: Body, node: Node, *bounds: str) -> str:
    start, limit, step = (g.cast(g.Reshape(x, np.zeros(0, np.int64)), "float64") for x in bounds)
    count, most = g.Ceil(g.Div(g.Sub(limit, start), step)), np.float64(1 << 40)
    is_valid = g.And(g.Less(count, most), g.Not(g.IsInf(count)))
    count = g.Where(is_valid, g.Max(count, np.float64(0)), np.float64(0))
    count = g.Require(count, is_valid, fault="its step is 0, or its bounds are too far apart")
    working = "float64" if node.dtype() == "float64" else "float32"
    steps = g.Mul(g.cast(g.Range(0, g.cast(count, "int64"), 1), working), g.cast(step, working))
    return g.cast(g.Add(g.cast(start, working), steps), node.dtype())


def _has_computed_scales(node: Node) -> bool:
    position = 1 if node.opset < 11 else 2
    return node[position] is not None and node.elements[position] is None and node[3] is None


@defines("Resize", "Upsample", when=_has_computed_scales)
def _resize(g: Body, node: Node, x: str, *more: str) -> str:
    options = attributes(node)
    if node.opset < 11:
        more, options = ("", *more), options | {"coordinate_transformation_mode": "asymmetric"}
        options["nearest_mode"] = "by_direction"
    roi, scales = more
    old = g.Gather(g.Shape(x), node.get("axes")) if node.get("axes") else g.Shape(x)
    new = g.Mul(g.cast(old, "float32"), scales)
    is_valid = g.And(g.Greater(scales, 0.0), g.Less(new, float(1 << 31)))
    new = g.Require(g.Where(is_valid, new, 1.0), is_valid, fault="a scale is not a positive number")
    return str(g.ResizeTo(x, roi, scales, g.cast(new, "int64"), **options))
