"""This module spells out in PyTorch some operators for which it has no decomposition that suits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvmsched.frontends.pytorch.table import overloads

aten = torch.ops.aten
Decomposition = Callable[..., Any]
TABLE: dict[Any, Decomposition] = {}


def decomposes(
    names: str, table: dict[Any, Decomposition] = TABLE
) -> Callable[[Decomposition], Decomposition]:
    """Register a decomposition for real tensors on the CPU. On a GPU its parts would be slower."""

    def register(how: Decomposition) -> Decomposition:
        def guarded(x: Any, *args: Any, **kwargs: Any) -> Any:
            is_ours = x.is_cpu and x.layout == torch.strided and not x.is_complex()
            is_ours = is_ours and x.dtype != torch.bfloat16
            return how(x, *args, **kwargs) if is_ours else NotImplemented

        for packet, _, overload in (x.partition(".") for x in overloads(names)):
            table[getattr(getattr(aten, packet), overload)] = guarded
        return how

    return register


def _wide(x: Any) -> Any:
    return x.float() if x.dtype == torch.float16 else x


def _is_fixed(*sizes: Any) -> bool:
    return all(isinstance(x, int) for x in sizes)


@decomposes("view_copy")
def _view_copy(x: Any, shape: Sequence[Any]) -> Any:
    return x.clone(memory_format=torch.contiguous_format).view(shape)


@decomposes("addbmm")
def _addbmm(bias: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes("_trilinear")
def _bilinear(a: Any, weight: Any, b: Any, *axes: Any) -> Any:
    if list(map(list, axes[:4])) != [[1, 3], [0], [1, 2], [2, 3]]:
        return NotImplemented
    half = _wide(a) @ _wide(weight).transpose(0, 1).flatten(1)
    half = half.view(a.shape[0], weight.shape[0], weight.shape[2])
    return (half * _wide(b)[:, None]).sum(2).to(a.dtype)


@decomposes("_cdist_forward")
def _distances(a: Any, b: Any, p: float, mode: int | None = None) -> Any:
    gaps = a.unsqueeze(-2) - b.unsqueeze(-3)
    if p == 0 or a.shape[-1] == 0:  # a NaN is kept, where a norm would count it
        return gaps.abs().ceil().clamp(max=1).sum(-1).contiguous()
    return torch.linalg.vector_norm(gaps, p, -1).contiguous()


@decomposes("_pdist_forward")
def _pairwise_distances(x: Any, p: float = 2) -> Any:
    if not _is_fixed(n := x.shape[0]):
        return NotImplemented
    first, second = torch.triu_indices(n, n, 1, device=x.device)
    return _distances(x, x, p)[first, second]


def _ranked(x: Any, dim: int, keeps: bool, choose: Callable[[Any], Any]) -> Any:
    """Sort along an axis, and return the values and indices at the places that `choose` gives."""
    if x.numel() == 0:
        return NotImplemented
    both = torch.atleast_1d(x).sort(dim=dim, stable=True)
    found = [each.gather(dim, choose(both[0])) for each in both]
    return tuple((y if keeps and x.ndim else y.squeeze(dim)).contiguous() for y in found)


@decomposes("kthvalue")
def _kth(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if not 1 <= k <= torch.atleast_1d(x).shape[dim]:
        return NotImplemented
    return _ranked(
        x, dim, keepdim, lambda y: torch.full_like(y.narrow(dim, 0, 1), k - 1, dtype=torch.int64)
    )


def _median(x: Any, dim: int, keeps: bool, skips_nan: bool) -> Any:
    def middle(ranked: Any) -> Any:
        count = (ranked == ranked).sum(dim, keepdim=True)  # the first NaN is at this place
        place = (count - 1).clamp(min=0) // 2
        return place if skips_nan else torch.where(count < ranked.shape[dim], count, place)

    return _ranked(x, dim, keeps, middle)


def _of_all(x: Any, skips_nan: bool) -> Any:
    return _median(x.reshape(-1), 0, False, skips_nan)[0] if x.numel() else NotImplemented


decomposes("median.dim")(lambda x, dim, keepdim=False: _median(x, dim, keepdim, False))
decomposes("nanmedian.dim")(lambda x, dim, keepdim=False: _median(x, dim, keepdim, True))
decomposes("median")(lambda x: _of_all(x, False))
decomposes("nanmedian")(lambda x: _of_all(x, True))


@decomposes("mode")
def _mode(x: Any, dim: int = -1, keepdim: bool = False) -> Any:
    def end_of_longest_run(ranked: Any) -> Any:
        places = torch.ones_like(ranked, dtype=torch.int64).cumsum(dim) - 1
        starts = torch.where(ranked != ranked.roll(1, dim), places, 0).cummax(dim)[0]
        return (places - starts).argmax(dim, keepdim=True)

    return _ranked(x, dim, keepdim, end_of_longest_run)


@decomposes("index_reduce")
def _index_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, **options: Any) -> Any:
    source = torch.atleast_1d(source)
    shape = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    index = index.long().reshape(shape).expand(source.shape)
    return x.scatter_reduce(dim, index, source, reduce, **options)


@decomposes("put")
def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    flat = x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate)
    return flat.view(x.shape)


@decomposes("masked_scatter")
def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    if source.numel() == 0 or mask.dtype != torch.bool or source.dtype != x.dtype:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.reshape(-1)[places].view(x.shape), x).contiguous()


@decomposes("diagonal_scatter")
def _diagonal_scatter(x: Any, source: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    places = torch.arange(source.shape[-1], device=x.device)
    indices = [*[None] * (x.ndim - 2), places + max(-offset, 0), places + max(offset, 0)]
    moved = aten.index_put(x.movedim((dim1, dim2), (-2, -1)), indices, source.to(x.dtype))
    return moved.movedim((-2, -1), (dim1, dim2))


@decomposes("as_strided_scatter")
def _strided_scatter(x: Any, source: Any, shape: Any, strides: Any, offset: Any = None) -> Any:
    if not (_is_fixed(*x.shape, *shape, *strides, offset or 0) and x.is_contiguous()):
        return NotImplemented
    last = (offset or 0) + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if x.storage_offset() or x.untyped_storage().nbytes() != x.nbytes or last >= x.numel():
        return NotImplemented  # it may write, or keep for later views, what isn't in `x`
    places = torch.full((), offset or 0, device=x.device)
    for n, step in zip(shape, strides, strict=True):
        places = places[..., None] + torch.arange(n, device=x.device) * step
    return _put(x, places, source.to(x.dtype))


@decomposes("nonzero_static")
def _nonzero_static(x: Any, *, size: Any, fill_value: int = -1) -> Any:
    if x.ndim == 0 or x.numel() == 0:
        return torch.full((size, x.ndim), fill_value, dtype=torch.int64, device=x.device)
    wanted = torch.arange(1, size + 1, device=x.device)
    places = torch.searchsorted((x != 0).reshape(-1).cumsum(0), wanted)
    steps = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    found = torch.stack([places // step % n for step, n in zip(steps, x.shape, strict=True)], 1)
    return torch.where((places < x.numel())[:, None], found, fill_value)


@decomposes("embedding_renorm")
def _renormalised(table: Any, indices: Any, most: float, p: float) -> Any:
    rows = _wide(table[indices := indices.reshape(-1)])
    norms = torch.linalg.vector_norm(rows, p, 1, keepdim=True)
    rows = torch.where(norms > most, rows * (most / (norms + 1e-7)), rows)
    return table.index_put((indices,), rows.to(table.dtype))
