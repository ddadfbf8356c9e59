"""A binding is a plan's runs, tied to the arenas of one call in flight and ready to be started."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvmsched.runtime.devices import cpu
from tvmsched.runtime.devices.base import Call, Event, Memory, Place, wait
from tvmsched.runtime.execution.context import DeviceContext
from tvmsched.runtime.execution.holdings import Blame
from tvmsched.runtime.host import driver_threads, interrupts
from tvmsched.runtime.plan import FaultError, Plan, is_cpu, layout, nesting, routing
from tvmsched.runtime.plan.sizing import Values
from tvmsched.runtime.plan.timeline import Run

Span = tuple[int, str, float, float]
"""A span has a step, the device that did it, and the times when it began and ended."""
Turns = Callable[[str], contextlib.AbstractContextManager[None]]
"""This holds a CPU device for one request of a stream."""

# A loop that waits for nothing would otherwise queue its kernels without bound.
_MOST_ITERATIONS_AHEAD = 256
# A copy may hold pinned memory until it is waited for, and shipped weights are many copies.
_MOST_COPIES_AHEAD = 16


@dataclass
class Invocation:
    """An invocation is one call in flight. Its last array is its table of sizes."""

    arrays: Sequence[Memory]
    values: Values
    spans: list[Span] | None = None
    turns: Turns | None = None
    efforts: Sequence[float] = ()
    """If the call may be long, this has each step's work as a share of its stream's `burst`."""
    backlog: dict[str, float] = field(default_factory=dict)
    done: dict[Run, threading.Event] = field(default_factory=dict)
    error: BaseException | None = None

    def fail(self, error: BaseException) -> None:
        if self.error is None or isinstance(error, KeyboardInterrupt):
            self.error = error
        for event in self.done.values():
            event.set()


class Binding:
    def __init__(
        self,
        plan: Plan,
        runs: Sequence[Run],
        contexts: Mapping[str, DeviceContext],
        places: Mapping[Any, Place],
    ) -> None:
        """`places` has each temporary by its number, and each device's scratch by its name."""
        self._plan, self._runs, self._contexts, self._places = plan, runs, contexts, places
        self._targets = nesting.targets(plan.steps)
        self._positions = {number: at for at, run in enumerate(runs) for number in run.steps}
        self.recordings = {run: self._record(run) for run in runs if not (run.leg or run.marker)}
        self._shares: dict[str, list[Run]] = {}
        for run in runs:
            self._shares.setdefault(run.worker, []).append(run)
        # Most plans are one recording, and a small one takes less time than the walk over runs.
        alone = [(contexts[run.device].running, x) for run, x in self.recordings.items()]
        self._only = alone[0] if len(alone) == len(runs) == 1 else None

    def _place(self, device: str, number: int) -> Place:
        if (position := routing.position(self._plan, self._plan.buffers[number])) is not None:
            return Place(position)
        return self._places.get(number) or self._contexts[device].constants[number].handle

    def _record(self, run: Run) -> Any:
        context, place = self._contexts[run.device], functools.partial(self._place, run.device)
        steps = [self._plan.steps[number] for number in run.steps]
        starts = itertools.accumulate((len(step.launches) or 1 for step in steps), initial=0)
        rows, calls = dict(zip(run.steps, starts, strict=False)), []
        for number, step in zip(run.steps, steps, strict=True):
            calls += [context.call(launch, place) for launch in step.launches]
            if step.marker:
                target = rows[self._targets.get(number, number)]
                calls.append(Call(None, step.marker, list(map(place, step.operands)), [target]))
        launches = [launch for step in steps for launch in step.launches]
        threads = layout.threads_used(launches, context.limits.threads)
        with Blame(run.device, "memory"):
            return context.stream.record(calls, threads, self._places[run.device])

    def _find(self, number: int, call: Invocation, device: str = "") -> Place:
        buffer = self._plan.buffers[number]
        memory, offset, _ = self._place(device or buffer.device, number)
        is_given = isinstance(memory, int)
        return Place(call.arrays[memory] if is_given else memory, offset, call.values(buffer.size))

    def _copy(self, run: Run, call: Invocation) -> Event | None:
        context, (source, target) = self._contexts[run.device], run.leg or (0, 0)
        read, written = self._find(source, call), self._find(target, call)
        if not read.size:
            return None
        with context.running:
            if is_cpu(run.device):
                return context.stream.copy(written, read)
            if self._plan.buffers[source].device == run.device:
                return context.stream.download(cpu.view(written), read)
            upload = context.stream.prefetch if run.is_prefetch else context.stream.upload
            return upload(written, cpu.view(read))

    def _start(self, run: Run, call: Invocation) -> Event | None:
        interrupts.check()
        if run.leg:
            return self._copy(run, call)
        is_shared = call.turns and is_cpu(run.device)
        with (
            call.turns(run.device)
            if call.turns and is_shared
            else self._contexts[run.device].running
        ):
            self.recordings[run](call.arrays, call.arrays[-1])
        if call.efforts:
            self._pace(run, call)
        return None

    def _pace(self, run: Run, call: Invocation) -> None:
        """Wait for a GPU that has been given enough, since what is queued can't be taken back."""
        backlog = call.backlog.pop(run.device, 0) + sum(map(call.efforts.__getitem__, run.steps))
        if backlog < 1:
            call.backlog[run.device] = backlog
        else:
            self.finish([run.device])

    def _timed(self, run: Run, call: Invocation, spans: list[Span]) -> None:
        began = time.perf_counter()
        self._wait(run, self._start(run, call))
        self.finish([run.device])
        spans.append((run.steps[0], run.device, began, time.perf_counter()))

    def _wait(self, run: Run, event: Event | None) -> None:
        with self._contexts[run.device].running:
            wait(event)

    def finish(self, devices: Sequence[str]) -> None:
        for context in map(self._contexts.__getitem__, devices):
            with context.running:
                context.stream.finish()

    def run(self, call: Invocation) -> None:
        """Start every run. When this returns, the host has its results and no copy is pending."""
        others: list[futures.Future[None]] = []
        try:
            if self._only and call.spans is None and call.turns is None and not call.efforts:
                with self._only[0]:
                    self._only[1](call.arrays, call.arrays[-1])
                return
            own, *rest = self._shares.values() if self._runs and not call.turns else [self._runs]
            if rest:
                call.done = {run: threading.Event() for run in self._runs if run.is_awaited}
            for share in rest:
                work = functools.partial(self._work, share, call)
                others.append(driver_threads.start(work, apart=True))
            if self._targets:
                self._walk(call)
            else:
                self._work(own, call)
            for other in () if call.error else others:
                other.result()
        except BaseException as error:
            call.fail(error)
        if call.error:
            # They, and the GPUs, may still be writing to the call's arrays.
            driver_threads.stop(others)
            for device in self._contexts:
                with contextlib.suppress(FaultError):
                    self.finish([device])
            raise call.error

    def _work(self, share: Sequence[Run], call: Invocation) -> None:
        """Take one thread's runs. A copy is waited for when it is needed, or at the end."""
        started: dict[Run, Event] = {}

        def settle(run: Run) -> None:
            self._wait(run, started.pop(run))
            if run in call.done:
                call.done[run].set()

        try:
            for run in share:
                for source in run.after:
                    if source in started:
                        settle(source)
                    elif source in call.done and not call.done[source].is_set():
                        for other in [other for other in started if other.is_awaited]:
                            settle(other)
                        call.done[source].wait()
                if call.error:
                    return
                if call.spans is not None:
                    self._timed(run, call, call.spans)
                elif event := self._start(run, call):
                    started[run] = event
                if len(started) > _MOST_COPIES_AHEAD:
                    settle(next(iter(started)))
                if run in call.done and run not in started:
                    call.done[run].set()
            for run in list(started):
                settle(run)
        except BaseException as error:
            call.fail(error)

    def _walk(self, call: Invocation) -> None:
        """Take the runs of a plan that jumps. Each copy is waited for, since a loop repeats it."""
        at = repeats = 0
        while at < len(self._runs):
            interrupts.check()
            run = self._runs[at]
            if run.marker and self._jumps(run, call):
                at = self._positions[self._targets[run.steps[0]]]
                if (repeats := repeats + 1) % _MOST_ITERATIONS_AHEAD == 0:
                    self.finish(list(self._contexts))
            elif not run.marker and call.spans is not None:
                self._timed(run, call, call.spans)
            elif not run.marker:
                self._wait(run, self._start(run, call))
            at += 1

    def _jumps(self, run: Run, call: Invocation) -> bool:
        """Do what `codegen.runner` does for a marker, and return whether it jumps."""
        operands = self._plan.steps[run.steps[0]].operands
        if not operands:
            return run.marker != "end"
        first, *others = (cpu.view(self._find(b, call, run.device)) for b in operands)
        if run.marker in ("if", "while"):
            return not first[0]
        count = first.view(np.int64)
        if run.marker == "loop" and count[0] >= others[0].view(np.int64)[0]:
            return True
        count[0] = count[0] + 1 if run.marker == "loop" else 0
        return False
