import numpy as np
import pytest
from tvm import te, tirx, topi

import schedules.cpu
import tvmsched as ts
from schedules import hardware
from schedules.program import Argument
from tests.nets import Net, assert_close
from tests.random_graphs import RandomNet
from tvmsched.codegen import llvm
from tvmsched.codegen.formulas import Formulas


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs(seed, any_cpu):
    net = RandomNet(1000 + seed)
    net.check(*net.grow(2 + seed % 6))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((1_000_003,), [0]), ((100_003, 5), [0]), ((3, 200_003), [1]), ((67, 33, 301), [0, 2])],
)
@pytest.mark.parametrize("operator", ["Sum", "Max"])
def test_long_reductions_to_few_outputs(shape, axes, operator, any_cpu):
    net = Net()
    x = net.random(*shape) + 1
    x.flat[-1] = 100  # in the remainder of every split
    result = net.run(getattr(net, f"Reduce{operator}")(net.input(x), axes, keepdims=0))
    expected = getattr(np, operator.lower())(x.astype(float), tuple(axes))
    assert_close(result, [np.asarray(expected, np.float32)])


@pytest.mark.parametrize("shape", [(3, 197), (67, 1031), (1, 70001), (300, 3)])
def test_softmax_and_layer_norm(shape, any_cpu):
    net = Net()
    x = net.input(shape)
    net.check(net.Softmax(x), net.LayerNormalization(x, *net.random(2, shape[1])))


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_transposes(dtype, any_cpu):
    net = Net()
    x = net.rng.integers(100, size=(67, 3, 301)).astype(dtype)
    (result,) = net.run(net.Transpose(net.input(x), perm=[2, 1, 0]))
    np.testing.assert_array_equal(result, x.T)


def test_layer_norm_far_from_zero():
    net = Net()
    x = net.random(4, 768) + 1000
    (result,) = net.run(net.LayerNormalization(net.input(x), np.ones(768, np.float32)))
    exact = (x - x.mean(1, float, keepdims=True)) / x.std(1, float, keepdims=True)
    np.testing.assert_allclose(result, exact, atol=5e-4)  # the mean itself rounds to 6e-5


def test_a_long_chain_of_shared_values():
    net = Net()
    x = net.input((5, 19))
    for _ in range(40):
        x = net.Add(net.Mul(x, net.Sigmoid(x)), net.Tanh(x))
    net.check(x)


@pytest.mark.parametrize("is_gathered", [False, True])
def test_a_chain_of_views(is_gathered, ts_device):
    """Inlined, each view would repeat the index several times over, and this would never end."""
    net = Net()
    x = net.input((6, 8, 10, 4))
    for shape in [(4, 10, 6, 8), (5, 12, 4, 8), (16, 3, 10, 4)] * 3:
        x = net.Transpose(net.Reshape(x, list(shape)), perm=[2, 0, 3, 1])
    x = net.Gather(x, net.input(np.array([3, 0, -1, 3, 7])), axis=1) if is_gathered else x
    net.check(x, devices=[ts_device], fallback=None)


@pytest.fixture
def built(cache_dir, monkeypatch):
    """LLVM's text of each function."""
    texts, build = [], llvm.build

    def record(*given):
        texts.append((module := build(*given)).inspect_source("ll"))
        return module

    monkeypatch.setattr(llvm, "build", record)
    return texts


def test_a_long_formula_of_a_transpose_is_not_unrolled_further(built):
    """Four vectors at once, on both sides of a square tile, would take half a minute to compile."""
    net = Net()
    net.check(net.Tanh(net.Transpose(net.input((128, 192)))))
    lanes = hardware.host_cpu().lanes(4)
    assert 0 < max(text.count("fdiv") for text in built) <= lanes


def test_a_division_by_a_symbolic_size_ignores_signs(monkeypatch, cache_dir):
    lowered, hide = [], llvm._hide_divisions
    monkeypatch.setattr(llvm, "_hide_divisions", lambda x: lowered.append(x.script()) or hide(x))
    net = Net()
    x = net.input((2, 3, 9, 9), "x", ["n", "c", "h", "w"])
    net.check(net.MatMul(x, x))
    assert any("T.Div(task" in text for text in lowered)
    assert not any("rmod" in text for text in lowered)


@pytest.mark.parametrize("operator", ["Pad", "GatherElements"])
def test_a_chain_of_reflections_or_look_ups(operator):
    net = Net()
    x = net.input((6, 8))
    for i in range(12):
        if operator == "Pad":
            x = net.Pad(x, [1, 2, 2, 1], mode="reflect")
        else:
            x = net.GatherElements(x, net.input(net.rng.integers(-6, 6, (6, 8))), axis=i % 2)
    net.check(x)


def test_concatenating_hundreds_of_tensors():
    net = Net()
    net.check(net.Concat(*(net.input((2, 1 + i % 3)) for i in range(300)), axis=1))


def _stencil(x):
    return te.compute((998, 1000), lambda i, j: tirx.exp(x[i, j] - x[i + 2, j]) * x[i + 1, j])


@pytest.mark.parametrize("define", [_stencil, topi.sum, topi.nn.softmax, topi.transpose])
def test_any_tensor_expression_is_parallel_and_vectorised(define):
    isa = hardware.INSTRUCTION_SETS["avx2"]
    x = te.placeholder((1000, 1000))
    phase = schedules.cpu.schedule([Argument(x)], [define(x)], hardware.Cpu(isa)).phases[0]
    code = llvm.build(
        {"kernel": llvm.Function.of(phase, isa, Formulas().slot).code}, isa
    ).inspect_source("asm")
    assert phase.tasks >= 32
    assert "%ymm" in code
    assert "expf" not in code


@pytest.mark.parametrize(
    ("shape", "axes"), [((1_000_000, 3), [0]), ((3, 1_000_000), [0, 1]), ((40_000, 600), [0])]
)
def test_a_long_sum_does_not_drift(shape, axes):
    """The bound is that of the longest run that stays in float32."""
    net = Net()
    x = np.full(shape, 0.1, np.float32)
    (total,) = net.run(net.ReduceSum(net.input(x), np.array(axes), keepdims=0))
    np.testing.assert_allclose(total, x.sum(tuple(axes), np.float64), rtol=2e-5)


@pytest.mark.parametrize("rows", [1030, 5000])
def test_a_vector_times_a_large_matrix_at_an_odd_address(rows, any_cpu):
    net = Net()
    matrix = np.frombuffer(bytearray(rows * 700 * 4 + 3), np.float32, offset=3).reshape(rows, 700)
    matrix[:] = net.random(rows, 700)
    x, bias = net.random(1, rows), net.random(700)
    model = ts.compile(net.model(net.Add(net.MatMul(net.input(x), net.input(matrix)), bias)))
    assert_close(model(x, matrix), [(x.astype(float) @ matrix + bias).astype(np.float32)])
    assert model._bind([x, matrix], {})[1] is matrix
