"""These functions answer questions about a graph's structure."""

from __future__ import annotations

import hashlib

from tvmsched.frontends.relay import expr
from tvmsched.frontends.relay.expr import Call, Constant, Expr, Function, TupleGetItem, Var


def free_vars(value: Expr) -> list[Var]:
    """Return the variables that are used and are not parameters, in order of first use."""
    bound = set(value.params) if isinstance(value, Function) else ()
    nodes = expr.post_order(expr.checked(value, "free_vars"))
    return [node for node in nodes if isinstance(node, Var) and node not in bound]


def digest(root: Expr) -> bytes:
    """Hash a graph, ignoring its parameters' names and whether equal subexpressions are shared."""
    positions = {x: i for i, x in enumerate(root.params)} if isinstance(root, Function) else {}
    digests: dict[Expr, bytes] = {}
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
            own = node.op, sorted(node.attrs.items())
        elif isinstance(node, TupleGetItem):
            own = node.index
        parts = type(node).__name__, own, [digests[each] for each in node.operands]
        digests[node] = hashlib.sha256(repr(parts).encode()).digest()
    return digests[root]


def alpha_equal(lhs: Expr, rhs: Expr) -> bool:
    """Return whether two graphs are the same but for the names of their parameters."""
    return digest(expr.checked(lhs, "alpha_equal")) == digest(expr.checked(rhs, "alpha_equal"))
