"""This module defines the operators that make, reshape, cut and join tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from topi_ext import sizes
from tvmsched.errors import ModelError
from tvmsched.frontends.ops.table import OPERATORS, Tensor, Writer, ints, listed, one_of, operator
from tvmsched.runtime.devices.arrays import as_dtype


def shaped(g: Writer, data: Tensor, shape: Any) -> Tensor:
    return g.Reshape(data, ints(shape), allowzero=1)


def _decoded(shape: Sequence[Any], newshape: Sequence[Any], allowzero: bool) -> list[Any]:
    old, codes, found = iter(shape), iter(newshape), list[Any]()
    try:
        for code in codes:
            if code == -2:
                found += old
            elif code == -3:
                found.append(next(old) * next(old))
            elif code == -4:
                size, a, b = next(old), next(codes), next(codes)
                found += [size // b if a == -1 else a, size // a if b == -1 else b]
            else:
                keeps = code == 0 and not allowzero
                size = next(old) if keeps else next(old, 0)
                found.append(size if keeps else code)
    except StopIteration:
        raise ModelError(f"the shape {newshape} needs more axes than {shape} has") from None
    return found


@operator("reshape")
def reshape(g: Writer, data: Tensor, newshape: Any, *, allowzero: bool = False) -> Tensor:
    """Reshape `data` to `newshape`, which may hold special codes.

    0 keeps an axis, -1 is what is left, -2 keeps the rest, -3 joins two axes, and -4 splits one.
    """
    return _resized(g, data, _decoded(data.shape, listed(newshape), allowzero))


@operator("reverse_reshape")
def reverse_reshape(g: Writer, data: Tensor, newshape: Any) -> Tensor:
    """Reshape as `reshape` does, but read the codes from the last axis."""
    return _resized(g, data, _decoded(data.shape[::-1], listed(newshape)[::-1], False)[::-1])


def _resized(g: Writer, data: Tensor, shape: list[Any]) -> Tensor:
    if -1 not in shape and math.prod(shape) != math.prod(data.shape):
        raise ModelError(f"{data.shape} can't be reshaped to {tuple(shape)}")
    return shaped(g, data, shape)


@operator("reshape_like", 2)
def reshape_like(
    g: Writer,
    data: Tensor,
    like: Tensor,
    *,
    lhs_begin: int = 0,
    lhs_end: int | None = None,
    rhs_begin: int = 0,
    rhs_end: int | None = None,
) -> Tensor:
    """Replace a range of the axes of `data` by a range of those of `like`."""
    shape = list(data.shape)
    shape[lhs_begin:lhs_end] = like.shape[rhs_begin:rhs_end]
    return _resized(g, data, shape)


@operator("transpose")
def transpose(g: Writer, data: Tensor, axes: Any = None) -> Tensor:
    order = list(map(data.axis, axes)) if axes else list(range(data.rank))[::-1]
    if sorted(order) != list(range(data.rank)):
        raise ModelError(f"{axes} is not an order of {data.rank} axes")
    return g.Transpose(data, perm=order) if order else data


@operator("expand_dims")
def expand_dims(g: Writer, data: Tensor, axis: int, num_newaxis: int = 1) -> Tensor:
    at = data.axis(axis, 1)
    return shaped(g, data, [*data.shape[:at], *[1] * num_newaxis, *data.shape[at:]])


@operator("squeeze")
def squeeze(g: Writer, data: Tensor, axis: Any = None) -> Tensor:
    axes = [i for i, n in enumerate(data.shape) if n == 1] if axis is None else listed(axis)
    return g.Squeeze(data, ints(axes)) if axes else data


@operator("broadcast_to")
def broadcast_to(g: Writer, data: Tensor, shape: Any) -> Tensor:
    result = g.Expand(data, ints(shape))
    if list(result.shape) != listed(shape):
        raise ModelError(f"{data.shape} doesn't broadcast to {shape}")
    return result


def _fields(data: Any) -> list[Tensor]:
    if not isinstance(data, list) or not data:
        raise ModelError("it takes a list or Tuple of at least one tensor")
    return data


operator("concatenate")(lambda g, data, axis: g.Concat(*_fields(data), axis=axis))


@operator("stack")
def stack(g: Writer, data: list[Tensor], axis: int) -> Tensor:
    return g.Concat(*(g.Unsqueeze(each, ints(axis)) for each in _fields(data)), axis=axis)


def _parts(_: Any, attributes: Any) -> int:
    cuts = attributes["indices_or_sections"]
    return len(cuts) + 1 if isinstance(cuts, tuple) else int(cuts)


@operator("split", results=_parts)
def split(g: Writer, data: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    size, cuts = data.shape[data.axis(axis)], indices_or_sections
    if not isinstance(cuts, tuple):
        if cuts < 1 or size % cuts:
            raise ModelError(f"{size} doesn't split into {cuts} equal parts")
        size, cuts = size // cuts * cuts, [size // cuts * i for i in range(1, cuts)]
    # A comparison tells the importer what it may assume of a symbolic size, where `min` would not.
    ends = [0, *(end if end <= data.shape[axis] else size for end in (*cuts, size))]
    return [g.Slice(data, *map(ints, (*span, axis))) for span in itertools.pairwise(ends)]


def cut(g: Writer, data: Tensor, axis: int, *span: Any) -> Tensor:
    """Slice one axis as Python does, given a start, a stop and perhaps a step."""
    (start, stop, step), size = (*span, None)[:3], data.shape[data.axis(axis)]
    if sizes.is_fixed(size, start, stop, step):
        kept = range(size)[start:stop:step]
        end = kept.stop if kept.stop >= 0 else -size - 1
        bounds = (kept.start, end, axis, kept.step) if kept else (0, 0, axis, 1)
    elif (step := 1 if step is None else step) > 0:
        bounds = start or 0, size if stop is None else stop, axis, step
    elif start is not None and start < -size:
        bounds = 0, 0, axis, 1
    else:
        bounds = -1 if start is None else start, -size - 1 if stop is None else stop, axis, step
    return g.Slice(data, *map(ints, bounds))


@operator("strided_slice")
def strided_slice(
    g: Writer,
    data: Tensor,
    begin: Any,
    end: Any,
    strides: Any = None,
    axes: Any = None,
    *,
    slice_mode: str = "end",
) -> Tensor:
    """Slice as Python does, with None for an open end. Axes that are left out are kept whole.

    In the `slice_mode` "size", `end` holds lengths, where a negative one means all the rest.
    """
    count = max(len(listed(begin)), len(listed(end)))
    spans = list(itertools.zip_longest(listed(begin), listed(end), listed(strides, count)))
    for axis, span in zip(range(len(spans)) if axes is None else axes, spans, strict=True):
        if one_of("slice_mode", slice_mode, ("end", "size")) == "size":
            data = cut(g, data, axis, span[0], None)
            span = (0, None if span[1] is None or span[1] < 0 else span[1], 1)
        data = cut(g, data, axis, *span)
    return data


@operator("slice_like", 2)
def slice_like(g: Writer, data: Tensor, shape_like: Tensor, axes: Any = None) -> Tensor:
    for axis in map(data.axis, axes or range(min(data.rank, shape_like.rank))):
        if (size := shape_like.shape[axis]) > data.shape[axis]:
            raise ModelError(f"{shape_like.shape} is larger than {data.shape} on axis {axis}")
        data = cut(g, data, axis, 0, size)
    return data


@operator("reverse")
def reverse(g: Writer, data: Tensor, axis: int) -> Tensor:
    return g.Slice(data, *map(ints, (-1, -data.shape[data.axis(axis)] - 1, axis, -1)))


@operator("tile")
def tile(g: Writer, data: Tensor, reps: Any) -> Tensor:
    extra = len(listed(reps)) - data.rank
    return g.Tile(shaped(g, data, [*[1] * extra, *data.shape]), ints([1] * -extra + listed(reps)))


@operator("repeat")
def repeat(g: Writer, data: Tensor, repeats: int, axis: int) -> Tensor:
    at = data.axis(axis)
    before, size, after = data.shape[:at], data.shape[at], data.shape[at + 1 :]
    spread = g.Expand(g.Unsqueeze(data, ints(at + 1)), ints([*before, size, repeats, *after]))
    return shaped(g, spread, [*before, size * repeats, *after])


def _filled(g: Writer, value: Any, shape: Any, dtype: Any) -> Tensor:
    return g.Expand(g.scalar(value, as_dtype(dtype).name), ints(shape))


operator("zeros", 0)(lambda g, shape, dtype="float32": _filled(g, 0, shape, dtype))
operator("ones", 0)(lambda g, shape, dtype="float32": _filled(g, 1, shape, dtype))
operator("zeros_like")(lambda g, data: _filled(g, 0, data.shape, data.dtype))
operator("ones_like")(lambda g, data: _filled(g, 1, data.shape, data.dtype))
operator("full")(
    lambda g, fill_value, shape=(), dtype=None: g.Expand(g.cast(fill_value, dtype), ints(shape))
)
operator("full_like", 2)(
    lambda g, data, fill_value: g.Expand(g.cast(fill_value, data.dtype), ints(data.shape))
)
operator("broadcast_to_like", 2)(
    lambda g, data, broadcast_type: broadcast_to(g, data, broadcast_type.shape)
)
operator("shape_of")(lambda g, data, dtype="int32": g.cast(g.constant(ints(data.shape)), dtype))
operator("ndarray_size")(lambda g, data, dtype="int32": g.scalar(math.prod(data.shape), dtype))


@operator("collapse_sum_to")
def collapse_sum_to(g: Writer, data: Tensor, shape: Any) -> Tensor:
    """Sum `data` over the axes on which `shape` would be broadcast to it."""
    due = [*[1] * (data.rank - len(listed(shape))), *listed(shape)]
    if sizes.broadcast(due, data.shape) != data.shape:
        raise ModelError(f"{shape} doesn't broadcast to {data.shape}")
    axes = [i for i, size in enumerate(due) if size != data.shape[i]]
    return shaped(g, OPERATORS["sum"](g, data, axes), shape)


operator("collapse_sum_like", 2)(
    lambda g, data, collapse_type: collapse_sum_to(g, data, collapse_type.shape)
)


def counting(g: Writer, size: Any, after: int = 0) -> Tensor:
    """Return the int64s from 0 up to `size`, with `after` axes of one element behind them."""
    numbers = g.Range(*(g.scalar(x, "int64") for x in (0, size, 1)))
    return shaped(g, numbers, [size, *[1] * after]) if after else numbers


@operator("arange", 0)
def arange(
    g: Writer, start: Any, stop: Any = None, step: Any = 1, dtype: Any = "float32"
) -> Tensor:
    bounds = (*((0, start) if stop is None else (start, stop)), 1 if step is None else step)
    if sizes.is_fixed(*(bounds := tuple(listed(x)[0] for x in bounds))):
        return g.constant(np.arange(*bounds).astype(as_dtype(dtype)))
    working = "float64" if any(isinstance(x, float) for x in bounds) else "int64"
    return g.cast(g.Range(*(g.scalar(x, working) for x in bounds)), dtype)


@operator("meshgrid", results=lambda operands, _: len(operands[0]))
def meshgrid(g: Writer, data: list[Tensor], indexing: str = "ij") -> list[Tensor]:
    places = list(range(len(_fields(data))))
    if one_of("indexing", indexing, ("ij", "xy")) == "xy" and len(data) > 1:
        places[:2] = 1, 0
    shape = [math.prod(data[i].shape) for i in places]
    return [
        g.Expand(shaped(g, x, [shape[at], *[1] * (len(data) - at - 1)]), ints(shape))
        for x, at in zip(data, places, strict=True)
    ]


@operator("if", 3)
def choose(g: Writer, condition: Tensor, first: Any, second: Any) -> Any:
    """Return one of two values of one type, both of which have been computed."""
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return [choose(g, condition, *pair) for pair in zip(first, second, strict=True)]
    if isinstance(first, list) or isinstance(second, list) or first.shape != second.shape:
        raise ModelError("both branches must give the same shapes")
    return g.Where(g.cast(shaped(g, condition, []), "bool"), first, second)
