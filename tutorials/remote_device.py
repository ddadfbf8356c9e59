"""Run part of a model on a device in another process, and carry on when that process dies.

python tutorials/remote_device.py

The server is started here. On another machine you would run `tvmsched serve` through an SSH tunnel.
"""

import json
import subprocess
import sys

import numpy as np

import tvmsched as ts
from tvmsched import relay

rng = np.random.default_rng(0)
weights, batch = rng.standard_normal((2, 64, 64), np.float32)
x = relay.var("x", shape=batch.shape)
function = relay.Function([x], relay.tanh(relay.nn.dense(x, weights)))
expected = np.tanh(batch @ weights.T)

command = [sys.executable, "-m", "tvmsched", "serve", "--port", "0", "--json"]
with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
    try:
        assert server.stdout is not None
        remote = json.loads(server.stdout.readline())["device"]  # rpc://127.0.0.1:PORT/cpu:0
        model = ts.compile(function, pin={"*": "cpu", "op:nn.dense": remote})
        np.testing.assert_allclose(model(batch)[0], expected, atol=1e-4)
        print(model.placement.pins)
    finally:
        server.terminate()

# This call warns, moves the work here, and still gives the right answer.
np.testing.assert_allclose(model(batch)[0], expected, atol=1e-4)
print(model.placement[0].reason)
