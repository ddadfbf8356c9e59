"""Libraries for C programs are linked by the system's C compiler, which nothing else needs."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from schedules import hardware
from tvmsched.errors import ModelError, reason


def find(path: Path, machine: str, given: str | None, otherwise: str) -> Callable[..., None]:
    """Return a function that runs the compiler for a library, given a folder and the arguments."""
    is_host = machine == hardware.host_machine()
    compiler = given or (os.environ.get("CC", "cc") if is_host else f"{machine}-linux-gnu-gcc")
    if not (found := shutil.which(compiler)):
        raise ModelError(
            f"linking {path} needs the C compiler {compiler!r}: install it, name another with cc=, "
            f"or {otherwise}"
        )

    def run(folder: str, *arguments: str | Path) -> None:
        command = [os.path.abspath(found), *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
        if done.returncode:
            raise ModelError(f"{compiler} cannot link {path}: {reason(OSError(done.stderr))}")

    return run
