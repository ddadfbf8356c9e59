"""Each tensor records how it was made. A gradient walks those records back, with no recursion."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self, TypeVar

from tvmsched.eager.storage import Kind

T = TypeVar("T", bound="Recorded")
Backward = Callable[[T, Sequence[T], Sequence[int]], Sequence[T]]
"""A Backward takes a result's gradient, the operands and some positions among the operands.

It returns the gradients of the operands at those positions.
"""
Record = tuple[Backward[T], Sequence[T]]


class Recorded(Protocol):
    """The tape needs only this much of a tensor."""

    _kind: Kind

    @property
    def _record(self) -> Record[Self] | None: ...
    def __add__(self, other: Self, /) -> Self: ...


_recording = contextvars.ContextVar("recording", default=True)
is_recording = _recording.get


@contextlib.contextmanager
def recording(is_on: bool) -> Iterator[None]:
    token = _recording.set(is_on)
    try:
        yield
    finally:
        _recording.reset(token)


def no_grad() -> contextlib.AbstractContextManager[None]:
    """Stop recording in a `with` block: its results pass no gradient, and hold no operands."""
    return recording(False)


def ordered(roots: Sequence[T], operands: Callable[[T], Sequence[T]]) -> list[T]:
    """Return `roots` and every tensor that they are made from, each after its operands."""
    seen: set[int] = set()
    found, stack = [], [(root, False) for root in roots[::-1]]
    while stack:
        tensor, is_ready = stack.pop()
        if is_ready:
            found.append(tensor)
        elif id(tensor) not in seen:
            seen.add(id(tensor))
            stack += [(tensor, True), *((each, False) for each in operands(tensor)[::-1])]
    return found


def gradients(
    root: T, head: T, leaves: Sequence[T], *, only_traced: bool = False
) -> list[T | None]:
    """Return the gradient of `root` by each leaf, or None for one that it doesn't depend on."""

    def operands(tensor: T) -> Sequence[T]:
        is_open = tensor._kind.is_traced or not only_traced
        return tensor._record[1] if tensor._record and is_open else ()

    order, wanted = ordered([root], operands), set(map(id, leaves))
    varying = set(wanted)
    for tensor in order:
        if not varying.isdisjoint(map(id, operands(tensor))):
            varying.add(id(tensor))
    totals = {id(root): head}
    for tensor in reversed(order):
        given = operands(tensor)
        floats = (i for i, x in enumerate(given) if x._kind.dtype.kind == "f")
        positions = [i for i in floats if id(given[i]) in varying]
        if not (positions and tensor._record and id(tensor) in totals):
            continue
        own = totals[id(tensor)] if id(tensor) in wanted else totals.pop(id(tensor))
        for position, part in zip(positions, tensor._record[0](own, given, positions), strict=True):
            key = id(given[position])
            totals[key] = totals[key] + part if key in totals else part
    return [totals.get(id(leaf)) for leaf in leaves]
