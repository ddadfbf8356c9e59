"""This module defines the factorisations and solvers that the rest of `torch.linalg` is made of.

They work in float64, on matrices small enough that LAPACK's blocking would gain nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmsched.frontends.ops.table import Tensor, Writer, ints
from tvmsched.frontends.pytorch.table import ATEN, defines, filled, product, require, shaped, sizes

LARGEST = 32
"""A matrix with a longer side is left to PyTorch."""


def _turned(g: Writer, x: Tensor, is_wanted: bool = True) -> Tensor:
    order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    return g.Transpose(x, perm=order) if is_wanted else x


def _stacked(g: Writer, x: Tensor, batch: Sequence[Any], rank: int = 2) -> Tensor:
    """Return a tensor as float64, broadcast to `batch`, which is then made one axis."""
    inner = x.shape[x.rank - rank :]
    require(all(n is not None and n <= LARGEST for n in inner), f"a side over {LARGEST}")
    return shaped(g, filled(g, x, [*batch, *inner], "float64"), [product(g, batch), *inner])


def _unstacked(g: Writer, x: Tensor, batch: Sequence[Any]) -> Tensor:
    return shaped(g, x, [*batch, *x.shape[1:]])


def _batch(g: Writer, *given: Tensor) -> list[Any]:
    """Return the batch axes that matrices broadcast to."""
    if not given[1:]:
        return sizes(g, given[0])[:-2]
    require(all(None not in x.shape for x in given), "dynamic sizes")
    return list(np.broadcast_shapes(*(x.shape[:-2] for x in given)))


@defines("linalg_lu_factor_ex", cpu_only=True)
def _lu(g: Writer, _: str, a: Tensor, pivots: bool, checks: bool) -> list[Tensor]:
    require(pivots and not checks, "pivot=False or check_errors")
    batch, (m, n) = _batch(g, a), a.shape[-2:]
    both, swaps = g.Matrix(_stacked(g, a, batch), function="lu", outputs=2)
    # The status is the first row, from 1, whose pivot is 0.
    is_fault = g.And(g.Equal(g.cast(both, a.dtype), 0), np.eye(m, n, dtype=bool))
    rows = g.Where(is_fault, np.arange(1, m + 1)[:, None], np.array(m + 1))
    first = g.Min(g.ReduceMin(rows, ints([1, 2]), keepdims=0), m + 1)
    status = g.Where(g.Greater(first, m), 0, first)
    return [_unstacked(g, x, batch) for x in (both, swaps, status)]


@defines("lu_unpack", cpu_only=True)
def _unpack(g: Writer, dtype: str, both: Tensor, swaps: Tensor, *wanted: bool) -> list[Tensor]:
    batch, (m, n), nothing = _batch(g, both), both.shape[-2:], g.constant(np.empty(0, dtype))
    k, both, results = min(m, n), _stacked(g, both, batch), [nothing] * 3
    if wanted[1]:
        order = g.Matrix(shaped(g, swaps, [product(g, batch), k]), function="swapped", option=m)
        moves = g.Equal(g.Unsqueeze(order, ints(1)), np.arange(m)[:, None])
        results[0] = _unstacked(g, moves, batch)
    if wanted[0]:
        left, top = (g.Slice(both, ints(0), ints(k), ints(axis)) for axis in (2, 1))
        lower = g.Where(np.tri(m, k, -1, dtype=bool), left, np.eye(m, k))
        upper = g.Where(np.tri(k, n, -1, dtype=bool), 0, top)
        results[1:] = (_unstacked(g, x, batch) for x in (lower, upper))
    return results


@defines("linalg_cholesky_ex", cpu_only=True)
def _cholesky(g: Writer, _: str, a: Tensor, is_upper: bool, checks: bool) -> list[Tensor]:
    require(not checks, "check_errors")
    matrices = _turned(g, _stacked(g, a, batch := _batch(g, a)), is_upper)
    factor, status = g.Matrix(matrices, function="cholesky", outputs=2)
    return [_unstacked(g, x, batch) for x in (_turned(g, factor, is_upper), status)]


@defines("linalg_solve_triangular", cpu_only=True)
def _substitute(g: Writer, _: str, a: Tensor, b: Tensor, *options: bool) -> Tensor:
    """Turn every case into that of a lower triangle on the left."""
    (is_upper, is_left, has_ones), batch, n = options, _batch(g, a, b), a.shape[-1]
    a, b = (_turned(g, _stacked(g, x, batch), not is_left) for x in (a, b))

    def flipped(x: Tensor, *axes: int) -> Tensor:
        back = ints([-1] * len(axes))
        return g.Slice(x, back, back * (n + 1), ints(axes), back) if is_upper == is_left else x

    a = g.Where(np.eye(n, dtype=bool), 1, a) if has_ones else a
    x = g.Matrix(flipped(a, 1, 2), flipped(b, 1), function="substitute")
    return _unstacked(g, _turned(g, flipped(x, 1), not is_left), batch)


@defines("geqrf", cpu_only=True)
def _householder(g: Writer, _: str, a: Tensor) -> list[Tensor]:
    made = g.Matrix(_stacked(g, a, batch := _batch(g, a)), function="householder", outputs=2)
    return [_unstacked(g, x, batch) for x in made]


@defines("ormqr", cpu_only=True)
def _reflect(g: Writer, _: str, vectors: Tensor, tau: Tensor, x: Tensor, *options: bool) -> Tensor:
    (is_left, is_transposed), batch = options, _batch(g, x)
    given = _stacked(g, vectors, batch), _stacked(g, tau, batch, 1)
    x = _turned(g, _stacked(g, x, batch), not is_left)
    x = g.Matrix(*given, x, function="reflected", option=int(is_transposed == is_left))
    return _unstacked(g, _turned(g, x, not is_left), batch)


def _symmetric(g: Writer, a: Tensor) -> Tensor:
    """Return the symmetric matrices that have the lower triangles of `a`."""
    return g.Where(np.tri(a.shape[-1], dtype=bool), a, _turned(g, a))


def _singular(g: Writer, a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return w, v, a scale and the lengths of w's rows, which are orthogonal: v @ a = scale * w."""
    peak = g.ReduceMax(g.Abs(a), ints([1, 2]))
    peak = g.Require(peak, g.Less(peak, np.inf), fault="a matrix has a NaN or an infinity")
    scale = g.Where(g.Greater(peak, 0), peak, 1)
    scale = g.Maths(g.Floor(g.Maths(scale, function="log2")), function="exp2")
    w, v = g.Matrix(g.Div(a, scale), function="orthogonalise", outputs=2)
    return w, v, scale, g.Sqrt(g.ReduceSum(g.Mul(w, w), ints(2)))


def _singular_values(g: Writer, a: Tensor, *_: Any) -> Tensor:
    batch, (m, n) = _batch(g, a), a.shape[-2:]
    *_rest, scale, lengths = _singular(g, _turned(g, _stacked(g, a, batch), m > n))
    values = g.Squeeze(g.Mul(lengths, scale), ints(2))
    return _unstacked(g, g.TopK(values, ints(min(m, n)), outputs=2)[0], batch)


def _eigenvalues(g: Writer, a: Tensor, triangle: str, _: bool) -> Tensor:
    """Shift the spectrum until it is singular values. Only float32 has no digits to lose by it."""
    require(a.dtype == "float32", a.dtype)
    batch, n = _batch(g, a), a.shape[-1]
    a = _symmetric(g, _turned(g, _stacked(g, a, batch), triangle.upper() == "U"))
    shift = g.ReduceSum(g.Abs(a), ints([1, 2]))
    values = _singular_values(g, g.Add(a, g.Mul(shift, np.eye(n))))
    values = g.Sub(ATEN["flip.default"](g, "", values, [1]), g.Squeeze(shift, ints(2)))
    return _unstacked(g, values, batch)


SPECTRA = {"_linalg_svd.default": (1, _singular_values), "_linalg_eigh.default": (0, _eigenvalues)}
"""Only this result of each can be computed here, since the vectors' signs would not be LAPACK's."""


@defines("linalg_pinv.atol_rtol_tensor", cpu_only=True)
def _pseudoinverse(g: Writer, dtype: str, a: Tensor, *more: Any) -> Tensor:
    (*tolerances, is_symmetric), batch, (m, n) = more, _batch(g, a), a.shape[-2:]
    a = _turned(g, _stacked(g, a, batch), m > n)
    a = _symmetric(g, a) if is_symmetric else a
    w, v, scale, lengths = _singular(g, a)
    floor, share = (x and shaped(g, _stacked(g, x, batch, 0), [-1, 1, 1]) for x in tolerances)
    floor = floor or g.scalar(0, "float64")
    usual = g.scalar(float(np.finfo(dtype).eps) * max(m, n), "float64")
    share = share or g.Where(g.Greater(floor, 0), 0, usual)
    least = g.Max(g.Div(floor, scale), g.Mul(share, g.ReduceMax(lengths, ints(1))))
    shares = g.Where(g.Greater(lengths, least), g.Reciprocal(g.Mul(lengths, lengths)), 0)
    inverse = g.Div(g.MatMul(_turned(g, g.Mul(w, shares)), v), scale)
    return _unstacked(g, _turned(g, inverse, m > n), batch)
