"""A target says what to compile for, from a classic string, a device, or one of TVM's targets."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tvm

from schedules import hardware
from tvmsched.errors import DeviceError

_KINDS = {
    "llvm": "cpu",
    "cpu": "cpu",
    "cuda": "cuda",
    "gpu": "cuda",
    "opencl": "opencl",
    "cl": "opencl",
}
_OPTIONS = {
    "cpu": {"mcpu", "mtriple", "target", "mattr", "system-lib"},
    "cuda": {"arch"},
    "opencl": set(),
}
_IN_LLVM = {"FMA3": "fma", "ASIMDDP": "dotprod"}
# What TVM fills in by itself.
_IMPLIED = re.compile(r"kind|keys|tag|host|num-cores|max_.*|thread_warp_size|.*_limit|image_.*")


@dataclass(frozen=True)
class Target:
    kind: str
    """The kind is cpu, cuda or opencl."""
    index: int
    cpu: hardware.Cpu
    """If the target is a GPU, this describes the host's CPU."""
    arch: str | None = None
    system_lib: bool = False
    device: str = ""
    """This is the device's name, if the device is on another machine."""


def parse(target: object) -> Target:
    if isinstance(target, Target):
        return target
    if hasattr(target, "_processor"):  # a remote device
        given: Any = target
        return Target(given.kind, given.index, given._processor, device=str(given))
    if isinstance(target, tvm.target.Target):
        target = target.export()
    if isinstance(target, Mapping):
        name = str(target.get("kind"))
        options = {str(k): str(v) for k, v in target.items() if not _IMPLIED.fullmatch(str(k))}
    else:
        name, *words = str(target).split() or [""]
        options = dict(word.lstrip("-").partition("=")[::2] for word in words)
    name, _, number = name.lower().partition(":")
    if name not in _KINDS or not (number or "0").isdecimal():
        raise DeviceError(f"unknown target {str(target)!r}: use llvm, opencl or cuda")
    kind = _KINDS[name]
    if unknown := options.keys() - _OPTIONS[kind]:
        known = ", ".join(f"-{option}" for option in sorted(_OPTIONS[kind])) or "none"
        raise DeviceError(f"the target {name} has no option -{min(unknown)}: it has {known}")
    return Target(
        kind, int(number or 0), _cpu(options), options.get("arch"), "system-lib" in options
    )


def _cpu(options: Mapping[str, str]) -> hardware.Cpu:
    triple = options.get("mtriple") or options.get("target") or hardware.host_machine()
    machine = triple.partition("-")[0].replace("arm64", "aarch64")
    levels = [x for x in hardware.INSTRUCTION_SETS.values() if x.machine == machine]
    levels = [x for x in levels if not (x.rounds or x.has_tiles)]
    if not levels:
        raise DeviceError(f"cannot compile for {triple}: only for x86_64 and aarch64")
    model = options.get("mcpu", "native")
    if model == "native" and machine == hardware.host_machine():
        return hardware.host_cpu().without_tiles()  # a library may go into any program
    features = set(re.findall(r"\+([\w.]+)", options.get("mattr", "")))
    if model not in ("native", "generic"):
        plain = {"kind": "llvm", "mtriple": f"{machine}-linux-gnu"}
        if model not in tvm.target.codegen.llvm_get_cpu_archlist(tvm.target.Target(plain)):
            raise DeviceError(f"LLVM knows no {machine} CPU called {model!r}")
        features |= set(
            tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(plain | {"mcpu": model}))
        )
    fits = (x for x in levels if {_IN_LLVM.get(f, f.lower()) for f in x.features} <= features)
    return hardware.Cpu(next(fits))
