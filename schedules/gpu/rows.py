"""This schedule gives each row to a warp or a few, whose lanes read along it and shuffle totals.

It takes a reduction along memory, such as a matrix times a vector. It also takes a run of nests on
the same rows as one kernel, as softmax and the norms are. A number for each row then stays in a
register, and a whole row that a later nest reads is computed again rather than stored.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from schedules import knobs
from schedules.gpu import vectors
from schedules.gpu.combine import combine
from schedules.gpu.kernel import Kernel, Totals, floor_power
from schedules.gpu.vectors import Vector
from schedules.hardware import WARP, Gpu
from schedules.loops import Phase
from schedules.members import Member, align
from schedules.nest import (
    Axis,
    Nest,
    analyzer_over,
    flat_index,
    merge_contiguous,
    positions,
    typical_volume,
    volume,
)
from topi_ext import expr
from topi_ext.expr import Index, ceil_div

# Computing rows again must not make a formula longer than this.
_MOST_NODES = 1500


@dataclass(frozen=True, eq=False)
class Rows:
    """These nests each do their work for one row, which is `row` of `group`."""

    group: Axis
    row: Axis
    nests: list[Nest]
    """Their axes are those within a row."""
    numbers: dict[Var, Var]
    """This maps the buffer of each nest that has no such axes to the variable for its value."""


def inlined(nests: Sequence[Nest], rows: Sequence[Axis], kept: Collection[Var] = ()) -> Rows | None:
    """Return the nests by rows, or else None. Readers inline a row that isn't `kept`."""
    if (members := align(nests, rows)) is None:
        return None
    group, row = Axis.new("group", volume(members[0].outer)), Axis.new("row", members[0].row.extent)
    found, defined = Rows(group, row, [], {}), dict[Var, Nest]()
    read = {x.source for nest in nests for x in expr.loads(*nest.expressions)}
    for member in members:
        if member.nest.buffer in read and not _is_row_major(member):
            return None
        nest = _resolved(member, found, defined)
        if nest is None or sum(1 for _ in expr.walk(*nest.expressions)) > _MOST_NODES:
            return None
        if not nest.axes:
            found.numbers[nest.buffer] = Var("number", expr.dtype_of(nest.value))
        elif nest.buffer not in kept:
            defined[nest.buffer] = nest
        found.nests.append(nest)
    return found


def _inner_axes(member: Member) -> Sequence[Axis]:
    return member.nest.axes[len(member.outer) + (member.row in member.nest.axes) :]


def _is_row_major(member: Member) -> bool:
    nest, inner = member.nest, _inner_axes(member)
    if (own := member.within_row(expr.load(nest.buffer, nest.offset))) is None:
        return False
    return expr.constant(analyzer_over(inner).simplify(own - flat_index(inner))) == 0


def _resolved(member: Member, rows: Rows, defined: dict[Var, Nest]) -> Nest | None:
    nest, inner, is_whole = member.nest, _inner_axes(member), True

    def rule(node: Expr) -> Expr | None:
        nonlocal is_whole
        if type(node) is not ir.TensorLoad or node.source not in {x.buffer for x in rows.nests}:
            return None
        if node.source in rows.numbers:
            return rows.numbers[node.source]
        if (rest := member.within_row(node)) is None:
            is_whole = False
        elif (maker := defined.get(node.source)) is None:
            return expr.load(node.source, rest)
        else:
            return expr.substitute(maker.value, positions(maker.axes, rest))
        return node

    nest = nest.map(lambda root: expr.rewrite(root, rule))
    where = positions(member.outer, rows.group.var) | {member.row.var: rows.row.var}
    nest = nest.substitute(where).with_axes((rows.group, rows.row, *inner), nest.reduce_axes)
    return nest.simplified().with_axes(inner, nest.reduce_axes) if is_whole else None


def is_along_memory(nest: Nest) -> bool:
    main = nest.main_load()
    return bool(nest.reduce_axes) and main is not None and _steps_by_one(main, nest.reduce_axes[-1])


def _steps_by_one(access: Expr, axis: Axis) -> bool:
    return expr.stride(access, axis.var) == 1


def fused(nests: Sequence[Nest], gpu: Gpu, needed_later: Collection[Var]) -> Phase | None:
    """Return one kernel for a run of nests whose reductions each give a number for a row."""
    reductions = [merge_contiguous(x) for x in nests if x.reduction]
    if not reductions or any(x.is_ordered or not is_along_memory(x) for x in reductions):
        return None
    rows = next(x for x in nests if x.reduction).axes
    length = max(typical_volume(x.axes) * typical_volume(x.reduce_axes) for x in nests)
    # A few long rows would leave the other multiprocessors idle.
    if length // typical_volume(rows) > 64 * gpu.threads and typical_volume(rows) < gpu.units:
        return None
    # An output may overwrite the input from which a later nest would compute it again.
    if any(x.aliases and x.buffer in needed_later for x in nests[:-1]):
        return None
    if (found := inlined(nests, rows)) is None or any(x.axes and x.reduction for x in found.nests):
        return None
    wanted = [x for x in found.nests if not x.axes or x.buffer in needed_later]
    return _write(replace(found, nests=wanted), gpu, needed_later)


def alone(nest: Nest, gpu: Gpu) -> Phase:
    """Return a kernel in which threads share the reduction of each output."""
    group, row = Axis.new("group", 1), Axis.new("row", volume(nest.axes))
    own = nest.substitute(positions(nest.axes, row.var))
    number = Var("number", expr.dtype_of(nest.value))
    return _write(Rows(group, row, [own], {nest.buffer: number}), gpu, {nest.buffer})


def _width(nest: Nest, gpu: Gpu) -> int:
    axes, main = nest.reduce_axes or nest.axes, nest.main_load()
    if not axes or main is None or nest.limits or gpu.is_cpu or not _steps_by_one(main, axes[-1]):
        return 1
    return vectors.widest(axes, min(8, vectors.BYTES // expr.element_bytes(expr.dtype_of(main))))


def _team(nests: Sequence[Nest], rows: int, gpu: Gpu) -> int:
    """Return how many threads share a row."""
    most = floor_power(gpu.threads)
    if any(x.limits for x in nests):
        return most
    steps = max(typical_volume(x.reduce_axes or x.axes) // _width(x, gpu) for x in nests)
    if gpu.is_cpu:
        team = 1 if rows >= gpu.units or steps < 64 * most else most
    else:
        # A warp needs no barrier, so more threads share a row only if it is long or rows are few.
        team = max(WARP, steps // 8, gpu.units * 512 // rows)
    team = floor_power(min(team, most, steps))
    return knobs.choose("team", team, (x for x in (1, 8, 32, 64, 128, 256) if x <= most))


def _write(rows: Rows, gpu: Gpu, stored: Collection[Var]) -> Phase:
    kernel, axes = Kernel(gpu), (rows.group, rows.row)
    nests, usual = list(map(merge_contiguous, rows.nests)), typical_volume(axes)
    team = _team(nests, usual, gpu)
    spread = max(WARP // team, usual // gpu.units) if not gpu.is_cpu else usual // gpu.units // 4
    each = floor_power(min(gpu.threads // team, spread))
    with kernel.launch(ceil_div(volume(axes), each), each * team) as block:
        number, member = expr.unravel(kernel.thread, (each, team))
        number, member = map(kernel.analyzer.simplify, (block * each + number, member))
        # Threads past the last row must still meet the others.
        is_real = number < volume(axes)
        where = kernel.positions(axes, tirx.min(number, expr.index(volume(axes) - 1)))
        for nest in nests:
            vector = Vector(kernel, _width(nest, gpu))
            if nest.axes:
                count = volume(vectors.in_vectors(nest.axes, vector.width))
                with kernel.only_if([is_real]):
                    for step in kernel.shared_out(count, member, team):
                        vector.write(nest, where | vector.positions(nest.axes, step))
                continue
            totals = _reduce(kernel, vector, nest, where, member, team)
            value = kernel.keep(kernel.at(nest.value, where | totals))
            where[rows.numbers[nest.buffer]] = value
            if nest.buffer in stored:
                with kernel.only_if([is_real, member < 1]):
                    Vector(kernel, 1).write(replace(nest, value=value, reduction=None), where)
    return kernel.writing(*(x.buffer for x in nests if x.buffer in stored))


def _reduce(
    kernel: Kernel, vector: Vector, nest: Nest, where: dict[Var, Index], member: Expr, team: int
) -> dict[Var, Index]:
    if (reduction := nest.reduction) is None:
        return {}
    totals, axes = Totals(kernel, reduction), vectors.in_vectors(reduction.axes, vector.width)
    lengths = [nest.length(axis, where) for axis in axes]
    for step in kernel.shared_out(math.prod(lengths), member, team):
        if nest.limits:
            at = dict(zip((x.var for x in axes), expr.unravel(step, lengths), strict=True))
        else:
            at = vector.positions(reduction.axes, step)
        held: vectors.Held = {}
        terms = [vector.read(source, where | at, held) for source in reduction.sources]
        with vector.lanes() as each:
            totals.fold(0, [expr.substitute(term, each) for term in terms])
    found = combine(kernel, reduction.combine, totals[0], team)
    return dict(zip(reduction.results, found, strict=True))
