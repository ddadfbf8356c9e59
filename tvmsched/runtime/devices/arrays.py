"""Arrays in a device's memory."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmsched.errors import DeviceError, InputError, reason
from tvmsched.runtime import devices
from tvmsched.runtime.devices.base import Device


def as_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        # TVM's tensors give a type that only prints as its name.
        found = np.dtype(str(dtype) if type(dtype).__module__.startswith("tvm") else dtype)
    except TypeError:
        raise InputError(f"{dtype!r} is not a dtype") from None
    if found.kind not in "biuf" or found.itemsize > 8:
        raise InputError(f"an array holds bools, integers or floats, not {found}")
    return found.newbyteorder("=")


class Array:
    """A dense, row-major array on a device. Get one from `ts.array` or `ts.empty`."""

    def __init__(self, shape: Sequence[int], dtype: Any, device: Device) -> None:
        device._require()
        self.shape, self.device = tuple(shape), device
        self.dtype = as_dtype(dtype).name
        self._memory = device._allocate(self.shape, np.dtype(self.dtype))

    def __repr__(self) -> str:
        return f"<tvmsched.Array {self.dtype}{list(self.shape)} on {self.device}>"

    def numpy(self) -> np.ndarray:
        """A copy, once the work that writes it is done."""
        copy = np.empty(self.shape, self.dtype)
        if copy.size:
            self.device._download(self._memory, copy)
        return copy

    asnumpy = numpy

    def copyfrom(self, source: Any) -> Array:
        """Overwrite it with an array of the same shape and dtype."""
        values = to_numpy(source)
        if (values.shape, values.dtype.name) != (self.shape, self.dtype):
            raise InputError(f"cannot copy {values.dtype}{list(values.shape)} into {self}")
        if values.size:
            self.device._upload(self._memory, np.require(values, self.dtype, ("C", "A")))
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.device_type, self.device.index if self.device.kind != "cpu" else 0

    def __dlpack__(self, **options: Any) -> Any:
        if not hasattr(self._memory, "__dlpack__"):
            raise DeviceError(f"{self.device} can't share its memory by DLPack: use .numpy()")
        self.device.sync()
        return self._memory.__dlpack__(**options)


def to_numpy(source: Any) -> np.ndarray:
    try:
        is_foreign = hasattr(source, "__dlpack__") and not hasattr(source, "__array__")
        return np.from_dlpack(source) if is_foreign else np.asarray(source)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(
            f"cannot read {type(source).__name__} as an array: {reason(error)}"
        ) from None


def empty(shape: int | Sequence[int], dtype: Any = "float32", device: Any = "cpu") -> Array:
    try:
        sizes = [operator.index(n) for n in (shape if hasattr(shape, "__iter__") else [shape])]
    except TypeError:
        raise InputError(f"a shape is made of integers, not {shape!r}") from None
    if min(sizes, default=0) < 0:
        raise InputError(f"the shape {shape!r} has a negative size")
    return Array(sizes, dtype, devices.device(device))


def array(source: Any, device: Any = "cpu") -> Array:
    """A copy on `device` of a NumPy array, a DLPack tensor in CPU memory, or another Array."""
    values = to_numpy(source)
    return empty(values.shape, values.dtype, device).copyfrom(values)
