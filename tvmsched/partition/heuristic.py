"""This module finds a good placement quickly, for when the exact search runs out of time."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator

from tvmsched.partition.problem import Assignment, Problem, fits

_BISECTIONS = 12
_MOST_POLISHED = 6
# A run that fills a device may end this many tasks early, where less has to be copied.
_MOST_CUTS = 32


def search(problem: Problem, deadline: float) -> Assignment | None:
    """Put a price on memory, and raise it until the cheapest placement fits."""
    order = _depth_first(problem)
    found = [_repaired(problem, [min(costs, key=costs.__getitem__) for costs in problem.costs])]
    found += _filled(problem)
    scale = sum(max(costs.values()) - min(costs.values()) for costs in problem.costs) or 1.0
    for cuts in _cuts(problem, order):
        price, low, high = 0.0, 0.0, math.inf
        for _ in range(_BISECTIONS):
            if high == 0 or (time.monotonic() > deadline and any(found)):
                break
            chosen = _as_a_chain(problem, order, cuts, price)
            low, high = (low, price) if problem.is_valid(chosen) else (price, high)
            found.append(_repaired(problem, chosen))
            price = (low + high) / 2 if high < math.inf else 4 * low or scale
    best = sorted({tuple(x) for x in found if x}, key=problem.latency)[:_MOST_POLISHED]
    polished = (_polished(problem, list(x), deadline) for x in best)
    return min(polished, key=problem.latency, default=None)


def _filled(problem: Problem) -> Iterator[Assignment | None]:
    """Fill each budget with one run of the first tasks, and of the last.

    Where layers are alike, a price on memory takes all of them or none.
    """
    every = range(len(problem.tasks))
    limited = (device for device, most in enumerate(problem.capacity) if most < math.inf)
    for device, order in itertools.product(limited, (every, every[::-1])):
        rest = [min(x.keys() - {device} or x, key=x.__getitem__) for x in problem.costs]
        able = [task for task in order if device in problem.costs[task]]
        totals = itertools.accumulate(problem.sizes[task] for task in able)
        count = sum(fits(total, problem.capacity[device]) for total in totals)
        runs = (set(able[:stop]) for stop in range(max(count - _MOST_CUTS, 0), count + 1))
        cuts = ([device if task in run else rest[task] for task in every] for run in runs)
        yield _repaired(problem, min(cuts, key=problem.latency))


def _depth_first(problem: Problem) -> list[int]:
    """Return the tasks in an order that keeps each branch together."""
    order: dict[int, None] = {}
    stack = [(task, False) for task, readers in enumerate(problem.readers) if not readers]
    while stack:
        task, is_ready = stack.pop()
        if is_ready:
            order[task] = None
        elif task not in order:
            stack += [(task, True), *((x, False) for x in problem.inputs[task][::-1])]
    return list(order)


def _cuts(problem: Problem, order: list[int]) -> tuple[list[float], list[float]]:
    """Return two guesses at the cost of changing device just before each task.

    A change for good moves every tensor then alive; a change for a while, only that task's inputs.
    """
    pairs = zip(problem.transfers, problem.sends, strict=True)
    moving = [max(transfer) + max(send) for transfer, send in pairs]
    position = {task: i for i, task in enumerate(order)}
    changes = [0.0] * (len(order) + 1)
    for i, task in enumerate(order):
        changes[i + 1] += moving[task]
        changes[max(map(position.__getitem__, problem.readers[task]), default=i) + 1] -= moving[
            task
        ]
    own = [sum(moving[x] for x in problem.inputs[task]) for task in order]
    return list(itertools.accumulate(changes)), own


def _as_a_chain(problem: Problem, order: list[int], cuts: list[float], price: float) -> Assignment:
    """Place tasks as a chain by Viterbi's algorithm. A whole device's memory costs `price`."""
    rents = [price / most if most else 0.0 for most in problem.capacity]
    totals, trail = {0: 0.0}, []
    for task, cut in zip(order, cuts, strict=False):
        costs, best = problem.costs[task], min(totals, key=totals.__getitem__)
        changed = totals[best] + cut
        trail.append({d: d if totals.get(d, math.inf) <= changed else best for d in costs})
        totals = {
            d: min(totals.get(d, math.inf), changed) + cost + rents[d] * problem.sizes[task]
            for d, cost in costs.items()
        }
    chosen, device = [0] * len(order), min(totals, key=totals.__getitem__)
    for task, came_from in zip(order[::-1], trail[::-1], strict=True):
        chosen[task], device = device, came_from[device]
    return chosen


def _repaired(problem: Problem, chosen: Assignment) -> Assignment | None:
    """Evict the tasks that gain least for their size until all fits, or else return None."""
    used = problem.used(chosen)
    for device, most in enumerate(problem.capacity):
        if fits(used[device], most):
            continue
        moves = sorted(
            ((cost - costs[device]) / problem.sizes[task], task, other)
            for task, costs in enumerate(problem.costs)
            if chosen[task] == device and problem.sizes[task]
            for other, cost in costs.items()
            if other != device
        )
        for _, task, other in moves:
            size = problem.sizes[task]
            has_room = fits(used[other] + size, problem.capacity[other])
            if has_room and chosen[task] == device and not fits(used[device], most):
                chosen[task] = other
                used[device], used[other] = used[device] - size, used[other] + size
    return chosen if problem.is_valid(chosen) else None


def change_of(problem: Problem, chosen: Assignment, task: int, device: int) -> float:
    """Return how the latency would change if one task moved to `device`."""
    own, touched = chosen[task], (task, *problem.inputs[task])
    before = problem.costs[task][own] + sum(problem.moving(x, chosen) for x in touched)
    chosen[task] = device
    after = problem.costs[task][device] + sum(problem.moving(x, chosen) for x in touched)
    chosen[task] = own
    return after - before


def _polished(problem: Problem, start: Assignment, deadline: float) -> Assignment:
    """Move single tasks for as long as that helps."""
    chosen, used, has_moved = list(start), problem.used(start), True
    while has_moved:
        has_moved = False
        for task, size in enumerate(problem.sizes):
            if time.monotonic() > deadline:
                break
            for device in problem.costs[task].keys() - {chosen[task]}:
                has_room = fits(used[device] + size, problem.capacity[device])
                if has_room and change_of(problem, chosen, task, device) < -1e-12:
                    used[chosen[task]], used[device] = (
                        used[chosen[task]] - size,
                        used[device] + size,
                    )
                    chosen[task], has_moved = device, True
    return chosen if problem.is_valid(chosen) else start
