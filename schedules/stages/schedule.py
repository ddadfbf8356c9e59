"""A schedule holds a stage for each operation, and has the calls that add operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, te, tirx
from tvm.te import _ffi_api
from tvm.tirx import Expr, IterVar, Var

from schedules.stages.stage import SCOPES, Fuse, Split, Stage, is_reducing
from topi_ext import expr, tensors
from tvmsched.errors import ScheduleError


def as_tensors(outputs: Any) -> list[te.Tensor]:
    """Return the tensors of one or several tensors or operations."""
    found = []
    for each in (
        outputs if isinstance(outputs, Sequence) and type(outputs) is not str else [outputs]
    ):
        if isinstance(each, te.tensor.Operation):
            found += [each.output(i) for i in range(each.num_outputs)]
        elif isinstance(each, te.Tensor):
            found.append(each)
        else:
            raise ScheduleError(f"expected tensors or their .op, not {each!r}")
    return found


def _compute(name: str, axes: Sequence[IterVar], bodies: Sequence[Expr]) -> te.ComputeOp:
    return _ffi_api.ComputeOp(name, "", None, list(axes), list(bodies))


def _copies(axes: Sequence[IterVar], suffix: str) -> tuple[list[IterVar], dict[Var, Expr]]:
    new = [IterVar(x.dom, Var(x.var.name + suffix, x.var.ty), x.iter_type) for x in axes]
    return new, {old.var: copy.var for old, copy in zip(axes, new, strict=True)}


def _rewritten(op: te.ComputeOp, change: Callable[[Expr], Expr]) -> list[Expr]:
    """Return an op's bodies, changed. A tuple reduction's bodies go on sharing their parts."""
    first = change(op.body[0])
    if type(first) is not tirx.Reduce:
        return [first, *map(change, op.body[1:])]
    return _reductions(first.combiner, first.source, first.axis, first.condition, first.init)


def _reductions(
    combiner: Any, sources: Any, axes: Any, condition: Expr, init: Any = ()
) -> list[Expr]:
    first = tirx.Reduce(combiner, sources, axes, condition, 0, list(init))
    parts = first.combiner, first.source, first.axis, first.condition
    return [first, *(tirx.Reduce(*parts, i, first.init) for i in range(1, len(first.source)))]


def _outputs(op: te.ComputeOp) -> Any:
    results = as_tensors(op)
    return results[0] if len(results) == 1 else results


class Schedule:
    """`te.create_schedule` returns this collection of stages."""

    def __init__(self, outputs: Any) -> None:
        self._outputs = as_tensors(outputs)
        if not self._outputs:
            raise ScheduleError("a schedule needs at least one output")
        everything = tensors.producers_first(self._outputs)
        self._stages = {tensor.op: Stage(tensor.op) for tensor in everything}
        for op in [op for op in self._stages if isinstance(op, te.ScanOp)]:
            for tensor in (*op.state_placeholder, *tensors.cell_of(op)):
                self._add(tensor.op)._is_in_scan = True
        for tensor in self._outputs:
            self[tensor]._is_output = True
        self._axis_variables: dict[Stage, dict[Var, Expr]] = {}
        """This renames axes for a reduction whose bounds still use those of its original stage."""

    def __getitem__(self, what: Any) -> Stage:
        op = what.op if isinstance(what, te.Tensor) else what
        if isinstance(op, te.tensor.Operation) and op in self._stages:
            return self._stages[op]
        for stage in self._stages.values():
            if stage is what or (isinstance(op, te.tensor.Operation) and stage.op.same_as(op)):
                return stage
        raise ScheduleError(f"{getattr(op, 'name', op)} is not part of this schedule")

    @property
    def stages(self) -> list[Stage]:
        """Return the stages, each after those that it reads."""
        order: dict[Stage, None] = {}
        stack = [(self[tensor], False) for tensor in reversed(self._outputs)]
        while stack:
            stage, inputs_done = stack.pop()
            if inputs_done:
                order[stage] = None
            elif stage not in order:
                stack.append((stage, True))
                stack += [(self[x], False) for x in reversed(tensors.inputs_of(stage.op))]
        return list(order)

    def _add(self, op: te.ComputeOp, scope: str | None = None) -> Stage:
        stage = self._stages[op] = Stage(op)
        stage._scope = scope
        return stage

    def cache_read(self, tensor: te.Tensor, scope: str, readers: Any) -> te.Tensor:
        """Make `readers` read a copy of `tensor`, kept in `scope`, and return the copy."""
        source = self[tensor]
        if scope not in SCOPES or not isinstance(tensor, te.Tensor):
            raise source._error("cache_read", f"give a tensor and one of {', '.join(SCOPES)}")
        readers = readers if isinstance(readers, Sequence) else [readers]
        stages = [self._reader(self[reader], tensor) for reader in readers]
        if not stages:
            raise source._error("cache_read", "it needs at least one reader")
        copy = te.compute(tensor.shape, lambda *at: tensor(*at), f"{tensor.name}.{scope}")

        def redirect(node: Expr) -> Expr | None:
            is_source = isinstance(node, te.Tensor) and tensors.key(node) == tensors.key(tensor)
            return copy if is_source else None

        for stage in stages:
            bodies = _rewritten(stage.op, lambda body: expr.rewrite(body, redirect))
            stage.op = _compute(stage.op.name, stage.op.axis, bodies)
        self._add(copy.op, scope)
        return copy

    def _reader(self, stage: Stage, tensor: te.Tensor) -> Stage:
        """Return `stage`, or the one that `cache_write` or `rfactor` has moved its formula to."""
        stage._computed("cache_read")
        reads = [node.args[0] for node in expr.walk(*stage.op.body) if tensors.is_read(node)]
        if tensors.key(tensor) in set(map(tensors.key, reads)):
            return stage
        if reads and self[reads[0]] in self._axis_variables:
            return self._reader(self[reads[0]], tensor)
        raise stage._error("cache_read", f"it doesn't read {tensor.name}")

    def cache_write(self, tensor: Any, scope: str) -> Any:
        """Compute `tensor` in a new one, kept in `scope`, and then copy it out. Return the new one.

        The reduction's loops go to the new stage, as they stand.
        """
        stage = self[as_tensors(tensor)[0]]
        stage._computed("cache_write")
        if scope not in SCOPES:
            raise stage._error("cache_write", f"{scope!r} is not one of {', '.join(SCOPES)}")
        op = stage.op
        axes, renamed = _copies(op.axis, ".c")
        bodies = _rewritten(op, lambda body: expr.substitute(body, renamed))
        cache = self._take_reduction(stage, _compute(f"{op.name}.{scope}", axes, bodies), renamed)
        cache._scope = scope
        at = [axis.var for axis in op.axis]
        stage.op = _compute(op.name, op.axis, [x(*at) for x in as_tensors(cache.op)])
        return _outputs(cache.op)

    def _take_reduction(self, stage: Stage, op: te.ComputeOp, renamed: dict[Var, Expr]) -> Stage:
        """Return a stage for `op`, which takes the reduction's loops and what is attached there."""
        new = self._add(op)
        new._is_in_scan = stage._is_in_scan
        earlier = self._axis_variables.get(stage, {})
        self._axis_variables[new] = renamed | {v: renamed[x] for v, x in earlier.items()}
        moving = {var: axis for var, axis in stage._axes.items() if is_reducing(axis)}
        new._axes |= moving
        new._leaves = [x.var for x in op.axis] + [x for x in stage._leaves if x in moving]
        new._relations = [each for each in stage._relations if each.whole in moving]
        new._marks = {var: stage._marks.pop(var) for var in moving if var in stage._marks}
        stage._axes = {var: axis for var, axis in stage._axes.items() if var not in moving}
        stage._leaves = [var for var in stage._leaves if var not in moving]
        stage._relations = [each for each in stage._relations if each.whole not in moving]
        for other in self._stages.values():
            if other._attached and other._attached[0] is stage and other._attached[1] in moving:
                other._attached = new, other._attached[1]
        return new

    def rfactor(self, tensor: te.Tensor, axis: Any, factor_axis: int = 0) -> Any:
        """Make the reduction's loop `axis` an axis of a new tensor of partial results.

        The stage of `tensor` then reduces over that one axis, `s[tensor].op.reduce_axis[0]`.
        """
        stage = self[tensor]
        op, factored = stage.op, stage._unmarked("rfactor", axis)
        if not is_reducing(stage._axes[factored]):
            raise stage._error("rfactor", f"{factored.name} is not a reduction's loop")
        if not (isinstance(factor_axis, int) and -len(op.axis) - 1 <= factor_axis <= len(op.axis)):
            raise stage._error("rfactor", f"factor_axis {factor_axis!r} is out of range")
        domains = tensors.formulas(op)[len(op.body) :]
        if expr.variables(*domains) & {x.var for x in op.axis} or any(
            map(tensors.is_read, expr.walk(*domains))
        ):
            raise stage._error("rfactor", "the reduction's bounds differ from element to element")
        place = factor_axis % (len(op.axis) + 1)
        domain = ir.Range.from_min_extent(expr.index(0), stage._extent(factored))
        axes, renamed = _copies(op.axis, "")
        axes.insert(place, IterVar(domain, expr.index_var(factored.name), IterVar.DataPar))
        rest = [x for x in stage.leaf_iter_vars if is_reducing(x) and not x.var.same_as(factored)]
        values, inside = _reduction_positions(stage, {factored: axes[place].var})
        body = expr.substitute(op.body[0], renamed | values)
        condition = expr.conjunction([*inside, body.condition]) if inside else body.condition
        rest = rest or [te.reduce_axis((0, 1), "once")]
        bodies = _reductions(body.combiner, body.source, rest, condition)
        partial = self._take_reduction(stage, _compute(f"{op.name}.rf", axes, bodies), renamed)
        partial._relations = []
        partial._axes = {x.var: x for x in (*axes, *rest)}
        partial._leaves = list(partial._axes)

        final = IterVar(domain, expr.index_var(f"{factored.name}.v"), IterVar.CommReduce)
        at = [x.var for x in op.axis]
        at.insert(place, final.var)
        sources = [x(*at) for x in as_tensors(partial.op)]
        totals = _reductions(body.combiner, sources, [final], tirx.const(True), op.body[0].init)
        stage.op = _compute(op.name, op.axis, totals)
        stage._axes[final.var] = final
        stage._leaves.append(final.var)
        for other in self._stages.values():
            if other._attached and other._attached[1].same_as(factored):
                other._attached = partial, axes[place].var
        return _outputs(partial.op)


def _reduction_positions(
    stage: Stage, given: dict[Var, Expr]
) -> tuple[dict[Var, Expr], list[Expr]]:
    """Return the reduction's axes in terms of its loops, and the tests that they are in range."""
    values = {
        axis.var: given.get(axis.var, (axis.var - axis.dom.min).astype(expr.INDEX))
        for axis in stage.leaf_iter_vars
        if is_reducing(axis)
    }
    inside = []
    for step in reversed(stage._relations):
        if isinstance(step, Split) and step.outer in values:
            values[step.whole] = values[step.outer] * stage._extent(step.inner) + values[step.inner]
            if (
                expr.constant(
                    stage._extent(step.outer) * stage._extent(step.inner)
                    - stage._extent(step.whole)
                )
                != 0
            ):
                inside.append(values[step.whole] < stage._extent(step.whole))
        elif isinstance(step, Fuse) and step.whole in values:
            values[step.outer] = values[step.whole] // stage._extent(step.inner)
            values[step.inner] = values[step.whole] % stage._extent(step.inner)
    roots = stage.op.reduce_axis
    return {x.var: (values[x.var] + x.dom.min).astype(expr.dtype_of(x.var)) for x in roots}, inside
