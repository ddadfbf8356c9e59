"""This module says which devices each node may use, given the pins and the faults so far."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tvmsched.errors import DeviceError
from tvmsched.partition.request import Matcher
from tvmsched.runtime import devices
from tvmsched.runtime.devices.machine import Machine, Threads
from tvmsched.runtime.formats.saved import Request
from tvmsched.runtime.plan import HOST, Fault, Origin


@dataclass(frozen=True)
class Choice:
    options: tuple[str, ...]
    reason: str
    is_pinned: bool
    faults: tuple[Fault, ...]
    """These faults kept it off devices that it would have had."""

    @property
    def device(self) -> str:
        return self.options[0]


class Constraints:
    """Constraints are a request, resolved against the model's nodes and this machine's devices."""

    def __init__(self, request: Request, nodes: Sequence[Origin], threads: Threads = None) -> None:
        matcher = Matcher(nodes)
        self.request, self.nodes, self.fallback = request, nodes, request.fallback
        self.pins = {node: pin for pin in request.pins for node in matcher.find(pin[0])}
        pinned = [device for _, device in request.pins]
        named = map(str, devices.devices()) if request.devices == "auto" else request.devices
        self.order = tuple(dict.fromkeys(named or (HOST, *pinned)))
        self.machine = Machine((*self.order, *pinned), [self.fallback or HOST], threads)
        self.key = hashlib.sha256(ascii((self.order, request)).encode()).hexdigest()


class Placer:
    def __init__(
        self,
        constraints: Constraints,
        faults: Sequence[Fault] = (),
        decided: Mapping[Origin, tuple[str, str]] | None = None,
    ) -> None:
        """`decided` has a device and a reason for the nodes that had several options."""
        self.constraints, self.faults, self._decided = constraints, tuple(faults), decided or {}
        self._barring: defaultdict[tuple[str, str | None], list[Fault]] = defaultdict(list)
        self._evicted = {(x, name) for x in faults for name in x.held}
        for fault in faults:
            for name in fault.nodes or [None]:
                self._barring[fault.device, name].append(fault)

    def _fault(self, device: str, node: Origin) -> Fault | None:
        found = self._barring.get((device, None)) or self._barring.get((device, node.name))
        return found[0] if found else None

    def choose(self, node: Origin) -> Choice:
        constraints, options, passed = self.constraints, list[str](), list[Fault]()
        pattern, pinned = constraints.pins.get(node, (None, None))
        for device in [pinned] if pinned else constraints.order:
            if (fault := self._fault(device, node)) is None:
                options.append(device)
            elif not options or (fault, node.name) in self._evicted:
                passed.append(fault)
        if passed and constraints.fallback is None:
            raise DeviceError(f"{passed[0].why}; {node.name!r} needs it, and fallback is off")
        if not options and constraints.fallback:
            if fault := self._fault(constraints.fallback, node):
                whys = "; ".join(x.why for x in dict.fromkeys((*passed, fault)))
                raise DeviceError(f"no device can run {node.name!r}: {whys}")
            options.append(constraints.fallback)
        reason = "the only device"
        if pinned:
            reason = "pinned" if pattern == node.name else f"pinned by {pattern!r}"
        elif node in self._decided and self._decided[node][0] in options:
            *options, reason = self._decided[node]
        return Choice(tuple(options), reason, bool(pinned), tuple(passed))

    def device_of(self, node: Origin) -> str:
        return self.choose(node).device

    def last_resort(self, node: Origin) -> str | None:
        """Return the device that takes a node if the budgets of its options have no room."""
        choice, fallback = self.choose(node), self.constraints.fallback
        is_bound = self.constraints.request.budgets.keys() >= set(choice.options)
        if not fallback or choice.is_pinned or fallback in choice.options or not is_bound:
            return None
        return None if self._fault(fallback, node) else fallback

    def priced(self) -> list[str]:
        """List the devices that some node must choose between, so that their costs are needed."""
        found: dict[str, None] = {}
        for node in self.constraints.nodes:
            options = (*self.choose(node).options, *filter(None, [self.last_resort(node)]))
            found |= dict.fromkeys(options if len(options) > 1 else ())
        return list(found)

    def explain(self, nodes: Sequence[Origin]) -> Choice:
        """Return the most telling reason why nodes share their device, and all their faults."""
        choices = list(map(self.choose, nodes))
        best = max(choices, key=lambda choice: (bool(choice.faults), choice.is_pinned))
        return replace(
            best, faults=tuple(dict.fromkeys(x for each in choices for x in each.faults))
        )
