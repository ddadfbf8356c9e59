"""This module describes compiled operators as plain data, and reads and writes libraries of them.

A file is what C programs link, such as a shared library, followed by our archive. Linkers and
loaders ignore what follows; `load` reads only the archive. docs/formats.md specifies it.
"""

from __future__ import annotations

import hashlib
import io
import struct
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from schedules import hardware
from tvmsched.errors import ModelError, reason
from tvmsched.runtime.formats import archive, linker
from tvmsched.runtime.formats.archive import scratch_folder
from tvmsched.runtime.plan.sizes import Size

_KIND, VERSION = "operator library", 2
_TRAILER = struct.Struct("<Q8s")  # where the archive starts, and its magic again
_BUNDLE = b"\4\0\0\0\0\0\0\0cuda"  # the kind of module, after its length
_SUFFIXES = (".so", ".o", ".tar", ".tvml")


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: str
    variable: str | None = None
    """Sizes know a scalar by this name."""
    shapes: Sequence[Sequence[Size]] = ()
    """An array must fit each of these."""
    strides: Sequence[Size] = ()
    written: bool = False


@dataclass(frozen=True)
class Entry:
    """An entry describes one function."""

    name: str
    parameters: Sequence[Parameter]
    temporaries: Sequence[Size] = ()
    """These are in bytes. Only OpenCL stores them and the launches, in place of host code."""
    launches: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True, eq=False)
class Code:
    """This holds functions that were compiled together, for one kind of device."""

    kind: str
    isa: str
    system_lib: bool
    entries: Sequence[Entry]
    source: str = ""
    objects: Sequence[bytes] = field(default=(), repr=False)
    kernels: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)
    """Each CUDA kernel has the `types` of its arguments, and the `axes` of its launches."""
    binaries: Sequence[bytes] = field(default=(), repr=False)
    """The CUDA source is here as machine code, if that has been made."""


def _described(code: Code) -> dict[str, Any]:
    counts = {"objects": len(code.objects), "binaries": len(code.binaries)}
    return asdict(replace(code, objects=(), binaries=())) | counts


def _restored(fields: dict[str, Any], blobs: Iterator[bytes]) -> Code:
    def entry(given: dict[str, Any]) -> Entry:
        return replace(Entry(**given), parameters=[Parameter(**x) for x in given["parameters"]])

    own: dict[str, Any] = {
        key: [next(blobs) for _ in range(fields.get(key, 0))] for key in ("objects", "binaries")
    }
    return replace(Code(**fields | own), entries=list(map(entry, fields["entries"])))


def unbundled(code: Code) -> Code:
    """Read the CUDA kernels out of the last object, where TVM 0.27 and version 1 keep them."""
    if code.kind != "cuda" or code.kernels or _BUNDLE not in code.objects[-1]:
        return code
    *objects, bundle = code.objects
    data = io.BytesIO(bundle[bundle.index(_BUNDLE) + len(_BUNDLE) + 8 :])

    def count() -> int:
        return int.from_bytes(data.read(8), "little")

    def dtype() -> str:
        kind, bits, _ = struct.unpack("<BBH", data.read(4))
        return {0: f"int{bits}", 1: f"uint{bits}", 2: f"float{bits}", 3: "handle"}.get(kind, "bool")

    form, kernels = data.read(count()), {}
    for _ in range(count()):
        data.read(count())  # the name stands twice
        name, types = data.read(count()).decode(), [dtype() for _ in range(count())]
        kernels[name] = {
            "types": types,
            "axes": [data.read(count()).decode() for _ in range(count())],
        }
        data.read(4 * count())
    binaries = [] if form == b"cuda" else [data.read(count())]
    return replace(code, objects=objects, kernels=kernels, binaries=binaries)


def save(path: Path, codes: Sequence[Code], compiler: str | None) -> None:
    blobs = [data for code in codes for data in (*code.objects, *code.binaries)]
    described = list(map(_described, codes))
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
    otherwise = "export to .tvml, which needs none"
    link = linker.find(path, machines.pop(), compiler, otherwise)
    with scratch_folder() as folder:
        names = [Path(folder, f"{number}.o") for number in range(len(objects))]
        for name, data in zip(names, objects, strict=True):
            name.write_bytes(data)
        linked = Path(folder, "linked")
        how = ["-shared", "-Wl,--no-as-needed", "-lm"] if suffix == ".so" else ["-r", "-nostdlib"]
        link(folder, "-o", linked, *names, *how)
        return linked.read_bytes()


def _span(file: archive.File) -> range | None:
    """Return where our part of a library lies, or None if the file has none."""
    if (end := file.size - _TRAILER.size) <= 0:
        return None
    start, magic = _TRAILER.unpack(archive.Blob(file, end, _TRAILER.size).read())
    return range(start, end) if magic == archive.MAGIC and start <= end else None


def is_library(path: Path) -> bool:
    return _span(archive.File.open(path)) is not None


def load(path: Path) -> list[Code]:
    if (span := _span(file := archive.File.open(path))) is None:
        raise ModelError(f"{path} was not written by export_library, or is cut short or stripped")
    content, blobs = archive.read(file, _KIND, VERSION, span)
    archive.Blob(file, 0, span.start, content["native"]).read()
    objects = (blob.read() for blob in blobs)
    return [unbundled(_restored(fields, objects)) for fields in content["codes"]]
