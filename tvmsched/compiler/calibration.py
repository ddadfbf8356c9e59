"""Devices are measured once each with a small probe, or with `measure=True` on the model itself."""

from __future__ import annotations

import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from schedules import hardware
from tvmsched.codegen import cache
from tvmsched.compiler import background, driver
from tvmsched.errors import DeviceError, InputError
from tvmsched.model.specialiser import Specialiser
from tvmsched.partition import costs
from tvmsched.partition.costs import Speed
from tvmsched.partition.placer import Constraints
from tvmsched.runtime.devices.machine import Machine
from tvmsched.runtime.formats.saved import Request, Source
from tvmsched.runtime.plan import HOST, Fault, FaultError, Plan, Shape, is_cpu, signature
from tvmsched.runtime.plan.signature import CallSignature

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 1.0, 3, 40
# Whatever else the machine does only ever adds time.
_QUANTILE = 0.25
_LINKS = 32
# The probe's kernels are too small to be shared between threads, which takes about this long.
_LEAST_LAUNCH = 1e-6
# These are speeds against a product in float32: of depthwise convolutions, of products in bfloat16,
# and of those of bytes, by the products that one instruction adds into a lane.
_WINDOWS, _WINDOWS_ON_POCL, _ROUNDED, _SPARED = 0.35, 0.1, 1.7, 100
_BYTES = {0: 0.5, 2: 1.7, 4: 3.8, 8: 6}
_ROUNDED_IN_TILES, _BYTES_IN_TILES = 4.0, 9.0


class Calibrator:
    """The user's figures come first, then measured ones, and for an absent device typical ones."""

    def __init__(self, source: Source, machine: Machine) -> None:
        self._source, self._machine = source, machine
        self._known: dict[object, Speed] = {}

    def __call__(self, device: str, shapes: Sequence[Shape] | None) -> Speed:
        return replace(self._figures(device, shapes), gains=self._gains(device))

    def _gains(self, device: str) -> list[float]:
        request, target = self._source.request, self._machine.targets.get(device)
        if isinstance(target, hardware.Gpu):
            cores = map(target.tensor_core, (request.precision, "float16", "int8"))
            plain, half, integer = (core.speed if core else 1 for core in cores)
            return [plain, half, integer, _WINDOWS_ON_POCL if target.is_cpu else _WINDOWS, plain]
        isa = (target or self._machine.host(request.precision)).isa
        if isa.has_tiles and isa.rounds:  # Winograd's method is then no quicker
            return [*[_ROUNDED_IN_TILES] * 2, _BYTES_IN_TILES, _WINDOWS, _ROUNDED_IN_TILES]
        usual = _ROUNDED if isa.rounds else 1
        of_bytes = _BYTES_IN_TILES if isa.has_tiles else _BYTES[isa.dot]
        return [usual, usual, of_bytes, _WINDOWS, usual if request.exact else _SPARED]

    def _figures(self, device: str, shapes: Sequence[Shape] | None) -> Speed:
        request = self._source.request
        given = dict(request.costs.get(device, {}))
        if given.get("shapes", listed := list(map(list, shapes or ()))) != listed:
            given = {name: value for name, value in given.items() if name in costs.FIGURES}
        if given.keys() >= set(costs.FIGURES):
            return Speed(**given)
        if device in self._machine.absences:
            is_cpus = self._machine.devices[device].kind == "cpu"
            return replace(costs.TYPICAL_REMOTE if is_cpus else costs.TYPICAL_GPU, **given)
        key = (
            device,
            tuple(shapes) if request.measure and shapes is not None and not given else None,
        )
        if key not in self._known:
            try:
                self._known[key] = self._speed(*key)
            except DeviceError as error:
                if is_cpu(device):
                    raise
                why = str(error).removesuffix("; fallback is off")
                nodes = tuple(node.name for node in self._source.nodes)
                raise FaultError(Fault(device, "run", why, held=nodes)) from None
        return replace(self._known[key], **given)

    def _speed(self, device: str, shapes: tuple[Shape, ...] | None) -> Speed:
        """Return measured figures. CPU devices with as many threads share theirs."""
        found, threads = self._machine.devices[device], self._machine.threads(device)
        identity = "cpu" if is_cpu(device) else (device, found.name), threads
        source = self._source
        model = (
            ()
            if shapes is None
            else (source.program, source.nodes, shapes, source.request.precision)
        )
        key = cache.key("speed", platform.node(), hardware.host_cpu(), identity, *model)
        if key not in self._known:
            if entry := cache.get(key):
                speed = Speed(**entry[0])
            elif shapes is None:
                speed = self._probe(device)
            else:
                probed = replace(self._speed(device, None), gains=self._gains(device))
                speed = self._measure(device, shapes, probed)
            if not entry:
                cache.put(key, asdict(speed), [])
            self._known[key] = speed
        return self._known[key]

    def _run(
        self, source: Source, device: str, shapes: Sequence[Shape], *, is_probe: bool
    ) -> tuple[Plan, list[float], float]:
        """Return a plan for the device, each step's time, and the time of a whole call.

        A probe's times are the least that are seen, since its figures serve every later model.
        """
        fallback, quantile = (None, 0.0) if is_probe else (HOST, _QUANTILE)
        request = Request((device,), fallback=fallback, precision=source.request.precision)
        threads = self._machine.threads(device if is_cpu(device) else HOST)
        constraints, call = (
            Constraints(request, source.nodes, threads),
            CallSignature(tuple(shapes)),
        )
        runner = Specialiser(source, constraints, driver.compiler(source), is_quiet=True)
        if (arrays := runner.made_up(call)) is None:
            raise InputError("measure=True found no inputs that the model accepts: leave it off")
        runner.wait()
        if not is_probe:  # a probe is on the way to a first answer
            background.settle()
        calls: list[float] = []
        while len(calls) < _FEWEST_RUNS or (sum(calls) < _SECONDS and len(calls) < _MOST_RUNS):
            began = time.perf_counter()
            runner.run(call, arrays)
            calls.append(time.perf_counter() - began)
        plan, seconds, _ = runner.timed(
            lambda spans: runner.run(call, arrays, spans=spans)[1],
            max(len(calls) // 2, _FEWEST_RUNS),
            quantile,
        )
        return plan, seconds, float(np.quantile(calls, quantile))

    def _probe(self, device: str) -> Speed:
        from tvmsched.frontends.relay import expr

        def run(*outputs: expr.Expr) -> tuple[Plan, list[float], float]:
            inputs = [x for x in expr.post_order(expr.Tuple(outputs)) if isinstance(x, expr.Var)]
            source = driver.read(expr.Function(inputs, outputs))
            return self._run(
                source, device, next(signature.likely_shapes(source.inputs)), is_probe=True
            )

        def matmul(x: expr.Expr, size: int) -> expr.Expr:
            return x @ np.full((size, size), 1 / size, np.float32)

        chain = [matmul(expr.var("x", shape=(1, 4)), 4)]
        for _ in range(_LINKS):
            chain.append(matmul(chain[-1], 4))
        (_, alone, short), (_, _, long) = run(chain[0]), run(chain[-1])
        launch, waiting = max((long - short) / _LINKS, _LEAST_LAUNCH), max(alone)
        for scale in (1, 4, 8):  # larger, until the matmul dwarfs the cost of timing it
            a, b = expr.var("a", shape=(384 * scale, 384 * scale)), expr.var("b", shape=scale << 20)
            plan, seconds, _ = run(matmul(a, 384 * scale), b + b, b)
            kernels = [(x, t) for x, t in zip(plan.steps, seconds, strict=True) if x.launches]
            (dense, dense_time), (sparse, sparse_time) = kernels
            if dense_time > 10 * waiting or is_cpu(device) or dense_time > 1e-3:
                break
        copies = [
            (plan.buffers[x.copy[0]].size, t)
            for x, t in zip(plan.steps, seconds, strict=True)
            if x.copy
        ]
        size, copying = map(sum, zip(*copies, strict=True))
        bandwidth = sparse.work.moved / max(sparse_time - waiting, sparse_time / 2)
        computing = max(dense_time - waiting - dense.work.moved / bandwidth, dense_time / 2)
        figures = dense.work.contractions / computing / 1e9, bandwidth / 1e9, launch * 1e6
        # Between CPUs a copy waits for nothing, so a longer delay would only be the machine's load.
        delay = costs.TYPICAL_CPU.copy_us if is_cpu(device) else waiting * 1e6
        return Speed(*figures, size / copying / 1e9, delay)

    def _measure(self, device: str, shapes: Sequence[Shape], speed: Speed) -> Speed:
        plan, seconds, whole = self._run(self._source, device, shapes, is_probe=False)
        # A step at a time is slower than all together.
        scale = whole / (sum(seconds) or 1)
        kernels: defaultdict[str, list[float]] = defaultdict(list)
        estimated = measured = copied = copying = 0.0
        for step, each in zip(plan.steps, seconds, strict=True):
            if step.copy:
                copied += speed.copy(plan.buffers[step.copy[0]].size)
                copying += each * scale
            elif step.device == device:
                kernels[costs.label(step.origins)].append(each * scale)
                estimated, measured = estimated + speed.estimate(step.work), measured + each * scale
        slower = copying / copied if copied else 1.0
        return replace(
            speed,
            copy_gbps=speed.copy_gbps / slower,
            copy_us=speed.copy_us * slower,
            kernels={name: statistics.mean(times) for name, times in kernels.items()},
            correction=measured / estimated if estimated else 1.0,
            shapes=list(map(list, shapes)),
        )
