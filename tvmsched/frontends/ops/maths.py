"""Element-wise operators, which broadcast as NumPy's do, and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tvmsched.frontends.ops.table import Tensor, Writer, ints, listed, operator

__all__ = [
    "abs", "acos", "add", "all", "any", "argmax", "argmin", "asin", "atan", "bitwise_and",
    "bitwise_not", "bitwise_or", "bitwise_xor", "cast", "ceil", "clip", "copy", "cos", "cosh",
    "cumsum", "divide", "equal", "erf", "exp", "floor", "floor_divide", "floor_mod", "greater",
    "greater_equal", "isinf", "isnan", "less", "less_equal", "log", "log2", "log10", "logical_and",
    "logical_not", "logical_or", "logical_xor", "logsumexp", "max", "maximum", "mean", "min",
    "minimum", "mod", "multiply", "negative", "not_equal", "power", "prod", "round", "rsqrt",
    "sigmoid", "sign", "sin", "sinh", "sqrt", "std", "subtract", "sum", "tan", "tanh", "trunc",
    "variance", "where",
]  # fmt: skip


def _unary(name: str, onnx: str) -> Callable[..., Any]:
    return operator(name)(lambda g, data: getattr(g, onnx)(data))


def _binary(name: str, onnx: str) -> Callable[..., Any]:
    return operator(name, 2)(lambda g, lhs, rhs: getattr(g, onnx)(lhs, rhs))


abs, negative, sign = _unary("abs", "Abs"), _unary("negative", "Neg"), _unary("sign", "Sign")
exp, log, sqrt = _unary("exp", "Exp"), _unary("log", "Log"), _unary("sqrt", "Sqrt")
sin, cos, tan = _unary("sin", "Sin"), _unary("cos", "Cos"), _unary("tan", "Tan")
asin, acos, atan = _unary("asin", "Asin"), _unary("acos", "Acos"), _unary("atan", "Atan")
sinh, cosh, tanh = _unary("sinh", "Sinh"), _unary("cosh", "Cosh"), _unary("tanh", "Tanh")
erf, sigmoid = _unary("erf", "Erf"), _unary("sigmoid", "Sigmoid")
floor, ceil, copy = _unary("floor", "Floor"), _unary("ceil", "Ceil"), _unary("copy", "Identity")
isnan, isinf = _unary("isnan", "IsNaN"), _unary("isinf", "IsInf")
logical_not, bitwise_not = _unary("logical_not", "Not"), _unary("bitwise_not", "BitwiseNot")

add, subtract = _binary("add", "Add"), _binary("subtract", "Sub")
multiply, divide = _binary("multiply", "Mul"), _binary("divide", "Div")
maximum, minimum = _binary("maximum", "Max"), _binary("minimum", "Min")
power, equal = _binary("power", "Pow"), _binary("equal", "Equal")
less, less_equal = _binary("less", "Less"), _binary("less_equal", "LessOrEqual")
greater, greater_equal = _binary("greater", "Greater"), _binary("greater_equal", "GreaterOrEqual")
logical_and, bitwise_and = _binary("logical_and", "And"), _binary("bitwise_and", "BitwiseAnd")
logical_or, bitwise_or = _binary("logical_or", "Or"), _binary("bitwise_or", "BitwiseOr")
logical_xor, bitwise_xor = _binary("logical_xor", "Xor"), _binary("bitwise_xor", "BitwiseXor")

rsqrt = operator("rsqrt")(lambda g, data: g.Reciprocal(g.Sqrt(data)))
log2 = operator("log2")(lambda g, data: g.Div(g.Log(data), math.log(2)))
log10 = operator("log10")(lambda g, data: g.Div(g.Log(data), math.log(10)))
not_equal = operator("not_equal", 2)(lambda g, lhs, rhs: g.Not(g.Equal(lhs, rhs)))
mod = operator("mod", 2)(lambda g, lhs, rhs: g.Mod(lhs, rhs, fmod=1))
cast = operator("cast")(lambda g, data, dtype: g.cast(data, dtype))
clip = operator("clip")(lambda g, a, a_min, a_max: g.Clip(a, a_min, a_max))
where = operator("where", 3)(lambda g, condition, x, y: g.Where(g.cast(condition, "bool"), x, y))


def _trunc(g: Writer, data: Tensor) -> Tensor:
    return g.Where(g.Less(data, 0), g.Ceil(data), g.Floor(data))


trunc = operator("trunc")(_trunc)


@operator("round")
def round(g: Writer, data: Tensor) -> Tensor:
    """Halves go away from zero."""
    whole = _trunc(g, data)
    is_up = g.GreaterOrEqual(g.Abs(g.Sub(data, whole)), 0.5)
    return g.Where(is_up, g.Add(whole, g.Sign(data)), whole)


def _remainder(g: Writer, lhs: Tensor, rhs: Tensor) -> tuple[Tensor, Tensor]:
    """C's, and where Python's differs from it."""
    rest = g.Mod(lhs, rhs, fmod=1)
    return rest, g.And(g.Not(g.Equal(rest, 0)), g.Xor(g.Less(rest, 0), g.Less(rhs, 0)))


@operator("floor_mod", 2)
def floor_mod(g: Writer, lhs: Tensor, rhs: Tensor) -> Tensor:
    rest, differs = _remainder(g, lhs, rhs)
    return g.Where(differs, g.Add(rest, rhs), rest)


@operator("floor_divide", 2)
def floor_divide(g: Writer, lhs: Tensor, rhs: Tensor) -> Tensor:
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


def _reduction(name: str, how: Callable[..., Tensor]) -> Callable[..., Any]:
    def definition(
        g: Writer, data: Tensor, axis: Any = None, keepdims: bool = False, exclude: bool = False
    ) -> Tensor:
        return how(g, data, _axes(data, axis, exclude), keepdims)

    return operator(name)(definition)


def _simple(name: str, onnx: str) -> Callable[..., Any]:
    return _reduction(name, lambda g, *rest: _reduce(g, onnx, *rest))


def _logical(name: str, onnx: str) -> Callable[..., Any]:
    def how(g: Writer, data: Tensor, axes: list[int], keepdims: bool) -> Tensor:
        flags = g.cast(g.cast(data, "bool"), "int32")
        return g.Greater(_reduce(g, onnx, flags, axes, keepdims), 0)

    return _reduction(name, how)


def _variance(g: Writer, data: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    centred = g.Sub(data, _reduce(g, "ReduceMean", data, axes, True))
    return _reduce(g, "ReduceMean", g.Mul(centred, centred), axes, keepdims)


def _position(name: str, onnx: str) -> Callable[..., Any]:
    """An int32 index into the reduced axes, flattened."""

    def how(g: Writer, data: Tensor, axes: list[int], keepdims: bool) -> Tensor:
        others = [i for i in range(data.rank) if i not in axes]
        sizes = [data.shape[i] for i in others]
        moved = g.Transpose(data, perm=others + axes) if data.rank else data
        length = math.prod(data.shape[i] for i in axes)
        rows = g.Reshape(moved, ints([*sizes, length]), allowzero=1)
        found = g.cast(getattr(g, onnx)(rows, axis=-1, keepdims=0), "int32")
        return g.Unsqueeze(found, ints(axes)) if keepdims and axes else found

    return _reduction(name, how)


sum, prod = _simple("sum", "ReduceSum"), _simple("prod", "ReduceProd")
max, min = _simple("max", "ReduceMax"), _simple("min", "ReduceMin")
mean, logsumexp = _simple("mean", "ReduceMean"), _simple("logsumexp", "ReduceLogSumExp")
all, any = _logical("all", "ReduceMin"), _logical("any", "ReduceMax")
argmax, argmin = _position("argmax", "ArgMax"), _position("argmin", "ArgMin")
variance = _reduction("variance", _variance)
std = _reduction("std", lambda g, *rest: g.Sqrt(_variance(g, *rest)))


@operator("cumsum")
def cumsum(g: Writer, data: Tensor, axis: int | None = None, exclusive: bool = False) -> Tensor:
    data = g.Reshape(data, ints(-1)) if axis is None else data
    return g.CumSum(data, ints(axis or 0).reshape(()), exclusive=int(exclusive))
