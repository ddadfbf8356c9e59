"""A job is something that can be tuned: a model, or a schedule with knobs."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from schedules import hardware, knobs
from tvmsched import api
from tvmsched.errors import ScheduleError
from tvmsched.runtime import devices
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.formats import saved, tuning
from tvmsched.runtime.formats.archive import as_path
from tvmsched.runtime.formats.tuning import Settings
from tvmsched.runtime.plan import signature


@dataclass(frozen=True)
class Built:
    results: Sequence[np.ndarray]
    spaces: Mapping[str, knobs.Space]
    timed: Callable[[], Mapping[str, float]]
    """This runs the job once more, and gives the seconds in each workload."""


class Job(Protocol):
    def build(self, settings: Settings, device: str) -> Built: ...


@dataclass(frozen=True)
class ModelJob:
    path: str
    """This is the path of a saved model."""
    inputs: Sequence[np.ndarray]
    threads: Any

    def build(self, settings: Settings, device: str) -> Built:
        source, _ = saved.load(as_path(self.path))
        kept = saved.Request(exact=source.request.exact, precision=source.request.precision)
        source = replace(source, request=kept)
        model = api.prepare(source, (), None, self.threads, pin={"*": device}, tuning=settings)
        results = model(*self.inputs)

        def timed() -> Mapping[str, float]:
            plan, seconds, _ = model._timed(self.inputs, {}, 1)
            totals: defaultdict[str, float] = defaultdict(float)
            for step, each in zip(plan.steps, seconds, strict=True):
                totals[step.workload] += each
            return totals

        steps = model._specialiser.whole(model._path()).steps
        return Built(results, {x.workload: dict(x.knobs) for x in steps if x.knobs}, timed)


@dataclass(frozen=True)
class TemplateJob:
    function: Callable[..., Any]
    args: Sequence[Any]
    inputs: Sequence[np.ndarray] | None = None
    _workloads: dict[str, str] = field(default_factory=dict)

    def _lowered(self, config: knobs.Config) -> tuple[Any, knobs.Space]:
        from tvmsched.frontends import operators

        with knobs.set_to(config) as space:
            made = self.function(*self.args)
            if not (isinstance(made, Sequence) and len(made) == 2):
                raise ScheduleError("a template must return a schedule and a list of its arguments")
            return operators.lower(*made), space

    def workload(self, device: str) -> str:
        """Name the workload by the loops that it gives with its knobs left alone."""
        if device not in self._workloads:
            target = devices.device(device)._describe() or hardware.host_cpu()
            self._workloads[device] = tuning.workload(repr(self._lowered({})[0]), target)
        return self._workloads[device]

    def module(self, settings: Settings, device: str) -> tuple[Any, Any, knobs.Space]:
        from tvmsched.frontends import operators

        lowered, space = self._lowered(settings.get(self.workload(device), {}))
        return operators.build(lowered, devices.device(device)), lowered, space

    def build(self, settings: Settings, device: str) -> Built:
        from topi_ext import expr

        module, lowered, space = self.module(settings, device)
        values: list[Any] = []
        for position, each in enumerate(lowered.parameters):
            shape: Any = [expr.constant(size) for size in each.sizes[0]] if each.sizes else [None]
            if self.inputs is not None:
                value = self.inputs[position]
            elif None in shape:
                raise ScheduleError(f"{each.name} has no fixed shape: give the arrays in inputs=")
            else:
                value = signature.made_up(signature.Input(each.name, each.dtype, None), shape, 0)
            values.append(arrays.array(value, device) if each.sizes else value)
        module(*values)
        pairs = zip(values, lowered.parameters, strict=True)
        results, workload = [x.numpy() for x, each in pairs if each.written], self.workload(device)
        start, _ = module._prepare(module.entry_name, values)

        def timed() -> Mapping[str, float]:
            began = time.perf_counter()
            start()
            devices.device(device).sync()
            return {workload: time.perf_counter() - began}

        return Built(results, {workload: space} if space else {}, timed)
