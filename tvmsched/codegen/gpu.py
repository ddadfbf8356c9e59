"""This module fits lowered loops to what CUDA and OpenCL accept."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Expr, ForKind, Stmt, Var

from schedules import limits
from schedules.gpu import intrinsics
from schedules.hardware import Gpu
from schedules.loops import Loops, find, has_barrier, map_expressions
from schedules.lowered import HAND_WRITTEN, Lowered
from schedules.target import Target
from topi_ext import expr
from tvmsched.codegen import cache, vectors
from tvmsched.codegen.narrow import narrow
from tvmsched.errors import ScheduleError
from tvmsched.runtime import devices
from tvmsched.runtime.devices import cuda_compiler
from tvmsched.runtime.devices.base import Device

_CREATE_CUDA_MODULE = "ffi.Module.create.cuda"
_generating = threading.RLock()
# TVM prints these floats in a format that loses digits, and each function makes one from its bits.
_ROUNDED = {
    ("opencl", "float32"): (".6e", "as_float"),
    ("opencl", "float64"): (".6e", "as_double"),
    ("cuda", "float64"): (".15f", "__longlong_as_double"),
}


def device_of(target: Target) -> Device:
    return devices.device(target.device or target.kind, target.index)


def portable(target: Target) -> Gpu:
    """Describe a GPU for an operator, whose library may be run on other cards than this one.

    Only an `-arch` in the target allows the instructions that came after sm_75.
    """
    usual = Gpu.absent(target.kind)
    if target.kind == "cpu" or not isinstance(here := device_of(target)._describe(), Gpu):
        return usual
    asked = re.search(r"\d+", target.arch or "")
    capability = int(asked[0]) if asked else min(here.capability, usual.capability)
    return replace(
        here, capability=capability, shared_bytes=min(here.shared_bytes, usual.shared_bytes)
    )


@contextlib.contextmanager
def source_only() -> Iterator[None]:
    """Keep TVM from compiling the CUDA source that it generates, as it does if it finds a GPU."""
    with _generating:
        if create := tvm_ffi.get_global_func(_CREATE_CUDA_MODULE, allow_missing=True):
            tvm_ffi.remove_global_func(_CREATE_CUDA_MODULE)
        try:
            yield
        finally:
            if create:
                tvm_ffi.register_global_func(_CREATE_CUDA_MODULE, create)


def binaries(source: str, device: Device) -> list[bytes]:
    """Return the machine code of CUDA source, or nothing if the device must compile it itself."""
    if device.kind != "cuda" or not cuda_compiler.is_available():
        return []
    if entry := cache.get(key := cache.key(source, toolchain := device._toolchain)):
        return entry[1]
    cache.put(key, None, made := [cuda_compiler.compile_source(source, *toolchain)])
    return made


def adapt(function: Lowered, target: Target) -> Stmt:
    statements = [
        _shared_first(_as_kernel(function, each)) for each in tirx.stmt_list(function.body)
    ]
    body = vectors.legal(tirx.stmt_seq(*statements), target.kind)
    device = device_of(target)
    most = device.limits if device.exist or target.kind == "cuda" else {}
    if dynamic_bytes(body):  # only a model's kernels have any, and no more than their card allows
        most = {name: x for name, x in most.items() if name != "max_shared_memory_per_block"}
    for number, name, used in limits.excess(body, most):
        raise ScheduleError(
            f"kernel {number} of {function.name} needs {used:,} {limits.UNITS[name]}, and {device} "
            f"has {most[name]:,}: split into smaller parts"
        )
    body = map_expressions(body, lambda root: intrinsics.functions(root, target.kind))
    if target.kind == "opencl":
        body = tirx.stmt_seq(*map(_divergent, tirx.stmt_list(body)))
    exact = functools.partial(_exact_literal, target.kind)
    return map_expressions(body, lambda root: expr.rewrite(root, exact))


def dynamic_bytes(kernel: Stmt) -> int:
    """Return how much shared memory a kernel must be given when it is launched."""
    buffers = (x.buffer for x in find(kernel, tirx.AllocBuffer) if x.buffer.scope() == "shared.dyn")
    return sum(int(x.shape[0]) * expr.element_bytes(str(x.dtype)) for x in buffers)


def finish(kernels: ir.IRModule, *, is_small: bool = False) -> ir.IRModule:
    """Run the last passes, on kernels that have been split from their host code."""
    narrowed = {k: f.with_body(narrow(f.body, is_small)) for k, f in kernels.functions.items()}
    return tirx.transform.LowerIntrin()(ir.IRModule(narrowed, attrs=kernels.attrs))


def _divergent(kernel: Stmt) -> Stmt:
    """Put loops and branches under a test that seems to differ between threads.

    In a kernel with barriers, PoCL adds more to the loops and branches that all threads take
    together. Those make its compiler take exponential time or abort the process, and they keep
    a loop's sums out of registers.
    """
    threads = [
        scope.node
        for scope in find(kernel, tirx.AttrStmt)
        if limits.is_launch(scope) and scope.node.thread_tag.startswith("threadIdx")
    ]
    if not (threads and has_barrier(kernel)):
        return kernel
    always = tirx.LT(threads[0].var, threads[0].dom.extent)

    def visit(node: Stmt) -> Stmt:
        if isinstance(node, tirx.SeqStmt):
            return tirx.stmt_seq(*map(visit, node.seq))
        if isinstance(node, tirx.AttrStmt):
            return tirx.AttrStmt(node.node, node.attr_key, node.value, visit(node.body))
        if isinstance(node, tirx.For) and has_barrier(node):
            body = visit(node.body)
            loop = tirx.For(node.loop_var, node.min, node.extent, node.kind, body, step=node.step)
            # Without another, PoCL takes the branches after it as the first thread does.
            (after := Loops()).barrier()
            return tirx.stmt_seq(loop, after.finish())
        loops = any(loop.kind == ForKind.SERIAL for loop in find(node, tirx.For))
        is_prone = (find(node, tirx.IfThenElse) or loops) and not has_barrier(node)
        return tirx.IfThenElse(always, node, None) if is_prone else node

    return visit(kernel)


def _as_kernel(function: Lowered, statement: Stmt) -> Stmt:
    """Loops written by hand get a block for each step of a parallel loop, or else just one."""
    if isinstance(statement, tirx.AttrStmt) and statement.attr_key == HAND_WRITTEN:
        if limits.kernels(statement.body):
            return statement.body
        *declarations, last = tirx.stmt_list(statement.body)
        is_parallel = (
            isinstance(last, tirx.For)
            and last.kind == ForKind.PARALLEL
            and not any(
                isinstance(each, tirx.AllocBuffer) or _writes(each) for each in declarations
            )
        )
        loops = Loops()
        with loops.threads(
            "blockIdx.x", last.extent.astype(expr.INDEX) if is_parallel else 1
        ) as block:
            for each in declarations:
                loops.emit(each)
            if is_parallel:
                loops.emit(
                    tirx.Bind(last.loop_var, block.astype(expr.dtype_of(last.loop_var)) + last.min)
                )
            loops.emit(last.body if is_parallel else last)
        return loops.finish()
    if not limits.is_launch(statement) and (written := _writes(statement)):
        raise ScheduleError(
            f"stage {written[-1]} of {function.name}: bind: on a GPU it must bind a loop to "
            "blockIdx or threadIdx, or be inlined or computed at a stage that does"
        )
    return statement


def _writes(statement: Stmt) -> list[str]:
    return [store.buffer.name for store in find(statement, tirx.BufferStore)]


def _shared_first(kernel: Stmt) -> Stmt:
    """OpenCL allows shared memory to be declared only in a kernel's outermost scope."""
    if not limits.is_launch(kernel):
        return kernel
    shared: dict[Var, Stmt] = {}

    def lift(node: tirx.AllocBuffer) -> Stmt:
        if not node.buffer.scope().startswith("shared"):
            return node
        shared[node.buffer] = node
        return tirx.Evaluate(0)

    body = tvm_ffi.structural_map(kernel.body, (tirx.AllocBuffer, lift))
    body = tirx.stmt_seq(*shared.values(), *tirx.stmt_list(body))
    return tirx.AttrStmt(kernel.node, kernel.attr_key, kernel.value, body)


def _exact_literal(kind: str, node: Expr) -> Expr | None:
    """Give the bits of a float that needs more digits than TVM prints."""
    if type(node) is not tirx.FloatImm or (kind, expr.dtype_of(node)) not in _ROUNDED:
        return None
    value = np.array(node.value, expr.dtype_of(node))
    printed, name = _ROUNDED[kind, value.dtype.name]
    if not np.isfinite(value) or value == np.array(float(format(node.value, printed)), value.dtype):
        return node
    bits = value.view(f"int{value.itemsize * 8}")
    return tirx.call_pure_extern(value.dtype.name, name, tirx.const(bits.item(), bits.dtype.name))
