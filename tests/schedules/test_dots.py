from dataclasses import replace

import numpy as np
import pytest
import scipy.signal
from tvm import tirx

from schedules import hardware
from schedules.cpu import dots
from tests.nets import Net


def _emulated(dot, total, a, b, lanes):
    """As Intel's manual defines the instructions."""
    bits = 32 // dot.steps

    def part(word, dtype, step):
        unsigned = tirx.reinterpret(f"uint32x{lanes}", word) >> tirx.const(step * bits, "uint32")
        narrow = tirx.reinterpret(f"{dtype}x{lanes}", unsigned.astype(f"uint{bits}x{lanes}"))
        return narrow.astype(f"int32x{lanes}")

    return sum((part(a, dot.a_type, i) * part(b, dot.b_type, i) for i in range(dot.steps)), total)


@pytest.fixture(params=["avx512vnni", "avx2", "neon"])
def each_dot(request, monkeypatch, cache_dir):
    host, isa = hardware.host_instruction_sets(), hardware.INSTRUCTION_SETS[request.param]
    if isa not in host:
        isa = replace(host[0], vector_bytes=isa.vector_bytes, registers=isa.registers, dot=isa.dot)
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
