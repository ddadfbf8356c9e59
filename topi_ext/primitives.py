"""A primitive is a tensor expression that has schedules of its own, which know it by its tag.

Its formula still says what it computes, and serves any target that has no such schedule.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import te
from tvm.tirx import Expr

from topi_ext import tensors, transform
from topi_ext.sizes import Extent

_PRIMITIVE, _OPERAND = "primitive ", "operand"


class Primitive(NamedTuple):
    name: str
    parameters: dict[str, Any]
    operands: dict[str, te.Tensor]


def operand(role: str, x: te.Tensor) -> te.Tensor:
    """Return the view through which a primitive must read an operand."""
    return te.compute(x.shape, lambda *at: x(*at), role, _OPERAND)


def compute(
    name: str, parameters: dict[str, Any], shape: Sequence[Extent], element: Callable[..., Expr]
) -> te.Tensor:
    """Return the last stage of a primitive."""
    tag = _PRIMITIVE + json.dumps(parameters)
    return te.compute(list(map(transform.size, shape)), element, name, tag)


def match(tensor: te.Tensor) -> Primitive | None:
    if not tensor.op.tag.startswith(_PRIMITIVE):
        return None
    operands, waiting = {}, list(tensors.inputs_of(tensor.op))
    while waiting:
        if (op := waiting.pop().op).tag == _OPERAND:
            (operands[op.name],) = tensors.inputs_of(op)
        else:
            waiting += tensors.inputs_of(op)
    parameters = json.loads(tensor.op.tag.removeprefix(_PRIMITIVE))
    return Primitive(str(tensor.op.name), parameters, operands)
