"""The threads that help a caller through a plan, or through an operator's parallel loops.

TVM's own pool doesn't serve: it pins the caller to a core, hangs after `fork`, can't grow once
started, and gives each thread a fixed share, so that one busy core holds up every kernel. Here the
tasks of a launch are dealt out evenly, a thread that runs out takes from the others, and the caller
never waits for a helper that has not started. The native half is `codegen.runner`.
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

from tvmsched.runtime.host import memory, native

# The team's shared memory, in 64-bit words. Words that different threads write are a line apart.
LINE = 16
FUNCTION, BASES, ARGUMENTS, SCRATCH, SCRATCH_STRIDE = range(5)
UNFINISHED = LINE
ACTIVE, FAILED = 2 * LINE, 2 * LINE + 1
SHARES = 3 * LINE
"""One line for each thread: the tasks that it has left, as `begin << 32 | end`."""
STREAM, LOAN = (1, 0), 4
"""An operator finds its team in the stream of this device, the CPU: the address of LOAN words."""

# How long helpers keep spinning after a call, in case another follows.
_PATIENCE_NS = 2_000_000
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
        self._address = memory.address(self._shared)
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
            follow(self._address, number, threads, time.CLOCK_MONOTONIC, _PATIENCE_NS)

    def _wake(self) -> None:
        if self._helpers and (core := current_core()) != self._avoided:
            self._avoided = core
            for helper in self._helpers:
                keep_off(helper, core)
        for bell in self._bells:
            if bell.locked():
                bell.release()

    def run(self, launches: int, count: int, bases: int, scratch: int, stride: int) -> None:
        self._wake()
        self._lead(self._address, len(self._bells) + 1, launches, count, bases, scratch, stride)
        if self._shared[FAILED]:
            raise native.last_error()

    def lend(self, step: int, call: Callable[[], None]) -> None:
        loan = array.array("q", (self._handle, step, self._address, len(self._bells) + 1))
        try:
            self._shared[ACTIVE] = 1  # the helpers stay awake between its loops
            self._wake()
            native.set_stream(*STREAM, loan.buffer_info()[0])
            call()
        finally:
            native.set_stream(*STREAM, None)
            self._shared[ACTIVE] = 0


def alone(
    runner: bytes, launches: int, count: int, bases: Sequence[int], more: int, scratch: int
) -> Callable[[Sequence[int]], None]:
    """What runs launches on the calling thread, given `more` base addresses after `bases`."""
    lead = native.IntegerCall(_entry_points(runner)[0], 7)
    shared = array.array("q", [0] * (SHARES + LINE))
    words, offset = array.array("q", [*bases, *[0] * more]), 8 * len(bases)
    lead.set(shared.buffer_info()[0], 1, launches, count, words.buffer_info()[0], scratch, 0)
    write, call = struct.Struct(f"{more}q").pack_into, lead.again

    def start(addresses: Sequence[int]) -> None:
        write(words, offset, *addresses)
        if call() or shared[FAILED]:
            raise native.last_error()

    return start


_idle: defaultdict[tuple[bytes, int], list[_Pool]] = defaultdict(list)
# The helpers don't exist in a forked child, which starts its own.
os.register_at_fork(after_in_child=_idle.clear)


def _take(runner: bytes, threads: int) -> _Pool:
    """Models and operators share idle teams."""
    try:
        return _idle[runner, threads].pop()
    except IndexError:
        return _Pool(runner, threads)


def run(
    runner: bytes, threads: int, launches: int, count: int, bases: int, scratch: int, stride: int
) -> None:
    """Run `count` launches from the table at address `launches`."""
    team = _take(runner, threads)
    try:
        team.run(launches, count, bases, scratch, stride)
    finally:
        _idle[runner, threads].append(team)


def lend(runner: bytes, threads: int, step: int, call: Callable[[], None]) -> None:
    """Call an operator that was linked with `codegen.parallel`, whose function `step` is."""
    team = _take(runner, threads)
    try:
        team.lend(step, call)
    finally:
        _idle[runner, threads].append(team)
