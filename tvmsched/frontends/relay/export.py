"""This module turns a Relay function and its parameters' values into a Source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from tvmsched.errors import InputError, ModelError
from tvmsched.frontends.ops.table import flattened
from tvmsched.frontends.relay import annotation, expr, inference, inlining, types
from tvmsched.frontends.relay.expr import Call, Constant, Function, Var
from tvmsched.model import arguments
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Origin, signature
from tvmsched.runtime.plan.signature import Dimension


def bound_params(function: Function, params: Mapping[str, Any]) -> dict[Var, np.ndarray]:
    names, found = [x.name_hint for x in function.params], {}
    for name, value in params.items():
        if name not in names:
            raise signature.unknown_name(name, names)
        if names.count(name) > 1:
            raise InputError(f"several parameters are called {name!r}: rename them")
        var = function.params[names.index(name)]
        array = value.data if isinstance(value, Constant) else value
        if isinstance(given := var.type_annotation, types.TensorType):
            spec = signature.Input(name, given.dtype, _dimensions(given.shape, {}))
            array = arrays.to_numpy(arguments.as_input(spec, array))
            signature.check_shapes([spec], [array.shape])
        found[var] = np.asarray(expr.const(array).data)
    return found


def _dimensions(shape: Sequence[Any], names: dict[Any, str]) -> tuple[Dimension, ...]:
    """Return a shape as a signature has it. `names` keeps each `te.var`'s name apart."""

    def dimension(size: Any) -> Dimension:
        if not (types.is_formula(size) and hasattr(size, "name")):
            return int(size) if isinstance(size, int) else None
        taken = size.name in names.values() or not size.name.isidentifier()
        return names.setdefault(size, f"size {len(names)}" if taken else size.name)

    return tuple(map(dimension, shape))


def to_source(
    function: Function,
    params: Mapping[Var, np.ndarray] | None = None,
) -> Source:
    """Return a function as a Source, with its annotations as pins and `params` as constants."""
    params, names = params or {}, dict[Any, str]()
    function = cast(Function, inlining.inlined(function)[0])
    for var in set(expr.post_order(function)) - set(function.params):
        if isinstance(var, Var):
            raise ModelError(f"{var.name_hint!r} is used, but is not a parameter of the function")
    g, values = inference.write(function, params)
    if not flattened(values[function]):
        raise ModelError("the function returns no tensor, so there is nothing to compile")
    inputs = {
        values[x]: _dimensions(values[x].shape, names) for x in function.params if x not in params
    }
    numbers = expr.numbered(function)
    calls = (x for x in numbers if isinstance(x, Call) and x.op not in expr.MARKERS)
    nodes = {call: Origin(f"{call.op}_{numbers[call]}", call.op.name) for call in calls}
    found = annotation.devices_of(function)
    pins = tuple((nodes[call].name, str(found[call])) for call in nodes if call in found)
    return g.source("the function", inputs, flattened(values[function]), [*nodes.values()], pins)
