"""An OrtValue holds a tensor on any device, or a model's output that is not a tensor."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmsched.frontends.onnx import support
from tvmsched.ort import description
from tvmsched.ort.errors import InvalidArgument
from tvmsched.runtime import devices
from tvmsched.runtime.devices import arrays, cuda
from tvmsched.runtime.devices.arrays import Array, Tensor
from tvmsched.runtime.devices.base import Device
from tvmsched.runtime.host import memory
from tvmsched.runtime.plan.dtypes import NARROW


def device_of(device_type: str, device_id: int | None) -> Device:
    """Return the device that ONNX Runtime names so. It has one CPU, whatever the number."""
    device = devices.device(device_type, device_id or 0)
    return devices.device("cpu") if device.kind == "cpu" else device


def _dtype(element_type: Any) -> str:
    """Return the dtype for NumPy's type, or for ONNX's number of one."""
    if isinstance(element_type, int):
        return support.dtype_name(element_type, "an OrtValue")
    return arrays.as_dtype(element_type).name


def at_address(device: Device, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    """Return a value over memory that the caller owns, and keeps for as long as it is used."""
    dtype, shape = _dtype(element_type), tuple(map(int, shape))
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if min(shape, default=0) < 0 or (size and not (address and address > 0)):
        raise InvalidArgument(f"no {dtype}{list(shape)} can lie at the address {address!r}")
    if device.kind == "cpu":
        data: Any = (ctypes.c_char * size).from_address(address) if size else None
        return OrtValue(np.ndarray(shape, dtype, data))
    if device.kind != "cuda":
        raise InvalidArgument(f"the memory of {device} has no addresses: bind an OrtValue")
    return OrtValue(Array(shape, dtype, device, device._stream(), cuda.Pointer(address, None)))


class OrtValue:
    """Get a value from one of the class's methods, or from a session."""

    def __init__(self, value: Any) -> None:
        self._value = arrays.unwrapped(value) if isinstance(value, Array) else value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """Return a value that shares a contiguous array's memory on the CPU, and else a copy."""
        device = device_of(device_type, device_id)
        is_host = device.kind == "cpu"
        return cls(arrays.as_tensor(numpy_obj) if is_host else arrays.array(numpy_obj, device))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: np.ndarray, /, onnx_element_type: int
    ) -> OrtValue:
        """Return a value that reads the array's bits as another type of the same size."""
        dtype = _dtype(onnx_element_type)
        if NARROW.get(dtype, 8 * np.dtype(dtype).itemsize) != 8 * data.itemsize:
            raise InvalidArgument(f"{data.dtype} can't be read as {dtype}, whose size differs")
        return cls(arrays.as_tensor(data.view(dtype)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls(arrays.empty(shape, _dtype(element_type), device_of(device_type, device_id)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(arrays.as_tensor(data))

    @property
    def _tensor(self) -> Tensor:
        if not self.is_tensor():
            raise InvalidArgument("the OrtValue holds no tensor")
        return self._value

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray | Array)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and not any(isinstance(x, dict) for x in self._value)

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def element_type(self) -> int:
        return support.element_type(arrays.dtype_of(self._tensor))

    def data_type(self) -> str:
        return description.tensor_type(arrays.dtype_of(self._tensor))

    def tensor_size_in_bytes(self) -> int:
        return arrays.place_of(self._tensor)[1].size

    def device_name(self) -> str:
        return self._value.device.kind if isinstance(self._value, Array) else "cpu"

    def data_ptr(self) -> int:
        if isinstance(tensor := self._tensor, np.ndarray):
            return memory.address(tensor)
        if not isinstance(tensor._memory, cuda.Pointer):
            raise InvalidArgument(f"the memory of {tensor.device} has no addresses: use numpy()")
        return tensor._memory.address

    def numpy(self) -> np.ndarray:
        """Return the tensor itself if it is on the CPU, and else a copy."""
        return arrays.to_numpy(self._tensor)

    def update_inplace(self, data: Any) -> None:
        """Overwrite the tensor with as many elements of the same type, from any device."""
        target = self._tensor
        source = data._tensor if isinstance(data, OrtValue) else arrays.as_tensor(data)
        given, own = ((arrays.dtype_of(x), math.prod(x.shape)) for x in (source, target))
        if given != own:
            raise InvalidArgument(
                f"cannot copy {given[0]}{list(source.shape)} into {own[0]}{list(target.shape)}"
            )
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise InvalidArgument("the OrtValue is over an array that is read-only")
        arrays.copy(target, source)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()
