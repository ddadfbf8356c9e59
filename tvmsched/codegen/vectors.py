"""This pass keeps the vector loops that a GPU can run as vectors, and unrolls the others."""

from __future__ import annotations

import tvm_ffi
from tvm import ir, sym, tirx
from tvm.tirx import Expr, ForKind, Stmt

from schedules.loops import with_kind
from topi_ext import expr

# CUDA copies any of these vectors with one instruction.
_COPIED = {
    **dict.fromkeys(("float32", "int32", "uint32"), (2, 4)),
    **dict.fromkeys(("float16", "uint16"), (2, 4, 8)),
    **dict.fromkeys(("int8", "uint8"), (4, 8, 16)),
    "float64": (2,),
}


def legal(body: Stmt, kind: str) -> Stmt:
    """Return a function's body with no parallel loop, and only such vector loops as suit `kind`."""
    analyzer = sym.Analyzer()

    def visit(loop: tirx.For) -> Stmt:
        if loop.kind == ForKind.PARALLEL:
            return with_kind(loop, ForKind.SERIAL)
        if loop.kind != ForKind.VECTORIZED or _fits(loop, kind, analyzer):
            return loop
        return with_kind(loop, ForKind.UNROLLED)

    return tvm_ffi.structural_map(body, (tirx.For, visit))


def _fits(loop: tirx.For, kind: str, analyzer: sym.Analyzer) -> bool:
    """Vector types serve copies and plain float arithmetic. CUDA needs them to be aligned."""
    store, lanes = loop.body, int(loop.extent)
    if not isinstance(store, tirx.BufferStore):
        return False

    def is_vector(offset: Expr) -> bool:
        if expr.linear(offset).stride(loop.loop_var) != 1:
            return False
        start = analyzer.modular_set(expr.substitute(offset, {loop.loop_var: loop.min}))
        return kind != "cuda" or start.coeff % lanes == start.base % lanes == 0

    def is_plain(node: Expr) -> bool:
        if type(node) is ir.TensorLoad:
            return expr.stride(node, loop.loop_var) == 0 or is_vector(node.indices[0])
        kinds = tirx.Add | tirx.Sub | tirx.Mul | tirx.FloatImm
        return isinstance(node, kinds) and all(map(is_plain, expr.children(node)))

    dtype, value = expr.dtype_of(store.value), store.value
    is_copy = kind == "cuda" and type(value) is ir.TensorLoad and is_vector(value.indices[0])
    is_known = lanes in _COPIED.get(dtype, ()) and (is_copy or dtype == "float32")
    is_known |= kind == "opencl" and dtype == "float32" and lanes in (8, 16)
    return is_known and is_plain(value) and is_vector(store.indices[0])
