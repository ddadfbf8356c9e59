"""NaN and infinity come out as NumPy has them, in vector bodies, tails and epilogues."""

import itertools

import numpy as np
import pytest

from tests.nets import Net, assert_close
from tvmsched import eager, tc

CASES = {
    "relu": (lambda n, x: n.Relu(x), lambda x: np.maximum(x, 0)),
    "clip": (lambda n, x: n.Clip(x, -1.0, 1.0), lambda x: np.clip(x, -1, 1)),
    "max": (lambda n, x: n.Max(x, n.Transpose(x)), lambda x: np.maximum(x, x.T)),
    "min": (lambda n, x: n.Min(x, n.Transpose(x)), lambda x: np.minimum(x, x.T)),
    "times zero": (lambda n, x: n.Mul(x, 0.0), lambda x: x * 0),
    "minus itself": (lambda n, x: n.Sub(x, x), lambda x: x - x),
    "equals itself": (lambda n, x: n.Equal(x, x), lambda x: x == x),
    "not less": (lambda n, x: n.Not(n.Less(x, 0.0)), lambda x: ~(x < 0)),
    "isnan": (lambda n, x: n.IsNaN(x), np.isnan),
    "to bool": (lambda n, x: n.Cast(x, to=9), lambda x: x.astype(bool)),
    "sign": (lambda n, x: n.Sign(x), np.sign),
    "softplus": (lambda n, x: n.Softplus(x), lambda x: np.logaddexp(x, 0)),
    "elu": (lambda n, x: n.Elu(x), lambda x: np.where(x > 0, x, np.expm1(x))),
    "hard sigmoid": (lambda n, x: n.HardSigmoid(x), lambda x: np.clip(x * 0.2 + 0.5, 0, 1)),
    "row max": (lambda n, x: n.ReduceMax(x, [1], keepdims=0), lambda x: x.max(1)),
    "column min": (lambda n, x: n.ReduceMin(x, [0], keepdims=0), lambda x: x.min(0)),
    "argmax": (lambda n, x: n.ArgMax(x, axis=1, keepdims=0), lambda x: x.argmax(1)),
    "argmin": (lambda n, x: n.ArgMin(x, axis=0, keepdims=0), lambda x: x.argmin(0)),
    "softmax": (
        lambda n, x: n.Softmax(x),
        lambda x: (e := np.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True),
    ),
    "matmul relu": (
        lambda n, x: n.Relu(n.MatMul(x, np.ones((38, 21), np.float32))),
        lambda x: np.maximum(x.sum(1, keepdims=True), 0).repeat(21, 1),
    ),
    "max pool": (
        lambda n, x: n.MaxPool(n.Reshape(x, [1, 38, 38]), kernel_shape=[2], pads=[1, 0]),
        lambda x: np.maximum(x, np.pad(x, [(0, 0), (1, 0)], "edge")[:, :-1])[None],
    ),
}


def _check_rounding(**options):
    net = Net()
    a, b = net.random(2, 9, 37) * np.float32(1e15)
    product = net.Mul(net.input(a), net.input(b))
    below = net.Sub(product, net.ReduceMax(product, [1]))
    np.testing.assert_array_equal(
        net.run(below, **options)[0], a * b - (a * b).max(1, keepdims=True)
    )
    peaks = a * b == (a * b).max(1, keepdims=True)
    np.testing.assert_array_equal(net.run(net.Softmax(product), **options)[0], peaks)


def _check(case, **options):
    net = Net()
    x = net.random(38, 38)
    x[[0, 1, 2, 2], [0, 37, 17, 20]] = np.nan
    x[[3, 4], [5, 36]] = np.inf
    x[5, 3] = x[6] = -np.inf
    build, oracle = CASES[case]
    with np.errstate(all="ignore"):
        expected = oracle(x)
    assert_close(net.run(build(net, net.input(x)), **options), [expected])


def test_fusion_does_not_change_rounding(any_cpu):
    _check_rounding()


@pytest.mark.parametrize("case", CASES)
def test_special_values(case, any_cpu):
    _check(case)


@pytest.mark.parametrize("case", CASES)
def test_special_values_on_each_device(case, ts_device):
    _check(case, devices=[ts_device], fallback=None)


def test_rounding_on_each_device(ts_device):
    _check_rounding(devices=[ts_device], fallback=None)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_small_integers_wrap_inside_a_kernel(dtype, ts_device):
    net = Net()
    a, b = net.rng.integers(1, np.iinfo(dtype).max, (2, 50), dtype)
    x, y = net.input(a), net.input(b)
    outputs = net.Less(net.Add(x, y), x), net.Cast(net.Mul(x, y), to=6), net.Mod(net.Sub(x, y), y)
    expected = [a + b < a, (a * b).astype(np.int32), (a - b) % b]
    assert_close(net.run(*outputs, devices=[ts_device], fallback=None), expected)


@pytest.mark.parametrize("length", [1, 37])
def test_arithmetic_on_booleans(length, ts_device):
    formulas = {"==": np.equal, "!=": np.not_equal, "<": np.less, ">=": np.greater_equal}
    a, b = (np.resize(x, length) for x in ([True, True, False, False], [False, True]))
    net = Net()
    net.check(net.Equal(net.input(a), net.input(b)), devices=[ts_device], fallback=None)
    for sign, oracle in formulas.items():
        source = f"def f(bool(N) A, bool(N) B) -> (O) {{ O(i) = A(i) {sign} B(i) }}"
        np.testing.assert_array_equal(tc.define(source, device=ts_device).f(a, b), oracle(a, b))
    x, y = (eager.Tensor(each).to(ts_device) for each in (a, b))
    assert_close([(x + y).np(), (x * y).np(), (x == y).np()], [a + b, a * b, a == b])


@pytest.mark.parametrize(
    ("pick", "formula", "term"),
    [
        ("min", "A(m, k) + B(k, n)", np.add),
        ("max", "A(m, k) * B(k, n)", np.multiply),
        ("min", "fabs(A(m, k) - B(k, n))", lambda a, b: abs(a - b)),
        ("max", "A(m, k) * B(k, n) - A(m, k) * A(m, k)", lambda a, b: a * b - a * a),
        ("min", "A(m, k) / B(k, n)", np.divide),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_extremes_of_inputs_that_are_read_many_times(pick, formula, term, any_cpu):
    """Finite inputs take a shorter way, where they can't make a NaN."""
    op = tc.define(f"def f(float(M, K) A, float(K, N) B) -> (O) {{ O(m, n) {pick}=! {formula} }}").f
    rng = np.random.default_rng(0)
    for x, y in itertools.product((0, 3e38, np.inf, -np.inf, np.nan), repeat=2):
        a, b = rng.standard_normal((45, 19), np.float32), rng.standard_normal((19, 43), np.float32)
        k = rng.choice([0, 7, 18])
        a[-1, k], b[k, -1] = x, y
        np.testing.assert_array_equal(op(a, b), getattr(np, pick)(term(a[..., None], b), axis=1))
