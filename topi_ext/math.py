"""These scalar maths functions vectorise, and keep NaN and infinity.

Nodes are built with TVM's constructors, not its operators, which fold `x * 0` to 0. For the same
reason these expressions must never reach TVM's simplifier: it cancels `(x + c) - c` and takes
`x == x` to be true.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.tirx import Add, Div, Expr, Max, Min, Mul, Select, Sub


def shared(value: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """Return `use(value)`, with the value computed once."""
    if isinstance(value, tirx.Var | tirx.FloatImm | tirx.IntImm):
        return use(value)
    name = tirx.Var("t", value.ty)
    return tirx.Let(name, value, use(name))


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """Return `a * b + c` in one instruction, and so with one rounding, where there is one."""
    return tirx.call_intrin(str(a.ty.dtype), "tirx.fma", a, b, c)


def isnan(x: Expr) -> Expr:
    # TVM's own isnan makes the vectoriser give up on the whole statement.
    return shared(x, lambda x: tirx.Not(tirx.EQ(x, x)))


def extremum(pick: type[Max] | type[Min], a: Expr, b: Expr) -> Expr:
    """Return NumPy's `maximum` or `minimum`, which is NaN if either operand is."""
    beats = tirx.GT if pick is Max else tirx.LT
    return shared(a, lambda a: shared(b, lambda b: Select(tirx.Or(beats(a, b), isnan(a)), a, b)))


def native_extremum(pick: type[Max] | type[Min], a: Expr, b: Expr) -> Expr:
    """Return `extremum` in fewer instructions, for LLVM, where NaN makes Max and Min pick `b`."""
    for bound, x in ((a, b), (b, a)):
        if isinstance(bound, tirx.FloatImm) and bound.value == bound.value:
            return pick(bound, x)
    # All bits set is a NaN, and choosing it takes an OR where any other takes a blend.
    dtype = str(a.ty.dtype)
    nan = tirx.reinterpret(dtype, tirx.IntImm(dtype.replace("float", "int"), -1))
    return shared(a, lambda a: Select(isnan(a), nan, pick(a, b)))


def expm1(x: Expr) -> Expr:
    """Return e**x - 1. Near 0, it takes a ratio in which the exponential's error cancels."""
    one = tirx.const(1, str(x.ty.dtype))

    def exact(x: Expr, u: Expr) -> Expr:
        near = Select(tirx.EQ(u, one), x, (u - one) * (x / tirx.log(u)))
        return Select(tirx.abs(x) < one, near, u - one)

    return shared(x, lambda x: shared(tirx.exp(x), lambda u: exact(x, u)))


def from_c(name: str, x: Expr) -> Expr:
    """Call a C function that TVM lacks, in double precision, where every target has one name."""
    return tirx.call_pure_extern("float64", name, x.astype("float64")).astype(str(x.ty.dtype))


def _float(value: float) -> Expr:
    return tirx.FloatImm("float32", value)


def _int(value: int) -> Expr:
    return tirx.IntImm("int32", value)


def _clamp(x: Expr, limit: float) -> Expr:
    return Min(_float(limit), Max(_float(-limit), x))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = _float(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = Add(Mul(result, x), _float(coefficient))
    return result


# Minimax fits of relative error, lowest power first.
_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.008368736, 0.001381456)
_LOG = (-0.5, 0.3333391, -0.25001338, 0.19963063, -0.16577584, 0.1491477, -0.14267494, 0.08700435)
_ERF = (
    (1.1283791, 0.18966785, 0.05266822, 0.0037383912, 0.00028506338, 2.0664672e-06),
    (1.0, 0.5014216, 0.11381939, 0.014914367, 0.0011573874, 3.827002e-05),
)
_TANH = (
    (1.0, 0.13381025, 0.0034955875, 2.0609072e-05, 1.335465e-08),
    (1.0, 0.46714342, 0.02587698, 0.0003285634, 7.776553e-07),
)

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444e-4  # n * high is exact
_LOG2_HIGH, _LOG2_LOW = 0.301025390625, 4.6050390e-6  # the same for log10(2)
_BIAS, _ROOT_HALF_BITS = 127, 0x3F3504F3


def _reduced(x: Expr, bias: int, scale: Callable[[Expr, Expr], Expr]) -> Expr:
    """Return e**x as 2**n * e**r with |r| <= ln(2) / 2.

    `scale` gets e**r, and an integer with `n + bias` in its low bits.
    """

    def from_rounded(x: Expr, rounded: Expr) -> Expr:
        n = Sub(rounded, _float(ROUNDER + bias))
        r = Add(Mul(n, _float(-_LN2_LOW)), Add(Mul(n, _float(-_LN2_HIGH)), x))
        return scale(shared(r, lambda r: _polynomial(r, _EXP)), tirx.reinterpret("int32", rounded))

    def in_range(x: Expr) -> Expr:
        rounded = Add(Mul(x, _float(1.442695041)), _float(ROUNDER + bias))
        return shared(rounded, lambda rounded: from_rounded(x, rounded))

    return shared(x, in_range)


def _times(value: Expr, bits: Expr) -> Expr:
    return Mul(value, tirx.reinterpret("float32", bits))


def exp(x: Expr) -> Expr:
    """Return e**x in float32."""

    def scale(value: Expr, n: Expr) -> Expr:
        # Two factors, so that overflow and gradual underflow come out as IEEE says.
        whole, half = (n.astype("uint32") << tirx.const(by, "uint32") for by in (23, 22))
        half &= tirx.const(255 << 23, "uint32")
        return _times(_times(value, half), Sub(whole, half))

    def anywhere(x: Expr) -> Expr:
        # Masked scores land here; underflowing on each would be slow on Intel.
        vanishes = tirx.LT(x, _float(-104.0))
        safe = Select(vanishes, _float(0.0), Min(_float(89.0), x))
        return Select(vanishes, _float(0.0), _reduced(safe, 2 * _BIAS, scale))

    return shared(x, anywhere)


def normal_exp(x: Expr) -> Expr:
    """Return `exp` in fewer steps, for `x` up to 89, with 0 under 1e-38 and infinity over 2e38."""
    return _reduced(Max(_float(-88.0), x), _BIAS, lambda value, n: _times(value, n << _int(23)))


def log(x: Expr) -> Expr:
    """Return the float32 logarithm as n * ln(2) + log(1 + f)."""

    def near_one(f: Expr, n: Expr) -> Expr:
        small = Add(Mul(Mul(f, f), _polynomial(f, _LOG)), Mul(n, _float(_LN2_LOW)))
        return Add(Mul(n, _float(_LN2_HIGH)), Add(small, f))

    return _logarithm(x, near_one)


def log2(x: Expr) -> Expr:
    """Return the float32 logarithm to base 2, which is exact at the powers of 2."""
    return _logarithm(x, lambda f, n: Add(n, _scaled_log1p(f, 1 / math.log(2))))


def log10(x: Expr) -> Expr:
    """Return the float32 logarithm to base 10, which is exact at the powers of 10."""

    def near_one(f: Expr, n: Expr) -> Expr:
        small = Add(_scaled_log1p(f, 1 / math.log(10)), Mul(n, _float(_LOG2_LOW)))
        return Add(Mul(n, _float(_LOG2_HIGH)), small)

    return _logarithm(x, near_one)


def _scaled_log1p(f: Expr, factor: float) -> Expr:
    return Mul(Add(Mul(Mul(f, f), _polynomial(f, _LOG)), f), _float(factor))


def _logarithm(x: Expr, near_one: Callable[[Expr, Expr], Expr]) -> Expr:
    """Return `near_one(f, n)`, where x = (1 + f) * 2**n and 1 + f is within sqrt(2) times of 1."""

    def from_bits(bits: Expr, scaled_by: Expr) -> Expr:
        f = tirx.reinterpret("float32", (bits & _int((1 << 23) - 1)) + _int(_ROOT_HALF_BITS))
        n = Sub((bits >> _int(23)).astype("float32"), scaled_by)
        return shared(Sub(f, _float(1.0)), lambda f: shared(n, lambda n: near_one(f, n)))

    def anywhere(x: Expr) -> Expr:
        is_tiny = tirx.LT(x, _float(2.0**-126))
        normal = tirx.abs(Select(is_tiny, Mul(x, _float(2.0**24)), x))
        bits = Sub(tirx.reinterpret("int32", normal), _int(_ROOT_HALF_BITS))
        value = shared(bits, lambda bits: from_bits(bits, Select(is_tiny, _float(24), _float(0))))
        edge = Select(tirx.EQ(x, _float(0.0)), _float(-math.inf), _float(math.nan))
        return Select(tirx.GT(x, _float(0.0)), Select(tirx.LT(x, _float(math.inf)), value, x), edge)

    return shared(x, anywhere)


def log1p(x: Expr) -> Expr:
    """Return log(1 + x), less what rounding 1 + x adds to it."""

    def corrected(x: Expr, u: Expr) -> Expr:
        excess = Div(Sub(Sub(u, _float(1.0)), x), u)
        return Sub(log(u), Select(tirx.LT(tirx.abs(x), _float(1.0)), excess, _float(0.0)))

    return shared(x, lambda x: shared(Add(x, _float(1.0)), lambda u: corrected(x, u)))


def _saturating(x: Expr, limit: float, fit: tuple[Sequence[float], Sequence[float]]) -> Expr:
    """Return an odd rational fit, which passes 1 just before `limit` and so ends at exactly 1."""

    def ratio(x: Expr, square: Expr) -> Expr:
        return Div(Mul(x, _polynomial(square, fit[0])), _polynomial(square, fit[1]))

    return _clamp(shared(_clamp(x, limit), lambda x: shared(Mul(x, x), lambda s: ratio(x, s))), 1)


def erf(x: Expr) -> Expr:
    return _saturating(x, 4.3, _ERF)


def tanh(x: Expr) -> Expr:
    return _saturating(x, 10.0, _TANH)


def sigmoid(x: Expr) -> Expr:
    return Div(_float(1.0), Add(_float(1.0), normal_exp(Min(_float(89.0), Mul(x, _float(-1.0))))))


def small_power(x: Expr, exponent: Expr, rounded: Callable[[Expr], Expr]) -> Expr | None:
    """Return a square or a cube as a product that is then `rounded`, or None for another power."""
    if type(exponent) is not tirx.FloatImm or exponent.value not in (2, 3):
        return None
    return shared(x, lambda y: rounded(functools.reduce(tirx.Mul, [y] * int(exponent.value))))
