"""This module gives results the strides that they have in eager PyTorch.

Before a backend sees a graph's operators, PyTorch replaces those that write in place by those that
don't, and decomposes others. Both change strides. The copies that are added here to restore them
cost nothing in a segment, which has no strides but at its outputs.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tvmsched.frontends.pytorch import calls
from tvmsched.pytorch.memory import Window

# These keep their target's strides, but their twins that make a new tensor don't.
_IN_PLACE = frozenset(
    """
    addbmm_ addmm_ addmv_ addr_ baddbmm_ cumprod_ cumsum_ index_add_ index_copy_ index_fill_
    index_put_ index_reduce_ masked_fill_ masked_scatter_ put_ renorm_ scatter_ scatter_add_
    scatter_reduce_ tril_ triu_
    """.split()
)


def _order(like: Any) -> list[int]:
    """Return the axes in order from the longest stride."""
    strides = list(map(calls.example, like.stride()))
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


def _is_fixed(like: Any) -> bool:
    return all(isinstance(x, int) for x in (*like.shape, *like.stride()))


def _is_dense(like: Any) -> bool:
    """Return whether a tensor's elements fill a run of memory, in the example at hand."""
    shape, strides = (tuple(map(calls.example, x)) for x in (like.shape, like.stride()))
    return Window(shape, strides, 0).fills(math.prod(shape))


def as_traced(result: Any, like: Any) -> Any:
    """Return a segment's result with the device and strides that it was traced with."""
    if result.device == like.device and _is_fixed(like) and result.stride() == like.stride():
        return result
    order = _order(like)
    if result.device != like.device or not result.permute(order).is_contiguous():
        made = torch.empty_permuted(result.shape, order, dtype=result.dtype, device=like.device)
        result = made.copy_(result)
    # An axis of size 1 may have any stride.
    is_exact = _is_fixed(like) and _is_dense(like)
    return result.as_strided_(like.shape, like.stride()) if is_exact else result


def _in_order(x: Any, order: Sequence[int]) -> Any:
    if x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _traced(node: Any) -> Any:
    """Return the plain tensor that Dynamo, which runs each operator as it is, found for a node."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    is_plain = isinstance(value, torch._subclasses.FakeTensor) and value.layout == torch.strided
    return value if is_plain else None


def keep_eager(module: GraphModule) -> None:
    """Rewrite a graph from Dynamo so that its results keep their strides."""
    graph = module.graph
    for node in list(graph.nodes):
        is_method = node.op == "call_method" and node.target in _IN_PLACE
        if is_method and _traced(target := node.args[0]) is not None:
            with graph.inserting_before(node):
                node.update_arg(0, before := graph.call_method("clone", (target,)))
            with graph.inserting_after(node):
                after = graph.call_method("copy_", (target, node))
            node.replace_all_uses_with(after, lambda user, after=after: user is not after)
            before.meta, after.meta = dict(node.meta), dict(node.meta)

    # A copy would part a result from the tensors whose memory it shares.
    output = graph.output_node()
    ends = [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")]
    ends = [x for x in (*ends, *output.all_input_nodes) if _traced(x) is not None]
    sharers = Counter(_traced(x).untyped_storage()._cdata for x in ends)
    for node in (x for x in output.all_input_nodes if x in ends):
        like = _traced(node)
        extents = *like.shape, *like.stride()
        is_known = all(isinstance(x, int) or x.node.has_hint() for x in extents)
        is_alone = sharers[like.untyped_storage()._cdata] == 1
        if like.ndim > 1 and is_known and is_alone and _is_dense(like):
            with graph.inserting_before(output):
                laid_out = graph.call_function(_in_order, (node, _order(like)))
            laid_out.meta = dict(node.meta)
            output.replace_input_with(node, laid_out)
    module.recompile()
