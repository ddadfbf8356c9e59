"""This pass says which runs of kernels to join, so that what they pass on can stay in cache.

It only guesses from sizes. Where the schedules find otherwise, the parts run one after another.
"""

from __future__ import annotations

from collections.abc import Sequence

from topi_ext import sizes
from tvmsched.graph.operators import Kind, Operator

# Bytes that a cache near the core can hold.
_SMALL = 1 << 19
# Operations for each element of a depthwise convolution or a pool.
_WINDOW = 2 * 7 * 7


def is_of_data(operator: Operator) -> bool:
    return operator.kind is Kind.CONTRACTION and not any(x.constant for x in operator.operands)


def length(run: Sequence[Sequence[Operator]]) -> int:
    """Return how many to join, of up to three kernels that are each the last's only reader."""
    heavy = (Kind.CONTRACTION, Kind.REDUCTION)
    cores = [[x for x in kernel if x.kind in heavy] for kernel in run]
    if len(run) < 2 or not all(cores) or any(x.kind.is_rigid for each in run for x in each):
        return 1
    first, middle, *last = (each[0] for each in cores)
    if is_of_data(first):
        return 3 if middle.kind is Kind.REDUCTION and last and is_of_data(last[0]) else 1
    image, windowed = first.results[0], middle.results[0]
    is_window = (
        len(cores[1]) == 1
        and len(image.shape) == len(windowed.shape) == 4
        and sizes.same(image.shape[1], windowed.shape[1])
        and sizes.example(middle.operations) <= _WINDOW * sizes.example(windowed.size)
    )
    if not (is_window and _has_few_weights(first) and sizes.example(image.nbytes) > _SMALL):
        return 1
    return 3 if last and _has_few_weights(last[0]) and _is_pointwise(last[0]) else 2


def _has_few_weights(operator: Operator) -> bool:
    weights = sum(x.nbytes for x in operator.operands if x.constant)
    return operator.kind is Kind.CONTRACTION and 0 < weights <= _SMALL


def _is_pointwise(operator: Operator) -> bool:
    return all(x.shape[2:] == (1, 1) for x in operator.operands if x.constant)
