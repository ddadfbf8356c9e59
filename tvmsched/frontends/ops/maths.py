"""This module defines reductions, and element-wise operators that broadcast as NumPy's do."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from topi_ext import sizes
from tvmsched.errors import ModelError
from tvmsched.frontends.ops.table import (
    OPERATORS,
    Tensor,
    Writer,
    ints,
    library,
    listed,
    operator,
    widened,
)

LONGEST_FLOAT32_SUM = 1 << 14
"""A CPU adds in long runs, so a sum of more terms than this drifts unless it is in float64."""

_UNARY = {x: x.title() for x in "abs acos acosh asin asinh atan atanh cos cosh erf exp log".split()}
_UNARY |= {x: x.title() for x in "sigmoid sign sin sinh sqrt tan tanh".split()}
_UNARY |= {"negative": "Neg", "copy": "Identity"}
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


operator("rsqrt")(lambda g, data: g.cast(g.Reciprocal(g.Sqrt(widened(g, data))), data.dtype))
operator("log2")(lambda g, data: g.Maths(data, function="log2"))
operator("log10")(lambda g, data: g.Maths(data, function="log10"))
operator("not_equal", 2)(lambda g, lhs, rhs: g.Not(g.Equal(lhs, rhs)))
operator("mod", 2)(lambda g, lhs, rhs: g.Mod(lhs, rhs, fmod=1))
operator("cast")(lambda g, data, dtype: g.cast(data, dtype))
operator("cast_like", 2)(lambda g, data, dtype_like: g.cast(data, dtype_like.dtype))
operator("einsum")(lambda g, data, equation: g.Einsum(*listed(data), equation=equation))
operator("where", 3)(lambda g, condition, x, y: g.Where(g.cast(condition, "bool"), x, y))


def _on_floats(name: str, onnx: str, otherwise: Callable[[Writer, Tensor], Tensor]) -> None:
    def definition(g: Writer, data: Tensor) -> Tensor:
        return getattr(g, onnx)(data) if "float" in data.dtype else otherwise(g, data)

    operator(name)(definition)


for _name in ("ceil", "floor"):
    _on_floats(_name, _name.title(), lambda g, data: g.Identity(data))
for _names in (("isnan", "IsNaN"), ("isinf", "IsInf")):
    _on_floats(*_names, lambda g, data: g.Expand(g.scalar(False, "bool"), ints(data.shape)))


@operator("isfinite")
def isfinite(g: Writer, data: Tensor) -> Tensor:
    return g.Not(g.Or(*(OPERATORS[name](g, data) for name in ("isnan", "isinf"))))


@operator("clip")
def clip(g: Writer, a: Tensor, a_min: Any, a_max: Any) -> Tensor:
    """Limit `a` to a range, which for integers may reach past their type's."""
    if "int" in a.dtype:
        low, high = np.iinfo(a.dtype).min, np.iinfo(a.dtype).max
        a_min, a_max = (x if x is None else min(max(x, low), high) for x in (a_min, a_max))
    return g.Clip(a, a_min, a_max)


@operator("reinterpret")
def reinterpret(g: Writer, data: Tensor, dtype: str) -> Tensor:
    if np.dtype(dtype).itemsize != np.dtype(data.dtype).itemsize:
        raise ModelError(f"{data.dtype} and {dtype} differ in size")
    return library(g, "reinterpret", data, dtype=dtype)


def _shift(name: str) -> None:
    def definition(g: Writer, lhs: Tensor, rhs: Tensor) -> Tensor:
        """Shift integers. A count past their width shifts all their bits out, as in NumPy."""
        if lhs.dtype != rhs.dtype or "int" not in lhs.dtype:
            raise ModelError(f"it takes integers of one type, not {lhs.dtype} and {rhs.dtype}")
        last, shape = np.iinfo(lhs.dtype).bits - 1, ints(sizes.broadcast(lhs.shape, rhs.shape))
        fits = g.Equal(g.Clip(rhs, 0, last), rhs)
        moved = library(g, name, g.Expand(lhs, shape), g.Expand(g.Where(fits, rhs, last), shape))
        return moved if name == "right_shift" and lhs.dtype[0] == "i" else g.Where(fits, moved, 0)

    operator(name, 2)(definition)


_shift("left_shift")
_shift("right_shift")


@operator("fixed_point_multiply")
def fixed_point_multiply(g: Writer, data: Tensor, multiplier: int, shift: int) -> Tensor:
    """Multiply by `multiplier * 2 ** (shift - 31)`, rounding halves up."""
    if not -32 < shift < 31:
        raise ModelError(f"the shift is from -31 to 30, not {shift}")
    scaled = g.Add(g.Mul(g.cast(data, "int64"), multiplier), 1 << (30 - shift))
    return g.cast(OPERATORS["right_shift"](g, scaled, g.scalar(31 - shift, "int64")), data.dtype)


@operator("trunc")
def trunc(g: Writer, data: Tensor) -> Tensor:
    if "float" not in data.dtype:
        return g.Identity(data)
    return g.Where(g.Less(data, 0), g.Ceil(data), g.Floor(data))


@operator("round")
def round(g: Writer, data: Tensor) -> Tensor:
    """Round to the nearest whole number, with halves going away from zero."""
    whole = trunc(g, data)
    if "float" not in data.dtype:
        return whole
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
        return g.cast(floor_divide(g, widened(g, lhs), widened(g, rhs)), lhs.dtype)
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
    centred = g.Sub(data := widened(g, data), _mean(g, data, axes, True))
    return _mean(g, g.Mul(centred, centred), axes, keepdims)


def _spread(name: str, finish: Callable[[Writer, Tensor], Tensor]) -> None:
    """Define the variance or a function of it, alone and after the mean."""

    def definition(
        g: Writer,
        data: Tensor,
        axis: Any = None,
        keepdims: bool = False,
        exclude: bool = False,
        *,
        unbiased: bool = False,
    ) -> Tensor:
        result = _variance(g, data, axes := _axes(data, axis, exclude), keepdims)
        if unbiased:
            count = math.prod(data.shape[i] for i in axes)
            result = g.Div(g.Mul(result, count), count - 1)
        return g.cast(finish(g, result), data.dtype)

    def both(
        g: Writer,
        data: Tensor,
        axis: Any = None,
        keepdims: bool = False,
        exclude: bool = False,
        unbiased: bool = False,
    ) -> list[Tensor]:
        given = g, data, axis, keepdims, exclude
        return [OPERATORS["mean"](*given), definition(*given, unbiased=unbiased)]

    operator(name)(definition)
    operator(f"mean_{name}", results=2)(both)


def _position(name: str, onnx: str) -> None:
    """Define an operator that gives an int32 index into the reduced axes, flattened."""

    def definition(
        g: Writer,
        data: Tensor,
        axis: Any = None,
        keepdims: bool = False,
        exclude: bool = False,
        *,
        select_last_index: bool = False,
    ) -> Tensor:
        axes = _axes(data, axis, exclude)
        others = [i for i in range(data.rank) if i not in axes]
        kept = [data.shape[i] for i in others]
        moved = g.Transpose(data, perm=others + axes) if data.rank else data
        length = math.prod(data.shape[i] for i in axes)
        rows = g.Reshape(moved, ints([*kept, length]), allowzero=1)
        found = getattr(g, onnx)(
            rows, axis=-1, keepdims=0, select_last_index=int(select_last_index)
        )
        found = g.cast(found, "int32")
        return g.Unsqueeze(found, ints(axes)) if keepdims and axes else found

    operator(name)(definition)


for _name in ("sum", "prod", "max", "min"):
    _simple(_name, f"Reduce{_name.title()}")
_simple("logsumexp", "ReduceLogSumExp")
_logical("all", "ReduceMin")
_logical("any", "ReduceMax")
_position("argmax", "ArgMax")
_position("argmin", "ArgMin")
_reduction("mean", _mean)
_spread("variance", lambda g, x: x)
_spread("std", lambda g, x: g.Sqrt(x))


def _running(g: Writer, data: Tensor, axis: int | None, dtype: Any) -> Tensor:
    return g.cast(g.Reshape(data, ints(-1)) if axis is None else data, dtype)


@operator("cumsum")
def cumsum(
    g: Writer, data: Tensor, axis: int | None = None, exclusive: bool = False, *, dtype: Any = None
) -> Tensor:
    data = _running(g, data, axis, dtype)
    return g.CumSum(data, ints(axis or 0).reshape(()), exclusive=int(bool(exclusive)))


@operator("cumprod")
def cumprod(
    g: Writer, data: Tensor, axis: int | None = None, dtype: Any = None, exclusive: bool = False
) -> Tensor:
    data = _running(g, data, axis, dtype)
    at = data.axis(axis or 0)
    if exclusive:
        data = g.Slice(g.Pad(data, ints([1, 0]), 1, ints(at)), *map(ints, (0, -1, at)))
    return g.Running(data, function="prod", axis=at)
