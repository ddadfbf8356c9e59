"""This module defines XLA's operations in the table's operators. XLA's tuples are lists here."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from tvmsched.builder.shapes import Shape, numpy_name, tensor_shape
from tvmsched.errors import ModelError
from tvmsched.frontends.ops import definitions  # noqa: F401  (it fills the table)
from tvmsched.frontends.ops.table import OPERATORS, Tensor, Writer, flattened, ints
from tvmsched.frontends.ops.transform import shaped

DEFINITIONS: dict[str, Callable[..., Any]] = {}

_UNARY = {name: name for name in "abs acos asin atan ceil cos cosh erf exp floor log".split()}
_UNARY |= {name: name for name in "round rsqrt sign sin sinh sqrt tan tanh".split()}
_UNARY |= {"negate": "negative", "logistic": "sigmoid", "is_nan": "isnan", "is_inf": "isinf"}
_BINARY = {name: name for name in "add subtract multiply power maximum minimum".split()}
_BINARY |= {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
_BINARY |= {"gt": "greater", "ge": "greater_equal"}
_BINARY |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
# Their order doesn't matter, so they get the schedules of sums.
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


class Callee(Protocol):
    """A callee is a finished computation, as `call` and `reduce` see it."""

    name: str
    parameters: tuple[Shape, ...]
    result: Shape
    _only_opcode: str

    def _write(self, g: Writer, arguments: Sequence[Any]) -> Any: ...


def _defines(function: Callable[..., Any]) -> Callable[..., Any]:
    DEFINITIONS[function.__name__.lstrip("_")] = function
    return function


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ModelError(otherwise)


def _alike(*operands: Tensor) -> None:
    _require(len({x.dtype for x in operands}) == 1, "their types differ: use convert")
    ranks = {x.rank for x in operands} - {0}
    _require(len(ranks) < 2, "their ranks differ, and neither is 0: use broadcast")


def _elementwise(name: str) -> Callable[..., Tensor]:
    def definition(g: Writer, *operands: Tensor) -> Tensor:
        _alike(*operands)
        return OPERATORS[name](g, *operands)

    return definition


DEFINITIONS |= {opcode: _elementwise(name) for opcode, name in (_UNARY | _BINARY).items()}
DEFINITIONS |= {"expm1": lambda g, x: g.Expm1(x), "log1p": lambda g, x: g.Log1p(x)}
DEFINITIONS["not"] = lambda g, x: g.Not(x) if x.dtype == "bool" else g.BitwiseNot(x)


def _division(g: Writer, a: Tensor, b: Tensor, name: str, by_zero: Any) -> Tensor:
    _alike(a, b)
    if a.dtype.startswith("float"):
        return OPERATORS[name](g, a, b)
    is_zero = g.Equal(b, 0)
    return g.Where(is_zero, by_zero, OPERATORS[name](g, a, g.Where(is_zero, 1, b)))


DEFINITIONS["divide"] = lambda g, a, b: _division(g, a, b, "divide", np.array(-1).astype(a.dtype))
DEFINITIONS["remainder"] = lambda g, a, b: _division(g, a, b, "mod", a)
DEFINITIONS["constant"] = lambda g, value: g.constant(value)
DEFINITIONS["convert"] = lambda g, x, to_type: g.cast(x, numpy_name(to_type))
DEFINITIONS["tuple"] = lambda g, *fields: list(fields)


@_defines
def _get_tuple_element(g: Writer, fields: list[Any], index: int) -> Any:
    _require(isinstance(fields, list) and index in range(len(fields)), "it has no such element")
    return fields[index]


@_defines
def _call(g: Writer, *operands: Any, to_apply: Callee) -> Any:
    due = to_apply.parameters
    _require(tensor_shape(operands).shapes == due, f"{to_apply.name} takes {due}")
    return to_apply._write(g, operands)


@_defines
def _select(g: Writer, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    _alike(a, b)
    _require(a.shape == b.shape and condition.shape in (a.shape, ()), "their sizes differ")
    return g.Where(condition, a, b)


@_defines
def _dot(g: Writer, a: Tensor, b: Tensor) -> Tensor:
    _require({a.rank, b.rank} <= {1, 2}, "it takes vectors and matrices")
    return g.MatMul(a, b)


def _axes(x: Tensor, dimensions: Sequence[int], rank: int | None = None) -> list[int]:
    valid = set(range(x.rank if rank is None else rank)).intersection(dimensions)
    _require(len(valid) == len(dimensions), "its dimensions must be in range, and differ")
    return list(dimensions)


@_defines
def _transpose(g: Writer, x: Tensor, permutation: Sequence[int]) -> Tensor:
    _require(len(_axes(x, permutation)) == x.rank, "it must name every dimension")
    return OPERATORS["transpose"](g, x, permutation)


@_defines
def _reshape(g: Writer, x: Tensor, sizes: Sequence[int], dimensions: Any) -> Tensor:
    is_whole = math.prod(sizes) == math.prod(x.shape) and min(sizes, default=0) >= 0
    _require(is_whole, "the numbers of elements differ")
    return shaped(g, x if dimensions is None else _transpose(g, x, dimensions), sizes)


@_defines
def _broadcast(g: Writer, x: Tensor, sizes: Sequence[int], dimensions: Sequence[int]) -> Tensor:
    _require(len(_axes(x, dimensions, len(sizes))) == x.rank, "each dimension needs a place")
    own = dict(zip(dimensions, x.shape, strict=True))
    x = _transpose(g, x, np.argsort(dimensions).tolist())
    return OPERATORS["broadcast_to"](
        g, shaped(g, x, [own.get(i, 1) for i in range(len(sizes))]), sizes
    )


@_defines
def _reverse(g: Writer, x: Tensor, dimensions: Sequence[int]) -> Tensor:
    for axis in _axes(x, dimensions):
        x = OPERATORS["reverse"](g, x, axis)
    return x


@_defines
def _concatenate(g: Writer, *operands: Tensor, dimension: int) -> Tensor:
    return g.Concat(*operands, axis=_axes(operands[0], [dimension])[0])


@_defines
def _slice(g: Writer, x: Tensor, starts: Any, limits: Any, strides: Any) -> Tensor:
    _require({len(starts), len(limits), len(strides)} == {x.rank}, "each dimension needs bounds")
    spans = zip(starts, limits, strides, x.shape, strict=True)
    fits = all(0 <= start <= limit <= n and step > 0 for start, limit, step, n in spans)
    _require(fits, "it needs 0 <= start <= limit <= size, and positive strides")
    return g.Slice(x, *map(ints, (starts, limits, [*range(x.rank)], strides))) if x.rank else x


def _clamped(g: Writer, x: Tensor, starts: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    _require(len(starts) == len(sizes) == x.rank, "each dimension needs a start and a size")
    _require(all(not s.rank and "int" in s.dtype for s in starts), "a start is an integer scalar")
    room = np.subtract(x.shape, sizes)
    _require(min((*room, *sizes), default=0) >= 0, "the slice must fit in the operand")
    starts = [g.Min(s, 1 << 62) if s.dtype == "uint64" else s for s in starts]
    return [g.Clip(g.cast(s, "int64"), 0, most) for s, most in zip(starts, room, strict=True)]


@_defines
def _dynamic_slice(g: Writer, x: Tensor, *starts: Tensor, sizes: Sequence[int]) -> Tensor:
    for axis, start in enumerate(_clamped(g, x, starts, sizes)):
        if sizes[axis] < x.shape[axis]:
            x = g.Gather(x, g.Add(np.arange(sizes[axis]), start), axis=axis)
    return x


@_defines
def _dynamic_update_slice(g: Writer, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    _alike(x, update)
    clamped, inside = _clamped(g, x, starts, update.shape), g.constant(np.array(True))
    if 0 in update.shape:
        return x
    for axis, start in enumerate(clamped):
        places = g.Sub(np.arange(x.shape[axis]), start)
        nearest = g.Clip(places, 0, update.shape[axis] - 1)
        update = g.Gather(update, nearest, axis=axis)
        inside = g.And(
            inside, shaped(g, g.Equal(places, nearest), [-1, *[1] * (x.rank - axis - 1)])
        )
    return g.Where(inside, update, x)


@_defines
def _pad(g: Writer, x: Tensor, value: Tensor, config: Sequence[Sequence[int]]) -> Tensor:
    _require((value.dtype, value.rank) == (x.dtype, 0), "the value is a scalar of its type")
    is_whole = len(config) == x.rank and all(len(each) == 3 and each[2] >= 0 for each in config)
    _require(is_whole, "each dimension needs (low, high, interior), the last at least 0")
    for axis, (low, high, gap) in enumerate(config):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if gap and size:  # after each element, and then not after the last
            spaced = g.Pad(g.Unsqueeze(x, ints(axis + 1)), ints([0, gap]), value, ints(axis + 1))
            spaced = shaped(g, spaced, [*before, size * (gap + 1), *after])
            x = g.Slice(spaced, *map(ints, (0, -gap, axis)))
        _require(x.shape[axis] + low + high >= 0, "it crops more than there is")
        if low or high:
            x = g.Pad(x, ints([low, high]), value, ints(axis))
    return x


@_defines
def _reduce(g: Writer, *given: Tensor, to_apply: Callee, dimensions: Sequence[int]) -> Any:
    """Fold from the left, in row-major order. `given` has the operands, then initial values."""
    operands, starts = given[: len(given) // 2], given[len(given) // 2 :]
    x, scalars = operands[0], tensor_shape(starts)
    fits = ((a.shape, a.dtype, b.rank) for a, b in zip(operands, starts, strict=True))
    _require(
        list(fits) == [(x.shape, b.dtype, 0) for b in starts],
        "it starts from a scalar of each type",
    )
    due = scalars.shapes * 2, scalars if starts[1:] else scalars.shapes[0]
    _require((to_apply.parameters, to_apply.result) == due, f"it needs {due[0]} -> {due[1]}")
    axes = sorted(_axes(x, dimensions))
    others = [i for i in range(x.rank) if i not in axes]
    shape, length = [x.shape[i] for i in others], math.prod(x.shape[i] for i in axes)
    if not length:
        results = [g.Expand(start, ints(shape)) for start in starts]
    elif (name := _REDUCTIONS.get(to_apply._only_opcode)) and x.dtype != "bool":
        results = [to_apply._write(g, [starts[0], OPERATORS[name](g, x, axes)])]
    else:
        rows = []
        for operand, start in zip(operands, starts, strict=True):
            row = shaped(g, _transpose(g, operand, others + axes), [*shape, length])
            rows.append(g.Concat(g.Expand(start, ints([*shape, 1])), row, axis=-1))
        like = [g.input("", (), each.dtype) for each in starts * 2]
        body = g.body(lambda inner, values: flattened(to_apply._write(inner, values)), like)
        results = g.Fold(*rows, body=body, outputs=len(rows))
    return results if starts[1:] else results[0]
