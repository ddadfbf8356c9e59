"""Compare the library's GEMM with NumPy's, and its SpMM with SciPy's, on the CPU.

python -m benchmarks.operators
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse

import schedules
import topi_ext
import tvmsched as ts
from benchmarks.run import check, interleave
from topi_ext import sparse
from tvmsched import te

CallSignature = tuple[str, list[Any], list[ts.Array], Callable[[], np.ndarray]]
"""A case has a label, the function's tensors, the values of its inputs, and the peer."""

_GEMMS = (
    *((n, n, n) for n in (128, 256, 512, 1024, 2048)),
    *((1, 2048, 2048), (16, 4096, 1024), (4096, 16, 1024), (2048, 2048, 32), (64, 64, 8192)),
    *((127, 255, 511), (1000, 999, 1001), (333, 1537, 77)),
)
_SPMMS = ((4096, 0.01, 64), (10000, 0.001, 128), (2000, 0.05, 16), (5000, 0.005, 45))
_ROUNDS = 7


def _gemms() -> Iterator[CallSignature]:
    rng = np.random.default_rng(0)
    for m, n, k in _GEMMS:
        values = [rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n))]
        a, b = (te.placeholder(x.shape) for x in values)
        peer = functools.partial(np.matmul, *values, out=np.empty((m, n), np.float32))
        yield f"{m} x {n} x {k}", [a, b, topi_ext.gemm(a, b)], list(map(ts.array, values)), peer


def _spmms() -> Iterator[CallSignature]:
    rng = np.random.default_rng(0)
    for size, density, columns in _SPMMS:
        matrix = scipy.sparse.random(size, size, density, "csr", np.float32, rng)
        dense, stored = rng.standard_normal((size, columns), np.float32), sparse.array(matrix)
        a, b = sparse.placeholder(matrix.shape), te.placeholder(dense.shape)
        tensors = [a.data, a.indices, a.indptr, b, sparse.spmm(a, b)]
        values = [stored.data, stored.indices, stored.indptr, ts.array(dense)]
        label = f"{size}², {density:.1%}, by {columns}"
        yield label, tensors, values, functools.partial(matrix.dot, dense)


def main() -> None:
    for title, cases in (
        ("GEMM, M x N x K, against NumPy", _gemms),
        ("SpMM against SciPy", _spmms),
    ):
        print(f"{title}; the ratio is its time over ours")
        ratios = []
        for label, tensors, values, peer in cases():
            expected = peer()
            result = ts.empty(expected.shape)
            function = ts.build(schedules.default(tensors[-1:], "llvm"), tensors)
            ours, theirs = interleave([functools.partial(function, *values, result), peer], _ROUNDS)
            check(result.numpy(), expected)
            ratios.append(statistics.median(np.divide(theirs, ours)))
            print(
                f"  {label:24} {statistics.median(ours) * 1e3:9.3f} ms {ratios[-1]:6.2f}",
                flush=True,
            )
        print(f"  {'geometric mean':37} {statistics.geometric_mean(ratios):6.2f}")


if __name__ == "__main__":
    main()
