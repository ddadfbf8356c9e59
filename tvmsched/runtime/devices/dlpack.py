"""This module reads and writes DLPack's structures, by which libraries share a tensor's memory."""

from __future__ import annotations

import ctypes
import types
from collections.abc import Sequence
from ctypes import c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from typing import Any, NamedTuple

import numpy as np

from tvmsched.errors import InputError

HOST_TYPES = (1, 3)
"""These device types are the host's memory: ordinary, and pinned by CUDA."""

_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
# DLManagedTensorVersioned has its version, context and deleter, then its flags, then the tensor.
_FLAGS_AT, _TENSOR_AT, _READ_ONLY = 24, 32, 1
_name_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("offset", c_uint64),
    )


class Shared(NamedTuple):
    """This describes a tensor that another library lends for as long as `owner` is kept."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """The strides are in elements, or None if the tensor is dense and row-major."""
    is_writable: bool
    owner: object


def describe(dtype: str, shape: Sequence[int]) -> Any:
    """Return a DLTensor for a dense tensor on the host. Its `data` is still to be set."""
    kind = np.dtype("uint16" if dtype == "bfloat16" else dtype)  # operators take its bits
    sizes = (c_int64 * len(shape))(*shape)
    return _Tensor(0, (1, 0), len(shape), _CODES[kind.kind], 8 * kind.itemsize, 1, sizes)


def _opened(capsule: object) -> tuple[Any, int]:
    """Return the DLTensor in a capsule, and its flags."""
    start = _pointer_in(capsule, name := _name_of(capsule))
    if name == b"dltensor":
        return _Tensor.from_address(start), 0
    return _Tensor.from_address(start + _TENSOR_AT), c_uint64.from_address(start + _FLAGS_AT).value


def take(source: Any, stream: int) -> Shared:
    """Borrow a GPU's tensor. Its library makes `stream` wait for the work that writes it."""
    try:
        capsule = source.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # the library is older than DLPack 1.0
        capsule = source.__dlpack__(stream=stream)
    tensor, flags = _opened(capsule)
    kind = next((kind for kind, code in _CODES.items() if code == tensor.code), None)
    if kind is None or tensor.lanes != 1 or tensor.bits not in (8, 16, 32, 64):
        raise InputError("an array holds bools, integers or floats: convert the tensor to float32")
    shape = tuple(tensor.shape[: tensor.rank])
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides and 0 not in shape else None
    dense = np.cumprod([1, *shape[:0:-1]])[::-1]
    if strides is not None and all(
        n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=False)
    ):
        strides = None
    dtype = np.dtype(f"{kind}{tensor.bits // 8}")
    # A capsule that is not marked as used calls the tensor's deleter when it is dropped.
    return Shared(
        tensor.data + tensor.offset, dtype, shape, strides, not flags & _READ_ONLY, capsule
    )


def give(
    owner: object,
    address: int,
    dtype: str,
    shape: Sequence[int],
    device: tuple[int, int],
    version: Any,
) -> object:
    """Return a capsule that lends a GPU's memory, and keeps `owner` alive meanwhile.

    NumPy makes it, from an array that is never read, because its deleter is safe on any thread and
    while Python shuts down. A deleter written in Python is not.
    """
    interface = {"data": (address, False), "typestr": np.dtype(dtype).str, "shape": tuple(shape)}
    stand_in = types.SimpleNamespace(owner=owner, __array_interface__=interface | {"version": 3})
    capsule = np.asarray(stand_in).__dlpack__(**({"max_version": version} if version else {}))
    _opened(capsule)[0].device = device
    return capsule
