"""This package finds devices by name. A new kind is a subclass of `Device`, listed here."""

from __future__ import annotations

import itertools
import operator
from typing import Any

from tvmsched.errors import DeviceError
from tvmsched.runtime.devices.base import Device
from tvmsched.runtime.devices.cpu import Cpu
from tvmsched.runtime.devices.cuda import Cuda
from tvmsched.runtime.devices.opencl import OpenCL
from tvmsched.runtime.devices.remote import Remote

KINDS: tuple[type[Device], ...] = (Cpu, Cuda, OpenCL)
_NAMES: dict[str | int, type[Device]] = {
    **{name: kind for kind in KINDS for name in (kind.kind, kind.device_type)},
    "llvm": Cpu,
    "gpu": Cuda,
    "cl": OpenCL,
}


def device(name: Any = "cpu", index: int = 0) -> Device:
    """Return a device by a name such as `"opencl:1"`, a kind, a target, or DLPack's number."""
    if isinstance(name, Device):
        return name
    if isinstance(name, str) and name.lower().startswith("rpc://"):
        server, _, inner = name[len("rpc://") :].rstrip("/").rpartition("/")
        return Remote.at(server or inner, device(inner if server else "cpu"))
    if hasattr(name, "dlpack_device_type"):  # one of TVM's
        name, index = int(name.dlpack_device_type()), name.index
    kind, number = name, str(index)
    if isinstance(name, str):
        kind, colon, given = (name.lower().split() or [""])[0].partition(":")
        number = given if colon else number
    elif hasattr(name, "__index__"):
        kind = operator.index(name)
    if not isinstance(kind, str | int) or kind not in _NAMES or not number.isdecimal():
        raise DeviceError(f"unknown device {name!r}: use cpu, cuda or opencl, as in 'opencl:0'")
    return _NAMES[kind](int(number))


context = device
"""Classic TVM had this name for `device`."""


def devices() -> list[Device]:
    """Return the devices that are present. A card that OpenCL lists too is CUDA's alone."""
    found: list[Device] = [Cpu()]
    for kind in KINDS[1:]:
        taken = {each._processor_id for each in found} - {None}
        present = itertools.takewhile(lambda each: each.exist, map(kind, itertools.count()))
        found += [each for each in present if each._processor_id not in taken]
    return found
