"""This module lists the operators and attributes that are known to convert correctly.

Anything else is refused. TVM's importer accepts more, but it skips the attributes that it doesn't
know and takes no notice of an operator's domain, which gives wrong numbers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx

from tvmsched.errors import NodeError, UnsupportedError, reason
from tvmsched.frontends import custom

# Before this, broadcasting and several operators were defined differently.
OLDEST_OPSET = 7

_WINDOW = "auto_pad dilations kernel_shape pads strides"
_REDUCE = "axes keepdims noop_with_empty_axes"
_RECURRENT = "activation_alpha activation_beta activations clip direction hidden_size layout"
_PLAIN = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil
    Cos Cosh Div Equal Erf Exp Expand Floor GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
    HardSwish Identity IsNaN Less LessOrEqual Log MatMul Max Mean Min Mish Mul Neg Not Or PRelu Pow
    Reciprocal Relu Round Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Sub Sum Tan Tanh
    Tile Where Xor
    DynamicQuantizeLinear Expm1 Log1p MatMulInteger NonZero OptionalGetElement OptionalHasElement
    QLinearMatMul
"""
_WITH_ATTRIBUTES = {
    "ArgMax": "axis keepdims select_last_index",
    "ArgMin": "axis keepdims select_last_index",
    "Attention": """is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode
        right_window_size scale softcap softmax_precision""",
    "AveragePool": f"{_WINDOW} ceil_mode count_include_pad",
    "BatchNormalization": "epsilon momentum spatial training_mode",
    "Bernoulli": "dtype seed",
    "BitCast": "to",
    "BitShift": "direction",
    "Cast": "to saturate round_mode",  # the last two concern only 8-bit floats, which are refused
    "CastLike": "saturate round_mode",
    "Celu": "alpha",
    "Clip": "min max",
    "Col2Im": "dilations pads strides",
    "Compress": "axis",
    "Concat": "axis",
    "Constant": "value value_float value_floats value_int value_ints",
    "ConstantOfShape": "value",
    "Conv": f"{_WINDOW} group",
    "ConvInteger": f"{_WINDOW} group",
    "ConvTranspose": f"{_WINDOW} group output_padding output_shape",
    "CumProd": "exclusive reverse",
    "CumSum": "exclusive reverse",
    "DepthToSpace": "blocksize mode",
    "DequantizeLinear": "axis block_size output_dtype",
    "DFT": "axis inverse onesided",
    "Dropout": "ratio seed",
    "Einsum": "equation",
    "Elu": "alpha",
    "EyeLike": "dtype k",
    "Flatten": "axis",
    "Gather": "axis",
    "GatherElements": "axis",
    "GatherND": "batch_dims",
    "Gelu": "approximate",
    "Gemm": "alpha beta transA transB",
    "GlobalLpPool": "p",
    "GridSample": "align_corners mode padding_mode",
    "GroupNormalization": "epsilon num_groups stash_type",
    "GRU": f"{_RECURRENT} linear_before_reset",
    "Hardmax": "axis",
    "HardSigmoid": "alpha beta",
    "If": "then_branch else_branch",
    "InstanceNormalization": "epsilon",
    "IsInf": "detect_negative detect_positive",
    "LayerNormalization": "axis epsilon stash_type",
    "LeakyRelu": "alpha",
    "LogCumSumExp": "axis",
    "LogSoftmax": "axis",
    "Loop": "body",
    "LpNormalization": "axis p",
    "LpPool": f"{_WINDOW} ceil_mode p",
    "LRN": "alpha beta bias size",
    "LSTM": f"{_RECURRENT} input_forget",
    "MaxPool": f"{_WINDOW} ceil_mode storage_order",
    "MaxUnpool": "kernel_shape pads strides",
    "Mod": "fmod",
    "NonMaxSuppression": "center_point_box",
    "OneHot": "axis",
    "Pad": "mode pads value",
    "QLinearConv": f"{_WINDOW} group",
    "QuantizeLinear": "axis block_size output_dtype precision saturate",
    "RandomNormal": "dtype mean scale seed shape",
    "RandomNormalLike": "dtype mean scale seed",
    "RandomUniform": "dtype high low seed shape",
    "RandomUniformLike": "dtype high low seed",
    "Range": "stash_type",
    "ReduceL1": _REDUCE,
    "ReduceL2": _REDUCE,
    "ReduceLogSum": _REDUCE,
    "ReduceLogSumExp": _REDUCE,
    "ReduceMax": _REDUCE,
    "ReduceMean": _REDUCE,
    "ReduceMin": _REDUCE,
    "ReduceProd": _REDUCE,
    "ReduceSum": _REDUCE,
    "ReduceSumSquare": _REDUCE,
    "Reshape": "allowzero",
    "Resize": "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside "
    "extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
    "ReverseSequence": "batch_axis time_axis",
    "RMSNormalization": "axis epsilon stash_type",
    "RNN": _RECURRENT,
    "RoiAlign": "coordinate_transformation_mode mode output_height output_width sampling_ratio "
    "spatial_scale",
    "Scan": "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes "
    "scan_output_directions",
    "Scatter": "axis",
    "ScatterElements": "axis reduction",
    "ScatterND": "reduction",
    "Selu": "alpha gamma",
    "Shape": "start end",
    "Slice": "axes ends starts",
    "Softmax": "axis",
    "SpaceToDepth": "blocksize mode",
    "Split": "axis num_outputs split",
    "Squeeze": "axes",
    "STFT": "onesided",
    "TensorScatter": "axis mode",
    "ThresholdedRelu": "alpha",
    "TopK": "axis k largest sorted",
    "Transpose": "perm",
    "Trilu": "upper",
    "Unique": "axis sorted",
    "Unsqueeze": "axes",
    "Upsample": "mode scales",
}
ATTRIBUTES = {
    operator: frozenset(names.split())
    for operator, names in (dict.fromkeys(_PLAIN.split(), "") | _WITH_ATTRIBUTES).items()
}

BY_DEFINITION = frozenset(
    """
    AffineGrid BlackmanWindow CausalConvWithState CenterCropPad GroupedMatMul
    HammingWindow HannWindow LinearAttention MeanVarianceNormalization NegativeLogLikelihoodLoss
    Pack RotaryEmbedding Shrink SoftmaxCrossEntropyLoss SwiGLU Swish Unpack
    """.split()
)
"""These operators are expanded into the others that ONNX defines them by."""

DOMAIN = "tvmsched"
# The last two are in ONNX too, but only in its newest opsets.
_OWN = ("Attend", "Fold", "Gradient", "Expm1", "Log1p")

RANDOM = frozenset(
    "Bernoulli RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)

_DTYPES: dict[int, str] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype.name
    for dtype in map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split())
}


def domain_of(operator: str) -> str | None:
    return DOMAIN if operator in _OWN else None


def dtype_name(element_type: int, holder: str) -> str:
    if element_type not in _DTYPES:
        known = element_type in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(element_type).lower() if known else element_type
        raise UnsupportedError(
            f"{holder} has the type {name}; tvmsched takes bool, integers and float16, 32 and 64"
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
        elif node.domain not in ("", "ai.onnx"):
            missing[f"{node.domain}.{node.op_type}"].append(node.name)
        elif (handled := attributes_of(node.op_type, opset)) is None:
            missing[node.op_type].append(node.name)
        elif is_obsolete(node.op_type, opset):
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
