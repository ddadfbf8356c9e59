"""This module writes nodes of an FX graph of ATen operators as a model."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node, map_arg

from tvmsched.errors import UnsupportedError
from tvmsched.frontends.ops.table import OPERATORS, Tensor
from tvmsched.frontends.ops.writer import Writer
from tvmsched.frontends.pytorch import calls
from tvmsched.frontends.pytorch.table import ATEN
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Origin

_ON_SIZES = {
    operator.add: "add",
    operator.sub: "subtract",
    operator.mul: "multiply",
    operator.floordiv: "floor_divide",
    operator.mod: "floor_mod",
    operator.neg: "negative",
    torch.sym_max: "maximum",
    torch.sym_min: "minimum",
}


def value_of(node: Any) -> Any:
    """Return a node's result as PyTorch traced it: a tensor with no data, or a symbolic size."""
    return node.meta.get("val")


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False))


def is_free(node: Node) -> bool:
    """Return whether a node touches no data, so that it can be repeated wherever it is needed."""
    is_size = isinstance(value_of(node), torch.SymInt | int)
    return node.op == "call_function" and (is_size or is_view(node))


def origin(node: Node, paths: Mapping[int, str]) -> Origin:
    """Name a node by its module's path, "@" and its own name. `paths` maps module ids to paths."""
    key, (path, _) = [("", ("", None)), *(node.meta.get("nn_module_stack") or {}).items()][-1]
    number = key.partition("@")[0]
    path = re.sub(r"\[\W*(\w+)\W*\]", r".\1", re.sub(r"^[LG]\['\w+'\]|\._modules", "", path))
    path = paths.get(int(number), path) if number.isdecimal() else path
    return Origin(f"{path.lstrip('.')}@{node.name}", calls.name_of(node.target).partition(".")[0])


class Translation:
    def __init__(self, paths: Mapping[int, str] | None = None) -> None:
        self._g, self._paths = Writer(), paths or {}
        self._values: dict[Node, Any] = {}
        self._inputs: dict[Tensor, Sequence[Any]] = {}
        self._nodes: list[Origin] = []

    def take(self, node: Node, name: str = "") -> None:
        """Make a node an input of the model."""
        like = value_of(node)
        shape, dtype = calls.type_of(like)
        example = None if isinstance(like, torch.Tensor) else np.array(calls.example(like))
        tensor = self._g.input(name or node.name, shape, dtype, example)
        self._inputs[tensor] = [
            x if isinstance(x, int) else str(x) for x in getattr(like, "shape", ())
        ]
        self._values[node] = calls.masked(tensor, like)

    def hold(self, node: Node, array: np.ndarray) -> None:
        """Make a node a constant of the model."""
        calls.type_of(value_of(node))
        self._values[node] = self._g.constant(array)

    def measure(self, node: Node, tensor: Node, axis: int) -> None:
        """Define a node as the size of one axis of an input."""
        self._values[node] = ATEN["sym_size.int"](self._g, "", self._values[tensor], axis)

    def write(self, node: Node) -> None:
        g, like, target = self._g, value_of(node), node.target
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        if target is operator.getitem:
            self._values[node] = args[0][args[1]]
            return
        self._nodes.append(origin(node, self._paths))
        g.name = self._nodes[-1].name
        if target in _ON_SIZES and isinstance(like, torch.SymInt | int):
            self._values[node] = OPERATORS[_ON_SIZES[target]](g, *args)
            return
        if calls.name_of(target) not in ATEN:
            raise UnsupportedError("there is no kernel for it")
        likes = like if isinstance(like, list | tuple) else [like]
        due, dtype = list(map(calls.type_of, likes)), "int64"
        if isinstance(likes[0], torch.Tensor):
            dtype = calls.working_type(target, map_arg(node.args, value_of), like)
        made = calls.write(g, target, dtype, calls.in_order(target, args, kwargs), due)
        results = list(map(calls.masked, made, likes))
        self._values[node] = results if likes is like else results[0]

    def source(self, name: str, outputs: Sequence[Node]) -> Source:
        return self._g.source(name, self._inputs, [self._values[x] for x in outputs], self._nodes)


def refusal(node: Node) -> str | None:
    """Return the reason why a node can't be written, or None if it can."""
    trial = Translation()
    try:
        for each in node.all_input_nodes:
            trial.take(each)
        trial.write(node)
    except UnsupportedError as error:
        return str(error)
    return None
