"""This module chooses a contraction's tiles, by estimating the cycles that each choice takes.

The figures in the estimate are those of NVIDIA's manuals, and have not been fitted to a card.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace

from schedules import knobs
from schedules.gpu.arithmetic import Arithmetic
from schedules.gpu.sums import Shape
from schedules.gpu.tiles import tile_size
from schedules.hardware import WARP, Gpu
from topi_ext import expr, sizes
from topi_ext.expr import ceil_div
from topi_ext.sizes import Extent

_BY_THREADS = (
    *(Shape(m, n, 8, 8) for m, n in ((128, 128), (128, 64), (64, 128), (64, 64))),
    *(Shape(m, n, 8, 4) for m, n in ((128, 32), (64, 64), (64, 32))),
    *(Shape(m, n, 4, 4) for m, n in ((32, 64), (32, 32), (16, 64), (64, 16), (16, 16))),
    *(Shape(m, n, 2, 4) for m, n in ((8, 64), (8, 32))),
    Shape(32, 8, 4, 2),
)
_BY_WARPS = (
    *(Shape(m, n, 64, 64) for m, n in ((128, 256), (128, 128))),
    *(Shape(m, n, 64, 32) for m, n in ((128, 128), (128, 64))),
    *(Shape(m, n, 32, 32) for m, n in ((64, 128), (64, 64), (128, 32))),
    *(Shape(m, n, 16, 16) for m, n in ((32, 32), (16, 64), (64, 16))),
    Shape(32, 64, 16, 32),
)
# In a cycle a multiprocessor does this many multiply-adds, and gets this many bytes from L2.
_LANES, _BYTES = 128, 32
# It needs this many warps to be busy, and a launch costs this many cycles.
_WARPS, _LAUNCH = 8, 4000
# A part of a split sum has at least this many tiles.
_FEWEST_STEPS = 4
# Symbolic sizes get one tiling for calls in which they are about the first, and one for the second.
_SHORT, _LONG = 128, 4096


@dataclass(frozen=True)
class Problem:
    batch: Extent
    m: Extent
    n: Extent
    k: Extent
    arithmetic: Arithmetic
    along_k: tuple[bool, bool]
    is_async: bool
    """Both tiles are filled without passing through registers."""
    is_wide: bool
    """Both tiles are filled by whole vectors."""


@dataclass(frozen=True)
class Tiling:
    shape: Shape
    depth: int
    stages: int
    """Shared memory holds this many tiles of each factor, all but one of them on their way."""
    splits: Extent = 1
    """This many blocks share each sum."""

    def size(self, problem: Problem) -> int:
        """Return the elements in one stage."""
        pairs = zip((self.shape.rows, self.shape.columns), problem.along_k, strict=True)
        return sum(tile_size(n, self.depth, x, problem.arithmetic.dtype) for n, x in pairs)

    def bytes(self, problem: Problem) -> int:
        return self.stages * self.size(problem) * expr.element_bytes(problem.arithmetic.dtype)


def choose(problem: Problem, gpu: Gpu) -> list[tuple[Tiling, Extent]]:
    """Return the quickest tilings, or none if none fits the GPU.

    Each comes with a size that is 1 in the calls that use it, and 0 in the others.
    """
    options = {astuple(x.shape): x for x in _candidates(problem, gpu)}
    if not options:
        return []
    counts = problem.batch, problem.m, problem.n, problem.k
    short = [x if sizes.is_fixed(x) else min(sizes.typical(x), _SHORT) for x in counts]
    long = [short[0], *(x if sizes.is_fixed(x) else _LONG for x in counts[1:])]

    def best(tiling: Tiling, case: list[int]) -> tuple[float, int]:
        most = ceil_div(case[3], tiling.depth) // _FEWEST_STEPS
        options = (x for x in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64) if x <= max(most, 1))
        return min((_cycles(problem, tiling, gpu, x, *case), x) for x in options)

    def quickest(knob: str, case: list[int]) -> Tiling:
        shape = min(options, key=lambda x: best(options[x], case)[0])
        return options[knobs.choose(knob, shape, options)]

    tiling = quickest("tile", short)
    splits: Extent = best(tiling, short)[1]
    if sizes.is_fixed(*counts):
        steps = ceil_div(problem.k, tiling.depth)
        splits = knobs.choose("splits", splits, (x for x in (1, 2, 4, 8, 16) if x <= steps))
        return [(replace(tiling, splits=splits), 1)]
    most = max(splits, best(tiling, [*short[:3], long[3]])[1])
    small = replace(tiling, splits=_splits(problem, tiling, gpu, most) if most > 1 else 1)
    large = quickest("large_tile", long)
    if large is tiling or sizes.is_fixed(blocks := _blocks(problem, large)):
        return [(small, 1)]
    # Large tiles are used once there are enough of them, and they are mostly full.
    whole = (
        x // min(n, y) for x, n, y in zip(counts[1:3], astuple(large.shape), long[1:], strict=False)
    )
    is_large = functools.reduce(sizes.minimum, (blocks // max(gpu.units * 2 // 3, 1), *whole), 1)
    return [(small, 1 - is_large), (large, is_large)]


def _blocks(problem: Problem, tiling: Tiling) -> Extent:
    shape = tiling.shape
    return problem.batch * ceil_div(problem.m, shape.rows) * ceil_div(problem.n, shape.columns)


def _splits(problem: Problem, tiling: Tiling, gpu: Gpu, most: int) -> Extent:
    """Return a formula, so that a sum is split only in the calls that have too few tiles."""
    wanted = gpu.units * max(_WARPS * WARP // problem.arithmetic.threads(tiling.shape), 1)
    spare = wanted // sizes.maximum(_blocks(problem, tiling), 1)
    most = sizes.minimum(most, problem.k // (tiling.depth * _FEWEST_STEPS))
    return sizes.maximum(sizes.minimum(spare, most), 1)


def _candidates(problem: Problem, gpu: Gpu) -> Iterator[Tiling]:
    arithmetic, size = problem.arithmetic, expr.element_bytes(problem.arithmetic.dtype)
    # A line of 64 bytes fills two sectors. One that is read an element at a time is kept shorter.
    depth = max((64 if problem.is_wide else 32) // size, arithmetic.step)
    depth = min(depth, 64 if arithmetic.core else 16)
    while depth > arithmetic.step and sizes.typical(problem.k) <= depth // 2:
        depth //= 2
    for shape in _BY_WARPS if arithmetic.core else _BY_THREADS:
        threads = arithmetic.threads(shape)
        if threads > gpu.threads or _registers(problem, shape, depth) > 224:
            continue
        stages = (4, 3, 2) if arithmetic.core else (3, 2)
        tilings = [Tiling(shape, depth, x) for x in (stages if problem.is_async else (2,))]
        tilings += [Tiling(shape, depth // 2, 2)] * (depth > arithmetic.step)
        yield from [x for x in tilings if x.bytes(problem) <= gpu.shared_bytes][:1]


def _registers(problem: Problem, shape: Shape, depth: int) -> int:
    """Estimate a thread's registers: its sums, its parts of the tiles, and what is on its way."""
    arithmetic = problem.arithmetic
    threads, words = arithmetic.threads(shape), max(expr.element_bytes(arithmetic.total) // 4, 1)
    sums = shape.rows * shape.columns // threads * words
    parts = (shape.tall + shape.wide) // 2 if arithmetic.core else 4 * (shape.tall + shape.wide)
    each = (shape.rows + shape.columns) * depth // threads
    return (
        24 + sums + parts + (0 if problem.is_async else each * words) + each * (not problem.is_wide)
    )


def _cycles(
    problem: Problem, tiling: Tiling, gpu: Gpu, splits: int, batch: int, m: int, n: int, k: int
) -> float:
    shape, arithmetic, core = tiling.shape, problem.arithmetic, problem.arithmetic.core
    threads, size = arithmetic.threads(shape), expr.element_bytes(arithmetic.dtype)
    blocks = ceil_div(
        batch * ceil_div(m, shape.rows) * ceil_div(n, shape.columns) * splits, gpu.units
    )
    resident = min(
        gpu.shared_bytes // tiling.bytes(problem),
        gpu.registers // (threads * _registers(problem, shape, tiling.depth)),
    )
    warps = min(blocks, max(resident, 1)) * threads / WARP
    busy = math.sqrt(min(warps / _WARPS, 1))
    # Reading a part's rows and columns from shared memory takes this long, beside its arithmetic.
    reading = (16 if core else 4) * (1 / shape.tall + 1 / shape.wide)
    rate = _LANES * (core.speed if core else 1) * busy / (1 + reading)
    length = (ceil_div(ceil_div(k, tiling.depth), splits) + 2) * tiling.depth
    step = shape.rows * shape.columns / rate + (shape.rows + shape.columns) * size / _BYTES / 2
    joining = _LAUNCH + 8 * splits * batch * m * n / (gpu.units * _BYTES) if splits > 1 else 0
    return blocks * length * step + joining
