"""This module holds classic TVM's devices and arrays, which are ours under their old names."""

from __future__ import annotations

import functools
import operator
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmsched.classic.names import dtype_of
from tvmsched.errors import DeviceError, InputError
from tvmsched.runtime import devices
from tvmsched.runtime.devices import arrays, base

__all__ = [
    "Device", "NDArray", "array", "cl", "context", "cpu", "cuda", "device", "empty", "ext_dev",
    "from_dlpack", "gpu", "hexagon", "metal", "mtl", "opencl", "rocm", "vpi", "vulkan", "webgpu",
]  # fmt: skip

_KINDS = {1: "cpu llvm stackvm c", 2: "cuda gpu nvptx", 4: "opencl cl", 5: "aocl aocl_sw_emu"}
_KINDS |= {6: "sdaccel", 7: "vulkan", 8: "metal", 9: "vpi", 10: "rocm", 12: "ext_dev"}
_KINDS |= {14: "hexagon", 15: "webgpu"}
DEVICE_TYPES = {name: number for number, names in _KINDS.items() for name in names.split()}


@dataclass(frozen=True, eq=False, repr=False)
class Device:
    """A device has a kind's number and its own. One of a kind that we lack doesn't exist."""

    device_type: int
    device_id: int = 0

    MASK2STR = {number: names.split()[0] for number, names in _KINDS.items()}  # noqa: RUF012
    STR2MASK = DEVICE_TYPES

    def __repr__(self) -> str:
        return f"{self.MASK2STR[self.device_type]}({self.device_id})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device | base.Device) and repr(self) == repr(device(other))

    def __hash__(self) -> int:
        return hash(repr(self))

    # `ts.device` knows TVM's devices by these two.
    index = property(lambda self: self.device_id)

    @property
    def _is_supported(self) -> bool:
        return any(kind.device_type == self.device_type for kind in devices.KINDS)

    def dlpack_device_type(self) -> int:
        if not self._is_supported:
            raise DeviceError(f"{self} doesn't exist: use cpu, cuda or opencl")
        return self.device_type

    @property
    def exist(self) -> bool:
        return self._is_supported and devices.device(self).exist

    def _limit(self, name: str) -> int | None:
        return devices.device(self).limits.get(name)

    device_name = property(lambda self: devices.device(self).name)
    max_threads_per_block = property(lambda self: self._limit("max_threads_per_block"))
    max_shared_memory_per_block = property(lambda self: self._limit("max_shared_memory_per_block"))
    warp_size = property(lambda self: 32 if self.device_type == DEVICE_TYPES["cuda"] else 1)

    @property
    def compute_version(self) -> str | None:
        """Return a CUDA card's compute capability, such as "9.0"."""
        if self.device_type != DEVICE_TYPES["cuda"] or not self.exist:
            return None
        return re.sub(r"\D*(\d+)(\d)\D*", r"\1.\2", devices.device(self)._toolchain[0])

    def sync(self) -> None:
        devices.device(self).sync()


def device(dev_type: Any, dev_id: int = 0) -> Device:
    """Return a device by its kind's name or number, or by a target."""
    if isinstance(dev_type, Device | base.Device):
        return Device(dev_type.device_type, dev_type.index)
    if hasattr(dev_type, "__index__") and operator.index(dev_type) in _KINDS:
        return Device(operator.index(dev_type), dev_id)
    if (name := next(iter(str(dev_type).split()), "")) not in DEVICE_TYPES:
        raise DeviceError(f"unknown device {dev_type!r}: use cpu, cuda or opencl")
    return Device(DEVICE_TYPES[name], dev_id)


context = device
cpu, cuda, opencl, ext_dev, hexagon, metal, rocm, vpi, vulkan, webgpu = (
    functools.partial(device, name)
    for name in "cpu cuda opencl ext_dev hexagon metal rocm vpi vulkan webgpu".split()
)
gpu, cl, mtl = cuda, opencl, metal


def converted(source: Any, dtype: str) -> Any:
    """Return values as `dtype`, as classic TVM took them, unless integers would change."""
    if isinstance(source, arrays.Array) and source.dtype == dtype:
        return source
    values = arrays.to_numpy(
        getattr(source, "data", source) if hasattr(source, "astext") else source
    )
    if values.dtype.kind not in "biuf" or values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        result = values.astype(dtype, copy=False)
    if result.dtype.kind in "biu" and not np.array_equal(result, values):
        raise InputError(
            f"these values of {values.dtype} can't be held as {dtype}: cast them first"
        )
    return result


class NDArray(arrays.Array):
    """An NDArray is a `ts.Array` that converts what is copied into it."""

    ctx = context = property(lambda self: device(self.device))

    def copyfrom(self, source: Any) -> NDArray:
        super().copyfrom(converted(source, self.dtype))
        return self

    def copyto(self, target: Any) -> Any:
        """Copy the array into another, or to a device."""
        return target.copyfrom(self) if isinstance(target, arrays.Array) else array(self, target)

    def same_as(self, other: object) -> bool:
        return self is other

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __setitem__(self, where: Any, source: Any) -> None:
        if where != slice(None):
            raise InputError("an array is assigned to whole, as in a[:] = values")
        self.copyfrom(np.full(self.shape, source) if np.isscalar(source) else source)

    def __str__(self) -> str:
        return str(self.numpy())


def wrapped(value: arrays.Array) -> NDArray:
    return NDArray(value.shape, value.dtype, value.device, value._stream, value._memory)


def array(arr: Any, device: Any = "cpu", ctx: Any = None) -> NDArray:
    return wrapped(arrays.array(arr, ctx or device))


def empty(
    shape: Any, dtype: Any = "float32", device: Any = "cpu", mem_scope: Any = None, ctx: Any = None
) -> NDArray:
    return wrapped(arrays.empty(shape, dtype_of(dtype), ctx or device))


def from_dlpack(dltensor: Any) -> NDArray:
    """Return an array over the memory of another library's tensor, which must be contiguous."""
    found = arrays.shared(dltensor, for_writing=True)
    if isinstance(found, arrays.Array):
        return wrapped(found)
    if not (isinstance(found, np.ndarray) and found.flags.carray):
        raise InputError("from_dlpack takes a contiguous, writable tensor itself, not its capsule")
    host = devices.device("cpu")
    memory = found.reshape(-1).view(np.uint8)
    return NDArray(found.shape, found.dtype.name, host, host._stream(), memory)
