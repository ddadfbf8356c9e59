"""Relay has a function for each operator of the table, which builds a call of that operator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmsched.errors import ModelError
from tvmsched.frontends.ops import maths, nn, transform  # noqa: F401  (they fill the table)
from tvmsched.frontends.ops.table import OPERAND_COUNTS, OPERATORS
from tvmsched.frontends.relay.expr import Call, TupleCall, dtype_name


def _plain(value: Any) -> Any:
    """Freeze an attribute, in a form in which values that mean the same compare equal."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(map(_plain, value))
    return dtype_name(value) if isinstance(value, type | np.dtype) else value


def function_for(name: str) -> Callable[..., Any]:
    """Return the function that builds calls of an operator, with its definition's parameters."""
    definition, count = OPERATORS[name], OPERAND_COUNTS[name]
    _, *parameters = inspect.signature(definition).parameters.values()
    signature = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
    kind = TupleCall if name in ("split", "nn.batch_norm") else Call

    @functools.wraps(definition)
    def build(*args: Any, **kwargs: Any) -> Call:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ModelError(f"{name}{signature}: {error}") from None
        bound.apply_defaults()
        given = list(bound.arguments.items())
        attributes = {key: _plain(value) for key, value in given[count:]}
        return kind(name, (value for _, value in given[:count]), attributes)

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
