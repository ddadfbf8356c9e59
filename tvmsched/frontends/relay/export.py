"""Writes a graph through the table of operators, which checks it and gives its types."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from tvmsched.errors import Error, InputError, ModelError, reason
from tvmsched.frontends.ops import maths, nn, transform  # noqa: F401
from tvmsched.frontends.ops.table import OPERATORS, Tensor, flattened
from tvmsched.frontends.ops.writer import Writer
from tvmsched.frontends.relay import annotation, expr
from tvmsched.frontends.relay.expr import Call, Constant, Expr, Function, TensorType, Var
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Origin, signature

E = TypeVar("E", bound=Expr)


def _write(root: Expr, params: Mapping[Var, np.ndarray]) -> tuple[Writer, dict[Expr, Any]]:
    """Each node's Tensor, or for a tuple their list."""
    g, numbers = Writer(), expr.numbered(root)
    nodes = list(expr.post_order(root))
    values: dict[Expr, Any] = {}
    for var in (node for node in nodes if isinstance(node, Var) and node not in params):
        values[var] = Tensor(g.fresh(var.name_hint), "float32", None)
        if given := var.type_annotation:
            g.declare(values[var], given.shape, given.dtype)
    for node in (node for node in nodes if node not in values):
        operands = [values[each] for each in node.operands]
        if isinstance(node, Var):
            values[node] = g.constant(params[node])
        elif isinstance(node, Constant):
            values[node] = g.constant(
                expr.const(node.data.item()).data if _is_narrow(node) else node.data
            )
        elif isinstance(node, Call):
            g.name = f"{node.op}_{numbers[node]}"
            values[node] = _call(g, node, operands)
        elif isinstance(node, expr.TupleGetItem):
            if not isinstance(operands[0], list) or not 0 <= node.index < len(operands[0]):
                raise ModelError(f"{_type_of(operands[0])} has no field {node.index}")
            values[node] = operands[0][node.index]
        else:
            values[node] = operands[-1] if isinstance(node, Function) else operands
    return g, values


def _is_narrow(node: Constant) -> bool:
    """Whether it is a Python number that, on its own, is an int32 or a float32."""
    return node.is_loose and (node.data.dtype.kind == "f" or abs(node.data.item()) < 1 << 31)


def _call(g: Writer, call: Call, operands: list[Any]) -> Any:
    if call.op in annotation.MARKERS:
        return operands[0]
    try:
        loose = [
            x.data.item() if isinstance(x, Constant) and x.is_loose else None for x in call.args
        ]
        firm = [x for x, number in zip(operands, loose, strict=True) if number is None]
        for position, number in enumerate(loose):
            partners = firm[1:] if call.op == "where" else firm
            if number is not None and partners and isinstance(partners[0], Tensor):
                operands[position] = g.scalar(number, partners[0].dtype)
        return OPERATORS[call.op](g, *operands, **call.attrs)
    except Exception as error:  # an attribute may be anything
        if isinstance(error, Error) and repr(g.name) in str(error):
            raise ModelError(str(error)) from None
        why = str(error) if isinstance(error, Error) else f"{call.attrs}: {reason(error)}"
        raise ModelError(f"{g.name} is not valid: {why}") from None


def _type_of(value: Any) -> Any:
    if isinstance(value, list):
        return expr.TupleType(map(_type_of, value))
    return TensorType(value.shape, value.dtype)


def infer_type(value: E) -> E:
    """Check a graph, and give every node its `checked_type`."""
    _, values = _write(expr.checked(value, "infer_type"), {})
    for node, written in values.items():
        node._type = _type_of(written)
    if isinstance(value, Function):
        result = value.body._type
        if value.ret_type not in (None, result):
            raise ModelError(f"the function returns {result}, not {value.ret_type}")
        value.ret_type = result
        value._type = expr.FuncType(tuple(x._type for x in value.params), result)
    return value


def bound_params(function: Function, params: Mapping[str, Any]) -> dict[Var, np.ndarray]:
    names, found = [x.name_hint for x in function.params], {}
    for name, value in params.items():
        if name not in names:
            raise signature.unknown_name(name, names)
        if names.count(name) > 1:
            raise InputError(f"several parameters are called {name!r}: rename them")
        var = function.params[names.index(name)]
        array = value.data if isinstance(value, Constant) else value
        if given := var.type_annotation:
            spec = signature.Input(name, given.dtype, given.shape)
            (array,) = signature.bind([spec], [array], {})
            signature.check_shapes([spec], [array.shape])
        found[var] = expr.const(array).data
    return found


def to_source(
    function: Function,
    params: Mapping[Var, np.ndarray] | None = None,
) -> Source:
    """The annotations become pins, and `params` constants."""
    params = params or {}
    for var in set(expr.post_order(function)) - set(function.params):
        if isinstance(var, Var):
            raise ModelError(f"{var.name_hint!r} is used, but is not a parameter of the function")
    g, values = _write(function, params)
    inputs = {values[x]: values[x].shape for x in function.params if x not in params}
    numbers = expr.numbered(function)
    calls = (x for x in numbers if isinstance(x, Call) and x.op not in annotation.MARKERS)
    nodes = {call: Origin(f"{call.op}_{numbers[call]}", call.op.name) for call in calls}
    found = annotation.devices_of(function)
    pins = tuple((nodes[call].name, str(found[call])) for call in nodes if call in found)
    return g.source("the function", inputs, flattened(values[function]), [*nodes.values()], pins)
