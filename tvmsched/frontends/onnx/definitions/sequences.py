"""These operators work on a sequence as its data and its table, which `containers` describes."""

from __future__ import annotations

import numpy as np

from topi_ext import sizes
from tvmsched.frontends.onnx.definitions.body import Body, attributes, defines
from tvmsched.frontends.onnx.node import Node

_SCALAR = np.zeros(0, np.int64)


def _length(g: Body, table: str) -> str:
    return str(g.Gather(g.Shape(table), 0))


def _as_sequence(g: Body, x: str) -> list[str]:
    size = g.Unsqueeze(g.Size(x), [0])
    return [g.Reshape(x, size, allowzero=1), g.Unsqueeze(g.Concat(size, g.Shape(x), axis=0), [0])]


def _joined(g: Body, *sequences: list[str]) -> list[str]:
    return [g.Concat(*parts, axis=0) for parts in zip(*sequences, strict=True)]


def _checked(g: Body, position: str, table: str, beyond: int = 0) -> str:
    """Return a position counted from the front. It may be the length if `beyond` is 1."""
    at, length = g.Reshape(g.cast(position, "int64"), _SCALAR), _length(g, table)
    at = g.Where(g.Less(at, 0), g.Add(at, length), at)
    is_valid = g.And(g.GreaterOrEqual(at, 0), g.Less(at, g.Add(length, beyond)))
    return str(g.Require(at, is_valid, fault="its position is outside its sequence"))


def _between(g: Body, data: str, table: str, start: str | int, stop: str) -> list[str]:
    """Return the sequence of the elements from `start` up to `stop`."""
    ends = [g.Unsqueeze(x, [0]) for x in (start, stop)]
    counts = g.Gather(table, 0, axis=1)
    offsets = (g.ReduceSum(g.Slice(counts, [0], end)) for end in ends)
    return [g.Slice(data, *offsets), g.Slice(table, *ends)]


@defines("SequenceLength")
def _sequence_length(g: Body, _: Node, data: str, table: str) -> str:
    g.ignored.append(data)
    return _length(g, table)


@defines("SequenceConstruct")
def _construct(g: Body, node: Node, *tensors: str) -> list[str]:
    if len({len(node.shape(i)) for i in range(len(tensors))}) != 1:
        raise node.unsupported("tensors of unlike ranks")
    return _joined(g, *(_as_sequence(g, x) for x in tensors))


@defines("SequenceInsert")
def _insert(g: Body, node: Node, data: str, table: str, x: str, position: str = "") -> list[str]:
    node.require(node.dtype() == node.dtype(2), "its tensor and its sequence have unlike types")
    new, (length, width) = _as_sequence(g, x), node.shape(1)
    if length == 0:
        g.ignored += data, table, position
        return new
    if width != len(node.shape(2)) + 1:
        raise node.unsupported("tensors of unlike ranks")
    if not position:
        return _joined(g, [data, table], new)
    at = _checked(g, position, table, 1)
    return _joined(
        g, _between(g, data, table, 0, at), new, _between(g, data, table, at, _length(g, table))
    )


@defines("SequenceErase")
def _erase(g: Body, _: Node, data: str, table: str, position: str = "") -> list[str]:
    at = _checked(g, position or g.Constant(value_int=-1), table)
    after = _between(g, data, table, g.Add(at, 1), _length(g, table))
    return _joined(g, _between(g, data, table, 0, at), after)


@defines("SequenceAt")
def _at(g: Body, node: Node, data: str, table: str, position: str) -> str:
    rows, at = node.elements[1], _checked(g, position, table)
    if (
        rows is not None
        and len(rows)
        and all(all(map(sizes.same, x, rows[0])) for x in rows.tolist())
    ):
        shape = g.Concat(
            g.size(table, 0), g.Slice(g.Gather(table, 0), [1], [rows.shape[1]]), axis=0
        )
        return str(g.Gather(g.Reshape(data, shape, allowzero=1), at))  # wherever it is, in one plan
    shape = g.Slice(g.Gather(table, at), [1], g.size(table, 1))
    return str(g.Reshape(_between(g, data, table, at, g.Add(at, 1))[0], shape, allowzero=1))


@defines("ConcatFromSequence")
def _concat(g: Body, node: Node, data: str, table: str) -> str:
    length, width = node.shape(1)
    node.require(length > 0, "its sequence is empty")
    if not node.get("new_axis"):
        return str(g.SequenceJoin(data, table, **attributes(node, "new_axis")))
    first, rank = g.Gather(table, 0), int(width)
    node.require(-rank <= node.get("axis", 0) < rank, "its axis is out of range")
    first = g.Require(first, g.Equal(table, first), fault="its tensors have unlike shapes")
    shape = g.Concat(g.size(table, 0), g.Slice(first, [1], [rank]), axis=0)
    order = list(range(1, rank))
    order.insert(node.get("axis", 0) % rank, 0)
    return str(g.Transpose(g.Reshape(data, shape, allowzero=1), perm=order))
