"""The forms of operators that ONNX's own cases leave out, against ONNX Runtime and NumPy."""

import numpy as np
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, reference

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("RNN", {"direction": "reverse", "activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", {"direction": "bidirectional", "clip": 0.7}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"direction": "bidirectional", "clip": 0.9}),
        ("LSTM", {"input_forget": 1, "activations": ["Sigmoid", "Softsign", "Relu"]}),
    ],
)
@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.sampled(3)
def test_recurrent(kind, options, batch, compiles):
    net, ways, hidden = Net(), 1 + (options.get("direction") == "bidirectional"), 70
    x, rows = net.input((5, batch, 9), "x", ["steps", "n", 9]), GATES[kind] * hidden
    weights = [net.random(ways, *shape) / 6 for shape in ((rows, 9), (rows, hidden), (2 * rows,))]
    lengths = net.input(np.int32([4, 5, 0, 1, 5, 2][:batch]), "lengths", ["n"])
    states = [net.input((ways, batch, hidden), name, [ways, "n", hidden]) for name in "hc"]
    rest = [*states, net.random(ways, 3 * hidden)] if kind == "LSTM" else states[:1]
    count = 2 + (kind == "LSTM")
    made = getattr(net, kind)(
        x, *weights, lengths, *rest, hidden_size=hidden, outputs=count, **options
    )
    model = net.check(*made)
    feed = {name: net.random(ways, 3, hidden) for name in "hc"}
    feed |= {"x": net.random(11, 3, 9), "lengths": np.int32([11, 2, 7])}
    assert_close(model(**feed), reference(net.model(*made), feed))
    assert len(compiles) == 1
    with pytest.raises(ts.InputError, match=r"length 12.*'lengths'"):
        model(**feed | {"lengths": np.int32([12, 1, 1])})


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_orders_ties_by_position_and_nan_last(largest):
    net = Net()
    x = net.rng.integers(9, size=(3, 200, 2)).astype(np.float32)
    x[0, 5:9], x[1, 7], x[1, 8] = np.nan, np.inf, -np.inf
    values, indices = net.run(*net.TopK(net.input(x), [60], axis=1, largest=largest, outputs=2))
    ranks = np.nan_to_num(x, nan=99, posinf=50, neginf=-50)
    expected = np.argsort(-ranks if largest else ranks, 1, stable=True)[:, :60]
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 1))


@pytest.mark.parametrize("options", [{}, {"sorted": 0}, {"axis": 0}, {"axis": -2, "sorted": 0}])
def test_unique(options):
    net = Net()
    x = net.rng.integers(3 if "axis" in options else 40, size=(50, 3))
    net.check(*net.Unique(net.input(x), outputs=4, **options))


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred):
    net = Net()
    boxes, scores = net.input(np.abs(net.random(2, 300, 4))), net.input((2, 3, 300))
    limits = [net.input(x) for x in (np.array([40]), np.float32([0.3]), np.float32([0.2]))]
    model = net.check(net.NonMaxSuppression(boxes, scores, *limits, center_point_box=centred))
    assert model(**net.feed | {limits[2]: np.float32([99])})[0].shape == (0, 3)


@pytest.mark.parametrize("reduction", ["max", "min", "add"])
def test_scatter_keeps_nan(reduction):
    net, data, updates = Net(), np.float32([np.nan, 1, 2, 3]), np.float32([5, np.nan, 7, 0, 9])
    at = net.input(np.array([0, 1, 1, -2, 2]))
    (result,) = net.run(net.ScatterElements(net.input(data), at, updates, reduction=reduction))
    with np.errstate(invalid="ignore"):
        {"max": np.maximum, "min": np.minimum, "add": np.add}[reduction].at(
            data, net.feed[at], updates
        )
    np.testing.assert_array_equal(result, data)


def test_pooling_and_back():
    net = Net()
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}
    peaks, where = net.MaxPool(net.input((2, 3, 7, 8)), outputs=2, **window)
    by_columns = net.MaxPool("x0", outputs=2, storage_order=1, dilations=[1, 2], **window)[1]
    net.check(where, by_columns, net.MaxUnpool(peaks, where, **window))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantised_layers(dtype):
    net = Net()
    scale, zero = np.float32(1 / 32), dtype(np.iinfo(dtype).max - 100)
    x = net.QuantizeLinear(net.input((2, 6, 9, 9)), scale, zero)
    w, steps = (
        net.rng.integers(-60, 60, (8, 3, 3, 3), np.int8),
        np.float32(2.0 ** -np.arange(4, 12)),
    )
    bias, options = net.rng.integers(-999, 999, 8, np.int32), {"group": 2, "pads": [1] * 4}
    y = net.QLinearConv(x, scale, zero, w, steps, np.zeros(8, np.int8), 0.5, zero, bias, **options)
    b = net.rng.integers(-60, 60, (9, 40), np.int8)
    z = net.QLinearMatMul(y, 0.5, zero, b, scale, np.int8(0), 2.0, zero)
    dq = net.DequantizeLinear(w, steps, np.arange(8, dtype=np.int8), axis=0)
    qdq = net.Conv(net.DequantizeLinear(x, scale, zero), dq, **options)
    rows, row_scale, row_zero = net.DynamicQuantizeLinear("x0", outputs=3)
    net.check(y, z, qdq, row_scale, net.MatMulInteger(rows, b, row_zero, np.int8(3)))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.sampled(4)
def test_grid_sample_far_outside(mode, padding):
    net = Net(opset=20)
    x, grid = net.input((2, 3, 5, 6)), net.input(net.random(2, 7, 4, 2) * 2)
    options = {"mode": mode, "padding_mode": padding}
    net.check(*(net.GridSample(x, grid, align_corners=i, **options) for i in (0, 1)))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_against_aliasing(mode):
    net = Net()
    x, options = net.input((1, 2, 37, 20)), {"mode": mode, "antialias": 1, "exclude_outside": 1}
    net.check(net.Resize(x, "", "", [1, 2, 5, 33], **options))


@pytest.mark.parametrize("equation", ["bij,bjk,kl->bil", "...ij,...kj,kl", "iij,kjl,lm->mi"])
def test_einsum_of_three(equation):
    net = Net()
    shapes = [(3, 3, 3), (3, 3, 3), (3, 5)]
    (result,) = net.run(net.Einsum(*map(net.input, shapes), equation=equation))
    assert_close([result], [np.einsum(equation, *net.feed.values())])


def test_random_numbers():
    net = Net()
    x = net.input((50_000,))
    draws = [net.RandomNormalLike(x, mean=1.0, scale=2.0, seed=3.0) for _ in range(2)]
    proto = net.model(*draws, net.RandomUniform(shape=[50_000], low=-1.0, high=3.0))
    model, again = ts.compile(proto), ts.compile(proto)
    (a, b, u), (c, _, v), (d, _, w) = (each(**net.feed) for each in (model, model, again))
    np.testing.assert_array_equal(a, d)
    np.testing.assert_allclose(np.corrcoef([a, b, c, u, v, w, np.roll(a, 1)]), np.eye(7), atol=0.03)
    np.testing.assert_allclose(np.quantile(a, [0.1587, 0.5, 0.9772]), [-1, 1, 5], atol=0.12)
    np.testing.assert_allclose(np.quantile(u, [0, 0.25, 1]), [-1, 0, 3], atol=0.05)


def test_an_opset_before_seven():
    net = Net(opset=6)
    x, bias = net.input((2, 3, 4)), net.input((4,))
    proto = net.model(net.Add(x, bias, broadcast=1))
    proto.ir_version = 3
    proto.graph.output[0].type.CopyFrom(proto.graph.input[0].type)
    (result,) = ts.compile(proto)(**net.feed)
    np.testing.assert_array_equal(result, net.feed[x] + net.feed[bias])


def test_an_input_that_a_converter_overlooks(monkeypatch, cache_dir):
    from tvmsched.frontends.onnx import operators  # noqa: F401  (it fills the table)
    from tvmsched.frontends.onnx.node import CONVERTERS

    monkeypatch.setitem(CONVERTERS, "Clip", lambda node: node[0])
    net = Net()
    with pytest.raises(
        ts.ModelError, match=r"'limit' \(Clip\) is not supported with its input 'c0'"
    ):
        net.run(net.Clip(net.input((3,)), 0.0, name="limit"))
