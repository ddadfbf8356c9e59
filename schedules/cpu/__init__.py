"""Each CPU schedule may decline a nest, and the generic one takes what is left."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from tvm import te
from tvm.tirx import Var

from schedules import primitives
from schedules.cached import Attention
from schedules.contractions import match
from schedules.cpu import (
    cached,
    contraction,
    generic,
    groups,
    opaque,
    packed,
    rolling,
    rows,
    winograd,
)
from schedules.cpu.intrinsics import lower_maths
from schedules.hardware import Cpu
from schedules.loops import Phase
from schedules.nest import contractions_last, merge_contiguous
from schedules.program import Argument, Program, Scheduled, allocate, to_nests
from topi_ext import expr, tensors
from topi_ext.cached import ATTENTION, Heads
from topi_ext.packed import ROUNDING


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
    own: dict[str, primitives.Schedule] = {
        ROUNDING: lambda given, out, how: [packed.rounding(given, out, **how)],
        ATTENTION: lambda given, out, how: cached.schedule(
            Attention(Heads(**how), given, out), cpu
        ),
    }
    if made := primitives.whole(arguments, outputs, own):
        return made
    program = to_nests(arguments, outputs, free_layout=free_layout, pack_rows=True)
    others = functools.partial(phases, cpu=cpu, exact=exact)
    return program.scheduled(
        primitives.around_products(program, others, lower_maths, lambda x: [packed.product(x, cpu)])
    )


def phases(
    program: Program, cpu: Cpu, *, exact: bool = True, packs: bool = True
) -> Iterator[Phase]:
    """Yield a program's phases. Unless it `packs`, a contraction is like any other reduction."""
    chooser, start = _Chooser(program, cpu, exact, packs), 0
    ways = chooser.padded_winograd, chooser.by_lines, chooser.attention, chooser.by_rows
    while start < len(program.nests):
        found = next(filter(None, (way(start) for way in ways)), None)
        made, start = found or (chooser.alone(start), start + 1)
        yield from made


_Run = tuple[list[Phase], int] | None
"""A run is the phases for several nests, and the position after the last of those nests."""


class _Chooser:
    def __init__(self, program: Program, cpu: Cpu, exact: bool, packs: bool) -> None:
        self._cpu, self._outputs = cpu, {at.buffer for at in program.outputs} | program.read_later
        self._nests = nests = [lower_maths(nest) for nest in contractions_last(program.nests)]
        self._merged = [merge_contiguous(nest) for nest in nests]
        self._contractions = [
            match(x, program.constants, pack_rows=True) if packs else None for x in self._merged
        ]
        self._constants = program.unchanging()
        self._winograd = [winograd.match(x, self._constants, cpu, exact=exact) for x in nests]

    def _needed_from(self, position: int) -> set[Var]:
        later = (root for nest in self._nests[position:] for root in nest.expressions)
        return self._outputs | {access.source for access in expr.loads(*later)}

    def _is_constant(self, position: int) -> bool:
        """Return whether a nest is constant, and so keeps a phase of its own that runs once."""
        return self._nests[position].buffer in self._constants

    def padded_winograd(self, start: int) -> _Run:
        padding, conv = self._nests[start], [*self._winograd, None][start + 1]
        is_private = conv and padding.buffer not in self._needed_from(start + 2)
        if conv and is_private and winograd.takes_in(conv, padding):
            return winograd.schedule(conv, self._cpu, padding), start + 2
        return None

    def by_lines(self, start: int) -> _Run:
        is_direct = self._contractions[start] and not self._winograd[start]
        if not is_direct or self._contractions[start + 1 : start + 2] != [None]:
            return None
        for stop in range(min(start + 3, len(self._nests)), start + 1, -1):
            nests, needed = self._nests[start:stop], self._needed_from(stop)
            if made := rolling.schedule(nests, self._cpu, needed, self._constants):
                return made, stop
        return None

    def attention(self, start: int) -> _Run:
        stop = next((i + 1 for i in range(start + 1, len(self._nests)) if self._contractions[i]), 0)
        if not (self._contractions[start] and stop) or any(
            map(self._is_constant, range(start, stop))
        ):
            return None
        if any(self._winograd[start:stop]):
            return None
        nests, needed = self._nests[start:stop], self._needed_from(stop)
        phase = rows.between_contractions(nests, self._cpu, needed, self._constants)
        return ([phase], stop) if phase else None

    def by_rows(self, start: int) -> _Run:
        rest = range(start, len(self._nests))
        limit = next((i for i in rest if self._contractions[i] or self._is_constant(i)), rest.stop)
        for stop in range(limit, start + 1, -1):
            if phase := rows.schedule(self._nests[start:stop], self._cpu, self._needed_from(stop)):
                return [phase], stop
        return None

    def alone(self, position: int) -> list[Phase]:
        if conv := self._winograd[position]:
            return winograd.schedule(conv, self._cpu, None)
        if found := self._contractions[position]:
            is_narrow = groups.suits(found, self._cpu, self._constants)
            return (groups if is_narrow else contraction).schedule(found, self._cpu)
        return generic.schedule(self._merged[position], self._cpu, self._constants)
