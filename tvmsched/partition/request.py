"""This module checks `devices=`, `pin=` and `fallback=`, and finds the nodes that a pin means."""

from __future__ import annotations

import difflib
import fnmatch
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from schedules.hardware import PRECISIONS
from tvmsched.errors import DeviceError, InputError
from tvmsched.partition import costs, files
from tvmsched.runtime import devices
from tvmsched.runtime.formats import tuning
from tvmsched.runtime.formats.archive import as_path
from tvmsched.runtime.formats.saved import Request
from tvmsched.runtime.host import memory
from tvmsched.runtime.plan import HOST, Origin

_BY_TYPE = "op:"


def updated(request: Request, nodes: Sequence[Origin], **given: Any) -> Request:
    """Return `request` with those of `compile`'s arguments that are given."""
    if "devices" in given:
        request = replace(request, devices=_devices(given["devices"]))
    if "pin" in given:
        request = replace(request, pins=tuple(read_pins(given["pin"], nodes)))
    if "fallback" in given:
        chosen = given["fallback"]
        request = replace(request, fallback=None if chosen is None else _name(chosen))
    if "memory" in given:
        request = replace(request, budgets=_budgets(given["memory"]))
    if "tuning" in given:
        request = replace(request, tuning=tuning.settings(given["tuning"]))
    if (precision := given.get("precision", request.precision)) not in (None, *PRECISIONS):
        raise InputError(f"precision= is None or one of {', '.join(PRECISIONS)}, not {precision!r}")
    request = replace(request, precision=precision)
    flags: Any = {name: bool(given[name]) for name in given.keys() & {"measure", "exact"}}
    request = replace(request, **flags)
    if "costs" in given:
        request = replace(request, costs=costs.read(given["costs"]))
    usable = {HOST, request.fallback, *(request.devices or ()), *(x for _, x in request.pins)}
    for device in request.budgets.keys() - usable if request.devices != "auto" else ():
        raise InputError(
            f"{device} has a budget, but the model can't use it: add it to the devices"
        )
    if isinstance(request.devices, tuple):
        for pattern, device in request.pins:
            if device not in (*request.devices, request.fallback):
                raise InputError(
                    f"{pattern!r} is pinned to {device}, but the devices are "
                    f"{', '.join(request.devices)}: add it to them"
                )
    return request


def _name(device: object) -> str:
    return str(devices.device(device))


def _budgets(given: Any) -> dict[str, int]:
    if not isinstance(given, Mapping | None):
        raise InputError('memory= maps devices to sizes, such as {"cuda:0": "64MiB"}')
    pairs = (given or {}).items()
    return {_name(name): memory.parse_size(size, f"the budget of {name}") for name, size in pairs}


def _devices(given: Any) -> Any:
    if given is None or (isinstance(given, str) and given.lower() == "auto"):
        return given and "auto"
    if isinstance(given, Mapping | set | frozenset):
        raise InputError('devices= is a list, such as ["cuda:0", "cpu"]')
    several = isinstance(given, Iterable) and not isinstance(given, str)
    names = tuple(dict.fromkeys(map(_name, given if several else [given])))
    if not names:
        raise InputError('devices= is empty: name at least one, such as "cpu"')
    return names


def read_pins(given: Any, nodes: Sequence[Origin]) -> list[tuple[str, str]]:
    """Return patterns and devices, from a mapping, a Placement, or the path of a placement file."""
    if isinstance(given, str | os.PathLike):
        entries = files.read_pins(as_path(given))
    elif isinstance(getattr(given, "pins", None), Mapping):  # a Placement
        entries = [(name, device, "") for name, device in given.pins.items()]
    elif isinstance(given, Mapping) or given is None:
        entries = [(pattern, device, "") for pattern, device in (given or {}).items()]
    else:
        raise InputError('pin= maps patterns to devices, such as {"op:Conv": "cuda:0"}')
    matcher, pins = Matcher(nodes), []
    for pattern, device, place in entries:
        if not isinstance(pattern, str):
            raise InputError(f"a pin's pattern is text, such as 'op:Conv', not {pattern!r}")
        try:
            pins.append((pattern, _name(device)))
        except DeviceError as error:
            raise DeviceError(f"{place}{pattern!r} is pinned to an {error}") from None
        if not matcher.find(pattern):
            raise InputError(f"{place}the pin {pattern!r} matches no node: {matcher.hint(pattern)}")
    return pins


def _modules(node: Origin) -> list[str]:
    """Return the paths of the PyTorch modules that a node called "a.b@name" is inside."""
    path = node.name.rpartition("@")[0]
    return list(itertools.accumulate(path.split("."), "{}.{}".format)) if path else []


class Matcher:
    """A node's own name means just that node, whatever signs it holds. Anything else is a glob."""

    def __init__(self, nodes: Sequence[Origin]) -> None:
        self._nodes = nodes
        self._named = defaultdict(list)
        for node in nodes:
            self._named[node.name].append(node)

    def find(self, pattern: str) -> list[Origin]:
        if pattern in self._named:
            return self._named[pattern]
        fits = re.compile(fnmatch.translate(pattern.removeprefix(_BY_TYPE))).match
        by_type = pattern.startswith(_BY_TYPE)
        if by_type:
            return [node for node in self._nodes if fits(node.operator)]
        return [node for node in self._nodes if any(map(fits, (node.name, *_modules(node))))]

    def hint(self, pattern: str) -> str:
        types = list(dict.fromkeys(_BY_TYPE + node.operator for node in self._nodes))
        if pattern.startswith(_BY_TYPE):
            known = types
        elif pattern.startswith("*") or pattern.endswith("*"):  # it means a part of a name
            parts = (part for name in self._named for part in name.split("/") if part)
            known = [*dict.fromkeys(f"*{part}*" for part in parts), *self._named]
        else:
            known = [
                *dict.fromkeys(x for n in self._nodes for x in _modules(n)),
                *self._named,
                *types,
            ]
        spelled = {each.lower(): each for each in known}
        near = [spelled[x] for x in difflib.get_close_matches(pattern.lower(), spelled, 3)]
        core = pattern.removeprefix(_BY_TYPE).strip("*").lower()
        near += [each for each in (*types, *self._named) if core and core in each.lower()]
        if near:
            return f"did you mean {' or '.join(map(repr, list(dict.fromkeys(near))[:3]))}?"
        return f"some that do are {', '.join(map(repr, known[:5]))}" if known else "there are none"
