"""Time operators in index notation, untuned, against PyTorch.

python -m benchmarks.notation
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from benchmarks.run import check, compared
from tvmsched import tc

_SOURCE = """
def matmul(float(M, K) A, float(K, N) B) -> (C) {
    C(m, n) +=! A(m, k) * B(k, n)
}
def convolution(float(N, C, H, W) I, float(M, C, KH, KW) K, int32 s) -> (O) {
    O(n, m, h, w) +=! I(n, c, s * h + y, s * w + x) * K(m, c, y, x)
}
def group_norm(float(N, G, D, H, W) I, float(G, D) scale, float(G, D) bias) -> (O) {
    sum(n, g) +=! I(n, g, d, h, w)
    squares(n, g) +=! I(n, g, d, h, w) * I(n, g, d, h, w)
    factor(n, g) = rsqrt(squares(n, g) / count - mean * mean + 1e-5)
        where count = D * H * W, mean = sum(n, g) / count
    O(n, g, d, h, w) = (I(n, g, d, h, w) - sum(n, g) / (D * H * W)) * factor(n, g) * scale(g, d)
        + bias(g, d)
}
"""


def _cases() -> Iterator[tuple[str, Any, Any, list[Any]]]:
    def group_norm(x: Any, scale: Any, bias: Any) -> Any:
        flat = x.flatten(1, 2), len(scale), scale.ravel(), bias.ravel()
        return functional.group_norm(*flat).view(x.shape)

    def convolution(x: Any, weights: Any, stride: int) -> Any:
        return functional.conv2d(x, weights, stride=stride)

    ops, noise = tc.define(_SOURCE), torch.randn
    for m, k, n in ((1024, 1024, 1024), (100, 400, 500), (197, 768, 3072)):
        yield f"matmul {m} {k} {n}", torch.matmul, ops.matmul, [noise(m, k), noise(k, n)]
    for n, c, m, side, window, stride in (
        (1, 64, 64, 58, 3, 1),
        (8, 128, 128, 30, 3, 1),
        (8, 256, 512, 15, 3, 2),
        (8, 3, 64, 229, 7, 2),
        (32, 4, 16, 56, 1, 1),
        (8, 256, 64, 56, 1, 1),
    ):
        inputs = [noise(n, c, side, side), noise(m, c, window, window), stride]
        yield f"conv {n} {c} {m} {side} {window} {stride}", convolution, ops.convolution, inputs
    for shape in ((32, 32, 4, 56, 56), (4, 32, 8, 28, 28)):
        inputs = [noise(shape), noise(shape[1:3]), noise(shape[1:3])]
        yield f"group norm {' '.join(map(str, shape))}", group_norm, ops.group_norm, inputs


def main() -> None:
    print(f"{'':28} {'PyTorch':>11} {'tvmsched':>11} ratio")
    for name, theirs, ours, inputs in _cases():
        calls = functools.partial(theirs, *inputs), functools.partial(ours, *inputs)
        check(calls[1]().numpy(), calls[0]().numpy())
        print(f"{name:28}", compared(*calls, 5), flush=True)


if __name__ == "__main__":
    main()
