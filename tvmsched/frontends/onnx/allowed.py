"""This module lists the operators and attributes that are known to convert correctly.

Anything else is refused. TVM's importer accepts more, but it skips the attributes that it doesn't
know and takes no notice of an operator's domain, which gives wrong numbers.
"""

from __future__ import annotations

# Before this, broadcasting and several operators were defined differently.
OLDEST_OPSET = 7

_WINDOW = "auto_pad dilations kernel_shape pads strides"
_REDUCE = "axes keepdims noop_with_empty_axes"
_RECURRENT = "activation_alpha activation_beta activations clip direction hidden_size layout"
_PLAIN = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil
    Cos Cosh Det Div Equal Erf Exp Expand Floor GlobalAveragePool GlobalMaxPool Greater
    GreaterOrEqual
    HardSwish Identity IsNaN Less LessOrEqual Log MatMul Max Mean Min Mish Mul Neg Not Or PRelu Pow
    Reciprocal Relu Round Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Sub Sum Tan Tanh
    Tile Where Xor
    DynamicQuantizeLinear Expm1 Log1p MatMulInteger NonZero QLinearMatMul
    OptionalGetElement OptionalHasElement SequenceAt SequenceConstruct SequenceErase SequenceInsert
    SequenceLength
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
    "Cast": "to saturate round_mode",
    "CastLike": "saturate round_mode",
    "Celu": "alpha",
    "Clip": "min max",
    "Col2Im": "dilations pads strides",
    "Compress": "axis",
    "Concat": "axis",
    "ConcatFromSequence": "axis new_axis",
    "Constant": "value value_float value_floats value_int value_ints",
    "ConstantOfShape": "value",
    "Conv": f"{_WINDOW} group",
    "ConvInteger": f"{_WINDOW} group",
    "ConvTranspose": f"{_WINDOW} group output_padding output_shape",
    "CumProd": "exclusive reverse",
    "CumSum": "exclusive reverse",
    "DeformConv": "dilations group kernel_shape offset_group pads strides",
    "DepthToSpace": "blocksize mode",
    "DequantizeLinear": "axis block_size output_dtype",
    "DequantizePacked": "format output_dtype shape",
    "DFT": "axis inverse onesided",
    "Dropout": "ratio seed",
    "Einsum": "equation",
    "Elu": "alpha",
    "EyeLike": "dtype k",
    "Flatten": "axis",
    "Gather": "axis",
    "GatherElements": "axis",
    "GatherND": "batch_dims",
    "GeGLU": "approximate",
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
    "MelWeightMatrix": "output_datatype",
    "Mod": "fmod",
    "NonMaxSuppression": "center_point_box",
    "OneHot": "axis",
    "Optional": "type",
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
    "Scan": """body directions num_scan_inputs scan_input_axes scan_input_directions
        scan_output_axes scan_output_directions""",
    "Scatter": "axis",
    "ScatterElements": "axis reduction",
    "ScatterND": "reduction",
    "Selu": "alpha gamma",
    "SequenceEmpty": "dtype",
    "SequenceMap": "body",
    "Shape": "start end",
    "SimplifiedLayerNormalization": "axis epsilon stash_type",
    "Slice": "axes ends starts",
    "Softmax": "axis",
    "SpaceToDepth": "blocksize mode",
    "Split": "axis num_outputs split",
    "SplitToSequence": "axis keepdims",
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
_HEADS = "mask_filter_value num_heads scale unidirectional"
_ATTENTION = f"{_HEADS} do_rotary past_present_share_buffer"
_MICROSOFT = dict.fromkeys(
    """
    BiasGelu DynamicQuantizeMatMul FastGelu Gelu MatMulIntegerToFloat QLinearAdd QLinearMul
    QLinearSigmoid QLinearWhere
    """.split(),
    "",
) | {
    "Attention": f"{_ATTENTION} qkv_hidden_sizes rotary_embedding_dim",
    "DequantizeLinear": "axis",
    "DynamicQuantizeLSTM": f"{_RECURRENT} input_forget",
    "EmbedLayerNormalization": "epsilon mask_index_type",
    "FusedConv": f"{_WINDOW} activation activation_params group",
    "FusedGemm": "activation activation_alpha activation_beta alpha beta transA transB",
    "FusedMatMul": "alpha transA transB transBatchA transBatchB",
    "GatherBlockQuantized": "bits block_size gather_axis quantize_axis",
    "GroupQueryAttention": """causal do_rotary k_quant_type kv_cache_bit_width kv_num_heads
        local_window_size num_heads qk_norm_epsilon qk_output rotary_interleaved scale
        sliding_window_cache smooth_softmax softcap v_quant_type""",
    "MatMulNBits": "K N accuracy_level bits block_size weight_prepacked",
    "MultiHeadAttention": _HEADS,
    "NhwcMaxPool": f"{_WINDOW} ceil_mode",
    "QAttention": _ATTENTION,
    "QEmbedLayerNormalization": "epsilon",
    "QGemm": "alpha transA transB",
    "QLinearAveragePool": f"{_WINDOW} ceil_mode channels_last count_include_pad",
    "QLinearConcat": "axis",
    "QLinearConv": f"{_WINDOW} channels_last group",
    "QLinearGlobalAveragePool": "channels_last",
    "QLinearLeakyRelu": "alpha",
    "QLinearSoftmax": "axis opset",
    "QuantizeLinear": "axis",
    "QuickGelu": "alpha",
    "RotaryEmbedding": "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
    "SkipLayerNormalization": "epsilon",
    "SkipSimplifiedLayerNormalization": "epsilon",
}
_TREES = """
    base_values base_values_as_tensor nodes_falsenodeids nodes_featureids nodes_hitrates
    nodes_hitrates_as_tensor nodes_missing_value_tracks_true nodes_modes nodes_nodeids nodes_treeids
    nodes_truenodeids nodes_values nodes_values_as_tensor post_transform
"""
_ML = {
    "ArrayFeatureExtractor": "",
    "Binarizer": "threshold",
    "Imputer": """imputed_value_floats imputed_value_int64s replaced_value_float
        replaced_value_int64""",
    "LinearClassifier": """classlabels_ints classlabels_strings coefficients intercepts multi_class
        post_transform""",
    "LinearRegressor": "coefficients intercepts post_transform targets",
    "Normalizer": "norm",
    "Scaler": "offset scale",
    "TreeEnsemble": """aggregate_function leaf_targetids leaf_weights membership_values n_targets
        nodes_falseleafs nodes_falsenodeids nodes_featureids nodes_hitrates
        nodes_missing_value_tracks_true nodes_modes nodes_splits nodes_trueleafs nodes_truenodeids
        post_transform tree_roots""",
    "TreeEnsembleClassifier": f"""{_TREES} class_ids class_nodeids class_treeids class_weights
        class_weights_as_tensor classlabels_int64s classlabels_strings""",
    "TreeEnsembleRegressor": f"""{_TREES} aggregate_function n_targets target_ids target_nodeids
        target_treeids target_weights target_weights_as_tensor""",
    "ZipMap": "classlabels_int64s classlabels_strings",
}
ATTRIBUTES = {
    prefix + operator: frozenset(names.split())
    for prefix, table in (
        ("", dict.fromkeys(_PLAIN.split(), "") | _WITH_ATTRIBUTES),
        ("com.microsoft.", _MICROSOFT),
        ("ai.onnx.ml.", _ML),
    )
    for operator, names in table.items()
}
"""An operator of another domain than the default is listed with that before its name."""

BY_DEFINITION = frozenset(
    """
    AffineGrid BlackmanWindow CausalConvWithState CenterCropPad GroupedMatMul
    HammingWindow HannWindow LinearAttention MeanVarianceNormalization NegativeLogLikelihoodLoss
    Pack RotaryEmbedding Shrink SoftmaxCrossEntropyLoss SwiGLU Swish Unpack
    """.split()
)
"""These operators are expanded into the others that ONNX defines them by."""

DOMAIN = "tvmsched"
OWN = (
    *("Attend", "Descend", "Fold", "Gradient", "Require", "ResizeTo", "SequenceJoin"),
    *("Maths", "Matrix", "Recurrence", "Running", "Search"),
    *("Late", "Library", "Padded"),
    *("CachedAttention", "PackedGather", "PackedMatMul", "UpdateCache"),
    # These are in ONNX too, but only in its newest opsets.
    *("Expm1", "Log1p"),
    # Ours of these take each sequence as two tensors.
    *("ConcatFromSequence", "SplitToSequence", "SequenceAt", "SequenceConstruct"),
    *("SequenceErase", "SequenceInsert", "SequenceLength"),
)

RANDOM = frozenset(
    "Bernoulli RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)
