"""These threads help a caller through a plan, or through an operator's parallel loops.

TVM's own pool doesn't serve: it pins the caller to a core, hangs after `fork`, can't grow once
started, and gives each thread a fixed share, so that one busy core holds up every kernel. Here the
tasks of a launch are dealt out evenly, a thread that runs out takes from the others, and the caller
never waits for a helper that has not started. The native half is `codegen.runner`.

Calls that run at once each have a pool. If together they want more threads than there are cores,
each gives its launches to its part of the cores, and its other helpers sleep.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import os
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from tvmsched.runtime.host import cpu, interrupts, memory, native

# A row of the table that the runner walks has these 64-bit words. The last two give the place of a
# launch's number of tasks. A marker has its code in place of a function, and the row to jump past.
FUNCTION, ARGUMENTS, TASKS_BASE, TASKS_OFFSET, ROW = range(5)
TARGET = TASKS_OFFSET
MARKERS = ("end", "enter", "loop", "while", "if", "repeat", "else")

# The pool's shared memory has these words too. Those that different threads write are a line apart.
LINE = 16
BASES, SCRATCH, SCRATCH_STRIDE, WATCH, DEMAND, CORES = range(2, 8)
"""WATCH says what may interrupt the walk, in the terms of `interrupts`. DEMAND is the address of a
count of the threads that the process's running calls want, and CORES is how many may run."""
UNFINISHED = LINE
ACTIVE, FAILED = range(2 * LINE, 2 * LINE + 2)
SHARES = 3 * LINE
"""Each thread has a line from here on, with the tasks that it has left as `begin << 32 | end`."""
STREAM, LOAN = (1, 0), 4
"""An operator finds its pool in the stream of this device, the CPU: the address of LOAN words."""

PATIENCE_NS = 2_000_000
"""Helpers keep spinning this long after a call, in case another follows."""

_demand = np.zeros(2 * LINE, np.int64)[LINE:]
current_core: Callable[[], int | None] = getattr(ctypes.PyDLL(None), "sched_getcpu", lambda: None)


def keep_off(helper: threading.Thread, core: int | None) -> None:
    """Let a helper use the caller's cores, except the one that the caller is on.

    In a virtual machine an idle core looks busy, so Linux wakes a helper on the caller's, and
    the call runs at half speed until the load is next balanced.
    """
    with contextlib.suppress(OSError, AttributeError):
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(helper.native_id or 0, {x for x in allowed if x != core} or allowed)


@functools.cache
def _entry_points(runner: bytes) -> tuple[native.Object, native.Object]:
    library = native.Library([runner])
    return library.function("lead"), library.function("follow")


class _Pool:
    def __init__(self, runner: bytes, threads: int) -> None:
        lead, follow = _entry_points(runner)
        self._lead, self._handle = native.IntegerCall(lead, 7), lead.handle
        self._shared = memory.allocate((SHARES + threads * LINE) * 8).view(np.int64)
        self._shared[:], self._address = 0, memory.address(self._shared)
        self._shared[DEMAND] = memory.address(_demand)
        self._shared[CORES] = max(threads, cpu.usable_cores())
        self._bells: list[threading.Lock] = []
        self._helpers: list[threading.Thread] = []
        self._avoided: int | None = None
        for number in range(1, threads):
            bell = threading.Lock()
            helper = threading.Thread(
                target=self._help, args=(follow, number, bell), name="tvmsched", daemon=True
            )
            bell.acquire()
            try:
                helper.start()
            except RuntimeError:  # the OS allows no more threads; the rest take up the slack
                break
            self._bells.append(bell)
            self._helpers.append(helper)

    def _help(self, follow: native.Object, number: int, bell: threading.Lock) -> None:
        while bell.acquire():
            threads = len(self._bells) + 1
            follow(self._address, number, threads, time.CLOCK_MONOTONIC, PATIENCE_NS)

    def _wake(self) -> None:
        if self._helpers and (core := current_core()) != self._avoided:
            self._avoided = core
            for helper in self._helpers:
                keep_off(helper, core)
        for bell in self._bells:
            if bell.locked():
                bell.release()

    def run(self, *arguments: int) -> None:
        """Walk a table, given its address and length, the bases, the scratch and its stride."""
        self._shared[WATCH] = interrupts.here.watch
        self._wake()
        self._lead(self._address, len(self._bells) + 1, *arguments)
        if self._shared[FAILED]:
            interrupts.check()
            raise native.last_error()

    def lend(self, step: int, call: Callable[[], None]) -> None:
        """Call an operator that was linked with `codegen.parallel`, whose function `step` is."""
        loan = array.array("q", (self._handle, step, self._address, len(self._bells) + 1))
        try:
            # The helpers stay awake between the operator's loops.
            self._shared[ACTIVE], self._shared[WATCH] = 1, interrupts.NOTHING
            self._wake()
            native.set_stream(*STREAM, loan.buffer_info()[0])
            call()
        finally:
            native.set_stream(*STREAM, None)
            self._shared[ACTIVE] = 0


def alone(runner: bytes, table: int, rows: int, bases: int, scratch: int) -> Callable[..., None]:
    """Return a function of the base addresses that walks a table, alone and uninterrupted."""
    lead = native.IntegerCall(_entry_points(runner)[0], 7)
    shared, words = array.array("q", [0] * (SHARES + LINE)), array.array("q", [0] * (bases + 1))
    shared[DEMAND], shared[CORES] = shared.buffer_info()[0] + 8 * UNFINISHED, 1  # a spare word
    lead.set(shared.buffer_info()[0], 1, table, rows, words.buffer_info()[0], scratch, 0)
    write, call = struct.Struct(f"{bases}q").pack_into, lead.again

    def start(addresses: Sequence[int]) -> None:
        write(words, 8, *addresses)
        if call() or shared[FAILED]:
            raise native.last_error()

    return start


_idle: defaultdict[tuple[bytes, int], list[_Pool]] = defaultdict(list)
# The helpers don't exist in a forked child, which starts its own.
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=functools.partial(_demand.fill, 0))


def borrow(runner: bytes, threads: int, use: Callable[..., None], *arguments: object) -> None:
    """Call `run` or `lend` on an idle pool. All models and operators share the pools."""
    idle = _idle[runner, threads]
    try:
        pool = idle.pop()
    except IndexError:
        pool = _Pool(runner, threads)
    try:
        use(pool, *arguments)
    finally:
        idle.append(pool)


run, lend = _Pool.run, _Pool.lend
