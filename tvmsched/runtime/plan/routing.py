"""This module rewrites a plan's copies for inputs and results that do not lie on the host.

The compiler plans every call as if from the host and back, so one plan serves wherever the data is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvmsched.runtime.plan import HOST, Buffer, Plan, Step, is_cpu

Locations = tuple[str | None, ...]
"""These are the devices of a call's inputs and then of its results. None marks an unwanted one."""


def resident(plan: Plan) -> Locations:
    """Return the locations of a session's call, whose state stays where it is computed."""
    homes = {x.replaces: x.device for x in plan.results if x.replaces and not is_cpu(x.device)}
    names = (*plan.inputs, *(result.replaces for result in plan.results))
    return tuple(homes.get(name, HOST) for name in names)


def position(plan: Plan, buffer: Buffer) -> int | None:
    """Return where a buffer stands among a call's inputs, results and sizes, if it is one."""
    if buffer.kind == "sizes":
        return -1
    first = {"input": 0, "output": len(plan.inputs)}.get(buffer.kind)
    return None if first is None else first + buffer.source


def routed(plan: Plan, locations: Locations) -> Plan:
    """Return a plan that uses each array where it lies. Buffers keep their numbers."""
    buffers, steps, where = list(plan.buffers), list(plan.steps), (*locations, HOST)
    for number, buffer in enumerate(plan.buffers):
        at = position(plan, buffer)
        if at is None or (device := where[at]) == buffer.device:
            continue
        buffers[number] = Buffer("temporary", buffer.size)  # the host may still need a copy
        if device is None:
            continue
        # The copy at the other end of a transfer becomes the caller's own memory.
        is_input = buffer.kind == "input"
        transfer, twin = None, len(buffers)
        for step in (step for step in steps if len(step.copy) == 2):
            near, far = step.copy if is_input else step.copy[::-1]
            if near == number and buffers[far].device == device:
                transfer, twin = step, far
        buffers[twin : twin + 1] = [replace(buffer, device=device)]
        is_read = any(number in x.buffers for x in steps if x is not transfer)
        if is_input or not is_read:
            steps = [x for x in steps if x is not transfer]
        if is_read and is_input:
            steps.insert(0, Step(HOST, f"copy from {device}", copy=[twin, number]))
        elif is_read and transfer is None:
            steps.append(Step(device, f"copy from {HOST}", copy=[number, twin]))
    if None in locations and not any(step.marker for step in steps):
        steps = _needed(steps, buffers)
    return replace(plan, buffers=buffers, steps=steps)


def _needed(steps: Sequence[Step], buffers: Sequence[Buffer]) -> list[Step]:
    """Return the steps that the outputs depend on."""
    wanted, kept = {b for b, buffer in enumerate(buffers) if buffer.kind == "output"}, []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.written):
            wanted.update(step.buffers)
            kept.append(step)
    return kept[::-1]
