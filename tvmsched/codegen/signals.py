"""Long native code lets Python's signal handlers run, so that Ctrl-C stops it.

It asks through TVM's FFI, which in a C program has no handlers and answers no.
"""

from __future__ import annotations

import functools
import operator

import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Expr, ForKind, Stmt, Var

from schedules.loops import Loops, find
from schedules.lowered import product
from topi_ext import expr
from topi_ext.expr import index, load

COARSE_CLOCK = index(6)
"""CLOCK_MONOTONIC_COARSE is read in a few nanoseconds, and ticks every few milliseconds."""

# Asking takes the GIL, which another thread may be slow to give up.
_PERIOD_NS = 100_000_000
# A loop reads the clock once in so many stores. One with short steps is left as it is.
_STORES_PER_LOOK, _FEWEST_IN_A_STEP, _UNKNOWN_LENGTH = 1 << 22, 1 << 12, 64
_DEADLINE, _CALLER, _IS_STOPPED = range(3)


def now(code: Loops, clock: Expr) -> Expr:
    """Return the time in nanoseconds."""
    timespec = code.local("timespec", 2, "int64")
    address = tirx.address_of(load(timespec, 0))
    code.emit(tirx.call_extern("int32", "clock_gettime", clock.astype("int32"), address))
    return code.let("now", load(timespec, 0) * 1_000_000_000 + load(timespec, 1))


def poll(code: Loops, deadline: Var, stopped: tuple[Var, int]) -> None:
    """Run the handlers if it is time to, and set a word if one raises. The deadline starts at 0."""
    time, due = now(code, COARSE_CLOCK), code.let("due", load(deadline, _DEADLINE))
    with code.when(time > due):
        code.store(deadline, _DEADLINE, time + _PERIOD_NS)
        has_raised = tirx.call_extern("int32", "TVMFFIEnvCheckSignals").astype(expr.INDEX)
        with code.when(due > 0), code.when(tirx.NE(has_raised, index(0))):
            code.store(*stopped, index(1))


def interruptible(body: Stmt) -> Stmt:
    """Return an operator's body, with its long loops made to fail once a handler has raised."""
    head, polled = Loops(), []
    state, thread = head.local("watch", 3, "int64"), tirx.call_extern("int64", "pthread_self")
    for word, value in ((_DEADLINE, index(0)), (_CALLER, thread), (_IS_STOPPED, index(0))):
        head.store(state, word, value)

    vectors = (x for x in find(body, tirx.For) if x.kind == ForKind.VECTORIZED)
    in_vectors = {x.loop_var for vector in vectors for x in find(vector, tirx.For)}

    def visit(loop: tirx.For) -> Stmt:
        if loop.kind not in (ForKind.SERIAL, ForKind.PARALLEL) or loop.loop_var in in_vectors:
            return loop
        step = _stores(loop.body, {loop.loop_var, *(x.var for x in find(loop.body, tirx.Bind))})
        each, steps = expr.constant(step), expr.constant(loop.extent)
        if each is not None and (
            each < _FEWEST_IN_A_STEP or (steps is not None and each * steps <= _STORES_PER_LOOK)
        ):
            return loop
        code, position = Loops(), loop.loop_var.astype(expr.INDEX)
        is_due = ((position * step) & index(_STORES_PER_LOOK - 1)) < step
        with code.when(tirx.And(is_due, position > 0)):
            with code.when(tirx.EQ(thread, load(state, _CALLER))):
                poll(code, state, (state, _IS_STOPPED))
            kind, message = map(ir.StringImm, ("RuntimeError", "it was interrupted"))
            code.emit(tirx.AssertStmt(load(state, _IS_STOPPED) < 1, kind, [message]))
        code.emit(loop.body)
        polled.append(loop)
        return tirx.For(
            loop.loop_var, loop.min, loop.extent, loop.kind, code.finish(), step=loop.step
        )

    head.emit(tvm_ffi.structural_map(body, (tirx.For, visit)))
    return head.finish() if polled else body


def _stores(body: Stmt, inner: set[Var]) -> Expr:
    """Estimate how many stores a statement makes, without the variables that are `inner` to it."""
    if isinstance(body, tirx.SeqStmt):
        return functools.reduce(operator.add, (_stores(x, inner) for x in body.seq))
    if isinstance(body, tirx.IfThenElse):
        arms = (_stores(x, inner) for x in (body.then_case, body.else_case) if x is not None)
        return functools.reduce(tirx.max, arms)
    if isinstance(body, tirx.For):
        is_known = all(
            isinstance(x, (*expr.ARITHMETIC, tirx.Cast, tirx.IntImm, Var))
            for x in expr.walk(body.extent)
        ) and not (expr.variables(body.extent) & inner)
        length = body.extent.astype(expr.INDEX) if is_known else index(_UNKNOWN_LENGTH)
        return product([length, _stores(body.body, inner | {body.loop_var})])
    if isinstance(body, tirx.AttrStmt):
        return _stores(body.body, inner)
    return index(int(isinstance(body, tirx.BufferStore)))
