"""These are the formats that files store weights in. Each is read as the formulas of a Matrix."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import te, tirx
from tvm.tirx import Expr, Select

from topi_ext import expr, narrow, packed, transform
from topi_ext.expr import Index
from topi_ext.packed import RUN, Matrix, WeightType, integer
from topi_ext.sizes import Extent

Byte = Callable[[Index], Expr]
"""This reads the byte at an offset in a block, as an int32."""
Formula = Callable[[Byte, Expr], Expr]


class Format(NamedTuple):
    """This is one of GGUF's. The formulas take a position among a block's elements or scales."""

    elements: int
    size: int
    """A block has this many bytes."""
    type: WeightType
    code: Formula
    scale: Formula
    minimum: Formula | None = None

    def fits(self, stored: Sequence[Extent], shape: Sequence[int]) -> bool:
        """Return whether a tensor of the `stored` shape has the bytes of one of `shape`."""
        due = math.prod(shape) // self.elements * self.size
        return shape[-1] % self.elements == 0 and tuple(stored) == (due,)


def _field(value: Expr, start: Index, bits: int) -> Expr:
    return value >> integer(start) & integer((1 << bits) - 1)


def _half(byte: Byte, at: int) -> Expr:
    bits = (byte(at) + byte(at + 1) * 256).astype("uint16")
    return tirx.reinterpret("float16", bits).astype("float32")


def _times(scale: Expr, code: Expr) -> Expr:
    return tirx.Mul(scale, code.astype("float32"))


def _simple(bits: int, has_minimum: bool) -> Format:
    """A block of 32 has a scale, perhaps a minimum, perhaps each fifth bit, and then the codes."""
    fifths = 2 + 2 * has_minimum
    codes = fifths + 4 * (bits == 5)

    def code(byte: Byte, i: Expr) -> Expr:
        if bits == 8:
            return byte(codes + i) ^ integer(128)
        fifth = _field(byte(fifths + i // 8), i % 8, 1) * 16 if bits == 5 else 0
        return _field(byte(codes + i % 16), i // 16 * 4, 4) + fifth

    kind = WeightType(bits, zero=1 << bits - 1)
    form = Format(32, fifths + 4 * bits, kind, code, lambda byte, _: _half(byte, 0))
    kind = WeightType(bits, minima="float16")
    return form._replace(type=kind, minimum=lambda byte, _: _half(byte, 2)) if has_minimum else form


def _grouped(bits: int) -> Format:
    """A block of 256 has two scales, and for each 32 a factor and a minimum of 6 bits."""
    nibbles = 16 + 32 * (bits - 4)

    def code(byte: Byte, i: Expr) -> Expr:
        group, at = i // 32, i % 32
        fifth = _field(byte(16 + at), group, 1) * 16 if bits == 5 else 0
        return _field(byte(nibbles + group // 2 * 32 + at), group % 2 * 4, 4) + fifth

    def factor(side: int) -> Formula:
        def formula(byte: Byte, group: Expr) -> Expr:
            first = byte(4 + 4 * side + group % 4)
            later = _field(byte(12 + group % 4), 4 * side, 4) + _field(first, 6, 2) * 16
            six_bits = Select(group < 4, _field(first, 0, 6), later)
            return _times(_half(byte, 2 * side), six_bits * (1 - 2 * side))

        return formula

    return Format(
        256, nibbles + 128, WeightType(bits, minima="float16"), code, *map(factor, (0, 1))
    )


def _six_bits() -> Format:
    """A block of 256 has the low nibbles, the high pairs of bits, a factor for each 16, a scale."""

    def code(byte: Byte, i: Expr) -> Expr:
        half, within = i // 128, i % 128
        low = _field(byte(half * 64 + within % 64), within // 64 * 4, 4)
        return low + _field(byte(128 + half * 32 + within % 32), within // 32 * 2, 2) * 16

    def scale(byte: Byte, group: Expr) -> Expr:
        return _times(_half(byte, 208), packed.signed_byte(byte(192 + group), 0))

    return Format(256, 210, WeightType(6, block=16, zero=32), code, scale)


FORMATS = {
    "q4_0": _simple(4, False),
    "q4_1": _simple(4, True),
    "q5_0": _simple(5, False),
    "q5_1": _simple(5, True),
    "q8_0": _simple(8, False),
    "q4_k": _grouped(4),
    "q5_k": _grouped(5),
    "q6_k": _six_bits(),
}


def from_gguf(x: te.Tensor, form: Format, shape: tuple[int, int]) -> Matrix:
    """Return the matrix whose blocks lie end to end in a vector of bytes."""

    def read(formula: Formula, count: int) -> packed.Read:
        def element(row: Expr, at: Expr) -> Expr:
            start = (row * (shape[1] // form.elements) + at // count) * form.size
            return formula(lambda i: x(start + i).astype("int32"), at % count)

        return element

    scales = form.elements // form.type.block
    minimum = read(form.minimum, scales) if form.minimum else None
    return Matrix(
        form.type, shape, read(form.code, form.elements), read(form.scale, scales), minimum
    )


def dequantise(x: te.Tensor, form: Format, shape: Sequence[Extent]) -> te.Tensor:
    """Return the float32 tensor of a vector of GGUF's blocks."""
    matrix = from_gguf(x, form, (math.prod(shape[:-1]), shape[-1]))

    def element(*at: Expr) -> Expr:
        assert matrix.scale is not None
        row, block = transform.flat_index(at[:-1], shape[:-1]), at[-1] // form.type.block
        value = _times(matrix.scale(row, block), matrix.code(row, at[-1]) - form.type.zero)
        return tirx.Add(value, matrix.minimum(row, block)) if matrix.minimum else value

    return transform.compute(shape, element, "dequantised")


def from_nbits(
    kind: WeightType, shape: tuple[int, int], codes: te.Tensor, scales: te.Tensor, *zeros: te.Tensor
) -> Matrix:
    """Return the matrix of ONNX Runtime's MatMulNBits. Its tensors may have any shapes."""

    def read(x: te.Tensor, row: Expr, at: Expr) -> Expr:
        whole = transform.shape_of(x)
        return x(*expr.unravel(row * (math.prod(whole) // shape[0]) + at, whole))

    def field(x: te.Tensor, row: Expr, at: Expr) -> Expr:
        each = 8 // kind.bits
        return _field(read(x, row, at // each).astype("int32"), at % each * kind.bits, kind.bits)

    def minimum(*at: Expr) -> Expr:
        zero = (field if str(zeros[0].dtype.dtype) == "uint8" else read)(zeros[0], *at)
        return _times(tirx.Mul(scale(*at).astype("float32"), tirx.const(-1, "float32")), zero)

    code, scale = functools.partial(field, codes), functools.partial(read, scales)
    return Matrix(kind, shape, code, scale, minimum if zeros else None)


def from_floats(x: te.Tensor, kind: WeightType) -> Matrix:
    """Return a matrix of floats as it is. Those of bfloat16 are given as their bits."""

    def code(*at: Expr) -> Expr:
        return tirx.reinterpret("uint16" if kind.bits == 16 else "int32", x(*at)).astype("int32")

    outputs, inputs = transform.shape_of(x)
    return Matrix(kind, (outputs, inputs), code)


def _weight(x: te.Tensor, dtype: str, row: Expr, at: Expr) -> Expr:
    inputs = transform.shape_of(x)[1]
    value = x(row, transform.clamp(at, inputs) if inputs % RUN else at)
    return narrow.decode(value, dtype) if dtype == "bfloat16" else value.astype("float32")


def scales_for(x: te.Tensor, dtype: str, bits: int) -> te.Tensor:
    """Return the scales that give the largest weight of each run the code 0, as Q4_0's do."""
    (outputs, inputs), k = transform.shape_of(x), transform.reduce_axis(RUN)
    one, rest = (tirx.const(n, "uint32") for n in (1, 31))

    def peak(row: Expr, run: Expr) -> Expr:
        """With the sign as the last bit, the largest integer is the weight of largest size."""
        word = tirx.reinterpret("uint32", _weight(x, dtype, row, run * RUN + k.var))
        return te.max(word << one | word >> rest, k)

    def scale(word: Expr) -> Expr:
        weight = tirx.reinterpret("float32", word >> one | word << rest)
        return tirx.Mul(weight, tirx.const(-(2.0 ** (1 - bits)), "float32")).astype("float16")

    peaks = transform.compute((outputs, expr.ceil_div(inputs, RUN)), peak, "peaks")
    return transform.elementwise(scale, peaks)


def quantised(kind: WeightType, dtype: str, x: te.Tensor, scales: te.Tensor) -> Matrix:
    """Return a matrix of floats, each rounded to the nearest multiple of its run's scale."""

    def code(row: Expr, at: Expr) -> Expr:
        scale, one = scales(row, at // RUN).astype("float32"), tirx.const(1, "float32")
        inverse = tirx.Div(one, Select(packed.magnitude(scale) > 0, scale, one))
        nearest = packed.nearest(tirx.Mul(_weight(x, dtype, row, at), inverse))
        return tirx.max(tirx.min(nearest + kind.zero, 2 * kind.zero - 1), 0)

    outputs, inputs = transform.shape_of(x)
    return Matrix(kind, (outputs, inputs), code, scales)
