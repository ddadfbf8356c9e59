"""One launch takes a checksum of each page of any number of spans of the host's memory.

It is the NH hash with a random key, so two pages agree by chance once in 2**32.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
from tvm import tirx

from schedules import hardware
from schedules.loops import SIZES, Loops, Phase, vector
from topi_ext import expr
from tvmsched.codegen import phases
from tvmsched.runtime.host import locks

_PAGE, _LANES = 4096, 16
_WORDS = _PAGE // 8
_KEY = np.random.default_rng().integers(0, 1 << 64, _WORDS, np.uint64)


def _phase() -> Phase:
    """Write the kernel. It reads each page's address and length, and pads a short one."""
    loops, many = Loops(), expr.size_of(SIZES)
    sums, pages = expr.buffer("sums", many, "uint64"), expr.buffer("pages", many, expr.INDEX)
    key, task = expr.buffer("key", _WORDS, "uint64"), loops.variable("task", many)
    start, length = (loops.let("page", expr.load(pages, 2 * task + i)) for i in range(2))
    totals = loops.local("totals", _LANES, "uint64")
    half, low = tirx.const(32, "uint64"), tirx.const(0xFFFFFFFF, "uint64")

    def add(words: tirx.Var) -> None:
        with loops.loop("step", _WORDS // _LANES) as step, loops.vector(_LANES) as j:
            x, k = (expr.load(each, step * _LANES + j) for each in (words, key))
            product = (x + k & low) * ((x >> half) + (k >> half) & low)
            loops.store(totals, j, expr.load(totals, j) + product)

    with loops.vector(_LANES) as j:
        loops.store(totals, j, tirx.const(0, "uint64"))
    with loops.when(length < _PAGE):
        padded = loops.local("padded", _WORDS, "uint64")
        target = tirx.address_of(expr.load(padded, 0))
        loops.emit(tirx.call_extern("handle", "memset", target, tirx.const(0), expr.index(_PAGE)))
        source = tirx.reinterpret("handle", start)
        loops.emit(tirx.call_extern("handle", "memcpy", target, source, length))
        add(padded)
    with loops.otherwise():
        add(loops.pointer(expr.buffer("words", _WORDS, "uint64"), start))
    total = tirx.call_llvm_pure_intrin(
        "uint64", "llvm.vector.reduce.add", vector(totals, 0, _LANES)
    )
    loops.store(sums, task, total)
    return loops.phase(task, many, sums)


@functools.cache
def _kernel(isa: hardware.InstructionSet) -> phases.Loaded:
    with locks.TVM.held():
        return phases.Loaded(_phase(), isa)


class Checksums:
    """These are of some spans as they were. The caller keeps the memory alive while it asks."""

    def __init__(self, spans: Mapping[int, tuple[int, int]], threads: int) -> None:
        """Each span has a number, and is an address and a length."""
        starts = {number: np.arange(at, at + size, _PAGE) for number, (at, size) in spans.items()}
        pages = [np.c_[x, np.minimum(sum(spans[i]) - x, _PAGE)] for i, x in starts.items()]
        self._owners = np.repeat(list(starts), list(map(len, pages)))
        arrays: dict[str, np.ndarray | int] = {
            "sums": 0,
            "pages": np.concatenate(pages),
            "key": _KEY,
        }
        self._start = _kernel(hardware.host_cpu().isa).launch(arrays, len(self._owners), threads)
        self._seen = self._sums()

    def _sums(self) -> np.ndarray:
        self._start([sums := np.empty(len(self._owners), np.uint64)])
        return sums

    def changed(self) -> list[int]:
        """Return the numbers of the spans that now differ."""
        return list(dict.fromkeys(self._owners[self._sums() != self._seen].tolist()))
