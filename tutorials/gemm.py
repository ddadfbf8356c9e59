"""Write a schedule for a matrix product, step by step, on the CPU and then on OpenCL.

python tutorials/gemm.py [size, a multiple of 64; default 1024]
"""

import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import tvmsched as ts
from tvmsched import te

Scheduled = tuple[te.Schedule, list[Any]]


def define(n: int) -> list[Any]:
    a, b = te.placeholder((n, n), name="A"), te.placeholder((n, n), name="B")
    k = te.reduce_axis((0, n), "k")
    return [a, b, te.compute((n, n), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), "C")]


def naive(n: int) -> Scheduled:
    """Leave three plain loops. The innermost reads a cache line for each element of B."""
    a, b, c = define(n)
    return te.create_schedule(c.op), [a, b, c]


def tiled(n: int) -> Scheduled:
    """Work on a block of C at a time, along rows, a vector at once."""
    a, b, c = define(n)
    s = te.create_schedule(c.op)
    i_outer, j_outer, i, j = s[c].tile(c.op.axis[0], c.op.axis[1], 32, 64)
    s[c].reorder(i_outer, j_outer, c.op.reduce_axis[0], i, j)
    s[c].vectorize(j)
    return s, [a, b, c]


def tile_shape() -> tuple[int, int]:
    """Choose a tile whose sums leave registers for only a row of B and an element of A."""
    assembly = ts.build(*tiled(64), "llvm").get_source("asm")
    return (6, 64) if "zmm" in assembly else (6, 16) if "vfmadd" in assembly else (4, 8)


def keep_in_registers(s: te.Schedule, c: Any) -> Any:
    """Sum a small tile of C in registers, and store it once. Returns the loop over its columns."""
    sums = s.cache_write(c, "local")
    i_outer, j_outer, i, j = s[c].tile(c.op.axis[0], c.op.axis[1], *tile_shape())
    s[c].reorder(j_outer, i_outer)
    s[c].unroll(i)
    s[c].vectorize(j)
    s[sums].compute_at(s[c], i_outer)
    k_outer, k = s[sums].split(s[sums].op.reduce_axis[0], 4)
    row, column = s[sums].op.axis
    s[sums].reorder(k_outer, k, row, column)
    s[sums].unroll(k)
    s[sums].unroll(row)
    s[sums].vectorize(column)
    return j_outer


def registers(n: int) -> Scheduled:
    a, b, c = define(n)
    s = te.create_schedule(c.op)
    keep_in_registers(s, c)
    return s, [a, b, c]


def packed(n: int, *, parallel: bool = False) -> Scheduled:
    """Copy the strip of B that a column of tiles uses, so that it lies together in the cache."""
    a, b, c = define(n)
    s = te.create_schedule(c.op)
    strip = s.cache_read(b, "global", [c])
    columns = keep_in_registers(s, c)
    s[strip].compute_at(s[c], columns)
    s[strip].vectorize(s[strip].op.axis[1])
    if parallel:
        s[c].parallel(columns)
    return s, [a, b, c]


def parallel(n: int) -> Scheduled:
    return packed(n, parallel=True)


def a_thread_each(n: int) -> Scheduled:
    """On a GPU, loops are bound to blocks and to the threads in them."""
    a, b, c = define(n)
    s = te.create_schedule(c.op)
    tags = "blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x"
    for loop, tag in zip(s[c].tile(c.op.axis[0], c.op.axis[1], 16, 16), tags, strict=True):
        s[c].bind(loop, te.thread_axis(tag))
    return s, [a, b, c]


def shared_memory(n: int) -> Scheduled:
    """A block's threads fetch strips of A and B together, and each sums 8 by 8 elements of C."""
    a, b, c = define(n)
    s = te.create_schedule(c.op)
    strips = [s.cache_read(each, "shared", [c]) for each in (a, b)]
    sums = s.cache_write(c, "local")
    y, x = te.thread_axis("threadIdx.y"), te.thread_axis("threadIdx.x")

    block_i, block_j, i, j = s[c].tile(c.op.axis[0], c.op.axis[1], 64, 64)
    thread_i, thread_j, _, _ = s[c].tile(i, j, 8, 8)
    s[c].bind(block_i, te.thread_axis("blockIdx.y"))
    s[c].bind(block_j, te.thread_axis("blockIdx.x"))
    s[c].bind(thread_i, y)
    s[c].bind(thread_j, x)

    s[sums].compute_at(s[c], thread_j)
    k_outer, k = s[sums].split(s[sums].op.reduce_axis[0], 32)
    s[sums].reorder(k_outer, k, *s[sums].op.axis)
    for loop in s[sums].op.axis:
        s[sums].unroll(loop)
    for strip in strips:
        s[strip].compute_at(s[sums], k_outer)
        for loop, thread in zip(s[strip].op.axis, (y, x), strict=True):
            s[strip].bind(s[strip].split(loop, nparts=8)[0], thread)
    return s, [a, b, c]


def main() -> None:
    n = int(sys.argv[1]) if sys.argv[1:] else 1024
    a, b = np.random.default_rng(0).standard_normal((2, n, n), np.float32)
    expected = a @ b

    def report(step: Callable[[int], Scheduled], device: ts.Device) -> None:
        # 6 rows don't divide the size. Partitioning gives the last tile code of its own.
        with ts.build_config(partition_const_loop=True):
            function = ts.build(*step(n), device)
        args = ts.array(a, device), ts.array(b, device), ts.empty((n, n), "float32", device)
        repeat = 1 if step in (naive, a_thread_each) else 5
        seconds = function.time_evaluator(function.entry_name, device, 1, repeat, 100)(*args).min
        np.testing.assert_allclose(args[2].numpy(), expected, atol=1e-4 * np.abs(expected).max())
        time.sleep(0.1)  # idle threads spin for a while
        peer = min(timeit.repeat(lambda: a @ b, number=1, repeat=10))
        time.sleep(0.1)
        speed = f"{2 * n**3 / seconds / 1e9:7.1f} GFLOPS {peer / seconds:5.2f} of NumPy's speed"
        print(f"{device!s:9} {step.__name__:14} {speed}", flush=True)

    for step in (naive, tiled, registers, packed, parallel):
        report(step, ts.device("cpu"))
    device = ts.device("opencl")
    if not device.exist:
        print(f"skipping {device}: {device.why_absent}")
        return
    for step in (a_thread_each, shared_memory):
        report(step, device)


if __name__ == "__main__":
    main()
