"""One device's share of a plan: its code, its constants and the layout of its arena."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import Any

import numpy as np

from tvmsched.errors import DeviceError, reason
from tvmsched.runtime.devices.base import Wait
from tvmsched.runtime.devices.machine import Machine
from tvmsched.runtime.execution import constants
from tvmsched.runtime.formats.archive import Blob
from tvmsched.runtime.host import memory
from tvmsched.runtime.host.launcher import Code, Launcher, Place, scratch_of
from tvmsched.runtime.plan import (
    CONSTANT,
    HOST,
    Fault,
    FaultError,
    Launch,
    Plan,
    Step,
    is_cpu,
    timeline,
)

Start = Callable[[Sequence[int]], None]
"""Starts some steps, given the addresses of the call's inputs and results."""

# A CPU call's base addresses: zero, for constants; its arena; then its inputs, results and sizes.
_ABSOLUTE, _ARENA, _FIRST_ARRAY = range(3)
# The most that OpenCL drivers ask of a buffer within another. CUDA asks less.
_QUEUE_ALIGNMENT = 512


@dataclass(frozen=True)
class Holdings:
    """What a model keeps on one device, for all its plans."""

    account: memory.Account
    pool: constants.Pool = field(default_factory=weakref.WeakValueDictionary)


class Layout:
    """Where a plan's buffers lie on each device, and so how much memory it needs there."""

    def __init__(self, plan: Plan, machine: Machine) -> None:
        self.plan, self.machine = plan, machine
        self._uses = timeline.uses(plan, machine.processor)

    def launches(self, device: str) -> list[Sequence[Launch]]:
        return [step.launches if step.device == device else () for step in self.plan.steps]

    def constants(self, device: str) -> set[int]:
        read = (b for step in self.plan.steps if step.device == device for b in step.buffers)
        return {b for b in read if self.plan.buffers[b].kind in CONSTANT}

    def arena(self, device: str, block: int = 1 << 62) -> tuple[dict[int, int], int]:
        """The offsets of its temporaries, and their total."""
        every = enumerate(self.plan.buffers)
        sizes = {i: b.size for i, b in every if (b.kind, b.device) == ("temporary", device)}
        alignment = memory.ALIGNMENT if is_cpu(device) else _QUEUE_ALIGNMENT
        return memory.pack(self._uses, sizes, alignment, block)

    def footprint(self, device: str) -> int:
        """With one call in flight."""
        total = sum(memory.aligned(self.plan.buffers[b].size) for b in self.constants(device))
        if is_cpu(device):
            launches = [launch for each in self.launches(device) for launch in each]
            total += math.prod(scratch_of(launches, self.machine.threads(device)))
        return total + self.arena(device)[1]


@dataclass(frozen=True)
class Blame:
    """Within it, any failure is the device's: a driver can raise anything."""

    device: str
    cause: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, memory.OverBudgetError):
            is_worded = isinstance(error, DeviceError)
            why = str(error) if is_worded else f"{self.device} failed: {reason(error)}"
            raise FaultError(Fault(self.device, self.cause, why)) from None


def array_position(plan: Plan, number: int) -> int | None:
    """Where a buffer stands among a call's inputs, results and sizes, if it is one of them."""
    buffer = plan.buffers[number]
    if buffer.kind == "sizes":
        return len(plan.input_shapes) + len(plan.results)
    first = {"input": 0, "output": len(plan.input_shapes)}.get(buffer.kind)
    return None if first is None else first + buffer.source


class CpuLane:
    def __init__(
        self, name: str, layout: Layout, code: Code, weights: Mapping[str, Blob], held: Holdings
    ) -> None:
        plan, threads = layout.plan, layout.machine.threads(name)
        self._plan, self._account = plan, held.account
        self._constants = constants.prepare(
            plan, code, weights, layout.constants(name), held.pool, threads, held.account
        )
        self._offsets, self._scratch = layout.arena(name)
        places: dict[int, Place] = {b: (_ARENA, offset) for b, offset in self._offsets.items()}
        places |= {b: (_ABSOLUTE, memory.address(x)) for b, x in self._constants.items()}
        for number in range(len(plan.buffers)):
            if (position := array_position(plan, number)) is not None:
                places[number] = (_FIRST_ARRAY + position, 0)
        own = layout.launches(name)
        self._launcher = Launcher(code, [x for each in own for x in each], places, threads)
        self._rows = list(itertools.accumulate(map(len, own), initial=0))

    def new_arena(self) -> Any:
        return memory.allocate(self._scratch + self._launcher.scratch_bytes, self._account)

    def find(self, arena: Any, number: int) -> Any:
        if number in self._constants:
            return self._constants[number]
        return arena[self._offsets[number] :][: self._plan.buffers[number].size]

    def starter(self, arena: Any, steps: Sequence[int]) -> Start:
        base, run = memory.address(arena), self._launcher.run
        rows, scratch = range(self._rows[steps[0]], self._rows[steps[-1] + 1]), base + self._scratch
        return lambda arrays: run([0, base, *arrays], scratch, rows)

    def alone(self, arena: Any) -> Start:
        """What starts all its steps, and leaves the helpers asleep."""
        base, plan = memory.address(arena), self._plan
        count = len(plan.input_shapes) + len(plan.results) + bool(plan.sizing.table)
        return self._launcher.alone([0, base], count, base + self._scratch)

    def finish(self) -> None:
        pass


class QueueLane:
    """For a GPU or a remote device."""

    def __init__(
        self, name: str, layout: Layout, code: Code, weights: Mapping[str, Blob], held: Holdings
    ) -> None:
        self._plan, self._name, self._account = layout.plan, name, held.account
        self._running, self._allocating = Blame(name, "run"), Blame(name, "memory")
        with self._running:
            self.queue = layout.machine.devices[name]._open()
        self._block = self.queue.largest_buffer // _QUEUE_ALIGNMENT * _QUEUE_ALIGNMENT
        self._programs = self._load(held.pool)
        self._offsets, self._total = layout.arena(name, self._block)

        recipes, wanted = constants.recipes_of(self._plan), layout.constants(name)
        self._constants = {b: x for b in wanted if (x := held.pool.get(recipes[b])) is not None}
        missing, threads = wanted - self._constants.keys(), layout.machine.threads(HOST)
        for b, array in constants.prepare(self._plan, code, weights, missing, {}, threads).items():
            if (found := held.pool.get(recipes[b])) is None:
                with self._allocating:
                    found = self._allocate(array.nbytes)
                    if wait := self.queue.upload(found.handle, array):
                        wait()
            self._constants[b] = held.pool[recipes[b]] = found

    def _allocate(self, size: int) -> _Held:
        return self._account.take(size, lambda: _Held(self.queue.allocate(size)))

    def lend(self, size: int) -> Any:
        """Memory that the model doesn't keep."""
        with self._allocating:
            return self.queue.allocate(size)

    def _load(self, pool: constants.Pool) -> dict[str, _Held]:
        """The driver's code for each kernel. All that can't be had are reported together."""
        programs: dict[str, _Held] = {}
        failures: dict[str, str] = {}
        faults = []
        for step in (x for x in self._plan.steps if x.device == self._name and x.launches):
            size = max(self._plan.buffers[b].size for b in step.buffers)
            if size > self._block:
                why = f"{self._name} cannot hold {size:,} bytes: its limit is {self._block:,}"
                faults.append(self._fault(step, "memory", why))
                continue
            for symbol in (launch.symbol for launch in step.launches):
                try:
                    if symbol not in failures:
                        programs[symbol] = self._program(symbol, pool)
                except FaultError as error:
                    failures[symbol] = str(error)
                if symbol in failures:
                    faults.append(self._fault(step, "build", failures[symbol]))
        if faults:
            raise FaultError(*faults)
        return programs

    def _program(self, symbol: str, pool: constants.Pool) -> _Held:
        if (found := pool.get(key := symbol.encode())) is None:
            with Blame(self._name, "build"):
                found = pool[key] = _Held(self.queue.load(self._plan.kernels[symbol]))
        return found

    def _fault(self, step: Step, cause: str, why: str) -> Fault:
        names = tuple(origin.name for origin in step.origins)
        return Fault(self._name, cause, why, names, names)

    def new_arena(self) -> Any:
        starts = range(0, self._total, self._block)
        with self._allocating:
            blocks = [self._allocate(min(self._block, self._total - at)) for at in starts]
            views = {
                b: self.queue.view(
                    blocks[at // self._block].handle, at % self._block, self._plan.buffers[b].size
                )
                for b, at in self._offsets.items()
            }
        return blocks, views

    def find(self, arena: Any, number: int) -> Any:
        return self._constants[number].handle if number in self._constants else arena[1][number]

    def starter(self, arena: Any, steps: Sequence[int]) -> Start:
        calls = []
        for launch in (x for number in steps for x in self._plan.steps[number].launches):
            kernel = self._plan.kernels[launch.symbol]
            kernel = replace(kernel, blocks=launch.tasks, scratch=launch.scratch)
            operands = [self.find(arena, launch.buffers[i]) for i in kernel.arguments]
            calls.append((kernel, self._programs[launch.symbol].handle, operands))
        with self._allocating:
            recorded = self.queue.record(calls)

        def start(_: Sequence[int]) -> None:
            with self._running:
                recorded()

        return start

    def copy(
        self, how: Callable[[Any, np.ndarray], Wait | None], own: Any, host: np.ndarray
    ) -> Wait | None:
        with self._running:
            done = how(own, host)
        if done is None:
            return None

        def wait() -> None:
            with self._running:
                done()

        return wait

    def finish(self) -> None:
        with self._running:
            self.queue.finish()


@dataclass(eq=False)
class _Held:
    """A driver's memory or code, in an object that the pool can refer to weakly."""

    handle: Any
