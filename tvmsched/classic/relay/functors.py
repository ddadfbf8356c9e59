"""A functor walks an expression, and has a method for each kind of node, to be overridden."""

from __future__ import annotations

from typing import Any

from tvmsched.errors import ModelError
from tvmsched.frontends.relay import expr

__all__ = ["ExprFunctor", "ExprMutator", "ExprVisitor"]

_METHODS = {
    expr.Call: "visit_call",
    expr.Constant: "visit_constant",
    expr.Function: "visit_function",
    expr.GlobalVar: "visit_global_var",
    expr.If: "visit_if",
    expr.Let: "visit_let",
    expr.Op: "visit_op",
    expr.Tuple: "visit_tuple",
    expr.TupleGetItem: "visit_tuple_getitem",
    expr.Var: "visit_var",
}


class ExprFunctor:
    """`visit` calls the method for a node's kind, once for each node."""

    def __init__(self) -> None:
        self.memo_map: dict[Any, Any] = {}

    def visit(self, node: Any) -> Any:
        if node not in self.memo_map:
            name = next((x for kind, x in _METHODS.items() if isinstance(node, kind)), "")
            if not hasattr(self, name):
                raise ModelError(f"{type(self).__name__} can't visit a {type(node).__name__}")
            self.memo_map[node] = getattr(self, name)(node)
        return self.memo_map[node]


class ExprVisitor(ExprFunctor):
    """By default a visitor visits each operand."""

    def _walk(self, node: Any) -> None:
        called = [node.op] if isinstance(node, expr.Call) else []
        for operand in (*called, *getattr(node, "operands", ())):
            self.visit(operand)


class ExprMutator(ExprFunctor):
    """By default a mutator gives a node like the one that it visits, of its visited operands."""

    def _walk(self, node: Any) -> Any:
        if isinstance(node, expr.Op):
            return node
        made = expr.rebuilt(node, list(map(self.visit, node.operands)))
        if isinstance(node, expr.Call) and (op := self.visit(node.op)) != made.op:
            return expr.call(op, made.args, made.attrs, getattr(made, "size", 0))
        return made


for _kind in (ExprVisitor, ExprMutator):
    for _name in _METHODS.values():
        setattr(_kind, _name, _kind._walk)
