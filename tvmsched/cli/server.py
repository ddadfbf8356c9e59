"""This server lends its devices over TVM's RPC. `runtime.devices.remote` is the other end."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import json
import logging
import multiprocessing
import os
import signal
import socket
import struct
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm.rpc import server

from schedules import hardware
from tvmsched.codegen import runner
from tvmsched.errors import DeviceError, Error, reason
from tvmsched.runtime import devices
from tvmsched.runtime.devices import connection, rpc
from tvmsched.runtime.devices.base import Call, Device, Number, Place, Recording, Shaped, wait
from tvmsched.runtime.formats import build
from tvmsched.runtime.host import cpu, driver_threads
from tvmsched.runtime.plan import Kernel

_PR_SET_PDEATHSIG = 1
_MOST_CLIENTS = 8
_TUPLES = {kind.__name__: kind for kind in (Call, Number, Place, Shaped)}


class _Listener(socket.socket):
    """A listener remembers its latest client, which in a forked session is that session's own."""

    client: socket.socket

    def accept(self) -> tuple[socket.socket, Any]:
        client, address = super().accept()
        # TVM leaves it to the collector to hang up on the client of a session that has died.
        self.client = weakref.proxy(client)
        return client, address


class _Service:
    """Each public method is a function of the server. A session has a forked copy of its own."""

    def __init__(self, listener: _Listener, threads: int) -> None:
        self._listener = listener
        self._cpu = replace(hardware.host_cpu(), cores=threads)
        self._runner = runner.compile_runner(self._cpu.isa)
        self._objects: dict[int, Any] = {}
        self._numbers = itertools.count()
        self._running: list[futures.Future[float]] = []

    def _answer(self, name: str, message: str, wanted: int = 0, *sizes: int) -> str:
        """Answer a call. Its blobs follow it, and the bytes `wanted` go before the reply."""
        blobs, failure = [rpc.receive(self._listener.client, size) for size in sizes], None
        try:
            released, request = json.loads(message, object_hook=self._decoded)
            for number in released:
                self._objects.pop(number, None)
            device, *args = [request] if isinstance(request, str) else request
            result = getattr(self, name)(devices.device(device), *args, *blobs)
        except Exception as error:  # the client says what it was doing, and the session goes on
            failure, result = str(error) if isinstance(error, Error) else reason(error), None
        if wanted:
            self._listener.client.sendall(bytes(wanted) if result is None else result)
            result = None
        return result if result == connection.UNFINISHED else json.dumps([failure, result])

    def _decoded(self, fields: dict[str, Any]) -> Any:
        if len(fields) != 1:
            return fields
        ((tag, content),) = fields.items()
        return self._objects[content] if tag == "Handle" else _TUPLES[tag](*content)

    def _keep(self, thing: Any) -> int:
        self._objects[number := next(self._numbers)] = thing
        return number

    def describe(self, device: Device) -> dict[str, Any]:
        about: dict[str, Any] = {
            "version": build.version(),
            "name": device.name,
            "limits": device.limits,
        }
        about |= {"cpu": hardware.encode(self._cpu), "toolchain": device._toolchain}
        about |= {"gpu": hardware.encode(gpu)} if (gpu := device._describe()) else {}
        about |= {"instruction_sets": device._instruction_sets, "protocol": connection.PROTOCOL}
        stream = device._stream()
        return about | {"alignment": stream.alignment, "largest_buffer": stream.largest_buffer}

    def allocate(self, device: Device, size: int) -> int:
        return self._keep(device._stream().allocate(size))

    def upload(self, device: Device, target: Place, data: np.ndarray) -> None:
        wait(device._stream().upload(target, data))

    def download(self, device: Device, source: Place) -> np.ndarray:
        wait(device._stream().download(data := np.empty(source.size, np.uint8), source))
        return data

    def copy(self, device: Device, target: Place, source: Place) -> None:
        device._stream().copy(target, source)

    def load(self, device: Device, fields: list[dict[str, Any]], *blobs: np.ndarray) -> int:
        binaries = [blob.tobytes() for blob in blobs]
        kernels = [replace(Kernel(**each), binaries=binaries) for each in fields]
        return self._keep(device._stream().load(kernels, self._runner))

    def record(self, device: Device, calls: list[Call], threads: int, scratch: Place) -> int:
        return self._keep(device._stream().record(calls, threads, scratch))

    def start(
        self, device: Device, recording: Recording, arrays: list[Any], table: list[int], count: int
    ) -> float | str:
        """Start to run a recording `count` times, and `wait`."""
        start = functools.partial(recording, arrays, np.array(table, np.int64))
        self._running = [driver_threads.start(lambda: device._stream().time(start, count))]
        return self.wait(device)

    def wait(self, _: Device) -> float | str:
        """Return the seconds that the run took. A long one is left running meanwhile."""
        if not futures.wait(self._running, connection.POLL_SECONDS).done:
            return connection.UNFINISHED
        return self._running.pop().result()

    def stop(self, _: Device) -> None:
        driver_threads.stop([self._running.pop()])


def listen(host: str, port: int) -> _Listener:
    try:
        listener = _Listener(fileno=socket.create_server((host, port)).detach())
    except (OSError, OverflowError) as error:
        raise DeviceError(f"cannot listen on {host}:{port}: {reason(error)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener


def serve(
    listener: _Listener,
    threads: int | None,
    tracker: tuple[str, int] | None,
    key: str,
    on_ready: Callable[[], None],
) -> None:
    """Serve from several processes unless there is a tracker, since TVM's loop takes one client.

    Each process ends with its parent, even one that is killed outright.
    """
    service = _Service(listener, cpu.thread_count(threads))
    for name in (name for name in vars(_Service) if not name.startswith("_")):
        tvm.register_global_func(connection.PREFIX + name, functools.partial(service._answer, name))
    server.logger.setLevel(logging.WARNING)
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        arguments = listener, tracker, key, folder, os.getpid()
        count = 1 if tracker else _MOST_CLIENTS
        loops = [multiprocessing.Process(target=_accept, args=arguments) for _ in range(count)]
        try:
            for loop in loops:
                loop.start()
            on_ready()
            for loop in loops:
                loop.join()
        finally:
            for child in multiprocessing.active_children():
                child.kill()
    raise DeviceError("the server's processes have all ended")


def _accept(
    listener: socket.socket, tracker: tuple[str, int] | None, key: str, folder: str, parent: int
) -> None:
    _end_with(parent)
    os.environ["TMPDIR"] = tempfile.tempdir = folder  # TVM leaves one behind for a killed session
    own = os.getpid()

    def in_child() -> None:
        if os.getppid() == own:  # and not a session's own child, such as a driver's compiler
            listener.close()
            _end_with(own)

    os.register_at_fork(after_in_child=in_child)
    host, port = listener.getsockname()
    # A tracker would give out the address that it is called from, where we may not be listening.
    address = None if host == "0.0.0.0" else host
    while True:
        # It raises when a session is killed, and on what a stray client sends.
        with contextlib.suppress(RuntimeError, ValueError, IndexError, struct.error):
            server._listen_loop(listener, port, key, tracker, None, address)
        time.sleep(0.1)


def _end_with(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
