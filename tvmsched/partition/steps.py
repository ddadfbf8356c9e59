"""A placed step is one step of a plan as a user sees it, with its device, reason and time."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tvmsched.partition import costs
from tvmsched.runtime import devices
from tvmsched.runtime.devices.base import Device
from tvmsched.runtime.plan import Plan, Step

_TIME = re.compile(r" by [\d.,]+ .s| the [\d.,]+ .s that")


def printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)


@dataclass(frozen=True)
class PlacedStep:
    """A placed step is a fused kernel, or a copy to `device`, which has no nodes."""

    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    device: Device
    reason: str
    bytes_copied: int
    _estimate: Callable[[], float] = field(repr=False, compare=False)

    @property
    def seconds(self) -> float:
        """Predict the step's time. The first time that this is asked, the device is measured."""
        return self._estimate()


def placed(plan: Plan, step: Step, speeds: costs.Speeds) -> PlacedStep:
    why = step.reason
    if step.faults:
        why = f"fallback: {'; '.join(dict.fromkeys(plan.faults[i].why for i in step.faults))}"
    return PlacedStep(
        tuple(origin.name for origin in step.origins),
        tuple(origin.operator for origin in step.origins),
        devices.device(step.device),
        why,
        plan.buffers[step.copy[0]].size if step.copy else 0,
        functools.partial(costs.seconds_of, plan, step, speeds),
    )


def verdict(steps: Iterable[PlacedStep]) -> str:
    """Say where some kernels run, and for each device the reason that covers most of its time."""
    reasons: dict[str, collections.Counter[str]] = {}
    for step in (step for step in steps if step.nodes):
        seconds = reasons.setdefault(str(step.device), collections.Counter())
        seconds[_TIME.sub("", step.reason)] += round(step.seconds * 1e9)
    found = (f"{device} ({x.most_common(1)[0][0]})" for device, x in sorted(reasons.items()))
    return printable(" and ".join(found))
