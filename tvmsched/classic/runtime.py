"""This module offers classic TVM's runtime: arrays, devices, and modules from files."""

from __future__ import annotations

import os
from typing import Any

import tvm
from tvm import tirx

from tvmsched.classic import driver, executors, names, nd
from tvmsched.model import module as _module
from tvmsched.runtime.formats import archive, library


def load_module(path: str | os.PathLike[str], fmt: str = "") -> Any:
    """Open what `export_library` wrote. It holds machine code, so you must trust it."""
    file = archive.File.open(place := archive.as_path(path))
    if place.suffix in driver.SOURCES:
        return driver.Module([])
    if archive.has_magic(file) and not library.is_library(place):
        return executors.load(place)
    return driver.wrapped(_module.load_module(place))


def system_lib() -> driver.Module:
    return driver.wrapped(_module.system_lib())


def enabled(target: str) -> bool:
    """Return whether code can be built for a target, even if there is no device to run it."""
    return next(iter(str(target).split()), "") in "llvm cpu stackvm cuda gpu opencl cl".split()


def register_func(func_name: Any, f: Any = None, override: bool = False) -> Any:
    """Let `tir.call_packed` call a Python function, on the CPU. This is also a decorator."""
    if callable(func_name):
        func_name, f = func_name.__name__, func_name
    if f is None:
        return lambda function: register_func(func_name, function, override)

    def call(*args: Any) -> Any:
        # A kernel only lends its tensors, and DLPack can't share such a one.
        lent = {i: x for i, x in enumerate(args) if isinstance(x, tvm.runtime.Tensor)}
        copies = {i: nd.array(x.numpy()) for i, x in lent.items()}
        result = f(*(copies.get(i, x) for i, x in enumerate(args)))
        changed = [i for i, x in lent.items() if copies[i].numpy().tobytes() != x.numpy().tobytes()]
        for i in changed:
            lent[i].copyfrom(copies[i].numpy())
        return result if isinstance(result, int | float | str) else None

    tvm.register_global_func(func_name, call, override)
    return f


def convert(value: Any, span: Any = None) -> Any:
    """Return a number as a TIR constant, and a list or a dictionary of them likewise."""
    if isinstance(value, list | tuple):
        return list(map(convert, value))
    if isinstance(value, dict):
        return {key: convert(each) for key, each in value.items()}
    return tirx.const(value) if isinstance(value, int | float) else value


_MEMBERS = names.public(nd) | {
    **{x.__name__: x for x in (convert, enabled, load_module, system_lib)},
    "DataType": tvm.DataType,
    "Module": driver.Module,
    "String": str,
    "const": tirx.const,
    "container": names.namespace("runtime.container", ADT=executors.ADT, String=str),
    "load_param_dict": executors.load_param_dict,
    "module": names.namespace(
        "runtime.module", BenchmarkResult=tvm.runtime.module.BenchmarkResult, Module=driver.Module
    ),
    "ndarray": names.namespace("runtime.ndarray", nd),
    "save_param_dict": executors.save_param_dict,
    "vm": names.namespace(
        "runtime.vm", Executable=executors.Executable, VirtualMachine=executors.VirtualMachine
    ),
}
vars().update(_MEMBERS)
__all__ = list(_MEMBERS)
