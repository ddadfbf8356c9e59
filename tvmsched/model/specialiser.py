"""This module finds or compiles the plan for each call, and replaces it when a device fails."""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from schedules.hardware import Gpu
from tvmsched.errors import DeviceError, FallbackWarning, InputError, NodeError
from tvmsched.model.arguments import on_host
from tvmsched.partition.placer import Choice, Constraints, Placer
from tvmsched.runtime.devices.arrays import Array, Tensor
from tvmsched.runtime.devices.base import Stream
from tvmsched.runtime.execution import continuations
from tvmsched.runtime.execution.binding import Span, Turns
from tvmsched.runtime.execution.executor import Executor, Resources, Specialisation
from tvmsched.runtime.execution.holdings import Blame, OverBudgetError
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.host import locks
from tvmsched.runtime.plan import (
    Fault,
    FaultError,
    Optimiser,
    Origin,
    Plan,
    Result,
    is_cpu,
    routing,
)
from tvmsched.runtime.plan.continuation import Continuation, Subgraph
from tvmsched.runtime.plan.joined import joined
from tvmsched.runtime.plan.routing import Locations
from tvmsched.runtime.plan.signature import CallSignature, as_stored, made_up
from tvmsched.runtime.plan.sizing import Values

T = TypeVar("T")

Compile = Callable[[CallSignature, Placer, Callable[[Plan], bool]], Plan]
"""This returns a plan for a call. One from the cache must also pass the test that it is given."""
Allocate = Callable[[Result, bool], Tensor | None]
"""This returns an output's memory, or None. It is told whether the plan is the whole model."""
Path = Mapping[CallSignature, Locations | None]
"""A path has the signature of each plan that ran in a call, and where that found its arrays."""

# One that is dropped is made again from a plan in use, or else from the disk cache.
_MOST_OF_A_SUBGRAPH, _MOST_SIGNATURES = 32, 4096
_PATIENCE_SECONDS = 60
# These causes hold for any shapes. A kernel that didn't build or fit may do so for others.
_LASTING = ("absent", "run")
# These the compiler finds by itself.
_FORESEEN = ("unsupported", "budget")


class Specialiser:
    def __init__(
        self,
        source: Source,
        constraints: Constraints,
        compile_for: Compile,
        saved: Sequence[Plan] = (),
        *,
        is_quiet: bool = False,
    ) -> None:
        self._source, self._compile_for, self._is_quiet = source, compile_for, is_quiet
        self.constraints, self._machine = constraints, constraints.machine
        self.lock = locks.Lock()
        """This is held while the model compiles, or changes the plans that it uses."""
        self._saved = [plan for plan in saved if plan.placed_by == constraints.key]
        absent = [
            Fault(x, "absent", f"{x} is absent: {y}") for x, y in self._machine.absences.items()
        ]
        self._faults: dict[CallSignature | None, list[Fault]] = {None: absent}
        """The faults that hold for every call are under None."""
        self.ready: dict[CallSignature, Specialisation] = {}
        self.resources = Resources(self._machine, source.weights, constraints.request.budgets)
        self._warned: set[object] = set()
        if absent:  # said now, even if no shapes are known yet
            placer = Placer(constraints, absent)
            self._warn([(x, placer.choose(x)) for x in source.nodes])

    def run(
        self,
        call: CallSignature,
        inputs: Sequence[Tensor],
        allocate: Allocate = on_host,
        spans: dict[CallSignature, list[Span]] | None = None,
        turns: Turns | None = None,
    ) -> tuple[list[Any], Path]:
        """Return the outputs, and the path that the call took."""
        path: dict[CallSignature, Locations | None] = {}
        results, plan = self._run(call, inputs, allocate, path, spans, turns)
        if plan.continuation is None:
            return results, path

        def named(results: Sequence[Any], plan: Plan) -> tuple[dict[str, Any], Continuation | None]:
            return dict(
                zip((x.name for x in plan.results), results, strict=False)
            ), plan.continuation

        def run(subgraph: Subgraph, given: Sequence[Tensor], in_loop: bool) -> Any:
            shapes, numbers = tuple(x.shape for x in given), continuations.numbers(subgraph, given)
            later = CallSignature(shapes, call.for_stream, subgraph, numbers)
            return named(
                *self._run(later, given, None if in_loop else allocate, path, spans, turns)
            )

        known = dict(zip(plan.inputs, inputs, strict=True)) | named(results, plan)[0]
        try:
            return continuations.follow(plan.continuation, known, self._source.outputs, run), path
        except NodeError as error:
            raise InputError(f"the model can't take these inputs: {error}") from None

    def _run(
        self,
        call: CallSignature,
        inputs: Sequence[Tensor],
        allocate: Allocate | None,
        path: dict[CallSignature, Locations | None],
        spans: dict[CallSignature, list[Span]] | None,
        turns: Turns | None,
    ) -> tuple[list[Any], Plan]:
        def attempt(ready: Specialisation) -> tuple[list[Any], Plan]:
            plan = ready.executor.plan
            if allocate and not (plan.continuation or plan.subgraph):
                results = [allocate(result, True) for result in ready.results]
            else:
                results = [self._allocated(x, allocate, plan.continuation) for x in ready.results]
            own: list[Span] = []
            path[call] = ready.run(inputs, results, None if spans is None else own, turns)
            if spans is not None:
                spans.setdefault(call, []).extend(own)
            return results, plan

        return self._with_fallback(call, attempt)

    def _allocated(
        self, result: Result, allocate: Allocate | None, later: Continuation | None
    ) -> Tensor | None:
        """Return memory for a result of one plan of several. Ours stays where it is computed."""
        reads, device = later.reads if later else {}, result.device
        is_output = allocate is not None and result.name in self._source.outputs
        tensor = allocate(result, False) if allocate and is_output else None
        if tensor is not None or (is_output and result.name not in reads):
            return tensor
        # A budget has room for the plans' own memory alone.
        if is_cpu(device) or reads.get(result.name) or device in self.constraints.request.budgets:
            return on_host(result)
        with Blame(device, "memory"):
            return Array(
                result.shape,
                result.dtype,
                self._machine.devices[device],
                self._machine.stream(device),
            )

    def _with_fallback(self, call: CallSignature, attempt: Callable[[Specialisation], T]) -> T:
        """Try a call's plan, and try again with another for as long as devices fail."""
        crowded, may_reconnect = 0, True
        while True:
            ready = self.ready.get(call) or self.specialise(call)
            try:
                return attempt(ready)
            except FaultError as error:
                with self.lock.held():
                    used = {name: x.stream for name, x in ready.executor.contexts.items()}
                    if may_reconnect and self._reconnected(error.faults, used):
                        may_reconnect = False
                    else:
                        self._record(call, error.faults, ready.executor.plan)
            except OverBudgetError:
                # The constants of other plans may be in the way, and else there is no room.
                with self.lock.held():
                    others = [k for k, x in self.ready.items() if x.executor is not ready.executor]
                    if (crowded := crowded + (not others)) > 1:
                        raise
                    for other in others:
                        del self.ready[other]
                gc.collect()
            del ready  # its memory may be needed

    def _reconnected(self, faults: Sequence[Fault], used: Mapping[str, Stream]) -> bool:
        """Return whether the faults came from a lost connection, for which there is a new one."""
        failed = {x.device for x in faults} & used.keys()
        if failed.intersection(stale := self._machine.stale()) and self.resources.reconnect(stale):
            self.ready.clear()
        return any(self._machine.stream(name) is not used[name] for name in failed)

    def reserve(self, call: CallSignature) -> None:
        self._with_fallback(call, Specialisation.reserve)

    def whole(self, path: Path, *, intended: bool = False) -> Plan:
        """Return one plan for those on a path. If `intended`, it is as if no device had failed."""
        plans = []
        for call in {call.subgraph: call for call in path}.values():
            if intended:
                plan, values = self.plan(call, [])
            else:
                plan, values = (ready := self.specialise(call)).executor.plan, ready.values
            locations = None if intended else path[call]
            plans.append(routing.routed(plan, locations or routing.resident(plan)).at(values))
        return joined(plans, self._source.outputs)

    def made_up(self, call: CallSignature) -> list[np.ndarray] | None:
        """Return inputs that the model has taken for this call, or None if it takes none tried."""
        specs = as_stored(self._source.inputs, self._source.state)
        for integer in (1, 0):  # ones keep a mask open, and zeros index anything
            arrays = [made_up(*x, integer) for x in zip(specs, call.shapes, strict=True)]
            with contextlib.suppress(InputError):
                self.run(call, arrays)
                return arrays
        return None

    def timed(
        self,
        run: Callable[[dict[CallSignature, list[Span]]], Path],
        count: int,
        quantile: float = 0.5,
    ) -> tuple[Plan, list[float], list[Span]]:
        """Return the plan of some runs, a quantile of each step's times, and one run's spans."""
        runs: list[list[Span]] = []
        timed, optimisers = None, self._optimisers()
        while len(runs) < count:
            self.wait()
            path = run(own := dict[CallSignature, list[Span]]())
            if self._optimisers() - optimisers:  # that run compiled a plan, and ran it unoptimised
                optimisers = self._optimisers()
                continue
            numbers, spans = dict[object, int](), list[Span]()
            last = {call.subgraph: call for call in path}
            plans = {
                key: self.specialise(x).executor.routed(path[x] or ()).plan
                for key, x in last.items()
            }
            for key, plan in plans.items():
                for number in (i for i, step in enumerate(plan.steps) if not step.marker):
                    numbers[key, number] = len(numbers)
            for call, each in own.items():
                known = (span for span in each if (call.subgraph, span[0]) in numbers)
                spans += [(numbers[call.subgraph, span[0]], *span[1:]) for span in known]
            runs, timed = [*(runs if plans == timed else ()), spans], plans  # a device may fail
        plan = self.whole(path)
        seconds = np.zeros((count, len(plan.steps)))
        for row, spans in zip(seconds, runs, strict=True):
            for step, _, began, ended in spans:
                row[step] += ended - began
        middling = runs[seconds.sum(1).argsort()[count // 2]]
        return plan, np.quantile(seconds, quantile, axis=0).tolist(), middling

    def specialise(self, call: CallSignature) -> Specialisation:
        with self.lock.held():
            may_reconnect = True
            while call not in self.ready:
                faults, plan = [*self._faults[None], *self._faults.get(call, ())], None
                try:
                    plan, values = self.plan(call, faults)
                    ready = Specialisation(self._executor(plan, values), values)
                except FaultError as error:
                    lost = {name: self._machine.stream(name) for name in self._machine.stale()}
                    if may_reconnect and self._reconnected(error.faults, lost):
                        may_reconnect = False
                        continue
                    if set(error.faults) <= set(faults):  # or this would never end
                        raise DeviceError(str(error)) from None
                    self._record(call, error.faults, plan)
                    continue
                alike = [each for each in self.ready if each.subgraph == call.subgraph]
                if len(alike) >= _MOST_OF_A_SUBGRAPH:
                    # A plan's only call stays, so that a decoder's steps don't evict its prompt.
                    users = [self.ready[each].executor for each in alike]
                    del self.ready[
                        next(
                            (x for x, y in zip(alike, users, strict=True) if users.count(y) > 1),
                            alike[0],
                        )
                    ]
                elif len(self.ready) >= _MOST_SIGNATURES:
                    del self.ready[next(iter(self.ready))]
                self.ready[call] = ready
                if moved := [x for x in plan.steps if x.faults]:
                    placer = Placer(self.constraints, plan.faults)
                    self._warn(
                        (node, replace(placer.choose(node), options=(step.device,)))
                        for step in moved
                        for node in step.origins
                    )
            return self.ready[call]

    def _executor(self, plan: Plan, values: Values) -> Executor:
        """Return a plan's executor. Under a budget, others give way once their calls end."""
        if found := next(
            (x.executor for x in self.ready.values() if x.executor.plan is plan), None
        ):
            return found
        deadline, workspaces = time.monotonic() + _PATIENCE_SECONDS, self.resources.workspaces
        while True:
            try:
                return Executor(plan, values, self.resources)
            except OverBudgetError as error:
                why = str(error)
            if time.monotonic() > deadline:
                raise OverBudgetError(why)
            deadline = deadline if workspaces.are_busy else min(deadline, time.monotonic() + 0.1)
            self.ready.clear()
            workspaces.clear()
            gc.collect()
            time.sleep(0.01)

    def _optimisers(self) -> set[Optimiser]:
        return {x for each in list(self.ready.values()) if (x := each.executor.plan.optimiser)}

    def wait(self) -> None:
        for optimiser in self._optimisers():
            optimiser.wait()

    def plans(self) -> list[Plan]:
        """Return the plans to save: those in use, and what they would be with no device absent."""
        with self.lock.held():
            plans = list(self._saved)
            for call, ready in self.ready.items():
                made = [ready.executor.plan]
                if self._machine.absences:
                    with contextlib.suppress(DeviceError):  # loading can still compile it
                        made.append(self.plan(call, [])[0])
                plans += [each for each in made if each not in plans]
            return plans

    def plan(self, call: CallSignature, faults: Sequence[Fault]) -> tuple[Plan, Values]:
        def suits(name: str, target: object) -> bool:
            here = self._machine.targets[name]
            return target == here or (isinstance(here, Gpu) and here.runs(target))

        def has_room(plan: Plan, values: Values | None = None) -> bool:
            if (values := values or call.served_by(plan)) is None:
                return False
            budgets = self.constraints.request.budgets
            return all(
                x <= budgets[k] for k, x in self._machine.footprints(plan, values, budgets).items()
            )

        def fits(plan: Plan, values: Values) -> bool:
            found = {fault for fault in plan.faults if fault.cause not in _FORESEEN}
            if (plan.for_stream, found) != (call.for_stream, set(faults)):
                return False
            return all(itertools.starmap(suits, plan.targets.items())) and has_room(plan, values)

        with self.lock.held():
            in_use = (ready.executor.plan for ready in reversed(self.ready.values()))
            for plan in {id(plan): plan for plan in (*in_use, *self._saved)}.values():
                if (values := call.served_by(plan)) is not None and fits(plan, values):
                    break
            else:
                plan = self._compile_for(call, Placer(self.constraints, faults), has_room)
                values = call.served_by(plan)
                assert values is not None
        # It may have been made where a device was absent for another reason.
        here = {fault: fault for fault in faults}
        if any(here.get(fault, fault).why != fault.why for fault in plan.faults):
            plan = replace(plan, faults=[here.get(fault, fault) for fault in plan.faults])
        return plan, values

    def _record(self, failed: CallSignature, faults: Sequence[Fault], plan: Plan | None) -> None:
        # A kernel whose block is too large for the device is compiled again with smaller ones.
        if any([self._machine.limit_blocks(x.device, x.threads) for x in faults if x.threads]):  # noqa: C419
            return
        if self.constraints.fallback is None:
            raise DeviceError(f"{faults[0].why}; fallback is off") from None
        for fault in faults:
            there = (x for x in (plan.steps if plan else ()) if x.device == fault.device)
            held = fault.held or tuple(node.name for step in there for node in step.origins)
            scope = None if fault.cause in _LASTING else failed
            if plan and fault in plan.faults:  # it has been avoided as far as it can be
                raise DeviceError(fault.why) from None
            if fault not in self._faults.setdefault(scope, []):
                self._faults[scope].append(replace(fault, held=held))
            for call, ready in list(self.ready.items()):
                if fault.device in ready.executor.contexts and scope in (None, call):
                    del self.ready[call]
        self.resources.workspaces.clear()

    def _warn(self, choices: Iterable[tuple[Origin, Choice]]) -> None:
        moves: defaultdict[object, list[tuple[Fault, str, str]]] = defaultdict(list)
        for node, choice in choices:
            for fault in choice.faults:
                cause = fault.why if fault.cause == "unsupported" else fault.cause
                moves[fault.device, cause].append((fault, node.name, choice.device))
        for key in [key for key in moves if key not in self._warned and not self._is_quiet]:
            self._warned.add(key)
            faults, names, devices = (list(dict.fromkeys(x)) for x in zip(*moves[key], strict=True))
            what = repr(names[0]) + (f" and {len(names) - 1} more nodes" if names[1:] else "")
            message = f"{faults[0].why}; falling back to {' and '.join(devices)} for {what}"
            with locks.TVM.held():  # a compile in another thread may have turned warnings off
                warnings.warn(message, FallbackWarning, stacklevel=depth_of_user())


def depth_of_user() -> int:
    frame, depth = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "tvmsched":
        frame, depth = frame.f_back, depth + 1
    return depth
