"""The peer on OpenCL is stock TVM's importer, fusion and dlight schedules, run by pyopencl."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pyopencl as cl
import tvm
from tvm import ir, relax, tirx
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import dlight

from benchmarks.models import Feed
from topi_ext import expr
from tvmsched.runtime.devices import opencl

_TARGET = tvm.target.Target({"kind": "opencl", "max_num_threads": 256}, host="llvm")


def _scheduled(path: Path, feed: Feed) -> tvm.IRModule:
    with warnings.catch_warnings(action="ignore"):
        module = from_onnx(onnx.load(path), {name: list(x.shape) for name, x in feed.items()})
    rules = (
        *(dlight.gpu.Matmul(), dlight.gpu.GEMV(), dlight.gpu.Reduction()),
        *(dlight.gpu.GeneralReduction(), dlight.gpu.Fallback()),
    )
    with _TARGET:
        for step in (
            relax.transform.FoldBatchnormToConv2D(),
            relax.transform.DecomposeOpsForInference(),
            relax.get_pipeline("zero"),
            relax.transform.DeadCodeElimination(),
            dlight.ApplyDefaultSchedule(*rules),
        ):
            module = step(module)
    return module


def _allocate(queue: Any, shape: Sequence[Any], dtype: Any) -> Any:
    size = math.prod(map(int, shape)) * expr.element_bytes(str(dtype))
    return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(size, 1))


def _launcher(queue: Any, function: tirx.PrimFunc) -> Callable[[Sequence[Any]], list[Any]]:
    """Return a function that takes a kernel's buffers and gives its launches."""
    module = tvm.IRModule({"f": function.with_attr("global_symbol", "f")})
    source = tvm.compile(module, _TARGET).mod.imports[0].inspect_source()
    program = cl.Program(queue.context, source).build(["-w"])
    lowered: list[tirx.PrimFunc] = []

    @ir.instrument.pass_instrument
    class Catch:
        def run_before_pass(self, module: tvm.IRModule, about: Any) -> None:
            if about.name.endswith("MakePackedAPI"):
                lowered.append(module["f"])

    with ir.transform.PassContext(instruments=[Catch()]):
        tvm.compile(module, _TARGET)

    def launches(buffers: Sequence[Any]) -> list[Any]:
        memory, found = dict(zip(lowered[0].params, buffers, strict=True)), []
        for each in tirx.stmt_list(lowered[0].body):
            if isinstance(each, tirx.AllocBuffer):
                memory[each.buffer] = _allocate(queue, each.buffer.shape, each.buffer.dtype)
            elif isinstance(each, tirx.DeclBuffer):
                memory[each.buffer] = memory[each.data.args[0]]
            elif expr.is_call(each.value, "tirx.call_ffi_kernel"):
                name, *values = each.value.args
                tags = list(map(str, each.value.attrs.launch_params))
                sizes = dict(zip(tags, map(int, values[-len(tags) :]), strict=True))
                block = [sizes.get(f"threadIdx.{axis}", 1) for axis in "xyz"]
                grid = [
                    sizes.get(f"blockIdx.{a}", 1) * n for a, n in zip("xyz", block, strict=True)
                ]
                arguments = [memory[value.args[0]] for value in values[: -len(tags)]]
                (kernel := cl.Kernel(program, str(name.value))).set_args(*arguments)
                found.append((kernel, grid, block, arguments))
        return found

    return launches


def compile_model(path: Path, feed: Feed) -> Callable[[], np.ndarray]:
    """Return a function that runs the model on `feed` and gives its first output."""
    module, queue = _scheduled(path, feed), cl.CommandQueue(cl.Context([opencl.OpenCL()._hardware]))
    main, launches = module["main"], []
    launchers: dict[Any, Any] = {}
    values: dict[Any, Any] = {}

    def buffer(node: Any) -> Any:
        if node not in values:
            values[node] = _allocate(queue, node.ty.shape.values, node.ty.dtype.dtype)
            if isinstance(node, ir.GenericConst):
                cl.enqueue_copy(queue, values[node], node.value.numpy())
        return values[node]

    for binding in (each for block in main.body.blocks for each in block.bindings):
        call = binding.value
        if isinstance(call, ir.Var):
            values[binding.var] = buffer(call)
            continue
        name, operands = call.args[:2]
        if name not in launchers:
            launchers[name] = _launcher(queue, module[name])
        launches += launchers[name](list(map(buffer, (*operands.fields, binding.var))))

    def run() -> np.ndarray:
        for parameter, array in zip(main.params, feed.values(), strict=True):
            cl.enqueue_copy(queue, buffer(parameter), array)
        for kernel, grid, block, _ in launches:
            cl.enqueue_nd_range_kernel(queue, kernel, grid, block)
        output = main.body.body
        result = np.empty(list(map(int, output.ty.shape.values)), str(output.ty.dtype.dtype))
        cl.enqueue_copy(queue, result, buffer(output))
        return result

    return run
