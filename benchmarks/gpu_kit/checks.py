"""These functions check each kind of case against PyTorch, and then time it beside its peers."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

import tvmsched as ts
from benchmarks.gpu_kit import seeds
from benchmarks.gpu_kit.records import COMPILED, EAGER, OURS
from benchmarks.gpu_kit.trial import GPU, CannotRunError, Trial
from tvmsched.model import foreign
from tvmsched.runtime.host import cpu
from tvmsched.runtime.plan import HOST

# The idle threads of either side spin for a while, on the cores that the other is about to use.
_SPINNING_SECONDS = 0.05


def _shapes(call: seeds.Call) -> str:
    shapes = (x.shape if isinstance(x, seeds.Integers) else x for x in call)
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)


def _from_the_host(trial: Trial, model: ts.Model, *devices: str) -> None:
    """Check each of the case's calls on NumPy's arrays, and profile the last."""
    for number, call in enumerate(trial.case.calls):
        inputs = trial.inputs("host", number)
        trial.compare(f"{_shapes(call)} from the host", model(*inputs), trial.expected(inputs))
        trial.require_on(model, *devices)
    trial.profile(model, inputs)


def _resident(trial: Trial, model: ts.Model, compiled: Callable[..., object] | None = None) -> None:
    """Check and time the last call with its inputs and outputs on the GPU."""
    # The inputs are new, so that what an earlier call left in memory is not the answer.
    expected = trial.expected(inputs := trial.inputs("resident"))
    given = [ts.array(x, GPU) for x in inputs]
    poison = [np.full(x.shape, np.nan, trial.case.dtype) for x in expected]
    out = {name: ts.array(x, GPU) for name, x in zip(model.output_names, poison, strict=True)}
    trial.compare("with its data on the GPU", model.run(given, out=out), expected)

    tensors, wait = trial.tensors(inputs), ts.device(GPU).sync
    contenders: dict[str, Callable[[], object]] = {
        OURS: lambda: (model.run(given, out=out), wait())
    }
    for name, network in ((trial.case.peers[0], trial.network), (COMPILED, compiled)):
        if network is not None:
            contenders |= trial.peer(name, call := functools.partial(network, *tensors))
            trial.compare_peer(name, call(), expected)
    trial.time(_shapes(trial.case.calls[-1]), contenders)
    trial.compare("after many calls", list(out.values()), expected)


def on_the_gpu(trial: Trial) -> None:
    _from_the_host(trial, model := trial.load(), GPU)
    _resident(trial, model)


def split(trial: Trial) -> None:
    _from_the_host(trial, model := trial.load(), HOST, GPU)
    _resident(trial, model)


def budget(trial: Trial) -> None:
    """Check that a model that is too large for its budget uses the GPU, and stays within it."""
    most = trial.case.options["memory"][GPU]
    size = sum(x.nbytes for x in trial.host_network.parameters())
    trial.require(f"its {size:,} bytes of weights pass the budget", size > most)

    def check_memory() -> None:
        held = model.memory[GPU]
        trial.require(f"it holds {held:,} bytes of a budget of {most:,}", 0 < held <= most)

    _from_the_host(trial, model := trial.load(), HOST, GPU)
    check_memory()
    _resident(trial, model)
    check_memory()


def compile_peer(trial: Trial, backend: str, lock: Path) -> Callable[..., object]:
    """Return the network from `torch.compile`, with all of its compiling done.

    Other processes may compile meanwhile. But on a first call Triton and cuDNN choose their kernels
    by timing them, so that is made while holding `lock`, with the GPU otherwise idle.
    """
    with lock.open("w") as file:

        def compile_and_queue(graph: object, example: object) -> object:
            ready = torch._dynamo.lookup_backend(backend)(graph, example)
            fcntl.flock(file, fcntl.LOCK_EX)
            return ready

        # Without fullgraph, the parts that failed to compile would be timed as if they had not.
        options = {"backend": compile_and_queue, "fullgraph": True, "dynamic": False}
        compiled = torch.compile(trial.network, **options)
        tensors = trial.tensors(trial.inputs("resident"))
        for call in trial.peer(COMPILED, lambda: compiled(*tensors)).values():
            call()
    return compiled


def beside_compiled(trial: Trial, compiled: Callable[..., object]) -> None:
    _resident(trial, trial.load(), compiled)


@contextlib.contextmanager
def _full_card(trial: Trial, spare: int) -> Iterator[None]:
    """Hold all of the GPU's memory but about `spare` bytes, which the driver needs for code."""
    reserve, held, size = ts.empty(spare, "uint8", GPU), [], 1 << 36
    while size > spare // 16:
        try:
            held.append(ts.empty(size, "uint8", GPU))
        except ts.DeviceError as error:
            if "out of memory" not in str(error):
                raise
            size //= 2
    del reserve
    trial.record.notes.append(f"{sum(x.shape[0] for x in held):,} bytes filled the card")
    yield
    held.clear()


def out_of_memory(trial: Trial) -> None:
    """Check a fallback when the activations don't fit, and then when the weights don't.

    The first call is small. The last has activations as large as the largest weight, or more.
    """
    few, many = trial.inputs("few", 0), trial.inputs("many")
    due_for_few, due_for_many = trial.expected(few), trial.expected(many)
    spare = max(x.nbytes for x in trial.host_network.parameters()) // 2

    trial.compare("with room", (model := trial.load())(*few), due_for_few)
    trial.require_on(model, GPU)
    with _full_card(trial, spare):
        with trial.expecting_fallback("out of memory"):
            trial.compare("with no room for its activations", model(*many), due_for_many)
        trial.require_on(model, HOST)
    trial.compare("the small call again", model(*few), due_for_few)
    trial.require_on(model, GPU)

    with _full_card(trial, spare):
        with trial.expecting_fallback("out of memory"):
            trial.compare("with no room for its weights", (late := trial.load())(*few), due_for_few)
        trial.require_on(late, HOST)
    trial.compare("loaded with room again", (fresh := trial.load())(*many), due_for_many)
    trial.require_on(fresh, GPU)


def session(trial: Trial) -> None:
    """Check a decoder, whose calls are its steps, and whose inputs after the first are caches."""
    steps = range(len(trial.case.calls))
    tokens = [seeds.inputs(f"token {step}", trial.case.calls[step][:1])[0] for step in steps]
    caches = empty = trial.inputs("empty", 0)[1:]
    expected = []
    for token in tokens:
        result, *caches = trial.expected([token, *caches])
        expected.append(result)

    decoding = (model := trial.load()).session()

    def ours() -> list[np.ndarray]:
        decoding.reset()
        return [decoding(token)[0] for token in tokens]

    def theirs() -> list[np.ndarray]:
        state, results = trial.tensors(empty), []
        for token in tokens:
            result, *state = trial.network(*trial.tensors([token]), *state)
            results.append(result.numpy(force=True))
        return results

    trial.compare(f"each of {len(tokens)} steps", ours(), expected)
    trial.require_on(model, GPU)
    state = list(decoding.state.values())
    trial.compare("the caches", state, caches)
    trial.require("the caches lie on the GPU", {str(x.device) for x in state} == {GPU})
    trial.compare("each step after a reset", ours(), expected)
    trial.profile(model, tokens[:1])
    trial.record.notes.append("the profile is of a first step, whose caches are empty")
    trial.compare_peer(EAGER, theirs(), expected)
    trial.time(f"{len(tokens)} steps", {OURS: ours, **trial.peer(EAGER, theirs)})


def dlpack(trial: Trial) -> None:
    """Check that tensors pass to and from PyTorch in order, while its stream is still busy."""
    if trial.torch_device != GPU:
        raise CannotRunError("it needs PyTorch's CUDA tensors, and PyTorch has no CUDA here")
    model, stream, square = trial.load(), torch.cuda.Stream(), torch.rand(4096, 4096, device=GPU)
    (name,) = model.output_names

    def write_late(target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Queue a copy behind slow work, so that whoever fails to wait for it gets there first."""
        for _ in range(32):
            square @ square
        return target.copy_(values)

    def into_ours(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        (result,) = model.run([x], device=GPU)
        tensor = torch.from_dlpack(result)
        trial.require("PyTorch shares our memory", tensor.data_ptr() == result._memory.address)
        # If the tensor did not keep the array's memory, the next array would be given it.
        del result
        ts.array(np.full(tuple(y.shape), np.nan, np.float32), GPU)
        return tensor

    def through_a_front_door(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        (tensor,) = foreign.run(model, [x], x)
        trial.require("foreign.run gives a CUDA tensor", tensor.is_cuda)
        return tensor

    ways: Mapping[str, Callable[[torch.Tensor, torch.Tensor], object]] = {
        "model.run on a tensor": lambda x, y: model.run([x]),
        "model.run on a transposed tensor": lambda x, y: model.run([x.T.contiguous().T]),
        "torch.from_dlpack of a result": into_ours,
        "out= a tensor": lambda x, y: model.run([x], out={name: y}),
        "foreign.run": through_a_front_door,
    }
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for what, way in ways.items():
            expected = trial.expected(inputs := trial.inputs(what))
            (values,) = trial.tensors(inputs)
            poison = torch.full(expected[0].shape, torch.nan, device=GPU)
            x, y = values.clone(), poison.clone()
            # A first use loads kernels, which may wait for the whole GPU and so hide a wrong order.
            way(write_late(x, values), y)
            x.fill_(torch.nan)
            stream.synchronize()
            write_late(x, values)
            write_late(y, poison)
            trial.require(f"PyTorch's stream is busy before {what}", not stream.query())
            trial.compare(what, way(x, y), expected)
    trial.require_on(model, GPU)


def cpu_scaling(trial: Trial) -> None:
    """Check and time the model on 1, 2, 4 and so on threads, up to every usable core."""
    expected, cores = trial.expected(inputs := trial.inputs("host")), cpu.usable_cores()
    theirs = functools.partial(trial.host_network, *map(torch.from_numpy, inputs))
    for threads in sorted({cores, *(1 << power for power in range(cores.bit_length()))}):
        torch.set_num_threads(threads)
        ours = functools.partial(model := trial.load(threads), *inputs)
        trial.compare(what := f"{threads} thread{'s' * (threads > 1)}", ours(), expected)
        trial.time(what, {OURS: ours, f"{EAGER} on the CPU": theirs}, _SPINNING_SECONDS)
    trial.require_on(model, HOST)
    trial.profile(model, inputs)
    theirs_use = torch.backends.cpu.get_cpu_capability()
    trial.record.notes.append(f"we use {os.environ['TVMSCHED_CPU_ISA']}, and PyTorch {theirs_use}")
