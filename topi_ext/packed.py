"""A packed matrix holds block-quantised or half-precision weights as every device reads them.

It is cut into panels of 32 outputs and runs of 32 inputs. For each panel and run, a plane of `n`
bits has `n` words for each output, with the outputs side by side. Shifting and masking a word gives
a step: the codes of four neighbouring inputs, a byte each, as dot-product instructions take them.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass

from tvm import te, tirx
from tvm.tirx import Add, Expr, Mul, Select

from topi_ext import expr, narrow, primitives, transform
from topi_ext.expr import Index, ceil_div
from topi_ext.math import ROUNDER, shared
from topi_ext.sizes import Extent

PANEL, RUN, STEPS = 32, 32, 8
MATMUL, ROUNDING = "packed_matmul", "rounded_runs"
SCALE, OFFSETS = STEPS, STEPS + 1
"""A rounded run of activations has a word for each step, its scale, and its `offset`s."""

Read = Callable[..., Expr]
_PLANES = {5: (4, 1), 6: (4, 2)}
_LEAST_PEAK = 1e-30


def integer(value: Index) -> Expr:
    return tirx.const(value, "int32") if isinstance(value, int) else value.astype("int32")


def _float(value: float) -> Expr:
    return tirx.const(value, "float32")


@dataclass(frozen=True)
class WeightType:
    """A weight is `scale * (code - zero) + minimum`, or with no scales the code is its bits."""

    bits: int
    floats: str = "float16"
    """This is the type of the scales, or else of the weights themselves."""
    block: int = RUN
    """So many inputs share a scale and a minimum. With 0 there are none."""
    zero: int = 0
    minima: str = ""
    """This is their type, if there are any. `zero` is then 0."""

    @property
    def planes(self) -> tuple[int, ...]:
        return _PLANES.get(self.bits, (self.bits,))

    @property
    def parts(self) -> int:
        """Return how many blocks a run meets."""
        return ceil_div(RUN, self.block or RUN)

    @property
    def roles(self) -> list[str]:
        """Return the names of the tensors that hold a matrix."""
        planes = ["low", "high"][: len(self.planes)]
        return planes + ["scales"] * bool(self.block) + ["minima"] * bool(self.minima)


@dataclass(frozen=True)
class Matrix:
    """These are the formulas of a matrix before it is packed, by output and by input or block."""

    type: WeightType
    shape: tuple[int, int]
    code: Read
    scale: Read | None = None
    minimum: Read | None = None

    def pack(self) -> list[te.Tensor]:
        kind, (outputs, inputs) = self.type, self.shape
        panels, runs = ceil_div(outputs, PANEL), ceil_div(inputs, RUN)

        def padded(read: Read, count: int, panel: Expr, column: Expr, at: Expr) -> Expr:
            """What lies past the ends is multiplied by zero, or is not stored."""
            output = panel * PANEL + column
            output = transform.clamp(output, outputs) if outputs % PANEL else output
            return read(output, transform.clamp(at, count) if inputs % RUN else at)

        def plane(bits: int, below: int) -> te.Tensor:
            def element(panel: Expr, run: Expr, word: Expr, column: Expr) -> Expr:
                def code(k: Expr) -> Expr:
                    return padded(self.code, inputs, panel, column, run * RUN + k)

                if not kind.block:
                    each = 32 // bits
                    fields = [code(word * each + i) << integer(i * bits) for i in range(each)]
                    return functools.reduce(operator.or_, fields)
                fields = [
                    (code((word + i * bits) * 4 + byte) >> integer(below) & integer(2**bits - 1))
                    << integer(8 * byte + i * bits)
                    for i in range(8 // bits)
                    for byte in range(4)
                ]
                return functools.reduce(operator.or_, fields)

            return transform.compute((panels, runs, bits, PANEL), element, "plane")

        def table(read: Read, dtype: str) -> te.Tensor:
            def element(panel: Expr, block: Expr, column: Expr) -> Expr:
                value = padded(read, ceil_div(inputs, kind.block), panel, column, block)
                value = value.astype(dtype)
                return tirx.reinterpret("uint16", value) if dtype == "float16" else value

            shape = panels, ceil_div(runs * RUN, kind.block), PANEL
            return transform.compute(shape, element, "table")

        tables = (self.scale, kind.floats), (self.minimum, kind.minima)
        planes = map(plane, kind.planes, (0, kind.planes[0]))
        return [*planes, *(table(read, dtype) for read, dtype in tables if read is not None)]


def _from_half(bits: Expr) -> Expr:
    """Return the value of a float16's bits, for a device that lacks the type."""

    def value(x: Expr) -> Expr:
        size = x & integer(0x7FFF)
        exponent = Select(size < 0x7C00, integer(112 << 23), integer(224 << 23))
        normal = tirx.reinterpret("float32", (size << integer(13)) + exponent)
        whole = Select(size < 0x400, Mul(size.astype("float32"), _float(2.0**-24)), normal)
        return Mul(whole, Select(x > 0x7FFF, _float(-1), _float(1)))

    return shared(bits.astype("int32"), value)


@dataclass(frozen=True)
class Weights:
    """These formulas read a packed matrix. An output is given as its panel and its column there."""

    type: WeightType
    tensors: Mapping[str, Read]
    has_float16: bool = False

    def _widened(self, bits: Expr, dtype: str) -> Expr:
        if dtype == "float16" and self.has_float16:
            return tirx.reinterpret(dtype, bits).astype("float32")
        if dtype == "float16":
            return _from_half(bits)
        return narrow.decode(bits, dtype) if dtype == "bfloat16" else bits

    def step(self, panel: Index, column: Index, run: Index, step: Index) -> Expr:
        fields, below = [], 0
        for role, bits in zip(self.type.roles, self.type.planes, strict=False):
            word = self.tensors[role](panel, run, step % bits, column)
            if bits < 8:
                word = word >> integer(step // bits * bits) & integer((2**bits - 1) * 0x01010101)
            fields.append(word << integer(below))
            below += bits
        return functools.reduce(operator.or_, fields)

    def factor(self, role: str, panel: Index, column: Index, run: Index, part: Index) -> Expr:
        """Return one of the "scales" or the "minima"."""
        kind = self.type
        block = run * kind.parts + part if kind.block <= RUN else run // (kind.block // RUN)
        dtype = kind.floats if role == "scales" else kind.minima
        return self._widened(self.tensors[role](panel, block, column), dtype)

    def code(self, panel: Index, column: Index, run: Index, k: Index) -> Expr:
        return self.step(panel, column, run, k // 4) >> integer(k % 4 * 8) & integer(0xFF)

    def value(self, panel: Index, column: Index, run: Index, k: Index) -> Expr:
        kind = self.type
        if not kind.block:
            word = self.tensors["low"](panel, run, k // (32 // kind.bits), column)
            if kind.bits == 32:
                return tirx.reinterpret("float32", word)
            return self._widened((word >> integer(k % 2 * 16)).astype("uint16"), kind.floats)
        at = panel, column, run, k // (RUN // kind.parts)
        code = (self.code(panel, column, run, k) - kind.zero).astype("float32")
        value = Mul(code, self.factor("scales", *at))
        return Add(value, self.factor("minima", *at)) if kind.minima else value


def rows(kind: WeightType, shape: tuple[int, int], ids: te.Tensor, *packed: te.Tensor) -> te.Tensor:
    """Return the weights of some outputs, as an embedding looks them up."""
    weights = Weights(kind, dict(zip(kind.roles, packed, strict=True)))

    def element(*at: Expr) -> Expr:
        row, k = transform.clamp(ids(*at[:-1]).astype(expr.INDEX), shape[0]), at[-1]
        return weights.value(row // PANEL, row % PANEL, k // RUN, k % RUN)

    return transform.compute((*transform.shape_of(ids), shape[1]), element, "rows")


def magnitude(x: Expr) -> Expr:
    """Return the bits of `abs(x)`. They are in its order, and a NaN's are the largest."""
    return tirx.reinterpret("int32", x) & integer(0x7FFFFFFF)


def scale_of(peak: Expr) -> Expr:
    return Mul(tirx.reinterpret("float32", peak), _float(1 / 127))


def inverse_of(peak: Expr) -> Expr:
    size = tirx.reinterpret("float32", peak)
    return tirx.Div(_float(127), Select(size > _float(_LEAST_PEAK), size, _float(_LEAST_PEAK)))


def whole(x: Expr) -> Expr:
    """Return the integer by which a float exceeds ROUNDER."""
    return tirx.reinterpret("int32", x) - integer(0x4B400000)


def nearest(x: Expr) -> Expr:
    """Return the integer nearest to a small float."""
    return whole(Add(x, _float(ROUNDER)))


def offset(zero: int | None, total: Expr, scale: Expr) -> Expr:
    """Return the word that a block's sum of codes leaves for the product.

    It is what the weights' `zero` adds to the dot product, or else the factor of their minimum.
    """
    if zero is None:
        return tirx.reinterpret("int32", Mul(total.astype("float32"), scale))
    return total * -zero


def rounded(x: te.Tensor, parts: int, zero: int | None) -> te.Tensor:
    """Return activations of whole runs as signed bytes, with a scale for each run."""
    x, (*leading, inputs) = primitives.operand("x", x), transform.shape_of(x)
    shape, length = (*leading, inputs // RUN), RUN // parts
    k, j = transform.reduce_axis(RUN), transform.reduce_axis(length)
    peaks = transform.compute(
        shape, lambda *at: te.max(magnitude(x(*at[:-1], at[-1] * RUN + k.var)), k), "peaks"
    )
    codes = transform.compute(
        (*shape, RUN),
        lambda *at: nearest(Mul(x(*at[:-2], at[-2] * RUN + at[-1]), inverse_of(peaks(*at[:-1])))),
        "codes",
    )
    totals = transform.compute(
        (*shape, parts), lambda *at: te.sum(codes(*at[:-1], at[-1] * length + j.var), j), "totals"
    )

    def element(*at: Expr) -> Expr:
        *run, word = at
        first, scale = transform.clamp(word, STEPS) * 4, scale_of(peaks(*run))
        fields = ((codes(*run, first + i) & integer(0xFF)) << integer(8 * i) for i in range(4))
        more = offset(zero, totals(*run, transform.clamp(word - OFFSETS, parts)), scale)
        more = Select(word < OFFSETS, tirx.reinterpret("int32", scale), more)
        return Select(word < STEPS, functools.reduce(operator.or_, fields), more)

    parameters = {"parts": parts, "zero": zero}
    return primitives.compute(ROUNDING, parameters, (*shape, OFFSETS + parts), element)


def signed_byte(word: Expr, byte: Index) -> Expr:
    return word << integer(24 - 8 * byte) >> integer(24)


def matmul(kind: WeightType, outputs: int, x: te.Tensor, *packed: te.Tensor) -> te.Tensor:
    """Multiply by a matrix's transpose. `x` has whole runs of float32, or is `rounded`."""
    given = map(primitives.operand, kind.roles, packed)
    weights = Weights(kind, dict(zip(kind.roles, given, strict=True)))
    is_rounded, x = str(x.dtype.dtype) == "int32", primitives.operand("x", x)
    leading: Sequence[Extent] = transform.shape_of(x)[: -1 - is_rounded]
    run, k = map(transform.reduce_axis, (transform.shape_of(packed[0])[1], RUN))

    def element(*at: Expr) -> Expr:
        if is_rounded:
            code = signed_byte(x(*at[:-1], run.var, k.var // 4), k.var % 4).astype("float32")
            value = Mul(code, tirx.reinterpret("float32", x(*at[:-1], run.var, SCALE)))
        else:
            value = x(*at[:-1], run.var * RUN + k.var)
        weight = weights.value(at[-1] // PANEL, at[-1] % PANEL, run.var, k.var)
        return te.sum(Mul(value, weight), [run, k])

    return primitives.compute(MATMUL, asdict(kind), (*leading, outputs), element)


def operations(product: te.Tensor, found: primitives.Primitive) -> Extent:
    """Return a product's arithmetic. Dot products of bytes count as twice as fast as floats."""
    each = 1 if str(found.operands["x"].dtype.dtype) == "int32" else 2
    inputs = transform.shape_of(found.operands["low"])[1] * RUN
    return math.prod(transform.shape_of(product)) * inputs * each
