"""This module loads and packs the constants that a plan's calls read."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmsched.runtime.devices import cpu
from tvmsched.runtime.devices.base import Call, Place
from tvmsched.runtime.formats.archive import Blob
from tvmsched.runtime.host import memory
from tvmsched.runtime.plan import Launch, Plan, layout

_NO_SIZES = np.empty(0, np.int64)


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
    """
    places = {**ready, **wanted}
    launches = _setup_for(plan, set(wanted), set(places))
    uses = [launch.buffers for launch in launches]
    passing = {b: plan.buffers[b].size for buffers in uses for b in buffers if b not in places}
    offsets, total = layout.pack(uses, passing)
    each = layout.aligned(max((launch.scratch for launch in launches), default=0))
    staging = memory.allocate(total + each * threads)
    places |= {b: Place(staging, at, passing[b]) for b, at in offsets.items()}

    def fetch(number: int) -> None:
        buffer, target = plan.buffers[number], cpu.view(places[number])
        if buffer.kind == "weight":
            weights[buffer.source].read_into(target.data)
        elif buffer.kind == "literal":
            target[:] = np.frombuffer(plan.literals[buffer.source], np.uint8)

    for b in wanted:
        fetch(b)
    for launch in launches:
        for b in passing.keys() & launch.buffers:
            del passing[b]
            fetch(b)
        call = Call(program, launch.symbol, [places[b] for b in launch.buffers], [launch.tasks])
        cpu.STREAM.record([call], threads, Place(staging, total, each * threads))((), _NO_SIZES)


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
