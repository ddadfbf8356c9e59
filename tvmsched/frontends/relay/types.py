"""This module holds Relay's types. A size is a number, `Any()`, or arithmetic on `te.var`s."""

from __future__ import annotations

import operator
import sys
import typing
from collections.abc import Iterable
from dataclasses import dataclass

from tvmsched.errors import ModelError
from tvmsched.runtime.devices import arrays


def dtype_name(dtype: typing.Any) -> str:
    return arrays.as_dtype(dtype).name


@dataclass(frozen=True, repr=False)
class Any:
    """This size is known only when the function is called."""

    def __repr__(self) -> str:
        return "?"


class Fixed(int):
    """A fixed size is an int, which also has the `value` that TVM's integers have."""

    value = property(int)


def is_formula(size: object) -> bool:
    """Return whether a size is one of TVM's expressions, without importing TVM to find out."""
    return isinstance(size, getattr(sys.modules.get("tvm.ir"), "Expr", ()))


def _size(size: typing.Any) -> typing.Any:
    if isinstance(size, Any):
        return size
    if is_formula(size) and "int" in str(size.ty):
        from tvm import sym, tirx

        if not isinstance(simple := sym.Analyzer().simplify(size), tirx.IntImm):
            return size
        size = simple.value
    if (number := operator.index(size)) < 0:
        raise TypeError
    return Fixed(number)


def _same(a: typing.Any, b: typing.Any) -> bool:
    if not (is_formula(a) and is_formula(b)):
        return not (is_formula(a) or is_formula(b)) and a == b
    from tvm import sym

    return bool(sym.Analyzer().can_prove_equal(a, b))


@dataclass(frozen=True, init=False, repr=False)
class TensorType:
    shape: tuple[typing.Any, ...]
    dtype: str

    def __init__(self, shape: typing.Any, dtype: typing.Any = "float32") -> None:
        try:
            sizes = tuple(map(_size, shape if isinstance(shape, Iterable) else [shape]))
        except TypeError:
            raise ModelError(
                f"a shape is made of sizes that are known, relay.Any() or te.var, not {shape!r}"
            ) from None
        vars(self).update(shape=sizes, dtype=dtype_name(dtype))

    def __repr__(self) -> str:
        return f"Tensor[({', '.join(map(str, self.shape))}), {self.dtype}]"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorType) or hash(self) != hash(other):
            return False
        return self.dtype == other.dtype and all(map(_same, self.shape, other.shape))

    def __hash__(self) -> int:
        return hash((len(self.shape), self.dtype))

    @property
    def concrete_shape(self) -> tuple[int, ...]:
        """Return the shape as plain integers, which it must be."""
        if not is_fixed(self.shape):
            raise ModelError(f"{self} has sizes that only a call decides")
        return tuple(map(int, self.shape))


def is_fixed(shape: Iterable[object]) -> bool:
    return all(isinstance(size, int) for size in shape)


@dataclass(frozen=True, init=False, repr=False)
class TupleType:
    fields: tuple[typing.Any, ...]

    def __init__(self, fields: Iterable[typing.Any]) -> None:
        vars(self).update(fields=tuple(fields))

    def __repr__(self) -> str:
        return f"({', '.join(map(str, self.fields))})"


@dataclass(frozen=True)
class FuncType:
    arg_types: tuple[TensorType, ...]
    ret_type: TensorType | TupleType


def admits(due: typing.Any, found: typing.Any) -> bool:
    """Return whether two types may be the same, where a size that isn't fixed may be any."""
    if isinstance(due, TupleType) and isinstance(found, TupleType):
        return len(due.fields) == len(found.fields) and all(map(admits, due.fields, found.fields))
    if not (isinstance(due, TensorType) and isinstance(found, TensorType)):
        return False
    pairs = [x for x in zip(due.shape, found.shape, strict=False) if is_fixed(x)]
    is_alike = (due.dtype, len(due.shape)) == (found.dtype, len(found.shape))
    return is_alike and all(a == b for a, b in pairs)
