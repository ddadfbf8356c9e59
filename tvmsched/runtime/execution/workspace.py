"""What one call in flight needs: an arena on each device, and the plan's runs bound to them."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmsched.runtime.devices.base import Wait
from tvmsched.runtime.execution.context import CpuLane, QueueLane, Start, array_position
from tvmsched.runtime.host import driver_threads, memory
from tvmsched.runtime.plan import FaultError, Plan, is_cpu, timeline
from tvmsched.runtime.plan.timeline import Run

Lanes = Mapping[str, CpuLane | QueueLane]
Span = tuple[int, str, float, float]
"""A step, the device that did it, and when it began and ended."""
Turns = Callable[[str], contextlib.AbstractContextManager[None]]
"""Holds a CPU device for one request of a stream."""

_Action = Callable[[Sequence[Any]], Wait | None]
_Bound = list[tuple[Run, _Action]]


@dataclass
class _Call:
    arrays: Sequence[np.ndarray]
    addresses: Sequence[int]
    spans: list[Span] | None
    turns: Turns | None
    done: dict[Run, threading.Event]
    error: BaseException | None = None

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        for event in self.done.values():
            event.set()


class Workspace:
    def __init__(self, plan: Plan, lanes: Lanes, processors: timeline.Processors) -> None:
        self._plan, self._lanes, self._processors = plan, lanes, processors
        self._arenas = {name: lane.new_arena() for name, lane in lanes.items()}
        self._bound = {False: self._bind(stepwise=False)}

    @functools.cached_property
    def alone(self) -> Start:
        """For a plan that is all kernels, on one CPU."""
        ((run, _),) = self._bound[False][0]
        lane = self._lanes[run.device]
        assert isinstance(lane, CpuLane)
        return lane.alone(self._arenas[run.device])

    def _bind(self, *, stepwise: bool) -> tuple[_Bound, list[_Bound]]:
        """All the runs, and each thread's."""
        every, shares = [], dict[str, _Bound]()
        for run in timeline.runs(self._plan, self._processors, stepwise=stepwise):
            lane, arena = self._lanes[run.device], self._arenas[run.device]
            action = self._copier(lane, *run.leg) if run.leg else lane.starter(arena, run.steps)
            every.append((run, action))
            shares.setdefault(run.worker, []).append(every[-1])
        return every, list(shares.values())

    def _finder(self, number: int) -> Callable[[Sequence[np.ndarray]], Any]:
        if (position := array_position(self._plan, number)) is not None:
            return lambda arrays: arrays[position].reshape(-1).view(np.uint8)
        name = self._plan.buffers[number].device
        found = self._lanes[name].find(self._arenas[name], number)
        return lambda _: found

    def _copier(self, lane: CpuLane | QueueLane, source: int, target: int) -> _Action:
        read, written = self._finder(source), self._finder(target)
        if isinstance(lane, CpuLane):
            return lambda arrays: np.copyto(written(arrays), read(arrays))
        if self._lanes[self._plan.buffers[source].device] is lane:
            return lambda arrays: lane.copy(lane.queue.download, read(arrays), written(arrays))
        return lambda arrays: lane.copy(lane.queue.upload, written(arrays), read(arrays))

    def run(
        self, arrays: Sequence[np.ndarray], spans: list[Span] | None, turns: Turns | None
    ) -> None:
        if (stepwise := spans is not None) not in self._bound:
            self._bound[stepwise] = self._bind(stepwise=stepwise)
        every, shares = self._bound[stepwise]
        call = _Call(arrays, list(map(memory.address, arrays)), spans, turns, {})
        others: list[futures.Future[None]] = []
        try:
            if len(shares) > 1 and turns is None:
                call.done = {run: threading.Event() for run, _ in every if run.is_awaited}
                every, *rest = shares
                for share in rest:
                    others.append(
                        driver_threads.start(functools.partial(self._work, share, call), apart=True)
                    )
            self._work(every, call)
            for other in others:
                other.result()
        except BaseException as error:
            call.fail(error)
        if call.error:
            futures.wait(others)  # they, and the GPUs, may still be writing to the call's arrays
            for lane in self._lanes.values():
                with contextlib.suppress(FaultError):
                    lane.finish()
            raise call.error

    def _work(self, share: _Bound, call: _Call) -> None:
        """A copy is only started. It is waited for when it is needed, or there is nothing to do."""
        started: dict[Run, Wait] = {}

        def settle(run: Run) -> None:
            started.pop(run)()
            if run in call.done:
                call.done[run].set()

        try:
            for run, action in share:
                for source in run.after:
                    if source in started:
                        settle(source)
                    elif source in call.done and not call.done[source].is_set():
                        for other in [other for other in started if other.is_awaited]:
                            settle(other)
                        call.done[source].wait()
                if call.error:
                    return
                if wait := self._start(run, action, call):
                    started[run] = wait
                elif run in call.done:
                    call.done[run].set()
            for run in list(started):
                settle(run)
        except BaseException as error:
            call.fail(error)

    def _start(self, run: Run, action: _Action, call: _Call) -> Wait | None:
        given = call.arrays if run.leg else call.addresses
        if call.turns and is_cpu(run.device) and not run.leg:
            with call.turns(run.device):
                return action(given)
        if call.spans is None:
            return action(given)
        began = time.perf_counter()
        wait = action(given)
        self._lanes[run.device].finish()
        call.spans.append((run.steps[0], run.device, began, time.perf_counter()))
        return wait
