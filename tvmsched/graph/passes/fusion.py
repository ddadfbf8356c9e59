"""This module groups operators into kernels.

A contraction takes the element-wise operators after it: bias, residual, activation. The rest join
the kernel of their only reader, which gathers a layer norm or a GELU written out in parts. A view
is copied into every kernel that reads it, so a reshape or transpose is no kernel at all. Some runs
of kernels are then joined, as `chains` says. Operators on different devices are never fused.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tvm import te

from topi_ext import sizes, tensors, transform
from tvmsched.graph.operators import CONTRACTING, Dataflow, Kind, Operator, Value
from tvmsched.graph.passes import chains
from tvmsched.graph.work import work_of
from tvmsched.runtime.plan import Origin, Work

# Bounds the depth of a kernel's expression.
_MOST_OPERATORS = 32

AtOnce = Callable[[Operator, Operator], bool]


@dataclass(eq=False)
class Kernel:
    """A kernel has operators in the order to compute them. Only the last's results leave it."""

    operators: list[Operator]
    anchor: Operator
    """The kernel grew from this operator."""
    row_major: bool = False
    """If so, a reader depends on that layout."""

    @property
    def results(self) -> Sequence[Value]:
        return self.operators[-1].results

    @property
    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(origin for x in self.operators for origin in x.origins))

    @property
    def operands(self) -> list[Value]:
        made = {value for operator in self.operators for value in operator.results}
        read = (value for operator in self.operators for value in operator.operands)
        return [x for x in dict.fromkeys(read) if x not in made and not x.is_immediate]

    @property
    def work(self) -> Work:
        kept = self.anchor.extends.nbytes if self.anchor.extends else 0
        written = sum(value.nbytes for value in self.results) - kept
        written = self.anchor.operands[0].nbytes if self.anchor.start else written
        return work_of(self.operators, self.operands, written)

    def define(self) -> tuple[dict[Value, te.Tensor], list[te.Tensor]]:
        """Return the inputs and the outputs of the kernel as one tensor expression."""
        known: dict[Value, te.Tensor] = {}
        inputs = {}
        for operator in self.operators:
            for value in operator.operands:
                if value in known:
                    continue
                known[value] = value.tensor()
                if not value.is_immediate:
                    inputs[value] = known[value]
            results = operator.define([known[value] for value in operator.operands])
            known.update(zip(operator.results, results, strict=True))
        # An operator may hand back its input, which still has to be copied.
        given = set(map(tensors.key, inputs.values()))
        return inputs, [
            transform.elementwise(lambda x: x, out) if tensors.key(out) in given else out
            for out in (known[value] for value in self.results)
        ]


def fuse(flow: Dataflow, devices: Mapping[Operator, object], at_once: AtOnce) -> list[Kernel]:
    """Return the kernels that the results need, in an order to run them.

    An operator that `devices` leaves out works on constants, and suits any device. Where
    branches that run `at_once` join, the join is kept out of both, or one would wait for the other.
    """
    return _Fuser(flow, devices, at_once).kernels()


class _Fuser:
    def __init__(self, flow: Dataflow, devices: Mapping[Operator, object], at_once: AtOnce) -> None:
        self._devices, self._at_once = devices, at_once
        self._makers = {value: x for x in flow.operators if x in devices for value in x.results}
        self._joins: set[Operator] = set()
        self._outputs = set(flow.results)
        self._readers: dict[Value, list[Operator]] = defaultdict(list)
        self._operators: list[Operator] = []
        for operator in reversed(flow.operators):
            if any(x in self._outputs or x in self._readers for x in operator.results):
                self._operators.append(operator)
                for value in dict.fromkeys(operator.operands):
                    self._readers[value].append(operator)
        self._operators.reverse()
        self._position = {operator: i for i, operator in enumerate(self._operators)}
        self._homes: dict[Operator, list[Kernel]] = {}

    def kernels(self) -> list[Kernel]:
        kernels = []
        for operator in self._operators:
            if operator.kind in (Kind.CONTRACTION, Kind.PACKED):
                members = self._with_epilogue(operator)
                kernels.append(Kernel(members, operator))
                self._homes |= dict.fromkeys(members, kernels[-1:])
        for operator in reversed(self._operators):
            if operator in self._homes:
                continue
            homes = self._hosts(operator)
            if not homes:
                kernels += (homes := [Kernel([], operator)])
            for kernel in homes:
                kernel.operators.append(operator)
            self._homes[operator] = homes
        for kernel in kernels:
            kernel.operators.sort(key=self._position.__getitem__)
        kernels.sort(key=lambda kernel: self._position[kernel.operators[-1]])
        kernels = self._chained(kernels)
        for kernel in kernels:
            kernel.row_major = any(
                value in self._outputs or any(x.kind.is_rigid for x in self._readers[value])
                for value in kernel.results
            )
        return kernels

    def _chained(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        """Join the kernels of each run that the CPU can take a few rows at a time."""
        absorbed: set[Kernel] = set()
        joined: set[Kernel] = set()
        for first in kernels:
            run = [first]
            while len(run) < 3 and (reader := self._only_reader(run[-1])):
                run.append(reader)
            run = run[: chains.length([kernel.operators for kernel in run])]
            if len(run) > 1 and joined.isdisjoint(run):
                joined.update(run)
                absorbed.update(run[:-1])
                members = {operator for kernel in run for operator in kernel.operators}
                run[-1].operators = sorted(members, key=self._position.__getitem__)
        return [kernel for kernel in kernels if kernel not in absorbed]

    def _only_reader(self, kernel: Kernel) -> Kernel | None:
        if not self._outputs.isdisjoint(kernel.results) or kernel.results[0].constant:
            return None
        readers = (x for value in kernel.results for x in self._readers[value])
        home, *others = {home for x in readers for home in self._homes[x]}
        return home if self._agrees(kernel.anchor, home.anchor) and not others else None

    def _agrees(self, operator: Operator, anchor: Operator) -> bool:
        return self._devices.get(operator) in (None, self._devices.get(anchor))

    def _with_epilogue(self, contraction: Operator) -> list[Operator]:
        """Return the longest run of operators from a contraction that has one way out."""
        (first,) = contraction.results
        members, best = [contraction], 1
        waiting: list[int] = []
        while len(members) < _MOST_OPERATORS and members[-1].results[0] not in self._outputs:
            for reader in self._readers[members[-1].results[0]]:
                if self._position[reader] not in waiting:
                    heapq.heappush(waiting, self._position[reader])
            operator = self._operators[heapq.heappop(waiting)]
            result = operator.results[0]
            if operator in self._homes or operator.kind not in (Kind.MAP, Kind.VIEW):
                break
            if operator.kind is Kind.VIEW and contraction.kind is Kind.PACKED:
                break
            if not sizes.same(result.size, first.size) or result.constant != first.constant:
                break
            others = (self._makers[x] for x in operator.operands if x in self._makers)
            later = (x for x in others if self._position[x] > self._position[contraction])
            if any(x not in members and self._at_once(contraction, x) for x in later):
                self._joins.add(operator)
            if operator in self._joins or not self._agrees(operator, contraction):
                break
            members.append(operator)
            # Attention writes its heads where the next matmul reads them best.
            may_end = (
                operator.kind is Kind.MAP
                or result in self._outputs
                or chains.is_of_data(contraction)
            )
            if may_end and not waiting:
                best = len(members)
        return members[:best]

    def _hosts(self, operator: Operator) -> list[Kernel]:
        """Return the kernels of an operator's readers, if it can join them all."""
        result = operator.results[0]
        if operator.kind in (Kind.OPAQUE, Kind.PRIMITIVE, Kind.WHOLE) or result in self._outputs:
            return []
        if any(x.kind.is_rigid or x.start is result for x in self._readers[result]):
            return []
        hosts = list(dict.fromkeys(k for x in self._readers[result] for k in self._homes[x]))
        if any(len(kernel.operators) >= 2 * _MOST_OPERATORS for kernel in hosts):
            return []
        if not all(self._agrees(operator, kernel.anchor) for kernel in hosts):
            return []
        if operator.kind is Kind.VIEW:
            return hosts
        host, *others = hosts
        # A contraction reads its operands many times over, so it takes only what moves data.
        suits = host.anchor.kind not in CONTRACTING or operator.kind is Kind.PATCHWORK
        has_room = len(host.operators) < _MOST_OPERATORS
        same_time = result.constant == host.anchor.results[0].constant
        return hosts if suits and has_room and same_time and not others else []
