"""Finds or compiles the plan for each call, and replaces it when a device fails."""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import os
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from schedules.hardware import Gpu
from tvmsched.errors import DeviceError, FallbackWarning, InputError, NodeError
from tvmsched.partition.placer import Choice, Constraints, Placer
from tvmsched.runtime.execution.context import Holdings, Layout
from tvmsched.runtime.execution.executor import Executor, Specialisation
from tvmsched.runtime.execution.workspace import Span, Turns
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.host.memory import Account, OverBudgetError
from tvmsched.runtime.plan import Fault, FaultError, Origin, Plan, Shape
from tvmsched.runtime.plan.continuation import Continuation, Subgraph, follow
from tvmsched.runtime.plan.joined import joined
from tvmsched.runtime.plan.sizing import Values


class CallSignature(NamedTuple):
    """All that the compiler may know of a call, or of a later part of one."""

    shapes: tuple[Shape, ...]
    for_stream: bool = False
    part: Subgraph | None = None
    elements: tuple[int, ...] = ()
    """The values that decide shapes. Those of a first part, if it has any, are its last input."""

    def served_by(self, plan: Plan) -> Values | None:
        if plan.part != (self.part.key if self.part else ""):
            return None
        sizes = (size for shape in self.shapes for size in shape)
        return plan.sizing.match([*map(len, self.shapes), *sizes, *self.elements])


Compile = Callable[[CallSignature, Placer], Plan]

# Each may keep arenas of its own. One that is dropped comes back from the disk cache.
_MOST_CASES_OF_A_PART, _MOST_CASES = 32, 4096
_PATIENCE_SECONDS = 60
# These causes hold for any shapes. A kernel that didn't build or fit may do so for others.
_LASTING = ("absent", "run")
# These the compiler finds by itself.
_FORESEEN = ("unsupported", "budget")

# One compile at a time: TVM's importer keeps state in its classes.
_compiling = threading.RLock()


def _unlock_in_child() -> None:
    global _compiling
    _compiling = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


def compiling() -> threading.RLock:
    return _compiling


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
        self._saved = [plan for plan in saved if plan.placed_by == constraints.key]
        absent = [
            Fault(x, "absent", f"{x} is absent: {y}") for x, y in self._machine.absences.items()
        ]
        self._faults: dict[CallSignature | None, list[Fault]] = {None: absent}
        """For each case, and under None for all."""
        self.cases: dict[CallSignature, Specialisation] = {}
        self._draws = itertools.count(1)
        budgets = constraints.request.budgets
        self.holdings = {x: Holdings(Account(x, budgets.get(x))) for x in self._machine.devices}
        self._warned: set[object] = set()
        if absent:  # said now, even if no shapes are known yet
            placer = Placer(constraints, absent)
            self._warn([(x, placer.choose(x)) for x in source.nodes])

    def run(
        self,
        case: CallSignature,
        arrays: Sequence[np.ndarray],
        spans: dict[CallSignature, list[Span]] | None = None,
        turns: Turns | None = None,
    ) -> tuple[list[np.ndarray], Sequence[CallSignature]]:
        """The outputs, and the case of each part that ran."""
        results, continuation = self._run(case, arrays, spans, turns)
        if continuation is None:
            return results, (case,)
        path = {case: None}

        def run(
            part: Subgraph, given: Sequence[np.ndarray]
        ) -> tuple[list[np.ndarray], Continuation | None]:
            later = CallSignature(
                tuple(x.shape for x in given), case.for_stream, part, part.numbers(given)
            )
            path[later] = None
            return self._run(later, given, spans, turns)

        named = {spec.name: x for spec, x in zip(self._source.inputs, arrays, strict=True)}
        try:
            return follow(continuation, named, results, run), tuple(path)
        except NodeError as error:
            raise InputError(f"the model can't take these inputs: {error}") from None

    def _run(
        self,
        case: CallSignature,
        arrays: Sequence[np.ndarray],
        spans: dict[CallSignature, list[Span]] | None,
        turns: Turns | None,
    ) -> tuple[list[np.ndarray], Continuation | None]:
        while True:
            ready = self.cases.get(case) or self.specialise(case)
            own = None if spans is None else spans.setdefault(case, [])
            try:
                return ready.run(arrays, own, turns), ready.executor.plan.continuation
            except FaultError as error:
                with _compiling:
                    self._record(case, error.faults, ready.executor.plan)
            del ready  # its memory may be needed
            if own:
                own.clear()

    def whole(self, path: Sequence[CallSignature], *, intended: bool = False) -> Plan:
        """One plan for the parts on a path. If `intended`, it is as if no device had failed."""
        plans = []
        for case in {case.part: case for case in path}.values():
            if intended:
                plan, values = self.plan(case, [])
            plan = plan.at(values) if intended else self.specialise(case).plan
            inputs = case.part.inputs if case.part else self._source.inputs
            plans.append((plan, [each.name for each in inputs]))
        return joined(plans)

    def timed(
        self, case: CallSignature, arrays: Sequence[np.ndarray], count: int
    ) -> tuple[Plan, list[float], list[Span]]:
        """The median time of each step over some runs, and the spans of the middling run."""
        runs: list[list[Span]] = []
        timed = None
        while len(runs) < count:
            _, path = self.run(case, arrays, spans := dict[CallSignature, list[Span]]())
            steps = {x.part: self.specialise(x).executor.plan.steps for x in path}
            firsts = dict(
                zip(steps, itertools.accumulate(map(len, steps.values()), initial=0), strict=False)
            )
            run = [(firsts[x.part] + span[0], *span[1:]) for x in path for span in spans[x]]
            runs, timed = [*(runs if steps == timed else ()), run], steps  # a device may fail
        plan = self.whole(path)
        seconds = np.zeros((count, len(plan.steps)))
        for row, run in zip(seconds, runs, strict=True):
            for step, _, began, ended in run:
                row[step] += ended - began
        return plan, np.median(seconds, 0).tolist(), runs[seconds.sum(1).argsort()[count // 2]]

    def specialise(self, case: CallSignature) -> Specialisation:
        with _compiling:
            while case not in self.cases:
                faults, plan = [*self._faults[None], *self._faults.get(case, ())], None
                try:
                    plan, values = self.plan(case, faults)
                    ready = Specialisation(self._executor(plan, values), values, self._draws)
                except FaultError as error:
                    if set(error.faults) <= set(faults):  # or this would never end
                        raise DeviceError(str(error)) from None
                    self._record(case, error.faults, plan)
                    continue
                alike = [each for each in self.cases if each.part == case.part]
                if len(alike) >= _MOST_CASES_OF_A_PART:
                    del self.cases[alike[0]]
                elif len(self.cases) >= _MOST_CASES:
                    del self.cases[next(iter(self.cases))]
                self.cases[case] = ready
                if moved := [x for x in plan.steps if x.faults]:
                    placer = Placer(self.constraints, plan.faults)
                    self._warn(
                        (node, replace(placer.choose(node), options=(step.device,)))
                        for step in moved
                        for node in step.origins
                    )
            return self.cases[case]

    def _executor(self, plan: Plan, values: Values) -> Executor:
        users = [case for case, ready in self.cases.items() if ready.executor.plan is plan]
        old = self.cases[users[-1]].executor if users else None
        if old is None or not old.is_elastic:
            return self._load(plan, values, None)
        if old.holds(values):
            return old
        new = self._load(plan, values, old)
        for case in users:
            self.cases.pop(case, None)
        return new

    def _load(self, plan: Plan, values: Values, outgrown: Executor | None) -> Executor:
        """If a budget has no room, the other shapes give theirs up, once their calls end."""
        deadline, weights = time.monotonic() + _PATIENCE_SECONDS, self._source.weights
        while True:
            try:
                return Executor(plan, values, weights, self._machine, self.holdings, outgrown)
            except OverBudgetError as error:
                why = str(error)
            self.cases.clear()
            gc.collect()
            is_empty = not any(each.account.held for each in self.holdings.values())
            if time.monotonic() > deadline:
                raise DeviceError(why)
            deadline = 0 if is_empty else deadline
            time.sleep(0 if is_empty else 0.01)

    def plans(self) -> list[Plan]:
        """Those to save: the ones in use, and what they would be if no device were absent."""
        with _compiling:
            plans = list(self._saved)
            for case, ready in self.cases.items():
                made = [ready.executor.plan]
                if self._machine.absences:
                    with contextlib.suppress(DeviceError):  # loading can still compile it
                        made.append(self.plan(case, [])[0])
                plans += [each for each in made if each not in plans]
            return plans

    def plan(self, case: CallSignature, faults: Sequence[Fault]) -> tuple[Plan, Values]:
        def suits(name: str, target: object) -> bool:
            here = self._machine.targets[name]
            return target == here or (isinstance(here, Gpu) and target == Gpu(here.kind))

        def fits(plan: Plan, values: Values) -> bool:
            found = {fault for fault in plan.faults if fault.cause not in _FORESEEN}
            if (plan.for_stream, found) != (case.for_stream, set(faults)):
                return False
            budgets = self.constraints.request.budgets
            return all(itertools.starmap(suits, plan.targets.items())) and all(
                Layout(plan.at(values), self._machine).footprint(name) <= budgets[name]
                for name in budgets.keys() & self._machine.devices.keys()
            )

        with _compiling:
            in_use = (ready.executor.plan for ready in reversed(self.cases.values()))
            for plan in {id(plan): plan for plan in (*in_use, *self._saved)}.values():
                if (values := case.served_by(plan)) is not None and fits(plan, values):
                    break
            else:
                plan = self._compile_for(case, Placer(self.constraints, faults))
                values = case.served_by(plan)
                assert values is not None
        # It may have been made where a device was absent for another reason.
        here = {fault: fault for fault in faults}
        if any(here.get(fault, fault).why != fault.why for fault in plan.faults):
            plan = replace(plan, faults=[here.get(fault, fault) for fault in plan.faults])
        return plan, values

    def _record(self, failed: CallSignature, faults: Sequence[Fault], plan: Plan | None) -> None:
        if self.constraints.fallback is None:
            raise DeviceError(f"{faults[0].why}; fallback is off") from None
        for fault in faults:
            there = (x for x in (plan.steps if plan else ()) if x.device == fault.device)
            held = fault.held or tuple(node.name for step in there for node in step.origins)
            scope = None if fault.cause in _LASTING else failed
            if fault not in self._faults.setdefault(scope, []):
                self._faults[scope].append(replace(fault, held=held))
            for case, ready in list(self.cases.items()):
                uses = any(step.device == fault.device for step in ready.executor.plan.steps)
                if uses and scope in (None, case):
                    del self.cases[case]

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
            warnings.warn(message, FallbackWarning, stacklevel=depth_of_user())


def depth_of_user() -> int:
    frame, depth = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "tvmsched":
        frame, depth = frame.f_back, depth + 1
    return depth
