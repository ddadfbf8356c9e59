"""This module compiles lowered operators for the CPU, OpenCL and CUDA."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx import Stmt
from tvm.tirx.build import split_host_device_mods, tir_to_runtime

from schedules import hardware, limits
from schedules import target as targets
from schedules.cpu import intrinsics
from schedules.loops import map_expressions, on_stack
from schedules.lowered import Lowered, product
from schedules.target import Target
from topi_ext import expr
from tvmsched.codegen import bfloat16, gpu, llvm, signals
from tvmsched.codegen.entries import describe
from tvmsched.errors import ScheduleError
from tvmsched.runtime import devices
from tvmsched.runtime.formats import library
from tvmsched.runtime.formats.archive import scratch_folder
from tvmsched.runtime.formats.library import Code

_MOST_ON_STACK = 16 << 10


def target_of(given: object) -> Target:
    """Return the target for what `ts.build` takes, which may be a remote device."""
    is_remote = str(given).lower().startswith("rpc://")
    target = targets.parse(devices.device(given) if is_remote else given)
    # The host code of a remote GPU runs here.
    return (
        replace(target, cpu=hardware.host_cpu()) if is_remote and target.kind != "cpu" else target
    )


def split(functions: Sequence[Lowered], target: Target) -> tuple[tvm.IRModule, tvm.target.Target]:
    """Return the functions with each kernel taken out of its host code, and TVM's target."""
    side = "cpu" if target.kind == "cpu" else "gpu"
    for function in functions:
        if function.kind not in (None, side):
            raise ScheduleError(
                f"{function.name} was scheduled for a {function.kind}, not {target.kind}"
            )
    host = llvm.target_for(target.cpu.isa)
    where = host
    if side == "gpu":
        arch = (
            {"arch": target.arch or gpu.device_of(target)._toolchain[0]}
            if target.kind == "cuda"
            else {}
        )
        where = tvm.target.Target({"kind": target.kind, **arch}, host=host.host)
    adapt = _for_cpu if side == "cpu" else gpu.adapt
    attributes = {"target": where, "tirx.noalias": True}
    module = tvm.IRModule(
        {
            f.name: f.with_body(adapt(f, target)).function.with_attr(
                attributes | {"global_symbol": f.name}
            )
            for f in functions
        },
        attrs={"system_lib_prefix": ""} if target.system_lib else None,
    )
    passes = [
        tirx.transform.ConvertSSA,
        tirx.transform.FlattenBuffer,
        tirx.transform.VectorizeLoop,
        # CUDA's compiler unrolls a marked loop itself, and much sooner.
        *[tirx.transform.UnrollLoop] * (target.kind != "cuda"),
    ]
    for step in (*passes, tirx.transform.SplitHostDevice):
        module = step()(module)
    return module, where


def compile_operators(
    functions: Sequence[Lowered], target: Target
) -> tuple[Code, Callable[[str], str]]:
    """Return the code, and a function that lists its host side as "ll" or "asm"."""
    # The maths functions of any other are given their better forms in `split`.
    finish = {"cpu": intrinsics.function}
    functions = [bfloat16.widened(f, finish.get(f.kind or "", lambda x: x)) for f in functions]
    module, where = split(functions, target)
    entries = [describe(f, module[f.name], target.kind == "opencl") for f in functions]

    host_side, kernels = split_host_device_mods(tirx.transform.MakePackedAPI()(module))
    host_side = tirx.transform.LowerIntrin()(tirx.transform.LowerTVMBuiltin()(host_side))
    kernels = {key: gpu.finish(each) for key, each in kernels.items()}
    with gpu.source_only(), where:
        built = tir_to_runtime(host_side.with_attrs(module.attrs), kernels, where.host)
    source = "\n".join(each.inspect_source() for each in built.imports)
    objects = []
    if target.kind != "opencl":
        with scratch_folder() as folder:
            paths = built.export_library(
                "unused", workspace_dir=folder, fcompile=lambda _, paths: paths
            )
            objects = [Path(path).read_bytes() for path in paths]
    code = Code(target.kind, target.cpu.isa.name, target.system_lib, entries, source, objects)
    return library.unbundled(code), built.inspect_source


def _for_cpu(function: Lowered, _: Target) -> Stmt:
    if limits.kernels(function.body):
        raise ScheduleError(f"{function.name} binds GPU threads, which a CPU lacks: use parallel")

    def allocate(node: tirx.AllocBuffer) -> Stmt:
        count = expr.constant(product(node.buffer.shape))
        size = math.inf if count is None else count * expr.element_bytes(str(node.buffer.dtype))
        return (
            on_stack(node.buffer) if 0 < size <= _MOST_ON_STACK else tirx.AllocBuffer(node.buffer)
        )

    body = function.body if function.kind else map_expressions(function.body, intrinsics.functions)
    return signals.interruptible(tvm_ffi.structural_map(body, (tirx.AllocBuffer, allocate)))
