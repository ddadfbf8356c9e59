"""Compiles CUDA source, with nvcc or else with NVRTC.

TVM's own helper always asks for fast maths, which flushes small numbers to zero and gives `sin`
and `pow` few right digits.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from tvmsched.errors import DeviceError, reason
from tvmsched.runtime.formats.archive import scratch_folder

# The driver can finish this for any later GPU, and every compiler since CUDA 10 writes it.
_PORTABLE = 75
_CALLBACK = "tvm_callback_cuda_compile"
# NVRTC comes with no headers, so these stand in for the ones that TVM's source includes.
_INCLUDES = r"^#ifdef __CUDACC_RTC__\s+#include <cuda/.*?^#endif|#include <math_constants.h>"
_DEFINITIONS = """
using int8_t = signed char; using uint8_t = unsigned char;
using int16_t = short; using uint16_t = unsigned short;
using int32_t = int; using uint32_t = unsigned int;
using int64_t = long long; using uint64_t = unsigned long long;
#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)
#define CUDART_INF __longlong_as_double(0x7ff0000000000000LL)
#define CUDART_NAN __longlong_as_double(0x7fffffffffffffffLL)
"""
_serving = threading.RLock()


def _nvcc() -> str | None:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which(f"{toolkit}/bin/nvcc")


def is_available() -> bool:
    has_bindings = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
    return bool(_nvcc() or has_bindings)


def compile_source(source: str, arch: str) -> bytes:
    """Code for `arch`, such as "sm_90". From nvcc it runs on other GPUs too."""
    if not is_available():
        raise DeviceError("CUDA has no compiler: put nvcc on the PATH, or install cuda-bindings")
    number = arch.removeprefix("sm_")
    if nvcc := _nvcc():
        oldest = min(int(number.rstrip("af")), _PORTABLE)
        with scratch_folder() as folder:
            Path(folder, "k.cu").write_text(source)
            command = [nvcc, "--fatbin", "-w", "k.cu", "-o", "k.fatbin"]
            command += [f"-gencode=arch=compute_{oldest},code=[compute_{oldest},{arch}]"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise DeviceError(f"nvcc failed: {_first_error(done.stderr + done.stdout)}")
            return Path(folder, "k.fatbin").read_bytes()
    try:
        return _by_nvrtc(source, arch)
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(f"NVRTC doesn't load: {reason(error)}") from None


def _first_error(log: str) -> str:
    return reason(OSError(next((x for x in log.splitlines() if "error" in x), log)))


def _by_nvrtc(source: str, arch: str) -> bytes:
    from cuda.bindings import nvrtc

    # Half precision has a header, which pip puts under `nvidia`. The rest needs none.
    spec = importlib.util.find_spec("nvidia")
    roots = map(Path, (spec and spec.submodule_search_locations) or ())
    options = [f"-I{x.parent}" for root in roots for x in root.glob("*/include/cuda_fp16.h")]
    options += [f"--gpu-architecture={arch}", "-w"]
    source = _DEFINITIONS + re.sub(_INCLUDES, "", source, flags=re.DOTALL | re.MULTILINE)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"k.cu", 0, [], [])
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        if failed:
            nvrtc.nvrtcGetProgramLog(
                program, log := bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            )
            raise DeviceError(f"NVRTC failed: {_first_error(log.decode(errors='replace'))}")
        nvrtc.nvrtcGetCUBIN(program, binary := bytes(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@contextlib.contextmanager
def serving_tvm(compiler: Callable[[str], bytes]) -> Iterator[None]:
    """Given a GPU, TVM compiles each CUDA module as it makes it: have it ask `compiler`."""
    import tvm.support.nvcc

    with _serving:
        usual = tvm.get_global_func(_CALLBACK)
        tvm.register_global_func(_CALLBACK, lambda source, *_: compiler(source), override=True)
        try:
            yield
        finally:
            tvm.register_global_func(_CALLBACK, usual, override=True)
