"""Fit a memory budget, so that as many layers as fit go to a fast, small device.

python tutorials/memory_budget.py

`cpu:1` stands in for a GPU. It is the same processor, with memory that counts as its own.
"""

import numpy as np

import tvmsched as ts
from tvmsched import relay

rng = np.random.default_rng(0)
layers = rng.standard_normal((6, 512, 512), np.float32) / 16  # 1 MiB each
batch = expected = rng.standard_normal((64, 512), np.float32)
y = x = relay.var("x", shape=batch.shape)
for weights in layers:
    y, expected = relay.nn.relu(relay.nn.dense(y, weights)), np.maximum(expected @ weights.T, 0)
function = relay.Function([x], y)

# Real devices are measured. These figures say to plan as if cpu:1 were ten times as fast.
others = {"memory_gbps": 100, "launch_us": 2, "copy_gbps": 20, "copy_us": 5}
costs = {"cpu:0": {"gflops": 50, **others}, "cpu:1": {"gflops": 500, **others}}
for mebibytes in (8, 3):
    budget = {"cpu:1": f"{mebibytes}MiB"}
    model = ts.compile(function, devices=["cpu:0", "cpu:1"], memory=budget, costs=costs)
    np.testing.assert_allclose(model(batch)[0], expected, atol=1e-4 * expected.max())
    print(f"With {mebibytes} MiB it holds {model.memory}\n{model.placement}\n")
    assert 0 < model.memory["cpu:1"] <= mebibytes << 20

# A pin is never overruled, so pins that can't fit are an error.
try:
    ts.compile(function, pin={"*": "cpu:1"}, memory={"cpu:1": "3MiB"}, costs=costs)
except ts.DeviceError as error:
    print(error)
