"""This schedule runs several nests a few rows at a time, while those rows are in cache.

That is what softmax and layer norm want, and with a contraction at each end it is attention.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tvm import tirx
from tvm.tirx import Expr, Var

from schedules import contractions, knobs
from schedules.cpu import contraction, generic, tiling, vector
from schedules.hardware import Cpu
from schedules.loops import Loops, Phase
from schedules.members import Member, align
from schedules.nest import (
    Nest,
    sure_volume,
    typical_volume,
    volume,
)
from topi_ext import expr, sizes
from topi_ext.expr import ceil_div
from topi_ext.sizes import Extent

_FEWEST_ROWS = 4
# Short rows go several at a time, since each step on one waits for the step before.
_SHORT_ROWS = 8
# The rows that a contraction takes at a time, at least and at most.
_CONTRACTION_ROWS = 48, 96
# Enough to pay for packing the other factor again.
_ROWS_OF_A_TASK = 256
# Packing it takes as long as this many rows.
_PACKING_ROWS = 12


def schedule(nests: Sequence[Nest], cpu: Cpu, needed_later: set[Var]) -> Phase | None:
    """Return one phase for `nests`, or None unless they share leading axes and keep within them."""
    deepest = min(len(nest.axes) - (not vector.reduces_along_memory(nest, cpu)) for nest in nests)
    cost = sum(map(vector.cost, nests))
    is_small = cost < generic.SERIAL_BELOW and all(nest.is_fixed for nest in nests)
    for depth in range(max(deepest, 0), -1, -1):
        rows = nests[0].axes[:depth]
        is_symbolic = not all(row.is_fixed for row in rows)
        each = cost // typical_volume(rows)
        are_short = is_symbolic and each < generic.SERIAL_BELOW
        if not (is_small or are_short) and sure_volume(rows) < _FEWEST_ROWS:
            break
        if members := align(nests, rows):
            most = max(1, min(_SHORT_ROWS, generic.SERIAL_BELOW // max(each, 1)))
            if cpu.has_many_cores:  # a single row might be summed in another order
                most = min(most, max(ceil_div(sizes.example(volume(rows)), 4 * cpu.cores), 3))
            most = knobs.choose("rows", most, (1, 2, 4, 8, 16))
            return _Band(members, cpu, needed_later, most).phase(is_small)
    return None


def between_contractions(
    nests: Sequence[Nest], cpu: Cpu, needed_later: set[Var], constants: Collection[Var]
) -> Phase | None:
    """Return one phase for nests that start and end with a contraction, or else None.

    The first contraction's columns must be one axis.
    """
    *before, last = nests
    written = {nest.buffer for nest in before}
    main = next((x for x in expr.loads(*last.sources) if x.source in written), None)
    if main is None or last.is_in_place:
        return None
    axes = sorted(last.axes, key=lambda axis: -(expr.stride(main, axis.var) or 0))
    last = last.with_axes(axes, last.reduce_axes)
    members = align([*before, last], nests[0].axes[:-1]) if len(nests[0].axes) > 1 else None
    if not members:
        return None
    row_bytes = nests[0].axes[-1].typical * expr.element_bytes(str(nests[0].buffer.dtype))
    fewest, most = _CONTRACTION_ROWS
    most = max(fewest, min(most, cpu.l2_bytes // 8 // row_bytes))
    groups, length = sizes.example(volume(members[0].outer)), sizes.example(members[0].row.extent)
    of_a_task = _ROWS_OF_A_TASK // (4 if groups < 4 else 1)
    if cpu.has_many_cores:

        def span(rows: int) -> int:
            return ceil_div(groups * ceil_div(length, rows), cpu.cores) * (rows + _PACKING_ROWS)

        of_a_task = min((ceil_div(length, n + 1) for n in range(cpu.cores)), key=span)
        of_a_task = max(of_a_task, _PACKING_ROWS)
        if all(tiling.is_summed_whole(nest, cpu) for nest in (nests[0], last)):
            most = ceil_div(of_a_task, ceil_div(of_a_task, most))
    return _Band(members, cpu, needed_later, most).with_contractions(constants, of_a_task)


class _Band:
    """A band takes rows in equal blocks of at most `most`. The last steps back, or is shorter."""

    def __init__(
        self, members: Sequence[Member], cpu: Cpu, needed_later: set[Var], most: int
    ) -> None:
        self._members, self._cpu, self._loops = members, cpu, Loops()
        self._groups, self._length = volume(members[0].outer), members[0].row.extent
        self._blocks = ceil_div(self._length, most)
        self._height = ceil_div(self._length, sizes.maximum(self._blocks, 1)) if most > 1 else 1
        self._writes = [x.nest.buffer for x in members if x.nest.buffer in needed_later]
        self._private = self._scratch()

    def _scratch(self) -> dict[Var, Var]:
        """Return scratch for a block of each private buffer, reusing what is no longer read."""
        homes: dict[Var, Var] = {}
        for position, member in enumerate(self._members):
            buffer, later = member.nest.buffer, self._members[position:]
            if buffer in set(self._writes):
                continue
            size, dtype = self._height * member.row_size(buffer), str(buffer.dtype)
            read = expr.loads(*(root for x in later for root in x.nest.expressions))
            busy = {homes[x.source] for x in read if x.source in homes}
            spare = [x for x in homes.values() if x not in busy and str(x.dtype) == dtype]
            spare = [x for x in spare if sizes.same(expr.size_of(x), size)]
            homes[buffer] = spare[0] if spare else self._loops.scratch("rows", size, dtype)
        return homes

    def _top(self, block: Expr, height: Extent) -> Expr:
        if sizes.same(self._blocks * self._height, self._length):
            return block * self._height
        last = tirx.max(expr.index(self._length - height), 0)
        return tirx.min(block * self._height, last)

    def _heights(self) -> list[tuple[Extent, Extent]]:
        """Return how many blocks have each height. Rows that may be overwritten go only once."""
        last = sizes.maximum(self._length - (self._blocks - 1) * self._height, 0)
        is_even = sizes.same(self._blocks * self._height, self._length)
        if is_even or not any(member.nest.aliases for member in self._members):
            return [(1, self._height)]
        return [(self._blocks - 1, self._height), (1, last)]

    def phase(self, is_serial: bool) -> Phase:
        loops, count = self._loops, self._groups * self._blocks
        task = loops.variable("task", tasks := 1 if is_serial else count)
        with loops.loop("block", count if is_serial else 1) as step:
            group, block = expr.unravel(step if is_serial else task, (0, self._blocks))
            for height in loops.cases(block, self._heights()):
                top = loops.variable("top", self._length - height + 1)
                loops.emit(tirx.Bind(top, self._top(block, height)))
                for member in self._members:
                    vector.emit(loops, member.block(group, top, height, self._private), self._cpu)
        return loops.phase(task, tasks, *self._writes)

    def with_contractions(self, constants: Collection[Var], rows: int) -> Phase | None:
        """Return a phase whose tasks pack each contraction's B, and then take about `rows` rows."""
        loops, most = self._loops, ceil_div(rows, sizes.typical(self._height))
        parts = ceil_div(self._blocks, most)
        task = loops.variable("task", tasks := self._groups * parts)
        group, part = expr.unravel(task, (0, parts))
        top = loops.variable("top", self._length - self._height + 1)
        steps: list[Nest | Phase] = []
        for member in self._members:
            nest = member.block(group, top, self._height, self._private)
            found = contractions.match(nest, constants)
            if found is None:
                steps.append(nest)
                continue
            own = {top, *self._private.values(), *self._writes}
            once, each_block = contraction.within(found, self._cpu, own)
            if any(own.intersection(tirx.analysis.undefined_vars(x.body)) for x in once):
                return None
            for packing in once:
                loops.include(packing, as_scratch=True)
            steps.append(each_block)
        first, end = (x * self._blocks // expr.index(parts) for x in (part, part + 1))
        with loops.loop("block", end - first) as step:
            loops.emit(tirx.Bind(top, self._top(first + step, self._height)))
            for each in steps:
                if isinstance(each, Phase):
                    loops.include(each)
                else:
                    vector.emit(loops, each, self._cpu)
        return loops.phase(task, tasks, *self._writes)
