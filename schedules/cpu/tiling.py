"""This module chooses a contraction's register tile and cache blocks from the hardware."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from schedules import knobs
from schedules.hardware import Cpu
from schedules.nest import Nest, typical_volume
from topi_ext import expr
from topi_ext.expr import ceil_div

# Two multiply-add units with a latency of four cycles need eight independent sums, and a couple
# more to ride out late loads.
_SUMS_IN_FLIGHT = 10
# Rows a power of two apart all fall in one set of L1, which has at least this many ways.
_MOST_ROWS = 8
_MOST_VECTORS = 8
# Multiply-adds in the least task: a few microseconds.
_TASK = 100_000
# That share a pass over B, where a block is halved to make more tasks.
_FEWEST_TILES = 8
_FEWEST_TASKS = 16
# Bytes that a core gets from a shared cache, beside its arithmetic, for each multiply-add.
_FETCHED = 32


@dataclass(frozen=True)
class Sizes:
    """These sizes describe `batch` matmuls of an `m` by `k` matrix A and a `k` by `n` matrix B."""

    batch: int
    m: int
    n: int
    k: int
    element_bytes: int
    row_run: int
    """This many consecutive rows of A lie at a fixed distance from each other."""
    row_bytes: int
    """A takes this much memory per row, which is less than `k` elements where windows overlap."""
    k_unit: int
    """Blocks of the reduction must be a multiple of this."""
    symbolic_m: bool = False
    symbolic_run: bool = False
    """These two say that `m` or `row_run` is only typical, so that tiles can't be fitted to it."""
    at_hand: tuple[int, int] | None = None
    """These are `batch` and `m` in the call that the kernel is compiled for."""


@dataclass(frozen=True)
class Tiling:
    """A register tile is up to `rows` high and one panel, `vectors * lanes`, wide."""

    lanes: int
    vectors: int
    rows: int
    run: int
    """Tiles don't straddle a multiple of this many rows."""
    block_tiles: int
    block_panels: int
    block_k: int
    panels_outside: bool
    """If true, a panel of B passes over the block's rows; else a tile passes over its panels."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def even_parts(total: int, most: int) -> list[tuple[int, int]]:
    """Cut `total` into parts of at most `most` that differ by one, as (count, size) pairs."""
    count = ceil_div(total, most)
    size, larger = divmod(total, count)
    return [(larger, size + 1), (count - larger, size)]


def is_nearly_even(total: int, most: int) -> bool:
    """Return whether parts all of one size would do so little twice that one code should serve."""
    count = ceil_div(total, most)
    return -total % count * 100 <= total


def choose(sizes: Sizes, cpu: Cpu, lanes: int) -> Tiling:
    ruled = _by_rules(sizes, cpu, lanes)
    tiles, panels = (
        sizes.m // ruled.run * ceil_div(ruled.run, ruled.rows),
        ceil_div(sizes.n, ruled.width),
    )
    if cpu.has_many_cores:
        # Even the call at hand must fill the cores, if its sizes are less than the typical ones.
        batch, m = map(min, (sizes.batch, sizes.m), sizes.at_hand or (sizes.batch, sizes.m))
        own, down = replace(sizes, batch=batch), ceil_div(tiles * m, sizes.m)
        ruled = min(_smaller(ruled, down, panels), key=lambda x: _span(x, own, down, panels, cpu))
    depths = [x * sizes.k_unit for x in _lengths(sizes.k // sizes.k_unit) if x * sizes.k_unit >= 16]
    return replace(
        ruled,
        block_tiles=knobs.choose("block_tiles", ruled.block_tiles, _lengths(min(tiles, 128))),
        block_panels=knobs.choose("block_panels", ruled.block_panels, _lengths(min(panels, 64))),
        block_k=knobs.choose("block_k", ruled.block_k, depths),
        panels_outside=knobs.choose("panels_outside", ruled.panels_outside, (False, True)),
    )


def _smaller(most: Tiling, tiles: int, panels: int) -> Iterator[Tiling]:
    """Yield each way to cut the output into even blocks that are no larger, the largest first."""

    def lengths(whole: int, longest: int) -> list[int]:
        return sorted({ceil_div(whole, ceil_div(whole, n + 1)) for n in range(longest)})[::-1]

    for down in lengths(tiles, most.block_tiles):
        for across in lengths(panels, most.block_panels):
            yield replace(most, block_tiles=down, block_panels=across)


def _span(blocks: Tiling, sizes: Sizes, tiles: int, panels: int, cpu: Cpu) -> float:
    """Estimate the cycles until the last core is done. Each task fetches what its block reads."""
    tasks = (
        sizes.batch * ceil_div(tiles, blocks.block_tiles) * ceil_div(panels, blocks.block_panels)
    )
    rows, vectors = blocks.block_tiles * blocks.rows, blocks.block_panels * blocks.vectors
    fetched = rows * sizes.row_bytes + vectors * blocks.lanes * sizes.k * sizes.element_bytes
    # Cores don't finish together, so the last task counts for more.
    return (ceil_div(tasks, cpu.cores) + 0.25) * (rows * vectors * sizes.k + fetched / _FETCHED)


def _lengths(whole: int) -> list[int]:
    return [*(1 << bits for bits in range((whole - 1).bit_length())), whole]


def _by_rules(sizes: Sizes, cpu: Cpu, lanes: int) -> Tiling:
    rows, vectors, run = register_tile(sizes, cpu, lanes)
    width = vectors * lanes
    tiles = sizes.m // run * ceil_div(run, rows)
    panels = ceil_div(sizes.n, width)
    panel_bytes = sizes.k * width * sizes.element_bytes

    if panels * panel_bytes <= cpu.l2_bytes // 2 and tiles * sizes.batch >= 16:
        # All of B stays in L2, so each row of A and of the output is visited once, in order.
        block_tiles = min(tiles, ceil_div(_TASK, rows * sizes.n * sizes.k))
        return Tiling(lanes, vectors, rows, run, block_tiles, panels, sizes.k, False)

    # A block of A stays in L2 while the panels of B stream past it.
    block_k, block_panels, row_bytes = sizes.k, 1, sizes.row_bytes
    fits = cpu.l2_bytes // 2 // (rows * row_bytes)
    if tiles > 1 and (panel_bytes > cpu.l2_bytes // 4 or fits < min(tiles, 12)):
        most = max(1, cpu.l1_bytes // (width * sizes.element_bytes) // sizes.k_unit)
        units = sizes.k // sizes.k_unit
        block_k = ceil_div(units, ceil_div(units, most)) * sizes.k_unit
        row_bytes = min(row_bytes, block_k * sizes.element_bytes)
        block_panels = max(1, min(128 // width, panels // 4))
        row_bytes += block_panels * width * sizes.element_bytes
    most_tiles = max(1, cpu.l2_bytes // 2 // (rows * row_bytes))
    blocks = ceil_div(tiles, most_tiles)
    while not _shares_out(sizes.batch * blocks * ceil_div(panels, block_panels)):
        if block_panels > 1:
            block_panels -= 1
        elif tiles >= 2 * blocks * _FEWEST_TILES:
            blocks *= 2
        else:
            break
    return Tiling(lanes, vectors, rows, run, ceil_div(tiles, blocks), block_panels, block_k, True)


def is_summed_whole(nest: Nest, cpu: Cpu) -> bool:
    """Return whether a sum is too short to be cut in blocks, however many rows share it.

    Its rounding then doesn't depend on how the rows are divided among cores.
    """
    widest = _MOST_VECTORS * cpu.isa.vector_bytes
    is_short = typical_volume(nest.reduce_axes) * widest <= cpu.l2_bytes // 4
    return is_short or not expr.is_float(nest.sources[0])


def _shares_out(tasks: int) -> bool:
    return tasks >= _FEWEST_TASKS * (1 + tasks % 2)


def register_tile(sizes: Sizes, cpu: Cpu, lanes: int) -> tuple[int, int, int]:
    """Return the `rows`, `vectors` and `run` of the fastest register tile."""
    fitting = [tile[1:] for tile in sorted(_register_tiles(sizes, cpu, lanes))]
    return fitting[knobs.choose("register_tile", 0, range(min(len(fitting), 8)))]


def _register_tiles(sizes: Sizes, cpu: Cpu, lanes: int) -> Iterator[tuple[float, int, int, int]]:
    """Yield every tile that fits the registers, with an estimate of the time that it takes."""
    all_vectors = ceil_div(sizes.n, lanes)
    for vectors in range(1, min(all_vectors, _MOST_VECTORS) + 1):
        # Besides the sums: a row of B, and one element of A.
        most_rows = min((cpu.isa.registers - vectors - 1) // vectors, _MOST_ROWS)
        widths = [(all_vectors // vectors, vectors), (1, all_vectors % vectors)]
        for run in {sizes.m, sizes.row_run}:
            scattered = run > sizes.row_run
            is_symbolic = sizes.symbolic_m if scattered else sizes.symbolic_run
            for rows in range(1, min(most_rows, run) + 1):
                time = sum(
                    down * across * _tile_time(high, wide, sizes.k, scattered)
                    for down, high in (
                        [(run / rows + 0.5, rows)] if is_symbolic else even_parts(run, rows)
                    )
                    for across, wide in widths
                    if wide
                )
                yield time * (sizes.m // run), rows, vectors, run


def _tile_time(rows: int, vectors: int, k: int, scattered: bool) -> float:
    """Return a tile's half cycles. Loads overlap the arithmetic, but B's come from L2 at best."""
    sums = rows * vectors
    step = max(sums, rows + vectors, _SUMS_IN_FLIGHT) + 0.1 * rows + 0.5 * vectors
    return step * k + 2 * sums + (12 * rows if scattered else 0) + 10
