"""A device on another machine, which `tvmsched serve` lends. `tvmsched.server` is the other end."""

from __future__ import annotations

import re
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from schedules import hardware
from tvmsched.errors import DeviceError
from tvmsched.runtime.devices import connection
from tvmsched.runtime.devices.base import Device, Queue, Runner
from tvmsched.runtime.formats import build, library
from tvmsched.runtime.plan import DeviceKernel

if TYPE_CHECKING:
    from tvmsched.runtime.formats.library import Code, Entry

_SERVER = re.compile(r"([^\s/:]+):(\d{1,5})(?:/([^\s/:]+))?")
# Each call has to finish within the timeout. TVM's remote tensors are no faster than its bytes.
_CHUNK = 1 << 20
_timing = threading.local()


@dataclass(frozen=True, repr=False)
class Remote(Device):
    host: str = ""
    port: int = 0
    key: str = ""
    """If there is one, the address is a tracker's."""
    local: Any = None
    """The device, as the server knows it."""

    @staticmethod
    def at(server: str, local: Device) -> Remote:
        found = _SERVER.fullmatch(server)
        if not found or not 0 < int(found[2]) < 1 << 16:
            raise DeviceError(
                f"unknown device 'rpc://{server}': write rpc://HOST:PORT/cpu:0, "
                "or through a tracker rpc://HOST:PORT/KEY/cpu:0"
            )
        return Remote(local.index, found[1].lower(), int(found[2]), found[3] or "", local)

    def __repr__(self) -> str:
        return f"rpc://{self.host}:{self.port}/{self.key + '/' if self.key else ''}{self.local}"

    __str__ = __repr__
    kind = property(lambda self: self.local.kind)
    device_type = property(lambda self: self.local.device_type)

    def _connect(self) -> tuple[connection.Session, dict[str, Any]]:
        client, about = connection.connect(self.host, self.port, self.key, str(self.local))
        if about["version"] != build.version():
            raise DeviceError(f"it runs tvmsched {about['version']}, not {build.version()}")
        return client, about

    def _about(self) -> dict[str, Any] | None:
        try:
            return self._connect()[1]
        except DeviceError:
            return None

    def _find(self) -> str:
        return str(self._connect()[1]["name"])

    @property
    def limits(self) -> dict[str, int]:
        return (self._about() or {}).get("limits", {})

    @property
    def _processor(self) -> hardware.Cpu:
        """The server's CPU. For want of an answer, it is taken to be like this one."""
        found = hardware.decode(about["cpu"]) if (about := self._about()) else None
        return found if isinstance(found, hardware.Cpu) else hardware.host_cpu()

    def _describe(self) -> hardware.Cpu | hardware.Gpu:
        if self.kind == "cpu":
            return self._processor
        return (
            hardware.decode(about["gpu"]) if (about := self._about()) else hardware.Gpu(self.kind)
        )

    @property
    def _arch(self) -> str:
        return (self._about() or {}).get("arch", super()._arch)

    @property
    def _is_accelerator(self) -> bool:
        return True

    def _hold(self) -> object:
        try:
            return self._connect()  # or a tracker might give another server
        except DeviceError:
            return None

    def _open(self) -> _Proxy:
        return _Proxy(self)

    def sync(self) -> None:
        self._open().call("finish its work", "sync")

    def _allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        return self._open().make("allocate", "empty", list(shape), dtype.name)

    def _upload(self, memory: Any, source: np.ndarray) -> None:
        memory.proxy.call("copy", "write", memory.number, blobs=[source.tobytes()])

    def _download(self, memory: Any, target: np.ndarray) -> None:
        data = memory.proxy.call("copy", "read", memory.number)
        target[...] = np.frombuffer(data, target.dtype).reshape(target.shape)

    def _time(self, start: Callable[[], None], number: int) -> float:
        """By the server's clock, so that the network doesn't count."""
        _timing.number, _timing.seconds = number, 0.0
        try:
            start()
            return float(_timing.seconds)
        finally:
            _timing.number = 0

    def _load(self, code: Code, entry: Entry) -> Runner:
        loaded: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

        def run(args: Sequence[Any], variables: Mapping[str, Any]) -> None:
            proxy = next(x.proxy for x in args if isinstance(x, _Handle))
            link = proxy.connection.link
            if any(isinstance(x, _Handle) and x.proxy.connection.link is not link for x in args):
                raise DeviceError(f"{self} was restarted after some of these arrays were made")
            if link not in loaded:
                what = library.describe(code), entry.name
                loaded[link] = proxy.call("load a function", "function", *what, blobs=code.objects)
            values = [[x.number] if isinstance(x, _Handle) else x for x in args]
            left, batch = getattr(_timing, "number", 0), 1
            if not left:
                proxy.call(f"run {entry.name}", "invoke", loaded[link], values, variables, 0)
            while left:  # in batches of about a second, to stay within the timeout
                count = min(left, batch)
                seconds = proxy.call("time it", "invoke", loaded[link], values, variables, count)
                _timing.seconds += seconds
                left, batch = left - count, max(1, int(count / max(seconds, 1e-6)))

        return run


class _Handle:
    """Something on the server, which it lets go of when this is dropped."""

    def __init__(self, proxy: _Proxy, number: int) -> None:
        self.proxy, self.number = proxy, number
        weakref.finalize(self, proxy.connection.link.released.append, number).atexit = False


class _Proxy(Queue):
    """Every call waits for its answer. The executor gives the device a thread to wait on."""

    def __init__(self, device: Remote) -> None:
        self._device = device
        try:
            self.connection, about = device._connect()
        except DeviceError as error:
            raise DeviceError(f"{device} is absent: {error}") from None
        self.largest_buffer = about["largest_buffer"] or sys.maxsize

    def call(self, what: str, name: str, *args: Any, blobs: Sequence[bytes] = ()) -> Any:
        try:
            return self.connection.call(name, [str(self._device.local), *args], *blobs)
        except DeviceError as error:
            raise DeviceError(f"{self._device} cannot {what}: {error}") from None

    def make(self, what: str, name: str, *args: Any, blobs: Sequence[bytes] = ()) -> _Handle:
        return _Handle(self, self.call(what, name, *args, blobs=blobs))

    def allocate(self, size: int) -> tuple[_Handle, int, int]:
        return self.make(f"allocate {size:,} bytes", "allocate", size), 0, size

    def view(self, memory: Any, offset: int, size: int) -> tuple[_Handle, int, int]:
        return memory[0], offset, size

    def load(self, kernel: DeviceKernel) -> _Handle:
        return self.make(
            "build a kernel", "load", asdict(kernel) | {"binary": None}, blobs=[kernel.binary]
        )

    def record(
        self, calls: Sequence[tuple[DeviceKernel, Any, Sequence[Any]]]
    ) -> Callable[[], None]:
        listed = [
            (
                program.number,
                x.blocks,
                x.scratch,
                [(block.number, *span) for block, *span in memory],
            )
            for x, program, memory in calls
        ]
        recorded = self.make("prepare its kernels", "record", listed)
        return lambda: self.call("run its kernels", "start", recorded.number)

    def upload(self, memory: Any, source: np.ndarray) -> None:
        for at in range(0, source.nbytes, _CHUNK):
            data = source[at : at + _CHUNK].tobytes()
            self.call("copy", "upload", (memory[0].number, memory[1] + at, len(data)), blobs=[data])

    def download(self, memory: Any, target: np.ndarray) -> None:
        for at in range(0, target.nbytes, _CHUNK):
            part = target[at : at + _CHUNK]
            data = self.call("copy", "download", (memory[0].number, memory[1] + at, part.nbytes))
            part[:] = np.frombuffer(data, np.uint8)

    def finish(self) -> None:
        pass
