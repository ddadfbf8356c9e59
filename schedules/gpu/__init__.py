"""These GPU schedules serve CUDA and OpenCL alike. Each may decline, and the generic one never."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm import te
from tvm.tirx import Var

import schedules.cpu
from schedules import ieee, knobs, primitives
from schedules.cached import Attention
from schedules.gpu import attention, cached, contraction, direct, generic, packed, rows
from schedules.gpu.intrinsics import rounded
from schedules.hardware import Cpu, Gpu
from schedules.loops import Phase
from schedules.nest import Nest, contractions_last, merge_contiguous, typical_volume
from schedules.packing import repack
from schedules.partial import in_parts
from schedules.program import Argument, Program, Scheduled, to_nests
from topi_ext import expr
from topi_ext.cached import ATTENTION, Heads

# A kernel is made of at most this many nests.
_LONGEST_RUN = 12


def schedule(
    arguments: Sequence[Argument],
    outputs: Sequence[te.Tensor],
    gpu: Gpu,
    host: Cpu | None = None,
    *,
    free_layout: bool = False,
    exact: bool = True,
    precision: str | None = None,
) -> Scheduled:
    """Schedule a tensor expression that has no hand-written loops.

    Given a `host`, what reads only constants is scheduled for that, to run once before the upload.
    Unless `exact`, attention skips what a causal mask hides, even a NaN. Contractions of float32
    may round their factors to `precision`.
    """
    own: dict[str, primitives.Schedule] = {
        ATTENTION: lambda given, out, how: cached.schedule(Attention(Heads(**how), given, out), gpu)
    }
    if made := primitives.whole(arguments, outputs, own):
        return made
    program = to_nests(arguments, outputs, free_layout=free_layout, for_gpu=not gpu.is_cpu)
    others = functools.partial(phases, gpu=gpu, host=host, exact=exact, precision=precision)
    made_exact = functools.partial(ieee.exact_nest, native=lambda x: rounded(x, gpu.kind))
    product = functools.partial(packed.schedule, gpu=gpu)
    return program.scheduled(primitives.around_products(program, others, made_exact, product))


def phases(
    program: Program,
    gpu: Gpu,
    host: Cpu | None = None,
    *,
    exact: bool = True,
    precision: str | None = None,
) -> Iterator[Phase]:
    options = (x for x in (16, 64, 128, 256) if x <= gpu.threads)
    gpu = replace(gpu, threads=knobs.choose("threads", gpu.threads, options))
    chooser, start = _Chooser(program, gpu, host, precision), 0
    for nest in (x for x in program.nests if x.buffer in chooser.constants):
        yield from chooser.on_host([nest])
    while start < len(chooser.nests):
        found = chooser.attention(start, exact) or chooser.by_rows(start)
        made, start = found or (chooser.alone(start), start + 1)
        yield from made


_Run = tuple[list[Phase], int] | None
"""A run is the phases for several nests, and the position after the last of those nests."""


class _Chooser:
    def __init__(self, program: Program, gpu: Gpu, host: Cpu | None, precision: str | None) -> None:
        self._program, self._gpu, self._host, self._precision = program, gpu, host, precision
        self.constants = program.unchanging() if host else set()
        self.nests = contractions_last([x for x in program.nests if x.buffer not in self.constants])
        self._exact = [ieee.exact_nest(x, lambda y: rounded(y, gpu.kind)) for x in self.nests]

    def on_host(self, nests: Sequence[Nest]) -> list[Phase]:
        programs = (replace(self._program, nests=[nest]) for nest in nests)
        return [
            x for each in programs if self._host for x in schedules.cpu.phases(each, self._host)
        ]

    def _needed_from(self, position: int) -> set[Var]:
        later = expr.loads(*(root for nest in self.nests[position:] for root in nest.expressions))
        outputs = {at.buffer for at in self._program.outputs} | self._program.read_later
        return outputs | {access.source for access in later}

    def attention(self, start: int, exact: bool) -> _Run:
        ends = [i for i, x in enumerate(self.nests) if i >= start and x.reduction]
        if len(ends) < 4 or ends[0] != start or self._gpu.is_cpu:
            return None
        nests, needed = self.nests[start : ends[3] + 1], self._needed_from(ends[3] + 1)
        found = attention.match(nests, self._gpu, needed, self._precision)
        phase = found and attention.schedule(found, self._gpu, exact=exact)
        return ([phase], ends[3] + 1) if phase else None

    def by_rows(self, start: int) -> _Run:
        for stop in range(min(start + _LONGEST_RUN, len(self.nests)), start + 1, -1):
            nests = self._exact[start:stop]
            if any(contraction.match(x, self._gpu, (), None) for x in nests):
                continue
            if phase := rows.fused(nests, self._gpu, self._needed_from(stop)):
                return [phase], stop
        return None

    def alone(self, position: int) -> list[Phase]:
        nest, gpu = merge_contiguous(self._exact[position]), self._gpu
        if found := contraction.match(nest, gpu, self.constants, self._precision):
            found, packings = contraction.packed(found, self.constants)
            if gpu.is_cpu:
                return [*self.on_host(packings), direct.schedule(found, gpu)]
            if tilings := contraction.choose(found, gpu):
                thin, is_thin = contraction.thin(found) or (None, 0)
                made = self.on_host(packings)
                for tiling, is_used in tilings:
                    made += contraction.schedule(found, tiling, gpu, is_used * (1 - is_thin))
                return [*made, *(self._plain(thin, ()) if thin else ())]
        return self._plain(nest, self.constants)

    def _plain(self, nest: Nest, constants: set[Var] | tuple[()]) -> list[Phase]:
        """Schedule a nest with no tiles. A long reduction with few outputs takes two kernels."""
        gpu, made = self._gpu, list[Phase]()
        wanted = 4 * gpu.units // typical_volume(nest.axes)
        for part in in_parts(
            nest, min(typical_volume(nest.reduce_axes) // (16 * gpu.threads), wanted)
        ):
            length = typical_volume(part.reduce_axes)
            is_along = rows.is_along_memory(part) and part.reduce_axes[-1].typical >= 16
            # Ragged rows are mostly short, but a lone one would leave all threads but one idle.
            may_share = length >= 16 and (not part.is_ordered or (part.limits and not part.axes))
            is_shared = not part.axes or (is_along and not gpu.is_cpu)
            if may_share and knobs.choose("block_per_output", is_shared, (False, True)):
                made.append(rows.alone(part, gpu))
            else:
                repacked, packings = repack(part, constants)
                made += [*self.on_host(packings), generic.schedule(repacked, gpu)]
        return made
