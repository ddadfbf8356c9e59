"""This module decides how many of this machine's cores to use."""

from __future__ import annotations

import math
import operator
import os
from pathlib import Path

from tvmsched.errors import InputError

_MOST_THREADS = 1024


def usable_cores() -> int:
    """Count the cores that this process may run on, and that its container has time for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # no container, or "max"
        return cores or 1
    return min(cores or 1, math.ceil(quota / period))


def thread_count(threads: int | None) -> int:
    if threads is None:
        return usable_cores()
    is_integer = hasattr(threads, "__index__") and not isinstance(threads, bool)
    if not is_integer or not 1 <= threads <= _MOST_THREADS:
        raise InputError(f"threads must be a whole number, 1 to {_MOST_THREADS}, not {threads!r}")
    return operator.index(threads)
