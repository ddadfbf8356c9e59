"""This module pairs inputs with the outputs that replace them, and makes appending cheap.

State that a Concat appends to is stored with that axis first, and the model reads it through a
transpose. Its old value is then a prefix of its new one, so a step writes only what is new.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from tvm import relax, topi

from topi_ext import transform
from tvmsched.errors import InputError
from tvmsched.frontends.onnx import declared, functions, support
from tvmsched.frontends.onnx.importer import Item
from tvmsched.frontends.onnx.nesting import NestingImporter
from tvmsched.graph.graph import StateUpdate, shape_of
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Origin
from tvmsched.runtime.plan.signature import Input, State, check_state, unknown_name

# These operators append to some of their inputs, along an axis.
_CACHES = {"Attention": (slice(4, 6), 2), "com.microsoft.MultiHeadAttention": (slice(6, 8), 2)}


def paired(source: Source, given: Any) -> tuple[State, ...]:
    """Check `state=`, in which each `*` of an output stands for what it matched in the input."""
    if not isinstance(given, Mapping | None) or not all(
        isinstance(x, str) for pair in (given or {}).items() for x in pair
    ):
        raise InputError('state= maps inputs to outputs, such as {"past.*": "present.*"}')
    specs, pairs = {spec.name: spec for spec in source.inputs}, dict[str, str]()
    for pattern, output in (given or {}).items():
        parts = [[x] if pattern in specs else x.split("*") for x in (pattern, output)]
        if len(parts[0]) != len(parts[1]):
            raise InputError(f"state= needs as many * in {output!r} as in {pattern!r}")
        fits = re.compile("(.*)".join(map(re.escape, parts[0])), re.DOTALL).fullmatch
        if not (matches := list(filter(None, map(fits, specs)))):
            raise InputError(f"state=: {unknown_name(pattern, list(specs))}")
        for match in matches:
            pairs[match[0]] = "".join(map(str.__add__, parts[1], (*match.groups(), "")))
    if not pairs:
        return ()
    outputs = {spec.name: spec for spec in declared.outputs(source)}
    uses = Counter([*source.outputs, *specs, *pairs.values()])
    nodes, found = list(support.all_nodes(onnx.ModelProto.FromString(source.program).graph)), []
    shared = {x for spec in source.inputs if spec.name not in pairs for x in spec.shape or () if x}
    for name, output in pairs.items():
        if output not in outputs:
            raise InputError(
                f"state= for {name!r}: {unknown_name(output, source.outputs, 'output')}"
            )
        if uses[name] + uses[output] > 3:
            raise InputError(
                f"state= pairs {name!r} with {output!r}, but one is listed twice among the "
                "inputs, the outputs and the pairs"
            )
        check_state(specs[name], outputs[output])
        axis = _appended_axis(specs[name], nodes)
        empty = _growing_axis(specs[name], outputs[output], shared) if axis is None else axis
        found.append(State(name, output, empty, axis is not None))
    return tuple(found)


def _appended_axis(spec: Input, nodes: Sequence[onnx.NodeProto]) -> int | None:
    """Return the symbolic axis along which the model concatenates something to an input."""
    aliases, shape = {spec.name}, spec.shape or ()
    for node in (node for node in nodes if not aliases.isdisjoint(node.input)):
        if node.op_type in ("Identity", "Cast"):
            aliases.update(node.output)
        axis = next(
            (x.i for x in node.attribute if x.name == "axis" and node.op_type == "Concat"), None
        )
        inputs, cache_axis = _CACHES.get(support.operator_of(node), (slice(0), None))
        axis = axis if aliases.isdisjoint(node.input[inputs]) else cache_axis
        if (
            axis is not None
            and -len(shape) <= axis < len(shape)
            and not isinstance(shape[axis], int)
        ):
            return axis % len(shape)
    return None


def _growing_axis(before: Input, after: Input, shared: set[Any]) -> int | None:
    """Guess from the declared shapes which axis grows. A first symbolic axis is usually a batch."""
    symbolic = [(i, size) for i, size in enumerate(before.shape or ()) if not isinstance(size, int)]
    for axis, size in reversed([pair for pair in symbolic if pair[1] not in shared]):
        later = after.shape[axis] if after.shape else None
        if (size and later and size != later) or (axis > symbolic[0][0] and not (size and later)):
            return axis
    return None


class _Rows(NamedTuple):
    """A tensor is this state with these rows after it. `stored` has all, in stored order."""

    state: State
    stored: relax.Expr
    rows: Sequence[relax.Expr] = ()


def with_transposes(
    graph: onnx.GraphProto, states: Sequence[State], inputs: Sequence[Input], opset: int
) -> list[Item]:
    """Return the graph's nodes, between transposes from and to the stored order of state."""
    ranks = {spec.name: len(spec.shape or ()) for spec in inputs}
    orders = {
        x: state.order(ranks[state.input]) for state in states if state.appends for x in state[:2]
    }
    functions.rename(
        inner := onnx.GraphProto(node=graph.node), lambda x: f"(viewed){x}" if x in orders else x
    )
    items = [Item(node, opset) for node in inner.node]

    def transposed(source: str, target: str, order: Sequence[int], view: str) -> list[Item]:
        """It counts as the first node that uses the view, so that it follows that node's pin."""
        users = (x for x in inner.node if view in (*x.output, *support.mentions(x)))
        return [
            Item(
                onnx.helper.make_node("Transpose", [source], [target], x.name, perm=order),
                opset,
                Origin(x.name, x.op_type),
            )
            for x in list(users)[:1]
        ]

    for state in (state for state in states if state.appends):
        before, after, order = (
            f"(viewed){state.input}",
            f"(viewed){state.output}",
            orders[state.input],
        )
        items[:0] = transposed(state.input, before, np.argsort(order).tolist(), before)
        items += transposed(after, state.output, order, after)
    return items


class StateImporter(NestingImporter):
    """This follows each state through the concatenations that append to it."""

    def __init__(self, spelled: Sequence[Origin], states: Sequence[State]) -> None:
        super().__init__(spelled)
        self._states, self._followed = states, dict[str, _Rows]()

    def updates(
        self, names: Sequence[str], outputs: Sequence[relax.Expr]
    ) -> dict[str, StateUpdate]:
        """Return the state among a graph's outputs."""
        found = {}
        for state in (state for state in self._states if state.output in names):
            own, followed = outputs[names.index(state.output)], self._followed.get(state.output)
            is_alone = sum(own.same_as(each) for each in outputs) == 1
            is_appended = (
                followed and followed.state is state and followed.stored.same_as(own) and is_alone
            )
            found[state.output] = StateUpdate(
                state.input, followed.rows if followed and is_appended else None
            )
            cache, rows, start = self.builder.updates.get(own, (None, None, None))
            if is_alone and cache is not None and cache.same_as(self.values[state.input]):
                found[state.output] = StateUpdate(state.input, [rows], start)
        return found

    def _convert(self, item: Item, reads: Sequence[str]) -> list[Item]:
        more, proto = super()._convert(item, reads), item.proto
        made = (
            self.values.get(name := proto.output[0])
            if self._states and not self._is_nested
            else None
        )
        if not isinstance(made, relax.Var):
            return more
        filled = (
            [x for x in reads if 0 not in shape_of(self.value(x))]
            if proto.op_type == "Concat"
            else reads
        )
        followed = self._followed.get(filled[0]) if filled else None
        if state := next((x for x in self._states if name == f"(viewed){x.input}"), None):
            self._followed[name], self.views[name] = _Rows(state, self.value(state.input)), item
        elif followed and made.same_as(self.values[filled[0]]):
            self._followed[name] = followed
        elif followed and name == followed.state.output:
            self._followed[name], self.values[name] = followed, followed.stored
        elif (
            followed
            and proto.op_type == "Concat"
            and self.node(item).get("axis", 1) % made.ty.ndim == followed.state.axis
        ):
            self._append(item, followed, filled[1:])
        return more

    def _append(self, item: Item, followed: _Rows, parts: Sequence[str]) -> None:
        state, values = followed.state, [self.builder.made(self.value(name)) for name in parts]
        order, emit, before = (
            state.order(values[0].ty.ndim),
            self.builder.emit_te,
            self.value(state.input),
        )
        with self.builder.converting(self.origin(item)):
            rows = [*followed.rows, *(emit(topi.transpose, value, order) for value in values)]
            stored = emit(transform.concatenate, [before, *rows], 0)
            self.values[item.proto.output[0]] = emit(
                topi.transpose, stored, np.argsort(order).tolist()
            )
        self._followed[item.proto.output[0]] = _Rows(state, stored, rows)
