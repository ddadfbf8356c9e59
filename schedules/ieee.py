"""This module rewrites what TVM gets wrong: operations on NaN, and arithmetic on booleans."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tvm import tirx
from tvm.tirx import Expr

from schedules.nest import Nest
from topi_ext import expr, math

Native = Callable[[Expr], Expr | None]
"""Such a function returns a target's own form for an operation on floats, if it has one."""

_NUMERIC = frozenset((*expr.COMPARISONS, tirx.Add, tirx.Mul, tirx.Max, tirx.Min))


def exact(root: Expr, native: Native = lambda _: None) -> Expr:
    parts = [exact(child, native) for child in expr.children(root)]
    node, kind = expr.rebuild(root, parts), type(root)
    if kind in _NUMERIC and expr.dtype_of(parts[0]) == "bool":  # LLVM would be told of floats
        return kind(*(part.astype("int32") for part in parts)).astype("bool")
    if not (parts and expr.is_float(parts[-1])):
        return node
    if (own := native(node)) is not None:
        return own
    if kind is tirx.Max or kind is tirx.Min:
        return math.extremum(kind, *parts)
    if kind is tirx.NE:  # TVM's is false for a NaN
        return tirx.Not(tirx.EQ(*parts))
    if kind is tirx.Cast and expr.dtype_of(node) == "bool":
        return tirx.Not(tirx.EQ(parts[0], tirx.const(0, expr.dtype_of(parts[0]))))
    return math.isnan(*parts) if expr.is_call(node, "tirx.isnan") else node


def exact_nest(nest: Nest, native: Native = lambda _: None) -> Nest:
    def lower(root: Expr) -> Expr:
        return exact(root, native)

    reduction = nest.reduction
    if reduction is not None:
        factors = reduction.factors  # their product stays bare, to fuse with the addition
        sources = [tirx.Mul(*map(lower, factors))] if factors else map(lower, reduction.sources)
        updates = map(lower, reduction.updates)
        reduction = replace(reduction, sources=tuple(sources), updates=tuple(updates))
    return replace(nest, value=lower(nest.value), reduction=reduction)
