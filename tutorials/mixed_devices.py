"""Annotate a small network for mixed devices, with its convolutions on OpenCL.

python tutorials/mixed_devices.py [picture.svg]

With no OpenCL driver it warns, and runs on the CPU.
"""

import sys

import numpy as np

import tvmsched as ts
from tvmsched import relay

rng = np.random.default_rng(0)
image = rng.standard_normal((1, 3, 32, 32), np.float32)
filters = [rng.standard_normal((16, n, 3, 3), np.float32) for n in (3, 16)]
classes = rng.standard_normal((10, 16), np.float32) / 100


def network(device: str | None = None) -> relay.Function:
    x = relay.var("image", shape=image.shape)
    y: relay.Expr = x
    for weights in filters:
        y = relay.nn.conv2d(y, weights, padding=1)
        y = relay.annotation.on_device(y, device) if device else y
        y = relay.nn.relu(y)
    pooled = relay.nn.batch_flatten(relay.nn.global_avg_pool2d(y))
    return relay.Function([x], relay.nn.softmax(relay.nn.dense(pooled, classes)))


(expected,) = ts.compile(network())(image)

# One way is to annotate the graph. Each ReLU stays on the CPU, so the copies go to and fro.
annotated = ts.compile(relay.rewrite_annotated_ops(network("opencl"), "cpu"))
print(annotated.placement, end="\n\n")

# The other is to pin nodes by name or by type, which works for any model. The last match wins.
pinned = ts.compile(network(), pin={"*": "cpu", "op:nn.conv2d": "opencl", "op:nn.relu": "opencl"})
print(pinned.placement)
if sys.argv[1:]:
    pinned.placement.draw(sys.argv[1])

for model in (annotated, pinned):
    np.testing.assert_allclose(model(image)[0], expected, atol=1e-5)
