"""The disk cache's entries appear atomically and carry checksums, so processes need no locks.

It only ever saves time: an entry that is damaged or can't be written is a miss.
"""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import platformdirs

from tvmsched.errors import ModelError
from tvmsched.runtime.formats import archive, build
from tvmsched.runtime.host import memory

_KIND, _VERSION = "cache entry", 1
_SUFFIX = ".tvmc"
_LIMIT = "TVMSCHED_CACHE_LIMIT"
_ABANDONED_SECONDS = 3600
# For each folder that this process has measured: that, and what it has added since.
_held: dict[Path, int] = {}
_pinned = contextvars.ContextVar[Path]("folder")


def folder() -> Path:
    """Return the cache's folder. For one in a home that is unknown, every entry is a miss."""
    if pinned := _pinned.get(None):
        return pinned
    chosen = os.environ.get("TVMSCHED_CACHE_DIR")
    try:
        path = Path(chosen) if chosen else platformdirs.user_cache_path("tvmsched")
        path = path.expanduser()
    except RuntimeError:
        return Path(os.devnull)
    with contextlib.suppress(OSError):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def pinned(work: Callable[[], object]) -> Callable[[], object]:
    """Return work that will use the present folder, and not make it again if it is removed."""
    context = contextvars.Context()
    context.run(_pinned.set, folder().absolute())
    return lambda: context.copy().run(work)


def key(*parts: object) -> str:
    """Return a key for something that depends on `parts` and on this build of tvmsched."""
    digest = hashlib.sha256(build.fingerprint().encode())
    for part in parts:
        digest.update(
            hashlib.sha256(part if type(part) is bytes else ascii(part).encode()).digest()
        )
    return digest.hexdigest()[:40]


def get(name: str) -> tuple[Any, list[bytes]] | None:
    path = folder() / (name + _SUFFIX)
    try:
        entry, blobs = archive.read(archive.File.open(path), _KIND, _VERSION)
        data = [blob.read() for blob in blobs]
    except ModelError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # `trim` goes by last use
    return (entry["content"], data) if entry["key"] == name else None


def put(name: str, content: Any, blobs: Sequence[bytes]) -> None:
    path = folder() / (name + _SUFFIX)
    with contextlib.suppress(OSError), archive.replacing(path, durable=False) as stream:
        archive.write(stream, _KIND, _VERSION, {"key": name, "content": content}, blobs)
        if path.parent in _held:
            _held[path.parent] += stream.seek(0, os.SEEK_END)


def trim() -> None:
    """Remove the least recently used entries beyond the size limit."""
    limit = memory.parse_size(os.environ.get(_LIMIT) or "1GiB", _LIMIT)
    if _held.get(here := folder(), limit) < limit:
        return  # measuring it takes longer than a small compile
    entries = []
    with contextlib.suppress(OSError):
        for path in here.glob("*" + _SUFFIX):
            with contextlib.suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        for path in here.glob(".*" + archive.PARTIAL):  # a writer was killed
            if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()
    total = _held[here] = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size * (size <= limit)  # one that could never fit pushes no other out
        if max(total, size) <= limit:
            _held[here] = total
        else:
            with contextlib.suppress(OSError):
                path.unlink()
