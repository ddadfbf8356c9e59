"""This module generates the thread pool's native half: the plan's walk, and the helpers' loop.

It is generated like any kernel, so that nothing needs a C compiler.

A thread claims tasks by swapping a share's word, and only then reads which launch they belong
to. The launch can't end before those tasks do, so what it reads is stable, and a helper that
wakes late or sleeps through a launch needs no special care.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx
from tvm.tirx import Expr, Var

from schedules.hardware import InstructionSet
from schedules.loops import Loops
from topi_ext import expr
from topi_ext.expr import Index, index, load
from tvmsched.codegen import cache, llvm, signals
from tvmsched.runtime.host import interrupts, native, thread_pool

# TIR has no atomics on the CPU.
_ATOMICS = """
define linkonce_odr i64 @atomic_get(ptr %p) alwaysinline {
  %v = load atomic i64, ptr %p acquire, align 8
  ret i64 %v
}
define linkonce_odr i64 @atomic_set(ptr %p, i64 %v) alwaysinline {
  store atomic i64 %v, ptr %p release, align 8
  ret i64 %v
}
define linkonce_odr i64 @atomic_add(ptr %p, i64 %v) alwaysinline {
  %old = atomicrmw add ptr %p, i64 %v acq_rel
  ret i64 %old
}
define linkonce_odr i64 @atomic_swap(ptr %p, i64 %old, i64 %new) alwaysinline {
  %r = cmpxchg ptr %p, i64 %old, i64 %new acq_rel acquire
  %swapped = extractvalue { i64, i1 } %r, 1
  %v = zext i1 %swapped to i64
  ret i64 %v
}
"""
_SPINS_PER_YIELD = 256
# A helper that has no core looks this often for one.
_NAP_US = 1000
# A thread can stop between pieces of its work. The first is one task, and quick ones grow.
_GROWTH, _SLOW_PIECE_NS = 128, 3_000_000
_LOW_HALF = (1 << 32) - 1


def compile_runner(isa: InstructionSet) -> bytes:
    functions = {"lead": _lead(isa), "follow": _follow(isa)}
    return llvm.cached_object(cache.key(isa, "runner"), functions, isa)


def call_packed(code: Loops, function: Expr, values: Sequence[Index]) -> Expr:
    """Return the status of a call on integers, by TVM's convention, given the function's handle."""
    packed = code.local("packed", 2 * len(values) + 2, "int64")
    for i, value in enumerate((*values, 0)):
        code.store(packed, 2 * i, index(native.INT if i < len(values) else 0))
        code.store(packed, 2 * i + 1, index(value))
    return tirx.call_extern(
        "int32",
        "TVMFFIFunctionCall",
        tirx.reinterpret("handle", function),
        tirx.address_of(load(packed, 0)),
        tirx.IntImm("int32", len(values)),
        tirx.address_of(load(packed, 2 * len(values))),
    )


class _Runner(Loops):
    def __init__(self, isa: InstructionSet, names: Sequence[str], *, is_caller: bool) -> None:
        super().__init__()
        self._isa, self._deadline = isa, self.counter("due") if is_caller else None
        self.parameters = [expr.index_var(name) for name in ("pool", *names)]
        self.pool = llvm.words(self, "pool", self.parameters[0])

    def function(self) -> tirx.PrimFunc:
        self.define_in_llvm(_ATOMICS)
        return tirx.PrimFunc(self.parameters, self.finish())

    def atomic(self, operation: str, word: Index, *values: Index) -> Expr:
        address = tirx.address_of(load(self.pool, word))
        return tirx.call_extern("int64", f"atomic_{operation}", address, *map(index, values))

    def demand(self, operation: str, *values: Index) -> Expr:
        """Apply an atomic operation to the count of the threads that running calls want."""
        address = tirx.reinterpret("handle", load(self.pool, thread_pool.DEMAND))
        return tirx.call_extern("int64", f"atomic_{operation}", address, *map(index, values))

    def allowed(self, threads: Expr) -> Expr:
        """Return how many of this call's threads may run beside those of the other calls."""
        cores = self.let("cores", load(self.pool, thread_pool.CORES))
        wanted = tirx.max(self.let("wanted", self.demand("get")), cores)
        return self.let("allowed", tirx.max(tirx.truncdiv(threads * cores, wanted), 1))

    def counter(self, name: str) -> Var:
        cell = self.local(name, 1, "int64")
        self.store(cell, 0, index(0))
        return cell

    def goes_on(self) -> Expr:
        return self.atomic("get", thread_pool.FAILED) < 1

    def watch(self) -> None:
        """Have the calling thread fail the walk if it has been interrupted."""
        if self._deadline is None:
            return
        watched = self.let("watched", load(self.pool, thread_pool.WATCH))
        with self.when(tirx.EQ(watched, index(interrupts.SIGNALS))), self.when(self.goes_on()):
            signals.poll(self, self._deadline, (self.pool, thread_pool.FAILED))
        with (
            self.when(watched > interrupts.SIGNALS),
            self.when(load(llvm.words(self, "flag", watched), 0) > 0),
        ):
            self.emit(self.atomic("set", thread_pool.FAILED, 1))

    def wait_a_moment(self, spins: Var) -> None:
        """Spin, but now and then offer the core to a thread that has work."""
        if self._isa.machine == "x86_64":
            self.emit(tirx.call_llvm_intrin("void", "llvm.x86.sse2.pause"))
        else:
            self.emit(tirx.call_llvm_intrin("void", "llvm.aarch64.hint", tirx.IntImm("int32", 1)))
        self.store(spins, 0, load(spins, 0) + 1)
        with self.when(tirx.EQ(load(spins, 0) % _SPINS_PER_YIELD, index(0))):
            self.emit(tirx.call_extern("int32", "sched_yield"))
            self.watch()

    def run_tasks(self, thread: Index, begin: Index, end: Index, last: Index = -1) -> None:
        """Run some of the current launch's tasks, unless the walk has failed or been stopped."""
        at, before, piece, began = map(self.counter, ("at", "before", "piece", "began"))
        for cell, value in ((at, begin), (before, last), (piece, end - begin)):
            self.store(cell, 0, index(value))
        is_watched = load(self.pool, thread_pool.WATCH) > interrupts.NOTHING
        with self.when(tirx.And(is_watched, load(piece, 0) > 1)):
            self.store(piece, 0, index(1))
            self.store(began, 0, signals.now(self, signals.COARSE_CLOCK))
        with self.repeat_while(tirx.And(load(at, 0) < end, self.goes_on())):
            stop = self.let("stop", tirx.min(load(at, 0) + load(piece, 0), end))
            self._call(thread, load(at, 0), stop, load(before, 0))
            for cell in (at, before):
                self.store(cell, 0, stop)
            with self.when(stop < end):
                now = signals.now(self, signals.COARSE_CLOCK)
                with self.when(now - load(began, 0) < _SLOW_PIECE_NS):
                    self.store(piece, 0, load(piece, 0) * _GROWTH)
                self.store(began, 0, now)
            self.watch()

    def _call(self, thread: Index, begin: Index, end: Index, last: Index) -> None:
        function, bases, arguments, scratch, stride = (
            load(self.pool, word)
            for word in (
                thread_pool.FUNCTION,
                thread_pool.BASES,
                thread_pool.ARGUMENTS,
                thread_pool.SCRATCH,
                thread_pool.SCRATCH_STRIDE,
            )
        )
        values = (bases, arguments, scratch + stride * thread, begin, end, last)
        status = call_packed(self, function, values)
        with self.when(tirx.NE(status, tirx.IntImm("int32", 0))):
            self.emit(self.atomic("set", thread_pool.FAILED, 1))

    def drain(self, thread: Index, threads: Expr) -> None:
        """Run the thread's own share from the front, then the others' from the back."""
        done = self.counter("done")
        share, last = (self.local(name, 1, "int64") for name in ("share", "last"))
        # The launch can't end until `done` is reported, so all that is run here belongs to one.
        self.store(last, 0, index(-1))
        with self.loop("turn", threads) as turn:
            word = self.let("word", _share(tirx.truncmod(turn + thread, threads)))
            self.store(share, 0, self.atomic("get", word))
            with self.repeat_while(_has_tasks(load(share, 0))):
                seen = self.let("seen", load(share, 0))
                begin, end = seen >> index(32), seen & index(_LOW_HALF)
                count = self.let("count", tirx.truncdiv(end - begin + 2, 3))
                is_own = tirx.EQ(turn, index(0))
                rest = tirx.Select(is_own, seen + (count << index(32)), seen - count)
                with self.when(self.atomic("swap", word, seen, rest) > 0):
                    first = self.let("first", tirx.Select(is_own, begin, end - count))
                    self.run_tasks(thread, first, first + count, load(last, 0))
                    self.store(last, 0, first + count)
                    self.store(done, 0, load(done, 0) + count)
                self.store(share, 0, self.atomic("get", word))
        with self.when(load(done, 0) > 0):
            self.emit(self.atomic("add", thread_pool.UNFINISHED, 0 - load(done, 0)))


def _share(thread: Index) -> Index:
    return thread_pool.SHARES + thread * thread_pool.LINE


def _has_tasks(share: Expr) -> Expr:
    return (share >> index(32)) < (share & index(_LOW_HALF))


def _lead(isa: InstructionSet) -> tirx.PrimFunc:
    code = _Runner(isa, ("threads", "rows", "count", "bases", "scratch", "stride"), is_caller=True)
    _, threads, rows, count, bases_at, scratch, stride = code.parameters
    table, bases = llvm.words(code, "rows", rows), llvm.words(code, "bases", bases_at)
    for word, value in (
        (thread_pool.BASES, bases_at),
        (thread_pool.SCRATCH, scratch),
        (thread_pool.SCRATCH_STRIDE, stride),
    ):
        code.store(code.pool, word, value)
    code.emit(code.atomic("set", thread_pool.FAILED, 0))
    code.emit(code.atomic("add", thread_pool.ACTIVE, 1))
    code.emit(code.demand("add", threads))
    spins, at = map(code.counter, ("spins", "at"))
    with code.repeat_while(tirx.And(load(at, 0) < count, code.goes_on())):
        row = code.let("row", load(at, 0) * thread_pool.ROW)
        words = [code.let("word", load(table, row + word)) for word in range(thread_pool.ROW)]
        with code.when(words[thread_pool.FUNCTION] < len(thread_pool.MARKERS)):
            _follow_marker(code, words, bases, at)
        with code.otherwise():
            _launch(code, words, bases, code.allowed(threads), spins)
        code.store(at, 0, load(at, 0) + 1)
    code.emit(code.demand("add", 0 - threads))
    code.emit(code.atomic("add", thread_pool.ACTIVE, -1))
    return code.function()


def _launch(code: _Runner, row: Sequence[Expr], bases: Var, threads: Expr, spins: Var) -> None:
    place = load(bases, row[thread_pool.TASKS_BASE]) + row[thread_pool.TASKS_OFFSET]
    tasks = code.let("tasks", load(llvm.words(code, "place", place), 0))
    for word in (thread_pool.FUNCTION, thread_pool.ARGUMENTS):
        code.store(code.pool, word, row[word])
    with code.when(tirx.min(tasks, threads) < 2):
        code.run_tasks(0, 0, tasks)
    with code.otherwise():
        code.emit(code.atomic("set", thread_pool.UNFINISHED, tasks))
        with code.loop("thread", threads) as thread:
            begin, end = (tirx.truncdiv(tasks * t, threads) for t in (thread, thread + 1))
            code.emit(code.atomic("set", _share(thread), (begin << index(32)) + end))
        code.drain(0, threads)
        with code.repeat_while(code.atomic("get", thread_pool.UNFINISHED) > 0):
            code.wait_a_moment(spins)


def _follow_marker(code: _Runner, row: Sequence[Expr], bases: Var, at: Var) -> None:
    """Do what `plan.nesting` says of a marker. A jump sets `at` to the row to go on after."""
    arguments, target = (
        llvm.words(code, "arguments", row[thread_pool.ARGUMENTS]),
        row[thread_pool.TARGET],
    )

    def is_one_of(*markers: str) -> Expr:
        codes = (index(thread_pool.MARKERS.index(marker)) for marker in markers)
        return tirx.any(*(tirx.EQ(row[thread_pool.FUNCTION], each) for each in codes))

    def operand(position: int, dtype: str) -> Var:
        address = load(bases, load(arguments, 2 * position)) + load(arguments, 2 * position + 1)
        return code.pointer(expr.buffer("operand", 1, dtype), address)

    with code.when(is_one_of("enter")):
        code.store(operand(0, "int64"), 0, index(0))
    with code.when(is_one_of("loop")):
        done, trips = operand(0, "int64"), operand(1, "int64")
        with code.when(load(done, 0) >= load(trips, 0)):
            code.store(at, 0, target)
        code.store(done, 0, load(done, 0) + 1)
    with code.when(is_one_of("while", "if")), code.when(load(operand(0, "uint8"), 0) < 1):
        code.store(at, 0, target)
    with code.when(is_one_of("repeat", "else")):
        code.store(at, 0, target)
    with code.when(is_one_of("repeat")):
        code.watch()


def _follow(isa: InstructionSet) -> tirx.PrimFunc:
    code = _Runner(isa, ("thread", "threads", "clock", "patience"), is_caller=False)
    _, thread, threads, clock, patience = code.parameters
    spins, now, deadline = map(code.counter, ("spins", "now", "deadline"))
    code.store(now, 0, signals.now(code, clock))
    code.store(deadline, 0, load(now, 0) + patience)
    worked = code.counter("worked")
    with code.repeat_while(load(now, 0) < load(deadline, 0)):
        with code.when(_has_tasks(code.let("share", code.atomic("get", _share(thread))))):
            code.drain(thread, threads)
            code.store(worked, 0, index(1))
        code.wait_a_moment(spins)
        with code.when(tirx.EQ(load(spins, 0) % _SPINS_PER_YIELD, index(0))):
            code.store(now, 0, signals.now(code, clock))
            with code.when(load(worked, 0) + code.atomic("get", thread_pool.ACTIVE) > 0):
                code.store(deadline, 0, load(now, 0) + patience)
                code.store(worked, 0, index(0))
            _give_way(code, thread, threads, deadline)
    return code.function()


def _give_way(code: _Runner, thread: Expr, threads: Expr, deadline: Var) -> None:
    """Leave the core to other calls: for good if this pool is idle, and else for a moment."""
    with code.when(code.atomic("get", thread_pool.ACTIVE) < 1):
        others = code.let("others", code.demand("get"))
        with code.when(others + thread > load(code.pool, thread_pool.CORES)):
            code.store(deadline, 0, index(0))
    with code.otherwise():
        allowed = code.allowed(threads)
        with code.when(thread >= allowed):
            code.emit(tirx.call_extern("int32", "usleep", tirx.IntImm("int32", _NAP_US)))
