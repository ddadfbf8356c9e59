"""This module gets a plan's object code: several kernels to a module, and at first unoptimised.

LLVM takes as long to start on a module as to optimise a small kernel. Unoptimised code is ready in
a tenth of the time, and gives the first answers while the same loops are optimised.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future

from schedules.hardware import InstructionSet
from tvmsched.codegen import cache, llvm
from tvmsched.compiler import background, progress
from tvmsched.errors import UnsupportedError, reason

# One core takes about this long to optimise a kernel, and loses this much on each operation of an
# unoptimised one. A faster core gains on both alike.
_OPTIMISING_SECONDS, _LOST_SECONDS = 0.06, 5e-11
_LEAST_GAIN_SECONDS = 0.6
# With more to a module, threads are left idle at the end. A few kernels are best kept singly, since
# other plans then find just what they need in the cache.
_MOST_TO_A_MODULE, _FEWEST_MODULES = 8, 4


def is_worth_two_tiers(kernels: int, operations: int) -> bool:
    """Return whether unoptimised code gives a first answer much sooner, though it runs slower."""
    return kernels * _OPTIMISING_SECONDS - operations * _LOST_SECONDS > _LEAST_GAIN_SECONDS


class Objects:
    """This collects the functions of one plan, and has `workers` compile them as they come."""

    def __init__(
        self, name: str, isa: InstructionSet, workers: Executor, kernels: int, operations: int
    ) -> None:
        """The plan has about so many different `kernels`, and a call does so many `operations`."""
        self._isa, self._workers = isa, workers
        self._size = max(1, min(kernels // _FEWEST_MODULES, _MOST_TO_A_MODULE))
        self._is_tiered = is_worth_two_tiers(kernels, operations)
        self._open: dict[bool, dict[llvm.Function, Future[bytes]]] = {False: {}, True: {}}
        self._modules: dict[str, bytes | None] = {}
        self._optimiser = Optimiser(name, isa)

    def add(self, function: llvm.Function) -> Future[bytes]:
        """Return the code that defines a function. Some of it comes only after `close`."""
        future = Future[bytes]()
        if (code := function.cached(self._modules)) is not None:
            future.set_result(code)
        else:
            (group := self._open[function.runs_once])[function] = future
            if len(group) == self._size:
                self._submit(function.runs_once)
        return future

    def close(self) -> Optimiser | None:
        """Start on the last functions, and return what will replace any unoptimised code."""
        for runs_once in [key for key, group in self._open.items() if group]:
            self._submit(runs_once)
        return self._optimiser if self._optimiser.has_work else None

    def _submit(self, runs_once: bool) -> None:
        group, self._open[runs_once] = self._open[runs_once], {}
        self._workers.submit(self._compile, group)
        if self._is_tiered:
            self._optimiser.add(list(group))

    def _compile(self, group: Mapping[llvm.Function, Future[bytes]]) -> None:
        try:
            code = (llvm.unoptimised if self._is_tiered else llvm.optimised)([*group], self._isa)
        except BaseException as error:  # TVM raises many types, each meaning that it can't
            for function, future in group.items():
                if len(group) > 1:  # to find which is at fault
                    self._compile({function: future})
                else:
                    future.set_exception(error)
        else:
            for future in group.values():
                future.set_result(code)


class Optimiser:
    """This optimises functions in the background. It is what `Plan.optimiser` describes."""

    def __init__(self, name: str, isa: InstructionSet) -> None:
        self._name, self._isa, self._count = name, isa, 0
        self._groups: list[Sequence[llvm.Function]] = []
        self._jobs: list[background.Job] = []
        self._made: dict[str, bytes] = {}
        self._then: Callable[[], object] = int
        self._once = threading.Lock()

    @property
    def has_work(self) -> bool:
        return bool(self._groups)

    @property
    def is_done(self) -> bool:
        return len(self._made) == self._count

    def add(self, functions: Sequence[llvm.Function]) -> None:
        self._count += len(functions)
        self._groups.append(functions)

    def start(self, then: Callable[[], object]) -> None:
        """Start the jobs. The thread that finishes the last of them calls `then`."""
        groups, self._groups, self._then = self._groups, [], then
        works = (cache.pinned(functools.partial(self._optimise, x)) for x in groups)
        self._jobs = list(map(background.submit, works))

    def _optimise(self, functions: Sequence[llvm.Function]) -> None:
        code = llvm.optimised(functions, self._isa)
        self._made.update(dict.fromkeys((x.symbol for x in functions), code))
        if self.is_done and self._once.acquire(blocking=False):
            self._then()

    def objects(self) -> Mapping[str, bytes]:
        if not self.is_done:
            self.wait()
        return self._made

    def wait(self) -> None:
        """Help with the jobs that are left, from the last, until all are done."""
        with progress.shown(self._name) as report:
            for job in reversed(self._jobs):
                report(len(self._made), self._count)
                try:
                    job.finish()
                except Exception as error:
                    why = f"{self._name}: cannot optimise its code: {reason(error)}"
                    raise UnsupportedError(why) from error
