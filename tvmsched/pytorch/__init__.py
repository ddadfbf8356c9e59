"""This package gives PyTorch a backend for `torch.compile`, and tensors that live on our devices.

compiled = torch.compile(model, backend="tvmsched", options={"pin": {"layer4": "cuda:0"}})
"""

from __future__ import annotations

import importlib.util
from collections import Counter
from dataclasses import dataclass
from typing import Any

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        'tvmsched.pytorch needs PyTorch: pip install "tvmsched[pytorch]"', name="torch"
    )

from tvmsched.partition.placement import Placement
from tvmsched.pytorch import compiled as _compiled
from tvmsched.pytorch import device_tensor as _device_tensor
from tvmsched.pytorch.compiled import backend
from tvmsched.pytorch.device_tensor import DeviceTensor
from tvmsched.pytorch.mode import EagerMode

__all__ = ["DeviceTensor", "EagerMode", "Report", "backend", "report"]


@dataclass(frozen=True)
class Report:
    counts: Counter[str]
    """This counts each operator left to PyTorch: its nodes in a compiled model, else its calls."""
    placements: list[Placement]
    """There is a placement for each compiled segment that has run."""

    @property
    def left_in_torch(self) -> list[str]:
        return list(self.counts)

    def __str__(self) -> str:
        left = ", ".join(f"{name} ({count})" for name, count in self.counts.items())
        return "\n\n".join([*map(str, self.placements), f"Left in PyTorch: {left or 'nothing'}"])


def report(subject: Any = None) -> Report:
    """Report on the calls so far of a compiled model, of an EagerMode, or of all DeviceTensors."""
    if subject is None or isinstance(subject, DeviceTensor):
        return Report(_device_tensor.FALLBACKS.copy(), [])
    if isinstance(subject, EagerMode):
        return Report(subject._scope.fallbacks.copy(), [])
    cuts = [cut for capture in _compiled.captures_of(subject) for cut in capture.cuts]
    models = (segment.model for cut in cuts for segment in cut.segments)
    return Report(Counter(x for cut in cuts for x in cut.left), [x.placement for x in models if x])
