"""A primitive applied to tensors is run and recorded, or in a trace is only noted."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tvmsched.eager import kernels, rules, storage
from tvmsched.eager.kernels import Primitive
from tvmsched.eager.storage import Kind, kind_of
from tvmsched.eager.tape import Backward, Record, is_recording
from tvmsched.errors import InputError
from tvmsched.model.untraced import untraced
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.host.memory import address
from tvmsched.runtime.plan import HOST, Shape

T = TypeVar("T", bound="Value")
NUMBERS = bool, int, float
_new = object.__new__


class Value:
    """A Tensor holds this. In a trace, its data is the primitive and operands that make it."""

    __slots__ = "__weakref__", "_address", "_backward", "_data", "_first", "_kind", "_others"
    _address: int
    _data: Any
    _kind: Kind
    _backward: Backward[Any] | None
    _first: Any
    _others: Any
    """This is a tuple, or one tensor: a tuple for each link of a chain would slow the collector."""

    @property
    def _record(self) -> Record[Any] | None:
        if self._backward is None:
            return None
        others = self._others if type(self._others) is tuple else (self._others,)
        return self._backward, (self._first, *others)

    def _elements(self) -> arrays.Tensor:
        if self._kind.is_traced:
            raise InputError(
                "a tensor has no value while jit traces it: return it from the function"
            )
        return self._data


def made(cls: type[T], data: Any, kind: Kind, record: Record[Any] | None = None) -> T:
    result = _new(cls)
    result._data, result._kind = data, kind
    result._address = address(data) if type(data) is np.ndarray else 0
    result._backward = None
    if record and record[1] and kind.dtype.kind == "f" and is_recording():
        result._backward, result._first, result._others = record[0], record[1][0], (*record[1][1:],)
    return result


def on_host(tensor: Value) -> np.ndarray:
    """Return a tensor's elements, which on a CPU are no copy."""
    return arrays.to_numpy(tensor._elements())


def moved(tensor: T, device: str) -> T:
    if (kind := tensor._kind).device == device:
        return tensor
    record = _move_back, (tensor,)
    if kind.is_traced:
        there = kind_of(kind.shape, kind.dtype, device, True)
        return made(type(tensor), (None, (tensor,)), there, record)
    return made(type(tensor), *storage.copied(tensor._data, device), record)


def _move_back(head: T, operands: Sequence[T], _: object) -> list[T]:
    return [moved(head, operands[0]._kind.device)]


def reshaped(tensor: T, shape: Shape) -> T:
    """Return a tensor of another shape. Tensors never change, so it shares their memory."""
    if (kind := tensor._kind).shape == shape:
        return tensor
    data: Any
    if kind.is_traced:
        data = rules.reshape(shape), (tensor,)
    else:
        data = arrays.reshaped(tensor._data, shape)
    new = kind_of(shape, kind.dtype, kind.device, kind.is_traced)
    return made(type(tensor), data, new, (_reshape_back, (tensor,)))


def _reshape_back(head: T, operands: Sequence[T], _: object) -> list[T]:
    return [reshaped(head, operands[0]._kind.shape)]


def device_of(operands: Sequence[Any], name: str) -> str:
    """Return the operands' device. A single number on the host may meet any tensor."""
    kinds = [x._kind for x in operands if isinstance(x, Value)]
    found = sorted({x.device for x in kinds if x.shape or x.device != HOST})
    if found[1:]:
        raise InputError(f"{name} has operands on {' and '.join(found)}: move one with .to()")
    return found[0] if found else HOST


def _backward(primitive: Primitive) -> Backward[Any]:
    def backward(head: T, operands: Sequence[T], at: Sequence[int]) -> list[T]:
        return [apply(primitive.gradient(position), head, *operands) for position in at]

    return backward


@untraced
def apply(primitive: Primitive, *operands: T) -> T:
    device, kinds = device_of(operands, primitive.name), [x._kind for x in operands]
    cls, record = type(operands[0]), (_backward(primitive), operands)
    if any(kind.is_traced for kind in kinds):
        (kind,) = kernels.traced_kinds(primitive, device, *kinds)
        return made(cls, (primitive, operands), kind, record)
    (result,) = kernels.kernel(primitive, device, *kinds).run([x._data for x in operands])
    return made(cls, *result, record)


Choose = Callable[[Any, Any], Any]


def binary(choose: Choose, *, is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    """Return a method of two operands. A small call that it has met takes two microseconds.

    `choose` gives the primitive and makes tensors of the operands.
    """
    known: dict[object, Any] = {}

    @untraced
    def slowly(a: T, b: Any) -> T:
        primitive, *operands = choose(b, a) if is_reflected else choose(a, b)
        result, is_number = apply(primitive, *operands), type(b) in NUMBERS
        # 0.0 would stand for -0.0 too.
        is_plain = b != 0 or type(b) is not float if is_number else type(b) is type(a)
        if is_plain and not result._kind.is_traced and operands[1:] and operands[is_reflected] is a:
            kernel = kernels.kernel(primitive, result._kind.device, *(x._kind for x in operands))
            if kernel.quick and (is_number or operands[not is_reflected] is b):
                if len(known) >= kernels.MOST_KERNELS:
                    known.clear()
                key = (a._kind, type(b), b) if is_number else (a._kind, b._kind)
                back = _backward(primitive) if result._kind.dtype.kind == "f" else None
                number = operands[not is_reflected] if is_number else None
                known[key] = *kernel.quick, back, number, kernel
        return result

    def method(a: T, b: Any) -> T:
        cls = type(a)
        try:
            if type(b) is cls:
                run, kind, table, back, _, _ = known[a._kind, b._kind]
            else:
                run, kind, table, back, b, _ = known[a._kind, type(b), b]
        except (KeyError, TypeError):
            cls = None  # type: ignore[assignment]
        if cls is None:
            return slowly(a, b)
        if is_reflected:
            a, b = b, a
        result = _new(cls)
        result._data = data = _empty(kind.shape, kind.dtype)
        result._address = at = address(data)
        result._kind = kind
        if back and is_recording():
            result._backward, result._first, result._others = back, a, b
        else:
            result._backward = None
        run((table, a._address, b._address, at))
        return result

    return method


_empty = np.empty


@functools.lru_cache(1024)
def _number(cls: type[T], value: Any, _: str, dtype: np.dtype[Any], device: str) -> T:
    try:
        with np.errstate(over="ignore"):
            return made(cls, *storage.copied(np.array(value, dtype), device))
    except OverflowError:
        raise InputError(f"{value} is not a value of {dtype}: use astype on the tensor") from None


def number(cls: Any, value: Any, dtype: np.dtype[Any], device: str) -> Any:
    return _number(cls, value, repr(value), dtype, device)
