"""Find how long a call takes with `time_evaluator`, and where that time goes with a profile.

python tutorials/timing.py [timeline.json]
"""

import sys

import numpy as np

import schedules
import tvmsched as ts
from tvmsched import relay, te

rng = np.random.default_rng(0)
image = rng.standard_normal((1, 16, 56, 56), np.float32)
y = x = relay.var("image", shape=image.shape)
for shape in ((64, 16, 3, 3), (32, 64, 1, 1)):
    y = relay.nn.relu(relay.nn.conv2d(y, rng.standard_normal(shape, np.float32)))
model = ts.compile(relay.Function([x], relay.nn.global_avg_pool2d(y)))

# Five results, each the mean of enough calls to fill 20 ms. A call to warm up is left out.
timed = model.time_evaluator(number=1, repeat=5, min_repeat_ms=20)(image)
print(f"a call: {timed.median * 1e3:.3f} ms, give or take {timed.std * 1e3:.3f}")

# Each kernel is timed in its place, and is named by the nodes that were fused into it.
profile = model.profile(image)
print(profile)
print("the slowest:", max(profile, key=lambda step: step.seconds).nodes)
assert abs(sum(step.share for step in profile) - 1) < 1e-6
if sys.argv[1:]:
    profile.save_trace(sys.argv[1])  # for ui.perfetto.dev

# An operator's evaluator waits for its device, and leaves out the copies to it.
a = te.placeholder((1 << 18,))
b = te.compute(a.shape, lambda i: a[i] * 2)
for device in ts.devices():
    double = ts.build(schedules.default([b], device), [a, b], device)
    arrays = ts.array(np.ones(1 << 18, np.float32), device), ts.empty(1 << 18, "float32", device)
    seconds = double.time_evaluator(double.entry_name, device, number=10)(*arrays).mean
    print(f"{device}: {2 * 4 * (1 << 18) / seconds / 1e9:.1f} GB/s")
    assert (arrays[1].numpy() == 2).all()
