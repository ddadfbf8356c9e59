"""A worker runs candidates in another process, so that a crash or a hang costs only one trial."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from schedules import knobs
from tvmsched.compiler import progress
from tvmsched.errors import DeviceError, Error, FallbackWarning, InputError, reason
from tvmsched.runtime.formats.tuning import Settings, Trial
from tvmsched.tune.jobs import Built, Job

# For a first look, and for a candidate that seems to win: seconds, and the fewest runs.
_QUICK, _CAREFUL = (0.06, 3), (0.4, 9)
# A winner must gain more than the noise.
_MARGIN = 0.97
_TOLERANCE = {2: 1e-2, 4: 1e-4, 8: 1e-9}
_START = "import sys; sys.path[:] = sys.argv[3:]; from tvmsched.tune.worker import serve; serve()"


class _Bench:
    """A bench builds, checks and times candidates inside the worker's process."""

    def __init__(self, job: Job, device: str) -> None:
        self._job, self._device = job, device
        self._default = job.build({}, device)

    def survey(self) -> dict[str, tuple[knobs.Space, float]]:
        """Return the knobs and the time of each workload that has knobs."""
        (seconds,) = _interleaved([self._default], *_QUICK)
        return {name: (space, seconds[name]) for name, space in self._default.spaces.items()}

    def attempt(self, settings: Settings, to_beat: Mapping[str, float]) -> list[Trial]:
        pair = self._default, self._job.build(settings, self._device)
        if not all(map(_agree, pair[1].results, self._default.results)):
            raise InputError("it gave another answer than the default")

        def trials(effort: tuple[float, int]) -> list[Trial]:
            before, after = _interleaved(pair, *effort)
            found = [Trial(name, x, after.get(name), before[name]) for name, x in settings.items()]
            return [replace(x, is_winner=x.ratio < _MARGIN * to_beat[x.workload]) for x in found]

        first = trials(_QUICK)
        if not any(trial.is_winner for trial in first):
            return first
        pairs = zip(first, trials(_CAREFUL), strict=True)
        return [replace(b, is_winner=a.is_winner and b.is_winner) for a, b in pairs]


def _agree(result: np.ndarray, due: np.ndarray) -> bool:
    if due.dtype.kind != "f" or result.shape != due.shape:
        return np.array_equal(result, due)
    most = _TOLERANCE[due.itemsize] * float(np.abs(due[np.isfinite(due)]).max(initial=0))
    return np.allclose(result, due, rtol=0, atol=most, equal_nan=True)


def _interleaved(built: Sequence[Built], seconds: float, fewest: int) -> list[dict[str, float]]:
    runs: list[list[Mapping[str, float]]] = [[] for _ in built]
    deadline = time.perf_counter() + seconds
    while len(runs[0]) < fewest or time.perf_counter() < deadline:
        for each, own in list(zip(built, runs, strict=True))[:: (-1) ** len(runs[0])]:
            own.append(each.timed())
    return [{name: statistics.median(x[name] for x in own) for name in own[0]} for own in runs]


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore", FallbackWarning)
    progress.hide()
    bench = None
    with open(int(sys.argv[1]), "rb") as requests, open(int(sys.argv[2]), "wb") as replies:
        while requests.peek(1):
            try:
                name, args = pickle.load(requests)
                bench = bench or _Bench(*args)
                reply: Any = bench.survey() if name == "start" else bench.attempt(*args)
            except Exception as error:  # a template may raise anything
                is_ours = isinstance(error, Error) and len(error.args) == 1
                reply = error if is_ours else InputError(f"{type(error).__name__}: {reason(error)}")
            pickle.dump(reply, replies)
            replies.flush()


class Worker:
    """A Worker is the tuner's handle on a worker's process, which it starts when it needs one."""

    def __init__(self, job: Job, device: str, environment: Mapping[str, str]) -> None:
        self._job, self.device, self._environment = job, device, environment
        self._process: subprocess.Popen[bytes] | None = None
        self._patience = 0.0

    def start(self) -> dict[str, tuple[knobs.Space, float]]:
        (their_read, write), (read, their_write) = os.pipe(), os.pipe()
        theirs, began = (their_read, their_write), time.monotonic()
        command = [sys.executable, "-c", _START, *map(str, (*theirs, *sys.path))]
        environment = os.environ | dict(self._environment)
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=theirs, env=environment
        )
        for each in theirs:
            os.close(each)
        self._requests, self._replies = open(write, "wb"), open(read, "rb")  # noqa: SIM115
        found = self._ask("start", (self._job, self.device), None)
        # It has just compiled all that any trial does.
        runs = 3 * (_QUICK[1] + _CAREFUL[1]) * sum(seconds for _, seconds in found.values())
        self._patience = self._patience or 2 * (time.monotonic() - began) + runs
        return found

    def attempt(self, settings: Settings, to_beat: Mapping[str, float]) -> list[Trial]:
        if self._process is None:
            self.start()
        try:
            return self._ask("attempt", (settings, to_beat), self._patience)
        except Error as error:
            return [Trial(name, x, None, None, error=reason(error)) for name, x in settings.items()]

    def _ask(self, name: str, args: Any, patience: float | None) -> Any:
        import cloudpickle

        try:
            self._requests.write(cloudpickle.dumps((name, args)))
            self._requests.flush()
            if not select.select([self._replies], [], [], patience)[0]:
                raise TimeoutError
            reply = pickle.load(self._replies)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
            self.close()
            what = "took too long" if isinstance(error, TimeoutError) else "crashed"
            raise DeviceError(f"the candidate {what} on {self.device}") from None
        if isinstance(reply, Error):
            raise reply
        return reply

    def interrupt(self) -> None:
        if process := self._process:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            for stream in (self._requests, self._replies):
                with contextlib.suppress(OSError):
                    stream.close()
