"""Makes a small folder that checks and times a model on a machine with an NVIDIA GPU.

python -m benchmarks.gpu_kit MODEL FOLDER      and there:      FOLDER/check

MODEL is an ONNX file of fixed shapes, or the name of one of the benchmark's. Making the kit needs
nvcc, but no GPU. Running it needs the driver, and Python 3.11 or later with NumPy.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import onnxruntime

import tvmsched as ts
from benchmarks import exports
from benchmarks.models import FOLDER, MODELS
from schedules import hardware
from tvmsched.cli import arrays
from tvmsched.runtime.devices import cuda_compiler as nvcc
from tvmsched.runtime.formats import build
from tvmsched.runtime.plan import signature

_SCRIPT = """#!/bin/sh
cd "$(dirname "$0")"
TVMSCHED_CPU_ISA={isa} exec ${{PYTHON:-python3}} -m tvmsched check model.tvms inputs.npz \\
    --expected expected.npz "$@"
"""


def _folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec is not None
    return Path(next(iter(spec.submodule_search_locations or ())))


def _copy_runtime(kit: Path) -> None:
    for package in (*build.PACKAGES, "platformdirs", "rich"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(_folder_of(package), kit / package, ignore=ignored)
    for package in ("tvm_ffi", "tvm_ffi_orcjit"):
        (kit / package / "lib").mkdir(parents=True)
        shutil.copy(_folder_of(package) / "lib" / f"lib{package}.so", kit / package / "lib")
    # The saved code is used only by the same build, which these versions are a part of.
    for name in build.DEPENDENCIES:
        version = importlib.metadata.version(name)
        (folder := kit / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists already")
    if not nvcc.is_available():
        parser.error("nvcc is not on the PATH")
    known = MODELS.get(options.model)
    path = exports.path_of(options.model, FOLDER, known.write) if known else options.model
    feed = known.feed() if known else {}
    # The other machine's CPU packs the weights, and may be older than this one.
    isa = next(x.name for x in hardware.host_instruction_sets() if x.vector_bytes < 64)
    os.environ["TVMSCHED_CPU_ISA"] = isa
    warnings.simplefilter("ignore", ts.FallbackWarning)
    model = ts.compile(path, shapes={name: x.shape for name, x in feed.items()}, devices="cuda")
    if not all(spec.is_fixed for spec in model.inputs):
        parser.error("the model's sizes must be fixed")
    feed = feed or {
        x.name: signature.made_up(x, np.array(x.shape).tolist(), 1) for x in model.inputs
    }
    expected = onnxruntime.InferenceSession(path).run(None, feed)

    kit = options.folder
    _copy_runtime(kit)
    model.save(kit / "model.tvms")
    arrays.write_outputs(kit / "inputs.npz", feed)
    arrays.write_outputs(kit / "expected.npz", dict(zip(model.output_names, expected, strict=True)))
    (kit / "check").write_text(_SCRIPT.format(isa=isa))
    (kit / "check").chmod(0o755)
    print(f"wrote {kit}: {sum(x.stat().st_size for x in kit.rglob('*')) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
