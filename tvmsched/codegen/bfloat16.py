"""An operator on bfloat16 is rewritten to compute in float32, since no target here has that type.

Memory that anything else can see holds the bits, as uint16. The operator's own holds float32.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import ml_dtypes
import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Expr, Stmt, Var

from schedules.loops import find
from schedules.lowered import Lowered
from topi_ext import expr, narrow

_NARROW, _WIDE, _BITS = "bfloat16", "float32", "uint16"


def _from_bits(bits: Expr) -> Expr:
    return narrow.decode(bits, _NARROW)


def widened(function: Lowered, finish: Callable[[Expr], Expr]) -> Lowered:
    """Return a function without bfloat16. `finish` gets each call of a function that had it."""
    if _NARROW not in ir.save_json(function.function):
        return function
    widener = _Widener(function.body, finish)
    parameters = [replace(x, var=widener.variable(x.var)) for x in function.parameters]
    return replace(function, parameters=parameters, body=widener.statement(function.body))


class _Widener:
    def __init__(self, body: Stmt, finish: Callable[[Expr], Expr]) -> None:
        self._finish, self._names = finish, dict[Var, Var]()
        self._private = {x.buffer for x in find(body, tirx.AllocBuffer)}
        for call in find(body, ir.Call):
            if expr.is_call(call, "tirx.buffer_data") or expr.is_call(call, "tirx.address_of"):
                self._private.discard(getattr(call.args[0], "source", call.args[0]))

    def variable(self, var: Var) -> Var:
        if var not in self._names:
            self._names[var] = var
            if tirx.is_buffer_var(var) and str(var.dtype) == _NARROW:
                dtype = _WIDE if var in self._private else _BITS
                layout = {"strides": list(var.strides), "scope": var.scope(), "layout": None}
                self._names[var] = tirx.decl_buffer(var.shape, dtype, var.name, **layout)
            elif not tirx.is_buffer_var(var) and expr.dtype_of(var) == _NARROW:
                self._names[var] = Var(var.name, _WIDE)
        return self._names[var]

    def _holds_bits(self, buffer: Var) -> bool:
        return str(buffer.dtype) == _NARROW and buffer not in self._private

    def _element(self, access: Expr) -> Expr:
        return tirx.BufferLoad(self.variable(access.source), list(map(self.value, access.indices)))

    def _bits(self, node: Expr) -> Expr:
        if type(node) is ir.TensorLoad and self._holds_bits(node.source):
            return self._element(node)
        return narrow.bfloat16(
            self.value(node.value if type(node) is tirx.Cast else node).astype(_WIDE)
        )

    def value(self, node: Expr) -> Expr:
        kind, is_narrow = type(node), expr.dtype_of(node) == _NARROW
        if kind is Var:
            return self.variable(node)
        if kind is ir.TensorLoad:
            element = self._element(node)
            return _from_bits(element) if self._holds_bits(node.source) else element
        if kind is tirx.FloatImm and is_narrow:
            return tirx.FloatImm(_WIDE, float(ml_dtypes.bfloat16(node.value)))
        if kind is tirx.Cast and is_narrow:
            return _from_bits(self._bits(node))
        if kind is tirx.Let:
            return tirx.Let(self.variable(node.var), self.value(node.value), self.value(node.body))
        if kind is ir.Call:
            return self._call(node)
        return expr.rebuild(node, list(map(self.value, expr.children(node))))

    def _call(self, call: ir.Call) -> Expr:
        name, dtype, args = call.op.name, expr.dtype_of(call), list(call.args)
        if name == "tirx.buffer_data":
            return tirx.buffer_data(self.variable(args[0]))
        if name == "tirx.address_of" and type(args[0]) is ir.TensorLoad:
            return tirx.address_of(self._element(args[0]))
        if name == "tirx.reinterpret" and expr.dtype_of(args[0]) == _NARROW:
            return tirx.reinterpret(dtype, self._bits(args[0]))
        if name == "tirx.reinterpret" and dtype == _NARROW:
            return _from_bits(tirx.reinterpret(_BITS, self.value(args[0])))
        args = list(map(self.value, args))
        if dtype != _NARROW:
            return expr.rebuild(call, args)
        return self._finish(ir.Call(call.op, args, ret_ty=_WIDE))

    def statement(self, body: Stmt) -> Stmt:
        value, variable = self.value, self.variable

        def store(x: tirx.BufferStore) -> Stmt:
            stored = self._bits(x.value) if self._holds_bits(x.buffer) else value(x.value)
            return tirx.BufferStore(variable(x.buffer), stored, list(map(value, x.indices)))

        def loop(x: tirx.For) -> Stmt:
            return tirx.For(x.loop_var, value(x.min), value(x.extent), x.kind, x.body, step=x.step)

        def branch(x: tirx.IfThenElse) -> Stmt:
            return tirx.IfThenElse(value(x.condition), x.then_case, x.else_case)

        rules = [
            (tirx.BufferStore, store),
            (tirx.For, loop),
            (tirx.IfThenElse, branch),
            (tirx.While, lambda x: tirx.While(value(x.condition), x.body)),
            (tirx.Bind, lambda x: tirx.Bind(variable(x.var), value(x.value))),
            (tirx.Evaluate, lambda x: tirx.Evaluate(value(x.value))),
            (tirx.AllocBuffer, lambda x: tirx.AllocBuffer(variable(x.buffer), x.annotations)),
            (tirx.DeclBuffer, lambda x: tirx.DeclBuffer(variable(x.buffer), data=value(x.data))),
        ]
        return tvm_ffi.structural_map(body, rules)
