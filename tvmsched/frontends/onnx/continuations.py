"""This module writes the nodes that wait, and the bodies of loops, as programs of their own."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx

from topi_ext import sizes
from topi_ext.sizes.facts import key
from tvmsched.frontends.onnx import control, conversion, functions, support
from tvmsched.frontends.onnx.importer import Importer, Item
from tvmsched.graph.graph import dtype_of, shape_of
from tvmsched.runtime.plan import Origin
from tvmsched.runtime.plan.continuation import Continuation, Guess, Loop, Operand, Subgraph


def write(
    importer: Importer, outputs: Sequence[str], inputs: Collection[str]
) -> tuple[list[str], Continuation]:
    """Return what the converted nodes must give, and what must follow them to give `outputs`."""
    loops, looped = [], dict[str, Operand]()
    for item in importer.loops:
        loop, results = _loop(importer, item)
        loops.append(loop)
        looped |= {result.name: result for result in results}
    later = [name for name in outputs if importer.awaits([name])]
    rest = _Writer(importer).subgraph(importer.waiting, later, [], looped)
    continuation = Continuation(loops, rest, (*importer.loops, *importer.waiting)[0].proto.name)
    own = {x.name for loop in loops for x in loop.body.inputs[: 2 + len(loop.carried)]}
    needed = (x for x in continuation.reads if x not in own and x not in inputs and x not in looped)
    return list(dict.fromkeys([*(x for x in outputs if x not in later), *needed])), continuation


def decode(subgraph: Subgraph) -> tuple[onnx.GraphProto, list[Item]]:
    graph = onnx.GraphProto.FromString(base64.b64decode(subgraph.program))
    notes = (json.loads(node.doc_string) for node in graph.node)
    pairs = zip(graph.node, notes, strict=True)
    return graph, [Item(node, opset, caller and Origin(*caller)) for node, (opset, caller) in pairs]


class _Writer:
    def __init__(self, importer: Importer) -> None:
        self._importer, self._names = importer, dict[object, str]()

    def guess(self, numbers: Iterable[sizes.Extent]) -> Guess:
        def name(size: sizes.Size) -> str:
            return self._names.setdefault(key(sizes.terms(size)), f"s{len(self._names)}")

        return tuple(x if sizes.is_fixed(x) else name(x) for x in numbers)

    def operand(self, name: str) -> Operand:
        importer = self._importer
        value, known = importer.value(name), importer.elements(name)
        elements: Guess | None = () if name in importer.wanted else None
        if known is not None and dtype_of(value).startswith("int"):
            elements = self.guess(known.ravel().tolist())
        fed_by = tuple(sorted(importer.fed_by.get(name, ())))
        return Operand(name, dtype_of(value), self.guess(shape_of(value)), elements, fed_by)

    def subgraph(
        self,
        items: Sequence[Item],
        outputs: Sequence[str],
        first: Sequence[Operand],
        others: Mapping[str, Operand],
    ) -> Subgraph:
        """Return a subgraph that takes `first`, and then whatever else it reads.

        What is made from weights alone is made again in it, so that it is a constant there too.
        """
        importer, inputs = self._importer, list(first)
        graph = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in outputs])
        seen = {*(x.name for x in first), *(name for item in items for name in item.proto.output)}
        unseen = [*(name for item in items for name in support.mentions(item.proto)), *outputs]
        repeated, again = set[str](), importer.views | importer.unchanging
        for name in unseen:
            if name in seen:
                continue
            seen.add(name)
            known = None if name in others else importer.elements(name)
            if known is not None and known.dtype != object:
                graph.initializer.append(onnx.numpy_helper.from_array(known, name))
            elif name not in again or name in importer.wanted:
                inputs.append(others.get(name) or self.operand(name))
            elif maker := again[name]:
                repeated.add(name)
                unseen += support.mentions(maker.proto)
            else:
                element = support.element_type(dtype_of(value := importer.value(name)))
                graph.initializer.add(name=name, data_type=element, dims=shape_of(value))
        makers = {id(x): x for name, x in again.items() if x and name in repeated}
        for proto, opset, caller in (*makers.values(), *items):
            graph.node.append(proto)
            graph.node[-1].doc_string = json.dumps([opset, caller])
        program = base64.b64encode(graph.SerializeToString(deterministic=True)).decode()
        return Subgraph(
            hashlib.sha256(ascii((program, inputs)).encode()).hexdigest(), program, inputs
        )


def _loop(importer: Importer, item: Item) -> tuple[Loop, list[Operand]]:
    """Return the loop, and what can be said of its results before it has run."""
    node, writer = importer.node(item), _Writer(importer)
    body, (trips, condition, *carried) = (
        node.get("body"),
        [*item.proto.input, "", ""][: max(len(node.inputs), 2)],
    )
    node.require(body is not None and all(carried), "it lacks a body or an initial value")
    nodes, given, made = control.inlined(body, functions.scope_of(item.proto))
    fits = len(given) == len(carried) + 2 and len(made) - 1 == len(item.proto.output) >= len(
        carried
    )
    node.require(fits, "its body doesn't fit it")
    read = {x: conversion.type_of(importer.value(x)) for x in support.mentions(item.proto)}
    declared_stacks = body.output[1 + len(carried) :]
    is_declared = all(x.type.tensor_type.elem_type for x in declared_stacks)
    types = [("", None)] * len(made[1:]) if is_declared else conversion.infer(node, read)

    fed_by = tuple(sorted(importer.sources(read)))
    ranks = (len(x.type.tensor_type.shape.dim) for x in body.input)
    first = [
        Operand(x, t, (1,) * r) for x, t, r in zip(given, ("int64", "bool"), ranks, strict=False)
    ]
    starts = [writer.operand(name)._replace(elements=None, fed_by=fed_by) for name in carried]
    first += [start._replace(name=name) for start, name in zip(starts, given[2:], strict=True)]
    subgraph = writer.subgraph([item._replace(proto=x) for x in nodes], made, first, {})

    # Another writer names the sizes of the subgraph that reads the results.
    guesses = [
        tuple(x if isinstance(x, int) else None for x in start.shape or ()) for start in starts
    ]
    dtypes, stacks = [start.dtype for start in starts], []
    for (dtype, _), declared in list(zip(types, body.output[1:], strict=True))[len(carried) :]:
        tensor = declared.type.tensor_type
        dtype = dtype or support.dtype_name(tensor.elem_type, f"an output of the body of {node}")
        shape = [x.dim_value if x.HasField("dim_value") else None for x in tensor.shape.dim]
        dtypes.append(dtype)
        guesses.append((None, *shape))
        stacks.append((dtype, [size or 0 for size in guesses[-1]]))
    described = zip(item.proto.output, dtypes, guesses, strict=True)
    results = [Operand(name, dtype, guess, None, fed_by) for name, dtype, guess in described]
    names = list(item.proto.output)
    return Loop(item.proto.name, subgraph, made, trips, condition, carried, names, stacks), results
