"""This module turns a Graph into a Plan. These are the passes, in order:

1. `fold_batch_norm` folds it into the convolution before it.
2. `to_dataflow` gives each operator its tensor expression.
3. `_supported` and `Optimiser` choose each node's device.
4. `fuse` groups the operators into kernels.
5. `linearise` lays loops and branches out in line.
6. `Planner` schedules each kernel, and adds the buffers and the copies.
7. `codegen` compiles the functions, in the groups and tiers that `Objects` chooses.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, cast

import numpy as np

from schedules.hardware import Cpu, Gpu
from topi_ext import sizes
from tvmsched.codegen import llvm, runner
from tvmsched.compiler import background
from tvmsched.compiler.decoding import Regime
from tvmsched.compiler.objects import Objects
from tvmsched.compiler.pieces import at_once_of, pieces_of
from tvmsched.compiler.planner import Cache, Function, Planner
from tvmsched.compiler.progress import Progress
from tvmsched.errors import DeviceError, UnsupportedError, reason
from tvmsched.graph.graph import Graph, dtype_of
from tvmsched.graph.operators import Dataflow, Kind, Operator, Value, to_dataflow
from tvmsched.graph.passes.batch_norm import fold_batch_norm
from tvmsched.graph.passes.fusion import Kernel, fuse
from tvmsched.graph.passes.linearise import Instruction, Line, Marker, Store, linearise
from tvmsched.partition.automatic import Decision, Optimiser
from tvmsched.partition.costs import Speed
from tvmsched.partition.placer import Placer
from tvmsched.runtime.host import cpu as host
from tvmsched.runtime.host import locks
from tvmsched.runtime.plan import HOST, Fault, FaultError, Origin, Plan, Result, Step, Work, is_cpu
from tvmsched.runtime.plan.sizing import Sizing

_Analyse = Callable[[Callable[[Origin], object]], Dataflow]

# Other operations take about this many times longer than a contraction's.
_SLOWER = 4
# The plan that a prompt gets may pack its arena less well than the one that room was left for.
_SLACK = 0.01


def build_plan(
    name: str,
    graph: Graph,
    cpu: Cpu,
    placer: Placer,
    speeds: Mapping[str, Speed],
    for_stream: bool,
    progress: Progress,
    regime: Regime | None = None,
) -> Plan:
    """Return the plan. `speeds` has the devices that some node must choose between.

    The caller holds `locks.TVM`.
    If there is no code for some of a GPU's kernels, it raises a FaultError that names them all.
    """
    # LLVM and nvcc run without the GIL, beside the analysis and the scheduling of later kernels.
    workers = ThreadPoolExecutor(min(host.usable_cores(), background.MOST_THREADS))
    try:
        code = workers.submit(runner.compile_runner, cpu.isa)
        draft = _placed(graph, cpu, placer, speeds, for_stream, regime)
        plan = draft.compiled(name, workers, progress)
        locks.TVM.give_way(code.exception)
        return replace(plan, runner=code.result())
    finally:
        workers.shutdown(cancel_futures=True)


def _placed(
    graph: Graph,
    cpu: Cpu,
    placer: Placer,
    speeds: Mapping[str, Speed],
    for_stream: bool,
    regime: Regime | None,
) -> _Draft:
    analyse = _analyser(graph)
    flow, placer = _supported(analyse, placer)
    budgets, cache = placer.constraints.request.budgets, Cache()
    if not (speeds or budgets):
        return _Draft(graph, flow, Decision(placer, []), cpu, cache)
    pieces, peak = pieces_of(graph, flow, placer), regime.peak if regime else graph.example

    def draft(decision: Decision) -> _Draft:
        return _Draft(graph, analyse(decision.placer.device_of), decision, cpu, cache)

    def fitted(optimiser: Optimiser, *, leaves_room: bool = False) -> Decision:
        doubled = False
        while True:
            decision = optimiser.decide(for_stream=for_stream)
            needs = draft(decision).footprints(peak, doubled) if budgets else {}
            for device in needs if leaves_room else ():
                if prompt := optimiser.for_a_prompt(device):
                    size = draft(prompt).footprints(peak, False)[device]
                    needs[device] = max(needs[device], size + int(size * _SLACK))
            if not (over := [device for device, size in needs.items() if size > budgets[device]]):
                return decision
            # State that has outgrown a budget gets room to double, so as to be placed seldom.
            grows = bool(graph.state) and not regime
            was_doubled, doubled = doubled, grows and all(map(optimiser.movable, over))
            for device in over if doubled or not was_doubled else ():
                optimiser.tighten(device, needs[device])

    if not regime:
        return draft(fitted(Optimiser(pieces, placer, speeds)))
    if (homes := regime.homes) is None:
        first = Optimiser(pieces, placer, speeds, is_serial=True)
        decision = fitted(first, leaves_room=True)
        if not first.could_gain_by_shipping():
            return draft(decision)
        homes = {node: decision.placer.device_of(node) for x in pieces for node in x.origins}
    return draft(fitted(Optimiser(pieces, placer, speeds, homes, is_serial=True)))


def _analyser(graph: Graph) -> _Analyse:
    """Return what gives a graph's dataflow. Placements that fold the same batch norms share one."""
    flows: dict[object, Dataflow] = {}

    def shape(folded: Graph) -> object:
        bodies = (body for control in folded.controls.values() for body in control.bodies)
        return *(folded.origins.get(x.var) for x in folded.bindings), *map(shape, bodies)

    def analyse(device_of: Callable[[Origin], object]) -> Dataflow:
        if (key := shape(folded := fold_batch_norm(graph, device_of))) not in flows:
            flows[key] = to_dataflow(folded)
        return flows[key]

    return analyse


def _supported(analyse: _Analyse, placer: Placer) -> tuple[Dataflow, Placer]:
    """Bar each operator that a call must compute from the devices that can't do it."""
    targets = placer.constraints.machine.targets
    while True:
        flow = analyse(lambda node, p=placer: p.choose(node).options)  # type: ignore[misc]
        refused: dict[tuple[str, str], dict[str, None]] = {}
        for operator in flow.computed():
            for device in placer.choose(operator.origins[0]).options:
                if isinstance(gpu := targets.get(device), Gpu) and (why := _refusal(operator, gpu)):
                    names = refused.setdefault((device, f"{device} {why}"), {})
                    names.update(dict.fromkeys(origin.name for origin in operator.origins))
        if not refused:
            return flow, placer
        more = (Fault(on, "unsupported", why, tuple(x)) for (on, why), x in refused.items())
        placer = Placer(placer.constraints, (*placer.faults, *more))


def _refusal(operator: Operator, gpu: Gpu) -> str | None:
    if operator.kind is Kind.OPAQUE and not operator.control:
        return f"does not support {operator.origins[-1].operator}, whose loops are serial"
    dtypes = {value.dtype for value in (*operator.operands, *operator.results)}
    return next((f"does not support {dtype}" for dtype in gpu.lacks if dtype in dtypes), None)


class _Draft:
    """A draft is a placed graph. It can be asked for its footprints, or for its plan, once."""

    def __init__(
        self, graph: Graph, flow: Dataflow, decision: Decision, cpu: Cpu, cache: Cache
    ) -> None:
        self._graph, self._flow, self._decision, self._cpu = graph, flow, decision, cpu
        self._placer, self._machine = decision.placer, decision.placer.constraints.machine
        self._devices = {x: self._placer.device_of(x.origins[0]) for x in flow.computed()}
        at_once = at_once_of(self._placer, {x: [device] for x, device in self._devices.items()})
        self._steps = self._placed(linearise(flow, lambda body: fuse(body, self._devices, at_once)))
        request = self._placer.constraints.request
        self._planner = Planner(flow, self._steps, cpu, self._machine.targets, cache, request)
        self._formulas = cache.formulas
        self._faults: list[Fault] = []

    def _placed(self, line: Line) -> dict[Instruction, Step]:
        """Give each instruction its step. A variable lives where a body computes its values."""
        steps: dict[Instruction, Step] = {x: self._step(x) for x in line if isinstance(x, Kernel)}
        makers: dict[tuple[Value, Operator], Step] = {}
        first: dict[Operator, str] = {}
        for kernel, step in steps.items():
            if isinstance(kernel, Kernel) and kernel.anchor in self._devices:
                makers |= {(x, owner): step for x in kernel.results for owner in line[kernel]}
                first = dict.fromkeys(line[kernel], step.device) | first
        stores = [(x, line[x][-1]) for x in line if isinstance(x, Store)]
        homes = {
            x.variable: makers[x.source, owner]
            for x, owner in stores
            if (x.source, owner) in makers
        }
        for each, within in ((x, within) for x, within in line.items() if x not in steps):
            owner = within[-1]
            device = first.get(owner, self._devices[owner])
            if isinstance(each, Marker):
                steps[each] = Step(device if is_cpu(device) else HOST)
            elif isinstance(each, Store):
                device = homes[each.variable].device if each.variable in homes else device
                work = Work(0, 0, 2 * each.source.nbytes)
                steps[each] = Step(device, "keeps a value of its body", owner.origins, work)
        return {each: steps[each] for each in line}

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
    def _blaming(self, kernel: Instruction) -> Iterator[None]:
        step = self._steps[kernel]
        try:
            yield
        except Exception as error:  # TVM raises many types, each meaning that it can't
            if is_cpu(step.device):
                nodes = ", ".join(f"{node.name!r} ({node.operator})" for node in step.origins)
                why = f"cannot generate code for {nodes}: {reason(error)}"
                raise UnsupportedError(why) from error
            detail = str(error) if isinstance(error, DeviceError) else reason(error)
            names = tuple(node.name for node in step.origins)
            why = f"{step.device} cannot build a kernel: {detail}"
            self._faults.append(Fault(step.device, "build", why, names, names))

    def _schedule(self, kernel: Instruction) -> Sequence[Function]:
        locks.TVM.give_way()
        ships = not self._decision.shipped.isdisjoint(self._steps[kernel].origins)
        with self._blaming(kernel):
            return self._planner.add(kernel, self._steps[kernel], ships=ships)
        self._planner.skip(kernel)
        return ()

    def footprints(self, numbers: Sequence[int], doubled: bool) -> dict[str, int]:
        for kernel in self._steps:
            self._schedule(kernel)
        plan, budgets = self._plan({}), self._placer.constraints.request.budgets
        example = plan.sizing.match(numbers)
        assert example is not None
        needs = self._machine.footprints(plan, example, budgets)
        for x in (x for x in plan.results if doubled and x.extends and x.device in needs):
            needs[x.device] += math.prod(map(example, x.shape)) * np.dtype(x.dtype).itemsize
        return needs

    def compiled(self, name: str, workers: Executor, progress: Progress) -> Plan:
        codes: dict[str, Future[Any]] = {}
        pending: deque[tuple[Instruction, list[Future[Any]]]] = deque()
        objects, optimiser = Objects(name, self._cpu.isa, workers, *self._effort()), None
        for scheduled, (kernel, step) in enumerate(self._steps.items(), 1):
            functions, device = self._schedule(kernel), self._machine.devices[step.device]
            for f in (function for function in functions if function.symbol not in codes):
                if isinstance(f, llvm.Function):
                    codes[f.symbol] = objects.add(f)
                else:
                    codes[f.symbol] = workers.submit(cast(Any, f.compile), device)
            pending.append((kernel, [codes[function.symbol] for function in functions]))
            if is_last := scheduled == len(self._steps):
                optimiser = objects.close()
            while pending and (is_last or all(code.done() for code in pending[0][1])):
                oldest, futures = pending.popleft()
                locks.TVM.give_way(functools.partial(wait, futures))
                with self._blaming(oldest):
                    for future in futures:
                        future.result()
                progress(scheduled - len(pending), len(self._steps))
        return replace(self._plan(codes), optimiser=optimiser)

    def _effort(self) -> tuple[int, int]:
        """Return about how many different kernels this machine runs, and their operations."""
        own = [k for k, x in self._steps.items() if isinstance(k, Kernel) and is_cpu(x.device)]
        kinds = {
            (len(k.operators), *(sizes.examples(x.shape) for x in (*k.operands, *k.results)))
            for k in own
        }
        work = (Work(*sizes.examples(self._steps[k].work)) for k in own)
        return len(kinds), sum(x.contractions + _SLOWER * x.others for x in work)

    def _results(self) -> list[Result]:
        graph, flow, planner, results = self._graph, self._flow, self._planner, []
        inputs = dict(zip(graph.input_names, flow.inputs, strict=True))
        dtypes = dict(zip(graph.output_names, map(dtype_of, graph.outputs), strict=False))
        appended = {x.results[0]: x.extends for x in flow.operators if x.extends}
        for name, value in zip(
            itertools.chain(graph.output_names, itertools.repeat("")), flow.results, strict=False
        ):
            state = graph.state[name].input if name in graph.state else ""
            extends = inputs.get(state) is appended.get(value, value)
            # State that is passed on unchanged stays where it is read.
            device = planner.writers.get(value) or next(
                iter(planner.readers[value] if extends else ()), HOST
            )
            dtype = dtypes.get(name, value.dtype)  # a narrow type's Value has only its bits
            results.append(Result(name, dtype, value.shape, device, state, extends))
        return results

    def _plan(self, codes: Mapping[str, Future[Any]]) -> Plan:
        if self._faults:
            raise FaultError(*self._faults)
        graph, planner, results = self._graph, self._planner, self._results()
        inputs = set(self._flow.inputs)
        planner.finish(
            [i for i, x in enumerate(results) if x.extends and self._flow.results[i] in inputs]
        )
        made = {symbol: future.result() for symbol, future in codes.items()}
        plan = Plan(
            isa=self._cpu.isa.name,
            cores=self._cpu.cores,
            targets=self._machine.targets,
            placed_by=self._placer.constraints.key,
            remarks=self._decision.remarks,
            faults=self._placer.faults,
            subgraph=graph.subgraph,
            inputs=graph.input_names,
            sizing=Sizing(()),
            continuation=self._graph.continuation,
            input_shapes=[value.shape for value in self._flow.inputs],
            results=results,
            checks=[check for _, check in self._graph.checks],
            buffers=planner.buffers,
            setup=planner.setup,
            steps=planner.steps,
            objects={symbol: code for symbol, code in made.items() if isinstance(code, bytes)},
            kernels={symbol: code for symbol, code in made.items() if not isinstance(code, bytes)},
            literals=planner.literals,
            runner=b"",
        ).at(self._formulas)
        return replace(plan, sizing=self._formulas.sizing(self._graph.pattern))
