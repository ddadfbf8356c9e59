"""Turns a plan's launches into the table that the native runner walks."""

from __future__ import annotations

import array
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tvmsched.runtime.host import memory, native, thread_pool
from tvmsched.runtime.plan import Launch

Place = tuple[int, int]
"""Where a buffer is: an index into the call's base addresses, and an offset from that base."""

# A row of the table, in 64-bit words. The last two are the place of its number of tasks.
FUNCTION, ARGUMENTS, TASKS_BASE, TASKS_OFFSET = range(4)
ROW = 4


class Code:
    """A plan's machine code, linked into the process."""

    def __init__(self, objects: Mapping[str, bytes], runner: bytes) -> None:
        self.runner = runner
        self.functions: dict[str, native.Object] = {}
        if objects:
            library = native.Library(list(objects.values()))
            self.functions = {symbol: library.function(symbol) for symbol in objects}


def scratch_of(launches: Sequence[Launch], threads: int) -> tuple[int, int]:
    """How many threads they keep busy, and the bytes that each of those needs."""
    used = threads if any(x.tasks > 1 or x.slot is not None for x in launches) else 1
    return used, memory.aligned(max((launch.scratch for launch in launches), default=0))


class Launcher:
    """Launches that can run, on any set of base addresses, with no Python between them."""

    def __init__(
        self, code: Code, launches: Sequence[Launch], places: Mapping[int, Place], threads: int
    ) -> None:
        self._code = code
        self._threads, self._stride = scratch_of(launches, threads)
        self.scratch_bytes = self._stride * self._threads
        self._arguments = np.array([places[b] for x in launches for b in x.buffers], np.int64)
        sizes = (len(launch.buffers) * self._arguments.strides[0] for launch in launches)
        starts = itertools.accumulate(sizes, initial=memory.address(self._arguments))
        self._tasks = np.array([launch.tasks for launch in launches], np.int64)
        rows, fixed = [], (0, memory.address(self._tasks))
        for number, (launch, start) in enumerate(zip(launches, starts, strict=False)):
            base, offset = fixed if launch.slot is None else places[launch.buffers[-1]]
            offset += 8 * (number if launch.slot is None else launch.slot)
            rows.append((code.functions[launch.symbol].handle, start, base, offset))
        self._table = np.array(rows, np.int64)
        self._address = memory.address(self._table)

    def run(self, bases: Sequence[int], scratch: int, which: range) -> None:
        first = self._address + which.start * ROW * 8
        words = array.array("q", bases)
        where = words.buffer_info()[0], scratch, self._stride
        thread_pool.run(self._code.runner, self._threads, first, len(which), *where)

    def alone(
        self, bases: Sequence[int], more: int, scratch: int
    ) -> Callable[[Sequence[int]], None]:
        """What runs them all with no helpers, given `more` bases."""
        return thread_pool.alone(
            self._code.runner, self._address, len(self._table), bases, more, scratch
        )
