"""This package offers Relay as TVM 0.8 had it, over the expressions of `tvmsched.relay`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from tvmsched.classic import executors, names
from tvmsched.classic.ir import IRModule
from tvmsched.classic.relay import expressions, frontend, functors, operators, transform
from tvmsched.errors import ModelError
from tvmsched.frontends.ops.table import OPERATORS
from tvmsched.frontends.relay import analysis as _analysis
from tvmsched.frontends.relay import expr as _expr
from tvmsched.relay.backend import compile_engine as _engine


class ScopeBuilder:
    """A ScopeBuilder writes a run of Lets, and the Ifs among them, in the order of a program."""

    def __init__(self) -> None:
        self._scopes: list[list[Any]] = [[]]

    def let(self, var: Any, value: Any) -> _expr.Var:
        if not isinstance(var, _expr.Var):
            var = expressions.var(*var) if isinstance(var, tuple | list) else expressions.var(var)
        self._scopes[-1].append((var, value))
        return var

    def ret(self, value: Any) -> None:
        self._scopes[-1].append(_expr.as_expr(value))

    def if_scope(self, cond: Any) -> Any:
        return _Scope(self, lambda body: self._scopes[-1].append([cond, body]))

    def else_scope(self) -> Any:
        if not isinstance(last := (self._scopes[-1] or [None]).pop(), list):
            raise ModelError("an else_scope must come straight after an if_scope")
        return _Scope(self, lambda body: self.ret(_expr.If(last[0], last[1], body)))

    def get(self) -> _expr.Expr:
        *lets, body = self._scopes[-1] or [None]
        if not isinstance(body, _expr.Expr):
            raise ModelError("a scope must end with ret, or with an if_scope and its else_scope")
        for var, value in reversed(lets):
            body = _expr.Let(var, value, body)
        return body


class _Scope:
    def __init__(self, builder: ScopeBuilder, finish: Callable[[_expr.Expr], None]) -> None:
        self._builder, self._finish = builder, finish

    def __enter__(self) -> None:
        self._builder._scopes.append([])

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            body = self._builder.get()
            self._builder._scopes.pop()
            self._finish(body)


def _get(name: str) -> _expr.Op:
    if name not in OPERATORS and name not in _expr.MARKERS:
        raise ModelError(f"there is no operator {name!r}")
    return _expr.Op(name)


def _post_order_visit(expr: _expr.Expr, fvisit: Callable[[_expr.Expr], object]) -> None:
    for node in _expr.post_order(expr):
        fvisit(node)


def _bind_params_by_name(func: _expr.Function, params: Mapping[str, Any]) -> _expr.Expr:
    given = {x: params[x.name_hint] for x in func.params if x.name_hint in params}
    return expressions.bind(func, given)


def _optimize(mod: Any, target: Any = None, params: Any = None) -> tuple[Any, dict[str, Any]]:
    """Return a module with its parameters bound. The rest is done when it is built."""
    return IRModule.from_expr(_bind_params_by_name(executors.flattened(mod), params or {})), {}


def _module(name: str, *homes: object, **members: Any) -> Any:
    return names.namespace(f"relay.{name}", *homes, **members)


def _family(name: str) -> Any:
    module = sys.modules[f"{__name__}.op.{name}"] = _module(name, **operators.under(name))
    vars(module).setdefault(name, module)  # as in relay.op.nn.nn
    return module


_BUILDING = {
    "bind_params_by_name": _bind_params_by_name,
    "build": executors.build,
    "create_executor": executors.create_executor,
    "optimize": _optimize,
}
_OPERATORS = operators.under("") | {x: _family(x) for x in ("annotation", "image", "nn", "vision")}
_PARTS = {
    x: _module(f"op.{x}", **_OPERATORS) for x in ("algorithm", "reduce", "tensor", "transform")
}
_vm = {x: _module(x, compile=executors.compile) for x in ("vm", "backend.vm")}
_engines = {x: _module(f"backend.{x}", get=_engine.get) for x in ("compile_engine", "te_compiler")}
_MEMBERS = {
    **_OPERATORS,
    **_BUILDING,
    **expressions.EXPRESSIONS,
    **expressions.TYPES,
    **names.public(functors),
    "ScopeBuilder": ScopeBuilder,
    "analysis": _module(
        "analysis",
        all_vars=lambda expr: [x for x in _expr.post_order(expr) if isinstance(x, _expr.Var)],
        bound_vars=_analysis.bound_vars,
        free_vars=lambda expr: _analysis.free_vars(
            expr if isinstance(expr, _expr.Expr) else _expr.as_expr(expr)
        ),
        post_order_visit=_post_order_visit,
    ),
    "backend": _module("backend", vm=_vm["backend.vm"], **_engines),
    "build_config": transform.build_config,
    "build_module": _module("build_module", **_BUILDING),
    "expr": _module("expr", **expressions.EXPRESSIONS),
    "expr_functor": _module("expr_functor", functors),
    "frontend": frontend,
    "function": _module("function", Function=expressions.EXPRESSIONS["Function"]),
    "load_param_dict": executors.load_param_dict,
    "loops": _module(
        "loops",
        while_loop=names.refusal("while_loop", "loop in Python, or use an ONNX model's Loop"),
    ),
    "op": _module("op", Op=_expr.Op, get=_get, **_OPERATORS, **_PARTS),
    "save_param_dict": executors.save_param_dict,
    "scope_builder": _module("scope_builder", ScopeBuilder=ScopeBuilder),
    "transform": transform,
    "ty": _module("ty", **expressions.TYPES),
    "vm": _vm["vm"],
    **{
        name: names.left_out(f"relay.{name}", instead)
        for name, instead in {
            "dataflow_pattern": "rewrite with an ExprMutator",
            "prelude": "use tensors and tuples, or an ONNX model's sequences",
            "qnn": "compile a quantised ONNX model",
            "quantize": "quantise an ONNX model with ONNX Runtime, and compile that",
            "testing": "import the network from ONNX",
        }.items()
    },
}
vars().update(_MEMBERS)
__all__ = list(_MEMBERS)
