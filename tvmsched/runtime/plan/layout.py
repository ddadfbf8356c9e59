"""This module lays a plan's temporaries out in each device's arena, and adds up its memory."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tvmsched.runtime.plan import CONSTANT, HOST, Launch, Plan
from tvmsched.runtime.plan.sizes import Size

ALIGNMENT = 64
"""The host's buffers start at a multiple of this, which is the size of a cache line."""


class Limits(NamedTuple):
    """These are the facts about a device that a layout depends on."""

    threads: int = 1
    alignment: int = ALIGNMENT
    largest_buffer: int = 1 << 62


class Layout(NamedTuple):
    """A layout gives each temporary's offset in an arena, which ends with the threads' scratch."""

    offsets: Mapping[int, int]
    scratch: int
    size: int


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return (size + alignment - 1) // alignment * alignment


def state_capacity(size: int) -> int:
    """Return the bytes that state of this size may take under a budget, with room to grow."""
    return size + size // 8


def constants(plan: Plan, device: str) -> set[int]:
    """Return the constants that a device keeps. The host has those that are copied in a call."""
    read = (b for x in plan.steps if (HOST if x.copy else x.device) == device for b in x.buffers)
    return {b for b in read if plan.buffers[b].kind in CONSTANT}


def threads_used(launches: Sequence[Launch], threads: int) -> int:
    return threads if any(launch.tasks != 1 for launch in launches) else 1


def arrange(
    plan: Plan,
    uses: Sequence[Collection[int]],
    value: Callable[[Size], int],
    device: str,
    limits: Limits,
) -> Layout:
    """Lay out one device's arena, for the `uses` of the plan's timeline and sizes of this value."""
    every = enumerate(plan.buffers)
    sizes = {i: value(b.size) for i, b in every if (b.kind, b.device) == ("temporary", device)}
    offsets, total = pack(uses, sizes, limits.alignment, limits.largest_buffer)
    launches = [x for step in plan.steps if step.device == device for x in step.launches]
    each = aligned(max((value(launch.scratch) for launch in launches), default=0))
    return Layout(offsets, total, total + each * threads_used(launches, limits.threads))


def footprint(plan: Plan, layout: Layout, value: Callable[[Size], int], device: str) -> int:
    """Return the bytes that one call holds on a device: constants, state and the arena."""
    total = layout.size + sum(aligned(plan.buffers[b].size) for b in constants(plan, device))
    for x in (x for x in plan.results if x.replaces and x.device == device):
        size = math.prod(map(value, x.shape)) * np.dtype(x.dtype).itemsize
        total += state_capacity(size) * (1 if x.extends else 2)
    return total


def pack(
    uses: Sequence[Collection[int]],
    sizes: Mapping[int, int],
    alignment: int = ALIGNMENT,
    block: int = 1 << 62,
) -> tuple[dict[int, int], int]:
    """Return an offset for each buffer in `sizes`, and the total. `uses` has each launch's buffers.

    Each takes the lowest gap that fits, which also keeps reusing the memory that is in cache.
    None straddles a multiple of `block`, so that the total can be allocated in pieces.
    """
    last_use = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []
    total = 0
    for time, buffers in enumerate(uses):
        live = [entry for entry in live if last_use[entry[2]] >= time]
        for buffer in buffers:
            if buffer in offsets or buffer not in sizes:
                continue
            size, start = aligned(max(sizes[buffer], 1), alignment), 0
            for begin, end, _ in live:
                if begin - start >= size:
                    break
                start = max(start, end if end % block + size <= block else aligned(end, block))
            offsets[buffer] = start
            bisect.insort(live, (start, start + size, buffer))
            total = max(total, start + size)
    return offsets, total
