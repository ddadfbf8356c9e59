"""This module makes symbolic dimensions of an operator's `te.var`s, and computes their sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tvm import te, tirx
from tvm.tirx import Expr, Stmt

from schedules import divisions
from schedules.loops import Loops
from schedules.lowered import Parameters
from schedules.stages.schedule import as_tensors
from topi_ext import expr, sizes, tensors
from topi_ext.sizes.facts import facts
from topi_ext.sizes.polynomial import Polynomial
from tvmsched.errors import ScheduleError

# Tiles are chosen for this size. Those for a large one serve a small one better than the reverse.
_TYPICAL = 1024


def declare(parameters: Parameters, ops: Sequence[Any]) -> None:
    """Make a symbolic dimension of each `te.var` in an extent or a stride."""
    extents = [size for x in as_tensors(ops) for size in x.shape]
    extents += [axis.dom.extent for op in ops for axis in getattr(op, "reduce_axis", ())]
    used = expr.variables(*extents, *(x for b in parameters.buffers.values() for x in b.strides))
    dimensions = {size for each in parameters.list for shape in each.sizes for size in shape}
    for var, ours in parameters.symbols.items():
        if expr.dtype_of(ours) == expr.INDEX and (var in used or ours in used):
            # Only what is some array's dimension is sure not to be negative.
            symbol = facts().symbol(var.name, _TYPICAL, 0 if ours in dimensions else None)
            facts().meanings |= {ours: symbol, var: symbol}


def define(body: Stmt, parameters: Parameters, *, is_cpu: bool) -> Stmt:
    """Return `body` after statements that compute its symbolic sizes from the arguments."""
    known, loops, given = facts(), Loops(), set(parameters.symbols.values())
    leaves = {min(a)[0]: x for x, a in known.meanings.items() if x in given}
    leaves |= {min(a)[0]: tirx.max(x.astype(expr.INDEX), 0) for x, a in known.opaque.items()}

    def read(node: Expr) -> Expr | None:
        if not tensors.is_read(node):
            return None
        tensor, *at = node.args
        buffer = parameters.buffers.get(tensors.key(tensor))
        if buffer is None or not (is_cpu and isinstance(tensor.op, te.PlaceholderOp)):
            raise ScheduleError(f"a shape reads {tensor.name}, which must be an input on a CPU")
        return tirx.BufferLoad(buffer, [expr.rewrite(i, read) for i in at])

    def atom(number: int) -> Expr:
        if number in leaves:
            return divisions.defined(expr.rewrite(leaves[number], read), lambda _: None)
        return getattr(tirx, known.atoms[number].name)(*map(value, known.atoms[number].operands))

    def value(terms: Polynomial) -> Expr:
        parts = (math.prod(map(atom, m), start=expr.index(c)) for m, c in terms.items())
        return sum(parts, expr.index(0))

    body = divisions.defined(body, _never_zero)
    for var in sizes.variables(body):
        if var not in given and var not in parameters.symbols:
            # TVM takes exponential time on formulas that it can see, but a cell hides one.
            total = value(known.meanings[var])
            loops.define_size(var, loops.keep(total) if is_cpu else total)
    loops.emit(body)
    return loops.finish()


def _never_zero(divisor: Expr) -> Expr | None:
    """Divide by 1 in place of a size of 0, since a test may have moved out of an empty loop."""
    size = sizes.from_tir(divisor)
    if size is None or sizes.is_fixed(size) or not sizes.at_least(size, 0):
        return None
    return expr.index(sizes.maximum(size, 1))
