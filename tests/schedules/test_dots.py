from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import scipy.signal
from tvm import tirx

import tvmsched as ts
from schedules import hardware
from schedules.cpu import amx, dots, winograd
from tests import networks
from tests.nets import Net, assert_close, reference
from tvmsched.compiler import objects


def _emulated(dot, total, a, b, lanes):
    """As Intel's manual defines the instructions."""
    bits = 32 // dot.steps

    def part(word, dtype, step):
        unsigned = tirx.reinterpret(f"uint32x{lanes}", word) >> tirx.const(step * bits, "uint32")
        narrow = tirx.reinterpret(f"{dtype}x{lanes}", unsigned.astype(f"uint{bits}x{lanes}"))
        return narrow.astype(f"int32x{lanes}")

    return sum((part(a, dot.a_type, i) * part(b, dot.b_type, i) for i in range(dot.steps)), total)


@pytest.fixture(params=["amx", "avx512vnni", "avx2", "neon"])
def each_dot(request, monkeypatch, cache_dir):
    host, isa = hardware.host_instruction_sets(), hardware.INSTRUCTION_SETS[request.param]
    if isa not in host:
        plain = hardware.Cpu(host[0]).without_tiles().isa
        isa = replace(plain, vector_bytes=isa.vector_bytes, registers=isa.registers, dot=isa.dot)
        monkeypatch.setattr(dots.Dot, "instruction", _emulated)
    monkeypatch.setattr(hardware, "host_cpu", lambda: hardware.Cpu(isa, 4 << 10, 32 << 10))


def _bytes(net, dtype, *shape):
    """Many at the ends of the range, where an instruction might saturate."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return net.rng.integers(low - 200, high + 200, shape).clip(low, high).astype(dtype)


TYPES = [(np.uint8, np.int8), (np.int8, np.uint8)]


@pytest.mark.parametrize(("left", "right"), TYPES)
@pytest.mark.sampled(5)
def test_matrix_products(left, right, each_dot):
    net, outputs, expected = Net(), [], []
    for m, k, n in ((1, 64, 33), (50, 37, 3), (29, 1028, 70)):
        a, b = _bytes(net, left, 2, m, k), _bytes(net, right, k, n)
        zeros = _bytes(net, left, m), _bytes(net, right, n)
        operands = (net.input(a), net.input(b) if n == 3 else b, net.input(zeros[0]), zeros[1])
        outputs.append(net.MatMulInteger(*operands))
        expected.append((a.astype(int) - zeros[0][:, None]) @ (b.astype(int) - zeros[1]))
    for result, due in zip(net.run(*outputs), expected, strict=True):
        np.testing.assert_array_equal(result, due)


@pytest.mark.parametrize(("left", "right"), TYPES)
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (12, 2)])
@pytest.mark.sampled(5)
def test_convolutions(left, right, channels, groups, each_dot):
    net, each = Net(), channels // groups
    x, w = _bytes(net, left, 1, channels, 9, 11), _bytes(net, right, 20, each, 3, 3)
    zeros = left(9), _bytes(net, right, 20)
    (result,) = net.run(net.ConvInteger(net.input(x), w, *zeros, group=groups, pads=[1] * 4))
    padded = np.pad(x[0].astype(int) - 9, [(0, 0), (1, 1), (1, 1)]).reshape(groups, each, 11, 13)
    for o, kernel in enumerate(w.astype(int) - zeros[1][:, None, None, None]):
        due = scipy.signal.correlate(padded[o * groups // 20], kernel, "valid", "direct")
        np.testing.assert_array_equal(result[0, o], due[0])


def _rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def test_bfloat16_rounds_the_factors_and_nothing_else(tmp_path, monkeypatch, cache_dir):
    """A CPU without the instruction stays in float32."""
    rounds = hardware.host_cpu_for(1, "bfloat16").isa.rounds
    each, net = _rounded if rounds else lambda x: x, Net()
    x, w, bias = net.random(2, 37, 70), net.weight(70, 50), net.random(50)
    image, filters = net.random(1, 6, 9, 9), net.weight(32, 6, 2, 2)
    x[1, 3, 0], x[1, 5, 69] = np.nan, np.inf
    turned = net.Transpose(net.input(x.transpose(0, 2, 1).copy()), perm=[0, 2, 1])
    outputs = [net.Add(net.MatMul(a, w), bias) for a in (net.input(x), turned)]
    outputs.append(net.Conv(net.input(image), filters, pads=[1] * 4))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(each(image), [(0, 0), (0, 0), (1, 1), (1, 1)]), (2, 2), (2, 3)
    )
    due = [each(x) @ each(w) + bias] * 2 + [np.einsum("ncyxij,ocij->noyx", windows, each(filters))]
    monkeypatch.setattr(objects, "is_worth_two_tiers", lambda *_: True)
    model = ts.compile(net.model(*outputs), precision="bfloat16")
    for _ in range(3):  # unoptimised, and then optimised
        assert_close(model(**net.feed), [y.astype(np.float32) for y in due])
    model.save(path := tmp_path / "model.tvms")
    assert_close(ts.load(path, precision=None)(**net.feed)[:1], [x @ w + bias])


@pytest.mark.thorough
def test_bfloat16_in_attention_and_an_inverted_residual_block():
    for net, proto in (networks.mobilenetv2(128), networks.minilm(40)):
        (result,), (due,) = (
            ts.compile(proto, precision="bfloat16")(**net.feed),
            reference(proto, net.feed),
        )
        assert np.abs(result - due).max() < 2**-5 * np.abs(due).max()


@pytest.mark.parametrize(("left", "right"), TYPES)
@pytest.mark.parametrize(("threads", "window"), [(1, (3, 3)), (24, (3, 3)), (1, (1, 3))])
@pytest.mark.parametrize("each_dot", ["avx2"], indirect=True)
def test_winograds_method_on_bytes_is_exact(left, right, threads, window, each_dot, monkeypatch):
    used, schedule = [], winograd.schedule
    monkeypatch.setattr(winograd, "schedule", lambda *x: used.append(x) or schedule(*x))
    net, pads = Net(), [n // 2 for n in window]
    x, w = _bytes(net, left, 1, 134, 13, 22), _bytes(net, right, 75, 134, *window)
    x[..., :6], w[:9] = np.iinfo(left).max, np.iinfo(right).min
    y = net.ConvInteger(net.input(x), w, left(9), pads=pads * 2)
    padded = np.pad(x[0].astype(int) - 9, [(0, 0), *((n, n) for n in pads)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, window, (1, 2))
    due = np.tensordot(w.astype(int), windows, ([1, 2, 3], [0, 3, 4]))
    np.testing.assert_array_equal(net.run(y, threads=threads, exact=True)[0][0], due)
    assert used


@pytest.mark.parametrize("threads", [1, 3])
def test_products_of_tiles_with_every_kind_of_edge(threads, monkeypatch, cache_dir):
    """Without AMX the same products run in vectors. An earlier call leaves NaNs in the scratch."""
    cpu, used, phase = hardware.host_cpu_for(1, "bfloat16"), [], amx.Multiply.phase
    monkeypatch.setattr(amx.Multiply, "phase", lambda *x, **y: used.append(x) or phase(*x, **y))
    each, net, outputs, due = _rounded if cpu.isa.rounds else lambda x: x, Net(), [], []
    for m, k, n in ((9, 26, 25), (49, 1100, 300), (530, 64, 80)):
        x, w = net.random(m, k), net.weight(k, n)
        a, b = _bytes(net, np.uint8, m, k), _bytes(net, np.int8, k, n)
        outputs += [net.MatMul(net.input(x), w), net.MatMulInteger(net.input(a), b)]
        due += [(each(x) @ each(w)).astype(np.float32), a.astype(np.int32) @ b]
    # Only AMX rounds so narrow a convolution, so its factors are rounded already.
    image, filters = (
        _rounded(x).astype(np.float32) for x in (net.random(2, 6, 19, 23), net.weight(40, 6, 7, 7))
    )
    outputs.append(net.Conv(net.input(image), filters, strides=[2, 2]))
    windows = np.lib.stride_tricks.sliding_window_view(each(image), (7, 7), (2, 3))[:, :, ::2, ::2]
    due.append(np.einsum("ncyxij,ocij->noyx", windows, each(filters)).astype(np.float32))
    model = ts.compile(net.model(*outputs), precision="bfloat16", threads=threads)
    model(**{k: x * np.float32("nan") if x.dtype.kind == "f" else x for k, x in net.feed.items()})
    assert_close(model(**net.feed), due)
    assert len(used) == 7 * cpu.isa.has_tiles
