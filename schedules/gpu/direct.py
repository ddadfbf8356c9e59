"""This schedule takes contractions on an OpenCL device that is a CPU.

Its caches do the work of shared memory, and its barriers are slow. So each thread keeps a tile of
sums in wide vectors, and reads its factors straight from global memory.
"""

from __future__ import annotations

from contextlib import ExitStack

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from schedules import knobs
from schedules.gpu import vectors
from schedules.gpu.contraction import Contraction
from schedules.gpu.kernel import Kernel, floor_power
from schedules.gpu.tiles import Factor
from schedules.hardware import Gpu
from schedules.loops import Phase
from schedules.nest import Axis, typical_volume, volume
from topi_ext import expr
from topi_ext.expr import Index, ceil_div

# OpenCL's widest vector has this many lanes.
_LANES = 16


def schedule(found: Contraction, gpu: Gpu) -> Phase:
    kernel, nest, dtype = Kernel(gpu), found.nest, found.arithmetic.total
    rows, columns = found.a.axes, found.b.axes
    tall = knobs.choose("tall", 4, (1, 2, 4, 8))
    usual = min(floor_power(2 * typical_volume(columns) - 1), _LANES)
    wide = knobs.choose("wide", usual, (4, 8, 16, 32))
    lanes = min(wide, _LANES)
    column = Axis.new("j", ceil_div(volume(columns), wide))
    grid = [*found.batch, column, row := Axis.new("i", ceil_div(volume(rows), tall))]
    with kernel.launch(volume(grid), 1) as block:
        where = kernel.positions(grid, block)
        top, left = where.pop(row.var) * tall, where.pop(column.var) * wide
        sums = kernel.filled("sums", tall * wide, tirx.const(0, dtype))
        # Past the last row or column that one is repeated, for sums that are not stored.
        last = expr.index(volume(rows) - 1)
        own = [kernel.positions(rows, tirx.min(top + i, last)) for i in range(tall)]
        with ExitStack() as stack:
            at = dict(where)
            for axis in found.a.k_axes:
                at[axis.var] = stack.enter_context(kernel.loop("k", axis.extent))
            right = _read(kernel, found.b, at, left, wide, dtype)
            for i, position in enumerate(own):
                a = kernel.keep(kernel.at(found.a.value, at | position).astype(dtype))
                with kernel.unrolled("part", wide // lanes) as part, kernel.vector(lanes) as lane:
                    j = part * lanes + lane
                    term, slot = tirx.Mul(a, expr.load(right, j)), i * wide + j
                    kernel.store(sums, slot, tirx.Add(term, expr.load(sums, slot)))
        with kernel.loop("i", tall) as i, kernel.only_if([top + i < volume(rows)]):
            where |= kernel.positions(rows, top + i)
            with kernel.loop("j", wide) as j, kernel.only_if([left + j < volume(columns)]):
                where |= kernel.positions(columns, left + j)
                vectors.Vector(kernel, 1).write(nest, where, [expr.load(sums, i * wide + j)])
    return kernel.writing(nest.buffer)


def _read(
    kernel: Kernel, factor: Factor, at: dict[Var, Index], left: Expr, count: int, dtype: str
) -> Var:
    """Read `count` columns of a factor into registers, by vectors if they lie side by side."""
    held, value = kernel.local("columns", count, dtype), factor.value
    is_plain = type(value) is ir.TensorLoad and expr.stride(value, factor.axes[-1].var) == 1
    width = vectors.widest(factor.axes, min(count, _LANES)) if is_plain else 1
    axes, inner = vectors.in_vectors(factor.axes, width), factor.axes[-1].var
    with kernel.unrolled("part", count // width) as part:
        where = kernel.positions(axes, tirx.min(left // width + part, expr.index(volume(axes) - 1)))
        with kernel.vector(width) as lane:
            where[inner] = where[inner] * width + lane
            kernel.store(held, part * width + lane, kernel.at(value, at | where).astype(dtype))
    return held
