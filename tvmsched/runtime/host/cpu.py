"""This module decides how many of this machine's cores to use."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from tvmsched.errors import InputError

MOST_THREADS = 1024
_ROOT = Path("/")
# Each version of cgroups has a group's quota and its period in these files.
_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def _allowed() -> set[int]:
    has_mask = hasattr(os, "sched_getaffinity")
    return os.sched_getaffinity(0) if has_mask else set(range(os.cpu_count() or 1))


def _lines(path: str) -> list[str]:
    try:
        return (_ROOT / path).read_text(errors="replace").splitlines()
    except OSError:
        return []


@functools.cache
def _quota_files() -> list[list[Path]]:
    """Return the files that limit the time of this process's cgroup, and of each group above it."""
    entries = (line.split(":", 2) for line in _lines("proc/self/cgroup"))
    groups = {
        "cgroup" if controllers else "cgroup2": PurePosixPath(path)
        for _, controllers, path in entries
        if not controllers or "cpu" in controllers.split(",")
    }
    found = []
    for line in _lines("proc/self/mountinfo"):
        mount, _, system = line.partition(" - ")
        (root, folder), (kind, *_, options) = mount.split()[3:5], system.split()
        if kind in groups and (kind == "cgroup2" or "cpu" in options.split(",")):
            own = groups[kind].relative_to(
                root if groups[kind].is_relative_to(root) else groups[kind]
            )
            places = (_ROOT / folder.lstrip("/") / x for x in (own, *own.parents))
            found += [[place / name for name in _QUOTA_FILES[kind]] for place in places]
    return found


def _quotas() -> Iterator[int]:
    for files in _quota_files():
        with contextlib.suppress(OSError, ValueError):  # a group with no limit may say "max"
            quota, period = (int(x) for path in files for x in path.read_text().split())
            if quota > 0:
                yield math.ceil(quota / period)


@functools.cache
def _core_of(processor: int) -> str:
    """Return a name that the hardware threads of one core have in common."""
    siblings = _lines(f"sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list")
    return "".join(siblings) or str(processor)


def usable_cores() -> int:
    """Count the hardware threads that this process may run on, and has time for in its cgroup."""
    return min([len(_allowed()), *_quotas()])


def thread_count(threads: int | None) -> int:
    """Check a number of threads. The default is one for each physical core that is usable.

    Two threads of one core share its multipliers and its caches, and so gain nothing here.
    """
    if threads is None:
        return min(len(set(map(_core_of, _allowed()))), usable_cores())
    is_integer = hasattr(threads, "__index__") and not isinstance(threads, bool)
    if not is_integer or not 1 <= threads <= MOST_THREADS:
        raise InputError(f"threads must be a whole number, 1 to {MOST_THREADS}, not {threads!r}")
    return operator.index(threads)
