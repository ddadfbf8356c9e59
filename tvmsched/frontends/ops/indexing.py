"""This module defines the operators that read or write by computed indices, and those that sort."""

from __future__ import annotations

import math
from typing import Any

from topi_ext import sizes
from tvmsched.errors import ModelError
from tvmsched.frontends.ops.table import (
    OPERATORS,
    Shortened,
    Tensor,
    Writer,
    as_scalar,
    ints,
    listed,
    one_of,
    operator,
)
from tvmsched.frontends.ops.transform import counting, cut, shaped, strided_slice

_REDUCTIONS = {"update": "none"} | {x: x for x in ("add", "mul", "min", "max")}


def _indices(g: Writer, indices: Tensor) -> Tensor:
    if "int" not in indices.dtype:
        raise ModelError(f"the indices are integers, not {indices.dtype}")
    return g.cast(indices, "int64")


def in_range(g: Writer, indices: Tensor, size: Any) -> Tensor:
    """Return indices that are safe to read by. A call in which one is out of range is refused."""
    return g.cast(g.Gather(counting(g, size), g.cast(indices, "int64")), indices.dtype)


def _flat(g: Writer, data: Tensor) -> Tensor:
    return shaped(g, data, math.prod(data.shape))


def _first_last(g: Writer, indices: Tensor) -> Tensor:
    """Move to the end the first axis, along which Relay lists an element's coordinates."""
    return g.Transpose(_indices(g, indices), perm=[*range(1, indices.rank), 0])


@operator("take", 2)
def take(
    g: Writer,
    data: Tensor,
    indices: Tensor,
    axis: int | None = None,
    mode: str = "clip",
    *,
    batch_dims: int = 0,
) -> Tensor:
    """Gather elements. Indices out of range are clipped, wrapped, or with mode "fast" refused."""
    if mode not in ("clip", "wrap", "fast") or "int" not in indices.dtype:
        raise ModelError("the indices are integers, and the mode is clip, wrap or fast")
    data = _flat(g, data) if axis is None else data
    size, indices = data.shape[at := data.axis(axis or 0)], g.cast(indices, "int64")
    if mode != "fast" and size:
        indices = g.Clip(indices, 0, size - 1) if mode == "clip" else g.Mod(indices, size)
    if not batch_dims:
        return g.Gather(data, indices, axis=at)
    batch, own = indices.shape[:batch_dims], indices.shape[batch_dims:]
    if len(batch) > at or data.shape[: len(batch)] != batch:
        raise ModelError(f"{data.shape} doesn't begin with the batch {batch} before axis {at}")
    places = shaped(g, indices, [*batch, *[1] * (at - len(batch)), -1, *[1] * (data.rank - at - 1)])
    before, after = data.shape[:at], data.shape[at + 1 :]
    places = g.Expand(places, ints([*before, math.prod(own), *after]))
    return shaped(g, g.GatherElements(data, places, axis=at), [*before, *own, *after])


@operator("gather", 2)
def gather(g: Writer, data: Tensor, indices: Tensor, axis: int) -> Tensor:
    return g.GatherElements(data, _indices(g, indices), axis=axis)


@operator("gather_nd", 2)
def gather_nd(
    g: Writer, data: Tensor, indices: Tensor, batch_dims: int = 0, index_rank: Any = None
) -> Tensor:
    if index_rank is not None and indices.shape[0] != index_rank:
        raise ModelError(f"the indices have {indices.shape[0]} coordinates, not {index_rank}")
    return g.GatherND(data, _first_last(g, indices), batch_dims=batch_dims)


@operator("adv_index")
def adv_index(g: Writer, inputs: list[Tensor]) -> Tensor:
    """Index the first of `inputs` by the others, as NumPy does by arrays of integers."""
    data, *indices = inputs
    shape = ints(sizes.broadcast(*(x.shape for x in indices)))
    spread = [g.Expand(_indices(g, x), shape) for x in indices]
    return g.GatherND(data, OPERATORS["stack"](g, spread, -1))


@operator("scatter_elements", 3)
def scatter_elements(
    g: Writer,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    reduction: str = "update",
) -> Tensor:
    if updates.shape != indices.shape:
        updates = OPERATORS["slice_like"](g, updates, indices)
    how = one_of("reduction", reduction, _REDUCTIONS)
    return g.ScatterElements(data, _indices(g, indices), updates, axis=axis, reduction=how)


operator("scatter", 3)(
    lambda g, data, indices, updates, axis: scatter_elements(g, data, indices, updates, axis)
)
operator("scatter_add", 3)(
    lambda g, data, indices, updates, axis: scatter_elements(g, data, indices, updates, axis, "add")
)


@operator("scatter_nd", 3)
def scatter_nd(
    g: Writer, data: Tensor, indices: Tensor, updates: Tensor, mode: str = "update"
) -> Tensor:
    how = one_of("mode", mode, _REDUCTIONS)
    return g.ScatterND(data, _first_last(g, indices), updates, reduction=how)


@operator("strided_set", 2)
def strided_set(
    g: Writer, data: Tensor, v: Tensor, begin: Any, end: Any, strides: Any = None
) -> Tensor:
    """Return `data` with `v` in the place of a slice."""
    places = shaped(g, counting(g, math.prod(data.shape)), data.shape)
    places = strided_slice(g, places, begin, end, strides)
    given = places, OPERATORS["broadcast_to"](g, v, places.shape)
    return shaped(g, g.ScatterElements(*(_flat(g, x) for x in (data, *given))), data.shape)


@operator("invert_permutation")
def invert_permutation(g: Writer, data: Tensor) -> Tensor:
    (size,) = data.shape
    return g.ScatterElements(data, _indices(g, data), g.cast(counting(g, size), data.dtype))


@operator("segment_sum", 2)
def segment_sum(g: Writer, data: Tensor, segment_ids: Tensor, num_segments: Any) -> Tensor:
    """Add each row of `data` into the row of the result that its id names."""
    zeros = OPERATORS["zeros"](g, [*listed(num_segments), *data.shape[1:]], data.dtype)
    return g.ScatterND(zeros, g.Unsqueeze(_indices(g, segment_ids), ints(1)), data, reduction="add")


@operator("one_hot", either="on_value off_value")
def one_hot(
    g: Writer, indices: Tensor, on_value: Any, off_value: Any, depth: Any, axis: int, dtype: str
) -> Tensor:
    at, (depth,) = indices.axis(axis, 1), listed(depth)
    places = g.Unsqueeze(g.cast(indices, "int64"), ints(at))
    is_hot = g.Equal(places, counting(g, depth, indices.rank - at))
    return g.Where(is_hot, *(as_scalar(g, x, dtype) for x in (on_value, off_value)))


def _lengths(g: Writer, lengths: Tensor, data: Tensor, axis: int) -> Tensor:
    """Shape a length for each position on the batch's axis to broadcast against `data`."""
    if lengths.shape != (size := data.shape[data.axis(axis)],):
        raise ModelError(f"a batch of {size} needs as many lengths, not the shape {lengths.shape}")
    return shaped(g, lengths, [size, *[1] * (data.rank - data.axis(axis) - 1)])


@operator("sequence_mask", 2)
def sequence_mask(
    g: Writer, data: Tensor, valid_length: Tensor, mask_value: float = 0, axis: int = 0
) -> Tensor:
    """Replace what lies past each sequence's length. Axes 0 and 1 are the steps and the batch."""
    steps = counting(g, data.shape[one_of("axis", axis, (0, 1))], data.rank - axis - 1)
    lengths = _lengths(g, valid_length, data, 1 - axis)
    steps = g.cast(steps, lengths.dtype) if "float" in lengths.dtype else steps
    return g.Where(g.Less(steps, g.cast(lengths, steps.dtype)), data, mask_value)


@operator("reverse_sequence", 2)
def reverse_sequence(
    g: Writer, data: Tensor, seq_lengths: Tensor, seq_axis: int = 1, batch_axis: int = 0
) -> Tensor:
    size = data.shape[at := data.axis(seq_axis)]
    steps = counting(g, size, data.rank - at - 1)
    lengths = g.Clip(_lengths(g, _indices(g, seq_lengths), data, batch_axis), 0, size)
    places = g.Where(g.Less(steps, lengths), g.Sub(g.Sub(lengths, 1), steps), steps)
    return g.GatherElements(data, g.Expand(places, ints(data.shape)), axis=at)


@operator("matrix_set_diag", 2)
def matrix_set_diag(
    g: Writer, data: Tensor, diagonal: Tensor, k: Any = 0, align: str = "RIGHT_LEFT"
) -> Tensor:
    """Replace the diagonal `k`, or a range of them, which `diagonal` lists from the highest.

    `align` says at which end of its row a short diagonal lies, above the main one and below it.
    """
    one_of("align", align, ("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"))
    (low, high), (*batch, rows, columns) = listed(k, 2), data.shape
    longest = sizes.minimum(rows + min(high, 0), columns - max(low, 0))
    due = (*batch, *[high - low + 1] * (high != low), longest)
    if diagonal.shape != due:
        raise ModelError(f"the diagonals {k} of {data.shape} need {due}, not {diagonal.shape}")
    row, column = counting(g, rows, 1), counting(g, columns)
    offset = g.Sub(column, row)
    length = g.Min(g.Add(g.Min(offset, 0), rows), g.Sub(columns, g.Max(offset, 0)))
    above, below = (g.scalar(int(x == "RIGHT"), "int64") for x in align.split("_"))
    spare = g.Mul(g.Sub(longest, length), g.Where(g.Less(offset, 0), below, above))
    place = g.Add(g.Mul(g.Sub(high, offset), longest), g.Add(g.Min(row, column), spare))
    is_set = g.Equal(g.Clip(offset, low, high), offset)
    values = shaped(g, diagonal, [*batch, (high - low + 1) * longest])
    return g.Where(is_set, g.Gather(values, g.Where(is_set, place, 0), axis=-1), data)


operator("trilu", either="k")(
    lambda g, data, k, upper=True: g.Trilu(data, as_scalar(g, k, "int64"), upper=int(upper))
)


def strides_of(g: Writer, shape: Tensor) -> Tensor:
    """Return the row-major strides of a shape that is held in a vector."""
    backwards = cut(g, g.cast(shape, "int64"), 0, None, None, -1)
    return cut(g, OPERATORS["cumprod"](g, backwards, 0, exclusive=True), 0, None, None, -1)


@operator("unravel_index", 2)
def unravel_index(g: Writer, indices: Tensor, shape: Tensor) -> Tensor:
    """Return the coordinates of flat indices, along a new first axis."""
    column = [*shape.shape, *[1] * indices.rank]
    steps, extents = (shaped(g, x, column) for x in (strides_of(g, shape), g.cast(shape, "int64")))
    return g.cast(g.Mod(g.Div(_indices(g, indices), steps), extents), indices.dtype)


@operator("argwhere", shortens=True)
def argwhere(g: Writer, condition: Tensor) -> Tensor | Shortened:
    """Return a row of int32 coordinates for each element that isn't zero."""
    if 0 in condition.shape:
        return OPERATORS["zeros"](g, [0, condition.rank], "int32")
    places, count = g.Padded(condition, function="NonZero", outputs=2)
    return Shortened(g.cast(g.Transpose(places, perm=[1, 0]), "int32"), count)


@operator("unique", results=lambda _, attributes: 4 + bool(attributes["return_counts"]))
def unique(
    g: Writer, data: Tensor, is_sorted: bool = True, return_counts: bool = False
) -> list[Tensor]:
    """Find a vector's distinct values.

    Returns them, where each first is, which of them each element is, how many there are, and
    perhaps how often each occurs. Only that many of the first two and the last are meaningful.
    """
    if data.shape == (0,):
        found = [data, data, data, data, g.constant(ints(0))]
    else:
        found = g.Padded(data, function="Unique", sorted=int(is_sorted), outputs=5)
    firsts, inverse, counts, count = (g.cast(x, "int32") for x in found[1:])
    return [found[0], firsts, inverse, count, *[counts] * bool(return_counts)]


@operator("topk", results=lambda _, attributes: 2 * (attributes["ret_type"] == "both"))
def topk(
    g: Writer,
    data: Tensor,
    k: Any = 1,
    axis: int = -1,
    ret_type: str = "both",
    is_ascend: bool = False,
    dtype: str = "int32",
) -> Any:
    """Return the first `k` of the sorted "values", their "indices" or "both". All if `k` < 1."""
    size, (k,) = data.shape[data.axis(axis)], listed(k)
    count = ints(size if k < 1 else sizes.minimum(k, size))
    values, places = g.TopK(data, count, axis=axis, largest=int(not is_ascend), outputs=2)
    results = {"values": values, "indices": g.cast(places, dtype)}
    return one_of("ret_type", ret_type, results | {"both": list(results.values())})


operator("sort")(lambda g, data, axis=-1, is_ascend=1: topk(g, data, 0, axis, "values", is_ascend))
operator("argsort")(
    lambda g, data, axis=-1, is_ascend=1, dtype="int32": topk(
        g, data, 0, axis, "indices", is_ascend, dtype
    )
)


@operator("searchsorted", 2)
def searchsorted(
    g: Writer, sorted_sequence: Tensor, values: Tensor, right: bool = False, dtype: str = "int32"
) -> Tensor:
    *batch, length = sorted_sequence.shape
    if values.dtype != sorted_sequence.dtype or (batch and tuple(batch) != values.shape[:-1]):
        raise ModelError(f"{values.dtype}{values.shape} doesn't fit {sorted_sequence.shape}")
    rows, count = math.prod(batch), values.shape[-1] if batch else math.prod(values.shape)
    operands = shaped(g, sorted_sequence, [rows, length]), shaped(g, values, [rows, count])
    places = g.Search(*operands, function="right" if right else "left")
    return g.cast(shaped(g, places, values.shape), dtype)
