"""`lower`, `build` and `build_config` turn a schedule into a module of functions."""

from __future__ import annotations

import contextlib
import contextvars
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import ir, s_tir, te, tirx
from tvm.tirx import Stmt, Var

from schedules import target as targets
from schedules.defaults import DefaultSchedule
from schedules.limits import verify_gpu_code
from schedules.lowered import Lowered
from schedules.stages import emit
from schedules.stages.peel import peel
from schedules.stages.schedule import Schedule
from tvmsched.codegen import gpu
from tvmsched.codegen.operators import compile_operators, target_of
from tvmsched.errors import Error, ScheduleError, reason
from tvmsched.model import module
from tvmsched.model.module import Module
from tvmsched.runtime import devices
from tvmsched.runtime.host import cpu

__all__ = ["build", "build_config", "decl_buffer", "lower", "verify_gpu_code"]

Pass = Callable[[Any], Any]
_DEFAULT_NAME = "default_function"


@dataclass(frozen=True)
class _Config:
    passes: Sequence[tuple[int, Pass]] = ()
    partition: bool = False


_config: contextvars.ContextVar[_Config] = contextvars.ContextVar("build_config", default=_Config())  # noqa: B039  (it is frozen)


@contextlib.contextmanager
def build_config(
    *, add_lower_pass: Sequence[tuple[int, Pass]] = (), partition_const_loop: bool = False
) -> Iterator[None]:
    """Set the options of the `lower` and `build` calls inside the `with`.

    Each pass is a phase and a function from a TIR statement to one, or else one of TVM's passes.
    Phase 0 sees the loops as scheduled, 1 sees them partitioned, and later ones see virtual
    threads expanded too.
    """
    for each in add_lower_pass:
        if not (
            isinstance(each, Sequence)
            and len(each) == 2
            and isinstance(each[0], int)
            and callable(each[1])
        ):
            raise ScheduleError(f"add_lower_pass takes (phase, function) pairs, not {each!r}")
    token = _config.set(_Config(sorted(add_lower_pass, key=lambda x: x[0]), partition_const_loop))
    try:
        yield
    finally:
        _config.reset(token)


@contextlib.contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # TVM raises many types
        raise ScheduleError(f"cannot {action}: {reason(error)}") from None


def decl_buffer(
    shape: Any, dtype: Any = "float32", name: str = "buffer", *, strides: Any = None
) -> Var:
    """Declare, for `binds`, the shape that an argument must have and the strides to read it by."""
    with _reporting(f"declare the buffer {name}"):
        return tirx.decl_buffer(shape, str(dtype), name, strides=strides, layout=None)


def _apply(step: Pass, lowered: Lowered) -> Lowered:
    if isinstance(step, ir.transform.Pass):
        return lowered.with_body(step(tvm.IRModule({"main": lowered.function}))["main"].body)
    body = step(lowered.body)
    if not isinstance(body, Stmt):
        raise ScheduleError(f"a lowering pass must return a statement, not {type(body).__name__}")
    return lowered.with_body(body)


def _checked(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
        raise ScheduleError(f"a function's name must be a C identifier, not {name!r}")
    return name


def lower(
    schedule: Schedule | DefaultSchedule,
    args: Sequence[Any],
    name: str = _DEFAULT_NAME,
    binds: Mapping[te.Tensor, Var] | None = None,
    simple_mode: bool = False,
) -> Lowered:
    """Return the loops of a schedule, as a function of `args`. `simple_mode` has no effect."""
    if not isinstance(schedule, Schedule | DefaultSchedule):
        raise ScheduleError(
            f"expected a schedule, as from te.create_schedule, not {type(schedule).__name__}"
        )
    if not isinstance(args, Sequence):
        raise ScheduleError("give the function's arguments as a list, such as [A, B, C]")
    config = _config.get()
    with _reporting(f"lower {_checked(name)}"):
        if isinstance(schedule, DefaultSchedule):
            where = gpu.portable(schedule.target), cpu.thread_count(None)
            lowered = schedule._lower(args, name, binds or {}, *where)
        else:
            lowered = emit.lower(schedule, args, name, binds or {})
    ours = [(0.5, peel)] * config.partition + [(1.5, s_tir.transform.InjectVirtualThread())]
    for _, step in sorted([*config.passes, *ours], key=lambda each: each[0]):
        is_ours = any(step is own for _, own in ours)
        with _reporting(f"lower {name}") if is_ours else contextlib.nullcontext():
            lowered = _apply(step, lowered)
    return lowered


def build(
    inputs: Any,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    name: str | None = None,
    binds: Mapping[te.Tensor, Var] | None = None,
) -> Module:
    """Compile a schedule over `args`; or lowered functions: one, a list, or lists by target."""
    if isinstance(inputs, Schedule | DefaultSchedule):
        target = getattr(inputs, "target", None) if target is None else target
        inputs = lower(inputs, args, name or _DEFAULT_NAME, binds)
    elif args is not None and target is None:  # as in build(lowered, "opencl")
        target = args
    if isinstance(inputs, Lowered) and name:
        inputs = replace(inputs, name=_checked(name))
    codes, listing = [], None
    by_target = inputs.items() if isinstance(inputs, Mapping) else [(target or "llvm", inputs)]
    for given, functions in by_target:
        functions = list(functions) if isinstance(functions, list | tuple) else [functions]
        if not functions or not all(isinstance(each, Lowered) for each in functions):
            raise ScheduleError("build takes a schedule, or what ts.lower returns")
        names = [function.name for function in functions]
        if len(set(names)) < len(names):
            raise ScheduleError(
                f"the functions need different names, not {', '.join(names)}: give name="
            )
        where = target_of(given)
        if where.device:
            devices.device(where.device)._require()  # only it can say what its CPU is
        if target_host is not None:
            host = targets.parse(target_host)
            cpu = where.cpu if where.kind == "cpu" else host.cpu
            where = replace(where, cpu=cpu, system_lib=where.system_lib or host.system_lib)
        with _reporting(f"build {', '.join(names)} for {where.kind}"):
            code, listing = compile_operators(functions, where)
        codes.append(code)
    module.register(codes)
    return Module(codes, listing)
