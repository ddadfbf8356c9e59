"""The tuner searches for faster schedules than the rules give, with an XGBoost cost model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from schedules import knobs
from tvmsched.errors import InputError
from tvmsched.model import Model
from tvmsched.runtime.formats.tuning import settings
from tvmsched.tune import models, session
from tvmsched.tune.jobs import TemplateJob
from tvmsched.tune.result import Result

if TYPE_CHECKING:
    from tvmsched.model.module import Module

__all__ = ["Result", "build", "knob", "model", "template"]


def model(
    compiled: Model,
    *inputs: Any,
    devices: Any = "cpu",
    seconds: float = 60,
    trials: int | None = None,
    cache: Any = None,
    search: str = "xgboost",
) -> Result:
    """Tune a model's kernels for each of `devices`, on arrays or on shapes.

    `cache` is a log, which seeds the search and gets each trial. Give the log or the result to
    `ts.compile` as `tuning`.
    """
    if not isinstance(compiled, Model):
        raise InputError(f"tune.model takes what ts.compile returns, not {type(compiled).__name__}")
    return models.run([(compiled, inputs)], devices, session.Budget(seconds, trials), cache, search)


def knob(name: str, options: Iterable[Any]) -> Any:
    """In a template, return one of some numbers, strings or tuples: the first, unless tuned."""
    options = list(options) if isinstance(options, Iterable) else []
    parts = (part for each in options for part in (each if isinstance(each, tuple) else [each]))
    is_plain = all(isinstance(part, int | float | str) for part in parts)
    if not (isinstance(name, str) and options and is_plain):
        raise InputError('knob takes a name and numbers or strings, as in knob("tile", [8, 16])')
    return knobs.choose(name, options[0], options)


def template(
    function: Callable[..., Any],
    *args: Any,
    inputs: Sequence[Any] | None = None,
    devices: Any = "cpu",
    seconds: float = 60,
    trials: int | None = None,
    cache: Any = None,
    search: str = "xgboost",
) -> Result:
    """Tune the knobs of `function(*args)`, which returns a schedule and a list of its arguments.

    `inputs` has a NumPy array or a number for each argument in that list, if random ones won't do.
    """
    job = TemplateJob(function, args, inputs)
    job._lowered({})  # its mistakes are best seen in this process
    return session.run([job], devices, session.Budget(seconds, trials), cache, search)


def build(function: Callable[..., Any], *args: Any, tuning: Any, device: Any = "cpu") -> Module:
    """Build a template as `ts.build` does, with the knobs that a log or a result has for it."""
    return TemplateJob(function, args).module(settings(tuning), str(device))[0]
