"""The report is written as text and as JSON after every case, so an early end loses little."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.gpu_kit.records import OURS, PASSED, TOLERANCE, Record
from benchmarks.gpu_kit.trial import Case

_LEGEND = f"""\
An error is a share of the largest output, against PyTorch in float64, and may be {TOLERANCE:g},
or more in the cases that are named for a narrower type.
A time is the median of single calls, in ms, each waiting for its work. Contenders take turns, with
the peers' TF32 off. Data stays on the GPU, except for a session's tokens and in cpu-scaling."""
_MOST_NODE_CHARACTERS = 90


def _table(rows: Sequence[Sequence[str]], aligned: str) -> list[str]:
    """Return rows in columns. `aligned` has a `<` or a `>` for each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{x:{how}{n}}" for x, how, n in zip(row, aligned, widths, strict=True)).rstrip()
        for row in rows
    ]


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f}"


def _error(error: float) -> str:
    return f"{error:.1e}"


def _worst_error(record: Record) -> str:
    errors = [check.error for check in record.checks if check.error is not None]
    return _error(max(errors)) if errors else ""


def _doubts(record: Record) -> Iterator[str]:
    """Yield what a reader of a case's row must also be told."""
    if record.why:
        yield record.why
    for peer, why in record.missing.items() if record.status == PASSED else ():
        yield f"{peer} is missing: {why}"
    for peer, error in record.peer_errors.items():
        if error > TOLERANCE:
            yield f"the answer of {peer} is outside float32's tolerance: {_error(error)}"


def _details(record: Record) -> Iterator[str]:
    for check in record.checks:
        error = "" if check.error is None else f": error {_error(check.error)}"
        yield f"{'ok   ' if check.holds else 'WRONG'} {check.what}{error}"
    yield from record.notes
    yield from (f"{peer}: error {_error(error)}" for peer, error in record.peer_errors.items())
    yield from (f"{peer} is missing: {why}" for peer, why in record.missing.items())
    for timing in record.timings:
        rows = [(timing.what, "ms", "quartiles", "calls")]
        for name, x in timing.times.items():
            spread = " to ".join(map(_milliseconds, x.quartiles))
            rows.append((name, _milliseconds(x.seconds), spread, str(x.calls)))
        yield from ("", *_table(rows, "<>>>"))
    if record.kernels:
        rows = [("ms", "GFLOP/s", "device", "nodes")]
        for kernel in record.kernels:
            nodes = ", ".join(kernel.nodes)[:_MOST_NODE_CHARACTERS] or "(copy)"
            rows.append(
                (_milliseconds(kernel.seconds), f"{kernel.gflops:.0f}", kernel.device, nodes)
            )
        yield from (
            "",
            "Each step is timed alone, with a launch and a wait, over all of its trips.",
        )
        yield from _table(rows, ">><<")
    if record.log.strip():
        yield from ("", "It printed:", *record.log.splitlines())


class Report:
    def __init__(
        self, folder: Path, cases: Mapping[str, Case], manifest: Mapping[str, Any], began: float
    ) -> None:
        self._folder, self._began = folder, began
        form = "small sizes, whose times mean nothing" if manifest["small"] else "full sizes"
        self.facts: dict[str, str | int] = {
            "kit": f"{form}, scheduled for {manifest['multiprocessors']} multiprocessors"
        }
        self.records = {
            name: Record(missing=dict.fromkeys(case.peers, "the case did not get that far"))
            for name, case in cases.items()
        }

    @property
    def has_passed(self) -> bool:
        return all(record.status == PASSED for record in self.records.values())

    def headline(self, name: str) -> str:
        record = self.records[name]
        return f"{name}: {record.status} ({record.seconds:.1f} s) {record.why}".rstrip()

    def summary(self) -> str:
        every = self.records.values()
        names = [OURS, *(x for record in every for x in record.missing)]
        names += [x for record in every for timing in record.timings for x in timing.times]
        contenders = sorted(set(names), key=lambda name: (name != OURS, name))
        rows, doubts = (
            [["case", "status", "error", *contenders, "timed on"]],
            dict[str, list[str]](),
        )
        for name, record in self.records.items():
            # Of two timings of the same work, the later has torch.compile as well.
            timings = {timing.what: timing.times for timing in record.timings} or {"": {}}
            for what, times in timings.items():
                cells = dict.fromkeys(record.missing, "missing")
                cells |= {x: _milliseconds(each.seconds) for x, each in times.items()}
                figures = (cells.get(x, "") for x in contenders)
                rows.append([name, record.status, _worst_error(record), *figures, what])
            for doubt in _doubts(record):
                doubts.setdefault(doubt, []).append(name)
        passed, seconds = sum(x.status == PASSED for x in every), time.monotonic() - self._began
        parts = (
            _table([(name, str(fact)) for name, fact in self.facts.items()], "<<"),
            [_LEGEND],
            _table(rows, f"<<>{'>' * len(contenders)}<"),
            [f"{', '.join(cases)}: {doubt}" for doubt, cases in doubts.items()],
            [f"{passed} of {len(every)} cases passed, in {seconds:.0f} s."],
        )
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def write(self) -> None:
        sections = [self.summary()]
        for name, record in self.records.items():
            lines = (f"  {line}".rstrip() for line in _details(record))
            sections.append("\n".join([self.headline(name), *lines]))
        content = {
            "passed": self.has_passed,
            "seconds": time.monotonic() - self._began,
            "machine": self.facts,
            "cases": {name: asdict(record) for name, record in self.records.items()},
        }
        # JSON has no number for an infinite error, so that becomes the string "Infinity".
        content = json.loads(json.dumps(content), parse_constant=str)
        for name, text in (("txt", "\n\n".join(sections)), ("json", json.dumps(content))):
            # A kill may come at any moment, and must find the old file or the new one whole.
            (partial := self._folder / f"report.{name}.partial").write_text(f"{text}\n", "utf-8")
            partial.replace(partial.with_suffix(""))
