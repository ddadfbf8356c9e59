"""This module spells out `torch.linalg` in the factorisations of `matrices`, in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tvmsched.frontends.pytorch.composites import Decomposition, decomposes
from tvmsched.frontends.pytorch.matrices import LARGEST

aten = torch.ops.aten
TABLE: dict[Any, Decomposition] = {}
FOR_INFERENCE: dict[Any, Decomposition] = {}
"""The gradients of these read their extra results, whose form PyTorch doesn't document."""


def _solver(names: str, table: dict[Any, Any] = TABLE) -> Callable[[Decomposition], Decomposition]:
    """Register a decomposition for small matrices, which is given them in float64."""

    def register(how: Decomposition) -> Decomposition:
        @decomposes(names, table)
        @functools.wraps(how)
        def in_float64(*args: Any, **kwargs: Any) -> Any:
            floats = [x for x in args if torch.is_tensor(x) and x.is_floating_point()]
            is_small = all(
                isinstance(n, int) and n <= LARGEST for x in floats for n in x.shape[-2:]
            )
            is_plain = {x.dtype for x in floats} in ({torch.float32}, {torch.float64})
            if not (is_small and is_plain) or kwargs.pop("check_errors", False):
                return NotImplemented
            given = (x.double() if any(x is y for y in floats) else x for x in args)
            return torch.utils._pytree.tree_map_only(
                torch.Tensor,
                lambda x: x.to(floats[0].dtype) if x.is_floating_point() else x,
                how(*given, **kwargs),
            )

        return how

    return register


def _by_columns(x: Any) -> Any:
    """Return matrices with the strides that LAPACK gives them."""
    return x.mT.contiguous().mT


def _identity(like: Any, columns: int) -> Any:
    rows = like.shape[-2]
    ones = torch.eye(rows, columns, dtype=like.dtype, device=like.device)
    return ones.expand(*like.shape[:-2], rows, columns)


@_solver("linalg_lu")
def _lu(a: Any, *, pivot: bool = True) -> Any:
    return aten.lu_unpack(*aten.linalg_lu_factor_ex(a, pivot=pivot)[:2])


@_solver("linalg_lu_solve")
def _lu_solve(both: Any, swaps: Any, b: Any, *, left: bool = True, adjoint: bool = False) -> Any:
    if not left:
        return _lu_solve(both, swaps, b.mT, adjoint=not adjoint).mT
    solve, moves = torch.linalg.solve_triangular, aten.lu_unpack(both, swaps, False)[0]
    b = b.expand(*torch.broadcast_shapes(both.shape[:-2], b.shape[:-2]), *b.shape[-2:])

    def moved(x: Any, axis: int) -> Any:
        return x.gather(-2, moves.argmax(axis).unsqueeze(-1).expand(x.shape))

    if b.numel() == 0:
        return b.clone()
    if adjoint:
        x = solve(both.mT, solve(both.mT, b, upper=False), upper=True, unitriangular=True)
        return _by_columns(moved(x, -1))
    return solve(both, solve(both, moved(b, -2), upper=False, unitriangular=True), upper=True)


@_solver("linalg_inv_ex")
def _inverse(a: Any) -> Any:
    both, swaps, status = aten.linalg_lu_factor_ex(a)
    return _lu_solve(both, swaps, _identity(a, a.shape[-1])), status


@_solver("_linalg_solve_ex", FOR_INFERENCE)
def _solve(a: Any, b: Any, *, left: bool = True) -> Any:
    both, swaps, status = aten.linalg_lu_factor_ex(a)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = _lu_solve(both, swaps, b.unsqueeze(-1) if is_vector else b, left=left)
    return x.squeeze(-1) if is_vector else x, both, swaps, status


def _pivots(a: Any) -> tuple[Any, Any, Any]:
    """Return factors whose product is the determinant, and the factorisation that they are from."""
    both, swaps, _ = aten.linalg_lu_factor_ex(a)
    rows = torch.arange(1, a.shape[-1] + 1, device=a.device)
    diagonal = both.diagonal(0, -2, -1)
    return torch.where(swaps == rows, diagonal, -diagonal), both, swaps


@_solver("_linalg_det", FOR_INFERENCE)
def _determinant(a: Any) -> Any:
    factors, *rest = _pivots(a)
    return factors.prod(-1), *rest


@_solver("_linalg_slogdet", FOR_INFERENCE)
def _log_determinant(a: Any) -> Any:
    factors, *rest = _pivots(a)
    return factors.sign().prod(-1), factors.abs().log().sum(-1), *rest


@_solver("triangular_solve")
def _triangular_solve(
    b: Any, a: Any, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    x = torch.linalg.solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return _by_columns(x), _by_columns(a.expand(*x.shape[:-2], *a.shape[-2:]).clone())


@_solver("cholesky_solve")
def _cholesky_solve(b: Any, factor: Any, upper: bool = False) -> Any:
    lower, solve = factor.mT if upper else factor, torch.linalg.solve_triangular
    return _by_columns(solve(lower.mT, solve(lower, b, upper=False), upper=True))


@_solver("cholesky_inverse")
def _cholesky_inverse(factor: Any, upper: bool = False) -> Any:
    return _cholesky_solve(_identity(factor, factor.shape[-1]), factor, upper)


@_solver("linalg_householder_product")
def _householder_product(vectors: Any, tau: Any) -> Any:
    return torch.ormqr(vectors, tau, _identity(vectors, vectors.shape[-1]))


@_solver("linalg_qr")
def _qr(a: Any, mode: str = "reduced") -> Any:
    vectors, tau = torch.geqrf(a)
    count = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    q = a.new_empty(0) if mode == "r" else torch.ormqr(vectors, tau, _identity(a, count))
    return q, _by_columns(vectors[..., :count, :].triu())
