"""Derived gradients against differences, which needs no PyTorch."""

import numpy as np
import pytest

from tvmsched import tc

BODIES = [
    "O(i, j) +=! A(i, k) * B(k, j)",
    "O(i, j) +=! A(2 * i + k, j - l) * B(k, l) where k in 0:3, l in 0:2",
    "O(i) +=! pad(A(i + k - 1, i)) * B(k, k) where i in 0:6, k in 0:3",
    "O(i, j) max=! A(2 * i + k, 2 * j + l) * B(i, j) where k in 0:2, l in 0:2",
    "O(i, j) +=! A(i / 2 * 2 + c, j) * B(i, c) where c in 0:2",
    "O(i) *=! A(i, k) > 0.9 ? A(i, k) : B(5 - k, i % 4)",
    "O(i, j) = erfc(A(i, j) * B(j, i))",
    "O(i, j) = A((i * j) % 6, j) / B(j, 0) where i in 0:6",
    "T(i) +=! exp(A(i, k)) O(i, j) = log(T(i)) * tanh(B(i, j)) O(i, j) += pow(A(i, j), B(j, i))",
    "O(i, j) = fmax(sqrt(A(i, j)), B(i, j)) + atan2(sin(A(j, i)), erf(B(i, j))) * rsqrt(A(0, j))",
]


@pytest.mark.parametrize("body", BODIES)
def test_in_random_directions(body):
    op = tc.define(f"def f(double(N, N) A, double(N, N) B) -> (O) {{ {body} }}").f
    rng = np.random.default_rng(0)
    inputs = rng.uniform(0.5, 1.5, (2, 6, 6))
    head = rng.standard_normal(op(*inputs).shape)
    found = np.array(op.gradient(*inputs, head))
    for step in rng.standard_normal((4, 2, 6, 6)) * 1e-6:
        change = (head * (op(*inputs + step) - op(*inputs - step))).sum() / 2
        assert (found * step).sum() == pytest.approx(change, rel=1e-6)


def test_zeros_in_a_product_and_ties_in_a_maximum():
    op = tc.define(
        "def f(float(N, K) A, int32 n) -> (P, M) { P(i) *=! A(i, k) M(i) max=! A(i, k) }"
    ).f
    x, ones = np.float32([[2, 3, 3], [0, 4, 5], [0, 0, 1]]), np.ones(3, np.float32)
    by_x, by_n = op.gradient(x, 1, ones, None)
    assert (by_x.tolist(), by_n) == ([[9, 6, 6], [20, 0, 0], [0, 0, 0]], None)
    assert op.gradient(x, 1, None, ones)[0].tolist() == [[0, 0.5, 0.5], [0, 0, 1], [0, 0, 1]]
