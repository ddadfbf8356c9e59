"""This schedule takes contractions of bytes or bfloat16 on a CPU with Intel's tile registers, AMX.

A tile is 16 rows of 64 bytes, and one instruction multiplies two tiles into a third. A task first
gathers its rows of A into scratch, so a row may be any window, of any length, in any type.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from tvm import tirx
from tvm.tirx import Expr, Var

from schedules.contractions import Contraction
from schedules.cpu import dots, registers, tiling
from schedules.hardware import Cpu
from schedules.loops import Loops, Phase, put, vector
from schedules.nest import Axis, along, positions, typical_volume, volume
from topi_ext import expr
from topi_ext.expr import Index, ceil_div
from topi_ext.sizes import example, is_fixed

# A tile's rows, and the words in each. The registers hold a square of four tiles of sums, and two
# tiles of each factor.
_TILE, _WORD = 16, 4
_SQUARE, _LINE = 2 * _TILE, _TILE * _WORD
_FIRST_OF_A, _FIRST_OF_B = 4, 6
# With less of any of these, vectors are as quick.
_FEWEST_ROWS, _FEWEST_COLUMNS, _FEWEST_STEPS = 8, 16, 24
# Products of tiles in the least task, and the tasks that each core should have.
_TASK, _TASKS_OF_A_CORE = 400, 4
_MULTIPLY = {("uint8", "int8"): "tdpbusd", ("int8", "uint8"): "tdpbsud"}
# These are the palette, the bytes in each register's rows, and the rows in each.
_SHAPES = ", ".join(f"i8 {x}" for x in (1, *[0] * 15, *[_LINE, 0] * 8, *[0] * 16, *[_TILE] * 8))
_CONFIGURE = f"""
@tile_shapes = linkonce_odr hidden constant [64 x i8] [{_SHAPES}{", i8 0" * 8}]
declare void @llvm.x86.ldtilecfg(ptr)
define linkonce_odr i32 @configure_tiles() alwaysinline {{
  call void @llvm.x86.ldtilecfg(ptr @tile_shapes)
  ret i32 0
}}"""

# TVM can't give LLVM a vector of bfloat16.
_ROUND = """
declare <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(<16 x float>, <16 x float>)
define linkonce_odr <32 x i16> @round_bfloat16(<16 x float> %low, <16 x float> %high) alwaysinline {
  %both = call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(
      <16 x float> %high, <16 x float> %low)
  %bits = bitcast <32 x bfloat> %both to <32 x i16>
  ret <32 x i16> %bits
}"""


@dataclass(frozen=True, eq=False)
class Product:
    """This is a contraction whose factors are as the instruction takes them."""

    dot: dots.Dot
    contraction: Contraction
    """Its B is in words, and its one axis of the sum counts those, in whole tiles."""
    row: list[list[Axis]]
    """These are the runs of the sum in A's elements."""

    @property
    def tiling(self) -> tiling.Tiling:
        """This is the layout that B must be packed in."""
        return tiling.Tiling(_TILE, 2, _SQUARE, 1, 1, 1, 1, panels_outside=True)


def match(contraction: Contraction, cpu: Cpu) -> Product | None:
    """Return the contraction as a product of tiles, if the CPU has them and they would pay."""
    a, b, axes = contraction.a, contraction.b, contraction.k_axes
    if not (cpu.isa.has_tiles and is_fixed(length := volume(axes), volume(contraction.n))):
        return None
    rows, columns = typical_volume(contraction.m), volume(contraction.n)
    if rows < _FEWEST_ROWS or columns < _FEWEST_COLUMNS or length < _FEWEST_STEPS:
        return None
    casts = [x.value for x in (a, b) if type(x) is tirx.Cast]
    if expr.dtype_of(a) == "int32" and (types := tuple(map(expr.dtype_of, casts))) in _MULTIPLY:
        dot, (a, b) = dots.Dot(types[0], types[1], 4), casts
    elif cpu.isa.rounds and expr.dtype_of(a) == "float32":
        dot = dots.BFLOAT16
    else:
        return None
    word = Axis.new("k", ceil_div(length, dot.steps * _TILE) * _TILE)
    words = dots.word_of(dot, b, axes, word.var)
    return Product(dot, replace(contraction, a=a, b=words, k=[[word]]), contraction.k)


def _tile(name: str, *operands: int | Expr) -> Expr:
    """Return an instruction on tiles. Each Python integer is the number of a register."""
    given = (tirx.const(x, "int8") if isinstance(x, int) else x for x in operands)
    return tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *given)


def _move(name: str, register: int, buffer: Var, start: Index, pitch: int) -> Expr:
    """Return a load or a store of a tile, whose rows are `pitch` elements apart."""
    step = expr.index(pitch * expr.element_bytes(str(buffer.dtype)))
    return _tile(name, register, tirx.address_of(expr.load(buffer, start)), step)


class Multiply:
    """This class writes the loops that multiply the factors. A task is one block of the output."""

    def __init__(self, product: Product, packed: Var, cpu: Cpu) -> None:
        self._dot, self._row, self._packed = product.dot, product.row, packed
        self._contraction = contraction = product.contraction
        self._m, self._n = volume(contraction.m), volume(contraction.n)
        self._words, self._panels = volume(contraction.k_axes), ceil_div(self._n, _SQUARE)
        # An odd number of cache lines spreads a tile's rows over the cache's sets. One is spare.
        self._pitch = (self._words // _TILE + 1 | 1) * _TILE * self._dot.steps
        self._height, self._width = self._block(cpu)
        self._loops = loops = Loops()
        down = Axis.new("rows", ceil_div(self._m, self._height * _SQUARE))
        across = Axis.new("columns", ceil_div(self._panels, self._width))
        order = (*contraction.batch, down, across)
        self._tasks = volume(order)
        self._task, self._follows = loops.variable("task", self._tasks), expr.index_var("follows")
        self._where = positions(order, self._task)
        self._top = loops.let("top", self._where.pop(down.var) * self._height * _SQUARE)
        self._first_panel = loops.let("left", self._where.pop(across.var) * self._width)
        rest = expr.index(self._m) - self._top
        self._rows = loops.let("rows", tirx.min(rest, self._height * _SQUARE))
        self._shares_rows = across.extent > 1
        self._a = loops.scratch("rows", self._height * _SQUARE * self._pitch, self._dot.a_type)
        self._sums = loops.scratch("sums", _SQUARE * _SQUARE, self._dot.total_type)

    def _block(self, cpu: Cpu) -> tuple[int, int]:
        """Return a task's height and width, in squares."""
        batch, m = (max(example(x), 1) for x in (volume(self._contraction.batch), self._m))
        squares, strip = ceil_div(m, _SQUARE), _SQUARE * self._words * _WORD
        least = ceil_div(_TASK, 4 * self._words // _TILE)
        wanted = ceil_div(_TASKS_OF_A_CORE * cpu.cores, batch) if cpu.cores > 1 else 1
        if self._panels * strip <= cpu.l2_bytes // 2 and squares >= wanted:
            # All of B stays in L2, and a strip of A in L1.
            return 1, self._panels
        # A block of A stays in L2 while the panels of B stream past it.
        most = max(1, cpu.l2_bytes // 2 // strip)
        blocks = min(squares, max(ceil_div(squares, most), wanted // self._panels))
        height = ceil_div(squares, blocks)
        width = max(self._panels * blocks // wanted, ceil_div(least, height))
        return height, min(width, self._panels)

    def phase(self, *, is_whole_task: bool) -> Phase:
        """Return the phase. If it `is_whole_task`, one task leaves its rows of A for the next."""
        loops, keeps = self._loops, is_whole_task and self._shares_rows
        is_new = tirx.Or(self._follows < 1, self._first_panel < 1)
        with loops.only_if([is_new] * keeps):
            self._gather()
        loops.define_in_llvm(_CONFIGURE)
        loops.emit(tirx.call_extern("int32", "configure_tiles"))
        count = tirx.min(self._panels - self._first_panel, self._width)
        with loops.loop("panel", count) as step:
            panel = loops.let("panel", self._first_panel + step)
            widths = [(self._n // _SQUARE, _SQUARE), (1, self._n % _SQUARE)]
            for columns in loops.cases(panel, widths):
                with loops.loop("square", ceil_div(self._rows, _SQUARE)) as square:
                    self._square(square, panel, columns)
        loops.emit(_tile("tilerelease"))
        made = loops.phase(self._task, self._tasks, self._contraction.nest.buffer)
        return replace(made, follows=self._follows if keeps else None)

    def _each_row(self, first: Index, count: Index) -> Iterator[tuple[Expr, dict[Var, Index]]]:
        """Open a loop over some of the task's rows, and yield its counter and each row's place."""
        with self._loops.loop("row", count) as i:
            row = self._loops.let("row", tirx.max(self._top + first + i, 0))
            yield i, self._where | positions(self._contraction.m, row)

    def _gather(self) -> None:
        """Copy the task's rows of A. What lies after a row meets zeros, but must not be a NaN."""
        loops, (*outer, last) = self._loops, self._row
        extents, lanes = [volume(run) for run in self._row], _TILE * self._dot.steps
        for i, where in self._each_row(0, self._rows):
            with ExitStack() as stack:
                at = [stack.enter_context(loops.loop("k", extent)) for extent in extents[:-1]]
                for run, k in zip(outer, at, strict=True):
                    where |= along(run, k)
                start = i * self._pitch + expr.ravel([*at, 0], extents)
                whole, rest = divmod(extents[-1], lanes)
                with loops.loop("k", whole) as k:
                    self._line(start + k * lanes, lanes, where | along(last, k * lanes))
                if rest:
                    self._line(start + whole * lanes, rest, where | along(last, whole * lanes))
            if self._dot is dots.BFLOAT16 and outer and rest:
                with loops.vector(lanes) as lane:
                    end = i * self._pitch + math.prod(extents) + lane
                    loops.store(self._a, end, tirx.const(0, self._dot.a_type))

    def _line(self, start: Expr, length: int, where: dict[Var, Index]) -> None:
        """Copy at most a line of A. A line of floats is rounded, and zeros fill it up."""
        loops, a, k = self._loops, self._contraction.a, self._row[-1][-1].var
        rounds, target = self._dot is dots.BFLOAT16, self._a
        if rounds:
            target = loops.local("line", _SQUARE, "float32")
            with loops.vector(_SQUARE) as lane:
                loops.store(target, lane, tirx.const(0, "float32"))
        with loops.vector(length) as lane:
            value = expr.substitute(a, where | {k: where[k] + lane})
            loops.store(target, lane if rounds else start + lane, value)
        if rounds:
            loops.define_in_llvm(_ROUND)
            halves = (vector(target, x, _TILE) for x in (0, _TILE))
            bits = tirx.call_extern(f"uint16x{_SQUARE}", "round_bfloat16", *halves)
            put(loops, vector(self._a, start, _SQUARE), bits)

    def _square(self, square: Expr, panel: Expr, columns: int) -> None:
        loops, batch = self._loops, self._contraction.batch
        number = expr.ravel([self._where[x.var] for x in batch], [x.extent for x in batch])
        b = loops.let("b", (number * self._panels + panel) * self._words * _SQUARE)
        rows = loops.let("rows", tirx.min(self._rows - square * _SQUARE, _SQUARE))
        with loops.when(rows > _TILE):
            self._multiply(square, b, 2, ceil_div(columns, _TILE))
        with loops.otherwise():
            self._multiply(square, b, 1, ceil_div(columns, _TILE))
        nest = self._contraction.nest
        assert nest.reduction is not None
        for i, where in self._each_row(square * _SQUARE, rows):
            for j in loops.vectors(columns, _SQUARE):
                at = where | along(self._contraction.n, panel * _SQUARE + j)
                total = {nest.reduction.results[0]: expr.load(self._sums, i * _SQUARE + j)}
                value = expr.substitute(nest.value, at | total)
                loops.store(nest.buffer, expr.substitute(nest.offset, at), value)

    def _multiply(self, square: Expr, b: Expr, high: int, wide: int) -> None:
        """Sum so many tiles of a square over all of k, and store them in scratch."""
        loops, dot = self._loops, self._dot
        name = _MULTIPLY.get((dot.a_type, dot.b_type), "tdpbf16ps")
        cells = [(i, j) for i in range(high) for j in range(wide)]
        for i, j in cells:
            loops.emit(_tile("tilezero", 2 * i + j))
        with loops.loop("k", self._words // _TILE) as k:
            for i, j in cells:
                if j == 0:
                    start = (square * _SQUARE + i * _TILE) * self._pitch + k * _TILE * dot.steps
                    loops.emit(_move("tileloadd64", _FIRST_OF_A + i, self._a, start, self._pitch))
                if i == 0:
                    start = b + k * _TILE * _SQUARE + j * _TILE
                    loops.emit(_move("tileloadd64", _FIRST_OF_B + j, self._packed, start, _SQUARE))
                loops.emit(_tile(name, 2 * i + j, _FIRST_OF_A + i, _FIRST_OF_B + j))
            if self._height > 1:
                share = ceil_div(_TILE * _SQUARE, self._height * _TILE) * _TILE
                done = (square * (self._words // _TILE) + k) * share
                registers.prefetch(loops, self._packed, b + self._words * _SQUARE + done, share)
        for i, j in cells:
            start = (i * _SQUARE + j) * _TILE
            loops.emit(_move("tilestored64", 2 * i + j, self._sums, start, _SQUARE))
