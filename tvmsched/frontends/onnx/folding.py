"""This module evaluates the arithmetic that computes shapes, on constants and symbolic sizes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ValueInfoProto

from topi_ext import sizes
from topi_ext.sizes import Extent
from tvmsched.frontends.onnx.node import Node, constant
from tvmsched.frontends.onnx.reader import is_small
from tvmsched.runtime.plan import Shape

Type = tuple[str, Shape | None]
"""A Type is a dtype with a shape, which is None if ONNX can't tell it."""

FOLDED = frozenset(
    """
    Abs Add And Cast CastLike Ceil Concat Constant ConstantOfShape Div Equal Expand Flatten Floor
    Gather Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Not Or Pow Range Reciprocal
    ReduceMax ReduceMin ReduceProd ReduceSum Reshape Slice Split Sqrt Squeeze Sub Sum Tile
    Transpose Unsqueeze Where
    """.split()
)
# Operators that only move elements, and which of their inputs those come from.
_MOVES = {"Concat": slice(None), "Where": slice(1, None)} | dict.fromkeys(
    "Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze".split(),
    slice(1),
)
_EXACT_BELOW = {"int32": 1 << 31, "int64": None, "float32": 1 << 24, "float64": None}
_MOST_SIZES = 64


def _truncated(a: Extent, b: Extent) -> Extent:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


_ARITHMETIC: dict[str, Callable[..., Extent]] = {
    "Abs": abs,
    "Add": operator.add,
    "Div": _truncated,
    "Max": lambda *each: functools.reduce(sizes.maximum, each),
    "Min": lambda *each: functools.reduce(sizes.minimum, each),
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_TOTALS: dict[str, Callable[[Any], Extent]] = {"ReduceProd": math.prod, "ReduceSum": sum}
_COMPARISONS = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}


def has_sizes(node: Node) -> bool:
    return any(x is not None and x.dtype == object for x in node.elements)


def each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """Apply `function` to each element of the arrays, as a Python number or a symbolic size."""
    shaped = np.broadcast_arrays(*(array.astype(object) for array in arrays))
    result = np.empty(shaped[0].shape, object)
    for at in np.ndindex(result.shape):
        result[at] = function(*(array[at] for array in shaped))
    return result


def example(elements: np.ndarray, dtype: str) -> np.ndarray:
    return each(sizes.example, elements).astype(dtype) if elements.dtype == object else elements


def fold(node: Node, types: Sequence[Type]) -> list[Any] | None:
    values = {name: x for name, x in zip(node.proto.input, node.elements, strict=True) if name}
    known = {name: x for name, x in values.items() if x is not None}
    if len(known) < len(values) or not all(x is not None and is_small(t, x) for t, x in types):
        return None
    if node.operator in ("Div", "Mod") and not all(map(bool, known[node.proto.input[1]].flat)):
        return None
    if has_sizes(node):
        return _fold_sizes(node, known, types)
    arrays = _evaluate(node, known, types) if node.operator in FOLDED else None
    return arrays and list(map(constant, arrays))


def _evaluate(
    node: Node, values: Mapping[str, np.ndarray], types: Sequence[Type]
) -> list[np.ndarray] | None:
    from onnx.reference import ReferenceEvaluator  # slow to import, and often not needed

    # Given a bare node, it would ignore the opset.
    inputs, outputs = (
        [ValueInfoProto(name=x) for x in each] for each in (values, node.proto.output)
    )
    graph = GraphProto(node=[node.proto], input=inputs, output=outputs)
    try:
        results = ReferenceEvaluator(graph, opsets={"": node.opset}).run(None, dict(values))
        arrays = [np.asarray(x, dtype) for x, (dtype, _) in zip(results, types, strict=True)]
    except Exception:  # the converter does it instead, or says what is wrong
        return None
    return (
        arrays if all(x.shape == due for x, (_, due) in zip(arrays, types, strict=True)) else None
    )


def _fold_sizes(
    node: Node, values: Mapping[str, np.ndarray], types: Sequence[Type]
) -> list[Any] | None:
    name, (dtype, shape), operands = (
        node.operator,
        types[0],
        list(map(values.get, node.proto.input)),
    )
    arrays = [x for x in operands if x is not None]
    if math.prod(shape or ()) > _MOST_SIZES:
        return None
    if name in _MOVES:
        return _moved(node, values, types)
    if name in ("Cast", "CastLike") and dtype in _EXACT_BELOW:
        if arrays[0].dtype != object:
            return [constant(arrays[0].astype(dtype))]
        limit, symbolic = _EXACT_BELOW[dtype], [x for x in arrays[0].flat if not sizes.is_fixed(x)]
        if limit is None or all(-limit < x < limit for x in symbolic):
            return [
                each(
                    lambda x: np.array(x).astype(dtype).item() if sizes.is_fixed(x) else x,
                    arrays[0],
                )
            ]
    if not node.dtype().startswith("int"):
        return None
    if name in _ARITHMETIC and not node.get("fmod"):
        return _unless_wrapping(each(_ARITHMETIC[name], *arrays), dtype)
    if name in _TOTALS and math.prod(shape or ()) == 1 and not any(map(has_objects, arrays[1:])):
        total = _TOTALS[name](arrays[0].astype(object).flat)
        return _unless_wrapping(np.full(shape or (), total, object), dtype)
    if name in _COMPARISONS and all(each(_is_decided, *arrays).flat):
        return [constant(each(_COMPARISONS[name], *arrays).astype(bool))]
    return None


def _unless_wrapping(result: np.ndarray, dtype: str) -> list[Any] | None:
    """Return a result if its type holds it, and else None, so that a kernel makes it wrap."""
    limits = np.iinfo(dtype)
    # An int64 that is modest in this call could overflow only for sizes that no memory holds.
    tested = (x for x in result.flat if limits.bits < 64 or abs(sizes.example(x)) >> 32)
    return [result] if all(limits.min <= x <= limits.max for x in tested) else None


def has_objects(array: np.ndarray) -> bool:
    return bool(array.dtype == object)


def _is_decided(a: Extent, b: Extent) -> bool:
    """Return whether a comparison of two sizes is folded now.

    Other comparisons are left to a kernel, so that one plan serves both outcomes.
    """
    is_flag = any(sizes.is_fixed(x) and x <= 0 for x in (a, b))
    return is_flag or sizes.same(a, b) or sizes.at_least(a, b + 1) or sizes.at_least(b, a + 1)


def _moved(
    node: Node, values: Mapping[str, np.ndarray], types: Sequence[Type]
) -> list[np.ndarray] | None:
    """Fold an operator that only moves elements: run it on their positions, and look those up."""
    names = list(filter(None, node.proto.input))
    moved, others = names[_MOVES[node.operator]], list(names)
    del others[_MOVES[node.operator]]
    if any(has_objects(values[name]) or name in moved for name in others):
        return None
    numbered, table = dict(values), list[Any]()
    for name in moved:
        numbered[name] = np.arange(values[name].size).reshape(values[name].shape) + len(table)
        table += values[name].ravel().tolist()
    results = _evaluate(node, numbered, [("int64", shape) for _, shape in types])
    return results and [each(table.__getitem__, result) for result in results]
