"""This module defines MelWeightMatrix and DeformConv, which ONNX describes only in words."""

from __future__ import annotations

import math

import numpy as np

from tvmsched.frontends.onnx.definitions.body import Body, defines, optional
from tvmsched.frontends.onnx.node import Node

_SCALAR = np.zeros(0, np.int64)


@defines("MelWeightMatrix")
def _mel(g: Body, node: Node, *inputs: str) -> str:
    """Each filter is a triangle over three of the edges, which are evenly spaced in mels."""
    count, length, *rest = (
        g.Reshape(g.cast(x, "int64" if i < 2 else "float64"), _SCALAR) for i, x in enumerate(inputs)
    )
    rate, low, high = rest
    zero, one, knee = map(np.float64, (0, 1, 700))
    first, last = (g.Log(g.Add(g.Div(x, knee), one)) for x in (low, high))
    steps = g.Div(
        g.cast(g.Range(0, g.Add(count, 2), 1), "float64"), g.cast(g.Add(count, 2), "float64")
    )
    hertz = g.Mul(g.Expm1(g.Add(g.Mul(steps, g.Sub(last, first)), first)), knee)
    edges = g.Floor(g.Div(g.Mul(hertz, g.cast(g.Add(length, 1), "float64")), rate))
    left, centre, right = (g.Slice(edges, [i], [i - 2 or 1 << 62]) for i in range(3))
    bins = g.Unsqueeze(g.cast(g.Range(0, g.Add(g.Div(length, 2), 1), 1), "float64"), [1])
    width = g.Max(g.Where(g.Less(bins, centre), g.Sub(centre, left), g.Sub(right, centre)), one)
    weights = g.Max(g.Sub(one, g.Div(g.Abs(g.Sub(bins, centre)), width)), zero)
    return str(g.Cast(weights, to=node.get("output_datatype", 1)))


@defines("DeformConv")
def _deformable(g: Body, node: Node, x: str, weights: str, offsets: str, *more: str) -> str:
    """Each tap is sampled at its own place, and the taps then go through a 1 by 1 window."""
    if len(node.shape()) != 4:
        raise node.unsupported("other than two spatial axes")
    (bias, mask), kernel = optional(more, 2), list(map(int, node.shape(1)[2:]))
    taps, sets, channels = math.prod(kernel), node.get("offset_group", 1), int(node.shape()[1])
    strides, dilations = (node.get(name) or [1, 1] for name in ("strides", "dilations"))
    pads, dtype = node.get("pads") or [0] * 4, node.dtype()
    steps = zip(node.shape()[2:], kernel, strides, dilations, pads, pads[2:], strict=False)
    due = (
        node.shape()[0],
        2 * sets * taps,
        *((n + a + b - (k - 1) * d - 1) // s + 1 for n, k, s, d, a, b in steps),
    )
    node.require(
        node.shape(2) == due and channels % sets == 0, f"its offsets must have shape {due}"
    )
    # In float32, a position would not survive GridSample's scaling exactly.
    working, space = "float64", g.Shape(offsets, start=2)
    moves = g.Reshape(g.cast(offsets, working), g.Concat([-1, taps, 2], space, axis=0))
    grids = []
    for axis, tap in enumerate(np.indices(kernel).reshape(2, taps, 1, 1)):
        at = g.Mul(g.Range(0, g.Gather(space, axis), 1), strides[axis])
        at = g.Add(g.Unsqueeze(at, [1 - axis]), tap * dilations[axis] - pads[axis])
        at = g.Add(g.cast(at, working), g.Gather(moves, axis, axis=2))
        # GridSample takes positions from -1 to 1.
        one, extent = np.ones((), working), g.cast(g.size(x, 2 + axis), working)
        grids.append(g.Unsqueeze(g.Sub(g.Div(g.Add(g.Add(at, at), one), extent), one), [-1]))
    grid = g.Reshape(g.Concat(*grids[::-1], axis=-1), [0, taps, -1, 2])
    images = g.Reshape(
        g.cast(x, working), g.Concat([-1, channels // sets], g.Shape(x, start=2), axis=0)
    )
    samples = g.GridSample(images, grid)
    if mask:
        shape = g.Concat([-1, 1], g.Shape(samples, start=2), axis=0)
        samples = g.Mul(samples, g.Reshape(g.cast(mask, working), shape))
    columns = g.Reshape(samples, g.Concat([-1, channels * taps], space, axis=0))
    weights = g.Reshape(weights, [0, -1, 1, 1])
    return str(g.Conv(g.cast(columns, dtype), weights, bias, group=node.get("group", 1)))
