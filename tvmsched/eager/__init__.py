"""Eager tensors compute at once, on any device, and remember how for gradients.

a = eager.Tensor(array).to("opencl")
loss = ((a @ a.T).tanh() ** 2).sum()
slope = loss.grad(a)().np()
"""

from __future__ import annotations

from typing import Any

from tvmsched.eager import tensor as _tensor
from tvmsched.eager.tape import no_grad
from tvmsched.eager.tensor import Tensor, concatenate, where
from tvmsched.eager.tracing import jit

__all__ = ["Tensor", "concatenate", "jit", "mm_nn", "mm_nt", "mm_tn", "no_grad", "where"]


def mm_nn(a: Any, b: Any) -> Tensor:
    """Return `a @ b`."""
    return _tensor.as_tensor(a).mm_nn(b)


def mm_nt(a: Any, b: Any) -> Tensor:
    """Return `a @ b.T`, with no copy for the transpose."""
    return _tensor.as_tensor(a).mm_nt(b)


def mm_tn(a: Any, b: Any) -> Tensor:
    """Return `a.T @ b`."""
    return _tensor.as_tensor(a).mm_tn(b)
