"""This module provides a lock that survives `fork`."""

from __future__ import annotations

import os
import threading
import weakref


class Lock:
    """This reentrant lock is free in a forked child, where the thread that held it is gone."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _every.add(self)

    def held(self) -> threading.RLock:
        """Return what holds the lock for a `with` block."""
        return self._lock


_every = weakref.WeakSet[Lock]()


def _free_in_child() -> None:
    for lock in _every:
        lock._lock = threading.RLock()


os.register_at_fork(after_in_child=_free_in_child)
