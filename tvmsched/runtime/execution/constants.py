"""This module loads and packs the constants that a plan's calls read."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvmsched.runtime.devices import cpu
from tvmsched.runtime.devices.base import Call, Place
from tvmsched.runtime.formats.archive import Blob
from tvmsched.runtime.host import memory
from tvmsched.runtime.plan import Launch, Plan, layout

_NO_SIZES = np.empty(0, np.int64)
# A block with fewer bytes to spare than this is not worth replacing.
_SLACK = 2 << 20


def fill(
    plan: Plan,
    program: Any,
    weights: Mapping[str, Blob],
    wanted: Mapping[int, Place],
    ready: Mapping[int, Place],
    threads: int,
) -> None:
    """Compute the `wanted` constants in host memory, from the weights and those that are `ready`.

    What only the setup reads passes through one block, so the original weights are never all held.
    The largest go first, while little else is in memory, and then the block shrinks.
    """
    places = {**ready, **wanted}

    def fetch(number: int) -> None:
        buffer, target = plan.buffers[number], cpu.view(places[number])
        if buffer.kind == "weight":
            weights[buffer.source].read_into(target.data)
        elif buffer.kind == "literal":
            target[:] = np.frombuffer(plan.literals[buffer.source], np.uint8)

    def laid_out(launches: Sequence[Launch]) -> tuple[int, dict[int, int], Sequence[Launch]]:
        uses = [launch.buffers for launch in launches]
        passing = {b: plan.buffers[b].size for buffers in uses for b in buffers if b not in places}
        offsets, total = layout.pack(uses, passing)
        return total, offsets, launches

    waiting, every = set(wanted), _setup_for(plan, set(wanted), set(places))
    room = threads * layout.aligned(max((launch.scratch for launch in every), default=0))
    scratch, staging = Place(memory.allocate(room), 0, room), memory.allocate(0)
    for total, offsets, launches in sorted(map(laid_out, _apart(every)), key=lambda x: -x[0]):
        if not total <= staging.size <= 2 * total + _SLACK:
            staging = memory.allocate(total)
        places |= {b: Place(staging, at, plan.buffers[b].size) for b, at in offsets.items()}
        waiting.update(offsets)
        for launch in launches:
            for b in waiting.intersection(launch.buffers):
                waiting.remove(b)
                fetch(b)
            arguments = [places[b] for b in launch.buffers]
            call = Call(program, launch.symbol, arguments, [launch.tasks])
            cpu.STREAM.record([call], threads, scratch)((), _NO_SIZES)
        for b in offsets:
            del places[b]
        del arguments, call
    # These come last, since writing a few bytes makes a whole huge page resident.
    del staging
    for b in waiting:
        fetch(b)


def _apart(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Return groups of launches, each in its order, that have no buffer in common."""
    leaders: dict[int, int] = {}

    def leader(b: int) -> int:
        while (above := leaders.setdefault(b, b)) != b:
            b = above
        return b

    for launch in launches:
        least = min(found := set(map(leader, launch.buffers)))
        leaders |= dict.fromkeys(found, least)
    groups: dict[int, list[Launch]] = {}
    for launch in launches:
        groups.setdefault(leader(launch.buffers[0]), []).append(launch)
    return list(groups.values())


def recipes_of(plan: Plan) -> dict[int, bytes]:
    """Name each constant by how it is made, so that the plans of a model can share it."""

    def name(*parts: object) -> bytes:
        return hashlib.sha256(repr(parts).encode()).digest()

    recipes = {}
    for number, buffer in enumerate(plan.buffers):
        if buffer.kind == "weight":
            recipes[number] = name(buffer.source)
        elif buffer.kind == "literal":
            recipes[number] = name(plan.literals[buffer.source])
    for launch in plan.setup:
        reads = [recipes[b] for b in launch.buffers[launch.writes :]]
        for position, b in enumerate(launch.buffers[: launch.writes]):
            recipes[b] = name(launch.symbol, position, reads)
    return recipes


def _setup_for(plan: Plan, wanted: set[int], kept: set[int]) -> list[Launch]:
    launches = []
    for launch in reversed(plan.setup):
        if wanted.intersection(launch.buffers[: launch.writes]):
            launches.append(launch)
            wanted = wanted | set(launch.buffers) - kept
    return launches[::-1]
