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
from tvmsched.frontends.pytorch import calls, complexes
from tvmsched.frontends.pytorch.matrices import SPECTRA
from tvmsched.frontends.pytorch.table import ATEN, CPU_ONLY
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


def _is_empty(like: Any) -> bool:
    shape = getattr(like, "shape", ())
    return all(isinstance(x, int) for x in shape) and 0 in shape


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
        like = complexes.as_real(value_of(node))
        shape, dtype = calls.type_of(like)
        example = None if isinstance(like, torch.Tensor) else np.array(calls.example(like))
        tensor = self._g.input(name or node.name, shape, dtype, example)
        self._inputs[tensor] = [
            x if isinstance(x, int) else str(x) for x in getattr(like, "shape", ())
        ]
        self._values[node] = calls.masked(tensor, like)
        if complexes.is_complex(value_of(node)):
            self._values[node] = complexes.apart(self._g, self._values[node])

    def hold(self, node: Node, array: np.ndarray) -> None:
        """Make a node a constant of the model."""
        calls.type_of(value_of(node))
        self._values[node] = self._g.constant(array)

    def measure(self, node: Node, tensor: Node, axis: int) -> None:
        """Define a node as the size of one axis of an input."""
        value = self._values[tensor]
        value = value.real if isinstance(value, complexes.Pair) else value
        self._values[node] = ATEN["sym_size.int"](self._g, "", value, axis)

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
        if any(complexes.is_complex(value_of(x)) for x in (node, *node.all_input_nodes)):
            self._values[node] = complexes.write(g, target, args, kwargs, like)
            return
        if calls.name_of(target) in SPECTRA:
            self._values[node] = _spectrum(g, node, calls.in_order(target, args, kwargs))
            return
        if calls.name_of(target) not in ATEN:
            raise UnsupportedError("there is no kernel for it")
        likes = like if isinstance(like, list | tuple) else [like]
        due, dtype = list(map(calls.type_of, likes)), "int64"
        if calls.name_of(target) in CPU_ONLY and likes[0].is_cuda:
            raise UnsupportedError("there is no kernel for it on a GPU")
        if isinstance(likes[0], torch.Tensor):
            dtype = calls.working_type(target, map_arg(node.args, value_of), like)
        if all(map(_is_empty, likes)):
            made = [g.constant(np.empty(*each)) for each in due]
        else:
            made = calls.write(g, target, dtype, calls.in_order(target, args, kwargs), due)
        results = list(map(calls.masked, made, likes))
        self._values[node] = results if likes is like else results[0]

    def source(self, name: str, outputs: Sequence[Node]) -> Source:
        results = [complexes.together(self._g, self._values[x]) for x in outputs]
        return self._g.source(name, self._inputs, results, self._nodes)


def _spectrum(g: Writer, node: Node, arguments: Sequence[Any]) -> list[Tensor | None]:
    """Write a decomposition of matrices whose vectors nothing reads."""
    (position, definition), likes = SPECTRA[calls.name_of(node.target)], value_of(node)
    if likes[position].is_cuda or any(x.users and x.args[1] != position for x in node.users):
        raise UnsupportedError("there is a kernel only for its values, on the CPU")
    shape, dtype = calls.type_of(like := likes[position])
    if _is_empty(like):
        values = g.constant(np.empty(shape, dtype))
    else:
        (values,) = calls.checked(g, lambda: definition(g, *arguments), [(shape, dtype)])
    return [calls.masked(values, like) if i == position else None for i in range(len(likes))]


def refusal(node: Node, *, is_on_host: bool = True) -> str | None:
    """Return the reason why a node can't be written, or None if it can.

    Unless the model `is_on_host`, any of its nodes may be placed on a GPU.
    """
    if not is_on_host and calls.name_of(node.target) in (*CPU_ONLY, *SPECTRA):
        return "there is no kernel for it on a GPU"
    trial = Translation()
    try:
        for each in node.all_input_nodes:
            trial.take(each)
        trial.write(node)
    except UnsupportedError as error:
        return str(error)
    return None
