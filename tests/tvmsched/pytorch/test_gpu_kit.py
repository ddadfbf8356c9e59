"""The small GPU kit, on the simulated driver, in a Python that has neither TVM nor ONNX."""

import json
import math
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

from tests import simulator
from tests.manual import ROOT

torch = pytest.importorskip("torch")

from benchmarks.gpu_kit import cases, networks  # noqa: E402
from benchmarks.gpu_kit.trial import error_of  # noqa: E402

_LACKING = ("tvm", "apache_tvm", "onnx", "platformdirs", "rich", "scipy", "lark", "ml_dtypes")

# These replace some checks in the kit's own copy of the table, and use those cases' models.
_SABOTAGE = """
import dataclasses, os, time
from unittest import mock
from benchmarks.gpu_kit import supervisor

def _crashing(trial):
    trial.require("it got this far", True)
    os.abort()

def _wrong(trial):
    trial.host_network.weight *= 1.001
    checks.on_the_gpu(trial)

def _falling_back(trial):
    with checks._full_card(trial, 1024):
        trial.load()(*trial.inputs("any"))

def _unplanned(trial):
    trial._path = trial._path.with_stem("out-of-memory")
    (model := trial.load())(*trial.inputs("any"))
    os.environ["SIMULATE_FAILURE"] = "1"
    model(*trial.inputs("any"))

def _no_compiler(trial, backend, lock):
    if trial.case.peers[0] == "cuBLAS":
        os.abort()
    raise RuntimeError("there is no Triton")

def _late_for_one(self, name, usual=supervisor.Supervisor._check):
    with mock.patch.object(self, "_deadline", 0 if name == "split" else self._deadline):
        usual(self, name)

checks.compile_peer, supervisor.Supervisor._check = _no_compiler, _late_for_one

def _reseeded(trial):
    trial._weights["weight"] += 1
    checks.on_the_gpu(trial)

def table(is_small, usual=table):
    changes = {
        "dlpack": vars(usual(is_small)["out-of-memory"]) | {"check": _unplanned},
        "resnet50": {"check": _crashing},
        "bert": {"check": lambda trial: time.sleep(3600), "seconds": 0.1},
        "layer-norm": {"check": _wrong},
        "out-of-memory": {"check": _falling_back},
        "conv-1x1": {"check": _reseeded},
        "loop": {"check": lambda trial: None},
    }
    return {k: dataclasses.replace(x, **changes.get(k, {})) for k, x in usual(is_small).items()}
"""


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    if not simulator.is_possible():
        pytest.skip("it needs cuda.h and a C++ compiler")
    return simulator.build(tmp_path_factory.mktemp("cuda"))


@pytest.fixture(scope="module")
def kit(simulated, tmp_path_factory):
    """It is made with no driver, and for another card than the simulated one, which has 132."""
    folder = tmp_path_factory.mktemp("made") / "kit"
    tools = {name: x for name, x in simulated.items() if name != "LD_LIBRARY_PATH"}
    command = ["-m", "benchmarks.gpu_kit", folder, "--small", "--multiprocessors=108"]
    command += ["--capability=80", "--shared-kib=99"]
    subprocess.run([sys.executable, *command], cwd=ROOT, env=os.environ | tools, check=True)
    return folder


@pytest.fixture(scope="module")
def there(simulated, tmp_path_factory):
    """Return the environment of the other machine, whose Python lacks what tvmsched depends on."""
    venv.create(folder := tmp_path_factory.mktemp("python"), symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for entry in Path(torch.__file__).parents[1].iterdir():
        is_ours = entry.name.startswith((*_LACKING, "schedules", "topi_ext"))
        if not is_ours and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)
    python = str(folder / "bin" / "python")
    environment = simulated | {"PYTHON": python, "SIMULATED_MEMORY": str(1 << 30)}
    environment["OMP_NUM_THREADS"] = "1"
    for name in ("tvm", "tvm_ffi", "onnx", "tvmsched"):
        command = [python, "-c", f"import {name}"]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert f"No module named '{name}'" in done.stderr
    return environment


def _check(kit, there, out, *arguments):
    """Return the exit status and the records. Time is ample, so that a slow CPU changes nothing."""
    command = [kit / "check", "--rounds=1", "--seconds=4500", *arguments]
    # It is run from the checkout, whose packages it must not take for its own.
    status = subprocess.run(command, cwd=ROOT, env=there | {"OUT": str(out)}).returncode
    report = json.loads((out / "report.json").read_text())
    assert sorted(x.name for x in out.iterdir()) == ["report.json", "report.txt"]
    assert report["passed"] == (status == 0)
    return status, report["cases"]


def _the_cases(kit, there, out):
    assert sum(x.stat().st_size for x in kit.rglob("*")) < 20e6
    status, records = _check(kit, there, out, "--backend=none")
    statuses = {name: x["status"] for name, x in records.items()}
    assert statuses == dict.fromkeys(cases.table(False), "passed") | {"dlpack": "CANNOT RUN"}
    assert status == 1
    assert "PyTorch has no CUDA" in records.pop("dlpack")["why"]
    text = (out / "report.txt").read_text()
    assert "Simulated, sm_86, 132 multiprocessors" in text
    assert torch.__version__ in text
    for name, record in records.items():
        assert max(x["error"] or 0 for x in record["checks"]) <= cases.table(True)[name].tolerance
        if name != "out-of-memory":
            assert set(record["timings"][0]["times"]) == {"tvmsched", "eager on the CPU"}
            assert all(x["seconds"] > 0 for x in record["kernels"])
            assert next(x["nodes"][0] for x in record["kernels"] if x["nodes"]) in text
    assert records["matmul-4096"]["missing"] == {
        "cuBLAS": "PyTorch has no CUDA here",
        "torch.compile": "it was left out",
    }


def _a_bad_case_costs_one_case(kit, there, out):
    shutil.copytree(kit, kit := out.with_name("sabotaged"))
    with (kit / "benchmarks" / "gpu_kit" / "cases.py").open("a") as table:
        table.write(_SABOTAGE)
    due = {
        "resnet50": ("CRASHED", "Aborted"),
        "bert": ("TIMED OUT", "time limit"),
        "layer-norm": ("FAILED", "wrong: 6x80 from the host"),
        "dlpack": ("FAILED", "faults and costs leave out; cuda:0 cannot"),
        "out-of-memory": ("FAILED", "FallbackWarning"),
        "conv-1x1": ("FAILED", "the seed of weight gives other values"),
        "loop": ("FAILED", "it compared nothing"),
        "split": ("NOT RUN", "time ran out"),
        "softmax": ("passed", ""),
        "matmul-ragged": ("passed", ""),
    }
    status, records = _check(kit, there, out, *due)
    assert (status, list(records)) == (1, list(due))
    for name, (verdict, words) in due.items():
        assert (records[name]["status"], words in records[name]["why"]) == (verdict, True), name
    assert records["resnet50"]["checks"][0]["what"] == "it got this far"
    assert "_crashing" in records["resnet50"]["log"]
    assert records["layer-norm"]["timings"] == []
    assert "no Triton" in records["softmax"]["missing"]["torch.compile"]
    assert "Aborted" in records["matmul-ragged"]["missing"]["torch.compile"]


def _beside_torch_compile(kit, there, out):
    status, records = _check(kit, there, out, "--backend=eager", "reduce-rows")
    assert status == 0
    times = records["reduce-rows"]["timings"][-1]["times"]
    assert set(times) == {"tvmsched", "eager on the CPU", "torch.compile on the CPU"}


def test_the_kit(kit, there, tmp_path):
    """This is one test, since each worker that was given a part would make the kit again."""
    for part in (_the_cases, _a_bad_case_costs_one_case, _beside_torch_compile):
        part(kit, there, tmp_path / part.__name__)


def test_an_answer_that_cannot_be_compared_is_wrong():
    due = np.array([1.0, -4.0])
    assert error_of(np.float32([1.5, -4]), due) == 0.125
    for result in (np.float32([1, np.nan]), np.float32([[1, -4]]), due):
        assert error_of(result, due) == math.inf
    assert error_of(np.zeros(2, np.float32), np.zeros(2)) == math.inf


def test_the_full_resnet_has_the_parameters_of_resnet_50():
    assert sum(x.numel() for x in networks.ResNet().parameters()) == 25_557_032
