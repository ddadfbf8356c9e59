"""NVIDIA's driver is called through ctypes, in each GPU's primary context, as PyTorch's work is.

TVM's CUDA runtime is not used: it needs libcudart, which nothing installs, it can't be loaded
without TVM's compiler, and it launches kernels one by one.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from schedules.hardware import STATIC_SHARED_BYTES, Gpu
from tvmsched.errors import DeviceError

# CUdevice_attribute and CUstream_flags
_MULTIPROCESSORS, _PCI_BUS, _PCI_DOMAIN, _MAJOR, _MINOR = 16, 33, 50, 75, 76
_REGISTERS, _MOST_SHARED = 82, 97
_NON_BLOCKING = 1


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError("there is no NVIDIA driver") from None


def call(name: str, *args: Any) -> None:
    if not hasattr(library(), name):
        raise DeviceError(f"the NVIDIA driver lacks {name}: it must be for CUDA 11.4 or later")
    if status := getattr(library(), name)(*args):
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise DeviceError(f"{(text.value or b'error %d' % status).decode()} ({name})")


def get(kind: Any, name: str, *args: Any) -> Any:
    """Call a function whose first argument receives its result."""
    call(name, byref(result := kind()), *args)
    return result


class Card:
    """A card is one GPU as the driver describes it, with the streams that all our work goes to."""

    def __init__(self, index: int) -> None:
        call("cuInit", 0)
        if index >= get(c_int, "cuDeviceGetCount").value:
            raise DeviceError("the NVIDIA driver has no such GPU")
        self._handle = get(c_int, "cuDeviceGet", index)
        call("cuDeviceGetName", name := ctypes.create_string_buffer(256), 256, self._handle)
        major, minor, domain, bus = map(self._attribute, (_MAJOR, _MINOR, _PCI_DOMAIN, _PCI_BUS))
        self.description = Gpu(
            "cuda",
            units=self._attribute(_MULTIPROCESSORS),
            capability=10 * major + minor,
            shared_bytes=max(self._attribute(_MOST_SHARED), STATIC_SHARED_BYTES),
            registers=self._attribute(_REGISTERS),
        )
        self.memory = get(c_size_t, "cuDeviceTotalMem_v2", self._handle).value
        self.driver_version = get(c_int, "cuDriverGetVersion").value
        self.name, self.arch = name.value.decode(errors="replace"), f"sm_{major}{minor}"
        self.index, self.process, self.slot = index, os.getpid(), f"PCI {domain}:{bus}"

    def _attribute(self, number: int) -> int:
        return get(c_int, "cuDeviceGetAttribute", number, self._handle).value

    @functools.cached_property
    def _context(self) -> c_void_p:
        return get(c_void_p, "cuDevicePrimaryCtxRetain", self._handle)

    @functools.cached_property
    def streams(self) -> list[c_void_p]:
        """Return the streams for kernels, for uploads and for downloads."""
        with self.using("start"):
            return [get(c_void_p, "cuStreamCreate", _NON_BLOCKING) for _ in range(3)]

    @contextlib.contextmanager
    def using(self, what: str) -> Iterator[None]:
        try:
            card(self.index)
            call("cuCtxPushCurrent_v2", self._context)
            try:
                yield
            finally:
                library().cuCtxPopCurrent_v2(byref(c_void_p()))
        except DeviceError as error:
            raise DeviceError(f"cuda:{self.index} cannot {what}: {error}") from None

    def _release(self, function: str, handle: Any) -> None:
        with contextlib.suppress(DeviceError), self.using("let go"):
            for stream in self.streams:  # work that is queued may still use it
                library().cuStreamSynchronize(stream)
            call(function, handle)


class Owned:
    """This holds a handle of the driver's, and releases it when it is dropped."""

    def __init__(self, owner: Card, handle: Any, release: str) -> None:
        self.handle = handle
        weakref.finalize(self, owner._release, release, handle).atexit = False


_card = functools.cache(Card)


def card(index: int) -> Card:
    if _card(index).process != os.getpid():
        raise DeviceError("CUDA was in use before this process forked: use spawn instead")
    return _card(index)
