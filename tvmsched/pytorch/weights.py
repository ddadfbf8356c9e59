"""This module tells whether a weight is worth packing, and whether it has changed since.

PyTorch's version counter misses a write through `.data` or NumPy, so this reads the memory: a
kernel sums each page's words times random factors, and two pages agree by chance once in 2**32.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tvmsched.eager import kernels
from tvmsched.eager.storage import kind_of
from tvmsched.frontends.ops.table import Tensor, Writer, ints
from tvmsched.frontends.pytorch.graphs import value_of
from tvmsched.runtime.plan import HOST

_WORDS = 1024
# Less than this is quicker to compare with a copy.
_FEWEST_PAGES = 16
# With more rows, the checksum is a smaller share of a matmul than packing saves.
_MOST_ROWS = 128
_FACTORS = np.random.default_rng().integers(1, 1 << 32, _WORDS, np.uint32)


def _sums(g: Writer, given: Sequence[Tensor]) -> Tensor:
    return g.ReduceSum(g.Mul(*(g.cast(x, "uint64") for x in given)), ints(1))


_SUMS = kernels.Primitive("checksum", _sums)


def is_quicker_in_place(weight: Node) -> bool:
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
        return isinstance(rows, int) and rows <= most

    return all(is_light(weight, user) for user in weight.users)


def can_watch(tensor: Any) -> bool:
    """Return whether a tensor's elements fill one run of the host's memory."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.is_cpu and tensor.numel() > 0 and tensor.detach().permute(order).is_contiguous()


class Watch:
    def __init__(self, tensor: Any, threads: int) -> None:
        self._strides, self._size = tensor.stride(), tensor.nbytes
        pages = self._size // (4 * _WORDS)
        self._pages = pages if pages >= _FEWEST_PAGES and tensor.element_size() >= 4 else 0
        if self._pages:
            kinds = (kind_of(x, np.uint32, HOST) for x in ((pages, _WORDS), (_WORDS,)))
            self._kernel = kernels.kernel(_SUMS._replace(threads=threads), HOST, *kinds)
            self._block = ctypes.c_uint32 * _WORDS * pages
        self._seen = self._read(tensor.data_ptr())

    def _read(self, address: int) -> bytes:
        summed = 4 * _WORDS * self._pages
        rest = ctypes.string_at(address + summed, self._size - summed)
        if not summed:
            return rest
        words = np.ndarray((self._pages, _WORDS), np.uint32, self._block.from_address(address))
        return self._kernel.run([words, _FACTORS])[0][0].tobytes() + rest

    def is_same(self, tensor: Any) -> bool:
        is_alike = tensor.stride() == self._strides and tensor.nbytes == self._size
        return is_alike and self._read(tensor.data_ptr()) == self._seen
