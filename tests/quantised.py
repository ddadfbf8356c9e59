"""Builds models in QDQ form."""

import numpy as np

import tvmsched as ts
from tests.nets import Net, reference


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


def residual_network(net, shape=None):
    x = net.coded(net.input(net.random(2, 3, 19, 17), shape=shape), -5, 131)
    x = net.Conv(x, net.weights(24, 3, 3, 3), net.bias(-5), pads=[1] * 4)
    x = net.coded(net.MaxPool(net.coded(x, -6, 0), kernel_shape=[3, 3], strides=[2, 2]), -6, 0)
    y = net.coded(net.Conv(x, net.weights(24, 24, 3, 3), net.bias(-6), pads=[1] * 4), -5, 125)
    x = net.coded(net.Relu(net.Add(x, y, name="skip")), -4, 7)
    x = net.coded(net.Flatten(x), -4, 7)
    return net.coded(net.Gemm(x, net.weights(10, 24 * 9 * 8), net.bias(-4), transB=1), -2, 128)


def inverted_block(net):
    x = net.coded(net.input((1, 8, 96, 96)), -5, 120)
    y = net.coded(net.Clip(net.Conv(x, net.weights(64, 8, 1, 1), net.bias(-5)), 0.0, 0.5), -7, 3)
    y = net.Conv(y, net.weights(64, 1, 3, 3), net.random(64).round(), group=64, pads=[1] * 4)
    y = net.coded(net.Conv(net.coded(y, -6, 0), net.weights(8, 64, 1, 1)), -6, 99)
    return net.coded(net.Add(x, y), -4, 129)
