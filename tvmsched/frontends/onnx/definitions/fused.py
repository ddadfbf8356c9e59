"""ONNX Runtime's optimiser joins operators into these, which are taken apart again here."""

from __future__ import annotations

from collections.abc import Sequence

from tvmsched.frontends.onnx.definitions.body import MICROSOFT, Body, attributes, defines, optional
from tvmsched.frontends.onnx.node import Node

# Each activation has these attributes, in the order that a fused node lists their values.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}


@defines(*(MICROSOFT + x for x in ("Gelu", "BiasGelu", "FastGelu")))
def _gelu(g: Body, node: Node, x: str, bias: str = "") -> str:
    x = g.plus(*g.wide(x, bias)) if node.dtype() != "float64" else g.plus(x, bias)
    form = "tanh" if node.proto.op_type == "FastGelu" else "none"
    return g.cast(g.Gelu(x, approximate=form), node.dtype())


@defines(MICROSOFT + "QuickGelu")
def _quick_gelu(g: Body, node: Node, x: str) -> str:
    (x,) = g.wide(x)
    return g.cast(g.Mul(x, g.Sigmoid(g.Mul(x, node.get("alpha", 1.702)))), node.dtype())


def _activated(g: Body, node: Node, x: str, values: Sequence[float | None]) -> str:
    if (name := node.get("activation")) == "Clip":
        return str(g.Clip(x, *(g.CastLike(bound, x) for bound in values)))
    if name and name not in _ACTIVATIONS:
        raise node.unsupported(f"the activation {name}")
    return (
        str(getattr(g, name)(x, **dict(zip(_ACTIVATIONS[name], values, strict=False))))
        if name
        else x
    )


@defines(MICROSOFT + "FusedConv")
def _conv(g: Body, node: Node, x: str, weights: str, bias: str = "", residual: str = "") -> str:
    y = g.Conv(x, weights, bias, **attributes(node, "activation", "activation_params"))
    return _activated(g, node, g.plus(y, residual), node.get("activation_params", ()))


@defines(MICROSOFT + "FusedGemm")
def _gemm(g: Body, node: Node, a: str, b: str, c: str = "") -> str:
    names = "activation", "activation_alpha", "activation_beta"
    return _activated(
        g, node, g.Gemm(a, b, c, **attributes(node, *names)), [*map(node.get, names[1:])]
    )


@defines(MICROSOFT + "FusedMatMul")
def _matmul(g: Body, node: Node, a: str, b: str) -> str:
    def turned(x: str, position: int, letter: str) -> str:
        order = list(range(len(node.shape(position))))
        if node.get(f"transBatch{letter}") and len(order) > 2:
            order.insert(-1, order.pop(0))
        if node.get(f"trans{letter}"):
            order[-2:] = order[-2:][::-1]
        return str(g.Transpose(x, perm=order))

    a, b = turned(a, 0, "A"), turned(b, 1, "B")
    if (alpha := node.get("alpha", 1.0)) == 1:
        return str(g.MatMul(a, b))
    y = g.MatMul(*(g.wide(a, b) if node.dtype() != "float64" else (a, b)))
    return g.cast(g.Mul(y, g.CastLike(alpha, y)), node.dtype())


def _inverse_deviation(g: Body, x: str, axes: Sequence[int], epsilon: float) -> str:
    return str(g.Reciprocal(g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), axes), epsilon))))


@defines("SimplifiedLayerNormalization")
def _rms_norm(g: Body, node: Node, x: str, scale: str) -> list[str]:
    axes = list(range(node.axis(node.get("axis", -1)), len(node.shape())))
    inverse = _inverse_deviation(g, g.cast(x, "float32"), axes, node.get("epsilon", 1e-5))
    y = g.RMSNormalization(x, g.cast(scale, node.dtype()), **attributes(node))
    return [g.cast(y, node.dtype(1)), inverse]


@defines(MICROSOFT + "SkipLayerNormalization", MICROSOFT + "SkipSimplifiedLayerNormalization")
def _skip_norm(g: Body, node: Node, x: str, skip: str, scale: str, *more: str) -> list[str]:
    is_rms, epsilon = "Simplified" in node.operator, node.get("epsilon", 1e-12)
    shift, bias = ["", *optional(more, 1)] if is_rms else optional(more, 2)
    x, skip, scale, shift, bias = g.wide(x, skip, scale, shift, bias)
    total = g.plus(g.plus(x, bias), skip)
    if is_rms:
        y = g.RMSNormalization(total, scale, epsilon=epsilon)
        inverse = _inverse_deviation(g, total, [-1], epsilon)
        mean = g.ConstantOfShape(g.Shape(inverse))
    else:
        y, mean, inverse = g.LayerNormalization(total, scale, shift, epsilon=epsilon, outputs=3)
    return [g.cast(y, node.dtype()), mean, inverse, g.cast(total, node.dtype())]


def embedded(g: Body, node: Node, dtype: str, *inputs: str) -> list[str]:
    """Return the outputs of EmbedLayerNormalization, given all its inputs."""
    ids, segments, words, places, kinds, scale, shift, mask, positions = optional(inputs, 9)
    node.require(bool(segments) == bool(kinds), "it needs segment ids and their table together")
    positions = positions or g.Range(0, g.Squeeze(g.size(ids, 1)), 1)
    pairs = (words, ids), (places, positions), (kinds, segments)
    total = g.plus(*g.wide(*(g.Gather(table, rows) for table, rows in pairs if table)))
    y = g.LayerNormalization(total, *g.wide(scale, shift), epsilon=node.get("epsilon", 1e-12))
    is_one = g.Equal(g.cast(mask, "int64"), 1) if mask else g.Not(g.Equal(ids, ids))
    lengths = g.ReduceSum(g.cast(is_one, "int32"), [1], keepdims=0)
    return [g.cast(y, dtype), lengths, g.cast(total, dtype)]


@defines(MICROSOFT + "EmbedLayerNormalization")
def _embed(g: Body, node: Node, *inputs: str) -> list[str]:
    return embedded(g, node, node.dtype(2), *inputs)


def channels_first(g: Body, x: str, rank: int) -> str:
    return str(g.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)]))


def channels_last(g: Body, x: str, rank: int) -> str:
    return str(g.Transpose(x, perm=[0, *range(2, rank), 1]))


@defines(MICROSOFT + "NhwcMaxPool")
def _max_pool(g: Body, node: Node, x: str) -> str:
    rank = len(node.shape())
    return channels_last(g, g.MaxPool(channels_first(g, x, rank), **attributes(node)), rank)


@defines("GeGLU")
def _gated_gelu(g: Body, node: Node, gate: str, x: str) -> str:
    """The product would magnify what float32 loses in GELU's tail, where 1 + erf(x) cancels."""
    weights = g.Gelu(g.cast(gate, "float64"), **attributes(node))
    return g.cast(g.Mul(weights, g.cast(x, "float64")), node.dtype())
