"""This schedule runs a contraction, a window and another contraction a line at a time.

This is an inverted residual block, or a convolution and its pooling. A thread keeps only the few
lines that the window covers, in a ring, so the widest tensors never leave its cache. A task is one
line, and starts by filling the ring unless it follows on from the line before.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from schedules import contractions
from schedules.cpu import contraction, generic, tiling, vector
from schedules.hardware import FEWEST_CORES, Cpu
from schedules.loops import Loops, Phase
from schedules.members import align
from schedules.nest import Axis, Nest, flat_index, merge_contiguous, positions, volume
from schedules.packing import repack
from topi_ext import expr, sizes

# Shorter lines make poor register tiles.
_SHORTEST_LINE = 12
# With fewer, the threads spend too long filling their rings.
_LINES_OF_A_CORE = 6


@dataclass(frozen=True)
class _Window:
    """A window's line `y` reads `span` lines of the contraction's, from `y * stride - before`."""

    access: Expr
    line: Expr
    within: Expr
    stride: int
    before: int
    span: int
    beyond: sizes.Extent
    """It reaches at most this many elements past an end of a line, which may be shorter."""


def schedule(
    nests: Sequence[Nest], cpu: Cpu, needed_later: set[Var], constants: Collection[Var]
) -> list[Phase] | None:
    """Return the phases for two or three channels-last nests, with weight packing first."""
    first, middle, *after = nests
    are_images = all(len(x.axes) == len(first.axes) >= 3 for x in nests)
    if not are_images or not all(x.reduction and x.axes[-1].is_fixed for x in nests):
        return None
    if not needed_later.isdisjoint(x.buffer for x in nests[:-1]) or not _pays(
        nests, cpu, constants
    ):
        return None
    window, members = _window(first, middle), align(nests[1:], middle.axes[:-2])
    later = expr.loads(middle.value, *(root for x in after for root in x.expressions))
    if window is None or members is None or any(x.source.same_as(first.buffer) for x in later):
        return None

    loops, (*images, height) = Loops(), middle.axes[:-2]
    line_size, dtype = volume(first.axes[-2:]), str(first.buffer.dtype)
    # A value that a guard throws away may be loaded from just outside the ring.
    margin = sizes.maximum(line_size, window.beyond)
    ring = loops.scratch("ring", window.span * line_size + 2 * margin, dtype)
    task, follows = loops.variable("task", tasks := volume(middle.axes[:-2])), expr.index_var("on")
    image, y = loops.variable("image", volume(images)), loops.variable("y", height.extent)
    line = loops.variable("line", first.axes[-3].extent)

    def in_ring(number: Expr, within: Expr) -> Expr:
        return (number + window.before) % window.span * line_size + expr.index(margin) + within

    def to_ring(node: Expr) -> Expr | None:
        is_window = type(node) is ir.TensorLoad and node.source.same_as(first.buffer)
        return expr.load(ring, in_ring(window.line, window.within)) if is_window else None

    moved = replace(first, buffer=ring, offset=in_ring(line, flat_index(first.axes[-2:])))
    where = positions(first.axes[:-3], image) | {first.axes[-3].var: line}
    private = {
        x.buffer: loops.scratch("line", volume(x.axes[-2:]), str(x.buffer.dtype))
        for x in nests[1:-1]
    }
    members[0] = replace(members[0], nest=middle.map(lambda root: expr.rewrite(root, to_ring)))
    windowed, *last = (x.block(image, y, 1, private) for x in members)
    windowed, packings = repack(windowed, constants)
    phases = [phase for nest in packings for phase in generic.schedule(nest, cpu)]
    multiplying: list[Phase] = []
    for nest in (merge_contiguous(moved.substitute(where)), *last):
        found = contractions.match(nest, constants)
        if found is None or not all(x.source in constants for x in expr.loads(found.b)):
            return None
        if not expr.variables(found.b).isdisjoint((image, y, line)):
            return None
        before, own = contraction.within(found, cpu, {image, y, line, *private.values()})
        phases, multiplying = phases + before, [*multiplying, own]

    for var, value in zip((image, y), expr.unravel(task, (0, height.extent)), strict=True):
        loops.emit(tirx.Bind(var, value))
    top = y * window.stride - window.before
    kept = tirx.Select(tirx.And(follows > 0, y > 0), max(window.span - window.stride, 0), 0)
    start = loops.let("start", tirx.max(top + kept.astype(expr.INDEX), 0))
    with loops.loop(
        "step", tirx.min(top + window.span, expr.index(first.axes[-3].extent)) - start
    ) as step:
        loops.emit(tirx.Bind(line, start + step))
        loops.include(multiplying[0])
    vector.emit(loops, windowed, cpu)
    for phase in multiplying[1:]:
        loops.include(phase)
    return [*phases, replace(loops.phase(task, tasks, nests[-1].buffer), follows=follows)]


def _pays(nests: Sequence[Nest], cpu: Cpu, constants: Collection[Var]) -> bool:
    """Return whether the first nest's result would leave the cache, and the weights stay in it."""
    read = {x.source for nest in nests for x in expr.loads(*nest.sources) if x.source in constants}
    weights, result = (
        sum(sizes.example(expr.size_of(x)) * expr.element_bytes(str(x.dtype)) for x in buffers)
        for buffers in (read, [nests[0].buffer])
    )
    lines, width = sizes.examples([volume(nests[0].axes[:-2]), nests[0].axes[-2].extent])
    is_free = all(tiling.is_summed_whole(nest, cpu) for nest in nests)
    is_tall = lines >= _LINES_OF_A_CORE * max(cpu.cores * is_free, FEWEST_CORES)
    return is_tall and width >= _SHORTEST_LINE and weights <= cpu.l2_bytes < 2 * result


def _window(first: Nest, middle: Nest) -> _Window | None:
    reads = [x for x in expr.loads(*middle.sources) if x.source.same_as(first.buffer)]
    if len(reads) != 1 or not all(axis.is_fixed for axis in middle.reduce_axes):
        return None
    offset, line_size = expr.linear(reads[0].indices[0]), volume(first.axes[-2:])
    if offset.others:
        return None
    # Both must number their images alike.
    start = expr.linear(flat_index(middle.axes[:-3]) * volume(first.axes[-3:])).strides
    if not all(sizes.same(offset.strides.pop(var, 0), step) for var, step in start.items()):
        return None
    y, length = middle.axes[-3], sizes.example(line_size)
    down: dict[Axis, Any] = {
        x: sizes.exact_quotient(offset.strides.pop(x.var), line_size)
        for x in (y, *middle.reduce_axes)
        if sizes.example(offset.strides.get(x.var, 0)) >= length
    }
    before = sizes.example(-offset.constant) // length
    rest = -offset.constant - before * line_size
    if y not in down or not all(
        type(x) is int for x in (rest, *down.values(), *offset.strides.values())
    ):
        return None
    line = sum(axis.var * step for axis, step in down.items()) - before
    within = sum((var * step for var, step in offset.strides.items()), expr.index(-rest))
    span = 1 + sum((x.extent - 1) * step for x, step in down.items() if x is not y)
    moves = [
        (x.extent - 1, offset.strides.get(x.var, 0)) for x in (*middle.axes, *middle.reduce_axes)
    ]
    low, high = (sum(n * side(step, 0) for n, step in moves) - rest for side in (min, max))
    beyond = sizes.maximum(-low, high + 1 - line_size)
    window = _Window(reads[0], line, within, down[y], before, span, beyond)
    return window if before >= 0 and _stays_in_lines(window, first, middle) else None


def _stays_in_lines(window: _Window, first: Nest, middle: Nest) -> bool:
    """Return whether the window, where its guard holds, never runs off a line or an image."""
    known = [expr.index(0)]
    for parts in filter(None, map(expr.branches, expr.walk(*middle.sources))):
        if any(x.same_as(window.access) for x in expr.loads(parts[1])):
            known += expr.never_negative(parts[0])
    reach = {x.var: x.extent - 1 for x in (*middle.axes, *middle.reduce_axes)}

    def is_positive(value: Expr) -> bool:
        terms = expr.linear(value)
        steps = {var: step for var, step in terms.strides.items() if not sizes.same(step, 0)}
        if terms.others or not (steps.keys() <= reach.keys() and sizes.is_fixed(*steps.values())):
            return False
        least = terms.constant + sum(min(step, 0) * reach[var] for var, step in steps.items())
        return sizes.at_least(least, 0)

    lines, width, channels = (axis.extent for axis in first.axes[-3:])
    claims = [(window.line, 1), (expr.index(lines - 1) - window.line, 1)]
    claims += [
        (window.within, channels),
        (expr.index(width * channels - 1) - window.within, channels),
    ]
    return all(any(is_positive(claim - x * unit) for x in known) for claim, unit in claims)
