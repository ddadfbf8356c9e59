"""This module converts the contractions MatMul, Gemm and Einsum, and the determinant."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter

from tvm import relax
from tvm.relax import op

from topi_ext import linalg, nn
from tvmsched.frontends.onnx.node import Node, converts


@converts("MatMul")
def _matmul(node: Node) -> relax.Expr:
    return node.te(nn.matmul, node[0], node[1])


@converts("Gemm")
def _gemm(node: Node) -> relax.Expr:
    def scaled(x: relax.Expr, attribute: str) -> relax.Expr:
        factor = node.get(attribute, 1)
        node.require(
            node.dtype().startswith("float") or factor % 1 == 0, f"{attribute} isn't whole"
        )
        return x if factor == 1 else op.multiply(x, node.scalar(factor))

    axes = list(range(len(node.shape())))
    a = op.permute_dims(node[0], axes[:-2] + axes[-2:][::-1]) if node.get("transA", 0) else node[0]
    b = op.permute_dims(node[1]) if node.get("transB", 0) else node[1]
    result = scaled(node.te(nn.matmul, a, b), "alpha")
    adds = node[2] is not None and node.get("beta", 1) != 0
    return op.add(*node.aligned(result, scaled(node[2], "beta"))) if adds else result


@converts("Einsum")
def _einsum(node: Node) -> relax.Expr:
    """Contract two operands at a time, each time summing over the axes that nothing later needs."""
    equation = node.get("equation").replace(" ", "")
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", x) for x in (*terms, right))
    node.require(is_valid and len(terms) == len(node.inputs), f"{equation!r} is malformed")

    def spelled(term: str, spare: int) -> list[object]:
        before, dots, after = term.partition("...")
        return [*before, *(range(-spare, 0) if dots else ()), *after]

    spares = [len(node.shape(i)) - len(x.replace("...", "")) for i, x in enumerate(terms)]
    once = sorted(x for x, count in Counter(left).items() if count == 1 and x.isalpha())
    kept = spelled(right if arrow else "..." + "".join(once), max(spares))
    labels = list(map(spelled, terms, spares))

    def multiply(done: tuple[list[object], relax.Expr], i: int) -> tuple[list[object], relax.Expr]:
        later = {x for each in (kept, *labels[i + 1 :]) for x in each}
        both = [x for x in dict.fromkeys((*done[0], *labels[i])) if x in later]
        both = both if labels[i + 1 :] else kept
        return both, node.te(nn.einsum, [done[0], labels[i]], both, done[1], node[i])

    if len(labels) == 1:
        return node.te(nn.einsum, labels, kept, node[0])
    return functools.reduce(multiply, range(1, len(labels)), (labels[0], node[0]))[1]


@converts("Det")
def _determinant(node: Node) -> relax.Expr:
    *outer, rows, columns = node.shape()
    node.require(rows == columns, "its matrices must be square")
    found, _ = node.te(linalg.determinant, node.reshape(node[0], [math.prod(outer), rows, rows]))
    return node.reshape(node.cast(found, node.dtype()), outer)
