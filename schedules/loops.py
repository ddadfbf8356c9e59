"""Schedules write TIR statements here with Python's `with`, and return them as phases."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Expr, ForKind, Stmt, Var

from schedules.indices import Analyzer
from topi_ext import expr, sizes
from topi_ext.expr import Index
from topi_ext.sizes import Extent

SIZES = expr.buffer("sizes", 1 << 30, expr.INDEX)
"""This buffer holds the values of the symbolic sizes in a call."""


@dataclass(frozen=True, eq=False)
class Phase:
    """A phase runs `body` for each `task` below `tasks`, in any order and on any thread."""

    task: Var
    tasks: Extent
    body: Stmt
    writes: tuple[Var, ...]
    scratch: tuple[Var, ...] = ()
    """Each thread has its own copy of these buffers."""
    on_gpu: bool = False
    """If true, `body` is a kernel that binds its own threads, and its blocks are the tasks."""
    follows: Var | None = None
    """This is 1 if the thread has just run the task before, and its scratch is as that left it."""

    @property
    def buffers(self) -> list[Var]:
        """Return the buffers that all threads share, the written ones first."""
        used = filter(tirx.is_buffer_var, tirx.analysis.undefined_vars(self.body))
        read = [b for b in used if b not in {*self.writes, *self.scratch}]
        is_sized = sizes.variables(
            self.body, expr.index(self.tasks), *(x.shape for x in (*self.writes, *read))
        )
        return [*self.writes, *read, *([SIZES] if is_sized else ())]


def with_sizes(body: Stmt, slot_of: Callable[[Extent], int]) -> Stmt:
    """Return `body` after statements that load the symbolic sizes that it mentions."""
    loops = Loops()
    for var in sizes.variables(body):
        loops.define_size(var, expr.load(SIZES, slot_of(sizes.from_tir(var))))
    loops.emit(body)
    return loops.finish()


class Loops:
    """This class collects statements. `analyzer` knows the range of every loop opened so far."""

    def __init__(self) -> None:
        self.analyzer = Analyzer()
        self._blocks: list[list[Stmt]] = [[]]
        self._scratch: list[Var] = []
        self._outside_lanes: list[Stmt] | None = None
        self._lane: tuple[Expr, int] = (expr.index(0), 1)

    def emit(self, statement: Stmt | Expr) -> None:
        is_statement = isinstance(statement, Stmt)
        self._blocks[-1].append(statement if is_statement else tirx.Evaluate(statement))

    def define_in_llvm(self, text: str) -> None:
        """Add functions in LLVM's own language, for `call_extern` to call."""
        self.emit(tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(text), tirx.Evaluate(0)))

    def store(self, buffer: Var, offset: Index, value: Expr) -> None:
        self.emit(tirx.BufferStore(buffer, self._unnest(value, {}), [expr.index(offset)]))

    def _unnest(self, root: Expr, names: dict[Var, Expr]) -> Expr:
        """Move shared values and calls of C functions into statements of their own.

        TVM's analyser expands each Let at every use, which takes exponential time on a chain of
        them, and its vectoriser gives up on any statement with a C call in it.
        """

        def rule(node: Expr) -> Expr | None:
            if type(node) is Var:
                return names.get(node, node)
            if type(node) is tirx.Let:
                names[node.var] = self._share(expr.rewrite(node.value, rule))
                return expr.rewrite(node.body, rule)
            if _is_c_call(node):
                name, *args = node.args
                kept = [self._share(expr.rewrite(arg, rule)) for arg in args]
                return self._share(expr.rebuild(node, [name, *kept]))
            if expr.is_call(node, "prim.if_then_else") and any(
                type(each) is tirx.Let or _is_c_call(each) for each in expr.walk(*node.args[1:])
            ):
                condition, first, second = node.args
                result, slot = self._temporary(expr.dtype_of(node)), self._lane[0]
                with self.when(expr.rewrite(condition, rule)):
                    self.store(result, slot, expr.rewrite(first, rule))
                with self.otherwise():
                    self.store(result, slot, expr.rewrite(second, rule))
                return expr.load(result, slot)
            return None

        return expr.rewrite(root, rule)

    def _temporary(self, dtype: str) -> Var:
        buffer = expr.buffer("t", self._lane[1], dtype, "local")
        block = self._blocks[-1] if self._outside_lanes is None else self._outside_lanes
        block.append(on_stack(buffer))
        return buffer

    def keep(self, value: Expr) -> Expr:
        """Return a copy of `value` as it is now, whatever is stored later."""
        temporary = self._temporary(expr.dtype_of(value))
        self.store(temporary, self._lane[0], value)
        return expr.load(temporary, self._lane[0])

    def _share(self, value: Expr) -> Expr:
        if type(value) is ir.TensorLoad or not expr.children(value):
            return value
        lane, _ = self._lane
        # What is the same in all lanes stays scalar, so that an address made from it does too.
        slot = lane if lane in expr.variables(value) else expr.index(0)
        temporary = self._temporary(expr.dtype_of(value))
        self.emit(tirx.BufferStore(temporary, value, [slot]))
        return expr.load(temporary, slot)

    def let(self, name: str, value: Index) -> Expr:
        value = expr.index(value)
        if not expr.children(value):
            return value
        var = Var(name, value.ty)
        self.emit(tirx.Bind(var, value))
        return var

    def define_size(self, var: Var, value: Expr) -> None:
        """Bind the variable that stands for a symbolic size to its value."""
        # The bound lets a division ignore signs. TVM sees none in a value that has a load in it.
        value = self.let("loaded", value)
        least = next((n for n in (1, 0) if sizes.at_least(sizes.from_tir(var), n)), None)
        self.emit(tirx.Bind(var, value if least is None else tirx.max(value, least)))

    def local(self, name: str, size: int, dtype: str) -> Var:
        """Allocate a small array on the stack, or in registers if its indices end up constant."""
        buffer = expr.buffer(name, size, dtype, "local")
        self.emit(on_stack(buffer))
        return buffer

    def scratch(self, name: str, size: Extent, dtype: str) -> Var:
        self._scratch.append(expr.buffer(name, size, dtype))
        return self._scratch[-1]

    def pointer(self, buffer: Var, address: Expr) -> Var:
        """Declare that `buffer` lives at an address held in an integer."""
        data = tirx.reinterpret(tirx.buffer_data_pointer_type(buffer), address)
        self.emit(tirx.DeclBuffer(buffer, data=data))
        return buffer

    def variable(self, name: str, extent: Index) -> Var:
        var = expr.index_var(name)
        self.assume(var, extent)
        return var

    def assume(self, var: Var, extent: Index) -> None:
        self.analyzer.assume(var, extent)

    @contextmanager
    def block(self, wrap: Callable[[Stmt], Stmt]) -> Iterator[None]:
        self._blocks.append([])
        yield
        self.emit(wrap(_sequence(self._blocks.pop())))

    @contextmanager
    def loop(self, name: str, extent: Index, kind: ForKind = ForKind.SERIAL) -> Iterator[Expr]:
        if isinstance(extent, int) and extent == 1:
            yield expr.index(0)
            return
        var = self.variable(name, extent)
        with self.block(lambda body: tirx.For(var, expr.index(0), expr.index(extent), kind, body)):
            yield var

    @contextmanager
    def unrolled(self, name: str, extent: int) -> Iterator[Expr]:
        with self.loop(name, extent, ForKind.UNROLLED) as var:
            yield var

    @contextmanager
    def vector(self, lanes: int, name: str = "lane") -> Iterator[Expr]:
        outside = self._blocks[-1]
        with self.loop(name, lanes, ForKind.VECTORIZED) as var:
            self._lane, self._outside_lanes = (var, lanes), outside
            yield var
            self._lane, self._outside_lanes = (expr.index(0), 1), None

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.block(lambda body: tirx.IfThenElse(condition, body, None)):
            yield

    @contextmanager
    def only_if(self, conditions: Sequence[Expr]) -> Iterator[None]:
        """Run the block when all the conditions hold, leaving out the tests that always pass."""
        tidy = (self.analyzer.simplify(x) if expr.is_positional(x) else x for x in conditions)
        terms = [self._unnest(term, {}) for term in tidy if expr.constant(term) != 1]
        with ExitStack() as stack:
            # A test that reads memory may rely on the tests before it.
            for group in (
                ([term] for term in terms) if expr.loads(*terms) else filter(None, [terms])
            ):
                stack.enter_context(self.when(expr.conjunction(group)))
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Open the other arm of the `when` that has just closed."""
        first = self._blocks[-1].pop()
        with self.block(lambda body: tirx.IfThenElse(first.condition, first.then_case, body)):
            yield

    @contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        with self.block(lambda body: tirx.While(condition, body)):
            yield

    @contextmanager
    def threads(self, tag: str, extent: Index) -> Iterator[Expr]:
        """Run the block on each GPU thread or block of `tag`, or on each virtual thread."""
        var, extent = self.variable(tag, extent), expr.index(extent)
        axis = tirx.IterVar(ir.Range(expr.index(0), extent), var, tirx.IterVar.ThreadIndex, tag)
        key = "virtual_thread" if tag == "vthread" else "thread_extent"
        with self.block(lambda body: tirx.AttrStmt(axis, key, extent, body)):
            yield var

    def follows_if(self) -> bool:
        """Return whether the last statement is one that `otherwise` can continue."""
        last = self._blocks[-1][-1:]
        return any(isinstance(x, tirx.IfThenElse) and x.else_case is None for x in last)

    def barrier(self) -> None:
        self.emit(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))

    def allocate(self, buffer: Var) -> Var:
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def alias(self, buffer: Var, of: Var) -> Var:
        """Declare that `buffer` is another view of the memory of `of`."""
        if isinstance(offset := buffer.elem_offset, Var):
            self.emit(tirx.Bind(offset, tirx.const(0, expr.dtype_of(offset))))
        self.emit(tirx.DeclBuffer(buffer, data=tirx.buffer_data(of)))
        return buffer

    def cases(self, position: Expr, counts: Sequence[tuple[Extent, Extent]]) -> Iterator[Extent]:
        """Specialise on a size: `counts` says how many consecutive positions have each.

        The body of the caller's `for` is written once per size, under the test that selects it.
        """
        (count, size), *rest = [x for x in counts if not sizes.same(x[0] * x[1], 0)]
        if not rest:
            yield size
            return
        with self.when(position < count):
            yield size
        with self.otherwise():
            yield from self.cases(position - count, rest)

    def vectors(self, extent: Index, lanes: int, kind: ForKind = ForKind.SERIAL) -> Iterator[Expr]:
        """Cover `extent` with whole vectors and then a shorter one, yielding the position."""
        if not isinstance(extent, int):
            count = self.let("vectors", extent // lanes)
            with self.loop("vector", count) as vector, self.vector(lanes) as lane:
                yield vector * lanes + lane
            with self.loop("rest", extent - count * lanes) as rest:
                yield count * lanes + rest
            return
        whole, rest = divmod(extent, lanes)
        if whole:
            with self.loop("vector", whole, kind) as vector, self.vector(lanes) as lane:
                yield vector * lanes + lane
        if rest:
            with self.vector(rest) as lane:
                yield lane + whole * lanes

    def include(self, phase: Phase, *, as_scratch: bool = False) -> None:
        """Run a phase's tasks here. If `as_scratch`, each thread has its own of what they write."""
        self._scratch += (*phase.scratch, *(phase.writes if as_scratch else ()))
        with self.loop("task", phase.tasks) as task:
            self.emit(tirx.Bind(phase.task, task))
            self.emit(phase.body)

    def finish(self) -> Stmt:
        (block,) = self._blocks
        return _sequence(block)

    def phase(self, task: Var, tasks: Extent, *writes: Var) -> Phase:
        return Phase(task, tasks, self.finish(), writes, tuple(self._scratch))


def vector(buffer: Var, start: Index, lanes: int) -> Expr:
    """Load neighbouring elements as one value."""
    at = expr.index(start)
    return tirx.BufferLoad(buffer, [tirx.Ramp(at, expr.index(1), lanes) if lanes > 1 else at])


def put(loops: Loops, target: Expr, value: Expr) -> None:
    loops.emit(tirx.BufferStore(target.source, value, target.indices))


def spread(value: Expr, lanes: int) -> Expr:
    return tirx.Broadcast(value, lanes) if lanes > 1 else value


def map_expressions(body: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """Change every stored value, offset, condition and loop length."""

    def loop(x: tirx.For) -> Stmt:
        return tirx.For(x.loop_var, x.min, change(x.extent), x.kind, x.body, step=x.step)

    def store(x: tirx.BufferStore) -> Stmt:
        return tirx.BufferStore(x.buffer, change(x.value), list(map(change, x.indices)))

    rules = [
        (tirx.For, loop),
        (tirx.BufferStore, store),
        (tirx.IfThenElse, lambda x: tirx.IfThenElse(change(x.condition), x.then_case, x.else_case)),
        (tirx.Bind, lambda x: tirx.Bind(x.var, change(x.value))),
    ]
    return tvm_ffi.structural_map(body, rules)


def find(body: Stmt, kind: type) -> list[Stmt]:
    """Return every node of a kind, inner ones first."""
    found: list[Stmt] = []
    tvm_ffi.structural_walk(body, (kind, found.append))
    return found


def has_barrier(body: Stmt) -> bool:
    return any(expr.is_call(x.value, "tirx.tvm_storage_sync") for x in find(body, tirx.Evaluate))


def with_kind(loop: tirx.For, kind: ForKind) -> tirx.For:
    return tirx.For(loop.loop_var, loop.min, loop.extent, kind, loop.body, step=loop.step)


def _is_c_call(node: Expr) -> bool:
    return expr.is_call(node, "tirx.call_pure_extern")


def on_stack(buffer: Var) -> Stmt:
    """Allocate without TVM's workspace pool."""
    return tirx.AllocBuffer(buffer, {"disable_lower_builtin": tirx.const(1)})


def _sequence(statements: list[Stmt]) -> Stmt:
    flat = [each for statement in statements for each in tirx.stmt_list(statement)]
    return tirx.stmt_seq(*flat) if flat else tirx.Evaluate(0)
