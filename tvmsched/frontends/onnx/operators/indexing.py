"""This module converts gathers and scatters.

An index out of range fails the call, and is clamped until then.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tvm import ir, relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr

from topi_ext import serial, sizes, transform
from topi_ext.math import extremum
from topi_ext.sizes import Extent
from topi_ext.transform import Span
from tvmsched.frontends.onnx.node import Node, constant, converts
from tvmsched.frontends.onnx.operators.shapes import along
from tvmsched.graph.graph import dtype_of, shape_of
from tvmsched.runtime.plan import OUT_OF_RANGE

_REDUCTIONS: dict[str, serial.Combine] = {
    "none": lambda _, new: new,
    "add": tirx.Add,
    "mul": tirx.Mul,
    "max": lambda old, new: extremum(tirx.Max, old, new),
    "min": lambda old, new: extremum(tirx.Min, old, new),
}


def _safe(node: Node, indices: relax.Expr, extent: Extent) -> relax.Expr:
    """Check indices from the second input, and return them non-negative and within bounds."""
    node.require(extent > 0 or 0 in shape_of(indices), "it indexes an axis that is empty")
    node.check_range(1, indices, -extent, extent - 1, OUT_OF_RANGE)
    if isinstance(indices, ir.GenericConst):
        array = indices.value.numpy().astype(np.int64)
        if sizes.is_fixed(extent) or not (array < 0).any():
            return constant(np.asarray(array % max(extent, 1) if (array < 0).any() else array))

    def wrapped(i: Expr) -> Expr:
        return transform.clamp(tirx.Select(i < 0, i + extent, i), extent)

    return node.te(transform.elementwise, wrapped, node.cast(indices, "int64"))


def _rows(node: Node, extents: Sequence[Extent]) -> relax.Expr:
    """Flatten the coordinates in the second input's last axis, which index axes of `extents`."""
    *outer, count = node.shape(1)
    node.require(count == len(extents) > 0, f"it can't index {count} axes")
    columns = (along(node, node[1], {len(outer): Span(1, i)}) for i in range(count))
    safe = [_safe(node, x, extent) for x, extent in zip(columns, extents, strict=True)]

    def element(*given: Expr) -> Expr:
        return transform.flat_index([x(*given[count:], 0) for x in given[:count]], extents)

    return node.formula(outer, element, *safe)


def _element_axis(node: Node) -> int:
    axis, data, indices = node.axis(node.get("axis", 0)), node.shape(), node.shape(1)
    fits = len(data) == len(indices) and all(
        i == axis or indices[i] <= data[i] for i in range(len(data))
    )
    node.require(fits, f"indices of shape {indices} don't fit data of shape {data}")
    return axis


def take(node: Node, x: relax.Expr, indices: relax.Expr, axis: int = 0) -> relax.Expr:
    """Gather from `x` along an axis, with the indices clamped."""
    shape, own = shape_of(x := node.emit(x)), shape_of(indices := node.emit(indices))

    def element(x: te.Tensor, indices: te.Tensor, *at: Expr) -> Expr:
        position = transform.clamp(indices(*at[axis : axis + len(own)]), shape[axis])
        return x(*at[:axis], position, *at[axis + len(own) :])

    return node.formula([*shape[:axis], *own, *shape[axis + 1 :]], element, x, indices)


def take_along(node: Node, x: relax.Expr, indices: relax.Expr, axis: int) -> relax.Expr:
    def element(x: te.Tensor, indices: te.Tensor, *at: Expr) -> Expr:
        return x(*at[:axis], indices(*at), *at[axis + 1 :])

    return node.formula(shape_of(indices := node.emit(indices)), element, x, indices)


def scattered(
    node: Node, data: relax.Expr, rows: relax.Expr, updates: relax.Expr, width: Extent = 1
) -> relax.Expr:
    """Return `data`, taken as rows of `width` elements, with `updates` applied at `rows`."""
    reduction, shape, count = (
        node.get("reduction", "none"),
        shape_of(data),
        math.prod(shape_of(rows)),
    )
    if reduction not in (*_REDUCTIONS, "mean"):
        raise node.unsupported(f"reduction {reduction!r}")
    if count == 0 or 0 in shape:
        return data
    if reduction == "mean":
        return _mean(node, data, rows, updates, width)
    if data.ty.dtype.dtype == "bool":
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
        given = node.cast(data, "uint8"), node.cast(updates, "uint8")
    else:
        given = data, updates
    matrix = node.reshape(given[0], [math.prod(shape) // width, width])
    operands = matrix, node.reshape(rows, [count]), node.reshape(given[1], [count, width])
    result = node.reshape(node.te(serial.scatter, *operands, _REDUCTIONS[reduction]), shape)
    return node.cast(result, str(data.ty.dtype.dtype))


def _mean(
    node: Node, data: relax.Expr, rows: relax.Expr, updates: relax.Expr, width: Extent
) -> relax.Expr:
    """Return the mean of each element and its updates, summed in a type that can't overflow."""
    dtype, count = dtype_of(data), math.prod(shape_of(rows))
    node.require(dtype != "bool", "bools have no mean")
    wide, height = "float64" if "float" in dtype else "int64", math.prod(shape_of(data)) // width
    rows = node.reshape(rows, [count])

    def total(start: relax.Expr, terms: relax.Expr) -> relax.Expr:
        return node.te(serial.scatter, start, rows, terms, tirx.Add)

    ones = (node.formula([n, 1], lambda *_: tirx.const(1, wide)) for n in (height, count))
    pairs = (data, height), (updates, count)
    start, terms = (node.reshape(node.cast(x, wide), [n, width]) for x, n in pairs)
    counts = total(*ones)
    if wide == "float64":
        mean = op.divide(total(start, terms), counts)
    else:  # the quotients and the remainders are summed apart
        own = take(node, counts, rows)
        whole, rest = (
            total(node.emit(f(start, counts)), node.emit(f(terms, own)))
            for f in (op.floor_divide, op.floor_mod)
        )
        mean = op.add(whole, op.floor_divide(rest, counts))
    return node.reshape(node.cast(mean, dtype), shape_of(data))


@converts("Gather")
def _gather(node: Node) -> relax.Expr:
    axis = node.axis(node.get("axis", 0))
    indices = _safe(node, node[1], extent := node.shape()[axis])
    if isinstance(indices, ir.GenericConst) and not shape_of(indices) and sizes.is_fixed(extent):
        # As a slice, it is read in place by the kernels that follow.
        one = along(node, node[0], {axis: Span(1, int(indices.value.numpy()))})
        return node.reshape(one, [n for i, n in enumerate(node.shape()) if i != axis])
    return take(node, node[0], indices, axis)


@converts("GatherElements")
def _gather_elements(node: Node) -> relax.Expr:
    axis = _element_axis(node)
    return take_along(node, node[0], _safe(node, node[1], node.shape()[axis]), axis)


@converts("GatherND")
def _gather_nd(node: Node) -> relax.Expr:
    batch, shape, (*outer, count) = node.get("batch_dims", 0), node.shape(), node.shape(1)
    node.require(shape[:batch] == tuple(outer[:batch]), "its batch axes differ")
    indexed, inner = shape[batch:][: int(count)], shape[batch:][int(count) :]
    table = node.reshape(node[0], [*shape[:batch], math.prod(indexed), *inner])

    def element(x: te.Tensor, rows: te.Tensor, *at: Expr) -> Expr:
        return x(*at[:batch], rows(*at[: len(outer)]), *at[len(outer) :])

    return node.formula([*outer, *inner], element, table, _rows(node, indexed))


@converts("ScatterElements", "Scatter")
def _scatter_elements(node: Node) -> relax.Expr:
    axis, shape = _element_axis(node), node.shape()
    node.require(node.shape(1) == node.shape(2), "its indices and updates differ in shape")

    def place(indices: te.Tensor, *at: Expr) -> Expr:
        return transform.flat_index([*at[:axis], indices(*at), *at[axis + 1 :]], shape)

    rows = node.formula(node.shape(1), place, _safe(node, node[1], shape[axis]))
    return scattered(node, node[0], rows, node[2])


@converts("ScatterND")
def _scatter_nd(node: Node) -> relax.Expr:
    count, shape = int(node.shape(1)[-1]), node.shape()
    due = node.shape(1)[:-1] + shape[count:]
    node.require(node.shape(2) == due, f"its updates have shape {node.shape(2)}, not {due}")
    if 0 in due:
        return node[0]
    return scattered(node, node[0], _rows(node, shape[:count]), node[2], math.prod(shape[count:]))


@converts("MaxUnpool", knowing=[2])
def _max_unpool(node: Node) -> relax.Expr:
    kernel, (batch, channels, *space) = node.get("kernel_shape"), node.shape()
    strides, pads = (
        node.get("strides") or [1] * len(space),
        node.get("pads") or [0] * 2 * len(space),
    )
    steps = enumerate(zip(space, strides, kernel, strict=True))
    grown = [(n - 1) * s + k - sum(pads[i :: len(space)]) for i, (n, s, k) in steps]
    shape = node.parameter(2) or [batch, channels, *grown]
    node.require(node.shape(1) == node.shape(), "its indices and values differ in shape")
    zeros = node.formula(shape, lambda zero, *_: zero(), node.scalar(0))
    return scattered(node, zeros, _safe(node, node[1], math.prod(shape)), node[0])


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> relax.Expr:
    axis, shape, new = node.axis(node.get("axis", -2)), node.shape(), node.shape(1)
    room, length, mode = shape[axis], new[axis], node.get("mode", "linear")
    fits = axis > 0 and length <= room and (*new[:axis], room, *new[axis + 1 :]) == shape
    node.require(
        fits and (node[2] is None or node.shape(2) == shape[:1]), f"{new} doesn't fit {shape}"
    )
    node.require(mode in ("linear", "circular"), f"there is no mode {mode!r}")
    starts = node.formula(shape[:1], lambda _: transform.size(0)) if node[2] is None else node[2]
    if node[2] is not None and mode == "linear":
        node.check_range(
            2, starts, 0, room - length, "a write at {value} would pass the cache's end"
        )

    def element(past: te.Tensor, update: te.Tensor, starts: te.Tensor, *at: Expr) -> Expr:
        step = (at[axis] - starts(at[0])) % room
        fresh = update(*at[:axis], transform.clamp(step, length), *at[axis + 1 :])
        return tirx.Select(step < length, fresh, past(*at))

    return node[0] if length == 0 else node.formula(shape, element, node[0], node[1], starts)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> relax.Expr:
    batch, time, shape = (
        node.axis(node.get("batch_axis", 1)),
        node.axis(node.get("time_axis", 0)),
        node.shape(),
    )
    node.require(node.shape(1) == (shape[batch],), "it needs a length for each sequence")
    node.check_range(1, node[1], 0, shape[time], "a sequence can't have the length {value}")

    def source(lengths: te.Tensor, *at: Expr) -> Expr:
        back = lengths(at[batch]) - 1 - at[time]
        return transform.clamp(tirx.Select(back >= 0, back, at[time]), shape[time])

    return take_along(node, node[0], node.formula(shape, source, node[1]), time)


@converts("OneHot", knowing=[1])
def _one_hot(node: Node) -> relax.Expr:
    axis, shape, depth = node.axis(node.get("axis", -1), 1), node.shape(), node.number(1)
    depth = int(depth) if isinstance(depth, float) else depth
    node.require(depth >= 0 and node.shape(2) == (2,), "it needs a depth and two values")

    def element(indices: te.Tensor, values: te.Tensor, *at: Expr) -> Expr:
        i = indices(*at[:axis], *at[axis + 1 :])
        is_hot = tirx.EQ(tirx.Select(i < 0, i + depth, i) if node.opset >= 11 else i, at[axis])
        return tirx.Select(is_hot, values(1), values(0))

    operands = node.cast(node[0], "int64"), node[2]
    return node.formula([*shape[:axis], depth, *shape[axis:]], element, *operands)
