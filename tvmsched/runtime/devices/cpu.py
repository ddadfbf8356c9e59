"""The CPU is a device like any other, whose work is done by the time that a call returns."""

from __future__ import annotations

import array
import ctypes
import itertools
import platform
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvmsched.errors import DeviceError
from tvmsched.runtime.devices import dlpack
from tvmsched.runtime.devices.base import (
    Call,
    Device,
    Memory,
    Number,
    Place,
    Recording,
    Shaped,
    Stream,
    extents,
)
from tvmsched.runtime.host import locks, memory, native, thread_pool
from tvmsched.runtime.host.memory import address
from tvmsched.runtime.plan import Kernel, Optimiser
from tvmsched.runtime.plan.layout import ALIGNMENT

ADOPT, STEP = "tvmsched.adopt", "tvmsched.step"
"""An operator with parallel loops has these functions, which `codegen.parallel` describes."""
UNOPTIMISED_RUNS = 2
"""A later run waits for optimised code, since running on would starve the optimiser."""


class Cpu(Device):
    """Any index exists: each is the same processor, with memory that counts as its own."""

    kind, device_type = "cpu", 1

    def _find(self) -> str:
        return platform.processor() or platform.machine()

    def _stream(self) -> Stream:
        return STREAM


def view(place: Place) -> np.ndarray:
    return memory.as_bytes(place.memory)[place.offset : place.offset + place.size]


class Program:
    """A program is linked kernels. Given an optimiser, it takes that one's code when asked to."""

    def __init__(
        self, kernels: Sequence[Kernel], runner: bytes, optimiser: Optimiser | None = None
    ) -> None:
        self.runner, self.is_operator = runner, kernels[0].arguments is not None
        self.step: native.Object | None = None
        self.optimiser, self._lock = optimiser, locks.Lock()
        if not self.is_operator:
            self.functions = _linked({kernel.name: kernel.binaries[0] for kernel in kernels})
            return
        objects = tuple(dict.fromkeys(x for kernel in kernels for x in kernel.binaries))
        library = native.operators(objects)
        self.functions = {kernel.name: library.function(kernel.name) for kernel in kernels}
        if any(STEP.encode() in each for each in objects):
            library.function(ADOPT)()
            self.step = library.function(STEP)

    def optimise(self, *, waits: bool) -> bool:
        """Link the optimised code if it is ready, or if `waits`, and return whether it is in."""
        if (optimiser := self.optimiser) and (waits or optimiser.is_done):
            objects = optimiser.objects()
            with self._lock.held():
                if self.optimiser:
                    self._replaced = self.functions  # a call may still be running them
                    self.functions, self.optimiser = self.functions | _linked(objects), None
        return self.optimiser is None


def _linked(objects: Mapping[str, bytes]) -> dict[str, native.Object]:
    """Link each object apart, since two from the cache may define some of the same kernels."""
    libraries = {code: native.Library([code]) for code in set(objects.values())}
    return {symbol: libraries[code].function(symbol) for symbol, code in objects.items()}


class Table:
    """A table holds a model's launches and markers, which run with no Python between them.

    A place in it is an index into the base addresses, and an offset. The first base is zero, and
    the others are the call's table of sizes, which is its array -1, and then its arrays.
    """

    def __init__(self, calls: Sequence[Call], threads: int, scratch: Place) -> None:
        def place(x: Any) -> tuple[int, int]:
            is_given = isinstance(x.memory, int)
            return (x.memory + 2, x.offset) if is_given else (0, address(x.memory) + x.offset)

        self._held, self._threads = (calls, scratch), threads
        self._program: Program = next(call.program for call in calls if call.program)
        self._runner, self._runs = self._program.runner, 0
        self._is_optimised = self._program.optimise(waits=False)
        self._scratch = scratch.size and place(scratch)[1], scratch.size // threads
        self._arguments = np.array([place(x) for call in calls for x in call.arguments], np.int64)
        sizes = (16 * len(call.arguments) for call in calls)
        starts = itertools.accumulate(sizes, initial=address(self._arguments))
        self._tasks, rows = np.zeros(len(calls), np.int64), []
        for number, (call, start) in enumerate(zip(calls, starts, strict=False)):
            tasks = call.grid[0]
            if call.program is None:
                rows.append((thread_pool.MARKERS.index(call.name), start, 0, tasks))
                continue
            where = 0, address(self._tasks) + 8 * number
            if isinstance(tasks, Number):
                where = 1, 8 * tasks.slot
            else:
                self._tasks[number] = tasks
            rows.append((call.program.functions[call.name].handle, start, *where))
        self._rows = np.array(rows, np.int64)
        self._span = address(self._rows), len(rows)

    def _optimise(self, *, waits: bool) -> None:
        if self._program.optimise(waits=waits):
            for row, call in zip(self._rows, self._held[0], strict=True):
                if call.program:
                    row[0] = call.program.functions[call.name].handle
            self._is_optimised = True

    def __call__(self, arrays: Sequence[Memory], table: np.ndarray) -> None:
        if not self._is_optimised:
            self._runs += 1
            self._optimise(waits=self._runs > UNOPTIMISED_RUNS)
        on_host = (address(x) if isinstance(x, np.ndarray) else 0 for x in arrays)
        words = array.array("q", (0, address(table), *on_host))
        arguments = *self._span, words.buffer_info()[0], *self._scratch
        thread_pool.borrow(self._runner, self._threads, thread_pool.run, *arguments)

    def alone(self, count: int) -> Callable[[Sequence[int]], None]:
        """Return a function that runs the table with no helpers, given the bases after zero."""
        self._optimise(waits=True)
        return thread_pool.alone(self._runner, *self._span, count, self._scratch[0])


class _Operator:
    """This calls a function from `ts.build`, which takes its tensors as DLPack's structures."""

    def __init__(self, call: Call, threads: int) -> None:
        self._call, self._threads, self._table = call, threads, np.empty(0)
        self._function = native.IntegerCall(call.program.functions[call.name], len(call.arguments))
        self._tensors: list[tuple[Any, Any]] = []

    def _bind(self, table: np.ndarray) -> None:
        self._table, self._tensors = table, []
        for position, each in enumerate(self._call.arguments):
            if isinstance(each, Shaped):
                tensor = dlpack.describe(each.dtype, extents(each.shape, table))
                self._tensors.append((tensor, each.place.memory))
                self._function.put(position, native.TENSOR, ctypes.addressof(tensor))
            elif isinstance(each, Number):
                self._function.put(position, native.type_index(each.dtype), int(table[each.slot]))

    def _start(self) -> None:
        if self._function.fails():
            raise DeviceError(f"{self._call.name} failed on the CPU: {native.last_error()}")

    def __call__(self, arrays: Sequence[Memory], table: np.ndarray) -> None:
        if table is not self._table:
            self._bind(table)
        for tensor, position in self._tensors:
            tensor.data = address(arrays[position])
        if (program := self._call.program).step is None:
            self._start()
        else:
            use = thread_pool.lend, program.step.handle, self._start
            thread_pool.borrow(program.runner, self._threads, *use)


class _Stream(Stream):
    alignment, largest_buffer = ALIGNMENT, 1 << 62

    def allocate(self, size: int) -> np.ndarray:
        return memory.allocate(size)

    def upload(self, target: Place, source: np.ndarray) -> None:
        view(target)[:] = source

    def download(self, target: np.ndarray, source: Place) -> None:
        target[:] = view(source)

    def copy(self, target: Place, source: Place) -> None:
        view(target)[:] = view(source)

    def load(self, kernels: Sequence[Kernel], runner: bytes) -> Program:
        return Program(kernels, runner)

    def record(self, calls: Sequence[Call], threads: int, scratch: Place) -> Recording:
        if not any(call.program for call in calls):
            return lambda arrays, table: None
        if calls[0].program and calls[0].program.is_operator:
            (call,) = calls
            return _Operator(call, threads)
        return Table(calls, threads, scratch)

    def finish(self) -> None:
        pass


STREAM = _Stream()
