"""This package writes a model as one shared library, which needs only the C library.

The library has the plans' own kernels and native runner, and their constants as they lie in memory.
The folder `c` has what Python would do around them, and `tables` gives that each plan as data.
"""

from __future__ import annotations

import functools
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from schedules import hardware
from tvmsched.errors import InputError, ModelError, UnsupportedError, reason
from tvmsched.model.export import coverage, header, tables
from tvmsched.model.export.dimensions import Dimensions
from tvmsched.model.specialiser import Specialiser
from tvmsched.runtime.execution.executor import Specialisation
from tvmsched.runtime.formats import archive, linker
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import is_cpu, signature
from tvmsched.runtime.plan.signature import CallSignature

_SOURCES = Path(__file__).with_name("c")
_OTHERWISE = "save the model for Python, with `save`"
_FLAGS = (
    *("-shared", "-fPIC", "-O2", "-std=gnu11", "-D_GNU_SOURCE", "-pthread", "-static-libgcc"),
    # Objects from the cache may each define the same kernel.
    "-Wl,--allow-multiple-definition",
    "-Wl,--version-script=exports,-z,defs,-z,noexecstack",
)


def write(
    path: Path, source: Source, specialiser: Specialiser, bounds: Any, name: Any, cc: str | None
) -> None:
    """Write the library and its header, as `Model.export_library` describes."""
    if path.suffix.lower() != ".so":
        raise ModelError(f"cannot export to {path}: its name must end in .so")
    if not path.parent.is_dir():
        raise ModelError(f"cannot export to {path}: there is no such folder")
    name, beside = _prefix(path, name), path.with_suffix(".h")
    header.check_replaceable(beside)
    _check_exportable(source, specialiser)
    dimensions = Dimensions(source, bounds)
    link = linker.find(path, hardware.host_machine(), cc, _OTHERWISE)
    calls = [call for call in list(specialiser.ready) if not (call.subgraph or call.for_stream)]
    covered = coverage.cover(dimensions, calls, functools.partial(_compiled, source, specialiser))
    model = tables.Tables(source, dimensions, covered.plans)
    text = header.text(_SOURCES / "model.h", name, model, covered.remarks)
    with archive.scratch_folder() as folder:
        names = _write_sources(Path(folder), name, text, model)
        soname = "-Xlinker", f"-soname={path.name}"  # with -Wl, a comma would split the name
        link(folder, *_FLAGS, *soname, "-o", "linked", *names, "-lm")
        try:
            with archive.replacing(beside) as first, archive.replacing(path) as second:
                first.write(text.encode())
                first.flush()
                with Path(folder, "linked").open("rb") as linked:
                    shutil.copyfileobj(linked, second)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot export to {path}: {reason(error)}") from None


def _prefix(path: Path, name: Any) -> str:
    if name is None:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", path.stem).strip("_")
        return stem if stem[:1].isalpha() else f"model_{stem}".rstrip("_")
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
        raise InputError(f"name= starts the names of C functions, as 'resnet' may: not {name!r}")
    return name


def _check_exportable(source: Source, specialiser: Specialiser) -> None:
    for device in (x for x in specialiser.constraints.machine.working if not is_cpu(x)):
        raise UnsupportedError(
            f"an exported library runs on the CPU, but the model may use {device}: "
            f"compile it without that device, or {_OTHERWISE}"
        )
    for spec in source.containers:
        raise UnsupportedError(
            f"an exported library takes and gives only tensors, but {spec.name!r} is not one: "
            f"export the model's graph without it, or {_OTHERWISE}"
        )
    for each in (x for x in source.inputs if x.shape is None):
        raise InputError(f"input {each.name!r} has no declared shape: fix it with shapes=")


def _compiled(source: Source, specialiser: Specialiser, call: CallSignature) -> Specialisation:
    ready = specialiser.specialise(call)
    if later := ready.executor.plan.continuation:
        raise UnsupportedError(
            f"{source.name}: the shapes from node {later.first!r} on depend on computed values, "
            f"which an exported library can't follow: cut the model before it, or {_OTHERWISE}"
        )
    specs, states = {x.name: x for x in source.inputs}, {x.input: x for x in source.state}
    for result in (x for x in ready.results if x.replaces):
        signature.check_result(specs[result.replaces], states[result.replaces], result)
    return ready


def _write_sources(folder: Path, name: str, text: str, model: tables.Tables) -> Sequence[str]:
    """Fill a folder with all that the compiler reads, and return the files to give it."""
    shutil.copytree(_SOURCES, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    written = {
        "model.h": text,
        "settings.h": tables.settings(name),
        "tables.c": model.text(),
        "exports": f"{{ global: {'; '.join(header.symbols(text, name))}; local: *; }};",
    }
    for file, content in written.items():
        (folder / file).write_text(content)
    with (folder / "constants").open("wb") as stream:
        model.write_constants(stream)
    objects = {f"{number}.o": code for number, code in enumerate(model.objects())}
    for file, code in objects.items():
        (folder / file).write_bytes(code)
    return [*sorted(x.name for x in folder.glob("*.c")), *objects]
