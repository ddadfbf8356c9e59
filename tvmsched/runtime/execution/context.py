"""A device context is one device's share of a plan: its loaded kernels and its constants."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvmsched.runtime.devices import cpu
from tvmsched.runtime.devices.base import Call, Number, Place, Shaped, wait
from tvmsched.runtime.devices.machine import Machine
from tvmsched.runtime.execution import constants
from tvmsched.runtime.execution.holdings import Blame, Held, Holdings
from tvmsched.runtime.formats.archive import Blob
from tvmsched.runtime.host import memory
from tvmsched.runtime.plan import (
    HOST,
    Fault,
    FaultError,
    Kernel,
    Launch,
    Plan,
    Step,
    is_cpu,
    layout,
)
from tvmsched.runtime.plan.sizes import Size

_BATCH = 16 << 20


def host_program(plan: Plan, holdings: Holdings) -> Held:
    """Link the plan's kernels for this machine, which both pack weights and run on its CPUs."""
    if (found := holdings.pool.get(key := frozenset(plan.objects))) is None:
        kernels = [Kernel(symbol, binaries=[code]) for symbol, code in plan.objects.items()]
        program = kernels and cpu.Program(kernels, plan.runner, plan.optimiser)
        found = holdings.pool[key] = Held(program)
    return found


def _fault(step: Step, fault: Fault) -> Fault:
    names = tuple(origin.name for origin in step.origins)
    return replace(fault, nodes=names, held=names)


def check_sizes(plan: Plan, value: Callable[[Size], int], device: str, most: int) -> None:
    """Refuse the kernels that have a buffer past the largest that the device can allocate."""
    faults = []
    for step in (x for x in plan.steps if x.device == device and x.launches):
        if (size := max(value(plan.buffers[b].size) for b in step.buffers)) > most:
            why = f"{device} cannot hold {size:,} bytes: its limit is {most:,}"
            faults.append(_fault(step, Fault(device, "memory", why)))
    if faults:
        raise FaultError(*faults)


class DeviceContext:
    def __init__(
        self,
        plan: Plan,
        machine: Machine,
        holdings: Holdings,
        host: Held,
        weights: Mapping[str, Blob],
    ) -> None:
        self.name = name = holdings.device
        self.holdings, self._plan, self._host = holdings, plan, host
        self.running = Blame(name, "run")
        with self.running:
            self.stream = machine.stream(name)
        self.limits = machine.limits(name)
        self._programs = self._load(step for step in plan.steps if step.device == name)
        self._slots = {size: slot for slot, size in enumerate(plan.sizing.table)}

        recipes, wanted = constants.recipes_of(plan), sorted(layout.constants(plan, name))
        self.constants = {b: x for b in wanted if (x := holdings.pool.get(recipes[b])) is not None}
        missing = {recipes[b]: b for b in wanted if b not in self.constants}
        threads = machine.threads(name if is_cpu(name) else HOST)
        made = [
            x
            for some in self._batches(missing.values())
            for x in self._make(some, weights, threads)
        ]
        holdings.pool.update(zip(missing, made, strict=True))
        self.constants = {b: holdings.pool[recipes[b]] for b in wanted}

    @property
    def _keeps_block(self) -> bool:
        return is_cpu(self.name) and self.holdings.budget is None

    def _batches(self, missing: Collection[int]) -> Iterator[list[int]]:
        """Divide the constants that only pass through the host, so that it never has them all."""
        totals = itertools.accumulate(self._plan.buffers[b].size for b in missing)
        parts = {
            b: 0 if self._keeps_block else x // _BATCH for b, x in zip(missing, totals, strict=True)
        }
        return (list(some) for _, some in itertools.groupby(missing, parts.get))

    def _make(
        self, missing: Sequence[int], weights: Mapping[str, Blob], threads: int
    ) -> list[Held]:
        """Compute constants in one block on the host, where a CPU then keeps them.

        Under a budget each is copied out, since a later plan may need only some.
        """
        sizes = [self._plan.buffers[b].size for b in missing]
        *starts, total = itertools.accumulate(map(layout.aligned, sizes), initial=0)
        own = self.holdings.allocate(self.stream, total, "weights") if self._keeps_block else None
        block = own.handle.memory if own else memory.allocate(total)
        places = {b: Place(block, *x) for b, *x in zip(missing, starts, sizes, strict=True)}
        ready = {b: held.handle for b, held in self.constants.items() if own}
        constants.fill(self._plan, self._host.handle, weights, places, ready, threads)
        return [Held(x, own) if own else self._uploaded(x) for x in places.values()]

    def _uploaded(self, source: Place) -> Held:
        target = self.holdings.allocate(self.stream, source.size, "weights")
        with Blame(self.name, "memory"):
            wait(self.stream.upload(target.handle, cpu.view(source)) if source.size else None)
        return target

    def _load(self, steps: Iterable[Step]) -> dict[str, Held]:
        """Return the program of each kernel. All those that can't be had are reported together."""
        plan, pool = self._plan, self.holdings.pool
        programs, failures, faults = dict[str, Held](), dict[object, Fault](), []
        for step, symbol in ((x, launch.symbol) for x in steps for launch in x.launches):
            if (kernel := plan.kernels.get(symbol)) is None:
                programs[symbol] = self._host
                continue
            key = kernel.source or (kernel.name, *kernel.binaries)
            if (found := pool.get(key)) is None and key not in failures:
                together = [x for x in plan.kernels.values() if x.source and x.source == key]
                try:
                    with Blame(self.name, "build"):
                        found = pool[key] = Held(
                            self.stream.load(together or [kernel], plan.runner)
                        )
                except FaultError as error:
                    failures[key] = error.faults[0]
            if found is None:
                faults.append(_fault(step, failures[key]))
            else:
                programs[symbol] = found
        if faults:
            raise FaultError(*faults)
        return programs

    def _extent(self, size: Size) -> int | Number:
        return Number(self._slots[size]) if isinstance(size, str) else size

    def call(self, launch: Launch, place: Callable[[int], Place]) -> Call:
        """Return a launch as the device's stream takes it."""
        kernel = self._plan.kernels.get(launch.symbol) or Kernel(launch.symbol)

        def argument(given: Any) -> Place | Number | Shaped:
            if isinstance(given, int):
                return place(launch.buffers[given])
            if len(given) == 2:
                return Number(self._slots[given[0]], given[1])
            return Shaped(
                place(launch.buffers[given[0]]), given[1], list(map(self._extent, given[2]))
            )

        wanted = range(len(launch.buffers)) if kernel.arguments is None else kernel.arguments
        grid, block = (
            list(map(self._extent, x)) for x in ((launch.tasks, *kernel.grid), kernel.block)
        )
        program = self._programs[launch.symbol].handle
        return Call(program, kernel.name, list(map(argument, wanted)), grid, block)
