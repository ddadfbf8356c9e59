"""The graph executor runs a plan on its devices, for inputs and results that may lie on any.

The kernels that a device has in a row are started together, which on a CPU is one native call.
Devices that can work at once each have a thread.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvmsched.runtime.devices import arrays, cpu
from tvmsched.runtime.devices.arrays import Array, Tensor
from tvmsched.runtime.devices.machine import Machine
from tvmsched.runtime.execution.binding import Binding, Invocation, Span, Turns
from tvmsched.runtime.execution.context import DeviceContext, check_sizes, host_program
from tvmsched.runtime.execution.holdings import Blame, Held, Holdings
from tvmsched.runtime.execution.workspace import Demand, Fitting, RoutedPlan, Workspaces
from tvmsched.runtime.formats.archive import Blob
from tvmsched.runtime.host.memory import address
from tvmsched.runtime.plan import HOST, Plan, Result, Step, is_cpu, routing
from tvmsched.runtime.plan.routing import Locations
from tvmsched.runtime.plan.sizing import DRAW, ENTROPY, Values

SMALL_NANOSECONDS = 20_000
"""A call that takes one core less than this is not worth waking helpers for."""
WORK_PER_NANOSECOND = 60, 8, 20
"""One core does about this much of each of the first three kinds of `Work`."""
_ON_HOST = frozenset([np.ndarray])


class Resources:
    """All the executors of one model share its weights, memory and count of random draws."""

    def __init__(
        self, machine: Machine, weights: Mapping[str, Blob], budgets: Mapping[str, int]
    ) -> None:
        self.machine, self.weights = machine, weights
        self.holdings = {name: Holdings(name, budgets.get(name)) for name in machine.devices}
        self.workspaces = Workspaces(has_budget=bool(budgets))
        self.draws = itertools.count(1)

    def allocate(self, device: str, size: int, what: str) -> Held:
        """Return memory that counts against the device's budget. Idle arenas make way for it."""
        holdings, stream = self.holdings[device], self.machine.stream(device)
        if holdings.budget is not None and holdings.held + size > holdings.budget:
            self.workspaces.clear()
        return holdings.allocate(stream, size, what)

    def reconnect(self, devices: Sequence[str]) -> bool:
        """Start afresh on those that answer again, and return whether any does.

        If so, no earlier executor may be used.
        """
        if not (back := [name for name in devices if self.machine.reconnect(name)]):
            return False
        self.holdings = self.holdings | {x: Holdings(x, self.holdings[x].budget) for x in back}
        # Calls in flight will return their workspaces, with the lost arenas, to the old set.
        self.workspaces.clear()
        self.workspaces = Workspaces(has_budget=any(x.budget for x in self.holdings.values()))
        return True


class Executor:
    """An executor serves all the sizes that its plan does, and any number of threads at once.

    The failures of a GPU or a remote device, here or in a run, raise FaultError.
    """

    def __init__(self, plan: Plan, values: Values, resources: Resources) -> None:
        """The `values` are those of a first call, to refuse its sizes before anything is loaded."""
        self.plan, self.resources, machine = plan, resources, resources.machine
        # The others go before the CPUs, since they may refuse.
        names = sorted({HOST, *(x.device for x in plan.steps)}, key=lambda x: (is_cpu(x), x))
        self._largest = {x: machine.limits(x).largest_buffer for x in names if not is_cpu(x)}
        self._sizes = {buffer.size for buffer in plan.buffers}
        self.check_sizes(values)
        host = host_program(plan, resources.holdings[HOST])
        self.contexts = {
            name: DeviceContext(plan, machine, resources.holdings[name], host, resources.weights)
            for name in names
        }
        self.on_host: Locations = (HOST,) * (len(plan.inputs) + len(plan.results))
        self._routed: dict[Locations, RoutedPlan] = {}
        runs_here = any(is_cpu(step.device) and step.launches for step in plan.steps)
        self._unoptimised = host.handle if plan.optimiser and runs_here else None
        self._calls = itertools.count(1)

    def count_call(self) -> None:
        """Wait for optimised code once it is due, though new sizes keep bringing new tables."""
        if (program := self._unoptimised) and next(self._calls) > cpu.UNOPTIMISED_RUNS:
            program.optimise(waits=True)
            self._unoptimised = None

    def check_sizes(self, values: Values) -> None:
        for device, most in self._largest.items():
            if max(map(values, self._sizes)) > most:
                check_sizes(self.plan, values, device, most)

    def routed(self, locations: Locations) -> RoutedPlan:
        if (found := self._routed.get(locations)) is None:
            plan, processors = (
                routing.routed(self.plan, locations),
                self.resources.machine.processor,
            )
            found = self._routed[locations] = RoutedPlan(plan, self.contexts, processors)
        return found

    def locate(self, tensor: Tensor | None) -> str | None:
        """Return the device whose kernels can use a tensor where it lies, or else the host."""
        if not isinstance(tensor, Array):
            return None if tensor is None else HOST
        context = self.contexts.get(name := str(tensor.device))
        return name if context and context.stream is tensor._stream else HOST


class Specialisation:
    """A specialisation is an executor with the sizes of one kind of call worked out."""

    def __init__(self, executor: Executor, values: Values) -> None:
        executor.check_sizes(values)
        self.executor, self.values, plan = executor, values, executor.plan
        self._workspaces, names = executor.resources.workspaces, plan.sizing.table
        sized = [
            Result(x.name, x.dtype, tuple(map(values, x.shape)), x.device, x.replaces, x.extends)
            for x in plan.results
        ]
        self.results = sized[: len(sized) - len(plan.checks)]
        self._checks = [check.at(values) for check in plan.checks]
        self._extending = [
            (i, plan.inputs.index(x.replaces)) for i, x in enumerate(sized) if x.extends
        ]
        self.table = np.array(list(map(values, names)), np.int64)
        self._random = [(name, names.index(name)) for name in (ENTROPY, DRAW) if name in names]
        self._demands: dict[Locations, Demand] = {}
        self.is_small = _is_small(plan, values)

    def _demand(self, locations: Locations) -> Demand:
        if (demand := self._demands.get(locations)) is None:
            routed = self.executor.routed(locations)
            sizes = {size: self.values(size) for size in routed.needs}
            demand = self._demands[locations] = Demand(routed, sizes)
            steps, contexts = routed.plan.steps, routed.contexts
            bursts = {name: context.stream.burst for name, context in contexts.items()}
            if min(bursts.values()) < math.inf:
                efforts = [_nanoseconds(x, self.values) / bursts[x.device] for x in steps]
                demand.is_long = sum(efforts) > 1 and sum(map(bool, efforts)) > 1
                demand.efforts = efforts if demand.is_long or any(x.marker for x in steps) else ()
        return demand

    def reserve(self) -> None:
        """Allocate and bind what a call needs, so that a device with no room shows before one."""
        workspace, fitting = self._workspaces.take(
            demand := self._demand(routing.resident(self.executor.plan))
        )
        try:
            _bound(demand.routed, fitting, stepwise=demand.is_long)
        finally:
            self._workspaces.idle.append(workspace)

    def run(
        self,
        inputs: Sequence[Tensor],
        results: Sequence[Tensor | None],
        spans: list[Span] | None = None,
        turns: Turns | None = None,
    ) -> Locations:
        """Fill the results, but those that are None, and return where the plan found its arrays.

        The tensors have the right shapes and types, and one that extends an input lies where it is
        computed. Given `spans`, each device runs a step at a time and adds its times. Given
        `turns`, the calling thread drives every device itself.
        """
        checked = [np.empty((), np.int64) for _ in self._checks] if self._checks else []
        tensors, locations = [*inputs, *results, *checked], self.executor.on_host
        table = self.table.copy() if self._random else self.table
        for name, slot in self._random:
            table[slot] = (
                next(self.executor.resources.draws) if name == DRAW else secrets.randbits(62) + 1
            )
        for result, source in self._extending:
            if results[result] is not inputs[source]:
                _begin_with(results[result], inputs[source])
        if _ON_HOST.issuperset(map(type, tensors)):
            if self.is_small and spans is None and turns is None:
                self.run_inline(list(map(address, (table, *tensors))))  # type: ignore[arg-type]
            else:
                self.start(locations, Invocation([*tensors, table], self.values, spans, turns))
        else:
            locations = self._run_anywhere(tensors, table, spans, turns)
        for position, check in enumerate(self._checks):
            check.verify(int(checked[position]))
        return locations

    def _run_anywhere(
        self,
        tensors: Sequence[Any],
        table: np.ndarray,
        spans: list[Span] | None,
        turns: Turns | None,
    ) -> Locations:
        """Run on tensors of any device. Those on one that the plan doesn't use go by the host."""
        locations, count = tuple(map(self.executor.locate, tensors)), len(self.executor.plan.inputs)
        memory, staged = [], []
        for position, (tensor, location) in enumerate(zip(tensors, locations, strict=True)):
            if not isinstance(tensor, Array) or location != HOST:
                memory.append(tensor._memory if isinstance(tensor, Array) else tensor)
            elif position < count:
                memory.append(tensor.numpy())
            else:
                memory.append(np.empty(tensor.shape, tensor.dtype))
                staged.append((tensor, memory[-1]))
        # Waiting shows a device's failure now, while the call can still be run again elsewhere.
        used = [name for name in self.executor.contexts if name != HOST and name in locations]
        self.start(locations, Invocation([*memory, table], self.values, spans, turns), used)
        for target, source in staged:
            arrays.copy(target, source)
        return locations

    def start(self, locations: Locations, call: Invocation, awaited: Sequence[str] = ()) -> None:
        """Start the plan on arrays at these locations, and wait for the `awaited` devices."""
        self.executor.count_call()
        workspace, fitting = self._workspaces.take(demand := self._demand(locations))
        try:
            binding = _bound(
                demand.routed, fitting, stepwise=demand.is_long or call.spans is not None
            )
            call.efforts = demand.efforts
            binding.run(call)
            if awaited:
                binding.finish(awaited)
        finally:
            self._workspaces.idle.append(workspace)

    @functools.cached_property
    def _on_host(self) -> Demand:
        return self._demand(self.executor.on_host)

    def run_inline(self, addresses: Sequence[int]) -> None:
        """Run a small plan with no helpers, given the addresses of its table and of its arrays."""
        workspace, fitting = self._workspaces.take(self._on_host)
        try:
            if fitting.inline is None:
                (table,) = _bound(self._on_host.routed, fitting, stepwise=False).recordings.values()
                fitting.inline = table.alone(len(addresses))
            fitting.inline(addresses)
        finally:
            self._workspaces.idle.append(workspace)


def _bound(routed: RoutedPlan, fitting: Fitting, *, stepwise: bool) -> Binding:
    if stepwise not in fitting.bindings:
        runs = routed.runs(stepwise)
        fitting.bindings[stepwise] = Binding(routed.plan, runs, routed.contexts, fitting.places)
    return fitting.bindings[stepwise]


def _begin_with(result: Any, source: Tensor) -> None:
    """Copy state to the start of the result that extends it, unless they share their memory."""
    if arrays.place_of(result)[0] is not arrays.place_of(source)[0]:
        source = arrays.to_numpy(source)  # if that fails, it is no fault of the result's device
    with Blame(arrays.device_of(result), "run"):
        arrays.copy(result, source)


def _nanoseconds(step: Step, values: Values) -> float:
    """Return roughly how long one core would take over a step."""
    return sum(map(operator.truediv, map(values, step.work), WORK_PER_NANOSECOND))


def _is_small(plan: Plan, values: Values) -> bool:
    """Return whether one CPU does it all, in less time than waking its helpers would save."""
    nanoseconds = 0.0
    for step in plan.steps:
        nanoseconds += _nanoseconds(step, values)
        is_plain = is_cpu(step.device) and step.device == plan.steps[0].device and step.launches
        if nanoseconds > SMALL_NANOSECONDS or not is_plain:
            return False
    return bool(plan.steps)
