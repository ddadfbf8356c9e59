"""This module takes ONNX nodes in turn, as far as it can without running any.

A node waits if it needs the value of a tensor that is computed, or an output of a node that waits.
"""

from __future__ import annotations

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx.helper import make_node
from tvm import ir, relax

from topi_ext import sizes, transform
from tvmsched.errors import Error, NodeError, reason
from tvmsched.frontends import custom
from tvmsched.frontends.onnx import allowed, control, conversion, folding, functions, support
from tvmsched.frontends.onnx.definitions import body
from tvmsched.frontends.onnx.node import PARAMETERS, Elements, Node, Prefix, Types, constant
from tvmsched.graph.graph import Graph, GraphBuilder, dtype_of, tensor_type
from tvmsched.runtime.plan import Check, Origin
from tvmsched.runtime.plan.dtypes import NARROW


class Item(NamedTuple):
    proto: onnx.NodeProto
    opset: int
    caller: Origin | None = None
    """The node is part of this one's definition, and counts as it in pins and in messages."""


WRITTEN_LATE: dict[str, Callable[[Importer, Item], list[Item]]] = {}
"""These operators write their own nodes into an importer, and return those that are left to take.

Such a node's attribute `known` lists the inputs whose values it needs.
"""


class Importer:
    def __init__(self, spelled: Sequence[Origin] = ()) -> None:
        """Each of the `spelled` operators has been written as several nodes that have its name."""
        self._spelled = {origin.name: origin for origin in spelled}
        self.builder = GraphBuilder()
        self.values: dict[str, relax.Expr | Error] = {}
        self.fed_by: dict[str, frozenset[str]] = {}
        self.checks: list[tuple[relax.Expr, Check]] = []
        self.unchanging: dict[str, Item | None] = {}
        """This has the weights, and the node that makes each tensor that depends on them alone."""
        self.views: dict[str, Item] = {}
        """A later subgraph makes these tensors again, rather than have them copied to it."""
        self.waiting: list[Item] = []
        self.loops: list[Item] = []
        """These loops can run as soon as the converted nodes have."""
        self.wanted: set[str] = set()
        self._awaited: set[str] = set()
        self._elements: dict[str, np.ndarray] = {}

    def convert(self, items: Iterable[Item]) -> None:
        queue = deque(items)
        while queue:
            item = queue.popleft()
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # TVM's converters, and NumPy on an overflow
                    queue.extendleft(reversed(self._take(item)))
            except Error as error:
                if item.caller is None or item.caller.operator in (item.proto.op_type, "Scan"):
                    raise
                whole = f"node {item.caller.name!r} ({item.caller.operator})"
                raise type(error)(f"{whole}, as it is defined: {error}") from None

    def value(self, name: str) -> relax.Expr:
        value = self.values.get(name, NodeError(f"nothing defines the tensor {name!r}"))
        if isinstance(value, Error):
            raise value
        known = self.elements(name) if name in self._elements else None
        if known is not None and sizes.is_fixed(*known.flat) and dtype_of(value) not in NARROW:
            return constant(known.astype(dtype_of(value)))
        self.values[name] = value = self.builder.tidied(value)
        return value

    def elements(self, name: str) -> np.ndarray | None:
        if isinstance(value := self.values.get(name), ir.GenericConst):
            return value.value.numpy()
        if name not in self._elements:
            return None
        known = folding.each(sizes.current, self._elements[name])
        return known.astype(dtype_of(value)) if sizes.is_fixed(*known.flat) else known

    def define(self, name: str, elements: np.ndarray, dtype: str, origin: Origin) -> None:
        """Define a small tensor of sizes."""
        self._elements[name] = elements
        self.values[name] = self.builder.promised(elements, dtype, origin)

    def weight(self, tensor: onnx.TensorProto, reader: Item) -> relax.Var:
        """Define a weight, and return the variable for its stored bytes."""
        dtype, shape = support.dtype_name(tensor.data_type, tensor.name), tuple(tensor.dims)
        self.unchanging[tensor.name] = None
        if (bits := NARROW.get(dtype, 8)) >= 8:
            self.values[tensor.name] = stored = relax.Var("weight", tensor_type(shape, dtype))
            return stored
        stored = relax.Var("weight", tensor_type([-(-math.prod(shape) * bits // 8)], "uint8"))
        with self.builder.converting(self.origin(reader)):
            unpacked = self.builder.emit_te(transform.unpacked, stored, bits, shape)
            self.values[tensor.name] = self.builder.retyped(unpacked, dtype)
        return stored

    def reveal(self, name: str, elements: np.ndarray) -> None:
        """Say what an input holds."""
        self._elements[name] = elements

    def node(self, item: Item) -> Node:
        names = item.proto.input
        inputs = [self.value(name) if name else None for name in names]
        fed_by = [self.fed_by.get(name, frozenset()) for name in names]
        elements = [self.elements(name) if name else None for name in names]
        return Node(item.proto, item.opset, self.builder, inputs, elements, fed_by, _import_body)

    def origin(self, item: Item) -> Origin:
        own = Origin(str(item.proto.name or item.proto.op_type), str(item.proto.op_type))
        return item.caller or self._spelled.get(own.name, own)

    def awaits(self, names: Iterable[str]) -> bool:
        return not self._awaited.isdisjoint(names)

    def sources(self, names: Iterable[str]) -> frozenset[str]:
        """Return the model's inputs that these tensors depend on."""
        return frozenset().union(*(self.fed_by.get(name, ()) for name in names))

    def _take(self, item: Item) -> list[Item]:
        """Convert a node, set it aside, or return the nodes to take in its place."""
        proto = item.proto
        operator = "" if custom.find(proto.op_type, proto.domain) else support.operator_of(proto)
        reads = support.mentions(proto)
        if (
            operator in body.DEFINITIONS
            and not self.awaits(reads)
            and body.applies(self.node(item))
        ):
            return self._expand(item)
        known = PARAMETERS.get(operator, ())
        if operator in WRITTEN_LATE:
            known = [i for each in proto.attribute if each.name == "known" for i in each.ints]
        needed = (x for i, x in enumerate(proto.input) if x and i in known)
        unknown = {x for x in needed if x not in self._awaited and self.elements(x) is None}
        self.wanted |= unknown
        if self.awaits(reads):
            return self._defer(item, self.waiting)
        self.fed_by |= dict.fromkeys(proto.output, self.sources(reads))
        if unknown:
            return self._defer(item, self.waiting)
        if operator in WRITTEN_LATE:
            return WRITTEN_LATE[operator](self, item)
        if operator == "Loop":
            return self._defer(item, self.loops)
        if operator == "If":
            return [item._replace(proto=x) for x in control.branch(self.node(item))]
        if operator == "Scan":
            opset = item.opset if item.opset >= 9 else body.OPSET
            return [Item(x, opset, item.caller) for x in control.scan_as_loop(self.node(item))]
        if operator in allowed.BY_DEFINITION:
            return self._expand(item)
        return self._convert(item, reads)

    def _defer(self, item: Item, among: list[Item]) -> list[Item]:
        among.append(item)
        self._awaited.update(filter(None, item.proto.output))
        return []

    def _convert(self, item: Item, reads: Sequence[str]) -> list[Item]:
        origin, slices = self.origin(item), list[Item]()
        node, results, dtypes = conversion.convert(lambda: self.node(item), origin)
        self.checks += node.checks
        is_unchanging = node.operator not in allowed.RANDOM and all(
            name in self.unchanging or isinstance(self.value(name), ir.GenericConst)
            for name in reads
        )
        for position, name in ((i, x) for i, x in enumerate(item.proto.output) if x):
            if position >= len(results):
                self.values[name] = node.unsupported(f"its output {name!r} in use")
            elif isinstance(result := results[position], np.ndarray):
                self.define(name, result, dtypes[position], origin)
            elif isinstance(result, Prefix):
                slices.append(self._sliced(name, result, origin))
            else:
                self.values[name] = result
                self.unchanging |= {name: item} if is_unchanging else {}
        return slices

    def _sliced(self, name: str, result: Prefix, origin: Origin) -> Item:
        """Return the node that cuts a padded result down to its computed length."""
        given = (
            result.padded,
            constant(np.zeros(1, np.int64)),
            result.count,
            constant(np.array([result.axis])),
        )
        names = [f"({name}){i}" for i in range(len(given))]
        self.values |= zip(names, given, strict=True)
        self.fed_by |= dict.fromkeys(names, self.fed_by[name])
        return Item(make_node("Slice", names, [name], origin.name), 13, origin)

    def _expand(self, item: Item) -> list[Item]:
        while True:
            node = self.node(item)
            try:
                parts, opset = _definition(node)
                return [Item(part, opset, self.origin(item)) for part in parts]
            except (Error, LookupError, RuntimeError, TypeError, ValueError) as error:
                if conversion.fix_sizes(node, error):
                    continue
                if isinstance(error, Error) and str(error).startswith(str(node)):
                    raise
                if isinstance(error, Error):
                    raise type(error)(f"{node}, as it is defined: {error}") from None
                raise NodeError(f"{node} is not valid: {reason(error)}") from None


def _definition(node: Node) -> tuple[list[onnx.NodeProto], int]:
    """Return the nodes that a node is written out as, and their opset."""
    if node.operator in body.DEFINITIONS:
        parts, opset = body.written_out(node), body.OPSET
    else:
        parts, opset = _standard_body(node, conversion.infer(node))
    whole = onnx.FunctionProto(node=functions.needed(parts, node.proto.output))
    for part in support.all_nodes(whole):
        part.name = node.proto.name
    support.check(whole, opset)
    return list(whole.node), opset


def _standard_body(node: Node, due: Sequence[folding.Type]) -> tuple[list[onnx.NodeProto], int]:
    """Return ONNX's own definition of a node, working on float16 in float32."""
    scope = functions.scope_of(node.proto)
    (call := onnx.NodeProto()).CopyFrom(node.proto)
    before, after, types = [], [], []
    for position, value in enumerate(node.inputs):
        # A definition may build in the sizes that it is shown.
        types.append(
            onnx.TypeProto() if value is None else conversion.type_of(value, lambda _: None)
        )
        if value is not None and dtype_of(value) in ("float16", "bfloat16"):
            wide = types[-1].tensor_type.elem_type = onnx.TensorProto.FLOAT
            call.input[position] = name = f"{scope}(input {position})"
            before.append(make_node("Cast", [node.proto.input[position]], [name], to=wide))
    for position, (name, (dtype, _)) in enumerate(zip(node.proto.output, due, strict=True)):
        if name and dtype:
            call.output[position] = own = f"{scope}(output {position})"
            after.append(make_node("Cast", [own], [name], to=support.element_type(dtype)))
    function = functions.standard_body(call, node.opset, types)
    parts = [*before, *functions.instantiate(function, call, scope), *after]
    return parts, functions.opset_of(function, node.opset)


def _import_body(graph: onnx.GraphProto, opset: int, types: Types, known: Elements) -> Graph:
    importer = Importer()
    inputs = [relax.Var("x", tensor_type(*each)) for each in types]
    for given, var, (_, dtype), elements in zip(graph.input, inputs, types, known, strict=True):
        importer.values[given.name] = var
        if elements is not None and dtype == "int64":
            importer.reveal(given.name, elements)
    importer.values |= {x.name: constant(support.to_array(x)) for x in graph.initializer}
    importer.convert(Item(proto, opset) for proto in graph.node)
    made = importer.builder
    outputs = [made.made(importer.value(output.name)) for output in graph.output]
    return Graph(inputs, {}, made.bindings, outputs, (), made.origins, made.expressions)
