"""An operator's integer divisions are given NumPy's results where a CPU would stop the process.

A divisor of 0 gives 0, and the lowest integer divided by -1 is itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.tirx import Expr

from topi_ext import expr, math

BySize = Callable[[Expr], Expr | None]
"""Given an index's divisor, this returns one that is never 0 if it is a size, and else None."""


def defined(root: Any, by_size: BySize) -> Any:
    """Return a statement or an expression in which no division can trap."""

    def visit(node: Expr) -> Expr:
        if "int" not in expr.dtype_of(node) or expr.constant(node.b) not in (None, 0, -1):
            return node
        if expr.is_positional(node) and (size := by_size(node.b)) is not None:
            return type(node)(node.a, size)
        # Sizes of memory and of launches must stay plain arithmetic.
        if expr.loads(node.b) and any(isinstance(x, expr.DIVISIONS) for x in expr.walk(node.b)):
            return math.shared(node.b, lambda b: _divided(node, b))
        return _divided(node, node.b)

    return tvm_ffi.structural_map(root, [(kind, visit) for kind in expr.DIVISIONS])


def _divided(node: Expr, b: Expr) -> Expr:
    """Divide by 1 in place of 0 or -1, and then multiply by that. It takes no branch."""

    def number(value: int) -> Expr:
        return tirx.const(value, expr.dtype_of(node))

    factor = tirx.Min(b, number(1))
    if not expr.dtype_of(node).startswith("uint"):
        clamped = tirx.Max(factor, number(-2))
        factor = tirx.Max(clamped, tirx.Sub(number(-3), tirx.Mul(clamped, number(2))))
    result = type(node)(node.a, tirx.Add(b, tirx.Sub(number(1), factor)))
    return tirx.Mul(result, factor) if isinstance(node, tirx.Div | tirx.FloorDiv) else result
