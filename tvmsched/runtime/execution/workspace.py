"""A workspace has the arenas of one call in flight. All of a model's plans and sizes share them."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvmsched.runtime.devices.base import Place
from tvmsched.runtime.execution.binding import Binding
from tvmsched.runtime.execution.context import DeviceContext
from tvmsched.runtime.execution.holdings import Held, OverBudgetError
from tvmsched.runtime.plan import Plan, layout, timeline
from tvmsched.runtime.plan.layout import Layout

# An arena that must grow may take this much more, as a share of all that is held on its device.
_SPARE = 0.04
# The arenas are let go after this many calls in a row that each need under a quarter of them.
_PATIENCE, _MOST_PATIENCE, _OVERSIZE = 8, 1024, 4
_NO_SCRATCH = Place(None)


class RoutedPlan:
    """This is a plan for arrays that lie on certain devices, with its timeline worked out."""

    def __init__(
        self, plan: Plan, contexts: Mapping[str, DeviceContext], processors: timeline.Processors
    ) -> None:
        self.plan, self.contexts = plan, contexts
        self.runs = functools.cache(
            lambda stepwise: timeline.runs(plan, processors, stepwise=stepwise)
        )
        self.uses = timeline.uses(plan, processors)
        used = (plan.buffers[b] for b in {b for buffers in self.uses for b in buffers})
        self.needs = Counter(buffer.size for buffer in used if buffer.kind == "temporary")
        """This counts the temporaries and the scratch by their sizes, which may be symbolic."""
        self.needs.update({x.scratch for step in plan.steps for x in step.launches})
        self.fittings: dict[Workspace, Fitting] = {}

    def arrange(self, sizes: Mapping[Any, int]) -> dict[str, Layout]:
        return {
            name: layout.arrange(
                self.plan, self.uses, lambda x: sizes.get(x, 0), name, context.limits
            )
            for name, context in self.contexts.items()
        }

    def volume(self, sizes: Mapping[Any, int]) -> int:
        return sum(sizes[size] * count for size, count in self.needs.items())


@dataclass(eq=False)
class Fitting:
    """A fitting is a routed plan laid out in a workspace, with room for each of its sizes."""

    peaks: Mapping[Any, int]
    room: Mapping[Any, int]
    size: int
    places: Mapping[Any, Place]
    token: object = field(default_factory=object)
    bindings: dict[bool, Binding] = field(default_factory=dict)
    """There is one to run a step at a time, and one to run at full speed."""
    inline: Callable[[Sequence[int]], None] | None = None


@dataclass(eq=False)
class Demand:
    """A demand is what one kind of call needs. It remembers the last fitting with room."""

    routed: RoutedPlan
    sizes: Mapping[Any, int]
    token: object = None
    is_small: bool = False
    efforts: Sequence[float] = ()
    """This is for the call's `Invocation`."""
    is_long: bool = False
    """A long call gives its GPUs a step at a time, so that it can be interrupted."""


class Workspace:
    def __init__(self) -> None:
        self._arenas: dict[str, list[Held]] = {}
        self._plans = weakref.WeakSet[RoutedPlan]()
        self.small_calls = 0

    def release(self, *devices: str) -> None:
        """Let go of the arenas of these devices, or of all, and of what is bound to any."""
        for routed in list(self._plans):
            routed.fittings.pop(self, None)
        self._arenas = {k: x for k, x in self._arenas.items() if devices and k not in devices}

    def _size(self, *devices: str) -> int:
        return sum(x.handle.size for name in devices for x in self._arenas.get(name, ()))

    def fit(self, demand: Demand, *, is_tight: bool) -> Fitting:
        """Make room for a call. Unless `is_tight`, earlier sizes keep theirs and some is spare."""
        routed, sizes = demand.routed, demand.sizes
        fitting = routed.fittings.get(self)
        if fitting and fitting.token is demand.token:
            return fitting
        if fitting is None or any(size > fitting.room[name] for name, size in sizes.items()):
            earlier = fitting.peaks if fitting and not is_tight else sizes
            del fitting  # its arenas may have to go before larger ones can come
            fitting = routed.fittings[self] = self._refit(routed, sizes, earlier)
            self._plans.add(routed)
        needed = fitting.size * routed.volume(sizes) / max(routed.volume(fitting.room), 1)
        demand.token, demand.is_small = (
            fitting.token,
            needed * _OVERSIZE < self._size(*self._arenas),
        )
        return fitting

    def _refit(
        self, routed: RoutedPlan, sizes: Mapping[Any, int], earlier: Mapping[Any, int]
    ) -> Fitting:
        room = peaks = {name: max(size, earlier[name]) for name, size in sizes.items()}
        layouts = routed.arrange(peaks)
        if earlier is not sizes:
            room, layouts = _with_spare(routed, peaks, earlier, layouts)
        places: dict[Any, Place] = {}
        if grown := [name for name, x in layouts.items() if x.size > self._size(name)]:
            self.release(*grown)
        for name, (offsets, scratch, size) in layouts.items():
            context, block = routed.contexts[name], routed.contexts[name].limits.largest_buffer
            if name not in self._arenas:
                pieces = (min(block, size - at) for at in range(0, size, block))
                self._arenas[name] = [
                    context.holdings.allocate(context.stream, x, "activations") for x in pieces
                ]
            blocks = [held.handle.memory for held in self._arenas[name]]
            for b, at in offsets.items():
                places[b] = Place(
                    blocks[at // block], at % block, room[routed.plan.buffers[b].size]
                )
            places[name] = (
                Place(blocks[0], scratch, size - scratch) if size > scratch else _NO_SCRATCH
            )
        return Fitting(peaks, room, sum(x.size for x in layouts.values()), places)


def _with_spare(
    routed: RoutedPlan, peaks: dict[Any, int], earlier: Mapping[Any, int], exact: dict[str, Layout]
) -> tuple[dict[Any, int], dict[str, Layout]]:
    """Give the sizes that grew room to grow again, so that a decoder seldom needs a layout."""
    spare, limit = {}, 1 << 62
    for name, context in routed.contexts.items():
        constants = sum({id(x): x.handle.size for x in context.constants.values()}.values())
        spare[name] = _SPARE * (constants + exact[name].size) * (context.holdings.budget is None)
        limit = min(limit, context.limits.largest_buffer)
    more = min([1, *(0.9 * spare[name] / x.size for name, x in exact.items() if x.size)])
    room = {
        k: max(x, min(int(x + x * more), limit)) if x > earlier[k] else x for k, x in peaks.items()
    }
    layouts = routed.arrange(room)
    is_modest = all(layouts[name].size <= exact[name].size + spare[name] for name in exact)
    return (room, layouts) if is_modest else (peaks, exact)


class Workspaces:
    """These are all of a model's workspaces: as many as it has had calls in flight at once."""

    def __init__(self, *, has_budget: bool = False) -> None:
        self.idle: list[Workspace] = []
        self._all = weakref.WeakSet[Workspace]()
        self._patience = _PATIENCE
        # Under a budget, two calls that each took half of the room would wait for each other.
        self._lock = threading.Lock() if has_budget else contextlib.nullcontext()

    @property
    def are_busy(self) -> bool:
        return len(self._all) > len(self.idle)

    def clear(self) -> None:
        """Let go of the arenas that no call is using."""
        with contextlib.suppress(IndexError):
            while True:
                self._drop(self.idle.pop())

    def _drop(self, workspace: Workspace) -> None:
        workspace.release()
        self._all.discard(workspace)

    def take(self, demand: Demand) -> tuple[Workspace, Fitting]:
        """Return a workspace with room for a call. Add it to `idle` when the call is over."""
        try:
            workspace = self.idle.pop()
        except IndexError:
            return self._fitted(None, demand)
        fitting = demand.routed.fittings.get(workspace)
        if fitting and fitting.token is demand.token and not demand.is_small:
            workspace.small_calls = 0
            return workspace, fitting
        del fitting
        return self._fitted(workspace, demand)

    def _fitted(self, workspace: Workspace | None, demand: Demand) -> tuple[Workspace, Fitting]:
        is_tight = False
        while True:
            with self._lock:
                self._all.add(workspace := workspace or Workspace())
                try:
                    return workspace, self._resized(workspace, demand, is_tight)
                except OverBudgetError:
                    self._drop(workspace)
                    if is_tight and not self._all:
                        raise
                except BaseException:
                    self._drop(workspace)
                    raise
            # The budget has no room for another, so take over one whose call has ended.
            workspace, is_tight = None, True
            while self._all and workspace is None:
                try:
                    workspace = self.idle.pop()
                except IndexError:
                    time.sleep(0.001)

    def _resized(self, workspace: Workspace, demand: Demand, is_tight: bool) -> Fitting:
        fitting = workspace.fit(demand, is_tight=is_tight)
        workspace.small_calls = (workspace.small_calls + 1) * demand.is_small
        if workspace.small_calls >= self._patience:
            del fitting
            # Sizes that keep going up and down would otherwise keep paying for new arenas.
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
            self.clear()
            workspace.release()
            workspace.small_calls, fitting = 0, workspace.fit(demand, is_tight=is_tight)
        return fitting
