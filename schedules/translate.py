"""This module turns the body of a tensor expression into a scalar formula over flat buffers."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Mapping, Sequence

import tvm_ffi
from tvm import ir, te, tirx
from tvm.tirx import Expr, Var

from schedules.indices import Analyzer
from topi_ext import expr, sizes, tensors

Values = Mapping[Var, Expr]


class Translator(abc.ABC):
    """A translator gives int64 indices. A subclass says what reading a tensor means."""

    def __init__(self, analyzer: Analyzer) -> None:
        self._analyzer = analyzer
        self._scopes: list[list[tuple[tensors.Key, list[Expr], Var, Expr]]] = []

    @abc.abstractmethod
    def _read(self, tensor: te.Tensor, indices: list[Expr]) -> Expr:
        """Return a load of a tensor's element, or the element's formula."""

    @abc.abstractmethod
    def _expand(self, tensor: te.Tensor, indices: list[Expr]) -> Expr:
        """Return the formula of a tensor's element."""

    def _shared(self, tensor: te.Tensor, indices: list[Expr]) -> Expr:
        """Expand an element once, however often the current scope reads it."""
        key = tensors.key(tensor)
        indices = [self.tidy(each) for each in indices]
        for scope in self._scopes:
            for known, where, name, _ in scope:
                if known == key and tvm_ffi.structural_equal(where, indices):
                    return name
        value = self._expand(tensor, indices)
        if type(value) is ir.TensorLoad or not expr.children(value):
            return value
        name = Var("t", value.ty)
        self._scopes[-1].append((key, indices, name, value))
        return name

    def scoped(self, build: Callable[[], Expr]) -> Expr:
        """Return what `build` makes with its shared values bound, so none escapes its guard."""
        self._scopes.append([])
        result = build()
        for _, _, name, value in reversed(self._scopes.pop()):
            result = tirx.Let(name, value, result)
        return result

    def tidy(self, position: Expr) -> Expr:
        return self._analyzer.simplify(position, 3) if expr.is_positional(position) else position

    def index(self, node: Expr, values: Values) -> Expr:
        """Translate an integer expression, widened to the index type throughout."""
        if type(node) is tirx.IntImm:
            return expr.index(node.value)
        if type(node) is Var:
            return _value(node, values).astype(expr.INDEX)
        if _counts_positions(node):
            parts = [self.index(child, values) for child in expr.children(node)]
            return parts[0] if type(node) is tirx.Cast else expr.rebuild(node, parts)
        return self.translate(node, values).astype(expr.INDEX)

    def translate(self, node: Expr, values: Values) -> Expr:
        if type(node) is Var:
            return _value(node, values).astype(expr.dtype_of(node))
        if tensors.is_read(node):
            tensor, *indices = node.args
            return self._read(tensor, [self.index(each, values) for each in indices])
        if expr.is_call(node, "prim.likely"):
            return self.translate(node.args[0], values)
        if parts := expr.branches(node):
            return self._choose(parts, values)
        if isinstance(node, expr.COMPARISONS) and all(map(_counts_positions, (node.a, node.b))):
            return expr.rebuild(node, [self.index(node.a, values), self.index(node.b, values)])
        if type(node) is tirx.Let:
            name, value = Var("t", node.var.ty), self.translate(node.value, values)
            inner = {**values, node.var: name}
            return tirx.Let(name, value, self.scoped(lambda: self.translate(node.body, inner)))
        return expr.rebuild(node, [self.translate(child, values) for child in expr.children(node)])

    def _choose(self, parts: Sequence[Expr], values: Values) -> Expr:
        def branch(node: Expr) -> Expr:
            return self.scoped(lambda: self.translate(node, values))

        condition, first, second = parts
        condition = self.tidy(self.translate(condition, values))
        if type(condition) is tirx.IntImm:
            return self.translate(first if condition.value else second, values)
        both = branch(first), branch(second)
        # A Select vectorises, but evaluates both sides.
        choose = tirx.Select if all(map(self._is_harmless, expr.walk(*both))) else tirx.if_then_else
        return choose(condition, *both)

    def _is_harmless(self, node: Expr) -> bool:
        if type(node) is ir.TensorLoad:
            return self._analyzer.is_within(node.indices[0], node.source.shape[0])
        if isinstance(node, expr.DIVISIONS) and not expr.is_float(node):
            return type(node.b) is tirx.IntImm
        return True


def _value(var: Var, values: Values) -> Expr:
    """Return what a variable stands for. A `te.var` that is a size becomes an index."""
    if var in values:
        return values[var]
    return var if (size := sizes.from_tir(var)) is None else expr.index(size)


def _counts_positions(node: Expr) -> bool:
    """Return whether `node` is integer arithmetic on indices, which widening doesn't change."""
    return all(
        isinstance(each, (*expr.ARITHMETIC, tirx.Cast, tirx.IntImm, Var))
        and expr.dtype_of(each) in ("int32", "int64")
        for each in expr.walk(node)
    )


def exact_identity(identity: Expr) -> Expr:
    """Return an infinity for TVM's finite start of a maximum or minimum, which would hide one."""
    dtype = expr.dtype_of(identity)
    if type(identity) is tirx.FloatImm and abs(identity.value) == tirx.max_value(dtype).value:
        return tirx.FloatImm(dtype, math.copysign(math.inf, identity.value))
    return identity
