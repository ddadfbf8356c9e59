"""This module holds ATen's operators by name, and the helpers that their definitions use.

A definition takes a Writer, the dtype to work in, and the arguments in the order of the schema. A
definition that raises leaves its call to PyTorch. A symbolic size is None in a shape, and an int64
Tensor as an argument.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvmsched.errors import UnsupportedError
from tvmsched.frontends.ops import definitions  # noqa: F401  (it fills the table)
from tvmsched.frontends.ops.table import Tensor, Writer, ints

Definition = Callable[..., Any]
ATEN: dict[str, Definition] = {}
CPU_ONLY: set[str] = set()
"""These operators have no kernel for a GPU, so PyTorch keeps them for tensors that are on one."""


def overloads(names: str) -> list[str]:
    return [x if "." in x else f"{x}.default" for x in names.split()]


def defines(names: str, *, cpu_only: bool = False) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        ATEN.update(dict.fromkeys(overloads(names), definition))
        CPU_ONLY.update(overloads(names) if cpu_only else ())
        return definition

    return register


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"it is not supported with {what}")


def typed(g: Writer, value: Any, dtype: str) -> Tensor:
    return g.cast(value, dtype) if isinstance(value, Tensor) else g.scalar(value, dtype)


def size(g: Writer, x: Tensor, axis: int) -> Any:
    known = x.shape[axis]
    return g.Gather(g.Shape(x), ints(x.axis(axis)).reshape(())) if known is None else known


def sizes(g: Writer, x: Tensor) -> list[Any]:
    return [size(g, x, axis) for axis in range(x.rank)]


def product(g: Writer, factors: Sequence[Any]) -> Any:
    def times(a: Any, b: Any) -> Any:
        return g.Mul(a, b) if isinstance(a, Tensor) or isinstance(b, Tensor) else a * b

    return functools.reduce(times, factors, 1)


def vector(g: Writer, *values: Any) -> Any:
    if not any(isinstance(x, Tensor) for x in values):
        return ints(values)
    parts = (g.Unsqueeze(x, ints(0)) if isinstance(x, Tensor) else ints(x) for x in values)
    return g.Concat(*parts, axis=0)


def shaped(g: Writer, x: Tensor, shape: Sequence[Any]) -> Tensor:
    return g.Reshape(x, vector(g, *shape), allowzero=1)


def filled(g: Writer, value: Any, shape: Sequence[Any], dtype: str) -> Tensor:
    return g.Expand(typed(g, value, dtype), vector(g, *shape))


def lifted(g: Writer, x: Tensor) -> Tensor:
    """Return a scalar as a vector, and any other tensor as it is."""
    return x if x.rank else shaped(g, x, [1])


def along_an_axis(definition: Definition) -> Definition:
    """Extend the definition of an operator along an axis to scalars, as PyTorch does."""

    def extended(g: Writer, dtype: str, x: Tensor, *more: Any) -> Any:
        made = definition(g, dtype, lifted(g, x), *more)
        if x.rank:
            return made
        return [shaped(g, y, []) for y in made] if isinstance(made, list) else shaped(g, made, [])

    return extended


def mapped(how: Callable[..., Tensor], on: str = "") -> Callable[..., Tensor]:
    """Return a definition that calls `how` with each argument in the working type, or in `on`."""
    return lambda g, dtype, *given: how(g, *(typed(g, x, on or dtype) for x in given))
