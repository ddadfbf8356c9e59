"""Packing copies weights into the order that vector lanes, or a GPU's threads, read them in."""

from __future__ import annotations

from collections.abc import Collection

from tvm import ir
from tvm.tirx import Expr, Var

from schedules.nest import Nest, flat_index, volume
from topi_ext import expr


def repack(nest: Nest, constants: Collection[Var]) -> tuple[Nest, list[Nest]]:
    """Return the nest with its weights contiguous along its last axis, and nests that copy them."""
    packings = []

    def rule(node: Expr) -> Expr | None:
        if expr.branches(node):
            return node  # outside its guard, a load may be out of bounds
        if type(node) is not ir.TensorLoad or node.source not in constants:
            return None
        used = expr.variables(node)
        axes = [a for a in (*nest.axes[:-1], *nest.reduce_axes, nest.axes[-1]) if a.var in used]
        is_gathered = expr.stride(node, nest.axes[-1].var) not in (0, 1)
        is_by_position = len(axes) == len(used) and len(expr.loads(node)) == 1
        if not (is_gathered and is_by_position and all(axis.is_fixed for axis in axes)):
            return None
        if volume(axes) > expr.size_of(node.source):
            return None
        packed = expr.buffer("packed", volume(axes), expr.dtype_of(node))
        packings.append(Nest(tuple(axes), packed, flat_index(axes), node))
        return expr.load(packed, flat_index(axes))

    if not (nest.axes and constants):
        return nest, []
    return nest.map(lambda root: expr.rewrite(root, rule)), packings
