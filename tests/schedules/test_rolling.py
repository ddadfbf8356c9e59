import numpy as np
import pytest

import tvmsched as ts
from schedules.cpu import rolling
from tests.nets import Net, assert_close, reference
from tvmsched.graph.passes import chains


@pytest.fixture
def rolled(cache_dir, monkeypatch):
    """How many nests each use of the schedule took. Here any size is worth it."""
    counts, schedule = [], rolling.schedule

    def noting(nests, *rest):
        phases = schedule(nests, *rest)
        counts.extend([len(nests)] if phases else [])
        return phases

    monkeypatch.setattr(chains, "_SMALL", 0)
    monkeypatch.setattr(chains, "_has_few_weights", lambda x: x.kind is chains.Kind.CONTRACTION)
    monkeypatch.setattr(rolling, "_pays", lambda *_: True)
    monkeypatch.setattr(rolling, "schedule", noting)
    return counts


def check_block(seed, is_symbolic=False):
    net = Net(seed)
    rng, wide = net.rng, int(net.rng.choice([10, 24, 70]))
    size, steps = rng.choice([2, 3, 3, 5], 2), rng.choice([1, 1, 2, 3], 2)
    window = {"strides": steps.tolist(), "pads": rng.integers(0, np.tile(size, 2)).tolist()}
    image = 7, *rng.integers(12, 40, 2).tolist()
    x = net.input((2, *image), "x", ["n", 7, "h", "w"] if is_symbolic else ["n", *image])
    y = net.Relu(net.Conv(x, net.weight(wide, 7, *[seed % 2 * 2 + 1] * 2), net.random(wide)))
    if seed % 3:
        window["dilations"] = rng.integers(1, 3, 2).tolist()
        y = net.Conv(y, net.weight(wide, 1, *size), net.random(wide), group=wide, **window)
    else:
        y = net.MaxPool(y, kernel_shape=size.tolist(), ceil_mode=seed % 4 // 2, **window)
    y = net.Conv(net.Mul(y, net.Sigmoid(y)), net.weight(19, wide, 1, 1))
    proto = net.model(net.Conv(y, net.weight(3, 19, 1, 1)))
    model = ts.compile(proto, exact=True, threads=3)
    for batch, other in ((2, image), (1, (7, 11, 11)), (5, (7, 14, 53))):
        feed = {"x": net.random(batch, *(other if is_symbolic else image))}
        assert_close(model(**feed), reference(proto, feed))


@pytest.mark.parametrize("seed", range(3))
def test_random_blocks(seed, any_cpu, rolled):
    check_block(seed + any_cpu.isa.vector_bytes + any_cpu.l1_bytes % 7)
    assert rolled == [3]


@pytest.mark.parametrize("seed", range(12))
def test_random_blocks_on_images_of_any_size(seed, rolled):
    check_block(seed, is_symbolic=True)
    # In these two nothing guards the last window, and it can't be shown to end within the line.
    assert rolled[:1] == ([] if seed in (7, 11) else [3])


def test_an_image_that_is_far_narrower_than_its_padding(rolled):
    net = Net()
    x = net.input((1, 4, 6, 900), "x", [1, 4, "h", "w"])
    y = net.Relu(net.Conv(x, net.weight(64, 4, 1, 1)))
    y = net.Conv(y, net.weight(64, 1, 3, 3), group=64, dilations=[1, 700], pads=[1, 700, 1, 700])
    proto = net.model(net.Conv(net.Conv(y, net.weight(16, 64, 1, 1)), net.weight(2, 16, 1, 1)))
    model = ts.compile(proto, exact=True)
    for width in (900, 3):
        feed = {"x": net.random(1, 4, 6, width)}
        assert_close(model(**feed), reference(proto, feed))
    assert rolled[:1] == [3]


def test_a_residual_block_with_a_nan_on_one_thread_and_many(cache_dir):
    net = Net()
    x = net.Conv(net.input((1, 3, 64, 50)), net.weight(16, 3, 1, 1))
    net.feed["x0"][0, 1, 31, 49] = np.nan
    y = net.Relu(net.Conv(x, net.weight(200, 16, 1, 1)))
    y = net.Conv(y, net.weight(200, 1, 3, 3), group=200, pads=[1] * 4)
    y = net.Conv(net.Add(x, net.Conv(y, net.weight(16, 200, 1, 1))), net.weight(2, 16, 1, 1))
    model = net.check(y, threads=4)
    assert [len(step.launches) for step in model.placement._plan.steps] == [1, 1, 1]
    np.testing.assert_array_equal(model(**net.feed), net.run(y, threads=1))


def test_a_window_that_runs_on_into_the_next_line(rolled):
    net = Net()
    y = net.Conv(net.input((1, 4, 12, 20)), net.weight(16, 4, 1, 1))
    y = net.Reshape(net.Slice(net.Reshape(y, [1, 16, 240]), [7], [227], [2]), [1, 16, 11, 20])
    y = net.MaxPool(y, kernel_shape=[2, 2])
    net.check(net.Conv(net.Conv(y, net.weight(16, 16, 1, 1)), net.weight(2, 16, 1, 1)))
    assert not rolled
