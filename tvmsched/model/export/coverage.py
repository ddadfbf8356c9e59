"""This module finds plans for the calls within some bounds, since a library can't compile.

A plan serves the sizes that pass its conditions. Many sizes are tested against those at once, and
one that no plan serves is compiled, until none is left. The model itself may reject sizes, as when
a mask is not as long as its cache. Sizes that first fail the same condition of each plan take the
same turn in the compiler, so once a few of them have been rejected the rest are not tried.
"""

from __future__ import annotations

import itertools
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tvmsched.errors import InputError, NodeError, UnsupportedError
from tvmsched.model.export.dimensions import Dimensions
from tvmsched.model.specialiser import depth_of_user
from tvmsched.runtime.execution.executor import Specialisation
from tvmsched.runtime.plan import Plan, signature
from tvmsched.runtime.plan.signature import CallSignature
from tvmsched.runtime.plan.sizes import OPERATIONS, Operations

Compile = Callable[[CallSignature], Specialisation]

_MOST_PLANS, _MOST_WITHOUT_BOUNDS = 16, 6
_MOST_POINTS, _LONGEST_SWEEP = 1 << 17, 1 << 12
_TRIES, _MOST_FIRST_TRIES = 3, 32
_ON_ARRAYS: Operations = {**OPERATIONS, "Min": np.minimum, "Max": np.maximum}


class Coverage(NamedTuple):
    plans: Sequence[Specialisation]
    remarks: Sequence[str]
    """These sentences tell of sizes within the bounds that have no code."""


def cover(dimensions: Dimensions, calls: Sequence[CallSignature], compile_for: Compile) -> Coverage:
    """Return plans for the dimensions' bounds, starting with those for some `calls`."""
    search = _Search(dimensions, compile_for)
    for call in calls:
        if (point := dimensions.point(call)) is not None:
            search.attempt(point)
    for seeds in _likely(dimensions):
        if [point for point in seeds if search.attempt(point)]:
            break
    points = _points(dimensions, search.served)
    for each in points[np.argsort(points.sum(1), kind="stable")[:_MOST_FIRST_TRIES]].tolist():
        if search.plans or search.attempt(tuple(each)):
            return search.finish(points)
    point, why = next(iter(search.rejected.items()))
    raise InputError(
        f"the model takes none of the sizes that were tried, such as {dimensions.describe(point)}: "
        f"{why}; call it once before exporting it, or fix its shapes with shapes="
    )


def _nearest(sizes: range, size: int) -> int:
    return sizes[min(max((size - sizes.start) // sizes.step, 0), len(sizes) - 1)]


def _likely(dimensions: Dimensions) -> Iterator[list[tuple[int, ...]]]:
    """Yield groups of likely sizes: all alike, and then with one that is the sum of two others."""
    ranges = dimensions.ranges
    lengths = [name for name in ranges if name not in dimensions.batches]
    sums = lengths if len(lengths) > 2 else []
    most = min((ranges[name][-1] // (2 if sums else 1) for name in lengths), default=1)
    for size in (min(x, max(most, 1)) for x in signature.LIKELY_SIZES):
        even = {name: size if name in lengths else 1 for name in ranges}
        every = [even, *(even | {name: 2 * size} for name in sums)]
        yield [tuple(_nearest(ranges[k], x) for k, x in each.items()) for each in every]


def _points(dimensions: Dimensions, known: Sequence[tuple[int, ...]]) -> np.ndarray:
    """Return the sizes to test, a row each: all there are, or if too many, a sample of them."""
    ranges = [
        sizes if name in dimensions.bounded else sizes[:_LONGEST_SWEEP]
        for name, sizes in dimensions.ranges.items()
    ]
    if math.prod(map(len, ranges)) <= _MOST_POINTS:
        return np.array(list(itertools.product(*ranges)), np.int64)
    rng, marks = np.random.default_rng(0), [2**k + d for k in range(3, 31) for d in (-1, 0, 1)]
    columns = []
    for axis, sizes in enumerate(ranges):
        telling = {*sizes[:6], *sizes[-2:], *(x for x in marks if x in sizes)}
        ends = rng.choice(sorted(telling | {x[axis] for x in known}), _MOST_POINTS)
        anywhere = sizes.start + sizes.step * rng.integers(len(sizes), size=_MOST_POINTS)
        least = rng.choice(sizes[:4], _MOST_POINTS)
        columns.append(np.choose(rng.integers(3, size=_MOST_POINTS), [ends, anywhere, least]))
    found = [np.stack(columns, 1)]
    for point, (axis, sizes) in itertools.product(known[:2], enumerate(ranges)):
        found.append(sweep := np.tile(point, (len(sizes[:_LONGEST_SWEEP]), 1)))
        sweep[:, axis] = sizes[:_LONGEST_SWEEP]
    return np.unique(np.concatenate(found), axis=0)


class _Search:
    def __init__(self, dimensions: Dimensions, compile_for: Compile) -> None:
        self._dimensions, self._compile_for = dimensions, compile_for
        self.plans: list[Specialisation] = []
        self.served: list[tuple[int, ...]] = []
        """Each plan was compiled for these sizes."""
        self.rejected: dict[tuple[int, ...], str] = {}
        self._is_bounded = dimensions.bounded == dimensions.ranges.keys()
        self._lacking: list[tuple[int, ...]] = []
        """The model may take these sizes, which have no code. With bounds that is an error."""

    def attempt(self, point: tuple[int, ...]) -> bool:
        """Have a plan for these sizes, and return whether the model takes them."""
        call = self._dimensions.call(point)
        if any(call.served_by(x.executor.plan) is not None for x in self.plans):
            return True
        if point not in self.rejected:
            try:
                self.plans.append(self._compile_for(call))
                self.served.append(point)
            except NodeError as error:
                self.rejected[point] = str(error)
            except UnsupportedError as error:
                if self._is_bounded or not self.plans:
                    sizes = f" (this was for {self._dimensions.describe(point)})" * bool(point)
                    raise UnsupportedError(f"{error}{sizes}") from None
                self.rejected[point] = str(error)
                self._lacking.append(point)
        return point not in self.rejected

    def _failures(self, plan: Plan, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first of a plan's conditions that each point fails, and how many it does."""
        numbers = self._dimensions.call(list(points.T)).numbers
        first, count = np.zeros((2, len(points)), np.int64)
        conditions = plan.sizing.conditions(numbers, plan.sizing.blank(_ON_ARRAYS))
        with np.errstate(all="ignore"):
            for number, (how, a, b) in enumerate(conditions, 1):
                if np.any(fails := np.logical_not(getattr(operator, how)(a, b))):
                    first += number * (fails & (count == 0))
                    count += fails
        return first, count

    def finish(self, points: np.ndarray) -> Coverage:
        """Compile for those of the points that have no plan."""
        describe, remarks = self._dimensions.describe, []
        while not self._lacking and (point := self._next(points := self._unserved(points))):
            if len(self.plans) < (_MOST_PLANS if self._is_bounded else _MOST_WITHOUT_BOUNDS):
                self.attempt(point)
            elif self._is_bounded:
                raise InputError(
                    f"the bounds need over {_MOST_PLANS} plans, as for {describe(point)}: "
                    "narrow them, give them a step, or fix a dimension with shapes="
                )
            else:
                self._lacking.append(point)
        for point in self._lacking[:1]:
            remarks.append(f"There is no code for some sizes, such as {describe(point)}.")
            message = f"{remarks[0]} Give bounds= to have code for all that you need."
            warnings.warn(message, stacklevel=depth_of_user())
        for point in [x for x in self.rejected if x not in self._lacking][:1]:
            remarks.append(f"The model rejects some sizes, such as {describe(point)}.")
        return Coverage(self.plans, remarks)

    def _unserved(self, points: np.ndarray) -> np.ndarray:
        for ready in self.plans:
            points = points[self._failures(ready.executor.plan, points)[1] > 0]
        return points

    def _next(self, points: np.ndarray) -> tuple[int, ...] | None:
        """Return the sizes to try next: those that come nearest to passing, and to a known call."""
        if not len(points):
            return None
        tried = np.array(list(self.rejected), np.int64).reshape(-1, points.shape[1])
        both = np.concatenate([tried, points])
        firsts, counts = zip(
            *(self._failures(x.executor.plan, both) for x in self.plans), strict=True
        )
        groups = np.zeros(len(both), np.int64)
        for first in firsts:
            groups = np.unique(groups * (first.max() + 1) + first, return_inverse=True)[1]
        tries = np.bincount(groups[: len(tried)], minlength=groups.max() + 1)[groups]
        is_open = tries < _TRIES
        for each in tried[is_open[: len(tried)]]:
            is_open &= (both != each).any(1)
        if not is_open.any():
            return None
        distance = np.abs(np.log1p(both) - np.log1p(self.served[0])).sum(1)
        # Within a group, the second try is the furthest, and the third is the smallest.
        rank = np.choose(np.minimum(tries, 2), [distance, -distance, both.sum(1)])
        order = np.lexsort(
            (rank, (both < 2).sum(1) * (tries < 2), np.min(counts, 0), tries, ~is_open)
        )
        return tuple(both[order[0]].tolist())
