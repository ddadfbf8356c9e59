"""These special functions take and give float64, and are formulas with no loop.

Where a function has no handy series, it is a polynomial that interpolates SciPy's values, in a
variable that makes it smooth. The polynomials are fitted when they are first used.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import tirx
from tvm.tirx import Expr, Select

from topi_ext.math import from_c, shared

Target = Callable[[Any, np.ndarray], np.ndarray]
"""A target takes `scipy.special` and some points, and returns the values to interpolate."""

_DEGREE = 26
# These are the Bernoulli numbers B2, B4 and so on, for the tails of series after _TERMS terms.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_TERMS = 12


def _c(value: float) -> Expr:
    return tirx.FloatImm("float64", float(value))


def _horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    def total(x: Expr) -> Expr:
        return functools.reduce(lambda a, b: a * x + b, map(_c, reversed(coefficients)))

    return shared(x, total)


def _fitted(target: Target, low: float, high: float) -> Callable[[Expr], Expr]:
    """Return a function that matches `target` from `low` to `high`."""
    middle, radius = (high + low) / 2, (high - low) / 2

    @functools.cache
    def coefficients() -> list[float]:
        from scipy import special  # slow to import, and seldom needed

        chebyshev: Any = np.polynomial.chebyshev
        series = chebyshev.chebinterpolate(lambda t: target(special, middle + radius * t), _DEGREE)
        return list(chebyshev.cheb2poly(series))

    return lambda x: _horner((x - _c(middle)) / _c(radius), coefficients())


def copysign(magnitude: Expr, sign: Expr) -> Expr:
    dtype = str(sign.ty.dtype)
    bits, top = dtype.replace("float", "int"), 8 * np.dtype(dtype).itemsize - 1
    own = tirx.reinterpret(bits, magnitude) & tirx.IntImm(bits, (1 << top) - 1)
    is_set = tirx.reinterpret(bits, sign) >> tirx.IntImm(bits, top)
    return tirx.reinterpret(dtype, own | (is_set << tirx.IntImm(bits, top)))


_I0_NEAR = _fitted(lambda s, x: s.i0e(x), 0, 8)
_I1_NEAR = _fitted(lambda s, x: s.i1e(x) / x, 0, 8)
_I0_FAR = _fitted(lambda s, t: s.i0e(1 / t) / np.sqrt(t), 0, 1 / 8)
_I1_FAR = _fitted(lambda s, t: s.i1e(1 / t) / np.sqrt(t), 0, 1 / 8)
_K0_NEAR = _fitted(lambda s, x: s.k0(x) + np.log(x / 2) * s.i0(x), 0, 2)
_K1_NEAR = _fitted(lambda s, x: x * (s.k1(x) - np.log(x / 2) * s.i1(x)), 0, 2)
_K0_FAR = _fitted(lambda s, t: s.k0e(1 / t) / np.sqrt(t), 0, 1 / 2)
_K1_FAR = _fitted(lambda s, t: s.k1e(1 / t) / np.sqrt(t), 0, 1 / 2)
_ERFCX = _fitted(lambda s, t: s.erfcx(4 / t - 4) / t, 0, 1)
_ERFINV = _fitted(lambda s, t: s.erfinv(np.sqrt(t)) / np.sqrt(t), 0, 1 / 4)
_TAIL = _fitted(lambda s, t: -s.ndtri_exp(-np.exp(2 * t) / 2) / np.exp(t), 0.5, 3.66)


def _far(fit: Callable[[Expr], Expr], x: Expr) -> Expr:
    return fit(_c(1) / x) / tirx.sqrt(x)


def i0e(x: Expr) -> Expr:
    return shared(tirx.abs(x), lambda a: Select(a <= 8, _I0_NEAR(a), _far(_I0_FAR, a)))


def i1e(x: Expr) -> Expr:
    size = shared(tirx.abs(x), lambda a: Select(a <= 8, _I1_NEAR(a) * a, _far(_I1_FAR, a)))
    return copysign(size, x)


def i0(x: Expr) -> Expr:
    return Select(tirx.EQ(x, _c(0)), _c(1), i0e(x) * tirx.exp(tirx.abs(x)))


def i1(x: Expr) -> Expr:
    return i1e(x) * tirx.exp(tirx.abs(x))


def _bessel_k(order: int, x: Expr, *, is_scaled: bool) -> Expr:
    """Return the modified Bessel function of the second kind, times e**x if it `is_scaled`."""
    log, far = tirx.log(x / 2), _far(_K1_FAR if order else _K0_FAR, x)
    own = tirx.exp(x) * (_I1_NEAR(x) * x if order else _I0_NEAR(x)) * log
    near = _K1_NEAR(x) / x + own if order else _K0_NEAR(x) - own
    near, far = (near * tirx.exp(x), far) if is_scaled else (near, far * tirx.exp(-x))
    return Select(tirx.EQ(x, _c(0)), _c(math.inf), Select(x <= 2, near, far))


def erfcx(x: Expr) -> Expr:
    value = shared(_c(4) / (tirx.abs(x) + 4), lambda t: _ERFCX(t) * t)
    return shared(value, lambda y: Select(x < 0, tirx.exp(x * x) * 2 - y, y))


def _deviate(centred: Expr, tail: Expr) -> Expr:
    """Return the normal deviate of a probability p, given 2p - 1 and the less of p and 1 - p."""
    far = shared(tirx.sqrt(tirx.log(tail) * -2), lambda r: _TAIL(tirx.log(r)) * r)
    far = copysign(Select(tirx.EQ(tail, _c(0)), _c(math.inf), far), centred)
    return Select(tail >= 0.25, _ERFINV(centred * centred) * centred * _c(math.sqrt(2)), far)


def ndtri(p: Expr) -> Expr:
    return _deviate(p * 2 - 1, Select(p < 0.5, p, _c(1) - p))


def erfinv(x: Expr) -> Expr:
    return _deviate(x, (_c(1) - tirx.abs(x)) / 2) / _c(math.sqrt(2))


def _is_whole(x: Expr) -> Expr:
    return tirx.EQ(x, tirx.floor(x))


def digamma(x: Expr) -> Expr:
    def positive(y: Expr) -> Expr:
        first = functools.reduce(tirx.Add, (_c(1) / (y + k) for k in range(_TERMS)))
        terms = [0.0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
        far = y + _TERMS
        return tirx.log(far) - _c(0.5) / far - _horner(_c(1) / (far * far), terms) - first

    mirrored = _c(math.pi) / tirx.tan((x - tirx.nearbyint(x)) * _c(math.pi))
    less = Select(x < 0, Select(_is_whole(x), _c(math.nan), mirrored), _c(0))
    value = shared(Select(x < 0, _c(1) - x, x), positive) - less
    return Select(tirx.EQ(x, _c(0)), _c(-1) / x, value)


def zeta(s: Expr, q: Expr) -> Expr:
    """Return Hurwitz's zeta function, the sum of (q + k)**-s, by Euler and Maclaurin's formula."""

    def positive(q: Expr) -> Expr:
        first = functools.reduce(tirx.Add, (tirx.power(q + k, -s) for k in range(_TERMS)))

        def tail(far: Expr) -> Expr:
            terms = _c(0)
            for k, b in reversed(list(enumerate(_BERNOULLI, 1))):
                later = terms * (s + (2 * k - 1)) * (s + 2 * k) / (far * far)
                terms = later + _c(b / math.factorial(2 * k))
            rest = far / (s - 1) + _c(0.5) + terms * s / far
            return shared(tirx.power(far, -s), lambda p: Select(p > 0, p * rest, p))

        return first + shared(q + _TERMS, tail)

    # The terms whose base is negative are the start of another such sum.
    part = q - tirx.floor(q)
    below = shared(_c(1) - part, positive) - shared(_c(1) - q, positive)
    below = Select(_is_whole(s), Select(_is_whole(s / 2), below, -below), _c(math.nan))
    value = shared(Select(q < 0, part, q), positive) + Select(q < 0, below, _c(0))
    is_pole = tirx.any(tirx.EQ(s, _c(1)), tirx.all(q <= 0, _is_whole(q)))
    return Select(s < 1, _c(math.nan), Select(is_pole, _c(math.inf), value))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{x.__name__: x for x in (digamma, erfcx, erfinv, i0, i0e, i1, i1e, ndtri)},
    **{x: functools.partial(from_c, x) for x in "erfc j0 j1 lgamma logb y0 y1".split()},
    **{f"k{n}": functools.partial(_bessel_k, n, is_scaled=False) for n in (0, 1)},
    **{f"k{n}e": functools.partial(_bessel_k, n, is_scaled=True) for n in (0, 1)},
    "zeta": zeta,
}
