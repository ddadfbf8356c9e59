"""ONNX Runtime's own operators, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, reference

MS = {"domain": "com.microsoft"}


def _bytes(net, *shape, dtype=np.uint8):
    return net.rng.integers(0, 256, shape).astype(dtype)


def test_activations_and_fused_layers():
    net = Net()
    x, image = net.input((3, 5, 20)), net.input((1, 4, 7, 7))
    bias, matrix = net.random(20), net.input((6, 20))
    conv = image, net.weight(4, 4, 3, 3), net.random(4)
    net.check(
        net.Gelu(x, **MS),
        net.BiasGelu(x, bias, **MS),
        net.FastGelu(x, bias, **MS),
        net.QuickGelu(x, alpha=1.3, **MS),
        net.FusedConv(*conv, activation="Clip", activation_params=[-0.5, 0.5], **MS),
        net.FusedConv(
            *conv, image, activation="LeakyRelu", activation_params=[0.2], pads=[1] * 4, **MS
        ),
        net.FusedGemm(
            matrix,
            net.weight(20, 20),
            bias,
            activation="HardSigmoid",
            activation_alpha=0.3,
            activation_beta=0.4,
            **MS,
        ),
        net.FusedMatMul(x, matrix, transB=1, alpha=0.5, **MS),
        net.FusedMatMul(x, net.input((5, 3, 4)), transA=1, transBatchA=1, **MS),
    )


def test_norms():
    net = Net(opset=14)
    x, skip, (scale, shift, bias) = net.input((2, 5, 20)), net.input((1, 5, 20)), net.random(3, 20)
    y, *_, total = net.SkipLayerNormalization(x, skip, scale, shift, bias, outputs=4, **MS)
    z, *_, other = net.SkipSimplifiedLayerNormalization(
        x, x, scale, bias, epsilon=0.1, outputs=4, **MS
    )
    plain = net.LayerNormalization(x, scale, shift)
    net.check(y, total, z, other, plain, *net.SimplifiedLayerNormalization(x, scale, outputs=2))


@pytest.mark.parametrize("has_all", [False, True])
def test_embeddings(has_all):
    net = Net()
    ids, kinds, places = (net.input(np.int32(net.rng.integers(0, n, (2, 6)))) for n in (30, 2, 9))
    mask = net.input(np.int32(np.arange(6) < [[6], [4]]))
    tables = [net.random(n, 20) for n in (30, 9, 2)]
    if not has_all:
        kinds = tables[2] = mask = places = None
    given = ids, kinds, *tables, *net.random(2, 20), mask, places
    net.check(*net.EmbedLayerNormalization(*given, epsilon=1e-5, outputs=3, **MS))


_MASKS = {
    "none": None,
    "lengths": [7, 3],
    "ends and starts": [7, 6, 0, 2],
    "by key": np.arange(7) >= [[0], [2]],
    "by query": np.random.default_rng(0).random((2, 4, 7)) < 0.7,
}


@pytest.mark.parametrize("mask", _MASKS)
def test_attention_with_its_projections(mask):
    net, is_causal = Net(), mask in ("none", "lengths")
    mask = None if _MASKS[mask] is None else net.input(np.int32(_MASKS[mask]))
    given = (
        net.input((2, 4, 12)),
        net.weight(12, 48),
        net.random(48),
        mask,
        net.input((2, 2, 2, 3, 8)),
    )
    net.check(*net.Attention(*given, num_heads=2, unidirectional=is_causal, outputs=2, **MS))


def test_attention_with_a_bias_and_narrow_values():
    net = Net()
    given = net.input((2, 4, 12)), net.weight(12, 40), net.random(40), None, None
    options = {"num_heads": 2, "qkv_hidden_sizes": [16, 16, 8], "scale": 0.3}
    net.check(net.Attention(*given, net.input((1, 2, 4, 4)), **options, **MS))


@pytest.mark.parametrize("form", ["plain", "cached", "cross", "causal"])
def test_multi_head_attention(form):
    net = Net()
    shapes = [(2, 2, 7, 8)] * 2 if form == "cross" else [(2, 7 if form == "plain" else 4, 16)] * 2
    given = [net.input(x) for x in ((2, 4, 16), *shapes)]
    given.append(None if form == "cross" else net.random(48))
    if form != "causal":
        given += [net.input(np.int32(_MASKS["by key"])), net.input((2, 1, 4, 7))]
    if form == "cached":
        given += [net.input((2, 2, 3, 8)) for _ in "kv"]
    options = {"num_heads": 2, "unidirectional": form == "causal"}
    made = net.MultiHeadAttention(*given, outputs=3 if form == "cached" else 1, **options, **MS)
    net.check(*made if form == "cached" else [made])


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    net, options = Net(), {"interleaved": interleaved} | MS
    places, whole, part = (
        net.input(net.rng.integers(0, 9, (2, 3))),
        net.random(2, 9, 4),
        net.random(2, 9, 2),
    )
    net.check(
        net.RotaryEmbedding(net.input((2, 3, 16)), places, *whole, **options),
        net.RotaryEmbedding(net.input((2, 2, 3, 8)), net.input([5]), *whole, **options),
        net.RotaryEmbedding(
            net.input((2, 3, 16)), places, *part, num_heads=2, rotary_embedding_dim=4, **options
        ),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"do_rotary": 1},
        {"local_window_size": 3, "softcap": 2.0},
        {"do_rotary": 1, "rotary_interleaved": 1, "smooth_softmax": 1},
    ],
    ids=["rotary", "window", "packed"],
)
@pytest.mark.sampled(3)
def test_grouped_query_attention_decodes(options):
    net, widths = Net(), [128] if "smooth_softmax" in options else [64, 32, 32]
    new = [net.input(np.float32(0), f"x{i}", ["b", "s", n]) for i, n in enumerate(widths)]
    past = [net.input(np.float32(0), x, ["b", 2, "p", 16]) for x in "kv"]
    lengths = net.input(np.int32(0), "last", ["b"]), net.input(np.int32(0), "total")
    tables = net.random(2, 20, 8) if "do_rotary" in options else ()
    given = *[*new, None, None][:3], *past, *lengths, *tables
    made = net.GroupQueryAttention(*given, num_heads=4, kv_num_heads=2, outputs=3, **options, **MS)
    model, cache = ts.compile(proto := net.model(*made)), [np.zeros((2, 2, 0, 16), np.float32)] * 2
    # The second prompt is shorter, and is padded on the right.
    for tokens, last in ((5, [4, 2]), (1, [5, 3]), (1, [6, 4])):
        feed = {f"x{i}": net.random(2, tokens, n) for i, n in enumerate(widths)}
        feed |= {
            "k": cache[0],
            "v": cache[1],
            "last": np.int32(last),
            "total": np.array(last[0] + 1, np.int32),
        }
        results, (due, *cache) = model(**feed), reference(proto, feed)
        results[0][1, 3:] = due[1, 3:] = 0
        assert_close(results, [due, *cache])


def _check_steps(net, *outputs):
    """A value that lies between two steps may round to either."""
    proto = net.model(*outputs)
    for result, due in zip(ts.compile(proto)(**net.feed), reference(proto, net.feed), strict=True):
        assert (result.dtype, result.shape) == (due.dtype, due.shape)
        assert np.abs(result.astype(int) - due).max() <= 1
        assert (result != due).mean() < 0.01


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_operators_on_bytes(dtype):
    net, zero = Net(), dtype(100 if dtype is np.uint8 else -9)
    a, b = ((net.input(_bytes(net, 2, 8, 6, 6, dtype=dtype)), x, zero) for x in (0.0213, 0.0171))
    out, fine = (0.0317, zero), (1 / 256, dtype(np.iinfo(dtype).min))
    rows = net.input(_bytes(net, 9, 40, dtype=dtype)), 0.02, zero
    columns = (
        _bytes(net, 12, 40, dtype=np.int8) // 2,
        np.float32(net.rng.random(12) / 99),
        np.zeros(12, np.int8),
    )
    _check_steps(
        net,
        net.QLinearAdd(*a, *b, *out, **MS),
        net.QLinearMul(*a, *b, *out, **MS),
        net.QLinearSigmoid(*a, *fine, **MS),
        net.QLinearLeakyRelu(*a, *out, alpha=0.1, **MS),
        net.QLinearSoftmax(*a, *fine, axis=1, opset=13, **MS),
        net.QLinearConcat(*out, *a, *b, axis=1, **MS),
        net.QLinearWhere(net.input(net.random(6) > 0), *a, *b, *out, **MS),
        net.QLinearConv(
            *a,
            _bytes(net, 4, 6, 1, 1, dtype=np.int8) // 2,
            0.003,
            np.int8(0),
            *out,
            channels_last=1,
            **MS,
        ),
        net.NhwcMaxPool(a[0], kernel_shape=[2, 2], **MS),
        net.QuantizeLinear(net.DequantizeLinear(*a, **MS), *out, **MS),
        net.QLinearAveragePool(*a, *out, kernel_shape=[3, 3], **MS),
        net.QLinearGlobalAveragePool(*a, *out, channels_last=1, **MS),
        net.QGemm(
            *rows, *columns, np.int32(net.random(12) * 999), 0.1, zero, transB=1, alpha=0.7, **MS
        ),
    )


def test_dynamically_quantised_layers():
    net = Net()
    weights = _bytes(net, 24, 48, dtype=np.int8) // 2
    scales, bias = np.float32(net.rng.random(48) / 300), net.random(48)
    x, small = net.input(_bytes(net, 2, 5, 24)), (np.uint8(120), np.int8(0))
    mask, ids = net.input(np.int32([5, 3])), net.input(np.int32(net.rng.integers(0, 2, (2, 5))))
    tables = *(_bytes(net, *shape) for shape in [(6, 24)] * 3 + [(24,)] * 2), ids
    net.check(
        *net.QEmbedLayerNormalization(
            ids, ids, *tables, *[0.01] * 5, *[small[0]] * 5, epsilon=1e-5, outputs=2, **MS
        ),
        net.DynamicQuantizeMatMul(
            net.input((2, 5, 24)), weights, scales, np.zeros(48, np.int8), bias, **MS
        ),
        net.MatMulIntegerToFloat(
            x, weights, 0.02, scales, small[0], np.zeros(48, np.int8), bias, **MS
        ),
        net.QAttention(x, weights, bias, 0.02, 0.002, mask, *small, num_heads=2, **MS),
    )


def test_a_quantised_lstm_is_the_lstm_of_its_weights():
    """ONNX Runtime's also rounds the activations at each step, so its plain one is the oracle."""
    net, oracle = Net(), Net()
    x, weights = net.random(4, 2, 6), [_bytes(net, 2, n, 20) for n in (6, 5)]
    scale, zero = np.float32(net.rng.random((2, 20)) / 200), _bytes(net, 2, 20)
    options = {"direction": "bidirectional", "hidden_size": 5, "outputs": 3}
    made = net.DynamicQuantizeLSTM(
        net.input(x), *weights, *[None] * 5, *[scale, zero] * 2, **options, **MS
    )
    plain = (((np.float32(w) - zero[:, None]) * scale[:, None]).swapaxes(1, 2) for w in weights)
    due = oracle.model(*oracle.LSTM(oracle.input(x), *plain, **options))
    assert_close(net.run(*made), reference(due, oracle.feed))


@pytest.mark.parametrize(
    ("bits", "k", "zeros"),
    [(4, 96, None), (4, 70, "packed"), (4, 64, "float"), (8, 64, "packed"), (2, 96, "packed")],
)
def test_matmul_of_few_bits(bits, k, zeros):
    net, n, blocks = Net(), 10, -(-k // 32)
    forms = {"packed": _bytes(net, n, -(-blocks * bits // 8)), "float": net.random(n, blocks)}
    given = (
        _bytes(net, n, blocks, 4 * bits),
        net.random(n, blocks),
        forms.get(zeros),
        None,
        net.random(n),
    )
    net.check(
        net.MatMulNBits(net.input((2, 3, k)), *given, K=k, N=n, bits=bits, block_size=32, **MS)
    )


def test_gathers_from_blocks():
    net = Net(opset=21)
    rows, scales = net.input([[3, -1], [0, 3]]), net.random(9, 3)
    table, zeros = (_bytes(net, 9, n).astype(ml_dtypes.int4) for n in (48, 3))
    options = {"block_size": 16} | MS
    net.check(
        net.GatherBlockQuantized(table, rows, scales, zeros, **options),
        net.GatherBlockQuantized(table, rows, scales, gather_axis=1, **options),
        net.GatherBlockQuantized(_bytes(net, 9, 24), rows, scales, **options),
        net.GatherBlockQuantized(_bytes(net, 9, 24), rows, scales, _bytes(net, 9, 2), **options),
        net.GatherBlockQuantized(_bytes(net, 9, 48), rows, scales, bits=8, **options),
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda n, x: n.Attention(x, n.weight(8, 24), num_heads=2, do_rotary=1, **MS),
            "do_rotary=1",
        ),
        (
            lambda n, x: n.MultiHeadAttention(*[x] * 3, *[None] * 5, x, num_heads=2, **MS),
            "its input",
        ),
        (
            lambda n, x: n.MatMulNBits(x, _bytes(n, 9), n.random(3), K=8, N=3, block_size=16, **MS),
            "3 rows of 8",
        ),
        (lambda n, x: n.Gelu(x, x, x, **MS), "3 inputs"),
        (lambda n, x: n.MoE(x, **MS), "com.microsoft.MoE"),
        (lambda n, x: n.Conv(x, domain="com.microsoft.nchwc"), "ORT_ENABLE_EXTENDED"),
    ],
)
def test_other_forms_are_refused_by_name(build, message):
    net = Net()
    with pytest.raises(ts.ModelError, match=message):
        net.run(build(net, net.input((1, 3, 8))))
