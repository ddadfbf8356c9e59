"""This module reads a folder as Transformers saves one: `config.json`, and safetensors."""

from __future__ import annotations

import math
from pathlib import Path

from tvmsched.errors import ModelError, UnsupportedError, reason
from tvmsched.llm import files, rotary, text, transformer
from tvmsched.llm.files import Settings
from tvmsched.llm.graph import Description
from tvmsched.llm.transformer import Architecture, Stored
from tvmsched.runtime.formats.archive import Blob, File

_TYPES = {"F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2)}
_INDEX = "model.safetensors.index.json"


def read(folder: Path, weights: str | None) -> Description:
    if not (folder / "config.json").exists():
        raise ModelError(f"{folder} has no config.json, genai_config.json or GGUF file")
    config = Settings.read(folder / "config.json")
    if config.get("model_type") not in transformer.FAMILIES:
        raise transformer.unknown_family(folder, config.get("model_type"))
    if quantisation := config.part("quantization_config"):
        raise UnsupportedError(
            f"{folder} has the quantisation {quantisation.get('quant_method')!r}, which is not "
            'supported: load the original model with weights="int4", or a GGUF file'
        )
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise UnsupportedError(f"{folder} has the activation {config['hidden_act']!r}, not silu")
    tensors = {
        name.removeprefix("model."): tensor
        for path in _shards(folder)
        for name, tensor in _tensors(path).items()
        if not name.endswith("rotary_emb.inv_freq")
    }
    head = f"{transformer.HEAD}.weight"
    if config.get("tie_word_embeddings") and head in tensors:
        tensors.setdefault(f"{transformer.EMBEDDING}.weight", tensors.pop(head))
    elif not config.get("tie_word_embeddings") and head not in tensors:
        raise ModelError(f"{folder} lacks the tensor {head!r}, and its embeddings are not tied")
    stops = config.tokens("eos_token_id")
    shape = _architecture(config, len(tensors))
    return transformer.describe(folder, shape, tensors, weights, lambda: text.read(folder, stops))


def _architecture(config: Settings, most_layers: int) -> Architecture:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    width, context = (
        config.count("head_dim", hidden // heads),
        config.count("max_position_embeddings"),
    )
    layers, window = (
        min(config.count("num_hidden_layers"), most_layers),
        config.count("sliding_window", 0),
    )
    slides = [config["model_type"] == "mistral"] * layers
    if config.get("use_sliding_window"):
        slides = [number >= config.get("max_window_layers", 28) for number in range(layers)]
    if len(kinds := config.get("layer_types", ())) == layers:
        slides = [kind == "sliding_attention" for kind in kinds]
    given = {"rope_theta": config.get("rope_theta")} | config.part("rope_parameters")
    rope = Settings(given | config.part("rope_scaling"), config.where)
    if (rope | config).get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError(f"{config.where}: a partial_rotary_factor is not supported")
    groups, epsilon = (
        config.count("num_key_value_heads", heads),
        config.number("rms_norm_eps", 1e-6),
    )
    windows, turn = [window * x for x in slides], rotary.frequencies(rope, width, context)
    return Architecture(hidden, heads, groups, width, windows, float(epsilon), context, *turn)


def _shards(folder: Path) -> list[Path]:
    if (whole := folder / "model.safetensors").exists():
        return [whole]
    if not (folder / _INDEX).exists():
        raise ModelError(
            f"{folder} has no model.safetensors, nor {_INDEX}: save the model as safetensors. "
            "Pickled weights are not read, since they can run code"
        )
    names = Settings.read(folder / _INDEX).part("weight_map").values()
    return [folder / Path(name).name for name in sorted(set(map(str, names)))]


def _tensors(path: Path) -> dict[str, Stored]:
    """Return a file's tensors, which lie end to end at its end. None is read yet."""
    safetensors, file = files.library("safetensors"), File.open(path)
    try:
        with safetensors.safe_open(path, "np") as opened:
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            forms = {name: (x.get_dtype(), tuple(x.get_shape())) for name, x in slices.items()}
    except (safetensors.SafetensorError, OSError) as error:
        why = f"{path} is cut short, or is not safetensors ({reason(error)}): download it again"
        raise ModelError(why) from None
    found, end = {}, file.size
    for name, (kind, shape) in reversed(forms.items()):
        if kind not in _TYPES:
            raise UnsupportedError(
                f"{path}: {name!r} has the type or quantisation {kind}, and not F32, F16 or BF16"
            )
        dtype, each = _TYPES[kind]
        end -= (size := math.prod(shape) * each)
        found[name] = Stored(dtype, shape, Blob(file, end, size))
    return found
