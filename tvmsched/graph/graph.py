"""This module defines the graph that every front end produces, and the builder that they use."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import tvm_ffi
from tvm import ir, relax, te

from topi_ext import sizes, transform
from tvmsched.runtime.plan import Check, Origin
from tvmsched.runtime.plan.continuation import Continuation
from tvmsched.runtime.plan.dtypes import carrier

Define = Callable[[Sequence[te.Tensor]], list[te.Tensor]]
"""This is a tensor expression, as a function from its inputs to its outputs."""


Body = TypeVar("Body")
T = TypeVar("T")


@dataclass(frozen=True)
class Control(Generic[Body]):
    """A loop has one body and a branch two, which may read any value of the enclosing graph.

    A branch's first operand is its condition, and its results are those of the body that runs.
    A loop's operands start with its trip count and the first values of its body's inputs. The body
    gives their next values, and then slices. The results are the last values and the stacks.
    """

    bodies: Sequence[Body]
    counter: int | None = None
    """This input of a loop's body counts the steps, and so says where a slice goes in its stack."""
    flag: int | None = None
    """The loop ends when this input of its body is false."""
    trips: int = 1
    """The body is expected to run this many times, for estimating its cost."""


class StateUpdate(NamedTuple):
    """An output of a graph becomes this input in the next call."""

    input: str
    appended: Sequence[relax.Expr] | None = None
    """If the output is that input with more rows after it, these are the tensors of those rows."""
    start: relax.Expr | None = None
    """If there is one, the rows go from this row on, over any that the input has there."""


@dataclass(frozen=True)
class Graph:
    """A graph has the parts of a Relax function. Large constants are parameters, with no data."""

    inputs: Sequence[relax.Var]
    weights: Mapping[relax.Var, str]
    bindings: Sequence[relax.VarBinding]
    outputs: Sequence[relax.Expr]
    checks: Sequence[tuple[relax.Expr, Check]]
    origins: Mapping[relax.Var, tuple[Origin, ...]]
    expressions: Mapping[str, Define]
    """This says what each `call_dps_packed` computes, for the operators that Relax lacks."""
    pattern: Sequence[int | str] = ()
    """The graph serves the calls that match this, as `Sizing` describes."""
    example: Sequence[int] = ()
    """These numbers match the pattern, and describe the call that the graph was made for."""
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    state: Mapping[str, StateUpdate] = field(default_factory=dict)
    """The outputs that are state are here by name."""
    controls: Mapping[str, Control[Graph]] = field(default_factory=dict)
    """A `call_dps_packed` of one of these names is a loop or a branch."""
    subgraph: str = ""
    continuation: Continuation | None = None
    is_fused: bool = False
    """If so, each binding is to be one kernel as it stands."""


def shape_of(value: relax.Expr) -> tuple[sizes.Extent, ...]:
    return sizes.of_shape(value.ty.shape.values)


def tensor_type(shape: Sequence[sizes.Extent], dtype: str) -> relax.TensorType:
    return relax.TensorType(list(map(transform.size, shape)), dtype)


def dtype_of(value: relax.Expr) -> str:
    return str(value.ty.dtype.dtype)


def placeholder(shape: Sequence[sizes.Extent], dtype: str) -> te.Tensor:
    return te.placeholder([transform.size(extent) for extent in shape], carrier(dtype), "x")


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
    """This BlockBuilder records where each binding came from.

    It keeps a `call_te` as the tensor expression itself, not as a finished PrimFunc, so that it
    can still be fused and laid out with its neighbours.
    """

    def __init__(self, expressions: Mapping[str, Define] | None = None) -> None:
        super().__init__()
        self.bindings: list[relax.VarBinding] = []
        self.origins: dict[relax.Var, tuple[Origin, ...]] = {}
        self.expressions = dict(expressions or {})
        self.controls: dict[str, Control[Graph]] = {}
        self.updates: dict[relax.Expr, tuple[relax.Expr, relax.Expr, relax.Expr]] = {}
        """Each of these is a cache with rows written into it: the cache, the rows and the start."""
        self.integers: dict[relax.Expr | None, Any] = {}
        """This says which integers each of some float tensors was computed from, and how."""
        self._made: dict[object, Any] = {}
        self._new: dict[object, Any] = {}
        self._is_converting = False
        self._promised: dict[relax.Var, tuple[np.ndarray, str, Origin]] = {}

    @contextlib.contextmanager
    def converting(self, *origins: Origin) -> Iterator[None]:
        self._begin_binding_block()
        self._is_converting, self._new = True, {}
        try:
            yield
        finally:
            self._is_converting = False
            bindings = list(self._end_block().bindings)
        for binding in bindings:
            if isinstance(binding.var.ty, relax.TensorType) and binding.var.ty.shape is None:
                raise ValueError("its shape depends on how dynamic shapes compare")
        self.bindings += bindings
        self._made |= self._new
        for binding in bindings:
            self.origins.setdefault(binding.var, origins)

    def once(self, key: object, make: Callable[[], T]) -> T:
        """Return what `make` emits, which an earlier node of this graph may have emitted."""
        if not self.has(key):
            self._new[key] = make()
        return self._made[key] if key in self._made else self._new[key]

    def has(self, key: object) -> bool:
        return key in self._made or key in self._new

    def tidied(self, value: relax.Expr) -> relax.Expr:
        """Return the value with its sizes spelled as they now are, for Relax to compare."""
        tidy = tensor_type(shape_of(value), dtype_of(value))
        if all(map(tvm_ffi.structural_equal, tidy.shape.values, value.ty.shape.values)):
            return value
        return self._alias(value, tidy)

    def retyped(self, value: relax.Expr, dtype: str) -> relax.Expr:
        """Return a tensor of a narrow type as its bits, or such bits as that type, with no copy."""
        is_same = dtype_of(value) == dtype
        return value if is_same else self._alias(value, tensor_type(shape_of(value), dtype))

    def _alias(self, value: relax.Expr, kind: relax.TensorType) -> relax.Var:
        binding = relax.VarBinding(relax.Var("alias", kind), value)
        if self._is_converting:
            self.emit_normalized(binding)
        else:
            self.bindings.append(binding)
        return binding.var

    def promised(self, elements: np.ndarray, dtype: str, origin: Origin) -> relax.Var:
        """Return a small tensor of sizes. Few are read, so it is not computed until `made`."""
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

    def emit_control(
        self,
        control: Control[Graph],
        operands: Sequence[relax.Expr],
        types: Sequence[relax.TensorType],
    ) -> list[relax.Var]:
        """Add a loop or a branch. What its bodies read from outside follows the `operands`."""
        bindings = [binding for body in control.bodies for binding in body.bindings]
        own = {*(x.var for x in bindings), *(x for body in control.bodies for x in body.inputs)}
        roots = (
            *(x.value for x in bindings),
            *(x for body in control.bodies for x in body.outputs),
        )
        read = dict.fromkeys(
            x for root in roots for x in relax.analysis.free_vars(root) if x not in own
        )
        self.controls[name := f"control{len(self.controls)}"] = control
        made = self.emit(relax.call_dps_packed(name, relax.Tuple([*operands, *read]), list(types)))
        return (
            [self.emit(ir.TupleGetItem(made, i)) for i in range(len(types))]
            if types[1:]
            else [made]
        )
