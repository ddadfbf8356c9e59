"""This module cuts an FX graph into compiled segments, and the operators that PyTorch keeps."""

from __future__ import annotations

import operator
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tvmsched.frontends.pytorch import calls, graphs
from tvmsched.frontends.pytorch.graphs import is_free, value_of
from tvmsched.model import Model, foreign
from tvmsched.pytorch import weights
from tvmsched.runtime.formats.saved import Source

Compile = Callable[[Source, str], Model]
# A weight that changes more often than this is packed in each call, as any input is.
_MOST_CHANGES = 1
_ON_CPU = torch.empty(0, device="cpu")


class Segment:
    """A segment is a run of nodes, as a function from what they read to what others need."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node], cut: Cut) -> None:
        self.__name__, self._cut = "segment", cut
        self._nodes, self._outputs = nodes, outputs
        read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes)
        inside, self._measured = set(nodes), dict[Node, tuple[Node, int]]()
        tensors = [x for x in read if x not in inside and torch.is_tensor(value_of(x))]
        axes = {str(n): (x, i) for x in tensors for i, n in enumerate(value_of(x).shape)}
        numbers = [x for x in read if x not in inside and x not in tensors]
        self._measured = {x: axes[str(value_of(x))] for x in numbers if str(value_of(x)) in axes}
        self.inputs = [*tensors, *(x for x in numbers if x not in self._measured)]
        values = (value_of(x) for x in (*tensors, *outputs))
        self._on_gpu = next((x for x in values if torch.is_tensor(x) and x.is_cuda), None)
        """The segment's results are made where this tensor is, or else on the CPU."""
        self._changes = Counter[int]()
        self._ready: tuple[Model, dict[int, weights.Watch]] | None = None
        self._lock = threading.Lock()

    @property
    def model(self) -> Model | None:
        return self._ready and self._ready[0]

    def _is_packed(self, position: int, value: Any) -> bool:
        node = self.inputs[position]
        return (
            node in self._cut.weights
            and self._changes[position] <= _MOST_CHANGES
            and all(isinstance(size, int) for size in value_of(node).shape)
            and weights.can_watch(value)
            and not (self._cut.is_on_host() and weights.is_quicker_in_place(node))
        )

    def _compile(self, given: Sequence[Any]) -> tuple[Model, dict[int, weights.Watch]]:
        translation, watches = graphs.Translation(self._cut.paths), {}
        for position, (node, value) in enumerate(zip(self.inputs, given, strict=True)):
            if self._is_packed(position, value):
                watches[position] = weights.Watch(value)
                translation.hold(node, value.detach().clone().numpy(force=True))
            else:
                translation.take(node)
        for node, (tensor, axis) in self._measured.items():
            translation.measure(node, tensor, axis)
        for node in self._nodes:
            translation.write(node)
        source = translation.source("the PyTorch graph", self._outputs)
        return self._cut.compile(source, foreign.device_of(self._on_gpu)), watches

    def __call__(self, *given: Any) -> list[Any]:
        ready = self._ready
        changed = (
            [i for i, watch in ready[1].items() if not watch.is_same(given[i])] if ready else []
        )
        if ready is None or changed:
            with self._lock:
                self._changes.update(changed)
                if changed or self._ready is None:
                    self._ready = self._compile(given)
                ready = self._ready
        model, packed = ready
        inputs = [x for i, x in enumerate(given) if i not in packed]
        results = foreign.run(model, inputs, _ON_CPU if self._on_gpu is None else self._on_gpu)
        return list(map(_laid_out, results, map(value_of, self._outputs)))


def _laid_out(result: Any, like: Any) -> Any:
    """Return a result with the device and strides that it was traced with, as views assume."""
    strides = list(map(calls.example, like.stride()))
    order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    if result.device == like.device and result.permute(order).is_contiguous():
        return result
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=like.device).copy_(
        result
    )


class Cut:
    """A cut is a graph in segments.

    A view or a size is written into each segment that reads it, and kept for PyTorch's nodes.
    """

    def __init__(
        self,
        module: GraphModule,
        static: Collection[int],
        paths: Mapping[int, str],
        compile: Compile,
        is_on_host: Callable[[], bool],
    ) -> None:
        self.paths, self.compile, self.is_on_host = paths, compile, is_on_host
        nodes = [x for x in module.graph.nodes if "_assert_tensor_metadata" not in str(x.target)]
        self.weights = {nodes[i] for i in static if torch.is_tensor(value_of(nodes[i]))}
        self.weights |= {x for x in nodes if x.op == "get_attr"}
        self.left: list[str] = []
        self.segments: list[Segment] = []
        self._ours: set[Node] = set()
        self._positions = {node: i for i, node in enumerate(nodes)}
        runs: list[list[Node]] = [[]]
        homes: dict[Node, list[Node]] = {}
        for node in (x for x in nodes if x.op == "call_function"):
            is_field = node.target is operator.getitem
            if node.args[0] in self._ours if is_field else graphs.refusal(node) is None:
                self._ours.add(node)
                if not is_free(node):
                    homes[node] = homes[node.args[0]] if is_field else runs[-1]
                    homes[node].append(node)
            elif not is_field and any(
                map(torch.is_tensor, torch.utils._pytree.tree_leaves(value_of(node)))
            ):
                self.left += [] if is_free(node) else [str(node.target)]
                runs.append([])
            elif any(torch.is_tensor(value_of(x)) for x in node.all_input_nodes):
                runs.append([])  # it reads a number out
        self.run = self._rewritten(module, nodes, list(filter(None, runs))).forward

    def _with_free(self, roots: Iterable[Node]) -> list[Node]:
        """Return some nodes with the views and the sizes that they read."""
        found = set(waiting := list(roots))
        while waiting:
            fresh = {x for x in waiting.pop().all_input_nodes if is_free(x) and x in self._ours}
            waiting += fresh - found
            found |= fresh
        return sorted(found, key=self._positions.__getitem__)

    def _rewritten(
        self, module: GraphModule, nodes: Sequence[Node], runs: Sequence[Sequence[Node]]
    ) -> GraphModule:
        members = list(map(self._with_free, runs))
        owners = {node: i for i, run in enumerate(runs) for node in run}
        kept = self._with_free(x for x in nodes if x not in self._ours)
        readers = [(-1, kept), *enumerate(members)]
        needed = {
            x for i, run in readers for n in run for x in n.all_input_nodes if owners.get(x) != i
        }
        graph, values, remaining = Graph(), dict[Node, Node](), set(kept)

        def value(node: Node) -> Node:
            """Return a node's value in the new graph, making it when it is first needed."""
            if node not in values and node in owners:
                outputs = [x for x in runs[owners[node]] if x in needed]
                self.segments.append(segment := Segment(members[owners[node]], outputs, self))
                call = graph.call_function(segment, tuple(map(value, segment.inputs)))
                for i, output in enumerate(outputs):
                    values[output] = graph.call_function(operator.getitem, (call, i))
            elif node not in values:
                values[node] = graph.node_copy(node, value)
            return values[node]

        for node in nodes:
            if node in remaining or (node in needed and node in owners):
                value(node)
        return GraphModule(module, graph)
