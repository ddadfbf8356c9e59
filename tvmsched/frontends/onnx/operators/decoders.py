"""This module converts our own operators for language models: packed weights, and the cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tvm import relax, tirx

from topi_ext import blocks, cached, packed, sizes, transform
from topi_ext.expr import ceil_div
from topi_ext.packed import RUN, Matrix, WeightType
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.graph.graph import shape_of

_FLOATS = {"float32": 32, "float16": 16, "bfloat16": 16}


def _whole_runs(node: Node, x: relax.Expr) -> relax.Expr:
    *leading, inputs = shape_of(x)
    if not (missing := -inputs % RUN):
        return x
    margins = [*[(0, 0)] * len(leading), (0, missing)]
    return node.te(lambda x: transform.pad(x, margins, tirx.const(0, str(x.dtype.dtype))), x)


def _stored(node: Node, shape: tuple[int, int]) -> tuple[WeightType, Callable[..., Matrix], Any]:
    """Return a matrix's type, what reads it, and the tensors that that is given."""
    (outputs, inputs), name, bits = shape, node.get("format", ""), node.get("bits", 0)
    if form := blocks.FORMATS.get(name):
        fits = form.fits(node.shape(1), shape)
        node.require(fits, f"its bytes are not whole blocks of {name} for a shape of {shape}")
        return form.type, lambda x: blocks.from_gguf(x, form, shape), [node[1]]
    if name == "nbits":
        block, zeros = node.get("block_size", 0), node[3]
        fits = bits in (2, 4, 8) and block >= 16 and block.bit_count() == 1
        node.require(fits, "bits must be 2, 4 or 8, and block_size a power of two from 16 up")
        count = ceil_div(inputs, block)
        floats = "float16" if node.dtype(2) == "float16" else "float32"
        kind = WeightType(bits, floats, block, 1 << bits - 1)
        given = [(node[1], count * block * bits // 8), (node.cast(node[2], floats), count)]
        if zeros is not None:
            kind, is_packed = (
                WeightType(bits, floats, block, 0, "float32"),
                node.dtype(3) == "uint8",
            )
            zeros = zeros if is_packed else node.cast(zeros, "float32")
            given.append((zeros, ceil_div(count * bits, 8) if is_packed else count))
        fits = all(math.prod(shape_of(x)) == outputs * n for x, n in given)
        why = f"its weights and scales are not {outputs} rows of {inputs} in blocks of {block}"
        node.require(fits, why)
        return kind, functools.partial(blocks.from_nbits, kind, shape), [x for x, _ in given]
    dtype = node.dtype(1)
    fits = not name and dtype in _FLOATS and node.shape(1) == shape and bits in (0, 2, 4, 5, 6, 8)
    node.require(fits, f"its weights are no matrix of shape {shape} in a known format")
    if not bits:
        kind = WeightType(_FLOATS[dtype], dtype, 0)
        return kind, lambda x: blocks.from_floats(x, kind), [node[1]]
    kind, scales = (
        WeightType(bits, zero=1 << bits - 1),
        node.te(blocks.scales_for, node[1], dtype, bits),
    )
    return kind, functools.partial(blocks.quantised, kind, dtype), [node[1], scales]


def _packed(node: Node) -> tuple[WeightType, tuple[int, int], list[relax.Expr]]:
    """Pack a node's matrix, which the other nodes that read it then share."""
    shape = node.get("N", 0), node.get("K", 0)
    node.require(min(shape) > 0, "K and N must be positive")

    def pack() -> tuple[WeightType, tuple[int, int], list[relax.Expr]]:
        kind, read, tensors = _stored(node, shape)
        made = node.te(lambda *xs: read(*xs).pack(), *tensors)
        return kind, shape, made if isinstance(made, list) else [made]

    how = map(node.get, ("format", "bits", "block_size"))
    given = (x for x in node.every()[1:] if x is not None)
    return node.builder.once(("packed", *given, shape, *how), pack)


@converts("PackedMatMul")
def _matmul(node: Node) -> relax.Expr:
    """Multiply by the transpose of a matrix of N rows and K columns, which is packed once.

    Its `format` is one of GGUF's, or "nbits" for the three tensors of MatMulNBits. With none it is
    floats, which are quantised if `bits` is given. If `rounds`, so are the activations, to 8 bits.
    """
    kind, (outputs, inputs), weights = _packed(node)
    node.require(node.shape()[-1:] == (inputs,), f"its input's last axis is not {inputs} long")
    x = node.builder.once(
        ("runs", node[0]), lambda: _whole_runs(node, node.cast(node[0], "float32"))
    )
    if node.get("rounds") and kind.block:
        how = kind.parts, None if kind.minima else kind.zero
        x = node.builder.once(("rounded", x, how), lambda: node.te(packed.rounded, x, *how))
    return node.te(functools.partial(packed.matmul, kind, outputs), x, *weights)


@converts("PackedGather")
def _gather(node: Node) -> relax.Expr:
    """Look rows up in a matrix that is given as for PackedMatMul. The caller checks the indices."""
    kind, shape, weights = _packed(node)
    return node.te(functools.partial(packed.rows, kind, shape), node[0], *weights)


def _tokens(node: Node) -> sizes.Extent:
    node.require(len(node.shape()) == 3, "it takes [1, tokens, columns]")
    return node.shape()[1]


def _heads(node: Node, cache_at: int, turn_at: int) -> tuple[cached.Heads, list[relax.Expr]]:
    """Return a node's heads, and each token's cosines and sines if it has any."""
    cache, turn = node.shape(cache_at), node.every()[turn_at:]
    node.require(len(cache) == 4 and cache[1] == 2, "a cache is [rows, 2, groups, width]")
    groups, width, pairs = int(cache[2]), int(cache[3]), int(shape_of(turn[0])[-1]) if turn else 0
    due = _tokens(node), pairs
    fits = len(turn) in (0, 2) and 2 * pairs <= width and all(shape_of(x) == due for x in turn)
    node.require(fits, "it needs a cosine and a sine for each token and pair")
    count, window = node.get("heads", groups), max(node.get("window", 0), 0)
    node.require(count > 0 and count % groups == 0, f"{count} heads can't share {groups}")
    scale, is_interleaved = node.get("scale") or width**-0.5, bool(node.get("interleaved"))
    return cached.Heads(count, groups, width, scale, window, pairs, is_interleaved), turn


def _require_columns(node: Node, position: int, first: int, count: int) -> None:
    shape = node.shape(position)
    fits = shape[:-1] == (1, _tokens(node)) and 0 <= first <= shape[2] - count
    node.require(fits and node.dtype(position) == "float32", f"{shape} has too few columns")


@converts("UpdateCache")
def _update(node: Node) -> relax.Expr:
    """Write tokens' keys, rotated, and their values into a cache from row `start` on.

    The inputs are the keys and the values, from the columns `firsts` on; the cache; `start`; a
    tensor with as many rows as the cache must have; and the cosines and sines. A session writes in
    place, so the old cache's rows from `start` on must not be read.
    """
    (heads, turn), firsts, tokens = _heads(node, 2, 5), node.get("firsts", [0, 0]), _tokens(node)
    for position, first in enumerate(firsts):
        _require_columns(node, position, first, heads.groups * heads.width)
    length = sizes.maximum(sizes.maximum(node.shape(2)[0], node.shape(4)[0]), tokens)
    node.require(len(firsts) == 2 and node.shape(3) == (1,), "it needs two firsts, and one start")
    start = node.builder.once(
        ("start", node[3], length - tokens),
        lambda: node.formula([1], lambda x, _: transform.clamp(x(0), length - tokens + 1), node[3]),
    )
    write = functools.partial(cached.rows, heads, node.dtype(2), firsts)
    rows = node.te(write, node[0], node[1], *turn)
    result = node.te(functools.partial(cached.updated, length=length), node[2], rows, start)
    node.builder.updates[result] = node[2], rows, start
    return result


@converts("CachedAttention")
def _attend(node: Node) -> relax.Expr:
    """Attend to a cache. The inputs are the queries, it, `start`, and the cosines and sines."""
    (heads, turn), tokens = _heads(node, 1, 3), _tokens(node)
    _require_columns(node, 0, 0, heads.count * heads.width)
    node.require(node.shape(1)[0] >= tokens, "its cache has fewer rows than it has tokens")
    return node.te(functools.partial(cached.attention, heads), node[0], node[1], node[2], *turn)
