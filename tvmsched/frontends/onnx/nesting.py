"""A loop or a branch is imported as a nested graph, if its shapes are the same however it runs.

Any other is left to a continuation, which compiles its body for each set of shapes that it meets.
"""

from __future__ import annotations

import copy
import functools
import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import onnx
from tvm import relax, tirx

from topi_ext import sizes, transform
from tvmsched.errors import Error
from tvmsched.frontends.onnx import allowed, control, functions, support
from tvmsched.frontends.onnx.importer import Importer, Item
from tvmsched.frontends.onnx.node import Node, Prefix, constant
from tvmsched.graph.graph import Control, Graph, GraphBuilder, dtype_of, shape_of, tensor_type
from tvmsched.runtime.plan import Check

# Outside a loop, a larger branch is compiled only if it is taken, which costs one return to Python.
_MOST_BRANCH_NODES = 200
# A loop that may stop early gets room for all that it could stack, up to this many bytes.
_MOST_STACKED = 256 << 20
_TYPICAL_TRIPS, _ENDLESS = 100, (1 << 63) - 1


class _UnfitError(Error):
    """A loop or a branch can't be nested, or not until the tensors named in `args` are known."""


def _type_of(value: relax.Expr) -> relax.TensorType:
    return tensor_type(shape_of(value), dtype_of(value))


def _require_alike(first: Sequence[relax.Expr], second: Sequence[relax.Expr]) -> None:
    examples = [
        [(dtype_of(x), sizes.examples(shape_of(x))) for x in each] for each in (first, second)
    ]
    # Sizes that are equal only in this call are compared again, which makes a guard of that.
    if examples[0] != examples[1] or list(map(shape_of, first)) != list(map(shape_of, second)):
        raise _UnfitError


class NestingImporter(Importer):
    _is_nested = False

    def _take(self, item: Item) -> list[Item]:
        proto, reads = item.proto, support.mentions(item.proto)
        is_open = proto.op_type == "If" and self.elements([*proto.input, ""][0]) is None
        if not (is_open or proto.op_type == "Loop") or proto.domain or self.awaits(reads):
            return super()._take(item)
        try:
            for name in reads:  # or a body that may not run would compute it
                self.builder.made(self.value(name))
            results, checks = (self._branch if is_open else self._loop)(item, self.node(item))
        except Error as error:  # if a body is at fault, that shows when it first runs
            if not (isinstance(error, _UnfitError) and error.args):
                return super()._take(item)
            self.wanted.update(error.args)
            return self._defer(item, self.waiting)
        self.checks += checks
        self.fed_by |= dict.fromkeys(proto.output, self.sources(reads))
        named = [(name, x) for name, x in zip(proto.output, results, strict=True) if name]
        self.values |= {name: x for name, x in named if not isinstance(x, Prefix)}
        return [
            self._sliced(name, x, self.origin(item)) for name, x in named if isinstance(x, Prefix)
        ]

    def _scope(self) -> Self:
        """Return an importer for a body, which sees our tensors and keeps its own to itself."""
        inner = copy.copy(self)
        for name in ("values", "fed_by", "unchanging", "_elements"):
            setattr(inner, name, ChainMap({}, getattr(self, name)))
        inner.builder, inner._is_nested = GraphBuilder(), True
        inner.checks, inner.waiting, inner.loops, inner.wanted, inner._awaited = (
            [],
            [],
            [],
            set(),
            set(),
        )
        return inner

    def _body(
        self, item: Item, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
    ) -> list[relax.Expr]:
        self.convert(item._replace(proto=node) for node in nodes)
        if self.waiting or self.loops or not all(x.low <= x.high for _, x in self.checks):
            raise _UnfitError
        return [self.builder.made(self.value(name)) for name in outputs]

    def _graph(self, inputs: Sequence[relax.Var], outputs: Sequence[relax.Expr]) -> Graph:
        made = self.builder
        parts = made.bindings, outputs, (), made.origins, made.expressions
        return Graph(inputs, {}, *parts, controls=made.controls)

    def _scalar(self, item: Item, formula: Callable[..., Any], *operands: relax.Expr) -> relax.Expr:
        """Compute one number from the only elements of some tensors."""

        def define(*tensors: Any) -> Any:
            return transform.compute(
                (), lambda: formula(*(x(*[0] * x.ndim) for x in tensors)), "scalar"
            )

        with self.builder.converting(self.origin(item)):
            return self.builder.emit_te(define, *operands)

    def _passing(self, item: Item, check: Check) -> relax.Expr:
        return self._scalar(item, lambda: transform.size(check.low))

    def _branch(self, item: Item, node: Node) -> tuple[list[Any], list[tuple[relax.Expr, Check]]]:
        graphs = [node.get("then_branch"), node.get("else_branch")]
        if None in graphs or node.dtype() != "bool" or math.prod(node.shape()) != 1:
            raise _UnfitError
        count = sum(1 for graph in graphs for _ in support.all_nodes(graph))
        if count > _MOST_BRANCH_NODES and not self._is_nested:
            raise _UnfitError
        scopes, outputs = [self._scope(), self._scope()], []
        for inner, graph in zip(scopes, graphs, strict=True):
            nodes, given, made = control.inlined(graph, functions.scope_of(item.proto))
            if given or len(made) != len(item.proto.output):
                raise _UnfitError
            outputs.append(inner._body(item, nodes, made))
        _require_alike(*outputs)
        # The checks of the branch that doesn't run are given values that pass.
        checks = [(inner, *pair) for inner in scopes for pair in inner.checks]
        for inner, own in zip(scopes, outputs, strict=True):
            own += [
                x if home is inner else inner._passing(item, check) for home, x, check in checks
            ]
        bodies = [inner._graph((), own) for inner, own in zip(scopes, outputs, strict=True)]
        with self.builder.converting(self.origin(item)):
            results = self.builder.emit_control(
                Control(bodies), [node[0]], list(map(_type_of, outputs[0]))
            )
        count = len(item.proto.output)
        return results[:count], [
            (x, check) for x, (*_, check) in zip(results[count:], checks, strict=True)
        ]

    def _loop(self, item: Item, node: Node) -> tuple[list[Any], list[tuple[relax.Expr, Check]]]:
        graph, inner, starts = node.get("body"), self._scope(), node.every()[2:]
        trips, condition = node[0], node[1]
        if graph is None or any(x is None for x in starts) or not _has_scalars(trips, condition):
            raise _UnfitError
        # A random operator draws once in a call, so all the steps would get the same numbers.
        if any(x.op_type in allowed.RANDOM for x in support.all_nodes(graph)):
            raise _UnfitError
        nodes, given, made = control.inlined(graph, functions.scope_of(item.proto))
        if not len(given) - 2 == len(starts) <= len(made) - 1 == len(item.proto.output):
            raise _UnfitError
        step, flag = ((1,) * len(x.type.tensor_type.shape.dim) for x in graph.input[:2])
        counter = relax.Var("step", tensor_type(step, "int64"))
        inputs = [relax.Var("carried", _type_of(start)) for start in starts]
        inner.values |= zip(given, (counter, constant(np.ones(flag, bool)), *inputs), strict=True)
        inner.fed_by |= dict.fromkeys(given, self.sources(support.mentions(item.proto)))
        goes_on, *outputs = inner._body(item, nodes, made)
        nexts, slices = outputs[: len(starts)], outputs[len(starts) :]
        _require_alike(inputs, nexts)
        if not _has_scalars(None, goes_on):
            raise _UnfitError

        def carry(
            start: relax.Expr, update: Callable[[relax.Var], relax.Expr], own: Any = None
        ) -> int:
            inputs.append(relax.Var("carried", _type_of(start)) if own is None else own)
            starts.append(start)
            nexts.append(update(inputs[-1]))
            return len(inputs) - 1

        # Each check carries its first failure, which also ends a loop that tests a condition.
        failures = [
            carry(
                self._passing(item, check), functools.partial(inner._first_failure, item, check, x)
            )
            for x, check in inner.checks
        ]
        is_counted = _is_true(inner.elements(made[0])) and (
            condition is None or _is_true(node.elements[1])
        )
        flag_at = counter_at = None
        if not is_counted:
            pairs = zip(failures, inner.checks, strict=True)
            tests = [
                inner._scalar(item, functools.partial(_passes, x), nexts[at])
                for at, (_, x) in pairs
            ]
            start = (
                constant(np.array(True))
                if condition is None
                else self._scalar(item, tirx.all, condition)
            )
            flag_at = carry(start, lambda _: inner._scalar(item, tirx.all, goes_on, *tests))
        if slices or given[0] in {*made, *(name for x in nodes for name in support.mentions(x))}:
            counter_at = carry(
                constant(np.zeros(step, np.int64)),
                functools.partial(inner._following, item),
                counter,
            )

        count = (
            _ENDLESS if trips is None else None if (x := node.elements[0]) is None else x.ravel()[0]
        )
        count = int(count) if isinstance(count, np.generic) else count
        stacks = _stacks(slices, count, item.proto.input[0], is_counted=is_counted)
        expected = sizes.example(count) if is_counted and count is not None else _TYPICAL_TRIPS
        loop = Control(
            [inner._graph(inputs, [*nexts, *slices])],
            counter_at,
            flag_at,
            max(min(expected, 1 << 20), 1),
        )
        with self.builder.converting(self.origin(item)):
            operands = constant(np.array(_ENDLESS)) if trips is None else trips, *starts
            results = self.builder.emit_control(loop, operands, [*map(_type_of, starts), *stacks])
            stacked: list[Any] = results[len(starts) :]
            if slices and counter_at is not None and not is_counted:
                stacked = [Prefix(x, node.reshape(results[counter_at], [1])) for x in stacked]
        checks = [
            (results[at], check) for at, (_, check) in zip(failures, inner.checks, strict=True)
        ]
        return [*results[: len(given) - 2], *stacked], checks

    def _following(self, item: Item, step: relax.Var) -> relax.Expr:
        with self.builder.converting(self.origin(item)):
            return self.builder.emit_te(transform.elementwise, lambda x: x + 1, step)

    def _first_failure(
        self, item: Item, check: Check, new: relax.Expr, old: relax.Var
    ) -> relax.Expr:
        return self._scalar(item, lambda a, b: tirx.Select(_passes(check, a), b, a), old, new)


def _passes(check: Check, value: tirx.Expr) -> tirx.Expr:
    return tirx.all(value >= transform.size(check.low), value <= transform.size(check.high))


def _is_true(elements: np.ndarray | None) -> bool:
    return elements is not None and bool(elements.all())


def _has_scalars(trips: relax.Expr | None, condition: relax.Expr | None) -> bool:
    pairs = ((x, due) for x, due in ((trips, "int64"), (condition, "bool")) if x is not None)
    return all(dtype_of(x) == due and math.prod(shape_of(x)) == 1 for x, due in pairs)


def _stacks(
    slices: Sequence[relax.Expr], count: Any, trips: str, *, is_counted: bool
) -> list[relax.TensorType]:
    """Return the types of the tensors that hold `count` of each slice."""
    if not slices:
        return []
    if count is None:
        raise _UnfitError(trips)
    size = sum(math.prod(shape_of(x)) * np.dtype(dtype_of(x)).itemsize for x in slices)
    if count < 1 or size < 1 or count * size > (1 << 40 if is_counted else _MOST_STACKED):
        raise _UnfitError
    return [tensor_type((count, *shape_of(x)), dtype_of(x)) for x in slices]
