"""This schedule takes matmuls and convolutions: any contraction that reuses each factor.

One factor, B, is packed into panels as wide as the register tile. The other, A, is read where it
lies, an element at a time, so a convolution needs no im2col and a transpose costs nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from tvm import tirx
from tvm.tirx import Expr, Var

from schedules.contractions import Contraction
from schedules.cpu import amx, dots, generic, registers, tiling, vector
from schedules.cpu.intrinsics import hidden
from schedules.hardware import Cpu, InstructionSet
from schedules.loops import Loops, Phase
from schedules.nest import Axis, Nest, along, contiguous_runs, positions, typical_volume, volume
from topi_ext import expr, narrow
from topi_ext.expr import Index, ceil_div
from topi_ext.sizes import Extent, exact_quotient, example, is_fixed, maximum, minimum, same

_TILES_TO_WIDEN = 4


def schedule(contraction: Contraction, cpu: Cpu) -> list[Phase]:
    """Return the phases that prepare the factors, and then the phase that multiplies them."""
    before, packing, multiplying = _parts(contraction, cpu)
    return [*(x for nest in before for x in generic.schedule(nest, cpu)), packing, multiplying]


def within(contraction: Contraction, cpu: Cpu, changing: set[Var]) -> tuple[list[Phase], Phase]:
    """Schedule a contraction that one thread runs again whenever some variables and buffers change.

    Return the phases to run beforehand, and the one to run each time.
    """
    before, packing, multiplying = _parts(contraction, replace(cpu, cores=1))
    loops, once = Loops(), list[Phase]()
    for nest in before:
        read = {x.source for x in expr.loads(*nest.expressions)} | expr.variables(*nest.expressions)
        for phase in generic.schedule(nest, cpu):
            if read.isdisjoint(changing):
                once.append(phase)
            else:
                loops.include(phase, as_scratch=True)
    loops.include(multiplying)
    return [*once, packing], loops.phase(expr.index_var("task"), 1, *multiplying.writes)


def _parts(contraction: Contraction, cpu: Cpu) -> tuple[list[Nest], Phase, Phase]:
    if product := amx.match(contraction, cpu):
        packing = _pack(product.contraction, product.tiling)
        multiplying = amx.Multiply(product, packing.writes[0], cpu).phase(
            is_whole_task=cpu.cores > 1
        )
        return [], packing, multiplying
    dtype = expr.dtype_of(contraction.b)
    dot, contraction, before = dots.in_words(contraction, cpu) or (None, contraction, [])
    sizes, lanes = _sizes(contraction), cpu.lanes(expr.element_bytes(dtype))
    lanes = lanes if dot else min(lanes, 1 << (sizes.n - 1).bit_length())
    tiles = tiling.choose(sizes, cpu, lanes)
    half = None if dot or not tiles.panels_outside else narrow.before_widening(contraction.b)
    packing = _pack(contraction if half is None else replace(contraction, b=half), tiles)
    multiply = _Multiply(contraction, sizes, tiles, packing.writes[0], dot, cpu.isa)
    return before, packing, multiply.phase()


def _sizes(contraction: Contraction) -> tiling.Sizes:
    batch, m, k = map(typical_volume, (contraction.batch, contraction.m, contraction.k_axes))
    element_bytes = expr.element_bytes(expr.dtype_of(contraction.b))
    a_size = max(expr.typical_size(access.source) for access in expr.loads(contraction.a))
    return tiling.Sizes(
        batch=batch,
        m=m,
        n=typical_volume(contraction.n),
        k=k,
        element_bytes=element_bytes,
        row_run=typical_volume(contraction.m[-1:]),
        row_bytes=min(k, ceil_div(a_size, m)) * element_bytes,
        k_unit=k // typical_volume(contraction.k[0]) if is_fixed(volume(contraction.k_axes)) else k,
        symbolic_m=not is_fixed(volume(contraction.m)),
        symbolic_run=not is_fixed(volume(contraction.m[-1:])),
        at_hand=(
            max(example(volume(contraction.batch)), 1),
            max(example(volume(contraction.m)), 1),
        ),
    )


def _overlapping_tap(contraction: Contraction) -> Axis | None:
    """Return the sum's last axis, if within a few steps it reads what the next row reads."""
    tap, access = contraction.k_axes[-1], expr.loads(contraction.a)[0]
    if not contraction.m or expr.guards(contraction.a):
        return None
    step, row = (abs(expr.stride(access, axis.var) or 0) for axis in (tap, contraction.m[-1]))
    return tap if 0 < row <= step * min(3, tap.typical // 2) else None


def _panels(loops: Loops, panel: Expr, n: Extent, width: int) -> Iterator[Extent]:
    """Specialise on how many columns the panel has."""
    return loops.cases(panel, [(n // width, width), (1, n % width)])


def _pack(contraction: Contraction, tiles: tiling.Tiling) -> Phase:
    """Return the phase that packs B as [batch, panel, k, column], with zeros past the end."""
    dtype, width = expr.dtype_of(contraction.b), tiles.width
    n, depth = volume(contraction.n), volume(contraction.k_axes)
    panel = Axis.new("panel", ceil_div(n, width))
    tasks = volume(contraction.batch) * panel.extent
    packed = expr.buffer("packed", tasks * depth * width, dtype)
    loops = Loops()
    task = loops.variable("task", tasks)
    where = positions((*contraction.batch, panel), task)
    number = where.pop(panel.var)
    is_contiguous = len(contiguous_runs(contraction.n, contraction.b)) == 1 and all(
        expr.stride(access, contraction.n[-1].var) in (0, 1) for access in expr.loads(contraction.b)
    )
    for columns in _panels(loops, number, n, width):
        with ExitStack() as stack:
            steps = [
                stack.enter_context(loops.loop("k", axis.extent)) for axis in contraction.k_axes
            ]
            where |= {axis.var: k for axis, k in zip(contraction.k_axes, steps, strict=True)}
            row = (task * depth + expr.ravel(steps, [a.extent for a in contraction.k_axes])) * width
            for j in loops.vectors(0 if same(columns, width) else width, tiles.lanes):
                loops.store(packed, row + j, tirx.const(0, dtype))
            for j in loops.vectors(columns, tiles.lanes if is_contiguous else 1):
                column = (along if is_contiguous else positions)(contraction.n, number * width + j)
                loops.store(packed, row + j, expr.substitute(contraction.b, where | column))
    return loops.phase(task, tasks, packed)


class _Multiply:
    """This class writes the loops that multiply the factors. A task is one block of the output."""

    def __init__(
        self,
        contraction: Contraction,
        sizes: tiling.Sizes,
        tiles: tiling.Tiling,
        packed: Var,
        dot: dots.Dot | None,
        isa: InstructionSet,
    ) -> None:
        self.dot, self.isa = dot, isa
        self.contraction, self.sizes, self.tiles, self.packed = contraction, sizes, tiles, packed
        self.dtype = dot.total_type if dot else expr.dtype_of(contraction.b)
        self.n, self.k = volume(contraction.n), volume(contraction.k_axes)
        self.in_run = contraction.m[-1:] if tiles.run == sizes.row_run else contraction.m
        self.runs = contraction.m[: len(contraction.m) - len(self.in_run)]
        self.run = volume(self.in_run)
        # A run of symbolic length takes the tallest of these that fits. Its last tile steps back.
        self.heights = sorted({1, ceil_div(tiles.rows, 2), tiles.rows})
        steps = itertools.pairwise(self.heights)
        self.height = 1 + sum((b - a) * minimum(self.run // b, 1) for a, b in steps)
        self.tiles_per_run = ceil_div(self.run, tiles.rows if is_fixed(self.run) else self.height)
        self.steps_back = not is_fixed(self.run)
        if is_fixed(self.run) and not contraction.nest.is_in_place:
            self.height = ceil_div(self.run, self.tiles_per_run)
            self.steps_back = tiling.is_nearly_even(self.run, tiles.rows)
        self.tile_count = volume(self.runs) * self.tiles_per_run
        self.panel_count = ceil_div(self.n, tiles.width)
        self.k_blocks = ceil_div(sizes.k, tiles.block_k)
        self.loops = Loops()
        # LLVM would keep what neighbouring rows' windows share in registers, and spill the sums.
        self.tap = _overlapping_tap(contraction)
        self.one = self.loops.let("one", hidden(expr.index(1))) if self.tap else None

        rows = Axis.new("rows", ceil_div(self.tile_count, tiles.block_tiles))
        block_tiles = tiles.block_tiles
        if not rows.is_fixed and tiles.panels_outside:
            block_tiles = ceil_div(self.tile_count, maximum(rows.extent, 1))
        columns = Axis.new("columns", ceil_div(self.panel_count, tiles.block_panels))
        # Tasks follow the output through memory, so the groups of a convolution come inside rows.
        axes = contraction.nest.axes
        first_row = axes.index(contraction.m[0]) if contraction.m else len(axes)
        outer = [axis for axis in contraction.batch if axes.index(axis) < first_row]
        order = (*outer, rows, *contraction.batch[len(outer) :], columns)
        self.tasks = volume(order)
        self.task = self.loops.variable("task", self.tasks)
        self.where = positions(order, self.task)
        self.first_tile = self.where.pop(rows.var) * block_tiles
        self.first_panel = self.where.pop(columns.var) * tiles.block_panels
        self.block_tiles = _remaining(self.tile_count, self.first_tile, block_tiles)
        self.block_panels = _remaining(self.panel_count, self.first_panel, tiles.block_panels)

        # Sums wait in scratch between blocks of k, for an epilogue that would spill them, and
        # where a symbolic size says how many columns are real or which rows are yet to be stored.
        self.skips = contraction.nest.is_in_place and not is_fixed(self.run)
        # Sums of bytes are so quick that it pays to overlap even a residual's requantisation.
        is_quick = self.dtype == "int32" and isa.registers > 16
        self.is_long = vector.is_long(contraction.nest.value, 3 if is_quick else 1)
        self.pitch = tiles.block_panels * tiles.width
        self.staging: Var | None = None
        if self.k_blocks > 1 or self.is_long or not is_fixed(self.n) or self.skips:
            size = tiles.block_tiles * tiles.rows * self.pitch
            self.staging = self.loops.scratch("sums", size, self.dtype)
        # A B of 16-bit floats is widened as it is used, or once for a block of several tiles.
        self.is_half, self.wide = not dot and str(packed.dtype) != self.dtype, None
        if self.is_half and tiles.block_tiles >= _TILES_TO_WIDEN and is_fixed(self.k):
            self.wide = self.loops.scratch("wide", tiles.block_k * tiles.width, self.dtype)

    def phase(self) -> Phase:
        loops, tiles = self.loops, self.tiles
        with loops.loop("k_block", self.k_blocks) as k_block, ExitStack() as stack:
            if tiles.panels_outside:
                panel = stack.enter_context(loops.loop("panel", self.block_panels))
            if self.wide is not None:
                self._widen(k_block * tiles.block_k, panel)
            tile = stack.enter_context(loops.loop("tile", self.block_tiles))
            for rows in self._heights(tile):
                with ExitStack() as inner:
                    if not tiles.panels_outside:
                        panel = inner.enter_context(loops.loop("panel", self.block_panels))
                    n = self.n if is_fixed(self.n) else tiles.width
                    for columns in _panels(loops, self.first_panel + panel, n, tiles.width):
                        self._tile(k_block, tile, panel, rows, columns)
        if self.is_long:
            registers.clobber(loops, self.isa)
        if self.staging is not None:
            self._finish_block()
        return loops.phase(self.task, self.tasks, self.contraction.nest.buffer)

    def _widen(self, start: Expr, panel: Expr) -> None:
        loops, width = self.loops, self.tiles.width
        with loops.loop("k", _remaining(self.k, start, self.tiles.block_k)) as k:
            for j in loops.vectors(width, self.tiles.lanes, tirx.ForKind.UNROLLED):
                half = expr.load(self.packed, self._panel_start(panel, start + k) + j)
                loops.store(self.wide, k * width + j, narrow.widened(half))

    def _heights(self, tile: Expr) -> Iterator[int]:
        """Specialise on how many rows a tile has."""
        if is_fixed(self.run) and self.steps_back:
            return iter([self.height])
        if is_fixed(self.run):
            number = (self.first_tile + tile) % self.tiles_per_run
            return self.loops.cases(number, tiling.even_parts(self.run, self.tiles.rows))
        gaps = [b - a for a, b in itertools.pairwise(self.heights)]
        counts = list(zip([*gaps, 1], self.heights, strict=True))
        return self.loops.cases(expr.index(self.height - 1), counts)

    def _span(self, tile: Index) -> tuple[Expr, Expr, Expr]:
        """Return the run that a tile of this block is in, the tile's first row, and its height."""
        run, number = expr.unravel(self.first_tile + tile, (0, self.tiles_per_run))
        if self.steps_back:
            last = tirx.max(expr.index(self.run - self.height), 0)
            return run, tirx.min(number * self.height, last), expr.index(self.height)
        (taller, _), (_, height) = tiling.even_parts(self.run, self.tiles.rows)
        top = number * height + tirx.min(number, expr.index(taller))
        return run, top, (number < taller).astype(expr.INDEX) + height

    def _row(self, run: Expr, row: Expr) -> dict[Var, Index]:
        return self.where | positions(self.runs, run) | positions(self.in_run, row)

    def _staged(self, tile: Index, row: Index, column: Index) -> Expr:
        return (tile * self.tiles.rows + row) * self.pitch + column

    def _panel_start(self, panel: Index, k: Index) -> Expr:
        batch = self.contraction.batch
        number = expr.ravel([self.where[a.var] for a in batch], [a.extent for a in batch])
        number = number * self.panel_count + self.first_panel + panel
        return (number * self.k + k) * self.tiles.width

    def _tile(self, k_block: Expr, tile: Expr, panel: Expr, rows: int, columns: int) -> None:
        loops, left = self.loops, panel * self.tiles.width
        run, top = (loops.let("top", each) for each in self._span(tile)[:2])
        held = self.dot.held(rows) if self.dot else rows
        sums = registers.Sums(loops, held, columns, self.tiles.lanes, self.dtype)

        def step(where: dict[Var, Index], k: Expr) -> None:
            if self.tap:
                where = where | {self.tap.var: where[self.tap.var] * self.one}

            def a(i: Index) -> Expr:
                return expr.substitute(self.contraction.a, where | self._row(run, top + i))

            def b(j: Index) -> Expr:
                if self.wide is not None:
                    row = k - k_block * self.tiles.block_k
                    return expr.load(self.wide, row * self.tiles.width + j)
                value = expr.load(self.packed, self._panel_start(panel, k) + j)
                return narrow.widened(value) if self.is_half else value

            if self.dot:
                self.dot.add(sums, list(map(a, range(rows))), b(0))
            else:
                sums.add(lambda i, j: tirx.Mul(a(i), b(j)))

        for where, k in self._steps(sums, k_block, tile, panel):
            step(where, k)
        if self.dot:
            self.dot.finish(sums, rows)
        if self.staging is None:
            for i, j, total in sums.cells(columns):
                self._store(self._row(run, top + i), left + j, total)
            return
        if self.k_blocks > 1:
            with loops.when(k_block > 0):
                sums.add(lambda i, j: expr.load(self.staging, self._staged(tile, i, left + j)))
        for i, j, total in sums.cells():
            loops.store(self.staging, self._staged(tile, i, left + j), total)

    def _steps(
        self, sums: registers.Sums, k_block: Expr, tile: Expr, panel: Expr
    ) -> Iterator[tuple[dict[Var, Index], Expr]]:
        """Open the loops over a block of k, yielding A's position and the row of B."""
        loops, runs = self.loops, self.contraction.k
        extents = [volume(run) for run in runs]
        per_block = self.tiles.block_k // self.sizes.k_unit if self.k_blocks > 1 else extents[0]
        start = k_block * per_block
        counts = [_remaining(extents[0], start, per_block), *extents[1:]]
        innermost = [extents[-1], per_block] if len(runs) == 1 else [extents[-1]]
        # LLVM would regroup a longer sum of integers, and run out of registers.
        is_regrouped = "float" not in self.dtype and not (self.dot and self.dot.steps > 2)
        unroll = 1 if is_regrouped else registers.unrolling(sums, *innermost)

        def position(*steps: Expr) -> tuple[dict[Var, Index], Expr]:
            steps = (steps[0] + start, *steps[1:])
            where = {
                var: at
                for pair in zip(runs, steps, strict=True)
                for var, at in along(*pair).items()
            }
            return where, expr.ravel(steps, extents)

        with ExitStack() as stack:
            outer = [stack.enter_context(loops.loop("k", count)) for count in counts[:-1]]
            with loops.loop("k", counts[-1] // unroll) as step:
                if self.tiles.panels_outside:
                    most = [per_block, *extents[1:]]
                    most[-1] //= unroll
                    done = expr.ravel([tile, *outer, step], [0, *most])
                    self._prefetch(k_block, panel, done, unroll)
                with loops.unrolled("k", unroll) as k:
                    yield position(*outer, step * unroll + k)
            if not all(same(n % unroll, 0) for n in innermost):
                with loops.loop("k", counts[-1] % unroll) as k:
                    yield position(*outer, counts[-1] // unroll * unroll + k)

    def _prefetch(self, k_block: Expr, panel: Expr, step: Expr, unroll: int) -> None:
        """Fetch the next part of B a little at a time, while the rows use this one."""
        tiles = self.tiles
        if same(self.tile_count, 1):
            return  # B is simply streamed, which the hardware follows
        following = self._panel_start(panel + 1, k_block * tiles.block_k)
        if self.k_blocks > 1:
            next_block = self._panel_start(0, (k_block + 1) * tiles.block_k)
            next_task = self._panel_start(panel + 1, 0)
            after = tirx.Select(k_block + 1 < self.k_blocks, next_block, next_task)
            following = tirx.Select(panel + 1 < self.block_panels, following, after)
        advance = ceil_div(unroll * tiles.width, tiles.block_tiles)
        registers.prefetch(self.loops, self.packed, following + step * advance, advance)

    def _finish_block(self) -> None:
        loops, tiles = self.loops, self.tiles
        block = self.first_panel // tiles.block_panels
        lanes = tiles.lanes * vector.interleaving(self.contraction.nest.value)
        for columns in _panels(loops, block, self.n, self.pitch):
            with loops.loop("tile", self.block_tiles) as tile:
                run, top, height = (loops.let("top", each) for each in self._span(tile))
                due = (self.first_tile + tile) % self.tiles_per_run * height
                with loops.loop("row", height) as i, loops.only_if([top + i >= due] * self.skips):
                    for j in loops.vectors(columns, lanes):
                        total = expr.load(self.staging, self._staged(tile, i, j))
                        self._store(self._row(run, top + i), j, total)

    def _store(self, where: dict[Var, Index], column: Expr, total: Expr) -> None:
        nest = self.contraction.nest
        assert nest.reduction is not None
        where = where | along(self.contraction.n, self.first_panel * self.tiles.width + column)
        value = expr.substitute(nest.value, where | {nest.reduction.results[0]: total})
        self.loops.store(nest.buffer, expr.substitute(nest.offset, where), value)


def _remaining(total: Extent, start: Expr, most: Extent) -> Index:
    """Return the length of the block that begins at `start`."""
    is_whole = exact_quotient(total, most) is not None
    return most if is_whole else tirx.min(expr.index(most), total - start)
