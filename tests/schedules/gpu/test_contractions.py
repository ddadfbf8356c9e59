import ml_dtypes
import numpy as np
import pytest

from schedules import knobs
from schedules.gpu import tiling
from tests.nets import Net, assert_close
from tests.random_graphs import RandomNet


def _rounded(x, precision):
    if precision == "tf32":  # ten bits of fraction, with ties away from zero
        return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32).astype(float)
    return x.astype(getattr(ml_dtypes, precision, precision)).astype(float)


@pytest.mark.parametrize(
    ("m", "n", "k", "turned"),
    [(256, 128, 72, (0, 0)), (131, 77, 53, (0, 1)), (36, 40, 1000, (1, 0)), (9, 260, 24, (1, 1))],
)
@pytest.mark.cards("cuda", "cuda-wide", "cuda-sm75", "opencl")
def test_matmuls(card, m, n, k, turned):
    net = Net()
    a, b = net.input((k, m) if turned[0] else (m, k)), net.input((n, k) if turned[1] else (k, n))
    y = net.Relu(net.Gemm(a, b, net.random(n), transA=turned[0], transB=turned[1]))
    assert not card.uses_tensor_cores(card.check(net, y))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.cards("cuda-wide")
def test_random_layers(card, seed):
    net = RandomNet(seed)
    shape = (net.pick((1, 2)), *net.sizes(1), *net.sizes(net.pick((1, 2, 2, 3)), 11))
    x, shape = net.conv(net.input(shape), shape)
    x, shape = net.conv(net.Relu(x), shape)
    card.check(net, net.matmul(x, shape)[0])


@pytest.mark.cards("cuda", "cuda-wide", "opencl")
def test_a_residual_block(card):
    net = Net()
    x = net.Relu(net.Conv(net.input((1, 3, 23, 23)), net.weight(32, 3, 7, 7), strides=[2, 2]))
    y = net.Relu(net.Conv(x, net.weight(64, 32, 3, 3), net.random(64), pads=[1] * 4))
    card.check(net, net.Relu(net.Add(x, net.Conv(y, net.weight(32, 64, 1, 1)))))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("number", range(len(tiling._BY_THREADS) + len(tiling._BY_WARPS)))
@pytest.mark.cards("cuda")
def test_every_tile_that_the_tuner_may_choose(card, number, monkeypatch):
    shape, choose = (*tiling._BY_THREADS, *tiling._BY_WARPS)[number], knobs.choose
    on_cores, forced = number >= len(tiling._BY_THREADS), tuple(vars(shape).values())

    def chosen(name, usual, options):
        return forced if name == "tile" and forced in options else choose(name, usual, options)

    monkeypatch.setattr(knobs, "choose", chosen)
    net = Net()
    a, b = (net.rng.integers(-9, 9, x).astype(np.float32) for x in ((70 + number, 80), (80, 72)))
    proto = net.model(net.MatMul(net.input(a), b))
    (result,) = card.compile(proto, precision="float16" if on_cores else None)(a)
    np.testing.assert_array_equal(result, a @ b)


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32"])
@pytest.mark.parametrize(("m", "n", "k", "is_weight"), [(128, 64, 96, 1), (45, 37, 203, 0)])
@pytest.mark.cards("cuda", "cuda-sm75")
def test_precision_rounds_the_factors_and_nothing_else(card, precision, m, n, k, is_weight):
    net = Net()
    a, b = net.random(m, k), net.random(k, n)
    proto = net.model(net.MatMul(net.input(a), b if is_weight else net.input(b)))
    results = (model := card.compile(proto, precision=precision))(**net.feed)
    has_cores = card.description.tensor_core(precision) is not None
    assert card.uses_tensor_cores(model) == has_cores
    due = _rounded(a, precision) @ _rounded(b, precision) if has_cores else a @ b
    assert_close(results, [due.astype(np.float32)])


@pytest.mark.parametrize("turned", [(0, 0), (0, 1), (1, 0)])
@pytest.mark.parametrize(("m", "n", "k"), [(96, 80, 264), (33, 21, 45)])
@pytest.mark.cards("cuda", "cuda-sm75")
def test_float16_is_summed_in_float32(card, m, n, k, turned):
    net = Net()
    a, b = (net.rng.integers(0, 9, x).astype(np.float16) for x in ((m, k), (k, n)))
    inputs = (net.input(x.T.copy() if t else x) for x, t in zip((a, b), turned, strict=True))
    model = card.compile(net.model(net.Gemm(*inputs, transA=turned[0], transB=turned[1])))
    (result,) = model(**net.feed)
    np.testing.assert_array_equal(result, (a.astype(float) @ b).astype(np.float16))
    assert card.uses_tensor_cores(model)


@pytest.mark.parametrize(
    ("first", "second", "k"), [("uint8", "int8", 192), ("int8", "int8", 75), ("uint8", "uint8", 64)]
)
@pytest.mark.cards("cuda", "cuda-sm75", "opencl")
def test_int8(card, first, second, k):
    net = Net()
    a, b = (net.rng.integers(0, 256, x).astype(t) for x, t in (((70, k), first), ((k, 50), second)))
    (result,) = (model := card.compile(net.model(net.MatMulInteger(net.input(a), b))))(a)
    np.testing.assert_array_equal(result, a.astype(np.int32) @ b)
    assert card.uses_tensor_cores(model) == (card.device.kind == "cuda")


def test_int8_with_zero_points(card):
    net = Net()
    x, w = net.rng.integers(0, 256, (1, 32, 9, 9)), net.rng.integers(0, 256, (24, 32, 3, 3))
    y = net.ConvInteger(net.input(np.uint8(x)), np.uint8(w), np.uint8(131), pads=[1] * 4)
    card.check(net, y)


@pytest.mark.cards("cuda", "cuda-wide", "cuda-sm75")
def test_a_convolution_on_tensor_cores(card):
    net = Net()
    x = net.input(np.float32(net.rng.integers(-3, 4, (2, 3, 13, 13))))
    for outputs, inputs in ((32, 3), (24, 32)):
        weight = np.float32(net.rng.integers(-2, 3, (outputs, inputs, 3, 3)))
        x = net.Relu(net.Conv(x, weight, pads=[1] * 4))
    model = card.check(net, x, precision="float16")  # these integers are exact in float16
    assert card.uses_tensor_cores(model) == (card.device.kind == "cuda")


@pytest.mark.cards("cuda", "cuda-wide", "opencl")
def test_symbolic_rows_take_one_plan(card, compiles):
    net = Net()
    x = net.input(np.float32(0), "x", ["batch", "length", 520])
    y = net.Tanh(net.Add(net.MatMul(x, net.weight(128, 520).T.copy()), net.random(128)))
    sizes = ((2, 33), (1, 1), (1, 3), (1, 4), (3, 90), (1, 0))
    card.check_sizes(net, y, ({"x": net.random(*x, 520)} for x in sizes))
    assert len(compiles) <= 2  # an empty input has a plan of its own


@pytest.mark.cards("cuda", "cuda-wide")
def test_every_size_symbolic(card):
    net = Net()
    y = net.MatMul(*(net.input(np.float32(0), *x) for x in (("a", "bmk"), ("b", "bkn"))))
    sizes = ((2, 40, 50, 30), (1, 1, 1, 1), (1, 5, 700, 3), (3, 2, 7, 130), (2, 260, 9, 270))
    feeds = ({"a": net.random(b, m, k), "b": net.random(b, k, n)} for b, m, k, n in sizes)
    card.check_sizes(net, y, feeds)


@pytest.mark.cards("cuda-wide")
def test_an_image_of_symbolic_size(card):
    net = Net()
    x = net.input(np.float32(0), "x", ["n", 3, "h", "w"])
    for shape, stride in (((16, 3, 3, 3), 2), ((32, 16, 3, 3), 1)):
        x = net.Relu(net.Conv(x, net.weight(*shape), pads=[1] * 4, strides=[stride] * 2))
    sizes = ((1, 3, 20, 17), (2, 3, 5, 30), (1, 3, 1, 1))
    card.check_sizes(net, x, ({"x": net.random(*each)} for each in sizes))


def test_nan_and_infinity_stay_in_their_rows_and_columns(card):
    net = Net()
    a, b = net.random(37, 21), net.random(21, 43)
    a[36, 20], a[3, 0], b[20, 42] = np.inf, np.nan, -np.inf
    card.check(net, net.MatMul(net.input(a), net.input(b)))


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64"])
@pytest.mark.cards("cuda")
def test_other_types(card, dtype):
    net = Net()
    card.check(net, net.MatMul(*(net.input((net.random(70, 70) * 9).astype(dtype)) for _ in "ab")))
