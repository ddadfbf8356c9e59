"""The schedule that a tensor expression gets when nobody writes one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import te, tirx
from tvm.tirx import ForKind, Var

import schedules.cpu
import schedules.gpu
from schedules import target
from schedules.hardware import Gpu
from schedules.loops import Loops, Phase, map_expressions
from schedules.lowered import Lowered, Parameters
from schedules.program import Argument
from schedules.stages import emit
from schedules.stages.schedule import Schedule, as_tensors
from schedules.stages.stage import Stage
from topi_ext import expr, tensors
from tvmsched.errors import ScheduleError

# Elements in a task of a one-dimensional loop.
_CHUNK = 4096


def default(outputs: Any, target: object = "llvm") -> DefaultSchedule:
    """The schedule that a compiled model would get, for `ts.build` and `ts.lower`."""
    return DefaultSchedule(as_tensors(outputs), target)


class DefaultSchedule:
    """It is worked out on lowering, when the arguments say which tensors must be stored."""

    def __init__(self, outputs: Sequence[te.Tensor], given: object) -> None:
        self.target = target.parse(given)
        self._outputs = outputs
        Schedule(outputs)  # refuses what can't be lowered

    def __getitem__(self, _: object) -> Stage:
        raise ScheduleError("a default schedule has no stages to change: use te.create_schedule")

    def _lower(self, args: Sequence[object], name: str, binds: Mapping[te.Tensor, Var]) -> Lowered:
        parameters = Parameters(args, binds)
        everything = tensors.producers_first(self._outputs)
        parameters.require(self._outputs, everything)
        is_plain = tensors.is_pure(self._outputs) and tensors.is_static(self._outputs) and not binds
        if not is_plain:
            stored = {op for op, _ in parameters.buffers}
            return emit.lower(_by_stages(self._outputs, stored, self.target), args, name, binds)

        given = [tensor for tensor in everything if tensors.key(tensor) in parameters.buffers]
        arguments = [Argument(x) for x in given if isinstance(x.op, te.PlaceholderOp)]
        outputs = [x for x in given if not isinstance(x.op, te.PlaceholderOp)]
        loops = Loops()

        if self.target.kind == "cpu":
            scheduled = schedules.cpu.schedule(arguments, outputs, self.target.cpu)
        else:
            scheduled = schedules.gpu.schedule(arguments, outputs, Gpu(self.target.kind))
        memory = scheduled.inputs + scheduled.outputs
        for tensor, at in zip((*(x.tensor for x in arguments), *outputs), memory, strict=True):
            loops.alias(at.buffer, parameters.buffers[tensors.key(tensor)])
        for phase in scheduled.phases:
            _write_phase(loops, phase, {at.buffer for at in memory})
        body = loops.finish()
        if scalars := {v: ours.astype(expr.dtype_of(v)) for v, ours in parameters.symbols.items()}:
            body = map_expressions(body, lambda root: expr.substitute(root, scalars))
        return parameters.finish(name, body, "cpu" if self.target.kind == "cpu" else "gpu")


def _write_phase(loops: Loops, phase: Phase, declared: set[Var]) -> None:
    for buffer in phase.writes:
        if buffer not in declared:
            loops.allocate(buffer)
    if phase.on_gpu:
        loops.emit(phase.body)
        return
    with loops.loop("task", phase.tasks, ForKind.PARALLEL) as task:
        loops.emit(tirx.Bind(phase.task, task))
        for buffer in phase.scratch:
            loops.allocate(buffer)
        loops.emit(phase.body)


def _by_stages(
    outputs: Sequence[te.Tensor], stored: set[te.tensor.Operation], where: target.Target
) -> Schedule:
    """For sizes that only the call decides, and for loops written by hand."""
    schedule = Schedule(outputs)
    stages = schedule.stages
    reads = [x.op for stage in stages for x in _reads(stage)]
    stored = stored | {x.op for s in stages if isinstance(s.op, te.ExternOp) for x in s.op.inputs}
    for stage in stages:
        if not isinstance(stage.op, te.ComputeOp):
            continue
        is_cheap = reads.count(stage.op) == 1 or tensors.is_view(stage.op.output(0))
        if is_cheap and not stage.op.reduce_axis and stage.op not in stored:
            stage.compute_inline()
        elif where.kind == "cpu":
            _for_cpu(schedule, stage, where.cpu.lanes(4))
        else:
            _for_gpu(stage)
    return schedule


def _reads(stage: Stage) -> list[te.Tensor]:
    formulas = tensors.formulas(stage.op) if isinstance(stage.op, te.ComputeOp) else ()
    return [node.args[0] for node in expr.walk(*formulas) if tensors.is_read(node)]


def _for_gpu(stage: Stage) -> None:
    axes, reducing = stage.op.axis, stage.op.reduce_axis
    if reducing and not axes:
        stage.bind(stage.split(stage.fuse(*reducing), Gpu.threads)[1], "threadIdx.x")
        return
    block, thread = stage.split(stage.fuse(*axes), Gpu.threads)
    stage.bind(block, "blockIdx.x")
    stage.bind(thread, "threadIdx.x")


def _for_cpu(schedule: Schedule, stage: Stage, lanes: int) -> None:
    op = stage.op
    if not op.axis:
        return
    *outer, last = op.axis
    if op.reduce_axis:
        reads = [x for x in expr.walk(*op.body) if tensors.is_read(x)]
        is_across = all(last.var not in expr.variables(*x.args[1:-1]) for x in reads)
        is_even = last.var not in expr.variables(*tensors.formulas(op)[len(op.body) :])
        if not (is_across and is_even):
            stage.parallel(stage.fuse(*op.axis))
            return
        lanes *= 4  # independent sums
    block, lane = stage.split(last, min(lanes, expr.constant(last.dom.extent) or lanes))
    stage.vectorize(lane)
    stage.parallel(stage.fuse(*outer) if outer else stage.split(block, _CHUNK // lanes)[0])
    if op.reduce_axis:
        sums = schedule[as_tensors(schedule.cache_write(op, "local"))[0]]
        sums.compute_at(stage, block if outer else stage.leaf_iter_vars[1])
        sums.reorder(*sums.op.reduce_axis, sums.op.axis[-1])
        sums.vectorize(sums.op.axis[-1])
