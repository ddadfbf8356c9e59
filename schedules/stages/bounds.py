"""This module works out where each stage is computed, and which region of it is needed there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tvm import ir, sym, te, tirx
from tvm.tirx import Expr, Var

from schedules import ieee
from schedules.indices import Analyzer
from schedules.lowered import Parameters
from schedules.nest import Reduction
from schedules.stages.schedule import Schedule
from schedules.stages.stage import BLOCKS, THREADS, Split, Stage, is_reducing
from schedules.translate import Translator, Values, exact_identity
from topi_ext import expr, tensors
from tvmsched.errors import ScheduleError

Load = Callable[[te.Tensor, list[Expr]], Expr]


class Formulas(Translator):
    """This translator expands the inlined stages. `load` says what any other read is."""

    def __init__(self, schedule: Schedule, symbols: Values, analyzer: Analyzer, load: Load) -> None:
        super().__init__(analyzer)
        self._schedule, self._symbols, self._load = schedule, symbols, load
        computed = (x.op for x in schedule.stages if isinstance(x.op, te.ComputeOp))
        nodes = expr.walk(*(formula for op in computed for formula in tensors.formulas(op)))
        self._mentions = Counter(tensors.key(x.args[0]) for x in nodes if tensors.is_read(x))

    def formula(self, node: Expr, values: Values) -> Expr:
        return self.scoped(lambda: self.translate(node, {**self._symbols, **values}))

    def size(self, node: Expr, values: Values) -> Expr:
        return self.tidy(self.scoped(lambda: self.index(node, {**self._symbols, **values})))

    def reduction(self, node: tirx.Reduce) -> Reduction:
        """Return how a reduction starts and combines its values."""
        combiner = node.combiner
        identities = tuple(exact_identity(self.formula(x, {})) for x in combiner.identity_element)
        updates = tuple(ieee.exact(self.formula(x, {})) for x in combiner.result)
        return Reduction((), (), identities, tuple(combiner.lhs), tuple(combiner.rhs), updates)

    def _read(self, tensor: te.Tensor, indices: list[Expr]) -> Expr:
        if not self._schedule[tensor]._inlined:
            return self._load(tensor, indices)
        if self._mentions[tensors.key(tensor)] == 1:
            return self._expand(tensor, list(map(self.tidy, indices)))
        return self._shared(tensor, indices)

    def _expand(self, tensor: te.Tensor, indices: list[Expr]) -> Expr:
        op = self._schedule[tensor].op
        values = {axis.var: each for axis, each in zip(op.axis, indices, strict=True)}
        return self.translate(op.body[tensor.value_index], {**self._symbols, **values})


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop is a leaf of a stage. `var` stands for its position until the loop is written."""

    owner: Placed
    leaf: Var
    var: Var
    mark: str | None
    reduces: bool


@dataclass(eq=False)
class Placed:
    """A placed stage is one that isn't inlined. It computes the box at `starts` of size `sizes`."""

    stage: Stage
    outside: list[Loop]
    scope: str
    shape: list[Expr]
    starts: list[Expr]
    sizes: list[Expr]
    renamed: Mapping[Var, Expr]
    loops: list[Loop] = field(default_factory=list)
    lengths: dict[Loop, Expr] = field(default_factory=dict)
    """This gives each loop's length. What a length reads from memory is left `unknown`."""

    def extents(self, formulas: Formulas, values: Values) -> dict[Var, Expr]:
        """Return every axis's extent. A reduction's bounds may use the axes in `values`."""
        op = self.stage.op
        extents = {var: expr.index(1) for var in self.stage._axes}
        extents |= {axis.var: size for axis, size in zip(op.axis, self.sizes, strict=True)}
        extents |= {axis.var: formulas.size(axis.dom.extent, values) for axis in op.reduce_axis}
        for step in self.stage._relations:
            if isinstance(step, Split):
                count = formulas.size(step.nparts if step.factor is None else step.factor, {})
                rest = formulas.tidy((extents[step.whole] + count - 1) // count)
                pair = (count, rest) if step.factor is None else (rest, count)
                extents[step.outer], extents[step.inner] = pair
            else:
                extents[step.whole] = extents[step.outer] * extents[step.inner]
        return extents

    def positions(
        self,
        formulas: Formulas,
        spanned: Collection[Loop] = (),
        spans: dict[Var, Expr] | None = None,
    ) -> tuple[dict[Var, Expr], dict[Var, Expr], list[Expr]]:
        """Return the value of each of the op's axes, every extent, and the tests of their ranges.

        An axis that the `spanned` loops cover whole gets a variable of its own, with its extent
        put in `spans`. That is exact where the loops overshoot.
        """
        op = self.stage.op
        values: dict[Var, Expr] = {}
        for reducing in (False, True):  # the reduction's bounds may depend on the other axes
            known = values if reducing else {axis.var: expr.index(0) for axis in op.axis}
            named = {old: known[new] for old, new in self.renamed.items()}
            extents = self.extents(formulas, known | named)
            at = {loop.leaf: loop.var for loop in self.loops}
            covered = {loop.leaf for loop in spanned}
            tests = []
            for step in reversed(self.stage._relations):
                if isinstance(step, Split):
                    made = [step.whole] if covered.issuperset((step.outer, step.inner)) else []
                    at[step.whole] = at[step.outer] * extents[step.inner] + at[step.inner]
                    tests.append(at[step.whole] < extents[step.whole])
                else:
                    made = [step.outer, step.inner] if step.whole in covered else []
                    at[step.outer] = at[step.whole] // extents[step.inner]
                    at[step.inner] = at[step.whole] % extents[step.inner]
                for axis in made:
                    assert spans is not None
                    covered.add(axis)
                    at[axis] = expr.index_var(axis.name)
                    spans[at[axis]] = extents[axis]
            for axis, start, size in zip(op.axis, self.starts, self.shape, strict=True):
                values[axis.var] = start + at[axis.var]
                tests += [values[axis.var] >= 0, values[axis.var] < size] if self.outside else []
            for axis in op.reduce_axis if reducing else ():
                values[axis.var] = formulas.size(axis.dom.min, values | named) + at[axis.var]
        return values, extents, tests


def place(schedule: Schedule, parameters: Parameters) -> dict[Stage, Placed]:
    """Place the stages that compute something and aren't inlined, each after those it reads."""
    return _Placer(schedule, parameters).placed


def unknown(tensor: te.Tensor, _: list[Expr]) -> Expr:
    """Return a load that stands for a read, where only the fact of reading matters."""
    return expr.load(expr.buffer("unknown", 0, str(tensor.dtype.dtype)), 0)


class _Placer:
    def __init__(self, schedule: Schedule, parameters: Parameters) -> None:
        self._schedule, self._symbols = schedule, parameters.symbols
        self._arguments = {op for op, _ in parameters.buffers}
        self._analyzer = Analyzer()
        self._formulas = Formulas(schedule, self._symbols, self._analyzer, unknown)
        self._readers: dict[Stage, set[Placed]] = {}
        self.placed: dict[Stage, Placed] = {}
        for stage in reversed(schedule.stages):
            if stage._inlined and stage._origin in self._arguments:
                raise stage._error("compute_inline", "it is an argument, so it must be stored")
            if not (stage._inlined or isinstance(stage.op, te.PlaceholderOp)):
                self.placed[stage] = self._place(stage)
            for tensor in tensors.inputs_of(stage.op):
                own = self._readers[stage] if stage._inlined else {self.placed[stage]}
                self._readers.setdefault(schedule[tensor], set()).update(own)
        self.placed = dict(reversed(self.placed.items()))

    def _place(self, stage: Stage) -> Placed:
        shape = [self._formulas.size(size, {}) for size in stage._origin.output(0).shape]
        outside = self._outside(stage)
        renamed = self._schedule._axis_variables.get(stage, {})
        placed = Placed(
            stage,
            outside,
            _scope(stage, outside),
            shape,
            [expr.index(0)] * len(shape),
            shape,
            renamed,
        )
        if outside:
            self._shrink(placed)
        placed.loops = [
            Loop(
                placed,
                leaf,
                expr.index_var(leaf.name),
                stage._marks.get(leaf),
                is_reducing(stage._axes[leaf]),
            )
            for leaf in stage._leaves
        ]
        if placed.loops:
            _, extents, _ = placed.positions(self._formulas)
            for loop in placed.loops:
                placed.lengths[loop] = extents[loop.leaf]
                if expr.constant(extents[loop.leaf]):
                    self._analyzer.bind(loop.var, ir.Range(expr.index(0), extents[loop.leaf]))
        return placed

    def _outside(self, stage: Stage) -> list[Loop]:
        if stage._attached is None:
            return []
        parent, axis = stage._attached
        if parent not in self.placed:
            why = "is inlined" if parent._inlined else "doesn't read it, even indirectly"
            raise stage._error("compute_at", f"{parent} {why}")
        # If the loop has been split or fused since, its innermost part stands for it.
        parts = {axis}
        for step in parent._relations:
            if isinstance(step, Split) and step.whole in parts:
                parts |= {step.outer, step.inner}
            elif not isinstance(step, Split) and parts & {step.outer, step.inner}:
                parts.add(step.whole)
        home = self.placed[parent]
        depth = max(i for i, loop in enumerate(home.loops) if loop.leaf in parts)
        outside = [*home.outside, *home.loops[: depth + 1]]
        if any(loop.mark == "vectorize" for loop in outside):
            raise stage._error("compute_at", f"{axis.name} is in a vectorized loop of {parent}")
        for reader in self._readers[stage]:
            if outside[-1] not in (*reader.outside, *reader.loops):
                where = f"outside the loop {axis.name} of {parent}"
                raise stage._error("compute_at", f"{reader.stage} reads it {where}")
        return outside

    def _shrink(self, placed: Placed) -> None:
        """Shrink a stage to the box that its readers need in one step of the loop around it."""
        stage = placed.stage
        together = (*THREADS, "vthread") if placed.scope == "shared" else ()
        fixed = {loop for loop in placed.outside if loop.mark not in together}
        reads: list[list[Expr]] = []
        spans: dict[Var, Expr] = {}

        def record(tensor: te.Tensor, indices: list[Expr]) -> Expr:
            if self._schedule[tensor] is stage:
                reads.append(indices)
            return unknown(tensor, indices)

        for reader in self._readers[stage]:
            spanned = [loop for loop in (*reader.outside, *reader.loops) if loop not in fixed]
            spans |= {loop.var: loop.owner.lengths[loop] for loop in spanned}
            own = [loop for loop in spanned if loop.owner is reader]
            values, _, _ = reader.positions(self._formulas, own, spans)
            values |= {old: values[new] for old, new in reader.renamed.items()}
            before = len(reads)
            recorder = Formulas(self._schedule, self._symbols, Analyzer(), record)
            for formula in tensors.formulas(reader.stage.op):
                for part in expr.children(formula) if type(formula) is tirx.Reduce else [formula]:
                    recorder.formula(part, values)
            if stage._origin in self._arguments:
                here = [values[axis.var] for axis in reader.stage.op.axis]
                _check_covered(placed, reader, here, reads[before:], self._analyzer)

        known = {loop.var for loop in fixed} | set(self._symbols.values())
        boxes = [
            self._interval([read[i] for read in reads], spans, known)
            for i in range(len(placed.shape))
        ]
        placed.sizes = list(placed.shape)
        for i, box in enumerate(boxes):
            if box and not self._analyzer.can_prove(box[1] >= placed.shape[i]):
                placed.starts[i], placed.sizes[i] = box

    def _interval(
        self, indices: Sequence[Expr], spans: Mapping[Var, Expr], known: set[Var]
    ) -> tuple[Expr, Expr] | None:
        """Return a start and a size that cover `indices`, if one size can serve every step."""
        analyzer, ends = self._analyzer, []
        for index in indices:
            used = {var: spans[var] for var in expr.variables(index) if var in spans}
            if not all(map(expr.is_positional, (index, *used.values()))):
                return None
            domains = {var: sym.IntervalSet(expr.index(0), n - 1) for var, n in used.items()}
            covered = analyzer.int_set(analyzer.simplify(index), domains)
            if not expr.variables(covered.min_value, covered.max_value) <= known:
                return None
            ends += [covered.min_value, covered.max_value]
        if not ends:
            return None
        start = ends[0]
        for low in ends[::2]:
            start = analyzer.simplify(tirx.min(start, low))
        size = expr.index(1)
        for high in ends[1::2]:
            size = analyzer.simplify(tirx.max(size, analyzer.simplify(high - start + 1, 3)))
        if expr.variables(size) <= set(self._symbols.values()):
            return start, analyzer.simplify(ends[1] - start + 1) if len(ends) == 2 else size
        most = analyzer.const_int_bound(size).max_value
        bounds = [n for n in (1, 2, 4, 8) if n < most and analyzer.can_prove(size <= n)]
        most = min(bounds, default=most)
        return (start, expr.index(most)) if most < 1 << 31 else None


def _scope(stage: Stage, outside: Sequence[Loop]) -> str:
    """Return a stage's given scope, or else the narrowest that its place among threads allows."""
    if not outside:
        return stage._scope or "global"
    around = {loop.mark for loop in outside} | {loop.mark for loop in outside[0].owner.loops}
    own = {mark for leaf, mark in stage._marks.items() if not is_reducing(stage._axes[leaf])}
    if own & set(BLOCKS):
        raise stage._error("bind", "inside another stage, it can bind threadIdx but not blockIdx")
    if not around & {*THREADS, *BLOCKS} and not own & set(THREADS):
        return "local" if stage._scope != "global" else "global"
    if stage._scope == "local" and own & set(THREADS):
        raise stage._error("bind", "it is local, so each thread must compute all of it")
    if stage._scope in ("local", "shared"):
        return stage._scope
    is_per_thread = any(loop.mark in THREADS for loop in outside) or not around & set(THREADS)
    return "local" if is_per_thread and not own & set(THREADS) else "shared"


def _check_covered(
    placed: Placed,
    reader: Placed,
    here: list[Expr],
    reads: list[list[Expr]],
    analyzer: Analyzer,
) -> None:
    """Check that an argument is computed in full, which is sure only if its reader is its twin."""

    def same(a: Sequence[Expr], b: Sequence[Expr]) -> bool:
        return len(a) == len(b) and all(map(analyzer.can_prove_equal, a, b))

    loops = (*placed.outside, *reader.loops)
    is_twin = same(placed.shape, reader.shape) and reads and all(same(here, x) for x in reads)
    if reader.outside or not is_twin or any(loop.mark in (*THREADS, *BLOCKS) for loop in loops):
        raise ScheduleError(
            f"{placed.stage}: compute_at: it is an argument, and {reader.stage} may not need all "
            "of it: leave it out of the arguments, or use compute_root"
        )
