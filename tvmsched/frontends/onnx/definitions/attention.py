"""Attention operators are written as their reshapes and caches around one `Attend`."""

from __future__ import annotations

from tvmsched.frontends.onnx.definitions.body import Body, defines, optional
from tvmsched.frontends.onnx.node import Node


def by_heads(g: Body, x: str, heads: int) -> str:
    """Turn [batch, tokens, heads * width] into [batch, heads, tokens, width]."""
    shape = g.Concat(g.Shape(x, end=2), [heads], g.Div(g.size(x, 2), [heads]), axis=0)
    return str(g.Transpose(g.Reshape(x, shape, allowzero=1), perm=[0, 2, 1, 3]))


def joined_heads(g: Body, x: str) -> str:
    x = g.Transpose(x, perm=[0, 2, 1, 3])
    shape = g.Concat(g.Shape(x, end=2), g.Mul(g.size(x, 2), g.size(x, 3)), axis=0)
    return str(g.Reshape(x, shape, allowzero=1))


@defines("Attention")
def _attention(g: Body, node: Node, q: str, k: str, v: str, *more: str) -> list[str]:
    mask, past_keys, past_values, lengths = optional(more, 4)
    node.require(bool(past_keys) == bool(past_values), "it needs past keys and values together")
    node.require(not (past_keys and lengths), "it can't take both a past and nonpad_kv_seqlen")
    if is_flat := len(node.shape()) == 3:
        heads = [node.get(f"{x}_num_heads", 0) for x in ("q", "kv", "kv")]
        node.require(min(heads) > 0, "inputs of rank 3 need q_num_heads and kv_num_heads")
        q, k, v = (by_heads(g, x, n) for x, n in zip((q, k, v), heads, strict=True))
    else:
        is_given = "q_num_heads" in node.attributes or "kv_num_heads" in node.attributes
        node.require(node.opset < 25 or not is_given, "inputs of rank 4 have their own heads")
    offset = g.Sub(lengths, g.size(q, 2)) if lengths else None
    if past_keys:
        offset = g.size(past_keys, 2)
        k, v = g.Concat(past_keys, k, axis=2), g.Concat(past_values, v, axis=2)
    left, right = (node.get(f"{x}_window_size", -1) for x in ("left", "right"))
    mode = node.get("qk_matmul_output_mode", 0)
    node.require(min(left, right) >= -1, "a window's size must be -1 or more")
    node.require(0 <= mode <= 3, "qk_matmul_output_mode must be 0 to 3")
    options = {x: node.get(x) for x in ("scale", "softcap", "softmax_precision")}
    options |= {"left": left, "right": 0 if node.get("is_causal") else right}
    y, *stages = g.Attend(q, k, v, mask, offset, lengths, outputs=5, **options)
    return [joined_heads(g, y) if is_flat else y, k, v, stages[mode]]
