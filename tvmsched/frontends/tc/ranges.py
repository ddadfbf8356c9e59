"""This module infers the ranges of a statement's indices, and bounds other expressions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr, Var

from topi_ext import expr


@dataclass(frozen=True, eq=False)
class Subscript:
    index: Expr
    extent: int
    is_guarded: bool = False
    """A guarded subscript is under a test of one of its indices, so may mean to pass the end."""


class Bounds:
    def __init__(self, ranges: Mapping[Var, range]) -> None:
        spans = {var: (x.start, max(x.stop, x.start + 1)) for var, x in ranges.items()}
        self._analyzer = expr.analyzer(spans)

    def of(self, index: Expr, conditions: Sequence[Expr] = ()) -> tuple[int, int]:
        """Return bounds, perhaps loose, on the values of `index` where the conditions hold."""
        known = [
            gap
            for condition in conditions
            for term in expr.conjuncts(condition)
            if expr.is_positional(term)
            for gap in expr.never_negative(self._analyzer.simplify(term))
        ]
        if isinstance(index, tirx.FloorDiv | tirx.Div) and (by := expr.constant(index.b) or 0) > 0:
            low, high = self.of(index.a, conditions)
            if low >= 0:
                return low // by, high // by
        low = max(self._plain(index - gap)[0] for gap in (0, *known))
        return low, min(self._plain(index + gap)[1] for gap in (0, *known))

    def _plain(self, index: Expr) -> tuple[int, int]:
        bound = self._analyzer.const_int_bound(self._analyzer.simplify(index))
        return bound.min_value, bound.max_value


def infer(subscripts: Sequence[Subscript], given: Mapping[Var, range]) -> dict[Var, range]:
    """Return the ranges of the indices, found in rounds.

    In each round, a subscript with one unknown index gives that index the largest range that stays
    in bounds.
    """
    ranges = dict(given)
    while True:
        found = _round([x for x in subscripts if not x.is_guarded], ranges)
        if not (found := found or _round(subscripts, ranges)):
            return ranges
        ranges |= found


def _round(subscripts: Sequence[Subscript], known: Mapping[Var, range]) -> dict[Var, range]:
    found: dict[Var, range] = {}
    bounds = Bounds(known)
    for each in subscripts:
        index, extent = each.index, each.extent
        while isinstance(index, tirx.FloorDiv | tirx.Div) and (expr.constant(index.b) or 0) > 0:
            index, extent = index.a, extent * index.b.value
        unknown = expr.variables(index) - known.keys()
        if len(unknown) != 1 or not expr.is_positional(index):
            continue
        (var,) = unknown
        if not (step := expr.linear(index).stride(var)):
            continue
        low, high = bounds.of(expr.substitute(index, {var: 0}))
        least, most = (-low, extent - 1 - high) if step > 0 else (high + 1 - extent, low)
        start, stop = max(expr.ceil_div(least, abs(step)), 0), most // abs(step) + 1
        before = found.get(var, range(start, stop))
        found[var] = range(max(start, before.start), min(stop, before.stop))
    return found
