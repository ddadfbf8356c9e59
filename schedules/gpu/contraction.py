"""This schedule takes matmuls and convolutions, the latter with no im2col.

A block brings tiles of both factors to shared memory while it multiplies earlier ones. If there
are too few blocks for the GPU, several share each sum, and a second kernel adds up their parts.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tvm import tirx
from tvm.tirx import Expr, Var

from schedules.contractions import FEWEST_ROWS
from schedules.gpu import arithmetic, generic, ptx, tiles, tiling, vectors
from schedules.gpu.arithmetic import Arithmetic
from schedules.gpu.kernel import Kernel
from schedules.gpu.sums import Sums
from schedules.gpu.tiles import Factor, Tile
from schedules.gpu.tiling import Problem, Tiling
from schedules.hardware import Gpu
from schedules.loops import Phase
from schedules.nest import Axis, Nest, by_stride, flat_index, positions, typical_volume, volume
from topi_ext import expr, sizes
from topi_ext.expr import Index, ceil_div
from topi_ext.sizes import Extent

# A matrix of fewer elements than this is read quickly enough by tiles that are mostly empty.
_LARGE = 1 << 16


@dataclass(frozen=True, eq=False)
class Contraction:
    """The output's last axis is among the columns, `b`, unless both factors have it."""

    nest: Nest
    batch: Sequence[Axis]
    a: Factor
    b: Factor
    arithmetic: Arithmetic

    @property
    def along_k(self) -> tuple[bool, bool]:
        return self.a.along_k or self.arithmetic.needs_k, self.b.along_k or self.arithmetic.needs_k


def match(
    nest: Nest, gpu: Gpu, constants: Collection[Var], precision: str | None
) -> Contraction | None:
    """Return the nest as a contraction that reuses both factors enough for tiles, or else None."""
    factors = nest.reduction.factors if nest.reduction and nest.reduce_axes else None
    if factors is None or nest.is_ordered or expr.dtype_of(factors[0]) == "bool" or not nest.axes:
        return None
    a, b = factors[::-1] if nest.axes[-1].var not in expr.variables(factors[1]) else factors
    in_a, in_b = expr.variables(a), expr.variables(b)
    batch = [x for x in nest.axes if x.var in in_a and x.var in in_b]
    rows = [x for x in nest.axes if x.var not in in_b]
    columns = [x for x in nest.axes if x not in batch and x not in rows]
    if min(map(typical_volume, (rows, columns))) < FEWEST_ROWS or not all(map(expr.loads, (a, b))):
        return None
    data = next((x for x in expr.loads(a, b) if x.source not in constants), None)
    k_axes = by_stride(nest.reduce_axes, data)
    left, right = (
        Factor(arithmetic.narrowest(x), axes, k_axes) for x, axes in ((a, rows), (b, columns))
    )
    return Contraction(nest, batch, left, right, arithmetic.choose(a, b, gpu, precision))


def packed(found: Contraction, constants: Collection[Var]) -> tuple[Contraction, list[Nest]]:
    """Return the contraction with its weights as tiles want them, and the nests that copy them."""
    how, packings = found.arithmetic, []

    def pack(factor: Factor) -> Factor:
        used, loads = expr.variables(factor.value), expr.loads(factor.value)
        inner = (factor.axes, factor.k_axes) if how.needs_k else (factor.k_axes, factor.axes)
        axes = [x for each in (found.batch, *inner) for x in each if x.var in used]
        is_constant = all(x.source in constants for x in loads) and len(axes) == len(used)
        if not (is_constant and all(x.is_fixed for x in axes)):
            return factor
        value, own = how.rounded(factor.value), expr.linear(flat_index(axes)).strides
        is_ready = value.same_as(loads[0]) and all(expr.stride(value, x) == own[x] for x in own)
        if is_ready or volume(axes) > sum(expr.size_of(x.source) for x in loads):
            return factor
        buffer = expr.buffer("packed", volume(axes), expr.dtype_of(value))
        packings.append(Nest(tuple(axes), buffer, flat_index(axes), value))
        return replace(factor, value=expr.load(buffer, flat_index(axes)))

    return replace(found, a=pack(found.a), b=pack(found.b)), packings


def thin(found: Contraction) -> tuple[Nest, Extent] | None:
    """Return a nest for the calls with too few rows for tiles, and a size that is 1 in those.

    In other calls the size is 0, and the nest is empty.
    """
    rows, nest = found.a.axes, found.nest
    weights = typical_volume((*found.b.axes, *found.b.k_axes))
    if sizes.at_least(count := volume(rows), FEWEST_ROWS) or weights < _LARGE:
        return None
    is_thin = sizes.maximum(1 - count // FEWEST_ROWS, 0)
    row = Axis.new("row", sizes.minimum(count, FEWEST_ROWS) * is_thin)
    assert nest.reduction is not None
    product = tirx.Mul(*(found.arithmetic.widened(x.value) for x in (found.a, found.b)))
    nest = replace(nest, reduction=replace(nest.reduction, sources=(product,)))
    nest = nest.substitute(positions(rows, row.var))
    return nest.with_axes([row, *nest.axes], found.a.k_axes), is_thin


def choose(found: Contraction, gpu: Gpu) -> list[tuple[Tiling, Extent]]:
    return tiling.choose(_problem(found, gpu), gpu)


def _problem(found: Contraction, gpu: Gpu) -> Problem:
    dtype, pairs = found.arithmetic.dtype, list(zip((found.a, found.b), found.along_k, strict=True))
    batch, m, n, k = map(volume, (found.batch, found.a.axes, found.b.axes, found.a.k_axes))
    return Problem(
        *(batch, m, n, k),
        found.arithmetic,
        found.along_k,
        all(x.is_async(gpu, dtype, along_k) for x, along_k in pairs),
        all(x.along_k == along_k and x.width(dtype) >= 4 for x, along_k in pairs),
    )


def schedule(found: Contraction, chosen: Tiling, gpu: Gpu, is_used: Extent = 1) -> list[Phase]:
    """Return the kernels, which have no blocks in the calls where `is_used` is 0."""
    kernel, nest, shape, splits = Kernel(gpu), found.nest, chosen.shape, chosen.splits
    split = Axis.new("split", splits)
    row = Axis.new("i", ceil_div(volume(found.a.axes), shape.rows))
    column = Axis.new("j", ceil_div(volume(found.b.axes), shape.columns))
    grid = [split, *found.batch, row, column]
    is_split = sizes.minimum(splits - 1, 1)
    endings = {} if sizes.same(is_split, 1) else {False: nest}
    if not sizes.same(is_split, 0):
        endings[True], joining = _in_two(nest, split, is_split * is_used)
    with kernel.launch(volume(grid) * is_used, found.arithmetic.threads(shape)) as block:
        where = kernel.positions(grid, block)
        numbers = where.pop(row.var), where.pop(column.var)
        sums = _multiply(kernel, found, chosen, where, numbers, where[split.var])
        firsts = numbers[0] * shape.rows, numbers[1] * shape.columns
        for is_part, ending in endings.items():
            test = tirx.EQ(expr.index(is_split), expr.index(int(is_part)))
            with kernel.only_if([test] * (len(endings) - 1)):
                store(kernel, sums, ending, where, (found.a.axes, found.b.axes), firsts)
    phase = kernel.writing(*(x.buffer for x in endings.values()))
    if True not in endings:
        return [phase]
    second = generic.schedule(joining, gpu)
    return [phase, replace(second, tasks=second.tasks * is_split * is_used)]


def _in_two(nest: Nest, split: Axis, is_used: Extent) -> tuple[Nest, Nest]:
    """Return a nest that stores each part's sums, and one that adds them and finishes the work."""
    assert nest.reduction is not None
    (total,), axes = nest.reduction.results, (split, *nest.axes)
    parts = expr.buffer("parts", volume(axes) * is_used, expr.dtype_of(total))
    sources = (expr.load(parts, flat_index(axes)),)
    joined = replace(nest.reduction, axes=(split,), sources=sources)
    return Nest(axes, parts, flat_index(axes), total, nest.reduction), replace(
        nest, reduction=joined
    )


def _multiply(
    kernel: Kernel,
    found: Contraction,
    chosen: Tiling,
    where: Mapping[Var, Index],
    numbers: tuple[Index, Index],
    split: Index,
) -> Sums:
    """Write the loop over the sum. Each turn starts one pair of tiles and uses an earlier one."""
    how, shape, stages, depth = found.arithmetic, chosen.shape, chosen.stages, chosen.depth
    size, factors = chosen.size(_problem(found, kernel.gpu)), (found.a, found.b)
    memory = kernel.shared(stages * size, how.dtype)
    sums = how.sums(kernel, shape, found.along_k)
    steps = ceil_div(volume(found.a.k_axes), depth)
    each = ceil_div(steps, chosen.splits)
    count = expr.index(each)
    if not sizes.same(each * chosen.splits, steps):
        count = kernel.let("count", tirx.min(count, expr.index(steps) - split * count))
    pairs = zip(factors, found.along_k, strict=True)
    has_async = any(x.is_async(kernel.gpu, how.dtype, k) for x, k in pairs)

    def stage(number: Expr) -> tuple[Tile, Tile]:
        start = kernel.position("stage", number % stages, stages) * size
        first = Tile(memory, start, shape.rows, depth, found.along_k[0])
        return first, Tile(memory, start + first.size, shape.columns, depth, found.along_k[1])

    with kernel.loop("turn", count + (stages - 1)) as number:
        if has_async:
            kernel.emit(ptx.wait_for_copies(stages - 2))
        kernel.barrier()
        next_ones = [
            tiles.Fetch(kernel, factor, tile)
            for factor, tile in zip(factors, stage(number), strict=True)
        ]
        with kernel.when(number < count):
            step = kernel.position("step", split * expr.index(each) + number, steps)
            for fetch, own in zip(next_ones, numbers, strict=True):
                fetch.start(where, own, step)
        if has_async:
            kernel.emit(ptx.commit_copies())
        with kernel.when(number >= stages - 1):
            sums.add(*stage(number + 1))
        with kernel.when(number < count):
            for fetch in next_ones:
                fetch.finish()
    return sums


def store(
    kernel: Kernel,
    sums: Sums,
    nest: Nest,
    where: Mapping[Var, Index],
    axes: tuple[Sequence[Axis], Sequence[Axis]],
    firsts: tuple[Expr, Expr],
) -> None:
    """Store a nest's value for each of a thread's sums, given the block's first row and column."""
    (rows, columns), (top, left) = axes, firsts
    vector = vectors.Vector(kernel, vectors.widest(columns, sums.width))
    width, loop = vector.width, kernel.unrolled
    with loop("i", sums.tall) as i, kernel.only_if([top + sums.row(i) < volume(rows)]):
        at = {**where, **kernel.positions(rows, top + sums.row(i))}
        with loop("group", sums.groups) as group, loop("piece", sums.width // width) as piece:
            column = left + sums.column(group) + piece * width
            with kernel.only_if([column < volume(columns)]):
                at |= vector.positions(columns, column // width)
                vector.write(nest, at, [sums.at(i, group, piece * width + vector.lane)])
