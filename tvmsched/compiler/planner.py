"""This module schedules kernels in order, and lays out their buffers, launches and copies."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tvm_ffi
from tvm import ir, te, tirx
from tvm.tirx import Expr, Var

import schedules.cpu
import schedules.gpu
from schedules import knobs
from schedules.hardware import Cpu, Gpu
from schedules.loops import SIZES, Phase
from schedules.program import Argument, Scheduled
from topi_ext import expr, sizes, tensors, transform
from tvmsched.codegen import device_kernels, llvm
from tvmsched.codegen.formulas import Formulas
from tvmsched.graph.graph import placeholder
from tvmsched.graph.operators import Dataflow, Value
from tvmsched.graph.passes.fusion import Kernel
from tvmsched.graph.passes.linearise import Instruction, Marker, Store
from tvmsched.runtime.formats import tuning
from tvmsched.runtime.formats.saved import Request
from tvmsched.runtime.plan import CONSTANT, HOST, Buffer, Launch, Step, is_cpu

Function = llvm.Function | device_kernels.GpuFunction | device_kernels.RemoteFunction

# A store into a stack or a cache reads its row from this.
_ROW = expr.buffer("row", 1, expr.INDEX)


@dataclass(frozen=True)
class _Stored:
    buffer: int
    order: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Cache:
    """The planners that try placements of one graph share their schedules and their formulas."""

    scheduled: dict[object, tuple[Scheduled, list[Function], knobs.Space]] = field(
        default_factory=dict
    )
    symbols: dict[object, str] = field(default_factory=dict)
    """Kernels that differ may have a function in common, which keeps the name that it got first."""
    formulas: Formulas = field(default_factory=Formulas)


def _reads(instruction: Instruction) -> Sequence[Value]:
    if isinstance(instruction, Store):
        return [instruction.source, *filter(None, [instruction.position])]
    return instruction.operands


class Planner:
    """Each kernel is scheduled for the layouts that earlier ones chose, on whichever device.

    So a copy moves plain bytes, and the kernel that reads it converts the layout as it goes. A
    value's copies follow its kernel, one to each other device that reads it.
    """

    def __init__(
        self,
        flow: Dataflow,
        steps: Mapping[Instruction, Step],
        cpu: Cpu,
        targets: Mapping[str, Cpu | Gpu],
        cache: Cache,
        request: Request,
    ) -> None:
        self._cpu, self._targets, self._request = cpu, targets, request
        self._scheduled, self._formulas = cache.scheduled, cache.formulas
        self._symbols = cache.symbols
        self._tables: dict[str, int] = {}
        self.buffers: list[Buffer] = []
        self.literals: list[bytes] = []
        self.setup: list[Launch] = []
        self.steps: list[Step] = []
        self._results = flow.results
        self._outputs = {value: i for i, value in reversed(list(enumerate(flow.results)))}
        self._stored: dict[Value, _Stored] = {}
        self._copies: dict[tuple[Value, str], int] = {}
        self._delivered: set[int] = set()
        self.readers: defaultdict[Value, dict[str, None]] = defaultdict(dict)
        self.writers: dict[Value, str] = {}
        for instruction, step in steps.items():
            for value in _reads(instruction):
                self.readers[value][step.device] = None
        for position, value in enumerate(flow.inputs):
            self._stored[value] = _Stored(self._new("input", value.nbytes, position))
            self._distribute(value)

    def add(
        self, instruction: Instruction, step: Step, *, ships: bool = False
    ) -> Sequence[Function]:
        """Plan an instruction. Its `step` says where it runs and why, and is given launches.

        If a kernel `ships` its constants, they stay on the host and are copied in for each call.
        """
        if isinstance(instruction, Kernel):
            return self._add_kernel(instruction, step, ships)
        if isinstance(instruction, Store):
            return self._add_store(instruction, step)
        self._add_marker(instruction, step)
        return ()

    def _add_kernel(self, kernel: Kernel, step: Step, ships: bool) -> Sequence[Function]:
        inputs, outputs = kernel.define()
        homes = [self._home(value) for value in inputs]
        layouts = [(x.order, self.buffers[x.buffer].kind in CONSTANT) for x in homes]
        state, row = kernel.anchor.extends, kernel.anchor.start
        start = state and expr.index(state.size)
        if state and row:
            start = expr.load(_ROW, 0) * expr.index(math.prod(state.shape[1:]))
        scheduled, functions, step = self._scheduled_as(
            list(inputs.values()), layouts, outputs, kernel.row_major, start, step
        )
        pairs = zip(inputs, scheduled.inputs, strict=True)
        numbers = {at.buffer: self._near(value, step.device) for value, at in pairs}
        numbers |= {_ROW: self._near(row, step.device)} if row else {}
        results = list(zip(kernel.results, scheduled.outputs, strict=True))
        for value, at in results:
            if value in self._outputs and is_cpu(step.device) and not value.constant:
                numbers[at.buffer] = self._output(self._outputs[value])
            elif kernel.anchor.extends:
                numbers[at.buffer] = self._new("temporary", value.nbytes, device=step.device)
        self._launch_all(functions, numbers, replace(step, operations=scheduled.operations), ships)
        for value, at in results:
            if at.buffer not in numbers:  # it is empty, so nothing writes it
                numbers[at.buffer] = self._literal(b"")
            self._stored[value], self.writers[value] = (
                _Stored(numbers[at.buffer], at.order),
                step.device,
            )
            self._distribute(value)
        return functions

    def _add_store(self, store: Store, step: Step) -> Sequence[Function]:
        source, variable, device = store.source, store.variable, step.device
        if variable not in self._stored:
            is_empty = sizes.same(variable.nbytes, 0)
            number = (
                self._literal(b"")
                if is_empty
                else self._new("temporary", variable.nbytes, device=device)
            )
            self._stored[variable] = _Stored(number)
        if sizes.same(source.nbytes, 0):
            return ()
        given = placeholder(source.shape, source.dtype)
        start = store.position and expr.load(_ROW, 0) * expr.index(source.size)
        # A constant source is read as data, or the store would be hoisted and run only once.
        layouts, copy = (
            [(self._home(source).order, False)],
            transform.elementwise(lambda x: x, given),
        )
        scheduled, functions, step = self._scheduled_as([given], layouts, [copy], True, start, step)
        numbers = {
            scheduled.inputs[0].buffer: self._near(source, device),
            scheduled.outputs[0].buffer: self._stored[variable].buffer,
            **({_ROW: self._near(store.position, device)} if store.position else {}),
        }
        self._launch_all(functions, numbers, step)
        return functions

    def _add_marker(self, marker: Marker, step: Step) -> None:
        if marker.name == "enter":
            self._stored[marker.operands[0]] = _Stored(
                self._new("temporary", 8, device=step.device)
            )
        operands = [self._near(value, step.device) for value in marker.operands]
        self.steps.append(replace(step, marker=marker.name, operands=operands))
        for value, variable in marker.defines.items():
            self._stored[value] = self._stored[variable]
            self.writers[value] = self.buffers[self._stored[value].buffer].device
            self._distribute(value)

    def skip(self, instruction: Instruction) -> None:
        """Go on past a kernel that failed, to find any others that do."""
        for value in instruction.results if isinstance(instruction, Kernel) else ():
            self._stored[value] = _Stored(self._new("temporary", value.nbytes))

    def finish(self, unchanged: Sequence[int]) -> None:
        """Fill in the outputs that are inputs, constants or repeats, but for `unchanged` state."""
        for position, value in enumerate(self._results):
            if position not in self._delivered and position not in unchanged:
                self._copy([self._near(value, HOST), self._output(position)], "to an output")
        for number in self._tables.values():
            self.buffers[number] = replace(self.buffers[number], size=8 * len(self._formulas.table))

    def _scheduled_as(
        self,
        inputs: Sequence[te.Tensor],
        layouts: Sequence[tuple[tuple[int, ...] | None, bool]],
        outputs: Sequence[te.Tensor],
        row_major: bool,
        start: Expr | None,
        step: Step,
    ) -> tuple[Scheduled, list[Function], Step]:
        """Schedule a tensor expression, whose output goes `start` elements into its buffer."""
        target = self._targets.get(step.device)
        what = ir.save_json([inputs, outputs]), layouts, row_major, self._request.exact
        rounding = self._request.precision if isinstance(target, Gpu) else None
        workload = tuning.workload(ascii(what) + (rounding or ""), target or self._cpu)
        if (key := (workload, target, str(start))) not in self._scheduled:
            arguments = [Argument(x, *how) for x, how in zip(inputs, layouts, strict=True)]
            with knobs.set_to(settings := self._request.tuning.get(workload, {})) as space:
                is_fixed = start is None and not tensors.symbolic_sizes(outputs)
                origin = (workload, self._cpu, settings) if is_fixed else None
                made = self._schedule(arguments, outputs, target, not row_major, start, origin)
            self._scheduled[key] = *made, space
        scheduled, functions, space = self._scheduled[key]
        return scheduled, functions, replace(step, workload=workload, knobs=space)

    def _schedule(
        self,
        arguments: Sequence[Argument],
        outputs: Sequence[te.Tensor],
        target: Cpu | Gpu | None,
        free: bool,
        start: Expr | None,
        origin: object,
    ) -> tuple[Scheduled, list[Function]]:
        exact = self._request.exact
        if isinstance(target, Gpu):
            options: Any = {
                "free_layout": free,
                "exact": exact,
                "precision": self._request.precision,
            }
            made = schedules.gpu.schedule(arguments, outputs, target, self._cpu, **options)
        else:
            cpu = target or self._cpu
            made = schedules.cpu.schedule(arguments, outputs, cpu, free_layout=free, exact=exact)
        pairs = zip(arguments, made.inputs, strict=True)
        unchanging = {at.buffer for argument, at in pairs if argument.constant}
        functions: list[Function] = []
        slots = self._formulas.slot
        for number, phase in enumerate(made.phases):
            if start is not None:
                phase = _shifted(phase, made.outputs[0].buffer, start)
            # Weights are packed here, even for another machine.
            once = unchanging.issuperset(phase.buffers[len(phase.writes) :]) and not phase.on_gpu
            unchanging.update(phase.writes if once else ())
            if once or target is None:
                own, isa = origin and (origin, number), self._cpu.isa
                new = llvm.Function.of(phase, isa, slots, runs_once=once, origin=own)
                symbol = self._symbols.setdefault(
                    (once, tvm_ffi.StructuralKey(new.code)), new.symbol
                )
                functions.append(replace(new, symbol=symbol))
            elif isinstance(target, Gpu):
                functions.append(device_kernels.GpuFunction.of(phase, target, slots))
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

    def _near(self, value: Value, device: str) -> int:
        """Return the buffer that a device reads a value from."""
        return self._copies.get((value, device), self._home(value).buffer)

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
        for device in sorted(self.readers[value], key=lambda name: not is_cpu(name)):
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

    def _launch_all(
        self,
        functions: Sequence[Function],
        numbers: dict[Var, int],
        step: Step,
        ships: bool = False,
    ) -> None:
        launches = [x for each in functions for x in self._launch(each, numbers, step.device)]
        read = dict.fromkeys(b for x in launches for b in x.buffers if ships)
        copies = {
            b: self._copy([b, self._new("temporary", x.size, device=step.device)], "of weights")
            for b in read
            if (x := self.buffers[b]).kind in CONSTANT
        }
        if launches:
            moved = [replace(x, buffers=[copies.get(b, b) for b in x.buffers]) for x in launches]
            self.steps.append(replace(step, launches=moved))

    def _launch(self, function: Function, numbers: dict[Var, int], device: str) -> list[Launch]:
        """Return a function's launch. One that reads only constants goes to the setup instead."""
        if function.buffers[-1].same_as(SIZES):
            numbers[SIZES] = self._table_on(device)
        kinds = {self.buffers[numbers[x]].kind for x in function.buffers if x in numbers}
        once = kinds <= CONSTANT and isinstance(function, llvm.Function)
        for memory in function.buffers[: function.writes]:
            if memory not in numbers:
                kind, where = ("derived", HOST) if once else ("temporary", device)
                numbers[memory] = self._new(kind, llvm.byte_size(memory), device=where)
        buffers = [numbers[memory] for memory in function.buffers]
        if not sizes.is_fixed(function.tasks):
            self._formulas.slot(function.tasks)
        launch = Launch(function.symbol, buffers, function.writes, function.tasks, function.scratch)
        if once:
            self.setup.append(launch)
        return [] if once else [launch]

    def _table_on(self, device: str) -> int:
        """Return a device's copy of the call's sizes. How many there are is known at the end."""
        device = HOST if is_cpu(device) else device
        if device not in self._tables and device == HOST:
            self._tables[HOST] = self._new("sizes", 1)
        elif device not in self._tables:
            path = [self._table_on(HOST), self._new("temporary", 1, device=device)]
            self._tables[device] = path[1]
            # It goes first, since its first reader may be in a branch that is not taken.
            self.steps.insert(0, Step(device, "copy of the sizes", copy=path))
        return self._tables[device]


def _shifted(phase: Phase, buffer: Var, start: Expr) -> Phase:
    """Return a phase that uses `buffer` from element `start` on."""

    def store(x: tirx.BufferStore) -> tirx.Stmt:
        is_moved = x.buffer.same_as(buffer)
        return tirx.BufferStore(buffer, x.value, [x.indices[0] + start]) if is_moved else x

    def load(x: Expr) -> Expr:
        return expr.load(buffer, x.indices[0] + start) if x.source.same_as(buffer) else x

    rules = [(tirx.BufferStore, store), (ir.TensorLoad, load)]
    return replace(phase, body=tvm_ffi.structural_map(phase.body, rules))
