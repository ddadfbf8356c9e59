"""Each random number is a hash of the seed, the number of the run, the node and the position."""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Sequence

from tvm import relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr

from topi_ext import sizes, transform
from topi_ext.math import shared
from tvmsched.frontends.onnx import support
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.runtime.plan.sizing import DRAW, ENTROPY


def _word(value: sizes.Extent | Expr) -> Expr:
    return transform.size(value).astype("uint64")


def _hashed(*words: Expr) -> Expr:
    """Hash the low 32 bits of each word, by Chris Wellons's lowbias32.

    The words stay within 32 bits, since TVM lets no 64-bit multiplication wrap.
    """
    x, low = _word(0), _word((1 << 32) - 1)
    for word in words:
        x ^= word & low
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
            x = shared(x, lambda x, shift=shift: x ^ (x >> _word(shift))) * _word(factor) & low  # type: ignore[misc]
    return x


def _uniform(node: Node, shape: Sequence[sizes.Extent], dtype: str, stream: int = 0) -> relax.Expr:
    """Return uniform random numbers that lie strictly between 0 and 1."""
    seed, bits = node.get("seed"), 32 if dtype == "float64" else 23
    start = sizes.symbol(ENTROPY, 1) if seed is None else zlib.crc32(struct.pack("<d", seed))
    draw, name = sizes.symbol(DRAW, 1), zlib.crc32(f"{stream}{node.proto.output}".encode())

    def key(half: Expr) -> Expr:
        return _hashed(
            _word(half), _word(start), _word(start) >> _word(32), _word(draw), _word(name)
        )

    def element(keys: te.Tensor, *at: Expr) -> Expr:
        place = _word(transform.flat_index(at, shape))
        value = _hashed(place ^ keys(0), place >> _word(32) ^ keys(1)) >> _word(32 - bits)
        return (value.astype("int64").astype(dtype) + 0.5) * tirx.const(2.0**-bits, dtype)

    return node.formula(shape, element, node.formula([2], key))


def _dtype(node: Node) -> str:
    if node.get("dtype"):
        return support.dtype_name(node.get("dtype"), str(node))
    return node.dtype() if node.inputs else "float32"


@converts("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def _random(node: Node) -> relax.Expr:
    shape, dtype = node.shape() if node.inputs else node.get("shape"), _dtype(node)
    working = "float64" if dtype == "float64" else "float32"
    x, start = _uniform(node, shape, working), node.get("low", 0)
    scale = node.get("high", 1) - start
    if "Normal" in node.operator:
        angle = op.multiply(_uniform(node, shape, working, 1), node.scalar(2 * math.pi, working))
        x = op.multiply(op.sqrt(op.multiply(op.log(x), node.scalar(-2, working))), op.cos(angle))
        start, scale = node.get("mean", 0), node.get("scale", 1)
    x = op.add(op.multiply(x, node.scalar(scale, working)), node.scalar(start, working))
    return node.cast(x, dtype)


@converts("Bernoulli")
def _bernoulli(node: Node) -> relax.Expr:
    return node.cast(op.less(_uniform(node, node.shape(), node.dtype()), node[0]), _dtype(node))
