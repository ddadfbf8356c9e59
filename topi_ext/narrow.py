"""These scalar functions convert between float32 or a byte, and the bits of a narrower type."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.tirx import Expr, Select

from topi_ext import expr
from topi_ext.math import shared

_INFINITY, _FRACTION, _BIAS = 0x7F800000, 23, 127


def wider(dtype: str) -> str:
    """Return the plain type that holds all of a narrow one's values."""
    return "float32" if "float" in dtype else dtype.rstrip("24") + "8"


def _int(value: int) -> Expr:
    return tirx.const(value, "int32")


def _code(value: float, dtype: str) -> int:
    """Return the bits of a number as a type has it."""
    array = np.array(value, np.float32).astype(dtype)
    return int(array.view(f"u{array.itemsize}"))


def decode(bits: Expr, dtype: str) -> Expr:
    """Return the value of some bits, in the `wider` type."""
    x = bits.astype("int32")
    if "int" in dtype:
        half = 1 << (width := ml_dtypes.iinfo(dtype).bits) - 1
        x &= _int((1 << width) - 1)
        return (x if dtype.startswith("u") else (x ^ _int(half)) - half).astype(wider(dtype))
    if dtype == "bfloat16":
        return tirx.reinterpret("float32", bits.astype("uint32") << tirx.const(16, "uint32"))
    return shared(x, lambda x: _decode_float(x, dtype))


def widened(half: Expr) -> Expr:
    """Return a float16, or a bfloat16 as its bits, in float32."""
    return half.astype("float32") if expr.is_float(half) else decode(half, "bfloat16")


def before_widening(value: Expr) -> Expr | None:
    """Return what `widened` made a value of, or None if it is anything else."""
    casts = (x.value for x in expr.walk(value)[:4] if type(x) is tirx.Cast)
    half = next((x for x in casts if expr.dtype_of(x) in ("float16", "uint16")), None)
    return half if half is not None and tvm_ffi.structural_equal(widened(half), value) else None


def _decode_float(x: Expr, dtype: str) -> Expr:
    info, nan = ml_dtypes.finfo(dtype), tirx.const(np.nan, "float32")
    if dtype == "float8_e8m0fnu":  # a bare exponent, whose least power is subnormal in float32
        power = tirx.reinterpret("float32", tirx.Max(x << _int(_FRACTION), _int(1 << 22)))
        return Select(x < 0xFF, power, nan)
    sign = 1 << info.bits - 1
    size, shift = x & _int(sign - 1), _FRACTION - info.nmant
    normal = (size << _int(shift)) + ((_BIAS - 1 + info.minexp) << _FRACTION)
    small = size.astype("float32") * tirx.const(float(info.smallest_subnormal), "float32")
    value = Select(size < 1 << info.nmant, small, tirx.reinterpret("float32", normal))
    for special in range(_code(float(info.max), dtype) + 1, sign):
        number = float(np.array(special, np.uint8).view(dtype))
        value = Select(tirx.EQ(size, _int(special)), tirx.const(number, "float32"), value)
    value = shared(value, lambda y: Select((x & _int(sign)) > 0, _negated(y), y))
    return Select(tirx.EQ(x, _int(sign)), nan, value) if dtype.endswith("uz") else value


def _negated(x: Expr) -> Expr:
    return tirx.Mul(x, tirx.const(-1, "float32"))


def encode(value: Expr, dtype: str, *, saturate: bool = True, mode: str = "up") -> Expr:
    """Return the bits for a float32 or an int32, as an int32, by the rules of ONNX's Cast.

    An 8-bit float may `saturate` rather than overflow. Only a bare exponent has a rounding `mode`.
    """
    if "int" in dtype:
        return value & _int((1 << ml_dtypes.iinfo(dtype).bits) - 1)
    bits = tirx.reinterpret("int32", value)
    if dtype == "float8_e8m0fnu":
        return shared(bits & _int(0x7FFFFFFF), lambda x: _encode_power(x, saturate, mode))
    saturate = dtype.startswith("float4") or (saturate and dtype != "bfloat16")
    return shared(bits, lambda x: _encode_float(x, dtype, saturate))


def bfloat16(value: Expr) -> Expr:
    """Return the bits of the nearest bfloat16, in fewer steps than `encode`: a NaN has no sign."""

    def rounded(x: Expr) -> Expr:
        word, (one, half, shift, nan) = (
            tirx.reinterpret("uint32", x),
            (tirx.const(n, "uint32") for n in (1, 0x7FFF, 16, 0x7FC0)),
        )
        return Select(tirx.EQ(x, x), word + half + (word >> shift & one) >> shift, nan)

    return shared(value, rounded).astype("uint16")


def _encode_power(size: Expr, saturate: bool, mode: str) -> Expr:
    more = {"up": (1 << _FRACTION) - 1, "nearest": 1 << _FRACTION - 1, "down": 0}[mode]
    least, most = 1 << 22, 0xFE << _FRACTION
    code = tirx.Max((tirx.Min(size, _int(most)) + more) >> _int(_FRACTION), _int(0))
    code = Select(size <= least + (mode == "nearest") * ((1 << 21) - 1), _int(0), code)
    is_number = size <= _INFINITY if saturate else tirx.all(size >= least, size <= most)
    return Select(is_number, code, _int(0xFF))


def _encode_float(bits: Expr, dtype: str, saturate: bool) -> Expr:
    info = ml_dtypes.finfo(dtype)
    shift, largest = _int(_FRACTION - info.nmant), _code(float(info.max), dtype)
    sign = Select(bits < 0, _int(1 << info.bits - 1), _int(0))
    whole = bits & _int(0x7FFFFFFF)
    size = tirx.Min(whole, _int(_INFINITY))
    # Adding just under half a step, and the last bit that is kept, rounds a tie to even.
    code = (size + ((1 << _FRACTION - info.nmant - 1) - 1) + (size >> shift & _int(1))) >> shift
    if offset := _BIAS - 1 + info.minexp:
        steps = tirx.const(1 / float(info.smallest_subnormal), "float32")
        lowest = _int((offset + 1) << _FRACTION)
        small = tirx.nearbyint(tirx.reinterpret("float32", tirx.Min(size, lowest)) * steps)
        code = Select(size < lowest, small.astype("int32"), code - (offset << info.nmant))

    def signed(code: Expr) -> Expr:
        code = Select(code > largest, _int(largest if saturate else _code(np.inf, dtype)), code)
        has_sign = code > 0 if dtype.endswith("uz") else tirx.const(True)
        return Select(has_sign, code | sign, code)

    nan = _int(_code(np.nan, dtype))
    nan = nan if dtype.startswith("float4") else nan | sign
    return Select(whole > _INFINITY, nan, shared(code, signed))
