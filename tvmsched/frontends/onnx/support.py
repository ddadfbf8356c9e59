"""These functions walk ONNX graphs, read their types, and refuse what `allowed` doesn't list."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx

from tvmsched.errors import NodeError, UnsupportedError, reason
from tvmsched.frontends import custom
from tvmsched.frontends.onnx.allowed import ATTRIBUTES, BY_DEFINITION, DOMAIN, OLDEST_OPSET, OWN
from tvmsched.runtime.plan.dtypes import NARROW
from tvmsched.runtime.plan.signature import Dimension, Input

_PLAIN = {np.dtype(code).name for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()}
_DTYPES: dict[int, str] = {
    element: name
    for element in onnx.helper.get_all_tensor_dtypes()
    if (name := onnx.helper.tensor_dtype_to_np_dtype(element).name) in {*_PLAIN, *NARROW}
}
_ANONYMOUS = frozenset(("", "?", "None", "none", "-1"))
# ONNX Runtime writes these for one CPU, with weights in an order that the file doesn't state.
_FOR_ONE_CPU = "com.microsoft.nchwc"


def domain_of(operator: str) -> str | None:
    return DOMAIN if operator in OWN else None


def operator_of(node: onnx.NodeProto) -> str:
    """Return a node's operator, with its domain before it unless that is the default or ours."""
    is_plain = node.domain in ("", "ai.onnx", DOMAIN)
    return str(node.op_type if is_plain else f"{node.domain}.{node.op_type}")


def dtype_name(element_type: int, holder: str) -> str:
    if element_type not in _DTYPES:
        known = element_type in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(element_type).lower() if known else element_type
        raise UnsupportedError(
            f"{holder} has the type {name}; tvmsched takes bool, integers and real floats"
        )
    return _DTYPES[element_type]


def element_type(dtype: str) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def to_array(tensor: onnx.TensorProto) -> np.ndarray:
    """Return the values of a tensor that is held inside the program, not as external data."""
    dtype_name(tensor.data_type, f"the tensor {tensor.name!r}")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise UnsupportedError(f"the tensor {tensor.name!r} of an attribute has external data")
    try:
        return onnx.numpy_helper.to_array(tensor)
    except ValueError as error:
        raise NodeError(f"the tensor {tensor.name!r} is malformed: {reason(error)}") from None


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def defined(graph: onnx.GraphProto) -> set[str]:
    given = {*(x.name for x in graph.input), *(x.name for x in graph.initializer)}
    return given | {name for node in graph.node for name in node.output if name}


def mentions(node: onnx.NodeProto) -> list[str]:
    """Return the names that a node reads, in its subgraphs too."""
    names = list(filter(None, node.input))
    for graph in subgraphs(node):
        own, read = defined(graph), (x for inner in graph.node for x in mentions(inner))
        names += (x for x in (*read, *(output.name for output in graph.output)) if x not in own)
    return names


def body_versions(schema: Any) -> tuple[list[int], list[int]]:
    """Return the opsets where an operator has a fixed body, and those with one for each call."""
    return schema.function_opset_versions, schema.context_dependent_function_opset_versions


def attributes_of(operator: str, opset: int) -> Collection[str] | None:
    """Return the attributes that a converter or ONNX's definition handles; None without either."""
    if operator in ATTRIBUTES:
        return ATTRIBUTES[operator]
    if operator not in BY_DEFINITION or not onnx.defs.has(operator, opset, ""):
        return None
    schema = onnx.defs.get_schema(operator, opset)
    return schema.attributes.keys() if any(body_versions(schema)) else None


def all_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def is_obsolete(operator: str, opset: int) -> bool:
    try:
        return (
            opset < OLDEST_OPSET
            and onnx.defs.get_schema(operator, OLDEST_OPSET).since_version > opset
        )
    except onnx.defs.SchemaError:  # it is newer than that
        return False


def check(graph: onnx.GraphProto | onnx.FunctionProto, opset: int) -> None:
    """Refuse a graph that has anything unsupported, listing all such things in one error."""
    missing: dict[str, list[str]] = defaultdict(list)
    for node in all_nodes(graph):
        if compute := custom.find(node.op_type, node.domain):
            for name in (x.name for x in node.attribute if not custom.takes(compute, x.name)):
                missing[f"{node.op_type} with {name}, which its function lacks"].append(node.name)
        elif node.domain == domain_of(node.op_type):
            continue
        elif node.domain == _FOR_ONE_CPU:
            raise UnsupportedError(
                f"ONNX Runtime optimised it for one kind of CPU ({_FOR_ONE_CPU}): use the original "
                "file, or save it at the level ORT_ENABLE_EXTENDED"
            )
        elif (handled := attributes_of(operator_of(node), opset)) is None:
            missing[operator_of(node)].append(node.name)
        elif is_obsolete(operator_of(node), opset):
            missing[f"{node.op_type} of opset {opset}"].append(node.name)
        else:
            for attribute in node.attribute:
                if attribute.name not in handled:
                    missing[f"{node.op_type} with {attribute.name}"].append(node.name)
    if missing:
        listed = ", ".join(
            f"{what} (node {names[0]!r}{f' and {len(names) - 1} more' if names[1:] else ''})"
            for what, names in sorted(missing.items())
        )
        raise UnsupportedError(
            f"unsupported operators: {listed}. Export the model with only those in docs/onnx.md, "
            "or supply them with ts.register_op"
        )


def spec_of(value: onnx.ValueInfoProto) -> Input:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"input {value.name!r} is no tensor, nor a sequence of tensors")
    tensor = value.type.tensor_type
    dtype = dtype_name(tensor.elem_type, f"input {value.name!r}")

    def dimension(size: onnx.TensorShapeProto.Dimension) -> Dimension:
        if size.HasField("dim_value"):
            return size.dim_value if size.dim_value >= 0 else None
        return None if size.dim_param in _ANONYMOUS else str(size.dim_param)

    shape = tuple(map(dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Input(value.name, dtype, shape)
