"""This module has the linear algebra that needs pivoting."""

from __future__ import annotations

from typing import Any

from tvm import te, tirx
from tvm.script.ir_builder import tirx as T

from topi_ext.serial import by_loops, cells, each, when
from topi_ext.transform import shape_of


def determinant(x: te.Tensor) -> list[te.Tensor]:
    """Return the determinant of each of a stack of matrices, by elimination in float64.

    The eliminated matrices are the second result.
    """
    count, n, _ = shape_of(x)

    def write(x: Any, result: Any, work: Any) -> None:
        with each(count, T.parallel) as b:
            best, held = cells(1), cells(1, "float64")
            with each(n) as i, each(n) as j:
                work[b, i, j] = x[b, i, j].astype("float64")
            result[b] = tirx.const(1, "float64")
            with each(n) as k:
                best[0] = k
                with (
                    each(n - k) as i,
                    when(tirx.abs(work[b, k + i, k]) > tirx.abs(work[b, best[0], k])),
                ):
                    best[0] = k + i
                with when(best[0] > k):
                    result[b] = tirx.Mul(result[b], tirx.const(-1, "float64"))
                    with each(n) as j:
                        held[0] = work[b, k, j]
                        work[b, k, j] = work[b, best[0], j]
                        work[b, best[0], j] = held[0]
                result[b] = tirx.Mul(result[b], work[b, k, k])
                with when(tirx.abs(work[b, k, k]) > 0), each(n - k - 1) as i:
                    held[0] = tirx.Div(work[b, k + 1 + i, k], work[b, k, k])
                    with each(n - k) as j:
                        term = tirx.Mul(held[0], work[b, k, k + j])
                        work[b, k + 1 + i, k + j] = tirx.Sub(work[b, k + 1 + i, k + j], term)

    return by_loops(write, [x], [((count,), "float64"), ((count, n, n), "float64")])
