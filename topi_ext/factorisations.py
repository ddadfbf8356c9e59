"""These loops factorise and solve batches of small float64 matrices, with LAPACK's conventions.

Each tensor has one batch axis, first, and each matrix is a task. Nothing is blocked for the cache.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tvm import te, tirx
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Expr, Select

from topi_ext.serial import by_loops, cells, each, when
from topi_ext.sizes import Extent
from topi_ext.transform import clamp, shape_of, size

_REAL = "float64"
# Jacobi's method converges quadratically, in about ten sweeps.
_MOST_SWEEPS = 40


def _c(value: float) -> Expr:
    return tirx.FloatImm(_REAL, float(value))


@contextlib.contextmanager
def _between(start: Expr, end: Extent) -> Iterator[Expr]:
    with each(size(end) - start) as i:
        yield start + i


def _copy(source: Any, target: Any, b: Expr, rows: Extent, columns: Extent) -> None:
    with each(rows) as i, each(columns) as j:
        target[b, i, j] = source[b, i, j]


def _identity(target: Any, b: Expr, n: Extent) -> None:
    with each(n) as i, each(n) as j:
        target[b, i, j] = tirx.EQ(i, j).astype(_REAL)


def lu(a: te.Tensor) -> list[te.Tensor]:
    """Return L and U in one matrix, and the row, from 1, that each step swapped with its own."""
    batch, m, n = shape_of(a)

    def write(a: Any, r: Any, pivots: Any) -> None:
        with each(batch, T.parallel) as b:
            best, held = cells(1), cells(1, _REAL)
            _copy(a, r, b, m, n)
            with each(min(m, n)) as k:
                best[0] = k
                with _between(k + 1, m) as i:
                    is_larger = tirx.abs(r[b, i, k]) > tirx.abs(r[b, best[0], k])
                    best[0] = Select(is_larger, i, best[0])
                pivots[b, k] = best[0] + 1
                with each(n) as j:
                    held[0] = r[b, k, j]
                    r[b, k, j] = r[b, best[0], j]
                    r[b, best[0], j] = held[0]
                with _between(k + 1, m) as i:
                    r[b, i, k] = r[b, i, k] / Select(tirx.EQ(r[b, k, k], _c(0)), _c(1), r[b, k, k])
                    with _between(k + 1, n) as j:
                        r[b, i, j] = r[b, i, j] - r[b, i, k] * r[b, k, j]

    return by_loops(write, [a], [((batch, m, n), _REAL), ((batch, min(m, n)), "int64")])


def swapped(pivots: te.Tensor, rows: int) -> te.Tensor:
    """Return the order in which the swaps of `lu` leave a number of rows."""
    batch, count = shape_of(pivots)

    def write(pivots: Any, order: Any) -> None:
        with each(batch, T.parallel) as b:
            held = cells(1)
            with each(rows) as i:
                order[b, i] = i
            with each(count) as k:
                other, held[0] = clamp(pivots[b, k] - 1, rows), order[b, k]
                order[b, k] = order[b, other]
                order[b, other] = held[0]

    return by_loops(write, [pivots], [((batch, rows), "int64")])


def cholesky(a: te.Tensor) -> list[te.Tensor]:
    """Return the lower factor, and the size of the first minor that isn't positive, or else 0."""
    batch, n, _ = shape_of(a)

    def write(a: Any, r: Any, fault: Any) -> None:
        with each(batch, T.parallel) as b:
            fault[b] = size(0)
            with each(n) as i, each(n) as j:
                r[b, i, j] = Select(j <= i, a[b, i, j], _c(0))
                with when(j <= i):
                    with each(j) as k:
                        r[b, i, j] = r[b, i, j] - r[b, i, k] * r[b, j, k]
                    with when(tirx.all(tirx.EQ(i, j), fault[b] < 1, tirx.Not(r[b, i, j] > 0))):
                        fault[b] = i + 1
                    r[b, i, j] = Select(j < i, r[b, i, j] / r[b, j, j], tirx.sqrt(r[b, i, j]))

    return by_loops(write, [a], [((batch, n, n), _REAL), ((batch,), "int64")])


def substitute(a: te.Tensor, given: te.Tensor) -> te.Tensor:
    """Return the x for which the lower triangle of `a`, times x, is `given`."""
    batch, n, count = shape_of(given)

    def write(a: Any, given: Any, x: Any) -> None:
        with each(batch, T.parallel) as b:
            _copy(given, x, b, n, count)
            with each(n) as i:
                with each(i) as k, each(count) as j:
                    x[b, i, j] = x[b, i, j] - a[b, i, k] * x[b, k, j]
                with each(count) as j:
                    x[b, i, j] = x[b, i, j] / a[b, i, i]

    return by_loops(write, [a, given], [((batch, n, count), _REAL)])


def _reflect(v: Any, tau: Any, x: Any, total: Any, m: Extent, b: Expr, k: Expr, j: Expr) -> None:
    """Reflect column `j` of `x` by the vector that has 1 at `k`, and then column `k` of `v`."""
    total[0] = x[b, k, j]
    with _between(k + 1, m) as i:
        total[0] = total[0] + v[b, i, k] * x[b, i, j]
    total[0] = total[0] * tau[b, k]
    x[b, k, j] = x[b, k, j] - total[0]
    with _between(k + 1, m) as i:
        x[b, i, j] = x[b, i, j] - v[b, i, k] * total[0]


def householder(a: te.Tensor) -> list[te.Tensor]:
    """Return R with the vectors of the reflections that make Q below it, and their factors."""
    batch, m, n = shape_of(a)

    def write(a: Any, r: Any, tau: Any) -> None:
        with each(batch, T.parallel) as b:
            total = cells(1, _REAL)
            _copy(a, r, b, m, n)
            with each(min(m, n)) as k:
                total[0], tau[b, k] = _c(0), _c(0)
                with _between(k + 1, m) as i:
                    total[0] = tirx.hypot(total[0], r[b, i, k])
                with when(tirx.Not(tirx.EQ(total[0], _c(0)))):
                    is_negative = tirx.reinterpret("int64", r[b, k, k]) < 0
                    total[0] = tirx.hypot(total[0], r[b, k, k]) * Select(is_negative, _c(1), _c(-1))
                    tau[b, k] = (total[0] - r[b, k, k]) / total[0]
                    with _between(k + 1, m) as i:
                        r[b, i, k] = r[b, i, k] / (r[b, k, k] - total[0])
                    r[b, k, k] = total[0]
                    with _between(k + 1, n) as j:
                        _reflect(r, tau, r, total, m, b, k, j)

    return by_loops(write, [a], [((batch, m, n), _REAL), ((batch, min(m, n)), _REAL)])


def reflected(v: te.Tensor, tau: te.Tensor, x: te.Tensor, transposed: int) -> te.Tensor:
    """Return the Q of `householder`, or its transpose, times `x`."""
    (batch, m, n), (_, count) = shape_of(x), shape_of(tau)

    def write(v: Any, tau: Any, x: Any, r: Any) -> None:
        with each(batch, T.parallel) as b:
            total = cells(1, _REAL)
            _copy(x, r, b, m, n)
            with each(count) as k, each(n) as j:
                _reflect(v, tau, r, total, m, b, k if transposed else count - 1 - k, j)

    return by_loops(write, [v, tau, x], [((batch, m, n), _REAL)])


def orthogonalise(a: te.Tensor) -> list[te.Tensor]:
    """Return V times `a`, whose rows are orthogonal, and the orthogonal V, by Jacobi's rotations.

    The lengths of those rows are the singular values. The squares of `a` must not overflow.
    """
    batch, m, n = shape_of(a)

    def write(a: Any, w: Any, v: Any) -> None:
        with each(batch, T.parallel) as b:
            real, (pp, qq, pq, tan, cos, held) = cells(6, _REAL), range(6)
            whole, (sweeps, turns) = cells(2), range(2)
            _copy(a, w, b, m, n)
            _identity(v, b, m)
            whole[sweeps], whole[turns] = size(0), size(1)
            with T.While(tirx.all(whole[turns] > 0, whole[sweeps] < _MOST_SWEEPS)):
                whole[sweeps], whole[turns] = whole[sweeps] + 1, size(0)
                with each(m) as q, each(q) as p:
                    real[pp], real[qq], real[pq] = _c(0), _c(0), _c(0)
                    with each(n) as j:
                        for total, (i, k) in {pp: (p, p), qq: (q, q), pq: (p, q)}.items():
                            real[total] = real[total] + w[b, i, j] * w[b, k, j]
                    with when(tirx.abs(real[pq]) > tirx.sqrt(real[pp] * real[qq]) * _c(4e-16)):
                        whole[turns] = size(1)
                        real[held] = (real[qq] - real[pp]) / (real[pq] * 2)
                        spread = tirx.abs(real[held]) + tirx.hypot(_c(1), real[held])
                        real[tan] = Select(real[held] < 0, _c(-1), _c(1)) / spread
                        real[cos] = _c(1) / tirx.sqrt(real[tan] * real[tan] + 1)
                        for x, width in ((w, n), (v, m)):
                            with each(width) as j:
                                real[held] = x[b, p, j]
                                x[b, p, j] = (real[held] - real[tan] * x[b, q, j]) * real[cos]
                                x[b, q, j] = (x[b, q, j] + real[tan] * real[held]) * real[cos]

    return by_loops(write, [a], [((batch, m, n), _REAL), ((batch, m, m), _REAL)])
