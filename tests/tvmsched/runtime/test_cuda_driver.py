"""Models on CUDA, with a simulated driver that runs the generated source on the CPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks import gpu_kit
from tests.nets import python, small_cnn

SIMULATOR = Path(__file__).with_name("simulated_cuda")


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """The environment in which a process finds the simulator."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    if not ((toolkit / "cuda.h").exists() and shutil.which("c++")):
        pytest.skip("it needs cuda.h and a C++ compiler")
    folder = tmp_path_factory.mktemp("cuda")
    flags = ["-shared", "-fPIC", f"-isystem{toolkit}", "-o", folder / "libcuda.so.1", "-ldl"]
    subprocess.run(["c++", SIMULATOR / "driver.cpp", *flags], check=True)
    return {
        "PATH": f"{SIMULATOR}{os.pathsep}{os.environ['PATH']}",
        "SIMULATED_LIBRARIES": str(folder),
        "TVMSCHED_CACHE_DIR": str(folder / "cache"),
    }


def _run(script, simulated):
    preamble = f"""
        import ctypes, functools, os, pytest, tvmsched as ts
        from tests.nets import *
        from tvmsched.runtime.devices import cuda
        library = ctypes.CDLL("{simulated["SIMULATED_LIBRARIES"]}/libcuda.so.1")
        cuda._driver = lambda: library
    """
    python(preamble + script, **simulated)


@pytest.mark.long
def test_whole_and_split_models(simulated):
    script = """
        from tests.tvmsched.partition.test_pins import _copies_due, _random_graph
        assert (ts.device("cuda:1").name, ts.device("cuda:2").exist) == ("Simulated", False)
        assert ts.devices()[1:3] == [ts.device("cuda:0"), ts.device("cuda:1")]
        net, proto = small_cnn()
        model = net.check(proto.graph.output[0].name, devices="cuda", fallback=None)
        assert set(devices_of(model).values()) == {"cuda:0"}
        for seed in range(12):
            net, outputs, pin = _random_graph(seed, ("cpu:0", "cpu:1", "cuda:0", "cuda:1"))
            model = net.check(*outputs, pin=pin, fallback=None)
            assert sum(not x.nodes for x in model.placement) == _copies_due(net, outputs, pin)
    """
    _run(script, simulated)


def test_eager_tensors_stay_on_the_gpu(simulated):
    script = """
        import warnings; warnings.simplefilter("error")
        t = ts.eager.Tensor(x := np.arange(12, dtype=np.float32).reshape(3, 4)).cuda()
        y = (t[1:] @ t.T).sum(1)
        assert (y.device, y.np().tolist()) == (ts.device("cuda"), (x[1:] @ x.T).sum(1).tolist())
        assert (t * t).grad(t)().cpu().np().tolist() == (2 * x).tolist()
    """
    _run(script, simulated)


def test_an_upload_keeps_its_source_until_it_is_done(simulated):
    script = """
        net = Net()
        x = net.input((64, 64))
        away = net.Neg(net.MatMul(x, x), name="away")
        for _ in range(3):
            x = net.MatMul(x, net.weight(64, 64))
        net.check(away, x, pin={"*": "cpu", "away": "cuda"}, fallback=None)
    """
    _run(script, simulated)


def test_a_failure_that_shows_only_on_waiting(simulated):
    script = """
        net, proto = small_cnn()
        model = ts.compile(proto, devices="cuda")
        os.environ["SIMULATE_FAILURE"] = "1"
        with pytest.warns(ts.FallbackWarning, match="cuda:0 cannot finish its work"):
            assert_close(model(**net.feed), reference(proto, net.feed))
    """
    _run(script, simulated)


@pytest.mark.long
def test_the_kit_checks_a_model_with_no_compiler(simulated, tmp_path):
    onnx.save(small_cnn()[1], model := tmp_path / "model.onnx")
    command = [sys.executable, "-m", gpu_kit.__name__, model, kit := tmp_path / "kit"]
    subprocess.run(command, env=os.environ | simulated, check=True)
    assert sum(x.stat().st_size for x in kit.rglob("*")) < 48e6  # MobileNetV2 adds 15 MB

    # A Python with NumPy and nothing else.
    (site := tmp_path / "site").mkdir()
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (site / folder.name).symlink_to(folder)
    bare = {"PYTHON": f"{sys.executable} -S", "PYTHONPATH": str(site), "PATH": "/usr/bin:/bin"}
    bare["TVMSCHED_CACHE_DIR"] = str(tmp_path / "cache")

    def check(**more):
        command = [kit / "check", "--json"]
        return subprocess.run(command, env=bare | more, capture_output=True, text=True)

    done = check(LD_LIBRARY_PATH=simulated["SIMULATED_LIBRARIES"])
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["devices"] == {"cuda:0": "Simulated"}
    assert report["error"] < 1e-4
    done = check(CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "error: 'stem' ran on cpu:0 as a fallback: cuda:0 is absent" in done.stderr
