"""Deals a plan's steps out to threads, and says what waits for what and how long buffers live.

Each thread takes its own steps in the plan's order, so none can wait on one that waits on it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tvmsched.runtime.plan import Plan, is_cpu

Processors = Callable[[str], str]
"""For each device, a name that it shares with those that compete with it for cores."""


@dataclass(eq=False)
class Run:
    """Kernels that one device takes together, or one leg of a copy."""

    device: str
    worker: str
    steps: list[int]
    leg: tuple[int, int] | None = None
    after: list[Run] = field(default_factory=list)
    is_awaited: bool = False


def runs(plan: Plan, processors: Processors, *, stepwise: bool = False) -> list[Run]:
    """In an order that one thread could take them all in."""
    single, writers = _just_in_time(plan, _one_by_one(plan, processors)), dict[int, Run]()
    for run in single:
        step = plan.steps[run.steps[0]]
        for source in dict.fromkeys(writers[b] for b in run.leg or step.buffers if b in writers):
            is_download = source.leg and not is_cpu(source.device) and source.device != run.device
            if is_download or source.worker != run.worker:
                run.after.append(source)
                source.is_awaited = True
        written = (b for launch in step.launches for b in launch.buffers[: launch.writes])
        writers |= dict.fromkeys(run.leg[1:] if run.leg else written, run)
    if stepwise:
        return single

    merged: list[Run] = []
    latest: dict[str, Run] = {}
    holder: dict[Run, Run] = {}
    for run in single:
        last = latest.get(run.worker)
        is_plain = not (run.leg or run.after)
        if last and is_plain and last.device == run.device and not (last.leg or last.is_awaited):
            last.steps += run.steps
            last.is_awaited = run.is_awaited
        else:
            run.after = [holder[each] for each in run.after]
            merged.append(run)
            latest[run.worker] = run
        holder[run] = latest[run.worker]
    return merged


def _one_by_one(plan: Plan, processors: Processors) -> list[Run]:
    def worker(device: str) -> str:
        return processors(device) if is_cpu(device) else device

    # A device that only takes part in copies needs no thread of its own.
    busy = list(dict.fromkeys(worker(step.device) for step in plan.steps if step.launches))
    found = []
    for number, step in enumerate(plan.steps):
        legs: list[tuple[int, int] | None] = [*itertools.pairwise(step.copy)]
        for leg in legs or [None]:
            ends = (plan.buffers[b].device for b in leg or ())
            device = next((x for x in ends if not is_cpu(x)), step.device)
            name = worker(device) if worker(device) in busy or not busy else busy[0]
            found.append(Run(device, name, [number], leg))
    return found


def _just_in_time(plan: Plan, ordered: list[Run]) -> list[Run]:
    """A device takes a copy in just before it reads it. Any sooner, other work would wait too."""

    def reads(run: Run) -> Sequence[int]:
        return run.leg[:1] if run.leg else plan.steps[run.steps[0]].buffers

    found: list[Run] = []
    waiting: dict[int, Run] = {}

    def add(run: Run) -> None:
        for b in (b for b in reads(run) if b in waiting):
            add(waiting.pop(b))
        found.append(run)

    for run in ordered:
        target = plan.buffers[run.leg[1]] if run.leg else None
        if run.leg and target and (target.kind, target.device) == ("temporary", run.device):
            waiting[run.leg[1]] = run
        else:
            add(run)
    return found


def uses(plan: Plan, processors: Processors) -> list[Sequence[int]]:
    """The buffers that each launch or copy needs, in order.

    Host memory that a GPU or another thread touches, in its own time, is kept for the whole call.
    """
    moments: list[Sequence[int]] = []
    shared: list[int] = []
    for run in runs(plan, processors, stepwise=True):
        launches = plan.steps[run.steps[0]].launches
        moments += [run.leg] if run.leg else [launch.buffers for launch in launches]
        if run.leg and not is_cpu(run.device):
            shared += [b for b in run.leg if is_cpu(plan.buffers[b].device)]
        elif run.leg and run.after:
            shared.append(run.leg[0])
    return [shared, *moments, shared]
