"""`lower` and `build` take classic targets and contexts, and give classic modules."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tvm import te
from tvm.support import cc

from schedules.defaults import DefaultSchedule, default
from schedules.lowered import Lowered
from schedules.stages.schedule import Schedule
from tvmsched.classic.ir import IRModule
from tvmsched.classic.target import Target, spelled
from tvmsched.classic.transform import PassContext
from tvmsched.errors import ModelError, reason
from tvmsched.frontends import operators
from tvmsched.model import module
from tvmsched.runtime.formats import archive, library

__all__ = ["build", "lower"]

SOURCES = (".cl", ".cu", ".ptx")
"""Classic TVM kept a GPU's code in such a file, beside the library. Ours is in the library."""


class Module(module.Module):
    """A Module is a `ts.Module` that also stands for the module of its GPU's code."""

    type_key = property(lambda self: self._codes[0].kind.replace("cpu", "llvm"))

    @property
    def imported_modules(self) -> list[Module]:
        return [Module([code]) for code in self._codes if code.source]

    def save(self, file_name: str | os.PathLike[str], fmt: str = "") -> None:
        """Write a library, or source code if the name ends as that of a source file does."""
        path = archive.as_path(file_name)
        if (suffix := f".{fmt}" if fmt else path.suffix) not in (*SOURCES, ".ll", ".s", ".asm"):
            self.export_library(path)
            return
        text = self.get_source({".ll": "ll", ".s": "asm", ".asm": "asm"}.get(suffix, ""))
        try:
            with archive.replacing(path) as stream:
                stream.write(text.encode())
        except OSError as error:
            raise ModelError(f"cannot save to {path}: {reason(error)}") from None

    def export_library(  # type: ignore[override]
        self, file_name: Any, fcompile: Any = None, *, cc: str | None = None, **_: Any
    ) -> None:
        super().export_library(file_name, cc=cc)

    def get_function(self, name: str, query_imports: bool = False) -> Any:
        return self[name]


def wrapped(built: module.Module) -> Module:
    return Module(built._codes, built._listing)


def create_shared(output: str, objects: Any, options: Any = None, **others: Any) -> None:
    """Link files into a library. Those that `Module.save` wrote give one for `load_module`."""
    paths = [Path(x) for x in ([objects] if isinstance(objects, str | os.PathLike) else objects)]
    if all(library.is_library(path) for path in paths):
        codes = [code for path in paths for code in library.load(path)]
        Module(codes).export_library(output, cc=others.get("cc"))
    else:
        cc.create_shared(output, list(map(str, paths)), options, **others)


def _lowered(inp: Any, args: Any, name: str, binds: Any, target: Any) -> Lowered:
    if isinstance(inp, DefaultSchedule) and isinstance(args, Iterable):
        # TOPI's operators may be several of ours, of which only some are wanted.
        tensors = (x for x in args if isinstance(x, te.Tensor))
        outputs = [x for x in tensors if not isinstance(x.op, te.PlaceholderOp)]
        inp = default(outputs or inp._outputs, spelled(target) if target else inp.target)
    config = PassContext.current().config
    with (
        _storing(inp, args),
        operators.build_config(
            add_lower_pass=config.get("tir.add_lower_pass", ()),
            partition_const_loop=config.get("tir.LoopPartition", {}).get(
                "partition_const_loop", False
            ),
        ),
    ):
        return operators.lower(inp, args, name, binds)


@contextlib.contextmanager
def _storing(schedule: Any, args: Any) -> Iterator[None]:
    """Compute the arguments whose stages are inlined, which classic TVM left unwritten."""
    given = {x.op for x in args if isinstance(x, te.Tensor)} if isinstance(args, Iterable) else ()
    stages = schedule.stages if isinstance(schedule, Schedule) else ()
    with contextlib.ExitStack() as restore:
        for stage in (x for x in stages if x._inlined and x._origin in given):
            stage.compute_root()
            restore.callback(stage.compute_inline)
        yield


def lower(
    inp: Any, args: Any = None, name: str = "main", binds: Any = None, simple_mode: bool = False
) -> IRModule:
    return (
        inp
        if isinstance(inp, IRModule)
        else IRModule({name: _lowered(inp, args, name, binds, None)})
    )


def _functions(given: Any) -> list[Any]:
    if isinstance(given, Sequence):
        return [x for each in given for x in _functions(each)]
    return list(given.functions.values()) if isinstance(given, IRModule) else [given]


def build(
    inputs: Any,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    name: str = "default_function",
    binds: Any = None,
) -> Module:
    """Compile a schedule over `args`; or lowered modules: one, a list, or those of each target."""
    if not isinstance(inputs, IRModule | Lowered | Sequence | Mapping):
        target = target or Target.current() or _own_target(inputs)
        inputs = _lowered(inputs, args, name, binds, target)
    elif isinstance(args, str | Target) and target is None:
        target = args
    by_target = inputs if isinstance(inputs, Mapping) else {spelled(target): inputs}
    host = target_host or (target and Target(target).host)
    host = (
        spelled(host) if host and Target(host).kind.name == "llvm" and str(host) != "llvm" else None
    )
    functions = {spelled(key): _functions(each) for key, each in by_target.items()}
    return wrapped(operators.build(functions, target_host=host))


def _own_target(schedule: Any) -> str | None:
    return schedule.target.kind if isinstance(schedule, DefaultSchedule) else None
