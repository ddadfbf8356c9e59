"""The options that keep CI from passing by skipping."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PASSES = "def test_passes(): assert 1 + 1 == 2\n"


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (PASSES + "def test_gpu(): pytest.skip('cuda:0 is absent')", 0),
        ("def test_gpu(): pytest.skip('cuda:0 is absent')", 5),
        (PASSES + "def test_nvcc(): pytest.skip('nvcc is not installed')", 1),
        ("pytest.importorskip('no_such_package')", 2),
    ],
)
def test_strict_skips(text, status, tmp_path):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{text}\n")
    settings = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "tests.selection", "--strict-skips"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True)
    assert done.returncode == status, done.stdout
