"""These are ONNX Runtime's operators for attention, and for the rotary embedding."""

from __future__ import annotations

import numpy as np

from tvmsched.frontends.onnx.definitions.attention import by_heads, joined_heads
from tvmsched.frontends.onnx.definitions.body import MICROSOFT, Body, defines, optional, refuse
from tvmsched.frontends.onnx.definitions.quantised import scaled_matmul
from tvmsched.frontends.onnx.node import Node


def _counting(g: Body, x: str, axis: int) -> str:
    return str(g.Range(0, g.Squeeze(g.size(x, axis)), 1))


def _padding(g: Body, node: Node, position: int, keys: str) -> str:
    """Return what a mask adds to the scores. One of rank 1 has lengths, and perhaps then starts."""
    if node[position] is None:
        return ""
    mask, shape = g.cast(node.proto.input[position], "int64"), node.shape(position)
    if len(shape) == 1:
        batch, at = node.shape()[0], _counting(g, keys, 2)
        if shape[0] != batch and shape[0] != 2 * batch:
            raise node.unsupported(f"a mask of shape {shape}")
        bounds = g.Reshape(mask, [1 if shape[0] == batch else 2, -1, 1, 1, 1])
        is_seen = g.Less(at, g.Gather(bounds, 0))
        if shape[0] != batch:
            is_seen = g.And(is_seen, g.GreaterOrEqual(at, g.Gather(bounds, 1)))
    elif len(shape) in (2, 3):
        is_seen = g.Unsqueeze(g.Greater(mask, 0), [1, 2][: 4 - len(shape)])
    else:
        raise node.unsupported(f"a mask of shape {shape}")
    return str(g.Where(is_seen, 0.0, node.get("mask_filter_value", -10000.0)))


def _attend(
    g: Body, node: Node, q: str, new: list[str], past: list[str], mask_at: int, bias: str
) -> list[str]:
    """Return the result, the keys, the values and the scores. `new` and `past` may have K and V."""
    k, v = [g.Concat(*pair, axis=2) for pair in zip(past, new, strict=True)] if past else new
    terms = list(filter(None, (_padding(g, node, mask_at, k), *g.wide(bias))))
    # A single query has all the keys before it, however many they are.
    offset = g.size(past[0], 2) if past else None
    is_causal = node.get("unidirectional") and (bool(past) or node.shape()[1] != 1)
    options = {"scale": node.get("scale") or None, "right": 0 if is_causal else -1}
    mask = g.plus(*terms) if terms else None
    y, _, _, scores, _ = g.Attend(q, k, v, mask, offset, outputs=5, **options)
    return [joined_heads(g, y), k, v, scores]


def _heads(node: Node, name: str = "num_heads") -> int:
    node.require(node.get(name, 0) > 0, f"{name} must be positive")
    return int(node.get(name))


@defines(MICROSOFT + "Attention", MICROSOFT + "QAttention")
def _projected(g: Body, node: Node, x: str, weights: str, *more: str) -> list[str]:
    refuse(node, do_rotary=0, past_present_share_buffer=0)
    if node.proto.op_type == "QAttention":
        shift, x_scale, w_scale, _, x_zero, w_zero, past = optional(more, 7)
        projected = scaled_matmul(g, x, weights, x_scale, w_scale, x_zero, w_zero, shift)
        projected, mask_at, bias = g.cast(projected, node.dtype(3)), 5, ""
    else:
        (shift, _, past, bias), mask_at = optional(more, 4), 3
        projected = g.plus(g.MatMul(x, weights), shift)
    widths = node.get("qkv_hidden_sizes") or [int(node.shape(1)[1]) // 3] * 3
    q, *new = (by_heads(g, x, _heads(node)) for x in g.Split(projected, widths, axis=2, outputs=3))
    earlier = [g.Gather(past, i) for i in range(2)] if past else []
    y, k, v, _ = _attend(g, node, q, new, earlier, mask_at, bias)
    return [y, g.Concat(g.Unsqueeze(k, [0]), g.Unsqueeze(v, [0]), axis=0)]


@defines(MICROSOFT + "MultiHeadAttention")
def _multi_head(g: Body, node: Node, q: str, *more: str) -> list[str]:
    (k, v, shift, _, bias, *past), heads = optional(more, 7), _heads(node)

    def unpacked(x: str, count: int) -> list[str]:
        """Take apart [batch, tokens, heads, count, width]."""
        return [g.Reshape(g.Gather(x, i, axis=3), [0, 0, -1]) for i in range(count)]

    parts = unpacked(q, 3) if not k else [q, k, v] if v else [q, *unpacked(k, 2)]
    # Keys and values that already have heads are an encoder's, and have had their bias.
    count = 1 if v and len(node.shape(1)) == 4 else 3
    for i in range(count) if shift else ():
        start = g.Mul(g.size(parts[0], 2), [i])
        parts[i] = g.Add(parts[i], g.Slice(shift, start, g.Add(start, g.size(parts[i], 2))))
    parts[:count] = (by_heads(g, x, heads) for x in parts[:count])
    return _attend(g, node, parts[0], parts[1:], list(filter(None, past)), 4, bias)


def _rotated(
    g: Body, x: str, tables: list[str], positions: str, half: int, interleaved: int
) -> str:
    """Turn the first `2 * half` numbers of each head, for positions of shape [batch, tokens]."""
    positions = g.Expand(positions, g.Concat(g.size(x, 0), g.size(x, 2), axis=0))
    rows = (g.Slice(g.Gather(table, positions), [0], [half], [2]) for table in tables)
    return str(g.RotaryEmbedding(x, *rows, interleaved=interleaved, rotary_embedding_dim=2 * half))


@defines(MICROSOFT + "RotaryEmbedding")
def _rotary(g: Body, node: Node, x: str, positions: str, cosines: str, sines: str) -> str:
    refuse(node, is_packed_batching=0, scale=1)
    half = node.get("rotary_embedding_dim", 0) // 2 or int(node.shape(2)[1])
    if is_flat := len(node.shape()) == 3:
        x = by_heads(g, x, node.get("num_heads") or int(node.shape()[2]) // (2 * half))
    if len(node.shape(1)) < 2:  # it is the first position
        positions = g.Add(positions, _counting(g, x, 2))
    y = _rotated(g, x, [cosines, sines], positions, half, node.get("interleaved", 0))
    return joined_heads(g, y) if is_flat else y


@defines(MICROSOFT + "GroupQueryAttention")
def _grouped(g: Body, node: Node, q: str, *more: str) -> list[str]:
    """Each sequence has a length of its own, and its new keys go after its old ones."""
    refuse(node, causal=1, qk_output=0, sliding_window_cache=0)
    refuse(node, k_quant_type="NONE", v_quant_type="NONE")
    k, v, *past, last, total, cosines, sines, positions, bias, sinks = optional(more, 11)
    heads, groups = _heads(node), _heads(node, "kv_num_heads")
    if k:
        q, k, v = by_heads(g, q, heads), by_heads(g, k, groups), by_heads(g, v, groups)
    else:
        packed = by_heads(g, q, heads + 2 * groups)
        q, k, v = g.Split(packed, [heads, groups, groups], axis=1, outputs=3)
    tokens, total = g.size(q, 2), g.Reshape(g.cast(total, "int64"), [1])
    lengths = g.Add(g.Reshape(g.cast(last, "int64"), [-1]), 1)
    # A prompt starts at 0, however much of it is padding.
    starts = g.Mul(g.Sub(lengths, tokens), g.Min(g.Sub(total, tokens), [1]))
    if node.get("do_rotary"):
        places = positions or g.Add(g.Unsqueeze(starts, [1]), _counting(g, q, 2))
        turn = [cosines, sines], places, int(node.shape(7)[1]), node.get("rotary_interleaved", 0)
        q, k = _rotated(g, q, *turn), _rotated(g, k, *turn)
    g.ignored += cosines, sines, positions
    k, v = (_cached(g, old, new, starts, total) for old, new in zip(past, (k, v), strict=True))
    window = node.get("local_window_size", -1)
    options = {"scale": node.get("scale") or None, "softcap": node.get("softcap")}
    options |= {"left": window - 1 if window > 0 else -1, "right": 0}
    y, _, _, scores, _ = g.Attend(q, k, v, bias, starts, lengths, outputs=5, **options)
    if sinks or node.get("smooth_softmax", -1) > 0:  # one more score, whose value is zero
        sink = g.Reshape(*g.wide(sinks), [-1, 1, 1]) if sinks else 0.0
        y, scores = g.wide(y, scores)
        y = g.cast(g.Mul(y, g.Sigmoid(g.Sub(g.ReduceLogSumExp(scores, [3]), sink))), node.dtype())
    return [joined_heads(g, y), k, v]


def _cached(g: Body, old: str, new: str, starts: str, total: str) -> str:
    """Return a cache of at least `total` rows, with `new` from `starts` on and then zeros."""
    old = old or g.Slice(new, [0], [0], [2])
    more = g.Max(g.Sub(total, g.size(old, 2)), [0])
    cache = g.TensorScatter(g.Pad(old, g.Concat([0], more, axis=0), None, [2]), new, starts)
    ends = g.Reshape(g.Add(starts, g.size(new, 2)), [-1, 1, 1, 1])
    is_filled = g.Less(g.Unsqueeze(_counting(g, cache, 2), [1]), ends)
    return str(g.Where(is_filled, cache, g.CastLike(np.float32(0), new)))
