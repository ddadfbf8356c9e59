"""Peeling gives a loop's last steps their own code, which removes the tests of uneven splits."""

from __future__ import annotations

import bisect
from functools import partial

import tvm_ffi
from tvm import ir, sym, tirx
from tvm.tirx import Expr, Stmt, Var

from schedules.loops import has_barrier, map_expressions
from topi_ext import expr

_MOST_PIECES = 16


def peel(body: Stmt) -> Stmt:
    return _peel(body, {})


def _decided(body: Stmt, ranges: dict[Var, range]) -> tuple[Stmt, set[Var]]:
    """Return `body` less the tests that `ranges` settle, and the variables of the other tests."""
    undecided: set[Var] = set()
    analyzer = sym.Analyzer()

    def bind(var: Var, start: Expr, extent: Expr) -> None:
        analyzer.bind(var, ir.Range.from_min_extent(start, extent), allow_override=True)

    def tidy(value: Expr) -> Expr:
        return analyzer.simplify(value) if expr.is_positional(value) else value

    def visit(node: Stmt) -> Stmt:
        if isinstance(node, tirx.SeqStmt):
            return tirx.stmt_seq(*(x for each in node.seq for x in tirx.stmt_list(visit(each))))
        if isinstance(node, tirx.AttrStmt):
            if isinstance(node.node, tirx.IterVar):
                bind(node.node.var, node.node.dom.min, node.node.dom.extent)
            return tirx.AttrStmt(node.node, node.attr_key, node.value, visit(node.body))
        if isinstance(node, tirx.For):
            extent = tidy(node.extent)
            if (count := expr.constant(extent)) is not None and count <= 0:
                return tirx.Evaluate(0)
            bind(node.loop_var, node.min, extent)
            return tirx.For(
                node.loop_var, node.min, extent, node.kind, visit(node.body), step=node.step
            )
        if not isinstance(node, tirx.IfThenElse):
            return node
        condition, other = tidy(node.condition), node.else_case
        if expr.constant(condition) is None:
            undecided.update(expr.variables(condition))
            return tirx.IfThenElse(
                condition, visit(node.then_case), None if other is None else visit(other)
            )
        chosen = node.then_case if condition.value else other
        return tirx.Evaluate(0) if chosen is None else visit(chosen)

    for var, span in ranges.items():
        bind(var, expr.index(span.start), expr.index(len(span)))
    return visit(body), undecided


def _peel(node: Stmt, ranges: dict[Var, range]) -> Stmt:
    if isinstance(node, tirx.SeqStmt):
        return tirx.stmt_seq(*(x for each in node.seq for x in tirx.stmt_list(_peel(each, ranges))))
    if isinstance(node, tirx.AttrStmt):
        return tirx.AttrStmt(node.node, node.attr_key, node.value, _peel(node.body, ranges))
    if isinstance(node, tirx.IfThenElse):
        other = None if node.else_case is None else _peel(node.else_case, ranges)
        return tirx.IfThenElse(node.condition, _peel(node.then_case, ranges), other)
    if not isinstance(node, tirx.For):
        return node
    var, count = node.loop_var, expr.constant(node.extent)
    is_ours = (
        expr.dtype_of(var) == expr.INDEX and expr.constant(node.min) == 0 and node.step is None
    )
    pieces = _pieces(node, count, ranges) if count and is_ours else None
    if pieces is None:  # this may be one of several copies, and each needs its own variable
        new = Var(var.name, var.ty)
        body = tvm_ffi.structural_map(node.body, (Var, lambda x: new if x.same_as(var) else x))
        return tirx.For(new, node.min, node.extent, node.kind, _peel(body, ranges), step=node.step)
    statements = []
    for span in pieces:
        new = expr.index_var(var.name)
        inner = ranges | {new: range(len(span))}
        position = expr.index(span.start) + (new if len(span) > 1 else 0)
        body = map_expressions(node.body, partial(expr.substitute, values={var: position}))
        body = _peel(_decided(body, inner)[0], inner)
        loop = tirx.For(new, expr.index(0), expr.index(len(span)), node.kind, body)
        statements += tirx.stmt_list(loop if len(span) > 1 else body)
    return (
        tirx.stmt_seq(*(x for x in statements if not _is_empty(x)))
        if not all(map(_is_empty, statements))
        else tirx.Evaluate(0)
    )


def _is_empty(node: Stmt) -> bool:
    if isinstance(node, tirx.For):
        return _is_empty(node.body)
    return isinstance(node, tirx.Evaluate) and expr.constant(node.value) is not None


def _pieces(loop: tirx.For, count: int, ranges: dict[Var, range]) -> list[range] | None:
    """Return the longest runs in which no test depends on the loop, and single steps between."""

    def depends(start: int, stop: int) -> bool:
        return loop.loop_var in _decided(loop.body, ranges | {loop.loop_var: range(start, stop)})[1]

    pieces: list[range] = []
    # Many copies of a barrier overwhelm OpenCL compilers.
    start, most = 0, 2 if has_barrier(loop) else _MOST_PIECES
    while start < count:
        if len(pieces) == most:
            return [range(count)]
        stops = range(start + 2, count + 1)
        more = bisect.bisect_left(stops, True, key=partial(depends, start))
        pieces.append(range(start, start + 1 + more))
        start += 1 + more
    return pieces
