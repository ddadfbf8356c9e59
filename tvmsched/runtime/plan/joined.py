"""The plans of a model's parts as one, to print, draw and time. It is not for running."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvmsched.runtime.plan import Buffer, Fault, Plan, Step


def joined(plans: Sequence[tuple[Plan, Sequence[str]]]) -> Plan:
    """Each comes with the names of its inputs. A loop's body stands once."""
    buffers: list[Buffer] = []
    steps: list[Step] = []
    faults: list[Fault] = []
    named: dict[str, int] = {}
    for plan, inputs in plans:
        numbers = []
        for buffer in plan.buffers:
            number = len(buffers)
            if buffer.kind == "input":
                number = named.setdefault(inputs[buffer.source], number)
                buffer = buffer if plan is plans[0][0] else replace(buffer, kind="temporary")
            elif buffer.kind == "output" and plan is not plans[-1][0]:
                names = plan.continuation.names if plan.continuation else ()
                named |= dict.fromkeys(names[buffer.source :][:1], number)
                buffer = replace(buffer, kind="temporary")
            numbers.append(number)
            buffers.append(buffer)
        for step in plan.steps:
            launches = [replace(x, buffers=[numbers[b] for b in x.buffers]) for x in step.launches]
            copy, whys = [numbers[b] for b in step.copy], [len(faults) + i for i in step.faults]
            steps.append(replace(step, launches=launches, copy=copy, faults=whys))
        faults += plan.faults
    remarks = list(dict.fromkeys(remark for plan, _ in plans for remark in plan.remarks))
    return replace(plans[0][0], buffers=buffers, steps=steps, faults=faults, remarks=remarks)
