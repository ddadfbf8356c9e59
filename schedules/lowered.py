"""This module holds a lowered schedule, and the parameters of the function that it becomes."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import tvm_ffi
from tvm import ir, te, tirx
from tvm.tirx import Expr, Stmt, Var

from schedules.loops import Loops
from topi_ext import expr, tensors
from tvmsched.errors import ScheduleError

_TYPES = re.compile("bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16")
_TYPED = (tirx.Cast, tirx.IntImm, tirx.FloatImm, ir.TensorLoad)

HAND_WRITTEN = "extern_scope"
"""This attribute marks the loops of a `te.extern`."""


@dataclass(frozen=True, eq=False)
class Parameter:
    name: str
    var: Var
    """This is a buffer or a scalar. Integer scalars are all int64, whatever their `dtype`."""
    dtype: str
    written: bool = False
    sizes: Sequence[tuple[Expr, ...]] = ()
    """An array must fit each of these shapes: the tensor's, and another if `binds` gave one."""


@dataclass(frozen=True, eq=False)
class Lowered:
    """`ts.lower` returns this function. It prints as loops, and `body` is the TIR statement."""

    name: str
    parameters: Sequence[Parameter]
    body: Stmt
    kind: str | None = None
    """This names the kind of target that the function was scheduled for, if it suits only one."""

    @property
    def function(self) -> tirx.PrimFunc:
        return tirx.PrimFunc([parameter.var for parameter in self.parameters], self.body)

    def with_body(self, body: Stmt) -> Lowered:
        return replace(self, body=body)

    def __repr__(self) -> str:
        text = self.function.with_attr("global_symbol", self.name).script()
        return text[text.index("@T.prim_func") :]


def product(sizes: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.mul, sizes, expr.index(1))


def _check_types(code: object, where: str) -> None:
    """Refuse loops or formulas that hold a number of a type for which there is no code."""
    found: list[str] = []
    kinds = [(kind, lambda x: found.append(expr.dtype_of(x))) for kind in _TYPED]
    tvm_ffi.structural_walk(code, kinds)
    for dtype in set(found):
        _check_type(re.sub(r"(?<!bfloat16)x\d+$", "", dtype), where)


def _check_type(dtype: str, where: str) -> None:
    if not _TYPES.fullmatch(dtype):
        raise ScheduleError(
            f"{where} has the type {dtype}, which operators lack: use bool, an integer of 8, 16, "
            "32 or 64 bits, float16, bfloat16, float32 or float64"
        )


class Parameters:
    """This class checks a function's arguments, and declares a buffer for each tensor."""

    def __init__(self, args: Sequence[object], binds: Mapping[te.Tensor, Var]) -> None:
        self.symbols: dict[Var, Expr] = {}
        """This maps each of the user's variables to the function's own."""
        self.buffers: dict[tensors.Key, Var] = {}
        self.list: list[Parameter] = []
        bound = {}
        for tensor, buffer in binds.items():
            if not (isinstance(tensor, te.Tensor) and tirx.is_buffer_var(buffer)):
                raise ScheduleError("binds maps tensors to buffers made by ts.decl_buffer")
            bound[tensors.key(tensor)] = buffer
        for arg in args:
            if tirx.is_buffer_var(arg):
                arg = next((tensor for tensor, b in binds.items() if b.same_as(arg)), arg)
            if isinstance(arg, te.Tensor):
                self._add_tensor(arg, bound.get(tensors.key(arg)))
            elif isinstance(arg, Var) and ir.is_prim_var(arg):
                if any(each.var.same_as(self._symbol(arg)) for each in self.list):
                    raise ScheduleError(f"{arg.name} is in the arguments twice")
                _check_type(expr.dtype_of(arg), arg.name)
                if expr.dtype_of(arg) == "bfloat16":
                    raise ScheduleError(f"the scalar {arg.name} can't be bfloat16: use float32")
                self.list.append(Parameter(arg.name, self._symbol(arg), expr.dtype_of(arg)))
            else:
                raise ScheduleError(f"an argument must be a tensor or a te.var, not {arg!r}")
        sizes = [size for each in self.list for shape in each.sizes for size in shape]
        given = {size for size in sizes if type(size) is Var} | {each.var for each in self.list}
        for var in expr.variables(*sizes) - given:
            raise ScheduleError(f"no argument's shape is just {var.name}: add it to the arguments")

    def _symbol(self, var: Var) -> Expr:
        dtype = expr.INDEX if expr.dtype_of(var).startswith("int") else expr.dtype_of(var)
        return self.symbols.setdefault(var, Var(var.name, dtype))

    def _widen(self, size: Expr) -> Expr:
        if type(size) is Var:
            return self._symbol(size)
        if type(size) is tirx.IntImm:
            return expr.index(size.value)
        if not isinstance(size, (*expr.ARITHMETIC, tirx.Cast)):
            raise ScheduleError(f"the size {size} must be arithmetic on integers and te.var")
        parts = list(map(self._widen, expr.children(size)))
        return parts[0] if type(size) is tirx.Cast else expr.rebuild(size, parts)

    def _add_tensor(self, tensor: te.Tensor, like: Var | None) -> None:
        dtype, key = str(tensor.dtype.dtype), tensors.key(tensor)
        _check_type(dtype, tensor.name)
        if key in self.buffers:
            raise ScheduleError(f"{tensor.name} is in the arguments twice")
        shapes = [tuple(map(self._widen, tensor.shape))]
        layout = {}
        if like is not None:
            shapes.append(tuple(map(self._widen, like.shape)))
            fixed = [(expr.constant(a), expr.constant(b)) for a, b in zip(*shapes, strict=False)]
            clash = any(None not in pair and pair[0] != pair[1] for pair in fixed)
            if clash or len(like.shape) != tensor.ndim or str(like.dtype) != dtype:
                raise ScheduleError(
                    f"binds gives {tensor.name}, a {dtype}{list(tensor.shape)}, "
                    f"a buffer of {like.dtype}{list(like.shape)}"
                )
            layout = {"strides": list(map(self._widen, like.strides))}
        buffer = tirx.decl_buffer(shapes[0], dtype, tensor.name, layout=None, **layout)
        self.buffers[key] = buffer
        written = not isinstance(tensor.op, te.PlaceholderOp)
        self.list.append(Parameter(tensor.name, buffer, dtype, written, shapes))

    def require(self, outputs: Sequence[te.Tensor], everything: Sequence[te.Tensor]) -> None:
        """Check that all inputs and outputs are arguments, and that none is computed elsewhere."""
        for tensor in everything:
            _check_type(str(tensor.dtype.dtype), tensor.name)
            _check_types(getattr(tensor.op, "body", None), tensor.name)
            if isinstance(tensor.op, te.PlaceholderOp) and tensors.key(tensor) not in self.buffers:
                raise ScheduleError(f"the input {tensor.name} is missing from the arguments")
        given = {op for op, _ in self.buffers}
        for tensor in outputs:
            if tensor.op not in given:
                raise ScheduleError(f"the output {tensor.name} is missing from the arguments")
        for op in given - {tensor.op for tensor in everything}:
            if not isinstance(op, te.PlaceholderOp):
                raise ScheduleError(f"the argument {op.name} is not computed by this schedule")

    def flat(self, loops: Loops, key: tensors.Key) -> tuple[Var, list[Expr]]:
        """Declare a flat view of an argument, and return it with the strides."""
        buffer = self.buffers[key]
        shape = list(buffer.shape)
        strides = list(buffer.strides) or [product(shape[i + 1 :]) for i in range(len(shape))]
        size = shape[0] * strides[0] if shape else 1
        return loops.alias(expr.buffer(buffer.name, size, str(buffer.dtype)), buffer), strides

    def finish(self, name: str, body: Stmt, kind: str | None = None) -> Lowered:
        """Return the function, having given a value to each user's variable that `body` uses."""
        loops = Loops()
        known = {each.var for each in self.list} | set(self.symbols.values())

        def thread(axis: tirx.IterVar) -> None:
            known.add(axis.var)  # TVM's analysis doesn't see where a virtual one is defined

        tvm_ffi.structural_walk(body, (tirx.IterVar, thread))
        for var in tirx.analysis.undefined_vars(body):
            if var in self.symbols:
                loops.emit(tirx.Bind(var, self.symbols[var].astype(expr.dtype_of(var))))
            elif var not in known:
                raise ScheduleError(f"the variable {var.name} is missing from the arguments")
        loops.emit(body)
        return Lowered(name, self.list, loops.finish(), kind)
