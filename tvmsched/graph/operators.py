"""This module gives each Relax operator its tensor expression, and says how it may be fused."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, relax, te, tirx

from topi_ext import cached, expr, packed, primitives, sizes, tensors, transform
from tvmsched.errors import UnsupportedError, reason
from tvmsched.graph.graph import (
    Control,
    Define,
    Graph,
    StateUpdate,
    defer_te,
    dtype_of,
    placeholder,
    shape_of,
)
from tvmsched.runtime.plan import Origin
from tvmsched.runtime.plan.dtypes import carrier

# As operations on vectors: a function such as exp, and a step of a serial loop.
_FUNCTION, _SERIAL = 10, 32
_CALLS = {"tirx.fma": 1, "tirx.reinterpret": 0}
# Computing constants may take this many steps, and more for each byte of the weights.
_MOST_CONSTANT_STEPS, _STEPS_FOR_EACH_BYTE = 1 << 33, 256
# A contraction's steps are about this many times faster than others.
_FASTER = 16
_PACKED = "relax.call_dps_packed"


@dataclass(frozen=True, eq=False)
class Value:
    """A value is a tensor of the graph."""

    shape: tuple[sizes.Extent, ...]
    dtype: str
    constant: bool
    literal: np.ndarray | None = None
    weight: str | None = None

    @property
    def size(self) -> sizes.Extent:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> sizes.Extent:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def is_immediate(self) -> bool:
        """Return whether the value is written into the code of the kernels that use it."""
        return self.literal is not None and self.size == 1

    def tensor(self) -> te.Tensor:
        if self.literal is None or not self.is_immediate:
            return placeholder(self.shape, self.dtype)
        scalar = tirx.const(self.literal.item(), self.dtype)
        return transform.compute(self.shape, lambda *_: scalar, "constant")


class Kind(enum.Enum):
    VIEW = "re-indexes one tensor: reshape, transpose, slice, broadcast; or widens 16-bit floats"
    PATCHWORK = "only moves data, but from several places: pad, concatenate"
    MAP = "computes each element from a few others"
    REDUCTION = "pools or reduces"
    CONTRACTION = "a convolution or matrix product"
    PACKED = "a product with a packed matrix"
    PRIMITIVE = "has schedules of its own, so it can't be fused"
    OPAQUE = "written as loops, so it can't be fused"
    WHOLE = "a kernel already, which may have several results"

    @property
    def is_rigid(self) -> bool:
        """Return whether the operands must be stored, and row-major."""
        return self in (Kind.PACKED, Kind.PRIMITIVE, Kind.OPAQUE)


CONTRACTING = Kind.CONTRACTION, Kind.PACKED, Kind.PRIMITIVE
"""These do their arithmetic on tiles in registers."""

# This has each result's shape, type and constancy, and each operator's kind and operations.
_Analysis = tuple[list[tuple[tuple[sizes.Extent, ...], str, bool]], list[tuple[Kind, sizes.Extent]]]


@dataclass(frozen=True, eq=False)
class Operator:
    operands: Sequence[Value]
    results: Sequence[Value]
    define: Define
    kind: Kind
    origins: Sequence[Origin]
    operations: sizes.Extent
    """This is a rough count of its arithmetic."""
    control: Control[Dataflow] | None = None
    extends: Value | None = None
    """If the result is this input with more rows after it, `define` gives only those rows."""
    start: Value | None = None
    """If there is one, they go from this row on instead."""


@dataclass(frozen=True)
class Dataflow:
    inputs: Sequence[Value]
    operators: Sequence[Operator]
    results: Sequence[Value]
    """The outputs come before the checks. A result may be an input, a constant or a repeat."""

    def computed(self) -> list[Operator]:
        """Return the operators that each call computes, with those in loops and branches."""
        found = [operator for operator in self.operators if not operator.results[0].constant]
        bodies = (body for x in found if x.control for body in x.control.bodies)
        return [*found, *(operator for body in bodies for operator in body.computed())]


def _reshape(bb: Any, call: ir.Call) -> None:
    bb.call_te(transform.reshape, call.args[0], shape_of(call))


# Where TVM has no legalisation, or one that needs a real BlockBuilder or nests too deeply.
_LEGALISERS: dict[str, Callable[[Any, ir.Call], object]] = {
    "relax.reshape": _reshape,
    "relax.expand_dims": _reshape,
}


class _Recorder:
    """This stands in for the BlockBuilder of a legaliser, to catch its tensor expression."""

    def __init__(self) -> None:
        self.calls: list[tuple[list[relax.Expr], Define]] = []

    def call_te(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.calls.append(defer_te(function, args, kwargs))


def to_dataflow(graph: Graph) -> Dataflow:
    return _Lowering(graph, {}).dataflow()


class _Lowering:
    def __init__(self, graph: Graph, values: dict[relax.Expr, Any]) -> None:
        """A nested graph is given the `values` of the one that encloses it."""
        self._graph, self._values = graph, values
        self.operators: list[Operator] = []
        # Layers repeat, and these spare each repeat from being worked out again.
        self._definitions: dict[object, tuple[list[int], Define]] = {}
        self._analyses: dict[object, _Analysis] = {}
        values |= {
            x: Value(
                shape_of(x), carrier(dtype_of(x)), x in graph.weights, None, graph.weights.get(x)
            )
            for x in (*graph.inputs, *graph.weights)
        }

    def dataflow(self) -> Dataflow:
        graph = self._graph
        roots = [*graph.outputs, *(value for value, _ in graph.checks)]
        updates = {graph.outputs[graph.output_names.index(k)]: x for k, x in graph.state.items()}
        needed = set(roots)
        live = []
        for binding in reversed(graph.bindings):
            if binding.var in needed:
                live.append(binding)
                needed.update(relax.analysis.free_vars(binding.value))
        for binding in reversed(live):
            self.bind(binding)
            if (update := updates.get(binding.var)) and update.appended:
                self._append(graph.inputs[graph.input_names.index(update.input)], update)
        _check_constants(self.operators)
        inputs, results = (list(map(self.value, each)) for each in (graph.inputs, roots))
        return Dataflow(inputs, self.operators, results)

    def _append(self, state: relax.Var, update: StateUpdate) -> None:
        """Have the operator that was just added write only its new rows, into the state."""
        whole, operands = self.operators[-1], list(map(self.value, update.appended or ()))
        start = None if update.start is None else self.value(update.start)
        if not any(operand.constant for operand in operands):  # those would be copied only once
            self.operators[-1] = replace(
                whole,
                operands=[*operands, *filter(None, [start])],
                define=lambda parts: [transform.concatenate(parts[: len(operands)], 0)],
                kind=Kind.WHOLE,
                extends=self.value(state),
                start=start,
            )

    def value(self, node: relax.Expr) -> Any:
        """Return a Value, or a list of them for a tuple."""
        if isinstance(node, ir.Tuple):
            return [self.value(field) for field in node.fields]
        if isinstance(node, ir.TupleGetItem):
            return self.value(node.tuple_value)[node.index]
        if isinstance(node, ir.GenericConst) and node not in self._values:
            self._values[node] = Value(shape_of(node), dtype_of(node), True, node.value.numpy())
        return self._values[node]

    def bind(self, binding: relax.VarBinding) -> None:
        node = binding.value
        if not isinstance(node, ir.Call):
            self._values[binding.var] = self.value(node)
            return
        origins, is_packed = self._graph.origins[binding.var], node.op.name == _PACKED
        if control := is_packed and self._graph.controls.get(node.args[0].global_symbol):
            self._nest(binding, control, origins)
            return
        try:
            results = self._add(*self._definition(node), origins)
        except Exception as error:  # TVM raises many types, each meaning that it can't
            name, operator = origins[-1].name, origins[-1].operator
            raise UnsupportedError(
                f"node {name!r} ({operator}) is not supported in this form: {reason(error)}"
            ) from error
        is_tuple = isinstance(binding.var.ty, ir.TupleType)
        self._values[binding.var] = results if is_tuple else results[0]

    def _nest(
        self, binding: relax.VarBinding, control: Control[Graph], origins: Sequence[Origin]
    ) -> None:
        bodies = [_Lowering(body, self._values).dataflow() for body in control.bodies]
        is_tuple = isinstance(binding.var.ty, ir.TupleType)
        types = binding.var.ty.fields if is_tuple else [binding.var.ty]
        kinds = ((sizes.of_shape(x.shape.values), carrier(str(x.dtype.dtype))) for x in types)
        results = [Value(shape, dtype, False) for shape, dtype in kinds]
        nested = Control(bodies, control.counter, control.flag, control.trips)
        operands = self.value(binding.value.args[1])
        self.operators.append(Operator(operands, results, list, Kind.OPAQUE, origins, 0, nested))
        self._values[binding.var] = results if is_tuple else results[0]

    def _definition(self, call: ir.Call) -> tuple[list[Value], Define]:
        if call.op.name == _PACKED:
            return self.value(call.args[1]), self._graph.expressions[call.args[0].global_symbol]

        # Legalisers see only variables. Given a constant, they would fold `x * 0` to 0.
        values: dict[relax.Var, Value] = {}

        def disguise(arg: relax.Expr) -> relax.Expr:
            if isinstance(arg, ir.Tuple):
                return relax.Tuple([disguise(field) for field in arg.fields])
            if not isinstance(arg.ty, relax.TensorType):
                return arg
            values[var := relax.Var("x", arg.ty)] = self.value(arg)
            return var

        disguised = ir.Call(call.op, list(map(disguise, call.args)), call.attrs, ret_ty=call.ty)
        key = tvm_ffi.StructuralKey(relax.Function(list(values), disguised, call.ty))
        if key not in self._definitions:
            operands, define = _legalised(disguised)
            numbers = {var: number for number, var in enumerate(values)}
            self._definitions[key] = [numbers[var] for var in operands], define
        (positions, define), given = self._definitions[key], list(values.values())
        return [given[position] for position in positions], define

    def _add(self, operands: list[Value], define: Define, origins: Sequence[Origin]) -> list[Value]:
        constant = all(x.constant for x in operands)
        if (
            key := (define, constant, *((x.shape, x.dtype) for x in operands))
        ) not in self._analyses:
            outputs = define([placeholder(x.shape, x.dtype) for x in operands])
            self._analyses[key] = _analysis(outputs, constant, self._graph.is_fused)
        forms, parts = self._analyses[key]
        results = [Value(*form) for form in forms]
        for i, (kind, steps) in enumerate(parts):
            if kind in (Kind.OPAQUE, Kind.WHOLE):
                self.operators.append(Operator(operands, results, define, kind, origins, steps))
            else:
                one = functools.partial(_only, define, i)
                self.operators.append(Operator(operands, [results[i]], one, kind, origins, steps))
        return results


def _legalised(call: ir.Call) -> tuple[list[relax.Expr], Define]:
    recorder = _Recorder()
    legalise = _LEGALISERS.get(call.op.name) or call.op.get_attr("FLegalize")
    if legalise is None or legalise(recorder, call) is not None or len(recorder.calls) != 1:
        raise UnsupportedError(f"TVM has no tensor expression for {call.op.name}")
    return recorder.calls[0]


def _analysis(outputs: Sequence[te.Tensor], reads_constants: bool, is_fused: bool) -> _Analysis:
    constant = reads_constants and not tensors.symbolic_sizes(outputs)
    forms = [(transform.shape_of(x), str(x.dtype.dtype), constant) for x in outputs]
    if not tensors.is_pure(outputs):
        return forms, [(Kind.OPAQUE, _SERIAL * sum(math.prod(shape) for shape, *_ in forms))]
    if found := primitives.match(outputs[0]):
        if found.name == packed.MATMUL:
            return forms, [(Kind.PACKED, packed.operations(outputs[0], found))]
        is_attention = found.name == cached.ATTENTION
        steps = cached.operations(outputs[0], found) if is_attention else _operations(outputs[0])
        return forms, [(Kind.PRIMITIVE, steps)]
    if is_fused:
        return forms, [(Kind.WHOLE, sum(map(_operations, outputs)))]
    return forms, [(_kind(x), _operations(x)) for x in outputs]


def _check_constants(operators: Sequence[Operator]) -> None:
    """Refuse a model whose constants would take far longer to compute than to read."""
    constant = [x for x in operators if x.results[0].constant and x.kind is not Kind.VIEW]
    weights = {x for operator in operators for x in operator.operands if x.weight}
    allowed = _MOST_CONSTANT_STEPS + _STEPS_FOR_EACH_BYTE * sum(x.nbytes for x in weights)

    def steps(operator: Operator) -> int:
        return operator.operations // (_FASTER if operator.kind in CONTRACTING else 1)

    if (total := sum(map(steps, constant))) > allowed:
        node = max(constant, key=steps).origins[-1]
        raise UnsupportedError(
            f"its constants take {total:.1e} steps to compute, most in node {node.name!r} "
            f"({node.operator}), and the limit is {allowed:.1e}: store them as initializers"
        )


def _only(define: Define, position: int, inputs: Sequence[te.Tensor]) -> list[te.Tensor]:
    return [define(inputs)[position]]


_RAGGED = 8
"""A reduction whose length varies by element is counted as this long."""


def _operations(output: te.Tensor) -> sizes.Extent:
    def count(node: ir.Expr) -> int:
        if tensors.is_read(node):
            return 0
        is_function = type(node) is ir.Call and not expr.branches(node)
        own = int(isinstance(node, (*expr.ARITHMETIC, tirx.Reduce)))
        own = _CALLS.get(node.op.name, _FUNCTION) if is_function else own
        return own + sum(map(count, expr.children(node)))

    total = 0
    for stage in tensors.producers_first([output]):
        if isinstance(stage.op, te.ComputeOp) and not tensors.is_view(stage):
            axes = (*stage.op.axis, *stage.op.reduce_axis)
            extents = [
                _RAGGED if sizes.from_tir(axis.dom.extent) is None else extent
                for axis, extent in zip(axes, tensors.extents(axes), strict=True)
            ]
            total += math.prod(extents) * count(tensors.body_of(stage))
    return total


def _kind(output: te.Tensor) -> Kind:
    stages = [x for x in tensors.producers_first([output]) if isinstance(x.op, te.ComputeOp)]
    sources = [tensors.body_of(x).source[0] for x in stages if tensors.is_reduction(x)]
    if any(type(source) is tirx.Mul for source in sources):
        return Kind.CONTRACTION
    if sources:
        return Kind.REDUCTION
    if not all(tensors.is_view(x) or tensors.is_widening(x) for x in stages):
        return Kind.MAP
    has_choice = any(map(expr.branches, expr.walk(*map(tensors.body_of, stages))))
    return Kind.PATCHWORK if has_choice else Kind.VIEW
