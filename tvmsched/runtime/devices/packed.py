"""The CPU and CUDA, whose functions are TVM's own packed functions."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from schedules import hardware
from tvmsched.errors import DeviceError, reason
from tvmsched.runtime.devices import cuda, nvcc
from tvmsched.runtime.devices.base import Device, Queue, Runner
from tvmsched.runtime.host import cpu, thread_pool

if TYPE_CHECKING:
    from tvmsched.runtime.formats.library import Code, Entry


@functools.lru_cache(maxsize=256)
def _link(objects: tuple[bytes, ...], *, forever: bool) -> Any:
    import tvm  # noqa: F401  (the code calls into its runtime)
    import tvm_ffi_orcjit

    return tvm_ffi_orcjit.default_session().load_module(objects, keep_module_alive=forever)


class _TvmDevice(Device):
    def _tvm_device(self) -> Any:
        import tvm

        return tvm.device(self.kind, self.index if self.kind == "cuda" else 0)

    @contextlib.contextmanager
    def _reporting(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TVM raises many types
            raise DeviceError(f"{self} cannot {what}: {reason(error)}") from None

    def _allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        import tvm

        with self._reporting(f"allocate {dtype}{list(shape)}"):
            return tvm.runtime.empty(shape, dtype.name, self._tvm_device())

    def _upload(self, memory: Any, source: np.ndarray) -> None:
        with self._reporting("copy"):
            memory.copyfrom(source)

    def _download(self, memory: Any, target: np.ndarray) -> None:
        with self._reporting("copy"):
            target[...] = memory.numpy()

    def _function(self, code: Code, entry: Entry, *more: bytes) -> tuple[Callable[..., None], Any]:
        """And its module, which has `more` objects linked in."""
        if code.isa not in {isa.name for isa in hardware.host_instruction_sets()}:
            raise DeviceError(f"{entry.name} was built for {code.isa}, which this CPU lacks")
        with self._reporting(f"load {entry.name}"):
            # A system library registers pointers to its code with TVM.
            module = _link((*code.objects, *more), forever=code.system_lib)
            function = module.get_function(entry.name)

        def call(*args: Any, module: Any = module) -> None:
            try:
                function(*args)
            except Exception as error:  # TVM raises many types
                raise DeviceError(f"{entry.name} failed on {self}: {reason(error)}") from None

        return call, module


class Cpu(_TvmDevice):
    """Any index exists: each is the same processor, with memory that counts as its own."""

    kind, device_type = "cpu", 1

    def _find(self) -> str:
        return platform.processor() or platform.machine()

    def _load(self, code: Code, entry: Entry) -> Runner:
        if not any(b"TVMBackendParallelLaunch" in each for each in code.objects):
            function, _ = self._function(code, entry)
            return lambda args, _: function(*args)
        if any(b"TVMBackendParallelBarrier" in each for each in code.objects):
            raise DeviceError(
                f"{entry.name} has a barrier inside a parallel loop: make it two parallel loops"
            )
        from tvmsched.codegen import parallel, runner

        isa, chosen = hardware.host_cpu().isa, os.environ.get("TVM_NUM_THREADS", "")
        threads = cpu.thread_count((int(chosen) if chosen.isdecimal() else 0) or None)
        function, module = self._function(code, entry, parallel.compile_launch(isa))
        module.get_function(parallel.ADOPT)()
        native, step = runner.compile_runner(isa), module.get_function(parallel.STEP)
        return lambda args, _: thread_pool.lend(
            native, threads, step.__chandle__(), lambda: function(*args)
        )


class Cuda(_TvmDevice):
    kind, device_type = "cuda", 2

    def _find(self) -> str:
        return cuda.open_gpu(self.index).name

    def _describe(self) -> hardware.Gpu:
        units = cuda.open_gpu(self.index).units if self.exist else hardware.Gpu.units
        return hardware.Gpu(self.kind, units=units)

    def _open(self) -> Queue:
        self._require()
        return cuda.Stream(cuda.open_gpu(self.index))

    @property
    def _is_accelerator(self) -> bool:
        return True

    @property
    def limits(self) -> dict[str, int]:
        """These are the same for every GPU that CUDA supports, so they hold for an absent one."""
        return {
            "max_threads_per_block": 1024,
            "max_thread_x": 1024,
            "max_thread_y": 1024,
            "max_thread_z": 64,
            "max_block_x": (1 << 31) - 1,
            "max_block_y": 65535,
            "max_block_z": 65535,
            "max_shared_memory_per_block": 48 << 10,
            "max_local_memory_per_block": 512 << 10,
        }

    @property
    def _arch(self) -> str:
        return cuda.open_gpu(self.index).arch if self.exist else super()._arch

    def sync(self) -> None:
        self._require()
        with self._reporting("finish its work"):
            self._tvm_device().sync()

    def _load(self, code: Code, entry: Entry) -> Runner:
        with nvcc.serving_tvm(lambda source: nvcc.compile_source(source, self._arch)):
            function, _ = self._function(code, entry)
        return lambda args, _: function(*args)
