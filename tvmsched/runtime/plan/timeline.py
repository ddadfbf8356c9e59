"""A timeline deals a plan's steps out to threads, and has their waits and buffers' lifetimes.

Each thread takes its own steps in the plan's order, so none can wait on one that waits on it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tvmsched.runtime.plan import CONSTANT, HOST, Plan, is_cpu, nesting

Processors = Callable[[str], str]
"""This gives each device a name that it shares with the devices that compete for its cores."""
# A kernel with this many times fewer weights than a copy has would hide little of it.
_LIKE = 16


@dataclass(eq=False)
class Run:
    """A run is some steps that one device takes together, one leg of a copy, or one marker."""

    device: str
    worker: str
    steps: list[int]
    leg: tuple[int, int] | None = None
    marker: str = ""
    """A marker stands alone if its loop or branch is not wholly on one CPU."""
    after: list[Run] = field(default_factory=list)
    is_awaited: bool = False
    is_prefetch: bool = False
    """If so, it copies weights while its device runs the kernels before their reader."""


def prefetches(device: str) -> bool:
    """Return whether a device can take in weights while it computes."""
    return device.startswith("cuda:")


def runs(plan: Plan, processors: Processors, *, stepwise: bool = False) -> list[Run]:
    """Return the runs in an order that one thread could take them all in."""
    single = _one_by_one(plan, processors)
    if any(step.marker for step in plan.steps):
        _in_one_thread(plan, single, stepwise=stepwise)
    else:
        single = _prefetched(plan, _just_in_time(plan, single))
        _link(plan, single)
    if stepwise:
        return single

    merged: list[Run] = []
    latest: dict[str, Run] = {}
    holder: dict[Run, Run] = {}
    for run in single:
        last = latest.get(run.worker)
        is_open = last and not (last.leg or last.marker or last.is_awaited)
        if (
            last
            and is_open
            and last.device == run.device
            and not (run.leg or run.marker or run.after)
        ):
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
            name = worker(device) if worker(device) in busy else [*busy, HOST][0]
            found.append(Run(device, name, [number], leg))
    return found


def _in_one_thread(plan: Plan, single: Sequence[Run], *, stepwise: bool) -> None:
    """Give the caller every run of a plan that jumps, and mark the jumps that it must take."""
    own: set[int] = set()
    for region in nesting.regions(plan.steps):
        first, *rest = (plan.steps[number] for number in nesting.span(region))
        if stepwise or any(step.copy or step.device != first.device for step in rest):
            own.update(region.values())
    for run in single:
        run.worker = HOST
        run.marker = plan.steps[run.steps[0]].marker if run.steps[0] in own else ""


def _link(plan: Plan, single: Sequence[Run]) -> None:
    """Have each run wait for the downloads, prefetches and other threads' runs that it reads."""
    writers: dict[int, Run] = {}
    for run in single:
        step = plan.steps[run.steps[0]]
        for source in dict.fromkeys(writers[b] for b in run.leg or step.buffers if b in writers):
            is_download = source.leg and not is_cpu(source.device) and source.device != run.device
            if is_download or source.is_prefetch or source.worker != run.worker:
                run.after.append(source)
                source.is_awaited = True
        writers |= dict.fromkeys(run.leg[1:] if run.leg else step.written, run)


def _just_in_time(plan: Plan, ordered: list[Run]) -> list[Run]:
    """Move each copy to just before its reader. Any sooner, other work would wait for it too."""

    def reads(run: Run) -> Sequence[int]:
        return run.leg[:1] if run.leg else plan.steps[run.steps[0]].buffers

    found: list[Run] = []
    waiting: dict[int, Run] = {}
    weights = {x.leg[1] for x in ordered if x.leg and plan.buffers[x.leg[0]].kind in CONSTANT}

    def add(run: Run) -> None:
        # Weights wait for nothing, so they can travel while another device computes the rest.
        for b in sorted(
            waiting.keys() & reads(run), key=lambda b: (b not in weights, reads(run).index(b))
        ):
            add(waiting.pop(b))
        found.append(run)

    for run in ordered:
        target = plan.buffers[run.leg[1]] if run.leg else None
        if run.leg and target and (target.kind, target.device) == ("temporary", run.device):
            waiting[run.leg[1]] = run
        else:
            add(run)
    return found


def _prefetched(plan: Plan, ordered: list[Run]) -> list[Run]:
    """Move each copy of weights before the last kernel whose own weights are of a like size."""
    found: list[Run] = []
    weights = {b for b, buffer in enumerate(plan.buffers) if buffer.kind in CONSTANT}
    for run in ordered:
        position = len(found)
        if run.leg and run.leg[0] in weights and prefetches(run.device):
            weights.add(run.leg[1])
            least, run.is_prefetch = plan.buffers[run.leg[0]].size / _LIKE, True
            for earlier in reversed(range(position)):
                step = plan.steps[found[earlier].steps[0]]
                read = sum(plan.buffers[b].size for b in weights.intersection(step.buffers))
                if step.launches and step.device == run.device and read >= least:
                    position = earlier
                    break
        found.insert(position, run)
    return found


def uses(plan: Plan, processors: Processors) -> list[Sequence[int]]:
    """Return the buffers that each launch, copy or marker needs, in order.

    Host memory that a GPU or another thread touches, in its own time, is kept for the whole call.
    A buffer that is used both inside and outside a loop or a branch is kept throughout it.
    """
    first = {b: i for i, step in reversed(list(enumerate(plan.steps))) for b in step.buffers}
    last = {b: i for i, step in enumerate(plan.steps) for b in step.buffers}
    kept: dict[int, list[int]] = {}
    for inside in map(nesting.span, nesting.regions(plan.steps)):
        used = (b for number in inside for b in plan.steps[number].buffers)
        crossing = [b for b in used if first[b] <= inside[0] or last[b] > inside[-1]]
        kept[inside[0]] = kept[inside[-1]] = crossing
    moments: list[Sequence[int]] = []
    shared: list[int] = []
    for run in runs(plan, processors, stepwise=True):
        step = plan.steps[run.steps[0]]
        moments += [x.buffers for x in step.launches] or [
            run.leg or kept.get(run.steps[0], step.operands)
        ]
        if run.leg and not is_cpu(run.device):
            shared += [b for b in run.leg if is_cpu(plan.buffers[b].device)]
        elif run.leg and run.after:
            shared.append(run.leg[0])
    return [shared, *moments, shared]
