"""A phase that is written by hand, outside any model, runs on the thread pool by this class."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from schedules.hardware import InstructionSet
from schedules.loops import Phase
from tvmsched.codegen import llvm, runner
from tvmsched.runtime.devices import base
from tvmsched.runtime.devices.cpu import STREAM
from tvmsched.runtime.plan import Kernel

_NO_SIZES = np.zeros(1, np.int64)


class Loaded:
    """This is the linked code of a phase that has no scratch and no symbolic sizes."""

    def __init__(self, phase: Phase, isa: InstructionSet) -> None:
        function = llvm.Function.of(phase, isa, int)
        self._symbol, self._names = function.symbol, [x.name for x in function.buffers]
        kernel = Kernel(function.symbol, binaries=[function.compile(isa)])
        self._program = STREAM.load([kernel], runner.compile_runner(isa))

    def launch(
        self, buffers: Mapping[str, np.ndarray | int], tasks: int, threads: int
    ) -> Callable[[Sequence[np.ndarray]], None]:
        """Return a function that runs the first tasks, given some arrays.

        Each of the `buffers` is by its name, and is an array or the position of one of those.
        """
        places = [base.Place(buffers[name]) for name in self._names]
        call = base.Call(self._program, self._symbol, places, [tasks])
        start = STREAM.record([call], threads, base.Place(None))
        return lambda arrays: start(arrays, _NO_SIZES)
