"""This module fits a model's names and a placement's reasons into a terminal's 100 columns."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, chop_cells

from tvmsched.partition.steps import PlacedStep, printable

WIDTH = 100
# A longer reason pushes its own row's names along, and not the whole column.
_REASON = 40


def names(nodes: Sequence[str], room: int) -> str:
    """List as many of a step's nodes as fit. If none does, give the end of the first."""
    shown = list(map(printable, nodes)) or ["(copy)"]

    def rest(count: int) -> str:
        return f" +{len(shown) - count}" if count < len(shown) else ""

    for count in range(min(len(shown), room), 0, -1):
        if cell_len(text := ", ".join(shown[:count]) + rest(count)) <= room:
            return text
    end = chop_cells(shown[0][::-1], max(room - len(rest(1)) - 1, 2))[0][::-1]
    return f"…{end}{rest(1)}"


def wrapped(lines: Iterable[str]) -> str:
    """Join lines, and break those that are too long between words if that can be done."""
    found = []
    for line in lines:
        indent = " " * (len(line) - len(line.lstrip()) + 2)
        while cell_len(line) > WIDTH:
            head = chop_cells(line, WIDTH)[0]
            end = space if (space := head.rfind(" ")) > WIDTH // 2 else len(head)
            found.append(line[:end])
            line = indent + line[end:].lstrip()
        found.append(line)
    return "\n".join(found)


def steps(placed: Sequence[PlacedStep]) -> Iterator[str]:
    """Yield the lines of a placement's table. Names that don't fit in their row go under it."""
    rows = [("step", "device", "ms", "copied", "reason")]
    for number, step in enumerate(placed):
        figures = f"{step.seconds * 1e3:.3f}", "" if step.nodes else f"{step.bytes_copied:,}"
        rows.append((str(number), str(step.device), *figures, printable(step.reason)))
    a, b, c, d, e = (max(map(len, column)) for column in zip(*rows, strict=True))
    for r, nodes in zip(rows, [["nodes"], *(step.nodes for step in placed)], strict=True):
        start = f"{r[0]:>{a}}  {r[1]:{b}}  {r[2]:>{c}}  {r[3]:>{d}}  {r[4]:{min(e, _REASON)}}  "
        if cell_len(whole := start + names(nodes, sys.maxsize)) <= WIDTH:
            yield whole
            continue
        yield start.rstrip()
        if nodes:
            yield " " * (a + 4) + names(nodes, WIDTH - a - 4)
