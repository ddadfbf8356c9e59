"""Count what can be known of the CUDA kernels with no GPU. It needs nvcc and a C++ compiler.

python -m benchmarks.gpu_counts [MODEL ...] [--arch 80] [--precision float16] [--kernels]
python -m benchmarks.gpu_counts --matmuls

ptxas gives registers and spills, and the PTX gives the instructions. The simulated driver runs the
first block of each launch, and counts bank conflicts and the sectors that global accesses touch.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser

import tvmsched as ts
from benchmarks import models
from benchmarks.models import Feed
from tests import simulator
from tvmsched.runtime.plan import Kernel

# For each architecture: a large card's multiprocessors, and the warps and KiB that one can hold.
_CARDS = {75: (40, 32, 64), 80: (108, 64, 164), 86: (82, 48, 100), 90: (132, 64, 228)}
_SQUARES = (200, 333, 512, 777, 1024, 1531, 2048, 3001, 4096)
_MATMULS = (*((n, n, n) for n in _SQUARES), (200, 4096, 1000), (4096, 250, 2222), (900, 300, 4096))
_Case = tuple[str, Path | onnx.ModelProto, Feed, bool]
"""A case is a label, a model, its inputs, and whether its sizes stay symbolic."""


@dataclass(frozen=True)
class Counts:
    threads: int
    registers: int
    spills: int
    shared_bytes: int
    multiply_adds: int
    shared_loads: int
    mmas: int
    traffic: Sequence[int]
    """These are shared memory's cycles and global memory's sectors, each before its least."""

    def occupancy(self, arch: int) -> float:
        """Return the share of a multiprocessor's warps that the kernel can keep resident."""
        (_, most, kib), warps = _CARDS[arch], -(-self.threads // 32)
        by_registers = (64 << 10) // (-(-self.registers // 8) * 256) // 4 * 4 // warps
        by_memory = (kib << 10) // (self.shared_bytes + 1024 * (arch >= 80) or 1)
        return min(by_registers, by_memory, most // warps, 16) * warps / most


def _simulate(
    model: Path | onnx.ModelProto, feed: Feed, is_symbolic: bool, precision: str | None
) -> list[tuple[Kernel, list[int]]]:
    """Run in a process that has the simulated driver. Return the kernels that a call launches."""
    (log := Path(os.environ["SIMULATED_COUNTS"])).write_text("")
    shapes = None if is_symbolic else {name: x.shape for name, x in feed.items()}
    compiled = ts.compile(model, devices="cuda", shapes=shapes, fallback=None, precision=precision)
    with contextlib.suppress(ts.InputError):  # the blocks that didn't run leave rubbish to check
        compiled(**feed)
    rows = {name: list(map(int, x)) for name, *x in map(str.split, log.read_text().splitlines())}
    return [(x, rows[x.name]) for x in compiled.placement._plan.kernels.values() if x.name in rows]


def _count(nvcc: str, arch: int, launched: tuple[Kernel, list[int]]) -> Counts:
    kernel, traffic = launched
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cu").write_text(kernel.source)
        command = [nvcc, "-cubin", "-w", f"-arch=sm_{arch}", "-Xptxas=-v", "--keep", "k.cu"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
        ptx = Path(folder, "k.ptx").read_text()

    def reported(what: str) -> int:
        return sum(map(int, re.findall(rf"(\d+) {what}", log)))

    # The main loop's arithmetic runs from the first read of shared memory to a global access.
    loop = re.split(r"st\.global|ld\.global", ptx[ptx.find("ld.shared") :])[0]
    return Counts(
        int(np.prod(kernel.block)),
        reported("registers"),
        reported("bytes spill stores"),
        reported("bytes smem") + kernel.shared_bytes,
        loop.count("fma.rn.f32"),
        loop.count("ld.shared"),
        ptx.count("mma.sync"),
        traffic,
    )


def _row(label: str, kernels: Sequence[Counts], arch: int) -> str:
    def span(values: Sequence[float], form: str) -> str:
        ends = (format(f(values), form) for f in (min, max)) if values else ()
        return " to ".join(dict.fromkeys(ends))

    tiled = [x for x in kernels if x.multiply_adds >= 64 and x.shared_loads and not x.mmas]
    cycles, least, sectors, needed = np.sum([x.traffic for x in kernels], axis=0)
    cells = (
        len(kernels),
        span([x.registers for x in kernels], "d"),
        sum(x.spills for x in kernels),
        span([x.multiply_adds / x.shared_loads for x in tiled], ".1f"),
        sum(x.mmas > 0 for x in kernels),
        span([x.occupancy(arch) for x in kernels], ".0%"),
        f"{cycles / least:.2f}" if least else "",
        f"{sectors / max(needed, 1):.2f}",
    )
    return f"| {label} | {' | '.join(map(str, cells))} |"


def _matmuls() -> Iterator[_Case]:
    for dtype, name in (("float32", "float"), ("float16", "float16")):
        for (m, n, k), is_symbolic in (*((x, False) for x in _MATMULS), ((2048,) * 3, True)):
            graph = f"g ({name}[m, k] a, {name}[k, n] b) => (c) {{ c = MatMul(a, b) }}"
            proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {graph}')
            feed = {"a": np.zeros((m, k), dtype), "b": np.zeros((k, n), dtype)}
            label = "symbolic" if is_symbolic else f"{m}x{k}x{n}"
            yield f"{label}, {dtype}", proto, feed, is_symbolic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models.add_arguments(parser, ["resnet50", "minilm", "vit"])
    parser.add_argument("--arch", type=int, default=90, choices=_CARDS)
    parser.add_argument("--precision", help="as for ts.compile")
    parser.add_argument("--kernels", action="store_true", help="give each kernel a row too")
    parser.add_argument("--matmuls", action="store_true", help="count those, and no model")
    options = parser.parse_args()
    if not (nvcc := shutil.which("nvcc")) or not simulator.is_possible():
        parser.error("it needs the CUDA toolkit, with nvcc on the PATH, and a C++ compiler")
    paths = {} if options.matmuls else models.chosen(parser, options)
    cases: list[_Case] = [
        (name, path, models.MODELS[name].feed(), False) for name, path in paths.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= simulator.build(Path(folder)) | {
            "SIMULATED_ARCH": str(options.arch),
            "SIMULATED_UNITS": str(_CARDS[options.arch][0]),
            "SIMULATED_COUNTS": f"{folder}/counts",
        }
        print(
            "| | Kernels | Registers | Spills | Multiply-adds per shared load | With `mma` ", end=""
        )
        print("| Occupancy | Shared cycles | Sectors |\n" + "|---" * 9 + "|")
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn) as simulated, ThreadPoolExecutor(2) as threads:
            for label, model, feed, is_symbolic in cases or list(_matmuls()):
                case = model, feed, is_symbolic, options.precision
                launched = simulated.submit(_simulate, *case).result()
                kernels = list(threads.map(partial(_count, nvcc, options.arch), launched))
                print(_row(label, kernels, options.arch), flush=True)
                for (kernel, _), counts in zip(launched, kernels, strict=True):
                    if options.kernels:
                        print(_row(f"  {kernel.name[:9]}", [counts], options.arch))


if __name__ == "__main__":
    main()
