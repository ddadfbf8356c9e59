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

from topi_ext import narrow, sizes
from topi_ext.sizes.facts import facts
from tvmsched.errors import Error, NodeError, reason
from tvmsched.frontends import custom
from tvmsched.frontends.onnx import folding, operators, qdq, support
from tvmsched.frontends.onnx.node import CONVERTERS, Node, Prefix
from tvmsched.graph.graph import dtype_of, shape_of
from tvmsched.runtime.plan import Origin
from tvmsched.runtime.plan.dtypes import NARROW, carrier

# These round at most once. The rest work on float16 in float32, as ONNX Runtime does.
_EXACT_IN_HALF = (
    folding.FOLDED - {"Mod", "Pow", "Range", "ReduceProd", "ReduceSum", "Sum"}
) | frozenset(
    "BitCast DepthToSpace Dropout Identity Pad QuantizeLinear Shape Size SpaceToDepth".split()
)
# These only move elements, and so work on the bits of a narrow type.
_MOVING = frozenset(
    """
    BitCast Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape Shape
    SequenceJoin Size Slice SpaceToDepth Split SplitToSequence Squeeze Tile Transpose Unsqueeze
    Where
    """.split()
)
# ONNX's inference rounds these operators' sizes otherwise than ONNX Runtime, which we follow.
_SIZED_HERE = frozenset("AveragePool LpPool MaxPool Range Resize Upsample".split())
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
    supplied = custom.find(node.proto.op_type, node.proto.domain)
    is_own = node.proto.domain not in ("", "ai.onnx")
    types = [] if supplied or is_own else infer(node)
    dtypes = [dtype for dtype, _ in types]
    operands = [x for x in node.inputs if x is not None]
    is_exact = node.operator == "Range" and "int" in dtypes[0] if types else False
    if (
        node.operator in _SIZED_HERE
        and not is_exact
        and all(0 not in sizes.examples(shape_of(x)) for x in operands)
    ):
        types = [(dtype, None) for dtype in dtypes]
    is_plain = NARROW.keys().isdisjoint((*dtypes, *map(dtype_of, operands)))
    is_fixed = all(sizes.is_fixed(*shape_of(x)) for x in operands) and not folding.has_sizes(node)
    if types and is_fixed and all(shape is not None and 0 in shape for _, shape in types):
        return [node.constant(np.empty(shape or (), dtype)) for dtype, shape in types], dtypes
    try:
        if types and is_plain and (folded := folding.fold(node, types)):
            return folded, dtypes
        with node.builder.converting(origin):
            node.inputs = [x if x is None else node.builder.made(x) for x in node.inputs]
            if supplied:
                results = _bind(node, _supplied(node, supplied))
            elif is_own and node.operator in _MOVING:
                results = _emit(node, [node.dtype(), "int64"])
            elif is_own:
                results = _bind(node, CONVERTERS[node.operator](node))
            else:
                results = _emit(node, dtypes)
            results = [_unless_empty(node, x) for x in results]
            dtypes = dtypes or [_dtype_of_sizes(node)] * len(results)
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


def _dtype_of_sizes(node: Node) -> str:
    """Return the type of the symbolic sizes that an operator with no schema may give."""
    return node.dtype() if node.operator == "Require" else "int64"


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
    if 0 not in shape:
        return result
    zeros = node.formula(shape, lambda *_: tirx.const(0, carrier(dtype)))
    return node.builder.retyped(zeros, dtype)


def _emit(node: Node, dtypes: Sequence[str]) -> list[Result]:
    is_moving = node.operator in _MOVING

    def widened(value: relax.Expr) -> relax.Expr:
        if (dtype := dtype_of(value)) in NARROW and is_moving:
            return node.builder.retyped(value, carrier(dtype))
        if dtype in NARROW and node.operator not in ("Cast", "CastLike", "QuantizeLinear"):
            return node.cast(value, narrow.wider(dtype))
        is_half = dtype == "float16" and node.operator not in _EXACT_IN_HALF
        return node.cast(value, "float32") if is_half else value

    node.inputs = [x if x is None else widened(x) for x in node.inputs]
    if node.operator in operators.BROADCASTING:
        node.inputs = list(node.aligned(*node.inputs))

    def narrowed(result: Any, dtype: str) -> Result:
        if isinstance(result, Prefix):
            return Prefix(narrowed(result.padded, dtype), result.count, result.axis)
        if dtype in NARROW and is_moving:
            return node.builder.retyped(result, dtype)
        return node.cast(result, dtype) if dtype in ("float16", *NARROW) else result

    results = _bind(
        node, qdq.converted(node, lambda x: _bind(x, CONVERTERS.get(x.operator, Node.by_tvm)(x)))
    )
    return [narrowed(x, to) for x, to in zip(results, dtypes, strict=False)]


def _supplied(node: Node, compute: Callable[..., Any]) -> Any:
    def plain(value: Any) -> Any:
        return support.to_array(value) if isinstance(value, onnx.TensorProto) else value

    def define(*tensors: te.Tensor | None) -> Sequence[te.Tensor]:
        made = compute(*tensors, **{name: plain(node.get(name)) for name in node.attributes})
        made = made if isinstance(made, Sequence) else [made]
        if not (made and all(isinstance(each, te.Tensor) for each in made)):
            raise NodeError(f"the function registered for {node} must return te tensors")
        return made

    given = (
        x if x is None or dtype_of(x) not in NARROW else node.cast(x, narrow.wider(dtype_of(x)))
        for x in node.every()
    )
    return node.te(define, *given)


def _bind(node: Node, result: Any) -> list[Result]:
    """Return a converter's result as a list, with each expression a variable or a constant."""
    if isinstance(result, np.ndarray):
        return [result if result.dtype == object else node.constant(result)]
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
        domains = {x.domain for x in support.all_nodes(onnx.GraphProto(node=[node.proto]))} - {""}
        opsets = [
            helper.make_opsetid("", node.opset),
            *(helper.make_opsetid(x, 1) for x in domains),
        ]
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
