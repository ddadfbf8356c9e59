"""The CPU evaluates float operations in vector form, and rounds them as they are written."""

from __future__ import annotations

from tvm import ir, tirx
from tvm.tirx import Expr

from schedules import ieee
from schedules.nest import Nest
from topi_ext import expr, math

# TVM would call libm on each lane for these.
_POLYNOMIALS = {
    "tirx.exp": math.exp,
    "tirx.erf": math.erf,
    "tirx.log": math.log,
    "tirx.log2": math.log2,
    "tirx.log10": math.log10,
    "tirx.log1p": math.log1p,
    "tirx.tanh": math.tanh,
    "tirx.sigmoid": math.sigmoid,
}
# TVM lacks some of these, and approximates others in ways that are far out near their ends.
_IN_LIBM = "acos acosh asin asinh atan atan2 atanh cosh erf fmod hypot log1p sinh tan tanh"
_FROM_LIBM = {f"tirx.{name}": name for name in _IN_LIBM.split()}
_NOT_MATHS = frozenset(
    (
        "prim.if_then_else",
        "tirx.address_of",
        "tirx.reinterpret",
        "tirx.fabs",
        "tirx.isnan",
        "tirx.call_extern",
        "tirx.call_pure_extern",
        "tirx.call_llvm_pure_intrin",
    )
)


def lower_maths(nest: Nest) -> Nest:
    return ieee.exact_nest(nest, _native)


def _native(node: Expr) -> Expr | None:
    kind = type(node)
    if expr.dtype_of(node) == "bfloat16":  # it is yet to be widened
        return None
    if kind is tirx.Max or kind is tirx.Min:
        return math.native_extremum(kind, node.a, node.b)
    if kind is tirx.Mul and expr.dtype_of(node) != "float16":
        return fenced(node)
    return _function(node) if kind is ir.Call else None


def functions(root: Expr) -> Expr:
    """Return `root` with each call of a maths function in its better form."""
    return function(expr.rebuild(root, list(map(functions, expr.children(root)))))


def function(node: Expr) -> Expr:
    """Do as `functions` does, but leave the node's operands as they are."""
    better = _function(node) if type(node) is ir.Call else None
    return node if better is None else better


def _function(call: ir.Call) -> Expr | None:
    """Return a better form for a call of a maths function, if there is one."""
    is_maths = call.op.name not in _NOT_MATHS and call.args and expr.is_float(call.args[-1])
    dtype = expr.dtype_of(call)
    return _call(call.op, list(call.args), dtype) if is_maths and dtype != "bfloat16" else None


def fenced(product: Expr) -> Expr:
    """Hide from LLVM how a float was made, so that it can't fuse a product with the next addition.

    Fused, `x * y - max(x * y)` is not 0 at the maximum, and an operator's result would depend on
    which others share its kernel.
    """
    return tirx.call_llvm_pure_intrin(expr.dtype_of(product), "llvm.arithmetic.fence", product)


def is_fenced(value: Expr) -> bool:
    is_intrinsic = expr.is_call(value, "tirx.call_llvm_pure_intrin")
    return is_intrinsic and expr.spelling(value) == expr.spelling(fenced(value.args[-1]))


def hidden(index: Expr) -> Expr:
    """Return the same index in a form of which LLVM knows nothing."""
    return tirx.reinterpret(expr.INDEX, fenced(tirx.reinterpret("float64", index)))


def _call(op: ir.Op, args: list[Expr], dtype: str) -> Expr:
    if dtype == "float16":  # libm has no half-float functions
        return _call(op, [arg.astype("float32") for arg in args], "float32").astype(dtype)
    if dtype == "float32" and op.name == "tirx.exp" and _is_never_positive(args[0]):
        return math.normal_exp(args[0])
    if dtype == "float32" and op.name in _POLYNOMIALS:
        return _POLYNOMIALS[op.name](*args)
    if op.name in _FROM_LIBM:
        suffix = "f" if dtype == "float32" else ""
        return tirx.call_pure_extern(dtype, _FROM_LIBM[op.name] + suffix, *args)
    if op.name == "tirx.pow" and (power := math.small_power(args[0], args[1], fenced)) is not None:
        return power
    return ir.Call(op, args, ret_ty=dtype)


def _is_never_positive(x: Expr) -> bool:
    return type(x) is tirx.Min and type(x.a) is tirx.FloatImm and x.a.value <= 0
