"""The table of operators, and what their definitions are written with.

Each is defined in ONNX's operators. So it shares their checks and their lowering to Relax, and a
saved model needs no second encoding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmsched.frontends.ops.writer import Tensor as Tensor
from tvmsched.frontends.ops.writer import Writer as Writer

Definition = Callable[..., Any]
"""From a Writer, the operands and the attributes to a Tensor, or a list of them."""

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
    """By one operand, given a gradient for each result. It is derived as index notation's are."""
    body = g.body(forward, operands)
    return g.Gradient(*operands, *heads, body=body, count=len(operands), position=position)


def listed(value: Any, count: int | None = None) -> list[Any]:
    """A number or several as a list; of `count`, if one is to stand for all."""
    values = list(value) if isinstance(value, tuple | list) else [value]
    return values * count if count and len(values) == 1 else values


def ints(values: Any) -> np.ndarray:
    return np.array([int(each.__index__()) for each in listed(values)], np.int64)
