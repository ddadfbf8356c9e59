"""Build an operator library, with several functions for each device here in one file.

python tutorials/operator_library.py
"""

import tempfile
from pathlib import Path

import numpy as np

import schedules
import topi_ext
import tvmsched as ts
from tvmsched import te

rows = te.var("rows")  # any number of them will do
a, b = te.placeholder((rows, 48), name="A"), te.placeholder((48, 32), name="B")
operators = {"gemm": [a, b, topi_ext.gemm(a, b)], "row_max": [a, topi_ext.max(a, axis=1)]}

library, *others = (
    ts.build(schedules.default(args[-1:], device), args, device, name=name)
    for device in {each.kind: each for each in ts.devices()}.values()
    for name, args in operators.items()
)
for module in others:
    library.import_module(module)

with tempfile.TemporaryDirectory() as folder:
    # With a C compiler, "ops.so" makes a file that C programs can load too.
    library.export_library(path := Path(folder, "ops.tvml"))
    loaded = ts.load_module(path)
print(loaded)

x, w = (np.random.default_rng(0).random(shape, np.float32) for shape in ((7, 48), (48, 32)))
for device in ts.devices():
    product, peaks = ts.empty((7, 32), "float32", device), ts.empty(7, "float32", device)
    loaded["gemm"](ts.array(x, device), ts.array(w, device), product)
    loaded["row_max"](ts.array(x, device), peaks)
    np.testing.assert_allclose(product.numpy(), x @ w, rtol=1e-5)
    np.testing.assert_array_equal(peaks.numpy(), x.max(axis=1))
    print(f"{device}: right")
