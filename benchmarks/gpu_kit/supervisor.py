"""The supervisor runs each case in a process of its own, within the time that there is.

First the cases run one at a time, beside eager PyTorch. Then `torch.compile` compiles many at once
while nothing is timed, and each of those processes takes its turn at timing while the others wait.

The processes are forked, which saves each from importing PyTorch. So this one must never use CUDA
or run an operator: neither a context nor a pool of threads survives a fork.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import math
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.gpu_kit import checks, machine, records
from benchmarks.gpu_kit.records import COMPILED, Record
from benchmarks.gpu_kit.report import Report
from benchmarks.gpu_kit.trial import CannotRunError, Case, Trial
from tvmsched.partition.placer import Placer
from tvmsched.runtime.host import cpu

_FACTS_SECONDS, _COMPILE_SECONDS, _EXIT_SECONDS = 60, 180, 5
# This much is kept back from compiling, for each case's turn at timing.
_TURN_SECONDS = 4
# A process that waits for its turn holds a CUDA context, a network and its activations.
_MIB_FOR_EACH = 4096
_LOG_CHARACTERS, _REASON_CHARACTERS = 6000, 240
_NO_TIME, _READY = "the kit's time ran out", "ready"


class _Child:
    """A child is a process that sends messages. Leaving its `with` ends it, and all it started."""

    def __init__(self, work: Callable[[Connection], None], log: Path, deadline: float) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self._log, self._has_ended = log, False

        def main() -> None:
            os.setpgid(0, 0)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            # It must not hold the GPU for ever if the supervisor is killed.
            signal.alarm(max(math.ceil(deadline - time.monotonic()), 0) + _EXIT_SECONDS)
            with log.open("w") as stream:
                for output in (sys.stdout, sys.stderr):
                    os.dup2(stream.fileno(), output.fileno())
            faulthandler.enable()
            faulthandler.register(signal.SIGUSR1, chain=True)
            work(theirs)

        self._process = multiprocessing.get_context("fork").Process(target=main)
        self._process.start()
        theirs.close()

    def __enter__(self) -> _Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def messages(self, deadline: float) -> Iterator[Any]:
        """Yield what it sends, until it ends or the deadline comes."""
        while not self._has_ended and self.pipe.poll(max(deadline - time.monotonic(), 0)):
            try:
                yield self.pipe.recv()
            except (EOFError, OSError):
                self._has_ended = True

    def stop(self) -> None:
        if self.pipe.closed:
            return
        assert self._process.pid is not None
        self._process.join(1)  # one that is on its way out keeps its exit status and its output
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(_EXIT_SECONDS)
        self.pipe.close()

    def fate(self) -> tuple[str, str]:
        """Stop a child that has not finished its work, and return a status and the reason."""
        if not self._has_ended and self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, signal.SIGUSR1)  # it logs where it was, and dies
        self.stop()
        if not self._has_ended:
            return records.TIMED_OUT, "it passed its time limit"
        code = self._process.exitcode or 0
        how = f"exited with status {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
        return records.CRASHED, f"its process {how}"

    @property
    def log(self) -> str:
        with contextlib.suppress(FileNotFoundError):
            return self._log.read_text(errors="replace")[-_LOG_CHARACTERS:]
        return ""


def _reason(error: Exception) -> str:
    traceback.print_exception(error)
    if isinstance(error, ImportError) and (error.name or "").startswith(("tvm", "onnx")):
        # If a device failed, that is the news, and only the compiler's arguments still hold it.
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        placers = (x for frame in frames for x in frame.f_locals.values() if type(x) is Placer)
        faults = dict.fromkeys(f"; {x.why}" for placer in placers for x in placer.faults)
        return f"it needs a plan that its calls, faults and costs leave out{''.join(faults)}"
    return f"{type(error).__name__}: {' '.join(str(error).split())[:_REASON_CHARACTERS]}"


def _judge(record: Record, pipe: Connection, work: Callable[[], None]) -> None:
    """Do a case's work in its own process, and send out its record with the verdict."""
    try:
        work()
    except CannotRunError as error:
        record.status, record.why = records.CANNOT_RUN, str(error)
    except Exception as error:
        record.status, record.why = records.FAILED, _reason(error)
    else:
        why = "; ".join(f"wrong: {x.what}" for x in record.checks if not x.holds)
        if not (why or any(x.error is not None for x in record.checks)):
            why = "it compared nothing"
        record.status, record.why = records.FAILED if why else records.PASSED, why
    pipe.send(record)


class Supervisor:
    def __init__(
        self,
        cases: Mapping[str, Case],
        report: Report,
        work: Path,
        deadline: float,
        patience: float,
        rounds: int,
    ) -> None:
        """`work` is the unpacked kit. Each time limit but the deadline is `patience` times over."""
        self._cases, self._report, self._work = cases, report, work
        self._deadline, self._patience, self._rounds = deadline, patience, rounds

    def run(self, backend: str) -> None:
        self._report.facts["torch.compile's backend"] = backend
        self._report.write()
        self._describe()
        for name in self._cases:
            self._check(name)
        wanted = []
        for name, record in self._report.records.items():
            if COMPILED in self._cases[name].peers and record.status == records.PASSED:
                record.missing[COMPILED] = "it was left out" if backend == "none" else _NO_TIME
                wanted += [name] * (backend != "none")
        room = int(self._report.facts.get("card's MiB", 0)) // _MIB_FOR_EACH
        at_once = max(min(cpu.usable_cores(), room), 1)
        for start in range(0, len(wanted), at_once):
            self._time_beside_compiled(wanted[start : start + at_once], backend)
        self._report.write()

    def _limit(self, seconds: float) -> float:
        return min(time.monotonic() + seconds * self._patience, self._deadline)

    def _start(self, name: str, work: Callable[[Connection], None]) -> _Child:
        return _Child(work, self._work / f"{name}.log", self._deadline)

    def _trial(self, name: str, record: Record, pipe: Connection) -> Trial:
        path = self._work / "models" / f"{name}.tvms"
        return Trial(self._cases[name], path, self._rounds, record, lambda: pipe.send(record))

    def _describe(self) -> None:
        def work(pipe: Connection) -> None:
            for fact in machine.facts():
                pipe.send(fact)
            pipe.send(None)

        with self._start("facts", work) as child:
            for fact in child.messages(self._limit(_FACTS_SECONDS)):
                if fact is None:
                    break
                self._report.facts.update([fact])
            else:
                last_words = child.fate()[1], *child.log.splitlines()[-1:]
                self._report.facts["other facts"] = f"unknown, since {': '.join(last_words)}"
        self._report.write()

    def _follow(self, name: str, child: _Child) -> None:
        """Put a child's records in the report, until it gives a verdict, ends or takes too long."""
        began, record = time.monotonic(), self._report.records[name]
        for record in child.messages(self._limit(self._cases[name].seconds)):
            if record.status != records.NOT_RUN:
                child.stop()
                break
        else:
            record = replace(record)
            record.status, record.why = child.fate()
        record.seconds += time.monotonic() - began
        record.log += child.log
        self._report.records[name] = record

    def _announce(self, name: str) -> None:
        self._report.write()
        print(self._report.headline(name), flush=True)

    def _check(self, name: str) -> None:
        record, check = self._report.records[name], self._cases[name].check

        def work(pipe: Connection) -> None:
            _judge(record, pipe, lambda: check(self._trial(name, record, pipe)))

        if time.monotonic() < self._deadline:
            with self._start(name, work) as child:
                self._follow(name, child)
        else:
            record.why = _NO_TIME
        self._announce(name)

    def _compile_and_wait(self, name: str, backend: str, pipe: Connection) -> None:
        """In a child, say why `torch.compile` failed, or that it is ready, and wait for a turn."""
        record = self._report.records[name]
        record.status = records.NOT_RUN
        try:
            trial = self._trial(name, record, pipe)
            compiled = checks.compile_peer(trial, backend, self._work / "gpu.lock")
        except Exception as error:
            pipe.send(_reason(error))
            return
        pipe.send(_READY)
        pipe.recv()
        _judge(record, pipe, lambda: checks.beside_compiled(trial, compiled))

    def _time_beside_compiled(self, names: Sequence[str], backend: str) -> None:
        deadline = min(self._limit(_COMPILE_SECONDS), self._deadline - _TURN_SECONDS * len(names))
        if time.monotonic() >= deadline:
            return
        print(f"torch.compile is compiling {', '.join(names)}", flush=True)
        with contextlib.ExitStack() as stack:
            children = {}
            for name in names:
                work = functools.partial(self._compile_and_wait, name, backend)
                children[name] = stack.enter_context(self._start(name, work))
            for name, child in list(children.items()):
                if (why := next(child.messages(deadline), None)) != _READY:
                    why = why or child.fate()[1]
                    children.pop(name).stop()
                    self._report.records[name].missing[COMPILED] = why
                    self._report.records[name].log += child.log
                    self._report.write()
            for name, child in children.items():
                if time.monotonic() < self._deadline:
                    self._take_turn(name, child)

    def _take_turn(self, name: str, child: _Child) -> None:
        earlier = self._report.records[name]
        with contextlib.suppress(OSError):  # if it has died, that shows when it is followed
            child.pipe.send("go")
        self._follow(name, child)
        record = self._report.records[name]
        # The case has passed already, and is not to blame if the kit's time ends during this turn.
        is_cut = record.status == records.TIMED_OUT and time.monotonic() >= self._deadline
        if is_cut and all(check.holds for check in record.checks):
            self._report.records[name] = earlier
        self._announce(name)
