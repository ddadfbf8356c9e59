"""This module draws a plan's steps, coloured by device, as SVG or for Graphviz."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tvmsched.partition.steps import printable
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Plan

_COLOURS = ("#a6cee3", "#b2df8a", "#fdbf6f", "#cab2d6", "#fb9a99", "#ffff99")
_COPY = "#c00000"
_WIDTH, _HEIGHT, _ROW, _GUTTER, _LETTERS = 290, 34, 50, 70, 42


@dataclass(frozen=True)
class Box:
    """A box is a kernel or a copy, or with no device, one of the model's inputs or outputs."""

    title: str
    detail: str
    device: str | None = None
    reads: Sequence[int] = ()
    is_copy: bool = False


def boxes(plan: Plan, source: Source) -> list[Box]:
    found = [Box(printable(spec.name), "input") for spec in source.inputs]
    maker = {i: b.source for i, b in enumerate(plan.buffers) if b.kind == "input"}
    for step in plan.steps:
        reads = sorted({maker[b] for b in step.buffers if b in maker})
        maker |= dict.fromkeys(step.written, len(found))
        if step.copy:
            size = plan.buffers[step.copy[0]].size
            found.append(Box(f"copy to {step.device}", f"{size:,} bytes", step.device, reads, True))
        else:
            names, types = (", ".join(map(printable, x)) for x in zip(*step.origins, strict=True))
            found.append(Box(types, names, step.device, reads))
    made = {
        b.source: maker[i] for i, b in enumerate(plan.buffers) if b.kind == "output" and i in maker
    }
    for position, name in enumerate(source.outputs):
        found.append(
            Box(printable(name), "output", None, [made[position]] if position in made else [])
        )
    return found


def colours_of(devices: Iterable[str | None]) -> dict[str, str]:
    return dict(zip(sorted({*filter(None, devices)}), itertools.cycle(_COLOURS), strict=False))


def _short(text: str) -> str:
    return text if len(text) <= _LETTERS else text[: _LETTERS - 1] + "…"


def dot(drawn: Sequence[Box]) -> str:
    def quoted(*lines: str) -> str:
        escaped = (x.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in lines)
        return '"' + "\\n".join(escaped) + '"'

    colours = colours_of(box.device for box in drawn)
    lines = ["digraph placement {", '  node [shape=box, style=filled, fontname="sans-serif"];']
    for number, box in enumerate(drawn):
        label = quoted(box.title, *box.detail.split(", "), *filter(None, [box.device]))
        mark = f', color="{_COPY}", style="filled,dashed,bold"' if box.is_copy else ""
        fill = colours.get(box.device or "", "white")
        lines.append(f'  n{number} [label={label}, fillcolor="{fill}"{mark}];')
        edge = f' [color="{_COPY}", style=dashed]' if box.is_copy else ""
        lines += [f"  n{other} -> n{number}{edge};" for other in box.reads]
    return "\n".join([*lines, "}\n"])


def svg(drawn: Sequence[Box]) -> str:
    colours = colours_of(box.device for box in drawn)
    columns = {name: _GUTTER + i * (_WIDTH + _GUTTER) for i, name in enumerate(colours)}
    corners = [
        (columns.get(box.device or "", _GUTTER), (row + 1) * _ROW) for row, box in enumerate(drawn)
    ]
    width, height = _GUTTER + max(len(columns), 1) * (_WIDTH + _GUTTER), (len(drawn) + 1) * _ROW
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for name, x in columns.items():
        parts.append(f'<text x="{x + _WIDTH // 2}" y="30" font-size="16">{name}</text>')
    for box, (x, y) in zip(drawn, corners, strict=True):
        stroke = f'stroke="{_COPY}" stroke-dasharray="5 3"' if box.is_copy else 'stroke="#444"'
        for other in box.reads:
            parts.append(f'<path d="{_edge(*corners[other], x, y)}" fill="none" {stroke}/>')
    for box, (x, y) in zip(drawn, corners, strict=True):
        stroke = f'stroke="{_COPY}" stroke-dasharray="5 3"' if box.is_copy else 'stroke="#444"'
        fill, middle = colours.get(box.device or "", "white"), x + _WIDTH // 2
        parts.append(
            f"<g><title>{html.escape(box.detail)}</title>"
            f'<rect x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" fill="{fill}" {stroke} '
            f'rx="{_HEIGHT // 2 if box.is_copy else 3}"/>'
            f'<text x="{middle}" y="{y + 14}">{html.escape(_short(box.title))}</text>'
            f'<text x="{middle}" y="{y + 28}" font-size="10">{html.escape(_short(box.detail))}'
            "</text></g>"
        )
    return "\n".join([*parts, "</svg>\n"])


def _edge(x0: int, y0: int, x1: int, y1: int) -> str:
    """Draw an edge straight down to the next box, or through the gutter to a later one."""
    if x0 == x1 and y1 - y0 == _ROW:
        return f"M{x0 + _WIDTH // 2} {y0 + _HEIGHT}V{y1}"
    start, end = x0 + _WIDTH * (x1 > x0), x1 + _WIDTH * (x1 < x0)
    bend = min(_GUTTER - 10, 10 + (y1 - y0) // 8)
    out, back = start + (bend if x1 > x0 else -bend), end + (bend if x1 < x0 else -bend)
    y0, y1 = y0 + _HEIGHT // 2, y1 + _HEIGHT // 2
    return f"M{start} {y0}C{out} {y0} {back} {y1} {end} {y1}"


FORMATS = {".svg": svg, ".dot": dot}
