"""These are GGUF's block-quantised formats. Each is a formula for one element of a block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import te, tirx
from tvm.tirx import Expr, Select

from topi_ext import transform
from topi_ext.expr import Index
from topi_ext.sizes import Extent

Byte = Callable[[Index], Expr]
"""This reads the byte at an offset in a block, as an int32."""


class Format(NamedTuple):
    elements: int
    size: int
    """A block has this many bytes."""
    decode: Callable[[Byte, Expr], Expr]


def _field(value: Expr, start: Index, bits: int) -> Expr:
    return value >> transform.size(start).astype("int32") & tirx.const((1 << bits) - 1, "int32")


def _half(byte: Byte, at: int) -> Expr:
    bits = (byte(at) + byte(at + 1) * 256).astype("uint16")
    return tirx.reinterpret("float16", bits).astype("float32")


def _signed(value: Expr) -> Expr:
    return (value ^ tirx.const(128, "int32")) - 128


def _times(scale: Expr, code: Expr) -> Expr:
    return tirx.Mul(scale, code.astype("float32"))


def _simple(bits: int, has_minimum: bool) -> Format:
    """A block of 32 has a scale, perhaps a minimum, perhaps each fifth bit, and then nibbles."""
    fifths = 2 + 2 * has_minimum
    nibbles = fifths + 4 * (bits - 4)

    def decode(byte: Byte, i: Expr) -> Expr:
        code = _field(byte(nibbles + i % 16), i // 16 * 4, 4)
        code += _field(byte(fifths + i // 8), i % 8, 1) * 16 if bits == 5 else 0
        if has_minimum:
            return tirx.Add(_times(_half(byte, 0), code), _half(byte, 2))
        return _times(_half(byte, 0), code - (1 << bits - 1))

    return Format(32, nibbles + 16, decode)


def _grouped(bits: int) -> Format:
    """A block of 256 has two scales, and for each 32 a factor and a minimum of 6 bits."""
    nibbles = 16 + 32 * (bits - 4)

    def decode(byte: Byte, i: Expr) -> Expr:
        group, at = i // 32, i % 32

        def six_bits(side: int) -> Expr:
            first = byte(4 + 4 * side + group % 4)
            later = _field(byte(12 + group % 4), 4 * side, 4) + _field(first, 6, 2) * 16
            return Select(group < 4, _field(first, 0, 6), later)

        code = _field(byte(nibbles + group // 2 * 32 + at), group % 2 * 4, 4)
        code += _field(byte(16 + at), group, 1) * 16 if bits == 5 else 0
        scale, minimum = (_times(_half(byte, 2 * side), six_bits(side)) for side in range(2))
        return tirx.Sub(_times(scale, code), minimum)

    return Format(256, nibbles + 128, decode)


def _six_bits(byte: Byte, i: Expr) -> Expr:
    """A block of 256 has the low nibbles, the high pairs of bits, a factor for each 16, a scale."""
    half, within = i // 128, i % 128
    low = _field(byte(half * 64 + within % 64), within // 64 * 4, 4)
    high = _field(byte(128 + half * 32 + within % 32), within // 32 * 2, 2)
    return _times(_times(_half(byte, 208), _signed(byte(192 + i // 16))), low + high * 16 - 32)


FORMATS = {
    "q4_0": _simple(4, False),
    "q4_1": _simple(4, True),
    "q5_0": _simple(5, False),
    "q5_1": _simple(5, True),
    "q8_0": Format(32, 34, lambda byte, i: _times(_half(byte, 0), _signed(byte(2 + i)))),
    "q4_k": _grouped(4),
    "q5_k": _grouped(5),
    "q6_k": Format(256, 210, _six_bits),
}


def dequantise(x: te.Tensor, form: Format, shape: Sequence[Extent]) -> te.Tensor:
    """Return the float32 tensor whose blocks lie end to end in a vector of bytes."""

    def element(*at: Expr) -> Expr:
        flat = transform.flat_index(at, shape)
        start = flat // form.elements * form.size
        return form.decode(lambda i: x(start + i).astype("int32"), flat % form.elements)

    return transform.compute(shape, element, "dequantised")
