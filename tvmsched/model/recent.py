"""This module has a cache that keeps the things that were used last."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """This keeps recent values. Threads that miss at once may each make one, and one is kept."""

    def __init__(self, most: int) -> None:
        self._most, self._values = most, OrderedDict[Hashable, T]()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if (value := self._values.get(key)) is None:
            value = make()
        self._values[key] = value
        with contextlib.suppress(KeyError):  # another thread may have dropped it
            self._values.move_to_end(key)
        if len(self._values) > self._most:
            self._values.popitem(last=False)
        return value
