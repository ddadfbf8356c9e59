"""Plans and allocates the memory that kernels work in."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import math
import mmap
import re
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tvmsched.errors import DeviceError, InputError

T = TypeVar("T")

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_HEADER, _pointer_at = object.__basicsize__, ctypes.c_size_t.from_address
_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?) *(?:([kmgt])(i)?)?b?", re.IGNORECASE)


def parse_size(size: object, what: str) -> int:
    found = _SIZE.fullmatch(str(size).strip())
    if found:
        power = " kmgt".index((found[2] or " ").lower())
        if math.isfinite(count := float(found[1]) * (1024 if found[3] else 1000) ** power):
            return int(count)
    raise InputError(f"{what} is bytes, or such as '64MiB', not {size!r}")


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return (size + alignment - 1) // alignment * alignment


def address(array: np.ndarray) -> int:
    """NumPy's C interface has it first in the object. `ctypes.data` takes five times as long."""
    return _pointer_at(id(array) + _HEADER).value


class OverBudgetError(DeviceError):
    pass


class Account:
    """Counts the memory that a model holds on a device, and refuses any past its budget."""

    def __init__(self, device: str, budget: int | None = None) -> None:
        self._device, self._budget = device, budget
        self._sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()

    @property
    def held(self) -> int:
        with self._lock:
            return sum(self._sizes.values())

    def take(self, size: int, allocate: Callable[[], T]) -> T:
        """It counts for as long as what `allocate` returns is alive."""
        with self._lock:
            if self._budget is not None and self.held + size > self._budget:
                raise OverBudgetError(
                    f"{self._device} holds {self.held:,} bytes, and {size:,} more would pass its "
                    f"budget of {self._budget:,}"
                )
            self._sizes[owner := allocate()] = size
            return owner


def allocate(size: int, account: Account | None = None) -> np.ndarray:
    """Zeroed bytes that go back to the OS when dropped, on huge pages if they fill one."""
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    try:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        make = functools.partial(mmap.mmap, -1, max(size, 1) + slack, flags)
        pages = account.take(size, make) if account else make()
    except (OSError, OverflowError) as error:
        raise DeviceError(f"the host has no room for {size:,} bytes: use smaller inputs") from error
    block = np.frombuffer(pages, np.uint8)
    start = -address(block) % _HUGE_PAGE if slack else 0
    if slack and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return block[start : start + size]


def pack(
    uses: Sequence[Collection[int]],
    sizes: Mapping[int, int],
    alignment: int = ALIGNMENT,
    block: int = 1 << 62,
) -> tuple[dict[int, int], int]:
    """Offsets for the buffers in `sizes`, and the total; `uses` lists the buffers of each launch.

    Each takes the lowest gap that fits, which also keeps reusing the memory that is in cache.
    None straddles a multiple of `block`, so that the total can be allocated in pieces.
    """
    last_use = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []
    total = 0
    for time, buffers in enumerate(uses):
        live = [entry for entry in live if last_use[entry[2]] >= time]
        for buffer in buffers:
            if buffer in offsets or buffer not in sizes:
                continue
            size, start = aligned(sizes[buffer], alignment), 0
            for begin, end, _ in live:
                if begin - start >= size:
                    break
                start = max(start, end if end % block + size <= block else aligned(end, block))
            offsets[buffer] = start
            bisect.insort(live, (start, start + size, buffer))
            total = max(total, start + size)
    return offsets, total
