"""A Module holds the compiled operators that `ts.build` and `ts.load_module` return."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tvmsched.codegen import gpu, operator_plans
from tvmsched.errors import DeviceError, InputError, ModelError
from tvmsched.model import timing
from tvmsched.model.untraced import untraced
from tvmsched.runtime import devices
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.devices.arrays import Array
from tvmsched.runtime.devices.base import Device, Stream
from tvmsched.runtime.devices.machine import Machine
from tvmsched.runtime.execution.binding import Invocation
from tvmsched.runtime.execution.executor import Executor, Resources, Specialisation
from tvmsched.runtime.formats import archive, library
from tvmsched.runtime.formats.library import Code, Entry, Parameter
from tvmsched.runtime.plan import HOST, is_cpu
from tvmsched.runtime.plan.sizes import evaluate

if TYPE_CHECKING:
    from tvm.runtime.module import BenchmarkResult

_Start = Callable[[Sequence[Any]], None]
"""This starts a call on the memory of arguments like those that were checked."""
_MOST_CHECKED = 1024


class _Loaded:
    """This is one function on one device, with an executor for each of its plans."""

    def __init__(self, code: Code, entry: Entry, device: Device) -> None:
        if code.kind != "opencl":
            host = device if code.kind == "cpu" else devices.device(HOST)
            if code.isa not in host._instruction_sets:
                raise DeviceError(f"{entry.name} was built for {code.isa}, which this CPU lacks")
        threads = os.environ.get("TVM_NUM_THREADS", "")
        machine = Machine([str(device)], [], (int(threads) if threads.isdecimal() else 0) or None)
        self._planner = operator_plans.OperatorPlanner(code, entry, device)
        self._resources, self._executors = Resources(machine, {}, {}), dict[int, Executor]()
        self._locations = (HOST if is_cpu(str(device)) else str(device),) * len(entry.parameters)

    def starter(self, arguments: Sequence[Any], variables: dict[str, Any]) -> _Start:
        plan, values = self._planner.plan(arguments, variables)
        if id(plan) not in self._executors:
            self._executors[id(plan)] = Executor(plan, values, self._resources)
        ready = Specialisation(self._executors[id(plan)], values)
        return lambda memory: ready.start(
            self._locations, Invocation([*memory, ready.table], values)
        )


class Module:
    """A module has functions by name. One name may have a version for each kind of device."""

    def __init__(self, codes: Sequence[Code], listing: Callable[[str], str] | None = None) -> None:
        self._codes: list[Code] = []
        self._listing = listing
        self._loaded: dict[tuple[str, Device, Stream], _Loaded] = {}
        self._checked: dict[Hashable, _Start] = {}
        self._add(codes)

    def _entries(self) -> Iterator[tuple[Code, Entry]]:
        return ((code, entry) for code in self._codes for entry in code.entries)

    def _add(self, codes: Sequence[Code]) -> None:
        seen = set()
        for code in (*self._codes, *codes):
            for entry in code.entries:
                if (entry.name, code.kind) in seen:
                    raise ModelError(
                        f"two {code.kind} functions are called {entry.name!r}: give name="
                    )
                seen.add((entry.name, code.kind))
        self._codes += codes

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(entry.name for _, entry in self._entries()))

    @property
    def entry_name(self) -> str:
        """Return the name of the first function, which calling the module calls."""
        if not self._codes:
            raise InputError("the module has no functions")
        return self._codes[0].entries[0].name

    def __repr__(self) -> str:
        names = ", ".join(f"{entry.name} ({code.kind})" for code, entry in self._entries())
        return f"<tvmsched.Module {names}>"

    @untraced
    def __call__(self, *args: Any) -> None:
        self._call(self.entry_name, args)

    def __getitem__(self, name: str) -> Callable[..., None]:
        if name not in self.names:
            raise InputError(f"the module has no function {name!r}, but: {', '.join(self.names)}")
        return lambda *args: self._call(name, args)

    get_function = __getitem__

    def import_module(self, other: Module) -> None:
        """Add the functions of another module, to export them as one library."""
        if not isinstance(other, Module):
            raise InputError(f"expected what ts.build returns, not {type(other).__name__}")
        self._add(other._codes)

    def get_source(self, fmt: str = "") -> str:
        """Return the CUDA or OpenCL source, or the CPU's LLVM IR, or with "asm" its assembly."""
        sources = [code.source for code in self._codes if code.source]
        if sources and fmt not in ("ll", "asm"):
            return "\n".join(sources)
        if self._listing is None or fmt not in ("", "ll", "asm"):
            raise InputError(
                f"it has no source in the form {fmt!r}; a loaded CPU function has none"
            )
        return self._listing(fmt or "ll")

    def export_library(self, path: str | os.PathLike[str], *, cc: str | None = None) -> None:
        """Write all the functions to one file: `.so`, `.o`, `.tar`, or `.tvml` for Python alone."""
        # With its machine code, the library serves a machine that has such a GPU and no compiler.
        codes = [
            replace(x, binaries=x.binaries or gpu.binaries(x.source, here))
            if x.kind == "cuda" and (here := devices.device("cuda")).exist
            else x
            for x in self._codes
        ]
        library.save(archive.as_path(path), codes, cc)

    def time_evaluator(
        self, name: str, device: Any, number: int = 10, repeat: int = 1, min_repeat_ms: float = 0
    ) -> Callable[..., BenchmarkResult]:
        """Return a function that times calls on its arguments, in seconds each, after a warm-up."""
        self[name]
        where, measure = devices.device(device), timing.evaluator(number, repeat, min_repeat_ms)

        def evaluator(*args: Any) -> BenchmarkResult:
            start, _ = self._prepare(name, args, where)
            return measure(lambda count: where._stream().time(start, count))

        return evaluator

    def _call(self, name: str, args: Sequence[Any]) -> None:
        if checked := self._checked.get(_kinds(name, args)):
            checked([arg._memory for arg in args])
            return
        start, staged = self._prepare(name, args)
        start()
        for target, result in staged:
            if isinstance(target, Array):
                target.copyfrom(result)
            else:
                target[...] = result.numpy()

    def _prepare(
        self, name: str, args: Sequence[Any], device: Device | None = None
    ) -> tuple[Callable[[], None], list[tuple[Any, Array]]]:
        """Check the arguments, and return what starts the call and the outputs to copy back."""
        versions = {
            code.kind: (code, entry) for code, entry in self._entries() if entry.name == name
        }
        places = {arg.device for arg in args if isinstance(arg, Array)} | (
            {device} if device else set()
        )
        if len(places) > 1:
            raise InputError(
                f"{name} needs one device, not {' and '.join(sorted(map(str, places)))}"
            )
        device = places.pop() if places else devices.device(next(iter(versions)))
        if device.kind not in versions:
            raise InputError(
                f"{name} was built for {', '.join(versions)}, but its arrays are on {device}"
            )
        code, entry = versions[device.kind]
        if len(args) != len(entry.parameters):
            wanted = ", ".join(parameter.name for parameter in entry.parameters)
            raise InputError(f"{name} takes ({wanted}), but got {len(args)} arguments")

        values, staged = [], []
        for parameter, arg in zip(entry.parameters, args, strict=True):
            if parameter.variable is not None:
                values.append(_scalar(name, parameter, arg))
                continue
            values.append(arg if isinstance(arg, Array) else _stage(name, parameter, arg, device))
            if parameter.written and not isinstance(arg, Array):
                staged.append((arrays.shared(arg, for_writing=True), values[-1]))
        variables = _variables(name, entry.parameters, values)
        stream = device._stream()
        if any(isinstance(x, Array) and x._stream is not stream for x in values):
            raise DeviceError(f"{device} was restarted after some of these arrays were made")
        if (key := (name, device, stream)) not in self._loaded:
            self._loaded[key] = _Loaded(code, entry, device)
        outputs = [x for each, x in zip(entry.parameters, values, strict=True) if each.written]
        if all(0 in output.shape for output in outputs):
            return lambda: None, []
        start = self._loaded[key].starter(values, variables)
        if kinds := _kinds(name, args):
            if len(self._checked) >= _MOST_CHECKED:
                self._checked.clear()
            self._checked[kinds] = start
        return lambda: start([getattr(x, "_memory", None) for x in values]), staged


def _kinds(name: str, args: Sequence[Any]) -> Hashable:
    """Return all that a call's checks depend on, if its arguments are all device arrays."""
    kinds = [(x.shape, x.dtype, x.device.index, x._stream) for x in args if isinstance(x, Array)]
    return (name, *kinds) if len(kinds) == len(args) else None


def _stage(name: str, parameter: Parameter, arg: Any, device: Device) -> Array:
    if not hasattr(arg, "__dlpack__"):
        raise InputError(f"{name}: {parameter.name} must be an array, not {type(arg).__name__}")
    if (
        parameter.written
        and isinstance(x := arrays.shared(arg), np.ndarray)
        and not x.flags.writeable
    ):
        raise InputError(f"{name}: the output {parameter.name} is read-only: pass a ts.array")
    return arrays.array(arg, device)


def _scalar(name: str, parameter: Parameter, arg: Any) -> Any:
    dtype = np.dtype(parameter.dtype)
    if dtype.kind == "f" and isinstance(arg, numbers.Real):
        return float(arg)
    if dtype.kind == "b" and isinstance(arg, bool | np.bool_):
        return bool(arg)
    is_integer = dtype.kind in "iu" and isinstance(arg, numbers.Integral)
    if is_integer and np.iinfo(dtype).min <= arg <= np.iinfo(dtype).max:
        return int(arg)
    raise InputError(f"{name}: {parameter.name} must be a number of type {dtype}, not {arg!r}")


def _variables(name: str, parameters: Sequence[Parameter], values: Sequence[Any]) -> dict[str, Any]:
    """Return the value of each variable, having checked that all the arrays agree on them."""
    pairs = list(zip(parameters, values, strict=True))
    variables = {each.variable: value for each, value in pairs if each.variable is not None}
    claims = []
    for parameter, array in ((each, value) for each, value in pairs if each.variable is None):
        rank = len(parameter.shapes[0])
        if (array.dtype, len(array.shape)) != (parameter.dtype, rank):
            wanted = f"{parameter.dtype} of rank {rank}"
            raise InputError(
                f"{name}: {parameter.name} is {array.dtype}{list(array.shape)}, not {wanted}"
            )
        strides = tuple(int(np.prod(array.shape[i + 1 :])) for i in range(len(parameter.strides)))
        claims += [(parameter, "shape", shape, array.shape) for shape in parameter.shapes]
        claims.append((parameter, "strides", parameter.strides, strides))
    for _, _, sizes, actual in claims:
        for size, number in zip(sizes, actual, strict=True):
            if isinstance(size, str):
                variables.setdefault(size, number)
    for parameter, what, sizes, actual in claims:
        try:
            due = tuple(evaluate(size, variables) for size in sizes)
        except ZeroDivisionError:
            raise InputError(f"{name}: the {what} of {parameter.name} divides by zero") from None
        if due != actual:
            known = ", ".join(f"{x} = {variables[x]}" for x in sizes if isinstance(x, str))
            why = f" (other arguments make {known})" if known else ""
            raise InputError(f"{name}: {parameter.name} has {what} {actual}, not {due}{why}")
    return variables


_system = Module([])


def register(codes: Sequence[Code]) -> None:
    """Put in the system library those that were built for it. A name's latest version stands."""
    for code in (code for code in codes if code.system_lib):
        _system._codes.append(code)
        _system._loaded.clear()
        _system._checked.clear()


def system_lib() -> Module:
    """Return every function with `-system-lib` in its target that this process has met."""
    return _system


def load_module(path: str | os.PathLike[str]) -> Module:
    """Open a file written by `export_library`. It holds machine code, so you must trust it."""
    codes = library.load(archive.as_path(path))
    register(codes)
    return Module(codes)
