"""This module reduces values across the threads of a block. All of its threads must take part."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.tirx import Expr

from schedules.gpu import ptx
from schedules.gpu.kernel import Kernel
from schedules.hardware import WARP
from schedules.loops import Loops
from topi_ext import expr

Threads = Sequence[tuple[Expr, int]]
"""Each pair is the index and the extent of a thread axis."""
Fold = Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]
"""This combines the values of two threads."""


def combine(
    kernel: Kernel, fold: Fold, values: Sequence[Expr], count: int, stride: int = 1
) -> list[Expr]:
    """Return the totals in each of `count` threads, `stride` apart. Both are powers of two."""
    thread, threads = kernel.thread, kernel.thread_count
    if count > 1 and kernel.gpu.kind == "cuda" and threads % WARP == 0:
        within = max(min(count, WARP // stride), 1)
        for step in range(within.bit_length() - 1):
            values = _exchanged(kernel, fold, values, stride << step)
        if within < count:
            return _between_warps(kernel, fold, values, count // within, stride, stride * within)
    elif count > 1:
        groups = threads // stride // count
        group, member, lane = expr.unravel(thread, (groups, count, stride))
        return by_tree(kernel, fold, values, [(member, count)], [(group, groups), (lane, stride)])
    return list(values)


def _exchanged(kernel: Kernel, fold: Fold, values: Sequence[Expr], mask: int) -> list[Expr]:
    """Fold with a partner's values. Both put them in one order, and so agree even on a NaN."""
    own = list(map(kernel.keep, values))
    other = [kernel.keep(ptx.shuffle(x, mask)) for x in own]
    if not all(type(x) is tirx.Add for x in fold(own, other)):
        is_first = kernel.thread % (2 * mask) < mask
        own, other = (
            [tirx.Select(is_first, a, b) for a, b in zip(*pair, strict=True)]
            for pair in ((own, other), (other, own))
        )
    return list(map(kernel.keep, fold(own, other)))


def _between_warps(
    kernel: Kernel, fold: Fold, values: Sequence[Expr], count: int, lanes: int, span: int
) -> list[Expr]:
    """Fold `count` runs of `span` threads, in each of which the first `lanes` have the totals."""
    size, (run, lane) = kernel.thread_count // span * lanes, expr.unravel(kernel.thread, (0, span))
    parts = [
        kernel.allocate(expr.buffer("parts", size, expr.dtype_of(x), "shared")) for x in values
    ]
    with kernel.only_if([lane < lanes]):
        for part, value in zip(parts, values, strict=True):
            kernel.store(part, run * lanes + lane, value)
    kernel.barrier()
    first = kernel.let("first", run // count * count * lanes + lane % lanes)
    totals = [kernel.keep(expr.load(part, first)) for part in parts]
    with kernel.unrolled("warp", count - 1) as i:
        more = [expr.load(part, first + (i + 1) * lanes) for part in parts]
        for total, value in zip(totals, list(map(kernel.keep, fold(totals, more))), strict=True):
            kernel.store(total.source, 0, value)
    return totals


def by_tree(
    loops: Loops, fold: Fold, values: Sequence[Expr], across: Threads, apart: Threads = ()
) -> list[Expr]:
    """Return the totals in every thread, by a tree in shared memory."""
    member, group = (expr.ravel([i for i, _ in x], [n for _, n in x]) for x in (across, apart))
    count, groups = (math.prod(n for _, n in x) for x in (across, apart))
    trees = [
        loops.allocate(expr.buffer("tree", count * groups, expr.dtype_of(x), "shared"))
        for x in values
    ]
    own = group * count + member
    loops.barrier()  # an earlier round may still be reading
    for tree, value in zip(trees, values, strict=True):
        loops.store(tree, own, value)
    while count > 1:
        half = expr.ceil_div(count, 2)
        loops.barrier()
        with loops.when(member < count - half):
            pair = ([expr.load(tree, at) for tree in trees] for at in (own, own + half))
            totals = [loops.keep(total) for total in fold(*pair)]
            for tree, total in zip(trees, totals, strict=True):
                loops.store(tree, own, total)
        count = half
    loops.barrier()
    return [expr.load(tree, own - member) for tree in trees]
