"""Gradient and Fold are our own operators. Each holds a graph, used as a tensor expression."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx
from tvm import relax, te
from tvm.tirx import Expr

from topi_ext import gradient, nn, tensors, transform
from tvmsched.frontends.onnx.node import Elements, Node, Types, converts
from tvmsched.graph.operators import Value, to_dataflow


def _body(
    node: Node, types: Types, known: Elements
) -> Callable[[Sequence[te.Tensor]], list[te.Tensor]]:
    graph = onnx.GraphProto.FromString(node.attributes["body"])
    flow = to_dataflow(node.import_body(graph, node.opset, types, known))

    def define(given: Sequence[te.Tensor]) -> list[te.Tensor]:
        tensors = dict(zip(flow.inputs, given, strict=True))

        def find(value: Value) -> te.Tensor:
            literal = value.literal
            if literal is None:
                return tensors[value]
            return transform.table(literal.astype(object), value.dtype)

        for operator in flow.operators:
            results = operator.define(list(map(find, operator.operands)))
            tensors.update(zip(operator.results, results, strict=True))
        return list(map(find, flow.results))

    return define


@converts("Gradient")
def _gradient(node: Node) -> relax.Expr:
    """Differentiate the body by one input, given the inputs and then the outputs' gradients."""
    count, position = node.get("count"), node.get("position")
    types = [(node.shape(i), node.dtype(i)) for i in range(count)]
    forward = _body(node, types, node.elements[:count])

    def backward(*given: te.Tensor) -> te.Tensor:
        # Once fused, other operands may be computed from this one. They must count as constants.
        inputs = list(given[:count])
        inputs[position] = transform.elementwise(lambda x: x, given[position])
        return gradient.gradients(forward(inputs), given[count:], [inputs[position]])[0]

    return node.te(backward, *node.every())


@converts("Fold")
def _fold(node: Node) -> relax.Expr:
    """Fold along the inputs' last axis. The body takes the totals so far, and then an element."""
    dtypes = [node.dtype(i) for i in range(len(node.inputs))] * 2
    step = _body(node, [((), dtype) for dtype in dtypes], [None] * len(dtypes))

    def combine(*values: Expr) -> list[Expr]:
        scalars = [transform.compute((), _giving(x), "scalar") for x in values]
        return [tensors.inlined(x, []) for x in step(scalars)]

    return node.te(lambda *rows: nn.fold(rows, combine), *node.every())


def _giving(value: Expr) -> Callable[[], Expr]:
    return lambda: value
