"""This module writes the loops of a classic schedule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from tvm import te, tirx
from tvm.tirx import Expr, ForKind, Var

from schedules import divisions, ieee
from schedules.gpu.combine import by_tree
from schedules.loops import Loops
from schedules.lowered import Lowered, Parameters, product
from schedules.nest import Reduction
from schedules.stages import bounds, extern, scan
from schedules.stages.bounds import Loop, Placed
from schedules.stages.schedule import Schedule, as_tensors
from schedules.stages.stage import BLOCKS, THREADS
from topi_ext import expr, tensors

_KINDS = {"unroll": ForKind.UNROLLED, "parallel": ForKind.PARALLEL}
_CALLS = {"vectorize": "vectorize", "unroll": "unroll", "vthread": "bind"}
_MOST_COPIES = 4096


def lower(
    schedule: Schedule, args: Sequence[object], name: str, binds: Mapping[te.Tensor, Var]
) -> Lowered:
    parameters = Parameters(args, binds)
    everything = [x for stage in schedule.stages for x in as_tensors(stage._origin)]
    parameters.require(schedule._outputs, everything)
    writer = _Writer(schedule, parameters)
    lengths = {x for each in parameters.list for shape in each.sizes for x in shape}
    lengths = {x for x in lengths if type(x) is Var}

    def never_zero(divisor: Expr) -> Expr | None:
        parts = expr.walk(divisor)
        is_size = all(
            type(x) is tirx.Mul or x in lengths or (expr.constant(x) or 0) > 0 for x in parts
        )
        return tirx.max(divisor, 1) if is_size else None

    return parameters.finish(name, divisions.defined(writer.loops.finish(), never_zero))


@dataclass(frozen=True)
class _Memory:
    buffer: Var
    starts: Sequence[Expr]
    strides: Sequence[Expr]


class _Writer:
    def __init__(self, schedule: Schedule, parameters: Parameters) -> None:
        self.loops = Loops()
        self._parameters = parameters
        self._formulas = bounds.Formulas(
            schedule, parameters.symbols, self.loops.analyzer, self._load
        )
        self._placed = list(bounds.place(schedule, parameters).values())
        self._memory: dict[tensors.Key, _Memory] = {}
        self._open: dict[Var, Expr] = {}
        """This maps each loop that is open to its position."""
        self._threads: dict[str, tuple[Expr, Expr]] = {}
        """This maps each thread tag of the current kernel to its index and its extent."""
        self._extents: dict[Loop, Expr] = {}
        self._in_parallel, self._copies = False, 1
        for key, buffer in parameters.buffers.items():
            flat, strides = parameters.flat(self.loops, key)
            self._memory[key] = _Memory(flat, [expr.index(0)] * len(buffer.shape), strides)
        for placed in self._placed:
            if not placed.outside:
                self._root(placed)

    def _load(self, tensor: te.Tensor, indices: list[Expr]) -> Expr:
        return expr.load(*self._slot(tensor, indices))

    def _slot(self, tensor: te.Tensor, indices: Sequence[Expr]) -> tuple[Var, Expr]:
        memory = self._memory[tensors.key(tensor)]
        return memory.buffer, self._offset(memory, indices)

    def _offset(self, memory: _Memory, indices: Sequence[Expr]) -> Expr:
        steps = zip(indices, memory.starts, memory.strides, strict=True)
        flat = sum(((i - start) * stride for i, start, stride in steps), expr.index(0))
        return self._here(flat)

    def _here(self, value: Expr) -> Expr:
        """Return `value` with the open loops' positions put in."""
        value = expr.substitute(value, self._open)
        if expr.is_positional(value):
            return self.loops.analyzer.simplify(value, 3)
        return expr.simplify(value, self.loops.analyzer)

    def _allocate(self, placed: Placed, scope: str) -> None:
        for tensor in as_tensors(placed.stage._origin):
            if not isinstance(tensor.op, te.ComputeOp):  # each output has a shape of its own
                self._allocate_whole(tensor)
                continue
            size = self._formulas.tidy(product(placed.sizes))
            if self._threads and expr.constant(size) is None:
                problem = f"on a GPU the part computed must have a constant size, not {size}"
                raise placed.stage._error("compute_at", problem)
            self._declare(tensor, placed.starts, placed.sizes, scope)

    def _allocate_whole(self, tensor: te.Tensor) -> None:
        shape = [self._formulas.size(x, {}) for x in tensor.shape]
        self._declare(tensor, [expr.index(0)] * len(shape), shape, "global")

    def _declare(
        self, tensor: te.Tensor, starts: list[Expr], shape: list[Expr], scope: str
    ) -> None:
        if tensors.key(tensor) not in self._parameters.buffers:
            size, dtype = tirx.max(self._formulas.tidy(product(shape)), 1), str(tensor.dtype.dtype)
            buffer = self.loops.allocate(expr.buffer(tensor.name, size, dtype, scope))
            strides = [product(shape[i + 1 :]) for i in range(len(shape))]
            self._memory[tensors.key(tensor)] = _Memory(buffer, starts, strides)

    def _root(self, root: Placed) -> None:
        self._allocate(root, "global")
        if isinstance(op := root.stage.op, te.ExternOp):
            stored = {key: memory.buffer for key, memory in self._memory.items()}
            self.loops.emit(extern.splice(op, self._parameters, stored))
            return
        if isinstance(op, te.ScanOp):
            for result, *same in zip(as_tensors(op), op.state_placeholder, op.update, strict=True):
                self._memory |= dict.fromkeys(
                    map(tensors.key, same), self._memory[tensors.key(result)]
                )
            for tensor in (x for each in tensors.cell_of(op) for x in as_tensors(each.op)):
                if tensors.key(tensor) not in self._memory:
                    self._allocate_whole(tensor)
            scan.write(op, self.loops, self._formulas, self._slot)
            return
        family = [root, *(x for x in self._placed if x.outside and x.outside[0].owner is root)]
        launch: dict[str, Expr] = {}
        for placed in family:
            for loop in placed.loops:
                if loop.mark and loop.mark in (*THREADS, *BLOCKS):
                    size = placed.lengths[loop]
                    if not expr.is_positional(size) or not expr.variables(size) <= self._sizes():
                        raise placed.stage._error("bind", f"{loop.leaf.name} varies in length")
                    launch[loop.mark] = tirx.max(size, launch.get(loop.mark, 1))
        if launch and root.scope != "global":
            raise root.stage._error("set_scope", f"a {root.scope} stage needs compute_at")
        with ExitStack() as kernel:
            for tag in sorted(launch):
                size = self._formulas.tidy(launch[tag])
                self._threads[tag] = kernel.enter_context(self.loops.threads(tag, size)), size
            for placed in family:
                if placed.scope == "shared" and placed.outside:
                    self._allocate(placed, "shared")
            self._stage(root)
        self._threads = {}

    def _sizes(self) -> set[Var]:
        return set(self._parameters.symbols.values())

    def _stage(self, placed: Placed) -> None:
        op = placed.stage.op
        values, extents, tests = placed.positions(self._formulas)
        self._extents |= {loop: extents[loop.leaf] for loop in placed.loops}
        tests = [*self._thread_tests(placed), *tests]
        targets = [self._memory[tensors.key(x)] for x in as_tensors(placed.stage._origin)]

        def slots() -> list[tuple[Var, Expr]]:
            indices = [values[axis.var] for axis in op.axis]
            return [(at.buffer, self._offset(at, indices)) for at in targets]

        def formula(node: Expr) -> Expr:
            here = {
                var: self._here(value) for var, value in values.items() if self._is_ready(value)
            }
            return ieee.exact(self._formulas.formula(node, here))

        def store(places: Sequence[tuple[Var, Expr]], results: Sequence[Expr]) -> None:
            if len(results) > 1:  # each may read what another overwrites
                results = [self.loops.keep(result) for result in results]
            for (buffer, offset), result in zip(places, results, strict=True):
                self.loops.store(buffer, offset, result)

        if not op.reduce_axis:
            self._nest(placed.loops, tests, lambda: store(slots(), list(map(formula, op.body))))
            return

        node = op.body[0]
        reduction = self._formulas.reduction(node)
        identities = reduction.identities

        def seeds() -> Sequence[Expr]:
            return list(map(formula, node.init)) or identities

        def update(places: Sequence[tuple[Var, Expr]]) -> None:
            with self.loops.only_if([formula(node.condition)]):
                running = [expr.load(*place) for place in places]
                store(places, reduction.combine(running, list(map(formula, node.source))))

        def copy(places: Sequence[tuple[Var, Expr]], sources: Sequence[tuple[Var, Expr]]) -> None:
            store(places, [expr.load(*source) for source in sources])

        first = next(i for i, loop in enumerate(placed.loops) if loop.reduces)
        outer, inner = placed.loops[:first], placed.loops[first:]
        reducing = {loop.var for loop in inner if loop.reduces}
        across = [loop.mark for loop in inner if loop.reduces and loop.mark in THREADS]

        def reduce(pending: list[Expr]) -> None:
            spatial = [test for test in pending if not expr.variables(test) & reducing]
            others = [loop for loop in inner if not loop.reduces]
            if not across:
                is_narrow = any(expr.dtype_of(x) == "bfloat16" for x in identities)
                running = self._accumulators(placed, others, identities) if is_narrow else slots
                self._nest(others, spatial, lambda: store(running(), seeds()), attach=False)
                self._nest(inner, pending, lambda: update(running()))
                if is_narrow:
                    self._nest(others, spatial, lambda: copy(slots(), running()), attach=False)
                return
            if any(loop.mark not in (*THREADS, *BLOCKS) for loop in others):
                raise placed.stage._error(
                    "bind", "with threads reducing, the reduction's loops go last"
                )
            cells = [
                (self.loops.local("sum", 1, expr.dtype_of(x)), expr.index(0)) for x in identities
            ]
            store(cells, identities)
            self._nest(inner, pending, lambda: update(cells))
            totals = self._combine(placed, reduction, [expr.load(*cell) for cell in cells], across)
            leaders = [tirx.EQ(self._threads[tag][0], expr.index(0)) for tag in across]
            leaders = [] if placed.scope == "local" else leaders

            def finish() -> None:
                store(slots(), reduction.combine(seeds(), totals) if node.init else totals)

            self._nest(others, [*spatial, *leaders], finish, attach=False)

        self._descend(
            outer, tests, reduce, attach=True, meets=bool(across) or any(map(self._meets, inner))
        )

    def _accumulators(
        self, placed: Placed, loops: Sequence[Loop], identities: Sequence[Expr]
    ) -> Callable[[], list[tuple[Var, Expr]]]:
        """Allocate a reduction's running values, which an argument would round at each step."""
        own = [loop for loop in loops if loop.mark not in self._threads]
        lengths = [self._formulas.tidy(placed.lengths[loop]) for loop in own]
        size = self._formulas.tidy(tirx.max(product(lengths), 1))
        scope = "local" if self._threads else "global"
        buffers = [expr.buffer("total", size, expr.dtype_of(x), scope) for x in identities]
        for buffer in buffers:
            self.loops.allocate(buffer)
        offset = expr.ravel([loop.var for loop in own], lengths)
        return lambda: [(buffer, self._here(offset)) for buffer in buffers]

    def _combine(
        self, placed: Placed, reduction: Reduction, values: list[Expr], across: Sequence[str | None]
    ) -> list[Expr]:
        threads = {tag: pair for tag, pair in self._threads.items() if tag in THREADS}
        sizes = {tag: expr.constant(size) for tag, (_, size) in threads.items()}
        if None in sizes.values() or any(
            x.mark == "vthread" for x in (*placed.outside, *placed.loops)
        ):
            raise placed.stage._error(
                "bind", "threads that reduce must be real, and a constant number"
            )
        groups = [
            [(threads[t][0], sizes[t] or 1) for t in threads if (t in across) == side]
            for side in (True, False)
        ]
        return by_tree(self.loops, reduction.combine, values, *groups)

    def _thread_tests(self, placed: Placed) -> list[Expr]:
        """Return the tests that say which of the kernel's threads take part in a stage."""
        used = {loop.var for loop in placed.loops} | expr.variables(*placed.starts)
        bound = [x for x in (*placed.outside, *placed.loops) if x.mark in self._threads]
        tests = [x.var < self._extents[x] for x in bound if x.var in used]
        if placed.scope != "local" or not placed.outside:
            idle = self._threads.keys() - {x.mark for x in placed.loops} - set(BLOCKS)
            tests += [tirx.EQ(self._threads[tag][0], expr.index(0)) for tag in sorted(idle)]
        if (predicate := placed.stage._predicate) is not None:
            own = {loop.leaf: loop for loop in placed.loops}
            named = {
                var: own[leaf] for var, leaf in placed.stage._thread_vars.items() if leaf in own
            }
            # One thread of those that reduce stores in any case.
            values = {var: expr.index(0) if x.reduces else x.var for var, x in named.items()}
            tests.append(self._formulas.formula(predicate, values))
        return tests

    def _is_ready(self, value: Expr) -> bool:
        waiting = {loop.var for loop in self._extents} - self._open.keys()
        return not expr.variables(value) & waiting

    def _attached(self, loop: Loop) -> list[Placed]:
        return [x for x in self._placed if x.outside and x.outside[-1] is loop]

    def _meets(self, loop: Loop) -> bool:
        """Return whether the threads wait for each other in a loop, so that all must enter it."""
        inside = [x for x in self._placed if loop in x.outside]
        reducing = (x.reduces and x.mark in THREADS for placed in inside for x in placed.loops)
        return any(x.scope == "shared" for x in inside) or any(reducing)

    def _nest(
        self,
        loops: Sequence[Loop],
        tests: list[Expr],
        body: Callable[[], None],
        attach: bool = True,
    ) -> None:
        def innermost(pending: list[Expr]) -> None:
            with self.loops.only_if(list(map(self._here, pending))):
                body()

        self._descend(loops, tests, innermost, attach, meets=False)

    def _descend(
        self,
        loops: Sequence[Loop],
        tests: list[Expr],
        body: Callable[[list[Expr]], None],
        attach: bool,
        meets: bool,
    ) -> None:
        """Open `loops`, making each test as early as it can be made, and pass on the rest."""
        must_wait = meets or (attach and any(map(self._meets, loops)))
        early = [not must_wait and self._is_ready(test) for test in tests]
        later = [test for test, is_early in zip(tests, early, strict=True) if not is_early]
        with self.loops.only_if(
            [self._here(x) for x, now in zip(tests, early, strict=True) if now]
        ):
            if not loops:
                body(later)
                return
            loop = loops[0]

            def inside(position: Expr, pending: list[Expr]) -> None:
                self._open[loop.var] = position
                self._compute_attached(self._attached(loop) if attach else [])
                self._descend(loops[1:], pending, body, attach, meets)
                del self._open[loop.var]

            self._loop(loop, later, inside)

    def _loop(
        self, loop: Loop, tests: list[Expr], inside: Callable[[Expr, list[Expr]], None]
    ) -> None:
        stage, name, mark = loop.owner.stage, loop.leaf.name, loop.mark or ""
        if mark in self._threads:
            inside(self._threads[mark][0], tests)
            return
        if not self._is_ready(self._extents[loop]):
            raise stage._error("reorder", f"the length of {name} depends on a loop inside it")
        extent = self._length(loop, tests)
        count = expr.constant(extent)
        if mark in _CALLS and count is None:
            raise stage._error(_CALLS[mark], f"{name} has no constant length: split it first")
        before = self._in_parallel, self._copies
        self._copies *= count or 1 if mark in _CALLS else 1
        if self._copies > _MOST_COPIES:
            raise stage._error(_CALLS[mark], f"{name} makes over {_MOST_COPIES} copies: split it")
        if mark == "vectorize" and count:
            self._vectorize(loop, count, tests, inside)
        elif mark == "vthread" and count and loop.owner.scope != "shared":
            with self.loops.threads("vthread", count) as position:
                inside(position, tests)
        else:
            is_serial = mark == "parallel" and (self._in_parallel or bool(self._threads))
            kind = ForKind.SERIAL if is_serial or count == 0 else _KINDS.get(mark, ForKind.SERIAL)
            self._in_parallel |= kind == ForKind.PARALLEL
            with self.loops.loop(name, extent if count is None else count, kind) as position:
                inside(position, tests)
        self._in_parallel, self._copies = before

    def _length(self, loop: Loop, tests: list[Expr]) -> Expr:
        """Return a loop's length. If that is in memory, only the threads in range read it."""
        extent = self._here(self._extents[loop])
        if not expr.loads(extent):
            return extent
        if self._meets(loop):
            raise loop.owner.stage._error(
                "compute_at", f"threads can't share {loop.leaf.name}, which varies"
            )
        ready = expr.conjunction([self._here(test) for test in tests if self._is_ready(test)])
        return tirx.if_then_else(ready, extent, expr.index(0))

    def _vectorize(
        self, loop: Loop, lanes: int, tests: list[Expr], inside: Callable[[Expr, list[Expr]], None]
    ) -> None:
        """Write a vector loop under one test that all lanes are in range, not a test on each."""

        def on_lane(test: Expr, lane: int) -> Expr:
            return expr.substitute(test, {loop.var: lane})

        def is_monotonic(test: Expr) -> bool:
            if not isinstance(test, tirx.LT | tirx.GE) or not self._is_ready(on_lane(test, 0)):
                return False
            return expr.linear(test.a - test.b).stride(loop.var) is not None

        edges = list(map(is_monotonic, tests))
        ends = [
            on_lane(x, i)
            for x, edge in zip(tests, edges, strict=True)
            if edge
            for i in (0, lanes - 1)
        ]
        whole = self._here(expr.conjunction(ends))
        rest = [test for test, edge in zip(tests, edges, strict=True) if not edge]
        if expr.constant(whole) != 0:
            with self.loops.only_if([whole]), self.loops.vector(lanes, loop.leaf.name) as lane:
                inside(lane, rest)
        if expr.constant(whole) != 1:
            stop = expr.index(lanes)
            for test, edge in zip(tests, edges, strict=True):
                if (
                    edge
                    and type(test) is tirx.LT
                    and expr.linear(test.a - test.b).stride(loop.var) == 1
                ):
                    stop = tirx.min(stop, on_lane(test.b - test.a, 0))
            with ExitStack() as stack:
                if expr.constant(whole) is None:
                    stack.enter_context(self.loops.otherwise())
                inside(
                    stack.enter_context(self.loops.loop(loop.leaf.name, self._here(stop))), tests
                )

    def _compute_attached(self, stages: Sequence[Placed]) -> None:
        """Write attached stages, with barriers before shared memory is overwritten or read."""
        unseen: set[te.tensor.Operation] = set()
        if any(placed.scope == "shared" for placed in stages):
            self.loops.barrier()
        for placed in stages:
            is_copy = placed.scope == "shared" and placed.stage._origin.same_as(placed.stage.op)
            sources = {x.op for x in tensors.producers_first(as_tensors(placed.stage.op))}
            if unseen and (not is_copy or unseen & sources):
                self.loops.barrier()
                unseen.clear()
            if placed.scope == "shared":
                unseen.add(placed.stage._origin)
            else:
                self._allocate(placed, placed.scope)
            self._stage(placed)
        if unseen:
            self.loops.barrier()
