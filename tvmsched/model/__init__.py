"""The compiled model that `compile` and `load` return."""

from __future__ import annotations

import contextlib
import gc
import os
import timeit
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from tvmsched.errors import DeviceError, InputError, NodeError
from tvmsched.model import timing
from tvmsched.model.profile import Profile
from tvmsched.model.specialiser import CallSignature, Specialiser, compiling
from tvmsched.model.stream import Turnstile, pipelined
from tvmsched.model.untraced import untraced
from tvmsched.partition.costs import Costs, Speed, Speeds
from tvmsched.partition.placement import Placement
from tvmsched.partition.placer import Placer
from tvmsched.runtime.devices.machine import Threads
from tvmsched.runtime.execution.workspace import Turns
from tvmsched.runtime.formats import saved
from tvmsched.runtime.formats.archive import as_path
from tvmsched.runtime.plan import HOST, FaultError, Plan, Shape, signature

if TYPE_CHECKING:
    from tvm.runtime.module import BenchmarkResult

_PROFILE_RUNS = 11


class Model:
    """A compiled model. Get one from `ts.compile` or `ts.load`, and call it on arrays."""

    def __init__(
        self, source: saved.Source, specialiser: Specialiser, speeds: Speeds, threads: Threads
    ) -> None:
        self._source, self._specialiser, self._speeds = source, specialiser, speeds
        self._machine, self._threads = specialiser.constraints.machine, threads
        self._latest: Sequence[CallSignature] = ()
        if all(spec.is_fixed for spec in source.inputs):
            self._latest = [CallSignature(next(signature.likely_shapes(source.inputs)))]
            specialiser.specialise(self._latest[0])

    @property
    def inputs(self) -> tuple[signature.Input, ...]:
        """The name, dtype and shape of each input, in order."""
        return self._source.inputs

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._source.outputs

    @property
    def threads(self) -> int:
        return self._machine.threads(HOST)

    @property
    def placement(self) -> Placement:
        """Where each step runs, and why, for the sizes and branches of the latest call."""
        return self._placement(self._specialiser.whole(self._path()))

    @property
    def intended_placement(self) -> Placement:
        """What `placement` would be if no device were absent or had failed."""
        return self._placement(self._specialiser.whole(self._path(), intended=True))

    @property
    def memory(self) -> dict[str, int]:
        """The bytes that it holds on each device: weights, activations and scratch."""
        gc.collect()
        return {name: each.account.held for name, each in self._specialiser.holdings.items()}

    @property
    def costs(self) -> Costs:
        """The figures for its devices that placement goes by."""
        speeds = {name: self._speed(name, self._path()[0].shapes) for name in self._machine.devices}
        table = Costs({name: asdict(speed) for name, speed in speeds.items()})
        for figures in (figures for figures in table.values() if not figures["kernels"]):
            del figures["kernels"], figures["correction"], figures["shapes"]
        return table

    def _speed(self, device: str, shapes: Sequence[Shape] | None) -> Speed:
        try:
            with compiling():
                return self._speeds(device, shapes)
        except FaultError as error:
            raise DeviceError(f"cannot measure {device}: {error}") from None

    def _placement(self, plan: Plan) -> Placement:
        return Placement(plan, self._source, self._specialiser.constraints, self._speed)

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> list[np.ndarray]:
        """Run on inputs given by position or name. The caller owns the arrays returned."""
        return self._run(*self._prepare(args, kwargs))

    def _run(
        self, case: CallSignature, arrays: Sequence[np.ndarray], turns: Turns | None = None
    ) -> list[np.ndarray]:
        results, self._latest = self._specialiser.run(case, arrays, None, turns)
        return results

    def stream(self, requests: Iterable[Any]) -> Iterator[list[np.ndarray]]:
        """Yield each request's outputs in order, with several in flight on different devices.

        A request is a mapping of inputs by name, a tuple or list of them, or the only one.
        """
        if isinstance(requests, Mapping) or not isinstance(requests, Iterable):
            raise InputError("stream takes a sequence of requests, such as a list of arrays")
        constraints, processor = self._specialiser.constraints, self._machine.processor
        present = [x for x in self._machine.working if x not in self._machine.absences] or [HOST]
        gates = {processor(name): Turnstile() for name in self._machine.devices}
        lanes = len(set(map(processor, present)))
        has_choice = lanes > 1 and bool(Placer(constraints).priced())

        def prepare(numbered: tuple[int, Any]) -> Callable[[], list[np.ndarray]]:
            number, request = numbered
            several = request if isinstance(request, tuple | list) else [request]
            given = ((), request) if isinstance(request, Mapping) else (several, {})
            case, arrays = self._prepare(*given, for_stream=has_choice)
            arrays = [array.copy() for array in arrays]  # a source may fill one buffer again
            return lambda: self._run(case, arrays, lambda name: gates[processor(name)].turn(number))

        return pipelined(enumerate(requests), prepare, 2 * lanes)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self.inputs)
        return f"<tvmsched.Model ({inputs}) -> {', '.join(self.output_names)}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file with the model, its weights and the code compiled so far."""
        saved.save(as_path(path), self._source, self._specialiser.plans())

    def time_evaluator(
        self, number: int = 10, repeat: int = 3, min_repeat_ms: float = 0
    ) -> Callable[..., BenchmarkResult]:
        """A function that times calls on its arguments, in seconds each, after one to warm up.

        Each of `repeat` results is the mean of `number` calls, or of as many more as it takes to
        fill `min_repeat_ms`.
        """
        measure = timing.evaluator(number, repeat, min_repeat_ms)

        def evaluate(*args: Any, **kwargs: Any) -> BenchmarkResult:
            return measure(lambda count: timeit.timeit(lambda: self(*args, **kwargs), number=count))

        return evaluate

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time each kernel and copy in its place in the model: the median of several runs."""
        plan, seconds, spans = self._specialiser.timed(*self._prepare(args, kwargs), _PROFILE_RUNS)
        return Profile(self._placement(plan), seconds, spans)

    def _prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, for_stream: bool = False
    ) -> tuple[CallSignature, list[np.ndarray]]:
        arrays = signature.bind(self._source.inputs, args, kwargs)
        case = CallSignature(tuple(array.shape for array in arrays), for_stream)
        if case not in self._specialiser.cases:
            signature.check_shapes(self._source.inputs, case.shapes)
            try:
                self._specialiser.specialise(case)
            except NodeError as error:
                pairs = zip(self.inputs, case.shapes, strict=True)
                given = ", ".join(f"{spec.name!r} {shape}" for spec, shape in pairs)
                raise InputError(f"the model can't take the shapes {given}: {error}") from None
        return case, arrays

    def _path(self) -> Sequence[CallSignature]:
        if self._latest:
            return self._latest
        for case in map(CallSignature, signature.likely_shapes(self.inputs)):
            with contextlib.suppress(NodeError):
                self._specialiser.specialise(case)
                self._latest = [case]
                return self._latest
        raise InputError("the model's sizes are free: call it first, or fix them with shapes=")
