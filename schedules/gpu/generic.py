"""This schedule takes any nest, and puts neighbouring threads on neighbouring outputs.

A thread computes a vector of them. Under a sliding window, as in a depthwise convolution or a pool,
it computes a strip of vectors and reads their common inputs once. Where outputs are few and the
reduction is long, as when a vector multiplies a matrix, several threads share each reduction.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from tvm import tirx
from tvm.tirx import Expr, Var

from schedules import knobs
from schedules.gpu import vectors
from schedules.gpu.combine import combine
from schedules.gpu.kernel import Kernel, Totals, floor_power
from schedules.gpu.vectors import Vector
from schedules.hardware import Gpu
from schedules.loops import Phase
from schedules.nest import Axis, Nest, typical_volume, volume
from topi_ext import expr
from topi_ext.expr import Index, ceil_div
from topi_ext.sizes import at_least

# A multiprocessor needs about this many threads, to have enough reads in flight.
_BUSY = 512
_STRIP, _WIDEST_WINDOW = 4, 7
# Threads that share reductions still read this many neighbouring vectors: a line of the cache.
_FEWEST_LANES = 8


def schedule(nest: Nest, gpu: Gpu) -> Phase:
    outputs, length = typical_volume(nest.axes), typical_volume(nest.reduce_axes)
    is_long = length >= 64 and not nest.is_ordered
    accesses = [x for x in (expr.load(nest.buffer, nest.offset), nest.main_load()) if x is not None]
    most = vectors.BYTES // max(expr.element_bytes(expr.dtype_of(x)) for x in accesses)
    is_along = nest.axes and all(expr.stride(x, nest.axes[-1].var) == 1 for x in accesses)
    is_ample = outputs >= most * gpu.units * 32 or (is_long and outputs >= 32 * most)
    may_widen = is_along and not nest.limits and not (gpu.is_cpu and not is_long)
    width = vectors.widest(nest.axes, min(most, 8)) if may_widen else 1
    width = knobs.choose("vector", width if is_ample else 1, (1, width))

    threads, across = floor_power(gpu.threads), 1
    wanted = gpu.units * (1 if gpu.is_cpu else _BUSY) * width // outputs
    if is_long and knobs.choose("share", wanted > 1, (False, True)):
        lanes = min(_FEWEST_LANES, floor_power(outputs // width))
        across = floor_power(min(threads // lanes, max(2 * wanted, 2), length // 4))
    strip = _STRIP if width > 1 and across == 1 and _slides(nest) else 1
    strip = knobs.choose("strip", strip if wanted < 2 else 1, (1, strip))
    return _Writer(Kernel(gpu), nest, width, strip, across).phase(threads)


def _slides(nest: Nest) -> bool:
    """Return whether the last step of the reduction reads what the next outputs read."""
    if len(nest.axes) < 2 or not nest.reduce_axes or (main := nest.main_load()) is None:
        return False
    tap, row = nest.reduce_axes[-1], nest.axes[-2]
    is_small = tap.is_fixed and tap.extent <= _WIDEST_WINDOW and at_least(row.extent, _STRIP)
    step, shift = (expr.stride(main, x.var) for x in (tap, row))
    return bool(is_small and step and shift and 0 < shift < step * tap.extent)


class _Writer:
    def __init__(self, kernel: Kernel, nest: Nest, width: int, strip: int, across: int) -> None:
        self._kernel, self._nest = kernel, nest
        self._vector, self._strip, self._across = Vector(kernel, width), strip, across
        self._axes = list(nest.axes)
        if strip > 1:
            self._axes[-2] = Axis(nest.axes[-2].var, ceil_div(nest.axes[-2].extent, strip))

    def phase(self, threads: int) -> Phase:
        kernel, vector, nest, across = self._kernel, self._vector, self._nest, self._across
        axes = vectors.in_vectors(self._axes, vector.width)
        count, usual = volume(axes), typical_volume(axes)
        lanes = min(threads // across, floor_power(2 * usual - 1) if across > 1 else usual)
        with kernel.launch(ceil_div(count, lanes), lanes * across) as block, ExitStack() as stack:
            member, lane = expr.unravel(kernel.thread, (across, lanes))
            number = kernel.analyzer.simplify(block * lanes + lane)
            tests = [number < count, member < 1]
            if across == 1:
                stack.enter_context(kernel.only_if([tests.pop(0)]))
            else:  # threads past the end must still meet the others
                number = tirx.min(number, expr.index(count - 1))
            outputs = list(self._outputs(vector.positions(self._axes, number)))
            totals = self._reduce([at for at, _ in outputs], member, lanes)
            for i, (where, is_real) in enumerate(outputs):
                with kernel.only_if([*tests, is_real]):
                    own = totals[i * vector.width + vector.lane] if totals else ()
                    vector.write(nest, where, own)
        return kernel.writing(nest.buffer)

    def _outputs(self, first: dict[Var, Index]) -> Iterator[tuple[dict[Var, Index], Expr]]:
        """Yield the position of each vector of a strip, and whether this thread stores it."""
        if self._strip == 1:
            yield first, tirx.const(True)
            return
        axis = self._nest.axes[-2]
        start = first[axis.var] * self._strip
        # The last strip steps back, so that its reads are shared too, and stores only what is new.
        top = tirx.min(start, expr.index(axis.extent - self._strip))
        top = self._kernel.position("top", top, axis.extent - self._strip + 1)
        for i in range(self._strip):
            yield first | {axis.var: top + i}, top + i >= start

    def _reduce(
        self, outputs: Sequence[dict[Var, Index]], member: Expr, lanes: int
    ) -> Totals | None:
        kernel, vector, reduction = self._kernel, self._vector, self._nest.reduction
        if reduction is None:
            return None
        totals, width = Totals(kernel, reduction, len(outputs) * vector.width), vector.width
        for steps in self._steps(outputs[0], member):
            held: vectors.Held = {}
            for step, (i, where) in itertools.product(steps, enumerate(outputs)):
                terms = [vector.read(source, where | step, held) for source in reduction.sources]
                with vector.lanes() as each:
                    slot = expr.substitute(vector.lane + i * width, each)
                    totals.fold(slot, [expr.substitute(term, each) for term in terms])
        if self._across > 1:
            count = len(reduction.results)

            def fold(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
                spans = (slice(i, i + count) for i in range(0, len(a), count))
                return [x for span in spans for x in reduction.combine(a[span], b[span])]

            own = [x for slot in range(width) for x in totals[slot]]
            found = combine(kernel, fold, own, self._across, lanes)
            for slot in range(width):
                totals[slot] = found[slot * count : (slot + 1) * count]
        return totals

    def _steps(self, where: dict[Var, Index], member: Expr) -> Iterator[list[dict[Var, Index]]]:
        """Open the reduction's loops, and yield the steps to write out in their body."""
        kernel, nest, axes = self._kernel, self._nest, self._nest.reduce_axes
        if self._across > 1:
            for number in kernel.shared_out(volume(axes), member, self._across):
                yield [kernel.positions(axes, number)]
            return
        with ExitStack() as stack:
            at: dict[Var, Index] = {}
            for axis in axes[: len(axes) - (self._strip > 1)]:
                at[axis.var] = stack.enter_context(kernel.loop("k", nest.length(axis, where | at)))
            taps = range(axes[-1].extent) if self._strip > 1 else ()
            yield [at | {axes[-1].var: tap} for tap in taps] or [at]
