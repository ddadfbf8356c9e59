"""This module splits a tensor into a sequence's data and table, and joins those into a tensor."""

from __future__ import annotations

import itertools
import math

import numpy as np
from tvm import relax
from tvm.relax import op

from topi_ext import sizes, transform
from topi_ext.transform import Span
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.frontends.onnx.operators.shapes import along

# A table of more rows than this is left to a kernel, and its length may be symbolic.
_MOST_KNOWN = 64


def _joined(node: Node, parts: list[relax.Expr], axis: int) -> relax.Expr:
    return node.te(transform.concatenate, parts, axis) if parts[1:] else parts[0]


@converts("SplitToSequence", knowing=[1])
def _split(node: Node) -> list[relax.Expr | np.ndarray]:
    axis, shape, split = node.axis(node.get("axis", 0)), node.shape(), node.parameter(1)
    before, extent, after = shape[:axis], shape[axis], shape[axis + 1 :]
    others, is_kept = math.prod((*before, *after)), split is not None or node.get("keepdims", 1)

    def row(length: sizes.Extent) -> list[sizes.Extent]:
        return [others * length, *before, *[length] * bool(is_kept), *after]

    if not isinstance(split, list):
        node.require((split := 1 if split is None else split) > 0, "its split must be positive")
        if extent % split == 0:
            count = extent // split
            x = node.reshape(node[0], [math.prod(before), count, split * math.prod(after)])
            data, each = node.reshape(op.permute_dims(x, [1, 0, 2]), [others * extent]), row(split)
            if sizes.is_fixed(count) and count <= _MOST_KNOWN:
                return [data, np.array([each] * count, object).reshape(count, len(each))]
            first = node.te(transform.table, np.array(each, object), "int64")
            return [data, node.formula([count, len(each)], lambda x, _, j: x(j), first)]
        split = [*[split] * int(extent // split), extent % split]
    node.require(sum(split) == extent and min(split) >= 0, f"parts {split} don't make up {extent}")
    spans = map(Span, split, itertools.accumulate(split, initial=0))
    parts = [
        node.reshape(along(node, node[0], {axis: x}), [others * x.count]) for x in spans if x.count
    ]
    data = _joined(node, parts, 0) if parts else node.reshape(node[0], [0])
    return [data, np.array(list(map(row, split)), object)]


@converts("SequenceJoin", knowing=[1])
def _join(node: Node) -> relax.Expr:
    rows, rank = node.parameter(1), int(node.shape(1)[1]) - 1
    node.require(-rank <= node.get("axis", 0) < rank, "its axis is out of range")
    axis, shapes = node.get("axis", 0) % rank, [row[1:] for row in rows]
    before, after = shapes[0][:axis], shapes[0][axis + 1 :]
    fits = all(x[:axis] == before and x[axis + 1 :] == after for x in shapes)
    node.require(fits, f"it can't join {', '.join(map(str, shapes))} along axis {axis}")
    whole = [*before, sum(x[axis] for x in shapes), *after]
    if all(sizes.same(x, 1) for x in before) or 0 in whole:
        return node.reshape(node[0], whole)
    counts = list(map(math.prod, shapes))
    spans = map(Span, counts, itertools.accumulate(counts, initial=0))
    pairs = zip(spans, shapes, strict=False)
    return _joined(
        node, [node.reshape(along(node, node[0], {0: x}), y) for x, y in pairs if x.count], axis
    )
