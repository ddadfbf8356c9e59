"""These GPU schedules serve CUDA and OpenCL alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm import te

import schedules.cpu
from schedules.gpu import kernels
from schedules.hardware import Cpu, Gpu
from schedules.loops import Phase
from schedules.nest import Nest
from schedules.program import Argument, Program, Scheduled, to_nests


def schedule(
    arguments: Sequence[Argument],
    outputs: Sequence[te.Tensor],
    gpu: Gpu,
    host: Cpu | None = None,
    *,
    free_layout: bool = False,
) -> Scheduled:
    """Schedule a tensor expression that has no hand-written loops.

    Given a `host`, what reads only constants is scheduled for that, to run once before the upload.
    """
    program = to_nests(arguments, outputs, free_layout=free_layout)
    return program.scheduled(phases(program, gpu, host))


def phases(program: Program, gpu: Gpu, host: Cpu | None = None) -> Iterator[Phase]:
    constants = program.unchanging() if host else set()

    def on_host(nests: list[Nest]) -> Iterator[Phase]:
        if host:
            yield from schedules.cpu.phases(replace(program, nests=nests), host)

    for nest in program.nests:
        if nest.buffer in constants:
            yield from on_host([nest])
        else:
            packings, own = kernels.schedule(nest, gpu, constants)
            for packing in packings:
                yield from on_host([packing])
            yield from own
