"""The benchmark's five networks, with seeded weights, which need no PyTorch to export.

Each function returns the Net, which has the inputs, and the model.
"""

import numpy as np

from tests.nets import Net


def _layer(net, x, channels, filters, size, stride=1, groups=1):
    weights = net.weight(filters, channels // groups, size, size)
    x = net.Conv(x, weights, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
    scale, bias, mean, variance = net.random(4, filters) / 10
    return net.BatchNormalization(x, scale + 1, bias, mean, variance + 1)


def _classified(net, x, channels):
    x = net.Flatten(net.GlobalAveragePool(x))
    return net, net.model(net.Gemm(x, net.weight(1000, channels), net.random(1000), transB=1))


def _resnet(side, depths, widening):
    net = Net()
    x = net.Relu(_layer(net, net.input((1, 3, side, side), "pixel_values"), 3, 64, 7, 2))
    x, channels = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, blocks in zip((64, 128, 256, 512), depths, strict=True):
        for block in range(blocks):
            stride, wide = 2 if width > 64 and not block else 1, widening * width
            if widening > 1:
                y = net.Relu(_layer(net, x, channels, width, 1))
                y = _layer(net, net.Relu(_layer(net, y, width, width, 3, stride)), width, wide, 1)
            else:
                y = _layer(net, net.Relu(_layer(net, x, channels, wide, 3, stride)), wide, wide, 3)
            skip = x if channels == wide else _layer(net, x, channels, wide, 1, stride)
            x, channels = net.Relu(net.Add(y, skip)), wide
    return _classified(net, x, channels)


def resnet50(side=224):
    return _resnet(side, (3, 4, 6, 3), 4)


def resnet18(side=224):
    return _resnet(side, (2, 2, 2, 2), 1)


def mobilenetv2(side=224):
    net = Net()

    def clipped(*layer):
        return net.Clip(_layer(net, *layer), 0.0, 6.0)

    x, channels = clipped(net.input((1, 3, side, side), "pixel_values"), 3, 32, 3, 2), 32
    stages = zip((16, 24, 32, 64, 96, 160, 320), "1234331", "1222121", strict=True)
    for filters, blocks, first in stages:
        for stride in [int(first)] + [1] * (int(blocks) - 1):
            wide = channels if filters == 16 else 6 * channels
            y = x if wide == channels else clipped(x, channels, wide, 1)
            y = _layer(net, clipped(y, wide, wide, 3, stride, wide), wide, filters, 1)
            x, channels = net.Add(x, y) if channels == filters else y, filters
    return _classified(net, clipped(x, 320, 1280, 1), 1280)


def _encoder(net, x, width, layers, normalises_first):
    def linear(x, before, after):
        return net.Add(net.MatMul(x, net.weight(after, before).T), net.random(after) / 10)

    def attention(x):
        def heads(*order):
            split = net.Reshape(linear(x, width, width), np.array([0, 0, 12, -1]))
            return net.Transpose(split, perm=order)

        scores = net.Mul(net.MatMul(heads(0, 2, 1, 3), heads(0, 2, 3, 1)), (width / 12) ** -0.5)
        y = net.Transpose(net.MatMul(net.Softmax(scores), heads(0, 2, 1, 3)), perm=[0, 2, 1, 3])
        return linear(net.Reshape(y, np.array([0, 0, -1])), width, width)

    def perceptron(x):
        x = linear(x, width, 4 * width)
        return linear(net.Mul(x, net.Add(net.Erf(net.Mul(x, 0.5**0.5)), 1.0)), 4 * width, width)

    def normalised(x):
        return net.LayerNormalization(x, net.random(width) / 10 + 1, net.random(width) / 10)

    for part in (attention, perceptron) * layers:
        x = net.Add(x, part(normalised(x))) if normalises_first else normalised(net.Add(x, part(x)))
    return x


def minilm(length=128):
    net = Net()
    x = net.Gather(net.random(1000, 384), net.input(net.rng.integers(0, 1000, (1, length))))
    return net, net.model(_encoder(net, net.Add(x, net.random(length, 384)), 384, 6, False))


def vit(side=224, layers=12):
    net = Net()
    x = net.Conv(net.input((1, 3, side, side)), net.weight(768, 3, 16, 16), strides=[16, 16])
    x = net.Transpose(net.Reshape(x, np.array([1, 768, -1])), perm=[0, 2, 1])
    x = _encoder(net, net.Concat(net.random(1, 1, 768), x, axis=1), 768, layers, True)
    return net, net.model(net.Gemm(net.Gather(x, np.array(0), axis=1), net.weight(768, 1000)))
