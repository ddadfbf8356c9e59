"""Writes a graph as an ONNX model. Each node is converted to Relax as it goes, for its type."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper
from tvm import relax

from tvmsched.errors import Error, InputError, ModelError, reason
from tvmsched.frontends.onnx import importer, reader
from tvmsched.frontends.onnx.node import constant
from tvmsched.frontends.relay import annotation, expr, maths, nn, transform  # noqa: F401
from tvmsched.frontends.relay.expr import Call, Constant, Expr, Function, TensorType, Var
from tvmsched.frontends.relay.writer import OPERATORS, Tensor
from tvmsched.graph.graph import dtype_of, shape_of
from tvmsched.runtime import signature
from tvmsched.runtime.plan import Origin
from tvmsched.runtime.saved import Request, Source

_OPSET = 21
E = TypeVar("E", bound=Expr)


class Writer:
    """`g.Add(a, b)` adds a node. A number among its operands takes the dtype of a tensor there."""

    def __init__(self) -> None:
        self._importer = importer.Importer()
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.taken: set[str] = set()
        self.name = ""
        """Of the call being written."""

    def fresh(self, hint: str) -> str:
        numbers = itertools.count(1 if hint else len(self.taken))
        names = itertools.chain([hint] * bool(hint), (f"{hint or '%'}_{i}" for i in numbers))
        self.taken.add(name := next(name for name in names if name not in self.taken))
        return name

    def declare(self, tensor: Tensor, shape: Sequence[Any], dtype: str) -> None:
        """Give a variable that has no shape the one that its use implies, if that is known."""
        if tensor.known_shape is None and None not in shape:
            tensor.known_shape, tensor.dtype = tuple(shape), dtype
            self._importer.values[tensor.name] = relax.Var("x", relax.TensorType(shape, dtype))

    def constant(self, array: np.ndarray) -> Tensor:
        tensor = Tensor(self.fresh(""), array.dtype.name, None)
        self.declare(tensor, array.shape, tensor.dtype)
        if reader.is_small(tensor.dtype, array.shape):
            self._importer.values[tensor.name] = constant(array)
        self.constants[tensor.name] = array
        return tensor

    def scalar(self, value: Any, dtype: str) -> Tensor:
        with np.errstate(all="ignore"):
            array = np.array(value).astype(dtype)
        if array.dtype.kind != "f" and array != value:
            raise ModelError(f"{value} is not a value of {dtype}: cast the tensor first")
        return self.constant(array)

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        name = expr.dtype_name(dtype or tensor.dtype)
        element = helper.np_dtype_to_tensor_dtype(np.dtype(name))
        return tensor if name == tensor.dtype else self.Cast(tensor, to=element)

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)

        def add(*operands: Any, outputs: int | None = None, **attributes: Any) -> Any:
            dtype = next((x.dtype for x in operands[::-1] if isinstance(x, Tensor)), "float32")
            inputs = [self._name(each, dtype) for each in operands]
            names = [self.fresh("") for _ in range(outputs or 1)]
            self.nodes.append(helper.make_node(operator, inputs, names, self.name, **attributes))
            self._importer.convert([importer.Item(self.nodes[-1], _OPSET)])
            values = list(map(self._importer.value, names))
            made = [Tensor(n, dtype_of(x), shape_of(x)) for n, x in zip(names, values, strict=True)]
            return made if outputs else made[0]

        return add

    def _name(self, operand: Any, dtype: str) -> str:
        if operand is None:
            return ""
        if isinstance(operand, list):
            raise ModelError("it takes a tensor, not a tuple: choose one with [0]")
        if not isinstance(operand, Tensor):
            is_array = isinstance(operand, np.ndarray)
            operand = self.constant(operand) if is_array else self.scalar(operand, dtype)
        operand.shape  # noqa: B018  (it raises if there is none)
        return str(operand.name)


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


def _flattened(value: Any) -> list[Tensor]:
    return [x for each in value for x in _flattened(each)] if isinstance(value, list) else [value]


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
    spool_folders: Sequence[Path | None],
    params: Mapping[Var, np.ndarray] | None = None,
) -> Source:
    """The annotations become pins, and `params` constants."""
    params = params or {}
    for var in set(expr.post_order(function)) - set(function.params):
        if isinstance(var, Var):
            raise ModelError(f"{var.name_hint!r} is used, but is not a parameter of the function")
    g, values = _write(function, params)
    inputs = [
        helper.make_tensor_value_info(
            x.name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape
        )
        for x in (values[var] for var in function.params if var not in params)
    ]
    outputs = []
    for number, result in enumerate(_flattened(values[function])):
        outputs.append(onnx.ValueInfoProto(name=g.fresh(f"output_{number}")))
        g.nodes.append(helper.make_node("Identity", [result.name], [outputs[-1].name]))
    constants = [onnx.numpy_helper.from_array(x, name) for name, x in g.constants.items()]
    graph = helper.make_graph(g.nodes, "function", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)])

    numbers = expr.numbered(function)
    calls = (x for x in numbers if isinstance(x, Call) and x.op not in annotation.MARKERS)
    nodes = {call: Origin(f"{call.op}_{numbers[call]}", call.op.name) for call in calls}
    found = annotation.devices_of(function)
    pins = tuple((nodes[call].name, str(found[call])) for call in nodes if call in found)
    return replace(
        reader.read(model, spool_folders),
        name="the function",
        language="relay",
        nodes=tuple(nodes.values()),
        request=Request(pins=pins),
    )
