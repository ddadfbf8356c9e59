"""This module defines the operators that make, reshape, cut and join tensors."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from tvmsched.errors import ModelError
from tvmsched.frontends.ops.table import Tensor, Writer, ints, listed, operator
from tvmsched.runtime.devices.arrays import as_dtype


def shaped(g: Writer, data: Tensor, shape: Any) -> Tensor:
    return g.Reshape(data, ints(shape), allowzero=1)


@operator("reshape")
def reshape(g: Writer, data: Tensor, newshape: Any) -> Tensor:
    """Reshape `data` to `newshape`, which may hold special codes.

    0 keeps an axis, -1 is what is left, -2 keeps the rest, -3 joins two axes, and -4 splits one.
    """
    old, codes, sizes = iter(data.shape), iter(listed(newshape)), list[int]()
    try:
        for code in codes:
            if code == -2:
                sizes += old
            elif code == -3:
                sizes.append(next(old) * next(old))
            elif code == -4:
                size, a, b = next(old), next(codes), next(codes)
                sizes += [size // b if a == -1 else a, size // a if b == -1 else b]
            else:
                size = next(old) if code == 0 else next(old, 0)
                sizes.append(code or size)
    except StopIteration:
        raise ModelError(f"the shape {newshape} needs more axes than {data.shape} has") from None
    return shaped(g, data, sizes)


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


@operator("split")
def split(g: Writer, data: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    size, cuts = data.shape[data.axis(axis)], indices_or_sections
    if not isinstance(cuts, tuple):
        if cuts < 1 or size % cuts:
            raise ModelError(f"{size} doesn't split into {cuts} equal parts")
        cuts = [size // cuts * i for i in range(1, cuts)]
    spans = itertools.pairwise((0, *cuts, size))
    return [g.Slice(data, ints(begin), ints(end), ints(axis)) for begin, end in spans]


@operator("strided_slice")
def strided_slice(
    g: Writer, data: Tensor, begin: Any, end: Any, strides: Any = None, axes: Any = None
) -> Tensor:
    """Slice as Python does, with None for an open end. Axes that are left out are kept whole."""
    spans = list(itertools.zip_longest(listed(begin), listed(end), listed(strides)))
    if listed(strides) != [None] and len(listed(strides)) == 1:
        spans = [(first, last, listed(strides)[0]) for first, last, _ in spans]
    for axis, span in zip(range(len(spans)) if axes is None else axes, spans, strict=True):
        kept = range(data.shape[data.axis(axis)])[slice(*span)]
        stop = kept.stop if kept.stop >= 0 else -data.shape[axis] - 1
        bounds = (kept.start, stop, axis, kept.step) if kept else (0, 0, axis, 1)
        data = g.Slice(data, *map(ints, bounds))
    return data


@operator("reverse")
def reverse(g: Writer, data: Tensor, axis: int) -> Tensor:
    return g.Slice(data, *map(ints, (-1, -data.shape[data.axis(axis)] - 1, axis, -1)))


@operator("take", 2)
def take(
    g: Writer, data: Tensor, indices: Tensor, axis: int | None = None, mode: str = "clip"
) -> Tensor:
    """Gather elements. Indices out of range are clipped, wrapped, or with mode "fast" refused."""
    if mode not in ("clip", "wrap", "fast") or "int" not in indices.dtype:
        raise ModelError("the indices are integers, and the mode is clip, wrap or fast")
    data = shaped(g, data, math.prod(data.shape)) if axis is None else data
    size, indices = data.shape[data.axis(axis or 0)], g.cast(indices, "int64")
    if mode != "fast" and size:
        indices = g.Clip(indices, 0, size - 1) if mode == "clip" else g.Mod(indices, size)
    return g.Gather(data, indices, axis=axis or 0)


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
operator("reshape_like", 2)(lambda g, data, like: shaped(g, data, like.shape))
operator("shape_of")(lambda g, data, dtype="int32": g.constant(np.array(data.shape, dtype)))


@operator("arange", 0)
def arange(
    g: Writer, start: Any, stop: Any = None, step: Any = 1, dtype: Any = "float32"
) -> Tensor:
    first, last = (0, start) if stop is None else (start, stop)
    return g.constant(np.arange(first, last, step).astype(as_dtype(dtype)))
