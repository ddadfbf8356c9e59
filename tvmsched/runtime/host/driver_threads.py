"""These threads work beside a caller, each driving a device or a request of a stream."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from tvmsched.runtime.host import thread_pool

T = TypeVar("T")


class _Driver:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._work, name="tvmsched", daemon=True)
        self.avoided: int | None = None
        self.thread.start()

    def _work(self) -> None:
        while True:
            self._do(*self.jobs.get())

    def _do(self, job: Callable[[], Any], future: Future[Any]) -> None:
        report: Callable[[Any], None]
        try:
            outcome, report = job(), future.set_result
        except BaseException as error:
            outcome, report = error, future.set_exception
        _idle.append(self)  # first, so that the caller's next job needs no new thread
        report(outcome)


_idle: list[_Driver] = []
os.register_at_fork(after_in_child=_idle.clear)


def start(job: Callable[[], T], *, apart: bool = False) -> Future[T]:
    """Run a job on another thread. If the caller has work too, `apart` keeps it off that core."""
    try:
        driver = _idle.pop()
    except IndexError:
        driver = _Driver()
    if (core := thread_pool.current_core() if apart else None) != driver.avoided:
        thread_pool.keep_off(driver.thread, core)
        driver.avoided = core
    driver.jobs.put((job, future := Future[T]()))
    return future
