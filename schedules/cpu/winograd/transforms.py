"""This module makes Winograd's matrices by Cook and Toom's construction, and applies them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from tvm import tirx
from tvm.tirx import Expr

from schedules.loops import Loops
from topi_ext import expr
from topi_ext.expr import Index

# By the size of a tile of the input. These err half as much as the usual 1 and 2, and keep the
# matrices of the data exact in float32.
_POINTS = {4: (0, 1, -1), 6: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
SPANS = tuple(_POINTS)


@dataclass(frozen=True, eq=False)
class Matrix:
    rows: np.ndarray
    groups: Sequence[Sequence[int]]
    """Each group lists columns whose sum several rows have in common, up to a factor."""

    def times(self, values: Sequence[Expr]) -> Iterator[Expr]:
        """Yield each row times `values`, with shared sums written alike so LLVM does them once."""
        for row in self.rows:
            groups = filter(None, ([i for i in group if row[i]] for group in self.groups))
            yield _sum(
                [(row[g[-1]], _sum([(row[i] / row[g[-1]], values[i]) for i in g])) for g in groups]
            )


def _sum(terms: Sequence[tuple[float, Expr]]) -> Expr:
    def scaled(factor: float, x: Expr) -> Expr:
        number = float(factor) if expr.is_float(x) else int(factor)
        return x if factor == 1 else tirx.Mul(x, tirx.const(number, expr.dtype_of(x)))

    first, *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = scaled(*first)
    for factor, x in rest:
        total = tirx.Sub(total, x) if factor == -1 else tirx.Add(scaled(factor, x), total)
    return total


@functools.cache
def matrices(outputs: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    """Return the matrices for the input, the weights and the result. The last point is infinity."""
    span = outputs + taps - 1
    points = np.array(_POINTS[span], float)
    others = [np.delete(points, i) for i in range(span - 1)]

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    def by_parity(count: int) -> list[range]:
        return [range(0, count, 2), range(1, count, 2)]

    data = np.array([*([*polyfromroots(x), 0] for x in others), polyfromroots(points)])
    scales = np.array([*(np.prod(p - x) for p, x in zip(points, others, strict=True)), 1])
    pairs = [[0], *([i, i + 1] for i in range(1, span - 1, 2)), [span - 1]]
    return (
        Matrix(data, by_parity(span)),
        Matrix(powers(taps) / scales[:, None], by_parity(taps)),
        Matrix(powers(outputs).T, pairs),
    )


def apply(
    loops: Loops,
    each: Sequence[Matrix],
    columns: int,
    lanes: int,
    read: Callable[[Sequence[Index], Expr], Expr],
    write: Callable[[Sequence[Index], Expr, Expr], None],
    dtype: str = "float32",
) -> None:
    """Multiply a tile by a matrix along each axis in turn, for `columns` channels side by side."""
    shape = [matrix.rows.shape[1] for matrix in each]
    pitch = expr.ceil_div(columns, lanes) * lanes
    for axis, matrix in enumerate(each):
        count, shape[axis] = shape[axis], len(matrix.rows)
        is_last = axis == len(each) - 1
        between = None if is_last else _Tile(loops, tuple(shape), pitch, dtype)
        with ExitStack() as stack:
            at = [
                stack.enter_context(loops.loop("line", 1 if i == axis else n))
                for i, n in enumerate(shape)
            ]
            before, after = at[:axis], at[axis + 1 :]
            for j in loops.vectors(columns, lanes):
                values = [loops.keep(read([*before, i, *after], j)) for i in range(count)]
                for i, value in enumerate(matrix.times(values)):
                    (between.write if between else write)([*before, i, *after], j, value)
        read = between.read if between else read


class _Tile:
    def __init__(self, loops: Loops, shape: tuple[int, ...], pitch: int, dtype: str) -> None:
        self._loops, self._shape = loops, (*shape, pitch)
        self._buffer = loops.local("tile", int(np.prod(self._shape)), dtype)

    def read(self, at: Sequence[Index], column: Expr) -> Expr:
        return expr.load(self._buffer, expr.ravel([*at, column], self._shape))

    def write(self, at: Sequence[Index], column: Expr, value: Expr) -> None:
        self._loops.store(self._buffer, expr.ravel([*at, column], self._shape), value)
