"""Lends this machine's devices over TVM's RPC. `runtime.devices.remote` is the other end."""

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
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm.rpc import server

from schedules import hardware
from tvmsched.codegen import runner
from tvmsched.errors import DeviceError, Error, reason
from tvmsched.runtime import devices
from tvmsched.runtime.devices import arrays, connection
from tvmsched.runtime.devices.base import Device, Queue
from tvmsched.runtime.formats import build, library
from tvmsched.runtime.host import cpu, memory, native
from tvmsched.runtime.host.launcher import Code, Launcher
from tvmsched.runtime.plan import DeviceKernel, Launch

_PR_SET_PDEATHSIG = 1
_MOST_CLIENTS = 8


class _CpuQueue(Queue):
    largest_buffer = 0

    def __init__(self, threads: int, runner_code: bytes) -> None:
        self._threads, self._runner = threads, runner_code

    def allocate(self, size: int) -> np.ndarray:
        return memory.allocate(size)

    def view(self, memory: np.ndarray, offset: int, size: int) -> np.ndarray:
        return memory[offset : offset + size]

    def load(self, kernel: DeviceKernel) -> native.Object:
        return native.Library([kernel.binary]).function(kernel.name)

    def record(
        self, calls: Sequence[tuple[DeviceKernel, Any, Sequence[Any]]]
    ) -> Callable[[], None]:
        code, launches = Code({}, self._runner), []
        for kernel, function, (*operands, _) in calls:
            code.functions[kernel.name] = function
            addresses = list(map(memory.address, operands))
            launches.append(Launch(kernel.name, addresses, 0, kernel.blocks, kernel.scratch))
        places = {address: (0, address) for launch in launches for address in launch.buffers}
        launcher, scratch = Launcher(code, launches, places, self._threads), calls[0][2][-1]
        if launcher.scratch_bytes > scratch.nbytes:
            raise DeviceError(f"the kernels were planned for fewer than {self._threads} threads")
        return lambda: launcher.run([0], memory.address(scratch), range(len(launches)))

    def upload(self, memory: np.ndarray, source: np.ndarray) -> None:
        memory[:] = source

    def download(self, memory: np.ndarray, target: np.ndarray) -> None:
        target[:] = memory

    def finish(self) -> None:
        pass


class _Service:
    """Each public method is a function of the server. A session has a forked copy of its own."""

    def __init__(self, threads: int) -> None:
        self._cpu = replace(hardware.host_cpu(), cores=threads)
        self._runner = runner.compile_runner(self._cpu.isa)
        self._objects: dict[int, Any] = {}
        self._numbers = itertools.count()
        self._queues: dict[Device, Queue] = {}

    def _answer(self, name: str, message: str, *blobs: bytes) -> str | bytes:
        released, request = json.loads(message)
        for number in released:
            self._objects.pop(number, None)
        try:
            device, *args = [request] if isinstance(request, str) else request
            result = getattr(self, name)(devices.device(device), *args, *blobs)
        except Exception as error:  # the client says what it was doing, and the session goes on
            return json.dumps([str(error) if isinstance(error, Error) else reason(error), None])
        return result if isinstance(result, bytes) else json.dumps([None, result])

    def _keep(self, thing: Any) -> int:
        self._objects[number := next(self._numbers)] = thing
        return number

    def _queue(self, device: Device) -> Queue:
        if device not in self._queues:
            is_cpu = device.kind == "cpu"
            self._queues[device] = (
                _CpuQueue(self._cpu.cores, self._runner) if is_cpu else device._open()
            )
        return self._queues[device]

    def _view(self, device: Device, span: Sequence[int]) -> Any:
        return self._queue(device).view(self._objects[span[0]], *span[1:])

    def describe(self, device: Device) -> dict[str, Any]:
        about = {"version": build.version(), "name": device.name, "limits": device.limits}
        about |= {"cpu": hardware.encode(self._cpu), "arch": device._arch}
        about |= {"gpu": hardware.encode(gpu)} if (gpu := device._describe()) else {}
        return about | {"largest_buffer": self._queue(device).largest_buffer}

    def allocate(self, device: Device, size: int) -> int:
        return self._keep(self._queue(device).allocate(size))

    def load(self, device: Device, fields: dict[str, Any], binary: bytes) -> int:
        kernel = replace(DeviceKernel(**fields), binary=binary)
        return self._keep((kernel, self._queue(device).load(kernel)))

    def record(self, device: Device, listed: list[Any]) -> int:
        calls = []
        for number, blocks, scratch, spans in listed:
            (kernel, program), views = self._objects[number], [self._view(device, x) for x in spans]
            calls.append((replace(kernel, blocks=blocks, scratch=scratch), program, views))
        return self._keep((self._queue(device).record(calls), calls))

    def start(self, device: Device, recorded: int) -> None:
        self._objects[recorded][0]()
        self._queue(device).finish()

    def upload(self, device: Device, span: list[int], data: bytes) -> None:
        view = self._view(device, span)
        if wait := self._queue(device).upload(view, np.frombuffer(data, np.uint8)):
            wait()

    def download(self, device: Device, span: list[int]) -> bytes:
        view, data = self._view(device, span), np.empty(span[2], np.uint8)
        if wait := self._queue(device).download(view, data):
            wait()
        return data.tobytes()

    def sync(self, device: Device) -> None:
        device.sync()

    def empty(self, device: Device, shape: list[int], dtype: str) -> int:
        return self._keep(arrays.empty(shape, dtype, device))

    def write(self, _: Device, number: int, data: bytes) -> None:
        array = self._objects[number]
        array.copyfrom(np.frombuffer(data, array.dtype).reshape(array.shape))

    def read(self, _: Device, number: int) -> bytes:
        return bytes(self._objects[number].numpy().tobytes())

    def function(self, device: Device, fields: dict[str, Any], name: str, *objects: bytes) -> int:
        code = library.restore(fields, iter(objects))
        return self._keep(device._load(code, next(x for x in code.entries if x.name == name)))

    def invoke(
        self, device: Device, function: int, values: list[Any], variables: Any, timed: int
    ) -> float | None:
        args = [self._objects[x[0]]._memory if isinstance(x, list) else x for x in values]
        start = functools.partial(self._objects[function], args, variables)
        return device._time(start, timed) if timed else start()


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise DeviceError(f"cannot listen on {host}:{port}: {reason(error)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener


def serve(
    listener: socket.socket,
    threads: int | None,
    tracker: tuple[str, int] | None,
    key: str,
    on_ready: Callable[[], None],
) -> None:
    """TVM's loop takes one client at a time, so with no tracker to queue them, several run.

    Each process ends with its parent, even one that is killed outright.
    """
    service = _Service(cpu.thread_count(threads))
    os.environ["TVM_NUM_THREADS"] = str(cpu.thread_count(threads))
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
    while True:
        # It raises when a session is killed, and on what a stray client sends.
        with contextlib.suppress(RuntimeError, ValueError, IndexError, struct.error):
            server._listen_loop(listener, listener.getsockname()[1], key, tracker, None, None)
        time.sleep(0.1)


def _end_with(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
