import ml_dtypes
import numpy as np
import onnx
import pytest

import tvmsched as ts
from schedules import hardware
from schedules.cpu import contraction, tiling
from schedules.nest import volume
from tests.nets import Net, assert_close
from tests.random_graphs import RandomNet
from tvmsched import tc


@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions(seed, any_cpu):
    net = RandomNet(seed)
    shape = (net.pick((1, 2, 3)), *net.sizes(1), *net.sizes(net.pick((1, 2, 2, 2, 3)), 17))
    x, shape = net.conv(net.input(shape), shape)
    # The second sees the layout that the first chose.
    net.check(net.Relu(net.conv(net.Relu(x), shape)[0]))


@pytest.mark.parametrize("seed", range(10))
def test_random_matmuls(seed, any_cpu):
    net = RandomNet(seed)
    shape = (*net.sizes(net.pick((0, 0, 1, 2)), 4), *map(int, net.rng.integers(1, 200, 2)))
    x, shape = net.matmul(net.input(shape), shape)
    net.check(net.activation(net.Add(x, net.random(shape[-1])), shape)[0])


@pytest.mark.parametrize("rows", [(2,), (17,), (3, 11), (9, 1, 2)], ids=str)
def test_few_rows_are_packed_rather_than_a_large_input(rows, any_cpu, cache_dir, monkeypatch):
    packed, pack = [], contraction._pack
    monkeypatch.setattr(contraction, "_pack", lambda *x: packed.append(x[0].n) or pack(*x))
    net = Net()
    x = net.input((*rows, 141))
    for shape in ((203, 141), (150, 203)):
        x = net.Tanh(net.MatMul(x, net.Transpose(net.input(net.weight(*shape)))))
    net.check(x)
    assert len(packed) == 2
    assert all(volume(columns) <= np.prod(rows) for columns in packed)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 1531), (1531, 1009)),
        ((211, 2053), (2053, 131)),
        ((997, 61), (61, 1)),
        ((37,), (3, 37, 19)),
        ((3, 19, 37), (37,)),
        ((70001,), (70001,)),
        ((23, 1), (1, 29)),
        ((5, 0), (0, 7)),
    ],
)
@pytest.mark.parametrize("constant", [True, False])
def test_extreme_matmuls(a, b, constant):
    net = Net()
    left, right = net.random(*a), net.random(*b)
    result = net.run(net.MatMul(net.input(left), right if constant else net.input(right)))
    assert_close(result, [np.asarray(left.astype(float) @ right, np.float32)])


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "int64"])
def test_matmul_of_other_types(dtype):
    net = Net()
    left, right = (net.rng.integers(-3, 4, shape).astype(dtype) for shape in ((13, 70), (70, 21)))
    np.testing.assert_array_equal(net.run(net.MatMul(net.input(left), right))[0], left @ right)


@pytest.mark.parametrize(
    ("stride", "size", "kernel"), [(1, 7, 3), (2, 14, 3), (1, 19, 5), (2, 9, 7)]
)
def test_depthwise_in_a_network(stride, size, kernel, any_cpu):
    net = Net()
    x = net.Conv(net.input((2, 5, size, size)), net.weight(43, 5, 1, 1))
    options = {"group": 43, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
    x = net.Clip(
        net.Conv(x, net.weight(43, 1, kernel, kernel), net.random(43), **options), 0.0, 6.0
    )
    net.check(net.Conv(x, net.weight(6, 43, 1, 1)))


@pytest.mark.parametrize(
    ("channels", "taps", "stride"), [(9, 3, 1), (9, 4, -1), (5, 7, 2), (1, 3, 1), (2, 2, 2)]
)
def test_windows_along_rows_of_channels_first_images(channels, taps, stride, any_cpu):
    """With few channels it is the image that is packed. A negative stride mirrors the window."""
    net, step = Net(), abs(stride)
    x, w = net.random(channels, 17, 39), net.random(21, channels, taps, taps)
    tap = "x" if stride > 0 else "K - 1 - x"
    conv = tc.define(f"""def f(float(C, H, W) I, float(M, C, K, K) F) -> (O) {{
        O(m, h, w) +=! I(c, {step} * h + y, {step} * w + {tap}) * F(m, c, y, x)
    }}""").f
    windows = np.lib.stride_tricks.sliding_window_view(x, (taps, taps), (1, 2))
    due = np.einsum("chwyx,mcyx->mhw", windows[:, ::step, ::step, :, :: np.sign(stride)], w)
    assert_close([conv(x, w)], [due])


def test_an_epilogue_that_mixes_rows_and_columns():
    net = Net()
    product = net.MatMul(net.input((6, 9)), net.weight(9, 35))
    net.check(net.Add(net.Reshape(product, [10, 21]), net.random(21)))


def test_tiles_fit_the_registers_and_blocks_the_cache():
    rng = np.random.default_rng(0)
    for isa in hardware.INSTRUCTION_SETS.values():
        cpu = hardware.Cpu(isa)
        for m, n, k in rng.integers(1, 5000, (50, 3)).tolist():
            tiles = tiling.choose(tiling.Sizes(1, m, n, k, 4, m, 4 * k, 1), cpu, cpu.lanes(4))
            assert (tiles.rows + 1) * tiles.vectors + 1 <= isa.registers
            assert tiles.block_tiles * tiles.rows * tiles.block_k * 4 <= cpu.l2_bytes


@pytest.mark.parametrize(("m", "k", "n"), [(40, 17, 21), (9, 33, 70)])
def test_a_gpu_stores_nothing_past_a_ragged_edge(m, k, n):
    if not ts.device("opencl").exist:
        pytest.skip("there is no OpenCL device")
    net = Net()
    # Later results lie just after the product in the arena.
    x, w = net.input((m, k)), net.input((k, n))
    products = [net.MatMul(net.Add(x, float(i)), w) for i in range(3)]
    net.check(net.Concat(*products, axis=0), pin={"*": "opencl"}, fallback=None)


@pytest.mark.parametrize(("size", "groups", "stride"), [(4, 9, 1), (8, 5, 2), (2, 16, 1)])
def test_groups_of_a_few_channels(size, groups, stride, any_cpu):
    net, channels = Net(), size * groups
    x = net.Conv(net.input((2, 5, 11, 19)), net.weight(channels, 5, 1, 1))
    window = {"group": groups, "pads": [1] * 4, "strides": [stride] * 2}
    y = net.Relu(net.Conv(x, net.weight(channels, size, 3, 3), net.random(channels), **window))
    net.check(net.Conv(y, net.weight(3, channels, 1, 1)), net.GlobalMaxPool(x))


def test_a_depthwise_convolution_after_a_shuffle(any_cpu):
    net = Net()
    x = net.Conv(net.input((1, 5, 9, 9)), net.weight(58, 5, 1, 1))
    x = net.Transpose(net.Reshape(x, np.array([1, 2, 29, 9, 9])), perm=[0, 2, 1, 3, 4])
    x = net.Reshape(x, np.array([1, 58, 9, 9]))
    x = net.Conv(x, net.weight(58, 1, 3, 3), net.random(58), group=58, pads=[1] * 4)
    net.check(net.Conv(x, net.weight(7, 58, 1, 1)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rows", [1, 50])
def test_weights_of_16_bits_stay_so(dtype, rows, any_cpu):
    net = Net()
    x, weights = net.random(rows, 1500), net.weight(500, 1500).astype(dtype)
    wide = net.Cast(weights, to=onnx.TensorProto.FLOAT)
    model = ts.compile(net.model(net.Gemm(net.input(x), wide, transB=1)))
    assert_close(model(x), [x @ weights.astype(np.float32).T])
    assert weights.nbytes <= model.memory["cpu:0"] < 1.4 * weights.nbytes
