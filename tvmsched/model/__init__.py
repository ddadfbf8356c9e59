"""A Model is what `compile` and `load` return."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import timeit
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tvmsched.errors import DeviceError, Error, InputError, NodeError
from tvmsched.model import arguments, containers, timing
from tvmsched.model.profile import Profile
from tvmsched.model.session import Session
from tvmsched.model.specialiser import Allocate, Path, Specialiser
from tvmsched.model.stream import Turnstile, pipelined
from tvmsched.model.untraced import untraced
from tvmsched.partition.costs import Costs, Speed, Speeds
from tvmsched.partition.placement import Placement
from tvmsched.partition.placer import Placer
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.devices.arrays import Tensor
from tvmsched.runtime.devices.machine import Threads
from tvmsched.runtime.execution.binding import Span, Turns
from tvmsched.runtime.formats import saved
from tvmsched.runtime.formats.archive import as_path
from tvmsched.runtime.plan import HOST, FaultError, Plan, Shape, signature
from tvmsched.runtime.plan.signature import CallSignature, Container, Input

if TYPE_CHECKING:
    from tvm.runtime.module import BenchmarkResult

_PROFILE_RUNS, _PAGE_RUNS = 11, 3
# Each set of defaults that calls give in place of the file's has a model of its own.
_MOST_OVERRIDINGS = 4


class Declared(Protocol):
    """The front end that wrote a source can say what the source declares."""

    def outputs(self, source: saved.Source) -> list[Input]: ...
    def metadata(self, source: saved.Source) -> dict[str, str]: ...


class Model:
    """A model is compiled code and its weights. Get one from `ts.compile` or `ts.load`."""

    def __init__(
        self,
        source: saved.Source,
        specialiser: Specialiser,
        speeds: Speeds,
        threads: Threads,
        declared: Callable[[], Declared],
        remake: Callable[[saved.Source], Model],
    ) -> None:
        self._defaults = {spec.name: spec for spec in source.defaults}
        self._remake = functools.lru_cache(_MOST_OVERRIDINGS)(
            lambda more: remake(replace(source, inputs=(*source.inputs, *more), defaults=()))
        )
        self._source, self._specialiser, self._speeds = source, specialiser, speeds
        self._machine, self._threads = specialiser.constraints.machine, threads
        self._declared, self._stored = declared, signature.as_stored(source.inputs, source.state)
        self._latest: Path = {}
        self._profiled: tuple[Plan, Sequence[float]] | None = None
        if all(spec.is_fixed for spec in source.inputs):
            self._latest = {
                (call := CallSignature(next(signature.likely_shapes(self._stored)))): None
            }
            specs = {spec.name: spec for spec in source.inputs}
            for x in (x for x in specialiser.specialise(call).results if x.replaces):
                signature.check_state(specs[x.replaces], Input(x.name, x.dtype, tuple(x.shape)))
            specialiser.reserve(call)

    @property
    def inputs(self) -> tuple[Input, ...]:
        """Return the name, dtype and shape of each input, in order. State is not among them."""
        state = {each.input for each in self._source.state}
        specs = [spec for spec in self._source.inputs if spec.name not in state]
        return tuple(containers.shown(specs, self._source))

    @property
    def output_names(self) -> tuple[str, ...]:
        specs = [Input(name, "", None) for name in self._tensor_outputs]
        return tuple(spec.name for spec in containers.shown(specs, self._source))

    @property
    def _tensor_outputs(self) -> list[str]:
        state = {each.output for each in self._source.state}
        return [name for name in self._source.outputs if name not in state]

    @functools.cached_property
    def outputs(self) -> tuple[Input, ...]:
        """Return the name, dtype and shape of each output, as `inputs` does."""
        specs = {spec.name: spec for spec in self._declared().outputs(self._source)}
        is_fixed = all(spec.is_fixed for spec in self._source.inputs)
        shown = containers.shown(list(specs.values()), self._source)
        if is_fixed or not all(x.dtype or isinstance(x, Container) for x in shown):
            for call in self._path():
                for x in self._specialiser.specialise(call).results:
                    if x.name in specs and is_fixed and not call.subgraph:
                        specs[x.name] = Input(x.name, x.dtype, tuple(x.shape))
                    elif x.name in specs and not specs[x.name].dtype:
                        specs[x.name] = Input(x.name, x.dtype, (None,) * len(x.shape))
        return tuple(containers.shown([specs[x] for x in self._tensor_outputs], self._source))

    @property
    def metadata(self) -> dict[str, str]:
        """Return the `metadata_props` of the model's file."""
        return self._declared().metadata(self._source)

    @property
    def threads(self) -> int:
        return self._machine.threads(HOST)

    @property
    def placement(self) -> Placement:
        """Return where each step runs, and why, for the sizes and arrays of the latest call."""
        return self._placement(self._specialiser.whole(self._path()))

    @property
    def intended_placement(self) -> Placement:
        """Return what `placement` would be if no device were absent or had failed."""
        return self._placement(self._specialiser.whole(self._path(), intended=True))

    @property
    def memory(self) -> dict[str, int]:
        """Return the bytes held on each device: weights, activations, scratch and state."""
        gc.collect()
        return {name: x.held for name, x in self._specialiser.resources.holdings.items()}

    @property
    def costs(self) -> Costs:
        """Return the figures for the model's devices that placement goes by."""
        speeds = {
            name: self._speed(name, next(iter(self._path())).shapes)
            for name in self._machine.devices
        }
        table = Costs({name: asdict(speed) for name, speed in speeds.items()})
        for figures in table.values():
            del figures["gains"]  # they follow from the hardware, `precision` and `exact`
            if not figures["kernels"]:
                del figures["kernels"], figures["correction"], figures["shapes"]
        return table

    def _speed(self, device: str, shapes: Sequence[Shape] | None) -> Speed:
        try:
            with self._specialiser.lock.held():
                return self._speeds(device, shapes)
        except FaultError as error:
            raise DeviceError(f"cannot measure {device}: {error}") from None

    def _placement(self, plan: Plan) -> Placement:
        measure = functools.partial(self._measured, plan.input_shapes)
        return Placement(plan, self._source, self._specialiser.constraints, self._speed, measure)

    def _measured(self, shapes: Sequence[Shape]) -> tuple[Plan, Sequence[float], str]:
        """Time the steps for inputs of these shapes, unless the latest profile has."""
        if self._profiled and self._profiled[0].input_shapes == shapes:
            return *self._profiled, "Measured times are those of the latest profile."
        call, runner = CallSignature(tuple(shapes)), self._specialiser
        may_not_end = any(node.operator == "Loop" for node in self._source.nodes)
        if may_not_end or (inputs := runner.made_up(call)) is None:
            raise InputError("inputs can't be made up for this model, so call model.profile first")
        plan, seconds, _ = runner.timed(
            lambda spans: runner.run(call, inputs, spans=spans)[1], _PAGE_RUNS
        )
        return (
            plan,
            seconds,
            f"Measured times are medians of {_PAGE_RUNS} runs on made-up inputs.",
        )

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> list[np.ndarray]:
        """Run on inputs given by position or name. The caller owns the arrays returned."""
        if kwargs and not self._defaults.keys().isdisjoint(kwargs):
            return self._overriding(kwargs)(*args, **kwargs)
        inputs = self._bind(args, kwargs)
        results = self._run(self._prepare(inputs), inputs)
        return self._unpacked(results) if self._source.containers else results

    def _overriding(self, names: Iterable[str]) -> Model:
        """Return the model in which those of these names that have defaults are inputs."""
        if self._source.request.budgets:
            raise InputError("a model with a memory budget keeps its defaults: leave them out")
        return self._remake(tuple(x for x in self._source.defaults if x.name in names))

    def _unpacked(self, results: Sequence[Any]) -> list[Any]:
        named = dict(zip(self._source.outputs, results, strict=True))
        return [containers.gathered(self._source, name, named) for name in self.output_names]

    @untraced
    def run(
        self, inputs: Any, *, device: Any = None, outputs: Any = None, out: Any = None
    ) -> list[Any]:
        """Run on a list or a mapping of inputs, which may lie on any device.

        The results are NumPy's arrays, or `ts.Array`s on `device`. `outputs` names the ones to
        give, and `out` maps some of those to arrays that are written in place.
        """
        args, kwargs = arguments.split(inputs)
        if not self._defaults.keys().isdisjoint(kwargs):
            return self._overriding(kwargs).run(inputs, device=device, outputs=outputs, out=out)
        tensors, source = self._bind(args, kwargs), self._source
        parts = containers.parts_of(source, outputs, out) if source.containers else outputs
        given = *args, *kwargs.values()
        where = arguments.Destinations(source.outputs, given, device, parts, out)
        results = where.deliver(self._named(tensors, where.allocate))
        if not source.containers:
            return results
        named = dict(zip(source.outputs if parts is None else parts, results, strict=True))
        names = self.output_names if outputs is None else outputs
        return [containers.gathered(source, name, named) for name in names]

    def session(self, /, **initial: Any) -> Session:
        """Return a session with state of its own: as given by input's name, or else zeros."""
        if self._source.containers:
            raise InputError("a session takes and gives only tensors: call the model itself")
        return Session(self._source, self._specialiser.resources, self._named, initial)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        if self._source.state:
            raise InputError("the model has state, so call a session of it: model.session()(...)")
        if self._source.containers:
            args, kwargs = containers.packed(self._source, args, kwargs), {}
        return arguments.bind(self._source.inputs, args, kwargs)

    def _run(
        self,
        call: CallSignature,
        inputs: Sequence[Tensor],
        allocate: Allocate = arguments.on_host,
        spans: dict[CallSignature, list[Span]] | None = None,
        turns: Turns | None = None,
    ) -> list[Any]:
        results, self._latest = self._specialiser.run(call, inputs, allocate, spans, turns)
        return results

    @property
    def _was_small(self) -> bool:
        """Return whether the latest call was one plan, of too little work to wake helpers for."""
        ready = [self._specialiser.ready.get(call) for call in self._latest]
        return len(ready) == 1 and bool(ready[0] and ready[0].is_small)

    def _named(
        self, inputs: Sequence[Tensor], allocate: Allocate, spans: Any = None
    ) -> dict[str, Any]:
        results = self._run(self._prepare(inputs), inputs, allocate, spans)
        return dict(zip(self._source.outputs, results, strict=True))

    def stream(self, requests: Iterable[Any]) -> Iterator[list[np.ndarray]]:
        """Yield each request's outputs in order, with several in flight on different devices.

        A request is a mapping of inputs by name, a tuple or list of them, or the only one.
        """
        if isinstance(requests, Mapping) or not isinstance(requests, Iterable):
            raise InputError("stream takes a sequence of requests, such as a list of arrays")
        constraints, processor = self._specialiser.constraints, self._machine.processor
        present = [x for x in self._machine.working if x not in self._machine.absences] or [HOST]
        gates = {processor(name): Turnstile() for name in self._machine.devices}
        processors = len(set(map(processor, present)))
        has_choice = processors > 1 and bool(Placer(constraints).priced())

        def prepare(numbered: tuple[int, Any]) -> Callable[[], list[np.ndarray]]:
            number, request = numbered
            several = request if isinstance(request, tuple | list) else [request]
            given = ((), request) if isinstance(request, Mapping) else (several, {})
            # The source of the requests may fill one buffer again.
            inputs = [
                arrays.unwrapped(arrays.array(x, arrays.device_of(x))) for x in self._bind(*given)
            ]
            call = self._prepare(inputs, for_stream=has_choice)
            return lambda: self._unpacked(
                self._run(call, inputs, turns=lambda name: gates[processor(name)].turn(number))
            )

        return pipelined(enumerate(requests), prepare, 2 * processors)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self.inputs)
        return f"<tvmsched.Model ({inputs}) -> {', '.join(self.output_names)}>"

    def wait(self) -> None:
        """Wait until the code compiled so far is optimised, so that the next call is at full speed.

        A model with many kernels gives its first two answers from unoptimised code.
        """
        self._specialiser.wait()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file with the model, its weights and its code, for dynamic shapes too."""
        destination = as_path(path)
        # If no likely sizes suit the model, or its devices fail, its first call will compile.
        with contextlib.suppress(Error):
            self._path()
        saved.save(destination, self._source, self._specialiser.plans())

    def export_library(
        self,
        path: str | os.PathLike[str],
        *,
        bounds: Mapping[str, Any] | None = None,
        name: str | None = None,
        cc: str | None = None,
    ) -> None:
        """Write a shared library that needs neither Python nor TVM, and a C header beside it.

        `bounds` gives each symbolic dimension its largest size, its least and largest, or a range.
        The functions' names start with `name`, or else the file's. `cc` is the C compiler to use.
        """
        from tvmsched.model import export

        export.write(as_path(path), self._source, self._specialiser, bounds, name, cc)

    def time_evaluator(
        self, number: int = 10, repeat: int = 3, min_repeat_ms: float = 0
    ) -> Callable[..., BenchmarkResult]:
        """Return a function that times calls on its arguments, in seconds each, after a warm-up.

        Each of `repeat` results is the mean of `number` calls, or of as many more as it takes to
        fill `min_repeat_ms`.
        """
        measure = timing.evaluator(number, repeat, min_repeat_ms)

        def evaluate(*args: Any, **kwargs: Any) -> BenchmarkResult:
            def step() -> object:
                return (self.session() if self._source.state else self)(*args, **kwargs)

            def timed(count: int) -> float:
                self.wait()  # for what the warm-up compiled
                return timeit.timeit(step, number=count)

            return measure(timed)

        return evaluate

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time each kernel and copy in its place in the model: the median of several runs."""
        plan, seconds, spans = self._timed(args, kwargs, _PROFILE_RUNS)
        self._profiled = plan, seconds
        return Profile(self._placement(plan), seconds, spans)

    def _timed(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], count: int
    ) -> tuple[Plan, list[float], list[Span]]:
        if self._source.containers:
            args, kwargs = containers.packed(self._source, args, kwargs), {}

        def run(spans: dict[CallSignature, list[Span]]) -> Path:
            step = functools.partial(self._named, spans=spans)
            Session(self._source, self._specialiser.resources, step, {})(*args, **kwargs)
            return self._latest

        return self._specialiser.timed(run, count)

    def _prepare(self, inputs: Sequence[Tensor], *, for_stream: bool = False) -> CallSignature:
        call = CallSignature(tuple([tensor.shape for tensor in inputs]), for_stream)
        if call not in self._specialiser.ready:
            signature.check_shapes(self._stored, call.shapes)
            try:
                self._specialiser.specialise(call)
            except NodeError as error:
                signature.check_names(self._stored, call.shapes)
                pairs = zip(self._stored, call.shapes, strict=True)
                given = ", ".join(f"{spec.name!r} {shape}" for spec, shape in pairs)
                raise InputError(f"the model can't take the shapes {given}: {error}") from None
        return call

    def _path(self) -> Path:
        if self._latest:
            return self._latest
        for call in map(CallSignature, signature.likely_shapes(self._stored)):
            with contextlib.suppress(NodeError):
                self._specialiser.specialise(call)
                self._latest = {call: None}
                return self._latest
        raise InputError("the model's shapes are dynamic: call it first, or fix them with shapes=")
