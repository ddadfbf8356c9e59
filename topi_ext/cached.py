"""These tensor expressions are a decoder's attention over its cache, for one sequence.

Queries, keys and values are [1, tokens, columns].
A cache is [rows, 2, groups, width]: each token's keys, already rotated, and then its values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from tvm import te, tirx
from tvm.tirx import Add, Expr, Mul, Select, Sub

from topi_ext import nn, primitives, transform
from topi_ext.expr import Index
from topi_ext.sizes import Extent

ATTENTION = "cached_attention"


@dataclass(frozen=True)
class Heads:
    count: int
    groups: int
    """So many heads of keys and values are each shared by neighbouring heads of queries."""
    width: int
    scale: float = 1.0
    window: int = 0
    """A query sees this many keys, its own among them, or with 0 all before it."""
    pairs: int = 0
    """So many pairs of a head's first numbers are rotated."""
    interleaved: bool = False
    """A pair is two neighbours, or else has one number in each half of those that are rotated."""

    @property
    def sharing(self) -> int:
        return self.count // self.groups

    def pair(self, i: Index) -> tuple[Index, Index]:
        return (2 * i, 2 * i + 1) if self.interleaved else (i, i + self.pairs)

    def rotated(
        self, x: Callable[[Expr], Expr], turn: Sequence[Callable[..., Expr]], d: Expr
    ) -> Expr:
        """Return number `d` of a head. `turn` has the cosine and the sine of each pair."""
        if not self.pairs:
            return x(d)
        within = d if 2 * self.pairs == self.width else transform.clamp(d, 2 * self.pairs)
        i, side = (within // 2, within % 2)
        if not self.interleaved:
            i, side = within % self.pairs, within // self.pairs
        first, second = turned(*map(x, self.pair(i)), *(table(i) for table in turn))
        value = Select(side < 1, first, second)
        return value if within is d else Select(d < 2 * self.pairs, value, x(d))


def turned(a: Expr, b: Expr, cosine: Expr, sine: Expr) -> tuple[Expr, Expr]:
    return Sub(Mul(a, cosine), Mul(b, sine)), Add(Mul(b, cosine), Mul(a, sine))


def _head(
    heads: Heads, x: te.Tensor, turn: Sequence[te.Tensor], t: Expr, at: Expr, d: Expr
) -> Expr:
    tables = [lambda i, table=table: table(t, i) for table in turn]
    return heads.rotated(lambda i: x(0, t, at + i), tables, d)


def rows(
    heads: Heads, dtype: str, firsts: Sequence[int], k: te.Tensor, v: te.Tensor, *turn: te.Tensor
) -> te.Tensor:
    """Return new tokens' rows of a cache. Their keys and values begin at the columns `firsts`."""

    def element(t: Expr, side: Expr, group: Expr, d: Expr) -> Expr:
        key = _head(heads, k, turn, t, firsts[0] + group * heads.width, d)
        return Select(side < 1, key, v(0, t, firsts[1] + group * heads.width + d)).astype(dtype)

    shape = transform.shape_of(k)[1], 2, heads.groups, heads.width
    return transform.compute(shape, element, "rows")


def updated(cache: te.Tensor, new: te.Tensor, start: te.Tensor, length: Extent) -> te.Tensor:
    """Return `length` rows: the cache's before `start`, and then the new. No others count."""
    (before, *rest), tokens = transform.shape_of(cache), transform.shape_of(new)[0]

    def element(row: Expr, *at: Expr) -> Expr:
        old = cache(transform.clamp(row, before), *at)
        return Select(row < start(0), old, new(transform.clamp(row - start(0), tokens), *at))

    return transform.compute((length, *rest), element, "updated")


def attention(
    heads: Heads, q: te.Tensor, cache: te.Tensor, start: te.Tensor, *turn: te.Tensor
) -> te.Tensor:
    """Return the attention of the tokens from `start` on, whose queries are `q`'s first columns."""
    roles = "q", "cache", "start", "cosines", "sines"
    q, cache, start, *tables = map(primitives.operand, roles, (q, cache, start, *turn))
    (_, tokens, _), (length, *_) = map(transform.shape_of, (q, cache))
    d, key = map(transform.reduce_axis, (heads.width, length))

    def read(side: int, row: Expr, head: Expr, at: Expr) -> Expr:
        row = transform.clamp(tirx.min(row, start(0) + transform.size(tokens - 1)), length)
        return cache(row, side, head // heads.sharing, at).astype("float32")

    def product(t: Expr, head: Expr, row: Expr) -> Expr:
        query = _head(heads, q, tables, t, head * heads.width, d.var)
        return te.sum(Mul(query, read(0, row, head, d.var)), d)

    def score(t: Expr, head: Expr, row: Expr) -> Expr:
        scaled = Mul(products(t, head, row), tirx.const(heads.scale, "float32"))
        return Select(is_seen(heads, start(0) + t, row), scaled, tirx.const(-math.inf, "float32"))

    def element(_: Expr, t: Expr, at: Expr) -> Expr:
        head = at // heads.width
        return te.sum(Mul(weights(t, head, key.var), read(1, key.var, head, at % heads.width)), key)

    products = transform.compute(shape := (tokens, heads.count, length), product, "products")
    weights = nn.softmax(transform.compute(shape, score, "scores"), 2)
    whole = 1, tokens, heads.count * heads.width
    return primitives.compute(ATTENTION, asdict(heads), whole, element)


def is_seen(heads: Heads, query: Expr, key: Expr) -> Expr:
    return tirx.And(key <= query, key > query - heads.window) if heads.window else key <= query


def first_seen(heads: Heads, query: Expr) -> Expr:
    zero = transform.size(0)
    return tirx.max(query - (heads.window - 1), zero) if heads.window else zero


def operations(result: te.Tensor, found: primitives.Primitive) -> Extent:
    return (
        4 * math.prod(transform.shape_of(result)) * transform.shape_of(found.operands["cache"])[0]
    )
