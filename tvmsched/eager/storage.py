"""An eager tensor's elements are in a NumPy array on a CPU, and elsewhere in a `ts.Array`."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmsched.errors import DeviceError, FallbackWarning
from tvmsched.model.arguments import on_host
from tvmsched.model.specialiser import depth_of_user
from tvmsched.runtime import devices
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.plan import HOST, Result, Shape, is_cpu


@dataclass(frozen=True, eq=False)
class Kind:
    """A kind has all that the choice of a kernel depends on. Each is unique, for quick look-ups."""

    shape: Shape
    dtype: np.dtype[Any]
    device: str
    is_traced: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


_KINDS = weakref.WeakValueDictionary[object, Kind]()


def kind_of(shape: Shape, dtype: Any, device: str, is_traced: bool = False) -> Kind:
    key = shape, np.dtype(dtype), device, is_traced
    return _KINDS.get(key) or _KINDS.setdefault(key, Kind(*key))


def present(device: Any) -> str:
    """Return a device's name, or with a warning the host's if the device is absent."""
    found = devices.device(device)
    if not is_cpu(str(found)) and (why := found.why_absent):
        return fall_back(f"{found} is absent: {why}")
    return str(found)


def fall_back(why: str) -> str:
    warnings.warn(f"{why}; falling back to {HOST}", FallbackWarning, stacklevel=depth_of_user())
    return HOST


def allocate(shape: Sequence[int], dtype: str, device: str) -> arrays.Tensor:
    """Return memory on a device, or with a warning on the host if the device has none."""
    if not is_cpu(device):
        try:
            return arrays.allocate(shape, dtype, devices.device(device))
        except DeviceError as error:
            fall_back(str(error))
    return on_host(Result("", dtype, shape))


def stored(data: arrays.Tensor, device: str) -> tuple[arrays.Tensor, Kind]:
    """Return memory with its kind. On the host it counts as `device`'s, if that is a CPU."""
    is_there = is_cpu(device) or isinstance(data, arrays.Array)
    return data, kind_of(data.shape, data.dtype, device if is_there else HOST)


def copied(source: arrays.Tensor, device: str) -> tuple[arrays.Tensor, Kind]:
    """Return a copy on a device, or with a warning on the host if the device fails."""
    if not is_cpu(device):
        try:
            return stored(arrays.array(source, device), device)
        except DeviceError as error:
            fall_back(str(error))
    return stored(source.numpy() if isinstance(source, arrays.Array) else source.copy(), device)
