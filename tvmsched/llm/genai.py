"""This module reads a folder of ONNX Runtime GenAI, and gives its graph our caches."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from tvmsched.errors import InputError, ModelError, UnsupportedError, reason
from tvmsched.llm import text, transformer
from tvmsched.llm.files import Settings
from tvmsched.llm.graph import IDS, Decoder, Description
from tvmsched.runtime.formats.archive import File

CONFIG = "genai_config.json"
# GroupQueryAttention may have other attributes than these only at their defaults.
_TAKEN = "do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale".split()
_DEFAULTS = {
    "causal": (1,),
    "smooth_softmax": (0, -1),
    "k_quant_type": (b"NONE",),
    "v_quant_type": (b"NONE",),
}


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {x.name: helper.get_attribute_value(x) for x in node.attribute}


def read(folder: Path, weights: str | None) -> Description:
    config = Settings.read(folder / CONFIG).part("model")
    if config.get("type") not in transformer.FAMILIES:
        raise transformer.unknown_family(folder, config.get("type"))
    decoder = config.part("decoder")
    file = File.open(folder / Path(str(decoder.get("filename", "model.onnx"))).name)
    try:
        proto = onnx.ModelProto.FromString(file.stream.read())
    except (DecodeError, OSError) as error:
        why = f"{file.name} is not ONNX, or is cut short ({reason(error)}): download it again"
        raise ModelError(why) from None
    nodes = list(proto.graph.node)
    if not (proto.graph.output and any(x.op_type == "GroupQueryAttention" for x in nodes)):
        raise UnsupportedError(
            f"{file.name} has no GroupQueryAttention, or is cut short: build it again for the CPU"
        )
    products = [_attributes(x) for x in nodes if x.op_type == "MatMulNBits"]
    if weights and not products:
        raise InputError(
            f"weights= can't quantise {folder}: build it with -p int4, or leave it out"
        )
    rewriter = _Rewriter(proto, decoder, nodes)
    for node in nodes:
        rewriter.add(node)
    rewriter.g.finish(decoder.part("outputs").get("logits", "logits"))
    tokens, stops = config.count("vocab_size"), config.tokens("eos_token_id")
    widths = [x.get("N", 0) for x in products if x.get("N") != tokens]
    return Description(
        lambda cache_type: rewriter.g.source(cache_type, folder),
        bool(products),
        min([config.count("context_length"), *rewriter.lengths]),
        tokens,
        max(widths, default=4 * decoder.count("hidden_size")),
        lambda: text.read(folder, stops),
    )


class _Rewriter:
    def __init__(
        self, proto: onnx.ModelProto, decoder: Settings, nodes: Sequence[onnx.NodeProto]
    ) -> None:
        self.g, self._decoder, self._nodes = Decoder(proto), decoder, nodes
        self._makers = {name: node for node in nodes for name in node.output}
        self._dims = {tensor.name: tensor.dims for tensor in proto.graph.initializer}
        self._types = {x.name: x.type.tensor_type.elem_type for x in proto.graph.input}
        self._rows: dict[str, str] = {}
        self.lengths: list[int] = []
        """The rotary embedding's tables have so many positions."""
        names = decoder.part("inputs")
        if (ids := names.get("input_ids", IDS)) != IDS:
            self.g.Identity(IDS, name=ids)
        self.g.Unsqueeze(self.g.positions, [0], name=names.get("position_ids", "position_ids"))

    def add(self, node: onnx.NodeProto) -> None:
        if node.op_type == "GroupQueryAttention":
            self._attention(node)
        elif node.op_type != "GatherBlockQuantized" or not self._tied(node):
            self.g.nodes.append(node)

    def _wide(self, x: str, name: str) -> str:
        return self.g.Cast(x, to=onnx.TensorProto.FLOAT, name=name)

    def _attention(self, node: onnx.NodeProto) -> None:
        given, (q, k, v, past, _, _, _, *rest) = _attributes(node), [*node.input, *[""] * 9]
        unusual = [
            x for x, y in given.items() if x not in _TAKEN and y not in _DEFAULTS.get(x, (0,))
        ]
        if unusual := [*unusual, *filter(None, rest[2:])]:
            why = f"node {node.name!r} is not supported with {unusual[0]}"
            raise UnsupportedError(f"{self._decoder.where}: {why}")
        counts = Settings(given, f"node {node.name!r}")
        heads, groups = counts.count("num_heads"), counts.count("kv_num_heads")
        width, name = self._decoder.count("head_size"), node.name or f"{node.output[0]}.attention"
        firsts = (0, 0) if k else (heads * width, (heads + groups) * width)
        qkv = [
            self._wide(x or q, f"{name}.{part}") for x, part in zip((q, k, v), "qkv", strict=True)
        ]
        y = self.g.attention(
            name,
            qkv,
            list(map(self._rows_of, rest[:2])) if given.get("do_rotary") else [],
            (groups, width),
            firsts,
            heads=heads,
            scale=given.get("scale", 0.0),
            window=given.get("local_window_size", 0),
            interleaved=given.get("rotary_interleaved", 0),
        )
        self.g.Cast(y, to=self._types.get(past, onnx.TensorProto.FLOAT), name=node.output[0])

    def _rows_of(self, table: str) -> str:
        if table not in self._rows:
            self.lengths += self._dims.get(table, ())[:1]
            rows = self.g.Gather(table, self.g.positions, name=f"{table}.rows")
            self._rows[table] = self._wide(rows, f"{table}.float32")
        return self._rows[table]

    def _tied(self, node: onnx.NodeProto) -> bool:
        """Have an embedding read the head's packed weights, if it has no others of its own."""
        (table, ids, *factors), own = filter(None, node.input), _attributes(node)
        maker = self._makers.get(table)
        stored = [maker.input[0] if maker and maker.op_type == "Reshape" else table, *factors]
        for head in (x for x in self._nodes if x.op_type == "MatMulNBits"):
            options = {k: x for k, x in _attributes(head).items() if k != "accuracy_level"}
            is_alike = all(own.get(x) == options.get(x) for x in ("bits", "block_size"))
            is_by_rows = (own.get("gather_axis", 0), own.get("quantize_axis", 1)) == (0, 1)
            if is_alike and is_by_rows and list(filter(None, head.input[1:5])) == stored:
                name = node.name or f"{node.output[0]}.rows"
                y = self.g.PackedGather(ids, *stored, format="nbits", name=name, **options)
                self.g.CastLike(y, factors[0], name=node.output[0])
                return True
        return False
