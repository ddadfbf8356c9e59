"""These functions answer questions about a graph's structure."""

from __future__ import annotations

import hashlib

from tvmsched.frontends.relay import expr
from tvmsched.frontends.relay.expr import (
    Call,
    Constant,
    Expr,
    Function,
    GlobalVar,
    Let,
    TupleGetItem,
    Var,
)


def free_vars(value: Expr) -> list[Var]:
    """Return the variables that are used and are not parameters, in order of first use."""
    nodes = list(expr.post_order(expr.checked(value, "free_vars")))
    bound = set(bound_vars(value))
    return [node for node in nodes if isinstance(node, Var) and node not in bound]


def bound_vars(value: Expr) -> list[Var]:
    """Return the parameters of every function in an expression, and the variables of its Lets."""
    nodes = list(expr.post_order(value))
    bound = {x for node in nodes if isinstance(node, Function) for x in node.params}
    bound |= {node.var for node in nodes if isinstance(node, Let)}
    return [node for node in nodes if isinstance(node, Var) and node in bound]


def digests(root: Expr, *, maps_free_vars: bool = False) -> dict[Expr, bytes]:
    """Hash each node, ignoring bound variables' names and whether equal parts are shared."""
    named = [*bound_vars(root), *(free_vars(root) if maps_free_vars else ())]
    positions = {x: i for i, x in enumerate(named)}
    found: dict[Expr, bytes] = {}
    for node in expr.post_order(root):
        own: object = None
        if isinstance(node, Var):
            own = (positions[node], node.type_annotation) if node in positions else id(node)
        elif isinstance(node, Constant):
            data = node.data
            own = (
                data.dtype.name,
                data.shape,
                hashlib.sha256(data.tobytes()).digest(),
                node.is_loose,
            )
        elif isinstance(node, Call):
            attributes = node.attrs | dict.fromkeys(node.computed, ...)
            own = node.op if isinstance(node.op, str) else None, sorted(attributes.items())
        elif isinstance(node, TupleGetItem | GlobalVar):
            own = node.index if isinstance(node, TupleGetItem) else node.name_hint
        kind = next(x.__name__ for x in (Call, Var, type(node)) if isinstance(node, x))
        parts = kind, own, [found[each] for each in node.operands]
        found[node] = hashlib.sha256(repr(parts).encode()).digest()
    return found


def digest(root: Expr) -> bytes:
    return digests(root)[root]


def alpha_equal(lhs: Expr, rhs: Expr) -> bool:
    """Return whether two graphs are the same but for the names of their parameters."""
    return digest(expr.checked(lhs, "alpha_equal")) == digest(expr.checked(rhs, "alpha_equal"))
