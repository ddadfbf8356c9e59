"""This module lowers a tensor expression that has no schedule, as a model's kernel is lowered."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm_ffi
from tvm import te, tirx
from tvm.tirx import ForKind, Stmt, Var

import schedules.cpu
import schedules.gpu
from schedules import contractions, symbolic, target
from schedules.cpu import intrinsics
from schedules.hardware import Cpu, Gpu
from schedules.inline import Memory
from schedules.loops import Loops, Phase, map_expressions
from schedules.lowered import Lowered, Parameters
from schedules.nest import merge_contiguous, volume
from schedules.program import Argument, Program, allocate, to_nests
from schedules.stages import extern
from schedules.stages.schedule import Schedule, as_tensors
from schedules.stages.stage import Stage
from topi_ext import expr, sizes, tensors
from topi_ext.sizes.facts import assuming
from tvmsched.errors import ScheduleError


def default(outputs: Any, target: object = "llvm") -> DefaultSchedule:
    """Return the schedule that a compiled model would get, for `ts.build` and `ts.lower`."""
    return DefaultSchedule(as_tensors(outputs), target)


class DefaultSchedule:
    """This schedule is worked out on lowering, when the arguments say what must be stored."""

    def __init__(self, outputs: Sequence[te.Tensor], given: object) -> None:
        self.target = target.parse(given)
        self._outputs = outputs
        for stage in Schedule(outputs).stages:
            first = stage.op.output(0)
            node = tensors.body_of(first) if tensors.is_reduction(first) else None
            is_seeded = node is not None and any(
                not tvm_ffi.structural_equal(*pair)
                for pair in zip(node.init, node.combiner.identity_element, strict=False)
            )
            if isinstance(stage.op, te.ScanOp) or is_seeded:
                raise ScheduleError(f"{stage}: te.scan and init= need te.create_schedule")

    def __getitem__(self, _: object) -> Stage:
        raise ScheduleError("a default schedule has no stages to change: use te.create_schedule")

    def _lower(
        self,
        args: Sequence[object],
        name: str,
        binds: Mapping[te.Tensor, Var],
        gpu: Gpu,
        cores: int,
    ) -> Lowered:
        """A remote CPU says how many cores it has, and any other is taken to have `cores`."""
        cpu = self.target.cpu if self.target.device else replace(self.target.cpu, cores=cores)
        parameters = Parameters(args, binds)
        ops = list(dict.fromkeys(x.op for x in tensors.producers_first(self._outputs)))
        parameters.require(self._outputs, as_tensors(ops))
        is_cpu, loops = self.target.kind == "cpu", Loops()
        # Hand-written loops alone suit any target, and the code generator fits them to it.
        is_scheduled = any(isinstance(op, te.ComputeOp) for op in ops)
        kind = ("cpu" if is_cpu else "gpu") if is_scheduled else None
        with assuming(may_guard=False) as known:
            symbolic.declare(parameters, ops)
            memory = _place(parameters, ops)
            stored = {key: at.buffer for key, at in memory.items()}
            for key, buffer in stored.items():
                if key in parameters.buffers:
                    loops.alias(buffer, parameters.buffers[key])
                else:
                    loops.allocate(buffer)
            for step in _in_order(_program(parameters, ops, memory, is_cpu), ops, stored):
                if isinstance(step, Program):
                    # Nests on the far side of an extern must see these nests' buffers.
                    may_branch = is_cpu and not any(isinstance(op, te.ExternOp) for op in ops)
                    for packs in _by_rows(loops, step) if may_branch else [True]:
                        self._write(
                            loops, step, set(stored.values()), cpu if is_cpu else gpu, packs
                        )
                    continue
                body = extern.splice(step, parameters, stored)
                loops.emit(map_expressions(body, intrinsics.functions) if kind == "cpu" else body)
            body = symbolic.define(loops.finish(), parameters, is_cpu=kind == "cpu")
        if known.guards:
            raise ScheduleError(f"{name} can't be scheduled for all sizes: use te.create_schedule")
        return parameters.finish(name, body, kind)

    def _write(
        self, loops: Loops, program: Program, declared: set[Var], on: Cpu | Gpu, packs: bool
    ) -> None:
        """Write each of a program's phases as a parallel loop or as a kernel."""
        if isinstance(on, Cpu):
            phases = schedules.cpu.phases(program, on, packs=packs)
        else:
            phases = schedules.gpu.phases(program, on)
        for phase in phases:
            for buffer in phase.writes:
                if buffer not in declared:
                    loops.allocate(buffer)
            if phase.on_gpu:
                loops.emit(_launch(phase, self.target.kind))
                continue
            with loops.loop("task", phase.tasks, ForKind.PARALLEL) as task:
                loops.emit(tirx.Bind(phase.task, task))
                if phase.follows is not None:
                    loops.emit(tirx.Bind(phase.follows, expr.index(0)))
                for buffer in phase.scratch:
                    loops.allocate(buffer)
                loops.emit(phase.body)


def _by_rows(loops: Loops, program: Program) -> Iterator[bool]:
    """Branch on whether a call has enough rows for packing to pay, and yield that in each arm."""
    found = (contractions.match(merge_contiguous(x), (), pack_rows=True) for x in program.nests)
    rows = [volume(each.m) for each in found if each]
    if not rows or any(map(sizes.is_fixed, rows)):
        yield True
        return
    with loops.when(expr.conjunction([expr.index(x) < contractions.FEWEST_ROWS for x in rows])):
        yield False
    with loops.otherwise():
        yield True


def _launch(phase: Phase, kind: str) -> Stmt:
    """Return a phase's kernel with its true number of blocks."""
    kernel, body, blocks = phase.body, phase.body.body, expr.index(phase.tasks)
    if kind == "cuda" and not sizes.at_least(phase.tasks, 1):
        # TVM's runtime launches one block when it is asked for none.
        body = tirx.IfThenElse(kernel.node.var < blocks, body, None)
    return tirx.AttrStmt(kernel.node, kernel.attr_key, blocks, body)


def _place(parameters: Parameters, ops: Sequence[Any]) -> dict[tensors.Key, Memory]:
    """Return memory for the arguments, the operands of externs, and what bounds a reduction."""
    externs = [op for op in ops if isinstance(op, te.ExternOp)]
    needed = [x for op in ops for x in (op.inputs if op in externs else tensors.bounding(op))]
    keys = {*parameters.buffers, *map(tensors.key, [*needed, *as_tensors(externs)])}
    memory = {key: allocate(x.name, x) for x in as_tensors(ops) if (key := tensors.key(x)) in keys}
    for key, buffer in parameters.buffers.items():
        if buffer.strides and key in memory:
            steps = zip(buffer.shape, buffer.strides, strict=True)
            # An opaque size keeps the schedules from dividing the buffer into whole rows.
            span = sizes.opaque(sum(((n - 1) * step for n, step in steps), expr.index(1)))
            flat = expr.buffer(buffer.name, span, str(buffer.dtype))
            memory[key] = replace(memory[key], buffer=flat, strides=tuple(buffer.strides))
    return memory


def _program(
    parameters: Parameters, ops: Sequence[Any], memory: Mapping[tensors.Key, Memory], is_cpu: bool
) -> Program:
    """Return the nests of all the compute ops, which take what externs write as inputs."""
    kept = [x for x in as_tensors(ops) if tensors.key(x) in memory]
    arguments = [Argument(x) for x in kept if not isinstance(x.op, te.ComputeOp)]
    outputs = [x for x in kept if isinstance(x.op, te.ComputeOp)]
    program = to_nests(
        arguments,
        outputs,
        free_layout=False,
        pack_rows=is_cpu,
        for_gpu=not is_cpu,
        placed=memory,
    )
    given = {at.buffer: key[0] for key, at in memory.items() if key in parameters.buffers}
    inputs = [x for x, op in given.items() if isinstance(op, te.PlaceholderOp)]

    def aliases(output: Var) -> Iterator[Var]:
        for each in inputs if output in given else ():
            a, b = expr.size_of(each), expr.size_of(output)
            if each.dtype == output.dtype and (not sizes.is_fixed(a, b) or a == b):
                yield each

    nests = [replace(x, aliases=frozenset(aliases(x.buffer))) for x in program.nests]
    return replace(program, nests=nests)


def _in_order(
    program: Program, ops: Sequence[Any], stored: Mapping[tensors.Key, Var]
) -> Iterator[Program | te.ExternOp]:
    """Yield each extern after the nests that it waits for, and then the other nests."""
    nests = program.nests
    for op in (x for x in ops if isinstance(x, te.ExternOp)):
        needed = {stored[tensors.key(x)] for x in op.inputs}
        stop = max((i for i, nest in enumerate(nests, 1) if nest.buffer in needed), default=0)
        first, nests = nests[:stop], nests[stop:]
        later = expr.loads(*(root for nest in nests for root in nest.expressions))
        yield replace(program, nests=first, read_later=frozenset(x.source for x in later))
        yield op
    yield replace(program, nests=nests)
