"""This module does a kernel's index arithmetic in 32 bits, the width of a GPU's integer units.

TVM's NarrowDataType would also fold float arithmetic as it went, and turn `NaN * 0` into 0.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import tvm_ffi
from tvm import ir, sym, tirx
from tvm.tirx import Expr, Stmt, Var

from schedules import limits
from schedules.loops import Phase, find, map_expressions
from topi_ext import expr, sizes
from topi_ext.sizes import Extent

_LIMIT = (1 << 31) - 1


def _is_arithmetic(node: Expr) -> bool:
    is_known = isinstance(node, (*expr.ARITHMETIC, Var, tirx.IntImm))
    is_index = is_known and expr.dtype_of(node) == expr.INDEX
    return is_index and all(map(_is_arithmetic, expr.children(node)))


def _map_indices(kernel: Stmt, fits: Callable[[Expr], bool], short: Callable[[Expr], Expr]) -> Stmt:
    """Shorten the offsets, comparisons and named indices that fit."""

    def index(node: Expr) -> Expr:
        if (parts := expr.branches(node)) and all(map(fits, parts[1:])):
            return tirx.Select(formula(parts[0]), *map(short, parts[1:]))
        return short(node) if fits(node) else formula(node)

    def rule(node: Expr) -> Expr | None:
        parts = expr.children(node)
        if type(node) is ir.TensorLoad:
            return expr.rebuild(node, list(map(index, parts)))
        if isinstance(node, expr.COMPARISONS) and all(map(fits, parts)):
            return expr.rebuild(node, list(map(short, parts)))
        return None

    def formula(root: Expr) -> Expr:
        return expr.rewrite(root, rule)

    def bind(x: tirx.Bind) -> Stmt:
        return tirx.Bind(x.var, short(x.value).astype(expr.INDEX)) if fits(x.value) else x

    rules = [
        (
            tirx.BufferStore,
            lambda x: tirx.BufferStore(x.buffer, x.value, list(map(index, x.indices))),
        ),
        (tirx.Evaluate, lambda x: tirx.Evaluate(formula(x.value))),
        (tirx.Bind, bind),
    ]
    return tvm_ffi.structural_map(map_expressions(kernel, formula), rules)


def narrow(kernel: Stmt, is_small: bool = False) -> Stmt:
    """Change only what is shown to fit, unless `fits` has said that the whole kernel `is_small`."""
    ranges = [(x.node.var, x.node.dom) for x in find(kernel, tirx.AttrStmt) if limits.is_launch(x)]
    for loop in find(kernel, tirx.For):
        ranges.append((loop.loop_var, ir.Range.from_min_extent(loop.min, loop.extent)))
    analyzer = sym.Analyzer()
    # Unrolling repeats a loop, and its copies share a variable but perhaps not a length.
    ranges += [(x.var, x.value) for x in find(kernel, tirx.Bind) if _is_arithmetic(x.value)]
    counts = Counter(var for var, _ in ranges)
    for var, span in ranges:
        if counts[var] == 1:
            analyzer.bind(var, span)

    def is_bounded(node: Expr) -> bool:
        bound = analyzer.const_int_bound(node)
        is_within = max(-bound.min_value, bound.max_value) < 1 << 30
        return is_within and all(map(is_bounded, expr.children(node)))

    def short(node: Expr) -> Expr:
        parts = expr.children(node)
        return expr.rebuild(node, list(map(short, parts))) if parts else node.astype("int32")

    return _map_indices(kernel, lambda x: _is_arithmetic(x) and (is_small or is_bounded(x)), short)


def fits(phase: Phase) -> bool:
    """Return whether every part of a kernel's index arithmetic fits. That may leave one guard."""
    values: dict[Var, Expr] = {x.var: x.value for x in find(phase.body, tirx.Bind)}
    values |= {x.loop_var: x.min + x.extent for x in find(phase.body, tirx.For)}
    for scope in filter(limits.is_launch, find(phase.body, tirx.AttrStmt)):
        is_block = scope.node.thread_tag == "blockIdx.x"
        values[scope.node.var] = expr.index(phase.tasks) if is_block else scope.value
    known: dict[Var, Extent | None] = {}
    # The largest coefficient of each term in any bound gives one bound for them all.
    largest: dict[tuple[int, ...], int] = {}
    unknown = []

    def magnitude(node: Expr) -> Extent | None:
        if (size := sizes.from_tir(node)) is not None:
            found = abs(size)
        elif type(node) is Var:
            if node not in known:
                known[node] = magnitude(values[node]) if node in values else None
            return known[node]
        elif isinstance(node, expr.ARITHMETIC):
            a, b = magnitude(node.a), magnitude(node.b)
            found = None if a is None or b is None else _largest(node, a, b)
        else:
            return None
        for term, scale in sizes.terms(0 if found is None else found).items():
            if scale > largest.get(term, 0):
                largest[term] = scale
        return found

    def note(node: Expr) -> Expr:
        unknown.extend([node] if magnitude(node) is None else [])
        return node

    _map_indices(phase.body, _is_arithmetic, note)
    if unknown or not all(sizes.at_least(sizes.Size({term: 1}), 0) for term in largest if term):
        return False
    return bool(sizes.Size(largest) < _LIMIT)


def _largest(node: Expr, a: Extent, b: Extent) -> Extent:
    """Bound the magnitude of an operation's result, given those of its operands."""
    divisor = sizes.from_tir(node.b)
    if isinstance(node, tirx.FloorDiv | tirx.Div):
        return a // divisor + 1 if divisor is not None and sizes.at_least(divisor, 1) else a
    if isinstance(node, tirx.FloorMod | tirx.Mod):
        return b
    if type(node) is tirx.Mul:
        return a * b
    return a + b if isinstance(node, tirx.Add | tirx.Sub) else sizes.maximum(a, b)
