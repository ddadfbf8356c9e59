"""A model runs operators written as loops (scan, sort, recurrence) as they stand.

If an operator is a single parallel loop, that loop's steps are the tasks.
"""

from __future__ import annotations

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import te, tirx
from tvm.tirx import ForKind, Stmt

from schedules.cpu import intrinsics
from schedules.inline import Memory
from schedules.loops import Loops, Phase, map_expressions, with_kind
from schedules.program import Argument
from schedules.stages.emit import lower
from schedules.stages.schedule import Schedule
from topi_ext import expr, sizes, tensors


def schedule(
    arguments: Sequence[Argument], outputs: Sequence[te.Tensor], memory: Sequence[Memory]
) -> Phase:
    """Return the loops as a phase. `memory` has the arguments and then the outputs, row-major."""
    symbolic = tensors.symbolic_sizes([*outputs, *(each.tensor for each in arguments)])
    lowered = lower(
        Schedule(outputs), [*symbolic, *(x.tensor for x in arguments), *outputs], "main", {}
    )
    function = tirx.transform.FlattenBuffer()(tvm.IRModule({"main": lowered.function}))["main"]
    loops, parameters = Loops(), list(function.params)
    theirs = dict(zip(parameters, symbolic, strict=False))
    for parameter, at in zip(parameters[len(symbolic) :], memory, strict=True):
        loops.alias(parameter, at.buffer)

    stages = [x.op for x in tensors.producers_first(outputs) if x.op.input_tensors]
    is_alone = len(set(stages)) == 1 and isinstance(stages[0], te.ExternOp)
    is_shared = is_alone and getattr(stages[0].body, "kind", None) == ForKind.PARALLEL
    task, tasks = expr.index_var("task"), sizes.from_tir(stages[0].body.extent) if is_shared else 1

    def serial(loop: tirx.For) -> Stmt:
        if loop.kind != ForKind.PARALLEL:
            return loop
        if is_shared:
            return tirx.SeqStmt([tirx.Bind(loop.loop_var, task), loop.body])
        return with_kind(loop, ForKind.SERIAL)

    def unbound(bind: tirx.Bind) -> Stmt:
        return tirx.Evaluate(0) if bind.var in set(symbolic) else bind

    body = tvm_ffi.structural_map(function.body, [(tirx.For, serial), (tirx.Bind, unbound)])
    body = map_expressions(body, intrinsics.functions)
    loops.emit(tvm_ffi.structural_map(body, (tirx.For, _unnested)))
    body = tvm_ffi.structural_map(loops.finish(), (tirx.Var, lambda var: theirs.get(var, var)))
    return Phase(task, tasks, body, tuple(at.buffer for at in memory[len(arguments) :]))


def _unnested(loop: tirx.For) -> Stmt:
    """Write a vector loop again with `Loops`, whose stores compile quickly however long."""
    stores, lanes = tirx.stmt_list(loop.body), expr.constant(loop.extent)
    is_plain = all(isinstance(x, tirx.BufferStore) for x in stores)
    if loop.kind != ForKind.VECTORIZED or not (lanes and is_plain):
        return loop
    loops = Loops()
    with loops.vector(lanes) as lane:
        where = {loop.loop_var: (loop.min + lane).astype(expr.dtype_of(loop.loop_var))}
        for store in stores:
            offset, value = (expr.substitute(x, where) for x in (*store.indices, store.value))
            loops.store(store.buffer, offset, value)
    return loops.finish()
