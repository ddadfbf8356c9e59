"""The report begins with the card, the driver and the versions that its figures come from."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import tvmsched as ts
from schedules import hardware
from tvmsched.runtime.devices import cuda_driver
from tvmsched.runtime.formats import build
from tvmsched.runtime.host import cpu


def _last_line(*command: str, having: str = "") -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return next((x for x in reversed(done.stdout.splitlines()) if having in x), "unknown")


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def facts() -> Iterator[tuple[str, str | int]]:
    """Yield facts by name. Those that need the GPU come last, since asking it may hang."""
    yield "tvmsched", f"{ts.__version__}, build {build.fingerprint()[:12]}"
    yield "Python", platform.python_version()
    yield "NumPy", np.__version__
    yield "PyTorch", torch.__version__
    try:
        yield "Triton", importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        yield "Triton", "not installed"
    yield "nvcc", _last_line("nvcc", "--version", having="release")
    best = hardware.host_instruction_sets()[0].name
    yield "CPU", f"{_processor()}, {cpu.usable_cores()} usable cores, {best}"
    try:
        card = cuda_driver.card(0)
    except ts.DeviceError as error:
        yield "card", f"absent: {error}"
        return
    yield "card", f"{card.name}, {card.arch}, {card.description.units} multiprocessors"
    yield "card's MiB", card.memory >> 20
    release = _last_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    major, minor = divmod(card.driver_version // 10, 100)
    yield "driver", f"{release}, for CUDA {major}.{minor}"
    yield (
        "PyTorch runs on",
        torch.cuda.get_device_name(0) if torch.cuda.is_available() else "the CPU",
    )
    if torch.cuda.is_available():
        yield "cuDNN", str(torch.backends.cudnn.version())
        # Reading these libraries from a cold disk should not count against the first case's limit.
        x = torch.ones(8, 8, 8, 8, device="cuda")
        torch.conv2d(x @ x, x).cpu()
