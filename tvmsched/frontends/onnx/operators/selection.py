"""This module converts the operators that sort or pick elements.

For most of them, the input's values decide the size of the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx, topi
from tvm.relax import op
from tvm.tirx import Expr

from topi_ext import nms, serial, sizes, transform, trees
from topi_ext.transform import clamp, size
from tvmsched.frontends.onnx.node import Node, Prefix, converts
from tvmsched.frontends.onnx.operators.indexing import scattered, take, take_along
from tvmsched.frontends.onnx.operators.shapes import along


def _moved(x: relax.Expr, rank: int, axis: int, to: int) -> relax.Expr:
    order = [i for i in range(rank) if i != axis]
    order.insert(to, axis)
    return op.permute_dims(x, order)


@converts("TopK", knowing=[1])
def _top_k(node: Node) -> list[relax.Expr]:
    axis, shape, k = node.axis(node.get("axis", -1)), node.shape(), node.number(1, "k")
    node.require(0 <= k <= shape[axis], f"it can't take {k} of {shape[axis]} elements")
    others, last = shape[:axis] + shape[axis + 1 :], len(shape) - 1
    keys = node.reshape(
        _moved(node[0], len(shape), axis, last), [math.prod(others), shape[axis], 1]
    )
    order = node.te(serial.select, keys, k, largest=bool(node.get("largest", 1)))
    indices = node.emit(_moved(node.reshape(order, [*others, k]), len(shape), last, axis))
    return [take_along(node, node[0], indices, axis), indices]


@converts("NonZero")
def _non_zero(node: Node) -> Prefix | np.ndarray:
    shape, whole = node.shape(), math.prod(node.shape())
    if whole == 0:
        return np.empty((len(shape), 0), np.int64)
    positions, count = node.te(serial.compact, node.reshape(node.cast(node[0], "bool"), [whole]))
    # ONNX Runtime takes a scalar as a vector, but the specification gives it no coordinates.
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def coordinate(positions: te.Tensor, axis: Expr, i: Expr) -> Expr:
        result = size(0)
        for number, (stride, extent) in enumerate(zip(strides, shape, strict=True)):
            result = tirx.Select(
                tirx.EQ(axis, size(number)), positions(i) // stride % extent, result
            )
        return result

    return Prefix(node.formula([len(shape), whole], coordinate, positions), count, 1)


@converts("Compress")
def _compress(node: Node) -> Prefix | relax.Expr:
    is_flat, (length,) = node.get("axis") is None, node.shape(1)
    x = node.reshape(node[0], [math.prod(node.shape())]) if is_flat else node[0]
    axis = 0 if is_flat else node.axis(node.get("axis"))
    extent = math.prod(node.shape()) if is_flat else node.shape()[axis]
    if length > extent:
        past = along(node, node[1], {0: transform.Span(length - extent, extent)})
        node.check_range(1, past, 0, 0, "the condition is true past the end of the data")
    if length == 0 or extent == 0:
        return along(node, x, {axis: transform.Span(0)})
    positions, count = node.te(serial.compact, node[1])
    return Prefix(take(node, x, positions, axis), count, axis)


@converts("Unique")
def _unique(node: Node) -> Sequence[Prefix | relax.Expr | np.ndarray]:
    is_flat = node.get("axis") is None
    shape = (math.prod(node.shape()),) if is_flat else node.shape()
    x, axis = node.reshape(node[0], shape), 0 if is_flat else node.axis(node.get("axis"))
    n, words = shape[axis], math.prod(shape[:axis] + shape[axis + 1 :])
    if n == 0:
        return [x, *[np.empty(0, np.int64)] * 3]
    if words == 0:
        raise node.unsupported("slices that are empty")
    keys = _moved(node.cast(x, "uint8") if node.dtype() == "bool" else x, len(shape), axis, 0)

    def ascending(keys: relax.Expr, words: sizes.Extent) -> relax.Expr:
        rows = node.reshape(keys, [1, n, words])
        return node.reshape(node.te(serial.select, rows, n, largest=False), [n])

    def inverted(order: relax.Expr, values: relax.Expr) -> relax.Expr:
        return scattered(node, values, order, values)

    order = ascending(keys, words)
    rows = take(node, node.reshape(keys, [n, words]), order)

    def differs(rows: te.Tensor, i: Expr, j: Expr) -> Expr:
        is_new = tirx.Not(serial.alike(rows(i, j), rows(clamp(i - 1, n), j)))
        return tirx.any(i < 1, is_new).astype("int64")

    is_first = node.emit(op.max(node.formula([n, words], differs, rows), [1]))
    starts, count = node.te(serial.compact, node.cast(is_first, "bool"))
    ranks = node.te(serial.scan, node.reshape(is_first, [1, n, 1]), tirx.Add, 0)
    inverse = inverted(order, node.formula([n], lambda ranks, i: ranks(0, i, 0) - 1, ranks))

    def first(order: te.Tensor, starts: te.Tensor, i: Expr) -> Expr:
        return tirx.Select(starts(i) < n, order(clamp(starts(i), n)), size(n))

    def length(starts: te.Tensor, i: Expr) -> Expr:
        return tirx.Select(i + 1 < n, starts(clamp(i + 1, n)), size(n)) - starts(i)

    firsts, counts = node.formula([n], first, order, starts), node.formula([n], length, starts)
    if not node.get("sorted", 1):
        seen = ascending(firsts, 1)
        firsts, counts = take(node, firsts, seen), take(node, counts, seen)
        inverse = take(node, inverted(seen, node.formula([n], lambda i: i)), inverse)
    values = Prefix(take(node, x, firsts, axis), count, axis)
    return [values, Prefix(firsts, count), inverse, Prefix(counts, count)]


@converts("NonMaxSuppression", knowing=[2])
def _non_max_suppression(node: Node) -> Prefix | np.ndarray:
    boxes, scores, (images, classes, n) = node[0], node[1], node.shape(1)
    node.require(node.shape() == (images, n, 4), f"boxes {node.shape()} don't fit {node.shape(1)}")
    most, rows = sizes.minimum(node.number(2, default=0), n), images * classes
    overlap, floor = (None if node[i] is None else node.reshape(node[i], []) for i in (3, 4))
    if most <= 0 or rows == 0:
        return np.empty((0, 3), np.int64)

    def corner(x: te.Tensor, image: Expr, i: Expr, j: Expr) -> Expr:
        centre, half = x(image, i, j % 2), x(image, i, j % 2 + 2) / 2
        return tirx.Select(j < 2, centre - half, centre + half)

    if node.get("center_point_box", 0):
        boxes = node.formula(node.shape(), corner, boxes)
    keys, floors = node.reshape(scores, [rows, n, 1]), [] if floor is None else [floor]
    order = node.te(serial.select, keys, n, *floors, largest=True)
    threshold = node.scalar(0) if overlap is None else overlap
    kept = node.reshape(node.te(nms.suppress, boxes, order, threshold, most), [rows * most])
    positions, count = node.te(serial.compact, op.greater_equal(kept, node.scalar(0, "int64")))

    def triple(kept: te.Tensor, positions: te.Tensor, i: Expr, j: Expr) -> Expr:
        at = clamp(positions(i), rows * most)
        image, kind, _ = topi.utils.unravel_index(at, list(map(size, (images, classes, most))))
        return tirx.Select(j < 1, image, tirx.Select(j < 2, kind, kept(at)))

    return Prefix(node.formula([rows * most, 3], triple, kept, positions), count)


@converts("Descend")
def _descend(node: Node) -> relax.Expr:
    return node.te(trees.descend, *node.every())
