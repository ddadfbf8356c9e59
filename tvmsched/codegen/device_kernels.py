"""A phase for a GPU or a remote CPU is compiled to a kernel of its own, which models share."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import ClassVar

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Stmt, Var
from tvm.tirx.build import codegen_build

from schedules import target as targets
from schedules.hardware import Gpu, InstructionSet
from schedules.loops import Phase, with_sizes
from schedules.lowered import Lowered, Parameter
from topi_ext import expr, sizes
from tvmsched.codegen import cache, gpu, llvm, narrow, operators
from tvmsched.codegen.entries import describe
from tvmsched.runtime.devices.base import Device
from tvmsched.runtime.plan import Kernel


@dataclass(frozen=True, eq=False)
class GpuFunction:
    symbol: str
    """This names the code by its content."""
    code: tirx.PrimFunc
    buffers: list[Var]
    writes: int
    tasks: sizes.Extent
    is_small: bool
    """If so, the index arithmetic fits in 32 bits in every call that the plan serves."""
    scratch: ClassVar[int] = 0

    @staticmethod
    def of(phase: Phase, target: Gpu, slots: llvm.Slots) -> GpuFunction:
        """Only the kernel may read symbolic sizes, so its parameters get lengths without any."""
        buffers = phase.buffers
        plain = {
            x: expr.buffer(x.name, 1 << 40, str(x.dtype))
            for x in buffers
            if not sizes.is_fixed(expr.size_of(x))
        }

        def sized(node: Stmt) -> Stmt:
            if not isinstance(node, tirx.AttrStmt):
                return with_sizes(node, slots)
            return tirx.AttrStmt(node.node, node.attr_key, node.value, sized(node.body))

        body = sized(tvm_ffi.structural_map(phase.body, (Var, lambda x: plain.get(x, x))))
        code = tirx.PrimFunc([plain.get(x, x) for x in buffers], body)
        is_small = not target.is_cpu and narrow.fits(phase)
        symbol = "k" + cache.key(target.kind, is_small, ir.save_json(code))
        return GpuFunction(symbol, code, buffers, len(phase.writes), phase.tasks, is_small)

    def compile(self, device: Device) -> Kernel:
        if entry := cache.get(self.symbol):
            kernel = Kernel(**entry[0])
        else:
            kernel = self._generate(operators.target_of(device))
            cache.put(self.symbol, asdict(kernel), [])
        return replace(kernel, binaries=gpu.binaries(kernel.source, device))

    def _generate(self, target: targets.Target) -> Kernel:
        parameters = [
            Parameter(f"a{i}", x, str(x.dtype), i < self.writes, [tuple(x.shape)])
            for i, x in enumerate(self.code.params)
        ]
        lowered = Lowered(self.symbol, parameters, self.code.body, "gpu")
        module, where = operators.split([lowered], target)
        (launch,) = describe(lowered, module[self.symbol], with_launches=True).launches
        device_side = tvm.IRModule({launch["kernel"]: module[launch["kernel"]]})
        with gpu.source_only(), where:
            built: tvm.runtime.Module = codegen_build(
                gpu.finish(device_side, is_small=self.is_small), where
            )
        source = built.inspect_source("cuda" if target.kind == "cuda" else "")
        arguments = [position for position, _ in launch["arguments"]]
        shared = gpu.dynamic_bytes(self.code.body)
        return Kernel(launch["kernel"], source, (), arguments, launch["threads"], (1, 1), shared)


@dataclass(frozen=True, eq=False)
class RemoteFunction:
    """This is a remote CPU's function, under a symbol that keeps it apart from this machine's."""

    symbol: str
    function: llvm.Function
    isa: InstructionSet
    buffers: list[Var]
    writes: int
    tasks: sizes.Extent
    scratch: sizes.Extent

    @staticmethod
    def of(phase: Phase, isa: InstructionSet, slots: llvm.Slots) -> RemoteFunction:
        f = llvm.Function.of(phase, isa, slots)
        return RemoteFunction(f"remote {f.symbol}", f, isa, f.buffers, f.writes, f.tasks, f.scratch)

    def compile(self, _: Device) -> Kernel:
        return Kernel(self.function.symbol, binaries=[self.function.compile(self.isa)])
