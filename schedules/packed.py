"""A tile sums a product with a packed matrix, for some rows and columns, on a CPU or a GPU."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Add, Expr, Mul, Var

from schedules.inline import Memory
from schedules.loops import Loops, put, spread, vector
from schedules.nest import Nest, positions
from topi_ext import expr, packed
from topi_ext.expr import Index
from topi_ext.packed import PANEL, RUN, STEPS, Weights, WeightType, integer
from topi_ext.sizes import Extent


@dataclass(frozen=True, eq=False)
class Product:
    """A product is a nest whose reduction is `packed.matmul`, with all that one's axes."""

    nest: Nest
    type: WeightType
    operands: Mapping[str, Memory]

    @property
    def rows(self) -> Extent:
        return math.prod(axis.extent for axis in self.nest.axes[:-1])

    @property
    def columns(self) -> int:
        return self.nest.axes[-1].extent

    @property
    def panels(self) -> int:
        return expr.ceil_div(self.columns, PANEL)

    @property
    def runs(self) -> int:
        return self.operands["low"].shape[1]

    @property
    def is_rounded(self) -> bool:
        return str(self.operands["x"].buffer.dtype) == "int32"

    def activation(self, row: Expr, run: Index, at: Index) -> Expr:
        length = packed.OFFSETS + self.type.parts if self.is_rounded else RUN
        return expr.load(self.operands["x"].buffer, (row * self.runs + run) * length + at)

    def write(self, loops: Loops, row: Expr, column: Expr, total: Expr) -> None:
        nest = self.nest
        assert nest.reduction is not None
        where = positions(nest.axes[:-1], row) | {nest.axes[-1].var: column}
        value = expr.substitute(nest.value, where | {nest.reduction.results[0]: total})
        value = expr.simplify(value, loops.analyzer)
        loops.store(nest.buffer, loops.analyzer.simplify(row * self.columns + column), value)


class Columns:
    """These formulas give the weights of a tile's columns, as they lie in the packed matrix."""

    def __init__(
        self, product: Product, place: Callable[[Expr], tuple[Index, Index]], has_float16: bool
    ) -> None:
        """`place` gives the panel of one of the tile's columns, and its column there."""
        tensors = {role: memory.load for role, memory in product.operands.items()}
        self._weights, self._place = Weights(product.type, tensors, has_float16), place

    def step(self, j: Expr, run: Expr, step: Index, nibble: int | None) -> Expr:
        word = self._weights.step(*self._place(j), run, step)
        return word if nibble is None else word >> integer(4 * nibble) & integer(0x0F0F0F0F)

    def factor(self, role: str, j: Expr, run: Expr, part: int) -> Expr:
        return self._weights.factor(role, *self._place(j), run, part)

    def value(self, j: Expr, run: Expr, k: Index) -> Expr:
        return self._weights.value(*self._place(j), run, k)


class Dot(abc.ABC):
    """A dot adds up products of unsigned codes and signed activations, four to a lane."""

    lanes, bits = 1, 8
    """Codes of more than `bits` are taken a nibble at a time."""
    is_partial = False
    """If so, `add` works on partial sums of its own kind, which `widened` makes plain."""

    def nibbles(self, kind: WeightType) -> Sequence[int | None]:
        return (0, 1) if kind.bits > self.bits else (None,)

    def steps(self, bits: int) -> int:
        """Return how many steps a partial sum can take before it might overflow."""
        return STEPS

    @abc.abstractmethod
    def add(self, total: Expr, codes: Expr, activations: Expr) -> Expr:
        """Return a vector of totals with one more step. The activations are one word."""

    def widened(self, partial: Expr) -> Expr:
        return partial

    def in_turn(self, loops: Loops, steps: range) -> Iterator[Index]:
        """Yield the steps for a tile of several rows, written out or from a loop."""
        return iter(steps)


class Tile:
    def __init__(
        self, loops: Loops, product: Product, dot: Dot, rows: Sequence[Expr], width: int
    ) -> None:
        self._loops, self._product, self._dot = loops, product, dot
        self._rows, self._width = rows, width
        self.totals = loops.local("totals", len(rows) * width, "float32")
        with loops.unrolled("row", len(rows)) as i:
            for j in self.columns():
                loops.store(self.totals, i * width + j, tirx.const(0, "float32"))

    def columns(self) -> Iterator[Expr]:
        loops, lanes = self._loops, self._dot.lanes
        with loops.unrolled("vector", self._width // lanes) as v, loops.vector(lanes) as lane:
            yield v * lanes + lane

    def _held(self, value: Callable[[Expr], Expr], dtype: str) -> Var:
        held = self._loops.local("held", self._width, dtype)
        for j in self.columns():
            self._loops.store(held, j, value(j))
        return held

    def _add(self, i: int, term: Callable[[Expr], Expr]) -> None:
        for j in self.columns():
            at = i * self._width + j
            self._loops.store(self.totals, at, Add(term(j), expr.load(self.totals, at)))

    def add_run(self, columns: Columns, run: Expr, unrolling: int = RUN) -> None:
        if self._product.is_rounded:
            for part in range(self._product.type.parts):
                self._add_block(columns, run, part)
            return
        loops = self._loops
        with loops.loop("k", RUN // unrolling) as outer, loops.unrolled("k", unrolling) as inner:
            k = outer * unrolling + inner
            weights = self._held(lambda j: columns.value(j, run, k), "float32")
            for i, row in enumerate(self._rows):
                x = self._product.activation(row, run, k)
                self._add(i, lambda j, x=x: Mul(x, expr.load(weights, j)))  # type: ignore[misc]

    def _add_block(self, columns: Columns, run: Expr, part: int) -> None:
        product, kind = self._product, self._product.type
        offsets = [product.activation(row, run, packed.OFFSETS + part) for row in self._rows]
        sums = self._sums([integer(0)] * len(offsets) if kind.minima else offsets)
        count = STEPS // kind.parts
        for nibble in self._dot.nibbles(kind):
            most = min(count, self._dot.steps(kind.bits if nibble is None else 4))
            for first in range(part * count, (part + 1) * count, most):
                self._add_steps(sums, columns, run, range(first, first + most), nibble)
        factors = {
            role: self._held(lambda j, x=role: columns.factor(x, j, run, part), "float32")  # type: ignore[misc]
            for role in kind.roles[len(kind.planes) :]
        }
        for i, row in enumerate(self._rows):
            scale, total = (
                tirx.reinterpret("float32", x)
                for x in (product.activation(row, run, packed.SCALE), offsets[i])
            )
            for j in self.columns():
                at = i * self._width + j
                value = expr.load(self.totals, at)
                if kind.minima:
                    value = Add(Mul(expr.load(factors["minima"], j), total), value)
                both = Mul(expr.load(factors["scales"], j), scale)
                value = Add(Mul(expr.load(sums, at).astype("float32"), both), value)
                self._loops.store(self.totals, at, value)

    def _sums(self, firsts: Sequence[Expr]) -> Var:
        sums, lanes = self._loops.local("sums", len(firsts) * self._width, "int32"), self._dot.lanes
        for at in range(0, len(firsts) * self._width, lanes):
            put(self._loops, vector(sums, at, lanes), spread(firsts[at // self._width], lanes))
        return sums

    def _add_steps(
        self, sums: Var, columns: Columns, run: Expr, steps: range, nibble: int | None
    ) -> None:
        loops, dot, lanes = self._loops, self._dot, self._dot.lanes
        is_apart = dot.is_partial or nibble
        partial = self._sums([integer(0)] * len(self._rows)) if is_apart else sums
        for step in dot.in_turn(loops, steps) if self._rows[1:] else steps:
            codes = self._held(lambda j, x=step: columns.step(j, run, x, nibble), "int32")  # type: ignore[misc]
            for i, row in enumerate(self._rows):
                word = self._product.activation(row, run, step)
                with loops.unrolled("vector", self._width // lanes) as v:
                    total = vector(partial, i * self._width + v * lanes, lanes)
                    put(loops, total, dot.add(total, vector(codes, v * lanes, lanes), word))
        if is_apart:
            with loops.unrolled("vector", len(self._rows) * self._width // lanes) as v:
                total, more = (vector(x, v * lanes, lanes) for x in (sums, partial))
                weight = spread(integer(16 if nibble else 1), lanes)
                put(loops, total, Add(total, Mul(dot.widened(more), weight)))
