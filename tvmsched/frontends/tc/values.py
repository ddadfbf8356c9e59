"""This module has the typed arithmetic and the built-in functions of index notation."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx
from tvm.tirx import Expr, Select

from topi_ext import expr
from topi_ext.math import expm1, from_c, isnan, shared


@dataclass(frozen=True, eq=False)
class Value:
    expr: Expr
    is_weak: bool = False
    """Literals, sizes and indices are weak: they have 64 bits, but adopt the type of other data."""

    @property
    def dtype(self) -> str:
        return expr.dtype_of(self.expr)

    @property
    def is_float(self) -> bool:
        return expr.is_float(self.expr)

    @property
    def natural_type(self) -> str:
        """Return the dtype that this value is stored as."""
        if not self.is_weak:
            return self.dtype
        is_wide = abs(expr.constant(self.expr) or 0) >= 1 << 31
        return "float32" if self.is_float else "int64" if is_wide else "int32"

    def to(self, dtype: str) -> Expr:
        if dtype == self.dtype:
            return self.expr
        if dtype == "bool":
            return tirx.Not(tirx.EQ(self.expr, tirx.const(0, self.dtype)))
        if isinstance(self.expr, tirx.IntImm | tirx.FloatImm):
            with np.errstate(all="ignore"):
                return tirx.const(np.array(self.expr.value).astype(dtype).item(), dtype)
        return tirx.Cast(dtype, self.expr)


def weak(number: float) -> Value:
    return Value(tirx.const(number, "float64" if isinstance(number, float) else expr.INDEX), True)


CONSTANTS = {
    "true": Value(tirx.const(True)),
    "false": Value(tirx.const(False)),
    "INFINITY": weak(math.inf),
    "M_PI": weak(math.pi),
}


def alike(*values: Value, as_floats: bool = False) -> list[Value]:
    """Cast values to their common type, which is never bool. An integer takes any float's type."""
    strong = [x for x in values if not x.is_weak]
    if as_floats or any(x.is_float for x in values):
        floats = [x.dtype for x in strong if x.is_float]
        dtype = max(floats, default="float32" if strong else "float64")
    else:
        types = [x.dtype for x in strong if x.dtype != "bool"] or ["int32" if strong else "int64"]
        limits = np.iinfo(types[0])
        for x in (x for x in values if x.is_weak):
            number = expr.constant(x.expr)
            if number is None or not limits.min <= number <= limits.max:
                types.append(x.natural_type)
        common = np.result_type(*types)
        dtype = common.name if common.kind in "iu" else "uint64"
    return [Value(x.to(dtype), not strong) for x in values]


COMPARISONS = {"<": tirx.LT, "<=": tirx.LE, ">": tirx.GT, ">=": tirx.GE, "==": tirx.EQ}
COMPARISONS["!="] = tirx.NE
_ARITHMETIC: dict[str, tuple[Any, Callable[[Any, Any], Any]]] = {
    "+": (tirx.Add, operator.add),
    "-": (tirx.Sub, operator.sub),
    "*": (tirx.Mul, operator.mul),
    "/": (tirx.Div, operator.truediv),
}


def arithmetic(sign: str, a: Value, b: Value) -> Value:
    """Apply an arithmetic operator, other than the division of integers.

    The node is built directly, since TVM's own operators would fold `x * 0` to 0.
    """
    a, b = alike(a, b)
    if sign == "%":
        return Value(tirx.fmod(a.expr, b.expr), a.is_weak)
    node, function = _ARITHMETIC[sign]
    if a.is_weak and all(isinstance(x.expr, tirx.IntImm | tirx.FloatImm) for x in (a, b)):
        with np.errstate(all="ignore"):
            return weak(function(*(np.array(x.expr.value, a.dtype) for x in (a, b))).item())
    return Value(node(a.expr, b.expr), a.is_weak)


def _ignoring_nan(pick: Any) -> Callable[[Expr, Expr], Expr]:
    """Return C's `fmax` or `fmin`, given the comparison that picks the result."""

    def choose(a: Expr, b: Expr) -> Expr:
        for x, bound in ((a, b), (b, a)):
            if isinstance(bound, tirx.FloatImm) and not math.isnan(bound.value):
                return Select(pick(x, bound), x, bound)
        return Select(tirx.Or(pick(a, b), isnan(b)), a, b)

    return lambda a, b: _shared(choose, a, b)


def _shared(use: Callable[..., Expr], *values: Expr) -> Expr:
    if not values:
        return use()
    return shared(values[0], lambda x: _shared(functools.partial(use, x), *values[1:]))


def _like(x: Expr, number: float) -> Expr:
    return tirx.const(number, expr.dtype_of(x))


def _round(x: Expr) -> Expr:
    """Round to the nearest whole number, with halves going away from zero."""
    whole = tirx.trunc(x)
    step = Select(x < _like(x, 0), _like(x, -1), _like(x, 1))
    return Select(tirx.abs(tirx.Sub(x, whole)) >= _like(x, 0.5), tirx.Add(whole, step), whole)


def _with_sign(size: Expr, x: Expr) -> Expr:
    bits = tirx.reinterpret(expr.dtype_of(x).replace("float", "int"), x)
    return Select(bits < 0, tirx.Mul(tirx.abs(size), _like(x, -1)), tirx.abs(size))


_OF_ONE = """
    acos acosh asin asinh atan atanh ceil cos cosh erf exp exp10 exp2 floor log log10 log1p log2
    rsqrt sigmoid sin sinh sqrt tan tanh trunc
"""
_FUNCTIONS: dict[str, tuple[int, Callable[..., Expr]]] = {
    **{name: (1, getattr(tirx, name)) for name in _OF_ONE.split()},
    **{name: (2, getattr(tirx, name)) for name in ("atan2", "fmod", "hypot")},
    **{name: (1, functools.partial(from_c, name)) for name in ("erfc", "lgamma", "tgamma")},
    **dict.fromkeys(("nearbyint", "rint"), (1, tirx.nearbyint)),
    "cbrt": (
        1,
        lambda x: shared(x, lambda x: _with_sign(tirx.power(tirx.abs(x), _like(x, 1 / 3)), x)),
    ),
    "copysign": (2, lambda a, b: _shared(_with_sign, a, b)),
    "expm1": (1, expm1),
    "fabs": (1, tirx.abs),
    "fdim": (2, lambda a, b: tirx.Max(tirx.Sub(a, b), _like(a, 0))),
    "fma": (3, lambda a, b, c: tirx.Add(tirx.Mul(a, b), c)),
    "fmax": (2, _ignoring_nan(tirx.GT)),
    "fmin": (2, _ignoring_nan(tirx.LT)),
    "isinf": (1, lambda x: tirx.EQ(tirx.abs(x), _like(x, math.inf))),
    "isnan": (1, isnan),
    "pow": (2, tirx.power),
    "round": (1, lambda x: shared(x, _round)),
}
_OF_ANY_TYPE: dict[str, tuple[int, Callable[..., Expr]]] = {
    "abs": (1, tirx.abs),
    "max": (2, tirx.max),
    "min": (2, tirx.min),
}
NAMES = (*_FUNCTIONS, *_OF_ANY_TYPE)


def function(name: str) -> tuple[int, Callable[[Sequence[Value]], Value]] | None:
    """Return how many arguments a built-in function takes, and a way to call it; or else None.

    C's names for floats, such as `expf`, stand for the same functions.
    """
    name = name if name in NAMES else name.removesuffix("f")
    if name not in NAMES:
        return None
    count, apply = _OF_ANY_TYPE.get(name) or _FUNCTIONS[name]

    def call(arguments: Sequence[Value]) -> Value:
        given = alike(*arguments, as_floats=name in _FUNCTIONS)
        result = apply(*(x.expr for x in given))
        return Value(result, given[0].is_weak and expr.dtype_of(result) != "bool")

    return count, call
