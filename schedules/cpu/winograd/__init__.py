"""Winograd's method convolves tiles of the image with fewer multiplications.

Each tile of the input is transformed to a few points. At each point there is a matmul with
transformed weights, and the sums are transformed back to a tile of the output.

For bytes the tiles are the smallest, whose transforms only add, subtract and halve. With the
weights doubled for each axis, all the factors are integers of 16 bits, and the result is exact.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm import tirx
from tvm.tirx import Expr, Var

from schedules.cpu import dots, registers, tiling
from schedules.cpu.winograd import transforms
from schedules.cpu.winograd.choice import Convolution, match
from schedules.hardware import Cpu
from schedules.loops import Loops, Phase
from schedules.nest import Axis, Nest, analyzer_over, positions, volume
from topi_ext import expr, sizes
from topi_ext.expr import Index, ceil_div

__all__ = ["Convolution", "match", "schedule", "takes_in"]

# Channels that go through the input's transform together.
_CHANNELS = 64
# Tiles that share a pass over the weights: enough to hide the wait for L3, and for memory.
_TILES_FOR_L3, _TILES_FOR_MEMORY = 24, 64
_FEWEST_TASKS = 8


def takes_in(conv: Convolution, before: Nest) -> bool:
    """Return whether the input's transform can do the padding that `before` would."""
    if before.reduction or not before.buffer.same_as(conv.data.source):
        return False
    value = _Image(conv, before).value
    channel = conv.depth[-1].var
    is_copy = not any(expr.is_float(x) and isinstance(x, expr.ARITHMETIC) for x in expr.walk(value))
    return (
        is_copy
        and all(expr.stride(x, channel) == 1 for x in expr.loads(value))
        and channel not in expr.variables(*expr.guards(value))
    )


def schedule(conv: Convolution, cpu: Cpu, padding: Nest | None) -> list[Phase]:
    writer = _Writer(conv, cpu, _Image(conv, padding))
    return [writer.weights(), *writer.phases()]


class _Image:
    """An image is the padded input as a formula of the output's axes, extended to cover it."""

    def __init__(self, conv: Convolution, padding: Nest | None) -> None:
        self.ends = {x.axis.var: x.axis.extent + x.tap.extent - 1 for x in conv.windows}
        axes = [Axis(x.var, self.ends.get(x.var, x.extent)) for x in (*conv.nest.axes, *conv.depth)]
        self.value = expr.substitute(conv.data, {x.tap.var: 0 for x in conv.windows})
        if padding is not None:
            analyzer = analyzer_over(axes)
            where = positions(padding.axes, self.value.indices[0])
            where = {var: analyzer.simplify(place, 3) for var, place in where.items()}
            self.value = expr.simplify(expr.substitute(padding.value, where), analyzer)


class _Writer:
    """This class writes a convolution's phases.

    Tiles go in strips, each the rows of a register tile, and strips go in blocks.
    """

    def __init__(self, conv: Convolution, cpu: Cpu, image: _Image) -> None:
        self.conv, self.image, self.lanes = conv, image, cpu.lanes(4)
        self.factor, self.total = ("int16", "int32") if conv.is_integer else ("float32",) * 2
        self.pair = 2 if conv.is_integer else 1
        """This many neighbouring channels lie side by side in the weights, for one instruction."""
        self.grid, self.output = conv.grid(), conv.nest.axes[-1]
        self.tiles, self.depth = volume(self.grid), volume(conv.depth)
        self.spans = [window.span for window in conv.windows]
        each = (transforms.matrices(x.outputs, x.tap.extent) for x in conv.windows)
        self.into, self.of_weights, self.out_of = zip(*each, strict=True)

        count, is_symbolic = sizes.example(self.tiles), not sizes.is_fixed(self.tiles)
        shape = tiling.Sizes(1, count, self.output.extent, self.depth // self.pair, 4, count, 0, 1)
        shape = replace(shape, symbolic_m=is_symbolic, symbolic_run=is_symbolic)
        self.rows, vectors, _ = tiling.register_tile(shape, cpu, self.lanes)
        self.width = vectors * self.lanes
        self.panels = ceil_div(self.output.extent, self.width)
        self.strips = ceil_div(self.tiles, self.rows)
        self.is_uniform = is_symbolic or -count % self.rows * 64 <= count

        # If there are enough blocks, each task keeps its transformed input to itself.
        weights = conv.points * self.depth * self.output.extent * 4 // self.pair
        wanted = _TILES_FOR_L3 if weights <= 8 * cpu.l2_bytes else _TILES_FOR_MEMORY
        self.is_fused = count >= wanted * _FEWEST_TASKS or self.panels == 1
        if not self.is_fused:
            least = _TILES_FOR_L3 if is_symbolic else 1
            wanted = min(_TILES_FOR_MEMORY, max(count * self.panels // _FEWEST_TASKS, least))
        elif weights <= cpu.l2_bytes // 2:
            wanted //= 2
        self.most = ceil_div(wanted, self.rows)
        self.blocks = ceil_div(self.strips, self.most)
        if not is_symbolic:
            # An even number shares out better.
            self.blocks = min(self.blocks + (self.blocks > 1) * self.blocks % 2, self.strips)
            self.most = ceil_div(self.strips, self.blocks)
        # With too few tasks for many cores, each transform and each point's product is a task.
        self.is_spread = not cpu.shares_out(sizes.example(self._tasks))
        if self.is_spread:
            self.is_fused, products = False, self.panels * conv.points
            counts = range(1, min(sizes.example(self.strips), cpu.cores) + 1)
            self.blocks = next((n for n in counts if cpu.shares_out(products * n)), counts[-1])
            self.most = ceil_div(sizes.example(self.strips), self.blocks)
        size = self.panels * conv.points * self.depth * self.width
        self.packed = expr.buffer("packed", size, self.factor)

    @property
    def _tasks(self) -> sizes.Extent:
        return self.blocks * (1 if self.is_fused else self.panels)

    def _columns(self, loops: Loops, panel: Expr) -> Iterator[int]:
        n = self.output.extent
        return loops.cases(panel, [(n // self.width, self.width), (1, n % self.width)])

    def _weights_at(self, panel: Index, point: Index, k: Index) -> Expr:
        return ((panel * self.conv.points + point) * self.depth + k) * self.width

    def weights(self) -> Phase:
        """Return the phase that transforms the weights in float64, to [panel, point, k, column].

        Zeros follow the last column.
        """
        conv, loops = self.conv, Loops()
        panel = loops.variable("task", self.panels)

        def read(taps: Sequence[Index], j: Expr) -> Expr:
            where = dict(zip((x.tap.var for x in conv.windows), taps, strict=True))
            column, last = panel * self.width + j, self.output.extent - 1
            where |= positions(conv.depth, k) | {self.output.var: tirx.min(column, last)}
            value = expr.substitute(conv.weights, where).astype("float64")
            return tirx.Select(column <= last, value, tirx.const(0, "float64"))

        def write(point: Sequence[Index], j: Expr, value: Expr) -> None:
            at = self._weights_at(panel, expr.ravel(point, self.spans), k - k % self.pair)
            value *= self.pair ** len(self.spans)
            loops.store(self.packed, at + j * self.pair + k % self.pair, value.astype(self.factor))

        with loops.loop("k", self.depth) as k:
            transforms.apply(
                loops, self.of_weights, self.width, self.lanes // 2, read, write, "float64"
            )
        return loops.phase(panel, self.panels, self.packed)

    def phases(self) -> Iterator[Phase]:
        loops, points = Loops(), self.conv.points
        plane = _apart((self.most if self.is_fused else self.strips) * self.rows * self.depth)
        if self.is_fused:
            data = loops.scratch("data", points * plane, self.factor)
        else:
            data = expr.buffer("data", points * plane, self.factor)
            yield self._taking(data, plane)
        if self.is_spread:
            yield from self._spread(data, plane)
            return
        task = loops.variable("task", self._tasks)
        panel, block = expr.unravel(task, (0, self.blocks))
        first, count = self._strips(loops, block)
        if self.is_fused:
            with loops.loop("slot", count * self.rows) as slot:
                self._take(loops, first * self.rows + slot, data, slot * self.depth, plane)
        start = 0 if self.is_fused else first * self.rows * self.depth
        pitch = _apart(self.most * self.rows * self.width)
        sums = loops.scratch("sums", points * pitch, self.total)
        with loops.loop("panel", self.panels if self.is_fused else 1) as step:
            panel = step if self.is_fused else panel
            for columns in self._columns(loops, panel):
                with loops.loop("point", points) as point, loops.loop("strip", count) as strip:
                    a = data, start + point * plane + strip * self.rows * self.depth
                    out = sums, point * pitch + strip * self.rows * self.width
                    for rows in self._heights(loops, first + strip):
                        self._multiply(loops, a, out, (panel, point, strip), rows, columns)
                with loops.loop("slot", count * self.rows) as slot:
                    self._give(loops, first * self.rows + slot, panel, columns, (sums, slot, pitch))
        yield loops.phase(task, self._tasks, self.conv.nest.buffer)

    def _strips(self, loops: Loops, block: Expr) -> tuple[Expr, Expr]:
        """Return a block's first strip, and how many it has."""
        first = loops.let("first", block * self.strips // self.blocks)
        return first, loops.let("count", (block + 1) * self.strips // self.blocks - first)

    def _taking(self, data: Var, plane: Index) -> Phase:
        loops, parts = Loops(), ceil_div(self.conv.depth[-1].extent, _CHANNELS) * self.is_spread
        task = loops.variable("task", tasks := self.strips * self.rows * (parts or 1))
        slot, part = expr.unravel(task, (0, parts or 1))
        self._take(loops, slot, data, slot * self.depth, plane, part if parts else None)
        return loops.phase(task, tasks, data)

    def _spread(self, data: Var, plane: Index) -> Iterator[Phase]:
        """Yield a phase for the products, and one that transforms their sums back."""
        loops, points, slots = Loops(), self.conv.points, self.strips * self.rows
        pitch = _apart(self.panels * slots * self.width)
        sums = expr.buffer("sums", points * pitch, self.total)
        task = loops.variable("task", tasks := points * self.panels * self.blocks)
        point, panel, block = expr.unravel(task, (0, self.panels, self.blocks))
        first, count = self._strips(loops, block)
        for columns in self._columns(loops, panel):
            with loops.loop("strip", count) as strip:
                top = (first + strip) * self.rows
                a = data, point * plane + top * self.depth
                out = sums, point * pitch + (panel * slots + top) * self.width
                for rows in self._heights(loops, first + strip):
                    self._multiply(loops, a, out, (panel, point, strip), rows, columns)
        yield loops.phase(task, tasks, sums)
        task = (loops := Loops()).variable("task", tasks := slots * self.panels)
        slot, panel = expr.unravel(task, (0, self.panels))
        for columns in self._columns(loops, panel):
            self._give(loops, slot, panel, columns, (sums, panel * slots + slot, pitch))
        yield loops.phase(task, tasks, self.conv.nest.buffer)

    def _heights(self, loops: Loops, strip: Expr) -> Iterator[int]:
        if self.is_uniform:
            return iter([self.rows])
        return loops.cases(strip, tiling.even_parts(self.tiles, self.rows))

    def _tile(self, loops: Loops, slot: Expr, *, repeats: bool) -> Iterator[dict[Var, Index]]:
        """Yield where the tile in a slot of a strip starts, if the slot has one.

        If strips are uniform, the last is full height too, and it `repeats` the last tile.
        """
        if not self.is_uniform:
            strip, row = expr.unravel(slot, (0, self.rows))
            (taller, _), (_, height) = tiling.even_parts(self.tiles, self.rows)
            number = strip * height + tirx.min(strip, expr.index(taller)) + row
            tests = [row < height + (strip < taller).astype(expr.INDEX)]
        else:
            # TVM can't divide twice by symbolic sizes unless it knows the sign.
            number = tirx.max(tirx.min(slot, expr.index(self.tiles - 1)), 0)
            tests = [] if repeats else [slot < expr.index(self.tiles)]
        steps = {window.axis.var: window.outputs for window in self.conv.windows}
        with loops.only_if(tests):
            found = positions(self.grid, number).items()
            yield {var: loops.let("corner", place * steps.get(var, 1)) for var, place in found}

    def _within(
        self, corner: dict[Var, Index], at: Sequence[Index], ends: dict[Var, Index]
    ) -> tuple[dict[Var, Index], list[Expr]]:
        """Return a position in a tile, and the tests that it isn't past a ragged tile's end."""
        where, tests = dict(corner), []
        for window, step in zip(self.conv.windows, at, strict=True):
            var = window.axis.var
            where[var] += step
            if not sizes.same(window.axis.extent % window.outputs, 0):
                tests.append(where[var] < expr.index(ends[var]))
        return where, tests

    def _take(
        self,
        loops: Loops,
        slot: Expr,
        data: Var,
        start: Expr,
        plane: Index,
        part: Expr | None = None,
    ) -> None:
        """Transform a tile of the input: all its channels, or one `part` of them."""
        *outer, channels = self.conv.depth
        whole, rest = divmod(channels.extent, _CHANNELS)

        def read(at: Sequence[Index], j: Expr) -> Expr:
            where, tests = self._within(corner, at, self.image.ends)
            where |= positions(outer, k) | {channels.var: block * _CHANNELS + j}
            value = expr.substitute(self.image.value, where)
            zero = tirx.const(0, expr.dtype_of(value))
            return tirx.if_then_else(expr.conjunction(tests), value, zero).astype(self.factor)

        def write(point: Sequence[Index], j: Expr, value: Expr) -> None:
            place = start + k * channels.extent + block * _CHANNELS + j
            loops.store(data, expr.ravel(point, self.spans) * plane + place, value)

        for corner in self._tile(loops, slot, repeats=True):  # noqa: B007  (`read` uses it)
            parts = whole + bool(rest) if part is None else 1
            with loops.loop("k", volume(outer)) as k, loops.loop("c", parts) as step:
                block = step if part is None else part
                for count in loops.cases(block, [(whole, _CHANNELS), (1, rest)]):
                    transforms.apply(
                        loops, self.into, count, self.lanes * self.pair, read, write, self.factor
                    )

    def _multiply(
        self,
        loops: Loops,
        a: tuple[Var, Expr],
        out: tuple[Var, Expr],
        which: tuple[Expr, Expr, Expr],
        rows: int,
        columns: int,
    ) -> None:
        sums, depth = registers.Sums(loops, rows, columns, self.lanes, self.total), self.depth
        # LLVM would regroup a longer sum of integers, and run out of registers.
        unroll = 2 if self.conv.is_integer else math.gcd(depth, registers.unrolling(sums, 4))
        panel, point, strip = which

        def left(i: Index) -> Expr:
            return expr.load(a[0], a[1] + i * depth + k)

        def right(j: Index) -> Expr:
            return expr.load(self.packed, self._weights_at(panel, point, k) + j)

        with loops.loop("k", depth // unroll) as step:
            advance = ceil_div(unroll * self.width, max(self.most - 1, 1))
            ahead = (strip * (depth // unroll) + step) * advance
            following = self._weights_at(panel, point + 1, 0)
            registers.prefetch(loops, self.packed, following + ahead, advance)
            with loops.unrolled("k", unroll // self.pair) as within:
                k = step * unroll + within
                if self.conv.is_integer:
                    dots.PAIRS.add(sums, list(map(left, range(rows))), right(0))
                else:
                    sums.add(lambda i, j: tirx.Mul(left(i), right(j)))
        for i, j, total in sums.cells():
            loops.store(out[0], out[1] + i * self.width + j, total)

    def _give(
        self, loops: Loops, slot: Expr, panel: Expr, columns: int, sums: tuple[Var, Expr, int]
    ) -> None:
        """Transform a tile's sums back, and finish its outputs."""
        nest, (buffer, row, pitch) = self.conv.nest, sums
        assert nest.reduction is not None
        (total,), ends = nest.reduction.results, {axis.var: axis.extent for axis in nest.axes}

        def read(point: Sequence[Index], j: Expr) -> Expr:
            return expr.load(buffer, expr.ravel(point, self.spans) * pitch + row * self.width + j)

        def write(at: Sequence[Index], j: Expr, value: Expr) -> None:
            where, tests = self._within(corner, at, ends)
            where[self.output.var] = panel * self.width + j
            value = value >> len(self.spans) if self.conv.is_integer else value
            result = expr.substitute(nest.value, where | {total: loops.keep(value)})
            with loops.only_if(tests):
                loops.store(nest.buffer, expr.substitute(nest.offset, where), result)

        for corner in self._tile(loops, slot, repeats=False):  # noqa: B007  (`write` uses it)
            transforms.apply(loops, self.out_of, columns, self.lanes, read, write, self.total)


def _apart(size: sizes.Extent) -> sizes.Extent:
    """Round `size` up to an odd number of cache lines, so that planes use different sets."""
    line = registers.CACHE_LINE // 4
    return ceil_div(size, 2 * line) * 2 * line + line
