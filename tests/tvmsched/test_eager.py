"""Eager tensors against NumPy. `pytorch/test_eager_gradients.py` has their gradients."""

import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvmsched as ts
from tvmsched import eager
from tvmsched.eager import Tensor

BINARY = "add sub mul truediv floordiv mod pow lt ge eq ne and_ xor".split()
DTYPES = "float32 float64 int32 int64 int8 uint8 bool".split()


def same(found, due):
    rtol = {2: 2e-3, 4: 2e-6, 8: 1e-13}.get(due.dtype.itemsize) if due.dtype.kind == "f" else 0
    np.testing.assert_allclose(found.np(), due, rtol=rtol, atol=rtol, strict=True)


def _random(rng, shape, dtype):
    return np.array(
        rng.uniform(1, 6, shape) * (1 if "u" in dtype else rng.choice([-1, 1], shape)), dtype
    )


@pytest.mark.parametrize("seed", range(12))
def test_arithmetic_has_numpys_types_and_shapes(seed):
    rng = np.random.default_rng(seed)
    for name in rng.choice(BINARY, 8):
        shape = rng.integers(1, 20, rng.integers(3))
        a = _random(rng, shape, rng.choice(DTYPES))
        b = _random(
            rng, np.where(rng.random(len(shape)) < 0.3, 1, shape)[seed % 3 :], rng.choice(DTYPES)
        )
        pair = [a, [b, b, 3, 2.5, True][rng.integers(5)]][:: rng.choice([-1, 1])]
        pair[1] = abs(pair[1]) if name == "pow" else pair[1]
        given, function = (
            [Tensor(x) if hasattr(x, "shape") else x for x in pair],
            getattr(operator, name),
        )
        try:
            with np.errstate(all="ignore"):
                due = np.asarray(getattr(np, UFUNCS.get(name, name))(*pair))
        except TypeError:
            with pytest.raises(ts.InputError):
                function(*given)
        else:
            same(function(*given), due)
            # Again, on other values, which now goes by the quick path.
            pair = [np.flip(x) if hasattr(x, "shape") else x for x in pair]
            same(function(*(Tensor(x) if hasattr(x, "shape") else x for x in pair)), np.flip(due))


UFUNCS = {"sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"}
UFUNCS |= {"lt": "less", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"}
UFUNCS |= {"and_": "bitwise_and", "xor": "bitwise_xor"}


def test_numbers_that_python_takes_as_equal():
    x = Tensor(np.int32([1, 2]))
    for number in (1, 1.0, True, 2, 1) * 2:
        same(x * number, x.np() * number)
    for base in (3, 4):
        assert (Tensor([base]) ** 2).item() == base * base
    y = Tensor(np.float32([1, 1]))
    for zero in (0.0, -0.0) * 2:
        assert (y / zero).np()[0] == np.copysign(np.inf, zero)
    same(Tensor([1.0, -7.0, 1.0]) // np.array([0.1, 2, np.inf]), np.array([9.0, -4, 0]))


def test_functions_and_reductions():
    x = np.random.default_rng(0).uniform(-1, 1, (3, 4, 5))
    for name in "abs sign exp log1p sin tanh asin floor round isnan".split():
        same(getattr(Tensor(x), name)(), getattr(np, name)(x))
    same(np.sqrt(Tensor(np.int32([4, 5]))), np.sqrt(np.int32([4, 5])))
    same(x - Tensor(x), x * 0)
    whole = (x * 100).astype(np.int8)
    for data, name, axis, keepdims in (
        (x, "sum", None, False),
        (x, "mean", (0, -1), True),
        (x, "max", 1, False),
        (x, "std", 0, False),
        (x, "argmin", 1, False),
        (whole, "argmax", None, True),
        (whole, "sum", -1, False),
        (whole, "mean", None, False),
        (whole[:0], "prod", 0, False),
        (whole > 90, "any", 2, False),
        (whole > 0, "min", 2, False),
    ):
        due = np.asarray(getattr(data, name)(axis, keepdims=keepdims))
        same(getattr(Tensor(data), name)(axis, keepdims), due)


def test_subscripts_and_shapes():
    t = Tensor(x := np.arange(120.0).reshape(4, 5, 6))
    s = np.s_
    for key in (
        1,
        -1,
        s[1:3],
        s[::-1],
        s[3:0:-2],
        s[..., None, 1],
        s[1, 2, 3],
        s[2:2],
        s[:, [4, -5]],
    ):
        same(t[key], np.asarray(x[key]))
    same(t.reshape(-1, 3).T, x.reshape(-1, 3).T)
    same(t.transpose(1, 2, 0), x.transpose(1, 2, 0))
    same(Tensor([2.0]).broadcast_like(t), np.full(x.shape, 2.0))
    same(eager.concatenate([t, x[:, :2]], 1), np.concatenate([x, x[:, :2]], 1))
    same(eager.where(t > 7, t, 0), np.where(x > 7, x, 0))
    assert [float(each) for each in t[0, 0]] == list(x[0, 0])


@pytest.mark.parametrize("device", ["cpu", "cpu:1", "opencl"])
def test_products(device):
    if not ts.device(device).exist:
        pytest.skip("there is no OpenCL device")
    rng = np.random.default_rng(0)
    for m, k, n in ((2, 5, 27), (27, 16, 2), (16, 27, 16)):
        a, b = rng.standard_normal((m, k)), rng.standard_normal((k, n))
        for found in (
            Tensor(a, device) @ b,
            eager.mm_nt(Tensor(a, device), Tensor(b.T, device)),
            Tensor(a.T, device).mm_tn(b),
        ):
            assert found.device == ts.device(device)
            same(found, a @ b)


def test_new_sizes_numbers_and_slices_compile_nothing(compiles):
    def work(n):
        t = Tensor(x := np.arange(n * (n + 3), dtype=np.uint32).reshape(n, -1))
        same(((t + n) * t)[n // 2 :].sum(1), ((x + n) * x)[n // 2 :].sum(1))

    work(5)
    count = len(compiles)
    for n in range(6, 60):
        work(n)
    assert len(compiles) == count


def test_a_deep_chain(compiles):
    a = c = Tensor(np.ones((1, 1)))
    for _ in range(10_000):
        c = c * 1.0001
    np.testing.assert_allclose(c.grad(a)(Tensor([[2.0]])).np(), [[2 * 1.0001**10_000]])
    assert len(compiles) <= 2
    with eager.no_grad():
        d = a * 2
    with pytest.raises(ts.InputError, match="no record"):
        d.grad(a)
    assert (d * a).grad(a)().item() == 2


@pytest.mark.requires_device("opencl")
def test_tensors_stay_on_opencl(transfers):
    t = Tensor(x := np.linspace(0, 1, 35, dtype=np.float32).reshape(5, 7)).to("opencl")
    transfers.clear()
    result = (t[1:] * 2).sum(0)
    assert max(transfers) < result.size * 4 * 2  # only sizes and numbers
    same(result, (x[1:] * 2).sum(0))
    with pytest.raises(ts.InputError, match="index 9 is out of range"):
        t[[9]]
    with pytest.raises(ts.InputError, match="cpu:0 and opencl:0"):
        t + t.cpu()
    with pytest.warns(ts.FallbackWarning, match="serial"):
        found = t[[1, 1]].grad(t)()
    assert (found.device, found.np()[:3, 0].tolist()) == (t.device, [0, 2, 0])


def test_copies_and_dlpack():
    t = Tensor(x := np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3)))
    x[:] = t.np()[:] = 0
    for copy in (np.from_dlpack(t), pickle.loads(pickle.dumps(t)).np(), Tensor(ts.array(t)).np()):
        assert copy.tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.warns(ts.FallbackWarning, match="cuda:99 is absent"):
        assert t.cuda(99).device == ts.device("cpu")


def test_threads():
    def count(start):
        total = Tensor([float(start)])
        for _ in range(2000):
            total = total + 1
        return total.item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count, range(8))) == list(range(2000, 2008))


def test_jit(compiles):
    rng, calls = np.random.default_rng(0), []
    w, x = Tensor(rng.standard_normal((6, 4))), rng.standard_normal((5, 6))
    shift = eager.jit(lambda y: y + 1)

    @eager.jit(threads=1)
    def layer(x, scale):
        calls.append(scale)
        y = shift(x[1:] @ w).tanh() * scale
        return {"y": y, "slope": y.sum().grad(x)()}

    for given in (x, 2 * x):
        y = np.tanh(given[1:] @ w.np() + 1)
        result = layer(given, scale=3)
        same(result["y"], 3 * y)
        same(result["slope"], np.pad(3 * (1 - y * y) @ w.np().T, [(1, 0), (0, 0)]))
    assert (calls, len(compiles)) == ([3], 1)
    assert {"add_2", "tanh_3"} & {name for step in layer.placement for name in step.nodes}
    assert len(layer.placement) < len(layer.placement.pins) / 2 + 1
    same(result["y"].grad(w)(), given[1:].T @ (3 * (1 - y * y)))
    with pytest.raises(ts.InputError, match="no value while jit traces"):
        eager.jit(lambda x: x if x.sum() > 0 else -x)(x)


@pytest.mark.requires_device("opencl")
def test_jit_on_opencl_and_the_cpu():
    x = np.linspace(-1, 1, 40)
    mixed = eager.jit(lambda x: (x * 2).exp().cpu() + 1)
    same(mixed(Tensor(x, "opencl")), np.exp(x * 2) + 1)
    assert mixed.placement.pins == {"multiply_0": "opencl:0", "exp_1": "opencl:0", "add_2": "cpu:0"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t: t + np.ones(4), "don't broadcast"),
        (lambda t: t @ t, r"matmul can't take int8\[2, 3\], int8\[2, 3\]"),
        (lambda t: t + 1000, "not a value of int8"),
        (lambda t: t // 0, "divided by zero"),
        (lambda t: t + "a", "holds bools, integers or floats"),
        (lambda t: t.reshape(4, -1), "can't take the shape"),
        (lambda t: t.sum(2), "bad axis"),
        (lambda t: t[2], "out of range"),
        (lambda t: t[0, 0, 0], "too many"),
        (lambda t: t[0.5], "bad subscript"),
        (lambda t: t[t > 0], "of integers"),
        (lambda t: t[:0].max(), "empty"),
        (lambda t: t.broadcast_to((3, 3)), "doesn't broadcast"),
        (lambda t: (t + t).grad(t), "float Tensor"),
        (lambda t: bool(t), "not a single number"),
        (lambda t: eager.jit(abs, device="cpu"), "no option 'device'"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ts.InputError, match=message):
        mistake(Tensor(np.ones((2, 3), np.int8)))
