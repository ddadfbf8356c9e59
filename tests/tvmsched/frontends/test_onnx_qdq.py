import numpy as np
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, reference


class Quantised(Net):
    """Its scales are powers of two, so that float32 is exact and there is one right answer.

    Many values then lie halfway between two codes.
    """

    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.low = dtype, np.iinfo(dtype).min

    def coded(self, x, power, zero):
        given = np.float32(2.0**power), self.dtype(self.low + zero)
        return self.DequantizeLinear(self.QuantizeLinear(x, *given), *given)

    def weights(self, *shape, axis=0, dtype=np.int8, zero=0):
        limits = np.iinfo(dtype)
        codes = self.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)
        self.scales = np.exp2(self.rng.integers(-11, -9, shape[axis])).astype(np.float32)
        return self.DequantizeLinear(
            codes, self.scales, np.full(shape[axis], zero, dtype), axis=axis
        )

    def bias(self, power):
        codes = self.rng.integers(-3000, 3000, len(self.scales)).astype(np.int32)
        return self.DequantizeLinear(codes, self.scales * np.float32(2.0**power), axis=0)

    def exactly(self, *outputs, **options):
        """Check the results, and return the share of the products that are done in integers."""
        proto = self.model(*outputs)
        model = ts.compile(proto, **options)
        for result, due in zip(model(**self.feed), reference(proto, self.feed), strict=True):
            assert len(np.unique(due)) > 4
            np.testing.assert_array_equal(result, due, strict=True)
        self.steps = [x for x in model.placement._plan.steps if x.launches]
        return sum(x.work.in_int8 for x in self.steps) / sum(
            x.work.contractions for x in self.steps
        )


BYTES = pytest.mark.parametrize("dtype", [np.int8, np.uint8])


def _residual_network(net, shape=None):
    x = net.coded(net.input(net.random(2, 3, 19, 17), shape=shape), -5, 131)
    x = net.Conv(x, net.weights(24, 3, 3, 3), net.bias(-5), pads=[1] * 4)
    x = net.coded(net.MaxPool(net.coded(x, -6, 0), kernel_shape=[3, 3], strides=[2, 2]), -6, 0)
    y = net.coded(net.Conv(x, net.weights(24, 24, 3, 3), net.bias(-6), pads=[1] * 4), -5, 125)
    x = net.coded(net.Relu(net.Add(x, y, name="skip")), -4, 7)
    x = net.coded(net.Flatten(x), -4, 7)
    return net.coded(net.Gemm(x, net.weights(10, 24 * 9 * 8), net.bias(-4), transB=1), -2, 128)


@BYTES
def test_a_network_stays_in_bytes(dtype, any_cpu):
    net = Quantised(dtype)
    assert net.exactly(_residual_network(net)) == 1
    # The input's rounding, and then one kernel for each product and the pool.
    assert len(net.steps) == 5
    (summing,) = (x for x in net.steps if "skip" in [node.name for node in x.origins])
    assert summing.work.contractions


def test_a_network_of_any_batch_and_on_opencl():
    net = Quantised(np.int8)
    result = _residual_network(net, ["n", 3, 19, 17])
    assert net.exactly(result) == net.exactly(result, devices="opencl", fallback=None) == 1


@BYTES
def test_an_inverted_residual_block(dtype, any_cpu):
    net = Quantised(dtype)
    x = net.coded(net.input((1, 8, 96, 96)), -5, 120)
    y = net.coded(net.Clip(net.Conv(x, net.weights(64, 8, 1, 1), net.bias(-5)), 0.0, 0.5), -7, 3)
    y = net.Conv(y, net.weights(64, 1, 3, 3), net.random(64).round(), group=64, pads=[1] * 4)
    y = net.coded(net.Conv(net.coded(y, -6, 0), net.weights(8, 64, 1, 1)), -6, 99)
    assert net.exactly(net.coded(net.Add(x, y), -4, 129)) > 0.5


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
