"""This schedule multiplies by a packed matrix, with a warp's threads on the columns of a panel.

For a few rows, the warps of a block share out the runs, so that many reads are in flight. For more,
each thread keeps a tile of rows and panels. Rounded activations go by dot products of bytes.
"""

from __future__ import annotations

import functools

from tvm import tirx
from tvm.tirx import Add, Expr

from schedules.gpu.combine import combine
from schedules.gpu.kernel import Kernel, floor_power
from schedules.hardware import Gpu
from schedules.loops import Phase
from schedules.packed import Columns, Dot, Product, Tile
from topi_ext import expr, packed, sizes
from topi_ext.expr import ceil_div
from topi_ext.packed import PANEL

_FEW_ROWS = 8
# A thread's tile has these rows and panels.
_HEIGHT, _WIDTH = 8, 2


class _Dp4a(Dot):
    bits = 7  # the instruction takes the codes as signed

    def add(self, total: Expr, codes: Expr, activations: Expr) -> Expr:
        return tirx.call_pure_extern("int32", "__dp4a", codes, activations, total)


class _Bytes(Dot):
    def add(self, total: Expr, codes: Expr, activations: Expr) -> Expr:
        fields = (codes >> packed.integer(8 * i) & packed.integer(0xFF) for i in range(4))
        terms = (x * packed.signed_byte(activations, i) for i, x in enumerate(fields))
        return functools.reduce(Add, terms, total)


def schedule(found: Product, gpu: Gpu) -> list[Phase]:
    """Return a kernel for a few rows and one for more. The one that a call skips has no blocks."""
    is_many = sizes.minimum(found.rows // _FEW_ROWS, 1)
    ways = (_few, 1 - is_many), (_many, is_many)
    dot = _Dp4a() if gpu.kind == "cuda" else _Bytes()
    return [way(found, Kernel(gpu), dot, x) for way, x in ways if not sizes.same(x, 0)]


def _block(gpu: Gpu, most: int) -> tuple[int, int]:
    """Return how many threads lie along a panel, and how many such lines a block has."""
    lanes = min(PANEL, floor_power(gpu.threads))
    return lanes, 1 if gpu.is_cpu else floor_power(min(gpu.threads // lanes, most))


def _few(found: Product, kernel: Kernel, dot: Dot, is_used: sizes.Extent) -> Phase:
    lanes, lines = _block(kernel.gpu, found.runs)
    strips = found.panels * PANEL // lanes
    with kernel.launch(found.rows * strips * is_used, lanes * lines) as block:
        (row, strip), (line, lane) = (
            expr.unravel(block, (0, strips)),
            expr.unravel(kernel.thread, (0, lanes)),
        )
        row = kernel.let("row", row)
        column = kernel.position("column", strip * lanes + lane, found.panels * PANEL)
        place = column // PANEL, column % PANEL
        columns = Columns(found, lambda _: place, kernel.gpu.kind == "cuda")
        tile = Tile(kernel, found, dot, [row], 1)
        for run in kernel.shared_out(found.runs, line, lines):
            tile.add_run(columns, run)
        own = [expr.load(tile.totals, 0)]
        (total,) = combine(kernel, lambda a, b: [Add(a[0], b[0])], own, lines, lanes)
        with kernel.only_if([line < 1, column < found.columns]):
            found.write(kernel, row, column, total)
    return kernel.writing(found.nest.buffer)


def _many(found: Product, kernel: Kernel, dot: Dot, is_used: sizes.Extent) -> Phase:
    lanes, lines = _block(kernel.gpu, 4)
    strips = ceil_div(found.panels, _WIDTH) * PANEL // lanes
    bands, last = ceil_div(found.rows, lines * _HEIGHT), expr.index(found.rows - 1)
    with kernel.launch(strips * bands * is_used, lanes * lines) as block:
        (strip, band), (line, lane) = (
            expr.unravel(block, (0, bands)),
            expr.unravel(kernel.thread, (0, lanes)),
        )
        top = kernel.let("top", (band * lines + line) * _HEIGHT)
        first = kernel.let("panel", strip // (PANEL // lanes) * _WIDTH)
        column = kernel.let("column", strip % (PANEL // lanes) * lanes + lane)
        rows = [kernel.let("row", tirx.min(top + i, last)) for i in range(_HEIGHT)]
        columns = Columns(
            found,
            lambda j: (tirx.min(first + j, found.panels - 1), column),
            kernel.gpu.kind == "cuda",
        )
        tile = Tile(kernel, found, dot, rows, _WIDTH)
        with kernel.loop("run", found.runs) as run:
            tile.add_run(columns, run, 4)
        with kernel.unrolled("row", _HEIGHT) as i, kernel.unrolled("panel", _WIDTH) as j:
            at = (first + j) * PANEL + column
            with kernel.only_if([top + i <= last, at < found.columns]):
                found.write(kernel, top + i, at, expr.load(tile.totals, i * _WIDTH + j))
    return kernel.writing(found.nest.buffer)
