"""Contractions of narrow types use instructions that take a word of each factor and sum within it.

A word of bytes of A may pass the end of its run. That is harmless, since B has zeros there.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from schedules.contractions import Contraction
from schedules.cpu.registers import Sums
from schedules.hardware import Cpu, InstructionSet
from schedules.loops import put, spread, vector
from schedules.nest import (
    Axis,
    Nest,
    along,
    flat_index,
    merge_contiguous,
    positions,
    typical_volume,
    volume,
)
from topi_ext import expr, narrow
from topi_ext.sizes import is_fixed

# This type holds the bits of a bfloat16.
_ROUNDED = "uint16"
# TVM can't give LLVM a vector of that type.
_DOT_BFLOAT16 = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define linkonce_odr <16 x float> @dot_bfloat16(<16 x float> %s, <16 x i32> %a, <16 x i32> %b)
    alwaysinline {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <16 x i32> %b to <32 x bfloat>
  %r = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %s, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %r
}"""
# With fewer columns than this, rounding A to bfloat16 takes longer than it saves.
_FEWEST_COLUMNS = 24
# By the number of lanes.
_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def x86(name: str, dtype: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.x86.{name}", *operands)


def pair_sums(a: Expr, b: Expr, lanes: int) -> Expr:
    """Multiply vectors of int16, and add neighbouring products in int32."""
    return x86(_PAIRS[lanes], f"int32x{lanes}", a, b)


@dataclass(frozen=True)
class Dot:
    """This is a dot-product instruction, which sums the products of `steps` elements of each type.

    Without VNNI bytes are widened to int16, since AVX2's instruction for bytes saturates.
    """

    a_type: str
    b_type: str
    steps: int

    @property
    def total_type(self) -> str:
        return "float32" if self.a_type == _ROUNDED else "int32"

    @property
    def word_bits(self) -> int:
        return 8 * self.steps * expr.element_bytes(self.a_type)

    def held(self, rows: int) -> int:
        """Return how many rows of sums a tile keeps."""
        return rows

    def add(self, sums: Sums, a: list[Expr], b: Expr) -> None:
        """Add one word's products to the sums.

        `a` loads the start of each row's word, and `b` the start of a row of words.
        """
        lanes, span = sums.lanes, 4 * sums.lanes // expr.element_bytes(expr.dtype_of(b))
        if self.a_type == _ROUNDED:
            sums.loops.define_in_llvm(_DOT_BFLOAT16)
        for i, start in enumerate(a):
            word = spread(self._word(start), lanes)
            with sums.loops.unrolled("vector", sums.width // lanes) as j:
                total = vector(sums.buffer, i * sums.width + j * lanes, lanes)
                right = vector(b.source, b.indices[0] + j * span, span)
                put(sums.loops, total, self.instruction(total, word, right, lanes))

    def finish(self, sums: Sums, rows: int) -> None:
        """Leave the sums of so many rows in their usual order."""

    def _word(self, start: Expr) -> Expr:
        elements = vector(start.source, start.indices[0], self.steps)
        return tirx.reinterpret(f"int{self.word_bits}", elements)

    def instruction(self, total: Expr, a: Expr, b: Expr, lanes: int) -> Expr:
        count, dtype = 4 * lanes // expr.element_bytes(self.a_type), f"{self.total_type}x{lanes}"
        if self.a_type == _ROUNDED:
            return tirx.call_extern(dtype, "dot_bfloat16", total, a, b)
        a = tirx.reinterpret(f"{self.a_type}x{count}", a)
        b = tirx.reinterpret(f"{self.b_type}x{count}", b)
        if self.steps == 2:
            return tirx.Add(total, pair_sums(a, b, lanes))
        if self.a_type == self.b_type or self.steps == 8:
            name = "sdot" if self.steps == 4 else "usmmla"
            return tirx.call_llvm_pure_intrin(dtype, f"llvm.aarch64.neon.{name}", total, a, b)
        unsigned, signed = (a, b) if self.a_type == "uint8" else (b, a)
        return x86(f"avx512.vpdpbusd.{32 * lanes}", dtype, total, unsigned, signed)


class _Matrices(Dot):
    """Arm's `usmmla` multiplies two rows by two columns, so a register holds a square of sums."""

    def held(self, rows: int) -> int:
        return rows + rows % 2

    def add(self, sums: Sums, a: list[Expr], b: Expr) -> None:
        for i in range(0, len(a), 2):
            pair = tirx.Shuffle([self._word(x) for x in (a[i], a[i : i + 2][-1])], [0, 1])
            with sums.loops.unrolled("square", sums.width // 2) as j:
                total = vector(sums.buffer, i * sums.width + 4 * j, 4)
                columns = vector(b.source, b.indices[0] + 2 * j, 2)
                put(sums.loops, total, self.instruction(total, pair, columns, 4))

    def finish(self, sums: Sums, rows: int) -> None:
        loops, squares, width = sums.loops, sums.buffer, sums.width
        sums.buffer, sums.rows = loops.local("acc", rows * width, "int32"), rows
        with loops.unrolled("row", rows) as i, loops.unrolled("vector", width // 4) as j:
            both = vector(squares, i // 2 * 2 * width + 8 * j, 8)
            upper, lower = (tirx.Shuffle([both], [x, x + 1, x + 4, x + 5]) for x in (0, 2))
            row = tirx.Select(tirx.EQ(i % 2, expr.index(0)), upper, lower)
            put(loops, vector(sums.buffer, i * width + 4 * j, 4), row)


PAIRS, BFLOAT16 = Dot("int16", "int16", 2), Dot(_ROUNDED, _ROUNDED, 2)


def for_bytes(isa: InstructionSet, a_type: str, b_type: str) -> Dot:
    """Return the instruction for unsigned by signed bytes, or signed by unsigned ones."""
    if isa.dot == 2:
        return PAIRS
    if isa.machine == "x86_64":
        return Dot(a_type, b_type, 4)
    is_usual = isa.dot == 8 and a_type == "uint8"
    return _Matrices(a_type, b_type, 8) if is_usual else Dot("int8", "int8", 4)


def in_words(contraction: Contraction, cpu: Cpu) -> tuple[Dot, Contraction, list[Nest]] | None:
    """Return the instruction, the contraction with k in words, and the nests that must run first.

    The contraction must be a sum in int32 of unsigned by signed bytes, or a sum in float32 whose
    factors the CPU may round.
    """
    (*runs, run), a, b = contraction.k, contraction.a, contraction.b
    if not is_fixed(length := volume(run)):
        return None
    casts = [x.value for x in (a, b) if type(x) is tirx.Cast]
    types, before = list(map(expr.dtype_of, casts)), []
    if cpu.isa.dot and expr.dtype_of(a) == "int32" and sorted(types) == ["int8", "uint8"]:
        dot, (a, b) = for_bytes(cpu.isa, *types), casts
    elif cpu.isa.rounds and expr.dtype_of(a) == "float32":
        dot = BFLOAT16
        if length % 2 or typical_volume(contraction.n) < _FEWEST_COLUMNS:
            return None
    else:
        return None
    is_along = type(a) is ir.TensorLoad and expr.stride(a, run[-1].var) == 1
    if not is_along or expr.dtype_of(a) != dot.a_type or length % dot.steps:
        if not (copy := _copy(contraction, a, dot, is_along)):
            return None
        before, a = [copy[0]], copy[1]
    if dot.a_type == dot.b_type == "int8":
        offsets, nest = _shifted(contraction, casts[types.index("int8")])
        before, contraction = [*before, offsets], replace(contraction, nest=nest)
    word = Axis.new("k", expr.ceil_div(length, dot.steps))
    a, words = expr.substitute(a, along(run, word.var * dot.steps)), word_of(dot, b, run, word.var)
    return dot, replace(contraction, a=a, b=words, k=[*runs, [word]]), before


def word_of(dot: Dot, b: Expr, axes: Sequence[Axis], word: Var) -> Expr:
    """Return a word of B, whose elements follow some axes of the sum, with zeros after those."""
    length, bits, unsigned = volume(axes), dot.word_bits // dot.steps, f"uint{dot.word_bits}"

    def part(step: int) -> Expr:
        k = word * dot.steps + step
        value = _as(dot.b_type, expr.substitute(b, positions(axes, tirx.min(k, length - 1))))
        value = tirx.reinterpret(f"uint{bits}", value).astype(unsigned)
        return tirx.Select(k < length, value << (step * bits), tirx.const(0, unsigned))

    words = functools.reduce(operator.or_, map(part, range(dot.steps)))
    return tirx.reinterpret(unsigned.removeprefix("u"), words)


def _as(dtype: str, value: Expr) -> Expr:
    """Return a factor as an instruction takes it. A byte that becomes signed loses 128."""
    if dtype == _ROUNDED:
        return narrow.bfloat16(value)
    is_flipped = (expr.dtype_of(value), dtype) == ("uint8", "int8")
    return (value.astype("int32") - 128 if is_flipped else value).astype(dtype)


def _copy(contraction: Contraction, a: Expr, dot: Dot, is_along: bool) -> tuple[Nest, Expr] | None:
    """Return a nest that copies A for an instruction, and A's element in the copy.

    The copy has what the contraction reads, in order, unless windows overlap.
    """
    used = expr.variables(a)
    axes: Sequence[Axis] = [
        *(x for x in (*contraction.batch, *contraction.m) if x.var in used),
        *contraction.k_axes,
    ]
    at = flat_index(axes)
    if typical_volume(axes) > sum(expr.typical_size(x.source) for x in expr.loads(a)):
        if not is_along:
            return None
        axes, at = [Axis.new("i", expr.size_of(a.source))], a.indices[0]
        a = expr.load(a.source, axes[0].var)
    copy = expr.buffer("factor", volume(axes) + dot.steps, dot.a_type)
    nest = Nest(tuple(axes), copy, flat_index(axes), _as(dot.a_type, a))
    return merge_contiguous(nest), expr.load(copy, at)


def _shifted(contraction: Contraction, signed: Expr) -> tuple[Nest, Nest]:
    """Return a nest that sums what taking 128 off the other factor loses, and one that adds it."""
    nest, used = contraction.nest, expr.variables(signed)
    assert nest.reduction is not None
    axes = [x for x in (*contraction.batch, *contraction.m, *contraction.n) if x.var in used]
    lost, (total,) = expr.buffer("lost", volume(axes), "int32"), nest.reduction.results
    summing = replace(nest.reduction, sources=(signed.astype("int32"),))
    value = expr.substitute(nest.value, {total: total + expr.load(lost, flat_index(axes))})
    return Nest(tuple(axes), lost, flat_index(axes), total * 128, summing), replace(
        nest, value=value
    )
