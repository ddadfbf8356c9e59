"""This class gives the CPU's and the GPU's schedules the operands of attention over a cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from schedules.inline import Memory
from topi_ext import expr
from topi_ext.cached import Heads
from topi_ext.expr import Index
from topi_ext.sizes import Extent

LOWEST = tirx.const(-3e38, "float32")
"""A running peak starts here, where subtracting it from minus infinity gives no NaN."""


def larger(a: Expr, b: Expr) -> Expr:
    """Return the new peak. It may miss a NaN, since the sum won't."""
    return tirx.Select(b > a, b, a)


@dataclass(frozen=True, eq=False)
class Attention:
    heads: Heads
    operands: Mapping[str, Memory]
    out: Memory

    @property
    def tokens(self) -> Extent:
        return self.out.shape[1]

    @property
    def length(self) -> Extent:
        return self.operands["cache"].shape[0]

    @property
    def start(self) -> Expr:
        """Return the first token's row, which is kept within the cache whatever the caller gave."""
        given = self.operands["start"].load(0)
        return tirx.max(tirx.min(given, expr.index(self.length - self.tokens)), expr.index(0))

    def given(self, token: Index, head: Index, d: Index) -> Expr:
        return self.operands["q"].load(0, token, head * self.heads.width + d)

    def angle(self, token: Index, pair: Index) -> list[Expr]:
        return [self.operands[role].load(token, pair) for role in ("cosines", "sines")]

    def scaled(self, value: Expr) -> Expr:
        return tirx.Mul(value, tirx.const(self.heads.scale, "float32"))

    def stored(self, side: int, row: Index, group: Index, d: Index) -> Expr:
        """Load a number of a key, which is side 0, or of a value."""
        return self.operands["cache"].load(row, side, group, d)

    def offset(self, token: Index, head: Index, d: Index) -> Expr:
        return self.out.offset([0, token, head * self.heads.width + d])
