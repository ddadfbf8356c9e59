"""These tests run other people's programs on tvmsched. `ci/clients.sh` installs those."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def on_both(tmp_path):
    """Runs a client's script on tvmsched.ort and on ONNX Runtime. It sets `result` to JSON."""

    def run(package, script, *args):
        if not importlib.util.find_spec(package):
            pytest.skip(f"it needs {package}")
        ending = "import json, onnxruntime; print(json.dumps([onnxruntime.__name__, result]))"
        (path := tmp_path / "client.py").write_text(f"{textwrap.dedent(script)}\n{ending}")
        results = []
        for how, name in ((["-m", "tvmsched.ort"], "tvmsched.ort"), ([], "onnxruntime")):
            command = [sys.executable, *how, path, *map(os.fspath, args)]
            used, result = json.loads(subprocess.check_output(command).splitlines()[-1])
            assert used == name
            results.append(result)
        return results

    return run
