"""The peers are ONNX Runtime, OpenVINO, and the most that this CPU can compute and read."""

from __future__ import annotations

import timeit
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from tvm import tirx

from benchmarks.models import Feed
from schedules import hardware
from schedules.cpu import registers
from schedules.loops import Loops, Phase
from topi_ext import expr
from tvmsched.codegen import phases
from tvmsched.runtime.host import memory

Call = Callable[[], Sequence[np.ndarray]]


def session_for(path: Path, threads: int, optimised: bool = True) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    if not optimised:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])


def onnx_runtime(path: Path, feed: Feed, threads: int) -> Call:
    session = session_for(path, threads)
    return lambda: session.run(None, feed)


def open_vino(path: Path, feed: Feed, threads: int, precision: str = "f32") -> Call:
    """Compile a model with OpenVINO, with its shapes fixed."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(x.shape) for name, x in feed.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def peak_gflops(threads: int) -> float:
    """Time a loop of float32 multiply-adds that touches no memory, and return its best rate."""
    cpu, steps, tasks = hardware.host_cpu(), 50_000, 32 * threads
    lanes = cpu.lanes(4)
    size = (cpu.isa.registers - 4) * lanes
    loops, values = Loops(), expr.buffer("values", (tasks + 1) * size, "float32")
    task, sums = loops.variable("task", tasks), loops.local("sums", size, "float32")
    for j in loops.vectors(size, lanes, tirx.ForKind.UNROLLED):
        loops.store(sums, j, expr.load(values, task * size + j))
    with loops.loop("step", steps):
        for j in loops.vectors(size, lanes, tirx.ForKind.UNROLLED):
            factor = expr.load(values, tasks * size)
            loops.store(sums, j, tirx.Add(tirx.Mul(factor, expr.load(sums, j)), factor))
    for j in loops.vectors(size, lanes, tirx.ForKind.UNROLLED):
        loops.store(values, task * size + j, expr.load(sums, j))
    zeros = np.zeros((tasks + 1) * size, np.float32)
    times = _timed(loops.phase(task, tasks, values), {"values": zeros}, threads, 200)
    return 2 * size * steps * tasks / min(times) / 1e9


def peak_bandwidth(threads: int) -> float:
    """Time a loop that adds up more memory than the caches hold, and return its bytes a second."""
    tasks, length, width = 1024, 1 << 16, 64
    loops, values = Loops(), expr.buffer("values", tasks * length, "int32")
    task, sums = loops.variable("task", tasks), expr.buffer("sums", tasks * width, "int32")
    own = registers.Sums(loops, 1, width, hardware.host_cpu().lanes(4), "int32")
    with loops.loop("step", length // width) as step:
        registers.prefetch(loops, values, task * length + step * width + 1024, width)
        own.add(lambda _, j: expr.load(values, task * length + step * width + j))
    for _, j, total in own.cells():
        loops.store(sums, task * width + j, total)
    arrays = {
        "sums": memory.allocate(4 * tasks * width),
        "values": memory.allocate(4 * tasks * length),
    }
    arrays["values"].view(np.int32)[:] = np.arange(tasks * length, dtype=np.int32)
    return 4 * tasks * length / min(_timed(loops.phase(task, tasks, sums), arrays, threads, 5))


def _timed(phase: Phase, arrays: Mapping[str, np.ndarray], threads: int, count: int) -> list[float]:
    start = phases.Loaded(phase, hardware.host_cpu().isa).launch(arrays, phase.tasks, threads)
    return timeit.repeat(lambda: start(()), number=1, repeat=count)
