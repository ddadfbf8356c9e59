"""The generic schedule takes any nest: outer axes become tasks, and inner ones vector loops."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tvm import tirx
from tvm.tirx import Expr, Var

from schedules import knobs
from schedules.cpu import finite, vector
from schedules.hardware import Cpu
from schedules.loops import Loops, Phase
from schedules.nest import Axis, Nest, positions, sure_volume, typical_volume, volume
from schedules.packing import repack
from schedules.partial import in_parts
from topi_ext import expr

# In units of `vector.cost`. Less work than this is done before another thread could join in.
SERIAL_BELOW = 40_000
_TASK = 4_000
# Enough to share out evenly among a few threads. A sum's parts don't depend on how many there are.
ENOUGH_TASKS = 64
# A core can fetch ahead in so many rows of so many bytes. More parts would take much memory.
_STREAMS, _LONG_ROW, _MOST_PARTS = 16, 2048, 256


def schedule(nest: Nest, cpu: Cpu, constants: Collection[Var] = ()) -> list[Phase]:
    nest = vector.transposing(_reordered(nest))
    is_across = nest.axes and not vector.reduces_along_memory(nest, cpu)
    packed = set(constants if is_across and nest.buffer not in constants else ())
    read = {access.source for access in expr.loads(*nest.sources)}
    if len(read) > 0 and knobs.choose("pack_inputs", False, (False, True)):
        packed = {*read, *constants}
    nest, packings = repack(nest, packed)
    first, *others = _split_reduction(nest, cpu)
    counts, quick = finite.shortcut(first) or ([], first)
    totals = (expr.load(each.buffer, 0) for each in counts)
    tests = [tirx.EQ(total, tirx.const(0, expr.dtype_of(total))) for total in totals]
    return [
        *(_phase(each, cpu) for each in (*packings, *counts)),
        _phase(first, cpu, (expr.conjunction(tests), quick) if tests else None),
        *(_phase(each, cpu) for each in others),
    ]


def _reordered(nest: Nest) -> Nest:
    """Return the nest with the chosen axes in the lanes and innermost in the reduction."""

    def ending(name: str, axes: Sequence[Axis]) -> list[Axis]:
        back = knobs.choose(name, 0, range(len(axes))) if axes[1:] else 0
        return sorted(axes, key=lambda axis: axis is axes[-1 - back])

    summed = nest.reduce_axes if nest.is_ordered else ending("last_summed", nest.reduce_axes)
    return nest.with_axes(ending("last_axis", _unshuffled(nest)), summed)


def _unshuffled(nest: Nest) -> Sequence[Axis]:
    """Return a window's axes, with the lanes along its input if the channels were shuffled.

    Its stores are then scattered, but it has several loads for each.
    """
    if len(nest.axes) < 2 or not nest.reduce_axes or (main := nest.main_load()) is None:
        return nest.axes
    *others, long, short = nest.axes
    is_shuffled = expr.stride(main, long.var) == 1 and expr.stride(main, short.var) not in (0, 1)
    return (
        [*others, short, long] if is_shuffled and short.typical <= 8 < long.typical else nest.axes
    )


def _phase(nest: Nest, cpu: Cpu, shortcut: tuple[Expr, Nest] | None = None) -> Phase:
    """Return a nest's phase. `shortcut` is a test, and the nest to run instead when that holds."""
    outer, chunk = _tasks(nest, cpu)
    loops = Loops()
    cut = nest.axes[len(outer)] if chunk else Axis.new("unit", 1)
    chunks = Axis.new("chunk", expr.ceil_div(cut.extent, chunk or 1))
    tasks = volume((*outer, chunks))
    task = loops.variable("task", tasks)
    where = positions((*outer, chunks), task)
    if not all(axis.is_fixed for axis in (*outer, chunks)[1:]):
        # LLVM would leave a division in each branch that uses its result.
        for axis in (*outer, chunks):
            loops.emit(tirx.Bind(name := loops.variable("at", axis.extent), where[axis.var]))
            where[axis.var] = name
    number = where.pop(chunks.var)

    def emit(whole: Nest) -> None:
        own = whole.substitute(where)
        if not chunk:
            vector.emit(loops, own, cpu)
            return
        for length in loops.cases(number, [(cut.extent // chunk, chunk), (1, cut.extent % chunk)]):
            part = Axis.new(cut.var.name, length)
            vector.emit(loops, own.replace_axis(cut, [part], number * chunk + part.var), cpu)

    if shortcut:
        with loops.when(shortcut[0]):
            emit(shortcut[1])
        with loops.otherwise():
            emit(nest)
    else:
        emit(nest)
    return loops.phase(task, tasks, nest.buffer)


def _tasks(nest: Nest, cpu: Cpu) -> tuple[Sequence[Axis], int]:
    """Return the leading axes that number the tasks, and the next axis's chunk length, or 0."""
    work, task = vector.cost(nest), knobs.choose("task", _TASK, (_TASK << 2 * i for i in range(5)))
    if work < SERIAL_BELOW and all(axis.is_fixed for axis in nest.axes):
        return (), 0
    across = vector.reduces_along_memory(nest, cpu)
    guarded = expr.variables(*expr.guards(*nest.expressions))
    for depth, axis in enumerate(nest.axes):
        outer = nest.axes[:depth]
        from_end = len(nest.axes) - depth
        is_tiled = not across and from_end <= 2
        is_cut = is_tiled and axis.var in guarded and axis.is_fixed and sure_volume(outer) > 1
        if sure_volume(outer) >= max(ENOUGH_TASKS, 4 * cpu.cores) or is_cut:
            return outer, 0  # a tiled axis must be whole for its guards to be cut away
        work //= axis.typical
        if is_tiled or work < task:
            unit = (
                vector.tile_shape(nest, vector.lanes_for(nest, cpu))[-from_end] if is_tiled else 1
            )
            chunk = expr.ceil_div(task, max(work, 1) * unit) * unit
            if chunk > 1 or from_end == 1:
                return outer, 0 if axis.is_fixed and chunk >= axis.extent else chunk
    return nest.axes, 0


def _split_reduction(nest: Nest, cpu: Cpu) -> list[Nest]:
    tiles = typical_volume(nest.axes)
    if not vector.reduces_along_memory(nest, cpu):
        if _is_down_long_rows(nest, cpu):
            return in_parts(nest, min(nest.reduce_axes[0].typical // _STREAMS, _MOST_PARTS))
        tiles //= 4 * vector.lanes_for(nest, cpu)
    parts = min(ENOUGH_TASKS, vector.cost(nest) // (4 * _TASK))
    return in_parts(nest, parts) if tiles < 8 else [nest]


def _is_down_long_rows(nest: Nest, cpu: Cpu) -> bool:
    """Return whether a reduction takes the columns of a matrix that is far away, once each.

    A vector times such a matrix is quicker a few whole rows at a time, which memory streams.
    """
    if len(nest.axes) != 1 or len(nest.reduce_axes) != 1 or (main := nest.main_load()) is None:
        return False
    (column,), (row,) = nest.axes, nest.reduce_axes
    row_bytes = column.typical * expr.element_bytes(expr.dtype_of(main))
    is_matrix = expr.stride(main, column.var) == 1 and expr.stride(main, row.var) == column.typical
    return is_matrix and row_bytes >= _LONG_ROW and row_bytes * row.typical > 2 * cpu.l2_bytes
