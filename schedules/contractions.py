"""A contraction (a matmul or a convolution) is recognised by how a nest indexes two factors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tvm.tirx import Expr, Var

from schedules.nest import Axis, Nest, Reduction, by_stride, contiguous_runs, typical_volume
from topi_ext import expr

FEWEST_ROWS = 4
"""Packing a factor on every call pays only if this many rows use the result."""


@dataclass(frozen=True, eq=False)
class Contraction:
    """This reads a nest as `out[batch, m, n] = epilogue(sum(a[batch, m, k] * b[batch, k, n]))`."""

    nest: Nest
    a: Expr
    b: Expr
    batch: list[Axis]
    m: list[Axis]
    n: list[Axis]
    """These axes of the columns are contiguous in the output."""
    k: list[list[Axis]]
    """The sum's axes are grouped in runs that are contiguous in A."""

    @property
    def k_axes(self) -> list[Axis]:
        return [axis for run in self.k for axis in run]


def few_rows(reduction: Reduction | None, axes: Sequence[Axis]) -> Axis | None:
    """Return the rows' axis, if a few rows multiply a far larger matrix that lies along the sum.

    Where both may change between calls, it is quicker to pack the rows than to transpose the
    matrix.
    """
    if not (reduction and reduction.factors) or len(reduction.axes) != 1:
        return None
    (k,) = reduction.axes
    for lesser, greater in (reduction.factors, reduction.factors[::-1]):
        in_lesser, in_greater = expr.variables(lesser), expr.variables(greater)
        rows, columns = ([x for x in axes if x.var in used] for used in (in_lesser, in_greater))
        is_plain = len(rows) + len(columns) == len(axes) and not set(rows) & set(columns)
        if is_plain and rows and all(x.is_fixed for x in (*axes, k)):
            m, n = typical_volume(rows), typical_volume(columns)
            is_along = [expr.stride(x, k.var) for x in expr.loads(greater)] == [1]
            if is_along and 4 * m <= min(n, k.typical):
                return max(rows[::-1], key=lambda x: x.typical)
    return None


def match(nest: Nest, constants: Collection[Var], *, pack_rows: bool = False) -> Contraction | None:
    """Return the nest as a contraction, or None. With `pack_rows`, `few_rows` are the columns."""
    factors = nest.reduction.factors if nest.reduction and nest.reduce_axes else None
    if factors is None or nest.limits or expr.dtype_of(factors[0]) == "bool":
        return None
    best, best_rank = None, (False, False, False, False)
    rows = few_rows(nest.reduction, nest.axes) if pack_rows else None
    for a, b in (factors[::-1], factors):
        found = _as_contraction(nest, a, b)
        if found is None:
            continue
        sources = {access.source for access in expr.loads(b)}
        is_constant = all(source in constants for source in sources)
        packed = typical_volume((*found.batch, *found.n, *nest.reduce_axes))
        if is_constant or typical_volume(found.m) >= FEWEST_ROWS:
            room = max(sum(map(expr.typical_size, sources)), typical_volume(nest.axes))
            is_compact = packed <= room
            rank = (is_compact, is_constant, rows in found.n, found.n[-1] is nest.axes[-1])
            if rank >= best_rank:
                best, best_rank = found, rank
    return best


def _as_contraction(nest: Nest, a: Expr, b: Expr) -> Contraction | None:
    in_a, in_b = expr.variables(a), expr.variables(b)
    only_b = [axis for axis in nest.axes if axis.var in in_b and axis.var not in in_a]
    if not only_b or not expr.loads(a):
        return None
    n = contiguous_runs(only_b, nest.value, expr.load(nest.buffer, nest.offset))[-1]
    batch = [axis for axis in nest.axes if axis.var in in_b and axis not in n]
    m = [axis for axis in nest.axes if axis.var not in in_b]
    k = contiguous_runs(by_stride(nest.reduce_axes, expr.loads(a)[0]), a)
    return Contraction(nest, a, b, batch, m, n, k)
