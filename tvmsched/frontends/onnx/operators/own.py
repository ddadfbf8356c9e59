"""This module converts operators of our own domain, which other front doors need and ONNX lacks.

Each stands for a family, and its attribute `function` names the member.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tvm import relax, te, tirx
from tvm.tirx import Expr

from topi_ext import factorisations, serial, sizes, special, transform
from topi_ext.math import extremum
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.frontends.onnx.operators.reductions import _log_add_exp
from tvmsched.graph.graph import shape_of

T = TypeVar("T")


def _next_after(x: Expr, towards: Expr) -> Expr:
    dtype = str(x.ty.dtype)
    return tirx.call_pure_extern(dtype, "nextafter" + "f" * (dtype == "float32"), x, towards)


# These work in their operands' type, and the special functions in float64.
_MATHS: dict[str, Callable[..., Expr]] = {
    **{name: getattr(tirx, name) for name in ("atan2", "exp2", "hypot", "log10", "log2")},
    "copysign": special.copysign,
    "nextafter": _next_after,
}
_RUNNING: dict[str, serial.Combine] = {
    "logsumexp": _log_add_exp,
    "max": functools.partial(extremum, tirx.Max),
    "min": functools.partial(extremum, tirx.Min),
    "prod": tirx.Mul,
}


def _chebyshev(x: Expr, _: Expr, latest: Expr, before: Expr) -> Expr:
    return (x + x) * latest - before


_POLYNOMIALS: dict[str, tuple[Callable[[Expr], Expr], Callable[..., Expr]]] = {
    "chebyshev_t": (lambda x: x, _chebyshev),
    "chebyshev_u": (lambda x: x + x, _chebyshev),
    "chebyshev_v": (lambda x: x + x - 1, _chebyshev),
    "chebyshev_w": (lambda x: x + x + 1, _chebyshev),
    "hermite_h": (lambda x: x + x, lambda x, k, a, b: (x + x) * a - (k + k) * b),
    "hermite_he": (lambda x: x, lambda x, k, a, b: x * a - k * b),
    "laguerre_l": (lambda x: 1 - x, lambda x, k, a, b: ((k + k + (1 - x)) * a - k * b) / (k + 1)),
    "legendre_p": (lambda x: x, lambda x, k, a, b: ((k + k + 1) * x * a - k * b) / (k + 1)),
}
# Each has its operands' axes, where a letter stands for one size, and whether it takes `option`.
_MATRIX: dict[str, tuple[Callable[..., Any], str, bool]] = {
    "cholesky": (factorisations.cholesky, "bnn", False),
    "householder": (factorisations.householder, "bmn", False),
    "lu": (factorisations.lu, "bmn", False),
    "orthogonalise": (factorisations.orthogonalise, "bmn", False),
    "reflected": (factorisations.reflected, "bmj bk bmn", True),
    "substitute": (factorisations.substitute, "bnn bnk", False),
    "swapped": (factorisations.swapped, "bk", True),
}


def _member(node: Node, family: Mapping[str, T]) -> T:
    node.require(node.get("function") in family, f"there is no function {node.get('function')!r}")
    return family[node.get("function")]


def _working_type(node: Node) -> str:
    node.require("float" in node.dtype(), "it takes floats")
    return "float64" if node.dtype() == "float64" else "float32"


def _flat(node: Node, dtypes: list[str]) -> tuple[list[relax.Expr], tuple[Any, ...]]:
    """Return the inputs as vectors of one length, and the shape that they broadcast to."""
    given = _broadcast(node, dtypes)
    shape = shape_of(given[0])
    return [node.reshape(x, [math.prod(shape)]) for x in given], shape


def _broadcast(node: Node, dtypes: list[str]) -> list[relax.Expr]:
    given = node.aligned(*map(node.cast, node.every(), dtypes))
    shape = sizes.broadcast(*map(shape_of, given))

    def element(x: te.Tensor, *at: Expr) -> Expr:
        own = transform.shape_of(x)
        pairs = zip(own, at[len(at) - len(own) :], strict=True)
        return x(*(transform.size(0) if sizes.same(n, 1) else i for n, i in pairs))

    return [node.formula(shape, element, x) for x in given] if given[1:] else given


@converts("Maths")
def _maths(node: Node) -> relax.Expr:
    function, dtype = _member(node, _MATHS | special.FUNCTIONS), _working_type(node)
    dtype = dtype if node.get("function") in _MATHS else "float64"
    given = _broadcast(node, [dtype] * len(node.inputs))
    return node.cast(node.te(transform.elementwise, function, *given), node.dtype())


@converts("Recurrence")
def _recurrence(node: Node) -> relax.Expr:
    given, shape = _flat(node, [_working_type(node), "int64"])
    result = node.te(serial.recurrence, *given, *_member(node, _POLYNOMIALS))
    return node.cast(node.reshape(result, shape), node.dtype())


@converts("Running")
def _running(node: Node) -> relax.Expr:
    axis, shape = node.axis(node.get("axis")), node.shape()
    x = node.reshape(node[0], [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])])
    x = node.cast(x, _working_type(node) if "float" in node.dtype() else "int64")
    totals = node.te(serial.scan, x, _member(node, _RUNNING), 0)
    return node.cast(node.reshape(totals, shape), node.dtype())


@converts("Search")
def _search(node: Node) -> relax.Expr:
    (height, _), (rows, _) = node.shape(), node.shape(1)
    node.require(height == rows, "it needs a row of values for each sorted row")
    return node.te(
        serial.search, *node.every(), right=_member(node, {"left": False, "right": True})
    )


@converts("Matrix")
def _matrix(node: Node) -> Any:
    (function, axes, has_option), option = _member(node, _MATRIX), node.get("option", 0)
    known: dict[str, Any] = {}
    for position, letters in enumerate(axes.split()):
        pairs = zip(letters, node.shape(position), strict=True)
        node.require(all(known.setdefault(x, n) == n for x, n in pairs), "its operands don't fit")
    if function is factorisations.swapped:
        node.require(known["k"] <= option, "it has more pivots than rows")
        node.check_range(0, node[0], 1, option, "{value} is not a pivot, which is a row from 1 up")
        return node.te(function, node.cast(node[0], "int64"), option)
    if function is factorisations.reflected:
        node.require(known["k"] <= min(known["m"], known["j"]), "it has too many reflections")
    given = [node.cast(x, "float64") for x in node.every()]
    return node.te(function, *given, *[option] * has_option)
