"""A block multiplies two tiles into sums that its threads keep in registers.

Each thread has `tall` rows, and in each of them `groups` runs of `width` neighbouring columns.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr, Var

from schedules.gpu import ptx, vectors
from schedules.gpu.kernel import Kernel
from schedules.gpu.tiles import Tile
from schedules.hardware import WARP, TensorCore
from topi_ext import expr
from topi_ext.expr import Index


@dataclass(frozen=True)
class Shape:
    """A block has `rows` by `columns` sums, in parts of `tall` by `wide`.

    A part is a thread's, or on tensor cores a warp's.
    """

    rows: int
    columns: int
    tall: int
    wide: int

    @property
    def parts(self) -> int:
        return self.rows // self.tall * (self.columns // self.wide)


class Sums(abc.ABC):
    def __init__(self, kernel: Kernel, dtype: str, tall: int, groups: int, width: int) -> None:
        self._kernel, self.tall, self.groups, self.width = kernel, tall, groups, width
        self.buffer = kernel.filled("sums", tall * groups * width, tirx.const(0, dtype))

    def at(self, i: Index, group: Index, lane: Index = 0) -> Expr:
        return expr.load(self.buffer, (i * self.groups + group) * self.width + lane)

    @abc.abstractmethod
    def row(self, i: Index) -> Expr:
        """Return which of the block's rows is this thread's `i`th."""

    @abc.abstractmethod
    def column(self, group: Index) -> Expr:
        """Return the block's column at which one of this thread's runs starts."""

    @abc.abstractmethod
    def add(self, a: Tile, b: Tile) -> None:
        """Add the product of a tile of rows and a tile of columns."""


class ThreadSums(Sums):
    """Each thread multiplies by itself, reading vectors of both tiles.

    A warp is four threads tall and eight wide, and the threads' rows and columns interleave. So a
    warp's read touches few vectors, each in banks of its own, and the rest is broadcast.
    """

    def __init__(
        self, kernel: Kernel, shape: Shape, dtype: str, along_k: tuple[bool, bool]
    ) -> None:
        self._lanes = min(4, vectors.BYTES // expr.element_bytes(dtype))
        self._counts = down, across = shape.rows // shape.tall, shape.columns // shape.wide
        self._each = shape.tall, shape.wide
        self._runs = [
            1 if x else min(self._lanes, n) for x, n in zip(along_k, self._each, strict=True)
        ]
        super().__init__(kernel, dtype, shape.tall, shape.wide // self._runs[1], self._runs[1])
        wide = min(8, across)
        tall = min(WARP // wide, down)
        warp_y, warp_x, y, x = expr.unravel(kernel.thread, (0, across // wide, tall, wide))
        self._own = (
            kernel.position("y", warp_y * tall + y, down),
            kernel.position("x", warp_x * wide + x, across),
        )

    def _start(self, side: int, group: Index) -> Expr:
        return (group * self._counts[side] + self._own[side]) * self._runs[side]

    def row(self, i: Index) -> Expr:
        return self._start(0, i // self._runs[0]) + i % self._runs[0]

    def column(self, group: Index) -> Expr:
        return self._start(1, group)

    def _read(self, side: int, tile: Tile, k: Expr, steps: int) -> Var:
        """Read a thread's part of a tile for a few steps, in the order that the tile has it."""
        kernel, each, run = self._kernel, self._each[side], self._runs[side]
        held = kernel.local("ab"[side], each * steps, tile.dtype)
        with kernel.unrolled("group", each // run) as group:
            if tile.along_k:
                kernel.copy(
                    expr.load(held, group * steps), tile.at(self._start(side, group), k), steps
                )
                return held
            with kernel.unrolled("k", steps) as step:
                source = tile.at(self._start(side, group), k + step)
                kernel.copy(expr.load(held, step * each + group * run), source, run)
        return held

    def add(self, a: Tile, b: Tile) -> None:
        kernel, (tall, wide) = self._kernel, self._each
        steps = self._lanes if a.along_k or b.along_k else 1
        with (kernel.loop if a.depth > 16 else kernel.unrolled)("k", a.depth // steps) as outer:
            left, right = (self._read(*x, outer * steps, steps) for x in enumerate((a, b)))
            with (
                kernel.unrolled("k", steps) as k,
                kernel.unrolled("i", tall) as i,
                kernel.unrolled("group", self.groups) as group,
                kernel.unrolled("lane", self.width) as lane,
            ):
                j, total = group * self.width + lane, self.at(i, group, lane)
                term = tirx.Mul(
                    expr.load(left, i * steps + k if a.along_k else k * tall + i),
                    expr.load(right, j * steps + k if b.along_k else k * wide + j),
                )
                kernel.store(self.buffer, total.indices[0], tirx.Add(term, total))


class WarpSums(Sums):
    """Each warp multiplies on the tensor cores, 16 rows by 16 columns by 32 bytes at a time.

    In each 8 by 8 of its sums, a lane has two neighbours in one row, which four lanes share.
    """

    def __init__(
        self, kernel: Kernel, shape: Shape, core: TensorCore, types: tuple[str, str]
    ) -> None:
        dtype = "int32" if core.operands == "int8" else "float32"
        super().__init__(kernel, dtype, shape.tall // 8, shape.wide // 8, 2)
        self._core, self._types = core, types
        y, x, lane = expr.unravel(kernel.thread, (0, shape.columns // shape.wide, WARP))
        self._top = kernel.position("top", y * shape.tall, shape.rows - shape.tall + 1)
        self._left, self._lane_number = x * shape.wide, kernel.position("lane", lane, WARP)

    def row(self, i: Index) -> Expr:
        return self._top + i * 8 + self._lane_number // 4

    def column(self, group: Index) -> Expr:
        return self._left + group * 8 + self._lane_number % 4 * 2

    def _read(self, tile: Tile, first: Expr, count: int, step: Expr) -> Var:
        kernel, half = self._kernel, vectors.BYTES // expr.element_bytes(tile.dtype)
        held = kernel.local("words", 4 * count, "uint32")
        deep, side, line = expr.unravel(self._lane_number, (2, 2, 8))
        with kernel.unrolled("part", count) as part:
            i, k = first + part * 16 + side * 8, (step * 2 + deep) * half
            row = tile.at(i + line, k) if tile.along_k else tile.at(i, k + line)
            words = expr.load(held, 4 * part)
            kernel.emit(ptx.load_matrices(words, row, transposed=not tile.along_k))
        if self._core.operands == "tf32":
            with kernel.unrolled("word", 4 * count) as word:
                kernel.emit(ptx.round_to_tf32(expr.load(held, word)))
        return held

    def add(self, a: Tile, b: Tile) -> None:
        kernel, tall, wide = self._kernel, self.tall // 2, self.groups // 2
        with kernel.unrolled("k", a.depth * expr.element_bytes(a.dtype) // 32) as step:
            left, right = (
                self._read(a, self._top, tall, step),
                self._read(b, self._left, wide, step),
            )
            with kernel.unrolled("i", tall) as i, kernel.unrolled("j", wide) as j:
                sums = self.at(2 * i, 2 * j), self.at(2 * i + 1, 2 * j)
                factors = expr.load(left, 4 * i), expr.load(right, 4 * j)
                kernel.emit(ptx.multiply(self._core, self._types, *sums, *factors))
