"""This module parses an ONNX file but for its weights, which protobuf would copy three times."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import IO, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from tvmsched.runtime.formats.archive import Blob, File

# A field's key is its number and its wire type. That of a message or of bytes is 2.
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER << 3 | 2
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER << 3 | 2
_FIXED_BYTES = {1: 8, 5: 4}
_LEAST_BYTES_LEFT = 1 << 16


class _Field(NamedTuple):
    key: int
    start: int
    value: int
    """The field's value starts here, after its key and any length."""
    end: int


def parse(file: File) -> tuple[onnx.ModelProto, dict[int, Blob]]:
    """Return the model without its large initializers' data, and by position where that lies.

    It raises DecodeError as protobuf does.
    """
    left: dict[int, Blob] = {}
    count = 0
    with open(file.stream.fileno(), "rb", closefd=False) as stream:

        def stripped(start: int, end: int, inner: int) -> bytes:
            nonlocal count
            parts, kept = list[bytes](), start
            for field in _fields(stream, start, end):
                if field.key != inner:
                    continue
                size, count = field.end - field.value, count + (inner == _INITIALIZER)
                if inner == _RAW_DATA:  # of several, the last counts
                    left.pop(count - 1, None)
                if size < _LEAST_BYTES_LEFT and inner != _GRAPH:
                    continue
                if inner == _RAW_DATA:
                    value, left[count - 1] = b"", Blob(file, field.value, size)
                else:
                    deeper = _INITIALIZER if inner == _GRAPH else _RAW_DATA
                    value = stripped(field.value, field.end, deeper)
                parts += Blob(file, kept, field.start - kept).read(), _delimited(inner, value)
                kept = field.end
            return b"".join([*parts, Blob(file, kept, end - kept).read()])

        return onnx.ModelProto.FromString(stripped(0, file.size, _GRAPH)), left


def _fields(stream: IO[bytes], start: int, end: int) -> Iterator[_Field]:
    while start < end:
        stream.seek(start, io.SEEK_SET)
        key = _varint(stream)
        if (kind := key & 7) in (0, 2):
            size = _varint(stream) * (kind == 2)
        elif not (size := _FIXED_BYTES.get(kind, 0)):
            raise DecodeError("a field has no wire type that ONNX uses")
        field = _Field(key, start, stream.tell(), stream.tell() + size)
        if key < 8 or field.end > end:
            raise DecodeError("a field has no number, or passes the end of its message")
        yield field
        start = field.end


def _varint(stream: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = (stream.read(1) or b"\xff")[0]
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    raise DecodeError("a number is too long or cut short")


def _delimited(key: int, value: bytes) -> bytes:
    shifts = range(0, 35, 7)
    length = (len(value) >> shift & 127 | 128 * (shift < shifts[-1]) for shift in shifts)
    return bytes([key, *length]) + value
