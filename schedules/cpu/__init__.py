"""CPU schedules. Each may decline a nest, and the generic one takes what is left."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tvm import te
from tvm.tirx import Var

from schedules import expr, tensors
from schedules.cpu import generic, opaque, product, rolling, rows, winograd
from schedules.cpu.intrinsics import lower_maths
from schedules.hardware import Cpu
from schedules.loops import Phase
from schedules.nest import Nest, merge_contiguous
from schedules.products import match
from schedules.program import Argument, Program, Scheduled, allocate, to_nests


def schedule(
    arguments: Sequence[Argument],
    outputs: Sequence[te.Tensor],
    cpu: Cpu,
    *,
    free_layout: bool = False,
    exact: bool = True,
) -> Scheduled:
    """Schedule any tensor expression.

    With `free_layout` the outputs are laid out as suits the kernel best, else row-major.
    Unless `exact`, a convolution may use Winograd's method.
    """
    if not tensors.is_pure(outputs):
        inputs = [allocate(f"in{i}", each.tensor) for i, each in enumerate(arguments)]
        results = [allocate(f"out{i}", tensor) for i, tensor in enumerate(outputs)]
        return Scheduled(inputs, results, [opaque.schedule(arguments, outputs, inputs + results)])
    program = to_nests(arguments, outputs, free_layout=free_layout)
    return program.scheduled(phases(program, cpu, exact=exact))


def phases(program: Program, cpu: Cpu, *, exact: bool = True) -> Iterator[Phase]:
    nests = [lower_maths(nest) for nest in _products_last(program.nests)]
    merged = [merge_contiguous(nest) for nest in nests]
    products = [match(nest, program.constants) for nest in merged]

    # A nest that reads only constants keeps a phase of its own, which then runs only once.
    constants = program.unchanging()
    alone = [bool(p) or nest.buffer in constants for nest, p in zip(nests, products, strict=True)]
    fast = [None if exact else winograd.match(nest, constants, cpu) for nest in nests]

    def needed_from(position: int) -> set[Var]:
        read = {x.source for nest in nests[position:] for x in expr.loads(*nest.expressions)}
        return read | {at.buffer for at in program.outputs}

    def together(start: int) -> tuple[list[Phase], int] | None:
        """Phases for several nests from `start`, and where those end."""
        conv = fast[start + 1] if fast[start + 1 :] else None
        is_private = conv and nests[start].buffer not in needed_from(start + 2)
        if conv and is_private and winograd.takes_in(conv, nests[start]):
            return winograd.schedule(conv, cpu, nests[start]), start + 2
        is_window = (
            products[start] and not fast[start] and products[start + 1 : start + 2] == [None]
        )
        for stop in range(min(start + 3, len(nests)), start + 1, -1) if is_window else ():
            if made := rolling.schedule(nests[start:stop], cpu, needed_from(stop), constants):
                return made, stop
        ends = [i + 1 for i in range(start + 1, len(nests)) if products[i] and products[start]]
        for stop in ends[:1] if constants.isdisjoint(x.buffer for x in nests[start:]) else ():
            needed = needed_from(stop)
            if phase := rows.between_products(nests[start:stop], cpu, needed, constants):
                return [phase], stop
        limit = next((i for i in range(start, len(nests)) if alone[i]), len(nests))
        for stop in range(limit, start + 1, -1):
            if phase := rows.schedule(nests[start:stop], cpu, needed_from(stop)):
                return [phase], stop
        return None

    def single(position: int) -> list[Phase]:
        if conv := fast[position]:
            return winograd.schedule(conv, cpu, None)
        if found := products[position]:
            return product.schedule(found, cpu)
        return generic.schedule(merged[position], cpu, constants)

    start = 0
    while start < len(nests):
        made, start = together(start) or (single(start), start + 1)
        yield from made


def _products_last(nests: Sequence[Nest]) -> list[Nest]:
    """What depends on the first product goes after all that doesn't, so that it is in one run."""
    late: dict[Var, Nest] = {}
    for nest in nests:
        is_first = not late and nest.reduction and nest.reduction.factors
        if is_first or any(x.source in late for x in expr.loads(*nest.expressions)):
            late[nest.buffer] = nest
    return [*(nest for nest in nests if nest.buffer not in late), *late.values()]
