"""This module converts one node.

The node is first checked by ONNX's own type and shape inference, on the sizes of the call at hand.
Small constants and shapes are evaluated on the spot. The rest goes to a converter, TVM's unless
ours replaces it.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper
from tvm import ir, relax, te, tirx

from topi_ext import sizes
from topi_ext.sizes.facts import facts
from tvmsched.errors import Error, NodeError, reason
from tvmsched.frontends import custom
from tvmsched.frontends.onnx import folding, operators, support
from tvmsched.frontends.onnx.node import CONVERTERS, Node, Prefix, constant
from tvmsched.graph.graph import dtype_of, shape_of
from tvmsched.runtime.plan import Origin

# These round at most once. The rest work on float16 in float32, as ONNX Runtime does.
_EXACT_IN_HALF = (
    folding.FOLDED - {"Mod", "Pow", "Range", "ReduceProd", "ReduceSum", "Sum"}
) | frozenset(
    "BitCast DepthToSpace Dropout Identity Pad QuantizeLinear Shape Size SpaceToDepth".split()
)
_MOST_ELEMENTS = 1 << 40

Result: TypeAlias = relax.Expr | np.ndarray | Prefix
"""A result that is a NumPy array holds symbolic sizes."""


def convert(make: Callable[[], Node], origin: Origin) -> tuple[Node, list[Result], list[str]]:
    """Convert a node, and return the node as it was last made, its results, and their dtypes.

    The node is tried again whenever an attempt taught something about the symbolic dimensions. If
    an attempt fails and teaches nothing, the operands' sizes are fixed.
    """
    while True:
        learned, node = facts().learned, make()
        try:
            results, dtypes = _convert(node, origin)
        except Error as error:
            if facts().learned == learned and not fix_sizes(node, error):
                raise
        else:
            if facts().learned == learned:
                return node, results, dtypes


def fix_sizes(node: Node, why: Exception) -> bool:
    """Fix the operands' symbolic sizes at their present values, and return whether any existed."""
    learned = facts().learned
    shapes = (shape_of(x) for x in node.inputs if x is not None)
    held = (tuple(x.flat) for x in node.elements if x is not None and x.dtype == object)
    for size in (size for each in (*shapes, *held) for size in each):
        if isinstance(size, sizes.Size):
            int(size)
    if facts().learned > learned:
        logging.getLogger("tvmsched").info("%s is compiled for these sizes alone: %s", node, why)
    return facts().learned > learned


def _convert(node: Node, origin: Origin) -> tuple[list[Any], list[str]]:
    supplied = custom.find(node.operator, node.proto.domain)
    is_own = node.proto.domain == support.DOMAIN
    types = [] if supplied or is_own else infer(node)
    dtypes = [dtype for dtype, _ in types]
    operands = [x for x in node.inputs if x is not None]
    is_fixed = all(sizes.is_fixed(*shape_of(x)) for x in operands) and not folding.has_sizes(node)
    if types and is_fixed and all(shape is not None and 0 in shape for _, shape in types):
        return [constant(np.empty(shape or (), dtype)) for dtype, shape in types], dtypes
    try:
        if types and (folded := folding.fold(node, types)):
            return folded, dtypes
        with node.builder.converting(origin):
            node.inputs = [x if x is None else node.builder.made(x) for x in node.inputs]
            if supplied:
                results = _bind(node, _supplied(node, supplied))
            elif is_own:
                results = _bind(node, CONVERTERS[node.operator](node))
            else:
                results = _emit(node, dtypes)
            results = [_unless_empty(node, x) for x in results]
    except Error:
        raise
    except Exception as error:  # TVM raises many types
        given = ", ".join(str(shape_of(x)) for x in operands)
        raise NodeError(f"{node} can't be converted for {given}: {reason(error)}") from error
    for position in node.unread:
        raise node.unsupported(f"its input {node.proto.input[position]!r}")
    for result, due in zip(results, types, strict=False):
        _compare(node, result, *due)
    return results, dtypes


def _compare(node: Node, result: Result, due_dtype: str, due_shape: Any) -> None:
    if isinstance(result, np.ndarray):
        return
    value = result.padded if isinstance(result, Prefix) else result
    shape = sizes.examples(shape_of(value))
    # ONNX's inference and its specification differ on a pool's last window.
    is_due = due_shape in (shape, None) or node.get("ceil_mode")
    if due_dtype not in ("", dtype_of(value)) or not is_due:
        raise node.unsupported(f"these operands, which should give {due_dtype}{due_shape}")
    node.require(math.prod(shape) <= _MOST_ELEMENTS, f"{shape} is too large")


def _unless_empty(node: Node, result: Result) -> Result:
    """Replace an empty result by zeros. Symbolic sizes are positive, so an empty axis is fixed."""
    if isinstance(result, Prefix | np.ndarray | ir.GenericConst):
        return result
    shape, dtype = [x if x > 0 else int(x) for x in shape_of(result)], dtype_of(result)
    node.require(all(x >= 0 for x in shape), f"its result would have shape {shape}")
    return node.formula(shape, lambda *_: tirx.const(0, dtype)) if 0 in shape else result


def _emit(node: Node, dtypes: Sequence[str]) -> list[Result]:
    if node.operator not in _EXACT_IN_HALF:
        for position, value in enumerate(node.inputs):
            if value is not None and dtype_of(value) == "float16":
                node.inputs[position] = node.cast(value, "float32")
    if node.operator in operators.BROADCASTING:
        node.inputs = list(node.aligned(*node.inputs))

    def narrowed(result: Any) -> Result:
        if isinstance(result, Prefix):
            return Prefix(narrowed(result.padded), result.count, result.axis)
        return node.cast(result, "float16")

    results = _bind(node, CONVERTERS.get(node.operator, Node.by_tvm)(node))
    return [narrowed(x) if to == "float16" else x for x, to in zip(results, dtypes, strict=False)]


def _supplied(node: Node, compute: Callable[..., Any]) -> Any:
    def plain(value: Any) -> Any:
        return support.to_array(value) if isinstance(value, onnx.TensorProto) else value

    def define(*tensors: te.Tensor | None) -> Sequence[te.Tensor]:
        made = compute(*tensors, **{name: plain(node.get(name)) for name in node.attributes})
        made = made if isinstance(made, Sequence) else [made]
        if not (made and all(isinstance(each, te.Tensor) for each in made)):
            raise NodeError(f"the function registered for {node} must return te tensors")
        return made

    return node.te(define, *node.every())


def _bind(node: Node, result: Any) -> list[Result]:
    """Return a converter's result as a list, with each expression a variable or a constant."""
    if isinstance(result, np.ndarray):
        return [result if result.dtype == object else constant(result)]
    if isinstance(result, Prefix):
        return [Prefix(node.emit(result.padded), node.emit(result.count), result.axis)]
    if isinstance(result, list | ir.Tuple):
        return [each for field in result for each in _bind(node, field)]
    if not isinstance(result, ir.Var | ir.GenericConst):
        result = node.builder.emit(result)
    if isinstance(result.ty, ir.TupleType):
        return _bind(node, [ir.TupleGetItem(result, i) for i in range(len(result.ty.fields))])
    return [result]


def type_of(value: relax.Expr, shown: Callable[[Any], Any] = sizes.example) -> onnx.TypeProto:
    shape = [x if sizes.is_fixed(x) else shown(x) for x in shape_of(value)]
    return helper.make_tensor_type_proto(support.element_type(dtype_of(value)), shape)


def _as_inference_wants(node: Node, array: np.ndarray) -> np.ndarray:
    """Rewrite two forms of input that ONNX's inference refuses, though ONNX itself uses them."""
    if node.operator == "Range" and array.size == 1:
        return array.reshape(())
    return array.astype(np.int64) if node.operator == "Pad" and array.dtype == np.int32 else array


def infer(node: Node, outer: dict[str, onnx.TypeProto] | None = None) -> list[folding.Type]:
    """Return ONNX's type for each result. `outer` has the types of what subgraphs read."""
    types, data = dict(outer or {}), {}
    for name, value, elements in zip(node.proto.input, node.inputs, node.elements, strict=True):
        if value is not None:
            types[name] = type_of(value)
            if elements is not None:
                array = _as_inference_wants(node, folding.example(elements, dtype_of(value)))
                types[name] = helper.make_tensor_type_proto(
                    types[name].tensor_type.elem_type, array.shape
                )
                data[name] = onnx.numpy_helper.from_array(array)
    try:
        schema = onnx.defs.get_schema(node.operator, node.opset)
        opsets = [helper.make_opsetid("", node.opset)]
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, node.proto, types, data, None, opsets
        )
    except Exception as error:  # ONNX's checks raise many types
        given = ", ".join(f"{dtype_of(x)}{list(shape_of(x))}" for x in node.inputs if x is not None)
        raise NodeError(f"{node} is not valid on {given}: {reason(error)}") from None

    def result_type(name: str) -> folding.Type:
        tensor = inferred.get(name, onnx.TypeProto()).tensor_type
        shape = [size.dim_value for size in tensor.shape.dim if size.HasField("dim_value")]
        node.require(min(shape, default=0) >= 0, f"its result would have shape {shape}")
        is_known = tensor.HasField("shape") and len(shape) == len(tensor.shape.dim)
        dtype = tensor.elem_type and support.dtype_name(tensor.elem_type, f"the result of {node}")
        return dtype or "", tuple(shape) if is_known else None

    return list(map(result_type, node.proto.output))
