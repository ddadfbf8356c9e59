"""A profile shows where a model's time goes, step by step and as a timeline."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

from tvmsched.partition import files
from tvmsched.partition.placement import Placement
from tvmsched.runtime.execution.binding import Span


@dataclass(frozen=True)
class KernelTime:
    """This times one fused kernel or a copy. `nodes` and `operators` are the model's own names."""

    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    device: str
    seconds: float
    share: float
    gflops: float


class Profile(Sequence[KernelTime]):
    """A profile has the steps in the plan's order. It prints as a table, slowest first."""

    def __init__(
        self, placement: Placement, seconds: Sequence[float], spans: Sequence[Span]
    ) -> None:
        self._placement, self._spans, total = placement, spans, sum(seconds)
        self._kernels = tuple(
            KernelTime(
                x.nodes,
                x.operators,
                str(x.device),
                t,
                t / total,
                step.operations / (t or math.inf) / 1e9,
            )
            for x, step, t in zip(placement, placement._plan.steps, seconds, strict=True)
        )

    @overload
    def __getitem__(self, position: int) -> KernelTime: ...
    @overload
    def __getitem__(self, position: slice) -> Sequence[KernelTime]: ...
    def __getitem__(self, position: int | slice) -> KernelTime | Sequence[KernelTime]:
        return self._kernels[position]

    def __len__(self) -> int:
        return len(self._kernels)

    def __repr__(self) -> str:
        from tvmsched.partition import table  # it imports rich

        lines = [f"{'ms':>9} {'share':>6} {'GFLOP/s':>8}  {'device':9} nodes"]
        for kernel in sorted(self, key=lambda kernel: -kernel.seconds):
            figures = f"{kernel.seconds * 1e3:9.3f} {kernel.share:6.1%} {kernel.gflops:8.1f}"
            start = f"{figures}  {kernel.device:9} "
            lines.append(start + table.names(kernel.nodes, table.WIDTH - len(start)))
        total = sum(kernel.seconds for kernel in self)
        return "\n".join([*lines, f"{total * 1e3:9.3f} in {len(self)} steps"])

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write one run's timeline for Perfetto: a lane for each device, measured and predicted."""
        zero = min((span[2] for span in self._spans), default=0.0)
        measured = [
            (step, on, began - zero, ended - zero) for step, on, began, ended in self._spans
        ]
        lanes = {on: number for number, on in enumerate(sorted({span[1] for span in measured}), 1)}
        events: list[dict[str, Any]] = []
        both = ("measured", measured), ("predicted", self._placement._predicted_spans())
        for process, (title, spans) in enumerate(both, 1):
            events.append(
                {"ph": "M", "pid": process, "name": "process_name", "args": {"name": title}}
            )
            for on, lane in lanes.items():
                about = {"ph": "M", "pid": process, "tid": lane, "name": "thread_name"}
                events.append(about | {"args": {"name": on}})
            for number, on, began, ended in spans:
                step = self._placement[number]
                times = {
                    "measured_us": self[number].seconds * 1e6,
                    "predicted_us": step.seconds * 1e6,
                }
                events.append(
                    {"ph": "X", "pid": process, "tid": lanes[on], "cat": title}
                    | {"name": ", ".join(step.nodes) or f"copy to {step.device}"}
                    | {"ts": began * 1e6, "dur": (ended - began) * 1e6}
                    | {"args": {"reason": step.reason, **times}}
                )
        files.write(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
