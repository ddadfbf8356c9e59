"""This module makes the Graph of a model, or of a later subgraph of one, for a call."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx
from tvm import relax

from topi_ext import sizes
from topi_ext.sizes.facts import facts
from tvmsched.frontends.onnx import continuations, state, support
from tvmsched.frontends.onnx.importer import Importer, Item
from tvmsched.frontends.onnx.node import constant
from tvmsched.graph.graph import Graph, tensor_type
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.host import locks
from tvmsched.runtime.plan import signature
from tvmsched.runtime.plan.continuation import Guess, Operand
from tvmsched.runtime.plan.signature import CallSignature

# A number past this is no size, but a way to say "to the end".
_LARGEST = 1 << 31


def to_graph(source: Source, call: CallSignature, *, is_general: bool = False) -> Graph:
    """Return the graph for a call. If `is_general`, the model's dynamic shapes stay symbolic."""
    if call.subgraph:
        (graph, items), operands = continuations.decode(call.subgraph), call.subgraph.inputs
    else:
        model = onnx.ModelProto.FromString(source.program)
        graph, opset = model.graph, model.opset_import[0].version
        support.check(graph, opset)  # a saved model may need an operator to be registered again
        items = state.with_transposes(graph, source.state, source.inputs, opset)
        specs = signature.as_stored(source.inputs, source.state)
        operands = [Operand(x.name, x.dtype, x.shape, None, (x.name,)) for x in specs]
        if call.elements:
            operands[-1] = operands[-1]._replace(elements=(None,) * len(call.elements))
    if source.language == "relay":
        from tvmsched.frontends.ops import late  # noqa: F401  (it registers its operator)
    spelled = [x for x in source.nodes if source.language == "relay" or x.operator == "Scan"]
    importer = state.StateImporter(spelled, source.state)
    inputs, pattern = _bind(importer, operands, call, _Numbers(is_general))
    weights = {}
    readers = {name: item for item in reversed(items) for name in support.mentions(item.proto)}
    nobody = Item(onnx.NodeProto(op_type="Constant"), 0)
    # An initializer that is also an input is only its default.
    for tensor in (x for x in graph.initializer if x.name not in importer.values):
        if tensor.name in source.weights:
            weights[importer.weight(tensor, readers.get(tensor.name, nobody))] = tensor.name
        else:
            importer.values[tensor.name] = constant(support.to_array(tensor))
    for item in items:
        locks.TVM.give_way()
        importer.convert([item])

    names, given, continuation = [x.name for x in graph.output], [x.name for x in operands], None
    if importer.waiting or importer.loops:
        names, continuation = continuations.write(importer, names, given)
    builder = importer.builder
    outputs = [builder.made(importer.value(name)) for name in names]
    facts().is_settled = True
    return Graph(
        inputs,
        weights,
        builder.bindings,
        outputs,
        importer.checks,
        builder.origins,
        builder.expressions,
        pattern,
        example=call.numbers,
        input_names=given,
        output_names=names,
        state=importer.updates(names, outputs),
        controls=builder.controls,
        subgraph=call.subgraph.key if call.subgraph else "",
        continuation=continuation,
    )


class _Numbers:
    """This decides which of a call's numbers are symbolic."""

    def __init__(self, is_general: bool) -> None:
        self._is_general, self.pattern = is_general, list[int | str]()
        self._symbols: dict[object, tuple[str, sizes.Extent]] = {}

    def take(self, numbers: Sequence[int], guess: Guess | None) -> list[sizes.Extent]:
        if guess is None or len(guess) != len(numbers):
            guess = (None,) * len(numbers)
        return list(map(self._one, numbers, guess))

    def _one(self, number: int, guess: int | str | None) -> sizes.Extent:
        if not self._is_general or number == guess or not 0 < abs(number) < _LARGEST:
            self.pattern.append(number)
            return number
        key = (guess, abs(number)) if isinstance(guess, str) else len(self.pattern)
        if key not in self._symbols:
            name = f"x{len(self._symbols)}"
            self._symbols[key] = name, sizes.symbol(name, abs(number))
        name, size = self._symbols[key]
        self.pattern.append(name if number > 0 else f"-{name}")
        return size if number > 0 else -size


def _bind(
    importer: Importer, operands: Sequence[Operand], call: CallSignature, numbers: _Numbers
) -> tuple[list[relax.Var], list[int | str]]:
    numbers.pattern += map(len, call.shapes)
    inputs, revealed = [], list(call.elements)
    for operand, shape in zip(operands, call.shapes, strict=True):
        guess = shape if operand.elements is not None else operand.shape
        inputs.append(relax.Var("input", tensor_type(numbers.take(shape, guess), operand.dtype)))
        importer.values[operand.name] = inputs[-1]
        importer.fed_by[operand.name] = frozenset(operand.fed_by)
    for operand, shape in zip(operands, call.shapes, strict=True):
        if operand.elements is None:
            continue
        own, revealed = revealed[: math.prod(shape)], revealed[math.prod(shape) :]
        if (dtype := np.dtype(operand.dtype)).kind in "iu":
            elements = np.array(numbers.take(own, operand.elements), object)
        else:
            elements = np.array(numbers.take(own, tuple(own)), f"u{dtype.itemsize}").view(dtype)
        importer.reveal(operand.name, elements.reshape(shape))
    return inputs, numbers.pattern
