"""This module compiles phases to object code with TVM's LLVM back end."""

from __future__ import annotations

import os
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Expr, Stmt, Var

from schedules.cpu.intrinsics import hidden
from schedules.hardware import InstructionSet, host_machine
from schedules.loops import SIZES, Loops, Phase, on_stack, with_kind, with_sizes
from topi_ext import expr
from topi_ext.sizes import Extent
from tvmsched.codegen import cache
from tvmsched.errors import ModelError
from tvmsched.runtime.formats import archive
from tvmsched.runtime.plan.layout import aligned

# TVM's default pipeline would also run its simplifier, which is not exact on floats: it turns
# `x - x` into 0 and `x == x` into true. The schedules simplify their own indices.
_PASSES = (
    tirx.transform.VectorizeLoop,
    tirx.transform.UnrollLoop,
    tirx.transform.MakePackedAPI,
    tirx.transform.LowerTVMBuiltin,
    tirx.transform.LowerIntrin,
)
# TVM's convention gives each argument as a type and a value, of which this field is the second.
_VALUE = 15
# The cache's entry for a symbol with this after it names the object that has the function.
_WITHIN = "-in"
ALREADY_LOWERED = 1
"""With this calling convention, TVM leaves a function's parameters alone."""
PARAMETERS = ("bases", "arguments", "scratch", "begin", "end", "last")

Slots = Callable[[Extent], int]
"""This gives the place of a symbolic size in a call's table of sizes."""


def byte_size(buffer: Var) -> Extent:
    return expr.size_of(buffer) * expr.element_bytes(str(buffer.dtype))


@dataclass(frozen=True, eq=False)
class Function:
    """A phase becomes `f(bases, arguments, scratch, begin, end, last)`, for tasks `begin..end`.

    `last` is where the thread's previous call in this launch ended, or -1.
    The first three are addresses. `arguments` has two words for each of `buffers`: an index into
    `bases`, and an offset from that base. No alignment is assumed beyond an element's.
    """

    symbol: str
    """This names the code by its content or its origin, so it is also the cache key."""
    code: tirx.PrimFunc
    buffers: list[Var]
    writes: int
    tasks: Extent
    scratch: Extent
    runs_once: bool
    """Optimising code that only packs weights would take longer than running it."""

    @staticmethod
    def of(
        phase: Phase,
        isa: InstructionSet,
        slots: Slots,
        *,
        runs_once: bool = False,
        origin: object = None,
    ) -> Function:
        """Make a phase's function. An `origin` that determines it is quicker to name it by."""
        parameters = list(map(expr.index_var, PARAMETERS))
        bases_at, arguments_at, scratch_at, begin, end, last = parameters
        head, loops = Loops(), Loops()
        bases, arguments = words(head, "bases", bases_at), words(head, "arguments", arguments_at)
        buffers = phase.buffers
        for i, buffer in enumerate(buffers):
            base = expr.load(bases, expr.load(arguments, 2 * i))
            address = base + expr.load(arguments, 2 * i + 1)
            (head if buffer.same_as(SIZES) else loops).pointer(buffer, address)
        scratch = 0

        def in_scratch(buffer: Var) -> Stmt:
            nonlocal scratch
            start, scratch = scratch, scratch + aligned(byte_size(buffer))
            data = tirx.reinterpret(tirx.buffer_data_pointer_type(buffer), scratch_at + start)
            return tirx.DeclBuffer(buffer, data=data)

        def planned(node: tirx.AllocBuffer) -> Stmt:
            return (
                in_scratch(node.buffer)
                if node.buffer.scope() == "global"
                else on_stack(node.buffer)
            )

        for buffer in phase.scratch:
            loops.emit(in_scratch(buffer))
        with loops.loop("step", end - begin) as step:
            # The bounds tell TVM that dividing the task needs no care for signs.
            task = tirx.max(tirx.min(begin + step, expr.index(phase.tasks) - 1), expr.index(0))
            loops.emit(tirx.Bind(phase.task, task))
            if phase.follows is not None:
                follows = tirx.Or(step > 0, tirx.EQ(begin, last))
                loops.emit(tirx.Bind(phase.follows, follows.astype(expr.INDEX)))
            loops.emit(tvm_ffi.structural_map(phase.body, (tirx.AllocBuffer, planned)))
        head.emit(with_sizes(loops.finish(), slots))
        code = tirx.PrimFunc(parameters, head.finish())
        # Plans share packed weights by these symbols, and what sizes mean depends on the plan.
        by_content = origin is None or runs_once or buffers[-1].same_as(SIZES)
        # TVM's hash is too weak alone, but with it no change in a schedule can go unnoticed.
        name = ir.save_json(code) if by_content else (origin, tvm_ffi.structural_hash(code))
        symbol = "k" + cache.key(isa, runs_once, name)
        return Function(symbol, code, buffers, len(phase.writes), phase.tasks, scratch, runs_once)

    def compile(self, isa: InstructionSet) -> bytes:
        """Return optimised code that defines this function alone."""
        return optimised([self], isa)

    def cached(self, modules: dict[str, bytes | None]) -> bytes | None:
        """Return optimised code from the cache. `modules` keeps those that have been read."""
        if not (entry := cache.get(self.symbol + _WITHIN) or cache.get(self.symbol)) or entry[1]:
            return entry and entry[1][0]
        if entry[0] not in modules:
            module = cache.get(entry[0])
            modules[entry[0]] = module and module[1][0]
        return modules[entry[0]]


def optimised(functions: Sequence[Function], isa: InstructionSet) -> bytes:
    """Return one object with these functions, and note in the cache that it has each."""
    symbols = [function.symbol for function in functions]
    key = cache.key(symbols) if symbols[1:] else symbols[0]
    level = 1 if all(function.runs_once for function in functions) else 3
    code = cached_object(key, _exported(functions), isa, level)
    for symbol in symbols if symbols[1:] else ():
        cache.put(symbol + _WITHIN, key, [])
    return code


def unoptimised(functions: Sequence[Function], isa: InstructionSet) -> bytes:
    """Return one object with these functions, which compute what the optimised ones do."""
    return _object_of(build(_exported(functions), isa, 0))


def _exported(functions: Sequence[Function]) -> dict[str, tirx.PrimFunc]:
    return {f"__tvm_ffi_{function.symbol}": _unchecked(function.code) for function in functions}


def _unchecked(code: tirx.PrimFunc) -> tirx.PrimFunc:
    """Give a function of integers TVM's calling convention, but not its checks of their types.

    Only the thread pool calls it, and the checks are a third of a small kernel's time in LLVM.
    """
    given = Var("given", "handle")
    parameters = [Var("self", "handle"), given, Var("count", "int32"), Var("result", "handle")]
    values = (tirx.tvm_struct_get(given, i, _VALUE, expr.INDEX) for i in range(len(code.params)))
    body = tirx.SeqStmt([*map(tirx.Bind, code.params, values), code.body])
    function = tirx.PrimFunc(parameters, body, ret_type=ir.PrimType("int32"))
    return function.with_attr("calling_conv", ALREADY_LOWERED)


def words(loops: Loops, name: str, address: Expr) -> Var:
    """Declare a buffer of the 64-bit words at an address."""
    return loops.pointer(expr.buffer(name, 1 << 30, "int64"), address)


def target_for(isa: InstructionSet, level: int = 3) -> tvm.target.Target:
    # At level 0 LLVM chooses Arm's instructions with GlobalISel, which hangs on some kernels.
    level = max(level, int(isa.machine == "aarch64"))
    options: dict[str, object] = {"kind": "llvm", "mcpu": isa.llvm_cpu}
    options |= {"mattr": list(isa.llvm_extras)} | ({"opt-level": level} if level < 3 else {})
    if isa.machine != host_machine() or sys.platform == "linux":
        options["mtriple"] = f"{isa.machine}-linux-gnu"
    target = tvm.target.Target(options)
    return target.with_host(target)


def build(
    functions: Mapping[str, tirx.PrimFunc], isa: InstructionSet, level: int = 3
) -> tvm.runtime.Module:
    target = target_for(isa, level)
    attributes = {"target": target, "tirx.noalias": True}
    module = tvm.IRModule(
        {name: f.with_attr(attributes | {"global_symbol": name}) for name, f in functions.items()}
    )
    for step in _PASSES:
        is_skipped = step is tirx.transform.UnrollLoop and not level
        module = _mapped(module, _keep_loops) if is_skipped else step()(module)
    module = _mapped(_mapped(module, _hide_divisions) if level else module, _hide_bindings)
    return tvm.get_global_func("target.build.llvm")(module, target)


def _mapped(module: tvm.IRModule, change: Callable[[Stmt], Stmt]) -> tvm.IRModule:
    return tvm.IRModule({k: f.with_body(change(f.body)) for k, f in module.functions.items()})


def _keep_loops(body: Stmt) -> Stmt:
    """Make plain loops of those that were to be unrolled, which gains nothing unoptimised."""

    def keep(loop: tirx.For) -> Stmt:
        return with_kind(loop, tirx.ForKind.SERIAL) if loop.kind else loop

    return tvm_ffi.structural_map(body, (tirx.For, keep))


def _hide_divisions(body: Stmt) -> Stmt:
    """Hide symbolic divisors, with which LLVM works out an address at each use in a loop."""

    def hide(node: Expr) -> Expr:
        is_plain = expr.dtype_of(node) != expr.INDEX or type(node.b) is tirx.IntImm
        return node if is_plain else hidden(node)

    return tvm_ffi.structural_map(body, [(tirx.Div, hide), (tirx.Mod, hide)])


def _hide_bindings(body: Stmt) -> Stmt:
    """TVM's back end expands a name at each use, which takes exponential time on a chain of them.

    It doesn't look through a cell on the stack, and LLVM removes the cell.
    """

    def hide(node: tirx.Bind) -> Stmt:
        if str(node.var.ty) != expr.INDEX or not expr.children(node.value):
            return node
        loops = Loops()
        cell = loops.local("cell", 1, expr.INDEX)
        loops.emit(tirx.BufferStore(cell, node.value, [expr.index(0)]))
        loops.emit(tirx.Bind(node.var, expr.load(cell, 0)))
        return loops.finish()

    return tvm_ffi.structural_map(body, (tirx.Bind, hide))


def cached_object(
    key: str, functions: Mapping[str, tirx.PrimFunc], isa: InstructionSet, level: int = 3
) -> bytes:
    entry: tuple[object, Sequence[bytes]] | None = cache.get(key)
    if entry:
        return entry[1][0]
    code = _object_of(build(functions, isa, level))
    cache.put(key, None, [code])
    return code


def assembled(text: str, isa: InstructionSet) -> bytes:
    """Return the object code of a module in LLVM's own language."""
    if entry := cache.get(key := cache.key(isa, text)):
        return entry[1][0]
    with archive.scratch_folder() as folder:
        triple = target_for(isa).attrs.get("mtriple")
        head = f'target triple = "{triple}"\n' if triple else ""
        (path := Path(folder, "code.ll")).write_text(head + text)
        code = _object_of(tvm_ffi.load_module(path))
    cache.put(key, None, [code])
    return code


def _object_of(module: tvm.runtime.Module) -> bytes:
    """LLVM writes only to files, and aborts if it can't. One in memory doesn't need the disk."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit != resource.RLIM_INFINITY and limit < len(module.inspect_source("s")):
        raise ModelError(f"File too large: code needs more than {limit:,} bytes: raise `ulimit -f`")
    if hasattr(os, "memfd_create") and Path("/proc/self/fd").exists():
        with open(os.memfd_create("code"), "rb") as stream:
            module.write_to_file(f"/proc/self/fd/{stream.fileno()}", "o")
            return stream.read()
    with archive.scratch_folder() as folder:
        module.write_to_file(str(path := Path(folder, "code.o")), "o")
        return path.read_bytes()
