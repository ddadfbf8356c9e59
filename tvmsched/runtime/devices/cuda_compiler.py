"""This module compiles CUDA source, with whichever of nvcc and NVRTC suits the GPU and its driver.

TVM's own helper always asks for fast maths, which flushes small numbers to zero and gives `sin`
and `pow` few right digits.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

from tvmsched.errors import DeviceError, reason
from tvmsched.runtime.formats.archive import scratch_folder

# The driver can finish this for any later GPU, and every compiler since CUDA 10 writes it.
_PORTABLE = 75
# A source says so if it has later instructions.
_NEEDS = r"(?m)^// needs sm_(\d+)$"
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
# The first version of CUDA that compiles for each architecture and the later ones of its family.
_FIRST_CUDA = {
    75: 10.0,
    80: 11.0,
    86: 11.1,
    87: 11.4,
    89: 11.8,
    100: 12.8,
    103: 12.9,
    110: 13.0,
    120: 12.8,
    121: 12.9,
}
_FIRST_DRIVER = {10: 410, 11: 450, 12: 525, 13: 580}


class _MismatchError(DeviceError):
    """A compiler can't make code that this GPU and its driver run, whatever the source."""


def _nvcc() -> str | None:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which(f"{toolkit}/bin/nvcc")


def _has_nvrtc() -> bool:
    return bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"))


def is_available() -> bool:
    return bool(_nvcc()) or _has_nvrtc()


def compile_source(source: str, arch: str, driver: int = 0) -> bytes:
    """Return code for an `arch` such as "sm_90", and for a driver's version such as 12080."""
    reasons = []
    for is_present, compile_ in ((_nvcc(), _by_nvcc), (_has_nvrtc(), _by_nvrtc)):
        try:
            if is_present:
                return compile_(source, arch, driver)
        except _MismatchError as error:
            reasons.append(str(error))
    why = "; ".join(reasons) or "CUDA has no compiler"
    raise DeviceError(f"{why}: {_needed(arch, driver)}")


def _needed(arch: str, driver: int) -> str:
    """Say which compiler and which driver this GPU needs."""
    number = int(arch.removeprefix("sm_").rstrip("af"))
    install = "nvcc on the PATH, or cuda-bindings with nvidia-cuda-nvrtc"
    if number < _PORTABLE:
        return f"{arch} needs CUDA {min(driver // 1000 or 12, 12)} or earlier ({install})"
    first = _FIRST_CUDA[max(known for known in _FIRST_CUDA if known <= number)]
    if int(first) <= driver // 1000:
        return f"{arch} on this driver needs CUDA {first} to {driver // 1000}.x ({install})"
    oldest = _FIRST_DRIVER[int(first)]
    return f"{arch} needs CUDA {first} or later ({install}), and driver {oldest} or later"


def _check_driver(name: str, major: int, driver: int) -> None:
    """A driver runs the machine code of any compiler of its own major version or an earlier one."""
    if 0 < driver // 1000 < major:
        has = f"{driver // 1000}.{driver % 1000 // 10}"
        needs = _FIRST_DRIVER.get(major, "a later one")
        raise _MismatchError(f"{name} {major} needs driver {needs}, and this one is for CUDA {has}")


@functools.cache
def _major_version(nvcc: str) -> int:
    printed = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    return int(found[1]) if (found := re.search(r"release (\d+)", printed)) else 0


def _by_nvcc(source: str, arch: str, driver: int) -> bytes:
    """Return a fat binary, whose PTX also runs on other GPUs that have its instructions."""
    nvcc, oldest = str(_nvcc()), min(int(arch.removeprefix("sm_").rstrip("af")), _PORTABLE)
    oldest = max([oldest, *map(int, re.findall(_NEEDS, source))])
    _check_driver("nvcc", _major_version(nvcc) if driver else 0, driver)
    with scratch_folder() as folder:
        Path(folder, "k.cu").write_text(source)
        command = [nvcc, "--fatbin", "-w", "k.cu", "-o", "k.fatbin"]
        command += [f"-gencode=arch=compute_{oldest},code=[compute_{oldest},{arch}]"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode and "Unsupported gpu architecture" in done.stderr + done.stdout:
            raise _MismatchError(f"nvcc doesn't know {arch}")
        if done.returncode:
            raise DeviceError(f"nvcc failed: {_first_error(done.stderr + done.stdout)}")
        return Path(folder, "k.fatbin").read_bytes()


def _first_error(log: str) -> str:
    return reason(OSError(next((x for x in log.splitlines() if "error" in x), log)))


def _by_nvrtc(source: str, arch: str, driver: int) -> bytes:
    try:
        from cuda.bindings import nvrtc

        _, major, _ = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise _MismatchError(f"NVRTC doesn't load ({reason(error)})") from None
    _check_driver("NVRTC", major, driver)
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
            if b"--gpu-architecture" in log:
                raise _MismatchError(f"NVRTC doesn't know {arch}")
            raise DeviceError(f"NVRTC failed: {_first_error(log.decode(errors='replace'))}")
        nvrtc.nvrtcGetCUBIN(program, binary := bytes(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)
