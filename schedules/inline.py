"""This module expands one stored tensor into a scalar formula over flat buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm import te, tirx
from tvm.tirx import Expr, Var

from schedules.nest import Axis, Reduction, analyzer_over, is_plain_addition
from schedules.translate import Translator, Values, exact_identity
from topi_ext import expr, nn, sizes, tensors
from topi_ext.transform import shape_of


@dataclass(frozen=True, eq=False)
class Memory:
    """A tensor lives in `buffer`. `order` lists its axes from the slowest to the fastest."""

    buffer: Var
    shape: tuple[sizes.Extent, ...]
    order: tuple[int, ...]
    strides: tuple[Expr, ...] = ()
    """If `binds` gave strides, they place the elements instead of `order`."""

    def offset(self, indices: Sequence[Expr]) -> Expr:
        if self.strides:
            return sum((i * x for i, x in zip(indices, self.strides, strict=True)), expr.index(0))
        return expr.ravel([indices[i] for i in self.order], [self.shape[i] for i in self.order])

    def load(self, *indices: expr.Index) -> Expr:
        return expr.load(self.buffer, self.offset(indices))

    @property
    def is_row_major(self) -> bool:
        order = [i for i in self.order if not sizes.same(self.shape[i], 1)]
        return not self.strides and order == sorted(order)


class Inliner(Translator):
    """An inliner builds the formula of `root`. It loads tensors in `memory` and inlines others."""

    def __init__(
        self, root: te.Tensor, memory: Mapping[tensors.Key, Memory], mentions: Counter[tensors.Key]
    ) -> None:
        self._memory = memory
        self._mentions = mentions
        self.axes = [Axis.new(f"i{i}", n) for i, n in enumerate(shape_of(root))]
        super().__init__(analyzer_over(self.axes))
        self.reduction: Reduction | None = None
        self.reduced: te.Tensor | None = None
        self.reduced_at: list[Expr] = []
        self._total: Expr | None = None
        indices = [expr.index(0) if axis.is_single else axis.var for axis in self.axes]
        self.value = self.scoped(lambda: self._expand(root, indices))

    def _read(self, tensor: te.Tensor, indices: list[Expr]) -> Expr:
        key = tensors.key(tensor)
        if tensors.is_empty(tensor):
            return tirx.const(0, str(tensor.dtype.dtype))  # under a guard that never holds
        if key in self._memory:
            memory = self._memory[key]
            return expr.load(memory.buffer, self.tidy(memory.offset(indices)))
        if self._mentions[key] == 1:
            return self._expand(tensor, list(map(self.tidy, indices)))
        return self._shared(tensor, indices)

    def _expand(self, tensor: te.Tensor, indices: list[Expr]) -> Expr:
        values = {axis.var: each for axis, each in zip(tensor.op.axis, indices, strict=True)}
        if not tensors.is_reduction(tensor):
            return self.translate(tensors.body_of(tensor), values)
        # Storage is planned so that a formula reads one element of one reduction, however often.
        if self._total is None:
            self._total, self.reduced_at = self._reduce(tensor, values), indices
        return self._total

    def _reduce(self, tensor: te.Tensor, values: Values) -> Expr:
        node = tensors.body_of(tensor)
        combiner = node.combiner
        identities = [exact_identity(each) for each in combiner.identity_element]
        if any(sizes.same(extent, 0) for extent in tensors.extents(node.axis)):
            return identities[node.value_index]
        axes, limits = self._open(node.axis, values := dict(values))

        # Sums of half floats lose too much if they accumulate in half floats.
        widen = expr.dtype_of(node).endswith("float16") and is_plain_addition(combiner.result[0])
        if widen:
            identities = [identities[0].astype("float32")]

        def term(source: Expr) -> Expr:
            value = self.scoped(lambda: self.translate(source, values))
            return tirx.Cast("float32", value) if widen else value

        def guarded(source: Expr, identity: Expr) -> Expr:
            # Factors share nothing, so that a contraction stays recognisable as one.
            is_product = type(source) is tirx.Mul
            value = tirx.Mul(term(source.a), term(source.b)) if is_product else term(source)
            condition = self.scoped(lambda: self.translate(node.condition, values))
            return tirx.if_then_else(condition, value, identity)

        # What the epilogue shares is bound after the reduction, so the sources can't see it.
        outer, self._scopes = self._scopes, []
        sources = tuple(map(guarded, node.source, identities))
        self._scopes = outer

        results = tuple(Var("total", each.ty) for each in identities)
        operands = tuple(Var("term", each.ty) for each in identities)
        names = dict(zip((*combiner.lhs, *combiner.rhs), (*results, *operands), strict=True))
        updates = tuple(expr.substitute(update, names) for update in combiner.result)
        parts = axes, sources, tuple(identities), results, operands, updates
        self.reduction = Reduction(*parts, is_ordered=tensor.op.tag == nn.IN_ORDER, limits=limits)
        self.reduced = tensor
        return results[node.value_index].astype(expr.dtype_of(node))

    def _open(
        self, domains: Sequence[tirx.IterVar], values: dict[Var, Expr]
    ) -> tuple[tuple[Axis, ...], tuple[Expr, ...]]:
        """Return a reduction's axes and its limits, and add its positions to `values`."""
        axes, limits = [], []
        for domain, extent in zip(domains, tensors.extents(domains), strict=True):
            values[domain.var] = self.index(domain.dom.min, values)
            if not sizes.same(extent, 1):
                axes.append(axis := Axis.new("k", extent))
                self._analyzer.assume(axis.var, extent)
                values[domain.var] += axis.var
                if sizes.from_tir(domain.dom.extent) is None:
                    limits.append(tirx.LT(axis.var, self.index(domain.dom.extent, values)))
        return tuple(axes), tuple(limits)
