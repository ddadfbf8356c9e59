"""The solver finds the placement of least latency, as a mixed-integer program."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import threading
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tvmsched.errors import DeviceError, InputError
from tvmsched.partition import heuristic
from tvmsched.partition.problem import Assignment, Problem, Task

_INFEASIBLE = 2
# For each task: writing the program out, and HiGHS's work before it first looks at the clock.
_SETUP_SECONDS = 2e-4
# For a stream, the total work counts a little too, or copies on an idle device would be free.
_WEIGHT_OF_TOTAL = 0.1
# Each copy makes a request queue again. It counts as this share of the serial latency.
_STALL = 0.005
_silencing = threading.Lock()


class Solution(dict[Any, Any]):
    """A Solution maps each task to its device. No placement has a latency under `bound`."""

    latency: float
    bound: float

    @property
    def gap(self) -> float:
        """Return the share of the latency that a better placement might save: 0 for the best."""
        return max(0.0, 1 - self.bound / self.latency) if self.latency else 0.0


def solve(
    tasks: Iterable[Task],
    capacity: Mapping[Any, float] | None = None,
    *,
    pin: Mapping[Hashable, Any] | None = None,
    time_limit: float = 8.0,
) -> Solution:
    """Return the placement of least serial latency, or the best found in `time_limit` seconds.

    If there is no placement, raise DeviceError, naming the budget and the pins.
    """
    began = time.monotonic()
    if not isinstance(time_limit, int | float) or not time_limit >= 0:
        raise InputError(f"time_limit is a number of seconds, not {time_limit!r}")
    if not all(isinstance(each, Mapping | None) for each in (capacity, pin)):
        raise InputError("capacity maps devices to sizes, and pin maps tasks to devices")
    problem = Problem(tasks, capacity or {}, pin or {})
    chosen, bound = least_latency(problem, began + time_limit)
    pairs = zip(problem.tasks, chosen, strict=True)
    solution = Solution((task.name, problem.devices[device]) for task, device in pairs)
    solution.latency, solution.bound = problem.latency(chosen), bound
    return solution


def least_latency(problem: Problem, deadline: float) -> tuple[Assignment, float]:
    """Return the best placement found, and a lower bound on the latency of any placement."""
    if not problem.tasks:
        return [], 0.0
    best = heuristic.search(problem, (time.monotonic() * 2 + deadline) / 3)
    bound = math.fsum(min(costs.values()) for costs in problem.costs)
    deadline -= len(problem.tasks) * _SETUP_SECONDS if best else 0
    if best and (problem.latency(best) <= bound or time.monotonic() > deadline):
        return best, bound
    unit = problem.latency(best) if best else math.fsum(max(x.values()) for x in problem.costs)
    exact, proven = _Program(problem, unit or 1.0).solve(deadline, 1e-6)
    best = min(filter(None, (best, exact)), key=problem.latency, default=None)
    if best:
        return best, min(max(bound, proven), problem.latency(best))
    if proven < math.inf:
        raise DeviceError("no placement within the budgets was found in time: raise time_limit")
    limited = {d for d, most in enumerate(problem.capacity) if most < math.inf}
    pairs = zip(problem.tasks, problem.costs, strict=True)
    raise problem.no_room(limited, [task for task, costs in pairs if costs.keys() <= limited])


def least_load(
    problem: Problem, groups: Sequence[int], start: Assignment, deadline: float
) -> Assignment:
    """Shorten the busiest group's time, which sets the pace of a stream."""

    def pace(chosen: Assignment) -> float:
        loads = problem.loads(chosen, groups)
        return max(loads) + _WEIGHT_OF_TOTAL * sum(loads)

    program = _Program(problem, problem.latency(start) or 1.0)
    program.balance(groups)
    found, _ = program.solve(deadline, 0.005)
    return found if found and pace(found) < 0.95 * pace(start) else start


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Drop what C prints, as HiGHS may. Only glibc allows it. Python's own output goes on."""
    libc = ctypes.CDLL(None)
    if not (hasattr(libc, "gnu_get_libc_version") and _silencing.acquire(blocking=False)):
        yield
        return
    stdout = ctypes.c_void_p.in_dll(libc, "stdout")
    usual = stdout.value
    try:
        stdout.value = _nowhere() or usual
        yield
    finally:
        stdout.value = usual
        _silencing.release()


@functools.cache
def _nowhere() -> int | None:
    (fopen := ctypes.CDLL(None).fopen).restype = ctypes.c_void_p
    return fopen(os.devnull.encode(), b"we")


class _Program:
    """A program has a 0-1 variable for each task and device, which force up one for each copy."""

    def __init__(self, problem: Problem, unit: float) -> None:
        # HiGHS's tolerances are absolute, so the optimum is scaled to about a thousand.
        self._problem, self._scale = problem, 1000 / unit
        self._objective: list[float] = []
        self._payers: list[int] = []
        self._rows: list[tuple[dict[int, float], float, float]] = []
        self._x = [{d: self._new(cost, d) for d, cost in x.items()} for x in problem.costs]
        self._choices = len(self._objective)
        for task, own in enumerate(self._x):
            self._rows.append((dict.fromkeys(own.values(), 1.0), 1, 1))
            readers = [self._x[reader] for reader in problem.readers[task]]
            for d in range(len(problem.devices)):
                arriving = [(x[d], own.get(d)) for x in readers if d in x]
                leaving = [(own[d], x.get(d)) for x in readers if d in own]
                self._copy(problem.transfers[task][d], d, arriving)
                self._copy(problem.sends[task][d], d, leaving)
        first_budget = len(self._rows)
        for d, most in enumerate(problem.capacity):
            if 0 < most < math.inf:
                pairs = zip(self._x, problem.sizes, strict=True)
                sizes = {x[d]: size / most * 1e4 for x, size in pairs if d in x and size}
                self._rows.append((sizes, -math.inf, 1e4))
        self._budgets = range(first_budget, len(self._rows))

    def _new(self, cost: float, payer: int) -> int:
        self._objective.append(cost * self._scale)
        self._payers.append(payer)
        return len(self._payers) - 1

    def _copy(self, cost: float, payer: int, pairs: Sequence[tuple[int, int | None]]) -> None:
        """Add a cost, paid if in any pair the first variable is set and the second is not."""
        if cost and pairs:
            paid = self._new(cost, payer)
            for first, second in pairs:
                row = {paid: 1.0, first: -1.0} | ({} if second is None else {second: 1.0})
                self._rows.append((row, 0, math.inf))

    def balance(self, groups: Sequence[int]) -> None:
        slowest = len(self._objective)
        for group in set(groups):
            pairs = enumerate(zip(self._objective, self._payers, strict=True))
            row = {i: cost for i, (cost, payer) in pairs if groups[payer] == group}
            self._rows.append((row | {slowest: -1.0}, -math.inf, 0))
        stalls = (_STALL * 1000 * (i >= self._choices) for i in range(slowest))
        weighted = zip(self._objective, stalls, strict=True)
        self._objective = [*(cost * _WEIGHT_OF_TOTAL + stall for cost, stall in weighted), 1.0]

    def solve(self, deadline: float, gap: float) -> tuple[Assignment | None, float]:
        """Return any placement found, and the proven bound, which is infinite if nothing fits."""
        from scipy import optimize, sparse

        terms, lows, highs = zip(*self._rows, strict=True)
        entries = [(row, *term) for row, each in enumerate(terms) for term in each.items()]
        rows, columns, values = zip(*entries, strict=True)
        matrix = sparse.csr_array((values, (rows, columns)), (len(terms), len(self._objective)))
        is_choice = np.arange(len(self._objective)) < self._choices
        upper, bound = np.array(highs, float), 0.0
        # Its tolerance may let a placement pass a budget slightly. Then it tries a smaller one.
        for margin in (0, 1e-5, 1e-2):
            # It looks at the clock only now and then.
            if (seconds := 0.7 * (deadline - time.monotonic())) <= 0:
                break
            upper[self._budgets] -= margin
            with _quietly():
                result = optimize.milp(
                    self._objective,
                    integrality=is_choice,
                    bounds=optimize.Bounds(0, np.where(is_choice, 1, np.inf)),
                    constraints=optimize.LinearConstraint(matrix, lows, upper),
                    options={"time_limit": seconds, "mip_rel_gap": gap},
                )
            if result.status == _INFEASIBLE:
                return None, math.inf if not margin else bound
            if not margin and math.isfinite(result.get("mip_dual_bound") or math.nan):
                bound = result.mip_dual_bound / self._scale
            if result.x is None:
                break
            chosen = [max(x, key=lambda d, x=x: result.x[x[d]]) for x in self._x]  # type: ignore[misc]
            if self._problem.is_valid(chosen):
                return chosen, bound
        return None, bound
