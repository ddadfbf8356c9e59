"""CPU schedules. Each may decline a nest, and the generic one takes what is left."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tvm import te

from schedules import expr, tensors
from schedules.cpu import generic, opaque, product, rows
from schedules.cpu.intrinsics import lower_maths
from schedules.hardware import Cpu
from schedules.loops import Phase
from schedules.nest import merge_contiguous
from schedules.products import match
from schedules.program import Argument, Program, Scheduled, allocate, to_nests


def schedule(
    arguments: Sequence[Argument],
    outputs: Sequence[te.Tensor],
    cpu: Cpu,
    *,
    free_layout: bool = False,
) -> Scheduled:
    """Schedule any tensor expression.

    With `free_layout` the outputs are laid out as suits the kernel best, else row-major.
    """
    if not tensors.is_pure(outputs):
        inputs = [allocate(f"in{i}", each.tensor) for i, each in enumerate(arguments)]
        results = [allocate(f"out{i}", tensor) for i, tensor in enumerate(outputs)]
        return Scheduled(inputs, results, [opaque.schedule(arguments, outputs, inputs + results)])
    program = to_nests(arguments, outputs, free_layout=free_layout)
    return program.scheduled(phases(program, cpu))


def phases(program: Program, cpu: Cpu) -> Iterator[Phase]:
    nests = [lower_maths(nest) for nest in program.nests]
    merged = [merge_contiguous(nest) for nest in nests]
    products = [match(nest, program.constants) for nest in merged]

    # A nest that reads only constants keeps a phase of its own, which then runs only once.
    constants = program.unchanging()
    alone = [bool(p) or nest.buffer in constants for nest, p in zip(nests, products, strict=True)]

    start = 0
    while start < len(nests):
        limit = next((i for i in range(start, len(nests)) if alone[i]), len(nests))
        for stop in range(limit, start + 1, -1):
            needed = {at.buffer for at in program.outputs}
            needed |= {x.source for nest in nests[stop:] for x in expr.loads(*nest.expressions)}
            if phase := rows.schedule(nests[start:stop], cpu, needed):
                yield phase
                start = stop
                break
        else:
            if found := products[start]:
                yield from product.schedule(found, cpu)
            else:
                yield from generic.schedule(merged[start], cpu, constants)
            start += 1
