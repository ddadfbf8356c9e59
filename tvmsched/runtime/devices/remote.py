"""A remote device is one that `tvmsched serve` lends. `tvmsched.cli.server` is the other end."""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from schedules import hardware
from tvmsched.errors import DeviceError
from tvmsched.runtime.devices import connection
from tvmsched.runtime.devices.base import Call, Device, Memory, Place, Recording, Stream
from tvmsched.runtime.formats import build
from tvmsched.runtime.plan import Kernel

_SERVER = re.compile(r"([^\s/:]+):(\d{1,5})(?:/([^\s/:]+))?")
# Each call has to finish within the timeout.
_CHUNK = 1 << 20
_timing = threading.local()


@dataclass(frozen=True, repr=False)
class Remote(Device):
    host: str = ""
    port: int = 0
    key: str = ""
    """If there is a key, the address is a tracker's."""
    local: Any = None
    """This is the device as the server knows it."""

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

    def _connect(self) -> tuple[_Stream, dict[str, Any]]:
        address = self.host, self.port, self.key, str(self.local)
        stream, about = connection.connect(*address, lambda link: _Stream(self, link))
        if (about["version"], about.get("protocol")) != (build.version(), connection.PROTOCOL):
            raise DeviceError(
                f"it runs another release of tvmsched ({about['version']}): upgrade it"
            )
        stream.alignment, stream.largest_buffer = about["alignment"], about["largest_buffer"]
        return stream, about

    def _about(self) -> dict[str, Any]:
        try:
            return self._connect()[1]
        except DeviceError:
            return {}

    def _find(self) -> str:
        return str(self._connect()[1]["name"])

    @property
    def limits(self) -> dict[str, int]:
        return self._about().get("limits", {})

    @property
    def _processor(self) -> hardware.Cpu:
        """Return the server's CPU, which for want of an answer is taken to be like this one."""
        found = hardware.decode(about["cpu"]) if (about := self._about()) else None
        return found if isinstance(found, hardware.Cpu) else hardware.host_cpu()

    def _describe(self) -> hardware.Cpu | hardware.Gpu:
        if self.kind == "cpu":
            return self._processor
        about = self._about()
        return hardware.decode(about["gpu"]) if about else hardware.Gpu.absent(self.kind)

    @property
    def _toolchain(self) -> tuple[str, int]:
        arch, driver = self._about().get("toolchain", super()._toolchain)
        return arch, driver

    @property
    def _instruction_sets(self) -> list[str]:
        return self._connect()[1]["instruction_sets"]

    @property
    def _processor_id(self) -> str:
        return str(self)

    def _stream(self) -> Stream:
        try:
            return self._connect()[0]
        except DeviceError as error:
            raise DeviceError(f"{self} is absent: {error}") from None


class _Handle:
    """A handle names something on the server, which lets go of it when the handle is dropped."""

    def __init__(self, stream: _Stream, number: int) -> None:
        self.stream, self.number = stream, number
        weakref.finalize(self, stream.link.released.append, number).atexit = False


def _encoded(value: Any, link: connection.Link) -> Any:
    """Return a value as JSON, with a tag on each handle and on each named tuple."""
    if isinstance(value, _Handle):
        if value.stream.link is not link:  # its number would name something else
            raise DeviceError("what it held was lost with an earlier connection")
        return {"Handle": value.number}
    if not isinstance(value, list | tuple):
        return value
    parts = [_encoded(x, link) for x in value]
    return {type(value).__name__: parts} if hasattr(value, "_fields") else parts


class _Stream(Stream):
    """Every call waits for its answer. The executor gives the device a thread to wait on."""

    def __init__(self, device: Remote, link: connection.Link) -> None:
        self._device, self.link = device, link

    @property
    def is_stale(self) -> bool:
        return self.link.is_lost

    def _call(self, what: str, name: str, *args: Any, **data: Any) -> Any:
        try:
            request = [str(self._device.local), *_encoded(args, self.link)]
            return self.link.call(name, request, connection.timeout(), **data)
        except DeviceError as error:
            raise DeviceError(f"{self._device} cannot {what}: {error}") from None

    def allocate(self, size: int) -> _Handle:
        return _Handle(self, self._call(f"allocate {size:,} bytes", "allocate", size))

    def upload(self, target: Place, source: np.ndarray) -> None:
        for at in range(0, source.nbytes, _CHUNK):
            data = source[at : at + _CHUNK]
            self._call(
                "copy", "upload", Place(target.memory, target.offset + at, len(data)), blobs=[data]
            )

    def download(self, target: np.ndarray, source: Place) -> None:
        for at in range(0, target.nbytes, _CHUNK):
            part = target[at : at + _CHUNK]
            place = Place(source.memory, source.offset + at, part.size)
            # It is received apart, since a late answer must not be written into the caller's array.
            part[:] = self._call("copy", "download", place, wanted=part.size)

    def copy(self, target: Place, source: Place) -> None:
        self._call("copy", "copy", target, source)

    def load(self, kernels: Sequence[Kernel], runner: bytes) -> _Handle:
        fields = [asdict(kernel) | {"binaries": ()} for kernel in kernels]
        return _Handle(
            self, self._call("build a kernel", "load", fields, blobs=kernels[0].binaries)
        )

    def record(self, calls: Sequence[Call], threads: int, scratch: Place) -> Recording:
        recording = _Handle(
            self, self._call("prepare its kernels", "record", calls, threads, scratch)
        )

        def start(arrays: Sequence[Memory], table: np.ndarray) -> None:
            ours = [x if isinstance(x, _Handle) and x.stream is self else None for x in arrays]
            _timing.request = recording, ours, table.tolist()
            if not getattr(_timing, "is_on", False):
                request, _timing.request = _timing.request, None
                self._call("run its kernels", "start", *request, 1)

        return start

    def finish(self) -> None:
        pass

    def time(self, start: Callable[[], None], number: int) -> float:
        """Time a function that starts one recording by the server's clock, without the network."""
        _timing.is_on, _timing.request = True, None
        try:
            start()
        finally:
            _timing.is_on, request, _timing.request = False, _timing.request, None
        total, batch = 0.0, 1
        while request and number:  # in batches of about a second, to stay within the timeout
            count = min(number, batch)
            seconds = self._call("time it", "start", *request, count)
            total, number, batch = (
                total + seconds,
                number - count,
                max(1, int(count / max(seconds, 1e-6))),
            )
        return total
