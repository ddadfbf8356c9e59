"""These threads work beside a caller, each driving a device or a request of a stream.

Only the main thread sees Ctrl-C, so it asks the others' jobs to stop, and waits until they have.
"""

from __future__ import annotations

import atexit
import os
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

from tvmsched.runtime.host import interrupts, thread_pool

T = TypeVar("T")


class _Driver:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._work, name="tvmsched", daemon=True)
        self.avoided: int | None = None
        self.thread.start()

    def _work(self) -> None:
        while True:
            self._do(*self.jobs.get())

    def _do(self, job: Callable[[], Any], future: Future[Any], flag: interrupts.Flag) -> None:
        report: Callable[[Any], None]
        interrupts.obey(flag)
        try:
            outcome, report = job(), future.set_result
        except BaseException as error:
            outcome, report = error, future.set_exception
        _idle.append(self)  # first, so that the caller's next job needs no new thread
        report(outcome)
        _running.pop(future, None)


_idle: list[_Driver] = []
_running: dict[Future[Any], interrupts.Flag] = {}


def start(job: Callable[[], T], *, apart: bool = False) -> Future[T]:
    """Run a job on another thread. If the caller has work too, `apart` keeps it off that core."""
    try:
        driver = _idle.pop()
    except IndexError:
        driver = _Driver()
    if (core := thread_pool.current_core() if apart else None) != driver.avoided:
        thread_pool.keep_off(driver.thread, core)
        driver.avoided = core
    future, flag = Future[T](), interrupts.Flag()
    # Python runs no signal handler between these, so no job is listed that will never end.
    _running[future] = flag
    driver.jobs.put((job, future, flag))
    return future


def stop(jobs: Iterable[Future[Any]]) -> None:
    """End these jobs early, and return only once none of them can write to anything."""
    flags = {job: flag for job in jobs if (flag := _running.get(job))}
    for flag in flags.values():
        flag.set()
    interrupt = None
    while not all(job.done() for job in flags):
        try:
            futures.wait(flags)
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt:
        raise interrupt


def _stop_all() -> None:
    """Python freezes these threads as it exits, and whatever then waited for one would hang."""
    stop(list(_running))
    _running.clear()


atexit.register(_stop_all)
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_running.clear)
