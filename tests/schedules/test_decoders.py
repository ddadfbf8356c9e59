from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

import tvmsched as ts
from schedules import hardware
from tests import decoders
from tests.decoders import OWN
from tests.nets import Net, assert_close


@pytest.mark.parametrize("name", decoders.FORMATS)
@pytest.mark.sampled(2)
def test_each_format(name):
    decoders.check_products(name, rounds=1)


@pytest.mark.parametrize(("name", "rounds"), [("q4_0", 1), ("q6_k", 1), ("q8_0", 1), ("q5_1", 0)])
@pytest.mark.parametrize("isa", ["avx512", "avx2", "sse2"])
@pytest.mark.sampled(4)
def test_each_dot_product(name, rounds, isa, monkeypatch):
    """A level that this CPU lacks gets the portable sums, at its width."""
    host, isa = hardware.host_instruction_sets(), hardware.INSTRUCTION_SETS[isa]
    isa = isa if isa in host else replace(host[0], vector_bytes=isa.vector_bytes, dot=0)
    monkeypatch.setattr(hardware, "host_cpu", lambda: hardware.Cpu(isa))
    decoders.check_products(name, rounds)


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "level"),
    [(4, 16, None, 4), (8, 128, "packed", 4), (2, 64, "packed", 4), (4, 16, "float", 0)],
)
@pytest.mark.sampled(2)
def test_matmul_of_few_bits_is_never_widened(bits, block, zeros, level):
    decoders.check_nbits(bits, block, zeros, level)


def _eight_bits(net, x, n, k):
    weights = net.rng.integers(-127, 128, (n, k)).astype("f4")
    weights[:, ::32] = -128
    return net.PackedMatMul(x, weights, N=n, K=k, bits=8, rounds=1, **OWN), weights


def test_weights_take_the_memory_of_their_bits():
    net = Net()
    y = net.PackedMatMul(net.input((1, 1024)), net.random(512, 1024), N=512, K=1024, bits=5, **OWN)
    assert ts.compile(net.model(y)).memory["cpu:0"] < 1.02 * 512 * 1024 * 5.5 / 8


def test_rounding_keeps_nan_infinity_and_zero():
    net, x = Net(), decoders.activations(np.random.default_rng(0), 5, 64)
    x[0], x[1, 40], x[2, 3], x[3] = 0, np.nan, np.inf, x[3] * 1e-20
    y, weights = _eight_bits(net, net.input(x), 8, 64)
    (result,) = net.run(y)
    assert not np.isfinite(result[1:3]).any()
    for row in (0, 3, 4):
        assert_close([result[row]], [x[row] @ weights.T])


def test_a_reader_that_reorders_a_product_is_not_its_epilogue():
    net = Net()
    x, order = decoders.activations(net.rng, 8, 32), net.rng.integers(0, 8, (8, 8))
    y, weights = _eight_bits(net, net.Transpose(net.input(x.T)), 8, 32)
    y = net.Cast(net.GatherElements(y, order, axis=1), to=TensorProto.FLOAT)
    assert_close(net.run(y), [np.take_along_axis(x @ weights.T, order, 1)])


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("form", decoders.HEADS)
@pytest.mark.sampled(2)
def test_attention_over_a_cache(form, dtype, compiles):
    decoders.check_attention(form, dtype)
    assert len(compiles) == 1


@pytest.mark.sampled(3)
def test_attention_on_each_cpu(any_cpu):
    decoders.check_attention(decoders.HEADS[0], "f2")


@pytest.mark.parametrize("name", ["neon", "avx2", "avx512vnni"])
@pytest.mark.thorough
def test_a_whole_model_compiles_for_other_cpus(name, tmp_path, monkeypatch, compiles):
    from tvmsched import llm
    from tvmsched.model.specialiser import Specialiser

    class CompiledError(Exception):
        pass

    def stop(*_):
        raise CompiledError

    monkeypatch.setattr(hardware, "host_cpu", lambda: hardware.Cpu(hardware.INSTRUCTION_SETS[name]))
    monkeypatch.setattr(Specialiser, "_executor", stop)
    with pytest.raises(CompiledError):
        llm.load(decoders.Checkpoint(tmp_path, layers=1).folder, weights="int4")
    machines = {code[18] for code in compiles[0].objects.values()}
    assert machines == {183 if name == "neon" else 62}  # as ELF numbers them
