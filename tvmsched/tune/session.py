"""A session spends a budget of time on a job's workloads, with a worker for each device."""

from __future__ import annotations

import functools
import importlib.util
import math
import numbers
import random
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from tvmsched.codegen import cache
from tvmsched.errors import InputError
from tvmsched.runtime import devices
from tvmsched.runtime.formats import tuning
from tvmsched.runtime.formats.archive import as_path, scratch_folder
from tvmsched.runtime.formats.tuning import Settings, Trial
from tvmsched.tune.jobs import Job
from tvmsched.tune.result import Result
from tvmsched.tune.search import Search
from tvmsched.tune.worker import Worker

# Workloads whose candidates share a trial, since each is timed apart.
_AT_ONCE = 4


@dataclass(frozen=True)
class Budget:
    seconds: float
    trials: int | None

    def __post_init__(self) -> None:
        for name, value in (("seconds", self.seconds), ("trials", self.trials or 0)):
            if not (isinstance(value, numbers.Real) and value >= 0):
                raise InputError(f"{name}= must be a number of at least 0, not {value!r}")


def log_path(given: Any) -> Path | None:
    """Return the log that `cache=` names, if any. True stands for a log in the cache folder."""
    if given is True:
        return cache.folder() / "tuning.jsonl"
    return None if given is None or given is False else as_path(given)


def history(log: Path | None) -> list[Trial]:
    return tuning.read(log) if log and log.exists() else []


def winning(log: Path | None) -> Settings:
    """Return a log's best settings. A log only grows, so is reread if its size or time changes."""
    try:
        status = log and log.stat()
    except OSError:
        return {}
    return _winning(log, status.st_size, status.st_mtime_ns) if status else {}


@functools.lru_cache(16)
def _winning(log: Path, *_: int) -> Settings:
    return tuning.settings(log)


def run(jobs: Sequence[Job], where: Any, budget: Budget, log: Any, search: str) -> Result:
    if search not in ("xgboost", "random"):
        raise InputError(f'search= is "xgboost" or "random", not {search!r}')
    found = [devices.device(x) for x in (where if isinstance(where, list | tuple) else [where])]
    if not found:
        raise InputError("devices= is empty")
    for device in found:
        device._require()
    session = _Session(budget, log_path(log), search == "xgboost")
    if budget.seconds and budget.trials != 0:
        for package in (x for x in ("cloudpickle", "xgboost") if not importlib.util.find_spec(x)):
            raise InputError(f'tuning needs {package}: pip install "tvmsched[tune]"')
        for position, job in enumerate(jobs):
            session.tune(job, list(map(str, found)), (position + 1) / len(jobs))
    return Result(session.trials, session.curve)


class _Session:
    def __init__(self, budget: Budget, log: Path | None, is_guided: bool) -> None:
        self._budget, self._log, self._is_guided = budget, log, is_guided
        self.trials, self.curve = history(log), list[float]()
        if log:
            tuning.append(log, [])  # fails now, if it must
        self._searches: dict[str, Search] = {}
        self._began, self._started = time.monotonic(), 0
        self._lock, self._is_stopped, self._random = threading.Lock(), False, random.Random(0)
        console = Console(stderr=True)
        columns = "{task.description}", progress.BarColumn(), progress.TimeElapsedColumn()
        self._bar = progress.Progress(*columns, console=console, disable=not console.is_terminal)
        self._task = self._bar.add_task("tuning", total=1)

    def _spent(self) -> float:
        by_time = (time.monotonic() - self._began) / self._budget.seconds
        return max(by_time, self._started / (self._budget.trials or math.inf))

    def tune(self, job: Job, names: Sequence[str], until: float) -> None:
        # The losers' code would crowd the user's cache.
        with scratch_folder() as folder, self._bar:
            workers = [Worker(job, name, {"TVMSCHED_CACHE_DIR": folder}) for name in names]
            pool = ThreadPoolExecutor(len(workers))
            try:
                for future in [pool.submit(self._work, x, until) for x in workers]:
                    future.result()
            except BaseException:
                self._is_stopped = True
                for worker in workers:
                    worker.interrupt()
                raise
            finally:
                pool.shutdown()

    def _work(self, worker: Worker, until: float) -> None:
        try:
            found = worker.start()
            with self._lock:
                for name, (space, seconds) in found.items():
                    known = [trial for trial in self.trials if trial.workload == name]
                    self._searches.setdefault(name, Search(space, seconds, known, self._is_guided))
                self.curve[:] = self.curve or [self._total()]
            while settings := self._next(list(found), until):
                trials = worker.attempt(settings, {x: self._searches[x].ratio for x in settings})
                if not self._is_stopped:
                    self._record(trials)
        finally:
            worker.close()

    def _next(self, names: Sequence[str], until: float) -> Settings:
        """Propose the next trial, picking each workload as often as its share of the time."""
        with self._lock:
            settings: Settings = {}
            while not (settings or self._is_stopped) and self._spent() < until:
                if not (left := [x for x in names if not self._searches[x].is_exhausted]):
                    break
                weights = [self._searches[name].seconds + 1e-9 for name in left]
                for name in dict.fromkeys(self._random.choices(left, weights, k=_AT_ONCE)):
                    if config := self._searches[name].propose():
                        settings[name] = config
            self._started += bool(settings)
            return settings

    def _total(self) -> float:
        return sum(search.seconds for search in self._searches.values())

    def _record(self, trials: Sequence[Trial]) -> None:
        with self._lock:
            if self._log:
                tuning.append(self._log, trials)
            self.trials += trials
            for trial in trials:
                self._searches[trial.workload].learn(trial)
            self.curve.append(self._total())
            status = f"trial {len(self.curve) - 1}: {self.curve[-1] * 1e3:.3f} ms"
            self._bar.update(self._task, description=status, completed=self._spent())
