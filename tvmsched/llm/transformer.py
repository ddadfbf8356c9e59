"""This module writes the graph that the Llama, Mistral, Qwen2 and Qwen3 families share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (it tells NumPy of bfloat16)
import numpy as np
import onnx

from tvmsched.errors import ModelError, UnsupportedError
from tvmsched.frontends.onnx import support
from tvmsched.llm.graph import IDS, Decoder, Description
from tvmsched.llm.text import Vocabulary
from tvmsched.runtime.formats.archive import Blob
from tvmsched.runtime.formats.saved import Source

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
FLOATS = ("float32", "float16", "bfloat16")
EMBEDDING, HEAD = "embed_tokens", "lm_head"
# Of a model in 4 bits, these matrices lose most by it, and get more.
_MORE_BITS = {HEAD: 6, "v_proj": 8, "down_proj": 5}


class Stored(NamedTuple):
    format: str
    """This is one of FLOATS, or one of GGUF's block formats."""
    shape: tuple[int, ...]
    data: Blob

    def numbers(self) -> np.ndarray:
        return np.frombuffer(self.data.read(), self.format).astype(np.float32)


@dataclass(frozen=True)
class Architecture:
    hidden: int
    heads: int
    groups: int
    width: int
    windows: Sequence[int]
    """Each layer sees so many tokens, or with 0 all."""
    epsilon: float
    context: int
    frequencies: np.ndarray
    gain: float
    """The rotary embedding's cosines and sines are multiplied by this."""
    interleaved: bool = False


def unknown_family(path: Path, name: object) -> UnsupportedError:
    return UnsupportedError(
        f"{path} has the architecture {name!r}, which is not supported: use a model of the "
        "Llama, Mistral, Qwen2 or Qwen3 families"
    )


def describe(
    path: Path,
    shape: Architecture,
    tensors: Mapping[str, Stored],
    weights: str | None,
    vocabulary: Callable[[], Vocabulary],
) -> Description:
    """Describe a model whose tensors are named as in Transformers. With no head, it is tied."""
    if shape.heads % shape.groups:
        raise ModelError(f"{path}: {shape.heads} heads can't share {shape.groups} heads of keys")
    writer = _Writer(path, shape, tensors, weights)
    writer.g.finish(writer.model())
    for name in sorted(tensors.keys() - writer.data.keys())[:1]:
        raise UnsupportedError(f"{path} has a tensor {name!r}, which no supported architecture has")

    def source(cache_type: str) -> Source:
        return writer.g.source(cache_type, path, writer.data)

    is_quantised = bool(weights) or any(x.format not in FLOATS for x in tensors.values())
    tokens, widest = (tensors[f"{x}.weight"].shape[0] for x in (EMBEDDING, "layers.0.mlp.up_proj"))
    return Description(source, is_quantised, shape.context, tokens, widest, vocabulary)


class _Writer:
    def __init__(
        self, path: Path, shape: Architecture, tensors: Mapping[str, Stored], weights: str | None
    ) -> None:
        self._path, self._shape, self._tensors, self._weights = path, shape, tensors, weights
        self.g, self.data = Decoder(), dict[str, Blob]()

    def _stored(self, name: str, *shape: int | None) -> Stored:
        """Add a tensor to the graph. It must have this shape, where None is any size."""
        if (found := self._tensors.get(name)) is None:
            raise ModelError(f"{self._path} lacks the tensor {name!r}: download it again")
        sizes = zip(shape, found.shape, strict=False)
        fits = len(shape) == len(found.shape) and all(a in (b, None) for a, b in sizes)
        if not (fits and all(found.shape)):
            raise ModelError(
                f"{self._path}: {name!r} has shape {found.shape}, but its settings ask for {shape}"
            )
        if name not in self.data:
            self.data[name], is_plain = found.data, found.format in FLOATS
            if not (is_plain or shape[1:]):
                raise UnsupportedError(f"{self._path}: the vector {name!r} must not be quantised")
            element = support.element_type(found.format if is_plain else "uint8")
            dims = found.shape if is_plain else [found.data.size]
            self.g.proto.graph.initializer.add(
                name=name, data_type=element, dims=dims, raw_data=b""
            )
        return found

    def _vector(self, name: str, size: int) -> str:
        self._stored(name, size)
        return self.g.Cast(name, to=onnx.TensorProto.FLOAT, name=f"{name}.float32")

    def _matrix(self, name: str, role: str, *shape: int | None) -> dict[str, Any]:
        """Return the attributes that say how a matrix is stored, and how it is to be quantised."""
        found = self._stored(f"{name}.weight", *shape)
        options: dict[str, Any] = {"N": found.shape[0], "K": found.shape[1]}
        if found.format not in FLOATS:
            return options | {"format": found.format}
        bits = {None: 0, "int8": 8, "int4": _MORE_BITS.get(role, 4)}
        return options | {"bits": bits[self._weights]}

    def _linear(self, name: str, x: str, outputs: int | None, inputs: int) -> str:
        options = self._matrix(name, name.rpartition(".")[2], outputs, inputs)
        y = self.g.PackedMatMul(x, f"{name}.weight", rounds=1, name=name, **options)
        if f"{name}.bias" not in self._tensors:
            return y
        return self.g.Add(y, self._vector(f"{name}.bias", options["N"]), name=f"{name}.biased")

    def _norm(self, name: str, x: str, size: int) -> str:
        scale = self._vector(f"{name}.weight", size)
        return self.g.SimplifiedLayerNormalization(x, scale, epsilon=self._shape.epsilon, name=name)

    def model(self) -> str:
        g, shape = self.g, self._shape
        head = HEAD if f"{HEAD}.weight" in self._tensors else EMBEDDING
        options = self._matrix(EMBEDDING, EMBEDDING if head == HEAD else HEAD, None, shape.hidden)
        x = g.PackedGather(IDS, f"{EMBEDDING}.weight", name=EMBEDDING, **options)
        places = g.Cast(g.positions, to=onnx.TensorProto.FLOAT, name="rotary.positions")
        places = g.Unsqueeze(places, [1], name="rotary.column")
        angles = g.Mul(places, shape.frequencies.astype(np.float32), name="rotary.angles")
        turn = [
            g.Mul(
                wave(angles, name=f"rotary.{i}"), np.float32(shape.gain), name=f"rotary.{i}.scaled"
            )
            for i, wave in (("cosines", g.Cos), ("sines", g.Sin))
        ]
        for number, window in enumerate(shape.windows):
            x = self._attention(f"layers.{number}", x, turn, window)
            x = self._feed_forward(f"layers.{number}", x)
        options = self._matrix(head, HEAD, options["N"], shape.hidden)
        x = self._norm("norm", x, shape.hidden)
        return g.PackedMatMul(x, f"{head}.weight", rounds=1, name=HEAD, **options)

    def _attention(self, layer: str, x: str, turn: Sequence[str], window: int) -> str:
        g, shape, name = self.g, self._shape, f"{layer}.self_attn"
        normed, qkv = self._norm(f"{layer}.input_layernorm", x, shape.hidden), []
        for part, heads in zip("qkv", (shape.heads, shape.groups, shape.groups), strict=True):
            y = self._linear(f"{name}.{part}_proj", normed, heads * shape.width, shape.hidden)
            if f"{(norm := f'{name}.{part}_norm')}.weight" in self._tensors and part != "v":
                y = g.Reshape(y, [0, 0, heads, shape.width], name=f"{norm}.split")
                y = g.Reshape(self._norm(norm, y, shape.width), [0, 0, -1], name=f"{norm}.joined")
            qkv.append(y)
        options: Any = {"heads": shape.heads, "window": window, "interleaved": shape.interleaved}
        y = g.attention(name, qkv, turn, (shape.groups, shape.width), **options)
        y = self._linear(f"{name}.o_proj", y, shape.hidden, shape.heads * shape.width)
        return g.Add(x, y, name=f"{name}.residual")

    def _feed_forward(self, layer: str, x: str) -> str:
        g, hidden, name = self.g, self._shape.hidden, f"{layer}.mlp"
        normed = self._norm(f"{layer}.post_attention_layernorm", x, hidden)
        up = self._linear(f"{name}.up_proj", normed, None, hidden)
        inner = self._tensors[f"{name}.up_proj.weight"].shape[0]
        gate = self._linear(f"{name}.gate_proj", normed, inner, hidden)
        gate = g.Mul(gate, g.Sigmoid(gate, name=f"{name}.sigmoid"), name=f"{name}.silu")
        y = self._linear(f"{name}.down_proj", g.Mul(gate, up, name=f"{name}.gated"), hidden, inner)
        return g.Add(x, y, name=f"{name}.residual")
