"""From a Graph to a Plan: place, simplify, fuse, schedule each kernel, generate code."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from schedules.hardware import Cpu, Gpu
from topi_ext import sizes
from tvmsched.codegen import llvm, runner
from tvmsched.compiler.planner import Cache, Function, Planner
from tvmsched.errors import DeviceError, UnsupportedError, reason
from tvmsched.graph.graph import Graph
from tvmsched.graph.operators import Dataflow, Kind, Operator, to_dataflow
from tvmsched.graph.passes.batch_norm import fold_batch_norm
from tvmsched.graph.passes.fusion import AtOnce, Kernel, fuse
from tvmsched.partition.automatic import Decision, Optimiser, Piece
from tvmsched.partition.costs import Speed
from tvmsched.partition.placer import Placer
from tvmsched.runtime.execution.context import Layout
from tvmsched.runtime.host import cpu as host
from tvmsched.runtime.plan import HOST, Fault, FaultError, Plan, Result, Step, Work, is_cpu
from tvmsched.runtime.plan.sizing import Sizing

Progress = Callable[[int, int], None]
"""Told how many kernels have their code, and of how many."""

_MOST_COMPILE_THREADS = 8


def build_plan(
    graph: Graph,
    cpu: Cpu,
    placer: Placer,
    speeds: Mapping[str, Speed],
    for_stream: bool,
    progress: Progress,
) -> Plan:
    """`speeds` has the devices that some node must choose between.

    If there is no code for some of a GPU's kernels, it raises a FaultError that names them all.
    """
    flow, placer = _supported(graph, placer)
    budgets, kept = placer.constraints.request.budgets, Cache()
    if not (speeds or budgets):
        return _Draft(graph, flow, Decision(placer, []), cpu, kept).compiled(progress)
    optimiser = Optimiser(_pieces(flow, placer), placer, speeds)
    while True:
        decision = optimiser.decide(for_stream=for_stream)
        flow = to_dataflow(fold_batch_norm(graph, decision.placer.device_of))
        needs = _Draft(graph, flow, decision, cpu, kept).footprints() if budgets else {}
        if not (over := [device for device, size in needs.items() if size > budgets[device]]):
            return _Draft(graph, flow, decision, cpu, kept).compiled(progress)
        for device in over:
            optimiser.tighten(device, needs[device])


def _varying(flow: Dataflow) -> list[Operator]:
    return [operator for operator in flow.operators if not operator.results[0].constant]


def _supported(graph: Graph, placer: Placer) -> tuple[Dataflow, Placer]:
    """Bar each operator that a call must compute from the devices that can't do it."""
    targets = placer.constraints.machine.targets
    while True:
        flow = to_dataflow(fold_batch_norm(graph, lambda node, p=placer: p.choose(node).options))  # type: ignore[misc]
        refused: dict[tuple[str, str], dict[str, None]] = {}
        for operator in _varying(flow):
            for device in placer.choose(operator.origins[0]).options:
                if isinstance(gpu := targets.get(device), Gpu) and (why := _refusal(operator, gpu)):
                    names = refused.setdefault((device, f"{device} {why}"), {})
                    names.update(dict.fromkeys(origin.name for origin in operator.origins))
        if not refused:
            return flow, placer
        more = (Fault(on, "unsupported", why, tuple(x)) for (on, why), x in refused.items())
        placer = Placer(placer.constraints, (*placer.faults, *more))


def _refusal(operator: Operator, gpu: Gpu) -> str | None:
    if operator.kind is Kind.OPAQUE:
        return f"does not support {operator.origins[-1].operator}, whose loops are serial"
    dtypes = {value.dtype for value in (*operator.operands, *operator.results)}
    return next((f"does not support {dtype}" for dtype in gpu.lacks if dtype in dtypes), None)


def _at_once(placer: Placer, options: Mapping[Operator, Sequence[str]]) -> AtOnce:
    processor = placer.constraints.machine.processor
    return lambda a, b: len({processor(x) for x in (*options[a], *options[b])}) > 1


def _pieces(flow: Dataflow, placer: Placer) -> list[Piece]:
    """The inputs, and then the kernels that operators with the same options would fuse into."""
    choices = {operator: placer.choose(operator.origins[0]) for operator in _varying(flow)}
    pieces = [Piece(sizes.example(value.nbytes)) for value in flow.inputs]
    makers = {value: i for i, value in enumerate(flow.inputs)}
    labels = {operator: (x.options, x.is_pinned) for operator, x in choices.items()}
    at_once = _at_once(placer, {operator: x.options for operator, x in choices.items()})
    for kernel in fuse(flow, labels, at_once):
        if kernel.anchor in choices:
            piece = Piece(
                sizes.example(sum(value.nbytes for value in kernel.results)),
                kernel.origins,
                kernel.anchor.origins[0],
                Work(*sizes.examples(kernel.work)),
                sum(value.nbytes for value in kernel.operands if value.constant),
                [makers[value] for value in kernel.operands if not value.constant],
                any(value in flow.results for value in kernel.results),
            )
            makers |= dict.fromkeys(kernel.results, len(pieces))
            pieces.append(piece)
    return pieces


class _Draft:
    """A placed graph. It can be asked for its footprints, or for its plan, once."""

    def __init__(
        self, graph: Graph, flow: Dataflow, decision: Decision, cpu: Cpu, kept: Cache
    ) -> None:
        self._graph, self._flow, self._decision, self._cpu = graph, flow, decision, cpu
        self._placer, self._machine = decision.placer, decision.placer.constraints.machine
        self._devices = {x: self._placer.device_of(x.origins[0]) for x in _varying(flow)}
        at_once = _at_once(self._placer, {x: [device] for x, device in self._devices.items()})
        self._steps = {kernel: self._step(kernel) for kernel in fuse(flow, self._devices, at_once)}
        request = self._placer.constraints.request
        self._planner = Planner(flow, self._steps, cpu, self._machine.targets, kept, request)
        self._formulas = kept.formulas
        self._faults: list[Fault] = []

    def _step(self, kernel: Kernel) -> Step:
        placer, device = self._placer, self._devices.get(kernel.anchor)
        if device is None:
            return Step(HOST, "constant", kernel.origins)
        members = [x for x in (kernel.anchor, *kernel.operators) if x in self._devices]
        choice = placer.explain([node for operator in members for node in operator.origins])
        # A view of a constant joins its reader wherever it is pinned: it has nothing to compute.
        origins = [node for node in kernel.origins if placer.device_of(node) == device]
        faults = [placer.faults.index(fault) for fault in choice.faults]
        return Step(device, choice.reason, origins, kernel.work, faults=faults)

    @contextlib.contextmanager
    def _blaming(self, kernel: Kernel) -> Iterator[None]:
        step = self._steps[kernel]
        try:
            yield
        except Exception as error:  # TVM raises many types, each meaning that it can't
            if is_cpu(step.device):
                nodes = ", ".join(f"{node.name!r} ({node.operator})" for node in kernel.origins)
                why = f"cannot generate code for {nodes}: {reason(error)}"
                raise UnsupportedError(why) from error
            detail = str(error) if isinstance(error, DeviceError) else reason(error)
            names = tuple(node.name for node in step.origins)
            why = f"{step.device} cannot build a kernel: {detail}"
            self._faults.append(Fault(step.device, "build", why, names, names))

    def _schedule(self, kernel: Kernel) -> Sequence[Function]:
        with self._blaming(kernel):
            return self._planner.add(kernel, self._steps[kernel])
        self._planner.skip(kernel)
        return ()

    def footprints(self) -> dict[str, int]:
        for kernel in self._steps:
            self._schedule(kernel)
        layout, budgets = (
            Layout(self._plan({}), self._machine),
            self._placer.constraints.request.budgets,
        )
        return {name: layout.footprint(name) for name in budgets if name in self._machine.devices}

    def compiled(self, progress: Progress) -> Plan:
        codes: dict[str, Future[Any]] = {}
        pending: deque[tuple[Kernel, list[Future[Any]]]] = deque()
        # LLVM and nvcc run without the GIL, beside the scheduling of later kernels.
        workers = ThreadPoolExecutor(min(host.usable_cores(), _MOST_COMPILE_THREADS))
        try:
            for scheduled, (kernel, step) in enumerate(self._steps.items(), 1):
                functions, device = self._schedule(kernel), self._machine.devices[step.device]
                for f in (function for function in functions if function.symbol not in codes):
                    if isinstance(f, llvm.Function):
                        codes[f.symbol] = workers.submit(f.compile, self._cpu.isa)
                    else:
                        codes[f.symbol] = workers.submit(f.compile, device)
                pending.append((kernel, [codes[function.symbol] for function in functions]))
                is_last = scheduled == len(self._steps)
                while pending and (is_last or all(code.done() for code in pending[0][1])):
                    oldest, futures = pending.popleft()
                    with self._blaming(oldest):
                        for future in futures:
                            future.result()
                    progress(scheduled - len(pending), len(self._steps))
        finally:
            workers.shutdown(cancel_futures=True)
        return self._plan(codes)

    def _plan(self, codes: Mapping[str, Future[Any]]) -> Plan:
        if self._faults:
            raise FaultError(*self._faults)
        (planner := self._planner).finish()
        made = {symbol: future.result() for symbol, future in codes.items()}
        plan = Plan(
            isa=self._cpu.isa.name,
            targets=self._machine.targets,
            placed_by=self._placer.constraints.key,
            for_stream=False,
            remarks=self._decision.remarks,
            faults=self._placer.faults,
            part=self._graph.part,
            sizing=Sizing(()),
            continuation=self._graph.continuation,
            input_shapes=[value.shape for value in self._flow.inputs],
            results=[Result(value.dtype, value.shape) for value in self._flow.results],
            checks=[check for _, check in self._graph.checks],
            buffers=planner.buffers,
            setup=planner.setup,
            steps=planner.steps,
            objects={symbol: code for symbol, code in made.items() if isinstance(code, bytes)},
            kernels={symbol: code for symbol, code in made.items() if not isinstance(code, bytes)},
            literals=planner.literals,
            runner=runner.compile_runner(self._cpu.isa),
        ).at(self._formulas)
        return replace(plan, sizing=self._formulas.sizing(self._graph.pattern))
