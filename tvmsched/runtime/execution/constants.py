"""Loads and packs the constants that a plan's calls read."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import numpy as np

from tvmsched.runtime.formats.archive import Blob
from tvmsched.runtime.host import memory
from tvmsched.runtime.host.launcher import Code, Launcher
from tvmsched.runtime.plan import Launch, Plan

Pool = MutableMapping[bytes, Any]
"""Constants by how they were made, so that the plans of one model share them on a device."""


def prepare(
    plan: Plan,
    code: Code,
    weights: Mapping[str, Blob],
    wanted: Collection[int],
    pool: Pool,
    threads: int,
    account: memory.Account | None = None,
) -> dict[int, np.ndarray]:
    """The `wanted` constants, in host memory. What only the setup reads passes through."""
    recipes, kept = recipes_of(plan), sorted(wanted)
    arrays = {b: found for b in kept if (found := pool.get(recipes[b])) is not None}
    missing = [b for b in kept if b not in arrays]
    sizes = [memory.aligned(plan.buffers[b].size) for b in missing]
    block = memory.allocate(sum(sizes), account)
    for b, start in zip(missing, itertools.accumulate(sizes, initial=0), strict=False):
        arrays[b] = block[start : start + plan.buffers[b].size]

    launches = _setup_for(plan, set(missing), set(arrays))
    uses = [launch.buffers for launch in launches]
    passing = {b: plan.buffers[b].size for buffers in uses for b in buffers if b not in arrays}
    offsets, total = memory.pack(uses, passing)
    staging = memory.allocate(total)
    everything = arrays | {b: staging[at : at + passing[b]] for b, at in offsets.items()}

    def fetch(number: int) -> None:
        buffer = plan.buffers[number]
        if buffer.kind == "weight":
            weights[buffer.source].read_into(everything[number].data)
        elif buffer.kind == "literal":
            everything[number][:] = np.frombuffer(plan.literals[buffer.source], np.uint8)

    for b in missing:
        fetch(b)
    places = {b: (0, memory.address(array)) for b, array in everything.items()}
    launcher = Launcher(code, launches, places, threads)
    scratch = memory.allocate(launcher.scratch_bytes)
    unfetched = set(passing)
    for position, launch in enumerate(launches):
        for b in unfetched.intersection(launch.buffers):
            unfetched.remove(b)
            fetch(b)
        launcher.run([0], memory.address(scratch), range(position, position + 1))
    for b in missing:
        arrays[b] = pool.setdefault(recipes[b], arrays[b])
    return arrays


def recipes_of(plan: Plan) -> dict[int, bytes]:
    """A name for each constant that is the same in every plan that makes it the same way."""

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
