"""This module holds the table of operators, and the helpers that their definitions use.

Each operator is defined in ONNX's operators. So it shares their checks and their lowering to Relax,
and a saved model needs no second encoding.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from topi_ext import sizes
from tvmsched.errors import ModelError
from tvmsched.frontends.ops.writer import Tensor as Tensor
from tvmsched.frontends.ops.writer import Writer as Writer

Definition = Callable[..., Any]
"""A definition takes a Writer, the operands and the attributes, and returns a Tensor or a list."""


@dataclass(frozen=True)
class Traits:
    """Traits say how an operator's calls are built."""

    operands: int
    """This many of the definition's first parameters take tensors, and the rest are attributes."""
    either: Sequence[str]
    """These attributes take a number or a tensor. Any other must be known to compile the call."""
    results: Callable[[Sequence[Any], Mapping[str, Any]], int] | int
    """The call gives a tuple of this length, by its operands and attributes, or with 0 a tensor."""
    shortens: bool
    """A result is Shortened, so its shape is known only when the call runs."""


@dataclass(frozen=True)
class Shortened:
    """This result is the first `count[0]` rows of `padded`."""

    padded: Tensor
    count: Tensor


OPERATORS: dict[str, Definition] = {}
TRAITS: dict[str, Traits] = {}


def operator(
    name: str, operands: int = 1, *, either: str = "", results: Any = 0, shortens: bool = False
) -> Callable[[Definition], Definition]:
    """Add a definition to the table, with its Traits."""

    def register(definition: Definition) -> Definition:
        OPERATORS[name] = definition
        TRAITS[name] = Traits(operands, either.split(), results, shortens)
        return definition

    return register


def flattened(value: Any) -> list[Tensor]:
    return [x for each in value for x in flattened(each)] if isinstance(value, list) else [value]


def gradient(
    g: Writer,
    forward: Callable[[Writer, Sequence[Tensor]], Sequence[Tensor]],
    operands: Sequence[Tensor],
    heads: Sequence[Tensor],
    position: int,
) -> Tensor:
    """Write the gradient of `forward` by one operand, given in `heads` a gradient for each result.

    The gradient is derived from the tensor expression, as those of index notation are.
    """
    body = g.body(forward, operands)
    return g.Gradient(*operands, *heads, body=body, count=len(operands), position=position)


def listed(value: Any, count: int | None = None) -> list[Any]:
    """Return one value or several as a list, repeating a lone value `count` times if given."""
    values = list(value) if isinstance(value, tuple | list) else [value]
    return values * count if count and len(values) == 1 else values


def ints(values: Any) -> np.ndarray:
    """Return whole numbers as an operand. Symbolic sizes stay symbolic."""
    each = [
        sizes.current(x) if isinstance(x, sizes.Size) else x.__index__() for x in listed(values)
    ]
    result = np.empty(len(each), np.int64 if sizes.is_fixed(*each) else object)
    for position, value in enumerate(each):
        result[position] = value
    return result


def one_of(what: str, value: Any, choices: Any) -> Any:
    """Check an attribute against its choices. If those are a mapping, return what it maps to."""
    if value not in choices:
        raise ModelError(f"{what} is one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices[value] if isinstance(choices, Mapping) else value


def widened(g: Writer, data: Tensor) -> Tensor:
    """Return float16 as float32, for an operator that would round or overflow between its steps."""
    return g.cast(data, "float32") if data.dtype == "float16" else data


def as_scalar(g: Writer, value: Any, dtype: str) -> Tensor:
    """Return a number, or a tensor of one element, as a tensor of rank 0."""
    if isinstance(value, Tensor):
        return g.cast(g.Reshape(value, ints([])), dtype)
    (value,) = listed(value)
    return g.scalar(value, dtype)


def library(g: Writer, function: str, *operands: Tensor, outputs: Any = 0, **options: Any) -> Any:
    """Call one of the tensor expressions that the operator Library lists."""
    text = json.dumps(options, default=int)
    return g.Library(*operands, function=function, options=text, outputs=outputs or None)
