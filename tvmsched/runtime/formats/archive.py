"""All that tvmsched stores is in one container, of JSON and byte strings under checksums.

docs/formats.md specifies it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import secrets
import stat
import struct
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tvmsched.errors import ModelError, reason

MAGIC = b"TVMSCHED"
PARTIAL = ".partial"
_PRELUDE = struct.Struct("<8sIQQ32s")  # magic, version, index offset, index size, index SHA-256
_CHUNK = 1 << 20


class File:
    """This is an open file, which stays readable if its name is removed or given to another."""

    def __init__(self, stream: IO[bytes], name: str, *, is_finished: bool = False) -> None:
        self.stream, self.name = stream, name
        self._written = self._last_written() if is_finished else None
        weakref.finalize(self, stream.close)

    @staticmethod
    def open(path: Path) -> File:
        try:
            # Opening a pipe would block.
            if not stat.S_ISREG(path.stat().st_mode):
                raise ModelError(f"{path} is not a regular file: give the path of the model itself")
            return File(path.open("rb", buffering=0), str(path), is_finished=True)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {path}: {reason(error)}") from None

    @property
    def size(self) -> int:
        return os.fstat(self.stream.fileno()).st_size

    def _last_written(self) -> int:
        return os.fstat(self.stream.fileno()).st_mtime_ns

    def check_unchanged(self) -> None:
        if self._written is not None and self._written != self._last_written():
            raise ModelError(f"{self.name} has been written to since it was opened: load it again")

    def damaged(self, how: str) -> ModelError:
        return ModelError(f"{self.name} is damaged ({how}): copy or create it again")


@dataclass(frozen=True)
class Blob:
    """A blob is some bytes that stay in their file until they are needed.

    They are read, not mapped: a file that is overwritten under a mapping kills the process or
    changes the numbers, while here it fails the checksum, or else shows in the file's time.
    """

    file: File
    offset: int
    size: int
    sha256: str | None = None

    def _filled(self, parts: Iterable[memoryview]) -> Iterator[memoryview]:
        """Read the bytes into one part after another, and at the end check their sum."""
        digest, position = hashlib.sha256(), self.offset
        for part in parts:
            rest = part
            while rest:
                try:
                    count = os.preadv(self.file.stream.fileno(), [rest], position)
                except OSError as error:
                    raise ModelError(f"cannot read {self.file.name}: {reason(error)}") from None
                if not count:
                    raise self.file.damaged("it is cut short")
                rest, position = rest[count:], position + count
            if self.sha256:
                digest.update(part)
            yield part
        if self.sha256 and digest.hexdigest() != self.sha256:
            raise self.file.damaged("its checksum doesn't match")
        if not self.sha256:
            self.file.check_unchanged()

    def chunks(self) -> Iterator[memoryview]:
        """Yield the bytes in parts, each of which overwrites the last."""
        room = memoryview(bytearray(min(_CHUNK, self.size)))
        return self._filled(room[: self.size - at] for at in range(0, self.size, _CHUNK))

    def read(self) -> bytes:
        return b"".join(map(bytes, self.chunks()))

    def read_into(self, target: memoryview) -> None:
        starts, target = range(0, self.size, _CHUNK), target[: self.size]
        for _ in self._filled(target[at : at + _CHUNK] for at in starts):
            pass


def chunks(data: bytes | Blob) -> Iterator[bytes | memoryview]:
    return data.chunks() if isinstance(data, Blob) else iter((data,))


class Spool:
    """A spool moves bytes out of memory, into a nameless file in the first folder with room."""

    def __init__(self, folders: Sequence[Path | None]) -> None:
        self._folders = list(folders)
        self._file: File | None = None

    def add(self, data: bytes | Blob) -> Blob:
        while True:
            try:
                if self._file is None:
                    stream = tempfile.TemporaryFile(dir=self._folders[0])  # noqa: SIM115
                    self._file = File(stream, "the temporary copy of the weights")
                start = self._file.size
                self._file.stream.writelines(chunks(data))
                self._file.stream.flush()
                return Blob(self._file, start, self._file.size - start)
            except OSError as error:
                self._file = None
                if len(self._folders) == 1:
                    raise ModelError(
                        f"cannot set the weights aside ({reason(error)}): "
                        "point TVMSCHED_CACHE_DIR at a folder with room for them"
                    ) from None
                del self._folders[0]


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all. Where it can, it has no name until then.

    It takes the permissions of the file that it replaces, and is private until it has them.
    """
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    old = path.stat() if path.exists() else None
    mode = 0o600 if old else 0o666
    try:
        with contextlib.ExitStack() as stack:
            try:
                handles = os.open("/proc/self/fd", os.O_RDONLY)
                stack.callback(os.close, handles)
                unnamed = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, mode)
            except (OSError, AttributeError):
                unnamed = None
            create, where = (
                functools.partial(os.open, mode=mode),
                partial if unnamed is None else unnamed,
            )
            stream = stack.enter_context(open(where, "xb", opener=create))
            if old:
                _inherit(stream.fileno(), old)
            yield stream
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
            if unnamed is not None:
                os.link(str(unnamed), partial, src_dir_fd=handles)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _inherit(descriptor: int, old: os.stat_result) -> None:
    mode = old.st_mode & 0o777
    try:
        os.fchown(descriptor, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
    except OSError:  # what the old group could do is not for another to do
        mode &= ~stat.S_IRWXG
    with contextlib.suppress(OSError):  # some file systems have no permissions
        os.fchmod(descriptor, mode)


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """Make a temporary folder for another program to work in."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "room").write_bytes(bytes(_CHUNK))  # LLVM aborts if it can't write
            Path(folder, "room").unlink()
            yield folder
    except OSError as error:
        fix = "point TMPDIR at a folder with room"
        raise ModelError(f"cannot use a temporary folder ({reason(error)}): {fix}") from None


def write(
    stream: IO[bytes], kind: str, version: int, content: Any, blobs: Sequence[bytes | Blob]
) -> None:
    stream.write(bytes(_PRELUDE.size))
    table = []
    for blob in blobs:
        start, digest = stream.tell(), hashlib.sha256()
        for chunk in chunks(blob):
            digest.update(chunk)
            stream.write(chunk)
        table.append((stream.tell() - start, digest.hexdigest()))
    index = json.dumps({"kind": kind, "version": version, "blobs": table, "content": content})
    offset, data = stream.tell(), index.encode()
    stream.write(data)
    stream.seek(0)
    stream.write(_PRELUDE.pack(MAGIC, version, offset, len(data), hashlib.sha256(data).digest()))


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"expected the path of a file, not {type(path).__name__}")
    return Path(os.fsdecode(path))


def has_magic(file: File, start: int = 0) -> bool:
    return file.size >= start + len(MAGIC) and Blob(file, start, len(MAGIC)).read() == MAGIC


def read(file: File, kind: str, newest: int, span: range | None = None) -> tuple[Any, list[Blob]]:
    """Return the content and the blobs, having checked every byte of the file or of `span`."""
    span = range(file.size) if span is None else span
    if not has_magic(file, span.start):
        raise ModelError(f"{file.name} is not a tvmsched {kind}")
    _, version, offset, size, digest = _PRELUDE.unpack(Blob(file, span.start, _PRELUDE.size).read())
    if version > newest:
        raise ModelError(
            f"{file.name} has format version {version}, and this release reads up to {newest}: "
            "upgrade tvmsched"
        )
    if offset + size != len(span):
        raise file.damaged("it is cut short" if offset + size > len(span) else "it is too long")
    index = json.loads(Blob(file, span.start + offset, size, digest.hex()).read())
    if index["version"] != version:
        raise file.damaged("its version doesn't match")
    if index["kind"] != kind:
        raise ModelError(f"{file.name} is a tvmsched {index['kind']}, not a {kind}")
    blobs, position = [], span.start + _PRELUDE.size
    for length, checksum in index["blobs"]:
        blobs.append(Blob(file, position, length, checksum))
        position += length
        for _ in blobs[-1].chunks():
            pass
    return index["content"], blobs
