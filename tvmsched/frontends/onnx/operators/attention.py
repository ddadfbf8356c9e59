"""This module converts `Attend`, our own operator, which every form of attention is written as."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr

from topi_ext import expr, nn, sizes, transform
from topi_ext.sizes import Extent
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.graph.graph import shape_of

_MASK, _OFFSET, _LENGTHS = 3, 4, 5


@converts("Attend")
def _attend(node: Node) -> list[relax.Expr]:
    """Return softmax(Q Kᵀ scale + bias) V, and then the scores: scaled, capped, biased, weighted.

    Q, K and V are [batch, heads, tokens, width], and neighbouring heads of Q may share one of K and
    V. The optional inputs are a mask, the first query's position among the keys, and the number of
    keys that count. A query sees `left` keys before its position and `right` after, or with -1 all.
    One that sees nothing gives zeros.
    """
    node.require(all(len(node.shape(i)) == 4 for i in range(3)), "Q, K and V must have rank 4")
    (batch, heads, _, width), (_, groups, length, _) = node.shape(0), node.shape(1)
    fits = (
        node.shape(1) == (batch, groups, length, width) and node.shape(2)[:3] == node.shape(1)[:3]
    )
    given = ", ".join(str(node.shape(i)) for i in range(3))
    node.require(fits and groups > 0 and heads % groups == 0, f"Q, K and V don't match: {given}")
    is_double = (
        node.dtype() == "float64" or node.get("softmax_precision") == onnx.TensorProto.DOUBLE
    )
    dtype = "float64" if is_double else "float32"
    q, k, v = (node.cast(node[i], dtype) for i in range(3))
    k, v = (x if heads == groups else _repeated(node, x, int(heads // groups)) for x in (k, v))

    products = node.te(nn.matmul, q, op.permute_dims(k, [0, 1, 3, 2]))
    scale = 1 / math.sqrt(int(width) or 1) if node.get("scale") is None else node.get("scale")
    biased = capped = scaled = node.emit(op.multiply(products, node.scalar(scale, dtype)))
    if (softcap := node.get("softcap", 0)) > 0:
        limit = node.scalar(softcap, dtype)
        biased = capped = node.emit(op.multiply(op.tanh(op.divide(scaled, limit)), limit))
    bias = _Bias(node, dtype)
    if bias.exists:
        element = bias.formula(lambda x, term, *at: tirx.Add(x(*at), term(*at)))
        biased = node.formula(shape_of(capped), element, capped, *bias.operands)
    weights = node.te(nn.softmax, biased, 3)
    result = node.te(nn.matmul, weights, v)
    if bias.may_hide_all:
        blind, zero = bias.blind_rows(), node.scalar(0, dtype)
        result, weights = (op.where(*node.aligned(blind, zero, x)) for x in (result, weights))
    return [node.cast(x, node.dtype()) for x in (result, scaled, capped, biased, weights)]


def _repeated(node: Node, x: relax.Expr, count: int) -> relax.Expr:
    batch, heads, *rest = shape_of(x)
    shape = (batch, heads * count, *rest)
    return node.formula(shape, lambda of, b, h, *at: of(b, h // count, *at), x)


class _Bias:
    """This is what a score gains from the mask, and minus infinity if its key is not seen.

    It stays a formula of the position, so that no kernel needs memory for a causal mask.
    """

    def __init__(self, node: Node, dtype: str) -> None:
        self._node, self._dtype = node, dtype
        self._left, self._right = node.get("left", -1), node.get("right", -1)
        self._scores = (*node.shape(0)[:3], node.shape(1)[2])
        self._offset: Extent | None = 0 if node[_OFFSET] is None else None
        if node[_OFFSET] is not None and (x := node.elements[_OFFSET]) is not None and x.size == 1:
            self._offset = x.item()
        has_window = max(self._left, self._right) >= 0
        wanted = (_MASK, *[_OFFSET] * (has_window and self._offset is None), _LENGTHS)
        self._given = {i: self._shaped(i) for i in wanted if node[i] is not None}
        self.operands, self.exists = list(self._given.values()), has_window or bool(self._given)
        self.may_hide_all = (
            bool(self._given)
            or self._left >= 0
            or (has_window and not sizes.at_least(self._offset, 0))
        )

    def _shaped(self, position: int) -> relax.Expr:
        """Return an operand with an axis for each of the scores'. A mask may have fewer keys."""
        node, shape = self._node, self._node.shape(position)
        own = (
            (*[1] * (4 - len(shape)), *shape) if position == _MASK else (math.prod(shape), 1, 1, 1)
        )
        pairs = list(zip(own, self._scores, strict=False))
        fits = len(own) == 4 and all(a == b or a == 1 for a, b in pairs[:3])
        fits = fits and (position != _MASK or own[3] <= self._scores[3])
        node.require(fits, f"its input of shape {shape} doesn't fit scores of {self._scores}")
        is_float = "float" in node.dtype(position)
        return node.reshape(
            node.cast(node[position], self._dtype) if is_float else node[position], own
        )

    def _term(self, tensors: dict[int, te.Tensor], *at: Expr) -> Expr:
        def read(position: int) -> Expr:
            pairs = zip(transform.shape_of(tensors[position]), at, strict=True)
            return tensors[position](*(0 if sizes.same(n, 1) else i for n, i in pairs))

        (*_, row, key), tests = at, []
        zero, hidden = (tirx.const(x, self._dtype) for x in (0, -math.inf))
        offset = read(_OFFSET).astype(expr.INDEX) if _OFFSET in tensors else self._offset or 0
        if self._right >= 0:
            tests.append(key <= row + expr.index(offset) + self._right)
        if self._left >= 0:
            tests.append(key >= row + expr.index(offset) - self._left)
        if _LENGTHS in tensors:
            tests.append(key < read(_LENGTHS).astype(expr.INDEX))
        terms = [tirx.Select(expr.conjunction(tests), zero, hidden)] if tests else []
        if _MASK in tensors:
            is_bool = expr.dtype_of(mask := read(_MASK)) == "bool"
            mask = tirx.Select(mask, zero, hidden) if is_bool else mask.astype(self._dtype)
            if not sizes.same(length := transform.shape_of(tensors[_MASK])[3], self._scores[3]):
                mask = tirx.if_then_else(key < expr.index(length), mask, hidden)
            terms.append(mask)
        return tirx.Add(*terms) if terms[1:] else terms[0]

    def formula(self, element: Callable[..., Expr]) -> Callable[..., Expr]:
        """Adapt a function of a tensor, the bias and a position, to be given the `operands`."""

        def adapted(x: te.Tensor, *rest: Any) -> Expr:
            tensors = dict(zip(self._given, rest, strict=False))
            return element(x, lambda *at: self._term(tensors, *at), *rest[len(tensors) :])

        return adapted

    def blind_rows(self) -> relax.Expr:
        """Return which queries see no key. Axes along which the bias doesn't vary have size 1."""
        node, has_window = self._node, max(self._left, self._right) >= 0
        shapes = [(1, 1, self._scores[2] if has_window else 1, 1), *map(shape_of, self.operands)]
        shape = [
            1 if all(sizes.same(x[axis], 1) for x in shapes) else size
            for axis, size in enumerate(self._scores[:3])
        ]
        hidden = tirx.const(-math.inf, self._dtype)
        element = self.formula(lambda _, term, *at: tirx.EQ(term(*at), hidden).astype("int32"))
        each = node.formula([*shape, self._scores[3]], element, node.scalar(0), *self.operands)
        return node.emit(op.equal(op.min(each, [3], keepdims=True), node.scalar(1, "int32")))
