"""The graph executor: runs a plan on its devices, over memory planned ahead.

The kernels that a CPU has in a row are one native call. Devices that can work at once each have
a thread.
"""

from __future__ import annotations

import functools
import queue
import secrets
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tvmsched.errors import DeviceError
from tvmsched.runtime.devices.machine import Machine
from tvmsched.runtime.execution.context import CpuLane, Holdings, Layout, QueueLane
from tvmsched.runtime.execution.workspace import Span, Turns, Workspace
from tvmsched.runtime.formats.archive import Blob
from tvmsched.runtime.host.launcher import Code
from tvmsched.runtime.host.memory import OverBudgetError, address
from tvmsched.runtime.plan import HOST, Plan, is_cpu
from tvmsched.runtime.plan.sizing import DRAW, ENTROPY, Values

_MOST_SPARE_BYTES = 256 << 20
_SMALL_NANOSECONDS = 20_000


class Executor:
    """Safe to call from several threads: each call in flight has arenas of its own.

    The failures of a GPU or a remote device, here or in a run, raise FaultError.
    """

    def __init__(
        self,
        plan: Plan,
        values: Values,
        weights: Mapping[str, Blob],
        machine: Machine,
        holdings: Mapping[str, Holdings],
        outgrown: Executor | None = None,
    ) -> None:
        """One that takes over from an `outgrown` one leaves room to grow further."""
        self.plan, self._machine = plan, machine
        names = {HOST, *(step.device for step in plan.steps)}
        # A copy between devices, and a GPU's recorded launches, have their sizes built in.
        self.is_elastic = names == {HOST}
        needs = [b.size for b in plan.buffers if b.kind == "temporary"]
        needs += [launch.scratch for step in plan.steps for launch in step.launches]
        self._room = {name: values[name] for name in needs if isinstance(name, str)}
        for name, before in outgrown._room.items() if outgrown else ():
            size = self._room[name]
            self._room[name] = max(size + min(size, _MOST_SPARE_BYTES), before)
        self._sized = plan.at(lambda size: self._room.get(size) or values(size))

        pool, key = holdings[HOST].pool, " ".join(("code", *plan.objects)).encode()
        code = pool[key] = pool.get(key) or Code(plan.objects, plan.runner)
        layout = Layout(self._sized, machine)
        # The others go before the CPUs, since they may refuse.
        self._lanes = {
            name: (CpuLane if is_cpu(name) else QueueLane)(
                name, layout, code, weights, holdings[name]
            )
            for name in sorted(names, key=lambda name: (is_cpu(name), name))
        }
        self._code, self._idle = code, queue.SimpleQueue[Workspace]()
        self._idle.put(Workspace(self._sized, self._lanes, machine.processor))

    def holds(self, values: Values) -> bool:
        return self.is_elastic and all(values[name] <= size for name, size in self._room.items())

    def run(
        self, arrays: Sequence[np.ndarray], spans: list[Span] | None, turns: Turns | None
    ) -> None:
        workspace = self._take()
        try:
            workspace.run(arrays, spans, turns)
        finally:
            self._idle.put(workspace)

    def run_alone(self, addresses: Sequence[int]) -> None:
        workspace = self._take()
        try:
            workspace.alone(addresses)
        finally:
            self._idle.put(workspace)

    def _take(self) -> Workspace:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            pass
        try:
            return Workspace(self._sized, self._lanes, self._machine.processor)
        except OverBudgetError:
            pass
        return self._idle.get()  # the budgets allow no more calls at once


class Specialisation:
    """An executor, and the sizes of one kind of call."""

    def __init__(self, executor: Executor, values: Values, draws: Iterator[int]) -> None:
        self.executor, self._values, self._draws = executor, values, draws
        plan, names = executor.plan, executor.plan.sizing.table
        self.results = [(tuple(map(values, x.shape)), np.dtype(x.dtype)) for x in plan.results]
        self._checks = [check.at(values) for check in plan.checks]
        self.tables = [np.array(list(map(values, names)), np.int64)] if names else []
        self._random = {name: names.index(name) for name in (ENTROPY, DRAW) if name in names}
        self.is_small = _is_small(plan, values)

    @functools.cached_property
    def plan(self) -> Plan:
        return self.executor.plan.at(self._values)

    def run(
        self,
        inputs: Sequence[np.ndarray],
        spans: list[Span] | None = None,
        turns: Turns | None = None,
    ) -> list[np.ndarray]:
        """`inputs` are contiguous and of the right shapes and types; they are only read.

        Given `spans`, each device runs a step at a time and adds its times. Given `turns`, the
        calling thread drives every device itself.
        """
        try:
            results = [np.empty(shape, dtype) for shape, dtype in self.results]
        except (MemoryError, ValueError) as error:
            raise DeviceError(f"cpu:0 has no room for the outputs: {error}") from None
        tables = [self.tables[0].copy()] if self._random else self.tables
        for name, slot in self._random.items():
            tables[0][slot] = next(self._draws) if name == DRAW else secrets.randbits(62) + 1
        if self.is_small and spans is None and turns is None:
            self.executor.run_alone(list(map(address, (*inputs, *results, *tables))))
        else:
            self.executor.run([*inputs, *results, *tables], spans, turns)
        count = len(results) - len(self._checks)
        for check, result in zip(self._checks, results[count:], strict=True):
            check.verify(int(result))
        return results[:count]


def _is_small(plan: Plan, values: Values) -> bool:
    """Whether one CPU does it all, in less time than it would save by waking its helpers."""
    nanoseconds = 0.0
    for step in plan.steps:
        products, others, moved = map(values, step.work)
        nanoseconds += products / 60 + others / 8 + moved / 20
        is_plain = is_cpu(step.device) and step.device == plan.steps[0].device and not step.copy
        if nanoseconds > _SMALL_NANOSECONDS or not is_plain:
            return False
    return bool(plan.steps)
