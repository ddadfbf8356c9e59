"""CUDA runs each sequence of kernels as one graph, which is patched when its arguments change."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from schedules import hardware
from tvmsched.errors import DeviceError
from tvmsched.runtime.devices import cuda_compiler
from tvmsched.runtime.devices.base import (
    Call,
    Device,
    Event,
    Memory,
    Number,
    Place,
    Recording,
    Stream,
    extents,
)
from tvmsched.runtime.devices.cuda_driver import Card, Owned, call, card, get
from tvmsched.runtime.plan import Kernel

_DISABLE_TIMING = 2  # CUevent_flags
_MOST_DYNAMIC_SHARED = 8  # CUfunction_attribute
# A larger copy goes straight from ordinary memory, and the driver stages it piece by piece.
_MOST_STAGED = 64 << 20
_MOST_IDLE_STAGES = 256 << 20


class Cuda(Device):
    kind, device_type = "cuda", 2

    def _find(self) -> str:
        return card(self.index).name

    def _describe(self) -> hardware.Gpu:
        return card(self.index).description if self.exist else hardware.Gpu.absent(self.kind)

    @property
    def limits(self) -> dict[str, int]:
        """Return the limits that every CUDA GPU has, and which so hold for an absent one."""
        return {
            "max_threads_per_block": 1024,
            "max_thread_x": 1024,
            "max_thread_y": 1024,
            "max_thread_z": 64,
            "max_block_x": (1 << 31) - 1,
            "max_block_y": 65535,
            "max_block_z": 65535,
            "max_shared_memory_per_block": hardware.STATIC_SHARED_BYTES,
            "max_local_memory_per_block": 512 << 10,
        }

    @property
    def _toolchain(self) -> tuple[str, int]:
        if not self.exist:
            return super()._toolchain
        return card(self.index).arch, card(self.index).driver_version

    @property
    def _processor_id(self) -> str:
        return card(self.index).slot

    def _stream(self) -> CudaStream:
        self._require()
        with _opening:
            return _stream(card(self.index))


class Pointer(NamedTuple):
    """A pointer is an address on a GPU, which stays valid for as long as `owner` is kept."""

    address: int
    owner: object


def _at(place: Place) -> c_uint64:
    return c_uint64(place.memory.address + place.offset)


class _Stage:
    """A stage is pinned host memory, the only kind that the driver copies asynchronously."""

    def __init__(self, gpu: Card, size: int) -> None:
        self.pinned = Owned(
            gpu, get(c_void_p, "cuMemHostAlloc", c_size_t(size), 0), "cuMemFreeHost"
        )
        self.bytes = np.ctypeslib.as_array(
            (ctypes.c_uint8 * size).from_address(self.pinned.handle.value)
        )
        self.copied = Owned(
            gpu, get(c_void_p, "cuEventCreate", _DISABLE_TIMING), "cuEventDestroy_v2"
        )


class _Order:
    """This keeps the work on one arena in order, as it passes from one stream to another."""

    def __init__(self, gpu: Card) -> None:
        self._event = Owned(
            gpu, get(c_void_p, "cuEventCreate", _DISABLE_TIMING), "cuEventDestroy_v2"
        )
        self._latest: c_void_p | None = None

    @contextlib.contextmanager
    def on(self, stream: c_void_p, *, holds_up: bool = True) -> Iterator[None]:
        """Have some work follow all before it, and if it `holds_up`, precede all after it."""
        if self._latest not in (None, stream):
            call("cuStreamWaitEvent", stream, self._event.handle, 0)
        yield
        if holds_up:
            call("cuEventRecord", self._event.handle, stream)
            self._latest = stream


class CudaStream(Stream):
    """Copies between the host and an arena have streams of their own.

    So one call's copies overlap another's kernels. Any other memory may be shared with another
    library, and all work on it goes to the kernels' stream.
    """

    alignment, burst = 256, 2e11

    def __init__(self, gpu: Card) -> None:
        self._kernels, self._uploads, self._downloads = gpu.streams
        self._gpu, self.largest_buffer, self.handle = gpu, gpu.memory, self._kernels.value or 0
        self._arenas = weakref.WeakKeyDictionary[Owned, _Order]()
        self._stages = defaultdict[int, list[_Stage]](list)

    def allocate(self, size: int) -> Pointer:
        with self._gpu.using(f"allocate {size:,} bytes"):
            start = get(c_uint64, "cuMemAlloc_v2", c_size_t(max(size, 1)))
        return Pointer(start.value, Owned(self._gpu, start, "cuMemFree_v2"))

    def _order(self, place: Place) -> _Order | None:
        return self._arenas.get(owner) if isinstance(owner := place.memory.owner, Owned) else None

    def _transfer(
        self, host: np.ndarray, place: Place, *, is_upload: bool, holds_up: bool = True
    ) -> Event:
        order, stream = self._order(place), self._uploads if is_upload else self._downloads
        stream = stream if order else self._kernels

        def start(ours: np.ndarray) -> None:
            ends = _at(place), c_void_p(ours.ctypes.data)
            name = "cuMemcpyHtoDAsync_v2" if is_upload else "cuMemcpyDtoHAsync_v2"
            with order.on(stream, holds_up=holds_up) if order else contextlib.nullcontext():
                call(name, *ends[:: 1 if is_upload else -1], c_size_t(host.size), stream)

        with self._gpu.using("copy"):
            if host.size > _MOST_STAGED:
                start(host)
                return self.finish
            idle = self._stages[size := 1 << max(host.size - 1, 4095).bit_length()]
            try:
                stage = idle.pop()
            except IndexError:
                stage = _Stage(self._gpu, size)
            if is_upload:
                stage.bytes[: host.size] = host
            start(stage.bytes)
            call("cuEventRecord", stage.copied.handle, stream)

        def wait() -> None:
            with self._gpu.using("finish its work"):
                call("cuEventSynchronize", stage.copied.handle)
            if not is_upload:
                host[:] = stage.bytes[: host.size]
            if sum(n * len(each) for n, each in list(self._stages.items())) < _MOST_IDLE_STAGES:
                idle.append(stage)

        return wait

    def upload(self, target: Place, source: np.ndarray) -> Event:
        return self._transfer(source, target, is_upload=True)

    def prefetch(self, target: Place, source: np.ndarray) -> Event:
        return self._transfer(source, target, is_upload=True, holds_up=False)

    def download(self, target: np.ndarray, source: Place) -> Event:
        return self._transfer(target, source, is_upload=False)

    def copy(self, target: Place, source: Place) -> None:
        with self._gpu.using("copy"), contextlib.ExitStack() as stack:
            for order in filter(None, map(self._order, (target, source))):
                stack.enter_context(order.on(self._kernels))
            size = c_size_t(source.size)
            call("cuMemcpyDtoDAsync_v2", _at(target), _at(source), size, self._kernels)

    def load(self, kernels: Sequence[Kernel], runner: bytes) -> _Program:
        return _Program(self._module(kernels[0]), {x.name: x.shared_bytes for x in kernels})

    def _module(self, first: Kernel) -> Owned:
        with (gpu := self._gpu).using("build a kernel"):
            for binary in first.binaries:
                try:
                    return Owned(gpu, get(c_void_p, "cuModuleLoadData", binary), "cuModuleUnload")
                except DeviceError:  # it was compiled for another GPU, or for a later driver
                    if not cuda_compiler.is_available():
                        raise
            binary = cuda_compiler.compile_source(first.source, gpu.arch, gpu.driver_version)
            return Owned(gpu, get(c_void_p, "cuModuleLoadData", binary), "cuModuleUnload")

    def record(self, calls: Sequence[Call], threads: int, scratch: Place) -> Recording:
        with self._gpu.using("prepare its kernels"):
            # The scratch is in the arena, and a plan that needs no arena has none to order.
            arena = getattr(scratch.memory, "owner", None)
            if isinstance(arena, Owned) and arena not in self._arenas:
                self._arenas[arena] = _Order(self._gpu)
            return _Graph(self._gpu, calls, self._arenas.get(arena) if arena else None)

    def finish(self) -> None:
        with self._gpu.using("finish its work"):
            for stream in self._gpu.streams:
                call("cuStreamSynchronize", stream)

    def finish_all(self) -> None:
        """Wait for the work of every library on this GPU, whose streams are not known."""
        with self._gpu.using("finish its work"):
            call("cuCtxSynchronize")

    def precede(self, other: int | None) -> None:
        """Make another stream wait for our work so far. It is given as DLPack gives one."""
        if other in (-1, self.handle):
            return
        with self._gpu.using("hand an array over"):
            event = get(c_void_p, "cuEventCreate", _DISABLE_TIMING)
            call("cuEventRecord", event, self._kernels)
            # The driver's handles for the two default streams are DLPack's numbers, 1 and 2.
            call("cuStreamWaitEvent", c_void_p(other or 1), event, 0)
            call("cuEventDestroy_v2", event)


class _Program(NamedTuple):
    module: Owned
    shared_bytes: dict[str, int]


class _Parameters(ctypes.Structure):
    """This is CUDA_KERNEL_NODE_PARAMS_v1."""

    _fields_ = (
        ("function", c_void_p),
        ("sizes", c_uint * 6),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("extra", c_void_p),
    )


class _Node:
    def __init__(self, launch: Call) -> None:
        self._call, self._words = launch, np.zeros(len(launch.arguments), np.uint64)
        self._pointers = self._words.ctypes.data + 8 * np.arange(len(self._words), dtype=np.uint64)
        module, shared = launch.program.module, launch.program.shared_bytes[launch.name]
        function = get(c_void_p, "cuModuleGetFunction", module.handle, launch.name.encode())
        if shared:
            call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED, shared)
        self.parameters = _Parameters(
            function, shared_bytes=shared, arguments=self._pointers.ctypes.data
        )
        self.handle = c_void_p()
        self.sizes: list[int] = []
        self._varying: list[tuple[int, Any]] = []
        for position, x in enumerate(launch.arguments):
            if isinstance(x, Place) and not isinstance(x.memory, int):
                self._words[position] = _at(x).value
            else:
                self._varying.append((position, x))
        self._values: list[int] = []
        self.varies = bool(self._varying) or Number in map(type, (*launch.grid, *launch.block))

    def bind(self, arrays: Sequence[Memory], table: np.ndarray) -> bool:
        """Fill in the parameters for a call, and return whether any has changed."""
        sizes = extents((*self._call.grid, *self._call.block), table)
        values = [
            int.from_bytes(x.read(table).tobytes(), "little")
            if isinstance(x, Number)
            else arrays[x.memory].address
            for _, x in self._varying
        ]
        if (sizes, values) == (self.sizes, self._values):
            return False
        if max(sizes) >= 1 << 31:
            raise DeviceError(f"{self._call.name} would need a grid and a block of {sizes}")
        self.sizes, self._values, self.parameters.sizes = sizes, values, tuple(sizes)
        for (position, _), value in zip(self._varying, values, strict=True):
            self._words[position] = value
        return True


class _Graph:
    def __init__(self, gpu: Card, calls: Sequence[Call], order: _Order | None) -> None:
        self._gpu, self._nodes, self._order = gpu, list(map(_Node, calls)), order
        self._live: list[_Node] = []
        self._handles: list[Owned] = []
        """A node of the graph that is launched is named by its handle in the original."""

    def _instantiate(self) -> None:
        # The driver refuses a node with an empty grid.
        self._live, self._handles = [node for node in self._nodes if min(node.sizes) > 0], []
        graph = Owned(self._gpu, get(c_void_p, "cuGraphCreate", 0), "cuGraphDestroy")
        after: tuple[Any, c_size_t] = None, c_size_t(0)
        for node in self._live:
            add = "cuGraphAddKernelNode", graph.handle, *after, byref(node.parameters)
            node.handle = get(c_void_p, *add)
            after = byref(node.handle), c_size_t(1)
        handle = get(c_void_p, "cuGraphInstantiateWithFlags", graph.handle, c_uint64(0))
        self._handles = [Owned(self._gpu, handle, "cuGraphExecDestroy"), graph]

    def __call__(self, arrays: Sequence[Memory], table: np.ndarray) -> None:
        handles, self._handles = self._handles, []  # a failure must not leave it half patched
        with self._gpu.using("run its kernels"):
            nodes = (node for node in self._nodes if node.varies or not handles)
            changed = [node for node in nodes if node.bind(arrays, table)]
            if not handles or (
                changed and self._live != [x for x in self._nodes if min(x.sizes) > 0]
            ):
                self._instantiate()
                handles, changed = self._handles, []
            for node in (node for node in changed if min(node.sizes) > 0):
                patch = handles[0].handle, node.handle, byref(node.parameters)
                call("cuGraphExecKernelNodeSetParams", *patch)
            self._handles = handles
            stream = self._gpu.streams[0]
            with self._order.on(stream) if self._order else contextlib.nullcontext():
                call("cuGraphLaunch", handles[0].handle, stream)


_opening = threading.Lock()
_stream = functools.cache(CudaStream)
