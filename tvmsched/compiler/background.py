"""Work that can wait runs on threads of low priority, and at exit it is finished for the cache."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable

from tvmsched.runtime.host import cpu, locks

MOST_THREADS = 8
# Such a thread has a tenth of a core that another wants.
_NICENESS = 10


class Job:
    """A job is done once, by a background thread or by whoever needs it first."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work, self._lock, self.is_done = work, locks.Lock(), False

    def finish(self) -> None:
        with self._lock.held():
            if not self.is_done:
                self._work()
                self._work, self.is_done = int, True


class _Queue:
    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()
        self.running: list[Job] = []
        self.changed = threading.Condition()
        self.threads, self.is_paused = 0, False

    def serve(self) -> None:
        if sys.platform == "linux":  # elsewhere the whole process would lose its priority
            with contextlib.suppress(OSError):
                os.nice(_NICENESS)
        while job := self._take():
            # Whoever needs a job that failed will try it again, and so see why.
            with contextlib.suppress(Exception):
                job.finish()
            with self.changed:
                self.running.remove(job)
                self.changed.notify_all()

    def _take(self) -> Job | None:
        with self.changed:
            self.changed.wait_for(lambda: not self.is_paused)
            if not self.jobs:
                self.threads -= 1
                return None
            self.running.append(self.jobs.popleft())
            return self.running[-1]


_queue = _Queue()


def submit(work: Callable[[], object]) -> Job:
    with _queue.changed:
        _queue.jobs.append(job := Job(work))
        if _queue.threads < min(cpu.usable_cores(), MOST_THREADS):
            threading.Thread(target=_queue.serve, name="tvmsched optimiser", daemon=True).start()
            _queue.threads += 1
    return job


def settle() -> None:
    """Finish every job so far, so that none takes a core from what is about to be timed."""
    with _queue.changed:
        jobs = [*_queue.jobs, *_queue.running]
    for job in jobs:
        with contextlib.suppress(Exception):  # as in `serve`
            job.finish()


def abandon() -> None:
    """Drop the jobs that have not begun, so that the process can exit without them."""
    with _queue.changed:
        _queue.jobs.clear()


def _pause() -> None:
    """Wait until no thread is in LLVM, whose state a fork would copy and an exit would destroy."""
    with _queue.changed:
        _queue.is_paused = True
        _queue.changed.wait_for(lambda: not _queue.running)


def _resume() -> None:
    with _queue.changed:
        _queue.is_paused = False
        _queue.changed.notify_all()


def _start_afresh() -> None:
    global _queue
    _queue = _Queue()


@atexit.register
def _at_exit() -> None:
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    with contextlib.suppress(KeyboardInterrupt, Exception):
        left = [] if has_failed else list(_queue.jobs)
        if left and sys.stderr.isatty():
            print("tvmsched: optimising for the next run (Ctrl-C skips this)", file=sys.stderr)
        for job in reversed(left):
            job.finish()
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            return _pause()


os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_start_afresh)
