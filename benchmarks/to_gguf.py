"""This module writes a folder of safetensors as a GGUF file, for llama.cpp to be compared on."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (it tells NumPy of bfloat16)
import numpy as np
import safetensors.numpy

Types = gguf.GGMLQuantizationType


def write(folder: Path, path: Path, type_of: Callable[[str], Any]) -> None:
    """`type_of` gives a matrix's type from its name in the file."""
    config = json.loads((folder / "config.json").read_text())
    family = config["model_type"].replace("mistral", "llama")
    heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
    width = config.get("head_dim") or config["hidden_size"] // heads
    writer = gguf.GGUFWriter(path, family)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(groups)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    if (folder / "tokenizer.json").exists():
        _add_tokenizer(writer, folder, config)
    else:
        writer.add_tokenizer_model("no_vocab")
        writer.add_vocab_size(config["vocab_size"])
    architecture = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for shard in sorted(folder.glob("model*.safetensors")):
        for key, stored in safetensors.numpy.load_file(shard).items():
            name, x = names.get_name(key, (".weight", ".bias")), stored.astype(np.float32)
            if family == "llama" and ("q_proj" in key or "k_proj" in key):
                # llama.cpp rotates neighbouring numbers, and Transformers those half a head apart.
                x = x.reshape(-1, 2, width // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
            kind = type_of(name) if x.ndim == 2 else Types.F32
            writer.add_tensor(name, gguf.quantize(x, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any, folder: Path, config: dict[str, Any]) -> None:
    given, settings = (
        json.loads((folder / f"{x}.json").read_text()) for x in ("tokenizer", "tokenizer_config")
    )
    added = {x["id"]: x["content"] for x in given["added_tokens"]}
    tokens = {number: token for token, number in given["model"]["vocab"].items()} | added
    every = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2" if "qwen" in config["model_type"] else "smollm")
    writer.add_token_list([tokens.get(i, f"[PAD{i}]") for i in every])
    writer.add_token_types([3 if i in added else 1 for i in every])
    writer.add_token_merges(
        [x if isinstance(x, str) else " ".join(x) for x in given["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if template := settings.get("chat_template"):
        writer.add_chat_template(template)
