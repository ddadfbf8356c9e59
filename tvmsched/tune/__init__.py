"""Searches for faster schedules than the rules give, with an XGBoost cost model."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from schedules import knobs
from tvmsched.errors import InputError
from tvmsched.model import Model
from tvmsched.runtime import saved, signature, tuning
from tvmsched.tune import session
from tvmsched.tune.jobs import ModelJob, TemplateJob
from tvmsched.tune.result import Result

if TYPE_CHECKING:
    from tvmsched.runtime.operators import Module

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

    `cache` is a log, which seeds the search and gets each trial. Give that or the result to
    `ts.compile` as `tuning`.
    """
    if not isinstance(compiled, Model):
        raise InputError(f"tune.model takes what ts.compile returns, not {type(compiled).__name__}")
    return _models([(compiled, inputs)], devices, session.Budget(seconds, trials), cache, search)


def _arrays(specs: Sequence[signature.Input], given: Sequence[Any]) -> list[Any]:
    """A tuple stands for an array of that shape."""
    if not given and all(spec.is_fixed for spec in specs):
        given = [spec.shape for spec in specs]
    if len(given) != len(specs):
        raise InputError(
            f"give an array or a shape for each of: {', '.join(x.name for x in specs)}"
        )
    for shape in (x for x in given if isinstance(x, tuple)):
        if not all(hasattr(size, "__index__") and size >= 0 for size in shape):
            raise InputError(f"a shape is made of integers, not {shape!r}")
    pairs = zip(specs, given, strict=True)
    return [signature.made_up(spec, x, 0) if isinstance(x, tuple) else x for spec, x in pairs]


def _models(
    calls: Sequence[tuple[Model, Sequence[Any]]],
    devices: Any,
    budget: session.Budget,
    cache: Any,
    search: str,
) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        jobs = []
        for number, (each, inputs) in enumerate(calls):
            arrays = signature.bind(each.inputs, _arrays(each.inputs, inputs), {})
            saved.save(path := Path(folder, f"{number}.tvms"), each._source, ())
            jobs.append(ModelJob(str(path), arrays, each.threads))
        return session.run(jobs, devices, budget, cache, search)


def knob(name: str, options: Iterable[Any]) -> Any:
    """In a template, one of some numbers or strings: the first, unless a tuner says otherwise."""
    options = list(options) if isinstance(options, Iterable) else []
    is_plain = all(isinstance(each, int | float | str) for each in options)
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

    `inputs` has a NumPy array or a number for each of those, if random ones won't do.
    """
    job = TemplateJob(function, args, inputs)
    job._lowered({})  # its mistakes are best seen in this process
    return session.run([job], devices, session.Budget(seconds, trials), cache, search)


def build(function: Callable[..., Any], *args: Any, tuning: Any, device: Any = "cpu") -> Module:
    """`ts.build` of a template, with the knobs that a log or a result has for it."""
    return TemplateJob(function, args).module(_settings(tuning), str(device))[0]


_settings = tuning.settings
