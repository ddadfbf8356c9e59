"""A placement says where each step of a compiled model runs, and why."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import overload

from tvmsched.errors import InputError
from tvmsched.partition import costs, files, overlap, picture
from tvmsched.partition.placer import Constraints
from tvmsched.runtime import devices
from tvmsched.runtime.devices.base import Device
from tvmsched.runtime.execution.binding import Span
from tvmsched.runtime.formats import archive
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Plan, Step, timeline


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


def _placed(plan: Plan, step: Step, speeds: costs.Speeds) -> PlacedStep:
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


class Placement(Sequence[PlacedStep]):
    """A placement has the steps in the order that they start. It prints as a table."""

    def __init__(
        self, plan: Plan, source: Source, constraints: Constraints, speeds: costs.Speeds
    ) -> None:
        self._plan, self._source, self._machine = plan, source, constraints.machine
        self._pinned = {node: device for node, (_, device) in constraints.pins.items()}
        self._steps = tuple(_placed(plan, step, speeds) for step in plan.steps)

    @overload
    def __getitem__(self, position: int) -> PlacedStep: ...
    @overload
    def __getitem__(self, position: slice) -> Sequence[PlacedStep]: ...
    def __getitem__(self, position: int | slice) -> PlacedStep | Sequence[PlacedStep]:
        return self._steps[position]

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def seconds(self) -> float:
        """Predict the time of a call, in which devices may work at once."""
        return max((span[3] for span in self._predicted_spans()), default=0.0)

    def _predicted_spans(self) -> list[Span]:
        processor, spans = self._machine.processor, []
        ends: dict[object, float] = {}
        for run in timeline.runs(self._plan, processor, stepwise=True):
            (number,) = run.steps
            ready = (ends[x] + overlap.HANDOFF * (x.worker != run.worker) for x in run.after)
            lane = (run.device, "copies") if run.is_prefetch else processor(run.device)
            began = max([ends.get(processor(run.device), 0.0), ends.get(lane, 0.0), *ready])
            legs = max(len(self._plan.steps[number].copy) - 1, 1)
            ends[run] = ends[lane] = began + self[number].seconds / legs
            spans.append((number, run.device, began, ends[run]))
        return spans

    @property
    def pins(self) -> dict[str, str]:
        """Return each node's device, to edit for `pin=`. A pin that fell back is kept as given."""
        return {name: device for name, (device, _) in self._entries().items()}

    def _entries(self) -> dict[str, tuple[str, str]]:
        entries = {}
        for step, placed in zip(self._plan.steps, self._steps, strict=True):
            for node in step.origins:
                device = self._pinned.get(node, step.device)
                now = "" if device == step.device else f"; on {step.device} as a {placed.reason}"
                entries[node.name] = device, node.operator + now
        return entries

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a placement file, to edit and give as `pin=`."""
        files.write_pins(path, ((name, *entry) for name, entry in self._entries().items()))

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write a picture of the graph, coloured by device: `.svg`, or `.dot` for Graphviz."""
        suffix = archive.as_path(path).suffix.lower()
        if suffix not in picture.FORMATS:
            raise InputError(f"cannot draw to {path}: its name must end in .svg or .dot")
        files.write(path, picture.FORMATS[suffix](picture.boxes(self._plan, self._source)))

    def _repr_svg_(self) -> str:
        return picture.svg(picture.boxes(self._plan, self._source))

    def __repr__(self) -> str:
        rows = [("step", "device", "ms", "copied", "reason", "nodes")]
        for number, step in enumerate(self):
            figures = f"{step.seconds * 1e3:.3f}", "" if step.nodes else f"{step.bytes_copied:,}"
            names = ", ".join(map(picture.printable, step.nodes)) or "(copy)"
            rows.append((str(number), str(step.device), *figures, step.reason, names))
        a, b, c, d, e, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [
            f"{r[0]:>{a}}  {r[1]:{b}}  {r[2]:>{c}}  {r[3]:>{d}}  {r[4]:{min(e, 40)}}  {r[5]}"
            for r in rows
        ]
        copies = [step.bytes_copied for step in self if not step.nodes]
        total = f"{len(self) - len(copies)} kernels, {len(copies)} copies of {sum(copies):,} bytes"
        running = {node for step in self._plan.steps for node in step.origins}
        if idle := len(set(self._source.nodes) - running):
            total += f"; {idle} other nodes are constant, unused or do nothing, and need no device"
        predicted = f"predicted: {costs.duration(self.seconds)} a call"
        return "\n".join([*lines, total, predicted, *self._plan.remarks])
