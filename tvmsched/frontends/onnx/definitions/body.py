"""A definition writes one node out as several, which are then converted, fused and placed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvmsched.frontends.onnx import functions, support
from tvmsched.frontends.onnx.node import Node

OPSET = 23


class Body:
    """A call such as `g.Add(a, b)` adds a node, and returns the name of its result.

    An operand is a name, None or "" if it is left out, or else a constant. A float is a float32.
    """

    def __init__(self, node: Node) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._scope = functions.scope_of(node.proto)

    def _name(self, operand: Any) -> str:
        if isinstance(operand, str | None):
            return operand or ""
        array = np.asarray(operand, np.float32 if type(operand) is float else None)
        return str(self.Constant(value=numpy_helper.from_array(array)))

    def _add(self, operator: str, *operands: Any, outputs: int = 0, **attributes: Any) -> Any:
        inputs, domain = list(map(self._name, operands)), support.domain_of(operator)
        names = [f"{self._scope}{len(self.nodes)}.{i}" for i in range(outputs or 1)]
        self.nodes.append(helper.make_node(operator, inputs, names, domain=domain, **attributes))
        return names if outputs else names[0]

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self._add, operator)

    def cast(self, operand: Any, dtype: str) -> str:
        return str(self.Cast(operand, to=support.element_type(dtype)))

    def size(self, operand: str, axis: int) -> str:
        return str(self.Shape(operand, start=axis, end=axis + 1))


Definition = Callable[..., str | Sequence[str | None]]
"""A definition is given a Body, the node and its inputs' names, and returns its results' names."""

DEFINITIONS: dict[str, Definition] = {}


def defines(*operators: str) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        DEFINITIONS.update(dict.fromkeys(operators, definition))
        return definition

    return register


def written_out(node: Node) -> list[onnx.NodeProto]:
    made = DEFINITIONS[node.operator](g := Body(node), node, *node.proto.input)
    results = [made] if isinstance(made, str) else list(made)
    for position, name in ((i, x) for i, x in enumerate(node.proto.output) if x):
        if position >= len(results) or not (result := results[position]):
            raise node.unsupported(f"its output {name!r}")
        g.nodes.append(helper.make_node("Identity", [result], [name]))
    return g.nodes
