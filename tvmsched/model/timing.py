"""This module provides `time_evaluator`, for models and operators alike."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tvmsched.errors import InputError

if TYPE_CHECKING:
    from tvm.runtime.module import BenchmarkResult

Measure = Callable[[int], float]
"""This makes a number of calls, and returns the seconds that they took."""


def evaluator(
    number: int, repeat: int, min_repeat_ms: float
) -> Callable[[Measure], BenchmarkResult]:
    if not all(isinstance(n, int | np.integer) and n >= 1 for n in (number, repeat)):
        raise InputError(f"number and repeat must be at least 1, not {number!r}, {repeat!r}")
    if not (isinstance(min_repeat_ms, int | float) and 0 <= min_repeat_ms < math.inf):
        raise InputError(f"min_repeat_ms must be 0 or more, not {min_repeat_ms!r}")

    def evaluate(measure: Measure) -> BenchmarkResult:
        from tvm.runtime.module import BenchmarkResult

        measure(1)  # to warm up
        results = []
        for _ in range(repeat):
            began = time.perf_counter()
            calls, seconds = number, measure(number)
            while (time.perf_counter() - began) * 1e3 < min_repeat_ms:
                more = max(calls // 2, 1)
                calls, seconds = calls + more, seconds + measure(more)
            results.append(seconds / calls)
        return BenchmarkResult(results)

    return evaluate
