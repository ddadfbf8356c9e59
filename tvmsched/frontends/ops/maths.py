"""This module defines reductions, and element-wise operators that broadcast as NumPy's do."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tvmsched.frontends.ops.table import Tensor, Writer, ints, listed, operator

LONGEST_FLOAT32_SUM = 1 << 14
"""A CPU adds in long runs, so a sum of more terms than this drifts unless it is in float64."""

_UNARY = {x: x.title() for x in "abs acos asin atan ceil cos cosh erf exp floor log".split()}
_UNARY |= {x: x.title() for x in "sigmoid sign sin sinh sqrt tan tanh".split()}
_UNARY |= {"negative": "Neg", "copy": "Identity", "isnan": "IsNaN", "isinf": "IsInf"}
_UNARY |= {"logical_not": "Not", "bitwise_not": "BitwiseNot"}
_BINARY = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow"}
_BINARY |= {"maximum": "Max", "minimum": "Min", "equal": "Equal", "less": "Less"}
_BINARY |= {"less_equal": "LessOrEqual", "greater": "Greater", "greater_equal": "GreaterOrEqual"}
_BINARY |= {f"logical_{x}": x.title() for x in ("and", "or", "xor")}
_BINARY |= {f"bitwise_{x}": f"Bitwise{x.title()}" for x in ("and", "or", "xor")}


def _unary(name: str, onnx: str) -> None:
    operator(name)(lambda g, data: getattr(g, onnx)(data))


def _binary(name: str, onnx: str) -> None:
    operator(name, 2)(lambda g, lhs, rhs: getattr(g, onnx)(lhs, rhs))


for _names in _UNARY.items():
    _unary(*_names)
for _names in _BINARY.items():
    _binary(*_names)


def _widened(g: Writer, data: Tensor) -> Tensor:
    """Return float16 as float32, for an operator that would round or overflow between its steps."""
    return g.cast(data, "float32") if data.dtype == "float16" else data


operator("rsqrt")(lambda g, data: g.cast(g.Reciprocal(g.Sqrt(_widened(g, data))), data.dtype))
operator("log2")(lambda g, data: g.Maths(data, function="log2"))
operator("log10")(lambda g, data: g.Maths(data, function="log10"))
operator("not_equal", 2)(lambda g, lhs, rhs: g.Not(g.Equal(lhs, rhs)))
operator("mod", 2)(lambda g, lhs, rhs: g.Mod(lhs, rhs, fmod=1))
operator("cast")(lambda g, data, dtype: g.cast(data, dtype))
operator("clip")(lambda g, a, a_min, a_max: g.Clip(a, a_min, a_max))
operator("where", 3)(lambda g, condition, x, y: g.Where(g.cast(condition, "bool"), x, y))


@operator("trunc")
def trunc(g: Writer, data: Tensor) -> Tensor:
    return g.Where(g.Less(data, 0), g.Ceil(data), g.Floor(data))


@operator("round")
def round(g: Writer, data: Tensor) -> Tensor:
    """Round to the nearest whole number, with halves going away from zero."""
    whole = trunc(g, data)
    is_up = g.GreaterOrEqual(g.Abs(g.Sub(data, whole)), 0.5)
    return g.Where(is_up, g.Add(whole, g.Sign(data)), whole)


def _remainder(g: Writer, lhs: Tensor, rhs: Tensor) -> tuple[Tensor, Tensor]:
    """Return C's remainder, and a mask of the elements for which Python's differs from it."""
    rest = g.Mod(lhs, rhs, fmod=1)
    return rest, g.And(g.Not(g.Equal(rest, 0)), g.Xor(g.Less(rest, 0), g.Less(rhs, 0)))


@operator("floor_mod", 2)
def floor_mod(g: Writer, lhs: Tensor, rhs: Tensor) -> Tensor:
    rest, differs = _remainder(g, lhs, rhs)
    return g.Where(differs, g.Add(rest, rhs), rest)


@operator("floor_divide", 2)
def floor_divide(g: Writer, lhs: Tensor, rhs: Tensor) -> Tensor:
    if lhs.dtype == rhs.dtype == "float16":
        return g.cast(floor_divide(g, _widened(g, lhs), _widened(g, rhs)), lhs.dtype)
    rest, differs = _remainder(g, lhs, rhs)
    if lhs.dtype.startswith("float"):
        # The quotient itself may round up to a whole number, as 1 / 0.1 does.
        whole = g.Sub(g.Round(g.Div(g.Sub(lhs, rest), rhs)), g.cast(differs, lhs.dtype))
        return g.Where(g.Equal(rhs, 0), g.Floor(g.Div(lhs, rhs)), whole)
    return g.Sub(g.Div(lhs, rhs), g.cast(differs, lhs.dtype))


def _axes(data: Tensor, axis: Any, exclude: bool) -> list[int]:
    named = range(data.rank) if axis is None else list(map(data.axis, listed(axis)))
    return [i for i in range(data.rank) if (i in named) != (exclude and axis is not None)]


def _reduce(g: Writer, onnx: str, data: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return getattr(g, onnx)(data, ints(axes), keepdims=int(keepdims)) if axes else data


def _reduction(name: str, how: Callable[..., Tensor]) -> None:
    def definition(
        g: Writer, data: Tensor, axis: Any = None, keepdims: bool = False, exclude: bool = False
    ) -> Tensor:
        return how(g, data, _axes(data, axis, exclude), keepdims)

    operator(name)(definition)


def _simple(name: str, onnx: str) -> None:
    _reduction(name, lambda g, *rest: _reduce(g, onnx, *rest))


def _logical(name: str, onnx: str) -> None:
    def how(g: Writer, data: Tensor, axes: list[int], keepdims: bool) -> Tensor:
        flags = g.cast(g.cast(data, "bool"), "int32")
        return g.Greater(_reduce(g, onnx, flags, axes, keepdims), 0)

    _reduction(name, how)


def _mean(g: Writer, data: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    """Average `data`. The sum of int32s may need more bits than their mean."""
    wide = g.cast(data, "int64") if data.dtype in ("int32", "uint32") else data
    return g.cast(_reduce(g, "ReduceMean", wide, axes, keepdims), data.dtype)


def _variance(g: Writer, data: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    """Return the variance, in float32 for float16, whose squares would overflow."""
    centred = g.Sub(data := _widened(g, data), _mean(g, data, axes, True))
    return _mean(g, g.Mul(centred, centred), axes, keepdims)


def _position(name: str, onnx: str) -> None:
    """Define an operator that gives an int32 index into the reduced axes, flattened."""

    def how(g: Writer, data: Tensor, axes: list[int], keepdims: bool) -> Tensor:
        others = [i for i in range(data.rank) if i not in axes]
        sizes = [data.shape[i] for i in others]
        moved = g.Transpose(data, perm=others + axes) if data.rank else data
        length = math.prod(data.shape[i] for i in axes)
        rows = g.Reshape(moved, ints([*sizes, length]), allowzero=1)
        found = g.cast(getattr(g, onnx)(rows, axis=-1, keepdims=0), "int32")
        return g.Unsqueeze(found, ints(axes)) if keepdims and axes else found

    _reduction(name, how)


for _name in ("sum", "prod", "max", "min"):
    _simple(_name, f"Reduce{_name.title()}")
_simple("logsumexp", "ReduceLogSumExp")
_logical("all", "ReduceMin")
_logical("any", "ReduceMax")
_position("argmax", "ArgMax")
_position("argmin", "ArgMin")
_reduction("mean", _mean)
_reduction("variance", lambda g, x, *rest: g.cast(_variance(g, x, *rest), x.dtype))
_reduction("std", lambda g, x, *rest: g.cast(g.Sqrt(_variance(g, x, *rest)), x.dtype))


@operator("cumsum")
def cumsum(g: Writer, data: Tensor, axis: int | None = None, exclusive: bool = False) -> Tensor:
    data = g.Reshape(data, ints(-1)) if axis is None else data
    return g.CumSum(data, ints(axis or 0).reshape(()), exclusive=int(exclusive))
