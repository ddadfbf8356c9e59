"""Schedules kernels in order, and lays out their buffers, launches and copies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tvm import ir
from tvm.tirx import Var

import schedules.cpu
import schedules.gpu
from schedules import knobs
from schedules.hardware import Cpu, Gpu
from schedules.loops import SIZES
from schedules.program import Argument, Scheduled
from topi_ext import sizes
from tvmsched.codegen import device_kernels, llvm
from tvmsched.codegen.formulas import Formulas
from tvmsched.graph.operators import Dataflow, Value
from tvmsched.graph.passes.fusion import Kernel
from tvmsched.runtime.formats import tuning
from tvmsched.runtime.formats.saved import Request
from tvmsched.runtime.host.memory import aligned
from tvmsched.runtime.plan import CONSTANT, HOST, Buffer, Launch, Step, is_cpu

Function = llvm.Function | device_kernels.GpuFunction | device_kernels.RemoteFunction


@dataclass(frozen=True)
class _Stored:
    buffer: int
    order: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Cache:
    """What the planners of one graph share."""

    scheduled: dict[object, tuple[Scheduled, list[Function], knobs.Space]] = field(
        default_factory=dict
    )
    formulas: Formulas = field(default_factory=Formulas)


class Planner:
    """Each kernel is scheduled for the layouts that earlier ones chose, on whichever device.

    So a copy moves plain bytes, and the kernel that reads it converts the layout as it goes. A
    value's copies follow its kernel, one to each other device that reads it.
    """

    def __init__(
        self,
        flow: Dataflow,
        kernels: Mapping[Kernel, Step],
        cpu: Cpu,
        targets: Mapping[str, Cpu | Gpu],
        kept: Cache,
        request: Request,
    ) -> None:
        self._cpu, self._targets, self._request = cpu, targets, request
        self._scheduled, self._formulas = kept.scheduled, kept.formulas
        self._tables: dict[str, int] = {}
        self._scratch: dict[str, int] = {}
        self.buffers: list[Buffer] = []
        self.literals: list[bytes] = []
        self.setup: list[Launch] = []
        self.steps: list[Step] = []
        self._results = flow.results
        self._outputs = {value: i for i, value in reversed(list(enumerate(flow.results)))}
        self._stored: dict[Value, _Stored] = {}
        self._copies: dict[tuple[Value, str], int] = {}
        self._delivered: set[int] = set()
        self._readers: defaultdict[Value, dict[str, None]] = defaultdict(dict)
        for kernel, step in kernels.items():
            for value in kernel.operands:
                self._readers[value][step.device] = None
        for position, value in enumerate(flow.inputs):
            self._stored[value] = _Stored(self._new("input", value.nbytes, position))
            self._distribute(value)

    def add(self, kernel: Kernel, step: Step) -> Sequence[Function]:
        """`step` says where it runs and why. It gets its launches here."""
        inputs, outputs = kernel.define()
        homes = [self._home(value) for value in inputs]
        layouts = [(x.order, self.buffers[x.buffer].kind in CONSTANT) for x in homes]
        target = self._targets.get(step.device)
        what = ir.save_json([list(inputs.values()), outputs]), layouts, kernel.row_major
        workload = tuning.workload(ascii((*what, self._request.exact)), target or self._cpu)
        if (key := (workload, target)) not in self._scheduled:
            arguments = [Argument(x, *how) for x, how in zip(inputs.values(), layouts, strict=True)]
            with knobs.set_to(self._request.tuning.get(workload, {})) as space:
                made = self._schedule(arguments, outputs, target, not kernel.row_major)
            self._scheduled[key] = *made, space
        scheduled, functions, space = self._scheduled[key]
        step = replace(step, workload=workload, knobs=space)

        numbers = {
            at.buffer: self._copies.get((value, step.device), home.buffer)
            for value, home, at in zip(inputs, homes, scheduled.inputs, strict=True)
        }
        results = list(zip(kernel.results, scheduled.outputs, strict=True))
        for value, at in results:
            if value in self._outputs and not (target or value.constant):
                numbers[at.buffer] = self._output(self._outputs[value])
        launches = [x for each in functions for x in self._launch(each, numbers, step.device)]
        if launches:
            self.steps.append(replace(step, operations=scheduled.operations, launches=launches))
        for value, at in results:
            if at.buffer not in numbers:  # it is empty, so nothing writes it
                numbers[at.buffer] = self._literal(b"")
            self._stored[value] = _Stored(numbers[at.buffer], at.order)
            self._distribute(value)
        return functions

    def skip(self, kernel: Kernel) -> None:
        """Go on past a kernel that failed, to find any others that do."""
        for value in kernel.results:
            self._stored[value] = _Stored(self._new("temporary", value.nbytes))

    def finish(self) -> None:
        """Fill in the outputs that are inputs, constants or repeats."""
        for position, value in enumerate(self._results):
            if position not in self._delivered:
                source = self._copies.get((value, HOST), self._home(value).buffer)
                self._copy([source, self._output(position)], "to an output")
        for number in self._tables.values():
            self.buffers[number] = replace(self.buffers[number], size=8 * len(self._formulas.table))

    def _schedule(
        self,
        arguments: Sequence[Argument],
        outputs: Sequence[object],
        target: Cpu | Gpu | None,
        free: bool,
    ) -> tuple[Scheduled, list[Function]]:
        if isinstance(target, Gpu):
            made = schedules.gpu.schedule(arguments, outputs, target, self._cpu, free_layout=free)
        else:
            cpu, exact = target or self._cpu, self._request.exact
            made = schedules.cpu.schedule(arguments, outputs, cpu, free_layout=free, exact=exact)
        pairs = zip(arguments, made.inputs, strict=True)
        unchanging = {at.buffer for argument, at in pairs if argument.constant}
        functions: list[Function] = []
        slots = self._formulas.slot
        for phase in made.phases:
            # Weights are packed here, even for another machine.
            once = unchanging.issuperset(phase.buffers[len(phase.writes) :]) and not phase.on_gpu
            unchanging.update(phase.writes if once else ())
            if once or target is None:
                functions.append(llvm.Function.of(phase, self._cpu.isa, slots))
            elif isinstance(target, Gpu):
                functions.append(device_kernels.GpuFunction.of(phase, target.kind, slots))
            else:
                functions.append(device_kernels.RemoteFunction.of(phase, target.isa, slots))
        return made, functions

    def _new(self, kind: str, size: sizes.Extent, source: object = None, device: str = HOST) -> int:
        self.buffers.append(Buffer(kind, size, source, device))
        return len(self.buffers) - 1

    def _literal(self, data: bytes) -> int:
        self.literals.append(data)
        return self._new("literal", len(data), len(self.literals) - 1)

    def _output(self, position: int) -> int:
        self._delivered.add(position)
        return self._new("output", self._results[position].nbytes, position)

    def _home(self, value: Value) -> _Stored:
        if value not in self._stored:
            if value.literal is not None:
                self._stored[value] = _Stored(self._literal(value.literal.tobytes()))
            else:
                self._stored[value] = _Stored(self._new("weight", value.nbytes, value.weight))
        return self._stored[value]

    def _distribute(self, value: Value) -> None:
        source = self._stored[value].buffer
        home = self.buffers[source]
        if home.kind in CONSTANT or not home.size:
            return
        why = f"from {home.device}"
        if value in self._outputs and not is_cpu(home.device):
            source = self._copy([source, self._output(self._outputs[value])], why)
            self._copies[value, HOST] = source
        # A CPU's copy goes first, so that a second GPU can be filled from it.
        for device in sorted(self._readers[value], key=lambda name: not is_cpu(name)):
            if is_cpu(device) and self.buffers[source].kind != "temporary":
                self._copies[value, device] = source
            elif device != home.device:
                path = [source, self._new("temporary", home.size, device=device)]
                if not any(is_cpu(self.buffers[b].device) for b in path):
                    path.insert(1, self._new("temporary", home.size))
                self._copies[value, device] = self._copy(path, why)
                if not is_cpu(self.buffers[source].device):
                    source = path[1]

    def _copy(self, path: list[int], why: str) -> int:
        target = self.buffers[path[-1]]
        if target.size:
            self.steps.append(Step(target.device, f"copy {why}", copy=path))
        return path[-1]

    def _launch(self, function: Function, numbers: dict[Var, int], device: str) -> list[Launch]:
        """What reads only constants, as packing weights does, goes to the setup instead."""
        if function.buffers[-1].same_as(SIZES):
            numbers[SIZES] = self._table_on(device)
        kinds = {self.buffers[numbers[x]].kind for x in function.buffers if x in numbers}
        once = kinds <= CONSTANT and isinstance(function, llvm.Function)
        for memory in function.buffers[: function.writes]:
            if memory not in numbers:
                kind, where = ("derived", HOST) if once else ("temporary", device)
                numbers[memory] = self._new(kind, llvm.byte_size(memory), device=where)
        buffers = [numbers[memory] for memory in function.buffers]
        if isinstance(function, device_kernels.RemoteFunction):
            buffers.append(self._scratch_on(device, function.scratch))
        slot = None if sizes.is_fixed(function.tasks) else self._formulas.slot(function.tasks)
        counts = function.writes, function.tasks, function.scratch
        launch = Launch(function.symbol, buffers, *counts, slot)
        if once:
            self.setup.append(launch)
        return [] if once else [launch]

    def _table_on(self, device: str) -> int:
        """The call's sizes. How many there are is known at the end."""
        device = HOST if is_cpu(device) else device
        if device not in self._tables and device == HOST:
            self._tables[HOST] = self._new("sizes", 1)
        elif device not in self._tables:
            path = [self._table_on(HOST), self._new("temporary", 1, device=device)]
            self._tables[device] = self._copy(path, "of the sizes")
        return self._tables[device]

    def _scratch_on(self, device: str, each: sizes.Extent) -> int:
        """One buffer, which grows to suit all of a remote CPU's kernels."""
        if device not in self._scratch:
            self._scratch[device] = self._new("temporary", 1, device=device)
        number, cores = self._scratch[device], getattr(self._targets[device], "cores", 1)
        size = sizes.maximum(self.buffers[number].size, aligned(each) * cores)
        self.buffers[number] = replace(self.buffers[number], size=size)
        return number
