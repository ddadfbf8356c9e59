import numpy as np
import pytest

from tests.nets import Net, small_cnn


def _kernels(net, *outputs):
    return [kernel.operators for kernel in net.check(*outputs).profile(**net.feed)]


def _batch_norm(net, x, channels):
    return net.BatchNormalization(x, *net.random(3, channels), net.random(channels) ** 2 + 0.1)


@pytest.mark.parametrize("biased", [True, False])
def test_a_residual_block_is_one_kernel_and_batch_norm_costs_nothing(biased):
    net = Net()
    x = net.input((1, 20, 9, 9))
    y = net.Conv(x, net.weight(20, 20, 1, 1), *[net.random(20)] * biased)
    model = net.check(net.Relu(net.Add(_batch_norm(net, y, 20), x)))
    (kernel,) = model.profile(**net.feed)
    assert kernel.operators == ("Conv", "BatchNormalization", "Add", "Relu")
    operations = kernel.gflops * 1e9 * kernel.seconds
    assert operations == pytest.approx(20 * 81 * (2 * 20 + 3))  # bias, residual and ReLU


def test_batch_norm_leaves_a_shared_convolution_alone():
    net = Net()
    y = net.Conv(net.input((1, 4, 5, 5)), net.weight(6, 4, 3, 3))
    assert _kernels(net, y, _batch_norm(net, y, 6)) == [("Conv",), ("BatchNormalization",)]


def test_computed_shapes_and_constants_leave_no_kernel():
    net = Net()
    x = net.input((2, 3, 4, 5))
    batch = net.Unsqueeze(net.Gather(net.Shape(x), np.int64(0)), [0])
    flat = net.Reshape(x, net.Concat(batch, [-1], axis=0))
    weights = net.Transpose(net.Mul(net.weight(7, 60), net.Exp(net.random(60))))
    assert _kernels(net, net.MatMul(flat, weights)) == [("Reshape", "Transpose", "MatMul")]


def test_layer_norm_in_parts_is_one_kernel():
    net = Net()
    x = net.input((9, 50))
    centred = net.Sub(x, net.ReduceMean(x, [-1]))
    deviation = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), [-1]), 1e-5))
    assert len(_kernels(net, net.Mul(net.Div(centred, deviation), net.random(50)))) == 1


def test_attention_has_no_kernel_that_only_moves_data():
    net = Net()
    x = net.input((2, 11, 24))

    def heads(order):
        projected = net.Add(net.MatMul(x, net.weight(24, 24)), net.random(24))
        return net.Transpose(net.Reshape(projected, [2, 11, 3, 8]), perm=order)

    scores = net.Softmax(net.Div(net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 2.8))
    mixed = net.Transpose(net.MatMul(scores, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    kernels = _kernels(net, net.MatMul(net.Reshape(mixed, [2, 11, 24]), net.weight(24, 24)))
    assert len(kernels) == 5


def test_kernels_carry_the_names_of_their_nodes():
    net, proto = small_cnn()
    profile = net.check(proto.graph.output[0].name).profile(**net.feed)
    assert [kernel.nodes for kernel in profile] == [
        ("stem", "relu"),
        ("body", "skip"),
        ("pool",),
        ("Flatten_5", "head"),
    ]


def test_outputs_that_are_inputs_constants_or_repeated():
    net = Net()
    x = net.input((3, 4))
    y = net.Neg(x)
    constant = net.Identity(net.random(5, 40))
    results = net.run(x, y, y, constant, net.Abs(y))
    value = net.feed[x]
    weights = np.frombuffer(net.initializers[0].raw_data, np.float32).reshape(5, 40)
    for result, expected in zip(results, (value, -value, -value, weights, abs(value)), strict=True):
        np.testing.assert_array_equal(result, expected)
    assert not any(np.shares_memory(a, b) for a, b in ((results[0], value), results[1:3]))
