"""OpenCL runs through pyopencl. TVM generates the source, but ships no runtime for it."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from schedules.hardware import STATIC_SHARED_BYTES, Gpu
from tvmsched.errors import DeviceError, reason
from tvmsched.runtime.devices.base import (
    BlockTooLargeError,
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
from tvmsched.runtime.plan import Kernel

# On a CPU, a whole group's private memory lies on one thread's stack.
_STACK_BYTES = 2 << 20
_CPU_TYPE = 2  # CL_DEVICE_TYPE_CPU


@functools.cache
def _discover() -> tuple[int, list[Any]]:
    """Return the process that asked, and the devices of all platforms, GPUs first."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import pyopencl as cl
    except ImportError:
        raise DeviceError('pyopencl is not installed: pip install "tvmsched[opencl]"') from None
    found = []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += platform.get_devices()
    return os.getpid(), sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


class OpenCL(Device):
    kind, device_type = "opencl", 4

    def _find(self) -> str:
        process, devices = _discover()
        if not devices:
            raise DeviceError("no OpenCL driver is installed (for the CPU: pocl-opencl-icd)")
        if self.index >= len(devices):
            raise DeviceError(f"the last OpenCL device is opencl:{len(devices) - 1}")
        if process != os.getpid():
            raise DeviceError("OpenCL was in use before this process forked: use spawn instead")
        return str(devices[self.index].name).strip()

    @contextlib.contextmanager
    def _using(self, what: str) -> Iterator[Any]:
        """Give pyopencl, and turn its errors into ours."""
        if _discover()[0] != os.getpid():
            self._require()
        import pyopencl as cl

        try:
            yield cl
        except cl.Error as error:
            detail = next((x for x in str(error).splitlines() if "error:" in x), reason(error))
            raise DeviceError(f"{self} cannot {what}: {detail.strip()}") from None

    @property
    def _hardware(self) -> Any:
        self._require()
        return _discover()[1][self.index]

    @property
    def limits(self) -> dict[str, int]:
        device = self._hardware
        sides = zip("xyz", device.max_work_item_sizes, strict=False)
        return {
            "max_threads_per_block": device.max_work_group_size,
            "max_shared_memory_per_block": device.local_mem_size,
            **{f"max_thread_{axis}": size for axis, size in sides},
            **({} if self._processor_id else {"max_local_memory_of_all_threads": _STACK_BYTES}),
        }

    def _describe(self) -> Gpu:
        if not self.exist:
            return Gpu.absent(self.kind)
        device = self._hardware
        needs = {"float16": "cl_khr_fp16", "float64": "cl_khr_fp64"}
        return Gpu(
            self.kind,
            min(Gpu.threads, device.max_work_group_size, device.max_work_item_sizes[0]),
            device.max_compute_units,
            tuple(dtype for dtype, name in needs.items() if name not in device.extensions.split()),
            shared_bytes=min(device.local_mem_size, STATIC_SHARED_BYTES),
            is_cpu=device.type == _CPU_TYPE,
        )

    @property
    def _processor_id(self) -> str | None:
        device = self._hardware
        with self._using("be queried") as cl:
            if device.type & cl.device_type.CPU:
                return None
            with contextlib.suppress(cl.Error):  # only NVIDIA's driver answers
                return f"PCI {device.pci_domain_id_nv}:{device.pci_bus_id_nv}"
        return str(self)

    def _stream(self) -> Stream:
        self._require()
        with _opening:
            return _stream(self)


class _Stream(Stream):
    def __init__(self, device: OpenCL) -> None:
        self._device, self._using, found = device, device._using, device._hardware
        with self._using("start") as cl:
            self._queue = cl.CommandQueue(cl.Context([found]))
            self.alignment = found.mem_base_addr_align // 8
            self.largest_buffer = found.max_mem_alloc_size
            self.burst = 2e7 if found.type & _CPU_TYPE else 1e10

    def allocate(self, size: int) -> Memory:
        what, most = f"allocate {size:,} bytes", self.largest_buffer
        if size > most:
            raise DeviceError(f"{self._device} cannot {what}: its limit is {most:,}")
        with self._using(what) as cl:
            return cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, max(size, 1))

    def _transfer(self, target: Any, source: Any, **offset: int) -> Event:
        with self._using("copy") as cl:
            event = cl.enqueue_copy(self._queue, target, source, is_blocking=False, **offset)
            self._queue.flush()

        def wait() -> None:
            with self._using("finish a copy"):
                event.wait()

        return wait

    def upload(self, target: Place, source: np.ndarray) -> Event:
        return self._transfer(target.memory, source, dst_offset=target.offset)

    def download(self, target: np.ndarray, source: Place) -> Event:
        return self._transfer(target, source.memory, src_offset=source.offset)

    def copy(self, target: Place, source: Place) -> None:
        span = {"byte_count": source.size, "src_offset": source.offset, "dst_offset": target.offset}
        with self._using("copy") as cl:
            cl.enqueue_copy(self._queue, target.memory, source.memory, **span)

    def load(self, kernels: Sequence[Kernel], runner: bytes) -> Any:
        device = self._queue.device
        most = device.max_parameter_size * 8 // device.address_bits
        if (count := max(len(kernel.arguments or ()) for kernel in kernels)) > most:
            raise DeviceError(
                f"{self._device} cannot give a kernel {count} arguments: its limit is {most}"
            )
        with self._using("build a kernel") as cl, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            exact = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT & device.single_fp_config
            options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
            program = cl.Program(self._queue.context, kernels[0].source).build(options)
            for kernel in kernels:
                ask, about = (
                    cl.Kernel(program, kernel.name).get_work_group_info,
                    cl.kernel_work_group_info,
                )
                self._check(
                    kernel, ask(about.WORK_GROUP_SIZE, device), ask(about.LOCAL_MEM_SIZE, device)
                )
        return program

    def _check(self, kernel: Kernel, most: int, shared: int) -> None:
        """Refuse a kernel past its own limits, which may be less than the device's."""
        threads = math.prod(size for size in kernel.block if isinstance(size, int))
        lacks, room = f"{self._device} cannot give a kernel", self._queue.device.local_mem_size
        if threads > most:
            raise BlockTooLargeError(f"{lacks} {threads} threads: it allows it {most}", most)
        if shared > room:
            raise DeviceError(f"{lacks} {shared:,} bytes of shared memory: it has {room:,}")

    def record(self, calls: Sequence[Call], threads: int, scratch: Place) -> Recording:
        with self._using("prepare a kernel") as cl:
            launches = [_Launch(cl, call) for call in calls]

        def start(arrays: Sequence[Memory], table: np.ndarray) -> None:
            with self._using("run a kernel") as cl:
                for launch in launches:
                    if sizes := launch.bind(arrays, table):
                        cl.enqueue_nd_range_kernel(self._queue, launch.kernel, *sizes)
                self._queue.flush()

        return start

    def finish(self) -> None:
        with self._using("finish its work"):
            self._queue.finish()


class _Launch:
    """A launch has a kernel object of its own, so it sets only the arguments that may change."""

    def __init__(self, cl: Any, call: Call) -> None:
        self.kernel, self._call = cl.Kernel(call.program, call.name), call
        self._varying: list[tuple[int, Any]] = []
        self._regions: list[Memory] = []  # a kernel doesn't keep its arguments alive
        for position, x in enumerate(call.arguments):
            if not isinstance(x, Place) or isinstance(x.memory, int):
                self._varying.append((position, x))
                continue
            is_whole = x.size == x.memory.size
            self._regions.append(
                x.memory if is_whole else x.memory.get_sub_region(x.offset, max(x.size, 1))
            )
            self.kernel.set_arg(position, self._regions[-1])
        self._table: np.ndarray | None = None
        self._sizes: tuple[list[int], list[int]] | None = None

    def bind(
        self, arrays: Sequence[Memory], table: np.ndarray
    ) -> tuple[list[int], list[int]] | None:
        """Set the arguments, and return the global and local sizes unless there is no work."""
        for position, x in self._varying:
            self.kernel.set_arg(
                position, x.read(table) if isinstance(x, Number) else arrays[x.memory]
            )
        if table is not self._table:
            grid, block = extents(self._call.grid, table), extents(self._call.block, table)
            whole = [a * b for a, b in zip(grid, block, strict=True)]
            self._table, self._sizes = table, (whole, block) if min(*grid, *block) > 0 else None
        return self._sizes


_opening = threading.Lock()
_stream = functools.cache(_Stream)
