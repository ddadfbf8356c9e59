"""Check what must work, and what must say what to install, with only the package installed."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.parser

import tvmsched as ts
from tvmsched import eager, tc, te


def run(*words):
    done = subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, env={"PATH": ""}
    )
    return done.stdout + done.stderr


def says(text, action):
    try:
        action()
    except (ts.Error, ImportError) as error:
        if text in str(error):
            return
        raise
    raise AssertionError(f"nothing said {text!r}")


assert "site-packages" in ts.__file__
assert not shutil.which("cc")
assert run("-c", "import tvmsched") == ""
text = """<ir_version: 10, opset_import: ["": 18]>
g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"""
onnx.save(onnx.parser.parse_model(text), "mon modèle.onnx")
np.save("x.npy", np.ones((3, 2), np.float32))
print(run("-m", "tvmsched", "run", "mon modèle.onnx", "x.npy", "-o", "y.npy"))
assert np.load("y.npy").tolist() == [[4, 6]] * 3
assert (eager.Tensor([1, 2]) * 2).np().tolist() == [2, 4]

print(listing := run("-m", "tvmsched", "devices"))
assert "tvmsched[opencl]" in listing
copy = tc.define("def f(float(N) A) -> (B) { B(i) = A(i) }").f
says("tvmsched[tune]", lambda: copy.autotune((4,)))
says("tvmsched[pytorch]", lambda: importlib.import_module("tvmsched.pytorch"))
a = te.placeholder((4,))
b = te.compute((4,), lambda i: a[i])
says("C compiler", lambda: ts.build(te.create_schedule(b.op), [a, b]).export_library(Path("b.so")))
