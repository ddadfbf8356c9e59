"""Each kind of file gives the model's logits, or an error that names what is wrong with it."""

import json
import os

import gguf
import numpy as np
import onnx
import pytest
import safetensors.numpy

import tvmsched as ts
from benchmarks import to_gguf
from tests.decoders import MS, Checkpoint
from tests.nets import Net, reference
from tvmsched import llm
from tvmsched.llm import gguf_tokenizer
from tvmsched.llm.files import Settings

Types = gguf.GGMLQuantizationType


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3", {"tied": False}), ("llama", {}), ("mistral", {"sliding_window": 9}), ("qwen2", {})],
)
@pytest.mark.sampled(4)
def test_each_family_with_one_compile(family, settings, tmp_path, compiles):
    model = Checkpoint(tmp_path, family, **settings)
    model.check(llm.load(tmp_path), steps=(40, 1, 1, 300, 1))
    assert len(compiles) == 1


@pytest.mark.parametrize(("weights", "most"), [("int8", 0.15), ("int4", 1.2)])
@pytest.mark.sampled(2)
def test_quantising(weights, most, tmp_path):
    """The logits have a deviation of 1."""
    model = Checkpoint(tmp_path, layers=1)
    model.check(llm.load(tmp_path, weights=weights), most)


def test_shards_and_settings_with_a_byte_order_mark(tmp_path):
    model = Checkpoint(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    homes = {
        name: f"model-0000{i % 2}-of-00002.safetensors" for i, name in enumerate(model.tensors)
    }
    for shard in set(homes.values()):
        own = {k: x for k, x in model.tensors.items() if homes[k] == shard}
        safetensors.numpy.save_file(own, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (tmp_path / "config.json").write_text(json.dumps(model.config), "utf-8-sig")
    model.check(llm.load(tmp_path))
    (tmp_path / shard).unlink()
    with pytest.raises(ts.ModelError, match=shard):
        llm.load(tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.sampled(2)
def test_gguf(family, tmp_path):
    model, path = Checkpoint(tmp_path / "hf", family, layers=1), tmp_path / "model.gguf"
    to_gguf.write(model.folder, path, lambda name: Types.Q4_0 if "ffn" in name else Types.BF16)
    for name, x in model.tensors.items():
        if "mlp" in name:
            model.tensors[name] = gguf.dequantize(
                gguf.quantize(x.astype("f4"), Types.Q4_0), Types.Q4_0
            )
    model.check(lm := llm.load(tmp_path), 0.05)
    assert lm.encode("Hi") == model.tokenizer.encode("<|user|>Hi<|end|><|assistant|>").ids


def test_a_split_gguf_file_with_its_own_rotary_factors(tmp_path, monkeypatch):
    class Writer(gguf.GGUFWriter):
        def __init__(self, path, family):
            super().__init__(path, family, split_max_tensors=5)
            self.add_tensor("rope_freqs.weight", np.float32(100 ** (np.arange(8) / 8)))

    model = Checkpoint(tmp_path / "hf", layers=1, rope_theta=5.0)
    monkeypatch.setattr(gguf, "GGUFWriter", Writer)
    to_gguf.write(model.folder, tmp_path / "x.gguf", lambda _: Types.F32)
    model.check(llm.load(tmp_path / "x-00002-of-00003.gguf"))


def test_a_sentencepiece_vocabulary_merges_by_score():
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *pieces]
    header = {"model": "llama", "tokens": tokens, "scores": [0] * 5 + [*pieces.values()]}
    header |= {"token_type": [2, 3, 3, 6, 6], "bos_token_id": 1, "eos_token_id": 2}
    vocabulary = gguf_tokenizer.read(
        Settings({f"tokenizer.ggml.{k}": x for k, x in header.items()}, "")
    )
    ids = vocabulary.encode("abc é")
    assert [tokens[i] for i in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert list(vocabulary.decoded(ids, ())) == ["a", "bc", " ", "é"]


def _genai(folder, **attention):
    """Write a layer as GenAI's builder does, with an embedding that is tied to the head."""
    net = Net(opset=21)

    def matrix(n, k):
        codes, scales = (
            net.rng.integers(0, 256, (n, k // 32, 16), "u1"),
            net.random(n, k // 32) / 40,
        )
        return net._name(codes), net._name(scales)

    def linear(x, weights, n):
        return net.MatMulNBits(x, *weights, K=64, N=n, bits=4, block_size=32, **MS)

    ids, head = net.input([[1]], "input_ids", [1, "n"]), matrix(260, 64)
    past = [net.input(np.empty((1, 2, 0, 16), "f4"), shape=[1, 2, "past", 16]) for _ in "kv"]
    lengths = net.input(np.int32([0]), "last"), net.input(np.int32(1), "total")
    table, angles = net.Reshape(head[0], [260, 32]), net.random(99, 8)
    x = net.GatherBlockQuantized(table, ids, head[1], bits=4, block_size=32, **MS)
    qkv = linear(net.SimplifiedLayerNormalization(x, net.random(64)), matrix(128, 64), 128)
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3} | attention | MS
    # A weight that is computed before the last attention is no token's, and must stay whole.
    scale = net.Identity(net.random(64))
    y, *_ = net.GroupQueryAttention(
        qkv, "", "", *past, *lengths, np.cos(angles), np.sin(angles), **options
    )
    y = net.SkipSimplifiedLayerNormalization(x, linear(y, matrix(64, 64), 64), scale, **MS)
    proto, decoder = net.model(logits := linear(y, head, 260)), {"head_size": 16, "hidden_size": 64}
    config = {"type": "llama", "context_length": 200, "vocab_size": 260}
    config["decoder"] = decoder | {"outputs": {"logits": logits}}
    (folder / "genai_config.json").write_text(json.dumps({"model": config}))
    onnx.save(
        onnx.ModelProto.FromString(proto.SerializeToString()),
        folder / "model.onnx",
        save_as_external_data=True,
        location="model.onnx.data",
    )
    return proto, net.feed


def test_a_genai_folder(tmp_path):
    (proto, feed), ids = _genai(tmp_path, local_window_size=7), np.arange(20)
    feed |= {"input_ids": ids[None], "last": np.int32([19]), "total": np.array(20, "i4")}
    lm, due = llm.load(tmp_path), reference(proto, feed)[0][0]
    found = [(session := lm.session()).feed(ids[:18]), session.feed([18]), session.feed([19])]
    np.testing.assert_allclose(found, due[17:], atol=2e-3 * np.abs(due).max())  # a float16 cache
    assert lm.context == 99


def _edited(**settings):
    def edit(model):
        model.config |= settings
        model.save()

    return edit


def _with_tensor(name, value):
    def edit(model):
        model.tensors[name] = value
        model.save()

    return edit


def _cut(name, size):
    return lambda model: os.truncate(model.folder / name, size)


def _as_gguf(kind, size=None):
    def edit(model):
        to_gguf.write(model.folder, path := model.folder / "x.gguf", lambda _: kind)
        os.truncate(path, size or path.stat().st_size)
        return path

    return edit


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (_edited(model_type="gemma2", auto_map={"AutoModel": "evil.X"}), "architecture 'gemma2'"),
        (_edited(quantization_config={"quant_method": "awq"}), "quantisation 'awq'"),
        (_edited(rope_scaling={"rope_type": "longrope"}), "scaling 'longrope'"),
        (_edited(hidden_act="gelu"), "activation 'gelu'"),
        (_edited(hidden_size=32), r"shape \(260, 64\)"),
        (_edited(num_hidden_layers=10**12), "lacks the tensor 'layers.2"),
        (_edited(num_attention_heads="four"), "num_attention_heads as a positive number"),
        (_edited(num_key_value_heads=3), "can't share"),
        (_edited(tie_word_embeddings=False), "not tied"),
        (_with_tensor("model.layers.0.mlp.experts", np.ones(2, "f4")), "mlp.experts"),
        (_with_tensor("model.norm.weight", np.ones(64, "i1")), "I8"),
        (_cut("model.safetensors", 20_000), "safetensors is cut short"),
        (_cut("config.json", 30), "config.json is not JSON"),
        (lambda x: (x.folder / "model.safetensors").unlink(), "Pickled weights are not read"),
        (lambda x: x.folder / "absent", "does not exist"),
        (lambda x: _genai(x.folder, softcap=5.0) and None, "softcap"),
        (lambda x: _genai(x.folder) and os.truncate(x.folder / "model.onnx.data", 99), "download"),
        (_as_gguf(Types.F16, 30_000), "cut short"),
        (_as_gguf(Types.F16, 1500), "cut short"),
        (_as_gguf(Types.F16, 2), "not a GGUF file"),
        (_as_gguf(Types.MXFP4), "quantisation MXFP4"),
    ],
)
def test_a_bad_file_is_refused(edit, words, tmp_path):
    model = Checkpoint(tmp_path)
    with pytest.raises(ts.ModelError, match=words):
        llm.load(edit(model) or tmp_path)


def test_weights_that_change_under_a_model_are_not_read(tmp_path):
    source = llm.checkpoint.read(Checkpoint(tmp_path).folder, None).source("float32")
    os.utime(tmp_path / "model.safetensors", (1, 1))
    with pytest.raises(ts.ModelError, match="written to since"):
        source.weights["norm.weight"].read()
