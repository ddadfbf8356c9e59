"""This module tells whether a weight is worth packing, and whether it has changed since.

PyTorch's version counter misses a write through `.data` or NumPy, so unless the weights are said
to be frozen, this reads their memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from tvmsched.frontends.pytorch.graphs import value_of
from tvmsched.pytorch.checksums import Checksums

# With more rows, the checksum is a smaller share of a matmul than packing saves.
_MOST_ROWS = 128


def is_quicker_in_place(weight: Node, *, is_frozen: bool) -> bool:
    """Return whether a CPU would spend more on watching a weight than it gains by packing it."""
    aten = torch.ops.aten

    def is_light(matrix: Node, user: Node) -> bool:
        if user.target in (aten.permute.default, aten.t.default):
            return all(is_light(user, each) for each in user.users)
        if user.target not in (aten.mm.default, aten.addmm.default) or user.args[-1] is not matrix:
            return user.target is aten.embedding.default
        rows, value = value_of(user).shape[0], value_of(matrix)
        # As in `schedules.contractions.few_rows`; under four, a matmul packs nothing.
        most = min(_MOST_ROWS, min(value.shape) // 4) if value.stride(0) == 1 else 3
        return not is_frozen and isinstance(rows, int) and rows <= most

    return all(is_light(weight, user) for user in weight.users)


def can_watch(tensor: Any) -> bool:
    """Return whether a tensor's elements fill one run of the host's memory."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.is_cpu and tensor.numel() > 0 and tensor.detach().permute(order).is_contiguous()


class Watch:
    """A watch notices changes to some of a call's tensors, whose addresses stay the same."""

    def __init__(self, tensors: Mapping[int, Any], threads: int, *, is_frozen: bool) -> None:
        """The `tensors` are by their positions in a call."""
        self._is_frozen = is_frozen
        self.marks = {i: self._mark(x) for i, x in tensors.items()}
        spans = {i: (x.data_ptr(), x.nbytes) for i, x in tensors.items()}
        self._checksums = None if is_frozen or not spans else Checksums(spans, threads)

    def _mark(self, tensor: Any) -> object:
        is_counted = self._is_frozen and not tensor.is_inference()
        return tensor.stride(), tensor.nbytes, is_counted and tensor._version

    def changed(self, given: Sequence[Any]) -> list[int]:
        """Return the positions of the tensors that are not as they were."""
        found = [i for i, mark in self.marks.items() if self._mark(given[i]) != mark]
        # The memory of a tensor that has shrunk may be gone.
        return found or (self._checksums.changed() if self._checksums else [])
