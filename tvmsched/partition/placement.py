"""A placement says where each step of a compiled model runs, and why."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import overload

from tvmsched.errors import Error, InputError
from tvmsched.partition import costs, files, overlap, page, picture, steps
from tvmsched.partition.placer import Constraints
from tvmsched.partition.steps import PlacedStep
from tvmsched.runtime.execution.binding import Span
from tvmsched.runtime.formats import archive
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Plan, timeline

Measure = Callable[[], tuple[Plan, Sequence[float], str]]
"""This times a plan like the placement's, and says on what inputs. It may raise an Error."""


class Placement(Sequence[PlacedStep]):
    """A placement has the steps in the order that they start. It prints as a table."""

    def __init__(
        self,
        plan: Plan,
        source: Source,
        constraints: Constraints,
        speeds: costs.Speeds,
        measure: Measure,
    ) -> None:
        self._plan, self._source, self._machine = plan, source, constraints.machine
        self._pinned = {node: device for node, (_, device) in constraints.pins.items()}
        self._measure, self._budgets = measure, constraints.request.budgets
        self._steps = tuple(steps.placed(plan, step, speeds) for step in plan.steps)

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
        """Write a page to read and search, `.html`; a picture, `.svg`; or `.dot` for Graphviz.

        The page has the times of the model's latest profile, or else of a few runs made now.
        """
        suffix = archive.as_path(path).suffix.lower()
        if suffix in (".html", ".htm"):
            text = page.text(self._source.name, [x._section(k) for k, x in self._parts().items()])
        elif suffix in picture.FORMATS:
            text = picture.FORMATS[suffix](picture.boxes(self._plan, self._source))
        else:
            raise InputError(f"cannot draw to {path}: its name must end in .html, .svg or .dot")
        files.write(path, text)

    def _parts(self) -> dict[str, Placement]:
        """Return the placements that a page shows, by their titles."""
        return {"": self}

    def _section(self, title: str) -> page.Section:
        try:
            timed, seconds, how = self._measure()
            found = dict(zip(_identities(timed), seconds, strict=True))
        except Error as error:
            found, how = {}, f"Nothing was measured: {error}."
        measured = list(map(found.get, _identities(self._plan)))
        names = dict.fromkeys((*(x.device for x in self._plan.steps), *self._budgets))
        needs = self._machine.held_by(self._plan, int, names)
        memory = {name: (needs[name], self._budgets.get(name)) for name in names}
        return page.Section(
            title, self._plan, self._steps, measured, memory, [*self._summary(), how]
        )

    def _repr_svg_(self) -> str:
        return picture.svg(picture.boxes(self._plan, self._source))

    def __repr__(self) -> str:
        from tvmsched.partition import table  # it imports rich

        return table.wrapped([*table.steps(self._steps), *self._summary()])

    def _summary(self) -> list[str]:
        copies = [step.bytes_copied for step in self if not step.nodes]
        total = f"{len(self) - len(copies)} kernels, {len(copies)} copies of {sum(copies):,} bytes"
        running = {node for step in self._plan.steps for node in step.origins}
        if idle := len(set(self._source.nodes) - running):
            total += f"; {idle} other nodes are constant, unused or do nothing, and need no device"
        return [total, f"predicted: {costs.duration(self.seconds)} a call", *self._plan.remarks]


def _identities(plan: Plan) -> Iterator[object]:
    """Name each step so that it is found in another plan which has other copies, if it is there."""
    seen = Counter[object]()
    for step in plan.steps:
        size = plan.buffers[step.copy[0]].size if step.copy else step.work
        seen[key := (step.device, tuple(step.origins), size)] += 1
        yield key, seen[key]
