"""Every kind of device, the CPU included, implements the interfaces here."""

from __future__ import annotations

import abc
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from schedules import hardware
from tvmsched.errors import DeviceError, reason
from tvmsched.runtime.plan import Kernel

Memory: TypeAlias = Any
"""Memory is what `Stream.allocate` returns. The host's is any contiguous NumPy array."""
Event = Callable[[], None]
"""Calling an event waits for the work that was started before it."""
Recording = Callable[[Sequence[Memory], np.ndarray], None]
"""A recording starts some kernels, given the call's arrays and its int64 table of sizes."""


class Place(NamedTuple):
    """A place is some bytes of `memory`, or if that is a number, one of the call's arrays."""

    memory: Memory
    offset: int = 0
    size: int = 0


class Number(NamedTuple):
    """A number is read from the call's table of sizes. A float is there as the bits of a double."""

    slot: int
    dtype: str = "int64"

    def read(self, table: np.ndarray) -> np.generic:
        is_float = self.dtype.startswith("float")
        return (table.view(np.float64) if is_float else table)[self.slot].astype(self.dtype)


class Shaped(NamedTuple):
    """This is a tensor argument of a CPU function that follows TVM's calling convention."""

    place: Place
    dtype: str
    shape: Sequence[int | Number]


class Call(NamedTuple):
    """A call launches the kernel `name` of a loaded program.

    On a CPU, a call with no program is a marker, and `grid[0]` is the call that it jumps past.
    """

    program: Any
    name: str
    arguments: Sequence[Place | Number | Shaped]
    grid: Sequence[int | Number]
    block: Sequence[int | Number] = (1, 1, 1)


def extents(sizes: Sequence[int | Number], table: np.ndarray) -> list[int]:
    return [size if isinstance(size, int) else int(table[size.slot]) for size in sizes]


class BlockTooLargeError(DeviceError):
    """A kernel can have only `threads` threads in a block on this device, and was given more."""

    def __init__(self, message: str, threads: int) -> None:
        super().__init__(message)
        self.threads = threads


class Stream(abc.ABC):
    """A stream does a device's work in the order that it was asked for, by whichever thread.

    A process has one for each device, so its arrays and models need no other synchronisation.
    A copy returns an event, or None if it is done already.
    """

    alignment: int
    """A place's offset must be a multiple of this."""
    largest_buffer: int
    burst = math.inf
    """A call queues no more work than one core would do in these nanoseconds, and then waits."""

    @property
    def is_stale(self) -> bool:
        """Return whether the stream and its memory are lost. The device may have another."""
        return False

    @abc.abstractmethod
    def allocate(self, size: int) -> Memory:
        """Return memory that lasts for as long as it is referred to, and its work is unfinished."""

    @abc.abstractmethod
    def upload(self, target: Place, source: np.ndarray) -> Event | None:
        """Start a copy of a flat array of bytes to the device."""

    def prefetch(self, target: Place, source: np.ndarray) -> Event | None:
        """Start an upload that later work may overtake. Wait for it before using `target`."""
        return self.upload(target, source)

    @abc.abstractmethod
    def download(self, target: np.ndarray, source: Place) -> Event | None:
        """Start filling a flat array of bytes from the device."""

    @abc.abstractmethod
    def copy(self, target: Place, source: Place) -> None:
        """Start a copy within the device."""

    @abc.abstractmethod
    def load(self, kernels: Sequence[Kernel], runner: bytes) -> Any:
        """Return a program that holds the kernels, which on a GPU all have the same source."""

    @abc.abstractmethod
    def record(self, calls: Sequence[Call], threads: int, scratch: Place) -> Recording:
        """Prepare calls to be started in order. A CPU divides `scratch` among its `threads`."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Wait for all the work that has been started."""

    def time(self, start: Callable[[], None], number: int) -> float:
        """Return the seconds that `number` calls of `start` keep the device busy."""
        self.finish()
        began = time.perf_counter()
        for _ in range(number):
            start()
        self.finish()
        return time.perf_counter() - began


def wait(event: Event | None) -> None:
    if event:
        event()


@dataclass(frozen=True)
class Device(abc.ABC):
    """A device prints as, say, `opencl:0`. It need not be present."""

    index: int = 0
    kind: ClassVar[str]
    device_type: ClassVar[int]
    """This is DLPack's number for the kind."""

    def __repr__(self) -> str:
        return f"{self.kind}:{self.index}"

    __str__ = __repr__

    @property
    def exist(self) -> bool:
        return self.why_absent is None

    @property
    def why_absent(self) -> str | None:
        try:
            self._find()
        except Exception as error:  # a driver can fail in any way, and asking must not
            return reason(error)
        return None

    @property
    def name(self) -> str:
        return self._require()

    @property
    def limits(self) -> dict[str, int]:
        """Return what a kernel may use, by the names that `verify_gpu_code` takes."""
        return {}

    def sync(self) -> None:
        """Wait for the work that has been started."""
        self._stream().finish()

    def _describe(self) -> hardware.Cpu | hardware.Gpu | None:
        """Return what the schedules need to know of the device, or None for this machine's CPU."""
        return None

    @property
    def _toolchain(self) -> tuple[str, int]:
        """Return the architecture to compile CUDA for, and the driver's version or else 0."""
        return "sm_90", 0

    @property
    def _instruction_sets(self) -> list[str]:
        """Return the names of the instruction sets that the device's machine can run."""
        return [isa.name for isa in hardware.host_instruction_sets()]

    @property
    def _processor_id(self) -> str | None:
        """Return a name for the silicon, the same under any driver, or None for the host's."""
        return None

    def _require(self) -> str:
        if why := self.why_absent:
            raise DeviceError(f"{self} is absent: {why}")
        return self._find()

    @abc.abstractmethod
    def _find(self) -> str:
        """Return the device's model name, or raise if it is absent."""

    @abc.abstractmethod
    def _stream(self) -> Stream:
        """Return the process's stream. While it is kept, the device's name keeps its meaning."""
