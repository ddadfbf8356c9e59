"""OpenCL, through pyopencl. TVM generates the source, but ships no runtime for it."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from schedules.hardware import Gpu
from tvmsched.errors import DeviceError, reason
from tvmsched.runtime.devices.base import Device, Queue, Runner, Wait
from tvmsched.runtime.plan import DeviceKernel
from tvmsched.runtime.plan.sizes import evaluate

if TYPE_CHECKING:
    from tvmsched.runtime.formats.library import Code, Entry

# On a CPU, a whole group's private memory lies on one thread's stack.
_STACK_BYTES = 2 << 20


@functools.cache
def _discover() -> tuple[int, list[Any]]:
    """The process that asked, and the devices of all platforms, GPUs first."""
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


@functools.cache
def _queue(index: int) -> Any:
    """One in-order queue for each device, so that work happens in the order it was asked for."""
    import pyopencl as cl

    context = cl.Context([_discover()[1][index]])
    return cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def _build(cl: Any, queue: Any, source: str) -> Any:
    exact = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT & queue.device.single_fp_config
    options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        return cl.Program(queue.context, source).build(options)


_opening = threading.Lock()
_timing = threading.local()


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
    def _using(self, what: str) -> Iterator[tuple[Any, Any]]:
        self._require()
        import pyopencl as cl

        try:
            with _opening:
                queue = _queue(self.index)
            yield cl, queue
        except cl.Error as error:
            detail = next((x for x in str(error).splitlines() if "error:" in x), reason(error))
            raise DeviceError(f"{self} cannot {what}: {detail.strip()}") from None

    @property
    def limits(self) -> dict[str, int]:
        with self._using("be queried") as (cl, queue):
            device = queue.device
            sides = zip("xyz", device.max_work_item_sizes, strict=False)
            is_cpu = device.type & cl.device_type.CPU
            return {
                "max_threads_per_block": device.max_work_group_size,
                "max_shared_memory_per_block": device.local_mem_size,
                **{f"max_thread_{axis}": size for axis, size in sides},
                **({"max_local_memory_of_all_threads": _STACK_BYTES} if is_cpu else {}),
            }

    def _describe(self) -> Gpu:
        if not self.exist:
            return Gpu(self.kind)
        device = _discover()[1][self.index]
        needs = {"float16": "cl_khr_fp16", "float64": "cl_khr_fp64"}
        return Gpu(
            self.kind,
            min(Gpu.threads, device.max_work_group_size, device.max_work_item_sizes[0]),
            device.max_compute_units,
            tuple(dtype for dtype, name in needs.items() if name not in device.extensions.split()),
        )

    def _open(self) -> Queue:
        return _Queue(self)

    @property
    def _is_accelerator(self) -> bool:
        with self._using("be queried") as (cl, queue):
            return not queue.device.type & cl.device_type.CPU

    def sync(self) -> None:
        with self._using("finish its work") as (_, queue):
            queue.finish()

    def _allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        size = math.prod(shape) * dtype.itemsize
        with self._using(f"allocate {size:,} bytes") as (cl, queue):
            if size > (most := queue.device.max_mem_alloc_size):
                raise DeviceError(f"{self} cannot allocate {size:,} bytes: its limit is {most:,}")
            return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(size, 1))

    def _upload(self, memory: Any, source: np.ndarray) -> None:
        with self._using("copy") as (cl, queue):
            cl.enqueue_copy(queue, memory, source)

    def _download(self, memory: Any, target: np.ndarray) -> None:
        with self._using("copy") as (cl, queue):
            cl.enqueue_copy(queue, target, memory)

    def _time(self, start: Callable[[], None], number: int) -> float:
        """By the device's own clock: from the first kernel's start to the last one's end."""
        self.sync()
        events = _timing.events = []
        try:
            for _ in range(number):
                start()
                del events[1:-1]
        finally:
            del _timing.events
        self.sync()
        return (events[-1].profile.end - events[0].profile.start) / 1e9 if events else 0.0

    def _load(self, code: Code, entry: Entry) -> Runner:
        with self._using(f"compile {entry.name}") as (cl, queue):
            program = _build(cl, queue, code.source)
            kernels = [cl.Kernel(program, launch["kernel"]) for launch in entry.launches]
        setting = threading.Lock()  # a kernel holds its arguments until it is enqueued

        def run(args: Sequence[Any], variables: Mapping[str, Any]) -> None:
            temporaries = (evaluate(size, variables) for size in entry.temporaries)
            memory = [*args, *(self._allocate([size], np.dtype("uint8")) for size in temporaries)]
            with self._using(f"run {entry.name}") as (cl, queue), setting:
                for kernel, launch in zip(kernels, entry.launches, strict=True):
                    blocks, threads = (
                        [evaluate(x, variables) for x in launch[k]] for k in ("blocks", "threads")
                    )
                    if min(*blocks, *threads) <= 0:
                        continue
                    values = [
                        memory[x] if dtype is None else np.dtype(dtype).type(evaluate(x, variables))
                        for x, dtype in launch["arguments"]
                    ]
                    kernel.set_args(*values)
                    grid = [a * b for a, b in zip(blocks, threads, strict=True)]
                    event = cl.enqueue_nd_range_kernel(queue, kernel, grid, threads)
                    getattr(_timing, "events", []).append(event)
                queue.flush()

        return run


class _Queue(Queue):
    def __init__(self, device: OpenCL) -> None:
        self._device, self._using = device, device._using
        with self._using("be queried") as (_, queue):
            self.largest_buffer = queue.device.max_mem_alloc_size

    def allocate(self, size: int) -> Any:
        return self._device._allocate([size], np.dtype("uint8"))

    def view(self, memory: Any, offset: int, size: int) -> Any:
        with self._using("divide its memory"):
            return memory.get_sub_region(offset, size)

    def load(self, kernel: DeviceKernel) -> Any:
        with self._using("build a kernel") as (cl, queue):
            program = _build(cl, queue, kernel.source)
            ask, about = (
                cl.Kernel(program, kernel.name).get_work_group_info,
                cl.kernel_work_group_info,
            )
            most = ask(about.WORK_GROUP_SIZE, queue.device)
            shared = ask(about.LOCAL_MEM_SIZE, queue.device)
            if kernel.threads > most or shared > queue.device.local_mem_size:
                raise DeviceError(
                    f"{self._device} cannot give a kernel {kernel.threads} threads and {shared:,} "
                    f"bytes of shared memory: it has {most} and {queue.device.local_mem_size:,}"
                )
        return program

    def record(
        self, calls: Sequence[tuple[DeviceKernel, Any, Sequence[Any]]]
    ) -> Callable[[], None]:
        ready = []
        with self._using("prepare a kernel") as (cl, _):
            for kernel, program, memory in calls:
                bound = cl.Kernel(program, kernel.name)
                for position, each in enumerate(memory):
                    bound.set_arg(position, each)
                ready.append((bound, (kernel.blocks * kernel.threads,), (kernel.threads,)))

        def start() -> None:
            with self._using("run a kernel") as (cl, queue):
                for arguments in ready:
                    cl.enqueue_nd_range_kernel(queue, *arguments)
                queue.flush()

        return start

    def _copy(self, target: Any, source: Any) -> Wait:
        with self._using("copy") as (cl, queue):
            event = cl.enqueue_copy(queue, target, source, is_blocking=False)
            queue.flush()

        def wait() -> None:
            with self._using("finish a copy"):
                event.wait()

        return wait

    def upload(self, memory: Any, source: np.ndarray) -> Wait:
        return self._copy(memory, source)

    def download(self, memory: Any, target: np.ndarray) -> Wait:
        return self._copy(target, memory)

    def finish(self) -> None:
        self._device.sync()
