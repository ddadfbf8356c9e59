"""Builds the simulated CUDA driver. `python -m tests.simulator FOLDER` prints its environment."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parent / "tvmsched" / "runtime" / "simulated_cuda"
HEADERS = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")


def is_possible() -> bool:
    return (HEADERS / "cuda.h").exists() and bool(shutil.which("c++"))


def build(folder: Path) -> dict[str, str]:
    """Return the variables with which a process finds the driver and its stand-in for nvcc."""
    flags = ["-shared", "-fPIC", f"-isystem{HEADERS}", "-o", f"{folder}/libcuda.so.1", "-ldl"]
    # A fortified longjmp refuses to jump to another stack, which is how threads take turns.
    flags += ["-std=c++17", "-O1", "-U_FORTIFY_SOURCE", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["c++", *SOURCE.glob("*.cpp"), *flags], check=True)
    return {
        "PATH": f"{SOURCE}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": str(folder),
        "SIMULATED_LIBRARIES": str(folder),
        "TVMSCHED_CACHE_DIR": str(folder / "cache"),
    }


if __name__ == "__main__":
    for name, value in build(Path(sys.argv[1]).absolute()).items():
        print(f"export {name}={shlex.quote(value)}")
