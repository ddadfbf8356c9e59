"""This module defines ATen's element-wise operators and reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tvmsched.frontends.ops.table import OPERATORS, Tensor, Writer, listed
from tvmsched.frontends.pytorch.table import (
    ATEN,
    along_an_axis,
    defines,
    mapped,
    product,
    require,
    shaped,
    size,
    typed,
)

_UNARY = "abs acos asin atan cos cosh erf exp log log10 log2 rsqrt sigmoid sin sinh sqrt tan tanh"
_ONNX = "Acosh Asinh Atanh Expm1 Log1p Neg Reciprocal Relu"
COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
COMPARISONS |= {"gt": "greater", "ge": "greater_equal"}
_BINARY = COMPARISONS | {
    "mul": "multiply",
    "div": "divide",
    "remainder": "floor_mod",
    "fmod": "mod",
}
_BINARY |= {name: name for name in ("bitwise_and", "bitwise_or", "bitwise_xor")}


def _onnx(name: str) -> Callable[..., Tensor]:
    return lambda g, *operands: getattr(g, name)(*operands)


def _rounding(how: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda g, dtype, x: how(g, x) if x.dtype.startswith("float") else x


for _name in (*_UNARY.split(), "maximum", "minimum"):
    defines(_name)(mapped(OPERATORS[_name]))
for _name in _ONNX.split():
    defines(_name.lower())(mapped(_onnx(_name)))
for _name, _own in _BINARY.items():
    defines(f"{_name}.Tensor {_name}.Scalar")(mapped(OPERATORS[_own]))
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    defines(_name)(mapped(OPERATORS[_name]))
for _name in ("isnan", "isinf"):
    defines(_name)(mapped(OPERATORS[_name], "float64"))
for _name in ("ceil", "floor", "trunc"):
    defines(_name)(_rounding(OPERATORS[_name]))
defines("round")(_rounding(_onnx("Round")))
defines("floor_divide")(mapped(OPERATORS["floor_divide"]))
defines("bitwise_not")(lambda g, dtype, x: g.Not(x) if dtype == "bool" else g.BitwiseNot(x))
defines("silu")(mapped(lambda g, x: g.Mul(x, g.Sigmoid(x))))
defines("hardswish")(mapped(_onnx("HardSwish")))
defines("hardsigmoid")(mapped(lambda g, x: g.Div(g.Clip(g.Add(x, 3), 0, 6), 6)))
defines("gelu")(lambda g, dtype, x, approximate: g.Gelu(x, approximate=approximate))
defines("leaky_relu")(mapped(lambda g, x, slope: g.Where(g.Greater(x, 0), x, g.Mul(x, slope))))
defines("sign")(mapped(lambda g, x: g.Where(g.Equal(x, x), g.Sign(x), 0)))


def _ignoring_nan(onnx: str, g: Writer, a: Tensor, b: Tensor) -> Tensor:
    return g.Where(g.Equal(a, a), g.Where(g.Equal(b, b), getattr(g, onnx)(a, b), a), b)


defines("fmax")(mapped(functools.partial(_ignoring_nan, "Max")))
defines("fmin")(mapped(functools.partial(_ignoring_nan, "Min")))


@defines("round.decimals")
def _round(g: Writer, dtype: str, x: Tensor, decimals: int) -> Tensor:
    require(x.dtype.startswith("float"), "integers")
    x, unit = g.cast(x, dtype), 10.0 ** abs(decimals)
    first, then = (g.Div, g.Mul) if decimals < 0 else (g.Mul, g.Div)
    return then(g.Round(first(x, unit)), unit)


@defines("elu")
@mapped
def _elu(g: Writer, x: Tensor, alpha: Tensor, scale: Tensor, inner: Tensor) -> Tensor:
    return g.Mul(g.Where(g.Greater(x, 0), x, g.Mul(g.Expm1(g.Mul(x, inner)), alpha)), scale)


def _sum(onnx: str, g: Writer, dtype: str, a: Any, b: Any, alpha: Any) -> Tensor:
    b = typed(g, b, dtype) if alpha == 1 else g.Mul(typed(g, b, dtype), typed(g, alpha, dtype))
    return getattr(g, onnx)(typed(g, a, dtype), b)


defines("add.Tensor add.Scalar")(functools.partial(_sum, "Add"))
defines("sub.Tensor sub.Scalar")(functools.partial(_sum, "Sub"))


@defines("div.Tensor_mode div.Scalar_mode")
def _divide(g: Writer, dtype: str, a: Any, b: Any, mode: str | None) -> Tensor:
    result = mapped(OPERATORS["floor_divide" if mode == "floor" else "divide"])(g, dtype, a, b)
    return ATEN["trunc.default"](g, dtype, result) if mode == "trunc" else result


@defines("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(g: Writer, dtype: str, x: Any, exponent: Any) -> Tensor:
    wide = dtype if dtype.startswith("float") else "int64"
    if exponent in (0.5, -0.5):  # these differ from a power at -0 and at -infinity
        return OPERATORS["sqrt" if exponent > 0 else "rsqrt"](g, typed(g, x, wide))
    return g.Pow(typed(g, x, wide), typed(g, exponent, wide))


@defines("clamp clamp.Tensor hardtanh")
def _clamp(g: Writer, dtype: str, x: Tensor, low: Any, high: Any) -> Tensor:
    x = g.cast(x, dtype) if low is None else g.Max(g.cast(x, dtype), typed(g, low, dtype))
    return x if high is None else g.Min(x, typed(g, high, dtype))


@defines("where.self")
def _where(g: Writer, dtype: str, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g.Where(g.cast(condition, "bool"), g.cast(a, dtype), g.cast(b, dtype))


def _axes(x: Tensor, dims: Any) -> list[int]:
    """Return the axes that `dims` names, or all axes if it names none."""
    is_all = dims is None or not listed(dims) or not x.rank
    return list(range(x.rank)) if is_all else list(map(x.axis, listed(dims)))


def _reduction(name: str) -> Callable[..., Tensor]:
    def some(g: Writer, dtype: str, x: Tensor, dims: Any, keeps: bool, *_: Any) -> Tensor:
        return OPERATORS[name](g, g.cast(x, dtype), _axes(x, dims), keeps)

    return some


def _of_all(name: str) -> Callable[..., Tensor]:
    return lambda g, dtype, x, *_: _reduction(name)(g, dtype, x, None, False)


for _name, _own in {"sum": "dim_IntList", "mean": "dim", "prod": "dim_int", "any": "dim"}.items():
    defines(f"{_name}.{_own}")(_reduction(_name))
    defines(_name)(_of_all(_name))


@defines("any.dims")
def _any(g: Writer, dtype: str, x: Tensor, dims: Any, keeps: bool) -> Tensor:
    return OPERATORS["any"](g, x, dims if x.rank else None, keeps)


def _position(onnx: str, g: Writer, _: str, x: Tensor, dim: int | None, keeps: bool) -> Tensor:
    if dim is not None and x.rank:
        return getattr(g, onnx)(x, axis=dim, keepdims=int(keeps))
    return shaped(g, getattr(g, onnx)(shaped(g, x, [-1]), axis=0), [1] * x.rank * keeps)


def _with_position(name: str, g: Writer, *given: Any) -> list[Tensor]:
    return [_reduction(name)(g, *given), ATEN[f"arg{name}.default"](g, *given)]


for _name in ("max", "min"):
    defines(_name)(_of_all(_name))
    defines(f"a{_name}")(_reduction(_name))
    defines(f"arg{_name}")(functools.partial(_position, f"Arg{_name.title()}"))
    defines(f"{_name}.dim")(functools.partial(_with_position, _name))


@defines("var_mean.correction")
def _moments(g: Writer, dtype: str, x: Tensor, dims: Any, less: Any, keeps: bool) -> list[Tensor]:
    axes, x = _axes(x, dims), g.cast(x, dtype)
    centred = g.Sub(x, OPERATORS["mean"](g, x, axes, True))
    count = typed(g, product(g, [size(g, x, axis) for axis in axes]), dtype)
    total = OPERATORS["sum"](g, g.Mul(centred, centred), axes, keeps)
    spread = g.Div(total, g.Max(g.Sub(count, 1 if less is None else less), 0))
    return [spread, OPERATORS["mean"](g, x, axes, keeps)]


def _normalised(onnx: str, g: Writer, dtype: str, x: Tensor, dim: int, _: bool) -> Tensor:
    return getattr(g, onnx)(g.cast(x, dtype), axis=dim)


defines("var.correction")(lambda *given: _moments(*given)[0])


@defines("std_mean.correction")
def _deviation(g: Writer, _: str, x: Tensor, *given: Any) -> list[Tensor]:
    """Work in a wider type, as PyTorch does: a variance overflows long before its root."""
    spread, mean = _moments(g, "float32" if x.dtype == "float16" else "float64", x, *given)
    return [g.Sqrt(spread), mean]


defines("std.correction")(lambda *given: _deviation(*given)[0])
for _name, _own in {"_softmax": "Softmax", "_log_softmax": "LogSoftmax"}.items():
    defines(_name)(along_an_axis(functools.partial(_normalised, _own)))
