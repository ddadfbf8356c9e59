"""Contractions of bytes use instructions that take a word of each factor and sum within it.

A word of A may pass the end of its run. That is harmless, since B has zeros there.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace

from tvm import ir, tirx
from tvm.tirx import Expr

from schedules.contractions import Contraction
from schedules.cpu.registers import Sums
from schedules.hardware import Cpu
from schedules.loops import put, spread, vector
from schedules.nest import Axis, Nest, along, positions, volume
from topi_ext import expr
from topi_ext.sizes import is_fixed

# By the number of lanes.
_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def x86(name: str, dtype: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.x86.{name}", *operands)


def pair_sums(a: Expr, b: Expr, lanes: int) -> Expr:
    """Multiply vectors of int16, and add neighbouring products in int32."""
    return x86(_PAIRS[lanes], f"int32x{lanes}", a, b)


@dataclass(frozen=True)
class Dot:
    """This is a dot-product instruction. Without VNNI bytes are widened, as AVX2's saturates."""

    a_type: str
    b_type: str

    @property
    def steps(self) -> int:
        return 4 // expr.element_bytes(self.a_type)

    def add(self, sums: Sums, a: list[Expr], b: Expr) -> None:
        """Add one word's products to the sums.

        `a` loads the start of each row's word, and `b` the first of a row of words.
        """
        lanes = sums.lanes
        for i, start in enumerate(a):
            word = tirx.reinterpret("int32", vector(start.source, start.indices[0], self.steps))
            with sums.loops.unrolled("vector", sums.width // lanes) as j:
                total = vector(sums.buffer, i * sums.width + j * lanes, lanes)
                right = vector(b.source, b.indices[0] + j * lanes, lanes)
                put(sums.loops, total, self.instruction(total, spread(word, lanes), right, lanes))

    def instruction(self, total: Expr, a: Expr, b: Expr, lanes: int) -> Expr:
        a = tirx.reinterpret(f"{self.a_type}x{lanes * self.steps}", a)
        b = tirx.reinterpret(f"{self.b_type}x{lanes * self.steps}", b)
        if self.steps == 2:
            return tirx.Add(total, pair_sums(a, b, lanes))
        unsigned, signed = (a, b) if self.a_type == "uint8" else (b, a)
        return x86(f"avx512.vpdpbusd.{32 * lanes}", f"int32x{lanes}", total, unsigned, signed)


def in_words(contraction: Contraction, cpu: Cpu) -> tuple[Dot, Contraction, list[Nest]] | None:
    """Return the instruction, the contraction with k in words, and any nest that copies A first.

    The contraction must be a sum in int32 of unsigned by signed bytes, which lie side by side in A.
    """
    casts = [x.value for x in (contraction.a, contraction.b) if type(x) is tirx.Cast]
    types = list(map(expr.dtype_of, casts))
    if (
        not cpu.isa.dot
        or expr.dtype_of(contraction.a) != "int32"
        or sorted(types) != ["int8", "uint8"]
    ):
        return None
    (a, b), (*runs, run) = casts, contraction.k
    if type(a) is not ir.TensorLoad or expr.stride(a, run[-1].var) != 1:
        return None
    if not is_fixed(length := volume(run)):
        return None
    dot, copies = Dot(*types) if cpu.isa.dot == 4 else Dot("int16", "int16"), []
    if dot.a_type != types[0] or length % dot.steps:
        every = Axis.new("i", expr.size_of(a.source))
        copy = expr.buffer("factor", every.extent + dot.steps, dot.a_type)
        value = expr.load(a.source, every.var).astype(dot.a_type)
        copies, a = [Nest((every,), copy, every.var, value)], expr.load(copy, a.indices[0])
    word, bits = Axis.new("k", expr.ceil_div(length, dot.steps)), 32 // dot.steps

    def part(step: int) -> Expr:
        k = word.var * dot.steps + step
        value = expr.substitute(b, positions(run, tirx.min(k, length - 1))).astype(dot.b_type)
        value = tirx.reinterpret(f"uint{bits}", value).astype("uint32")
        return tirx.Select(k < length, value << (step * bits), tirx.const(0, "uint32"))

    words = tirx.reinterpret("int32", functools.reduce(operator.or_, map(part, range(dot.steps))))
    a = expr.substitute(a, along(run, word.var * dot.steps))
    return dot, replace(contraction, a=a, b=words, k=[*runs, [word]]), copies
