"""These are Relay's expressions and types, made as classic Relay made them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmsched.classic import names
from tvmsched.errors import ModelError
from tvmsched.frontends.ops.table import OPERATORS
from tvmsched.frontends.relay import expr, operators, types
from tvmsched.runtime.devices import arrays


class IncompleteType:
    """A variable of this type takes the shape that its use implies."""


def _tensor_type(shape: Any, dtype: Any = "float32") -> types.TensorType:
    return types.TensorType(shape, names.dtype_of(dtype))


def _known(kind: Any) -> Any:
    return None if isinstance(kind, IncompleteType) else kind


def var(
    name_hint: str, type_annotation: Any = None, shape: Any = None, dtype: Any = "float32"
) -> expr.Var:
    given = names.dtype_of(_known(type_annotation)), shape, names.dtype_of(dtype)
    return _Var(name_hint, expr.var(name_hint, *given).type_annotation)


def const(value: Any, dtype: Any = None) -> expr.Constant:
    """Make a constant. With no `dtype`, all but an NDArray go from 64 bits to 32."""
    if isinstance(value, arrays.Array):
        return expr.const(value.numpy(), names.dtype_of(dtype))
    if not dtype and (given := arrays.to_numpy(value)).dtype.name in ("int64", "float64"):
        dtype = given.dtype.name.replace("64", "32")
        if dtype == "int32" and not np.array_equal(given.astype(dtype), given):
            raise ModelError('the constant is too large for int32: give dtype="int64"')
    return expr.const(value, names.dtype_of(dtype) or None)


def _call(
    op: Any, args: Any, attrs: Any = None, type_args: Any = None, span: Any = None
) -> expr.Call:
    if isinstance(op, str) and op in OPERATORS:
        own = operators.parameters_of(op)
        return operators.call_of(op, dict(zip(own, args, strict=False)) | dict(attrs or {}))
    return expr.Call(op, args, attrs)


def _function(
    params: Any,
    body: Any,
    ret_type: Any = None,
    type_params: Any = None,
    attrs: Any = None,
    span: Any = None,
) -> expr.Function:
    function = expr.Function(params, body, _known(ret_type))
    function.attrs = attrs
    return function


class _Var(expr.Var, expr.Applicable):
    def __init__(self, name_hint: str, type_annotation: Any = None, span: Any = None) -> None:
        super().__init__(name_hint, _known(type_annotation))


class _Wrapper:
    def __init__(self, tuple_value: expr.Expr, size: int) -> None:
        self.tuple_value, self.size = tuple_value, size

    def astuple(self) -> expr.Expr:
        return self.tuple_value

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> expr.Expr:
        return expr.TupleGetItem(self.tuple_value, range(self.size)[index])


def bind(value: expr.Expr, binds: Mapping[Any, Any]) -> expr.Expr:
    """Replace variables, or other nodes. A function loses the parameters that are replaced."""
    new: dict[expr.Expr, expr.Expr] = {key: expr.as_expr(each) for key, each in binds.items()}
    for node in (x for x in expr.post_order(value) if x not in new):
        kept = (
            [x for x in node.operands[:-1] if x not in binds]
            if isinstance(node, expr.Function)
            else None
        )
        operands = [new[x] for x in node.operands]
        new[node] = expr.rebuilt(node, operands if kept is None else [*kept, operands[-1]])
    return new[value]


TYPES = {
    "Any": types.Any,
    "FuncType": types.FuncType,
    "IncompleteType": IncompleteType,
    "TensorType": names.alias("TensorType", _tensor_type, types.TensorType),
    "TupleType": types.TupleType,
    "scalar_type": lambda dtype: _tensor_type((), dtype),
}
_ALGEBRAIC = """Clause Constructor GlobalTypeVar Match PatternConstructor PatternTuple PatternVar
    PatternWildcard RefCreate RefRead RefWrite TypeCall TypeData TypeVar"""
EXPRESSIONS = {
    **{x.__name__: x for x in (expr.Constant, expr.Expr, expr.GlobalVar, expr.If, expr.Let)},
    **{x: names.refusal(f"relay.{x}", "use tensors and tuples") for x in _ALGEBRAIC.split()},
    "Call": names.alias("Call", _call, expr.Call),
    "Function": names.alias("Function", _function, expr.Function),
    "Tuple": names.alias("Tuple", lambda fields, span=None: expr.Tuple(fields), expr.Tuple),
    "TupleGetItem": expr.TupleGetItem,
    "TupleWrapper": names.alias("TupleWrapper", _Wrapper, lambda x: hasattr(x, "astuple")),
    "Var": names.alias("Var", _Var, expr.Var),
    "bind": bind,
    "const": const,
    "var": var,
}
