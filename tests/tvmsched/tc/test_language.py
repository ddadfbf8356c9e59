import math
import random
import re

import numpy as np
import pytest
import scipy.signal

import tvmsched as ts
from tests.nets import assert_close
from tvmsched import tc

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def one(body, inputs="float(N) A", outputs="O", **options):
    return tc.define(f"def f({inputs}) -> ({outputs}) {{ {body} }}", name="f", **options)


MATMUL = "def matmul(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }"


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_each_size_compiles_once_and_arrays_keep_their_kind(device, compiles):
    if not ts.device(device).exist:
        pytest.skip("there is no OpenCL device")
    matmul = tc.define(MATMUL, device=device).matmul
    for m in (3, 40, 3, 40):
        a, b = floats(m, 17), floats(17, 21)
        assert_close([matmul(a, b)], [a @ b])
    result = matmul(ts.array(a, device), ts.array(b, device))
    assert result.device == ts.device(device)
    assert_close([result.numpy()], [a @ b])
    into = np.zeros((40, 21), np.float32)
    assert matmul(a, b, outputs=into) is into
    assert_close([into], [a @ b])
    assert len(compiles) == 2


A = floats(11)
ZERO = np.float32([0])
RANGES = {
    "O(i) = A(2 * i)": A[::2],
    "O(i) = A(i - 2)": np.pad(A, (2, 0)),
    "O(i) = A(i + 2) - A(i)": A[2:] - A[:-2],
    "O(i) = A(N - 1 - i)": A[::-1],
    "O(i) = A(i / 3)": A.repeat(3),
    "O(i) = A(i % N) where i in 0:2 * N": np.tile(A, 2),
    "O(i) = A(i) where i in 2:5": np.pad(A[2:5], (2, 0)),
    "O(i) max=! A(3 * i + k) where k in 0:3": A[:9].reshape(3, 3).max(1),
    "O(i) +=! A(j) where j = i + k, k in 0:2": A[1:] + A[:-1],
    "O(i) = i * 0.5 where exists A(i)": np.arange(11, dtype=np.float32) / 2,
    "O(i) +=! pad(A(i + k - 1)) where i in 0:N, k in 0:3": np.convolve(A, np.ones(3, "f"), "same"),
    "O(i) = i > 0 && i <= N ? A(i - 1) : 0 where i in 0:N + 2": np.pad(A, 1),
    "O(i) = i < 1 || i > 3 ? A(i) : A(i - 1) where i in 0:N": np.r_[A[0], A[:3], A[4:]],
    "O(i, j) = j <= i ? A(i - j) : 0 where i in 0:N, j in 0:N": scipy.linalg.toeplitz(
        A, ZERO.repeat(11)
    ),
    "O *=! A(i)": A.prod(),
    "T() min=! A(i) O(i) = A(i) - T": A - A.min(),
    "O(i) = A(i) # a comment\n O(i) += A(i + 8); O(i)\n*=\n2": 2 * (A + np.pad(A[8:], (0, 8))),
    "O(i) = A(i) O(i) = O(N - 1 - i) O(i) max= A(k) where k in 0:2": A[::-1].clip(A[:2].max()),
    "O(i) +=! A(k) where i in 0:2, k in 0:0": ZERO.repeat(2),
}


@pytest.mark.parametrize("body", RANGES)
def test_ranges(body):
    assert_close([one(body)(A)], [np.asarray(RANGES[body])])


def test_a_window_and_declared_outputs():
    w, op = floats(4), one("O(i) +=! A(i + k) * W(k)", "float(N) A, float(K) W", "double(P) O")
    assert_close([op(A, w)], [np.correlate(A.astype(float), w)])
    assert op(A[:3], w).shape == (0,)
    with pytest.raises(ts.InputError, match="no value of i"):
        op(A[:2], w)
    assert_close([one("O(i) = A(i - 1)", outputs="float(N + 2) O")(A)], [np.pad(A, 1)])


def test_grouped_convolution_in_three_dimensions():
    op = one(
        "O(n, g, o, d, h, w) +=! I(n, g, c, d + kd, h + kh, w + kw) * W(g, o, c, kd, kh, kw)",
        "float(N, G, C, D, H, X) I, float(G, F, C, KD, KH, KW) W",
    )
    x, w = floats(1, 2, 3, 5, 6, 9), floats(2, 4, 3, 2, 3, 3)
    due = [[scipy.signal.correlate(x[0, g], each, "valid")[0] for each in w[g]] for g in range(2)]
    assert_close([op(x, w)], [np.float32([due])])


def test_outputs_that_later_statements_read_and_update():
    source = """
        def norm(float(N, C, H) I, float(C) before) -> (O, running, mean, int32(N, C, H) whole) {{
            mean(c) +=! I(rn, c, rh)
            mean(c) = mean(c) / (N * H)
            running(c) = (1 - {rate}) * before(c) + {rate} * mean(c)
            spread(c) +=! (pow(I(n, c, h) - running(c), 2) + {least}) / (N * H)
            O(n, c, h) = (I(n, c, h) - running(c)) * rsqrt(spread(c))
            whole(n, c, h) = int32(O(n, c, h) + {rate})
        }}
    """
    x, before = floats(6, 4, 50), floats(4)
    results = tc.define(source, name="norm", constants={"rate": 0.25, "least": 1e-5})(x, before)
    running = 0.75 * before + 0.25 * (mean := x.mean((0, 2)))
    out = (rest := x - running[:, None]) / np.sqrt((rest**2 + 1e-5).mean((0, 2)))[:, None]
    assert_close(results, [out, running, mean, (out + 0.25).astype(np.int32)])


def test_scalars_and_several_outputs(compiles):
    op = one(
        "S +=! A(i) O(i) = alpha * A(s * i) + S / N", "float(N) A, float alpha, int32 s", "S, O"
    )
    for alpha, step in ((2, 1), (0.5, 1), (3.0, 4)):
        assert_close(op(A, alpha, step), [A.sum(), alpha * A[::step] + A.mean()])
    assert len(compiles) == 2


def test_types_and_operators():
    a, b = np.int32([7, -7, 7, -7, -(1 << 31)]), np.int32([2, 2, -2, -2, -1])
    body = """
        Q(i) = A(i) / B(i)  R(i) = A(i) % B(i)  L(i) = !(A(i) > 0) || B(i) == 2 && i < 1
        C(i) = uint8(B(i) * 1.75 + 9) + 1  H(i) = half(B(i)) / 4  T +=! A(i) > 0
    """
    results = one(body, "int32(N) A, int32(N) B", "Q, R, L, C, H, T")(a, b)
    due = (
        np.int32([3, -3, -3, 3, -(1 << 31)]),
        np.int32([1, -1, 1, -1, 0]),
        np.bool([1, 1, 0, 1, 1]),
    )
    assert_close(results, [*due, np.uint8([13, 13, 6, 6, 8]), np.float16(b / 4), np.int32(2)])


def test_functions():
    x = np.float32([0.1, 0.5, 0.75, np.nan])
    names = (
        "acos asin atan atanh cbrt ceil cos cosh exp exp2 expm1 log log2 log10 log1p sqrt tan tanh"
    )
    due = {f"{name}(x)": getattr(np, name)(x) for name in names.split()}
    due |= {"lgamma(x)": scipy.special.gammaln(x), "tgamma(x)": scipy.special.gamma(x)}
    due |= {"erfc(x + 6) * 1e18": scipy.special.erfc(x + 6) * 1e18}
    due |= {"erfc(x)": scipy.special.erfc(x), "rsqrtf(x)": x**-0.5, "pow(x, 2.5)": x**2.5}
    due |= {"fmax(x, 0.6)": np.fmax(x, 0.6), "max(x, 0.6)": np.maximum(x, 0.6), "x * 0": x * 0}
    due |= {"fmin(x * x, 1 - x)": np.fmin(x * x, 1 - x), "round(-x)": -np.floor(x + 0.5)}
    due |= {"atan2(x, 2)": np.atan2(x, 2), "hypot(x, 2)": np.hypot(x, 2), "fmod(x, 0.3)": x % 0.3}
    due |= {
        "copysign(x, -1)": -x,
        "fabs(-x)": x,
        "isnan(x)": x != x,
        "sin(M_PI * x)": np.sin(math.pi * x),
    }
    names = "asinh sinh floor trunc rint isinf".split()
    due |= {f"{name}(3 * x)": getattr(np, name)(3 * x) for name in names}
    due |= {"acosh(x + 1)": np.acosh(x + 1), "exp10(x)": 10**x, "fma(x, x, 2)": x * x + 2}
    due |= {"fdim(x, 0.3)": (x - 0.3).clip(0), "sigmoid(x)": scipy.special.expit(x)}
    body = " ".join(f"O{i}(i) = {each} where x = A(i)" for i, each in enumerate(due))
    assert_close(one(body, outputs=", ".join(f"O{i}" for i in range(len(due))))(x), due.values())


def test_indices_and_divisors_from_data_are_checked():
    take = one("O(i) = I(i) < 0 ? 0 : A(I(i))", "float(N) A, int64(M) I")
    assert_close([take(A, [3, -5, 10])], [np.float32([A[3], 0, A[10]])])
    with pytest.raises(ts.InputError, match=r"index 11 is out of range for an axis of size 11"):
        take(A, [3, 11, 0])
    with pytest.raises(ts.InputError, match="divided by zero"):
        one("O(i) = 6 / I(i)", "int32(N) I")([1, 0])


MISTAKES = {
    "O(i) = A(i) * A(§k)": "must be reduced",
    "O(i) §+= A(i)": "no value yet",
    "O(§i) +=! A(i + k)": "ambiguous",
    "O(i) = §tanhh(A(i))": "did you mean tanh",
    "O(i) = §A(i, i)": "takes 1 subscripts",
    "O(i) = A(§i + 1) where i in 0:N": "from 1 to 11",
    "O(i) = A(§i * i) where exists A(i)": "from 0 to 100",
    "O(i) = A(§A(i))": "must be an integer",
    "O(i, §i) = A(i)": "index of its own",
    "§A(i) = 1": "can't be written",
    "O(i) = A(i) + §* 2": "can't come here",
    "O(i) = §T(i) T(i) = A(i)": "read before",
    "O(i) = A(i) * §x where x = x": "refers to itself",
}


@pytest.mark.parametrize("marked", MISTAKES)
def test_mistakes_are_pointed_at(marked):
    source = f"def f(float(N) A) -> (O) {{\n{marked.replace('§', '')}\n}}"
    with pytest.raises(ts.Error, match=f"line 2: .*{MISTAKES[marked]}") as caught:
        tc.define(source).f(A)
    line, caret = str(caught.value).splitlines()[-2:]
    assert line[caret.index("^")] == marked.partition("§")[2][0]


def test_bad_calls():
    matmul = tc.define(MATMUL, name="matmul")
    for call, message in (
        (lambda: matmul(floats(2, 3), floats(4, 5)), "B has size 4, but it must be 3"),
        (lambda: matmul(floats(2, 3)), "takes 2 inputs"),
        (lambda: matmul(floats(2, 2), np.eye(2)), "float64"),
        (lambda: matmul(floats(2, 2), floats(2, 2), outputs=floats(2)), r"is float32\[2, 2\]"),
        (lambda: matmul(floats(2, 2), floats(2, 2), options="fast"), "no preset"),
        (lambda: tc.define(MATMUL, name="other"), "but: matmul"),
        (lambda: one("O(i) = W(i)", "float(W) W"), "both a size and a tensor"),
        (lambda: tc.define(MATMUL, constants={}), "braces"),
    ):
        with pytest.raises(ts.Error, match=message):
            call()


def test_sources_that_are_too_large():
    doubling = ", ".join(f"x{i + 1} = x{i} + x{i}" for i in range(60))
    for body in (
        f"O(i) = {'-(' * 9000}A(i){')' * 9000}",
        f"O(i) = {'A(i) + ' * 90000} 1",
        f"O(i) = x60 where x0 = A(i), {doubling}",
        "O(i) = A(i) " * 600,
        "O(i, j) = 1 where i in 0:99999999999, j in 0:99999999999",
    ):
        with pytest.raises(ts.Error):
            one(body)(A)


def test_a_long_chain_of_statements():
    op = one("O(i) = A(i) " + "O(i) = O(i) * 0.5 + A(i) " * 200)
    assert_close([op(A)], [2 * A])


def check_mutant(seed, runs):
    rng = random.Random(seed)
    words = re.findall(r"[\w.]+|[-+*<>=!&|]+|\S", rng.choice([*RANGES, *MISTAKES]).replace("§", ""))
    spare = (
        "A O N i k 0 1 -1 2.5 1e99 ( ) , : ? / % - * < ! && = +=! min= where in pad bool int8 exp"
    )
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(words))
        words[at : at + rng.randint(0, 1)] = rng.sample(spare.split(), rng.randint(0, 1))
    try:
        op = one(" ".join(words))
        assert not runs or isinstance(op(A), np.ndarray)
    except ts.Error as error:
        assert "^" in str(error)  # noqa: PT017  (either outcome is allowed)


def test_mutants_give_results_or_our_errors():
    for seed in range(1500):
        check_mutant(seed, runs=seed < 200)
