import pytest

import tvmsched as ts
from tvmsched import tc

torch = pytest.importorskip("torch")
F = torch.nn.functional

CONVOLUTION = """
def forward({t}(N, C, H, W) I, {t}(M, C, KH, KW) K, {t}(M) B) -> (T, O) {{
    T(n, m, h, w) +=! I(n, c, {s} * h + y, {s} * w + x) * K(m, c, y, x)
    O(n, m, h, w) = T(n, m, h, w) + B(m)
}}
def backward({t}(N, C, H, W) I, {t}(M, C, KH, KW) K, {t}(M) B, {t}(N, M, P, Q) G) -> (dI, dK, dB) {{
    dI(n, c, h, w) +=! pad(G(n, m, h - y, w - x)) * K(m, c, y, x) where h in 0:H, w in 0:W
    dK(m, c, y, x) +=! G(n, m, h, w) * I(n, c, h + y, w + x)
    dB(m) +=! G(n, m, h, w)
}}
"""
DERIVED = {
    "matmul": (
        "(double(M, K) A, double(K, N) B) -> (O) { O(m, n) +=! A(m, k) * B(k, n) }",
        [(7, 20), (20, 9)],
        torch.matmul,
    ),
    "strided and grouped": (
        """(double(N, C, H, W) I, double(M, D, KH, KW) K) -> (O) {
            O(n, m, h, w) +=! I(n, m / (M * D / C) * D + d, 2 * h + y, 3 * w + x) * K(m, d, y, x)
                where m in 0:M
        }""",
        [(2, 6, 10, 11), (8, 3, 3, 2)],
        lambda x, w: F.conv2d(x, w, stride=(2, 3), groups=2),
    ),
    "batch norm": (
        """(double(N, C, H) I, double(C) S) -> (O) {
            mean(c) +=! I(n, c, h) / (N * H)
            D(n, c, h) = I(n, c, h) - mean(c)
            var(c) +=! D(n, c, h) * D(n, c, h)
            O(n, c, h) = D(n, c, h) * rsqrt(var(c) / (N * H) + 1e-5) * S(c)
        }""",
        [(4, 3, 9), (3,)],
        lambda x, scale: F.batch_norm(x, None, None, scale, training=True),
    ),
    "group norm": (
        """(double(N, G, D, H) I, double(G, D) S, double(G, D) B) -> (O) {
            sum(n, g) +=! I(n, g, d, h)
            squares(n, g) +=! I(n, g, d, h) * I(n, g, d, h)
            O(n, g, d, h) = S(g, d) * (I(n, g, d, h) - mean)
                * rsqrt(squares(n, g) / (D * H) - mean * mean + 1e-5) + B(g, d)
                where mean = sum(n, g) / (D * H)
        }""",
        [(2, 3, 4, 9), (3, 4), (3, 4)],
        lambda x, s, b: F.group_norm(x.flatten(1, 2), 3, s.ravel(), b.ravel()).view(x.shape),
    ),
    "indexed matmul": (
        """(double(B, N, F) X, double(B, M, P, K) Y, int32(B, M, P) I) -> (O) {
            O(b, m, f, k) +=! Y(b, m, p, k) * X(b, I(b, m, p), f)
        }""",
        [(2, 5, 4), (2, 6, 3, 7), torch.randint(5, (2, 6, 3), dtype=torch.int32)],
        lambda x, y, i: torch.einsum("bmpk,bmpf->bmfk", y, x[torch.arange(2)[:, None, None], i]),
    ),
}


def _assert_same(ours, theirs, shapes):
    torch.manual_seed(0)
    inputs = [x if torch.is_tensor(x) else torch.randn(x).double().requires_grad_() for x in shapes]
    leaves, pair = [x for x in inputs if x.requires_grad], (ours(*inputs), theirs(*inputs))
    head = torch.randn_like(pair[1])
    found, due = ((x, *torch.autograd.grad(x, leaves, head)) for x in pair)
    torch.testing.assert_close(found, due, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", DERIVED)
def test_derived_gradients(name):
    text, shapes, oracle = DERIVED[name]
    _assert_same(tc.define(f"def f{text}", name="f", training=True), oracle, shapes)


def test_gradients_written_by_hand():
    constants, shapes = {"t": "double", "s": 1}, [(2, 3, 7, 6), (4, 3, 3, 2), (4,)]
    op = tc.define(
        CONVOLUTION, name="forward", backward="backward", training=True, constants=constants
    )
    _assert_same(lambda *x: op(*x, reorder_function=lambda heads: heads[1:])[1], F.conv2d, shapes)
    both = tc.define(CONVOLUTION, tc.make_naive_options_factory(), constants=constants)
    joined = tc.make_autograd(lambda *x: both.forward(*x)[1], both.backward)
    _assert_same(joined, F.conv2d, shapes)


def test_a_network_trains():
    torch.manual_seed(0)
    layer = tc.define(CONVOLUTION, name="forward", training=True, constants={"t": "float", "s": 2})
    weights = [torch.nn.Parameter(torch.randn(shape) / 4) for shape in ((8, 1, 3, 3), (8,))]
    head, images = torch.nn.Linear(72, 2), torch.randn(32, 1, 7, 7)
    labels, losses = (images[:, 0, :3].sum((1, 2)) > 0).long(), []
    optimiser = torch.optim.SGD(weights, 0.5)
    for _ in range(60):
        optimiser.zero_grad()
        loss = F.cross_entropy(head(layer(images, *weights)[1].relu().flatten(1)), labels)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]


def test_tensors_in_and_out():
    double = tc.define("def f(float(M, N) A) -> (O) { O(i, j) = 2 * A(i, j) }").f
    x, into = torch.randn(4, 3, requires_grad=True).T, torch.empty(3, 4)
    assert double(x, outputs=into, options=tc.Options("pointwise").tile([1]).unroll(2)) is into
    tc.assert_almost_equal(into, 2 * x, x)
    with pytest.raises(AssertionError):
        tc.assert_almost_equal(double(x), x, x)
    with pytest.raises(ts.InputError, match="bfloat16"):
        double(x.bfloat16())
