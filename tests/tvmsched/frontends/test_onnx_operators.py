from pathlib import Path

import numpy as np
import onnx
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close

SHARED_CASES = Path(__file__).parents[4] / "shared" / "onnx-cases"


@pytest.mark.parametrize(
    "name",
    [
        "conv_transpose_output_shape",
        "lstm_forward",
        "pow_mixed_types",
        "relu_keeps_nan",
        "resize_fractional_scale",
        "topk_runtime_k",
    ],
)
@pytest.mark.skipif(not SHARED_CASES.exists(), reason="needs ../shared")
def test_models_that_stock_tvm_gets_wrong(name):
    feed = dict(np.load(SHARED_CASES / f"{name}.npz"))
    expected = feed.pop("expected")
    assert_close(ts.compile(SHARED_CASES / f"{name}.onnx")(**feed), [expected])


INDEXING = {
    "Gather": lambda net, x, i: net.Gather(x, i, axis=1, name="pick"),
    "GatherElements": lambda net, x, i: net.GatherElements(x, i, axis=1, name="pick"),
    "GatherND": lambda net, x, i: net.GatherND(x, i, name="pick"),
    "ScatterElements": lambda net, x, i: net.ScatterElements(
        x, i, net.random(1, 2), axis=1, name="pick"
    ),
    "ScatterND": lambda net, x, i: net.ScatterND(x, i, net.random(1), name="pick"),
}


@pytest.mark.parametrize("operator", INDEXING)
def test_an_index_out_of_range(operator):
    net = Net()
    x, ids = net.input((3, 5)), net.input(np.array([[2, -5]]), "ids")
    model = net.check(INDEXING[operator](net, x, net.Add(ids, np.int64(0))))
    for bad in (5, -6, 2**40, -(2**63)):
        with pytest.raises(ts.InputError, match=f"index {bad} .* size 5.*'pick'.*'ids'"):
            model(net.feed[x], np.array([[0, bad]]))
    assert np.isfinite(model(**net.feed)[0]).all()


@pytest.mark.parametrize("shape", [(3, 4, 5), ("n", 4, "m")], ids=str)
def test_one_constant_index(shape):
    net = Net()
    x = net.input((3, 4, 5), "x", shape)
    picked = [net.Gather(x, np.int64(i), axis=axis) for i, axis in ((2, 0), (-1, 1), (-5, -1))]
    net.check(*picked, net.Relu(net.Gather(picked[1], np.int64(1), axis=1)))


def test_a_constant_index_out_of_range():
    net = Net()
    for data in (net.input((3,)), net.random(3)):
        with pytest.raises(ts.ModelError, match="'pick'"):
            net.run(net.Gather(data, [3], name="pick"))


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_integer_division(dtype):
    net = Net()
    low = np.iinfo(dtype).min
    a, b = np.array([[7, -7, 7, -7, low, 9], [2, 2, -2, -2, -1, -1]]).astype(dtype)
    x, y = net.input(a), net.input(b, "divisor")
    model = ts.compile(net.model(net.Div(x, y), net.Mod(x, y), net.Mod(x, y, fmod=1)))
    with np.errstate(all="ignore"):
        assert_close(model(a, b), [(a - np.fmod(a, b)) // b, a % b, np.fmod(a, b)])
    with pytest.raises(ts.InputError, match=r"divided by zero.*'divisor'"):
        model(a, b * 0)


def test_integer_powers_are_exact():
    net = Net()
    bases, powers = [3, -2, 7, 0, -1, -1, 1], [39, 63, 0, 5, 101, 100, 999]
    (result,) = net.run(net.Pow(net.input(np.array(bases)), net.input(np.array(powers))))
    assert result.tolist() == list(map(pow, bases, powers))


@pytest.mark.parametrize(
    "operator", "Acos Asin Atan Atanh Asinh Sinh Cosh Tan Sin Cos Tanh".split()
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_trigonometry(operator, dtype):
    net = Net()
    x = np.concatenate([np.linspace(-0.999, 0.999, 201), [1e-6, np.nan]]).astype(dtype)
    expected = getattr(np, operator.lower())(x)
    (result,) = net.run(getattr(net, operator)(net.input(x)))
    np.testing.assert_allclose(result, expected, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding(auto_pad):
    net = Net()
    x = net.input((1, 3, 10, 7))
    options = {"auto_pad": auto_pad, "strides": [2, 3], "kernel_shape": [3, 4]}
    net.check(
        net.Conv(x, net.weight(5, 3, 3, 4), **options),
        net.ConvTranspose(x, net.weight(3, 5, 3, 4), **options),
        net.MaxPool(x, **options),
        net.AveragePool(x, **options),
    )


def test_transposed_convolution_with_every_attribute():
    net = Net()
    options = {
        "strides": [3, 2],
        "dilations": [1, 2],
        "pads": [1, 0, 0, 2],
        "output_padding": [2, 1],
    }
    x = net.input((2, 6, 5, 4))
    net.check(net.ConvTranspose(x, net.weight(6, 5, 3, 2), net.random(10), group=2, **options))


@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_pooling_that_rounds_up(count_include_pad):
    net = Net(opset=19)
    x = net.input((1, 9, 12, 5))
    options = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}
    net.check(
        net.MaxPool(x, **options),
        net.AveragePool(x, count_include_pad=count_include_pad, **options),
    )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners"])
def test_resize(mode, coordinates):
    net = Net()
    x = net.Conv(net.input((1, 2, 7, 10)), net.weight(9, 2, 1, 1))
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    scales = np.array([1, 1, 2, 0.65], np.float32)
    net.check(
        net.Resize(x, "", scales, **options), net.Resize(x, "", "", [1, 9, 10, 23], **options)
    )


def test_an_old_opset():
    net = Net(opset=9)
    x = net.Pad(net.input((1, 6, 5, 5)), pads=[0, 0, 1, 1] * 2, value=2.0)
    x = net.Upsample(net.Clip(x, min=-1.0, max=1.5), np.array([1, 1, 2, 2], np.float32))
    x = net.Slice(net.Dropout(net.LRN(x, size=3), ratio=0.3), starts=[1], ends=[-1], axes=[2])
    a, b = net.Split(net.Squeeze(x, axes=[0]), split=[2, 4], outputs=2)
    net.check(net.Softmax(a), net.LogSoftmax(b), net.ReduceSum(b, axes=[1]))


def test_half_precision():
    net = Net()
    x, weights = net.random(7, 600, dtype=np.float16), net.weight(600, 9).astype(np.float16)
    (result,) = net.run(net.Softmax(net.MatMul(net.input(x), weights)))
    powers = np.exp((x.astype(float) @ weights).astype(np.float16).astype(float))
    assert result.dtype == np.float16
    np.testing.assert_allclose(result, powers / powers.sum(1, keepdims=True), rtol=1e-3, atol=1e-7)


def test_empty_tensors():
    net = Net()
    x, empty = net.input((2, 3)), net.input((2, 0))
    results = net.run(
        net.Concat(empty, x, empty, axis=1),
        net.ReduceSum(empty, [1]),
        net.ReduceMax(empty, [1]),
        net.Relu(empty),
    )
    zeros = np.zeros((2, 1), np.float32)
    assert_close(results, [net.feed[x], zeros, zeros - np.inf, net.feed[empty]])


def test_a_branch_on_a_shape():
    net = Net()
    x = net.input(net.random(1, 3), shape=["n", 3])

    def branch(operator):
        node = onnx.helper.make_node(operator, [x], ["result"])
        return onnx.helper.make_graph([node], operator, [], [onnx.ValueInfoProto(name="result")])

    is_single = net.Equal(net.Gather(net.Shape(x), [0]), [1])
    model = ts.compile(
        net.model(net.If(is_single, then_branch=branch("Neg"), else_branch=branch("Abs")))
    )
    value = net.random(2, 3)
    assert_close(model(value[:1]) + model(value), [-value[:1], abs(value)])
