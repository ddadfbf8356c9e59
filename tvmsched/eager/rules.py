"""This module has NumPy's rules for types, axes and subscripts, as primitives over the table."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmsched.eager.kernels import Primitive
from tvmsched.eager.storage import Kind
from tvmsched.errors import BadIndexError, InputError, reason
from tvmsched.frontends.ops import definitions, maths, transform  # noqa: F401  (it fills the table)
from tvmsched.frontends.ops.table import OPERATORS, Tensor, Writer, ints
from tvmsched.runtime.plan import OUT_OF_RANGE, Shape, is_cpu

Operands = Sequence[Tensor]

_SAME = """
    abs acos add asin atan bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos cosh divide equal
    exp floor floor_divide greater greater_equal isinf isnan less less_equal log log10 log2 maximum
    minimum multiply negative not_equal power sign sin sinh sqrt square subtract tan tanh
"""
UFUNCS: dict[str, np.ufunc] = {
    **{name: getattr(np, name, np.invert) for name in _SAME.split()},
    **{"floor_mod": np.remainder, "log1p": np.log1p, "round": np.rint, "matmul": np.matmul},
}
"""This maps the table's names for operators to NumPy's functions."""
_TYPED_LIKE = UFUNCS | dict.fromkeys(("erf", "rsqrt", "sigmoid"), np.exp) | {"relu": np.abs}
_OWN: dict[str, Callable[..., Tensor]] = {
    "log1p": lambda g, x: g.Log1p(x),
    "matmul": lambda g, a, b: g.MatMul(a, b),
    "relu": lambda g, x: g.Where(g.LessOrEqual(x, 0), 0, x),  # its gradient at 0 is 0
    "round": lambda g, x: g.Round(x),
    "square": lambda g, x: g.Mul(x, x),
}


def _typed(g: Writer, given: Operands, name: str, types: Sequence[str], *more: Any) -> Tensor:
    operands = list(map(g.cast, given, types[:-1]))
    if name in ("ceil", "floor") and not types[0].startswith("float"):
        return operands[0]
    if name in ("isinf", "isnan") and not types[0].startswith("float"):
        operands = [g.cast(operands[0], "float32")]
    if name == "bitwise_not" and types[0] == "bool":
        name = "logical_not"
    if name == "power" and "int" in types[0]:  # narrower ones go through floats, which don't wrap
        operands = [g.cast(x, "int64") for x in operands]
    return g.cast((_OWN.get(name) or OPERATORS[name])(g, *operands, *more), types[-1])


@functools.cache
def elementwise(name: str, *given: Any) -> tuple[Primitive, Sequence[np.dtype[Any]]]:
    """Return an element-wise primitive, and the types that it works in.

    `given` has each operand's dtype, or the class of a Python number.
    """
    try:
        types = _TYPED_LIKE[name].resolve_dtypes((*given, None))
    except TypeError as error:
        raise InputError(f"{name}: {reason(error)}") from None
    if len(set(types[:-1])) > 1:
        raise InputError(f"{name} can't take {types[0]} and {types[1]}: convert one with astype")
    return Primitive(name, _typed, (name, tuple(x.name for x in types))), types


def matmul(a: Kind, b: Kind, transposed: tuple[bool, bool]) -> Primitive:
    if not (len(a.shape) > 1 and len(b.shape) > 1):
        raise InputError(f"matmul of matrices can't take {a} and {b}")
    primitive, _ = elementwise("matmul", a.dtype, b.dtype)
    return Primitive("matmul", _matmul, (primitive.attributes[1][0], *transposed))


def _matmul(g: Writer, given: Operands, dtype: str, left: bool, right: bool) -> Tensor:
    operands = (g.cast(x, dtype) for x in given)
    return OPERATORS["nn.matmul"](g, *operands, transpose_a=left, transpose_b=right)


def typed(name: str, types: Sequence[np.dtype[Any]], *attributes: Any) -> Primitive:
    """Make a primitive of a table's operator. `types` has each operand's, then the result's."""
    return Primitive(name, _typed, (name, tuple(x.name for x in types), *attributes))


def axes_of(axis: Any, rank: int) -> tuple[int, ...]:
    try:
        every = range(rank) if axis is None else axis
        return np.lib.array_utils.normalize_axis_tuple(every, rank)
    except (TypeError, ValueError) as error:
        raise InputError(f"bad axis {axis!r}: {error}") from None


def reduction(name: str, x: Kind, axes: tuple[int, ...]) -> Primitive:
    """Return a primitive that reduces `axes`, and keeps each of them with size 1."""
    if name in ("argmax", "argmin", "max", "min") and any(x.shape[i] == 0 for i in axes):
        raise InputError(f"{name} of {x} is over an empty axis")
    if name.startswith("arg"):
        return Primitive(name, _position, ("ArgMax" if name == "argmax" else "ArgMin", *axes))
    dtype = getattr(np.zeros(1, x.dtype), name)().dtype
    is_long = math.prod(x.shape[i] for i in axes) > maths.LONGEST_FLOAT32_SUM
    drifts = is_long and name in ("mean", "sum") and dtype.kind == "f" and is_cpu(x.device)
    return typed(name, (np.dtype(np.float64) if drifts else dtype, dtype), axes, True)


def _position(g: Writer, given: Operands, onnx: str, axis: int) -> Tensor:
    return getattr(g, onnx)(given[0], axis=axis)


def sizes_of(shape: Any) -> Shape:
    try:
        return tuple(map(operator.index, shape if hasattr(shape, "__iter__") else [shape]))
    except TypeError:
        raise InputError(f"a shape is made of integers, not {shape!r}") from None


def reshaped(x: Kind, shape: Any) -> Shape:
    sizes = sizes_of(shape)
    if sizes.count(-1) == 1 and (others := -math.prod(sizes)):
        sizes = tuple(x.size // others if size == -1 else size for size in sizes)
    if math.prod(sizes) != x.size or min(sizes, default=0) < 0:
        raise InputError(f"{x} can't take the shape {shape}")
    return sizes


def reshape(shape: Shape) -> Primitive:
    return Primitive("reshape", lambda g, given: transform.shaped(g, given[0], shape))


def broadcast(x: Kind, shape: Shape) -> Primitive:
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if len(shape) < len(x.shape) or any(a not in (1, b) or b < 0 for a, b in pairs):
        raise InputError(f"{x} doesn't broadcast to {shape}")
    if min(shape) < 0:
        raise InputError(f"the shape {shape} has a negative size")
    return Primitive("broadcast", _broadcast, (), shape)


def _broadcast(g: Writer, given: Operands) -> Tensor:
    return g.Expand(*given)


def concatenate(dtype: np.dtype[Any], axis: int) -> Primitive:
    return Primitive("concatenate", _concatenate, (dtype.name, axis))


def _concatenate(g: Writer, given: Operands, dtype: str, axis: int) -> Tensor:
    return g.Concat(*(g.cast(x, dtype) for x in given), axis=axis)


def take(axis: int) -> Primitive:
    return Primitive("take", _take, (axis,))


def _take(g: Writer, given: Operands, axis: int) -> Tensor:
    return g.Gather(given[0], g.cast(given[1], "int64"), axis=axis)


def spelled_out(key: Any, x: Kind) -> list[Any]:
    """Expand a key to a subscript for each axis, with None for each new axis."""
    items = list(key) if isinstance(key, tuple) else [key]
    dots = [i for i, item in enumerate(items) if item is ...] or [len(items)]
    spare = len(x.shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or dots[1:]:
        raise InputError(f"too many subscripts for {x}")
    items[dots[0] : dots[0] + 1] = [slice(None)] * spare
    return items


def subscript(x: Kind, items: Sequence[Any]) -> tuple[Primitive | None, Shape]:
    """Return the primitive that slices by `items`, if any is needed, and the result's shape."""
    shape, spans, axes = [], {}, enumerate(x.shape)
    for item in items:
        if item is None:
            shape.append(1)
            continue
        axis, size = next(axes)
        try:
            kept: Any = range(size)[item]
        except IndexError:
            raise BadIndexError(OUT_OF_RANGE.format(value=item, size=size)) from None
        except (TypeError, ValueError) as error:
            raise InputError(f"bad subscript {item!r}: {error}") from None
        shape += [len(kept)] if isinstance(kept, range) else []
        kept = (kept or range(0)) if isinstance(kept, range) else range(kept, kept + 1)
        if kept != range(size):
            step = kept.step if len(kept) > 1 else 1
            stop = kept[-1] + (1 if step > 0 else -1) if kept else 0
            spans[axis] = kept.start, stop if stop >= 0 else -size - 1, step
    if not spans:
        return None, tuple(shape)
    starts, stops, steps = zip(*spans.values(), strict=True)
    return Primitive("slice", _slice, (tuple(spans), steps), starts + stops), tuple(shape)


def _slice(g: Writer, given: Operands, axes: Sequence[int], steps: Sequence[int]) -> Tensor:
    bounds = g.Split(given[1], ints([len(axes)] * 2), outputs=2)
    return g.Slice(given[0], *bounds, ints(axes), ints(steps))
