"""This second pass moves tasks so that devices work at the same time."""

from __future__ import annotations

import time
from collections.abc import Sequence

from tvmsched.partition.problem import Assignment, Problem, fits

HANDOFF = 100e-6
"""One device's thread takes this many seconds to wake another's."""
# Estimates are rough, so a smaller gain isn't worth more copies.
_WORTH_IT = 0.9


class _Clock:
    """A clock plays a placement as the executor would: each group takes its tasks in order."""

    def __init__(self, problem: Problem, groups: Sequence[int]) -> None:
        self._problem, self._groups = problem, groups
        self._free = [0.0] * (max(groups) + 1)
        self.chosen: Assignment = []
        self.ends: list[float] = []

    def end(self, device: int) -> float:
        """Return the time at which the next task would end if it went to `device`."""
        problem, task = self._problem, len(self.chosen)
        start, copying = self._free[self._groups[device]], 0.0
        for source in problem.inputs[task]:
            home, ready = self.chosen[source], self.ends[source]
            if home != device:
                ready += problem.sends[source][home]
                ready += HANDOFF * (self._groups[home] != self._groups[device])
                earlier = (self.chosen[x] for x in problem.readers[source] if x < task)
                copying += problem.transfers[source][device] * (device not in earlier)
            start = max(start, ready)
        return start + copying + problem.costs[task][device]

    def add(self, device: int) -> None:
        self.ends.append(self.end(device))
        self._free[self._groups[device]] = self.ends[-1]
        self.chosen.append(device)


def makespan(problem: Problem, groups: Sequence[int], chosen: Assignment) -> float:
    clock = _Clock(problem, groups)
    for device in chosen:
        clock.add(device)
    return max(clock.ends)


def least_makespan(
    problem: Problem, groups: Sequence[int], start: Assignment, deadline: float
) -> Assignment:
    """Return a placement that ends clearly sooner than `start`, or else `start`.

    `groups` numbers the devices, alike for those that share a processor.
    """

    def span(chosen: Assignment) -> float:
        return makespan(problem, groups, chosen)

    best = min(start, _earliest_finish(problem, groups, start), key=span)
    shortest, has_moved = span(best), True
    pieces = [*_branches(problem), *([task] for task in range(len(start)))]
    while has_moved:
        has_moved = False
        for piece, device in ((x, d) for x in pieces for d in problem.costs[x[0]]):
            if time.monotonic() > deadline:
                break
            trial = list(best)
            for task in (task for task in piece if device in problem.costs[task]):
                trial[task] = device
            if trial != best and (time_taken := span(trial)) < shortest * 0.999:  # noqa: SIM102
                if problem.is_valid(trial):
                    best, shortest, has_moved = trial, time_taken, True
    return best if shortest < _WORTH_IT * span(start) else start


def _earliest_finish(problem: Problem, groups: Sequence[int], start: Assignment) -> Assignment:
    """Move each task in turn from its place in `start` to where it fits and would end soonest."""
    clock, used = _Clock(problem, groups), problem.used(start)
    for task, (own, size) in enumerate(zip(start, problem.sizes, strict=True)):
        used[own] -= size
        roomy = (d for d in problem.costs[task] if fits(used[d] + size, problem.capacity[d]))
        clock.add(device := min((own, *roomy), key=clock.end))
        used[device] += size
    return clock.chosen if problem.is_valid(clock.chosen) else start


def _branches(problem: Problem) -> list[list[int]]:
    """Return the runs of tasks with no fork or join, which gain only by moving together."""
    ending: dict[int, list[int]] = {}
    for task, inputs in enumerate(problem.inputs):
        follows = len(inputs) == 1 and len(problem.readers[inputs[0]]) == 1
        ending[task] = ending.pop(inputs[0]) if follows else []
        ending[task].append(task)
    return [branch for branch in ending.values() if len(branch) > 1]
