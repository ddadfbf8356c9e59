"""This module writes one thread's vector loops for any nest: maps, windows and reductions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from tvm import ir, tirx
from tvm.tirx import Expr, ForKind, Var

from schedules import knobs
from schedules.cpu import guards
from schedules.hardware import Cpu
from schedules.loops import Loops
from schedules.nest import Axis, Nest, Reduction, typical_volume
from schedules.partial import widened
from topi_ext import expr, sizes
from topi_ext.expr import Index
from topi_ext.sizes import Extent

# Independent accumulators, to hide the latency of a vector addition.
_CHAINS = 4
# Windows up to this long on an axis are unrolled, so that neighbouring outputs share loads.
_WINDOW = 7
# In operations.
_LONG_FORMULA = 10
# For a tuner: rows and vectors.
_TILES = [(i, j) for i in (1, 2, 3, 4, 6, 8) for j in (1, 2, 3, 4) if i * j <= 24]


def emit(loops: Loops, nest: Nest, cpu: Cpu) -> None:
    lanes = lanes_for(nest, cpu)
    across = reduces_along_memory(nest, cpu)
    tile_shape(nest, lanes)  # a tuner must learn of its knob, whichever way the rules go
    nest = widened(nest, _CHAINS * lanes if across else 1)
    inner = 0 if across else 2
    with ExitStack() as outer:
        where = {
            axis.var: outer.enter_context(loops.loop(axis.var.name, axis.extent))
            for axis in nest.axes[: max(0, len(nest.axes) - inner)]
        }
        for version in guards.decide(loops, nest.substitute(where)):
            if across:
                _reduce_across_lanes(loops, version, lanes)
            else:
                _tile_outputs(loops, version, min(lanes, lanes_for(version, cpu)))


def lanes_for(nest: Nest, cpu: Cpu) -> int:
    """Return how many lanes to compute at once.

    A register counts as holding the nest's widest type, and one of at least 4 bytes.
    """
    buffers = [nest.buffer, *(access.source for access in expr.loads(*nest.expressions))]
    # An index that is loaded once for all lanes doesn't count.
    last = {axis.var for axis in (*nest.axes[-1:], *nest.reduce_axes[-1:])}
    varying = [True, *(last & expr.variables(x) for x in expr.loads(*nest.expressions))]
    widths = [expr.element_bytes(str(b.dtype)) for b, v in zip(buffers, varying, strict=True) if v]
    count = 1 if nest.reduce_axes else knobs.choose("vectors", interleaving(nest.value), (1, 2, 4))
    # A transposed tile is square and unrolled, so its code grows with the square of its lanes.
    return cpu.lanes(max(4, *widths)) * (1 if _is_transposed(nest, *_last_two(nest)) else count)


def interleaving(value: Expr) -> int:
    """Return how many vectors to compute at once, as a polynomial's steps wait for each other."""
    return _CHAINS if _size(value) > 1.5 * _LONG_FORMULA else 1


def reduces_along_memory(nest: Nest, cpu: Cpu) -> bool:
    """Return whether to put the reduction's last axis in the lanes, rather than the output's."""
    main = nest.main_load()
    if not nest.reduce_axes or not nest.axes or nest.is_ordered:
        return bool(nest.reduce_axes) and not nest.is_ordered
    last = nest.reduce_axes[-1]
    is_along = (
        main is not None
        and expr.stride(main, last.var) == 1
        and expr.stride(main, nest.axes[-1].var) not in (0, 1)
        and last.typical >= lanes_for(nest, cpu)
    )
    return knobs.choose("reduce_in_lanes", is_along, (False, True))


def _store(loops: Loops, nest: Nest, where: dict[Var, Index], totals: Sequence[Expr] = ()) -> None:
    results = nest.reduction.results if nest.reduction else ()
    value = expr.substitute(nest.value, where | dict(zip(results, totals, strict=True)))
    value = expr.simplify(value, loops.analyzer, offsets=False)
    loops.store(nest.buffer, expr.substitute(nest.offset, where), value)


class _Accumulators:
    """Registers hold `size` copies of each of a reduction's running values."""

    def __init__(self, loops: Loops, reduction: Reduction, size: int, lanes: int) -> None:
        self._loops, self._reduction = loops, reduction
        dtypes = [expr.dtype_of(result) for result in reduction.results]
        self._buffers = [loops.local("acc", size, dtype) for dtype in dtypes]
        # Each update of a tuple reads all the old values, so the new ones wait here.
        self._pending = [loops.local("next", size, dtype) for dtype in dtypes if len(dtypes) > 1]
        for slot in loops.vectors(size, lanes, ForKind.UNROLLED):
            self._set(self._buffers, slot, reduction.identities)

    def __getitem__(self, slot: Index) -> list[Expr]:
        return [expr.load(buffer, slot) for buffer in self._buffers]

    def add(self, slot: Index, terms: Sequence[Expr]) -> None:
        updates = self._reduction.combine(self[slot], terms)
        if self._pending:
            self._set(self._pending, slot, updates)
            updates = [expr.load(buffer, slot) for buffer in self._pending]
        self._set(self._buffers, slot, updates)

    def _set(self, buffers: Sequence[Var], slot: Index, values: Sequence[Expr]) -> None:
        for buffer, value in zip(buffers, values, strict=True):
            self._loops.store(buffer, slot, value)

    def gather(self, slot: Index, nest: Nest, where: dict[Var, Index]) -> None:
        terms = [expr.substitute(source, where) for source in nest.sources]
        self.add(slot, [expr.simplify(x, self._loops.analyzer, offsets=False) for x in terms])


def _blocks(loops: Loops, span: range, size: int) -> Iterator[tuple[Expr, int]]:
    """Cover `span` with blocks of `size` and then a shorter one, yielding start and length."""
    whole, rest = divmod(len(span), size)
    if whole:
        with loops.loop("block", whole) as block:
            yield block * size + span.start, size
    if rest:
        yield expr.index(span.stop - rest), rest


def _overlapping(
    loops: Loops, extent: Extent, lengths: Sequence[int]
) -> Iterator[tuple[Expr, int]]:
    """Cover a symbolic size with the longest blocks that fit. The last block steps back."""
    length, *shorter = lengths
    if shorter and not sizes.at_least(extent, length):
        with loops.when(expr.index(extent) >= length):
            yield from _overlapping(loops, extent, [length])
        with loops.otherwise():
            yield from _overlapping(loops, extent, shorter)
        return
    end = tirx.max(expr.index(extent) - length, 0)  # TVM divides faster what it knows is positive
    with loops.loop("block", expr.ceil_div(extent, length)) as block:
        yield tirx.min(block * length, end) if length > 1 else block, length


def _shrinking(loops: Loops, extent: Extent, lengths: Sequence[int]) -> Iterator[tuple[Expr, int]]:
    """Cover a symbolic size with as many blocks of each length as fit, the longest first."""
    done, end = expr.index(0), expr.index(extent)
    for length in lengths:
        with loops.loop("block", (end - done) // length) as block:
            yield done + block * length, length
        done = end // length * length


def _last_two(nest: Nest) -> tuple[Axis, ...]:
    return (Axis.new("unit", 1), Axis.new("unit", 1), *nest.axes)[-2:]


def tile_shape(nest: Nest, lanes: int) -> tuple[int, int]:
    height, width = _ruled_shape(nest, lanes)
    if nest.reduce_axes:
        height, vectors = knobs.choose("tile", (height, width // lanes), _TILES)
        width = vectors * lanes
    # The elements of a tile share the reduction's loops, so they must agree on their lengths.
    row, column = (axis.var in expr.variables(*nest.limits) for axis in _last_two(nest))
    return 1 if row else height, 1 if column else width


def _ruled_shape(nest: Nest, lanes: int) -> tuple[int, int]:
    """Return a tile's height and width. A reduction takes several rows or vectors at once."""
    row, column = _last_two(nest)
    if not nest.reduce_axes:
        return lanes if _is_transposed(nest, row, column) else 1, lanes
    shares_loads = any(expr.stride(x, row.var) == 0 for x in expr.loads(*nest.sources))
    if row.typical > 1 and (shares_loads or column.typical < _CHAINS * lanes):
        return _CHAINS, lanes
    # Down a long column, wider tiles make more use of each line and page that they visit.
    return 1, _CHAINS * lanes * (2 if typical_volume(nest.reduce_axes) > 256 else 1)


def _tile_outputs(loops: Loops, nest: Nest, lanes: int) -> None:
    row, column = _last_two(nest)
    height, width = tile_shape(nest, lanes)

    def cover(axis: Axis, *lengths: int, may_grow: bool = False) -> Iterator[tuple[Expr, int]]:
        if not axis.is_fixed:
            fitting = sorted({1, *(x for x in lengths if 0 < x <= lengths[0])}, reverse=True)
            blocks = _shrinking if nest.is_in_place else _overlapping
            yield from blocks(loops, axis.extent, fitting)
            return
        most = lengths[0]
        for span in guards.segments(nest, axis):
            # One row more is better than a block of one row.
            grows = may_grow and len(span) % most != 0 and len(span) % (most + 1) == 0
            yield from _blocks(loops, span, most + grows)

    # Where the last vector can't step back, a short one spares most of the scalar steps.
    least = lanes // (_CHAINS if nest.is_in_place else interleaving(nest.value))
    for top, tall in cover(row, height, may_grow=height == _CHAINS and bool(nest.reduction)):
        for left, wide in cover(column, width, lanes, least):
            tile = Axis.new("row", tall), Axis.new("column", wide)
            where = {row.var: top + tile[0].var, column.var: left + tile[1].var}
            own = nest.substitute(where).with_axes(tile, nest.reduce_axes)
            clear = tall > 1 and not row.is_fixed and guards.inside(own, tile[0])
            if not clear:
                _tile(loops, own, min(lanes, width))
                continue
            with loops.when(clear[0]):
                _tile(loops, clear[1], min(lanes, width))
            with loops.otherwise(), loops.loop("row", tall) as i:
                one = own.replace_axis(tile[0], [Axis.new("row", 1)], i)
                _tile(loops, one, min(lanes, width))


def _tile(loops: Loops, nest: Nest, lanes: int) -> None:
    row, column = nest.axes
    pitch = expr.ceil_div(column.extent, lanes) * lanes

    def cells() -> Iterator[tuple[Expr, dict[Var, Index]]]:
        with loops.unrolled("row", row.extent) as i:
            for j in loops.vectors(column.extent, lanes, ForKind.UNROLLED):
                yield i * pitch + j, {row.var: i, column.var: j}

    if nest.reduction is None:
        if _is_transposed(nest, row, column):
            nest = _read_by_columns(loops, nest)
        for _, where in cells():
            _store(loops, nest, where)
        return
    totals = _Accumulators(loops, nest.reduction, row.extent * pitch, lanes)
    for step in _steps(loops, nest):
        for slot, where in cells():
            totals.gather(slot, step, where)
    for slot, where in cells():
        _store(loops, nest, where, totals[slot])


def _is_transposed(nest: Nest, row: Axis, column: Axis) -> bool:
    main = nest.main_load()
    if main is None or nest.reduction or any(map(expr.branches, expr.walk(nest.value))):
        return False
    is_across = expr.stride(main, row.var) == 1 and expr.stride(main, column.var) not in (0, 1)
    return (
        is_across
        and len(expr.loads(main)) == 1
        and not expr.bound(nest.value) & expr.variables(main)
    )


def transposing(nest: Nest) -> Nest:
    """Move the input's contiguous axis beside the output's, so that a tile covers both."""
    for axis in nest.axes[:-1]:
        if _is_transposed(nest, axis, nest.axes[-1]):
            others = [each for each in nest.axes[:-1] if each is not axis]
            return nest.with_axes([*others, axis, nest.axes[-1]], ())
    return nest


def _read_by_columns(loops: Loops, nest: Nest) -> Nest:
    """Load a tile of the input as whole vectors, which leaves LLVM to transpose it in registers."""
    (row, column), main = nest.axes, nest.main_load()
    tile = loops.local("tile", row.extent * column.extent, expr.dtype_of(main))
    with loops.unrolled("column", column.extent) as j, loops.vector(row.extent) as i:
        loops.store(tile, j * row.extent + i, expr.substitute(main, {row.var: i, column.var: j}))
    staged = expr.load(tile, column.var * row.extent + row.var)
    return nest.map(lambda root: expr.rewrite(root, lambda x: staged if x.same_as(main) else None))


def _steps(loops: Loops, nest: Nest) -> Iterator[Nest]:
    """Open the reduction's loops, testing each guard as early as it can be tested."""
    if not nest.reduce_axes:
        yield nest
        return
    axis, *inner = nest.reduce_axes
    is_short = axis.is_fixed and axis.extent <= _WINDOW
    is_short &= not inner or typical_volume(nest.reduce_axes) <= 9
    if axis.is_fixed and axis.extent <= 2 * _WINDOW and len(inner) < 2:
        is_short = knobs.choose(f"unroll_{len(inner)}", is_short, (False, True))
    length = nest.length(axis, {each.var: 0 for each in nest.axes})
    with loops.loop("k", length, ForKind.UNROLLED if is_short else ForKind.SERIAL) as k:
        step = nest.substitute({axis.var: k})
        # Innermost, a guard is cheaper left to fold away as the tile unrolls.
        for version in guards.decide(loops, step) if inner else (step,):
            yield from _steps(loops, version)


def _reduce_across_lanes(loops: Loops, nest: Nest, lanes: int) -> None:
    """Write one output: each lane reduces its share of the last axis, and then lanes combine."""
    assert nest.reduction is not None
    *outer, last = nest.reduce_axes
    chains = knobs.choose("chains", _CHAINS, (1, 2, 4, 8))
    size = 1 << (min(chains * lanes, last.typical).bit_length() - 1)
    totals = _Accumulators(loops, nest.reduction, size, lanes)
    with ExitStack() as stack:
        where = {axis.var: stack.enter_context(loops.loop("k", axis.extent)) for axis in outer}
        if last.is_fixed:
            blocks = _blocks(loops, range(last.extent), size)
        else:
            blocks = _shrinking(loops, last.extent, sorted({size, min(size, lanes), 1})[::-1])
        for start, length in blocks:
            for slot in loops.vectors(length, lanes, ForKind.UNROLLED):
                totals.gather(slot, nest, where | {last.var: start + slot})
    while size := size // 2:
        for slot in loops.vectors(size, lanes, ForKind.UNROLLED):
            totals.add(slot, totals[slot + size])
    _store(loops, nest, {}, totals[0])


def _size(*roots: Expr) -> int:
    return 1 + sum(
        expr.is_float(node) and not isinstance(node, Var | tirx.FloatImm | tirx.Let | ir.Call)
        for node in expr.walk(*roots)
    )


def is_long(value: Expr, times: int = 1) -> bool:
    return _size(value) > times * _LONG_FORMULA


def cost(nest: Nest) -> int:
    """Return roughly how many scalar instructions the nest runs."""
    reducing = _size(*nest.sources) * typical_volume(nest.reduce_axes) if nest.reduction else 0
    return typical_volume(nest.axes) * (reducing + _size(nest.value))
