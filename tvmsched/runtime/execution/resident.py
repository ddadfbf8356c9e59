"""Runs a plan on inputs and outputs that are in its device's memory already."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvmsched.runtime.devices.machine import Machine
from tvmsched.runtime.execution.context import Holdings, Layout, QueueLane, array_position
from tvmsched.runtime.formats.archive import Blob
from tvmsched.runtime.host.launcher import Code
from tvmsched.runtime.plan import Plan
from tvmsched.runtime.plan.sizing import DRAW, ENTROPY, Values


def can_stay(plan: Plan, device: str) -> bool:
    """Whether it only copies in, runs kernels on `device`, and copies out."""

    def is_at_an_end(path: Sequence[int]) -> bool:
        ends = [array_position(plan, b) is not None for b in path]
        is_there = any(plan.buffers[b].device == device for b in path)
        return is_there and sorted(ends) == [False, True]

    is_plain = not (plan.continuation or plan.faults or {DRAW, ENTROPY} & set(plan.sizing.table))
    return is_plain and all(
        is_at_an_end(step.copy) if step.copy else step.device == device for step in plan.steps
    )


class Resident:
    """The caller's memory takes the place of each copy's. A device's failures raise FaultError."""

    def __init__(
        self,
        plan: Plan,
        values: Values,
        device: str,
        weights: Mapping[str, Blob],
        machine: Machine,
        held: Holdings,
    ) -> None:
        self.plan = plan = plan.at(values)
        self._positions: dict[int, int] = {}
        for path in (step.copy for step in plan.steps if step.copy):
            there, here = sorted(path, key=lambda b: plan.buffers[b].device != device)
            self._positions[there] = array_position(plan, here) or 0
        buffers = [
            replace(x, kind="lent") if b in self._positions else x
            for b, x in enumerate(plan.buffers)
        ]
        plan = replace(plan, buffers=buffers, steps=[x for x in plan.steps if x.launches])
        code = Code(plan.objects, plan.runner)
        self._lane = lane = QueueLane(device, Layout(plan, machine), code, weights, held)
        self._steps, self._arena, self._lock = len(plan.steps), lane.new_arena(), threading.Lock()
        self._tables = []
        if table := list(map(values, plan.sizing.table)):
            self._tables.append(self.allocate(8 * len(table)))
            lane.copy(lane.queue.upload, self._tables[0], np.array(table, np.int64).view(np.uint8))
            lane.finish()

    def allocate(self, size: int) -> Any:
        return self._lane.lend(size)

    def run(self, memory: Sequence[Any]) -> None:
        """`memory` has the inputs, and then the results."""
        blocks, views = self._arena
        given = [*memory, *self._tables]
        views = views | {b: given[position] for b, position in self._positions.items()}
        if self._steps:
            with self._lock:
                start = self._lane.starter((blocks, views), range(self._steps))
                start(())
                self._lane.finish()
