"""This module places a model's kernels by cost, within the pins and the budgets, and says why."""

from __future__ import annotations

import functools
import math
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from tvmsched.errors import DeviceError
from tvmsched.partition import overlap, solver
from tvmsched.partition.costs import Speed, duration
from tvmsched.partition.placer import Placer
from tvmsched.partition.problem import Assignment, Problem, Task, fits
from tvmsched.runtime.plan import HOST, Fault, Origin, Work, is_cpu, timeline

_SECONDS_FOR_EACH_PASS = 4
# Estimates are no better than this, so a smaller gain leaves work on the earlier device.
_INERTIA, _INERTIA_ON_ONE_CPU = 0.03, 25e-6
_LAST_RESORT = 1000
_TRIES_AT_WEIGHTS = 3
# For a device that only pins use, where the figures can't change the answer.
_ANY = Speed(1e9, 1e9, 0, 1e9, 0)


@dataclass(frozen=True)
class Piece:
    """A piece is what would be one kernel, or if it has no nodes, an input of the model."""

    output_bytes: int
    origins: Sequence[Origin] = ()
    anchor: Origin = Origin("", "")  # noqa: RUF009  (it is immutable)
    work: Work = Work()  # noqa: RUF009
    weight_bytes: int = 0
    inputs: Sequence[int] = ()
    is_returned: bool = False
    repeats: int = 1
    copies: int = 1
    """Its work is expected `repeats` times in a call, and a copy of its output costs this many."""
    constants: int = 0
    """Its weights are so many tensors. With none, `weight_bytes` are a cache's."""
    grows: bool = False
    """It has more arithmetic in a longer call."""


@dataclass(frozen=True)
class Decision:
    placer: Placer
    remarks: list[str]
    shipped: frozenset[Origin] = frozenset()
    """The weights of these nodes are copied to their device in each call."""


class Optimiser:
    """The solver's capacities count only weights. `tighten` makes room for the rest."""

    def __init__(
        self,
        pieces: Sequence[Piece],
        placer: Placer,
        speeds: Mapping[str, Speed],
        homes: Mapping[Origin, str] | None = None,
        *,
        is_serial: bool = False,
    ) -> None:
        """With `homes`, weights and caches stay there. Weights may be shipped to others.

        If the model `is_serial`, as a decoder is, devices take turns, and each turn is waited for.
        """
        self._is_serial = is_serial
        self._pieces, self._placer, self._speeds, self._homes = pieces, placer, speeds, homes
        self._constraints = placer.constraints
        self._budgets = placer.constraints.request.budgets
        self._capacity = dict(self._budgets)
        self._tries: defaultdict[str, int] = defaultdict(int)
        self._needed: dict[str, int] = {}
        """This is what each device would have held under the last decision that didn't fit."""
        self._chosen: list[str] = []
        self._names: list[str] = []
        self._options: list[tuple[str, ...]] = []
        self._costs: list[dict[str, float]] = []
        taken: defaultdict[str, int] = defaultdict(int)
        for piece in pieces:
            name = piece.anchor.name
            self._names.append(f"{name} ({taken[name] + 1})" if taken[name] else name)
            taken[name] += 1
            self._options.append(placer.choose(piece.anchor).options if piece.origins else (HOST,))
            self._costs.append(self._cost(piece, self._options[-1]))
        self._sizes = [piece.weight_bytes * (homes is None) for piece in pieces]
        self._barred = {
            (i, device)
            for i, piece in enumerate(pieces)
            for device in self._costs[i]
            if len(self._costs[i]) > 1 and not self._may_have(i, device)
        }

    def _home(self, piece: Piece) -> str | None:
        return None if self._homes is None else self._homes.get(piece.anchor, HOST)

    def _ships(self, piece: Piece, device: str) -> bool:
        is_away = self._home(piece) not in (None, device)
        return is_away and bool(piece.constants) and device in self._budgets and not is_cpu(device)

    def _may_have(self, i: int, device: str) -> bool:
        piece = self._pieces[i]
        if (home := self._home(piece)) == device:
            return True
        if home and piece.weight_bytes:
            is_free = piece.constants and device not in self._budgets
            if not (is_cpu(home) and (is_free or self._ships(piece, device))):
                return False
        return self._sizes[i] + self._in_hand(piece) <= self._room.get(device, math.inf)

    @functools.cached_property
    def _room(self) -> dict[str, int]:
        """Return what the weights that have homes leave of each budget."""
        return {
            device: most - sum(x.weight_bytes for x in self._pieces if self._home(x) == device)
            for device, most in self._budgets.items()
        }

    def _shipped(self, piece: Piece, device: str, seconds: float) -> float:
        """Return the time of a kernel that takes these seconds, with the copies of its weights."""
        copying = self._speed(device).copy(piece.weight_bytes // piece.constants) * piece.constants
        return max(seconds, copying) if timeline.prefetches(device) else seconds + copying

    def _left_out(self, device: str) -> list[int]:
        """Return the pieces that a device with a budget could run, with their weights shipped."""
        pieces = enumerate(self._pieces if device in self._budgets and not is_cpu(device) else ())
        able = (i for i, piece in pieces if piece.constants and device in self._options[i])
        return [i for i in able if is_cpu(self._chosen[i])]

    def for_a_prompt(self, device: str) -> Decision | None:
        """Return the last decision with a prompt's work on one device, to see the room it takes.

        Caches stay where they are, and so do the weights that only the last token needs.
        """
        left_out = [self._pieces[i] for i in self._left_out(device)]
        widest = max((piece.weight_bytes for piece in left_out if piece.grows), default=0)
        if not (widest and self.movable(device)):
            return None
        shipped = frozenset(piece.anchor for piece in left_out if piece.weight_bytes <= widest)
        decided: dict[Origin, tuple[str, str]] = {}
        faults = list(self._placer.faults)
        for piece, home, options in zip(self._pieces, self._chosen, self._options, strict=True):
            moves = device in options and (piece.anchor in shipped or not piece.weight_bytes)
            decided |= dict.fromkeys(piece.origins, (device if moves else home, ""))
            if not moves and home not in options:
                faults += [Fault(x, "budget", "", (piece.anchor.name,)) for x in options]
        return Decision(Placer(self._constraints, faults, decided), [], shipped)

    def could_gain_by_shipping(self) -> bool:
        return any(
            self._shipped(self._pieces[i], device, self._costs[i][device])
            < self._speed(self._chosen[i]).estimate(self._pieces[i].work)
            for device in self._budgets
            for i in self._left_out(device)
        )

    def _speed(self, device: str) -> Speed:
        return self._speeds.get(device, _ANY)

    def _cost(self, piece: Piece, options: Sequence[str]) -> dict[str, float]:
        def on(device: str) -> float:
            back = piece.output_bytes * (piece.is_returned and not is_cpu(device))
            speed = self._speed(device)
            seconds = speed.kernel(piece.origins, piece.work, piece.repeats) + speed.copy(back)
            return self._shipped(piece, device, seconds) if self._ships(piece, device) else seconds

        if not piece.origins:
            return {HOST: 0.0}
        costs = {device: on(device) for device in options}
        if spare := self._placer.last_resort(piece.anchor):
            costs[spare] = _LAST_RESORT * max(on(spare), *costs.values())
        return costs

    def _in_hand(self, piece: Piece) -> int:
        """Return the bytes of activations and shipped weights that a piece holds at once."""
        shipped = piece.weight_bytes * bool(piece.constants and is_cpu(self._home(piece) or ""))
        return (
            shipped + piece.output_bytes + sum(self._pieces[i].output_bytes for i in piece.inputs)
        )

    def _inertia(self, earlier: str, later: str, cost: float) -> float:
        is_alike = is_cpu(later) or self._constraints.machine.processor(later) == HOST
        return _INERTIA * cost + _INERTIA_ON_ONE_CPU * (is_alike and is_cpu(earlier))

    def _problem(self, *, with_inertia: bool) -> Problem:
        names, tasks, pin = self._constraints.machine.devices, [], dict[Hashable, str]()
        handoff = overlap.HANDOFF * self._is_serial
        for i, (piece, name) in enumerate(zip(self._pieces, self._names, strict=True)):
            costs = {d: x for d, x in self._costs[i].items() if (i, d) not in self._barred}
            costs = costs or self._costs[i]
            first = next(iter(costs))
            for device in list(costs)[1:] if with_inertia else ():
                costs[device] += self._inertia(first, device, costs[device])
            copies = {d: self._speed(d).copy(piece.output_bytes) * piece.copies for d in names}
            far = {d: seconds + handoff for d, seconds in copies.items() if not is_cpu(d)}
            copies |= far
            is_callers = piece.is_returned or not piece.origins
            reads = [self._names[x] for x in piece.inputs]
            task = Task(name, costs, self._sizes[i], reads, far if is_callers else copies)
            tasks.append(task if is_callers else replace(task, send=far))
            if piece.anchor in self._constraints.pins:
                pin[name] = first
        return Problem(tasks, self._capacity, pin)

    def decide(self, *, for_stream: bool) -> Decision:
        def deadline() -> float:
            return time.monotonic() + _SECONDS_FOR_EACH_PASS

        cautious, problem = (self._problem(with_inertia=x) for x in (True, False))
        serial, bound = solver.least_latency(cautious, deadline())
        processors = list(map(self._constraints.machine.processor, problem.devices))
        groups, chosen = list(map(processors.index, processors)), serial
        if len(set(groups)) > 1 and not self._is_serial:
            second_pass = solver.least_load if for_stream else overlap.least_makespan
            chosen = second_pass(problem, groups, serial, deadline())
        self._chosen = [problem.devices[device] for device in chosen]

        moved = "evens out the stream" if for_stream else "runs beside other work"
        used = dict(zip(problem.devices, problem.used(chosen), strict=True))
        decided: dict[Origin, tuple[str, str]] = {}
        spilled: defaultdict[str, list[str]] = defaultdict(list)
        whys: dict[str, str] = {}
        # A node that is in several pieces goes with its largest.
        for i, piece in sorted(enumerate(self._pieces), key=lambda pair: -sum(pair[1].work)):
            if self._chosen[i] not in self._options[i]:
                for device in self._options[i]:
                    spilled[device] += [node.name for node in piece.origins if node not in decided]
                    whys.setdefault(device, self._why_spilled(piece, device, used.get(device, 0)))
            elif len(self._options[i]) > 1:
                reason = moved if chosen[i] != serial[i] else self._reason(i, used)
                decided = dict.fromkeys(piece.origins, (self._chosen[i], reason)) | decided
        faults = [
            Fault(x, "budget", whys[x], tuple(nodes)) for x, nodes in spilled.items() if nodes
        ]
        placer = Placer(self._constraints, (*self._placer.faults, *faults), decided)
        pairs = zip(self._pieces, self._chosen, strict=True)
        shipped = frozenset(piece.anchor for piece, device in pairs if self._ships(piece, device))
        return Decision(placer, self._remarks(cautious, serial, bound), shipped)

    def _why_spilled(self, piece: Piece, device: str, used: float) -> str:
        most, own = self._budgets[device], piece.weight_bytes + self._in_hand(piece)
        needed = own if own > most else max(own + int(used), self._needed.get(device, 0))
        short = f"{needed - most:,} too many" if needed > most else "and the rest take its room"
        return (
            f"{device} has no room in its budget of {most:,} for {piece.anchor.name!r}: "
            f"with that it would hold {needed:,} bytes, {short}"
        )

    def _reason(self, i: int, used: Mapping[str, float]) -> str:
        own, costs = self._chosen[i], self._costs[i]
        other = min((x for x in self._options[i] if x != own), key=costs.__getitem__)
        gain = costs[other] - costs[own]
        if self._ships(piece := self._pieces[i], own):
            return "its weights are shipped, " + (
                f"and it is still faster than {other} by {duration(gain)}"
                if gain > 0
                else "which costs less than moving its operands"
            )
        if self._ships(piece, other) and (i, other) not in self._barred and gain > 0:
            why = f"is faster here than with its weights shipped by {duration(gain)}"
            return f"doesn't fit in the budget of {other}, and {why}"
        if self._homes and piece.weight_bytes and not piece.constants:
            return "its cache stays here for decoding"
        if gain > _INERTIA * costs[own]:
            return f"faster than {other} by {duration(gain)}"
        size = used.get(other, 0) + self._pieces[i].weight_bytes
        if (i, other) in self._barred or not fits(size, self._capacity.get(other, size)):
            return f"doesn't fit in the budget of {other}"
        if -gain <= self._inertia(own, other, costs[own]):
            return f"{other} would gain too little"
        return f"a copy would cost more than the {duration(-gain)} that {other} saves"

    def _remarks(self, problem: Problem, serial: Assignment, bound: float) -> list[str]:
        remarks = []
        for device in (x for x in self._speeds if x not in self._chosen and x != HOST):
            able = [i for i, options in enumerate(self._options) if device in options]
            there, here = (
                sum(self._costs[i][x or self._chosen[i]] for i in able) for x in (device, "")
            )
            if able and device not in self._budgets:
                remarks.append(
                    f"offloading to {device} doesn't pay: its kernels would take {duration(there)} "
                    f"against {duration(here)}, before any copies"
                )
        if (latency := problem.latency(serial)) > bound * 1.001:
            remarks.append(
                f"the search ran out of time: the best may be {1 - bound / latency:.1%} faster"
            )
        return remarks

    def movable(self, device: str) -> list[int]:
        """Return the pieces that the last decision put on a device, and that could go elsewhere."""
        there = (i for i, name in enumerate(self._chosen) if name == device)
        return [
            i
            for i in there
            if any((i, x) not in self._barred for x in self._costs[i] if x != device)
        ]

    def tighten(self, device: str, needed: int) -> None:
        """Make room on a device whose budget the last decision has turned out to pass."""
        there = [i for i, name in enumerate(self._chosen) if name == device]
        movable = self.movable(device)
        if not movable:
            raise self._no_room(device, needed, [self._pieces[i] for i in there])
        excess, self._needed[device] = needed - self._budgets[device], needed
        weights, spare = (sum(self._sizes[i] for i in x) for x in (there, movable))
        self._tries[device] += 1
        if spare >= excess and self._tries[device] <= _TRIES_AT_WEIGHTS:
            self._capacity[device] = weights - min(spare, excess * self._tries[device])
            return
        most = max(self._in_hand(self._pieces[i]) for i in movable)
        self._barred |= {(i, device) for i in movable if 2 * self._in_hand(self._pieces[i]) >= most}
        self._capacity[device], self._tries[device] = self._budgets[device], 0

    def _no_room(self, device: str, needed: int, pieces: Sequence[Piece]) -> DeviceError:
        pins = self._constraints.pins
        patterns = list(dict.fromkeys(pins[x.anchor][0] for x in pieces if x.anchor in pins))
        why = "what has nowhere else to go"
        if patterns:
            why = f"the pin {', '.join(map(repr, patterns[:3]))}" + " and others" * (
                len(patterns) > 3
            )
        most, weights = self._budgets[device], sum(x.weight_bytes for x in pieces)
        nodes = [x for x in pieces if x.origins]
        largest = sorted(nodes, key=lambda x: -x.weight_bytes - self._in_hand(x))[:3]
        names = ", ".join(repr(x.anchor.name) for x in largest) or "the inputs and outputs"
        return DeviceError(
            f"{device} needs {needed:,} bytes for {why} (above all {names}; {weights:,} are "
            f"weights), which doesn't fit its budget of {most:,}, by {needed - most:,}: "
            f"raise it{', or unpin' * bool(patterns)}"
        )
