"""This schedule computes attention over a cache, and reads only the rows that are in use.

A block takes a few queries that share a head of keys, with an online softmax. Each thread scores
one key of a tile, and then sums some of the values' numbers over the tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tvm import tirx
from tvm.tirx import Add, Expr, Mul, Select, Sub

from schedules.cached import LOWEST, Attention, larger
from schedules.gpu.combine import combine
from schedules.gpu.kernel import Kernel, floor_power
from schedules.hardware import Gpu
from schedules.loops import Phase
from topi_ext import cached, expr, sizes
from topi_ext.expr import ceil_div, load

_ZERO, _HIDDEN = (tirx.const(x, "float32") for x in (0, -math.inf))
_QUERIES = 8


def schedule(found: Attention, gpu: Gpu) -> list[Phase]:
    """Return a kernel for one token, with a block for each head, and one for several tokens."""
    is_long = sizes.minimum(found.tokens - 1, 1)
    ways = (1, 1 - is_long), (_QUERIES, is_long)
    return [_Writer(found, gpu, rows).phase(x) for rows, x in ways if not sizes.same(x, 0)]


def _larger(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
    return list(map(larger, a, b))


class _Writer:
    def __init__(self, found: Attention, gpu: Gpu, rows: int) -> None:
        self._found, self._kernel, self._rows = found, Kernel(gpu), rows
        width = found.heads.width
        self._threads = 1 if gpu.is_cpu else floor_power(min(gpu.threads, max(width, 32)))
        self._share = ceil_div(width, self._threads)

    def _barrier(self) -> None:
        if self._threads > 1:
            self._kernel.barrier()

    def _numbers(self) -> Iterator[tuple[Expr, Expr]]:
        """Yield the numbers of a head that fall to this thread, each after its count."""
        kernel = self._kernel
        with (kernel.loop if self._share > 4 else kernel.unrolled)("share", self._share) as n:
            d = n * self._threads + kernel.thread
            with kernel.only_if([d < self._found.heads.width]):
                yield n, d

    def phase(self, is_used: sizes.Extent) -> Phase:
        found, kernel, heads, rows = self._found, self._kernel, self._found.heads, self._rows
        count = found.tokens * heads.sharing
        blocks, end = ceil_div(count, rows), expr.index(count - 1)
        with kernel.launch(heads.groups * blocks * is_used, self._threads) as block:
            self._queries = kernel.shared(rows * heads.width, "float32")
            self._weights = kernel.shared(rows * self._threads, "float32")
            group, band = (kernel.let("at", x) for x in expr.unravel(block, (0, blocks)))
            start, top = kernel.let("start", found.start), band * rows

            def query(i: expr.Index) -> tuple[Expr, Expr]:
                row = tirx.min(top + i, end)
                return row // heads.sharing, group * heads.sharing + row % heads.sharing

            with kernel.loop("row", rows) as i:
                token, head = (kernel.let("at", x) for x in query(i))
                turn = [lambda pair, side=side: found.angle(token, pair)[side] for side in (0, 1)]
                for _, d in self._numbers():
                    value = heads.rotated(lambda at: found.given(token, head, at), turn, d)
                    kernel.store(self._queries, i * heads.width + d, found.scaled(value))
            self._peaks = kernel.filled("peaks", rows, LOWEST)
            self._totals = kernel.filled("totals", rows, _ZERO)
            self._sums = kernel.filled("sums", rows * self._share, _ZERO)
            places = [kernel.let("place", start + query(i)[0]) for i in range(rows)]
            first = kernel.let("first", cached.first_seen(heads, places[0]))
            with kernel.loop("tile", (places[-1] - first) // self._threads + 1) as tile:
                self._add_tile(group, kernel.let("key", first + tile * self._threads), places)
            own = [load(self._totals, i) for i in range(rows)]
            totals = combine(kernel, lambda a, b: list(map(Add, a, b)), own, self._threads)
            for i, total in enumerate(totals):
                with kernel.only_if([top + i <= end]):
                    for n, d in self._numbers():
                        value = tirx.Div(load(self._sums, i * self._share + n), total)
                        kernel.store(found.out.buffer, found.offset(*query(i), d), value)
        return kernel.writing(found.out.buffer)

    def _add_tile(self, group: Expr, first: Expr, places: Sequence[Expr]) -> None:
        found, kernel, heads, rows = self._found, self._kernel, self._found.heads, self._rows
        self._barrier()
        scores, key = kernel.filled("scores", rows, _ZERO), first + kernel.thread
        with kernel.loop("d", heads.width) as d:
            number = found.stored(0, tirx.min(key, places[-1]), group, d).astype("float32")
            number = kernel.keep(number)
            with kernel.unrolled("row", rows) as i:
                term = Mul(load(self._queries, i * heads.width + d), number)
                kernel.store(scores, i, Add(term, load(scores, i)))
        own = [
            kernel.keep(Select(cached.is_seen(heads, place, key), load(scores, i), _HIDDEN))
            for i, place in enumerate(places)
        ]
        before = [load(self._peaks, i) for i in range(rows)]
        higher = list(map(kernel.keep, _larger(before, own)))
        for i, peak in enumerate(combine(kernel, _larger, higher, self._threads)):
            decay, weight = (kernel.keep(tirx.exp(Sub(x[i], peak))) for x in (before, own))
            kernel.store(self._peaks, i, peak)
            kernel.store(self._totals, i, Add(Mul(load(self._totals, i), decay), weight))
            kernel.store(self._weights, i * self._threads + kernel.thread, weight)
            for n, _ in self._numbers():
                at = i * self._share + n
                kernel.store(self._sums, at, Mul(load(self._sums, at), decay))
        self._barrier()
        with kernel.loop("key", tirx.min(places[-1] + 1 - first, self._threads)) as j:
            for n, d in self._numbers():
                number = kernel.keep(found.stored(1, first + j, group, d).astype("float32"))
                with kernel.unrolled("row", rows) as i:
                    term = Mul(load(self._weights, i * self._threads + j), number)
                    at = i * self._share + n
                    kernel.store(self._sums, at, Add(term, load(self._sums, at)))
