"""A model in QDQ form dequantises, applies a float operator and quantises. Here that is integers.

Each node is converted as usual, and what is known of its result in terms of integers is noted. A
product or a QuantizeLinear then reads those integers, and the floats that nothing reads are
dropped. So bytes pass between layers, and the requantisation and a residual sum are an epilogue.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import op
from tvm.tirx import Expr

from topi_ext import sizes
from topi_ext.math import fma, shared
from tvmsched.frontends.onnx.node import Node
from tvmsched.frontends.onnx.operators import integers, parameters, quantisation
from tvmsched.frontends.onnx.operators.parameters import Parameter, combined, mapped
from tvmsched.graph.graph import dtype_of, shape_of

Usual = Callable[[Node], list[Any]]
"""This converts a node as if nothing were known of its inputs."""

_BYTES = ("int8", "uint8")
# A sum of so many products of centred bytes, and a bias up to this size, stay within int32.
_LONGEST_SUM, _LARGEST_BIAS = 1 << 14, 1 << 30
_MOST_TERMS = 2
_NONE = np.zeros((), np.float32)


@dataclass(frozen=True)
class _Coded:
    """A tensor is `(codes - zero) * scale`. The last two are scalars, or vectors along `axis`."""

    codes: relax.Expr
    scale: relax.Expr
    zero: relax.Expr | None
    axis: int | None


@dataclass(frozen=True)
class _Scaled:
    """A tensor is `offset` plus integers times their factors, clamped to `bounds`."""

    terms: tuple[tuple[relax.Expr, Parameter], ...]
    offset: Parameter
    bounds: tuple[float, float] = (-math.inf, math.inf)
    summed: relax.Expr | None = None
    """If an Add gave the tensor, this is its result. Summing the terms counts as that node."""

    def value(self, node: Node) -> relax.Expr:
        """Return the tensor, before it is clamped."""

        def element(*given: Expr) -> Expr:
            pairs = [
                (x.astype("float32"), by) for x, by in zip(given[::2], given[1::2], strict=False)
            ]
            total = given[-1] if len(given) % 2 else tirx.Mul(*pairs.pop())
            for x, by in reversed(pairs):
                total = fma(x, by, total)
            return total

        offset = [] if parameters.is_zero(self.offset) else [self.offset]
        return mapped(node, element, *(x for term in self.terms for x in term), *offset)


def converted(node: Node, usual: Usual) -> Any:
    """Convert a node, with integers in place of its inputs where that gives the same."""
    rule = _RULES.get(node.operator)
    made = rule(node, usual) if rule else None
    return usual(node) if made is None else made


def _noted(node: Node, position: int) -> _Coded | _Scaled | None:
    given = node.inputs[position] if position < len(node.inputs) else None
    return node.builder.integers.get(given)


def _bytes(node: Node, position: int, *axes: int) -> _Coded | None:
    """Return an input's bytes, if it has one scale, or one for each step of one of `axes`."""
    found = _noted(node, position)
    is_coded = isinstance(found, _Coded) and dtype_of(found.codes) in _BYTES
    return found if isinstance(found, _Coded) and is_coded and found.axis in (None, *axes) else None


def _note(node: Node, results: list[Any], known: _Coded | _Scaled) -> list[Any]:
    if dtype_of(results[0]) == "float32":
        node.builder.integers[results[0]] = known
    return results


def _dequantising(node: Node, coded: _Coded) -> Node:
    """Return the DequantizeLinear that gives a tensor, under this node's name."""
    made = replace(node, inputs=[coded.codes, coded.scale, coded.zero])
    made.attributes = {"axis": coded.axis or 0}
    return made


def _dequantise(node: Node, usual: Usual) -> list[Any] | None:
    codes, scale, zero = (*node.inputs, None)[:3]
    shapes = {shape_of(x) for x in (scale, zero) if x is not None}
    is_single = shapes <= {(), (1,)}
    if dtype_of(codes) not in (*_BYTES, "int32") or node.get("block_size"):
        return None
    if not is_single and list(map(len, shapes)) != [1]:
        return None
    results = usual(node)
    axis = None if is_single else node.axis(node.get("axis", 1))
    return _note(node, results, _Coded(codes, scale, zero, axis))


def _scaled(node: Node, position: int) -> _Scaled | None:
    if not isinstance(found := _noted(node, position), _Coded):
        return found
    if found.axis is not None or dtype_of(found.codes) not in _BYTES:
        return None
    own = _dequantising(node, found)
    codes, zero = integers.as_bytes(own, 0, 2, 0, "uint8")
    scale = quantisation.spread(own, 1, 0, 0)
    offset = combined(node, lambda z, by: 0 - z * by, parameters.cast(node, zero, "float32"), scale)
    return _Scaled(((codes, scale),), offset)


def _number(value: relax.Expr | None, default: float | None = None) -> float | None:
    """Return a scalar's value, if it is known."""
    if value is None:
        return default
    known = parameters.parameter(value)
    return known.item() if isinstance(known, np.ndarray) and known.size == 1 else None


def _is_ordinary(scale: float | None) -> bool:
    """Return whether dividing by a scale first, and summing afterwards, can't overflow."""
    return scale is not None and 1e-20 < scale < 1e20


def _held(
    node: Node, x: relax.Expr, is_inside: Callable[[Expr, Expr], Expr], bound: np.ndarray
) -> relax.Expr:
    """Return a tensor with a bound in place of the values that are not inside it."""

    def element(value: Expr, by: Expr) -> Expr:
        return shared(value, lambda y: tirx.Select(is_inside(y, by), y, by))

    return mapped(node, element, x, np.array(bound))


def _quantise(node: Node, _: Usual) -> relax.Expr | None:
    if (found := _noted(node, 0)) is None or node.get("block_size") or node.get("precision"):
        return None
    scale, zero, dtype = _number(node[1]), _number(node[2], 0), quantisation.code_type(node)
    if scale is None or zero is None or dtype not in _BYTES or not _is_ordinary(scale):
        return None
    node.ignore(0)
    if isinstance(found, _Coded):
        same = dtype_of(found.codes), _number(found.scale), _number(found.zero, 0)
        if same == (dtype, scale, zero):
            return found.codes
        if not _is_ordinary(same[1]):
            return None
    if (whole := _scaled(node, 0)) is None:
        return None

    def divided(x: Parameter) -> Parameter:
        return combined(node, operator.truediv, x, np.array(scale, np.float32))

    terms = tuple((codes, divided(factor)) for codes, factor in whole.terms)
    x, limits = _Scaled(terms, divided(whole.offset)).value(node), np.iinfo(dtype)
    if whole.summed is not None:
        node.builder.origins[x] = node.builder.origins[whole.summed]
    low, high = (np.array(x, np.float32) / np.float32(scale) for x in whole.bounds)
    if low + zero > limits.min:
        x = _held(node, x, operator.gt, low)
    if high + zero < limits.max:
        x = _held(node, x, operator.lt, high)
    return quantisation.rounded(node, x, np.array(zero, np.float32), dtype)


def _product(
    node: Node, sums: integers.Sums, x: _Coded, w: _Coded, shaped: Callable[[Parameter], Parameter]
) -> list[Any]:
    """Return a product in float32, with the node's third input added as a bias.

    `shaped` makes a scalar, or a vector with a value for each of the weights' outputs, broadcast.
    """
    scales = (parameters.parameter(each.scale) for each in (x, w))
    factor = combined(
        node, operator.mul, parameters.reshaped(node, next(scales), []), shaped(next(scales))
    )
    node.ignore(0)
    node.ignore(1)
    offset = _NONE if node[2] is None else shaped(parameters.parameter(node[2]))
    bias = _noted(node, 2)
    if isinstance(bias, _Coded) and dtype_of(bias.codes) == "int32" and _is_centred(bias):
        # Quantisers give the bias the product's scale, so that it can be added exactly.
        given = [*(shaped(parameters.parameter(y)) for y in (bias.codes, bias.scale)), factor]

        def is_exact(codes: Expr, own: Expr, due: Expr) -> Expr:
            return tirx.all(tirx.EQ(own, due), codes < _LARGEST_BIAS, codes > -_LARGEST_BIAS)

        def whole(codes: Expr, *scales: Expr) -> Expr:
            return tirx.Select(is_exact(codes, *scales), codes, tirx.const(0, "int32"))

        def rest(codes: Expr, own: Expr, due: Expr) -> Expr:
            value = tirx.Mul(codes.astype("float32"), own)
            return tirx.Select(is_exact(codes, own, due), tirx.const(0, "float32"), value)

        sums, offset = sums.plus(node, mapped(node, whole, *given)), mapped(node, rest, *given)
    result = _Scaled(((sums.whole(node), factor),), offset)
    return _note(node, [result.value(node)], result)


def _is_centred(coded: _Coded) -> bool:
    return coded.zero is None or parameters.is_zero(parameters.parameter(coded.zero))


def _factors(node: Node, axis: int) -> tuple[_Coded, _Coded] | None:
    """Return the bytes of a product's data, and of its weights, whose outputs are along `axis`."""
    x, w = _bytes(node, 0), _bytes(node, 1, axis)
    if not (x and w) or node.fed_by[1] or not sizes.is_fixed(*(shape := shape_of(w.codes))):
        return None
    is_short = len(shape) > 1 and 0 < math.prod(shape) <= _LONGEST_SUM * shape[axis]
    return (x, w) if is_short and 0 not in shape_of(x.codes) else None


def _conv(node: Node, _: Usual) -> list[Any] | None:
    if not (found := _factors(node, 0)):
        return None
    if node[2] is not None and node.shape(2) != node.shape(1)[:1]:
        return None
    (x, w), rank = found, len(node.shape())
    sums = integers.conv(replace(node, inputs=[x.codes, w.codes, x.zero, w.zero]), 0, 1, (2, 3))
    return _product(node, sums, x, w, lambda values: integers.by_channel(node, values, rank))


def _matmul(node: Node, _: Usual) -> list[Any] | None:
    is_turned, bias = node.get("transB", 0), (*node.inputs, None)[2]
    is_plain = not node.get("transA", 0) and node.get("alpha", 1) == node.get("beta", 1) == 1
    if not (is_plain and len(node.shape(0)) > 1 and len(node.shape(1)) == 2):
        return None
    if not (found := _factors(node, axis := 0 if is_turned else 1)):
        return None
    if bias is not None and shape_of(bias) != (node.shape(1)[axis],):
        return None
    x, w = found
    weights = node.emit(op.permute_dims(w.codes)) if is_turned else w.codes
    sums = integers.matmul(replace(node, inputs=[x.codes, weights, x.zero, w.zero]), 0, 1, (2, 3))
    return _product(node, sums, x, w, lambda values: values)


def _add(node: Node, usual: Usual) -> list[Any] | None:
    if not (_noted(node, 0) or _noted(node, 1)):
        return None
    results, sides = usual(node), []
    for i in (0, 1):
        side = _scaled(node, i) if node.fed_by[i] else _Scaled((), parameters.parameter(node[i]))
        if side is None or side.bounds != _Scaled.bounds:
            return results
        sides.append(side)
    (a, b), size = sides, math.prod(shape_of(results[0]))
    is_small = all(
        2 * sizes.example(math.prod(parameters.shape(x.offset))) <= sizes.example(size)
        for x in sides
    )
    if not (is_small and 0 < len(a.terms + b.terms) <= _MOST_TERMS):
        return results
    offset = combined(node, operator.add, a.offset, b.offset)
    whole = _Scaled(a.terms + b.terms, offset, summed=results[0])
    is_whole = any(
        sizes.same(math.prod(shape_of(x)), size) and shape_of(x) == shape_of(results[0])
        for x, _ in whole.terms
    )
    return _note(node, results, whole) if is_whole else results


def _clip(node: Node, usual: Usual) -> list[Any] | None:
    if _noted(node, 0) is None or (given := _scaled(node, 0)) is None:
        return None
    low = 0 if node.operator == "Relu" else _number(node[1], node.get("min", -math.inf))
    high = _number(node[2], node.get("max", math.inf))
    if low is None or high is None or not low <= high or given.bounds != _Scaled.bounds:
        return None
    return _note(node, usual(node), replace(given, bounds=(low, high)))


def _moved(node: Node, usual: Usual) -> list[Any] | None:
    """Move or choose among the bytes, and not the floats that they stand for."""
    found, is_transpose = _noted(node, 0), node.operator == "Transpose"
    if not isinstance(found, _Coded) or dtype_of(codes := found.codes) not in _BYTES:
        return None
    if (found.axis is not None and not is_transpose) or node.gives(1):
        return None
    if node.operator == "MaxPool" and not _is_ordinary(_number(found.scale)):
        return None
    node.unread.clear()
    own = quantisation.stored(node, codes)
    (made, *_) = usual(replace(node, inputs=[own, *node.inputs[1:]]))
    order = node.get("perm", range(len(node.shape()))[::-1])
    axis = None if found.axis is None else list(order).index(found.axis)
    found = replace(found, codes=quantisation.in_range_of(node, made, dtype_of(codes)), axis=axis)
    return _note(node, [quantisation.dequantise(_dequantising(node, found))], found)


_RULES: dict[str, Callable[[Node, Usual], Any]] = {
    "DequantizeLinear": _dequantise,
    "QuantizeLinear": _quantise,
    "Conv": _conv,
    "Gemm": _matmul,
    "MatMul": _matmul,
    "Add": _add,
    "Relu": _clip,
    "Clip": _clip,
    **dict.fromkeys(("Flatten", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"), _moved),
}
