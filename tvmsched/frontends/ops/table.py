"""The table of operators, and what their definitions are written with.

Each is defined in ONNX's operators. So it shares their checks and their lowering to Relax, and a
saved model needs no second encoding.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tvmsched.errors import ModelError
from tvmsched.frontends.relay.expr import Call, TupleCall, dtype_name

if TYPE_CHECKING:
    from tvmsched.frontends.ops.writer import Writer as Writer
else:
    Writer = Any

Definition = Callable[..., Any]
"""From a Writer, the operands and the attributes to a Tensor, or a list of them."""

OPERATORS: dict[str, Definition] = {}


@dataclass(eq=False)
class Tensor:
    """A value of the model being written. A variable's shape may still be unknown."""

    name: str
    dtype: str
    known_shape: tuple[int, ...] | None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.known_shape is None:
            raise ModelError(f"the variable {self.name!r} has no shape: give it shape=")
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, axis: int, extra: int = 0) -> int:
        """Counted from the front, of a tensor with `extra` more."""
        if not -self.rank - extra <= axis < self.rank + extra:
            raise ModelError(f"axis {axis} is out of range for rank {self.rank + extra}")
        return axis % (self.rank + extra)


def _plain(value: Any) -> Any:
    """Attributes that mean the same compare equal, and can't be changed afterwards."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(map(_plain, value))
    return dtype_name(value) if isinstance(value, type | np.dtype) else value


def operator(
    name: str, tensors: int = 1, *, several: bool = False
) -> Callable[[Definition], Callable[..., Any]]:
    """Define an operator whose first parameters are `tensors`, and get what builds its calls."""

    def register(definition: Definition) -> Callable[..., Any]:
        OPERATORS[name] = definition
        _, *parameters = inspect.signature(definition).parameters.values()
        signature = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])

        @functools.wraps(definition)
        def build(*args: Any, **kwargs: Any) -> Call:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise ModelError(f"{name}{signature}: {error}") from None
            bound.apply_defaults()
            given = list(bound.arguments.items())
            attributes = {key: _plain(value) for key, value in given[tensors:]}
            kind = TupleCall if several else Call
            return kind(name, (value for _, value in given[:tensors]), attributes)

        vars(build)["__signature__"] = signature
        build.__name__ = build.__qualname__ = name.rpartition(".")[2]
        return build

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
