"""The tuning log has a line of JSON for each trial, and is only ever added to."""

from __future__ import annotations

import hashlib
import json
import math
import os
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from schedules import hardware
from tvmsched.errors import InputError, ModelError, reason
from tvmsched.runtime.formats.archive import as_path

VERSION = 1
Settings = dict[str, Mapping[str, Any]]
"""Settings are the values of the knobs, by workload."""


@dataclass(frozen=True)
class Trial:
    workload: str
    """This is a hash of what is computed, and of the hardware."""
    config: Mapping[str, Any]
    seconds: float | None
    default_seconds: float | None
    """The default schedule was timed beside the trial. Both times are None if the trial failed."""
    is_winner: bool = False
    """A winner gave the right answer, and was faster when it was timed again."""
    error: str = ""

    @property
    def ratio(self) -> float:
        return (
            self.seconds / self.default_seconds
            if self.seconds and self.default_seconds
            else math.inf
        )

    def line(self) -> str:
        fields = json.loads(json.dumps(asdict(self)))  # as they will be read
        return json.dumps({"version": VERSION, **fields, "crc": _crc(fields)}) + "\n"


def _crc(fields: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def workload(what: str, target: hardware.Cpu | hardware.Gpu) -> str:
    return f"{hashlib.sha256(what.encode()).hexdigest()[:32]} on {hardware.summary(target)}"


def winners(trials: Iterable[Trial]) -> dict[str, Trial]:
    ranked = sorted((x for x in trials if x.is_winner), key=lambda trial: -trial.ratio)
    return {trial.workload: trial for trial in ranked}


def parse(lines: Iterable[str | bytes], name: str) -> list[Trial]:
    trials, damaged = [], []
    for number, line in ((n, x) for n, x in enumerate(lines, 1) if x.strip()):
        try:
            fields = json.loads(line)
            if (version := fields.pop("version")) > VERSION:
                raise ModelError(f"{name} is a tuning log of version {version}: upgrade tvmsched")
            crc = fields.pop("crc", None)
            trial = Trial(**fields)
            if not (
                crc in (None, _crc(fields))
                and isinstance(trial.workload, str)
                and isinstance(trial.config, dict)
                and trial.ratio > 0
            ):
                raise ValueError
            trials.append(trial)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            damaged.append(number)
    if len(damaged) > 1 and not trials:
        raise ModelError(f"{name} is not a tuning log")
    if damaged:
        more = f" and {len(damaged) - 1} more" if damaged[1:] else ""
        warnings.warn(f"{name}: skipping the damaged line {damaged[0]}{more}", stacklevel=2)
    return trials


def read(path: Path) -> list[Trial]:
    try:
        return parse(path.read_bytes().splitlines(), str(path))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the tuning log {path}: {reason(error)}") from None


def append(path: Path, trials: Sequence[Trial]) -> None:
    """Append trials in one write, so that processes can share a log. A cut line spoils no other."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as stream:
            size = stream.seek(0, os.SEEK_END)
            is_cut = size and os.pread(stream.fileno(), 1, size - 1) != b"\n"
            data = ("\n" * bool(is_cut) + "".join(x.line() for x in trials)).encode()
            if stream.write(data) < len(data):
                raise OSError("the disk is full")
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot write the tuning log {path}: {reason(error)}") from None


def settings(given: Any) -> Settings:
    """Read the settings from a log, a tuner's result, or what that gives as its `settings`."""
    if isinstance(given, str | os.PathLike):
        return {name: trial.config for name, trial in winners(read(as_path(given))).items()}
    found = {} if given is None else getattr(given, "settings", given)
    if not (isinstance(found, dict) and all(isinstance(x, Mapping) for x in found.values())):
        raise InputError(f"tuning= takes the path of a log or a tuner's result, not {given!r}")
    return found
