"""This module expands calls of functions: a model's own, and ONNX's bodies for its operators."""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx

from tvmsched.errors import ModelError, UnsupportedError
from tvmsched.frontends.onnx import support

# Functions that call each other twice over would otherwise expand without bound.
_MOST_NODES = 1_000_000
_MOST_NESTING = 100

_Key = tuple[str, str, str]


def opset_of(function: onnx.FunctionProto | onnx.ModelProto, default: int) -> int:
    return max(
        (x.version for x in function.opset_import if x.domain in ("", "ai.onnx")), default=default
    )


def scope_of(call: onnx.NodeProto) -> str:
    """Return a prefix for the names of the tensors inside a node's body."""
    return f"({max(call.output, key=bool)})"


def rename(graph: onnx.GraphProto, renamed: Callable[[str], str]) -> None:
    values: list[Any] = [*graph.input, *graph.output, *graph.initializer, *graph.value_info]
    for value in values:
        value.name = renamed(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = (
            list(map(renamed, node.input)),
            list(map(renamed, node.output)),
        )
        for inner in support.subgraphs(node):
            rename(inner, renamed)


def instantiate(
    function: onnx.FunctionProto, call: onnx.NodeProto, scope: str
) -> list[onnx.NodeProto]:
    """Return a function's body on the call's tensors and attributes.

    The names of the body's own tensors start with `scope`.
    """
    given = {x.name: x for x in (*function.attribute_proto, *call.attribute)}
    declared = {*function.attribute, *(x.name for x in function.attribute_proto)}
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ModelError(
            f"node {call.name!r} has more inputs or outputs than {function.name} takes"
        )
    if function.domain:  # ONNX's own have had theirs checked, and may have used them up
        for name in given.keys() - declared:
            raise ModelError(f"node {call.name!r}: the function {function.name} has no {name!r}")
    names = dict.fromkeys(("", *function.input), "") | dict(
        zip(function.input, call.input, strict=False)
    )

    def renamed(name: str) -> str:
        return names.get(name, scope + name)

    def adapt(node: onnx.NodeProto) -> None:
        for attribute in list(node.attribute):
            if (reference := attribute.ref_attr_name) and reference not in given:
                node.attribute.remove(attribute)
            elif reference:
                own = attribute.name
                attribute.CopyFrom(given[reference])
                attribute.name = own
            else:
                for inner in attribute.g.node:
                    adapt(inner)

    rename(graph := onnx.GraphProto(node=function.node), renamed)
    for node in (body := list(graph.node)):
        adapt(node)
    pairs = zip(function.output, call.output, strict=False)
    return body + [onnx.helper.make_node("Identity", [renamed(a)], [b]) for a, b in pairs if b]


def needed(body: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """Return `body` without the nodes that serve only outputs which the call leaves out."""
    wanted, kept = set(filter(None, outputs)), []
    for node in reversed(body):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.update(support.mentions(node))
    return kept[::-1]


def standard_body(
    call: onnx.NodeProto, opset: int, types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto:
    """Return ONNX's body for an operator, which may depend on the call's attributes and types."""
    schema = onnx.defs.get_schema(call.op_type, opset)
    fixed, dependent = support.body_versions(schema)
    versions = sorted((*fixed, *dependent))
    version = max((x for x in versions if x <= opset), default=versions[0])
    if version in dependent:
        encoded = call.SerializeToString(), [x.SerializeToString() for x in types]
        data = schema.get_context_dependent_function_with_opset_version(version, *encoded)  # type: ignore[attr-defined]
    else:
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise UnsupportedError("ONNX has no definition of it for these operands")
    if not function.opset_import:
        function.opset_import.add(domain="", version=version)
    defaults = (x.default_value for x in schema.attributes.values())
    function.attribute_proto.extend(x for x in defaults if x.name)
    return function


class LocalFunctions:
    """This class inlines a model's own functions.

    A node from a function is named after the call, as in `encoder/MatMul_0`.
    """

    def __init__(self, model: onnx.ModelProto, opset: int) -> None:
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        self._opset, self._calls = opset, 0
        self._check_size(model.graph)

    def _key(self, node: onnx.NodeProto) -> _Key | None:
        key = node.domain, node.op_type, node.overload
        return key if key in self._functions else None

    def _check_size(self, graph: onnx.GraphProto) -> None:
        bodies = {
            key: list(map(self._key, support.all_nodes(x))) for key, x in self._functions.items()
        }
        sizes: dict[_Key | None, int] = {None: 1}
        depths: dict[_Key | None, int] = {None: 0}
        try:
            for key in filter(None, graphlib.TopologicalSorter(bodies).static_order()):
                sizes[key] = 1 + sum(sizes[x] for x in bodies[key])
                depths[key] = 1 + max((depths[x] for x in bodies[key]), default=0)
        except graphlib.CycleError as error:
            raise ModelError(f"the function {error.args[1][0][1]} calls itself") from None
        calls = list(map(self._key, support.all_nodes(graph)))
        if sum(sizes[x] for x in calls) > _MOST_NODES:
            raise UnsupportedError(f"it has over {_MOST_NODES:,} nodes: split the model")
        if any(depths[x] > _MOST_NESTING for x in calls):
            raise UnsupportedError(f"its functions nest over {_MOST_NESTING} deep: inline some")

    def expanded(
        self, nodes: Sequence[onnx.NodeProto], prefix: str = "", branch: str = ""
    ) -> Iterator[onnx.NodeProto]:
        """Yield copies of the nodes, each with a name, and with no calls of functions left."""
        for number, original in enumerate(nodes):
            name = prefix + str(original.name or f"{branch}{original.op_type}_{number}")
            if key := self._key(original):
                yield from self._call(self._functions[key], original, name)
                continue
            (node := onnx.NodeProto()).CopyFrom(original)
            node.name = name
            for graph in support.subgraphs(node):
                inner = list(
                    self.expanded(graph.node, prefix, f"{name.removeprefix(prefix)}/{graph.name}/")
                )
                del graph.node[:]
                graph.node.extend(inner)
            yield node

    def _call(
        self, function: onnx.FunctionProto, call: onnx.NodeProto, name: str
    ) -> Iterator[onnx.NodeProto]:
        own = opset_of(function, self._opset)
        for node in support.all_nodes(function):
            is_standard = node.domain in ("", "ai.onnx") and own != self._opset
            if is_standard and _version(node.op_type, own) != _version(node.op_type, self._opset):
                raise UnsupportedError(
                    f"the function {function.name} has {node.op_type} of opset {own}, but the "
                    f"model has opset {self._opset}: export them alike"
                )
        self._calls += 1
        yield from self.expanded(instantiate(function, call, f"(call {self._calls})"), f"{name}/")


@functools.cache
def _version(operator: str, opset: int) -> int | None:
    return (
        onnx.defs.get_schema(operator, opset).since_version
        if onnx.defs.has(operator, opset, "")
        else None
    )
