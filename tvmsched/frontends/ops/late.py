"""A late call is one whose shapes wait for the model's inputs.

It is stored as one node, Late, that names an operator of the table. When a plan is compiled, the
definition runs on the importer's symbolic sizes, so one definition serves fixed and dynamic shapes.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from tvmsched.errors import Error, ModelError, NodeError, reason
from tvmsched.frontends.onnx import importer
from tvmsched.frontends.onnx.importer import Importer, Item
from tvmsched.frontends.ops import definitions  # noqa: F401  (it fills the table)
from tvmsched.frontends.ops.table import OPERATORS, Shortened, Tensor, Writer, flattened, ints
from tvmsched.frontends.ops.writer import OPSET
from tvmsched.graph.graph import dtype_of, shape_of


@dataclass(frozen=True)
class Computed:
    """This attribute is the value of a tensor."""

    tensor: Tensor


def frozen(value: Any) -> Any:
    """Return nested lists as tuples, which is how an attribute holds several numbers."""
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def write(
    g: Writer, name: str, operands: Sequence[Any], attributes: Mapping[str, Any], results: Any
) -> None:
    """Write a call that makes the tensors in `results`."""
    inputs, known = list[Tensor](), list[int]()

    def encoded(value: object) -> dict[str, int]:
        if not isinstance(value, Tensor | Computed):
            raise ModelError(f"the size {value} can't be an attribute: compute it from shape_of")
        known.extend([len(inputs)] * isinstance(value, Computed))
        inputs.append(value.tensor if isinstance(value, Computed) else value)
        return {"input": len(inputs) - 1}

    call = json.dumps([name, operands, list(attributes.items())], default=encoded)
    g.unconverted(
        "Late", inputs, flattened(results), call=call, **({"known": known} if known else {})
    )


def _expand(into: Importer, item: Item) -> list[Item]:
    node = into.node(item)
    g = Writer(into, f"({item.proto.output[0]})")
    g.name = item.proto.name

    def decoded(reference: Mapping[str, int]) -> Any:
        at = reference["input"]
        if at in node.get("known", ()):
            return frozen(node.parameter(at))
        return Tensor(item.proto.input[at], dtype_of(node[at]), shape_of(node[at]))

    try:
        name, operands, attributes = json.loads(node.get("call"), object_hook=decoded)
        made = OPERATORS[name](g, *operands, **{key: frozen(x) for key, x in attributes})
        pairs = list(zip(flattened(made), item.proto.output, strict=True))
    except Exception as error:  # an attribute may be anything
        if isinstance(error, Error) and repr(g.name) in str(error):
            raise
        raise NodeError(f"node {g.name!r} is not valid: {reason(error)}") from None

    def giving(result: Any, output: str) -> Item:
        if not isinstance(result, Shortened):
            return Item(helper.make_node("Identity", [result.name], [output], g.name), OPSET)
        operands = (
            result.padded,
            g.constant(np.zeros(1, np.int64)),
            g.Reshape(result.count, ints(1)),
        )
        return Item(helper.make_node("Slice", [x.name for x in operands], [output], g.name), OPSET)

    return [giving(*pair) for pair in pairs]


importer.WRITTEN_LATE["Late"] = _expand
