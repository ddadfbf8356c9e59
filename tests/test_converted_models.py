"""Whole models as ONNX Runtime's optimiser and quantisers write them, against ONNX Runtime."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import tvmsched as ts
from tests.nets import Net, assert_close, reference

pytestmark = pytest.mark.thorough


def _operators(proto):
    return {node.op_type for node in proto.graph.node}


def _sentences():
    ids = np.random.default_rng(0).integers(30522, size=(2, 21))
    mask = (np.arange(21) < [[21], [13]]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


def test_minilm_optimised_and_then_in_four_bits(minilm):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers import optimizer

    proto = optimizer.optimize_model(minilm, "bert", 12, 384, opt_level=0).model
    quantiser = MatMulNBitsQuantizer(proto, block_size=32, is_symmetric=False)
    quantiser.process()
    proto, feed = quantiser.model.model, _sentences()
    fused = {"Attention", "BiasGelu", "EmbedLayerNormalization", "SkipLayerNormalization"}
    assert _operators(proto) >= {*fused, "MatMulNBits"}
    assert_close(ts.compile(proto)(**feed), reference(proto, feed))


def _mobilenet():
    """MobileNetV2's first stages and its head, with seeded weights."""
    net = Net()

    def layer(x, channels, filters, size, stride=1, groups=1):
        weights = net.weight(filters, channels // groups, size, size) * np.float32(1.4)
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": groups}
        return net.Conv(x, weights, net.random(filters) / 9, **window)

    x, channels = net.Clip(layer(net.input((1, 3, 64, 64), "x"), 3, 32, 3, 2), 0.0, 6.0), 32
    for filters, stride in ((16, 1), (24, 2), (24, 1), (32, 2), (32, 1)):
        y = net.Clip(layer(x, channels, wide := 6 * channels, 1), 0.0, 6.0)
        y = layer(net.Clip(layer(y, wide, wide, 3, stride, wide), 0.0, 6.0), wide, filters, 1)
        x, channels = net.Add(x, y) if filters == channels else y, filters
    y = net.Gemm(
        net.Flatten(net.GlobalAveragePool(x)), net.weight(100, 32), net.random(100), transB=1
    )
    return net, onnx.shape_inference.infer_shapes(net.model(y))


def test_a_network_that_a_session_optimised(tmp_path):
    (net, proto), options = _mobilenet(), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "optimised.onnx")
    due = onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, net.feed)
    assert "FusedConv" in _operators(onnx.load(path))
    assert_close(ts.compile(path)(**net.feed), due)


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_a_network_quantised_statically(form, tmp_path):
    net, proto = _mobilenet()
    feeds = iter([net.feed, {"x": net.random(1, 3, 64, 64)}, None])
    quantization.quantize_static(
        proto,
        path := tmp_path / "quantised.onnx",
        SimpleNamespace(get_next=lambda: next(feeds)),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,  # or ONNX Runtime's own sums saturate on a CPU without VNNI
    )
    proto = onnx.load(path)
    assert ({"QLinearAdd", "QGemm"} <= _operators(proto)) == (form == "QOperator")
    (result,), (due,) = ts.compile(path)(**net.feed), reference(proto, net.feed)
    name = proto.graph.node[-1].input[1]
    (step,) = (onnx.numpy_helper.to_array(x) for x in proto.graph.initializer if x.name == name)
    # A value that lies between two steps may round to either.
    assert np.rint(np.abs(result - due) / step).max() <= 1
