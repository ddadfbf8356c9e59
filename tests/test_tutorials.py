"""The first model's tutorial is in `test_pretrained.py`, and PyTorch's with its other tests."""

import subprocess
import sys

import pytest

from tests import manual

opencl = pytest.mark.requires_device("opencl")


@pytest.fixture
def run(monkeypatch, capsys):
    return lambda name, *args: manual.tutorial(name, monkeypatch, capsys, *args)


@opencl
def test_writing_a_schedule(run):
    lines = run("gemm", 192).splitlines()
    assert [line.split()[0] for line in lines] == ["cpu:0"] * 5 + ["opencl:0"] * 2


@opencl
def test_mixed_devices_draws_the_readmes_picture(run, tmp_path):
    assert "pinned by 'op:nn.conv2d'" in run("mixed_devices", picture := tmp_path / "placed.svg")
    assert picture.read_text() == (manual.ROOT / "docs" / "placed.svg").read_text()


def test_a_memory_budget(run):
    roomy, tight, refusal = run("memory_budget").split("\n\n")
    assert ("doesn't fit" in roomy, "doesn't fit" in tight) == (False, True)
    assert "budget" in refusal


def test_an_operator_library(run):
    assert "cpu:0: right" in run("operator_library")


def test_timing(run, tmp_path):
    assert "the slowest: ('nn.conv2d" in run("timing", tmp_path / "timeline.json")
    assert "traceEvents" in (tmp_path / "timeline.json").read_text()


def test_notation_and_tuning(run):
    assert "tune.Result" in run("notation_and_tuning", 1)


def test_a_remote_device(run):
    with pytest.warns(UserWarning, match="falling back"):
        assert "fallback: rpc://127.0.0.1" in run("remote_device")


def test_skipping_absent_devices():
    command = [sys.executable, "-m", "pytest", "-rs", "tutorials/skip_absent_devices.py"]
    assert "cuda:7 is absent" in subprocess.check_output(command, cwd=manual.ROOT, text=True)
