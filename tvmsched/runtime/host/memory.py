"""This module allocates the host's memory, and finds the address of an array."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import re

import numpy as np

from tvmsched.errors import DeviceError, InputError
from tvmsched.runtime.plan.layout import ALIGNMENT

_HUGE_PAGE, _SMALLEST_MAPPING = 2 << 20, 1 << 17
_HEADER, _pointer_at = object.__basicsize__, ctypes.c_size_t.from_address
_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?) *(?:([kmgt])(i)?)?b?", re.IGNORECASE)


def parse_size(size: object, what: str) -> int:
    found = _SIZE.fullmatch(str(size).strip())
    if found:
        power = " kmgt".index((found[2] or " ").lower())
        if math.isfinite(count := float(found[1]) * (1024 if found[3] else 1000) ** power):
            return int(count)
    raise InputError(f"{what} is bytes, or such as '64MiB', not {size!r}")


def address(array: np.ndarray) -> int:
    """Return the address of an array's data, five times faster than `ctypes.data` does.

    NumPy's C interface keeps it first in the object throughout version 2, which we require.
    """
    return _pointer_at(id(array) + _HEADER).value


if address(_probe := np.empty(1)) != _probe.ctypes.data:
    raise ImportError(f"tvmsched needs CPython and NumPy 2, and this is NumPy {np.__version__}")


def allocate(size: int, *, is_lasting: bool = True) -> np.ndarray:
    """Return aligned bytes. Lasting ones are on huge pages, and go back to the OS when dropped."""
    is_mapped = is_lasting and size >= _SMALLEST_MAPPING
    alignment = _HUGE_PAGE if is_mapped and size >= _HUGE_PAGE else ALIGNMENT
    try:
        if not is_mapped:
            block = np.empty(size + alignment, np.uint8)
        else:
            pages = mmap.mmap(-1, size + alignment, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            block = np.frombuffer(pages, np.uint8)
    except (OSError, OverflowError, MemoryError, ValueError) as error:
        raise DeviceError(f"the host has no room for {size:,} bytes: use smaller inputs") from error
    start = -address(block) % alignment
    if alignment == _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return block[start : start + size]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Return a flat view of the bytes of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


def trim() -> None:
    """Give the OS what has been freed, which glibc would keep."""
    if release := getattr(ctypes.CDLL(None), "malloc_trim", None):
        release(0)
