"""This module pipelines requests through a model's devices."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import TypeVar

from tvmsched.runtime.host import driver_threads

Request = TypeVar("Request")
Result = TypeVar("Result")


class Turnstile:
    """A turnstile lets requests at a processor one at a time, oldest first.

    In order of arrival they would bunch up, and go from device to device all together.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: set[int] = set()
        self._is_taken = False

    @contextlib.contextmanager
    def turn(self, request: int) -> Iterator[None]:
        with self._changed:
            self._waiting.add(request)
            self._changed.wait_for(lambda: not self._is_taken and min(self._waiting) == request)
            self._waiting.remove(request)
            self._is_taken = True
        try:
            yield
        finally:
            with self._changed:
                self._is_taken = False
                self._changed.notify_all()


def pipelined(
    requests: Iterable[Request], prepare: Callable[[Request], Callable[[], Result]], depth: int
) -> Iterator[Result]:
    """Yield the results in order, with at most `depth` requests taken and not yet returned.

    An error comes in its request's turn, after the results before it. Once the stream is left,
    the requests in flight are stopped.
    """
    flying: deque[futures.Future[Result]] = deque()
    remaining = iter(requests)

    def oldest() -> Result:
        flying[0].exception()  # it stays listed until it is done, in case of Ctrl-C
        return flying.popleft().result()

    try:
        while True:
            try:
                flying.append(driver_threads.start(prepare(next(remaining))))
            except Exception as error:
                while flying:
                    yield oldest()
                if isinstance(error, StopIteration):
                    return
                raise
            while flying and (len(flying) >= depth or flying[0].done()):
                yield oldest()
    finally:
        driver_threads.stop(flying)
