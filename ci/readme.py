"""Run the README's commands, but for those that install, in an empty folder."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

text = (Path(__file__).parents[1] / "README.md").read_text()
path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
with tempfile.TemporaryDirectory() as folder:
    for language, block in re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", text):
        shell = ["sh", "-ec", re.sub(r"(?m)^pip install .*", "", block)]
        command = shell if language == "sh" else [sys.executable, "-c", block]
        printed = subprocess.check_output(command, cwd=folder, env=os.environ | {"PATH": path})
        print(*printed.decode().splitlines()[-3:], sep="\n")
    assert {"plan.html", "minilm.so", "minilm.h", "minilm.tvms"} <= set(os.listdir(folder))
