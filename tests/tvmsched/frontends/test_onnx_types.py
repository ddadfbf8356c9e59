"""bfloat16 and the types of 8 bits and fewer, against ml_dtypes and ONNX's reference."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tvmsched as ts
from tests.nets import Net, python
from topi_ext import blocks
from tvmsched.runtime.plan.dtypes import NARROW

BFLOAT16 = ml_dtypes.bfloat16


def _element(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _assert_same(result, due):
    assert (result.dtype, result.shape) == (due.dtype, due.shape)
    np.testing.assert_array_equal(result.astype(np.float32), due.astype(np.float32))
    is_number = ~np.isnan(due.astype(np.float32))
    assert (np.signbit(result.astype(np.float32)) == np.signbit(due.astype(np.float32)))[
        is_number
    ].all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [x for x in NARROW if x != "float8_e8m0fnu"])
def test_every_value_and_every_tie(dtype):
    every = np.arange(1 << NARROW[dtype]).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    values = np.unique(every.astype(np.float32))
    ties = np.float32((values[1:].astype(float) + values[:-1]) / 2)
    near = [np.nextafter(ties, np.float32(x)) for x in (-np.inf, np.inf)]
    x = np.concatenate([values, ties, *near, np.float32([-0.0, 1e-30, 1e9, -np.inf])])
    x = x if dtype.startswith(("bfloat", "float8")) else x[np.abs(x) < 99]
    net = Net(opset=25)
    wide = net.Cast(net.input(every), to=1)
    narrow = net.Cast(net.input(x), to=_element(dtype), saturate=0)
    for result, due in zip(
        net.run(wide, narrow), (every.astype(np.float32), x.astype(dtype)), strict=True
    ):
        _assert_same(result, due)


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_bare_exponents(mode):
    net = Net(opset=25)
    x = np.float32([1, 1.25, 1.5, 1.75, 3e-20, 2.0**-126, 2.0**127, 3e38, np.nan])
    y = net.Cast(net.input(x), to=onnx.TensorProto.FLOAT8E8M0, round_mode=mode)
    proto = net.model(y, net.Cast(y, to=1))
    for pair in zip(
        ts.compile(proto)(x), ReferenceEvaluator(proto).run(None, net.feed), strict=True
    ):
        _assert_same(*pair)


def test_a_network_in_bfloat16_rounds_after_each_operator(ts_device):
    net = Net(opset=23)
    x, w = (net.rng.integers(-20, 20, shape).astype(BFLOAT16) for shape in ((5, 40), (40, 24)))
    bias = net.random(24).astype(BFLOAT16)
    y = net.Transpose(net.Relu(net.Add(net.MatMul(net.input(x), w), bias)))
    model = ts.compile(net.model(y), devices=ts_device, fallback=None)
    product = (x.astype(float) @ w.astype(float)).astype(BFLOAT16)
    due = np.maximum(product + bias, BFLOAT16(0)).T
    _assert_same(model(x)[0], due)
    _assert_same(model.run([ts.array(x, ts_device)], device=ts_device)[0].numpy(), due)
    assert (model.inputs[0].dtype, model.outputs[0].dtype) == ("bfloat16", "bfloat16")


def test_narrow_values_pass_through_loops_and_computed_shapes():
    net = Net(opset=23)
    x, step = net.input(np.ones(20, BFLOAT16)), np.full(20, 0.3, BFLOAT16)
    types = ("int64", ()), ("bool", ()), (BFLOAT16, (20,))
    body = net.subgraph(lambda _, going, y: [going, net.Add(y, step)], *types)
    total = net.Loop(net.input(9), "", x, body=body)
    (result,) = net.run(net.Slice(net.Mul(total, step), [0], net.input([7])))
    due = np.ones(20, BFLOAT16)
    for _ in range(9):
        due += step
    _assert_same(result, (due * step)[:7])


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float8_e4m3fn"])
def test_weights_stay_packed_in_a_saved_model(dtype, tmp_path):
    net = Net(opset=23)
    codes, scales = net.rng.integers(0, 8, (33, 7)).astype(dtype), net.random(3, 7)
    y = net.DequantizeLinear(codes, scales, axis=0, block_size=11)
    model = ts.compile(net.model(net.Cast(net.MatMul(net.input(np.eye(33, dtype="f")), y), to=16)))
    assert min(x.size for x in model._source.weights.values()) == 84
    assert max(x.size for x in model._source.weights.values()) == -(-231 * NARROW[dtype] // 8)
    model.save(path := tmp_path / "model.tvms")
    script = (
        "import sys, numpy, tvmsched as ts; (y,) = ts.load(sys.argv[1])(numpy.eye(33, dtype='f'))"
    )
    printed = python(script + "; print(y.dtype, (y.astype(float) + 0).tolist())", path)
    due = (codes.astype(np.float32) * scales.repeat(11, 0)).astype(BFLOAT16)
    assert printed.strip() == f"bfloat16 {(due.astype(float) + 0).tolist()}"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", blocks.FORMATS)
def test_blocks_of_gguf(name):
    net, form = Net(opset=29), blocks.FORMATS[name]
    data = net.input(net.rng.integers(0, 256, 6 * form.size, np.uint8))
    proto = net.model(
        net.DequantizePacked(data, format=f"gguf:{name}", shape=[3, 2 * form.elements])
    )
    _assert_same(*ts.compile(proto)(**net.feed), *ReferenceEvaluator(proto).run(None, net.feed))
