"""Compiled operators as plain data, and the library files that hold them.

A file is what C programs link, such as a shared library, followed by our archive. Linkers and
loaders ignore what follows; `load` reads only the archive. docs/formats.md specifies it.
"""

from __future__ import annotations

import hashlib
import io
import os
import shutil
import struct
import subprocess
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from schedules import hardware
from tvmsched.errors import ModelError, reason
from tvmsched.runtime.formats import archive
from tvmsched.runtime.formats.archive import scratch_folder
from tvmsched.runtime.plan.sizes import Size

_KIND, VERSION = "operator library", 1
_TRAILER = struct.Struct("<Q8s")  # where the archive starts, and its magic again
_SUFFIXES = (".so", ".o", ".tar", ".tvml")


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: str
    variable: str | None = None
    """For a scalar, what sizes call it."""
    shapes: Sequence[Sequence[Size]] = ()
    """For an array, each of which it must fit."""
    strides: Sequence[Size] = ()
    written: bool = False


@dataclass(frozen=True)
class Entry:
    """One function."""

    name: str
    parameters: Sequence[Parameter]
    temporaries: Sequence[Size] = ()
    """In bytes. These and the launches are OpenCL's: other devices have native host code."""
    launches: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True, eq=False)
class Code:
    """Functions that were compiled together, for one kind of device."""

    kind: str
    isa: str
    system_lib: bool
    entries: Sequence[Entry]
    source: str = ""
    objects: Sequence[bytes] = field(default=(), repr=False)


def describe(code: Code) -> dict[str, Any]:
    """As JSON, with a count in place of its objects."""
    return asdict(replace(code, objects=())) | {"objects": len(code.objects)}


def restore(fields: dict[str, Any], objects: Iterator[bytes]) -> Code:
    def entry(given: dict[str, Any]) -> Entry:
        return replace(Entry(**given), parameters=[Parameter(**x) for x in given["parameters"]])

    own = [next(objects) for _ in range(fields["objects"])]
    return replace(Code(**fields), entries=list(map(entry, fields["entries"])), objects=own)


def save(path: Path, codes: Sequence[Code], compiler: str | None) -> None:
    blobs = [data for code in codes for data in code.objects]
    described = list(map(describe, codes))
    try:
        native = _for_c(path, [code for code in codes if code.kind == "cpu"], compiler)
        content = {"native": hashlib.sha256(native).hexdigest(), "codes": described}
        archive.write(ours := io.BytesIO(), _KIND, VERSION, content, blobs)
        with archive.replacing(path) as stream:
            stream.writelines((native, ours.getvalue(), _TRAILER.pack(len(native), archive.MAGIC)))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot export to {path}: {reason(error)}") from None


def _for_c(path: Path, codes: Sequence[Code], compiler: str | None) -> bytes:
    objects, suffix = [data for code in codes for data in code.objects], path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ModelError(f"cannot export to {path}: its name must end in {', '.join(_SUFFIXES)}")
    if suffix == ".tar":
        with tarfile.open(fileobj=(bundle := io.BytesIO()), mode="w") as tar:
            for number, data in enumerate(objects):
                member = tarfile.TarInfo(f"lib{number}.o")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
        return bundle.getvalue()
    if suffix == ".tvml" or not objects:
        return b""
    if suffix == ".o" and len(objects) == 1:
        return objects[0]
    machines = {hardware.INSTRUCTION_SETS[code.isa].machine for code in codes}
    if len(machines) > 1:
        raise ModelError(f"{path} can't hold code for both {' and '.join(sorted(machines))}")
    machine = machines.pop()
    is_host = machine == hardware.host_machine()
    compiler = compiler or (os.environ.get("CC", "cc") if is_host else f"{machine}-linux-gnu-gcc")
    if not shutil.which(compiler):
        raise ModelError(
            f"linking {path} needs the C compiler {compiler!r}: install it, name another with cc=, "
            "or export to .tvml, which needs none"
        )
    with scratch_folder() as folder:
        names = [Path(folder, f"{number}.o") for number in range(len(objects))]
        for name, data in zip(names, objects, strict=True):
            name.write_bytes(data)
        linked = Path(folder, "linked")
        how = ["-shared", "-Wl,--no-as-needed", "-lm"] if suffix == ".so" else ["-r", "-nostdlib"]
        done = subprocess.run(
            [compiler, "-o", linked, *names, *how], capture_output=True, text=True
        )
        if done.returncode:
            raise ModelError(f"{compiler} cannot link {path}: {reason(OSError(done.stderr))}")
        return linked.read_bytes()


def load(path: Path) -> list[Code]:
    file = archive.File.open(path)
    end = file.size - _TRAILER.size
    start, magic = (
        _TRAILER.unpack(archive.Blob(file, end, _TRAILER.size).read()) if end > 0 else (0, b"")
    )
    if magic != archive.MAGIC or start > end:
        raise ModelError(f"{path} was not written by export_library, or is cut short or stripped")
    content, blobs = archive.read(file, _KIND, VERSION, range(start, end))
    archive.Blob(file, 0, start, content["native"]).read()
    objects = (blob.read() for blob in blobs)
    return [restore(fields, objects) for fields in content["codes"]]
