"""This is a client for the little of TVM's RPC that a remote device needs, and for its tracker.

TVM's RPC puts an array into a packet, and takes it out, with a call for each byte: some 40 MB/s.
So our packets carry only sizes, and arrays cross the same connection between a call and its reply,
where TVM's server reads nothing. That takes the socket, which TVM's own client keeps to itself.
"""

from __future__ import annotations

import contextlib
import json
import socket
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmsched.runtime.host import native

_SERVER_MAGIC, _TRACKER_MAGIC, _VERSION = 0xFF271, 0x2F271, "0.8.0"
# These are RPCCode's, and then the tracker's code for a request.
_START, _CALL, _RETURN, _FIND = 2, 3, 4, 9
_REQUEST = 4
# No packet of ours comes near this, so a longer one is from some other program.
_LONGEST = 1 << 28
# A reply has its result's type as a tagged integer, and then the text's tag and length.
_TEXT_AT = struct.calcsize("<iqiQ")
# A tracker may offer a server that has just gone.
_MOST_OFFERS = 5


def receive(connection: socket.socket, size: int) -> np.ndarray:
    """Return so many bytes from a socket."""
    rest = (data := np.empty(size, np.uint8)).data
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the other end closed it")
        rest = rest[count:]
    return data


def _sized(data: bytes, form: str = "<Q") -> bytes:
    return struct.pack(form, len(data)) + data


def _read_sized(connection: socket.socket, form: str = "<Q") -> bytes:
    (size,) = struct.unpack(form, receive(connection, struct.calcsize(form)).data)
    if not 0 <= size <= _LONGEST:
        raise ConnectionError("the other end doesn't speak TVM's RPC")
    return receive(connection, size).tobytes()


def _packed(*values: str | int) -> bytes:
    return struct.pack("<i", len(values)) + b"".join(
        struct.pack("<i", native.RAW_STRING) + _sized(x.encode())
        if isinstance(x, str)
        else struct.pack("<iq", native.INT, x)
        for x in values
    )


def _greeted(host: str, port: int, magic: int, greeting: bytes = b"") -> socket.socket:
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(socket.create_connection((host, port)))
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall((mark := struct.pack("<i", magic)) + greeting)
        if receive(connection, len(mark)).tobytes() != mark:
            raise ConnectionRefusedError
        stack.pop_all()
    return connection


class Client:
    """A client is one session on a server. Its calls block, and raise OSError if the link fails."""

    def __init__(self, host: str, port: int, key: str = "") -> None:
        self._socket = _greeted(host, port, _SERVER_MAGIC, _sized(f"client:{key}".encode(), "<i"))
        self._functions: dict[str, bytes] = {}
        _read_sized(self._socket, "<i")  # the server's key
        self._ask(_START, _sized(_VERSION.encode()) + _packed())

    @staticmethod
    def from_tracker(host: str, port: int, key: str) -> Client:
        with _greeted(host, port, _TRACKER_MAGIC) as tracker:
            for _ in range(_MOST_OFFERS):
                tracker.sendall(_sized(json.dumps([_REQUEST, key, "", 1]).encode(), "<i"))
                _, server = json.loads(_read_sized(tracker, "<i"))
                with contextlib.suppress(OSError):
                    return Client(*server)
        raise ConnectionRefusedError

    def close(self) -> None:
        self._socket.close()

    def _send(self, code: int, body: bytes) -> None:
        self._socket.sendall(_sized(struct.pack("<i", code) + body))

    def _reply(self) -> bytes:
        """Return the values in the next packet, after its code and their number."""
        packet = _read_sized(self._socket)
        if not packet.startswith(struct.pack("<i", _RETURN)):
            raise ConnectionError("the server refused a call")
        return packet[8:]

    def _ask(self, code: int, body: bytes) -> bytes:
        self._send(code, body)
        return self._reply()

    def has(self, name: str) -> bool:
        """Look a function up, and return whether the server has it."""
        if name not in self._functions:
            self._functions[name] = self._ask(_FIND, _packed(name))[4:]
        return any(self._functions[name])

    def call(
        self, name: str, message: str, blobs: Sequence[Any] = (), wanted: int = 0
    ) -> tuple[str, np.ndarray]:
        """Call a function that the server `has`, and return its text and the bytes `wanted`."""
        sizes = (wanted, *map(len, blobs)) if wanted or blobs else ()
        self._send(_CALL, self._functions[name] + _packed(message, *sizes))
        for blob in blobs:
            self._socket.sendall(blob)
        data, reply = receive(self._socket, wanted), self._reply()
        return reply[_TEXT_AT:].decode(), data
