"""These operators are written as loops, since their steps depend on each other."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Expr, Stmt, Var

from topi_ext.math import isnan
from topi_ext.sizes import Extent, is_fixed
from topi_ext.transform import shape_of, size

Combine = Callable[[Expr, Expr], Expr]
# A scan keeps the totals of this many columns at once.
_COLUMNS = 1024


def by_loops(
    write: Callable[..., None],
    inputs: Sequence[te.Tensor],
    outputs: Sequence[tuple[Sequence[Extent], object]],
) -> Any:
    """Return an extern whose `outputs`, each a shape and a dtype, are computed by `write`.

    `write` is given the inputs and then the outputs, and writes one loop around all else.
    """

    def body(read: Sequence[Var], written: Sequence[Var]) -> Stmt:
        with IRBuilder() as builder:
            write(*map(T.buffer_proxy, (*read, *written)))
        return builder.get()

    shapes, dtypes = [list(map(size, x)) for x, _ in outputs], [str(x) for _, x in outputs]
    return te.extern(shapes, list(inputs), body, "loops", dtypes)


def each(extent: Extent | Expr, kind: Callable[..., Any] = T.serial) -> Any:
    return kind(size(0), size(extent))


def cells(count: int, dtype: object = "int64") -> Any:
    return T.buffer_proxy(T.alloc_buffer((count,), str(dtype), scope="local"))


@contextlib.contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def scan(
    x: te.Tensor,
    combine: Combine,
    identity: float,
    *,
    exclusive: bool = False,
    reverse: bool = False,
) -> te.Tensor:
    """Return the running totals along the middle axis of three.

    Floats are totalled in float64, since each step's rounding would otherwise stay in all the rest.
    """
    outer, length, inner = shape_of(x)
    dtype = str(x.dtype)
    wide = "float64" if "float" in dtype else dtype
    width = max(min(inner, _COLUMNS), 1) if is_fixed(inner) else _COLUMNS

    def write(x: Any, results: Any) -> None:
        def at(step: Expr) -> Expr:
            return length - 1 - step if reverse else step

        with each(outer, T.parallel) as o:
            totals = cells(width, wide)
            with each((inner + width - 1) // width) as block:
                is_whole = is_fixed(inner) and inner % width == 0
                first = block * width
                count = width if is_whole else tirx.min(size(width), size(inner) - first)
                with each(count) as j:
                    start = tirx.const(identity, dtype)
                    start = start if exclusive else x[o, at(size(0)), first + j]
                    totals[j], results[o, at(size(0)), first + j] = start.astype(wide), start
                with each(length - 1) as i, each(count) as j:
                    term = x[o, at(i if exclusive else i + 1), first + j]
                    totals[j] = combine(totals[j], term.astype(wide))
                    results[o, at(i + 1), first + j] = totals[j].astype(dtype)

    return by_loops(write, [x], [(shape_of(x), x.dtype)])


def compact(mask: te.Tensor) -> list[te.Tensor]:
    """Return the positions where `mask` is true, padded with its length, and their number."""
    (length,) = shape_of(mask)

    def write(mask: Any, positions: Any, count: Any) -> None:
        with each(1):
            count[0] = size(0)
            with each(length) as i:
                positions[i] = size(length)
                with when(mask[i]):
                    positions[count[0]] = i
                    count[0] = count[0] + 1

    return by_loops(write, [mask], [([length], "int64"), ([1], "int64")])


def scatter(data: te.Tensor, rows: te.Tensor, updates: te.Tensor, combine: Combine) -> te.Tensor:
    """Return the matrix `data`, with each row of `updates` in turn combined into one of `rows`."""
    (height, width), (count,) = shape_of(data), shape_of(rows)

    def write(data: Any, rows: Any, updates: Any, result: Any) -> None:
        with each(1):
            with each(height) as i, each(width) as j:
                result[i, j] = data[i, j]
            with each(count) as i, each(width) as j:
                result[rows[i], j] = combine(result[rows[i], j], updates[i, j])

    return by_loops(write, [data, rows, updates], [((height, width), data.dtype)])


def alike(a: Expr, b: Expr) -> Expr:
    """Return the test that `a` and `b` are equal, or both NaN."""
    is_float = "float" in str(a.ty)
    return tirx.any(tirx.EQ(a, b), tirx.all(isnan(a), isnan(b))) if is_float else tirx.EQ(a, b)


def select(keys: te.Tensor, count: Extent, *floor: te.Tensor, largest: bool) -> te.Tensor:
    """Return the first `count` items of each row of `[rows, items, words]` in order, by heap sort.

    Items compare word by word, with NaN the largest, and then by position. Given a scalar `floor`,
    only those whose first word is above it take part, and the rest of the row is -1.
    """
    rows, items, words = shape_of(keys)

    def write(keys: Any, *others: Any) -> None:
        *floor, heap = others
        with each(rows, T.parallel) as row:
            state = cells(7)
            filled, seen, word, item, place, child, end = range(7)

            def precedes(a: Expr, b: Expr) -> Expr:
                def pair() -> tuple[Expr, Expr]:
                    return keys[row, a, state[word]], keys[row, b, state[word]]

                state[word] = size(0)
                with T.While(tirx.all(state[word] < words - 1, alike(*pair()))):
                    state[word] = state[word] + 1
                high, low = pair() if largest else pair()[::-1]
                beats = tirx.any(high > low, isnan(high)) if "float" in str(high.ty) else high > low
                return tirx.Select(alike(high, low), a < b, beats)

            def sink(new: Expr, start: Expr) -> None:
                """Sift `new` down from `start`, in a heap whose top is the item that comes last."""
                state[item], state[place], state[end] = new, start, state[filled]
                with T.While(2 * state[place] + 1 < state[end]):
                    state[child] = 2 * state[place] + 1
                    with when(state[child] + 1 < state[end]):  # noqa: SIM117  (`precedes` emits)
                        with when(precedes(heap[row, state[child]], heap[row, state[child] + 1])):
                            state[child] = state[child] + 1
                    with T.If(precedes(state[item], heap[row, state[child]])):
                        with T.Then():
                            heap[row, state[place]] = heap[row, state[child]]
                            state[place] = state[child]
                        with T.Else():
                            state[end] = size(0)
                heap[row, state[place]] = state[item]

            def takes_part(i: Expr) -> Expr:
                return keys[row, i, 0] > floor[0][()] if floor else tirx.const(True)

            with each(count) as i:
                heap[row, i] = size(-1)
            state[filled], state[seen] = size(0), size(0)
            with T.While(tirx.all(state[filled] < count, state[seen] < items)):
                with when(takes_part(state[seen])):
                    heap[row, state[filled]] = state[seen]
                    state[filled] = state[filled] + 1
                state[seen] = state[seen] + 1
            with each(state[filled] // 2) as i:
                sink(heap[row, state[filled] // 2 - 1 - i], state[filled] // 2 - 1 - i)
            with T.While(state[seen] < items):
                with when(takes_part(state[seen])), when(precedes(state[seen], heap[row, 0])):
                    sink(state[seen], size(0))
                state[seen] = state[seen] + 1
            with T.While(state[filled] > 1):
                state[filled] = state[filled] - 1
                state[seen] = heap[row, state[filled]]
                heap[row, state[filled]] = heap[row, 0]
                sink(state[seen], size(0))

    return by_loops(write, [keys, *floor], [((rows, count), "int64")])


def search(rows: te.Tensor, values: te.Tensor, *, right: bool) -> te.Tensor:
    """Return where each of a row of `values` goes in its sorted row, before or after equals."""
    (height, length), (_, count) = shape_of(rows), shape_of(values)

    def write(rows: Any, values: Any, places: Any) -> None:
        with each(height, T.parallel) as row:
            state, (low, high, middle) = cells(3), range(3)
            with each(count) as i:
                state[low], state[high] = size(0), size(length)
                with T.While(state[low] < state[high]):
                    state[middle] = (state[low] + state[high]) // 2
                    goes_before = (tirx.GT if right else tirx.GE)(
                        rows[row, state[middle]], values[row, i]
                    )
                    state[high] = tirx.Select(goes_before, state[middle], state[high])
                    state[low] = tirx.Select(goes_before, state[low], state[middle] + 1)
                places[row, i] = state[low]

    return by_loops(write, [rows, values], [((height, count), "int64")])


def recurrence(
    x: te.Tensor, degrees: te.Tensor, first: Callable[[Expr], Expr], step: Callable[..., Expr]
) -> te.Tensor:
    """Return polynomials of a vector `x`, of the given degrees. A negative degree gives 0.

    Degree 0 is 1, degree 1 is `first(x)`, and degree k + 1 is `step(x, k, latest, before)`.
    """
    (length,), dtype = shape_of(x), str(x.dtype)

    def write(x: Any, degrees: Any, results: Any) -> None:
        with each(1):
            terms, k = cells(3, dtype), cells(1)
            with each(length) as i:
                terms[0], terms[1], k[0] = tirx.const(1, dtype), first(x[i]), size(1)
                with T.While(tirx.all(k[0] < degrees[i], tirx.Not(isnan(terms[1])))):
                    terms[2] = step(x[i], k[0].astype(dtype), terms[1], terms[0])
                    terms[0] = terms[1]
                    terms[1], k[0] = terms[2], k[0] + 1
                results[i] = tirx.Select(degrees[i] > 0, terms[1], (degrees[i] >= 0).astype(dtype))

    return by_loops(write, [x, degrees], [((length,), dtype)])
