import numpy as np
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close
from tests.quantised import Quantised, inverted_block, residual_network

BYTES = pytest.mark.parametrize("dtype", [np.int8, np.uint8])


@BYTES
def test_a_network_stays_in_bytes(dtype, any_cpu):
    net = Quantised(dtype)
    assert net.exactly(residual_network(net)) == 1
    # The input's rounding, and then one kernel for each product and the pool.
    assert len(net.steps) == 5
    (summing,) = (x for x in net.steps if "skip" in [node.name for node in x.origins])
    assert summing.work.contractions


def test_a_network_of_any_batch_and_on_opencl():
    net = Quantised(np.int8)
    result = residual_network(net, ["n", 3, 19, 17])
    assert net.exactly(result) == net.exactly(result, devices="opencl", fallback=None) == 1


@BYTES
def test_an_inverted_residual_block(dtype, any_cpu):
    net = Quantised(dtype)
    assert net.exactly(inverted_block(net)) > 0.5


@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, 0), (np.uint8, 128), (np.uint8, 101)])
def test_weights_of_any_kind_and_a_bias_of_another_scale(dtype, zero):
    net, kind = Quantised(np.uint8), {"dtype": dtype, "zero": zero}
    x, image = (net.coded(net.input(x), -5, 77) for x in ((2, 7, 20), (1, 8, 6, 6)))
    turned = net.Transpose(net.weights(9, 20, **kind))
    added = net.Add(net.MatMul(x, turned), net.bias(-4))
    grouped = net.Conv(image, net.weights(6, 4, 3, 3, **kind), net.bias(-3), group=2, pads=[1] * 4)
    assert net.exactly(added, net.coded(added, -5, 128), grouped) == 1


def test_what_integers_cannot_do_stays_in_floats():
    net = Quantised(np.int8)
    x = net.coded(net.input((5, 12)), -5, 77)
    scales = np.exp2(np.arange(12, dtype=np.float32) % 3 - 5)
    along_the_sum = net.DequantizeLinear(
        net.input(net.rng.integers(-99, 99, (5, 12), np.int8)), scales
    )
    outputs = (
        net.MatMul(x, net.weights(12, 6, axis=0)),
        net.MatMul(along_the_sum, net.weights(12, 6, axis=1)),
        net.MatMul(x, net.Transpose(x)),
        net.Gemm(x, net.weights(12, 6, axis=1), alpha=2.0),
    )
    assert net.exactly(*outputs) == 0


def test_a_negative_scale_turns_a_pool_and_a_relu_round():
    net = Net()
    x = net.DequantizeLinear(net.input(net.rng.integers(-99, 99, (1, 2, 6, 6), np.int8)), -0.25)
    pooled = net.MaxPool(x, kernel_shape=[2, 2])
    net.check(*(net.QuantizeLinear(y, 0.5, np.int8(3)) for y in (pooled, net.Relu(x))))


def test_a_sum_too_long_for_int32_and_a_bias_at_its_limit():
    net = Net()

    def product(length, bias):
        x = net.DequantizeLinear(net.input(np.full((1, length), 128, np.uint8)), 1.0)
        w = net.DequantizeLinear(np.full((length, 2), -128, np.int8), 1.0)
        return net.Gemm(x, w, net.DequantizeLinear(np.full(2, bias, np.int32), 1.0))

    due = [np.full((1, 2), x, np.float32) for x in (-140_000 << 14, (-8 << 14) - 2**31)]
    assert_close(net.run(product(140_000, 0), product(8, -(2**31))), due)


def test_layers_that_differ_in_their_scales_share_code():
    def functions(layers):
        net = Quantised(np.uint8)
        x = net.coded(net.input((1, 16, 8, 8)), -5, 100)
        for i in range(layers):
            y = net.Conv(x, net.weights(16, 16, 3, 3), net.bias(-5), pads=[1] * 4)
            x = net.coded(net.Add(x, net.coded(y, -i, 90 + i)), -3 - i, 101 + i)
        return len(ts.compile(net.model(x)).placement._plan.objects)

    assert functions(6) == functions(3)
