"""This module works out what a GPU kernel needs of its device."""

from __future__ import annotations

import math
from collections.abc import Mapping

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Stmt

from schedules.lowered import Lowered
from topi_ext import expr
from tvmsched.errors import ScheduleError

UNITS = {
    "max_threads_per_block": "threads in a block",
    "max_thread_x": "threads along x",
    "max_thread_y": "threads along y",
    "max_thread_z": "threads along z",
    "max_block_x": "blocks along x",
    "max_block_y": "blocks along y",
    "max_block_z": "blocks along z",
    "max_shared_memory_per_block": "bytes of shared memory",
    "max_local_memory_per_block": "bytes of local memory",
    "max_local_memory_of_all_threads": "bytes of local memory across a block",
    "max_vector_bytes": "bytes in a vector",
}


def is_launch(node: Stmt) -> bool:
    return isinstance(node, tirx.AttrStmt) and node.attr_key == "thread_extent"


def kernels(body: Stmt) -> list[Stmt]:
    found = []

    def visit(scope: tirx.AttrStmt) -> tvm_ffi.WalkResult:
        found.extend([scope] if is_launch(scope) else [])
        return tvm_ffi.WalkResult.SKIP if is_launch(scope) else tvm_ffi.WalkResult.ADVANCE

    tvm_ffi.structural_walk(body, (tirx.AttrStmt, visit), order="pre")
    return found


def needs(kernel: Stmt) -> dict[str, int]:
    """Return a kernel's need under each limit's name. A symbolic size counts as 1."""
    used = dict.fromkeys(UNITS, 0) | {f"max_thread_{axis}": 1 for axis in "xyz"}

    def launch(scope: tirx.AttrStmt) -> None:
        if is_launch(scope):
            kind, _, axis = scope.node.thread_tag.partition("Idx.")
            used[f"max_{kind}_{axis}"] = expr.constant(scope.value) or 1

    def allocation(node: tirx.AllocBuffer) -> None:
        size = math.prod(expr.constant(extent) or 1 for extent in node.buffer.shape)
        name = "shared" if node.buffer.scope().startswith("shared") else "local"
        used[f"max_{name}_memory_per_block"] += size * expr.element_bytes(str(node.buffer.dtype))

    def loop(node: tirx.For) -> None:
        def store(write: tirx.BufferStore) -> None:
            size = int(node.extent) * expr.element_bytes(str(write.buffer.dtype))
            used["max_vector_bytes"] = max(used["max_vector_bytes"], size)

        if node.kind == tirx.ForKind.VECTORIZED:
            tvm_ffi.structural_walk(node.body, (tirx.BufferStore, store))

    tvm_ffi.structural_walk(
        kernel, [(tirx.AttrStmt, launch), (tirx.AllocBuffer, allocation), (tirx.For, loop)]
    )
    used["max_threads_per_block"] = math.prod(used[f"max_thread_{axis}"] for axis in "xyz")
    each = used["max_local_memory_per_block"]
    return used | {"max_local_memory_of_all_threads": each * used["max_threads_per_block"]}


def excess(body: Stmt, limits: Mapping[str, int]) -> list[tuple[int, str, int]]:
    """Return the kernel's number, the limit's name and the need, for each limit that is passed."""
    return [
        (number, name, used)
        for number, kernel in enumerate(kernels(body), 1)
        for name, used in needs(kernel).items()
        if used > limits.get(name, math.inf)
    ]


def verify_gpu_code(
    lowered: object, constraints: Mapping[str, int] | None = None, **limits: int
) -> bool:
    """Return whether every kernel is within `limits`, such as `max_threads_per_block=1024`.

    `lowered` is what `ts.lower` returns, the statement that a lowering pass gets, or a PrimFunc.
    """
    limits = {**(constraints or {}), **limits}
    if unknown := limits.keys() - UNITS.keys():
        raise ScheduleError(f"there is no limit {min(unknown)}: choose from {', '.join(UNITS)}")
    if isinstance(lowered, ir.IRModule):
        return all(verify_gpu_code(each, limits) for each in lowered.functions.values())
    body = lowered.body if isinstance(lowered, Lowered | tvm.tirx.PrimFunc) else lowered
    if not isinstance(body, Stmt):
        raise ScheduleError(f"expected the result of ts.lower, not {type(lowered).__name__}")
    return not excess(body, limits)
