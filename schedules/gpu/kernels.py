"""Each nest becomes a kernel: a tiled contraction, or a block or a thread for each output."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from tvm import tirx
from tvm.tirx import Expr, Var

from schedules import contractions, ieee, knobs
from schedules.gpu.combine import combine_across_threads
from schedules.gpu.intrinsics import rounded
from schedules.hardware import Gpu
from schedules.loops import Loops, Phase
from schedules.nest import Axis, Nest, merge_contiguous, positions, typical_volume, volume
from schedules.packing import repack
from schedules.partial import in_parts
from topi_ext import expr
from topi_ext.expr import Index, ceil_div
from topi_ext.sizes import Extent, is_fixed, typical

# Fewer outputs than this don't fill a GPU with a thread each.
_FEW = 16384
# A thread of a contraction sums at most this many rows by this many columns.
_MOST_EACH = 4
_MOST_BLOCKS = (1 << 31) - 1


def schedule(nest: Nest, gpu: Gpu, constants: Collection[Var]) -> tuple[list[Nest], list[Phase]]:
    """Return the nests that pack the weights of `nest`, and the kernels that compute it."""
    nest = merge_contiguous(ieee.exact_nest(nest, lambda node: rounded(node, gpu.kind)))
    sizes = (x for x in (16, 64, 128, 256) if x <= gpu.threads)
    gpu = replace(gpu, threads=knobs.choose("threads", gpu.threads, sizes))
    side = 1 << (gpu.threads.bit_length() - 1) // 2
    found = contractions.match(nest, constants)
    if found and min(typical_volume(found.m), typical_volume(found.n)) >= 8 and side >= 4:
        in_order = nest.with_axes(nest.axes, found.k_axes)
        packed, packings = repack(in_order, constants)
        found = contractions.match(packed, {*constants, *(x.buffer for x in packings)}) or found
        _contraction(loops := _Kernel(), found, side, gpu.units)
        return packings, [loops.writing(nest)]

    wanted = _FEW // gpu.threads // typical_volume(nest.axes) * 4
    packings, phases = [], []
    for part in in_parts(nest, min(typical_volume(nest.reduce_axes) // (16 * gpu.threads), wanted)):
        main, length = part.main_load(), typical_volume(part.reduce_axes)
        is_contiguous = (
            length > 1 and main is not None and expr.stride(main, part.reduce_axes[-1].var) == 1
        )
        loops = _Kernel()
        is_shared = is_contiguous or typical_volume(part.axes) < _FEW // 16
        # Ragged rows are mostly short, but a lone one would leave all threads but one idle.
        may_share = length >= 64 and (not nest.is_ordered or (nest.limits and not nest.axes))
        if may_share and knobs.choose("block_per_output", is_shared, (False, True)):
            _block_per_output(loops, part, gpu.threads)
        else:
            packed, more = repack(part, constants)
            packings += more
            _thread_per_output(loops, packed, gpu.threads)
        phases.append(loops.writing(part))
    return packings, phases


class _Kernel(Loops):
    def blocks(self, count: Extent) -> AbstractContextManager[Expr]:
        """Open the loop over blocks. The launch, not the code, gives a symbolic count."""
        self._count = count
        return self.threads("blockIdx.x", count if is_fixed(count) else _MOST_BLOCKS)

    def writing(self, nest: Nest) -> Phase:
        return Phase(
            expr.index_var("task"), self._count, self.finish(), (nest.buffer,), on_gpu=True
        )


def _store(loops: Loops, nest: Nest, where: dict[Var, Index], totals: Sequence[Expr] = ()) -> None:
    results = nest.reduction.results if nest.reduction else ()
    value = expr.substitute(nest.value, where | dict(zip(results, totals, strict=True)))
    loops.store(nest.buffer, loops.analyzer.simplify(expr.substitute(nest.offset, where)), value)


def _reduce(loops: Loops, nest: Nest, steps: Iterator[dict[Var, Index]]) -> list[Expr]:
    """Fold the sources at each of `steps`, a generator that opens the loops."""
    reduction = nest.reduction
    if reduction is None:
        return []
    cells = [loops.local("sum", 1, expr.dtype_of(x)) for x in reduction.identities]
    totals = [expr.load(cell, 0) for cell in cells]
    for cell, identity in zip(cells, reduction.identities, strict=True):
        loops.store(cell, 0, identity)
    for where in steps:
        terms = [expr.substitute(source, where) for source in nest.sources]
        updates = [loops.keep(update) for update in reduction.combine(totals, terms)]
        for cell, update in zip(cells, updates, strict=True):
            loops.store(cell, 0, update)
    return totals


def _thread_per_output(loops: _Kernel, nest: Nest, most: int) -> None:
    def steps(where: dict[Var, Index], axes: Sequence[Axis]) -> Iterator[dict[Var, Index]]:
        if not axes:
            yield where
            return
        with loops.loop("k", nest.length(axes[0], where)) as k:
            yield from steps(where | {axes[0].var: k}, axes[1:])

    count = volume(nest.axes)
    threads = min(most, typical(count))
    with (
        loops.blocks(ceil_div(count, threads)) as block,
        loops.threads("threadIdx.x", threads) as thread,
        loops.only_if([block * threads + thread < count]),
    ):
        where = positions(nest.axes, block * threads + thread)
        _store(loops, nest, where, _reduce(loops, nest, steps(where, nest.reduce_axes)))


def _block_per_output(loops: _Kernel, nest: Nest, most: int) -> None:
    assert nest.reduction is not None
    lengths = [nest.length(axis, {}) for axis in nest.reduce_axes]
    length, usual = math.prod(lengths), typical(volume(nest.reduce_axes))
    threads = most if nest.limits else min(most, 1 << (usual // 2).bit_length() - 1)
    with (
        loops.blocks(volume(nest.axes)) as block,
        loops.threads("threadIdx.x", threads) as thread,
    ):
        where = positions(nest.axes, block)

        def steps() -> Iterator[dict[Var, Index]]:
            with (
                loops.loop("k", ceil_div(length, threads)) as k,
                loops.only_if([k * threads + thread < length]),
            ):
                at = expr.unravel(k * threads + thread, lengths)
                yield where | {axis.var: i for axis, i in zip(nest.reduce_axes, at, strict=True)}

        own = _reduce(loops, nest, steps())
        totals = combine_across_threads(loops, nest.reduction, own, [(thread, threads)])
        with loops.when(thread < 1):
            _store(loops, nest, where, totals)


def _contraction(
    loops: _Kernel, contraction: contractions.Contraction, side: int, units: int
) -> None:
    """Write a contraction whose blocks stage strips of both factors in shared memory.

    Each thread sums a few rows by a few columns.
    """
    in_a = expr.variables(contraction.a)
    batch = [axis for axis in contraction.batch if axis.var in in_a]
    rows, columns = (
        contraction.m,
        [axis for axis in contraction.batch if axis not in batch] + contraction.n,
    )
    m, n, k = volume(rows), volume(columns), volume(contraction.k_axes)
    tall, wide = (
        min(_MOST_EACH, 1 << (ceil_div(typical(x), side) - 1).bit_length()) for x in (m, n)
    )
    while tall * wide > 1 and (
        typical(volume(batch) * ceil_div(m, tall * side) * ceil_div(n, wide * side)) < units
    ):
        tall, wide = (tall // 2, wide) if tall > wide else (tall, wide // 2)
    tall, wide = knobs.choose("tall", tall, (1, 2, 4, 8)), knobs.choose("wide", wide, (1, 2, 4, 8))
    grid = [
        *batch,
        Axis.new("i", ceil_div(m, tall * side)),
        Axis.new("j", ceil_div(n, wide * side)),
    ]
    dtype = expr.dtype_of(contraction.a)
    zero = tirx.const(0, dtype)
    with (
        loops.blocks(volume(grid)) as block,
        loops.threads("threadIdx.x", side * side) as thread,
    ):
        where = positions(grid, block)
        top, left = (
            where.pop(grid[-2].var) * (tall * side),
            where.pop(grid[-1].var) * (wide * side),
        )
        y, x = expr.unravel(thread, (side, side))

        def strip(
            factor: Expr, axes: Sequence[Axis], first: Expr, each: int, start: Expr, into: Var
        ) -> None:
            # Neighbouring threads read neighbouring elements, whichever way those run.
            along_k = expr.stride(expr.loads(factor)[0], contraction.k_axes[-1].var) == 1
            across, depth = (y, x) if along_k else (x, y)
            with loops.unrolled("part", each) as part:
                i = part * side + across
                at = (
                    where
                    | positions(axes, first + i)
                    | positions(contraction.k_axes, start + depth)
                )
                inside = loops.analyzer.simplify(
                    tirx.And(first + i < volume(axes), start + depth < k)
                )
                value = expr.simplify(expr.substitute(factor, at), loops.analyzer)
                slot = depth * each * (side + 1) + i
                loops.store(into, slot, tirx.if_then_else(inside, value, zero))

        # One spare vector in each row keeps threads out of each other's memory banks.
        a, b = (
            loops.allocate(expr.buffer("strip", side * each * (side + 1), dtype, "shared"))
            for each in (tall, wide)
        )
        sums = loops.local("sum", tall * wide, dtype)
        with loops.unrolled("slot", tall * wide) as slot:
            loops.store(sums, slot, zero)
        with loops.loop("strip", ceil_div(k, side)) as number:
            loops.barrier()
            strip(contraction.a, rows, top, tall, number * side, a)
            strip(contraction.b, columns, left, wide, number * side, b)
            loops.barrier()
            with (
                loops.loop("k", side) as depth,
                loops.unrolled("i", tall) as i,
                loops.vector(wide) as j,
            ):
                term = tirx.Mul(
                    expr.load(a, (depth * (side + 1) + y) * tall + i),
                    expr.load(b, (depth * (side + 1) + x) * wide + j),
                )
                loops.store(sums, i * wide + j, tirx.Add(term, expr.load(sums, i * wide + j)))
        with loops.unrolled("i", tall) as i, loops.unrolled("j", wide) as j:
            row, column = top + y * tall + i, left + x * wide + j
            with loops.only_if([row < m, column < n]):
                at = where | positions(rows, row) | positions(columns, column)
                _store(loops, contraction.nest, at, [expr.load(sums, i * wide + j)])
