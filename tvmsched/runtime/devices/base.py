"""What every kind of device provides."""

from __future__ import annotations

import abc
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from schedules.hardware import Cpu, Gpu
from tvmsched.errors import DeviceError, reason
from tvmsched.runtime.plan import DeviceKernel

if TYPE_CHECKING:
    from tvmsched.runtime.formats.library import Code, Entry

Runner = Callable[[Sequence[Any], Mapping[str, Any]], None]
"""Starts a function, given its arguments (memory or numbers) and the value of each variable."""


Wait = Callable[[], None]


class Queue(abc.ABC):
    """What a plan needs of a GPU or a remote device. It does work in order, for any thread."""

    largest_buffer: int

    @abc.abstractmethod
    def allocate(self, size: int) -> Any:
        """Memory that lasts as long as the object returned."""

    @abc.abstractmethod
    def view(self, memory: Any, offset: int, size: int) -> Any: ...

    @abc.abstractmethod
    def load(self, kernel: DeviceKernel) -> Any: ...

    @abc.abstractmethod
    def record(
        self, calls: Sequence[tuple[DeviceKernel, Any, Sequence[Any]]]
    ) -> Callable[[], None]:
        """What starts some kernels, each given with what `load` made of it and its memory."""

    @abc.abstractmethod
    def upload(self, memory: Any, source: np.ndarray) -> Wait | None:
        """What waits for it, unless it is done already."""

    @abc.abstractmethod
    def download(self, memory: Any, target: np.ndarray) -> Wait | None: ...

    @abc.abstractmethod
    def finish(self) -> None: ...


@dataclass(frozen=True)
class Device(abc.ABC):
    """A device, which need not be present. It prints as, say, `opencl:0`."""

    index: int = 0
    kind: ClassVar[str]
    device_type: ClassVar[int]
    """DLPack's number for the kind."""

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
        """What a kernel may use, by the names that `verify_gpu_code` takes."""
        return {}

    def sync(self) -> None:  # noqa: B027  (a CPU has nothing to wait for)
        """Wait for the work that has been started."""

    def _describe(self) -> Cpu | Gpu | None:
        """What the schedules need to know of it; None for this machine's CPU."""
        return None

    @property
    def _arch(self) -> str:
        """What nvcc is to compile for."""
        return "sm_90"

    def _hold(self) -> object:
        """While the result is kept, the name goes on meaning the same hardware."""
        return None

    def _open(self) -> Queue:
        raise DeviceError(f"{self} has no queue")

    @property
    def _is_accelerator(self) -> bool:
        """Whether it is other silicon than the host's."""
        return False

    def _require(self) -> str:
        if why := self.why_absent:
            raise DeviceError(f"{self} is absent: {why}")
        return self._find()

    def _time(self, start: Callable[[], None], number: int) -> float:
        """The seconds that `number` calls of `start` keep the device busy."""
        self.sync()
        began = time.perf_counter()
        for _ in range(number):
            start()
        self.sync()
        return time.perf_counter() - began

    @abc.abstractmethod
    def _find(self) -> str:
        """The product's name. It raises if the device is absent."""

    @abc.abstractmethod
    def _allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Any: ...

    @abc.abstractmethod
    def _upload(self, memory: Any, source: np.ndarray) -> None: ...

    @abc.abstractmethod
    def _download(self, memory: Any, target: np.ndarray) -> None: ...

    @abc.abstractmethod
    def _load(self, code: Code, entry: Entry) -> Runner: ...
