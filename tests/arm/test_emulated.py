"""The product on aarch64, in the Python that `ci/arm_root.sh` makes and ARM_PYTHON names.

Compiling there is slow, so most models are compiled here for Arm, and saved for it to load.
"""

import functools
import os
import pickle
import subprocess

import numpy as np
import onnx
import pytest

from schedules import hardware
from tests import networks
from tests.nets import Net, assert_close, reference, small_cnn
from tests.quantised import Quantised, inverted_block, residual_network
from tvmsched.compiler import driver
from tvmsched.partition.placer import Constraints, Placer
from tvmsched.runtime.formats import saved
from tvmsched.runtime.plan.signature import CallSignature

pytestmark = pytest.mark.skipif("ARM_PYTHON" not in os.environ, reason="needs ci/arm.sh")

# QEMU stops at an instruction that the CPU lacks.
CPUS = {"neon": "cortex-a72", "sdot": "neoverse-n1", "i8mm": "max,sve=off,sme=off,pauth=off"}
SCRIPT = """
import pickle, sys, threading
import tvmsched as ts
from schedules import hardware

path, name, feed = pickle.load(sys.stdin.buffer)
assert hardware.host_cpu().isa.name == name
model = (ts.load if path.suffix == ".tvms" else ts.compile)(path, threads=3)
results = model(**feed)
assert ("tvm" in sys.modules) == (path.suffix == ".onnx"), "it was compiled again"
assert sum(x.name == "tvmsched" for x in threading.enumerate()) == 2
pickle.dump(list(results), sys.stdout.buffer)
"""


def _run(path, name, feed):
    done = subprocess.run(
        [os.environ["ARM_PYTHON"], "-c", SCRIPT],
        input=pickle.dumps((path, name, feed)),
        env=os.environ | {"QEMU_CPU": CPUS[name]},
        capture_output=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


@pytest.fixture
def on_arm(tmp_path, monkeypatch):
    """Returns a model's results on a kind of Arm CPU, and all its machine code."""

    def run(proto, feed, name):
        cpu = hardware.Cpu(hardware.INSTRUCTION_SETS[name], 64 << 10, 1 << 20)
        monkeypatch.setattr(hardware, "host_cpu", lambda: cpu)
        source = driver.read(proto)
        call = CallSignature(tuple(feed[x.name].shape for x in source.inputs))
        placer = Placer(Constraints(source.request, source.nodes, 3), [])
        plan = driver.compiler(source)(call, placer, lambda _: True)
        with open(path := tmp_path / "model.tvms", "wb") as stream:
            saved.write(stream, source, [plan])
        return _run(path, name, feed), b"".join(plan.encode()[1])

    return run


def _count(code, name):
    """Count an instruction by its fixed bits in Arm's manual, at any alignment."""
    forms = {"sdot": [(0xFFE0FC00, 0x4E809400), (0xFFC0F400, 0x4F80E000)]}
    forms["usmmla"] = [(0xFFE0FC00, 0x4E80AC00)]
    words = np.concatenate([np.frombuffer(code, "<u4", (len(code) - i) // 4, i) for i in range(4)])
    return sum(np.count_nonzero(words & mask == bits) for mask, bits in forms[name])


@pytest.mark.parametrize(
    "build",
    [
        functools.partial(networks.resnet50, 64),
        functools.partial(networks.resnet18, 96),
        functools.partial(networks.mobilenetv2, 160),
        functools.partial(networks.minilm, 37),
        functools.partial(networks.vit, 64, 3),
    ],
    ids=lambda build: build.func.__name__,
)
def test_the_five_networks(build, on_arm):
    net, proto = build()
    assert_close(on_arm(proto, net.feed, "neon")[0], reference(proto, net.feed))


@pytest.mark.parametrize("name", CPUS)
def test_quantised_networks_and_products_of_bytes(name, on_arm):
    net = Quantised(np.int8)
    outputs, expected = [residual_network(net), inverted_block(net)], []
    due = reference(net.model(*outputs), net.feed)
    for left, right in ((np.uint8, np.int8), (np.int8, np.uint8)):
        for m, k, n in ((1, 64, 33), (51, 37, 3), (29, 1028, 70)):
            a, b = (
                net.rng.integers(-128, 128, x).astype(t)
                for x, t in (((m, k), left), ((k, n), right))
            )
            outputs.append(net.MatMulInteger(net.input(a), net.input(b) if n == 3 else b))
            expected.append(a.astype(np.int32) @ b)
    results, code = on_arm(net.model(*outputs), net.feed, name)
    for result, each in zip(results, [*due, *expected], strict=True):
        np.testing.assert_array_equal(result, each, strict=True)
    assert name == "neon" or _count(code, "sdot" if name == "sdot" else "usmmla") > 100


@pytest.mark.parametrize("name", ["neon", "sdot"])
def test_packed_weights(name, on_arm):
    """The activations are whole numbers with a peak of 127, so that rounding them is exact."""
    net, outputs, expected = Net(), [], []
    for rows, bits in ((1, 4), (9, 4), (9, 8)):
        x = net.rng.integers(-127, 128, (rows, 128)).astype(np.float32)
        x[:, ::32] = 127
        codes, scales = net.rng.integers(0, 1 << bits, (40, 4, 32), np.uint8), net.random(40, 4)
        stored = codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
        options = {"K": 128, "N": 40, "bits": bits, "block_size": 32, "accuracy_level": 4}
        outputs.append(
            net.MatMulNBits(net.input(x), stored, scales, domain="com.microsoft", **options)
        )
        weights = (codes.astype(np.float32) - (1 << bits - 1)) * scales[..., None]
        expected.append(x @ weights.reshape(40, 128).T)
    results, code = on_arm(net.model(*outputs), net.feed, name)
    assert_close(results, expected)
    assert name == "neon" or _count(code, "sdot") > 50


def test_the_compiler_itself(tmp_path):
    net, proto = small_cnn()
    onnx.save(proto, path := tmp_path / "model.onnx")
    assert_close(_run(path, "i8mm", net.feed), reference(proto, net.feed))


def test_an_exported_library(tmp_path):
    script = """
import pathlib, sys
import numpy as np
import tvmsched as ts
from tests.exported import Exported

path = pathlib.Path(sys.argv[1])
if not (library := path.with_suffix(".so")).exists():
    ts.compile(path).export_library(library, cc="aarch64-linux-gnu-gcc")
with Exported(library, 3) as session:
    np.save(path.with_name("y.npy"), *session(np.load(path.with_name("x.npy"))))
"""
    net, proto = small_cnn()
    onnx.save(proto, path := tmp_path / "cnn.onnx")
    np.save(tmp_path / "x.npy", net.feed["image"])
    command = [os.environ["ARM_PYTHON"], "-c", script, path]
    subprocess.run(command, env=os.environ | {"QEMU_CPU": CPUS["i8mm"]}, check=True)
    assert_close([np.load(tmp_path / "y.npy")], reference(proto, net.feed))
    older = os.environ | {"QEMU_CPU": CPUS["sdot"]}
    assert b"lacks I8MM" in subprocess.run(command, env=older, capture_output=True).stderr
