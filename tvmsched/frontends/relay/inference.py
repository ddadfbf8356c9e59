"""This module writes a graph through the table of operators, which also gives its types."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tvmsched.errors import Error, ModelError, reason
from tvmsched.frontends.relay import expr, inlining, types
from tvmsched.frontends.relay.expr import Call, Constant, Expr, Function, TupleGetItem, Var
from tvmsched.frontends.relay.types import FuncType, TensorType, TupleType

if TYPE_CHECKING:
    from tvmsched.frontends.ops.writer import Writer

E = TypeVar("E", bound=Expr)


def write(
    root: Expr, params: Mapping[Var, np.ndarray], *, for_types: bool = False
) -> tuple[Writer, dict[Expr, Any]]:
    """Write an inlined graph. Return the Writer, and each node's Tensor or Tensors."""
    # The table imports TVM, which `ts.compile` does without when a model is in the cache.
    from tvmsched.frontends.ops import definitions, table  # noqa: F401

    g, numbers = table.Writer(), expr.numbered(root)
    nodes = list(expr.post_order(root))
    values: dict[Expr, Any] = {}
    for var in (node for node in nodes if isinstance(node, Var) and node not in params):
        values[var] = table.Tensor(g.fresh(var.name_hint), "float32", None)
        if isinstance(given := var.type_annotation, TensorType):
            values[var].is_late = not types.is_fixed(given.shape)
            shape = given.shape if values[var].is_late else given.concrete_shape
            g.declare(values[var], shape, given.dtype)
    for node in (node for node in nodes if node not in values):
        operands = [values[each] for each in node.operands]
        if isinstance(node, Var):
            values[node] = g.constant(params[node])
        elif isinstance(node, Constant):
            data = expr.const(node.data.item()).data if _is_narrow(node) else node.data
            values[node] = g.constant(np.asarray(data))
        elif isinstance(node, Call) and node.op not in expr.MARKERS:
            g.name = f"{node.op}_{numbers[node]}"
            values[node] = _call(g, node, values, for_types)
        elif isinstance(node, TupleGetItem):
            if not isinstance(operands[0], list) or not 0 <= node.index < len(operands[0]):
                raise ModelError(f"{_type_of(operands[0])} has no field {node.index}")
            values[node] = operands[0][node.index]
        else:
            values[node] = operands[-1] if isinstance(node, Function | Call) else operands
    return g, values


def _is_narrow(node: Constant) -> bool:
    """Return whether a constant is a Python number that, on its own, is an int32 or a float32."""
    return node.is_loose and (node.data.dtype.kind == "f" or abs(node.data.item()) < 1 << 31)


def _call(g: Writer, call: Call, values: Mapping[Expr, Any], for_types: bool) -> Any:
    from tvmsched.frontends.ops import late
    from tvmsched.frontends.ops.table import OPERATORS, TRAITS, Tensor, flattened, listed
    from tvmsched.frontends.relay import probing

    def waits(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.is_late
        return isinstance(value, late.Computed) or types.is_formula(value)

    def tensors(kind: Any) -> Any:
        if isinstance(kind, TupleType):
            return list(map(tensors, kind.fields))
        return Tensor(g.fresh(""), kind.dtype, kind.shape, is_late=True)

    if call.op == "from_onnx":
        raise ModelError("a model from from_onnx is compiled whole: change the ONNX file instead")
    if not isinstance(name := call.op, str) or name not in OPERATORS:
        raise ModelError(f"there is no operator {name!r}")
    try:
        operands = [values[x] for x in call.args]
        loose = [
            x.data.item() if isinstance(x, Constant) and x.is_loose else None for x in call.args
        ]
        firm = [x for x, number in zip(operands, loose, strict=True) if number is None]
        for position, number in enumerate(loose):
            partners = firm[1:] if name == "where" else firm
            if number is not None and partners and isinstance(partners[0], Tensor):
                operands[position] = g.scalar(number, partners[0].dtype)
        attributes = dict(call.attrs)
        for key, value in call.computed.items():
            is_tensor = key in TRAITS[name].either
            attributes[key] = values[value] if is_tensor else late.Computed(values[value])
        given = [*flattened(operands), *(x for each in attributes.values() for x in listed(each))]
        if not (any(map(waits, given)) or TRAITS[name].shortens):
            return OPERATORS[name](g, *operands, **attributes)
        results = tensors(probing.result_type(g, name, operands, attributes))
        if not for_types:
            late.write(g, name, operands, attributes, results)
        return results
    except Exception as error:  # an attribute may be anything
        if isinstance(error, Error) and repr(g.name) in str(error):
            raise ModelError(str(error)) from None
        why = str(error) if isinstance(error, Error) else f"{call.attrs}: {reason(error)}"
        raise ModelError(f"{g.name} is not valid: {why}") from None


def _type_of(value: Any) -> Any:
    if isinstance(value, list):
        return TupleType(map(_type_of, value))
    return TensorType(value.shape, value.dtype)


def annotate(value: Expr, functions: Mapping[str, Function]) -> None:
    """Give a type to every node of a program, which may call `functions` by name."""
    graph, made = inlining.inlined(value, functions)
    _, values = write(graph, {}, for_types=True)
    for old, new in made.items():
        if new in values:
            old._type = _type_of(values[new])
        elif isinstance(old, Var) and old.type_annotation:
            old._type = old.type_annotation
    for function in (x for x in (*made, value) if isinstance(x, Function) and x.body._type):
        result = function.body._type
        if function.ret_type is not None and not types.admits(function.ret_type, result):
            raise ModelError(f"the function returns {result}, not {function.ret_type}")
        if function is value:  # another may be called on several types
            function.ret_type = result
        function._type = FuncType(tuple(x._type for x in function.params), result)


def infer_type(value: E) -> E:
    """Check a graph, and give every node its `checked_type`."""
    annotate(expr.checked(value, "infer_type"), {})
    return value


Expr._infer = infer_type
