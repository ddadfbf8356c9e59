"""This module holds the table of operators, and the helpers that their definitions use.

Each operator is defined in ONNX's operators. So it shares their checks and their lowering to Relax,
and a saved model needs no second encoding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmsched.frontends.ops.writer import Tensor as Tensor
from tvmsched.frontends.ops.writer import Writer as Writer

Definition = Callable[..., Any]
"""A definition takes a Writer, the operands and the attributes, and returns a Tensor or a list."""

OPERATORS: dict[str, Definition] = {}
OPERAND_COUNTS: dict[str, int] = {}


def operator(name: str, operands: int = 1) -> Callable[[Definition], Definition]:
    """Add a definition to the table. `operands` counts its parameters that take tensors."""

    def register(definition: Definition) -> Definition:
        OPERATORS[name], OPERAND_COUNTS[name] = definition, operands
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
    return np.array([int(each.__index__()) for each in listed(values)], np.int64)
