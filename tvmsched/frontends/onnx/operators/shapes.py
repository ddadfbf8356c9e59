"""This module converts the operators that make, read or change shapes."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr

from topi_ext import sizes, transform
from topi_ext.sizes import Extent
from topi_ext.transform import Span
from tvmsched.frontends.onnx import support
from tvmsched.frontends.onnx.node import Node, constant, converts
from tvmsched.graph.graph import shape_of

# Exporters write a huge bound for "to the end".
_FAR = (1 << 31) - 1
# Up to this many parts of a Split are read in place, each by code of its own.
_MOST_VIEWS = 16


@converts("Constant")
def _constant(node: Node) -> np.ndarray:
    ((name, value),) = node.attributes.items()
    if name == "value":
        return support.to_array(value)
    return np.array(value, "f4" if "float" in name else "i8")


@converts("Shape")
def _shape(node: Node) -> np.ndarray:
    return np.array(node.shape()[node.get("start", 0) : node.get("end")], object)


@converts("Size")
def _size(node: Node) -> np.ndarray:
    return np.array(math.prod(node.shape()), object)


@converts("OptionalHasElement")
def _has_element(node: Node) -> np.ndarray:
    return np.array(node[0] is not None)


@converts("ConstantOfShape", knowing=[0])
def _constant_of_shape(node: Node) -> relax.Expr:
    value = support.to_array(node.get("value")) if node.attributes else np.zeros(1, np.float32)
    bits = node.formula(node.parameter(0), lambda x, *_: x(), node.constant(value.reshape(())))
    return node.builder.retyped(bits, value.dtype.name)


@converts("EyeLike")
def _eye_like(node: Node) -> relax.Expr:
    dtype = support.dtype_name(node.get("dtype"), str(node)) if node.get("dtype") else node.dtype()
    diagonal = transform.size(node.get("k", 0))
    return node.cast(node.formula(node.shape(), lambda i, j: tirx.EQ(j - i, diagonal)), dtype)


@converts("Range", knowing=[0, 1, 2])
def _range(node: Node) -> relax.Expr:
    start, limit, delta = bounds = [node.number(i) for i in range(3)]
    dtype = node.dtype()
    node.require(delta != 0, "its step is 0")
    is_finite = all(not isinstance(x, float) or math.isfinite(x) for x in bounds)
    node.require(is_finite, f"its bounds {bounds} are not finite")
    if all(not isinstance(x, float) or x.is_integer() for x in bounds):
        start, limit, delta = (int(x) if isinstance(x, float) else x for x in bounds)
        count = -((start - limit) // delta)
    else:
        start, limit, delta = (x if sizes.is_fixed(x) else int(x) for x in bounds)
        count = math.ceil((limit - start) / delta)  # in float64, as ONNX Runtime has it
    first, step = (
        tirx.const(x, dtype) if sizes.is_fixed(x) else transform.size(x).astype(dtype)
        for x in (start, delta)
    )
    return node.formula([sizes.maximum(count, 0)], lambda i: first + i.astype(dtype) * step)


@converts("Expand", knowing=[1])
def _expand(node: Node) -> relax.Expr:
    shape = sizes.broadcast(own := node.shape(), node.parameter(1))
    is_single = [sizes.same(extent, 1) for extent in own]

    def element(x: Expr, *at: Expr) -> Expr:
        pairs = zip(at[len(at) - len(own) :], is_single, strict=True)
        return x(*(0 if stays else i for i, stays in pairs))

    return node.formula(shape, element, node[0])


@converts("Reshape", knowing=[1])
def _reshape(node: Node) -> relax.Expr:
    old, shape = node.shape(), node.parameter(1)
    if not node.get("allowzero", 0):
        shape = [size or old[axis] for axis, size in enumerate(shape)]
    whole, unknown = math.prod(old), [axis for axis, size in enumerate(shape) if size < 0]
    wrong = f"{old} can't take the shape {shape}"
    node.require(len(unknown) < 2 and all(shape[axis] == -1 for axis in unknown), wrong)
    for axis in unknown:
        others = math.prod(shape[:axis] + shape[axis + 1 :])
        node.require(others != 0, wrong)
        shape[axis] = whole // others
    node.require(math.prod(shape) == whole, wrong)
    return node.reshape(node[0], shape)


@converts("Flatten")
def _flatten(node: Node) -> relax.Expr:
    shape, axis = node.shape(), node.get("axis", 1)
    return node.reshape(node[0], [math.prod(shape[:axis]), math.prod(shape[axis:])])


@converts("Squeeze", knowing=[1])
def _squeeze(node: Node) -> relax.Expr:
    shape, given = node.shape(), node.parameter(1, "axes")
    axes = [i for i, size in enumerate(shape) if size == 1] if given is None else given
    axes = set(map(node.axis, np.array(axes, object).ravel()))
    node.require(all(shape[axis] == 1 for axis in axes), f"it can't drop axes {given} of {shape}")
    return node.reshape(node[0], [size for axis, size in enumerate(shape) if axis not in axes])


@converts("Unsqueeze", knowing=[1])
def _unsqueeze(node: Node) -> relax.Expr:
    shape, given = list(node.shape()), np.array(node.parameter(1, "axes"), object).ravel()
    for axis in sorted(node.axis(axis, len(given)) for axis in given):
        shape.insert(axis, 1)
    return node.reshape(node[0], shape)


@converts("Tile", knowing=[1])
def _tile(node: Node) -> relax.Expr:
    pairs = list(zip(node.shape(), node.parameter(1), strict=True))

    def element(x: Expr, *at: Expr) -> Expr:
        return x(*(i if sizes.same(k, 1) else i % n for i, (n, k) in zip(at, pairs, strict=True)))

    return node.formula(list(itertools.starmap(operator.mul, pairs)), element, node[0])


@converts("Concat")
def _concat(node: Node) -> relax.Expr:
    axis, first = node.axis(node.get("axis", 1)), node.shape()
    shapes = [node.shape(i) for i in range(len(node.inputs))]
    fits = all(x[:axis] == first[:axis] and x[axis + 1 :] == first[axis + 1 :] for x in shapes)
    node.require(fits, f"it can't join {', '.join(map(str, shapes))} along axis {axis}")
    parts = [x for x, shape in zip(node.every(), shapes, strict=True) if shape[axis] != 0]
    return node.te(transform.concatenate, parts, axis) if parts[1:] else (parts or node.every())[0]


@converts("DepthToSpace", "SpaceToDepth")
def _blocks(node: Node) -> relax.Expr:
    (n, c, h, w), b, mode = node.shape(), node.get("blocksize"), node.get("mode", "DCR")
    node.require(b > 0 and mode in ("DCR", "CRD"), "its blocks are malformed")
    # From the axes of the deep form to n, c, h, row in block, w, column in block.
    order = [0, 3, 4, 1, 5, 2] if mode == "DCR" else [0, 1, 4, 2, 5, 3]
    if node.operator == "SpaceToDepth":
        node.require(h % b == 0 and w % b == 0, f"{h} by {w} is not whole blocks of {b}")
        parts = node.reshape(node[0], [n, c, h // b, b, w // b, b])
        deep = op.permute_dims(parts, np.argsort(order).tolist())
        return node.reshape(deep, [n, c * b * b, h // b, w // b])
    node.require(c % (b * b) == 0, f"{c} channels are not whole blocks of {b}")
    depth = [b, b, c // (b * b)] if mode == "DCR" else [c // (b * b), b, b]
    parts = op.permute_dims(node.reshape(node[0], [n, *depth, h, w]), order)
    return node.reshape(parts, [n, c // (b * b), h * b, w * b])


def _bound(position: Extent, extent: Extent, low: int, high: Extent) -> Extent:
    if sizes.is_fixed(position) and abs(position) >= _FAR > extent:
        return high if position > 0 else low
    if position < 0:
        return sizes.maximum(position + extent, low)
    return sizes.minimum(position, high)


def along(node: Node, value: relax.Expr, spans: dict[int, Span]) -> relax.Expr:
    """Slice the axes that `spans` lists, and leave the others whole."""
    whole = map(Span, shape_of(value := node.emit(value)))
    return node.te(transform.strided, value, [spans.get(i, x) for i, x in enumerate(whole)])


@converts("Slice", knowing=[1, 2, 3, 4])
def _slice(node: Node) -> relax.Expr:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (node.parameter(i, name) for i, name in enumerate(names, 1))
    axes, steps, spans = axes or range(len(starts)), map(int, steps or [1] * len(starts)), {}
    for start, end, axis, step in zip(starts, ends, map(node.axis, axes), steps, strict=True):
        extent = node.shape()[axis]
        node.require(step != 0, "its step is 0")
        step = max(-_FAR, min(step, _FAR)) if extent < _FAR else step
        last = extent - (step < 0)
        # Unlike Python, ONNX clamps a backward slice's start to the first element.
        start, end = _bound(start, extent, 0, last), _bound(end, extent, -(step < 0), last)
        count = sizes.maximum(-((start - end) // step), 0) if extent else 0
        spans[axis] = Span(count, start, 1 if sizes.same(count, 1) else step)
    return along(node, node[0], spans)


@converts("Split", knowing=[1])
def _split(node: Node) -> list[relax.Expr]:
    axis, count = node.axis(node.get("axis", 0)), len(node.proto.output)
    extent = node.shape()[axis]
    even = (extent + count - 1) // count
    parts = node.parameter(1, "split") or [
        min(even, max(extent - i * even, 0)) for i in range(count)
    ]
    is_whole = sum(parts) == extent and all(part >= 0 for part in parts)
    node.require(is_whole, f"parts {parts} don't make up {extent}")
    pairs = zip(parts, itertools.accumulate(parts, initial=0), strict=False)
    if count <= _MOST_VIEWS or not sizes.is_fixed(*parts):
        return [along(node, node[0], {axis: Span(*pair)}) for pair in pairs]

    def element(x: te.Tensor, span: te.Tensor, *at: Expr) -> Expr:
        return x(*at[:axis], at[axis] + span(1), *at[axis + 1 :])

    # With its start in memory and not in its code, a part shares its kernels with the others.
    before, after = node.shape()[:axis], node.shape()[axis + 1 :]
    spans = ((pair[0], constant(np.array(pair, np.int64))) for pair in pairs)
    return [node.formula([*before, n, *after], element, node[0], span) for n, span in spans]


@converts("Trilu")
def _trilu(node: Node) -> relax.Expr:
    k = node.scalar(0, "int64") if node[1] is None else op.reshape(node[1], ())
    diagonal = node.formula(node.shape()[-2:], lambda i, j: j - i)
    keep = op.greater_equal if node.get("upper", 1) else op.less_equal
    return op.where(keep(diagonal, k), node[0], node.scalar(0))


@converts("Pad", knowing=[1, 3])
def _pad(node: Node) -> relax.Expr:
    pads, mode = node.parameter(1, "pads"), node.get("mode", "constant")
    margins: list[tuple[Extent, Extent]] = [(0, 0)] * len(node.shape())
    axes: Sequence[int] = node.parameter(3, "axes") or range(len(margins))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        margins[node.axis(axis)] = before, after
    is_given = node[2] is not None and 0 not in node.shape(2)
    if mode == "constant":
        fill = op.reshape(node[2], ()) if is_given else node.scalar(node.get("value", 0))
        return node.te(transform.pad, node[0], margins, fill)
    node.require(mode in ("edge", "reflect", "wrap"), f"there is no mode {mode!r}")
    added = [(sizes.maximum(a, 0), sizes.maximum(b, 0)) for a, b in margins]
    kept = [
        Span(n + a + b - sum(more), more[0] - a)
        for n, (a, b), more in zip(node.shape(), margins, added, strict=True)
    ]
    node.require(all(x.count > 0 for x in kept), f"an empty tensor can't be padded by {mode!r}")
    return node.te(transform.extend, node.te(transform.strided, node[0], kept), added, mode)
