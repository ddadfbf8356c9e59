"""This schedule takes a convolution whose groups have too few channels to fill a vector.

A vector holds the inputs of several groups. Each output of a group has a vector of sums of its
own, as if for a depthwise convolution, and at the end each group's lanes are added up.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from schedules.contractions import Contraction
from schedules.cpu import generic, registers
from schedules.hardware import Cpu
from schedules.loops import Loops, Phase, put, vector
from schedules.nest import Axis, Nest, along, contiguous_runs, flat_index, positions, volume
from topi_ext import expr
from topi_ext.expr import Index, ceil_div


def suits(conv: Contraction, cpu: Cpu, constants: Collection[Var]) -> bool:
    nest, lanes = conv.nest, cpu.lanes(4)
    if not (len(conv.batch) == len(conv.n) == len(conv.k[-1]) == 1 and conv.m and conv.k[1:]):
        return False
    (group,), (output,), (channel,) = conv.batch, conv.n, conv.k[-1]
    if not all(axis.is_fixed for axis in (group, output, conv.m[-1], *conv.k_axes)):
        return False
    written = expr.load(nest.buffer, nest.offset)
    return (
        output.extent == channel.extent in (2, 4, 8)
        and output.extent < lanes <= group.extent * output.extent
        and (type(conv.a), expr.dtype_of(conv.a)) == (ir.TensorLoad, "float32")
        and all(x.source in constants for x in expr.loads(conv.b))
        and expr.stride(conv.a, channel.var) == expr.stride(written, output.var) == 1
        and len(contiguous_runs([group, channel], conv.a)) == 1
        and len(contiguous_runs([group, output], nest.value, written)) == 1
    )


def schedule(conv: Contraction, cpu: Cpu) -> list[Phase]:
    """Return the phases that lay out the weights, and one with a task for each line."""
    nest, lanes, loops = conv.nest, cpu.lanes(4), Loops()
    (group,), (output,), (*taps, channel), (*lines, row) = conv.batch, conv.n, conv.k_axes, conv.m
    assert nest.reduction is not None
    size, (total,) = output.extent, nest.reduction.results

    # The last vector of channels steps back, as the last tile of a line does.
    own = Axis.new("group", lanes // size)
    part = Axis.new("part", ceil_div(group.extent, own.extent))
    first = tirx.min(part.var * own.extent, group.extent - own.extent)
    order = (part, *taps, output, own, channel)
    packed = expr.buffer("packed", volume(order), "float32")
    weight = expr.substitute(conv.b, {group.var: first + own.var})
    packing = generic.schedule(Nest(order, packed, flat_index(order), weight), cpu)

    def add_tap(where: dict[Var, Index]) -> None:
        with (
            loops.unrolled("o", size) as o,
            loops.unrolled("i", height) as i,
            loops.vector(lanes) as j,
        ):
            a = expr.substitute(
                conv.a, where | {row.var: top + i} | along([group, channel], left + j)
            )
            at = where | {part.var: number, output.var: o} | along([own, channel], j)
            b = expr.load(packed, expr.substitute(flat_index(order), at))
            slot = (i * size + o) * lanes + j
            loops.store(sums, slot, tirx.Add(tirx.Mul(a, b), expr.load(sums, slot)))

    def finish_row(i: Expr) -> None:
        totals = loops.local("totals", lanes, "float32")
        each = [vector(sums, (i * size + o) * lanes, lanes) for o in range(size)]
        put(loops, vector(totals, 0, lanes), _across(each, lanes))
        with loops.vector(lanes) as j:
            where = line | {row.var: top + i} | along([group, output], left + j)
            value = expr.substitute(nest.value, where | {total: expr.load(totals, j)})
            loops.store(nest.buffer, expr.substitute(nest.offset, where), value)

    tiles = ceil_div(row.extent, (cpu.isa.registers - 1) // (size + 1))
    height, task = ceil_div(row.extent, tiles), loops.variable("task", tasks := volume(lines))
    line = positions(lines, task)
    with loops.loop("tile", tiles) as tile, loops.loop("part", part.extent) as number:
        top = loops.let("top", tirx.min(tile * height, row.extent - height))
        left = loops.let("left", expr.substitute(first, {part.var: number}) * size)
        sums = registers.Sums(loops, height, size * lanes, lanes, "float32").buffer
        with ExitStack() as stack:
            add_tap(line | {x.var: stack.enter_context(loops.loop("k", x.extent)) for x in taps})
        with loops.unrolled("i", height) as i:
            finish_row(i)
    return [*packing, loops.phase(task, tasks, nest.buffer)]


def _across(vectors: Sequence[Expr], lanes: int) -> Expr:
    """Return a vector whose lane `i` of each group is the sum of that group in `vectors[i]`."""
    bit = 1
    while len(vectors) > 1:
        kept = [j + lanes * bool(j & bit) for j in range(lanes)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            tirx.Add(tirx.Shuffle(pair, kept), tirx.Shuffle(pair, [j ^ bit for j in kept]))
            for pair in pairs
        ]
        bit *= 2
    return vectors[0]
