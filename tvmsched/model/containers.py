"""A model's sequences, optionals and labels are tensors inside it, and are converted here."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvmsched.errors import InputError
from tvmsched.model import arguments
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import signature
from tvmsched.runtime.plan.signature import OPTIONAL, SEQUENCE, Container, Input


def shown(specs: Sequence[Input], source: Source) -> list[Input]:
    """Return inputs or outputs as the user knows them, with each container in its parts' place."""
    wholes = {part: each for each in source.containers for part in each.parts}
    return list(dict.fromkeys(wholes.get(spec.name, spec) for spec in specs))


def packed(source: Source, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return a call's arguments in order, with each container as its parts."""
    specs = shown(source.inputs, source)
    absent = {x.name: None for x in specs[len(args) :] if OPTIONAL in getattr(x, "layers", ())}
    pairs = zip(specs, signature.in_order(specs, args, {**absent, **kwargs}), strict=True)
    return [
        y for x, given in pairs for y in (_parts(x, given) if isinstance(x, Container) else [given])
    ]


def _parts(spec: Container, value: Any) -> list[np.ndarray]:
    def tensor(given: Any) -> np.ndarray:
        array = arrays.to_numpy(arguments.as_input(spec, given))
        signature.check_shapes([spec], [array.shape])
        return array

    flag = [np.array(value is not None)] * (OPTIONAL in spec.layers)
    is_absent, empty = bool(flag) and value is None, np.empty(0, spec.dtype)
    if SEQUENCE not in spec.layers:
        return [*flag, empty if is_absent else tensor(value)]
    if not (is_absent or isinstance(value, list | tuple)):
        raise InputError(f"input {spec.name!r} is a {spec}: pass a list of arrays")
    elements = list(map(tensor, value or ()))
    if len({x.ndim for x in elements}) > 1:
        raise InputError(f"the arrays of input {spec.name!r} must all have one rank")
    table = np.array([(x.size, *x.shape) for x in elements] or np.empty((0, 1)), np.int64)
    return [*flag, np.concatenate([empty, *(x.ravel() for x in elements)]), table]


def _outputs(source: Source) -> dict[str, Container]:
    return {each.name: each for each in source.containers if each.is_output}


def parts_of(source: Source, outputs: Any, out: Any) -> Any:
    """Return `outputs=` of `run` with each container as its parts."""
    wholes = _outputs(source)
    for name in wholes.keys() & (out if isinstance(out, Mapping) else ()):
        raise InputError(f"the output {name!r} is no tensor, so it can't be in out=")
    if not isinstance(outputs, list | tuple):
        return outputs
    return [part for x in outputs for part in (wholes[x].parts if x in wholes else [x])]


def gathered(source: Source, name: str, results: Mapping[str, Any]) -> Any:
    """Return an output from the tensors: one of them, a list, None, strings, or a list of dicts."""
    if (spec := _outputs(source).get(name)) is None:
        return results[name]
    first, *rest = given = [arrays.to_numpy(results[part]) for part in spec.parts]
    if spec.layers == ("strings",):
        return np.array(spec.labels, object)[first]
    if spec.layers == ("maps",):
        if first.shape[-1:] != (len(spec.labels),):
            raise InputError(f"the output {spec.name!r} doesn't have a score for each label")
        return [dict(zip(spec.labels, x, strict=True)) for x in np.atleast_2d(first).tolist()]
    if OPTIONAL in spec.layers:
        if not first:
            return None
        given = rest
    if SEQUENCE not in spec.layers:
        return given[0]
    data, rows = given[0], given[1].tolist()
    starts = itertools.accumulate((row[0] for row in rows), initial=0)
    return [data[at : at + row[0]].reshape(row[1:]) for at, row in zip(starts, rows, strict=False)]
