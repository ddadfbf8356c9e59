"""This module turns a Relay function and its parameters' values into a Source."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmsched.errors import InputError, ModelError
from tvmsched.frontends.ops.table import flattened
from tvmsched.frontends.relay import annotation, expr
from tvmsched.frontends.relay.expr import Call, Constant, Function, Var
from tvmsched.model import arguments
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Origin, signature


def bound_params(function: Function, params: Mapping[str, Any]) -> dict[Var, np.ndarray]:
    names, found = [x.name_hint for x in function.params], {}
    for name, value in params.items():
        if name not in names:
            raise signature.unknown_name(name, names)
        if names.count(name) > 1:
            raise InputError(f"several parameters are called {name!r}: rename them")
        var = function.params[names.index(name)]
        array = value.data if isinstance(value, Constant) else value
        if given := var.type_annotation:
            spec = signature.Input(name, given.dtype, given.shape)
            array = arrays.to_numpy(arguments.as_input(spec, array))
            signature.check_shapes([spec], [array.shape])
        found[var] = expr.const(array).data
    return found


def to_source(
    function: Function,
    params: Mapping[Var, np.ndarray] | None = None,
) -> Source:
    """Return a function as a Source, with its annotations as pins and `params` as constants."""
    params = params or {}
    for var in set(expr.post_order(function)) - set(function.params):
        if isinstance(var, Var):
            raise ModelError(f"{var.name_hint!r} is used, but is not a parameter of the function")
    g, values = expr.write(function, params)
    inputs = {values[x]: values[x].shape for x in function.params if x not in params}
    numbers = expr.numbered(function)
    calls = (x for x in numbers if isinstance(x, Call) and x.op not in expr.MARKERS)
    nodes = {call: Origin(f"{call.op}_{numbers[call]}", call.op.name) for call in calls}
    found = annotation.devices_of(function)
    pins = tuple((nodes[call].name, str(found[call])) for call in nodes if call in found)
    return g.source("the function", inputs, flattened(values[function]), [*nodes.values()], pins)
