"""These schedules compute attention over a cache, and read only the rows that are in use.

The query heads that share a head of keys go together, so that it is read once. A prompt has its
queries in the lanes, where an online softmax needs nothing across them. One token has each head's
numbers in the lanes, and its keys are split between tasks whose sums are then merged.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

from tvm import tirx
from tvm.tirx import Add, Expr, ForKind, Mul, Select, Sub, Var

from schedules.cached import LOWEST, Attention, larger
from schedules.cpu import registers
from schedules.hardware import Cpu
from schedules.loops import Loops, Phase, put, vector
from topi_ext import cached, expr, sizes
from topi_ext.expr import Index, ceil_div, load
from topi_ext.math import normal_exp

_ZERO, _ONE, _HIDDEN = (tirx.const(x, "float32") for x in (0, 1, -math.inf))
# One token's keys are split into about this many tasks.
_TASKS = 24
_KEYS_OF_A_BLOCK = 32


def schedule(found: Attention, cpu: Cpu) -> list[Phase]:
    """Return the phases for one token and for several. Those that a call skips have no tasks."""
    is_long = sizes.minimum(found.tokens - 1, 1)
    phases = [] if sizes.same(is_long, 0) else [_Prompt(found, cpu).phase(is_long)]
    return phases if sizes.same(is_long, 1) else [*phases, *_Token(found, cpu).phases(1 - is_long)]


def _largest_divisor(number: int, most: int) -> int:
    return max(x for x in range(1, most + 1) if number % x == 0)


def _rotate(loops: Loops, found: Attention, at: tuple[Index, Index], to: Var, start: Index) -> None:
    """Store a token's query for one head, rotated and scaled."""
    heads = found.heads
    for i in loops.vectors(heads.pairs, 16):
        pair = heads.pair(i)
        values = cached.turned(*(found.given(*at, d) for d in pair), *found.angle(at[0], i))
        for d, value in zip(pair, values, strict=True):
            loops.store(to, start + d, found.scaled(value))
    for i in loops.vectors(heads.width - 2 * heads.pairs, 16):
        d = 2 * heads.pairs + i
        loops.store(to, start + d, found.scaled(found.given(*at, d)))


class _Prompt:
    def __init__(self, found: Attention, cpu: Cpu) -> None:
        self._found, self._loops, self._lanes = found, Loops(), cpu.lanes(4)
        self._rows, self._height = 3 * self._lanes, cpu.isa.registers // 4
        width, scratch = found.heads.width, functools.partial(self._loops.scratch, dtype="float32")
        self._queries, self._sums = (scratch(x, width * self._rows) for x in ("queries", "sums"))
        self._block = scratch("block", _KEYS_OF_A_BLOCK * width)
        self._scores = scratch("scores", _KEYS_OF_A_BLOCK * self._rows)
        self._peaks, self._totals, self._decays = (scratch(x, self._rows) for x in "ptd")
        self._places = self._loops.scratch("places", self._rows, "int32")

    def _each_row(self) -> Iterator[Expr]:
        return self._loops.vectors(self._rows, self._lanes, ForKind.UNROLLED)

    def phase(self, is_used: sizes.Extent) -> Phase:
        found, loops, heads, rows = self._found, self._loops, self._found.heads, self._rows
        count = expr.index(found.tokens * heads.sharing)
        blocks = ceil_div(found.tokens * heads.sharing, rows)
        task = loops.variable("task", tasks := heads.groups * blocks * is_used)
        group, block = (loops.let("at", x) for x in expr.unravel(task, (0, blocks)))
        start, top = loops.let("start", found.start), block * rows

        def query(i: Index) -> tuple[Expr, Expr]:
            row = tirx.min(top + i, count - 1)
            token, head = row // heads.sharing, group * heads.sharing + row % heads.sharing
            return loops.let("token", token), loops.let("head", head)

        with loops.loop("row", rows) as i:
            _rotate(loops, found, at := query(i), self._block, 0)
            loops.store(self._places, i, (start + at[0]).astype("int32"))
            with loops.loop("d", heads.width) as d:
                loops.store(self._queries, d * rows + i, load(self._block, d))
        for i in loops.vectors(heads.width * rows, self._lanes):
            loops.store(self._sums, i, _ZERO)
        for i in self._each_row():
            loops.store(self._peaks, i, LOWEST)
            loops.store(self._totals, i, _ZERO)
        first = loops.let("first", cached.first_seen(heads, start + query(0)[0]))
        last = loops.let("last", start + query(rows - 1)[0])
        with loops.loop("keys", (last - first) // _KEYS_OF_A_BLOCK + 1) as number:
            self._add_block(group, loops.let("key", first + number * _KEYS_OF_A_BLOCK), last)
        with loops.loop("row", tirx.min(count - top, rows)) as i:
            at, inverse = query(i), loops.keep(tirx.Div(_ONE, load(self._totals, i)))
            with loops.loop("d", heads.width) as d:
                value = Mul(load(self._sums, d * rows + i), inverse)
                loops.store(found.out.buffer, found.offset(*at, d), value)
        return loops.phase(task, tasks, found.out.buffer)

    def _add_block(self, group: Expr, first: Expr, last: Expr) -> None:
        found, loops, rows, height = self._found, self._loops, self._rows, self._height
        width, block, scores = found.heads.width, self._block, self._scores
        tiles = loops.let("tiles", tirx.min(last - first, _KEYS_OF_A_BLOCK - 1) // height + 1)

        def widen(side: int) -> None:
            with loops.loop("key", tiles * height) as key:
                for d in loops.vectors(width, self._lanes, ForKind.UNROLLED):
                    value = found.stored(side, tirx.min(first + key, last), group, d)
                    loops.store(block, key * width + d, value.astype("float32"))

        widen(0)
        with loops.loop("tile", tiles) as tile:
            sums, top = registers.Sums(loops, height, rows, self._lanes, "float32"), tile * height
            with loops.loop("d", width) as d:
                sums.add(
                    lambda i, j: Mul(
                        load(block, (top + i) * width + d), load(self._queries, d * rows + j)
                    )
                )
            for i, j, total in sums.cells():
                key = (first + top + i).astype("int32")
                is_seen = cached.is_seen(found.heads, load(self._places, j), key)
                loops.store(scores, (top + i) * rows + j, Select(is_seen, total, _HIDDEN))
        self._softmax(tiles * height)
        widen(1)
        tall = _largest_divisor(width, height)
        with loops.loop("tile", width // tall) as tile:
            sums, top = registers.Sums(loops, tall, rows, self._lanes, "float32"), tile * tall
            with loops.loop("key", tiles * height) as key:
                sums.add(
                    lambda i, j: Mul(
                        load(block, key * width + top + i), load(scores, key * rows + j)
                    )
                )
            for i, j, total in sums.cells():
                kept = Mul(load(self._sums, at := (top + i) * rows + j), load(self._decays, j))
                loops.store(self._sums, at, Add(kept, total))

    def _softmax(self, keys: Expr) -> None:
        """Turn a block's scores into weights, and say how much the earlier ones have shrunk."""
        loops, rows, scores = self._loops, self._rows, self._scores
        peaks, totals = (loops.local(name, rows, "float32") for name in ("peaks", "totals"))
        for j in self._each_row():
            loops.store(peaks, j, load(self._peaks, j))
        with loops.loop("key", keys) as key:
            for j in self._each_row():
                loops.store(peaks, j, larger(load(peaks, j), load(scores, key * rows + j)))
        for j in self._each_row():
            loops.store(self._decays, j, normal_exp(Sub(load(self._peaks, j), load(peaks, j))))
            loops.store(self._peaks, j, load(peaks, j))
            loops.store(totals, j, Mul(load(self._totals, j), load(self._decays, j)))
        with loops.loop("key", keys) as key:
            for j in self._each_row():
                at = key * rows + j
                loops.store(scores, at, normal_exp(Sub(load(scores, at), load(peaks, j))))
                loops.store(totals, j, Add(load(totals, j), load(scores, at)))
        for j in self._each_row():
            loops.store(self._totals, j, load(totals, j))


class _Token:
    def __init__(self, found: Attention, cpu: Cpu) -> None:
        self._found, self._cpu, heads = found, cpu, found.heads
        self._lanes, self._parts = (
            math.gcd(cpu.lanes(4), heads.width),
            ceil_div(_TASKS, heads.groups),
        )
        self._together = _largest_divisor(heads.sharing, 8)
        self._sums = expr.buffer("sums", self._parts * heads.count * heads.width, "float32")
        self._peaks, self._totals = (
            expr.buffer(name, heads.groups * self._parts * self._pitch, "float32") for name in "pt"
        )

    @property
    def _pitch(self) -> int:
        """Return the room for a task's figures, which share no line of the cache with another's."""
        return ceil_div(self._found.heads.sharing, 16) * 16

    def phases(self, is_used: sizes.Extent) -> list[Phase]:
        return [self._split(is_used), self._merge(is_used)]

    def _span(self, loops: Loops) -> tuple[Expr, Expr, Expr]:
        """Return the first key that the token sees, the last, and how many go to a part."""
        last = loops.let("last", self._found.start)
        first = loops.let("first", cached.first_seen(self._found.heads, last))
        vectors = (last - first) // (self._parts * self._lanes) + 1
        return first, last, loops.let("each", vectors * self._lanes)

    def _split(self, is_used: sizes.Extent) -> Phase:
        found, loops, heads, lanes = self._found, Loops(), self._found.heads, self._lanes
        task = loops.variable("task", tasks := self._parts * heads.groups * is_used)
        part, group = (loops.let("at", x) for x in expr.unravel(task, (0, heads.groups)))
        first, last, each = self._span(loops)
        first = loops.let("first", first + part * each)
        count = loops.let("count", tirx.min(last + 1 - first, each))
        most = (found.length // (self._parts * lanes) + 1) * lanes
        scores = loops.scratch("scores", self._together * most, "float32")
        queries = loops.scratch("queries", self._together * heads.width, "float32")
        with loops.when(count > 0), loops.loop("heads", heads.sharing // self._together) as some:
            member = some * self._together
            head = group * heads.sharing + member
            with loops.loop("head", self._together) as i:
                _rotate(loops, found, (0, head + i), queries, i * heads.width)
            vectors = loops.let("vectors", (count - 1) // lanes + 1)
            with loops.loop("keys", vectors) as v:
                keys = [
                    loops.let("key", tirx.min(first + v * lanes + i, last)) for i in range(lanes)
                ]
                products = self._products(loops, queries, group, keys)
                with loops.unrolled("head", self._together) as i, loops.vector(lanes) as lane:
                    is_real = lane.astype("int32") < (count - v * lanes).astype("int32")
                    score = Select(is_real, load(products, i * lanes + lane), _HIDDEN)
                    loops.store(scores, i * each + v * lanes + lane, score)
            with loops.loop("head", self._together) as i:
                self._softmax(loops, scores, i * each, vectors, task * self._pitch + member + i)
            vectors_wide = self._cpu.isa.registers * 3 // 4 // self._together
            wide = lanes * _largest_divisor(heads.width // lanes, vectors_wide)
            # The next task's keys are the next group's, or after the last group the next part's.
            later = loops.let("later", first + (group + 1) // heads.groups * each)
            with loops.loop("columns", heads.width // wide) as columns:
                sums = registers.Sums(loops, self._together, wide, lanes, "float32")
                with loops.loop("key", count) as key:
                    left = columns * wide
                    self._fetch(loops, 0, later + key, (group + 1) % heads.groups, left, wide)
                    sums.add(
                        lambda i, j: Mul(
                            load(scores, i * each + key),
                            found.stored(1, first + key, group, left + j).astype("float32"),
                        )
                    )
                for i, j, total in sums.cells():
                    at = (part * heads.count + head + i) * heads.width + left + j
                    loops.store(self._sums, at, total)
        return loops.phase(task, tasks, self._sums, self._peaks, self._totals)

    def _fetch(self, loops: Loops, side: int, row: Expr, group: Expr, d: Index, count: int) -> None:
        access = self._found.stored(side, row, group, d)
        registers.prefetch(loops, access.source, access.indices[0], count)

    def _products(self, loops: Loops, queries: Var, group: Expr, keys: list[Expr]) -> Var:
        """Return a vector for each head, in which each key's product fills an equal share."""
        found, lanes, width = self._found, self._lanes, self._found.heads.width
        if len(keys) == 1:
            self._fetch(loops, 1, keys[0], group, 0, width)
            sums = registers.Sums(loops, self._together, lanes, lanes, "float32")
            with loops.unrolled("vector", width // lanes) as v:
                sums.add(
                    lambda i, j: Mul(
                        load(queries, i * width + v * lanes + j),
                        found.stored(0, keys[0], group, v * lanes + j).astype("float32"),
                    )
                )
            return sums.buffer
        halves = keys[: len(keys) // 2], keys[len(keys) // 2 :]
        buffers = [self._products(loops, queries, group, half) for half in halves]
        with loops.unrolled("head", self._together) as i:
            pair = [vector(buffer, i * lanes, lanes) for buffer in buffers]
            even, odd = (tirx.Shuffle(pair, list(range(x, 2 * lanes, 2))) for x in (0, 1))
            put(loops, pair[0], Add(even, odd))
        return buffers[0]

    def _softmax(self, loops: Loops, scores: Var, start: Expr, vectors: Expr, slot: Expr) -> None:
        def reduced(first: Expr, fold: Callable[..., Expr], term: Callable[..., Expr]) -> Expr:
            cells = loops.local("cells", lanes := self._lanes, "float32")
            with loops.vector(lanes) as lane:
                loops.store(cells, lane, first)
            with loops.loop("keys", vectors) as v, loops.vector(lanes) as lane:
                loops.store(cells, lane, fold(load(cells, lane), term(start + v * lanes + lane)))
            while lanes := lanes // 2:
                with loops.vector(lanes) as lane:
                    loops.store(cells, lane, fold(load(cells, lane), load(cells, lane + lanes)))
            return load(cells, 0)

        def weight(at: Expr) -> Expr:
            loops.store(scores, at, normal_exp(Sub(load(scores, at), peak)))
            return load(scores, at)

        peak = reduced(LOWEST, larger, lambda at: load(scores, at))
        loops.store(self._peaks, slot, peak)
        loops.store(self._totals, slot, reduced(_ZERO, Add, weight))

    def _merge(self, is_used: sizes.Extent) -> Phase:
        found, loops, heads = self._found, Loops(), self._found.heads
        task, (first, last, each) = loops.variable("task", is_used), self._span(loops)
        parts = loops.let("parts", (last - first) // each + 1)
        with loops.loop("group", heads.groups) as group, loops.loop("head", heads.sharing) as i:
            head, peak, total = group * heads.sharing + i, loops.keep(LOWEST), loops.keep(_ZERO)

            def figure(buffer: Var, part: Expr) -> Expr:
                return load(buffer, (part * heads.groups + group) * self._pitch + i)

            with loops.loop("part", parts) as part:
                loops.store(peak.source, 0, larger(peak, figure(self._peaks, part)))
            sums = registers.Sums(loops, 1, heads.width, self._lanes, "float32")
            with loops.loop("part", parts) as part:
                share = loops.keep(normal_exp(Sub(figure(self._peaks, part), peak)))
                loops.store(total.source, 0, Add(Mul(share, figure(self._totals, part)), total))
                start = (part * heads.count + head) * heads.width
                sums.add(lambda _, j: Mul(share, load(self._sums, start + j)))
            inverse = loops.keep(tirx.Div(_ONE, total))
            for _, j, value in sums.cells():
                loops.store(found.out.buffer, found.offset(0, head, j), Mul(value, inverse))
        return loops.phase(task, is_used, found.out.buffer)
