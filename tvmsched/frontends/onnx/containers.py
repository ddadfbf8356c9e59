"""This module rewrites a graph's sequences and optionals as tensors, before it is imported.

A sequence becomes two: all its elements' data end to end, and a table with a row for each element,
which has its size and then its shape. An optional becomes a flag, and a value that may be empty. So
loops, branches and saved models need to know of neither. A classifier's strings and maps stay
numbers until they are returned.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvmsched.errors import NodeError, UnsupportedError
from tvmsched.frontends import custom
from tvmsched.frontends.onnx import functions, support
from tvmsched.runtime.plan.signature import OPTIONAL, SEQUENCE, Container

# Each operator makes a sequence or doesn't, and takes one as its first input or doesn't.
_ON_SEQUENCES = {
    "SequenceConstruct": (True, False),
    "SequenceErase": (True, True),
    "SequenceInsert": (True, True),
    "SplitToSequence": (True, False),
    **dict.fromkeys(("ConcatFromSequence", "SequenceAt", "SequenceLength"), (False, True)),
}


class _Value(NamedTuple):
    layers: tuple[str, ...]
    """These are the containers from the outermost in. A tensor has none."""
    parts: Sequence[str]
    labels: Sequence[int | str] = ()


def unwrapped(kind: onnx.TypeProto) -> tuple[tuple[str, ...], onnx.TypeProto]:
    """Return the containers of a type, and what is inside them."""
    layers: list[str] = []
    for layer in (OPTIONAL, SEQUENCE):
        if kind.HasField(field := f"{layer}_type"):
            layers, kind = [*layers, layer], getattr(kind, field).elem_type
    return tuple(layers), kind


def flatten(graph: onnx.GraphProto) -> list[Container]:
    """Rewrite a graph in place, and return its inputs and outputs that were not tensors."""
    rewriter, found = _Rewriter({}, itertools.count()), []
    inputs, outputs = list(graph.input), list(graph.output)
    del graph.input[:], graph.output[:]
    for value in inputs:
        layers, inner = unwrapped(value.type)
        if layers:
            found.append(container := _container(value, _Value(layers, ()), is_output=False))
            rewriter.values[value.name] = _Value(layers, container.parts)
        graph.input.extend(_declared(container, inner) if layers else [value])
    rewriter.rewrite(graph.node)
    for value in outputs:
        if (made := rewriter.values.get(value.name)) is None:
            graph.output.append(value)
            continue
        found.append(container := _container(value, made, is_output=True))
        for name, part in zip(container.parts, made.parts, strict=True):
            rewriter.nodes.append(helper.make_node("Identity", [part], [name], value.name))
            graph.output.add(name=name)
    if rewriter.has_changed:
        del graph.node[:]
        graph.node.extend(rewriter.nodes)
    return found


def _container(value: onnx.ValueInfoProto, made: _Value, *, is_output: bool) -> Container:
    inner, dtype, shape = unwrapped(value.type)[1], "", None
    if not is_output or (inner.tensor_type.elem_type and not made.labels):
        spec = support.spec_of(onnx.ValueInfoProto(name=value.name, type=inner))
        dtype, shape = spec.dtype, spec.shape
    return Container(value.name, dtype, shape, made.layers, is_output, tuple(made.labels))


def _declared(container: Container, inner: onnx.TypeProto) -> list[onnx.ValueInfoProto]:
    element, types = inner.tensor_type.elem_type, list[tuple[int, Any]]()
    if OPTIONAL in container.layers:
        types.append((onnx.TensorProto.BOOL, ()))
    is_sequence = SEQUENCE in container.layers
    table = (onnx.TensorProto.INT64, [None, None])
    types += [(element, [None]), table] if is_sequence else [(element, None)]
    pairs = zip(container.parts, types, strict=True)
    return [helper.make_tensor_value_info(name, *kind) for name, kind in pairs]


class _Rewriter:
    def __init__(self, values: MutableMapping[str, _Value], numbers: itertools.count[int]) -> None:
        self.values, self._numbers = values, numbers
        """The values that are not tensors are here by name."""
        self.nodes: list[onnx.NodeProto] = []
        self._node = onnx.NodeProto()

    @property
    def has_changed(self) -> bool:
        return next(self._numbers) > 0 or bool(self.values)

    def _value(self, name: str) -> _Value:
        return self.values.get(name) or _Value((), [name])

    def _fresh(self, count: int) -> list[str]:
        return [f"(part {next(self._numbers)})" for _ in range(count)]

    def _add(self, operator: str, inputs: Sequence[str], count: int = 1, **more: Any) -> list[str]:
        names, domain = self._fresh(count), support.domain_of(operator)
        self.nodes.append(
            helper.make_node(operator, inputs, names, self._node.name, None, domain, **more)
        )
        return names

    def _constant(self, array: np.ndarray) -> str:
        return self._add("Constant", [], value=numpy_helper.from_array(array))[0]

    def _define(self, name: str, value: _Value) -> None:
        if value.layers:
            self.values[name] = value
        elif name:
            self.nodes.append(helper.make_node("Identity", value.parts, [name], self._node.name))

    def _require(self, condition: bool, otherwise: str) -> None:
        if not condition:
            raise NodeError(f"node {self._node.name!r} ({self._node.op_type}): {otherwise}")

    def _as(self, value: _Value, layers: tuple[str, ...]) -> Sequence[str]:
        """Return a value's parts, as an optional if that is wanted."""
        if layers == (OPTIONAL, *value.layers):
            return [self._constant(np.array(True)), *value.parts]
        self._require(layers == value.layers, "a tensor, a sequence and an optional don't match")
        return value.parts

    def _empty(self, layers: tuple[str, ...], element: int) -> list[str]:
        data = self._constant(np.empty(0, support.dtype_name(element, f"node {self._node.name!r}")))
        return [data, self._constant(np.empty((0, 1), np.int64))] if SEQUENCE in layers else [data]

    def rewrite(self, nodes: Sequence[onnx.NodeProto]) -> None:
        for self._node in nodes:
            node, operator = self._node, support.operator_of(self._node)
            given = list(map(self._value, node.input))
            options = {x.name: helper.get_attribute_value(x) for x in node.attribute}
            is_own = custom.find(node.op_type, node.domain) is None
            made = self._results(operator, given, options) if is_own else None
            if made is not None:
                self._require(len(made) >= len(node.output), "it has too many outputs")
                for name, value in zip(node.output, made, strict=False):
                    self._define(name, value)
                continue
            for value in (x for x in given if x.layers):
                kind = " of ".join(value.layers)
                raise UnsupportedError(f"node {node.name!r} ({operator}) can't take this {kind}")
            self.nodes.append(node)
            if labels := options.get("classlabels_strings"):
                self.values[node.output[0]] = _Value(("strings",), node.output[:1], _texts(labels))

    def _results(
        self, operator: str, given: list[_Value], options: dict[str, Any]
    ) -> list[_Value] | None:
        """Return what a node gives, or None if it has only tensors and can stay as it is."""
        first = given[0] if given else _Value((), [""])
        if operator in _ON_SEQUENCES:
            makes, takes = _ON_SEQUENCES[operator]
            parts = [*self._as(first, (SEQUENCE,) * takes)]
            parts += [part for value in given[1:] for part in self._as(value, ())]
            return [_Value((SEQUENCE,) * makes, self._add(operator, parts, 1 + makes, **options))]
        if operator == "SequenceEmpty":
            return [_Value((SEQUENCE,), self._empty((SEQUENCE,), options.get("dtype", 1)))]
        if operator == "Optional" and first.parts[0]:
            layers = (OPTIONAL, *first.layers)
            return [_Value(layers, self._as(first, layers))]
        if operator == "Optional":
            layers, inner = unwrapped(options.get("type", onnx.TypeProto()))
            empty = self._empty(layers, inner.tensor_type.elem_type)
            return [_Value((OPTIONAL, *layers), [self._constant(np.array(False)), *empty])]
        if operator == "ai.onnx.ml.ZipMap":
            labels = _texts(
                options.get("classlabels_strings") or options.get("classlabels_int64s", ())
            )
            return [_Value(("maps",), self._as(first, ()), labels)]
        if operator in ("If", "Loop", "SequenceMap"):
            rewrite = {"If": self._branch, "Loop": self._loop, "SequenceMap": self._map}[operator]
            return rewrite(given, options) if self._has_containers() else None
        return self._unwrapping(operator, first) if first.layers else None

    def _unwrapping(self, operator: str, value: _Value) -> list[_Value] | None:
        is_optional = value.layers[0] == OPTIONAL
        if operator == "OptionalHasElement":
            return [
                _Value((), value.parts[:1] if is_optional else [self._constant(np.array(True))])
            ]
        if operator == "OptionalGetElement" and is_optional:
            flag, data, *rest = value.parts
            checked = self._add("Require", [data, flag], fault="its optional is empty")
            return [_Value(value.layers[1:], [*checked, *rest])]
        return [value] if operator in ("Identity", "OptionalGetElement") else None

    def _has_containers(self) -> bool:
        nodes = support.all_nodes(onnx.GraphProto(node=[self._node]))
        is_made = any("Sequence" in x.op_type or x.op_type == "Optional" for x in nodes)
        return is_made or any(x in self.values for x in support.mentions(self._node))

    def _inner(self) -> _Rewriter:
        inner = _Rewriter(ChainMap({}, self.values), self._numbers)
        inner._node = self._node
        return inner

    def _graph(
        self,
        inputs: Sequence[onnx.ValueInfoProto | str],
        outputs: Sequence[onnx.ValueInfoProto | str],
    ) -> onnx.GraphProto:
        def declared(value: onnx.ValueInfoProto | str) -> onnx.ValueInfoProto:
            return onnx.ValueInfoProto(name=value) if isinstance(value, str) else value

        copies = [self._add("Identity", [x])[0] if isinstance(x, str) else x for x in outputs]
        given, made = (list(map(declared, each)) for each in (inputs, copies))
        return helper.make_graph(self.nodes, "body", given, made)

    def _branch(self, given: list[_Value], options: dict[str, Any]) -> list[_Value]:
        self._require(options.keys() == {"then_branch", "else_branch"}, "it needs both branches")
        inners, results = {name: self._inner() for name in options}, []
        for name, inner in inners.items():
            inner.rewrite(options[name].node)
            results.append([inner._value(x.name) for x in options[name].output])
        self._require(len(results[0]) == len(results[1]), "its branches don't fit it")
        kinds = [max(a.layers, b.layers, key=len) for a, b in zip(*results, strict=True)]
        graphs, parts = {}, list[Sequence[str]]()
        for (name, inner), own in zip(inners.items(), results, strict=True):
            parts = list(map(inner._as, own, kinds))
            graphs[name] = inner._graph([], [x for each in parts for x in each])
        made = iter(self._add("If", self._as(given[0], ()), sum(map(len, parts)), **graphs))
        return [_Value(k, [next(made) for _ in x]) for k, x in zip(kinds, parts, strict=True)]

    def _loop(self, given: list[_Value], options: dict[str, Any]) -> list[_Value]:
        body, inner, count = options.get("body"), self._inner(), len(given) - 2
        fits = body is not None and len(body.input) == len(given) <= len(body.output) + 1
        self._require(fits and count >= 0, "its body doesn't fit it")
        assert body is not None
        starts, inputs, carried = [*given[0].parts, *given[1].parts], list(body.input[:2]), []
        for start, value in zip(given[2:], body.input[2:], strict=True):
            layers = max(start.layers, unwrapped(value.type)[0], key=len)
            starts += (parts := self._as(start, layers))
            carried.append(
                own := _Value(layers, self._fresh(len(parts)) if layers else [value.name])
            )
            inputs += own.parts if layers else [value]
            inner.values[value.name] = own
        inner.rewrite(body.node)
        nexts = [inner._value(x.name) for x in body.output[1 : count + 1]]
        parts = [x for a, b in zip(nexts, carried, strict=True) for x in inner._as(a, b.layers)]
        stacks = body.output[count + 1 :]
        graph = inner._graph(inputs, [body.output[0], *parts, *stacks])
        made = iter(self._add("Loop", starts, len(parts) + len(stacks), body=graph))
        ends = [[next(made) for _ in each.parts] for each in carried]
        results = [
            _Value(x.layers, end[-len(x.parts) :]) for x, end in zip(nexts, ends, strict=True)
        ]
        return [*results, *(_Value((), [name]) for name in made)]

    def _map(self, given: list[_Value], options: dict[str, Any]) -> list[_Value]:
        """Write SequenceMap as a loop that appends to a sequence for each output."""
        body, inner = options.get("body"), self._inner()
        self._require(
            body is not None and len(body.input) == len(given) > 0, "its body doesn't fit it"
        )
        assert body is not None
        own = support.defined(body)
        (scope,), (step, going) = self._fresh(1), self._fresh(2)
        functions.rename(body, lambda name: scope + name if name in own else name)
        for value, name in zip(given, body.input, strict=True):
            parts = inner._add("SequenceAt", [*value.parts, step]) if value.layers else value.parts
            inner._define(name.name, _Value((), parts))
        inner.rewrite(body.node)
        starts, inputs, nexts = list[str](), self._fresh(2 * len(body.output)), list[str]()
        for i, result in enumerate(body.output):
            starts += self._empty((SEQUENCE,), result.type.tensor_type.elem_type)
            nexts += inner._add("SequenceInsert", [*inputs[2 * i : 2 * i + 2], result.name], 2)
        graph = inner._graph([step, going, *inputs], [going, *nexts])
        length = self._add("SequenceLength", self._as(given[0], (SEQUENCE,)))
        made = self._add("Loop", [*length, "", *starts], len(starts), body=graph)
        return [_Value((SEQUENCE,), made[i : i + 2]) for i in range(0, len(made), 2)]


def _texts(labels: Sequence[bytes | int]) -> list[int | str]:
    return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in labels]
