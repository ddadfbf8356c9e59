"""This module turns a def into tensor expressions, for given sizes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence

from tvm import te, tirx
from tvm.tirx import Expr, Var

from topi_ext import expr, nn, transform
from tvmsched.errors import NodeError
from tvmsched.frontends.tc import ranges, values
from tvmsched.frontends.tc.formulas import Formulas, Scope, tabulated
from tvmsched.frontends.tc.syntax import (
    MOST_AXES,
    Declaration,
    Definition,
    Node,
    Statement,
    names_in,
)

_REDUCTIONS = {
    "+": (te.sum, tirx.Add),
    "*": (nn.product, tirx.Mul),
    "min": (te.min, tirx.Min),
    "max": (te.max, tirx.Max),
}
_MOST_ELEMENTS, _MOST_STEPS = 1 << 40, 1 << 50


def steering(definition: Definition) -> list[str]:
    """Return the integer scalars that subscripts or ranges use. Each value is compiled anew."""
    declared = (*definition.inputs, *definition.outputs)
    tensors = {x.name for x in declared} | {x.target for x in definition.statements}
    nodes = [size for x in declared for size in x.shape or ()]
    for statement in definition.statements:
        calls = statement.value.find_data("call")
        nodes += (*statement.clauses, *(x for x in calls if x.children[0] in tensors))
    used = set(names_in(*nodes))
    scalars = (x for x in definition.inputs if not x.shape and "int" in str(x.dtype))
    return [str(x.name) for x in scalars if x.name in used]


def check(definition: Definition) -> None:
    """Raise any mistake that a def has whatever its sizes, by lowering it for trial sizes."""
    steers = dict.fromkeys(steering(definition), 1)
    sizes = names_in(*(size for x in definition.inputs for size in x.shape or ()))
    scope = Scope(definition, {x: values.weak(steers.get(x, 4)) for x in sizes})
    with contextlib.suppress(NodeError):
        inputs = []
        for each in definition.inputs:
            shape = [Formulas(scope).integer(size, "a size") for size in each.shape or ()]
            shape = [expr.index(min(max(size, 1), 1 << 20)) for size in shape]
            inputs.append(te.placeholder(shape, each.dtype))
        lower(definition, inputs, steers)


def lower(definition: Definition, inputs: Sequence[te.Tensor], steers: Mapping[str, int]) -> Scope:
    """Lower a def's statements, and return the scope, whose tensors include the outputs."""
    scope = Scope(definition, {name: values.weak(value) for name, value in steers.items()})
    pairs = list(zip(definition.inputs, inputs, strict=True))
    scope.tensors |= {str(each.name): tensor for each, tensor in pairs}
    _bind_sizes(scope, [(each, transform.shape_of(tensor)) for each, tensor in pairs])
    for statement in definition.statements:
        scope.tensors[str(statement.target)] = _Statement(scope, statement).result()
    for each in definition.outputs:
        if each.name not in scope.tensors:
            raise definition.mistake(each.name, f"nothing writes the output {each.name}")
    return scope


def _bind_sizes(scope: Scope, shaped: Sequence[tuple[Declaration, Sequence[int]]]) -> None:
    sizes = [(x, *pair) for x, shape in shaped for pair in zip(x.shape or (), shape, strict=False)]
    for _, size, extent in sizes:
        if size.data == "name" and getattr(scope.tensors.get(size.children[0]), "ndim", 0):
            raise scope.definition.mistake(size, "this is both a size and a tensor: rename one")
        if size.data == "name" and not scope.has(size.children[0]):
            scope.numbers[size.children[0]] = values.weak(extent)
    for each, size, extent in sizes:
        if (due := Formulas(scope).integer(size, "a size")) != extent:
            why = f"this axis of {each.name} has size {extent}, but it must be {due}"
            raise scope.definition.misfit(size, why)


class _Statement:
    def __init__(self, scope: Scope, statement: Statement) -> None:
        self._scope, self._statement, name = scope, statement, statement.target
        self._mistake, self._misfit = scope.definition.mistake, scope.definition.misfit
        if name in scope.numbers or any(x.name == name for x in scope.definition.inputs):
            raise self._mistake(name, f"{name} is an input or a size, so it can't be written")
        self._old = scope.tensors.get(name)
        self._declared = next((x for x in scope.definition.outputs if x.name == name), None)
        self._lets: dict[str, Node] = {}
        for clause in (x for x in statement.clauses if x.data == "let"):
            called, value = clause.children
            if scope.has(called) or self._lets.setdefault(called, value) is not value:
                raise self._mistake(called, f"{called} is defined already")
        ranged = [x.children[0] for x in statement.clauses if x.data == "range"]
        names = (*names_in(*statement.indices, statement.value, *statement.clauses), *ranged)
        free = dict.fromkeys(x for x in names if not (scope.has(x) or x in self._lets))
        self._indices = {x: expr.index_var(str(x)) for x in free}
        if len(free) > 2 * MOST_AXES or len(statement.indices) > MOST_AXES:
            raise self._mistake(name, f"it has over {MOST_AXES} axes or {2 * MOST_AXES} indices")
        self._left: list[Var] = []
        for node in statement.indices:
            var = self._indices.get(node.children[0]) if node.data == "name" else None
            if var is None or var in set(self._left):
                raise self._mistake(node, "a subscript on the left must be an index of its own")
            self._left.append(var)

    def _extents(self) -> Sequence[int | None]:
        """Return the extents of the statement's target, with None for each not yet known."""
        name, count = self._statement.target, len(self._left)
        if self._old is not None:
            known: Sequence[int | None] = transform.shape_of(self._old)
        elif self._declared is None or self._declared.shape is None:
            known = [None] * count
        else:
            known = [
                None
                if size.data == "name" and not self._scope.has(size.children[0])
                else Formulas(self._scope).integer(size, "a size")
                for size in self._declared.shape
            ]
        if len(known) != count:
            raise self._mistake(name, f"{name} takes {len(known)} subscripts, not {count}")
        return known

    def _ranges(self, extents: Sequence[int | None]) -> dict[Var, range]:
        first, given = Formulas(self._scope, self._indices, self._lets), dict[Var, range]()
        first.value(self._statement.value)
        for clause in self._statement.clauses:
            name, *parts = clause.children
            if clause.data == "exists":
                first.read(name, parts[0].children)
            elif clause.data == "range":
                if name not in self._indices or self._indices[name] in given:
                    raise self._mistake(name, f"{name} is not an index, or has a range already")
                start, stop = (first.integer(x, "the end of a range") for x in parts)
                given[self._indices[name]] = range(start, max(start, stop))
        known = zip(self._left, extents, strict=True)
        on_left = [ranges.Subscript(var, extent) for var, extent in known if extent is not None]
        found = ranges.infer([*first.subscripts, *on_left], given)
        for name, var in self._indices.items():
            if var not in found:
                why = f"{name} is not defined, or its range is ambiguous: add where {name} in a:b"
                raise self._mistake(name, why)
        for name, var in self._indices.items():
            span, extent = found[var], dict(zip(self._left, extents, strict=True)).get(var)
            if span.stop < span.start:
                raise self._misfit(name, f"no value of {name} keeps its subscripts in bounds")
            if var in set(self._left) and (
                span.start < 0 or (extent is not None and span.stop > extent)
            ):
                raise self._misfit(
                    name, f"{name} runs over {span.start}:{span.stop}, past the output"
                )
        if math.prod(max(x.stop - x.start, 1) for x in found.values()) > _MOST_STEPS:
            raise self._misfit(self._statement.target, "its ranges are too large")
        return {var: found[var] for var in self._indices.values()}

    def result(self) -> te.Tensor:
        name, operator = self._statement.target, self._statement.operator
        kind, is_fresh = operator.partition("=")[0], operator == "=" or operator.endswith("!")
        if self._old is None and not is_fresh:
            raise self._mistake(operator, f"{name} has no value yet: start it with {operator}!")
        spans = self._ranges(extents := self._extents())
        kept = {var: spans[var] for var in self._left}
        for index in (x for x, var in self._indices.items() if var not in kept and not kind):
            why = (
                f"{index} is only on the right, so it must be reduced: use +=!, *=!, min=! or max=!"
            )
            raise self._mistake(index, why)
        shape = [x.stop if n is None else n for n, x in zip(extents, kept.values(), strict=True)]
        if not 0 <= math.prod(shape) <= _MOST_ELEMENTS or min(shape, default=0) < 0:
            raise self._misfit(name, f"{name} can't have the shape {tuple(shape)}")
        if self._declared is not None:
            _bind_sizes(self._scope, [(self._declared, shape)])

        value = Formulas(self._scope, self._indices, self._lets, spans).value(self._statement.value)
        dtype = self._declared and self._declared.dtype
        dtype = str(self._old.dtype) if self._old is not None else dtype or value.natural_type
        if kind and dtype == "bool":
            if self._old is not None or (self._declared and self._declared.dtype):
                raise self._mistake(operator, f"{name} is bool, so it can't be reduced into")
            dtype = "int32"
        term = value.to(dtype)
        if summed := {var: span for var, span in spans.items() if var not in kept}:
            axes = {var: transform.reduce_axis(len(span)) for var, span in summed.items()}
            term = expr.substitute(term, {x: k.var + summed[x].start for x, k in axes.items()})
            term = _REDUCTIONS[kind][0](term, list(axes.values()))
        return self._placed(tabulated(term, kept, str(name)), list(kept.values()), shape, is_fresh)

    def _placed(
        self, part: te.Tensor, spans: Sequence[range], shape: Sequence[int], is_fresh: bool
    ) -> te.Tensor:
        """Place `part` at `spans` in the target, which elsewhere is as it was, or else zero."""
        if is_fresh and list(spans) == list(map(range, shape)):
            return part
        kind = self._statement.operator.partition("=")[0]

        def element(*at: Expr) -> Expr:
            old = tirx.const(0, str(part.dtype)) if self._old is None else self._old(*at)
            new = part(*(i - span.start for i, span in zip(at, spans, strict=True)))
            tests = [i >= x.start for i, x in zip(at, spans, strict=True) if x.start]
            tests += [i < x.stop for i, x, n in zip(at, spans, shape, strict=True) if x.stop < n]
            new = new if is_fresh else _REDUCTIONS[kind][1](old, new)
            return tirx.if_then_else(expr.conjunction(tests), new, old)

        return transform.compute(shape, element, str(self._statement.target))
