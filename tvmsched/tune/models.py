"""This module hands compiled models to the tuner."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvmsched.errors import InputError
from tvmsched.model import Model
from tvmsched.runtime.devices.arrays import to_numpy
from tvmsched.runtime.formats import saved
from tvmsched.runtime.formats.archive import scratch_folder
from tvmsched.runtime.plan import signature
from tvmsched.tune import session
from tvmsched.tune.jobs import ModelJob
from tvmsched.tune.result import Result


def inputs_for(specs: Sequence[signature.Input], given: Sequence[Any]) -> list[Any]:
    """Return the inputs to tune on. A tuple in `given` stands for an array of that shape."""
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


def run(
    calls: Sequence[tuple[Model, Sequence[Any]]],
    devices: Any,
    budget: session.Budget,
    cache: Any,
    search: str,
) -> Result:
    with scratch_folder() as folder:
        jobs = []
        for number, (each, inputs) in enumerate(calls):
            arrays = list(map(to_numpy, each._bind(inputs_for(each.inputs, inputs), {})))
            saved.save(path := Path(folder, f"{number}.tvms"), each._source, ())
            jobs.append(ModelJob(str(path), arrays, each.threads))
        return session.run(jobs, devices, budget, cache, search)
