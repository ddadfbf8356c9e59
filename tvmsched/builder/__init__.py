"""This package builds computations an operation at a time, with XLA's semantics.

b = builder.create_builder("example")
x = builder.mkparam(b, 0, builder.mkshape("f32", (2, 2)))
(x * x).sin().build("example")(array)
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any

from tvmsched.builder.computation import Computation
from tvmsched.builder.ops import Builder, Op, create_builder, create_computation, mkparam
from tvmsched.builder.shapes import Shape, mkshape, tensor_shape
from tvmsched.errors import InputError, ModelError, reason
from tvmsched.model.recent import Recent
from tvmsched.model.untraced import untraced

__all__ = [
    "Builder",
    "Computation",
    "Op",
    "Shape",
    "create_builder",
    "create_computation",
    "get_computation_hlo",
    "mkparam",
    "mkshape",
    "register",
    "tensor_shape",
]

_MOST_SHAPES = 256


def get_computation_hlo(computation: Computation) -> str:
    """Return a computation's text, after the text of the computations that it calls."""
    return repr(computation)


def register(name: str, fn: Callable[..., Any], *, device: Any = None) -> Callable[..., Any]:
    """Return `fn` as a function of arrays, compiled once for each set of shapes and keywords."""
    if not callable(fn):
        raise ModelError("register takes a name and a function of Ops")
    built = Recent[Computation](_MOST_SHAPES)

    @untraced
    @functools.wraps(fn)
    def call(*arguments: Any, **kwargs: Any) -> Any:
        try:
            key = (given := tensor_shape(arguments).shapes), _frozen(kwargs)
        except (ModelError, pickle.PicklingError, TypeError) as error:
            raise InputError(f"{name} takes arrays, and others by name: {reason(error)}") from None
        computation = built.get(key, lambda: create_computation(name, fn, given, **kwargs))
        return computation(*arguments, device=device)

    return call


def _frozen(value: Any) -> object:
    """Return a key: data counts by content and type, a function or computation by identity."""
    if isinstance(value, dict):
        return tuple((key, _frozen(x)) for key, x in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value if callable(value) else pickle.dumps(value)
