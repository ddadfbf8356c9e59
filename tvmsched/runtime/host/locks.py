"""This module provides locks that survive `fork`, and the one for TVM's Python."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable

_TURN_SECONDS = 0.02


class Lock:
    """This reentrant lock is free in a forked child, where the thread that held it is gone."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._gave_way = 0.0
        _every.add(self)

    def held(self) -> threading.RLock:
        """Return what holds the lock for a `with` block."""
        return self._lock

    def give_way(self, wait: Callable[[], object] | None = None) -> None:
        """Let other threads have the lock, which this one holds, until `wait` returns.

        With nothing to wait for, it gives way only if it hasn't lately.
        """
        if wait is None and time.monotonic() < self._gave_way + _TURN_SECONDS:
            return
        lock = self._lock
        try:
            lock.release()
            wait() if wait else time.sleep(0)
        finally:
            lock.acquire()
            self._gave_way = time.monotonic()


_every = weakref.WeakSet[Lock]()
TVM = Lock()
"""TVM's Python keeps state in its classes, and can't be imported by two threads at once.

A compile holds this, but releases it after each node and each kernel, and while it waits for code.
"""


def _free_in_child() -> None:
    for lock in _every:
        lock._lock = threading.RLock()


os.register_at_fork(after_in_child=_free_in_child)
