"""The plans of a model's subgraphs are joined into one to print, draw and time, but not to run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvmsched.runtime.plan import Buffer, Fault, Plan, Step


def joined(plans: Sequence[Plan], outputs: Sequence[str]) -> Plan:
    """Return the kernels and copies of the plans in order. A loop's body stands once."""
    buffers: list[Buffer] = []
    steps: list[Step] = []
    faults: list[Fault] = []
    named: dict[str, int] = {}
    for plan in plans:
        numbers = []
        for buffer in plan.buffers:
            number = len(buffers)
            if buffer.kind == "input":
                number = named.setdefault(plan.inputs[buffer.source], number)
                buffer = buffer if plan is plans[0] else replace(buffer, kind="temporary")
            elif buffer.kind == "output":
                named[name := plan.results[buffer.source].name] = number
                is_last = name in outputs
                source = outputs.index(name) if is_last else None
                buffer = replace(buffer, kind="output" if is_last else "temporary", source=source)
            numbers.append(number)
            buffers.append(buffer)
        for step in (step for step in plan.steps if not step.marker):
            launches = [replace(x, buffers=[numbers[b] for b in x.buffers]) for x in step.launches]
            copy, whys = [numbers[b] for b in step.copy], [len(faults) + i for i in step.faults]
            steps.append(replace(step, launches=launches, copy=copy, faults=whys))
        faults += plan.faults
    remarks = list(dict.fromkeys(remark for plan in plans for remark in plan.remarks))
    return replace(plans[0], buffers=buffers, steps=steps, faults=faults, remarks=remarks)
