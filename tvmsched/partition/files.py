"""This module reads and writes the TOML files that people edit: placements and cost tables.

docs/formats.md specifies them.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tvmsched.errors import InputError, ModelError, reason
from tvmsched.runtime.formats import archive

VERSION = 1
_LARGEST_FILE = 64 << 20
# Comments, so that a file written by hand needs neither, and entries can follow the second.
_OPENING = "# Keep the last comment of this file, which shows that it has not been cut short."
_CLOSING = "# The end."
_PINS_HELP = """\
# Where each node runs. Edit the devices, and pass this file as pin= or --placement.
# A key is a node's name, a glob on names, or "op:" and a glob on types. The last match wins."""


def quoted(text: str) -> str:
    escaped = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return f'"{"".join(escaped)}"'


def write(path: str | os.PathLike[str], text: str) -> None:
    try:
        with archive.replacing(archive.as_path(path)) as stream:
            stream.write(text.encode())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot save to {path}: {reason(error)}") from None


def write_document(
    path: str | os.PathLike[str], comments: str, version: int, lines: Iterable[str]
) -> None:
    write(path, "\n".join([comments, _OPENING, f"version = {version}", *lines, "", _CLOSING, ""]))


class Document:
    """A Document is a file with a version and one `table`.

    The file may be in any encoding and line endings that editors use.
    """

    def __init__(self, path: Path, kind: str, newest: int, table: str) -> None:
        self._path, self._lines = path, _lines(path, kind)
        if _OPENING in self._lines and not any(_CLOSING in line for line in self._lines):
            raise InputError(
                f"{path} is cut short: save it again or, if it is whole, add the line `{_CLOSING}`"
            )
        try:
            content = tomllib.loads("\n".join([*self._lines, ""]))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            fix = 'write each key once, and text in quotes, as in "name" = "cpu:0"'
            raise InputError(f"{path} is not a {kind}: {reason(error)}: {fix}") from None
        version = content.get("version")
        if type(version) is int and version > newest:
            raise InputError(
                f"{path} has format version {version}, and this release reads up to {newest}: "
                "upgrade tvmsched"
            )
        if type(version) is not int or version < 1:
            raise InputError(f"{self.place('version')}a {kind} starts with `version = {newest}`")
        for key in (key for key in content if key not in ("version", table)):
            raise InputError(f"{self.place(key)}{key!r} is not known: entries go under [{table}]")
        if not isinstance(content.get(table), dict):
            raise InputError(f"{self.place(table)}the line [{table}] is missing")
        self.table: dict[str, Any] = content[table]

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        numbers: dict[str, int] = {}
        for number, line in enumerate(self._lines, 1):
            with contextlib.suppress(tomllib.TOMLDecodeError):
                numbers |= dict.fromkeys(tomllib.loads(line), number)
        return numbers

    def place(self, key: str) -> str:
        """Return the file and the line of a key, as a prefix for messages."""
        line = f", line {self._numbers[key]}" if key in self._numbers else ""
        return f"{self._path}{line}: "


def _lines(path: Path, kind: str) -> list[str]:
    try:
        file = archive.File.open(path)
        if file.size > _LARGEST_FILE:
            raise InputError(f"{path} is too large to be a {kind}")
        data = archive.Blob(file, 0, file.size).read()
    except ModelError as error:
        raise InputError(f"expected a mapping or a {kind}, but {error}") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: it is not text: save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def write_pins(path: str | os.PathLike[str], entries: Iterable[tuple[str, str, str]]) -> None:
    """Write a placement file. Each entry has a pattern, its device, and a remark."""
    lines = (
        f"{quoted(pattern)} = {quoted(device)}  # {''.join(filter(str.isprintable, remark))}"
        for pattern, device, remark in entries
    )
    write_document(path, _PINS_HELP, VERSION, ["", "[pin]", *lines])


def read_pins(path: Path) -> list[tuple[str, object, str]]:
    """Return each pattern in a placement file, with its device and its place in the file."""
    document = Document(path, "placement file", VERSION, "pin")
    for key, device in document.table.items():
        if not isinstance(device, str):
            fix = 'put name and device in quotes, as in "a.b" = "cpu:0"'
            raise InputError(document.place(key) + fix)
    return [(key, device, document.place(key)) for key, device in document.table.items()]
