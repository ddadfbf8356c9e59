"""Reductions, windows and elementwise kernels, which are bound by memory."""

import numpy as np
import pytest

from tests.nets import Net
from tests.random_graphs import RandomNet


@pytest.mark.parametrize("shape", [(37, 384), (5, 3, 77), (300, 6), (2, 5000)], ids=str)
def test_softmax_and_norms_are_one_kernel_each(card, shape):
    net = Net()
    x = net.random(*shape)
    y = net.LayerNormalization(net.input(x), net.random(shape[-1]), net.random(shape[-1]))
    x = x.copy()
    x[0, ..., 1], x[1, ..., 2] = -np.inf, np.nan
    model = card.check(net, y, net.Softmax(net.input(x)))
    assert len(card.sources(model)) == 2
    if card.device.kind == "cuda" and shape[-1] > 32:
        assert all("__shfl_xor_sync" in x for x in card.sources(model))


def test_rows_of_symbolic_length(card):
    net = Net()
    y = net.LogSoftmax(net.input(np.float32(0), "x", "mn"))
    card.check_sizes(net, y, ({"x": net.random(*x)} for x in ((9, 70), (1, 1), (2, 3001), (70, 3))))


@pytest.mark.parametrize("axis", [0, 1])
def test_the_first_of_equal_extremes_wins(card, axis):
    net = Net()
    x = net.input(np.float32(net.rng.integers(0, 40, (130, 260))))
    card.check(net, net.ArgMax(x, axis=axis), net.ReduceMin(x, [axis]), net.ReduceSum(x))


@pytest.mark.parametrize("turned", [0, 1])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 256, 520), (2, 75, 333)])
def test_a_vector_times_a_matrix(card, m, n, k, turned):
    net = Net()
    x, shape = net.input((m, k)), (n, k) if turned else (k, n)
    card.check(
        net, *(net.Gemm(x, w, transB=turned) for w in (net.input(shape), net.random(*shape)))
    )


@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (5, 1)])
@pytest.mark.cards("cuda")
def test_depthwise_convolutions_and_pools(card, side, stride):
    net = Net()
    x = net.Conv(net.input((1, 4, 27, 27)), net.weight(32, 4, 1, 1))
    window = {"pads": [side // 2] * 4, "strides": [stride] * 2}
    y = net.Clip(net.Conv(x, net.weight(32, 1, side, side), group=32, **window), 0.0, 6.0)
    pools = (f(x, kernel_shape=[side] * 2, **window) for f in (net.MaxPool, net.AveragePool))
    card.check(net, *(net.Conv(each, net.weight(8, 32, 1, 1)) for each in (y, *pools)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int64"])
@pytest.mark.cards("cuda")
def test_vectors_need_whole_aligned_runs(card, dtype):
    net = Net()
    x = net.input((net.random(66, 132) * 9).astype(dtype))
    parts = [net.Slice(x, [i], [i + 128], [1]) for i in (0, 1, 2, 4)]
    card.check(net, net.Neg(x), *map(net.Abs, parts), net.Concat(x, parts[1], axis=1))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.cards("cuda-wide")
def test_random_graphs(card, seed):
    net = RandomNet(seed)
    card.check(net, *net.grow(5))
