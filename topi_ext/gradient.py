"""This module takes reverse-mode gradients of tensor expressions.

A read adds to the gradient of its tensor at the place that it reads. Where the subscripts can be
solved for the loops' variables, that is a sum like any other, and is scheduled as one. Otherwise,
as for an indexed read, it is a scatter.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import sym, te, tirx
from tvm.tirx import Expr, Var

from topi_ext import derivatives, expr, nn, serial, sizes, tensors, transform
from topi_ext.transform import shape_of

Domain = Mapping[Var, int]


def gradients(
    outputs: Sequence[te.Tensor], heads: Sequence[te.Tensor], inputs: Sequence[te.Tensor]
) -> list[te.Tensor]:
    """Return the gradient of the sum of `outputs` times `heads`, by each of `inputs`."""
    order, varying = tensors.producers_first(outputs), set(map(tensors.key, inputs))
    for tensor in order:
        if "float" in str(tensor.dtype) and varying & set(
            map(tensors.key, tensors.inputs_of(tensor.op))
        ):
            varying.add(tensors.key(tensor))
    parts: defaultdict[tensors.Key, list[te.Tensor]] = defaultdict(list)
    for output, head in zip(outputs, heads, strict=True):
        parts[tensors.key(output)].append(head)

    def total(tensor: te.Tensor) -> te.Tensor:
        own = parts[tensors.key(tensor)]
        if len(own) == 1:
            return own[0]
        zero = [tirx.const(0, str(tensor.dtype))]
        return transform.compute(
            shape_of(tensor),
            lambda *at: functools.reduce(tirx.Add, [x(*at) for x in own] or zero),
            "gradient",
        )

    for tensor in reversed(order):
        name = tensors.key(tensor)
        if name not in varying or not parts[name] or isinstance(tensor.op, te.PlaceholderOp):
            continue
        if not isinstance(tensor.op, te.ComputeOp):
            raise ValueError(f"{tensor.op.name} is written as loops, so it has no gradient")
        domain, formula, head, conditions = _opened(tensor, total(tensor))
        reads = derivatives.backward(
            formula, head, lambda x: tensors.key(x.args[0]) in varying, conditions
        )
        for read, value, when in reads if all(domain.values()) else ():
            source, *at = read.args
            term = _Term(domain, [x.astype(expr.INDEX) for x in at], expr.under(when, value))
            parts[tensors.key(source)].append(_accumulated(term, shape_of(source)))
    return list(map(total, inputs))


def _summed(value: Expr, kept: Domain, summed: Domain, reduce: Any = te.sum) -> te.Tensor:
    def element(*at: Expr) -> Expr:
        axes = {var: transform.reduce_axis(extent) for var, extent in summed.items()}
        where = dict(zip(kept, at, strict=True)) | {var: k.var for var, k in axes.items()}
        term = expr.substitute(value, where)
        return reduce(term, list(axes.values())) if axes else term

    return transform.compute(list(kept.values()), element, "gradient")


def _opened(tensor: te.Tensor, head: te.Tensor) -> tuple[Domain, Expr, Expr, list[Expr]]:
    """Return a tensor's loops, their formula, that formula's gradient, and when it counts."""
    op, body = tensor.op, tensors.body_of(tensor)
    every = (*op.axis, *op.reduce_axis)
    domain = {expr.index_var("i"): extent for extent in tensors.extents(every)}
    names = {
        x.var: (var + x.dom.min).astype(expr.dtype_of(x.var))
        for x, var in zip(every, domain, strict=True)
    }
    at = list(domain)[: tensor.ndim]

    def renamed(root: Expr) -> Expr:
        return expr.rewrite(root, lambda x: names.get(x) if type(x) is Var else None)

    if not tensors.is_reduction(tensor):
        return domain, renamed(body), head(*at), []
    formula, kind = renamed(body.source[0]), type(body.combiner.result[0])
    conditions = [] if expr.constant(body.condition) == 1 else [renamed(body.condition)]
    if len(body.source) > 1 or kind not in (tirx.Add, tirx.Mul, tirx.Max, tirx.Min):
        raise ValueError(f"the reduction of {op.name} has no gradient")
    if kind is tirx.Add:
        return domain, formula, head(*at), conditions
    kept = {var: domain[var] for var in at}
    summed = {var: extent for var, extent in domain.items() if var not in kept}
    zero, one = (tirx.const(x, str(tensor.dtype)) for x in (0, 1))
    is_special = tirx.EQ(formula, zero if kind is tirx.Mul else tensor(*at))
    count = _summed(expr.under([*conditions, is_special], one), kept, summed)(*at)
    if kind is not tirx.Mul:  # ties share it
        return domain, formula, tirx.Div(head(*at), count), [*conditions, is_special]
    # The product of the others, without dividing by a zero.
    factor = tirx.if_then_else(expr.conjunction([*conditions, tirx.Not(is_special)]), formula, one)
    rest = tirx.Div(_summed(factor, kept, summed, nn.product)(*at), factor)
    counts = tirx.EQ(count, tirx.Select(is_special, one, zero))
    return domain, formula, tirx.Mul(head(*at), rest), [*conditions, counts]


@dataclass(frozen=True, eq=False)
class _Term:
    """A term adds `value` at the indices `at`, for each point of `domain`."""

    domain: Domain
    at: Sequence[Expr]
    value: Expr

    def changed(self, old: Var, new: Expr, more: Domain | None = None) -> _Term:
        domain = {var: n for var, n in self.domain.items() if not var.same_as(old)} | dict(
            more or {}
        )
        at = [expr.substitute(x, {old: new}) for x in self.at]
        return _Term(domain, at, expr.substitute(self.value, {old: new}))


def _analyzer(domain: Domain) -> sym.Analyzer:
    return expr.analyzer({var: (0, extent) for var, extent in domain.items()})


def _linear(term: _Term) -> _Term:
    """Split each variable that a subscript divides, as a grouped convolution does its channels."""
    analyzer = _analyzer(term.domain)
    term = replace(term, at=[analyzer.simplify(x) if expr.is_positional(x) else x for x in term.at])
    for node in expr.walk(*term.at):
        if isinstance(node, tirx.FloorDiv | tirx.FloorMod) and type(var := node.a) is Var:
            by, extent = expr.constant(node.b) or 0, term.domain.get(var, 0)
            if 1 < by < extent and extent % by == 0:
                high, low = expr.index_var("high"), expr.index_var("low")
                return _linear(term.changed(var, high * by + low, {high: extent // by, low: by}))
    return term


def _accumulated(term: _Term, shape: Sequence[int]) -> te.Tensor:
    whole = term = _linear(term)
    kept, tests = {expr.index_var("a"): extent for extent in shape}, list[Expr]()
    spread: dict[Var, tuple[Expr, int, int]] = {}
    for axis, place in enumerate(kept):
        form = expr.linear(term.at[axis])
        used = expr.variables(*form.others)
        if not used.isdisjoint((*term.domain, *spread)) or not all(
            map(expr.is_positional, form.others)
        ):
            return _scattered(whole, shape)
        if not spread.keys().isdisjoint(form.strides):
            return _scattered(whole, shape)
        steps = {var: step for var, step in form.strides.items() if var in term.domain and step}
        rest = place - expr.substitute(term.at[axis], dict.fromkeys(steps, 0))
        # While the longest step passes all that the others can add, it is a digit of the place.
        while len(steps) > 1 and min(steps.values()) > 0:
            var = max(steps, key=steps.__getitem__)
            if (
                sum(steps[x] * (term.domain[x] - 1) for x in steps if not x.same_as(var))
                >= steps[var]
            ):
                break
            step = steps.pop(var)
            tests += [rest >= 0, rest < step * term.domain[var]]
            term, rest = term.changed(var, rest // step), rest % step
        if not steps:
            tests.append(tirx.EQ(rest, expr.index(0)))
            continue
        var = max(steps, key=lambda x: term.domain[x])
        step, extent = steps.pop(var), term.domain[var]
        rest = (rest - sum(x * each for x, each in steps.items())) * (1 if step > 0 else -1)
        if steps or abs(step) > 1:
            spread[var] = rest, abs(step), extent
            term = replace(
                term, domain={x: n for x, n in term.domain.items() if not x.same_as(var)}
            )
        else:
            tests += [rest >= 0, rest < extent]
            term = term.changed(var, rest)
    roots = [*tests, *(x for x, _, _ in spread.values())]
    if not expr.variables(*roots) <= {*kept, *term.domain, *sizes.variables(*roots)}:
        return _scattered(whole, shape)
    analyzer = _analyzer({**kept, **term.domain})
    tests = [x for x in map(analyzer.simplify, tests) if expr.constant(x) != 1]
    value = _spread(term.value, spread, {**kept, **term.domain}, bool(tests))
    return _summed(expr.under([expr.conjunction(tests)] if tests else [], value), kept, term.domain)


def _spread(
    value: Expr, spread: Mapping[Var, tuple[Expr, int, int]], domain: Domain, is_guarded: bool
) -> Expr:
    """Return `value` with each variable as an index over a step, and zero between its values.

    If that concerns one factor of a product, the factor becomes a tensor with the zeros in it. So
    the gradient of a convolution is a convolution.
    """

    def at(root: Expr, places: Mapping[Var, Expr]) -> Expr:
        tests = []
        for var, place in places.items():
            _, step, extent = spread[var]
            tests += [place >= 0, place < step * extent, tirx.EQ(place % step, expr.index(0))]
        root = expr.substitute(root, {var: x // spread[var][1] for var, x in places.items()})
        return expr.under([expr.conjunction(tests)] if tests else [], root)

    places = {var: place for var, (place, _, _) in spread.items()}
    is_product = type(value) is tirx.Mul and tensors.is_read(value.a) and not is_guarded
    if not (places and is_product and expr.variables(value.b).isdisjoint(places)):
        return at(value, places)
    bounds = {var: _analyzer(domain).const_int_bound(x) for var, x in places.items()}
    source, *indices = value.a.args
    new = [expr.index_var("u") for _ in indices]
    axes, inner, outer = dict(zip(new, shape_of(source), strict=True)), {}, list(indices)
    for i, index in enumerate(indices):
        if type(index) is Var and index in places and index not in inner:
            low, high = bounds[index].min_value, bounds[index].max_value
            axes[new[i]], inner[index], outer[i] = high - low + 1, new[i] + low, places[index] - low
        elif not expr.variables(index).isdisjoint(places):
            return at(value, places)
    if len(inner) < len(places):
        return at(value, places)
    own = (x if x in inner else u for x, u in zip(indices, new, strict=True))
    return tirx.Mul(_summed(at(source(*own), inner), axes, {})(*outer), value.b)


def _scattered(term: _Term, shape: Sequence[int]) -> te.Tensor:
    used, size = expr.variables(*term.at), math.prod(shape)
    kept = {var: extent for var, extent in term.domain.items() if var in used}
    summed = {var: extent for var, extent in term.domain.items() if var not in used}
    place, count = (
        transform.clamp(transform.flat_index(term.at, shape), size),
        math.prod(kept.values()),
    )
    rows = transform.reshape(_summed(place, kept, {}), [count])
    updates = transform.reshape(_summed(term.value, kept, summed), [count, 1])
    zeros = transform.compute([size, 1], lambda *_: tirx.const(0, str(updates.dtype)), "zeros")
    return transform.reshape(serial.scatter(zeros, rows, updates, tirx.Add), shape)
