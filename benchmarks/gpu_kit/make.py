"""Make a folder that checks and times tvmsched on a machine with an NVIDIA GPU.

python -m benchmarks.gpu_kit FOLDER      and there:      FOLDER/check

Making it needs PyTorch and nvcc, but no GPU. Running it needs the driver, and Python 3.11 or later
with NumPy and PyTorch.
"""

from __future__ import annotations

import argparse
import gc
import importlib.metadata
import importlib.util
import json
import lzma
import shutil
import tarfile
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_kit import cases, seeds, weights
from benchmarks.gpu_kit.check import MANIFEST, PAYLOAD
from benchmarks.gpu_kit.trial import GPU, Case
from schedules import hardware
from tvmsched.compiler import driver
from tvmsched.compiler.calibration import Calibrator
from tvmsched.frontends.onnx.state import paired
from tvmsched.partition import request
from tvmsched.partition.placer import Constraints, Placer
from tvmsched.runtime.devices import cuda_compiler
from tvmsched.runtime.formats import build
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Plan
from tvmsched.runtime.plan.signature import CallSignature

_MOST_BYTES = 20_000_000
# Kernels for the CPU are divided for so many cores, as a machine with a card tends to have.
_CORES = 16
# With -P, a checkout in the current folder is not imported in place of the kit.
_SCRIPT = """#!/bin/sh
export PYTHONPATH="$(cd "$(dirname "$0")" && pwd)${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-python3}" -P -m benchmarks.gpu_kit.check "$@"
"""


def _shapes(call: seeds.Call) -> list[seeds.Shape]:
    return [x.shape if isinstance(x, seeds.Integers) else x for x in call]


def _exported(network: Any, case: Case) -> Source:
    calls = case.calls
    example = tuple(map(torch.from_numpy, seeds.inputs("example", calls[-1], case.dtype)))
    if hasattr(network, "to_onnx"):
        return driver.read(network.to_onnx(*example))
    dynamic = torch.export.ShapesCollection()
    for tensor, *shapes in zip(example, *map(_shapes, calls), strict=True):
        varying = (i for i, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1)
        dynamic[tensor] = dict.fromkeys(varying, torch.export.Dim.DYNAMIC)
    return driver.read(torch.export.export(network, example, dynamic_shapes=dynamic))


def _requested(source: Source, options: Mapping[str, Any]) -> Source:
    """Return a source with the arguments of `ts.compile` applied to it."""
    asked = request.updated(source.request, source.nodes, **options)
    return replace(source, request=asked, state=paired(source, options.get("state")))


def _signature(source: Source, call: seeds.Call) -> CallSignature:
    states, shapes = {state.input: state for state in source.state}, []
    for spec, shape in zip(source.inputs, _shapes(call), strict=True):
        order = states[spec.name].order(len(shape)) if spec.name in states else range(len(shape))
        shapes.append(tuple(shape[axis] for axis in order))
    return CallSignature(tuple(shapes))


def _instruction_sets(constraints: Constraints) -> list[hardware.InstructionSet]:
    """Return what to compile for. The other CPU may lack AVX-512, but is timed with it if not."""
    usual = next(x for x in hardware.host_instruction_sets() if x.vector_bytes < 64)
    is_timed = GPU not in constraints.machine.devices and usual.machine == "x86_64"
    return [usual, hardware.INSTRUCTION_SETS["avx512"]] if is_timed else [usual]


def _plans(source: Source, case: Case, card: hardware.Gpu) -> list[Plan]:
    """Return every plan that a case will ask for, since the other machine can compile none."""
    constraints, plans = Constraints(source.request, source.nodes), list[Plan]()
    machine = constraints.machine
    labels = dict.fromkeys(machine.targets, hardware.Gpu.absent("cuda"))
    machine.targets = dict.fromkeys(labels, card)
    for isa in _instruction_sets(constraints):
        # This machine's caches say nothing of the other's, so the typical sizes are used.
        vars(machine)["host"] = lambda _, isa=isa: hardware.Cpu(isa, cores=_CORES)
        compile_for = driver.compiler(source, Calibrator(source, machine))
        for faults in ([], *([fault] for fault in case.faults)):
            own: list[Plan] = []
            for call in (_signature(source, call) for call in case.calls):

                def serves(plan: Plan, call: CallSignature = call) -> bool:
                    return call.served_by(plan) is not None

                if not any(map(serves, own)):
                    own.append(compile_for(call, Placer(constraints, faults), serves))
            plans += own
    if any(plan.continuation for plan in plans):
        raise SystemExit("a case's shapes depend on computed values, so its plans can't be listed")
    # With an absent GPU's label a plan is tried on any card, and a lesser one refuses its kernels.
    return [replace(plan, targets=labels) for plan in plans]


def _write_models(folder: Path, table: Mapping[str, Case], card: hardware.Gpu) -> None:
    folder.mkdir()
    sources: dict[object, Source] = {}
    for name, case in table.items():
        began, seeded = time.monotonic(), seeds.fill(network := case.network())
        if (key := (case.network, repr(case.calls), case.dtype)) not in sources:
            sources[key] = _exported(network, case)
        source = _requested(sources[key], case.options)
        plans = _plans(source, case, card)
        weights.save_without(folder / f"{name}.tvms", source, plans, seeded)
        print(f"{name}: {len(plans)} plans in {time.monotonic() - began:.1f} s", flush=True)


def _folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec is not None
    return Path(next(iter(spec.submodule_search_locations or ())))


def _copy_package(package: str, folder: Path) -> None:
    target = folder.joinpath(*package.split("."))
    shutil.copytree(_folder_of(package), target, ignore=shutil.ignore_patterns("__pycache__"))


def _write_runtime(folder: Path) -> None:
    for package in (*build.PACKAGES, "platformdirs"):
        _copy_package(package, folder)
    for package in ("tvm_ffi", "tvm_ffi_orcjit"):
        (folder / package / "lib").mkdir(parents=True)
        shutil.copy(_folder_of(package) / "lib" / f"lib{package}.so", folder / package / "lib")
        # Without this file, another version that is installed there would be found first.
        (folder / package / "__init__.py").write_text(
            f'raise ImportError("the kit has only the library of {package}", name="{package}")\n'
        )
    # Saved plans are used only by the same build, which these versions are a part of.
    for name in build.DEPENDENCIES:
        version = importlib.metadata.version(name)
        (about := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def make(kit: Path, names: Sequence[str], is_small: bool, card: hardware.Gpu) -> None:
    table = cases.table(is_small)
    # Preset 1 saves about 1 MB for several more seconds, which the small kit's test can't spare.
    filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 0 if is_small else 1}]
    with tempfile.TemporaryDirectory() as temporary:
        payload = Path(temporary)
        _write_runtime(payload)
        _write_models(payload / "models", {name: table[name] for name in names}, card)
        kit.mkdir(parents=True)
        with (
            lzma.open(kit / PAYLOAD, "wb", filters=filters) as stream,
            tarfile.open(fileobj=stream, mode="w") as archive,
        ):
            archive.add(payload, ".")
    _copy_package("benchmarks.gpu_kit", kit)
    shutil.copy(_folder_of("benchmarks") / "__init__.py", kit / "benchmarks")
    manifest = {"cases": names, "small": is_small, "multiprocessors": card.units}
    (kit / MANIFEST).write_text(json.dumps(manifest))
    (kit / "check").write_text(_SCRIPT)
    (kit / "check").chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_kit", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", help="the cases to put in it (default: all)")
    parser.add_argument("--small", action="store_true", help="tiny sizes, for the simulated driver")
    parser.add_argument(
        "--multiprocessors", type=int, default=132, help="the card's (default: 132, an H100's)"
    )
    parser.add_argument("--capability", type=int, default=90, help="as 86 for sm_86 (default: 90)")
    parser.add_argument(
        "--shared-kib", type=int, default=227, help="a block's most shared memory (default: 227)"
    )
    options = parser.parse_intermixed_args()
    known = list(cases.table(options.small))
    if unknown := [name for name in options.cases if name not in known]:
        parser.error(f"there is no case {unknown[0]!r}, but: {', '.join(known)}")
    if options.multiprocessors < 1:
        parser.error("--multiprocessors must be at least 1")
    if options.folder.exists():
        parser.error(f"{options.folder} exists already")
    if not cuda_compiler.is_available():
        parser.error("nvcc is not on the PATH")
    gc.freeze()  # or every collection would walk all of PyTorch
    began, names = time.monotonic(), [x for x in known if x in (options.cases or known)]
    card = hardware.Gpu("cuda", units=options.multiprocessors, capability=options.capability)
    make(options.folder, names, options.small, replace(card, shared_bytes=options.shared_kib << 10))
    size = sum(x.stat().st_size for x in options.folder.rglob("*"))
    print(f"wrote {options.folder}: {size / 1e6:.1f} MB in {time.monotonic() - began:.0f} s")
    if size >= _MOST_BYTES:
        raise SystemExit(f"a kit must be under {_MOST_BYTES / 1e6:.0f} MB")
