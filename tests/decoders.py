"""Packed matrices, attention over a cache and whole small language models, with NumPy's answers."""

import json

import gguf
import ml_dtypes
import numpy as np
import safetensors.numpy
import tokenizers
from onnx import helper

import tvmsched as ts
from tests.nets import Net, assert_close, reference

OWN, MS = {"domain": "tvmsched"}, {"domain": "com.microsoft"}
# Where each of GGUF's formats has its float16 factors.
_FACTORS = {"q4_0": [0], "q5_0": [0], "q8_0": [0], "q6_k": [208]}
FORMATS = [*_FACTORS, "q4_1", "q5_1", "q4_k", "q5_k", "float32", "float16", "bfloat16"]


def random_blocks(rng, name, rows, columns, size=1.0):
    """Return the bytes of a matrix in one of GGUF's formats. Many codes are at their ends."""
    elements, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    data = rng.integers(-100, 356, (rows * columns // elements, length)).clip(0, 255).astype("u1")
    for at in _FACTORS.get(name, [0, 2]):
        factors = size * rng.standard_normal(len(data)) / 2 ** int(name[1]) / (elements / 8)
        data[:, at : at + 2] = factors.astype("f2")[:, None].view("u1")
    return data.reshape(rows, -1)


def rounded(x):
    runs = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 32)]).reshape(-1, 32)
    scales = np.abs(runs).max(1, keepdims=True) / 127
    runs = np.rint(runs / np.where(scales, scales, 1)) * scales
    return runs.reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]


def activations(rng, *shape):
    """Return floats that 8 bits hold exactly, so that rounding them is no matter of luck."""
    return rounded(rng.standard_normal(shape).clip(-1.5, 1.5)).astype("f4")


def check_products(name, rounds, compile=ts.compile, rows=(1, 3, 9, 101)):
    """Multiply by a matrix with a ragged last panel, with an epilogue, and look rows up in it."""
    net, n, k = Net(), 75, 512 if "_k" in name else 96 if name[0] == "q" else 70
    if name[0] == "q":
        data = random_blocks(net.rng, name, n, k)
        weights = gguf.dequantize(data, gguf.GGMLQuantizationType[name.upper()])
        data, options = net._name(data.ravel()), {"format": name}
    else:
        weights = net.random(n, k).astype(getattr(ml_dtypes, name, name))
        data, options = net._name(weights), {}
    x, skip = (net.input((2, size), shape=["rows", size]) for size in (k, n))
    options |= {"N": n, "K": k} | OWN
    y = net.Relu(net.Add(net.PackedMatMul(x, data, rounds=rounds, **options), skip))
    model = compile(net.model(y, net.PackedGather(net.input([74, 0, 33]), data, **options)))
    for count in rows:
        x, skip = activations(net.rng, count, k), net.random(count, n)
        results, weights = model(x, skip, [74, 0, 33]), weights.astype("f4")
        due = np.maximum(x @ weights.T + skip, 0), weights[[74, 0, 33]]
        # The two factors of a K-quant's scale are multiplied, and kept in float16.
        for result, each in zip(results, due, strict=True):
            most = (1e-3 if "_k" in name else 1e-5) * np.abs(each).max()
            np.testing.assert_allclose(result, each, rtol=0, atol=most)
    return model


def check_nbits(bits, block, zeros, level, compile=ts.compile):
    net, n, k = Net(), 40, 3 * block - 5
    data = net.rng.integers(-100, 356, (n, 3, block * bits // 8)).clip(0, 255).astype("u1")
    forms = {
        "packed": net.rng.integers(0, 256, (n, -(-3 * bits // 8)), "u1"),
        "float": net.random(n, 3),
    }
    x = net.input(activations(net.rng, 2, 1, k), shape=["batch", "rows", k])
    options = {"K": k, "N": n, "bits": bits, "block_size": block} | MS
    y = net.MatMulNBits(x, data, net.random(n, 3), forms.get(zeros), **options)
    exact = net.model(y)
    net.nodes[-1].attribute.append(helper.make_attribute("accuracy_level", level))
    model = compile(net.model(y))
    for rows in (1, 7):
        feed = {x: activations(net.rng, 2, rows, k)}
        assert_close(model(**feed), reference(exact, feed))


def _rotated(x, angles, interleaved):
    pairs, y = angles.shape[1], x.astype("f8")
    first = np.arange(pairs) * (1 + interleaved)
    second = first + (1 if interleaved else pairs)
    turned = (y[..., first] + 1j * y[..., second]) * np.exp(1j * angles)[:, None]
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


def attention(q, k, v, angles, window=0, interleaved=0, dtype="f8"):
    """Attend causally. The first three are [tokens, heads, width]."""
    q, k = (_rotated(x, angles, interleaved) for x in (q, k))
    k, v = (x.astype(dtype).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    behind = np.subtract.outer(*[np.arange(len(q))] * 2)
    is_seen = (behind >= 0) & (behind < (window or len(q)))
    weights = np.exp(np.einsum("thd,shd->hts", q, k) / q.shape[2] ** 0.5) * is_seen
    return np.einsum("hts,shd->thd", weights / weights.sum(2, keepdims=True), v).reshape(len(q), -1)


HEADS = [(6, 2, 64, 32, 0, 0), (7, 1, 24, 8, 37, 1), (2, 2, 10, 0, 0, 0)]
"""Each has the heads, the groups, the width, the rotated pairs, the window, and if interleaved."""


def check_attention(form, dtype, compile=ts.compile, steps=(1, 70, 1, 2, 1, 45, 1)):
    """Feed a session whose cache has NaN in the rows that it has not written yet."""
    (heads, groups, width, pairs, window, interleaved), net, total = form, Net(), sum(steps)
    qkv, angles = net.random(total, heads + 2 * groups, width), net.random(total, pairs)
    x = net.input(qkv.reshape(1, total, -1), shape=[1, "tokens", qkv[0].size])
    start, room = net.input([0]), net.input(np.empty((1, 0), "u1"), shape=["room", 0])
    turn = [net.input(angles, shape=["tokens", pairs]) for _ in range(2 * bool(pairs))]
    empty = np.full((80, 2, groups, width), np.nan, dtype)
    cache = net.input(empty, "cache", ["rows", *empty.shape[1:]])
    options, firsts = {"interleaved": interleaved} | OWN, [heads * width, (heads + groups) * width]
    new = net.UpdateCache(x, x, cache, start, room, *turn, firsts=firsts, **options)
    y = net.CachedAttention(x, new, start, *turn, heads=heads, window=window, **options)
    model = compile(net.model(y, new), state={cache: new})
    session, held, parts = model.session(cache=empty), 0, np.split(qkv, [heads, -groups], 1)
    due = attention(*parts, angles, window, interleaved, dtype).astype("f4")
    for count in steps:
        own, room = slice(held, held + count), np.empty((max(80, held + count), 0), "u1")
        waves = [wave(angles[own]) for wave in (np.cos, np.sin)][: len(turn)]
        (result,) = session(qkv[own].reshape(1, count, -1), [held], room, *waves)
        # A key may round to its neighbour in float16.
        np.testing.assert_allclose(result[0], due[own], atol=1e-5 if dtype == "f4" else 1e-3)
        held += count


SPECIAL = ["<|end|>", "<|user|>", "<|assistant|>", "<|system|>"]
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}<|assistant|>"
)


class Checkpoint:
    """A random model, saved as Transformers would, with a tokenizer of bytes."""

    def __init__(self, folder, family="llama", *, layers=2, hidden=64, tied=True, **settings):
        self.folder, rng, inner, self.tensors = folder, np.random.default_rng(0), 2 * hidden, {}
        self.config = {
            "model_type": family,
            "hidden_size": hidden,
            "intermediate_size": inner,
            "num_hidden_layers": layers,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 600,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500.0,
            "vocab_size": 260,
            "tie_word_embeddings": tied,
            "bos_token_id": 0,
            "eos_token_id": 0,
        } | settings
        shapes = {"model.embed_tokens.weight": (260, hidden), "model.norm.weight": (hidden,)}
        shapes |= {} if tied else {"lm_head.weight": (260, hidden)}
        for i in range(layers):
            own = {f"{x}_layernorm.weight": (hidden,) for x in ("input", "post_attention")}
            for x, size in zip("qkvo", (hidden, hidden // 2, hidden // 2, hidden), strict=True):
                own[f"self_attn.{x}_proj.weight"] = size, hidden
                own |= (
                    {f"self_attn.{x}_proj.bias": (size,)} if family == "qwen2" and x != "o" else {}
                )
                own |= (
                    {f"self_attn.{x}_norm.weight": (hidden // 4,)}
                    if family == "qwen3" and x in "qk"
                    else {}
                )
            own |= {f"mlp.{x}_proj.weight": (inner, hidden) for x in ("gate", "up")}
            own["mlp.down_proj.weight"] = hidden, inner
            shapes |= {f"model.layers.{i}.{name}": shape for name, shape in own.items()}
        for name, shape in shapes.items():
            x = rng.standard_normal(shape) / shape[-1] ** 0.5 + ("norm" in name)
            self.tensors[name] = x.astype(ml_dtypes.bfloat16)
        self.save()

    def save(self):
        self.folder.mkdir(exist_ok=True)
        (self.folder / "config.json").write_text(json.dumps(self.config))
        safetensors.numpy.save_file(self.tensors, self.folder / "model.safetensors")
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        ids = {token: i for i, token in enumerate([*SPECIAL, *letters])}
        self.tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
        self.tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = tokenizers.decoders.ByteLevel()
        self.tokenizer.add_special_tokens(SPECIAL)
        self.tokenizer.save(str(self.folder / "tokenizer.json"))
        settings = {"chat_template": TEMPLATE, "eos_token": {"content": SPECIAL[0]}}
        (self.folder / "tokenizer_config.json").write_text(json.dumps(settings))

    def logits(self, ids):
        """Return the logits after each token."""
        w = {k.removeprefix("model."): x.astype("f8") for k, x in self.tensors.items()}
        width, window = self.config["hidden_size"] // 4, self.config.get("sliding_window", 0)
        angles = np.outer(range(len(ids)), 500.0 ** -(np.arange(0, width, 2) / width))

        def norm(x, name):
            if f"{name}.weight" not in w:
                return x
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

        def linear(x, name):
            return x @ w[f"{name}_proj.weight"].T + w.get(f"{name}_proj.bias", 0)

        x = w["embed_tokens.weight"][list(ids)]
        for at in (f"layers.{i}" for i in range(self.config["num_hidden_layers"])):
            y, names = norm(x, f"{at}.input_layernorm"), [f"{at}.self_attn.{x}" for x in "qkvo"]
            qkv = (norm(linear(y, n).reshape(len(x), -1, width), f"{n}_norm") for n in names[:3])
            x = x + linear(attention(*qkv, angles, window), names[3])
            y = norm(x, f"{at}.post_attention_layernorm")
            gate, up = (linear(y, f"{at}.mlp.{name}") for name in ("gate", "up"))
            x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{at}.mlp.down")
        return norm(x, "norm") @ w.get("lm_head.weight", w["embed_tokens.weight"]).T

    def check(self, lm, most=1e-4, steps=(40, 1, 1, 5)):
        ids, session = np.random.default_rng(1).integers(0, 260, sum(steps)), lm.session()
        found = [session.feed(part) for part in np.split(ids, np.cumsum(steps)[:-1])]
        np.testing.assert_allclose(found, self.logits(ids)[np.cumsum(steps) - 1], rtol=0, atol=most)
