"""An Array is a tensor on any device. On the host, the runtime uses NumPy's arrays as they are."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tvmsched.errors import DeviceError, InputError, reason
from tvmsched.runtime import devices
from tvmsched.runtime.devices import cpu, cuda, dlpack
from tvmsched.runtime.devices.base import Device, Memory, Place, Stream, wait
from tvmsched.runtime.host import memory
from tvmsched.runtime.plan import HOST
from tvmsched.runtime.plan.dtypes import NARROW

# Kernels may read and write a vector at a time in an array on a GPU.
_VECTOR_BYTES = 16


def as_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        # TVM's tensors give a type that only prints as its name.
        found = np.dtype(str(dtype) if type(dtype).__module__.startswith("tvm") else dtype)
    except TypeError:
        raise InputError(f"{dtype!r} is not a dtype") from None
    if (found.kind not in "biuf" or found.itemsize > 8) and found.name not in NARROW:
        raise InputError(f"an array holds bools, integers or floats, not {found}")
    return found if found.isnative else found.newbyteorder("=")


class Array:
    """An array is dense and row-major, and lies on a device. `ts.array` and `ts.empty` make one."""

    def __init__(
        self, shape: Sequence[int], dtype: str, device: Device, stream: Stream, data: Memory = None
    ) -> None:
        self.shape, self.dtype, self.device, self._stream = tuple(shape), dtype, device, stream
        self._size = size = math.prod(shape) * np.dtype(dtype).itemsize
        if data is None:
            is_host = stream is cpu.STREAM
            data = memory.allocate(size, is_lasting=False) if is_host else stream.allocate(size)
        self._memory = data

    def __repr__(self) -> str:
        return f"<tvmsched.Array {self.dtype}{list(self.shape)} on {self.device}>"

    def numpy(self) -> np.ndarray:
        """Return a copy, once the work that writes the array is done."""
        copy(result := np.empty(self.shape, self.dtype), self)
        return result

    asnumpy = numpy

    def copyfrom(self, source: Any) -> Array:
        """Overwrite the array with another of the same shape and dtype, from any device."""
        values = as_tensor(source)
        if (values.shape, dtype_of(values)) != (self.shape, self.dtype):
            raise InputError(f"cannot copy {dtype_of(values)}{list(values.shape)} into {self}")
        copy(self, values)
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.device_type, self.device.index if self.device.kind != "cpu" else 0

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        """Lend the array's memory. On CUDA, `stream` waits for the work that writes it."""
        own, wanted = self.__dlpack_device__(), options.get("dl_device")
        if self._stream is cpu.STREAM:
            return unwrapped(self).__dlpack__(**options)
        if wanted == (1, 0) and options.get("copy") is not False:
            return self.numpy().__dlpack__(**options | {"copy": None})
        if not isinstance(self._stream, cuda.CudaStream):
            raise DeviceError(f"{self.device} can't share its memory by DLPack: use .numpy()")
        if wanted not in (None, own):
            raise BufferError(f"{self} can't be lent to the device {wanted}")
        lent = array(self, self.device) if options.get("copy") else self
        self._stream.precede(stream)
        about = self.dtype, self.shape, own, options.get("max_version")
        return dlpack.give(lent, lent._memory.address, *about)


Tensor: TypeAlias = np.ndarray | Array
"""A tensor is a contiguous NumPy array on the host, or an Array on any other device."""


def unwrapped(value: Array) -> Tensor:
    """Return a view of an Array on the host as NumPy's, and any other Array as it is."""
    if value._stream is not cpu.STREAM:
        return value
    return np.ndarray(value.shape, value.dtype, value._memory)


def dtype_of(tensor: Tensor) -> str:
    return tensor.dtype if isinstance(tensor, Array) else tensor.dtype.name


def device_of(tensor: Tensor) -> str:
    return str(tensor.device) if isinstance(tensor, Array) else HOST


def place_of(tensor: Tensor) -> tuple[Stream, Place]:
    if isinstance(tensor, Array):
        return tensor._stream, Place(tensor._memory, 0, tensor._size)
    return cpu.STREAM, Place(tensor, 0, tensor.nbytes)


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a tensor of another shape over the same memory."""
    if isinstance(tensor, np.ndarray):
        return tensor.reshape(shape)
    return Array(shape, tensor.dtype, tensor.device, tensor._stream, tensor._memory)


def copy(target: Tensor, source: Tensor) -> None:
    """Copy a tensor's bytes to the start of another, through the host only between two devices."""
    (writer, there), (reader, here) = place_of(target), place_of(source)
    there = there._replace(size=here.size)
    is_host = writer is reader is cpu.STREAM
    ends = [memory.address(x.memory) if is_host else id(x.memory) for x in (there, here)]
    if not here.size or ends[0] == ends[1]:
        return
    if writer is reader:
        writer.copy(there, here)
    elif writer is cpu.STREAM:
        wait(reader.download(cpu.view(there), here))
    else:
        wait(writer.upload(there, memory.as_bytes(to_numpy(source))))


def overlap(a: Tensor, b: Tensor) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)
    if not (a._size and b._size):
        return False
    if not (isinstance(a._memory, cuda.Pointer) and isinstance(b._memory, cuda.Pointer)):
        return a._memory is b._memory
    return -a._size < a._memory.address - b._memory.address < b._size


def shared(value: Any, *, for_writing: bool = False) -> Any:
    """Return an array of any library as ours or NumPy's, over the same memory where that can be.

    Anything else, such as a list or a number, is returned as it is.
    """
    if hasattr(value, "_elements"):  # an eager tensor
        if for_writing:
            raise InputError("an eager tensor never changes: write to an array from ts.empty")
        value = value._elements()
    if isinstance(value, Array):
        return unwrapped(value)
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return value
    try:
        kind, index = map(int, value.__dlpack_device__())
        if kind in dlpack.HOST_TYPES:
            if hasattr(value, "is_neg") and not value.is_neg():
                # PyTorch never again resizes a tensor that NumPy has read, so it reads an alias.
                value = sys.modules["torch"].from_dlpack(value)
            return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
        if kind != cuda.Cuda.device_type:
            raise InputError(f"DLPack's device {kind} is not shared: copy the tensor to the host")
        return _borrowed(value, cuda.Cuda(index), for_writing)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise _unreadable(value, error) from None


def is_aligned(tensor: Array) -> bool:
    """Return whether kernels can use an array where it lies. Another library's may not be."""
    return not isinstance(at := tensor._memory, cuda.Pointer) or at.address % _VECTOR_BYTES == 0


def _borrowed(value: Any, device: cuda.Cuda, for_writing: bool) -> Array:
    stream = device._stream()
    lent = dlpack.take(value, stream.handle)
    if for_writing and (lent.strides or not lent.is_writable):
        raise InputError(f"a tensor on {device} must be contiguous and writable to be written")

    def at(offset: int, shape: Sequence[int]) -> Array:
        start = cuda.Pointer(lent.address + offset * lent.dtype.itemsize, lent.owner)
        return Array(shape, lent.dtype.name, device, stream, start)

    if not lent.strides:
        whole = at(0, lent.shape)
        return whole if for_writing or is_aligned(whole) else array(whole, device)
    reaches = [(size - 1) * stride for size, stride in zip(lent.shape, lent.strides, strict=True)]
    low = sum(min(reach, 0) for reach in reaches)
    span = at(low, [sum(map(abs, reaches)) + 1]).numpy()
    strides = [stride * span.itemsize for stride in lent.strides]
    return array(np.lib.stride_tricks.as_strided(span[-low:], lent.shape, strides), device)


def _unreadable(value: object, error: Exception) -> InputError:
    return InputError(f"cannot read {type(value).__name__} as an array: {reason(error)}")


def as_tensor(source: Any) -> Tensor:
    """Return anything that holds numbers as a Tensor, on the device where it lies."""
    if isinstance(value := shared(source), Array):
        return value
    try:
        value = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _unreadable(source, error) from None
    return np.require(value, as_dtype(value.dtype), ("C", "A"))


def to_numpy(source: Any) -> np.ndarray:
    """Return anything that holds numbers as a NumPy array, which is a copy only if it must be."""
    try:
        return np.asarray(shared(source))
    except (TypeError, ValueError, RuntimeError) as error:
        raise _unreadable(source, error) from None


def allocate(shape: Sequence[int], dtype: str, device: Device) -> Array:
    return Array(shape, dtype, device, device._stream())


def empty(shape: int | Sequence[int], dtype: Any = "float32", device: Any = "cpu") -> Array:
    """Return an array on `device` that is not filled in."""
    try:
        sizes = [operator.index(n) for n in (shape if hasattr(shape, "__iter__") else [shape])]
    except TypeError:
        raise InputError(f"a shape is made of integers, not {shape!r}") from None
    if min(sizes, default=0) < 0:
        raise InputError(f"the shape {shape!r} has a negative size")
    return allocate(sizes, as_dtype(dtype).name, devices.device(device))


def array(source: Any, device: Any = "cpu") -> Array:
    """Return a copy on `device` of a NumPy array, a DLPack tensor or another Array."""
    values = as_tensor(source)
    copy(result := allocate(values.shape, dtype_of(values), devices.device(device)), values)
    return result
