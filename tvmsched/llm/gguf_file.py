"""This module reads a GGUF file, as llama.cpp does."""

from __future__ import annotations

import dataclasses
import functools
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from tvmsched.errors import ModelError, UnsupportedError, reason
from tvmsched.llm import files, gguf_tokenizer, rotary, transformer
from tvmsched.llm.files import Settings
from tvmsched.llm.graph import Description
from tvmsched.llm.transformer import Architecture, Stored
from tvmsched.runtime.formats.archive import Blob, File

_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"} | {
    name: name.lower() for name in "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q6_K".split()
}
_NAMES = {
    "token_embd": transformer.EMBEDDING,
    "output": transformer.HEAD,
    "output_norm": "norm",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_ROPE = {
    "rope_theta": "freq_base",
    "rope_type": "scaling.type",
    "factor": "scaling.factor",
    "original_max_position_embeddings": "scaling.original_context_length",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
}
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def read(path: Path, weights: str | None) -> Description:
    paths = [path]
    if shard := _SHARD.fullmatch(path.name):
        numbers = range(1, int(shard[2]) + 1)
        paths = [path.with_name(f"{shard[1]}-{i:05}-of-{shard[2]}.gguf") for i in numbers] or paths
    (header, tensors), *others = map(_opened, paths)
    if (family := header.get("general.architecture")) not in transformer.FAMILIES:
        raise transformer.unknown_family(path, family)
    tensors |= {name: x for _, more in others for name, x in more.items()}
    own = {k.removeprefix(f"{family}."): x for k, x in header.items()}
    shape = _architecture(Settings(own, path), len(tensors))
    if divisors := tensors.pop("rope_freqs.weight", None):
        if divisors.shape != shape.frequencies.shape or divisors.format not in transformer.FLOATS:
            raise ModelError(f"{path}: rope_freqs.weight must have a float for each rotated pair")
        shape = dataclasses.replace(shape, frequencies=shape.frequencies / divisors.numbers())
    vocabulary = functools.partial(gguf_tokenizer.read, header)
    return transformer.describe(path, shape, tensors, weights, vocabulary)


def _architecture(own: Settings, most_layers: int) -> Architecture:
    hidden, heads = own.count("embedding_length"), own.count("attention.head_count")
    width, context = own.count("attention.key_length", hidden // heads), own.count("context_length")
    rope = Settings({name: own.get(f"rope.{key}") for name, key in _ROPE.items()}, own.where)
    if factor := rope.pop("factor", None) or own.get("rope.scale_linear"):
        rope |= {"factor": factor, "rope_type": rope.get("rope_type", "linear")}
    else:
        rope["rope_type"] = "none"
    if (rotated := own.count("rope.dimension_count", width)) > width:
        raise ModelError(f"{own.where} rotates {rotated} numbers of a head that has {width}")
    frequencies, gain = rotary.frequencies(rope, rotated, context)
    return Architecture(
        hidden,
        heads,
        own.count("attention.head_count_kv", heads),
        width,
        [0] * min(own.count("block_count"), most_layers),
        own.number("attention.layer_norm_rms_epsilon"),
        context,
        frequencies,
        gain * own.number("rope.scaling.attn_factor", 1),
        # The converter reorders these families' queries and keys.
        interleaved=not own["general.architecture"].startswith("qwen"),
    )


def _opened(path: Path) -> tuple[Settings, dict[str, Stored]]:
    file = File.open(path)
    if file.size < 4 or Blob(file, 0, 4).read() != b"GGUF":
        raise ModelError(f"{path} is not a GGUF file: give one, or else a model's folder")
    try:
        reader = _reader()(path)
        header = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, LookupError, OverflowError, RecursionError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise UnsupportedError(f"{path} has an unknown quantisation: {reason(error)}") from None
        why = f"{path} is cut short or damaged ({reason(error)}): download it again"
        raise ModelError(why) from None
    if reader.byte_order != "I":
        raise UnsupportedError(f"{path} is big-endian: convert it with gguf-convert-endian")
    tensors = {}
    for each in reader.tensors:
        if (kind := each.tensor_type.name) not in _FORMATS:
            raise UnsupportedError(
                f"{path}: {each.name!r} has the quantisation {kind}, which is not supported: "
                f"use a file of {', '.join(_FORMATS)}, such as a Q4_K_M"
            )
        name = ".".join(_NAMES.get(part, part) for part in each.name.split("."))
        data = Blob(file, each.data_offset, each.n_bytes)
        tensors[name] = Stored(_FORMATS[kind], tuple(each.shape.tolist()[::-1]), data)
    return Settings(header, path), tensors


@functools.cache
def _reader() -> Any:
    """Return gguf's reader, but for lists. It takes seconds over a vocabulary, an array an item."""
    gguf = files.library("gguf")
    kinds = gguf.GGUFValueType

    class Items(list[Any]):
        nbytes = 0

    class Field(gguf.ReaderField):  # type: ignore[name-defined]
        def contents(self) -> Any:
            return self.parts[-1] if isinstance(self.parts[-1], Items) else super().contents()

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        def _push_field(self, field: Any, skip_sum: bool = False) -> int:
            return super()._push_field(Field(*field), skip_sum)

        def _get_field_parts(self, start: int, kind: int) -> Any:
            if kind != kinds.ARRAY or self.byte_order != "I":
                return super()._get_field_parts(start, kind)
            data, items = memoryview(self.data), Items()
            (each, count), at = struct.unpack_from("<IQ", data, start), start + 12
            if each != kinds.STRING:
                numbers = np.frombuffer(data, self.gguf_scalar_to_np[each], count, at)
                return 12 + numbers.nbytes, [Items(numbers.tolist())], [0], [kind]
            for _ in range(count):
                first, at = at + 8, at + 8 + struct.unpack_from("<Q", data, at)[0]
                items.append(str(data[first:at], "utf-8", "replace"))
            return at - start, [items], [0], [kind]

    return Reader
