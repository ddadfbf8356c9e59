"""This module joins an operator and its gradient to PyTorch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvmsched.errors import InputError
from tvmsched.model.foreign import is_torch, pytorch

Backward = Callable[[Sequence[Any], Sequence[Any], Sequence[bool]], Sequence[Any]]
"""This takes the inputs, the outputs' gradients and which inputs need one, and returns theirs."""


def several(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def is_recorded(inputs: Sequence[Any]) -> bool:
    return any(is_torch(x) and x.requires_grad for x in inputs) and pytorch().is_grad_enabled()


def record(
    forward: Callable[..., Any], backward: Backward, inputs: Sequence[Any], *, fills: bool
) -> Any:
    """Run under autograd. An unused output's gradient is zeros if it `fills`, and else None."""
    return _function().apply(forward, backward, fills, *inputs)


@functools.cache
def _function() -> Any:
    def forward(
        ctx: Any, run: Callable[..., Any], back: Backward, fills: bool, *inputs: Any
    ) -> Any:
        ctx.back, ctx.others = back, [None if is_torch(x) else x for x in inputs]
        ctx.set_materialize_grads(fills)
        ctx.save_for_backward(*(x if is_torch(x) else None for x in inputs))
        return run(*inputs)

    def backward(ctx: Any, *heads: Any) -> Any:
        inputs = [b if a is None else a for a, b in zip(ctx.saved_tensors, ctx.others, strict=True)]
        return None, None, None, *ctx.back(inputs, heads, ctx.needs_input_grad[3:])

    autograd = pytorch().autograd
    backward = autograd.function.once_differentiable(backward)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Comprehension", (autograd.Function,), methods)


def by_hand(gradient: Callable[..., Any], reorder: Callable[[Any], Any] | None = None) -> Backward:
    """Wrap `gradient`, which answers for every input, for the float ones, or for the first few."""

    def backward(inputs: Sequence[Any], heads: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
        results = several(gradient(*inputs, *(several(reorder(list(heads))) if reorder else heads)))
        floats = [i for i, x in enumerate(inputs) if is_torch(x) and x.is_floating_point()]
        found = dict(
            zip(
                floats if len(results) == len(floats) else range(len(inputs)), results, strict=False
            )
        )
        if len(results) > len(inputs) or any(x and i not in found for i, x in enumerate(needs)):
            raise InputError(
                f"the backward gives {len(results)} gradients for {len(inputs)} inputs"
            )
        return [found[i] if is_needed else None for i, is_needed in enumerate(needs)]

    return backward


def make_autograd(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """Join two functions to autograd. `backward` takes the inputs, then the outputs' gradients."""
    if not (callable(forward) and callable(backward)):
        raise InputError("make_autograd takes two functions, such as the defs of one source")

    def call(*inputs: Any) -> Any:
        if not is_recorded(inputs):
            return forward(*inputs)
        return record(forward, by_hand(backward), inputs, fills=True)

    return call
