"""A contraction's innermost loops keep a tile of sums in registers, and prefetch beside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tvm import tirx
from tvm.tirx import Expr, Var

from schedules.hardware import InstructionSet
from schedules.loops import Loops
from topi_ext import expr
from topi_ext.expr import Index, ceil_div
from topi_ext.sizes import Extent, same, typical

CACHE_LINE = 64
# This many multiply-adds hide a loop's own instructions. More only take longer to compile.
_IN_A_TURN = 48


class Sums:
    """Registers hold `rows` by `columns` sums, from zero. The last vector of a row is whole."""

    def __init__(self, loops: Loops, rows: int, columns: int, lanes: int, dtype: str) -> None:
        self.loops, self.rows, self.lanes = loops, rows, lanes
        self.width = ceil_div(columns, lanes) * lanes
        self.buffer = loops.local("acc", rows * self.width, dtype)
        for _, _, total in self.cells():
            loops.store(self.buffer, total.indices[0], tirx.const(0, dtype))

    def cells(self, columns: int | None = None) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Open loops over the tile, and yield the row, the column and their sum."""
        with self.loops.unrolled("row", self.rows) as i:
            for j in self._columns(columns or self.width):
                yield i, j, expr.load(self.buffer, i * self.width + j)

    def _columns(self, count: int) -> Iterator[Expr]:
        """Cover a row with vectors of 2**n registers, which LLVM optimises as one, then splits."""
        start = 0
        while start < count:
            registers = (count - start) // self.lanes
            lanes = self.lanes << registers.bit_length() - 1 if registers else count - start
            with self.loops.vector(lanes) as lane:
                yield lane + start
            start += lanes

    def add(self, term: Callable[[Expr, Expr], Expr]) -> None:
        for i, j, total in self.cells():
            self.loops.store(self.buffer, total.indices[0], tirx.Add(term(i, j), total))


def unrolling(sums: Sums, *extents: Extent) -> int:
    """Return how many steps of a reduction to write out."""
    most = max(1, min(4, _IN_A_TURN // (sums.rows * sums.width // sums.lanes)))
    even = next(u for u in range(most, 0, -1) if all(same(n % u, 0) for n in extents))
    return most if even == 1 and most > 2 and min(map(typical, extents)) > 16 else even


def clobber(loops: Loops, isa: InstructionSet) -> None:
    """Keep what LLVM hoists out of later loops from taking the registers of earlier sums.

    This is no instruction, but it counts as overwriting every vector register.
    """
    prefix = "xmm" if isa.machine == "x86_64" else "v"
    overwritten = ",".join(f"~{{{prefix}{i}}}" for i in range(isa.registers))
    loops.define_in_llvm(f"""
    define linkonce_odr i32 @clobber() alwaysinline {{
      call void asm sideeffect "", "{overwritten}"() nounwind inaccessiblememonly
      ret i32 0
    }}""")
    loops.emit(tirx.call_extern("int32", "clobber"))


def prefetch(loops: Loops, buffer: Var, start: Index, count: int) -> None:
    """Bring `count` elements into L2. The elements need not exist."""
    read, into_l2, data = (tirx.IntImm("int32", value) for value in (0, 2, 1))
    for extra in range(0, count, CACHE_LINE // expr.element_bytes(str(buffer.dtype))):
        address = tirx.address_of(expr.load(buffer, start + extra))
        loops.emit(tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, into_l2, data))
