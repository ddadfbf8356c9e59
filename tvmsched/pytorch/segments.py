"""This module cuts an FX graph into compiled segments, and the operators that PyTorch keeps."""

from __future__ import annotations

import functools
import operator
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from tvmsched.errors import BadIndexError, Error
from tvmsched.frontends.pytorch import complexes, graphs
from tvmsched.frontends.pytorch.graphs import is_free, value_of
from tvmsched.model import Model, foreign
from tvmsched.pytorch import strides, threads, weights
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import OUT_OF_RANGE

Compile = Callable[[Source, str, int], Model]
# A weight that changes more often than this is packed in each call, as any input is.
_MOST_CHANGES = 1
# Past either of these, new sets of weights share one model that packs none.
_MOST_INSTANCES, _MOST_FREED = 64, 3
_BAD_INDEX = re.compile(OUT_OF_RANGE.format(value=r"-?\d+", size=".+"))
_ON_CPU = torch.empty(0, device="cpu")


class _Ready(NamedTuple):
    model: Model
    watch: weights.Watch
    """This watches the weights that are packed in the model."""
    threads: int


@dataclass
class _Instance:
    """An instance holds a segment's model for one set of weights, until one of them is freed."""

    packable: Sequence[int]
    owners: Sequence[weakref.ref[Any]]
    changes: Counter[int] = field(default_factory=Counter)
    ready: _Ready | None = None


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
        self._is_complex = any(complexes.is_complex(value_of(x)) for x in (*tensors, *outputs))
        self._packable: list[int] | None = None
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._freed, self._lock = 0, threading.Lock()
        self.model: Model | None = None
        """This is the model of the latest call."""

    def _is_packable(self, node: Node, value: Any) -> bool:
        return (
            node in self._cut.weights
            and all(isinstance(size, int) for size in value_of(node).shape)
            and weights.can_watch(value)
            and not value.is_complex()
            and not (
                self._cut.is_on_host()
                and weights.is_quicker_in_place(node, is_frozen=self._cut.is_frozen)
            )
        )

    def _instance(self, given: Sequence[Any]) -> _Instance:
        """Return the instance for these weights. PyTorch gives all modules of a class one graph."""
        if self._packable is None:
            pairs = enumerate(zip(self.inputs, given, strict=True))
            self._packable = [i for i, pair in pairs if self._is_packable(*pair)]
        key = tuple([given[i].data_ptr() for i in self._packable])
        if (found := self._instances.get(key)) is not None:
            return found
        if len(self._instances) >= _MOST_INSTANCES or self._freed >= _MOST_FREED:
            return self._instances.setdefault((), _Instance([], []))

        def forget(_: Any) -> None:
            self._freed += self._instances.pop(key, None) is not None

        owners = [weakref.ref(given[i].untyped_storage(), forget) for i in self._packable]
        return self._instances.setdefault(key, _Instance(self._packable, owners))

    def _compile(self, instance: _Instance, given: Sequence[Any], threads: int) -> _Ready:
        steady = (i for i in instance.packable if instance.changes[i] <= _MOST_CHANGES)
        packed = {i: given[i] for i in steady if weights.can_watch(given[i])}
        watch = weights.Watch(packed, threads, is_frozen=self._cut.is_frozen)
        translation = graphs.Translation(self._cut.paths)
        for position, node in enumerate(self.inputs):
            if position in packed:
                translation.hold(node, packed[position].detach().clone().numpy(force=True))
            else:
                translation.take(node)
        for node, (tensor, axis) in self._measured.items():
            translation.measure(node, tensor, axis)
        for node in self._nodes:
            translation.write(node)
        source = translation.source("the PyTorch graph", self._outputs)
        model = self._cut.compile(source, foreign.device_of(self._on_gpu), threads)
        return _Ready(model, watch, threads)

    def _ready(self, given: Sequence[Any]) -> _Ready:
        instance, count = self._instance(given), threads.count()
        ready = instance.ready
        changed = ready.watch.changed(given) if ready else []
        if ready is None or changed or ready.threads != count:
            with self._lock:
                instance.changes.update(changed)
                if changed or instance.ready is None or instance.ready.threads != count:
                    instance.ready = self._compile(instance, given, count)
                ready = instance.ready
        return ready

    def __call__(self, *given: Any) -> list[Any]:
        try:
            model, watch, _ = self._ready(given)
            self.model, inputs = model, [x for i, x in enumerate(given) if i not in watch.marks]
            inputs = list(map(complexes.as_real, inputs)) if self._is_complex else inputs
            results = foreign.run(model, inputs, _ON_CPU if self._on_gpu is None else self._on_gpu)
        except Error as error:
            # An index that is a constant is checked as the model is compiled.
            if _BAD_INDEX.search(str(error)) and not isinstance(error, IndexError):
                raise BadIndexError(str(error)) from None
            raise
        likes = list(map(value_of, self._outputs))
        results = list(map(complexes.restored, results, likes)) if self._is_complex else results
        return list(map(strides.as_traced, results, likes))


def _only_raises(node: Node) -> bool:
    """Return whether a node only turns the status of a factorisation into PyTorch's error."""
    return node.args[1:2] == (torch.ops.aten._linalg_check_errors.default,)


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
        is_frozen: bool,
    ) -> None:
        self.is_frozen = is_frozen
        self.paths, self.compile, self.is_on_host = paths, compile, is_on_host
        nodes = [x for x in module.graph.nodes if "_assert_tensor_metadata" not in str(x.target)]
        self.weights = {nodes[i] for i in static if torch.is_tensor(value_of(nodes[i]))}
        self.weights |= {x for x in nodes if x.op == "get_attr"}
        self.left: list[str] = []
        self.segments: list[Segment] = []
        self._ours: set[Node] = set()
        self._positions = {node: i for i, node in enumerate(nodes)}
        runs: list[list[Node]] = [[]]
        refusal = functools.partial(graphs.refusal, is_on_host=is_on_host())
        homes: dict[Node, list[Node]] = {}
        for node in (x for x in nodes if x.op == "call_function"):
            is_field = node.target is operator.getitem
            if node.args[0] in self._ours if is_field else refusal(node) is None:
                self._ours.add(node)
                if not is_free(node):
                    homes[node] = homes[node.args[0]] if is_field else runs[-1]
                    homes[node].append(node)
            elif not is_field and any(
                map(torch.is_tensor, torch.utils._pytree.tree_leaves(value_of(node)))
            ):
                self.left += [] if is_free(node) or _only_raises(node) else [str(node.target)]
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
