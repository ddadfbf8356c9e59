import numpy as np
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, reference


def _convolutions(net, batch):
    x = net.input(net.random(1, 3, 112, 112), shape=[batch, 3, 112, 112])
    x = net.Relu(net.Conv(x, net.weight(80, 3, 3, 3), pads=[1] * 4))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[3, 3])
    x = net.Relu(net.Conv(x, net.weight(70, 80, 3, 3), net.random(70), pads=[1] * 4))
    return net.Conv(x, net.weight(100, 70, 3, 3), strides=[2, 2])


def _encoder(net, batch):
    x = net.input(net.random(1, 150, 192), shape=[batch, 150, 192])

    def heads(*order):
        split = net.Reshape(net.MatMul(x, net.weight(192, 192)), np.array([0, 0, 3, 64]))
        return net.Transpose(split, perm=order)

    scores = net.Softmax(net.Mul(net.MatMul(heads(0, 2, 1, 3), heads(0, 2, 3, 1)), 0.125))
    y = net.Transpose(net.MatMul(scores, heads(0, 2, 1, 3)), perm=[0, 2, 1, 3])
    y = net.LayerNormalization(net.Reshape(y, np.array([0, 0, 192])), net.random(192))
    return net.MatMul(net.Relu(net.MatMul(y, net.weight(192, 1500))), net.weight(1500, 192))


def _share_in_use(model, cores):
    """Weigh each kernel by its operations, and take its last launch, which does most of them."""
    steps = [x for x in model.placement._plan.steps if x.launches]
    tasks = np.array([x.launches[-1].tasks for x in steps])
    work = np.array([x.operations for x in steps])
    return work.sum() / (work * np.ceil(tasks / cores) * cores / tasks).sum()


@pytest.mark.parametrize("build", [_convolutions, _encoder])
@pytest.mark.parametrize("batch", [1, "n"])
def test_more_threads_get_more_tasks_and_the_same_bits(build, batch, any_cpu):
    net = Net()
    proto = net.model(build(net, batch))
    few, many = (ts.compile(proto, threads=threads) for threads in (1, 48))
    assert_close(results := many(**net.feed), reference(proto, net.feed))
    np.testing.assert_array_equal(results[0], few(**net.feed)[0])
    assert _share_in_use(many, 48) > 0.7


def test_a_saved_model_is_divided_again_only_for_more_threads(tmp_path, compiles):
    net = Net()
    proto = net.model(net.MatMul(net.input((200, 256)), net.weight(256, 512)))
    ts.compile(proto, threads=8).save(path := tmp_path / "model.tvms")
    ts.load(path, threads=2)
    assert len(compiles) == 1
    many = ts.load(path, threads=64)
    assert [plan.cores for plan in compiles] == [8, 64]
    assert_close(many(**net.feed), reference(proto, net.feed))
