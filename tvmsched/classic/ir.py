"""An IRModule holds functions by name: Relay's, or those that `lower` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tvmsched.errors import ModelError
from tvmsched.frontends.relay import analysis, types
from tvmsched.frontends.relay.expr import Expr, Function, GlobalVar, as_expr

__all__ = [
    "Array", "FuncType", "GlobalVar", "IRModule", "Range", "RelayExpr", "TensorType", "TupleType",
    "assert_structural_equal", "structural_equal", "structural_hash",
]  # fmt: skip

Array, Range, RelayExpr = tvm_ffi.Array, ir.Range, Expr
FuncType, TensorType, TupleType = types.FuncType, types.TensorType, types.TupleType


class IRModule:
    def __init__(
        self, functions: Mapping[Any, Any] | None = None, type_definitions: Any = None
    ) -> None:
        self.functions: dict[GlobalVar, Any] = {}
        self.update(functions or {})

    @staticmethod
    def from_expr(expr: Any, functions: Any = None, type_defs: Any = None) -> IRModule:
        """Return a module whose `main` is a function, or takes an expression's free variables."""
        if not isinstance(expr, Function):
            expr = Function(analysis.free_vars(as_expr(expr)), expr)
        return IRModule({**(functions or {}), "main": expr})

    def _find(self, name: Any) -> GlobalVar | None:
        wanted = getattr(name, "name_hint", name)
        return next((x for x in self.functions if x.name_hint == wanted), None)

    def get_global_var(self, name: Any) -> GlobalVar:
        if (found := self._find(name)) is None:
            raise ModelError(f"the module has no function {name}, but: {', '.join(self.by_name)}")
        return found

    def get_global_vars(self) -> list[GlobalVar]:
        return list(self.functions)

    @property
    def by_name(self) -> dict[str, Any]:
        return {var.name_hint: function for var, function in self.functions.items()}

    def __contains__(self, name: Any) -> bool:
        return self._find(name) is not None

    def __getitem__(self, var: Any) -> Any:
        return self.functions[self.get_global_var(var)]

    def __setitem__(self, var: Any, val: Any) -> None:
        if isinstance(val, Expr) and not isinstance(val, Function):
            val = IRModule.from_expr(val)["main"]
        self.functions[
            self._find(var) or (var if isinstance(var, GlobalVar) else GlobalVar(var))
        ] = val

    update_func = __setitem__

    def update(self, other: Any) -> None:
        for var, function in (other.functions if isinstance(other, IRModule) else other).items():
            self[var] = function

    def astext(self, show_meta_data: bool = False, annotate: Any = None) -> str:
        texts = ((name, x, repr(x)) for name, x in self.by_name.items())
        return "\n\n".join(
            f"def @{name}{text.removeprefix('fn ')}" if isinstance(x, Function) else text
            for name, x, text in texts
        )

    __repr__ = script = astext


def _structure(value: Any, maps_free_vars: bool) -> Any:
    if isinstance(value, IRModule):
        return tuple((k, _structure(x, maps_free_vars)) for k, x in sorted(value.by_name.items()))
    if isinstance(value, Expr):
        return analysis.digests(value, maps_free_vars=maps_free_vars)[value]
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(_structure(x, maps_free_vars) for x in value)
    if isinstance(value, tirx.IntImm):
        return value.value
    value = getattr(value, "function", value)
    is_tvms = isinstance(value, tvm_ffi.Object)
    return tvm_ffi.structural_hash(value, maps_free_vars) if is_tvms else value


def structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> bool:
    """Return whether two things are the same but for their bound variables' names."""
    if isinstance(lhs, ir.Expr) or isinstance(rhs, ir.Expr):
        return bool(tvm_ffi.structural_equal(lhs, rhs, map_free_vars))
    return bool(_structure(lhs, map_free_vars) == _structure(rhs, map_free_vars))


def assert_structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> None:
    if not structural_equal(lhs, rhs, map_free_vars):
        raise ValueError(f"these differ in structure:\n{lhs}\n\n{rhs}")


def structural_hash(node: Any, map_free_vars: bool = False) -> int:
    return hash(_structure(node, map_free_vars))
