"""Relay has a function for each operator of the table, which builds a call of that operator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tvmsched.errors import ModelError
from tvmsched.frontends.ops import definitions  # noqa: F401  (it fills the table)
from tvmsched.frontends.ops.table import OPERATORS, TRAITS
from tvmsched.frontends.relay import expr
from tvmsched.frontends.relay.expr import Call, Constant
from tvmsched.frontends.relay.types import dtype_name
from tvmsched.runtime.devices import arrays

# The table's other keyword-only parameters are for `tvmsched.classic` alone.
_KEYWORDS = frozenset(
    """ceil_mode count_include_pad dilation layout output_padding padding transpose_a
    transpose_b""".split()
)


def plain(value: Any) -> Any:
    """Freeze an attribute, in a form in which values that mean the same compare equal."""
    if isinstance(value, Constant | tirx.IntImm | tirx.FloatImm):
        value = value.data if isinstance(value, Constant) else value.value
    if isinstance(value, np.ndarray | np.generic | arrays.Array):
        value = np.asarray(value).tolist()
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(map(plain, value))
    if isinstance(value, int | str) and not isinstance(value, bool):
        return int(value) if isinstance(value, int) else str(value)
    return dtype_name(value) if isinstance(value, type | np.dtype) else value


def parameters_of(name: str) -> dict[str, inspect.Parameter]:
    """Return the operands and the attributes that an operator's definition takes."""
    _, *parameters = inspect.signature(OPERATORS[name]).parameters.values()
    return {x.name: x.replace(annotation=x.empty) for x in parameters}


def call_of(name: str, arguments: Mapping[str, Any]) -> Call:
    """Return a call, given its operands and attributes by the names that its definition has."""
    traits, names = TRAITS[name], list(parameters_of(name))
    operands = [expr.as_expr(arguments[key]) for key in names[: traits.operands]]
    given = (key for key in names[traits.operands :] if key in arguments)
    attributes = {key: plain(arguments[key]) for key in given}
    try:
        size = traits.results(operands, attributes) if callable(traits.results) else traits.results
    except (LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{name} can't tell how many results it has: {error}") from None
    return expr.call(name, operands, attributes, size)


def bound(name: str, signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return all the arguments of a call of the function `name`, by their names."""
    try:
        given = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ModelError(f"{name}{signature}: {error}") from None
    given.apply_defaults()
    return dict(given.arguments)


def function_for(name: str) -> Callable[..., Any]:
    """Return the function that builds calls of an operator, with its definition's parameters."""
    definition, every = OPERATORS[name], parameters_of(name).values()
    signature = inspect.Signature(
        [x for x in every if x.kind != x.KEYWORD_ONLY or x.name in _KEYWORDS]
    )

    @functools.wraps(definition)
    def build(*args: Any, **kwargs: Any) -> Call:
        return call_of(name, bound(name, signature, args, kwargs))

    vars(build)["__signature__"] = signature
    # Pickle finds a function by these names.
    build.__module__, _, own = f"tvmsched.relay.{name}".rpartition(".")
    build.__name__ = build.__qualname__ = own
    return build


# The names are written out, in the same order twice, so that editors and type checkers see them.
__all__ = [
    "abs", "acos", "add", "all", "any", "arange", "argmax", "argmin", "asin", "atan", "bitwise_and",
    "bitwise_not", "bitwise_or", "bitwise_xor", "broadcast_to", "cast", "ceil", "clip",
    "concatenate", "copy", "cos", "cosh", "cumsum", "divide", "equal", "erf", "exp", "expand_dims",
    "floor", "floor_divide", "floor_mod", "full", "greater", "greater_equal", "isinf", "isnan",
    "less", "less_equal", "log", "log2", "log10", "logical_and", "logical_not", "logical_or",
    "logical_xor", "logsumexp", "max", "maximum", "mean", "min", "minimum", "mod", "multiply",
    "negative", "not_equal", "ones", "ones_like", "power", "prod", "repeat", "reshape",
    "reshape_like", "reverse", "round", "rsqrt", "shape_of", "sigmoid", "sign", "sin", "sinh",
    "split", "sqrt", "squeeze", "stack", "std", "strided_slice", "subtract", "sum", "take", "tan",
    "tanh", "tile", "transpose", "trunc", "variance", "where", "zeros", "zeros_like",
]  # fmt: skip
(
    abs, acos, add, all, any, arange, argmax, argmin, asin, atan, bitwise_and, bitwise_not,
    bitwise_or, bitwise_xor, broadcast_to, cast, ceil, clip, concatenate, copy, cos, cosh, cumsum,
    divide, equal, erf, exp, expand_dims, floor, floor_divide, floor_mod, full, greater,
    greater_equal, isinf, isnan, less, less_equal, log, log2, log10, logical_and, logical_not,
    logical_or, logical_xor, logsumexp, max, maximum, mean, min, minimum, mod, multiply, negative,
    not_equal, ones, ones_like, power, prod, repeat, reshape, reshape_like, reverse, round, rsqrt,
    shape_of, sigmoid, sign, sin, sinh, split, sqrt, squeeze, stack, std, strided_slice, subtract,
    sum, take, tan, tanh, tile, transpose, trunc, variance, where, zeros, zeros_like,
) = map(function_for, __all__)  # fmt: skip
