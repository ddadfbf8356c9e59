"""This module writes arithmetic and maths functions as a GPU's own compiler has them."""

from __future__ import annotations

from tvm import ir, tirx
from tvm.tirx import Expr

from topi_ext import expr, math

# For these TVM picks CUDA's rough versions, names that OpenCL lacks, or approximations of its own.
_FUNCTIONS = {
    f"tirx.{name}": name
    for name in """
        acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp exp10 exp2 fabs floor fma
        fmod hypot log log10 log1p log2 pow sin sinh sqrt tan tanh trunc
    """.split()
} | {"tirx.round": "rint", "tirx.nearbyint": "rint"}
# C computes these in a wider type, so that they would overflow only when they are stored.
_PROMOTED = {"int8": "int32", "int16": "int32", "uint8": "uint32", "uint16": "uint32"}
_OPERATORS = (*expr.ARITHMETIC, tirx.Select, tirx.LShift, tirx.BitwiseNot)


def functions(root: Expr, kind: str) -> Expr:
    """Return `root` with the device's exact maths functions, and with small integers that wrap."""
    args = [functions(child, kind) for child in expr.children(root)]
    node, dtype = expr.rebuild(root, args), expr.dtype_of(root)
    if dtype in _PROMOTED and isinstance(node, _OPERATORS):
        wide = (x.astype(_PROMOTED[dtype]) if expr.dtype_of(x) == dtype else x for x in args)
        return tirx.Cast(dtype, expr.rebuild(node, list(wide)))
    if type(node) is not ir.Call or not dtype.startswith("float"):
        return node
    one = tirx.const(1, dtype)
    if node.op.name == "tirx.sigmoid":
        exponent = tirx.Mul(args[0], tirx.const(-1, dtype))
        return tirx.Div(one, tirx.Add(one, _call("exp", [exponent], kind)))
    if node.op.name == "tirx.rsqrt":
        return tirx.Div(one, _call("sqrt", args, kind))
    return _call(_FUNCTIONS[node.op.name], args, kind) if node.op.name in _FUNCTIONS else node


def _call(name: str, args: list[Expr], kind: str) -> Expr:
    dtype = expr.dtype_of(args[0])
    if dtype == "float16":
        return _call(name, [arg.astype("float32") for arg in args], kind).astype(dtype)
    return tirx.call_pure_extern(dtype, name + "f" * ((kind, dtype) == ("cuda", "float32")), *args)


def rounded(node: Expr, kind: str) -> Expr | None:
    """Return a product that the compiler won't fuse with the next addition, as on the CPU.

    A square or a cube is such a product too.
    """
    dtype = expr.dtype_of(node)
    if expr.is_call(node, "tirx.pow") and not dtype.endswith("float16"):
        return math.small_power(node.args[0], node.args[1], lambda x: rounded(x, kind))
    if type(node) is not tirx.Mul or dtype.endswith("float16"):
        return None
    if kind == "cuda":
        name = "__fmul_rn" if dtype == "float32" else "__dmul_rn"
        return tirx.call_pure_extern(dtype, name, node.a, node.b)
    return math.shared(node, lambda product: product)  # OpenCL fuses only within a statement
