"""Run stock MetaSchedule under a budget of time.

Its builder and runner are replaced, since the default ones spend 20 s on each batch starting
their processes.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import math
import os
import signal
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi_orcjit
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from schedules import hardware
from tvmsched.runtime.host import cpu

_MOST_BUILD_SECONDS = 5
_ONE_CORE_EACH = -2  # TVM's kSpecifyOneCorePerThread


@functools.cache
def _prepare_thread_pool() -> None:
    """Keep TVM from using half the cores, pinning the caller, and spinning in others' turns."""
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "5000")
    allowed = os.sched_getaffinity(0)
    cores = [str(core) for core in sorted(allowed)[: cpu.usable_cores()]]
    tvm.get_global_func("runtime.config_threadpool")(_ONE_CORE_EACH, len(cores), cores)
    os.sched_setaffinity(0, allowed)


def _compiled(module: Any, target: Any) -> bytes:
    """Compile a candidate in a child process, since LLVM may never finish it."""
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        if not (child := os.fork()):
            try:
                signal.alarm(_MOST_BUILD_SECONDS)
                tvm.tirx.build(module, target=target).write_to_file(file.name, "o")
            finally:
                os._exit(0)
        return b"" if os.waitpid(child, 0)[1] else file.read()


def tuned(
    tensors: Sequence[te.Tensor], arrays: Sequence[np.ndarray], seconds: float
) -> Callable[[], object] | None:
    """Return a call of the fastest candidate, if any ran."""
    importlib.import_module("tvm.s_tir.tensor_intrin")  # slow, and no part of the budget
    level = hardware.host_cpu().isa.llvm_cpu
    target = tvm.target.Target({"kind": "llvm", "mcpu": level, "num-cores": cpu.usable_cores()})
    values, deadline = list(map(tvm.runtime.tensor, arrays)), time.monotonic() + seconds
    _prepare_thread_pool()
    times: list[float] = []
    best: dict[str, Any] = {"seconds": math.inf, "call": None}

    def measure(module: Any) -> Any:
        if time.monotonic() > deadline:
            raise RuntimeError("out of time")  # its only way to be stopped
        if not (code := _compiled(module, target)):
            return ms.builder.BuilderResult(None, "it failed, or took too long")
        built = tvm_ffi_orcjit.default_session().load_module([code], keep_module_alive=True)
        call = functools.partial(built.get_function("main"), *values)
        count = math.ceil(0.01 / timeit.timeit(call, number=1))
        times.append(statistics.median(timeit.repeat(call, number=count, repeat=3)) / count)
        if times[-1] < best["seconds"]:
            best.update(seconds=times[-1], call=call)
        return ms.builder.BuilderResult(str(len(times) - 1), None)

    @derived_object
    class Builder(ms.builder.PyBuilder):
        def build(self, inputs: Sequence[Any]) -> list[Any]:
            return [measure(each.mod) for each in inputs]

    @derived_object
    class Runner(ms.runner.PyRunner):
        def run(self, inputs: Sequence[Any]) -> list[Any]:
            return [ms.runner.LocalRunnerFuture([times[int(x.artifact_path)]]) for x in inputs]

    logging.disable(logging.WARNING)
    callbacks = [ms.measure_callback.AddToDatabase(), ms.measure_callback.UpdateCostModel()]
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(RuntimeError):
        ms.tune_tir(
            te.create_prim_func(list(tensors)),
            target,
            folder,
            100_000,
            num_trials_per_iter=32,
            builder=Builder(),
            runner=Runner(),
            measure_callbacks=callbacks,
        )
    return best["call"]
