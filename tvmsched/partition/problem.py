"""The placement problem has tasks with a cost on each device, transfers, and capacities."""

from __future__ import annotations

import graphlib
import math
import numbers
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvmsched.errors import DeviceError, InputError

Assignment = list[int]
"""An Assignment lists each task's device, by number."""


@dataclass(frozen=True)
class Task:
    """A Task is work for one device. A device that is missing from `cost` can't run the task.

    `size` counts against the capacity of the task's device. `transfer` is paid once for each other
    device that reads the task's output, and may differ by that device. `send` is paid once if any
    other device reads the output, and goes by the device that ran the task.
    """

    name: Hashable
    cost: Mapping[Any, float]
    size: float = 0
    inputs: Sequence[Hashable] = ()
    transfer: float | Mapping[Any, float] = 0.0
    send: Mapping[Any, float] = field(default_factory=dict, kw_only=True)


def _amount(value: Any, what: str, *, may_be_endless: bool = False) -> float:
    if not (
        isinstance(value, numbers.Real)
        and float(value) >= 0
        and (may_be_endless or value < math.inf)
    ):
        raise InputError(f"{what} must be a number, 0 or more, not {value!r}")
    return float(value)


def _ordered(tasks: Iterable[Task]) -> list[Task]:
    """Check the tasks, and return each after its inputs, and otherwise in the order given."""
    named: dict[Hashable, Task] = {}
    for task in tasks:
        if not isinstance(task, Task) or not isinstance(task.cost, Mapping):
            raise InputError(f"expected a Task whose cost maps devices to times, not {task!r}")
        if task.name in named:
            raise InputError(f"two tasks are called {task.name!r}")
        named[task.name] = task
    seen: set[Hashable] = set()
    is_sorted = True
    for task in named.values():
        if isinstance(task.inputs, str):
            raise InputError(f"the inputs of {task.name!r} are a list, such as [{task.inputs!r}]")
        for name in (name for name in task.inputs if name not in named):
            raise InputError(f"task {task.name!r} reads {name!r}, which is no task")
        is_sorted &= seen.issuperset(task.inputs)
        seen.add(task.name)
    if is_sorted:
        return list(named.values())
    try:
        graph = graphlib.TopologicalSorter({name: task.inputs for name, task in named.items()})
        return [named[name] for name in graph.static_order()]
    except graphlib.CycleError as error:
        raise InputError(f"task {error.args[1][0]!r} depends on itself") from None


class Problem:
    """A Problem numbers its tasks and devices, so that each task comes after its inputs."""

    def __init__(
        self, tasks: Iterable[Task], capacity: Mapping[Any, float], pin: Mapping[Hashable, Any]
    ) -> None:
        self.tasks, self.pin = _ordered(tasks), pin
        self.devices = list(dict.fromkeys(device for task in self.tasks for device in task.cost))
        position = {task.name: i for i, task in enumerate(self.tasks)}
        for name in pin.keys() - position.keys():
            raise InputError(f"{name!r} is pinned, but is no task")
        self.capacity = [
            _amount(capacity.get(x, math.inf), f"the capacity of {x}", may_be_endless=True)
            for x in self.devices
        ]
        self.costs = list(map(self._costs, self.tasks))
        self.sizes = [_amount(x.size, f"the size of {x.name!r}") for x in self.tasks]
        self.transfers = [self._by_device(x, x.transfer) for x in self.tasks]
        self.sends = [self._by_device(x, x.send) for x in self.tasks]
        self.inputs = [sorted({position[name] for name in x.inputs}) for x in self.tasks]
        self.readers: list[list[int]] = [[] for _ in self.tasks]
        for reader, inputs in enumerate(self.inputs):
            for task in inputs:
                self.readers[task].append(reader)
        self._check_room()

    def _by_device(self, task: Task, given: Any) -> list[float]:
        values = (given.get(x, 0) if isinstance(given, Mapping) else given for x in self.devices)
        return [_amount(value, f"the transfer of {task.name!r}") for value in values]

    def _costs(self, task: Task) -> dict[int, float]:
        """Return a task's cost on each device that can run the task and hold it."""
        what = f"the cost of {task.name!r}"
        able = {
            number: cost
            for number, x in enumerate(self.devices)
            if (cost := _amount(task.cost.get(x, math.inf), what, may_be_endless=True)) < math.inf
        }
        if task.name in self.pin:
            able = {d: cost for d, cost in able.items() if self.devices[d] == self.pin[task.name]}
            if not able:
                where = self.pin[task.name]
                raise DeviceError(f"{task.name!r} is pinned to {where}, which can't run it")
        if not able:
            raise DeviceError(f"no device can run {task.name!r}: it has no cost on any")
        size = _amount(task.size, f"the size of {task.name!r}")
        if not (fitting := {d: cost for d, cost in able.items() if size <= self.capacity[d]}):
            raise self.no_room(set(able), [task])
        return fitting

    def _check_room(self) -> None:
        options = [frozenset(costs) for costs in self.costs]
        limited = frozenset(d for d, most in enumerate(self.capacity) if most < math.inf)
        for devices in sorted({*(x for x in options if x <= limited), limited}, key=len):
            bound = [x for x, own in zip(self.tasks, options, strict=True) if own <= devices]
            room = math.fsum(self.capacity[d] for d in devices)
            if not fits(math.fsum(task.size for task in bound), room):
                raise self.no_room(devices, bound)

    def no_room(self, devices: Collection[int], tasks: Sequence[Task]) -> DeviceError:
        def names(some: Sequence[Task]) -> str:
            largest = sorted(some, key=lambda task: -task.size)
            more = f" and {len(some) - 3} more" * (len(some) > 3)
            return ", ".join(repr(task.name) for task in largest[:3]) + more

        budgets = (f"{self.devices[d]} ({self.capacity[d]:,.12g})" for d in sorted(devices))
        pinned = [task for task in tasks if task.name in self.pin]
        others = [task for task in tasks if task.name not in self.pin and task.size]
        causes = [f"pinned there: {names(pinned)}"] * bool(pinned)
        causes += [f"with nowhere else to go: {names(others)}"] * bool(others)
        needed = math.fsum(task.size for task in tasks)
        rooms = [self.capacity[d] for d in devices]
        excess = needed - (max(rooms) if len(tasks) == 1 else math.fsum(rooms))
        short = f"by {excess:,.12g}" if excess > 0 else "however it is divided"
        return DeviceError(
            f"a total size of {needed:,.12g} doesn't fit the budget of {' and '.join(budgets)} "
            f"({'; '.join(causes)}), {short}: raise it{', or unpin' * bool(pinned)}"
        )

    def moving(self, task: int, chosen: Sequence[int]) -> float:
        """Return the cost of the copies of a task's output."""
        others = {chosen[reader] for reader in self.readers[task]} - {chosen[task]}
        if not others:
            return 0.0
        return self.sends[task][chosen[task]] + sum(self.transfers[task][d] for d in others)

    def latency(self, chosen: Sequence[int]) -> float:
        return math.fsum(self.costs[t][d] + self.moving(t, chosen) for t, d in enumerate(chosen))

    def loads(self, chosen: Assignment, groups: Sequence[int]) -> list[float]:
        """Return how long each group of devices is busy, with its tasks and with their copies."""
        busy = [0.0] * (max(groups) + 1)
        for task, device in enumerate(chosen):
            others = {chosen[reader] for reader in self.readers[task]} - {device}
            busy[groups[device]] += self.costs[task][device] + self.sends[task][device] * bool(
                others
            )
            for other in others:
                busy[groups[other]] += self.transfers[task][other]
        return busy

    def used(self, chosen: Assignment) -> list[float]:
        sizes: list[list[float]] = [[] for _ in self.devices]
        for size, device in zip(self.sizes, chosen, strict=True):
            sizes[device].append(size)
        return list(map(math.fsum, sizes))

    def is_valid(self, chosen: Assignment) -> bool:
        return all(map(fits, self.used(chosen), self.capacity))


def fits(size: float, capacity: float) -> bool:
    """Return whether a size fits, allowing for rounding, so that 0.1 and 0.2 fit in 0.3."""
    return size <= capacity * (1 + 1e-15)
