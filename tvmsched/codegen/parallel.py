"""The `parallel` loops of compiled operators go to our thread pool, in place of TVM's.

Their code calls `TVMBackendParallelLaunch`, by name or through a pointer, so that C programs can
run it with TVM alone. In Python it is linked with the object made here, which takes over both
once its function ADOPT has been called. Its function STEP is what the pool's threads then run.
"""

from __future__ import annotations

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from schedules.hardware import InstructionSet
from schedules.loops import Loops
from topi_ext import expr
from topi_ext.expr import Index, index, load
from tvmsched.codegen import cache, llvm, runner
from tvmsched.runtime.devices.cpu import ADOPT, STEP
from tvmsched.runtime.host import thread_pool

_LAUNCH = "TVMBackendParallelLaunch"
# TIR can't call a pointer, nor take a function's address.
_POINTERS = f"""
@__{_LAUNCH} = linkonce global ptr null
declare i32 @{_LAUNCH}(ptr, ptr, i32)
define i32 @point_here() {{
  store volatile ptr @{_LAUNCH}, ptr @__{_LAUNCH}
  ret i32 0
}}
define i32 @call_body(i64 %body, i32 %task, i32 %tasks, i64 %data) {{
  %group = alloca {{ ptr, i32 }}
  %filled = insertvalue {{ ptr, i32 }} zeroinitializer, i32 %tasks, 1
  store {{ ptr, i32 }} %filled, ptr %group
  %f = inttoptr i64 %body to ptr
  %d = inttoptr i64 %data to ptr
  %status = call i32 %f(i32 %task, ptr %group, ptr %d)
  ret i32 %status
}}
"""
_BODY, _DATA, _TASKS, _FAILED = range(4)


def compile_launch(isa: InstructionSet) -> bytes:
    adopt = Loops()
    adopt.define_in_llvm(_POINTERS)
    adopt.emit(tirx.call_extern("int32", "point_here"))
    functions = {_LAUNCH: _launch(), STEP: _step(), ADOPT: tirx.PrimFunc([], adopt.finish())}
    return llvm.cached_object(cache.key(isa, "parallel"), functions, isa)


def _small(value: int) -> Expr:
    return tirx.IntImm("int32", value)


def _record(code: Loops, name: str, *values: Index) -> tuple[Var, Expr]:
    """Return some words on the stack, and their address."""
    record = code.local(name, len(values), "int64")
    for word, value in enumerate(values):
        code.store(record, word, index(value))
    return record, tirx.reinterpret(expr.INDEX, tirx.address_of(load(record, 0)))


def _run_task(code: Loops, job: Var, task: Expr) -> None:
    counts = (x.astype("int32") for x in (task, load(job, _TASKS)))
    status = tirx.call_extern("int32", "call_body", load(job, _BODY), *counts, load(job, _DATA))
    with code.when(tirx.NE(status, _small(0))):
        code.store(job, _FAILED, index(1))


def _launch() -> tirx.PrimFunc:
    """Give each thread one task. The loop's body divides its steps among them."""
    code, parameters = Loops(), [Var("body", "handle"), Var("data", "handle"), Var("_", "int32")]
    body, data = (tirx.reinterpret(expr.INDEX, x) for x in parameters[:2])
    stream = tirx.call_extern("handle", "TVMFFIEnvGetStream", *map(_small, thread_pool.STREAM))
    address = code.let("address", tirx.reinterpret(expr.INDEX, stream))
    job, job_at = _record(code, "job", body, data, 1, 0)
    with code.when(tirx.EQ(address, index(0))):
        _run_task(code, job, index(0))
    with code.otherwise():
        loan = llvm.words(code, "loan", address)
        lead, step, shared, threads = (load(loan, word) for word in range(thread_pool.LOAN))
        code.store(job, _TASKS, threads)
        row = {
            thread_pool.FUNCTION: step,
            thread_pool.ARGUMENTS: job_at,
            thread_pool.TASKS_BASE: 0,
            thread_pool.TASKS_OFFSET: job_at + 8 * _TASKS,
        }
        _, row_at = _record(code, "row", *(row[word] for word in range(thread_pool.ROW)))
        _, bases = _record(code, "bases", 0)
        code.emit(runner.call_packed(code, lead, (shared, threads, row_at, 1, bases, 0, 0)))
    kind, message = map(ir.StringImm, ("RuntimeError", "a step of a parallel loop failed"))
    code.emit(tirx.AssertStmt(load(job, _FAILED) < 1, kind, [message]))
    function = tirx.PrimFunc(parameters, code.finish(), ret_type=ir.PrimType("int32"))
    return function.with_attr("calling_conv", llvm.ALREADY_LOWERED)


def _step() -> tirx.PrimFunc:
    code, parameters = Loops(), list(map(expr.index_var, llvm.PARAMETERS))
    _, arguments, _, begin, end, _ = parameters
    job = llvm.words(code, "job", arguments)
    with code.loop("task", end - begin) as task:
        _run_task(code, job, begin + task)
    return tirx.PrimFunc(parameters, code.finish())
