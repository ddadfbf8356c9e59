"""These stable sorts run on any device. TOPI's call a function of TVM's runtime, on the CPU."""

from __future__ import annotations

import math
from typing import Any

from tvm import te, topi

from topi_ext import serial, sizes, transform
from topi_ext.transform import shape_of
from tvmsched.errors import InputError


def topk(
    data: te.Tensor,
    k: int = 1,
    axis: int = -1,
    ret_type: str = "both",
    is_ascend: bool = False,
    dtype: str = "int64",
) -> Any:
    """Return the first `k` of the sorted "values", their "indices" or "both". All if `k` < 1."""
    if ret_type not in ("values", "indices", "both") or not -data.ndim <= axis < data.ndim:
        raise InputError(
            f"topk has no ret_type {ret_type!r}, or no axis {axis} in rank {data.ndim}"
        )
    shape, axis = shape_of(data), axis % data.ndim
    count = shape[axis] if k < 1 else sizes.minimum(k, shape[axis])
    others, last = [i for i in range(data.ndim) if i != axis], data.ndim - 1
    outer = [shape[i] for i in others]
    keys = transform.reshape(
        topi.transpose(data, [*others, axis]), [math.prod(outer), shape[axis], 1]
    )
    order = transform.reshape(serial.select(keys, count, largest=not is_ascend), [*outer, count])
    order = topi.transpose(order, [*range(axis), last, *range(axis, last)])
    values = te.compute(
        order.shape, lambda *at: data(*at[:axis], order(*at), *at[axis + 1 :]), "sort"
    )
    results = {"values": values, "indices": topi.cast(order, dtype)}
    return results.get(ret_type, list(results.values()))


def sort(data: te.Tensor, axis: int = -1, is_ascend: bool = True) -> te.Tensor:
    return topk(data, 0, axis, "values", is_ascend)


def argsort(
    data: te.Tensor, axis: int = -1, is_ascend: bool = True, dtype: str = "float32"
) -> te.Tensor:
    return topk(data, 0, axis, "indices", is_ascend, dtype)
