"""This module turns a program with `Let`s and calls of functions into one graph of operators."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass

from tvmsched.errors import ModelError, UnsupportedError
from tvmsched.frontends.relay import expr
from tvmsched.frontends.relay.expr import (
    Call,
    Expr,
    Function,
    GlobalVar,
    If,
    Let,
    Tuple,
    TupleGetItem,
    Var,
)
from tvmsched.frontends.relay.types import TupleType


@dataclass(eq=False)
class _Closure(Expr):
    function: Function
    variables: ChainMap[Expr, Expr]


def inlined(
    root: Expr, functions: Mapping[str, Function] | None = None
) -> tuple[Expr, dict[Expr, Expr]]:
    """Return the graph, and the node that each of the program's has become.

    `functions` has those that a GlobalVar names. A parameter that is a tuple becomes one for each
    of its tensors. A graph that needs none of this is returned as it is.
    """
    inliner, variables = _Inliner(functions or {}), ChainMap[Expr, Expr]()
    if not isinstance(root, Function):
        return inliner.tensors(inliner.evaluate(root, variables)), inliner.made
    params = [x for each in root.params for x in _leaves(inliner.evaluate(each, variables))]
    body = inliner.tensors(inliner.evaluate(root.body, variables))
    is_same = body is root.body and tuple(params) == root.params
    return root if is_same else Function(params, body, root.ret_type), inliner.made


def _leaves(value: Expr) -> list[Var]:
    return [value] if isinstance(value, Var) else [x for y in value.operands for x in _leaves(y)]


def _spread(name: str, kind: object) -> Expr:
    if isinstance(kind, TupleType):
        return Tuple(_spread(f"{name}_{i}", x) for i, x in enumerate(kind.fields))
    return Var(name, kind)


class _Inliner:
    def __init__(self, functions: Mapping[str, Function]) -> None:
        self._functions, self._running = functions, list[Function]()
        self.made: dict[Expr, Expr] = {}

    def tensors(self, value: Expr) -> Expr:
        if isinstance(value, _Closure):
            raise ModelError("a function can be called, but it can't be an operand or a result")
        return value

    def evaluate(self, root: Expr, variables: ChainMap[Expr, Expr]) -> Expr:
        """Return a node's value, given its variables'. Only a call of a function recurses."""
        stack, done = [root], dict[Expr, Expr]()
        while stack:
            node = stack[-1]
            parts = () if isinstance(node, Function) else node.operands
            if isinstance(node, Let):
                parts = node.value, node.body
                if (
                    node.value in done
                    and done.setdefault(node.var, done[node.value]) is not done[node.value]
                ):
                    raise ModelError(
                        f"the variable {node.var.name_hint!r} has two meanings: make another"
                    )
                if node.value in done:
                    self.made[node.var] = variables[node.var] = done[node.value]
            if node in done:
                stack.pop()
            elif (waiting := next((x for x in parts if x not in done), None)) is not None:
                stack.append(waiting)
            else:
                self.made[node] = done[node] = self._value(
                    node, [done[x] for x in parts], variables
                )
        return done[root]

    def _value(self, node: Expr, parts: list[Expr], variables: ChainMap[Expr, Expr]) -> Expr:
        if node in variables:
            return variables[node]
        if isinstance(node, GlobalVar):
            if node.name_hint not in self._functions:
                raise ModelError(f"the module has no function @{node.name_hint}")
            return _Closure(self._functions[node.name_hint], ChainMap())
        if isinstance(node, Function):
            return _Closure(node, variables)
        if isinstance(node, Var) and isinstance(node.type_annotation, TupleType):
            return variables.setdefault(node, _spread(node.name_hint, node.type_annotation))
        if isinstance(node, Let):
            return parts[1]
        if isinstance(node, Call) and isinstance(node.op, Expr):
            return self._call(parts[-1], parts[:-1])
        parts = list(map(self.tensors, parts))
        if isinstance(node, If):
            return Call("if", parts)
        is_new = tuple(parts) != node.operands
        if isinstance(node, TupleGetItem) and is_new and isinstance(parts[0], Tuple):
            return (
                parts[0][node.index]
                if 0 <= node.index < len(parts[0])
                else expr.rebuilt(node, parts)
            )
        return expr.rebuilt(node, parts)

    def _call(self, called: Expr, args: list[Expr]) -> Expr:
        if not isinstance(called, _Closure):
            raise ModelError(f"{called} is called, but it is not a function")
        function = called.function
        if function in self._running:
            raise UnsupportedError(
                "a function that calls itself, as relay.loops.while_loop's does, is not supported: "
                "write the loop in Python, or use an ONNX model's Loop"
            )
        if len(args) != len(function.params):
            raise ModelError(
                f"a function of {len(function.params)} parameters is given {len(args)}"
            )
        self._running.append(function)
        self.made |= (given := dict[Expr, Expr](zip(function.params, args, strict=True)))
        result = self.evaluate(function.body, called.variables.new_child(given))
        self._running.pop()
        return result
