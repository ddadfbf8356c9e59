"""A loop nest computes one stored tensor, with all that it inlines, before any scheduling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from schedules.indices import Analyzer
from topi_ext import expr, sizes
from topi_ext.expr import Index
from topi_ext.sizes import Extent


@dataclass(frozen=True, eq=False)
class Axis:
    var: Var
    extent: Extent

    @staticmethod
    def new(name: str, extent: Extent) -> Axis:
        return Axis(expr.index_var(name), extent)

    @property
    def is_fixed(self) -> bool:
        return sizes.is_fixed(self.extent)

    @property
    def is_single(self) -> bool:
        return sizes.same(self.extent, 1)

    @property
    def typical(self) -> int:
        return sizes.typical(self.extent)


def volume(axes: Iterable[Axis]) -> Extent:
    return math.prod(axis.extent for axis in axes)


def typical_volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.typical for axis in axes)


def sure_volume(axes: Iterable[Axis]) -> int:
    """Return the volume of the fixed axes, since a symbolic one may be 1, as a batch often is."""
    return volume(axis for axis in axes if axis.is_fixed)


def flat_index(axes: Sequence[Axis]) -> Expr:
    return expr.ravel([axis.var for axis in axes], [axis.extent for axis in axes])


def positions(axes: Sequence[Axis], flat: Index) -> dict[Var, Index]:
    """Return where each axis stands at row-major position `flat`."""
    indices = expr.unravel(flat, [axis.extent for axis in axes])
    return {axis.var: position for axis, position in zip(axes, indices, strict=True)}


def analyzer_over(axes: Iterable[Axis]) -> Analyzer:
    analyzer = Analyzer()
    for axis in axes:
        analyzer.assume(axis.var, axis.extent)
    return analyzer


@dataclass(frozen=True, eq=False)
class Reduction:
    """A reduction folds `sources` over `axes`. Several sources make a tuple one, like argmax."""

    axes: tuple[Axis, ...]
    sources: tuple[Expr, ...]
    identities: tuple[Expr, ...]
    results: tuple[Var, ...]
    """These stand for the running values in `updates`, and the final ones in the nest's value."""
    operands: tuple[Var, ...]
    updates: tuple[Expr, ...]
    is_ordered: bool = False
    limits: tuple[Expr, ...] = ()
    """Each ragged axis has a test `var < length` here, and its extent only stands for that."""

    def combine(self, running: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
        values = dict(zip(self.results, running, strict=True))
        if self.is_sum:  # left bare, so that a product fuses with it
            return [expr.substitute(self.updates[0], values | {self.operands[0]: new[0]})]
        updates = list(self.updates)
        for operand, term in zip(self.operands, new, strict=True):
            updates = [tirx.Let(operand, term, update) for update in updates]
        return [expr.substitute(update, values) for update in updates]

    @property
    def is_sum(self) -> bool:
        return len(self.updates) == 1 and is_plain_addition(self.updates[0])

    @property
    def factors(self) -> tuple[Expr, Expr] | None:
        """Return the two factors, if this is a contraction: a sum of products."""
        if self.is_sum and type(self.sources[0]) is tirx.Mul:
            return self.sources[0].a, self.sources[0].b
        return None


def is_plain_addition(update: Expr) -> bool:
    return type(update) is tirx.Add and all(type(x) is Var for x in expr.children(update))


@dataclass(frozen=True, eq=False)
class Nest:
    """A nest sets `buffer[offset] = value` at every point of `axes`, which run in memory order."""

    axes: tuple[Axis, ...]
    buffer: Var
    offset: Expr
    value: Expr
    reduction: Reduction | None = None
    aliases: frozenset[Var] = frozenset()
    """A caller may pass the memory of any of these inputs as `buffer` too."""

    @property
    def reduce_axes(self) -> tuple[Axis, ...]:
        return self.reduction.axes if self.reduction else ()

    @property
    def is_ordered(self) -> bool:
        """Return whether the reduction may be neither reordered nor split."""
        return bool(self.reduction and (self.reduction.is_ordered or self.limits))

    @property
    def is_in_place(self) -> bool:
        """Return whether an element may overwrite its input, and so must be computed only once."""
        return bool(self.aliases) and any(x.source in self.aliases for x in expr.loads(self.value))

    @property
    def limits(self) -> tuple[Expr, ...]:
        return self.reduction.limits if self.reduction else ()

    def length(self, axis: Axis, where: Mapping[Var, Index]) -> Index:
        """Return how many steps a reduction's axis takes for the element at `where`."""
        lengths = (tirx.max(x.b, 0) for x in self.limits if x.a.same_as(axis.var))
        return next((expr.substitute(x, where) for x in lengths), axis.extent)

    @property
    def sources(self) -> tuple[Expr, ...]:
        return self.reduction.sources if self.reduction else ()

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.sources, *self.limits, self.value)

    @property
    def is_fixed(self) -> bool:
        """Return whether the nest is the same for all sizes."""
        axes = (*self.axes, *self.reduce_axes)
        return all(axis.is_fixed for axis in axes) and not sizes.variables(*self.expressions)

    @property
    def operations(self) -> Extent:
        """Return how much arithmetic is done on data. A call such as `exp` counts as one."""
        per_step = _arithmetic(*self.sources) + bool(self.reduction)
        return volume(self.axes) * (per_step * volume(self.reduce_axes) + _arithmetic(self.value))

    def main_load(self) -> Expr | None:
        """Return the load that moves the most memory."""

        def moved(access: Expr) -> tuple[int, int]:
            used, size = expr.variables(access), expr.typical_size(access.source)
            steps = typical_volume(x for x in (*self.axes, *self.reduce_axes) if x.var in used)
            return min(size, steps), size

        return max(expr.loads(*(self.sources or (self.value,))), key=moved, default=None)

    def map(self, change: Callable[[Expr], Expr]) -> Nest:
        reduction = self.reduction and replace(
            self.reduction,
            sources=tuple(map(change, self.sources)),
            limits=tuple(map(change, self.limits)),
        )
        return replace(self, value=change(self.value), reduction=reduction)

    def substitute(self, values: Mapping[Var, Index]) -> Nest:
        """Replace variables, dropping the axes that they belonged to."""
        nest = self.map(lambda root: expr.substitute(root, values))
        return replace(nest, offset=expr.substitute(self.offset, values)).with_axes(
            [axis for axis in self.axes if axis.var not in values],
            [axis for axis in self.reduce_axes if axis.var not in values],
        )

    def with_axes(self, axes: Sequence[Axis], reduce_axes: Sequence[Axis]) -> Nest:
        reduction = self.reduction and replace(self.reduction, axes=tuple(reduce_axes))
        return replace(self, axes=tuple(axes), reduction=reduction)

    def replace_axis(self, old: Axis, new: Sequence[Axis], position: Index) -> Nest:
        """Put the `new` axes in the place of `old`, whose variable becomes `position`."""

        def swap(axes: Sequence[Axis]) -> list[Axis]:
            return [each for axis in axes for each in (new if axis is old else (axis,))]

        nest = self.substitute({old.var: position})
        return nest.with_axes(swap(self.axes), swap(self.reduce_axes))

    def simplified(self) -> Nest:
        analyzer = analyzer_over((*self.axes, *self.reduce_axes))
        nest = self.map(lambda root: expr.simplify(root, analyzer))
        return replace(nest, offset=analyzer.simplify(self.offset))


def _arithmetic(*roots: Expr) -> int:
    count = 0
    for root in roots:
        if type(root) is not ir.TensorLoad and not expr.is_positional(root):
            is_work = isinstance(root, (*expr.ARITHMETIC, ir.Call)) and not expr.branches(root)
            count += is_work + _arithmetic(*expr.children(root))
    return count


def split_at_divisions(nest: Nest) -> Nest:
    """Split each axis that is divided by a factor of its extent, which makes offsets linear.

    This is what turns a grouped convolution, or a matmul behind a reshape, into plain strides.
    """
    while found := _next_split(nest):
        axis, factor = found
        name = axis.var.name
        parts = (Axis.new(name, sizes.exact_quotient(axis.extent, factor)), Axis.new(name, factor))
        nest = nest.replace_axis(axis, parts, flat_index(parts)).simplified()
    return nest


def _next_split(nest: Nest) -> tuple[Axis, Extent] | None:
    axes = {axis.var: axis for axis in (*nest.axes, *nest.reduce_axes)}
    for node in expr.walk(*nest.expressions):
        if isinstance(node, expr.DIVISIONS) and (divisor := sizes.from_tir(node.b)) is not None:
            for var, step in expr.linear(node.a).strides.items():
                if var not in axes or not sizes.is_divisor(step):
                    continue
                factor = sizes.exact_quotient(divisor, step)
                if factor is None or sizes.same(factor, 1) or not sizes.is_divisor(factor):
                    continue
                rest = sizes.exact_quotient(axes[var].extent, factor)
                if rest is not None and not sizes.same(rest, 1):
                    return axes[var], factor
    return None


def contiguous_runs(axes: Sequence[Axis], *roots: Expr) -> list[list[Axis]]:
    """Group neighbouring axes that every load in `roots` steps through as if they were one."""
    offsets: list[expr.Linear] = []
    irregular: set[Var] = set()

    def note(node: Expr) -> Expr | None:
        if type(node) is Var:
            irregular.add(node)
        elif type(node) is ir.TensorLoad:
            offsets.append(expr.linear(node.indices[0]))
            irregular.update(expr.variables(*offsets[-1].others))
            return node
        return None

    for root in roots:
        expr.rewrite(root, note)
    runs = [list(axes[:1])] if axes else []
    for outer, inner in itertools.pairwise(axes):
        if irregular.isdisjoint((outer.var, inner.var)) and all(
            sizes.same(x.strides.get(outer.var, 0), x.strides.get(inner.var, 0) * inner.extent)
            for x in offsets
        ):
            runs[-1].append(inner)
        else:
            runs.append([inner])
    return runs


def along(run: Sequence[Axis], flat: Index) -> dict[Var, Index]:
    """Return position `flat` of a contiguous run without dividing: the last axis takes it all."""
    return {axis.var: 0 for axis in run[:-1]} | {run[-1].var: flat}


def merge_contiguous(nest: Nest) -> Nest:
    """Merge axes that memory doesn't tell apart, for longer vectors and fewer tails."""
    roots = (*nest.expressions, expr.load(nest.buffer, nest.offset))
    values: dict[Var, Index] = {}

    def merged(axes: Sequence[Axis]) -> list[Axis]:
        result = []
        for run in contiguous_runs(axes, *roots):
            result.append(Axis.new(run[-1].var.name, volume(run)))
            values.update(along(run, result[-1].var))
        return result

    axes, reduce_axes = merged(nest.axes), merged(_in_memory_order(nest))
    return nest.substitute(values).with_axes(axes, reduce_axes).simplified()


def by_stride(axes: Sequence[Axis], access: Expr | None) -> list[Axis]:
    """Return `axes` in the order that walks `access` through memory most directly."""
    if access is None:
        return list(axes)
    return sorted(axes, key=lambda axis: -abs(expr.stride(access, axis.var) or math.inf))


def _in_memory_order(nest: Nest) -> list[Axis]:
    return by_stride(nest.reduce_axes, None if nest.is_ordered else nest.main_load())


def contractions_last(nests: Sequence[Nest]) -> list[Nest]:
    """Return the nests with the first contraction and its dependents last, as one run."""
    late: dict[Var, Nest] = {}
    for nest in nests:
        is_first = not late and nest.reduction and nest.reduction.factors
        if is_first or any(x.source in late for x in expr.loads(*nest.expressions)):
            late[nest.buffer] = nest
    return [*(nest for nest in nests if nest.buffer not in late), *late.values()]
