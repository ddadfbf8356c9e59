"""What a model keeps on a device is counted, held to its budget, and shared between its plans."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from tvmsched.errors import DeviceError, reason
from tvmsched.runtime.devices.base import BlockTooLargeError, Place, Stream
from tvmsched.runtime.plan import Fault, FaultError, is_cpu


class OverBudgetError(DeviceError):
    pass


@dataclass(eq=False)
class Held:
    """This keeps a place or a program, and what it is a part of, where weak references can see."""

    handle: Any
    whole: Held | None = None


class Holdings:
    def __init__(self, device: str, budget: int | None = None) -> None:
        self.device, self.budget = device, budget
        self.pool = weakref.WeakValueDictionary[object, Held]()
        """This has the constants by how they were made, and the programs by their kernels."""
        self._sizes = weakref.WeakKeyDictionary[Held, int]()
        self._lock = threading.RLock()

    @property
    def held(self) -> int:
        with self._lock:
            return sum(self._sizes.values())

    def allocate(self, stream: Stream, size: int, what: str) -> Held:
        """Return a place that counts against the budget for as long as the result is kept."""
        with self._lock:
            if self.budget is not None and self.held + size > self.budget:
                raise OverBudgetError(
                    f"{self.device} needs {size:,} bytes for {what} beside the {self.held:,} that "
                    f"it holds, which is {self.held + size - self.budget:,} over its budget of "
                    f"{self.budget:,}: raise it"
                )
            with Blame(self.device, "memory"):
                self._sizes[owner := Held(Place(stream.allocate(size), 0, size))] = size
            return owner


@dataclass(frozen=True)
class Blame:
    """Within this, any failure is a fault of the device, since a driver can raise anything.

    This machine's CPU is what others fall back to, so its errors are left as they are.
    """

    device: str
    cause: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, Exception) and not is_cpu(self.device):
            is_worded = isinstance(error, DeviceError)
            why = str(error) if is_worded else f"{self.device} failed: {reason(error)}"
            threads = error.threads if isinstance(error, BlockTooLargeError) else 0
            raise FaultError(Fault(self.device, self.cause, why, threads=threads)) from None
