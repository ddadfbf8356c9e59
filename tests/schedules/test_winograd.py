import numpy as np
import pytest

import tvmsched as ts
from schedules.cpu import winograd
from schedules.cpu.winograd import choice
from tests.nets import Net, assert_close, reference


@pytest.fixture
def used(cache_dir, monkeypatch):
    """The tile of each convolution that takes the method, which here is any that can."""
    tiles, schedule = [], winograd.schedule

    def noting(conv, *rest):
        tiles.append([window.outputs for window in conv.windows])
        return schedule(conv, *rest)

    monkeypatch.setattr(choice, "_MARGIN", 100)
    monkeypatch.setattr(winograd, "schedule", noting)
    return tiles


def check_convolution(seed):
    net = Net(seed)
    rng, rank = net.rng, (2, 2, 1, 2, 3)[seed % 5]
    window = [3, *rng.choice([1, 2, 3, 3, 3, 5], rank - 1)][:: rng.choice([1, -1])]
    before, after = rng.choice([5, 16, 33, 70]), rng.choice([3, 16, 40, 90])
    space = rng.integers(6, (200, 45, 9)[rank - 1], rank)
    x = net.Conv(net.input((rng.integers(1, 4), 2, *space)), net.weight(before, 2, *[1] * rank))
    pads = rng.integers(0, 3, 2 * rank).tolist()
    y = net.Conv(x, net.weight(after, before, *window), net.random(after), pads=pads)
    z = net.Conv(y, net.weight(after, after, *[3] * rank), pads=[1] * 2 * rank)
    net.check(net.Mul(y, net.Sigmoid(z)))


@pytest.mark.parametrize("seed", range(5))
def test_random_convolutions(seed, any_cpu, used):
    check_convolution(seed + 5 * len(any_cpu.isa.name) + any_cpu.isa.vector_bytes * 5)
    assert len(used) == 2


def _layer(shape=None, side=24):
    net = Net()
    x = net.input((1, 40, side, side), "x", shape)
    y = net.Conv(x, net.weight(48, 40, 3, 3), pads=[1] * 4)
    return net, net.model(net.Relu(y))


@pytest.mark.parametrize("first", [9, 70])
def test_symbolic_dimensions(first, used):
    net, proto = _layer(["n", 40, "h", "w"])
    model = ts.compile(proto)
    for n, h, w in ((1, first, first), (1, 1, 1), (3, 2, 31), (2, 61, 50), (1, 4, 8)):
        feed = {"x": net.random(n, 40, h, w)}
        assert_close(model(**feed), reference(proto, feed))
    assert len(used) == 1


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_nan_may_spread_over_its_tile_but_is_never_lost(special, used, tmp_path):
    net, proto = _layer()
    net.feed["x"][0, 7, [0, 9, 23], [3, 12, 23]] = special
    (expected,), (result,) = reference(proto, net.feed), ts.compile(proto)(**net.feed)
    touched = ~np.isfinite(expected)
    assert not np.isfinite(result[touched]).any()
    near = np.zeros((24, 24), bool)
    near[:4, :8] = near[8:12, 8:16] = near[20:, 20:] = True
    assert_close([result[..., ~near]], [expected[..., ~near]])

    ts.compile(proto, exact=True).save(tmp_path / "m.tvms")
    assert_close(ts.load(tmp_path / "m.tvms", devices=["cpu"])(**net.feed), [expected])
    assert used == [[4, 4]]


def test_it_is_left_alone_where_the_weights_would_take_longer_to_fetch(monkeypatch, cache_dir):
    monkeypatch.setattr(winograd, "schedule", None)
    ts.compile(_layer(side=2)[1])
