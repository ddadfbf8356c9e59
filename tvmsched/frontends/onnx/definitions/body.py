"""A definition writes one node out as several, which are then converted, fused and placed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvmsched.errors import UnsupportedError
from tvmsched.frontends.onnx import functions, support
from tvmsched.frontends.onnx.node import Node

OPSET = 24


class Body:
    """A call such as `g.Add(a, b)` adds a node, and returns the name of its result.

    An operand is a name, None or "" if it is left out, or else a constant. A float is a float32.
    """

    def __init__(self, node: Node) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.ignored: list[str] = []
        """These inputs of the node make no difference to its results."""
        self._scope = f"{functions.scope_of(node.proto)}{node.proto.op_type}"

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

    def wide(self, *operands: str) -> list[str]:
        """Return floats as float32, so that a node of a narrower type rounds only at its end."""
        return [x and self.cast(x, "float32") for x in operands]

    def plus(self, first: str, *others: str | None) -> str:
        """Return the sum of the operands that are not left out."""
        return str(functools.reduce(self.Add, filter(None, others), first))

    def size(self, operand: str, axis: int) -> str:
        return str(self.Shape(operand, start=axis, end=axis + 1 or None))


Definition = Callable[..., str | Sequence[str | None]]
"""A definition is given a Body, the node and its inputs' names, and returns its results' names."""

DEFINITIONS: dict[str, tuple[Definition, Callable[[Node], bool]]] = {}
MICROSOFT, ML = "com.microsoft.", "ai.onnx.ml."


def defines(
    *operators: str, when: Callable[[Node], bool] = lambda _: True
) -> Callable[[Definition], Definition]:
    """Register a definition. The nodes that it is not for, by `when`, go to a converter."""

    def register(definition: Definition) -> Definition:
        DEFINITIONS.update(dict.fromkeys(operators, (definition, when)))
        return definition

    return register


def applies(node: Node) -> bool:
    return DEFINITIONS[node.operator][1](node)


def written_out(node: Node) -> list[onnx.NodeProto]:
    """Return the nodes of a node's definition. It is refused if they leave out an input."""
    definition, names = DEFINITIONS[node.operator][0], list(node.proto.input)
    while names and not names[-1]:
        names.pop()
    try:
        inspect.signature(definition).bind(g := Body(node), node, *names)
    except TypeError:
        raise node.unsupported(f"{len(names)} inputs") from None
    made = definition(g, node, *names)
    results = [made] if isinstance(made, str) else list(made)
    read = {"", *g.ignored, *results, *(x for each in g.nodes for x in support.mentions(each))}
    for name in (x for x in names if x not in read):
        raise node.unsupported(f"its input {name!r}")
    for position, name in ((i, x) for i, x in enumerate(node.proto.output) if x):
        if position >= len(results) or not (result := results[position]):
            raise node.unsupported(f"its output {name!r}")
        g.nodes.append(helper.make_node("Identity", [result], [name]))
    return g.nodes


def attributes(node: Node, *left_out: str) -> dict[str, Any]:
    """Return a node's attributes, to hand on to another operator."""
    return {k: x for k, x in node.attributes.items() if k not in left_out and x != []}


def refuse(node: Node, **usual: Any) -> None:
    """Refuse a node unless these attributes have their usual values."""
    for name in (k for k, x in usual.items() if node.get(k, x) != x):
        raise node.unsupported(f"{name}={node.get(name)!r}")


def optional(names: Sequence[str], count: int) -> list[str]:
    """Return the names of `count` optional inputs, with "" for those that are left out."""
    for name in filter(None, names[count:]):
        raise UnsupportedError(f"its input {name!r} is not supported")
    return [*names, *[""] * count][:count]
