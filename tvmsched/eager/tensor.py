"""This module defines the Tensor, and the functions of several tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tvmsched.eager import rules, storage, tape, values
from tvmsched.eager.kernels import Primitive
from tvmsched.eager.values import NUMBERS, apply, binary, on_host
from tvmsched.errors import InputError
from tvmsched.runtime import devices
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.devices.base import Device
from tvmsched.runtime.plan import HOST, Shape, is_cpu


def _together(name: str, given: Sequence[Any]) -> tuple[str, list[Any]]:
    """Return the operands' device, and all but Python's numbers as tensors."""
    device = values.device_of(given, name)
    keep = [isinstance(x, Tensor) or type(x) in NUMBERS for x in given]
    return device, [x if kept else Tensor(x, device) for x, kept in zip(given, keep, strict=True)]


def _tensors(given: Sequence[Any], dtypes: Sequence[Any], device: str) -> list[Tensor]:
    pairs = zip(given, dtypes, strict=False)
    return [x if isinstance(x, Tensor) else values.number(Tensor, x, t, device) for x, t in pairs]


def _check_broadcast(name: str, operands: Sequence[Tensor]) -> None:
    try:
        np.broadcast_shapes(*(x.shape for x in operands))
    except ValueError:
        shapes = " and ".join(str(x.shape) for x in operands)
        raise InputError(f"{name} can't take the shapes {shapes}: they don't broadcast") from None


def _chosen(name: str, *given: Any) -> Any:
    device, operands = _together(name, given)
    types = (x.dtype if isinstance(x, Tensor) else _LOOSE[type(x)] for x in operands)
    primitive, dtypes = rules.elementwise(name, *types)
    if (
        name == "power"
        and type(given[1]) in NUMBERS
        and given[1] == 2
        and dtypes[0] == given[0].dtype
    ):
        return _chosen("square", operands[0])
    operands = _tensors(operands, dtypes, device)
    if name != "matmul":
        _check_broadcast(name, operands)
    return primitive, *operands


_LOOSE = {bool: np.dtype(bool), int: int, float: float}


def elementwise(name: str, *operands: Any) -> Tensor:
    return apply(*_chosen(name, *operands))


def _unary(name: str) -> Callable[[Any], Tensor]:
    return lambda x: elementwise(name, x)


def _binary(name: str) -> Callable[[Tensor, Any], Tensor]:
    return binary(functools.partial(_chosen, name))


def _both(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    return _binary(name), binary(functools.partial(_chosen, name), is_reflected=True)


def _product(*transposed: bool) -> Callable[[Tensor, Any], Tensor]:
    def choose(*given: Any) -> Any:
        a, b = map(as_tensor, _together("matmul", given)[1])
        return rules.matmul(a._kind, b._kind, (transposed[0], transposed[1])), a, b

    return binary(choose)


def _reduction(name: str) -> Callable[..., Tensor]:
    def method(x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        axes = rules.axes_of(axis, x.ndim)
        sizes = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
        if len(axes) == x.ndim:  # one kernel then serves every rank
            x, axes = x.reshape(x.size), (0,)
        elif name.startswith("arg") and len(axes) != 1:
            raise InputError(f"{name} takes one axis, or None for all")
        return apply(rules.reduction(name, x._kind, axes), x).reshape(sizes)

    return method


class Tensor(values.Value):
    """A tensor is an array on a device that never changes. It is a copy of what it is made from."""

    __slots__ = ()

    def __new__(cls, array: Any, device: Any = None) -> Tensor:
        if isinstance(array, Tensor):
            return array.detach().to(device or array.device)
        return values.made(
            cls, *storage.copied(arrays.as_tensor(array), storage.present(device or HOST))
        )

    def __reduce__(self) -> Any:
        return Tensor, (self.np(), self._kind.device)

    def __repr__(self) -> str:
        text = (
            str(self._kind)
            if self._kind.is_traced
            else np.array2string(on_host(self), prefix=" " * 7)
        )
        return f"Tensor({text}, {self.dtype}, {self.device})"

    @property
    def shape(self) -> Shape:
        return self._kind.shape

    @property
    def dtype(self) -> Any:
        return self._kind.dtype

    @property
    def device(self) -> Device:
        return devices.device(self._kind.device)

    @property
    def ndim(self) -> int:
        return len(self._kind.shape)

    @property
    def size(self) -> int:
        return self._kind.size

    def to(self, device: Any) -> Tensor:
        """Return the tensor on a device, or with a warning on the CPU if that is absent."""
        return values.moved(self, storage.present(device))

    def cpu(self) -> Tensor:
        return self.to(HOST)

    def cuda(self, index: int = 0) -> Tensor:
        return self.to(devices.device("cuda", index))

    def numpy(self) -> Any:
        """Return a copy on the host."""
        return np.array(on_host(self), copy=is_cpu(self._kind.device) or None)

    def item(self) -> Any:
        if self.size != 1:
            raise InputError(f"{self._kind} is not a single number: reduce it first")
        return on_host(self).item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *given: Any, **options: Any) -> Any:
        names = [name for name, known in rules.UFUNCS.items() if known is ufunc]
        is_ours = names and method == "__call__" and not options
        return elementwise(names[0], *given) if is_ours else NotImplemented

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.device_type, 0 if is_cpu(self._kind.device) else self.device.index

    def __dlpack__(self, **options: Any) -> Any:
        return self._elements().__dlpack__(**options)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    __hash__ = object.__hash__
    __add__, __radd__ = _both("add")
    __sub__, __rsub__ = _both("subtract")
    __mul__, __rmul__ = _both("multiply")
    __truediv__, __rtruediv__ = _both("divide")
    __floordiv__, __rfloordiv__ = _both("floor_divide")
    __mod__, __rmod__ = _both("floor_mod")
    __pow__, __rpow__ = _both("power")
    __matmul__, __rmatmul__ = _both("matmul")
    __and__, __rand__ = _both("bitwise_and")
    __or__, __ror__ = _both("bitwise_or")
    __xor__, __rxor__ = _both("bitwise_xor")
    __eq__: Any = _binary("equal")
    __ne__: Any = _binary("not_equal")
    __lt__, __le__, __gt__, __ge__ = map(_binary, "less less_equal greater greater_equal".split())
    maximum, minimum = _binary("maximum"), _binary("minimum")
    mm_nn, mm_nt, mm_tn = _product(False, False), _product(False, True), _product(True, False)

    __neg__, __invert__, __abs__ = map(_unary, ("negative", "bitwise_not", "abs"))
    abs, neg, sign, relu, sqrt, rsqrt = map(_unary, "abs negative sign relu sqrt rsqrt".split())
    exp, log, log2, log10, log1p, erf = map(_unary, "exp log log2 log10 log1p erf".split())
    sin, cos, tan, asin, acos, atan = map(_unary, "sin cos tan asin acos atan".split())
    sinh, cosh, tanh, sigmoid = map(_unary, "sinh cosh tanh sigmoid".split())
    floor, ceil, round, isnan, isinf = map(_unary, "floor ceil round isnan isinf".split())
    sum, prod, mean, max, min = map(_reduction, "sum prod mean max min".split())
    all, any, argmax, argmin = map(_reduction, "all any argmax argmin".split())

    def __pos__(self) -> Tensor:
        return self

    def var(self, axis: Any = None, keepdims: bool = False, ddof: float = 0) -> Tensor:
        if self.dtype == np.float16:  # the sum of its squares would overflow
            return self.astype(np.float32).var(axis, keepdims, ddof).astype(self.dtype)
        count = math.prod(self.shape[i] for i in rules.axes_of(axis, self.ndim))
        centred = self - self.mean(axis, keepdims=True)
        return (centred * centred).sum(axis, keepdims) / (count - ddof if count > ddof else 0)

    def std(self, axis: Any = None, keepdims: bool = False, ddof: float = 0) -> Tensor:
        if self.dtype == np.float16:
            return self.astype(np.float32).std(axis, keepdims, ddof).astype(self.dtype)
        return self.var(axis, keepdims, ddof).sqrt()

    def astype(self, dtype: Any) -> Tensor:
        new = arrays.as_dtype(dtype)
        return self if new == self.dtype else apply(rules.typed("copy", (new, new)), self)

    def reshape(self, *shape: Any) -> Tensor:
        given = shape[0] if len(shape) == 1 else shape
        return values.reshaped(self, rules.reshaped(self._kind, given))

    def transpose(self, *axes: Any) -> Tensor:
        given = axes[0] if len(axes) == 1 else axes or None
        order = rules.axes_of(given, self.ndim)[:: -1 if given is None else 1]
        if len(order) != self.ndim:
            raise InputError(f"{given} is not an order of {self.ndim} axes")
        if list(order) == sorted(order):
            return self
        return apply(rules.typed("transpose", (self.dtype, self.dtype), order), self)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def broadcast_to(self, shape: Any) -> Tensor:
        sizes = rules.sizes_of(shape)
        return self if sizes == self.shape else apply(rules.broadcast(self._kind, sizes), self)

    def broadcast_like(self, other: Any) -> Tensor:
        return self.broadcast_to(other.shape if hasattr(other, "shape") else np.shape(other))

    def __getitem__(self, key: Any) -> Tensor:
        items = rules.spelled_out(key, self._kind)
        if listed := [i for i, x in enumerate(items) if isinstance(x, Tensor | list | np.ndarray)]:
            return self._take(items, listed[0])
        if True in (isinstance(item, bool | np.bool) for item in items):
            raise InputError("a subscript can't be a bool")
        cut, shape = rules.subscript(self._kind, items)
        return values.reshaped(apply(cut, self) if cut else self, shape)

    def _take(self, items: list[Any], axis: int) -> Tensor:
        _, (_, indices) = _together("a subscript", [self, items[axis]])
        items[axis] = slice(None)
        if indices.dtype.kind not in "iu" or {type(x) for x in items} - {slice, type(None)}:
            raise InputError("an array in a subscript must be of integers, with only slices beside")
        return apply(rules.take(axis), self[tuple(items)], indices)

    def detach(self) -> Tensor:
        """Return the same values, with no record of how they were made."""
        data = (None, (self,)) if self._kind.is_traced else self._data
        return values.made(Tensor, data, self._kind)

    def grad(self, *inputs: Tensor) -> Callable[..., Any]:
        """Return a function from this tensor's gradient, by default ones, to each input's."""
        for x in (self, *inputs):
            if not (inputs and isinstance(x, Tensor) and x.dtype.kind == "f"):
                raise InputError("grad is of a float Tensor, by one or more others")
        if self._record is None and id(self) not in map(id, inputs):
            raise InputError("this tensor has no record: it is an input, or was made in no_grad()")

        def backward(head: Any = None) -> Any:
            head = filled(self, 1) if head is None else as_tensor(head)
            if head.shape != self.shape:
                raise InputError(f"the gradient of {self._kind} can't have the shape {head.shape}")
            head = values.moved(head, self._kind.device).astype(self.dtype)
            pairs = zip(tape.gradients(self, head, inputs), inputs, strict=True)
            found = tuple(filled(x, 0) if each is None else each for each, x in pairs)
            return found if inputs[1:] else found[0]

        return backward

    np = to_host = numpy


def as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(value)


def filled(like: Tensor, value: float) -> Tensor:
    return Tensor(np.full(like.shape, value, like.dtype), like._kind.device)


def where(condition: Any, a: Any, b: Any) -> Tensor:
    device, given = _together("where", (condition, a, b))
    dtype = np.result_type(*(x.dtype if isinstance(x, Tensor) else x for x in given[1:]))
    types = np.dtype(bool), dtype, dtype, dtype
    _check_broadcast("where", operands := _tensors(given, types, device))
    return apply(rules.typed("where", types), *operands)


def concatenate(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    if not isinstance(tensors, list | tuple) or not tensors:
        raise InputError("concatenate takes a list of at least one tensor")
    operands = list(map(as_tensor, _together("concatenate", tensors)[1]))
    dtype, (at,) = (
        np.result_type(*(x.dtype for x in operands)),
        rules.axes_of([axis], operands[0].ndim),
    )
    primitive: Primitive = rules.concatenate(dtype, at)
    return apply(primitive, *operands)
