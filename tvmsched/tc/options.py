"""This module holds the values that `options=` takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tvmsched.errors import InputError
from tvmsched.runtime.formats import tuning
from tvmsched.runtime.formats.archive import as_path
from tvmsched.tune import Result, session

_PRESETS = "naive pointwise mlp conv group_conv single_thread".split()
# These place loops on a GPU by hand, which here is the schedules' job.
_MAPPINGS = """
    mapToBlocks mapToThreads matchLibraryCalls maxSharedMemory outerScheduleFusionStrategy
    scheduleFusionStrategy tile unroll unrollCopyShared usePrivateMemory useSharedMemory
""".split()
# These steer a genetic search on GPUs, and mean nothing to ours.
_GENETIC = """
    crossover_rate devices gpus mutation_rate number_elites threads tuner_min_launch_total_threads
""".split()


class Options(Result):
    """Options hold a preset's name, or the text from a result's `serialize`.

    Every preset means the default schedule.
    """

    def __init__(self, text: str = "naive") -> None:
        is_log = isinstance(text, str) and text.lstrip()[:1] in ("", "{")
        if not (is_log or text in _PRESETS):
            raise InputError(f"{text!r} is no preset: use one of {', '.join(_PRESETS)}")
        super().__init__(tuning.parse(text.splitlines(), "the options") if is_log else ())

    def __getattr__(self, name: str) -> Callable[..., Options]:
        if name not in _MAPPINGS:
            raise AttributeError(f"Options has no attribute {name!r}")
        return lambda *_: self


class TunerConfig:
    """This gathers `autotune`'s arguments, as in `TunerConfig().generations(5).pop_size(10)`."""

    def __init__(self) -> None:
        self._given: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Callable[[Any], TunerConfig]:
        if name not in ("generations", "pop_size", "seconds", "trials", *_GENETIC):
            raise AttributeError(f"TunerConfig has no attribute {name!r}")

        def note(value: Any) -> TunerConfig:
            self._given |= {} if name in _GENETIC else {name: value}
            return self

        return note


def budget(seconds: float, trials: int | None, others: Mapping[str, Any]) -> session.Budget:
    for name in others.keys() - {"generations", "pop_size", *_GENETIC}:
        raise InputError(f"autotune has no argument {name!r}")
    counts = others.get("generations", 2), others.get("pop_size", 10)
    if not all(isinstance(count, int) for count in counts):
        raise InputError("generations= and pop_size= must be integers")
    is_counted = trials is None and others.keys() & {"generations", "pop_size"}
    return session.Budget(seconds, counts[0] * counts[1] if is_counted else trials)


@dataclass(frozen=True)
class Factory:
    """A Factory has an operator tuned on its first call with each set of sizes."""

    arguments: Mapping[str, Any] = field(default_factory=dict)
    """These arguments are passed to `autotune`."""
    start: Any = None


def make_naive_options_factory() -> Options:
    return Options()


def make_load_from_cache_options_factory(cache_filename: Any) -> Result:
    """Return options that use a log, with no search."""
    return Result(tuning.read(as_path(cache_filename)))


def make_autotuned_options_factory(
    starting_options: Any = None,
    tuner_config: TunerConfig | None = None,
    cache_filename: Any = None,
    load_from_cache: bool = False,
    store_to_cache: bool = False,
) -> Factory:
    """Return options that tune on first use. A log that is stored to also seeds the search."""
    given = {"trials": 20} if tuner_config is None else dict(tuner_config._given)
    start = [starting_options]
    if store_to_cache:
        given["cache"] = cache_filename or True
    elif load_from_cache:
        start.append(Result(session.history(session.log_path(cache_filename or True))))
    settings(start)
    return Factory(given, start)


def settings(options: Any) -> tuning.Settings:
    """Return the knobs that `options=` gives.

    A list is merged, since a def and its gradient are different workloads.
    """
    if isinstance(options, list | tuple):
        return {name: x for each in options for name, x in settings(each).items()}
    if isinstance(options, Factory):
        return settings(options.start)
    if not isinstance(
        options := Options(options) if isinstance(options, str) else options, Result | None
    ):
        raise InputError(f"options= takes a preset's name or a tuner's result, not {options!r}")
    return tuning.settings(options)
