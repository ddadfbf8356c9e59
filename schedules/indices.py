"""This module simplifies index arithmetic, where TVM gives up on symbolic dimensions."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tvm import ir, sym, tirx
from tvm.tirx import Expr, Var

from topi_ext import expr, sizes
from topi_ext.sizes import Extent

_Bounds = tuple[Extent, Extent] | None


class _Term(NamedTuple):
    value: Expr
    scale: Extent
    bounds: _Bounds
    dividend: _Sum | None
    """If the term is a remainder, this is the sum that was divided."""


@dataclass(frozen=True)
class _Sum:
    """A sum is a size, plus multiples of variables and of terms that are not linear in them."""

    constant: Extent = 0
    terms: dict[Hashable, _Term] = field(default_factory=dict)

    @staticmethod
    def of(value: Expr, bounds: _Bounds, dividend: _Sum | None = None) -> _Sum:
        return _Sum(0, {expr.spelling(value): _Term(value, 1, bounds, dividend)})

    def plus(self, other: _Sum, scale: Extent = 1) -> _Sum:
        terms = dict(self.terms)
        for name, term in other.terms.items():
            before = terms[name].scale if name in terms else 0
            terms[name] = term._replace(scale=before + term.scale * scale)
        kept = {name: term for name, term in terms.items() if not sizes.same(term.scale, 0)}
        return _Sum(self.constant + other.constant * scale, kept)

    @property
    def value(self) -> Expr:
        parts = (term.value * expr.index(term.scale) for term in self.terms.values())
        return sum(parts, expr.index(0)) + expr.index(self.constant)

    @property
    def bounds(self) -> _Bounds:
        low = high = self.constant
        for _, scale, bounds, _ in self.terms.values():
            rises = sizes.at_least(scale, 0)
            if bounds is None or not (rises or sizes.at_least(0, scale)):
                return None
            low, high = low + scale * bounds[not rises], high + scale * bounds[rises]
        return low, high

    def is_within(self, extent: Extent) -> bool:
        bounds = self.bounds
        return bool(
            bounds and sizes.at_least(bounds[0], 0) and sizes.at_least(extent - 1, bounds[1])
        )

    def divided(self, divisor: Extent) -> tuple[_Sum, _Sum]:
        """Return the quotient and the remainder."""
        whole, rest = {}, {}
        for name, term in self.terms.items():
            if (scale := sizes.exact_quotient(term.scale, divisor)) is None:
                rest[name] = term
            else:
                whole[name] = term._replace(scale=scale)
        carry = sizes.exact_quotient(self.constant, divisor)
        quotient = _Sum(0 if carry is None else carry, whole)
        left = _Sum(self.constant if carry is None else 0, rest)
        if left.is_within(divisor):
            return quotient, left
        positive = sizes.maximum(divisor, 1)
        bounds = left.bounds and (left.bounds[0] // positive, left.bounds[1] // positive)
        value, by = left.value, expr.index(divisor)
        remainder = _Sum.of(tirx.FloorMod(value, by), (0, divisor - 1), left)
        return quotient.plus(_Sum.of(tirx.FloorDiv(value, by), bounds)), remainder

    def rejoined(self) -> _Sum:
        """Return the sum with each `x // n * n + x % n` as `x`."""
        for name, (value, scale, _, dividend) in self.terms.items():
            if dividend is None:
                continue
            other = expr.spelling(tirx.FloorDiv(value.a, value.b))
            due = scale * sizes.from_tir(value.b)
            if other in self.terms and sizes.same(self.terms[other].scale, due):
                rest = {key: term for key, term in self.terms.items() if key not in (name, other)}
                return _Sum(self.constant, rest).plus(dividend, scale).rejoined()
        return self


class Analyzer:
    """This class wraps TVM's analyser, and extends `simplify` to symbolic sizes."""

    def __init__(self) -> None:
        self._tvm = sym.Analyzer()
        self._extents: dict[Var, Extent] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tvm, name)

    def assume(self, var: Var, extent: expr.Index) -> None:
        self._tvm.bind(var, ir.Range(expr.index(0), expr.index(extent)))
        if (size := sizes.from_tir(expr.index(extent))) is not None:
            self._extents[var] = size

    def simplify(self, node: Expr, steps: int = 2) -> Expr:
        if sizes.variables(node):
            node = self._test(node) if expr.dtype_of(node) == "bool" else self._sum(node).value
        return node if sizes.variables(node) else self._tvm.simplify(node, steps)

    def is_within(self, offset: Expr, size: Expr) -> bool:
        """Return whether `0 <= offset < size` can be shown."""
        if sizes.variables(offset, size):
            return self._sum(offset).is_within(sizes.from_tir(size))
        bound, least = self.const_int_bound(offset), self.const_int_bound(size).min_value
        return bool(bound.min_value >= 0 and bound.max_value < least)

    def _sum(self, node: Expr) -> _Sum:
        kind = type(node)
        if (size := sizes.from_tir(node)) is not None:
            return _Sum(size)
        if kind is Var and node in self._extents:
            return _Sum.of(node, (0, self._extents[node] - 1))
        if not isinstance(node, expr.ARITHMETIC):
            return _Sum.of(node, None)
        a, b = self._sum(node.a), self._sum(node.b)
        if kind is tirx.Add or kind is tirx.Sub:
            return a.plus(b, 1 if kind is tirx.Add else -1).rejoined()
        if kind is tirx.Mul and not (a.terms and b.terms):
            return _Sum().plus(*((a, b.constant) if a.terms else (b, a.constant)))
        if kind in (tirx.FloorDiv, tirx.FloorMod) and not b.terms and sizes.is_divisor(b.constant):
            return a.divided(b.constant)[kind is tirx.FloorMod]
        return _Sum.of(kind(a.value, b.value), None)

    def _test(self, node: Expr) -> Expr:
        if isinstance(node, tirx.And | tirx.Or):
            join = tirx.all if type(node) is tirx.And else tirx.any
            return join(self.simplify(node.a), self.simplify(node.b))
        if not isinstance(node, expr.COMPARISONS) or expr.dtype_of(node.a) != expr.INDEX:
            return node
        a, b = self._sum(node.a), self._sum(node.b)
        if not isinstance(node, tirx.EQ | tirx.NE) and (bounds := a.plus(b, -1).bounds):
            is_below, cut = isinstance(node, tirx.LT | tirx.LE), isinstance(node, tirx.LE | tirx.GT)
            if sizes.at_least(bounds[0], int(cut)):
                return tirx.const(not is_below)
            if sizes.at_least(cut - 1, bounds[1]):
                return tirx.const(is_below)
        return type(node)(a.value, b.value)
