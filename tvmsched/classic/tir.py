"""This module offers TIR's expressions and statements, which TVM now keeps in `tirx`."""

from __future__ import annotations

import sys
from typing import Any

from tvm import ir, tirx

from tvmsched.classic import ir_builder, names
from tvmsched.errors import ScheduleError
from tvmsched.frontends import operators
from tvmsched.frontends.relay import types


def round(x: Any, span: Any = None) -> Any:
    """Round to the nearest whole number, with halves going away from zero."""
    if "float" not in str((x := tirx.convert(x)).ty):
        return x
    whole = tirx.trunc(x)
    return tirx.Select(tirx.abs(x - whole) >= 0.5, tirx.Select(x < 0, whole - 1, whole + 1), whole)


def decl_buffer(
    shape: Any,
    dtype: Any = None,
    name: str = "buffer",
    data: Any = None,
    strides: Any = None,
    elem_offset: Any = None,
    scope: str = "",
    data_alignment: int = -1,
    offset_factor: int = 0,
    buffer_type: str = "",
    span: Any = None,
) -> Any:
    """Declare a buffer. An argument's array always starts at its first element."""
    if buffer_type or (isinstance(elem_offset, int) and elem_offset):
        raise ScheduleError(f"{name} can't have an offset or broadcast: index it so in te.compute")
    return operators.decl_buffer(shape, dtype or "float32", name, strides=strides)


def _call(dtype: str, op: Any, args: Any, span: Any = None) -> Any:
    name = str(getattr(op, "name", op))
    return tirx.call_intrin(dtype, "tirx." + name.removeprefix("tir.").removeprefix("tirx."), *args)


def call_intrin(dtype: str, func_name: Any, *args: Any, span: Any = None) -> Any:
    return _call(dtype, func_name, args)


_OWN = {
    "Any": types.Any,
    "BufferLoad": names.alias("BufferLoad", tirx.BufferLoad, ir.TensorLoad),
    "Call": names.alias("Call", _call, ir.Call),
    "PrimExpr": names.alias("PrimExpr", tirx.convert, ir.is_prim_expr),
    "SizeVar": tirx.Var,
    "StringImm": ir.StringImm,
    "call_intrin": call_intrin,
    "decl_buffer": decl_buffer,
    "round": round,
}
_MEMBERS = names.public(tirx) | _OWN
vars().update(_MEMBERS)
expr, op, stmt, generic = (
    names.namespace(f"tir.{name}", **_MEMBERS) for name in ("expr", "op", "stmt", "generic")
)
vars(generic).update(cast=lambda src, dtype, span=None: tirx.convert(src).astype(dtype))
transform, analysis = tirx.transform, tirx.analysis
sys.modules[f"{__name__}.ir_builder"] = ir_builder
__all__ = [*_MEMBERS, "analysis", "expr", "generic", "ir_builder", "op", "stmt", "transform"]
