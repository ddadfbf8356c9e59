"""Where a tensor's elements are: a NumPy array on a CPU, and else the device's own memory."""

from __future__ import annotations

import functools
import math
import warnings
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmsched.errors import DeviceError, FallbackWarning
from tvmsched.model.specialiser import depth_of_user
from tvmsched.runtime import devices
from tvmsched.runtime.devices.base import Queue
from tvmsched.runtime.plan import HOST, Shape, is_cpu


@dataclass(frozen=True, eq=False)
class Kind:
    """All that choosing a kernel depends on. There is one of each, so it is quick to look up."""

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


@functools.cache
def _queue(device: str) -> Queue:
    return devices.device(device)._open()


def present(device: Any) -> str:
    """Its name, or with a warning the host's."""
    found = devices.device(device)
    if not is_cpu(str(found)) and (why := found.why_absent):
        return fall_back(f"{found} is absent: {why}")
    return str(found)


def fall_back(why: str) -> str:
    warnings.warn(f"{why}; falling back to {HOST}", FallbackWarning, stacklevel=depth_of_user())
    return HOST


def upload(array: np.ndarray, device: str) -> tuple[Any, Kind]:
    """It takes over `array`, which is contiguous."""
    data: Any = array
    if not is_cpu(device):
        try:
            data = _queue(device).allocate(array.nbytes)
            if array.size and (wait := _queue(device).upload(data, _bytes(array))):
                wait()
        except DeviceError as error:
            data, device = array, fall_back(str(error))
    return data, kind_of(array.shape, array.dtype, device)


def download(data: Any, kind: Kind) -> np.ndarray:
    """On a CPU it is no copy."""
    if is_cpu(kind.device):
        return data
    array = np.empty(kind.shape, kind.dtype)
    if array.size and (wait := _queue(kind.device).download(data, _bytes(array))):
        wait()
    return array


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
