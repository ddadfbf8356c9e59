"""A Kernel collects the statements of one launch, and becomes a phase."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx import Expr, ForKind, Var

from schedules.hardware import STATIC_SHARED_BYTES, Gpu
from schedules.loops import Loops, Phase
from schedules.nest import Axis, Reduction, positions
from topi_ext import expr, sizes
from topi_ext.expr import Index
from topi_ext.sizes import Extent

_MOST_BLOCKS = (1 << 31) - 1
_MOST_UNROLLED = 8


class Kernel(Loops):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu, self.thread, self.thread_count = gpu, expr.index(0), 1
        self._block_count: Extent = 1

    @contextmanager
    def launch(self, blocks: Extent, threads: int) -> Iterator[Expr]:
        """Open the blocks and their threads, and yield the block's number."""
        self._block_count, self.thread_count = blocks, threads
        # The launch, not the code, gives a symbolic count.
        with (
            self.threads("blockIdx.x", blocks if sizes.is_fixed(blocks) else _MOST_BLOCKS) as block,
            self.threads("threadIdx.x", threads) as self.thread,
        ):
            yield block

    def position(self, name: str, value: Index, extent: Extent) -> Expr:
        """Compute an index once. Where it is used, it lies in `0..extent`."""
        value = self.analyzer.simplify(expr.index(value))
        if not expr.children(value):
            return value
        self.assume(var := self.let(name, value), extent)
        return var

    def positions(self, axes: Sequence[Axis], flat: Index) -> dict[Var, Index]:
        pairs = zip(axes, positions(axes, flat).values(), strict=True)
        return {axis.var: self.position(axis.var.name, at, axis.extent) for axis, at in pairs}

    def at(self, root: Expr, where: Mapping[Var, Index]) -> Expr:
        """Return a formula at a position, with its offsets and its guards tidied."""
        return expr.simplify(expr.substitute(root, where), self.analyzer)

    def shared_out(self, length: Index, member: Expr, count: int) -> Iterator[Expr]:
        """Open a loop over the steps of `length` that fall to one `member` of `count` threads."""
        rounds, is_short = expr.ceil_div(length, count), False
        if isinstance(rounds, int):
            is_short = rounds <= _MOST_UNROLLED and not self.gpu.is_cpu
        if is_short or self.gpu.is_cpu:
            with (
                self.loop("k", rounds, ForKind.UNROLLED if is_short else ForKind.SERIAL) as k,
                self.only_if([k * count + member < length]),
            ):
                yield k * count + member
            return
        # With no test in the loop, the compiler unrolls it and has several reads in flight.
        own = self.analyzer.simplify((expr.index(length + count - 1) - member) // count)
        with self.loop("k", own) as k:
            yield k * count + member

    def shared(self, size: int, dtype: str) -> Var:
        is_large = size * expr.element_bytes(dtype) > STATIC_SHARED_BYTES
        scope = "shared.dyn" if is_large and self.gpu.kind == "cuda" else "shared"
        return self.allocate(expr.buffer("tiles", size, dtype, scope))

    def filled(self, name: str, size: int, value: Expr) -> Var:
        """Return registers that each start with `value`."""
        buffer = self.local(name, size, expr.dtype_of(value))
        with self.unrolled("slot", size) as slot:
            self.store(buffer, slot, value)
        return buffer

    def copy(self, target: Expr, source: Expr, width: int) -> None:
        """Copy neighbouring elements with one access. Both ends are given as loads of the first."""
        with self.vector(width) as lane:
            start, first = (_visibly_aligned(x.indices[0], width) for x in (target, source))
            self.store(target.source, start + lane, expr.load(source.source, first + lane))

    def writing(self, *buffers: Var) -> Phase:
        task = expr.index_var("task")
        return Phase(task, self._block_count, self.finish(), buffers, on_gpu=True)


class Totals:
    """Totals are the running values of a reduction, for each of a thread's `count` outputs."""

    def __init__(self, kernel: Kernel, reduction: Reduction, count: int = 1) -> None:
        self._kernel, self._reduction = kernel, reduction
        self._cells = [kernel.filled("sum", count, x) for x in reduction.identities]

    def __getitem__(self, slot: Index) -> list[Expr]:
        return [expr.load(cell, slot) for cell in self._cells]

    def __setitem__(self, slot: Index, values: Sequence[Expr]) -> None:
        kept = list(map(self._kernel.keep, values)) if values[1:] else values
        for cell, value in zip(self._cells, kept, strict=True):
            self._kernel.store(cell, slot, value)

    def fold(self, slot: Index, terms: Sequence[Expr]) -> None:
        self[slot] = self._reduction.combine(self[slot], terms)


def quotient(offset: Expr, divisor: int) -> Expr | None:
    """Return `offset / divisor`, or None unless its form shows that nothing remains."""
    if divisor == 1:
        return offset
    if (size := sizes.from_tir(offset)) is not None:
        whole = sizes.exact_quotient(size, divisor)
        return None if whole is None else expr.index(whole)
    if isinstance(offset, tirx.Add | tirx.Sub | tirx.Min | tirx.Max):
        parts = [quotient(x, divisor) for x in expr.children(offset)]
        return None if any(x is None for x in parts) else expr.rebuild(offset, parts)
    for share in range(divisor.bit_length()) if type(offset) is tirx.Mul else ():
        a, b = quotient(offset.a, 1 << share), quotient(offset.b, divisor >> share)
        if a is not None and b is not None:
            return a * b
    return None


def _visibly_aligned(offset: Expr, width: int) -> Expr:
    """The code generator checks alignment too, but doesn't know the factors of symbolic sizes."""
    whole = quotient(offset, width)
    return offset if whole is None else whole * width


def floor_power(number: int) -> int:
    """Return the largest power of two that is no greater than `number`, or else 1."""
    return 1 << max(number, 1).bit_length() - 1
