"""The graph that every front end produces, and the builder that they produce it with."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, relax, te

from topi_ext import sizes, transform
from tvmsched.runtime.plan import Check, Origin
from tvmsched.runtime.plan.continuation import Continuation

Define = Callable[[Sequence[te.Tensor]], list[te.Tensor]]
"""A tensor expression, as a function from its inputs to its outputs."""


@dataclass(frozen=True)
class Graph:
    """The parts of a Relax function. Large constants are parameters, so their data stays away."""

    inputs: Sequence[relax.Var]
    weights: Mapping[relax.Var, str]
    bindings: Sequence[relax.VarBinding]
    outputs: Sequence[relax.Expr]
    checks: Sequence[tuple[relax.Expr, Check]]
    origins: Mapping[relax.Var, tuple[Origin, ...]]
    expressions: Mapping[str, Define]
    """What each `call_dps_packed` computes: the operators that Relax lacks."""
    pattern: Sequence[int | str]
    """Its calls, as `Sizing` describes them."""
    part: str = ""
    continuation: Continuation | None = None
    is_fused: bool = False
    """Whether each binding is to be one kernel as it stands."""


def shape_of(value: relax.Expr) -> tuple[sizes.Extent, ...]:
    return sizes.of_shape(value.ty.shape.values)


def tensor_type(shape: Sequence[sizes.Extent], dtype: str) -> relax.TensorType:
    return relax.TensorType(list(map(transform.size, shape)), dtype)


def dtype_of(value: relax.Expr) -> str:
    return str(value.ty.dtype.dtype)


def placeholder(shape: Sequence[sizes.Extent], dtype: str) -> te.Tensor:
    return te.placeholder([transform.size(extent) for extent in shape], dtype, "x")


def defer_te(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[relax.Expr], Define]:
    """Split a `call_te` into its Relax operands and the tensor expression over them."""
    kwargs = {k: v for k, v in kwargs.items() if k not in ("primfunc_name_hint", "primfunc_attrs")}

    def convert(value: Any, tensor: Callable[[relax.Expr], Any]) -> Any:
        if isinstance(value, relax.ShapeExpr):
            return list(value.values)
        if isinstance(value, ir.Expr) and isinstance(value.ty, relax.TensorType):
            return tensor(value)
        if isinstance(value, list | tuple | tvm_ffi.Array):
            return [convert(each, tensor) for each in value]
        return value

    operands: list[relax.Expr] = []
    convert([*args, *kwargs.values()], operands.append)

    def define(tensors: Sequence[te.Tensor]) -> list[te.Tensor]:
        remaining = iter(tensors)
        values = convert([*args, *kwargs.values()], lambda _: next(remaining))
        result = function(
            *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))
        )
        return [result] if isinstance(result, te.Tensor) else list(result)

    return operands, define


class GraphBuilder(relax.BlockBuilder):
    """A BlockBuilder that records where each binding came from.

    It keeps a `call_te` as the tensor expression itself, not as a finished PrimFunc, so that it
    can still be fused and laid out with its neighbours.
    """

    def __init__(self, expressions: Mapping[str, Define] | None = None) -> None:
        super().__init__()
        self.bindings: list[relax.VarBinding] = []
        self.origins: dict[relax.Var, tuple[Origin, ...]] = {}
        self.expressions = dict(expressions or {})
        self._is_converting = False
        self._promised: dict[relax.Var, tuple[np.ndarray, str, Origin]] = {}

    @contextlib.contextmanager
    def converting(self, *origins: Origin) -> Iterator[None]:
        self._begin_binding_block()
        self._is_converting = True
        try:
            yield
        finally:
            self._is_converting = False
            bindings = list(self._end_block().bindings)
        for binding in bindings:
            if isinstance(binding.var.ty, relax.TensorType) and binding.var.ty.shape is None:
                raise ValueError("its shape depends on how free sizes compare")
        self.bindings += bindings
        self.origins |= {binding.var: origins for binding in bindings}

    def tidied(self, value: relax.Expr) -> relax.Expr:
        """With each size spelled as it now is, since that is how Relax tells that two are equal."""
        tidy = tensor_type(shape_of(value), dtype_of(value))
        if all(map(tvm_ffi.structural_equal, tidy.shape.values, value.ty.shape.values)):
            return value
        binding = relax.VarBinding(relax.Var("alias", tidy), value)
        if self._is_converting:
            self.emit_normalized(binding)
        else:
            self.bindings.append(binding)
        return binding.var

    def promised(self, elements: np.ndarray, dtype: str, origin: Origin) -> relax.Var:
        """A small tensor of sizes. Few are ever read by a kernel, so it waits for `made`."""
        var = relax.Var("sizes", tensor_type(elements.shape, dtype))
        self._promised[var] = elements, dtype, origin
        return var

    def made(self, value: relax.Expr) -> relax.Expr:
        if value in self._promised:
            elements, dtype, origin = self._promised.pop(value)
            call = self.normalize(self.call_te(transform.table, elements, dtype))
            self.bindings.append(relax.VarBinding(value, call))
            self.origins[value] = (origin,)
        return value

    def call_te(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> relax.Expr:
        typed = [self.normalize(arg) if isinstance(arg, ir.Call) else arg for arg in args]
        operands, define = defer_te(func, typed, kwargs)
        results = define([placeholder(shape_of(x), dtype_of(x)) for x in operands])
        types = [tensor_type(transform.shape_of(x), x.dtype) for x in results]
        name = f"te{len(self.expressions)}"
        self.expressions[name] = define
        return relax.call_dps_packed(name, relax.Tuple(operands), types)
