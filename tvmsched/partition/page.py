"""This module writes placements as one HTML page, with each model folded by its modules."""

from __future__ import annotations

import base64
import hashlib
import html
import itertools
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tvmsched.partition import costs, picture
from tvmsched.partition.steps import PlacedStep, printable, verdict
from tvmsched.runtime.plan import Plan, layout

Module = tuple[str, ...]
# Browsers nest no more than some hundreds of elements.
_DEEPEST = 16
_HEADINGS = "Module or step", "Device", "Predicted", "Measured", "Copied", "Why"
_DEVICE_HEADINGS = "Device,Kernels,Predicted,Measured,Copied in,Weights,Memory,Budget".split(",")


@dataclass(frozen=True)
class Section:
    """A section shows one placement."""

    title: str
    plan: Plan
    steps: Sequence[PlacedStep]
    measured: Sequence[float | None]
    memory: Mapping[str, tuple[int, int | None]]
    """Each device has the bytes that a call needs there, and its budget."""
    remarks: Sequence[str]


@dataclass
class _Group:
    numbers: list[int] = field(default_factory=list)
    """These are all the steps in the module, at any depth."""
    children: dict[str | int, _Group] = field(default_factory=dict)
    """Each is a module by its name, or a step by its number, in the order that they start."""


def _module(name: str) -> Module:
    """Return a node's module, from an ONNX exporter's "/a/b.0/Conv", PyTorch's "a.b@x" or "a.b"."""
    if "/" in name:
        return tuple(filter(None, name.split("/")[:-1]))[:_DEEPEST]
    path, at, _ = name.rpartition("@")
    parts = re.findall(r"[^.]+(?:\.\d+(?=\.|$))*", path or name)  # an index stays with its list
    return tuple(parts if at else parts[:-1])[:_DEEPEST]


def _home(nodes: Sequence[str]) -> Module:
    """Return the innermost module that holds most of a kernel's nodes."""
    held = Counter(x[:n] for x in map(_module, nodes) for n in range(len(x) + 1))
    enough = max(count for module, count in held.items() if module) if len(held) > 1 else 0
    return max((module for module, count in held.items() if 2 * count > enough), key=len)


def _modules(section: Section) -> list[Module]:
    """Return each step's module. A copy goes with its first reader."""
    homes = [_home(step.nodes) if step.nodes else () for step in section.steps]
    if not any(homes):  # so fold the runs of steps on one device
        runs = [[*x] for _, x in itertools.groupby(enumerate(section.steps), lambda x: x[1].device)]
        return [(f"steps {x[0][0]} to {x[-1][0]}",) for x in runs for _ in x]
    readers: dict[int, Module] = {}
    for number, step in reversed(list(enumerate(section.plan.steps))):
        if step.copy:
            homes[number] = readers.get(step.copy[-1], ())
        readers |= dict.fromkeys(step.buffers, homes[number])
    return homes


def _tree(section: Section) -> _Group:
    root = _Group(list(range(len(section.steps))))
    for number, module in enumerate(_modules(section)):
        group = root
        keys: list[str | int] = [*module, number]
        for key in keys:
            (group := group.children.setdefault(key, _Group())).numbers.append(number)
    return root


def _text(text: str) -> str:
    return html.escape(printable(text))


def _size(count: int) -> str:
    return f"{count:,} B" if count < 1 << 20 else f"{count / (1 << 20):,.1f} MiB"


class _Writer:
    def __init__(self, section: Section, colours: Mapping[str, str]) -> None:
        self._section, self._colours = section, colours

    def _chip(self, device: str) -> str:
        return (
            f'<span class="chip" style="background:{self._colours[device]}">{_text(device)}</span>'
        )

    def _figures(self, numbers: Sequence[int]) -> list[str]:
        """Return the predicted and the measured time of some steps, and the bytes they copy."""
        steps, measured = self._section.steps, [self._section.measured[x] for x in numbers]
        copied = sum(steps[x].bytes_copied for x in numbers)
        return [
            costs.duration(sum(steps[x].seconds for x in numbers)),
            "&ndash;" if None in measured else costs.duration(sum(filter(None, measured))),
            _size(copied) if copied else "",
        ]

    def _cells(self, name: str, numbers: Sequence[int], why: str, depth: int) -> str:
        steps = [self._section.steps[x] for x in numbers]
        devices = sorted({str(x.device) for x in steps if x.nodes} or {str(steps[0].device)})
        cells = (" ".join(map(self._chip, devices)), *self._figures(numbers), _text(why))
        first = f'<span style="padding-left:{depth}em">{name}</span>'
        return first + "".join(f"<span>{cell}</span>" for cell in cells)

    def _step(self, number: int, depth: int) -> str:
        step = self._section.steps[number]
        what = ", ".join(step.operators) or f"copy of {step.bytes_copied:,} bytes"
        nodes = "".join(f"<small>{_text(node)}</small>" for node in step.nodes)
        cells = self._cells(f"<i>{number}</i> {_text(what)}{nodes}", [number], step.reason, depth)
        return f'<div class="row step{" copy" * (not step.nodes)}">{cells}</div>'

    def _rows(self, group: _Group, depth: int) -> Iterator[str]:
        for key, child in group.children.items():
            if len(child.numbers) == 1:
                yield self._step(child.numbers[0], depth)
                continue
            names = [str(key)]
            while len(child.children) == 1:
                ((key, child),) = child.children.items()
                names.append(str(key))
            steps = [self._section.steps[x] for x in child.numbers]
            name = f"<b>{_text('/'.join(names))}</b> <i>{len(steps)} steps</i>"
            is_open = 2 * len(steps) > len(self._section.steps)
            yield f'<details{" open" * is_open}><summary class="row">'
            yield self._cells(name, child.numbers, verdict(steps), depth) + "</summary>"
            yield from self._rows(child, depth + 1)
            yield "</details>"

    def _device(self, device: str) -> str:
        section, (needed, budget) = self._section, self._section.memory[device]
        own = [i for i, step in enumerate(section.steps) if str(step.device) == device]
        weights = sum(section.plan.buffers[b].size for b in layout.constants(section.plan, device))
        against = "none"
        if budget is not None:
            meter = f'<meter max="{budget}" value="{needed}"></meter>'
            against = f"{meter} {needed / max(budget, 1):.0%} of {_size(budget)}"
        kernels = sum(bool(section.steps[x].nodes) for x in own)
        sizes = map(_size, (weights, needed))
        cells = self._chip(device), kernels, *self._figures(own), *sizes, against
        return "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"

    def lines(self) -> Iterator[str]:
        section = self._section
        yield "<section>"
        if section.title:
            yield f"<h2>{_text(section.title.capitalize())}</h2>"
        yield from (f"<p>{_text(x[:1].upper() + x[1:]).rstrip('.')}.</p>" for x in section.remarks)
        yield "<table><tr>" + "".join(f"<th>{x}</th>" for x in _DEVICE_HEADINGS) + "</tr>"
        yield from map(self._device, sorted(section.memory))
        yield '</table><div class="row head">'
        yield "".join(f"<span>{x}</span>" for x in _HEADINGS) + "</div>"
        yield from self._rows(_tree(section), 0)
        yield "</section>"


def text(name: str, sections: Sequence[Section]) -> str:
    colours = picture.colours_of(device for x in sections for device in x.memory)
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    # The page's policy lets no other script run, and nothing be fetched.
    script = template.partition("<script>")[2].partition("</script>")[0]
    return string.Template(template).substitute(
        name=_text(Path(name).name or name),
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        sections="\n".join(line for x in sections for line in _Writer(x, colours).lines()),
    )
