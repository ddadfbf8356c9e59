"""This module defines ATen's special functions, and those that take a float apart."""

from __future__ import annotations

import functools
import math
from typing import Any

from tvmsched.frontends.ops.table import Tensor, Writer
from tvmsched.frontends.pytorch.table import defines, mapped, require, typed

_ANYWHERE = {name: name for name in "atan2 copysign.Tensor copysign.Scalar exp2 hypot".split()}
# These work in float64, at which most GPUs are slow, or call the C library.
_ON_CPUS = {name: name for name in "digamma erfc erfinv i0 lgamma".split()}
_ON_CPUS |= {f"special_{name}": name for name in "erfcx i0e i1 i1e ndtri zeta".split()}
_ON_CPUS |= {f"special_zeta.{name}_scalar": "zeta" for name in ("self", "other")}
_ON_CPUS |= {f"special_bessel_{name}": name for name in ("j0", "j1", "y0", "y1")}
_ON_CPUS |= {f"special_modified_bessel_{name}": name for name in ("i0", "i1", "k0", "k1")}
_ON_CPUS |= {f"special_scaled_modified_bessel_{name}": f"{name}e" for name in ("k0", "k1")}
_POLYNOMIALS = (
    "chebyshev_t chebyshev_u chebyshev_v chebyshev_w hermite_h hermite_he laguerre_l legendre_p"
)


def _maths(function: str, g: Writer, *given: Tensor) -> Tensor:
    return g.Maths(*given, function=function)


for _name, _own in (_ANYWHERE | _ON_CPUS).items():
    _definition = mapped(functools.partial(_maths, _own.partition(".")[0]))
    defines(_name, cpu_only=_name in _ON_CPUS)(_definition)


@defines("nextafter", cpu_only=True)
@mapped
def _next_after(g: Writer, x: Tensor, towards: Tensor) -> Tensor:
    require(x.dtype != "float16", "float16")
    return _maths("nextafter", g, x, towards)


@defines("signbit")
def _sign_bit(g: Writer, _: str, x: Tensor) -> Tensor:
    x = x if x.dtype.startswith("float") else g.cast(x, "float32")
    return g.Less(_maths("copysign", g, g.scalar(1, x.dtype), x), 0)


@defines("angle")
@mapped
def _angle(g: Writer, x: Tensor) -> Tensor:
    return g.Where(g.Less(x, 0), math.pi, g.Where(g.Equal(x, x), 0, x))


def _times_power_of_two(g: Writer, x: Tensor, exponent: Tensor) -> Tensor:
    """Scale float64s exactly, in three steps so that no factor overflows before the result does."""
    exponent = g.Clip(exponent, -2200, 2200)
    third = _maths("exp2", g, whole := g.Floor(g.Div(exponent, 3)))
    rest = _maths("exp2", g, g.Sub(exponent, g.Mul(whole, 2)))
    return g.Mul(g.Mul(g.Mul(x, third), third), rest)


@defines("ldexp.Tensor", cpu_only=True)
def _ldexp(g: Writer, dtype: str, x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.dtype.startswith("float") or not x.dtype.startswith("float"):
        return g.Mul(g.cast(x, dtype), _maths("exp2", g, g.cast(exponent, dtype)))
    return _times_power_of_two(g, g.cast(x, "float64"), g.cast(exponent, "float64"))


@defines("frexp.Tensor", cpu_only=True)
def _frexp(g: Writer, _: str, x: Tensor) -> list[Tensor]:
    exponent = g.Add(_maths("logb", g, x := g.cast(x, "float64")), 1)
    exponent = g.Where(g.Less(g.Abs(exponent), math.inf), exponent, 0)
    return [_times_power_of_two(g, x, g.Neg(exponent)), exponent]


@defines("polygamma", cpu_only=True)
def _polygamma(g: Writer, _: str, order: int, x: Tensor) -> Tensor:
    x = g.cast(x, "float64")
    if order == 0:
        return _maths("digamma", g, x)
    total = _maths("zeta", g, g.scalar(order + 1, "float64"), x)
    return g.Mul(total, (-1.0) ** (order + 1) * math.factorial(order))


@defines("special_spherical_bessel_j0")
@mapped
def _spherical_bessel(g: Writer, x: Tensor) -> Tensor:
    return g.Where(g.IsInf(x), 0, g.Where(g.Equal(x, 0), 1, g.Div(g.Sin(x), x)))


def _polynomial(function: str, is_shifted: bool, g: Writer, dtype: str, x: Any, n: Any) -> Tensor:
    x, n = typed(g, x, dtype), typed(g, n, dtype)
    degree = g.cast(g.Where(g.Less(g.Abs(n), 2.0**63), n, -1), "int64")
    return g.Recurrence(g.Sub(g.Add(x, x), 1) if is_shifted else x, degree, function=function)


for _own in _POLYNOMIALS.split():
    for _prefix in ("", "shifted_") if "chebyshev" in _own else ("",):
        _name = f"special_{_prefix}{_own.replace('_', '_polynomial_')}"
        defines(f"{_name} {_name}.x_scalar {_name}.n_scalar", cpu_only=True)(
            functools.partial(_polynomial, _own, bool(_prefix))
        )
