"""Stock MetaSchedule under a budget of time.

Its builder and runner work in this process, since the default ones spend 20 s on each batch
starting theirs.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from schedules import hardware
from tvmsched.runtime import cpu
from tvmsched.runtime.devices import packed


def tuned(
    tensors: Sequence[te.Tensor], arrays: Sequence[np.ndarray], seconds: float
) -> Callable[[], object] | None:
    """A call of the fastest candidate, if any ran."""
    importlib.import_module("tvm.s_tir.tensor_intrin")  # slow, and no part of the budget
    level = hardware.host_cpu().isa.llvm_cpu
    target = tvm.target.Target({"kind": "llvm", "mcpu": level, "num-cores": cpu.usable_cores()})
    values, deadline = list(map(tvm.runtime.tensor, arrays)), time.monotonic() + seconds
    packed._prepare_thread_pool()
    times: list[float] = []
    best: dict[str, Any] = {"seconds": math.inf, "call": None}

    def measure(module: Any) -> Any:
        if time.monotonic() > deadline:
            raise RuntimeError("out of time")  # its only way to be stopped
        try:
            built = tvm.tirx.build(module, target=target)
        except RuntimeError as error:
            return ms.builder.BuilderResult(None, str(error))
        times.append(built.time_evaluator("main", tvm.cpu(), 1, 3, 10)(*values).median)
        if times[-1] < best["seconds"]:
            best.update(seconds=times[-1], call=functools.partial(built["main"], *values))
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
