"""This module estimates how long kernels and copies take on a device, from figures it stores."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvmsched.errors import DeviceError, InputError
from tvmsched.partition import files
from tvmsched.runtime import devices
from tvmsched.runtime.formats import archive
from tvmsched.runtime.plan import Origin, Plan, Shape, Step, Work, is_cpu

VERSION = 1
# Work outside a contraction has no fused multiply-adds and no register tiles.
_CONTRACTION_ADVANTAGE = 4
_RATES, _DELAYS = ("gflops", "memory_gbps", "copy_gbps", "correction"), ("launch_us", "copy_us")
FIGURES = (*_RATES[:3], *_DELAYS)
"""These figures hold for any model."""


@dataclass(frozen=True)
class Speed:
    gflops: float
    memory_gbps: float
    launch_us: float
    copy_gbps: float
    copy_us: float
    kernels: Mapping[str, float] = field(default_factory=dict)
    """These are measured seconds, by the names of a kernel's nodes."""
    correction: float = 1.0
    """This is the ratio of those to their estimates, for kernels that are fused differently."""
    shapes: Sequence[Sequence[int]] = ()
    """The kernels were measured on inputs of these shapes."""
    gains: Sequence[float] = (1, 1, 1, 1, 1)
    """These multiply `gflops`: for plain contractions, and then for each part that `Work` has."""

    def estimate(self, work: Work) -> float:
        parts = work.in_float16, work.in_int8, work.in_windows, work.spared
        pairs = zip((work.contractions - sum(parts), *parts), self.gains, strict=True)
        contractions = sum(x / gain for x, gain in pairs)
        arithmetic = (contractions + _CONTRACTION_ADVANTAGE * work.others) / self.gflops
        return self.launch_us / 1e6 + (arithmetic + work.moved / self.memory_gbps) / 1e9

    def kernel(self, origins: Sequence[Origin], work: Work, repeats: int = 1) -> float:
        return self.kernels.get(label(origins), self.estimate(work) * self.correction * repeats)

    def copy(self, size: int) -> float:
        return self.copy_us / 1e6 + size / self.copy_gbps / 1e9 if size else 0.0


Speeds = Callable[[str, Sequence[Shape] | None], Speed]
"""This gives a device's figures, for a model's input shapes if they are known."""

TYPICAL_GPU = Speed(8000, 400, 4, 12, 15)
TYPICAL_CPU = Speed(50, 15, 1, 8, 5)
"""These are the figures of one thread."""
TYPICAL_REMOTE = Speed(200, 30, 2, 0.11, 500)
"""This is a CPU over gigabit Ethernet."""


def label(origins: Sequence[Origin]) -> str:
    return ", ".join(origin.name for origin in origins)


def seconds_of(plan: Plan, step: Step, speeds: Speeds) -> float:
    if not step.copy:
        return speeds(step.device, plan.input_shapes).kernel(step.origins, step.work)
    ends = [x for b in step.copy if not is_cpu(x := plan.buffers[b].device)] or [step.device]
    return sum(speeds(x, plan.input_shapes).copy(plan.buffers[step.copy[0]].size) for x in ends)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-4 else f"{seconds * 1e3:,.2f} ms"


class Costs(dict[str, dict[str, Any]]):
    """This holds each device's figures, to edit and give as `costs=`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        lines = []
        for device, figures in self.items():
            table = f"devices.{files.quoted(device)}"
            lines += ["", f"[{table}]"]
            lines += [f"{k} = {json.dumps(x)}" for k, x in figures.items() if k != "kernels"]
            if kernels := figures.get("kernels"):
                lines += ["", f"[{table}.kernels]"]
                lines += [f"{files.quoted(name)} = {x!r}" for name, x in kernels.items()]
        comment = "# How fast each device is. Pass this file as costs= or --costs."
        files.write_document(path, comment, VERSION, lines)


def read(given: Any) -> dict[str, dict[str, Any]]:
    """Read figures from a mapping or a file. A device may have only some of its figures."""
    where = ""
    if isinstance(given, str | os.PathLike):
        document = files.Document(archive.as_path(given), "cost table", VERSION, "devices")
        given, where = document.table, f"{given}: "
    if not isinstance(given, Mapping | None):
        raise InputError('costs= is a file, or a mapping such as {"cuda:0": {"gflops": 9000}}')
    table = {}
    for name, figures in (given or {}).items():
        try:
            device = str(devices.device(name))
        except DeviceError as error:
            raise DeviceError(f"{where}{error}") from None
        if not isinstance(figures, Mapping):
            raise InputError(f"{where}the costs of {device} are a table, such as gflops = 9000")
        table[device] = {k: _checked(k, x, f"{where}{k} of {device}") for k, x in figures.items()}
    return table


def _checked(key: str, value: Any, what: str) -> Any:
    if key == "kernels" and isinstance(value, Mapping):
        return {str(name): _checked("launch_us", x, what) for name, x in value.items()}
    if key == "shapes" and isinstance(value, Sequence):
        try:
            return [list(map(int, shape)) for shape in value]
        except (TypeError, ValueError):
            raise InputError(f"{what} must be a list of shapes") from None
    if key not in (*_RATES, *_DELAYS):
        raise InputError(f"{what} is not known: give {', '.join(FIGURES)}")
    is_number = isinstance(value, int | float) and 0 <= value < math.inf
    if not is_number or (key in _RATES and not value):
        raise InputError(f"{what} must be a positive number, not {value!r}")
    return float(value)
