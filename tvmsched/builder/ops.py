"""This module holds builders and their operations. Each operation is checked as it is made."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tvmsched.builder import shapes
from tvmsched.builder.computation import Computation, Instruction, stand_in
from tvmsched.builder.semantics import DEFINITIONS
from tvmsched.builder.shapes import Shape
from tvmsched.errors import Error, ModelError, reason
from tvmsched.frontends.ops.writer import Writer
from tvmsched.frontends.relay import expr
from tvmsched.model import foreign

_TAKE_TUPLES = ("call", "get_tuple_element", "tuple")


class Builder:
    """A Builder collects a computation's parameters and operations. `create_builder` makes one."""

    def __init__(self, name: str) -> None:
        self.name, self._numbers = str(name), itertools.count()
        self._parameters: dict[int, Instruction] = {}

    def __repr__(self) -> str:
        return f"<tvmsched.builder.Builder {self.name}>"

    def _add(self, opcode: str, *given: Any, **attributes: Any) -> Op:
        for each in given:
            if not isinstance(each, Op) or each._builder is not self:
                raise ModelError(f"{opcode} takes Ops of {self!r}, not {each!r}")
        if "to_apply" in attributes and not isinstance(attributes["to_apply"], Computation):
            raise ModelError(f"{opcode} takes a computation: make one with create_computation")
        g, operands = Writer(), tuple(x._instruction for x in given)
        g.name = opcode
        try:
            if opcode not in _TAKE_TUPLES and any(x.shape.is_tuple() for x in operands):
                raise ModelError("choose an element with get_tuple_element")
            values = [stand_in(g, x.shape) for x in operands]
            shape = shapes.tensor_shape(DEFINITIONS[opcode](g, *values, **attributes))
        except (Error, TypeError, ValueError, IndexError) as error:
            parts = [*(repr(x.shape) for x in operands), *Instruction.listed(attributes)]
            raise ModelError(
                f"{opcode}({', '.join(parts)}) is not valid: {reason(error)}"
            ) from None
        return Op(self, Instruction(opcode, next(self._numbers), shape, operands, attributes))


def _integers(values: Any) -> Any:
    try:
        if isinstance(values, Iterable) and not isinstance(values, str):
            return tuple(map(_integers, values))
        return operator.index(values)
    except TypeError:
        raise ModelError(f"expected integers, not {values!r}") from None


def _unary(opcode: str) -> Callable[[Op], Op]:
    return lambda self: self._builder._add(opcode, self)


def _binary(opcode: str, order: int = 1) -> Callable[[Op, Any], Op]:
    return lambda self, other: self._builder._add(opcode, *(self, self._like(other))[::order])


def _both(opcode: str) -> tuple[Callable[[Op, Any], Op], ...]:
    return _binary(opcode), _binary(opcode, -1)


def _builder_of(ops: Any, builder: Builder | None) -> Builder:
    if not isinstance(ops, list | tuple):
        raise ModelError(f"expected a list of Ops, not {type(ops).__name__}")
    found = builder or next((x._builder for x in ops if isinstance(x, Op)), None)
    if not isinstance(found, Builder):
        raise ModelError("with no Ops, it needs builder=, from create_builder")
    return found


class Op:
    """An Op is a value in a computation that is being built."""

    __array_ufunc__ = None

    def __init__(self, builder: Builder, instruction: Instruction) -> None:
        self._builder, self._instruction = builder, instruction

    def __repr__(self) -> str:
        return str(self._instruction)

    def __bool__(self) -> bool:
        raise ModelError("an Op has no value until it runs: choose with select")

    def shape(self) -> Shape:
        return self._instruction.shape

    def builder(self) -> Builder:
        return self._builder

    def build(self, name: str) -> Computation:
        """Return the computation of this value from the builder's parameters."""
        found = self._builder._parameters
        if missing := set(range(len(found))) - found.keys():
            raise ModelError(
                f"{self._builder!r} has no parameter {min(missing)}: add it with mkparam"
            )
        return Computation(str(name), [found[i] for i in range(len(found))], self._instruction)

    def _like(self, value: Any) -> Any:
        """Turn a Python number into a constant of this Op's type, and leave any other value."""
        if type(value) not in (bool, int, float) or self.shape().is_tuple():
            return value
        dtype = shapes.numpy_name(self.shape().dtype)
        Writer().scalar(value, dtype)
        return Op.constant(self._builder, value, dtype)

    @staticmethod
    def constant(builder: Builder, value: Any, dtype: Any = None) -> Op:
        """Make a constant from a copy of an array. Python's numbers become s32 or f32."""
        array = expr.const(foreign.to_numpy(value), dtype and shapes.numpy_name(dtype)).data
        return _builder_of([], builder)._add("constant", value=array)

    @staticmethod
    def call(computation: Computation, ops: Sequence[Op], builder: Builder | None = None) -> Op:
        return _builder_of(ops, builder)._add("call", *ops, to_apply=computation)

    __hash__ = object.__hash__
    __add__, __radd__ = _both("add")
    __sub__, __rsub__ = _both("subtract")
    __mul__, __rmul__ = _both("multiply")
    __truediv__, __rtruediv__ = _both("divide")
    __mod__, __rmod__ = _both("remainder")
    __pow__, __rpow__ = _both("power")
    __and__, __rand__ = _both("and")
    __or__, __ror__ = _both("or")
    __xor__, __rxor__ = _both("xor")
    __eq__: Any = _binary("eq")
    __ne__: Any = _binary("ne")
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("lt", "le", "gt", "ge"))
    __matmul__, max, min, pow = map(_binary, ("dot", "maximum", "minimum", "power"))
    __neg__, __invert__, __abs__ = map(_unary, ("negate", "not", "abs"))
    abs, sign, ceil, floor, round = map(_unary, "abs sign ceil floor round".split())
    exp, expm1, log, log1p, sqrt, rsqrt = map(_unary, "exp expm1 log log1p sqrt rsqrt".split())
    sin, cos, tan, asin, acos, atan = map(_unary, "sin cos tan asin acos atan".split())
    sinh, cosh, tanh, erf, logistic = map(_unary, "sinh cosh tanh erf logistic".split())
    is_nan, is_inf = map(_unary, ("is_nan", "is_inf"))

    def convert(self, to_type: Any) -> Op:
        return self._builder._add("convert", self, to_type=shapes.mkshape(to_type, ()).dtype)

    def select(self, true_value: Op, false_value: Op) -> Op:
        return self._builder._add("select", self, true_value, false_value)

    def clamp(self, min_value: Any, max_value: Any) -> Op:
        return self.max(min_value).min(max_value)

    def get_tuple_element(self, index: int) -> Op:
        return self._builder._add("get_tuple_element", self, index=_integers(index))

    def reshape(self, sizes: Sequence[int], dimensions: Sequence[int] | None = None) -> Op:
        """Reshape to `sizes`, taking the elements in the order of `dimensions`, slowest first."""
        order = None if dimensions is None else _integers(dimensions)
        return self._builder._add("reshape", self, sizes=_integers(sizes), dimensions=order)

    def transpose(self, permutation: Sequence[int]) -> Op:
        return self._builder._add("transpose", self, permutation=_integers(permutation))

    def rev(self, dimensions: Sequence[int]) -> Op:
        return self._builder._add("reverse", self, dimensions=_integers(dimensions))

    def broadcast(self, sizes: Sequence[int]) -> Op:
        """Broadcast to a shape that has `sizes` before this Op's own sizes."""
        whole = *shapes.mkshape("pred", sizes).sizes, *self.shape().sizes
        return self.broadcast_in_dim(whole, range(len(whole) - self.shape().rank, len(whole)))

    def broadcast_in_dim(self, sizes: Sequence[int], dimensions: Sequence[int]) -> Op:
        attributes = {"sizes": _integers(sizes), "dimensions": _integers(dimensions)}
        return self._builder._add("broadcast", self, **attributes)

    def concat_in_dim(self, operands: Sequence[Op], dimension: int) -> Op:
        builder = _builder_of(operands, self._builder)
        return builder._add("concatenate", self, *operands, dimension=_integers(dimension))

    def slice(self, start_indices: Any, limit_indices: Any, strides: Any = None) -> Op:
        steps = [1] * self.shape().rank if strides is None else strides
        starts, limits, steps = _integers((start_indices, limit_indices, steps))
        return self._builder._add("slice", self, starts=starts, limits=limits, strides=steps)

    def slice_in_dim(self, start_index: int, limit_index: int, dimno: int, stride: int = 1) -> Op:
        spans = [(0, size, 1) for size in self.shape().sizes]
        if _integers(dimno) not in range(len(spans)):
            raise ModelError(f"{self.shape()} has no dimension {dimno}")
        spans[dimno] = start_index, limit_index, stride
        return self.slice(*zip(*spans, strict=True))

    def dynamic_slice(self, start_indices: Sequence[Op], slice_sizes: Sequence[int]) -> Op:
        """Slice from computed starts, clamped so that the slice lies inside the operand."""
        builder = _builder_of(start_indices, self._builder)
        return builder._add("dynamic_slice", self, *start_indices, sizes=_integers(slice_sizes))

    def dynamic_update_slice(self, update: Op, start_indices: Sequence[Op]) -> Op:
        builder = _builder_of(start_indices, self._builder)
        return builder._add("dynamic_update_slice", self, update, *start_indices)

    def pad(self, value: Any, config: Sequence[Sequence[int]]) -> Op:
        """Pad each dimension by its (low, high, interior) in `config`. A negative edge crops."""
        return self._builder._add("pad", self, self._like(value), config=_integers(config))

    def reduce(self, init_value: Any, computation: Computation, dimensions: Sequence[int]) -> Op:
        """Reduce `dimensions` by a computation.

        A tuple of arrays is reduced together, starting from a tuple of scalars.
        """
        given = [self, self._like(init_value)]
        if all(isinstance(x, Op) and x.shape().is_tuple() for x in given):
            given = [x.get_tuple_element(i) for x in given for i in range(len(x.shape().shapes))]
        attributes = {"to_apply": computation, "dimensions": _integers(dimensions)}
        return self._builder._add("reduce", *given, **attributes)

    def reduce_all(self, init_value: Any, computation: Computation) -> Op:
        rank = shapes.leaves(self.shape())[0].rank
        return self.reduce(init_value, computation, range(rank))

    @staticmethod
    def tuple(ops: Sequence[Op], builder: Builder | None = None) -> Op:
        return _builder_of(ops, builder)._add("tuple", *ops)


def create_builder(name: str) -> Builder:
    return Builder(name)


def mkparam(builder: Builder, param_no: int, shape: Shape) -> Op:
    if not isinstance(shape, Shape):
        raise ModelError(f"a parameter's shape comes from mkshape, not {shape!r}")
    if not isinstance(param_no, int | np.integer) or param_no < 0:
        raise ModelError(f"parameters are numbered from 0, not {param_no!r}")
    if param_no in _builder_of([], builder)._parameters:
        raise ModelError(f"{builder!r} has a parameter {param_no} already")
    made = Instruction("parameter", next(builder._numbers), shape, (), {"number": int(param_no)})
    builder._parameters[param_no] = made
    return Op(builder, made)


def create_computation(
    name: str, fn: Callable[..., Any], shapes: Sequence[Shape], /, **kwargs: Any
) -> Computation:
    """Return the computation of `fn(*parameters, **kwargs)`, which returns an Op or several."""
    if not (callable(fn) and isinstance(shapes, list | tuple)):
        raise ModelError("create_computation takes a name, a function and a list of shapes")
    builder = Builder(name)
    root = fn(*(mkparam(builder, i, shape) for i, shape in enumerate(shapes)), **kwargs)
    root = Op.tuple(root, builder) if isinstance(root, list | tuple) else root
    if not isinstance(root, Op) or root.builder() is not builder:
        raise ModelError(f"{name} must return an Op made from its parameters, not {root!r}")
    return root.build(name)
