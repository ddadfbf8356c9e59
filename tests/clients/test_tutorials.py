"""Each tutorial checks its own numbers."""

import os
import re
import subprocess
import sys

import pytest

from tests.manual import ROOT

pytestmark = pytest.mark.thorough


def _run(name, *args, **environment):
    command = [sys.executable, ROOT / "tutorials" / f"{name}.py", *args]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


def test_a_c_program_classifies_with_resnet50(tmp_path):
    for package in ("torch", "transformers", "PIL"):
        pytest.importorskip(package)
    # AddressSanitizer ends the program with an error if it finds a fault or a leak.
    assert "ms a call" in _run("ship_to_c", tmp_path, CFLAGS="-g -fsanitize=address -Wall -Werror")
    loaded = subprocess.check_output(["ldd", tmp_path / "classify"], env={}, text=True)
    assert ("asan" in loaded, re.findall(r"(?m)^\s*\S*(?:python|tvm)", loaded)) == (True, [])


def test_ray_scores_every_row_though_a_worker_is_killed():
    pytest.importorskip("ray.data")
    assert "scored each of 20,000 rows once" in _run("score_with_ray")
