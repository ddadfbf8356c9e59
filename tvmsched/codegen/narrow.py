"""This module does a kernel's index arithmetic in 32 bits, the width of a GPU's integer units.

TVM's NarrowDataType would also fold float arithmetic as it went, and turn `NaN * 0` into 0.
"""

from __future__ import annotations

from collections import Counter

import tvm_ffi
from tvm import ir, sym, tirx
from tvm.tirx import Expr, Stmt, Var

from schedules import limits
from schedules.loops import find, map_expressions
from topi_ext import expr


def narrow(kernel: Stmt) -> Stmt:
    """Only offsets and comparisons change, and only those whose every part is shown to fit."""
    ranges = [(x.node.var, x.node.dom) for x in find(kernel, tirx.AttrStmt) if limits.is_launch(x)]
    for loop in find(kernel, tirx.For):
        ranges.append((loop.loop_var, ir.Range.from_min_extent(loop.min, loop.extent)))
    analyzer = sym.Analyzer()
    # Unrolling repeats a loop, and its copies share a variable but perhaps not a length.
    counts = Counter(var for var, _ in ranges)
    for var, span in ranges:
        if counts[var] == 1:
            analyzer.bind(var, span)

    def fits(node: Expr) -> bool:
        if not isinstance(node, (*expr.ARITHMETIC, Var, tirx.IntImm)):
            return False
        bound = analyzer.const_int_bound(node) if expr.dtype_of(node) == expr.INDEX else None
        is_small = bound is not None and max(-bound.min_value, bound.max_value) < 1 << 30
        return is_small and all(map(fits, expr.children(node)))

    def short(node: Expr) -> Expr:
        parts = expr.children(node)
        return expr.rebuild(node, list(map(short, parts))) if parts else node.astype("int32")

    def rule(node: Expr) -> Expr | None:
        parts = expr.children(node)
        if isinstance(node, (ir.TensorLoad, *expr.COMPARISONS)) and all(map(fits, parts)):
            return expr.rebuild(node, list(map(short, parts)))
        return None

    def store(node: tirx.BufferStore) -> Stmt:
        indices = [short(each) if fits(each) else each for each in node.indices]
        return tirx.BufferStore(node.buffer, node.value, indices)

    kernel = map_expressions(kernel, lambda root: expr.rewrite(root, rule))
    return tvm_ffi.structural_map(kernel, (tirx.BufferStore, store))
