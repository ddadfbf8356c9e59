"""Long work ends early here: on a signal in the main thread, and on request in a driver thread."""

from __future__ import annotations

import array
import contextlib
import threading
from collections.abc import Iterator

NOTHING, SIGNALS = range(2)
"""Native code is told to watch one of these, or else the flag at an address."""


class Stopped(BaseException):
    """This ends a job whose result is no longer wanted. It is no fault of any device."""


class Flag:
    """A flag asks a job to stop. Native code reads it too."""

    def __init__(self) -> None:
        self.word = array.array("q", [0])

    def set(self) -> None:
        self.word[0] = 1


class _Thread(threading.local):
    def __init__(self) -> None:
        self.flag = Flag()
        self.watch: int = (
            SIGNALS if threading.current_thread() is threading.main_thread() else NOTHING
        )


here = _Thread()


def obey(flag: Flag) -> None:
    """Have this thread's work stop once the flag is set."""
    here.flag, here.watch = flag, flag.word.buffer_info()[0]


@contextlib.contextmanager
def obeying(flag: Flag) -> Iterator[None]:
    """Obey a flag for a while, in place of what this thread watches now."""
    before = here.flag, here.watch
    obey(flag)
    try:
        yield
    finally:
        here.flag, here.watch = before


def check() -> None:
    if here.flag.word[0]:
        raise Stopped
