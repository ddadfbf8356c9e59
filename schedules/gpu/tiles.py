"""A tile is a strip of one factor of a contraction, which a block's threads bring to shared memory.

It keeps the direction that the factor has in global memory wherever it can, so that it is filled 16
bytes at a time, and by `cp.async` on a GPU that has that.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from schedules.gpu import ptx, vectors
from schedules.gpu.kernel import Kernel
from schedules.hardware import Gpu
from schedules.nest import Axis, analyzer_over, volume
from topi_ext import expr, sizes
from topi_ext.expr import Index, ceil_div

BFLOAT16 = "uint16"
"""A bfloat16 is kept as its bits."""
_BANK_BYTES = 128


def pitch(length: int, dtype: str) -> int:
    """Pad a line to an odd number of vectors, so that eight lines in a row use all the banks."""
    lanes = vectors.BYTES // expr.element_bytes(dtype)
    return (ceil_div(length, lanes) | 1) * lanes


def tile_size(extent: int, depth: int, along_k: bool, dtype: str) -> int:
    return extent * pitch(depth, dtype) if along_k else depth * pitch(extent, dtype)


@dataclass(frozen=True, eq=False)
class Tile:
    buffer: Var
    start: Index
    extent: int
    """The tile has this many of the result's rows, or of its columns."""
    depth: int
    """The tile has this many steps of the sum."""
    along_k: bool
    """If so, the steps of the sum lie side by side."""

    @property
    def dtype(self) -> str:
        return str(self.buffer.dtype)

    @property
    def size(self) -> int:
        return tile_size(self.extent, self.depth, self.along_k, self.dtype)

    def at(self, i: Index, k: Index) -> Expr:
        line, within, length = (i, k, self.depth) if self.along_k else (k, i, self.extent)
        return expr.load(self.buffer, self.start + line * pitch(length, self.dtype) + within)


@dataclass(frozen=True, eq=False)
class Factor:
    """A factor is a formula of its own `axes`, of the sum's, and of those that the block fixes."""

    value: Expr
    axes: Sequence[Axis]
    k_axes: Sequence[Axis]

    @property
    def along_k(self) -> bool:
        """Return whether the factor's neighbours in memory are steps of the sum."""
        main = max(expr.loads(self.value), key=lambda x: expr.typical_size(x.source), default=None)
        k, own = (
            x[-1].typical * (main is not None and expr.stride(main, x[-1].var) == 1) if x else 0
            for x in (self.k_axes, self.axes)
        )
        return k > 0 and k >= own

    def plain(self) -> tuple[list[Expr], Expr] | None:
        """Return the tests and the load, if the factor is one load that is padded with zeros."""
        value, tests = self.value, list[Expr]()
        while (parts := expr.branches(value)) and expr.is_positional(parts[0]):
            if not expr.is_zero(parts[2]):
                return None
            value, tests = parts[1], [*tests, parts[0]]
        return (tests, value) if type(value) is ir.TensorLoad else None

    def width(self, dtype: str) -> int:
        """Return how many elements one access can bring to a tile of this type."""
        if (plain := self.plain()) is None:
            return 1
        (tests, load), inner = plain, self.k_axes if self.along_k else self.axes
        largest = max(map(expr.element_bytes, (dtype, expr.dtype_of(load))))
        width = vectors.widest(inner, vectors.BYTES // largest)
        while width > 1:
            outer, lane = vectors.in_vectors(inner, width)[-1], Axis.new("lane", width)
            others = (x for x in (*self.axes, *self.k_axes) if x is not inner[-1])
            analyzer = analyzer_over((*others, outer, lane))
            *rest, offset = (
                analyzer.simplify(expr.substitute(x, {outer.var: outer.var * width + lane.var}))
                for x in (*tests, load.indices[0])
            )
            is_whole = lane.var not in expr.variables(*rest)
            if is_whole and vectors.start_of(offset, lane.var, width) is not None:
                break
            width //= 2
        return width

    def is_async(self, gpu: Gpu, dtype: str, along_k: bool) -> bool:
        """Return whether the bytes can go straight to a tile, without passing through registers."""
        size = expr.element_bytes(dtype)
        is_same = size == expr.element_bytes(expr.dtype_of(self.value)) and (
            size == 1 or dtype == expr.dtype_of(self.value)
        )
        width = self.width(dtype) if along_k == self.along_k else 1
        return gpu.has_async_copy and is_same and self.plain() is not None and width * size >= 4


class Fetch:
    """A fetch fills a tile from a factor.

    If it `is_deferred`, what passes through registers waits in them until `finish`.
    """

    def __init__(
        self, kernel: Kernel, factor: Factor, tile: Tile, *, is_deferred: bool = True
    ) -> None:
        self._is_deferred = is_deferred
        self._kernel, self._factor, self._tile, self._along_k = kernel, factor, tile, factor.along_k
        width = factor.width(tile.dtype) if self._along_k == tile.along_k else 1
        self._width = width = min(width, tile.depth if self._along_k else tile.extent)
        self._widths = (1, width) if self._along_k else (width, 1)
        self.is_async = factor.is_async(kernel.gpu, tile.dtype, tile.along_k)
        size = ceil_div(tile.extent * tile.depth // width, kernel.thread_count) * width
        dtype, size = expr.dtype_of(factor.value), size if is_deferred else width
        self._held = None if self.is_async else kernel.local("held", size, dtype)

    def start(self, where: Mapping[Var, Index], number: Index, step: Index) -> None:
        """Read part `number` of the factor's own axes, and part `step` of the sum."""
        kernel, width = self._kernel, self._width
        for part, target, i, k in self._chunks():
            at, tests = self._source(number, step, i, k)
            if self._held is None:
                load, tests = self._guarded(at | dict(where), tests)
                size = width * expr.element_bytes(self._tile.dtype)
                is_real = expr.conjunction(tests)
                safe = expr.load(load.source, tirx.if_then_else(is_real, load.indices[0], 0))
                kernel.emit(ptx.copy_async(target, safe, size, is_real))
                continue
            held = expr.load(self._held, part * width * int(self._is_deferred))
            self._read(held, at | dict(where), tests)
            if not self._is_deferred:
                put(kernel, target, held, width)

    def _guarded(self, at: dict[Var, Index], tests: list[Expr]) -> tuple[Expr, list[Expr]]:
        """Return a plain factor's load at a position, and all the tests that it needs there."""
        guards, load = self._factor.plain() or ([], self._factor.value)
        tidy = (self._kernel.analyzer.simplify(expr.substitute(x, at)) for x in guards)
        return self._kernel.at(load, at), [x for x in (*tests, *tidy) if expr.constant(x) != 1]

    def _read(self, held: Expr, at: dict[Var, Index], tests: list[Expr]) -> None:
        kernel, (value, tests) = self._kernel, self._guarded(at, tests)
        if tests:
            with kernel.unrolled("lane", self._width) as lane:
                kernel.store(
                    held.source, held.indices[0] + lane, tirx.const(0, expr.dtype_of(held))
                )
        with kernel.only_if(tests):
            if self._width > 1:
                kernel.copy(held, value, self._width)
            else:
                kernel.store(held.source, held.indices[0], value)

    def finish(self) -> None:
        for part, target, _, _ in () if self._held is None else self._chunks():
            put(self._kernel, target, expr.load(self._held, part * self._width), self._width)

    def _source(
        self, number: Index, step: Index, i: Expr, k: Expr
    ) -> tuple[dict[Var, Index], list[Expr]]:
        """Return where a vector starts, and the test that it is within the sum, if one is needed.

        Past the end of the factor's own axes the last is repeated, for results that are not used.
        """
        kernel, factor, tile, (wide, deep) = self._kernel, self._factor, self._tile, self._widths
        axes, k_axes = (
            vectors.in_vectors(factor.axes, wide),
            vectors.in_vectors(factor.k_axes, deep),
        )
        i, k = number * (tile.extent // wide) + i, step * (tile.depth // deep) + k
        if sizes.exact_quotient(volume(factor.axes), tile.extent) is None:
            i = tirx.min(i, expr.index(volume(axes) - 1))
        at = kernel.positions(axes, i) | kernel.positions(k_axes, k)
        if self._width > 1:
            last = (k_axes if self._along_k else axes)[-1].var
            at[last] = at[last] * self._width
        is_ragged = sizes.exact_quotient(volume(factor.k_axes), tile.depth) is None
        return at, [k < volume(k_axes)] * is_ragged

    def _chunks(self) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Open a loop over a thread's vectors. Yield each one's number, home, row and step."""
        kernel, tile, along_k = self._kernel, self._tile, self._along_k
        lines, length = (tile.extent, tile.depth) if along_k else (tile.depth, tile.extent)
        count, threads = lines * length // self._width, kernel.thread_count
        with (
            kernel.unrolled("part", ceil_div(count, threads)) as part,
            kernel.only_if([part * threads + kernel.thread < count]),
        ):
            line, within = expr.unravel(part * threads + kernel.thread, (lines, count // lines))
            size = length * expr.element_bytes(tile.dtype)
            if along_k == tile.along_k and lines % 8 == 0 and size in (32, 64):
                # Short lines that are stored at once must lie this far apart, to use all the banks.
                together, apart = _BANK_BYTES // size, size // vectors.BYTES
                line = line // 8 * 8 + line % together * apart + line % 8 // together
            i, k = map(kernel.analyzer.simplify, (line, within) if along_k else (within, line))
            yield part, tile.at(i * self._widths[0], k * self._widths[1]), i, k


def put(kernel: Kernel, target: Expr, source: Expr, width: int) -> None:
    """Store neighbouring registers in a tile, converted to its type."""
    if (dtype := expr.dtype_of(target)) != expr.dtype_of(source):
        converted = kernel.local("converted", width, dtype)
        with kernel.unrolled("lane", width) as lane:
            value = expr.load(source.source, source.indices[0] + lane)
            if dtype == BFLOAT16 and expr.is_float(value):
                kernel.emit(ptx.store_bfloat16(expr.load(converted, lane), value))
            else:
                kernel.store(converted, lane, value.astype(dtype))
        source = expr.load(converted, 0)
    kernel.copy(target, source, width)
