"""Guards (padding, concatenation) leave inner loops by splitting them or by testing outside."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import tvm_ffi
from tvm import tirx
from tvm.tirx import Expr

from schedules.loops import Loops
from schedules.nest import Axis, Nest
from topi_ext import expr, sizes

_MOST_SEGMENTS = 64
_MOST_VERSIONS = 8


def segments(nest: Nest, axis: Axis) -> list[range]:
    """Cut `axis` where a guard on it starts or stops depending on where the reduction stands."""
    reach = {each.var: each.extent - 1 for each in nest.reduce_axes if each.is_fixed}
    cuts = {0, axis.extent}
    for node in expr.walk(*expr.guards(*nest.expressions)):
        if not isinstance(node, expr.COMPARISONS) or expr.dtype_of(node.a) != expr.INDEX:
            continue
        # The test is `below < 0`, or its negation.
        below = expr.linear(node.a - node.b - int(isinstance(node, tirx.LE | tirx.GT)))
        if not sizes.is_fixed(below.constant, *below.strides.values()):
            continue
        step = below.strides.pop(axis.var, 0)
        if not step or below.others or not below.strides.keys() <= reach.keys():
            continue
        spans = [scale * reach[var] for var, scale in below.strides.items()]
        for extreme in (min, max):
            rest = below.constant + sum(extreme(span, 0) for span in spans)
            cut = expr.ceil_div(-rest, step) if step > 0 else rest // -step + 1
            cuts.add(min(max(cut, 0), axis.extent))
    if len(cuts) > _MOST_SEGMENTS + 1:
        return [range(axis.extent)]
    return list(itertools.starmap(range, itertools.pairwise(sorted(cuts))))


def inside(nest: Nest, axis: Axis) -> tuple[Expr, Nest] | None:
    """Return a test that a tile's windows are clear of the padding along `axis`, or None.

    With it comes a nest for when that holds. A symbolic axis has no `segments` to serve instead.
    """
    reach = {x.var: x.extent - 1 for x in (*nest.axes, *nest.reduce_axes) if x.is_fixed}
    inner = {x.var for x in (*nest.axes, *nest.reduce_axes)} | expr.bound(*nest.expressions)
    tests = []
    for guard in expr.guards(*nest.sources):
        kept = []
        for term in expr.conjuncts(guard):
            (gap,) = expr.never_negative(term) or [expr.index(0)]
            steps = expr.linear(gap)
            own = {var: steps.strides.get(var) for var in inner & expr.variables(gap)}
            is_plain = (
                inner.isdisjoint(expr.variables(*steps.others)) and own.keys() <= reach.keys()
            )
            if axis.var in own and is_plain and all(type(x) is int for x in own.values()):
                least = {var: reach[var] * (steps.strides[var] < 0) for var in own}
                tests.append(expr.substitute(gap, least) >= 0)
            else:
                kept.append(term)
        nest = _replace(nest, guard, expr.conjunction(kept))
    return (expr.conjunction(tests), nest) if tests else None


def decide(loops: Loops, nest: Nest, versions: int = _MOST_VERSIONS) -> Iterator[Nest]:
    """Test the guards that the nest's own loops don't affect, and yield a nest for each outcome."""
    nest = nest.map(lambda root: expr.simplify(root, loops.analyzer, offsets=False))
    inner = {axis.var for axis in (*nest.axes, *nest.reduce_axes)}
    inner |= expr.bound(*nest.expressions)
    inner |= set(nest.reduction.results if nest.reduction else ())
    for guard in expr.guards(*nest.expressions) if versions > 1 else ():
        terms = expr.conjuncts(guard)
        varying = [term for term in terms if inner & expr.variables(term)]
        known = [term for term in terms if not inner & expr.variables(term)]
        if known:
            with loops.when(expr.conjunction(known)):
                yield from decide(
                    loops, _replace(nest, guard, expr.conjunction(varying)), versions // 2
                )
            with loops.otherwise():
                yield from decide(loops, _replace(nest, guard, tirx.const(False)), versions // 2)
            return
    yield nest


def _replace(nest: Nest, old: Expr, new: Expr) -> Nest:
    def rule(node: Expr) -> Expr | None:
        return new if type(node) is type(old) and tvm_ffi.structural_equal(node, old) else None

    return nest.map(lambda root: expr.rewrite(root, rule))
