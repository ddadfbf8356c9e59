"""This schedule computes attention in one kernel, and never stores its scores.

A block takes some queries through the keys a tile at a time. It keeps each query's largest score so
far, and rescales its sums when that rises: an online softmax. Heads that share their keys read the
same memory. Tiles that a causal mask hides wholly are skipped.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from schedules import ieee, knobs
from schedules.gpu import arithmetic, contraction, ptx, rows, tiles
from schedules.gpu.arithmetic import Arithmetic
from schedules.gpu.combine import combine
from schedules.gpu.intrinsics import rounded
from schedules.gpu.kernel import Kernel
from schedules.gpu.sums import Shape, Sums
from schedules.gpu.tiles import Factor, Tile, tile_size
from schedules.gpu.vectors import Vector, widest
from schedules.hardware import Gpu
from schedules.loops import Phase
from schedules.nest import Axis, Nest, typical_volume, volume
from topi_ext import expr, sizes
from topi_ext.expr import Index, ceil_div

_LARGEST_HEAD = 256
_LOWEST = tirx.const(-math.inf, "float32")


@dataclass(frozen=True, eq=False)
class Attention:
    group: Axis
    queries: Factor
    keys: Factor
    values: Factor
    score: Expr
    """This is what goes into the softmax, as a formula of `product`."""
    product: Var
    output: Nest
    hides_nan: bool
    """A row whose softmax is NaN counts as zeros, as exporters write for a query that is blind."""
    arithmetic: Arithmetic


def _plain(root: Expr) -> Expr:
    """Return a formula with its shared values written out, so that its form can be matched."""

    def rule(node: Expr) -> Expr | None:
        if type(node) is not tirx.Let:
            return None
        return expr.substitute(_plain(node.body), {node.var: _plain(node.value)})

    return expr.rewrite(root, rule)


def _bare(node: Expr) -> Expr:
    """Return a value without the roundings of a float16 model, which only lose digits."""
    while type(node) is tirx.Cast and expr.is_float(node) and expr.is_float(node.value):
        node = node.value
    return node


def _same(a: Expr, b: Expr) -> bool:
    return expr.spelling(_bare(a)) == expr.spelling(_bare(b))


def _is(node: Expr, number: float) -> bool:
    return type(node) is tirx.FloatImm and node.value == number


def _softmax(peak: Nest, total: Nest, weight: Expr, key: Var, numbers: dict[Var, Var]) -> bool:
    """Return whether `weight` is the softmax that `topi_ext.nn` writes, of what `peak` reduces."""
    assert peak.reduction is not None
    assert total.reduction is not None
    score, power = (
        _plain(expr.substitute(x.sources[0], {x.reduce_axes[0].var: key})) for x in (peak, total)
    )
    update, (a,), (b,) = peak.reduction.updates[0], peak.reduction.results, peak.reduction.operands
    is_peak = _same(update, tirx.Select(a > b, a, b)) and _is(
        peak.reduction.identities[0], -math.inf
    )
    zero, inverse = tirx.const(0, expr.dtype_of(score)), _bare(_plain(total.value))
    due = tirx.exp(tirx.Min(zero, tirx.Sub(score, numbers[peak.buffer])))
    return bool(
        is_peak
        and _same(peak.value, a)
        and total.reduction.is_sum
        and _same(power, due)
        and type(inverse) is tirx.Div
        and _is(inverse.a, 1)
        and _same(inverse.b, total.reduction.results[0])
        and _same(weight, tirx.Mul(due, numbers[total.buffer]))
    )


def match(
    nests: Sequence[Nest], gpu: Gpu, needed_later: Collection[Var], precision: str | None
) -> Attention | None:
    """Return nests as attention: a contraction, a softmax along its columns, and a contraction."""
    first, *_, last = nests
    written = {x.buffer for x in nests[:-1]}
    weights = next((x for x in expr.loads(*last.sources) if x.source in written), None)
    is_private = written.isdisjoint(needed_later) and not last.aliases
    if weights is None or not is_private or len(first.axes) < 2 or any(x.is_ordered for x in nests):
        return None
    order = sorted(last.axes, key=lambda axis: -(expr.stride(weights, axis.var) or 0))
    nests = [*nests[:-1], last.with_axes(order, last.reduce_axes)]
    found = rows.inlined(nests, first.axes[:-1], {first.buffer})
    steps = [x for x in found.nests if x.reduction] if found else []
    if not found or [(bool(x.axes), len(x.reduce_axes)) for x in steps[1:]] != [
        (0, 1),
        (0, 1),
        (1, 1),
    ]:
        return None
    first, peak, total, last = steps
    (key,), row = first.axes, found.row
    pairs = [x.reduction.factors for x in (first, last) if x.reduction and x.reduction.factors]
    is_whole = all(sizes.same(x.reduce_axes[0].extent, key.extent) for x in steps[1:])
    if len(pairs) < 2 or not is_whole or len(found.numbers) > 2:
        return None
    q, k = sorted(pairs[0], key=lambda x: key.var in expr.variables(x))
    p, v = (
        expr.substitute(x, {last.reduce_axes[0].var: key.var})
        for x in sorted(pairs[1], key=lambda x: row.var not in expr.variables(x))
    )
    weight, own = _bare(_plain(p)), {first.buffer, *found.numbers.values()}
    parts = expr.branches(weight)
    hides_nan = bool(parts and _is(parts[1], 0) and _tests_nan(parts[0], parts[2]))
    weight = parts[2] if parts and hides_nan else weight
    score = expr.substitute(peak.sources[0], {peak.reduce_axes[0].var: key.var})
    reads = [x for x in expr.loads(score) if x.source.same_as(first.buffer)]
    others = {*expr.variables(v, last.value), *(x.source for x in expr.loads(v, last.value))}
    # The weights take the type of the values.
    how, second = (arithmetic.choose(*x, gpu, precision) for x in ((q, k), (v, v)))
    if (
        key.var in expr.variables(q)
        or row.var in expr.variables(k, v)
        or not own.isdisjoint(others)
        or not all(x.indices[0].same_as(key.var) for x in reads)
        or not _softmax(peak, total, weight, key.var, found.numbers)
        or how != second
        or how.total != "float32"
    ):
        return None

    def computed(node: Expr) -> Expr | None:
        is_read = type(node) is ir.TensorLoad and node.source.same_as(first.buffer)
        return expr.substitute(first.value, {}) if is_read else None

    def exact(root: Expr) -> Expr:
        return ieee.exact(root, lambda node: rounded(node, gpu.kind))

    assert first.reduction is not None
    sides = (q, [row], first.reduce_axes), (k, [key], first.reduce_axes), (v, last.axes, [key])
    queries, keys, values = (Factor(exact(arithmetic.narrowest(x)), *axes) for x, *axes in sides)
    return Attention(
        found.group,
        *(queries, keys, values),
        exact(expr.rewrite(score, computed)).astype("float32"),
        first.reduction.results[0],
        replace(last, value=exact(last.value)),
        hides_nan,
        how,
    )


def _tests_nan(test: Expr, value: Expr) -> bool:
    """Return whether `test` says that `value` is NaN, in any of the ways that front ends write."""
    forms = tirx.isnan(value), tirx.NE(value, value), tirx.Not(tirx.EQ(value, value))
    return any(_same(test, _plain(x)) for x in (*forms, ieee.exact(forms[0])))


def _keys_seen(score: Expr, key: Var, row: Var) -> Expr | None:
    """Return the key from which on a mask hides all by position. It must rise with the row."""
    parts = expr.branches(score := _bare(_plain(score)))
    if type(score) is tirx.Add:  # a mask that is added
        return next(
            (x for y in (score.a, score.b) if (x := _keys_seen(y, key, row)) is not None), None
        )
    if not parts or not expr.is_positional(parts[0]):
        return None
    test = parts[0]
    if _is(parts[1], -math.inf) and type(test) in _OPPOSITES:
        test = _OPPOSITES[type(test)](test.a, test.b)
    elif not _is(parts[2], -math.inf):
        return None
    for room in expr.never_negative(test):
        form = expr.linear(room)
        if (
            form.stride(key) == -1
            and form.stride(row) == 1
            and sizes.is_fixed(*form.strides.values())
        ):
            return expr.substitute(room, {key: 0}) + 1
    return None


_OPPOSITES = {tirx.LT: tirx.GE, tirx.LE: tirx.GT, tirx.GT: tirx.LE, tirx.GE: tirx.LT}


def schedule(found: Attention, gpu: Gpu, *, exact: bool) -> Phase | None:
    """Return the kernel, or None if a head is too large. If `exact`, no tile is skipped."""
    head, wide = volume(found.queries.k_axes), volume(found.values.axes)
    if not sizes.is_fixed(head, wide) or max(head, wide) > _LARGEST_HEAD:
        return None
    how, (row,) = found.arithmetic, found.queries.axes
    unit = 16 if how.core else 32
    head, wide = ceil_div(head, how.step) * how.step, ceil_div(wide, unit) * unit
    options = {}
    for height, length in ((64, 64), (64, 32), (32, 64), (32, 32), (16, 64), (16, 32), (16, 16)):
        writer = _Writer(found, gpu, height, length, head, wide)
        if writer.fits:
            options[height, length] = writer
    if not options:
        return None
    # Shorter blocks read the keys more often, but there are more of them to fill the GPU.
    groups = typical_volume([found.group])
    tall = (x for x in options if x[0] < 2 * row.typical)
    best = next((x for x in tall if groups * ceil_div(row.typical, x[0]) >= gpu.units), None)
    best = best or min(options, key=lambda x: (x[0], -x[1]))
    return options[knobs.choose("attention", best, options)].phase(exact)


class _Writer:
    def __init__(
        self, found: Attention, gpu: Gpu, height: int, length: int, head: int, wide: int
    ) -> None:
        self._found, self._kernel, how = found, Kernel(gpu), found.arithmetic
        # The lanes that share a row are neighbours in one warp, for both products.
        self._team = 4 if how.core else 8
        tall = 16 if how.core else min(height // 8, 4 if wide <= 128 else 2)
        self._shapes = [Shape(height, n, tall, n if how.core else n // 8) for n in (length, wide)]
        keys, values = (x.along_k or how.needs_k for x in (found.keys, found.values))
        self._forms = [
            (height, head, True),
            (length, head, keys),
            (wide, length, values),
            (height, length, True),
        ]
        self._sizes = [tile_size(*x, how.dtype) for x in self._forms]
        self._threads = how.threads(self._shapes[0])
        trees = 0 if gpu.kind == "cuda" else 2 * 4 * tall * self._threads
        needed = sum(self._sizes) * expr.element_bytes(how.dtype) + trees
        self.fits = self._threads <= gpu.threads and needed <= gpu.shared_bytes

    def phase(self, exact: bool) -> Phase:
        found, kernel, how = self._found, self._kernel, self._found.arithmetic
        (row,), (key,), (first, second) = found.queries.axes, found.keys.axes, self._shapes
        band = Axis.new("band", ceil_div(row.extent, first.rows))
        with kernel.launch(volume((found.group, band)), self._threads) as block:
            where = kernel.positions((found.group, band), block)
            number = where.pop(band.var)
            top, memory = number * first.rows, kernel.shared(sum(self._sizes), how.dtype)
            starts = (sum(self._sizes[:i]) for i in range(4))
            q, k, v, p = (
                Tile(memory, x, *form) for x, form in zip(starts, self._forms, strict=True)
            )
            sums = how.sums(kernel, second, (True, v.along_k))
            peaks = kernel.filled("peak", sums.tall, _LOWEST)
            totals = kernel.filled("total", sums.tall, tirx.const(0, "float32"))
            self._fill(where, (found.queries, q, number, 0))
            length = expr.index(key.extent)
            if not exact and (seen := _keys_seen(found.score, key.var, row.var)) is not None:
                seen = expr.substitute(seen, where | {row.var: top + (first.rows - 1)})
                length = tirx.min(length, tirx.max(seen, 1))
            with kernel.loop("tile", ceil_div(length, first.columns)) as tile:
                kernel.barrier()
                self._fill(where, (found.keys, k, tile, 0), (found.values, v, 0, tile))
                kernel.barrier()
                scores = how.sums(kernel, first, (True, k.along_k))
                scores.add(q, k)
                self._score(scores, where, top, tile * first.columns)
                self._weigh(scores, sums, peaks, totals, p)
                kernel.barrier()
                sums.add(p, v)
            self._normalise(sums, totals)
            axes = [row], found.values.axes
            contraction.store(kernel, sums, found.output, where, axes, (top, expr.index(0)))
        return kernel.writing(found.output.buffer)

    def _fill(self, where: dict[Var, Index], *parts: tuple[Factor, Tile, Index, Index]) -> None:
        kernel, is_async = self._kernel, False
        for factor, tile, number, step in parts:
            fetch = tiles.Fetch(kernel, factor, tile, is_deferred=False)
            fetch.start(where, number, step)
            is_async |= fetch.is_async
        if is_async:
            kernel.emit(ptx.commit_copies())
            kernel.emit(ptx.wait_for_copies(0))

    def _score(self, scores: Sums, where: dict[Var, Index], top: Expr, left: Expr) -> None:
        """Scale and mask the products. Keys past the end get the lowest score."""
        found, kernel = self._found, self._kernel
        (row,), (key,) = found.queries.axes, found.keys.axes
        vector = Vector(kernel, widest([key], scores.width))
        with (
            kernel.unrolled("i", scores.tall) as i,
            kernel.unrolled("group", scores.groups) as group,
            kernel.unrolled("piece", scores.width // vector.width) as piece,
        ):
            column = left + scores.column(group) + piece * vector.width
            cell = scores.at(i, group, piece * vector.width + vector.lane)
            at = where | kernel.positions(
                [row], tirx.min(top + scores.row(i), row.extent - expr.index(1))
            )
            last = tirx.min(column, expr.index(key.extent - 1))
            at |= vector.positions([key], last // vector.width)
            value = vector.read(found.score, at | {found.product: cell}, {})
            is_real = kernel.analyzer.simplify(column < key.extent)
            with vector.lanes() as each:
                own, value = (expr.substitute(x, each) for x in (cell, value))
                kernel.store(scores.buffer, own.indices[0], tirx.Select(is_real, value, _LOWEST))

    def _weigh(self, scores: Sums, sums: Sums, peaks: Var, totals: Var, weights: Tile) -> None:
        """Turn scores into weights that are relative to the largest so far, and rescale to that."""
        kernel, count = self._kernel, scores.groups * scores.width
        highest = kernel.local("highest", scores.tall, "float32")
        with kernel.unrolled("i", scores.tall) as i:
            kernel.store(highest, i, expr.load(peaks, i))
            with kernel.unrolled("j", count) as j:
                kernel.store(highest, i, _larger(expr.load(highest, i), scores.at(i, 0, j)))
        self._across(highest, scores.tall, _larger)
        with kernel.unrolled("i", scores.tall) as i:
            # While all is masked the weights must be 0. A NaN reaches the total by itself.
            peak, total = expr.load(highest, i), expr.load(totals, i)
            base = kernel.keep(tirx.Select(peak > _LOWEST, peak, tirx.const(0, "float32")))
            scale = kernel.keep(tirx.exp(tirx.Sub(expr.load(peaks, i), base)))
            kernel.store(peaks, i, peak)
            kernel.store(totals, i, tirx.Mul(total, scale))
            with kernel.unrolled("j", sums.groups * sums.width) as j:
                kernel.store(
                    sums.buffer, sums.at(i, 0, j).indices[0], tirx.Mul(sums.at(i, 0, j), scale)
                )
            with kernel.unrolled("j", count) as j:
                cell = scores.at(i, 0, j)
                kernel.store(scores.buffer, cell.indices[0], tirx.exp(tirx.Sub(cell, base)))
                kernel.store(totals, i, tirx.Add(total, cell))
            with kernel.unrolled("group", scores.groups) as group:
                target = weights.at(scores.row(i), scores.column(group))
                tiles.put(kernel, target, scores.at(i, group), scores.width)

    def _across(self, cells: Var, count: int, fold: Callable[[Expr, Expr], Expr]) -> None:
        own = [expr.load(cells, i) for i in range(count)]
        found = combine(self._kernel, lambda a, b: list(map(fold, a, b)), own, self._team)
        for i, value in enumerate(found):
            self._kernel.store(cells, i, value)

    def _normalise(self, sums: Sums, totals: Var) -> None:
        kernel, zero = self._kernel, tirx.const(0, "float32")
        self._across(totals, sums.tall, tirx.Add)
        with kernel.unrolled("i", sums.tall) as i:
            total = expr.load(totals, i)
            inverse = kernel.keep(tirx.Div(tirx.const(1, "float32"), total))
            with kernel.unrolled("j", sums.groups * sums.width) as j:
                value = tirx.Mul(cell := sums.at(i, 0, j), inverse)
                value = tirx.Select(total > zero, value, zero) if self._found.hides_nan else value
                kernel.store(sums.buffer, cell.indices[0], value)


def _larger(a: Expr, b: Expr) -> Expr:
    """Return the larger, or `a` if `b` is NaN."""
    return tirx.Select(b > a, b, a)
