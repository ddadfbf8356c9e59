"""A stage holds the loops of one operation, and has the calls that transform them."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from tvm import ir, te, tirx
from tvm.tirx import Expr, IterVar, Var

from topi_ext import expr
from tvmsched.errors import ScheduleError

THREADS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
BLOCKS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
_VIRTUAL = ("vthread", "cthread")
SCOPES = ("global", "shared", "local")


@dataclass(frozen=True, eq=False)
class Split:
    """A split sets `whole = outer * extent(inner) + inner`, given `factor` or else `nparts`."""

    whole: Var
    outer: Var
    inner: Var
    factor: Expr | None
    nparts: Expr | None


@dataclass(frozen=True, eq=False)
class Fuse:
    """A fusion makes the new loop `whole = outer * extent(inner) + inner`."""

    whole: Var
    outer: Var
    inner: Var


def is_reducing(axis: IterVar) -> bool:
    return bool(axis.iter_type == IterVar.CommReduce)


class Stage:
    """`s[tensor]` gives a stage. `op.axis`, `op.reduce_axis` and calls' results name its loops."""

    def __init__(self, op: te.tensor.Operation) -> None:
        self._origin = self.op = op
        self._relations: list[Split | Fuse] = []
        roots = [*op.axis, *op.reduce_axis] if isinstance(op, te.ComputeOp) else []
        self._axes: dict[Var, IterVar] = {axis.var: axis for axis in roots}
        self._leaves: list[Var] = list(self._axes)
        self._marks: dict[Var, str] = {}
        """A loop's mark is vectorize, unroll, parallel, vthread, or a GPU thread's tag."""
        self._inlined = False
        self._attached: tuple[Stage, Var] | None = None
        self._scope: str | None = None
        self._predicate: Expr | None = None
        self._thread_vars: dict[Var, Var] = {}
        self._is_output = False
        self._is_in_scan = False
        """A scan writes its cell's loops itself, so calls on such a stage are only checked."""

    def __repr__(self) -> str:
        return f"stage {self._origin.name}"

    @property
    def leaf_iter_vars(self) -> list[IterVar]:
        """Return the loops as they now stand, outermost first."""
        return [self._axes[var] for var in self._leaves]

    def _error(self, call: str, problem: str) -> ScheduleError:
        return ScheduleError(f"{self}: {call}: {problem}")

    def _computed(self, call: str) -> None:
        if not isinstance(self.op, te.ComputeOp):
            kind = "a placeholder" if isinstance(self.op, te.PlaceholderOp) else "written as loops"
            raise self._error(call, f"it is {kind}, so it can't be scheduled")

    def _leaf(self, call: str, axis: Any) -> Var:
        self._computed(call)
        var = axis.var if isinstance(axis, IterVar) else axis
        if not isinstance(var, Var):
            raise self._error(call, f"expected a loop, such as op.axis[0], not {axis!r}")
        if var not in set(self._leaves):
            why = "has been split or fused" if var in self._axes else "is not one of its loops"
            names = ", ".join(leaf.name for leaf in self._leaves)
            raise self._error(call, f"{var.name} {why}; its loops are now: {names}")
        return var

    def _unmarked(self, call: str, axis: Any) -> Var:
        var = self._leaf(call, axis)
        if var in self._marks:
            raise self._error(call, f"{var.name} is already marked {self._marks[var]}")
        return var

    def _place(self, var: Var) -> int:
        return next(i for i, leaf in enumerate(self._leaves) if leaf.same_as(var))

    def _extent(self, var: Var) -> Expr:
        """Return a loop's greatest extent, which `compute_at` may shrink."""
        return self._axes[var].dom.extent.astype(expr.INDEX)

    def _new(self, name: str, extent: Expr, like: Var) -> Var:
        var = expr.index_var(name)
        domain = ir.Range.from_min_extent(expr.index(0), extent)
        self._axes[var] = IterVar(domain, var, self._axes[like].iter_type)
        return var

    def split(self, parent: Any, factor: Any = None, nparts: Any = None) -> tuple[IterVar, IterVar]:
        """Make an outer and an inner loop: the inner `factor` long, or the outer `nparts`."""
        var = self._unmarked("split", parent)
        if (factor is None) == (nparts is None):
            raise self._error("split", "give one of factor and nparts")
        count = self._count(nparts if factor is None else factor)
        rest = (self._extent(var) + count - 1) // count
        sizes = (count, rest) if factor is None else (rest, count)
        outer = self._new(f"{var.name}.outer", sizes[0], var)
        inner = self._new(f"{var.name}.inner", sizes[1], var)
        how = (None, count) if factor is None else (count, None)
        self._relations.append(Split(var, outer, inner, *how))
        self._leaves[self._place(var) : self._place(var) + 1] = outer, inner
        return self._axes[outer], self._axes[inner]

    def _count(self, value: Any) -> Expr:
        if ir.is_prim_expr(value) and expr.constant(value) is None and not expr.is_float(value):
            return value.astype(expr.INDEX)
        try:
            number = value.value if type(value) is tirx.IntImm else operator.index(value)
        except TypeError:
            number = 0
        if not 0 < number < 1 << 31:
            raise self._error("split", f"the factor must be a positive integer, not {value!r}")
        return expr.index(number)

    def tile(
        self, x_parent: Any, y_parent: Any, x_factor: Any, y_factor: Any
    ) -> tuple[IterVar, ...]:
        """Split two loops, and order the four as they are returned: both outer, then both inner."""
        if self._unmarked("tile", x_parent).same_as(self._unmarked("tile", y_parent)):
            raise self._error("tile", "it needs two different loops")
        self._count(y_factor)  # so that a mistake leaves the stage as it was
        x_outer, x_inner = self.split(x_parent, x_factor)
        y_outer, y_inner = self.split(y_parent, y_factor)
        self.reorder(x_outer, y_outer, x_inner, y_inner)
        return x_outer, y_outer, x_inner, y_inner

    def fuse(self, *axes: Any) -> IterVar:
        """Make one loop of neighbouring ones."""
        self._computed("fuse")
        leaves = sorted((self._unmarked("fuse", axis) for axis in axes), key=self._place)
        if not leaves:  # a loop of one step, so that a scalar has something to bind
            var = expr.index_var("singleton")
            self._axes[var] = IterVar(ir.Range(expr.index(0), expr.index(1)), var, IterVar.DataPar)
            self._leaves.insert(0, var)
            return self._axes[var]
        first, names = self._place(leaves[0]), ", ".join(leaf.name for leaf in leaves)
        if list(map(self._place, leaves)) != list(range(first, first + len(leaves))):
            raise self._error("fuse", f"{names} are not neighbours: reorder them first")
        if len({is_reducing(self._axes[leaf]) for leaf in leaves}) > 1:
            raise self._error("fuse", f"{names} mix a reduction's loops with others")
        whole = leaves[0]
        for inner in leaves[1:]:
            outer, name = whole, f"{whole.name.removesuffix('.fused')}.{inner.name}.fused"
            whole = self._new(name, self._extent(outer) * self._extent(inner), outer)
            self._relations.append(Fuse(whole, outer, inner))
        self._leaves[first : first + len(leaves)] = [whole]
        return self._axes[whole]

    def reorder(self, *axes: Any) -> None:
        """Put these loops in this order, in the places that they hold."""
        leaves = [self._leaf("reorder", axis) for axis in axes]
        if len(set(leaves)) < len(leaves):
            raise self._error("reorder", "a loop is named twice")
        for place, leaf in zip(sorted(map(self._place, leaves)), leaves, strict=True):
            self._leaves[place] = leaf

    def _mark(self, call: str, axis: Any, mark: str) -> None:
        var = self._leaf(call, axis)
        if self._marks.get(var) == mark:
            return
        if is_reducing(self._axes[var]) and mark not in ("unroll", *THREADS):
            raise self._error(call, f"{var.name} is a reduction's loop: rfactor it first")
        if mark in ("vectorize", *THREADS, *BLOCKS) and mark in self._marks.values():
            raise self._error(call, f"another of its loops is already marked {mark}")
        self._marks[self._unmarked(call, axis)] = mark

    def vectorize(self, axis: Any) -> None:
        self._mark("vectorize", axis, "vectorize")

    def unroll(self, axis: Any) -> None:
        self._mark("unroll", axis, "unroll")

    def parallel(self, axis: Any) -> None:
        self._mark("parallel", axis, "parallel")

    def bind(self, axis: Any, thread_axis: Any) -> None:
        """Spread a loop over `te.thread_axis("blockIdx.x")`, `"threadIdx.x"` or `"vthread"`."""
        tag = str(getattr(thread_axis, "thread_tag", thread_axis))
        is_virtual = tag.partition(".")[0] in _VIRTUAL
        if not is_virtual and tag not in (*THREADS, *BLOCKS):
            raise self._error(
                "bind", f"{tag!r} is not blockIdx or threadIdx .x, .y, .z, or vthread"
            )
        self._mark("bind", axis, "vthread" if is_virtual else tag)
        if isinstance(thread_axis, IterVar):
            self._thread_vars[thread_axis.var] = self._leaf("bind", axis)

    def compute_at(self, parent: Stage, axis: Any) -> None:
        """Compute, inside a loop of another stage, just the part that is needed there."""
        self._movable("compute_at")
        if not isinstance(parent, Stage) or parent is self:
            raise self._error("compute_at", "expected the stage of a tensor that reads it, as s[C]")
        try:
            var = parent._leaf("compute_at", axis)
        except ScheduleError as error:
            raise self._error("compute_at", str(error).replace(" compute_at:", "")) from None
        if not parent._is_in_scan:
            self._inlined, self._attached = False, (parent, var)

    def compute_inline(self) -> None:
        """Put this stage's formula wherever its tensor is read."""
        self._movable("compute_inline")
        if self.op.reduce_axis:
            raise self._error("compute_inline", "a reduction can't be inlined: use compute_at")
        self._inlined, self._attached = not self._is_in_scan, None

    def compute_root(self) -> None:
        """Compute the whole tensor before the stages that read it. This is the default."""
        self._inlined, self._attached = False, None

    def _movable(self, call: str) -> None:
        self._computed(call)
        if self._is_output:
            raise self._error(call, "it is an output of the schedule, so all of it is needed")

    def set_scope(self, scope: str) -> None:
        """Say where a GPU keeps the tensor: "local" (a thread), "shared" (a block) or "global"."""
        self._computed("set_scope")
        if scope not in SCOPES:
            raise self._error("set_scope", f"{scope!r} is not one of {', '.join(SCOPES)}")
        self._scope = scope

    def set_store_predicate(self, predicate: Expr) -> None:
        """Store the result only where `predicate` holds, which may use the bound thread axes."""
        self._computed("set_store_predicate")
        self._predicate = tirx.convert(predicate)

    # The hints below could change only a function's speed, so they are checked and then ignored.

    def pragma(self, var: Any, pragma_type: str, pragma_value: Any = None) -> None:
        """Accept a note on a loop for a later pass."""
        self._own("pragma", var)

    def storage_align(self, axis: Any, factor: int, offset: int) -> None:
        """Accept a request to pad the stride of an axis."""
        self._own("storage_align", axis)

    def prefetch(self, tensor: te.Tensor, var: Any, offset: Any) -> None:
        """Accept a request to fetch a tensor some steps ahead."""
        self._own("prefetch", var)

    def tensorize(self, var: Any, tensor_intrin: Any) -> None:
        """Accept an intrinsic for the loops from `var` inwards. They are compiled as they stand."""
        self._own("tensorize", var)

    def double_buffer(self) -> None:
        """Accept a request to fill one copy of the tensor while another is read."""
        self._computed("double_buffer")

    def _own(self, call: str, axis: Any) -> None:
        if (axis.var if isinstance(axis, IterVar) else axis) not in self._axes:
            self._leaf(call, axis)
