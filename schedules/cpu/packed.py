"""These schedules multiply by a packed matrix, and round the activations for that.

A few rows take the weights straight from memory, whose bandwidth bounds them. For more rows, a task
unpacks its panel once into scratch, and then the product is a GEMM on register tiles.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from tvm import tirx
from tvm.tirx import Add, Expr, Mul

from schedules.cpu import dots, registers
from schedules.cpu.intrinsics import hidden
from schedules.hardware import Cpu
from schedules.inline import Memory
from schedules.loops import Loops, Phase, put, spread, vector
from schedules.packed import Columns, Dot, Product, Tile
from topi_ext import expr, packed, sizes
from topi_ext.expr import Index, ceil_div
from topi_ext.packed import PANEL, RUN, STEPS

# Fewer rows than this are taken one at a time, and a task has at most so many.
_FEW_ROWS, _ROWS_OF_A_TASK = 4, 96
_RUNS_OF_A_TASK = 512
# Weights are fetched this many bytes before they are used.
_AHEAD = 4096


class _Pairs(Dot):
    """This keeps two 16-bit sums in each lane, with instructions that every CPU has."""

    bits, is_partial = 6, True

    def __init__(self, lanes: int) -> None:
        self.lanes, self._words, self._halves = lanes, f"int32x{lanes}", f"int16x{2 * lanes}"

    def steps(self, bits: int) -> int:
        return 128 >> bits

    def in_turn(self, loops: Loops, steps: range) -> Iterator[Index]:
        """If it saw all the additions, LLVM would take one sum at a time, and spill the rest."""
        if len(steps) == 2:
            yield from steps
            return
        with loops.loop("steps", hidden(expr.index(len(steps) // 2))) as pair:
            yield from (steps[0] + 2 * pair + i for i in range(2))

    def _products(self, codes: Expr, activations: Expr) -> Expr:
        a, b = (tirx.reinterpret(self._halves, x) for x in (codes, spread(activations, self.lanes)))
        eight, low = (spread(tirx.const(x, "int16"), 2 * self.lanes) for x in (8, 0xFF))
        return Add(Mul(a & low, b << eight >> eight), Mul(a >> eight, b >> eight))

    def add(self, total: Expr, codes: Expr, activations: Expr) -> Expr:
        value = Add(tirx.reinterpret(self._halves, total), self._products(codes, activations))
        return tirx.reinterpret(self._words, value)

    def widened(self, partial: Expr) -> Expr:
        half = spread(packed.integer(16), self.lanes)
        return Add(partial << half >> half, partial >> half)


class _Avx(_Pairs):
    def _products(self, codes: Expr, activations: Expr) -> Expr:
        name = "avx2.pmadd.ub.sw" if self.lanes == 8 else "avx512.pmaddubs.w.512"
        unsigned = tirx.reinterpret(f"uint8x{4 * self.lanes}", codes)
        signed = tirx.reinterpret(f"int8x{4 * self.lanes}", spread(activations, self.lanes))
        return dots.x86(name, self._halves, unsigned, signed)

    def widened(self, partial: Expr) -> Expr:
        ones = spread(tirx.const(1, "int16"), 2 * self.lanes)
        return dots.pair_sums(tirx.reinterpret(self._halves, partial), ones, self.lanes)


class _Words(Dot):
    """This is one instruction that sums four products of bytes into each lane."""

    def __init__(self, lanes: int, codes: str) -> None:
        self.lanes, self._dot = lanes, dots.Dot(codes, "int8", 4)
        self.bits = 8 if codes == "uint8" else 7

    def add(self, total: Expr, codes: Expr, activations: Expr) -> Expr:
        return self._dot.instruction(total, codes, spread(activations, self.lanes), self.lanes)


def _dot(cpu: Cpu) -> Dot:
    if cpu.isa.dot >= 4:  # Arm's `sdot` takes no unsigned bytes
        return _Words(cpu.lanes(4), "uint8" if cpu.isa.machine == "x86_64" else "int8")
    return (_Avx if cpu.isa.dot and "AVX2" in cpu.isa.features else _Pairs)(cpu.lanes(4))


class _Unpacked(Columns):
    """These are some columns' weights in a thread's scratch, as a tile uses them."""

    def __init__(self, loops: Loops, product: Product, dot: Dot, width: int) -> None:
        self._loops, self._product, self._dot, self._width = loops, product, dot, width
        kind = product.type
        self._words = STEPS * len(dot.nibbles(kind)) if product.is_rounded else RUN
        dtype = "int32" if product.is_rounded else "float32"
        self._buffer = loops.scratch("weights", product.runs * self._words * width, dtype)
        self._factors = {
            role: loops.scratch(role, product.runs * kind.parts * width, "float32")
            for role in kind.roles[len(kind.planes) :] * product.is_rounded
        }

    def step(self, j: Expr, run: Expr, step: Index, nibble: int | None) -> Expr:
        return self.value(j, run, (nibble or 0) * STEPS + step)

    def factor(self, role: str, j: Expr, run: Expr, part: int) -> Expr:
        block = run * self._product.type.parts + part
        return expr.load(self._factors[role], block * self._width + j)

    def value(self, j: Expr, run: Expr, k: Index) -> Expr:
        return expr.load(self._buffer, (run * self._words + k) * self._width + j)

    def fill(self, source: Columns, run: Expr) -> None:
        loops, kind = self._loops, self._product.type

        def copy(name: str, *before: str, at: tuple[Index, ...]) -> None:
            with loops.vector(self._width) as j:
                target, value = (getattr(x, name)(*before, j, run, *at) for x in (self, source))
                loops.store(target.source, target.indices[0], value)

        if not self._product.is_rounded:
            with loops.loop("step", STEPS) as step, loops.unrolled("byte", 4) as byte:
                copy("value", at=(step * 4 + byte,))
            return
        for nibble in self._dot.nibbles(kind):
            for step in range(STEPS):
                copy("step", at=(step, nibble))
        for role in self._factors:
            for part in range(kind.parts):
                copy("factor", role, at=(part,))


class _Writer:
    def __init__(self, product: Product, cpu: Cpu) -> None:
        self._product, self._cpu, self._dot, self._loops = product, cpu, _dot(cpu), Loops()
        self._chunks = ceil_div(product.rows, _ROWS_OF_A_TASK)
        self._task = self._loops.variable("task", product.panels * self._chunks)

    def phase(self) -> Phase:
        product, loops = self._product, self._loops
        if sizes.is_fixed(product.rows):
            (self._few if product.rows < _FEW_ROWS else self._many)()
        else:
            with loops.when(expr.index(product.rows) < _FEW_ROWS):
                self._few()
            with loops.otherwise():
                self._many()
        return loops.phase(self._task, product.panels * self._chunks, product.nest.buffer)

    def _strips(self, panel: Expr, width: int) -> Iterator[tuple[Expr, Columns]]:
        """Yield the first column of each part of a panel, and its weights."""
        with self._loops.loop("strip", PANEL // width) as strip:
            columns = Columns(self._product, lambda j: (panel, strip * width + j), True)
            yield panel * PANEL + strip * width, columns

    def _runs(self, panel: Expr) -> Iterator[Expr]:
        """Open the loop over a panel's runs, which fetches what follows it in memory too."""
        product, loops = self._product, self._loops
        with loops.loop("run", product.runs) as run:
            ahead = ceil_div(_AHEAD, 4 * PANEL * product.type.bits)
            for role in product.type.roles:
                at = product.operands[role]
                each = math.prod(at.shape[1:])
                start = panel * each + (run + ahead) * each // product.runs
                registers.prefetch(loops, at.buffer, start, ceil_div(each, product.runs))
            yield run

    def _few(self) -> None:
        product, loops = self._product, self._loops
        width = min(PANEL, (2 if product.is_rounded else 4) * self._dot.lanes)
        with loops.loop("row", product.rows) as row:
            for left, columns in self._strips(self._task, width):
                tile = Tile(loops, product, self._dot, [row], width)
                for run in self._runs(self._task):
                    tile.add_run(columns, run)
                self._write(tile, row, 1, left, width)

    def _many(self) -> None:
        product, loops, width = self._product, self._loops, min(PANEL, 2 * self._dot.lanes)
        is_roomy = self._cpu.isa.registers > 16
        height = (6 if is_roomy else 4) if product.is_rounded else 12 if is_roomy else 6
        height = min(height, product.rows) if sizes.is_fixed(product.rows) else height
        panel, chunk = (loops.let("at", x) for x in expr.unravel(self._task, (0, self._chunks)))
        tiles, last = expr.index(ceil_div(product.rows, height)), expr.index(product.rows - 1)
        first, end = (
            loops.let("tile", x * tiles // expr.index(self._chunks)) for x in (chunk, chunk + 1)
        )
        unpacked = _Unpacked(loops, product, self._dot, width)
        for left, columns in self._strips(panel, width):
            for run in self._runs(panel):
                unpacked.fill(columns, run)
            with loops.loop("tile", end - first) as number:
                top = loops.let("top", (first + number) * height)
                rows = [loops.let("row", tirx.min(top + i, last)) for i in range(height)]
                tile = Tile(loops, product, self._dot, rows, width)
                with loops.loop("run", product.runs) as run:
                    tile.add_run(unpacked, run, 4)
                self._write(tile, top, tirx.min(last + 1 - top, height), left, width)

    def _write(self, tile: Tile, top: Expr, count: Index, left: Expr, width: int) -> None:
        """The totals are copied first, so that a loop over the rows leaves them in registers."""
        product, loops, size = self._product, self._loops, expr.size_of(tile.totals)
        done = loops.local("done", size, "float32")
        with loops.unrolled("row", size // width) as i:
            for j in tile.columns():
                loops.store(done, i * width + j, expr.load(tile.totals, i * width + j))
        registers.clobber(loops, self._cpu.isa)
        whole, rest = divmod(product.columns, width)
        with loops.loop("row", count) as i:
            for wide in loops.cases(left // width, [(whole, width), (1, rest)]):
                with loops.only_if([left < product.columns]), loops.vector(wide) as j:
                    product.write(loops, top + i, left + j, expr.load(done, i * width + j))


def product(found: Product, cpu: Cpu) -> Phase:
    return _Writer(found, cpu).phase()


def rounding(operands: Mapping[str, Memory], out: Memory, parts: int, zero: int | None) -> Phase:
    loops, count, length = Loops(), math.prod(out.shape[:-1]), RUN // parts
    task = loops.variable("task", tasks := ceil_div(count, _RUNS_OF_A_TASK))

    def across(operation: str, buffer: tirx.Var, start: int, lanes: int) -> Expr:
        name = f"llvm.vector.reduce.{operation}"
        return loops.keep(tirx.call_llvm_pure_intrin("int32", name, vector(buffer, start, lanes)))

    first = task * _RUNS_OF_A_TASK
    with loops.loop("run", tirx.min(expr.index(count) - first, _RUNS_OF_A_TASK)) as run:
        x, at = operands["x"].buffer, (first + run) * out.shape[-1]
        words = loops.local("words", RUN, "int32")
        with loops.vector(RUN) as k:
            loops.store(words, k, packed.magnitude(expr.load(x, (first + run) * RUN + k)))
        peak = across("smax", words, 0, RUN)
        scale, inverse = loops.keep(packed.scale_of(peak)), loops.keep(packed.inverse_of(peak))
        with loops.vector(RUN) as k:
            loops.store(
                words, k, packed.nearest(Mul(expr.load(x, (first + run) * RUN + k), inverse))
            )
        codes = vector(words, 0, RUN).astype(f"int8x{RUN}")
        put(loops, vector(out.buffer, at, STEPS), tirx.reinterpret(f"int32x{STEPS}", codes))
        loops.store(out.buffer, at + packed.SCALE, tirx.reinterpret("int32", scale))
        for part in range(parts):
            total = across("add", words, part * length, length)
            loops.store(out.buffer, at + packed.OFFSETS + part, packed.offset(zero, total, scale))
    return loops.phase(task, tasks, out.buffer)
