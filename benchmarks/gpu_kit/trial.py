"""A trial is one case at work in its own process: its model, its oracle and its measurements."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tvmsched as ts
from benchmarks.gpu_kit import records, seeds, weights
from benchmarks.gpu_kit.records import Check, Kernel, Record, Time, Timing
from schedules import hardware
from tvmsched import api
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Fault, Plan

GPU = "cuda:0"

_TURN_SECONDS, _MOST_CALLS_IN_A_TURN = 0.04, 500


@dataclass(frozen=True)
class Case:
    """A case is a network, the calls to compile it for, and the function that checks it."""

    check: Callable[[Trial], None]
    network: Callable[[], torch.nn.Module]
    """This makes the network. It is exported with `torch.export`, unless it has `to_onnx`."""
    calls: Sequence[seeds.Call]
    """An axis whose size differs among the calls is dynamic. The last has no such size below 2."""
    options: Mapping[str, Any] = field(default_factory=lambda: {"devices": GPU, "fallback": None})
    """These are arguments of `ts.compile`. With a choice of devices, they must have `costs`."""
    faults: Sequence[Fault] = ()
    """The kit also holds the plans that the model falls back to after each of these."""
    peers: Sequence[str] = (records.EAGER,)
    """The first is what the report calls the network as PyTorch runs it, without a compiler."""
    seconds: float = 60
    """The case is stopped after this long."""
    dtype: str = "float32"
    """Floating inputs and the results have this type. Weights are always float32."""
    tolerance: float = records.TOLERANCE
    """A case whose factors are rounded needs a larger one, by the bits that they keep."""


class CannotRunError(Exception):
    """This machine lacks something that the case needs."""


def error_of(result: np.ndarray, due: np.ndarray, dtype: str = "float32") -> float:
    """Return a result's largest error as a share of the largest value that is due."""
    if result.shape != due.shape or result.dtype != dtype:
        return math.inf
    with np.errstate(all="ignore"):
        error = np.abs(result - due).max() / np.abs(due).max()
    return float(error) if np.isfinite(error) else math.inf


def as_numpy(results: Any) -> list[np.ndarray]:
    """Return one or several of PyTorch's, NumPy's or our arrays as a list of NumPy's."""
    several = results if isinstance(results, list | tuple) else [results]
    return [x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x) for x in several]


class Trial:
    def __init__(
        self, case: Case, path: Path, rounds: int, record: Record, publish: Callable[[], None]
    ) -> None:
        """`path` is the saved model, and each timing has this many `rounds` of turns.

        `publish` sends `record` out of the process, so that what it holds survives a crash.
        """
        self._rounds = rounds
        self.case, self.record, self._path, self._publish = case, record, path, publish
        warnings.simplefilter("error", ts.FallbackWarning)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.set_grad_enabled(False)
        self.torch_device = GPU if torch.cuda.is_available() else "cpu"
        self.host_network = case.network()
        self._weights = seeds.fill(self.host_network)

    @functools.cached_property
    def network(self) -> torch.nn.Module:
        """Return the network where PyTorch runs it, which is on the GPU if it can use that."""
        return copy.deepcopy(self.host_network).to(self.torch_device)

    @functools.cached_property
    def _oracle(self) -> torch.nn.Module:
        return copy.deepcopy(self.host_network).to(self.torch_device, torch.float64)

    @functools.cached_property
    def _saved(self) -> tuple[Source, list[Plan]]:
        source, plans = weights.load_with(self._path, self._weights)
        made = {plan.isa for plan in plans}
        usable = [isa.name for isa in hardware.host_instruction_sets() if isa.name in made]
        if not usable:
            raise CannotRunError(f"this CPU lacks {' and '.join(sorted(made))}")
        os.environ["TVMSCHED_CPU_ISA"] = usable[0]
        # Nothing can be compiled here, so the plans must serve however many cores there are.
        cores = hardware.host_cpu_for(os.cpu_count() or 1).cores
        return source, [replace(plan, cores=cores) for plan in plans]

    def load(self, threads: int | None = None) -> ts.Model:
        """Return a new model from the kit's plans, as `ts.load` would."""
        return api.prepare(*self._saved, None, threads)

    def inputs(self, seed: str, call: int = -1) -> list[np.ndarray]:
        return seeds.inputs(seed, self.case.calls[call], self.case.dtype)

    def tensors(self, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
        return [torch.from_numpy(x).to(self.torch_device) for x in arrays]

    def expected(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return PyTorch's answer in float64, so that its own rounding hides and adds nothing."""
        torch.backends.cudnn.benchmark = False  # the oracle's speed doesn't repay a search
        wide = (x.double() if x.is_floating_point() else x for x in self.tensors(inputs))
        return as_numpy(self._oracle(*wide))

    def require(self, what: str, holds: bool, error: float | None = None) -> None:
        """Record a check. One that fails fails the case, which goes on to learn what it can."""
        self.record.checks.append(Check(what, holds, error))
        self._publish()

    def compare(self, what: str, results: Any, expected: Sequence[np.ndarray]) -> None:
        error = _worst(results, expected, self.case.dtype)
        self.require(what, error <= self.case.tolerance, error)

    def compare_peer(self, peer: str, results: Any, expected: Sequence[np.ndarray]) -> None:
        """Record a peer's error, which would show if it were fast by computing in TF32."""
        self.record.peer_errors[peer] = _worst(results, expected, self.case.dtype)

    def require_on(self, model: ts.Model, *devices: str) -> None:
        """Check that the kernels of the model's latest call ran on just these devices."""
        used = sorted({str(step.device) for step in model.placement if step.nodes})
        what = f"its kernels run on {' and '.join(devices)} (they ran on {' and '.join(used)})"
        self.require(what, used == sorted(devices))

    @contextlib.contextmanager
    def expecting_fallback(self, words: str) -> Iterator[None]:
        """Check that a FallbackWarning with these words is given. Elsewhere, one is an error."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ts.FallbackWarning)
            yield
        said = [str(x.message) for x in caught if x.category is ts.FallbackWarning]
        self.record.notes += said
        self.require(f"a FallbackWarning says {words!r}", any(words in x for x in said))

    def profile(self, model: ts.Model, inputs: Sequence[np.ndarray]) -> None:
        self.record.kernels = [
            Kernel(x.seconds, x.gflops, x.device, x.operators, x.nodes)
            for x in model.profile(*inputs)
        ]
        self._publish()

    def peer(self, name: str, call: Callable[[], object]) -> dict[str, Callable[[], object]]:
        """Return a contender by its name, which says so if PyTorch has to use the CPU."""
        if self.torch_device == "cpu":
            self.record.missing[name] = "PyTorch has no CUDA here"
            return {f"{records.EAGER if name == records.CUBLAS else name} on the CPU": call}
        torch.backends.cudnn.benchmark = True
        return {name: lambda: (call(), torch.cuda.synchronize())}

    def time(
        self, what: str, contenders: Mapping[str, Callable[[], object]], pause: float = 0
    ) -> None:
        """Time contenders in turns, `pause` seconds apart. Each call must wait for its work.

        A case that has failed a check is not timed.
        """
        if not all(check.holds for check in self.record.checks):
            return
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for call in contenders.values():
            call()
        for number in range(self._rounds):
            # The order alternates, so that a drifting clock favours nobody.
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                time.sleep(pause)
                seconds[name] += _turn(contenders[name])
        times = {}
        for name, each in seconds.items():
            low, median, high = map(float, np.quantile(each, (0.25, 0.5, 0.75)))
            times[name] = Time(median, (low, high), len(each))
            self.record.missing.pop(name, None)
        self.record.timings.append(Timing(what, times))
        self._publish()


def _worst(results: Any, expected: Sequence[np.ndarray], dtype: str) -> float:
    return max(error_of(*pair, dtype) for pair in zip(as_numpy(results), expected, strict=True))


def _turn(call: Callable[[], object]) -> list[float]:
    """Return the seconds of each of some calls, after one that refills the caches."""
    call()
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < _TURN_SECONDS and len(marks) <= _MOST_CALLS_IN_A_TURN:
        call()
        marks.append(time.perf_counter())
    return np.diff(marks).tolist()
