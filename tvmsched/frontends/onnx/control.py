"""This module rewrites If as the branch that is taken, and Scan as Loop."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_graph, make_node, make_tensor_value_info

from tvmsched.frontends.onnx import functions, support
from tvmsched.frontends.onnx.definitions.body import Body
from tvmsched.frontends.onnx.node import Node


def inlined(
    graph: onnx.GraphProto, scope: str
) -> tuple[list[onnx.NodeProto], list[str], list[str]]:
    """Return a graph's nodes, inputs and outputs, with its own names prefixed by `scope`."""
    (copy := onnx.GraphProto()).CopyFrom(graph)
    own = support.defined(graph)
    functions.rename(copy, lambda name: scope + name if name in own else name)
    inputs, outputs = [x.name for x in copy.input], [x.name for x in copy.output]
    constants = [make_node("Constant", [], [x.name], value=x) for x in copy.initializer]
    kept = [x for x in constants if x.output[0] not in inputs]
    return functions.needed([*kept, *copy.node], outputs), inputs, outputs


def branch(node: Node) -> list[onnx.NodeProto]:
    node.require(len(node.attributes) == 2, "it needs both branches")
    graph = node.get("then_branch" if node.number(0) else "else_branch")
    nodes, inputs, outputs = inlined(graph, functions.scope_of(node.proto))
    node.require(not inputs and len(outputs) == len(node.proto.output), "its branch doesn't fit it")
    pairs = zip(outputs, node.proto.output, strict=True)
    return nodes + [make_node("Identity", [a], [b], node.proto.name) for a, b in pairs if b]


def _batched_scan(node: Node) -> list[onnx.NodeProto]:
    """Write Scan of opset 8, whose tensors have a batch axis, as a Scan of a Scan of opset 9.

    A sequence that is shorter than the longest is cut to its length, and its stacks get zeros.
    """
    (lengths, *given), count = node.proto.input, node.get("num_scan_inputs", 0)
    states, g = len(given) - count, Body(node)
    node.require(0 <= states < len(given), "its body doesn't fit it")
    names = [
        f"{functions.scope_of(node.proto)}(row {i})" for i in range(len(given) + bool(lengths))
    ]
    rows = names[: len(given)]
    if lengths:
        end = g.Unsqueeze(names[-1], [0])
        spare = g.Concat([0], g.Sub(g.size(rows[-1], 0), end), axis=0)
        rows[states:] = (g.Slice(x, [0], end) for x in rows[states:])
    options = {"num_scan_inputs": count, "scan_input_directions": node.get("directions")}
    made = g.Scan(*rows, outputs=len(node.proto.output), body=node.get("body"), **options)
    made[states:] = (g.Pad(x, spare, None, [0]) if lengths else x for x in made[states:])
    for each in g.nodes:
        each.name = node.proto.name
    inputs = [onnx.ValueInfoProto(name=x) for x in names]
    pairs = zip(made, node.get("body").output, strict=False)
    kinds = [(x, y.type.tensor_type.elem_type) for x, y in pairs]
    outputs = [make_tensor_value_info(x, element, None) for x, element in kinds]
    operands, graph = (
        [*given, *filter(None, [lengths])],
        make_graph(g.nodes, "row", inputs, outputs),
    )
    options = {"body": graph, "num_scan_inputs": len(operands)}
    return [make_node("Scan", operands, node.proto.output, node.proto.name, **options)]


def scan_as_loop(node: Node) -> list[onnx.NodeProto]:
    if node.opset < 9:
        return _batched_scan(node)
    scope, numbers = functions.scope_of(node.proto), itertools.count()
    body, given, results = inlined(node.get("body"), scope)
    states = len(given) - node.get("num_scan_inputs", 0)
    fits = 0 <= states < len(given) == len(node.inputs) and states <= len(results)
    node.require(fits and len(results) == len(node.proto.output), "its body doesn't fit it")
    nodes: list[onnx.NodeProto] = []

    def add(
        operator: str, *inputs: Any, to: list[onnx.NodeProto] = nodes, **attributes: Any
    ) -> str:
        names = [x if isinstance(x, str) else constant(x, to) for x in inputs]
        name = f"{scope}({next(numbers)})"
        to.append(make_node(operator, names, [name], node.proto.name, **attributes))
        return name

    def constant(value: Any, to: list[onnx.NodeProto]) -> str:
        return add("Constant", to=to, value=onnx.numpy_helper.from_array(np.array(value, np.int64)))

    def options(name: str, count: int) -> list[int]:
        node.require(len(values := node.get(name) or [0] * count) == count, f"{name} is malformed")
        return list(values)

    step, going = f"{scope}(step)", f"{scope}(going)"
    count, length, lengths, head = len(given) - states, "", [], list[onnx.NodeProto]()
    ways = zip(
        options("scan_input_axes", count), options("scan_input_directions", count), strict=True
    )
    for position, (axis, is_reversed) in enumerate(ways, states):
        name, rank = node.proto.input[position], len(node.shape(position))
        node.require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
        lengths.append(node.shape(position)[axis])
        length = length or add("Gather", add("Shape", name), axis % rank)
        at = add("Sub", add("Sub", length, 1, to=head), step, to=head) if is_reversed else step
        head.append(make_node("Gather", [name, at], [given[position]], node.proto.name, axis=axis))
    node.require(all(x == lengths[0] for x in lengths), f"its inputs have lengths {lengths}")

    def declared(names: list[str], like: Any) -> list[onnx.ValueInfoProto]:
        return [onnx.ValueInfoProto(name=a, type=b.type) for a, b in zip(names, like, strict=False)]

    counter = make_tensor_value_info(step, onnx.TensorProto.INT64, ())
    flag = make_tensor_value_info(going, onnx.TensorProto.BOOL, ())
    inputs = [counter, flag, *declared(given[:states], node.get("body").input)]
    graph = make_graph(
        [*head, *body], "body", inputs, [flag, *declared(results, node.get("body").output)]
    )
    stacks = [f"{scope}(stack {i})" for i in range(len(results) - states)]
    outputs = [*node.proto.output[:states], *stacks]
    operands = [length, "", *node.proto.input[:states]]
    nodes.append(make_node("Loop", operands, outputs, node.proto.name, body=graph))
    ways = zip(
        options("scan_output_axes", len(stacks)),
        options("scan_output_directions", len(stacks)),
        strict=True,
    )
    ends = zip(stacks, node.proto.output[states:], node.get("body").output[states:], strict=True)
    for (stack, name, result), (axis, is_reversed) in zip(ends, ways, strict=True):
        if is_reversed:
            stack = add("Gather", stack, add("Range", add("Sub", length, 1), -1, -1))
        if axis:
            tensor = result.type.tensor_type
            if not tensor.HasField("shape"):
                raise node.unsupported("scan_output_axes, unless its body declares their shapes")
            order = list(range(1, len(tensor.shape.dim) + 1))
            node.require(-len(order) - 1 <= axis <= len(order), f"axis {axis} is out of range")
            order.insert(axis % (len(order) + 1), 0)
            stack = add("Transpose", stack, perm=order)
        nodes += [make_node("Identity", [stack], [name], node.proto.name)] if name else []
    return nodes
