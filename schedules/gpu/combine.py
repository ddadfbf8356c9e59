"""This module reduces values across the threads of a block."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm.tirx import Expr

from schedules.loops import Loops
from schedules.nest import Reduction
from topi_ext import expr

Threads = Sequence[tuple[Expr, int]]
"""Each pair is the index and the extent of a thread axis."""


def combine_across_threads(
    loops: Loops, reduction: Reduction, values: Sequence[Expr], across: Threads, apart: Threads = ()
) -> list[Expr]:
    """Return the totals in every thread, by a tree in shared memory. All threads must get here."""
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
            totals = [loops.keep(total) for total in reduction.combine(*pair)]
            for tree, total in zip(trees, totals, strict=True):
                loops.store(tree, own, total)
        count = half
    loops.barrier()
    return [expr.load(tree, own - member) for tree in trees]
