"""This module converts reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tvm import relax, tirx
from tvm.relax import op

from topi_ext import nn, serial
from topi_ext.math import extremum
from tvmsched.frontends.onnx.node import Node, converts

_Reduce = Callable[..., relax.Expr]
_Map = Callable[[relax.Expr], relax.Expr] | None

# What is done before, the reduction, and what is done after.
_REDUCTIONS: dict[str, tuple[_Map, _Reduce, _Map]] = {
    "ReduceL1": (op.abs, op.sum, None),
    "ReduceL2": (op.square, op.sum, op.sqrt),
    "ReduceLogSum": (None, op.sum, op.log),
    "ReduceMax": (None, op.max, None),
    "ReduceMean": (None, op.sum, None),
    "ReduceMin": (None, op.min, None),
    "ReduceProd": (None, op.prod, None),
    "ReduceSum": (None, op.sum, None),
    "ReduceSumSquare": (op.square, op.sum, None),
}


def _axes(node: Node) -> list[int]:
    axes = node.parameter(1, "axes")
    if not axes and not node.get("noop_with_empty_axes", 0):
        axes = range(len(node.shape()))
    return sorted({node.axis(axis) for axis in axes or ()})


def _over(reduce: _Reduce, x: relax.Expr, axes: Sequence[int]) -> relax.Expr:
    return reduce(x, axes, keepdims=True) if axes else x


def _finish(node: Node, result: relax.Expr, axes: Sequence[int]) -> relax.Expr:
    if node.get("keepdims", 1) or not axes:
        return result
    shape = [extent for axis, extent in enumerate(node.shape()) if axis not in axes]
    return node.reshape(result, shape)


def _working_type(node: Node, *, needs_float: bool) -> str:
    dtype = node.dtype()
    if needs_float and not dtype.startswith("float"):
        return "float64"
    return "uint8" if dtype == "bool" else dtype


@converts(*_REDUCTIONS, knowing=[1])
def _reduce(node: Node) -> relax.Expr:
    before, reduce, after = _REDUCTIONS[node.operator]
    axes = _axes(node)
    working = _working_type(node, needs_float=after is not None)
    x = node.cast(node[0], working)
    if node.operator == "ReduceMean" and not working.startswith("float"):
        return _finish(node, node.cast(_integer_mean(node, axes), working), axes)
    result = _over(reduce, before(x) if before else x, axes)
    if node.operator == "ReduceMean":
        count = math.prod(node.shape()[axis] for axis in axes)
        result = op.divide(result, node.scalar(count, working))
    return _finish(node, node.cast(after(result) if after else result, node.dtype()), axes)


def _integer_mean(node: Node, axes: Sequence[int]) -> relax.Expr:
    """Return the mean, rounded toward zero, even if the sum would overflow."""
    node.require(
        (count := math.prod(node.shape()[i] for i in axes)) > 0, "integers have no empty mean"
    )
    wide = "uint64" if node.dtype() == "uint64" else "int64"
    x, n, zero = node.cast(node[0], wide), node.scalar(count, wide), node.scalar(0, wide)
    if node.dtype() != wide:
        return op.divide(_over(op.sum, x, axes), n)
    whole, rest = (node.emit(_over(op.sum, f(x, n), axes)) for f in (op.floor_divide, op.floor_mod))
    floor = node.emit(op.add(whole, op.floor_divide(rest, n)))
    is_below = op.logical_and(op.less(floor, zero), op.greater(op.floor_mod(rest, n), zero))
    return op.add(floor, op.astype(is_below, wide))


@converts("ReduceLogSumExp", knowing=[1])
def _log_sum_exp(node: Node) -> relax.Expr:
    axes = _axes(node)
    working = _working_type(node, needs_float=True)
    x = node.cast(node[0], working)
    peak = node.emit(_over(op.max, x, axes))
    shift = node.emit(op.where(op.isfinite(peak), peak, node.scalar(0, working)))
    result = op.add(op.log(_over(op.sum, op.exp(op.subtract(x, shift)), axes)), shift)
    return _finish(node, node.cast(result, node.dtype()), axes)


@converts("ArgMax", "ArgMin")
def _arg_extremum(node: Node) -> relax.Expr:
    axis = node.axis(node.get("axis", 0))
    node.require(node.shape()[axis] > 0, f"axis {axis} is empty")
    largest, last = node.operator == "ArgMax", bool(node.get("select_last_index", 0))
    return _finish(
        node, node.te(nn.arg_extremum, node[0], axis, largest=largest, last=last), [axis]
    )


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(node: Node) -> relax.Expr:
    axes = list(range(2, len(node.shape())))
    if node.operator == "GlobalLpPool":
        return lp_norm(node, lambda x: _over(op.sum, x, axes))
    return _over(op.max if node.operator == "GlobalMaxPool" else op.mean, node[0], axes)


def lp_norm(node: Node, total: Callable[[relax.Expr], relax.Expr]) -> relax.Expr:
    p = node.get("p", 2)
    node.require(p > 0, "p must be positive")
    powers = op.power(op.abs(node[0]), node.scalar(p))
    return op.power(total(powers), node.scalar(1 / p))


def _log_add_exp(a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    gap = tirx.Select(tirx.EQ(a, b), tirx.const(0, str(a.ty)), tirx.abs(tirx.Sub(a, b)))
    return extremum(tirx.Max, a, b) + tirx.log1p(tirx.exp(-gap))


_RUNNING = {"CumSum": (tirx.Add, 0), "CumProd": (tirx.Mul, 1), "LogCumSumExp": (_log_add_exp, 0)}


@converts(*_RUNNING, knowing=[1])
def _running(node: Node) -> relax.Expr:
    axis, shape = node.axis(node.number(1, "axis", 0)), node.shape()
    x = node.reshape(node[0], [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])])
    ways = {name: bool(node.get(name, 0)) for name in ("exclusive", "reverse")}
    return node.reshape(node.te(serial.scan, x, *_RUNNING[node.operator], **ways), shape)
