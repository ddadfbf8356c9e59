"""A Decoder is the ONNX graph of one step: from tokens and caches, to the next token's logits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvmsched.frontends.onnx import reader, support
from tvmsched.llm.text import Vocabulary
from tvmsched.runtime.formats.archive import Blob
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan.signature import State

IDS, START, ROOM = "input_ids", "start", "room"
"""The tokens take the caches' rows from `start` on. `room` is as long as the caches are to be."""
TOKENS, ROWS, _LOGITS = "tokens", "rows", "logits.float32"
# These treat each token alone.
_BY_TOKEN = frozenset(
    """
    Add Cast MatMul MatMulNBits Mul PackedMatMul QuickGelu Sigmoid SimplifiedLayerNormalization
    SkipSimplifiedLayerNormalization
    """.split()
)


class Decoder:
    """A call such as `g.Add(a, b, name="sum")` adds a node, and returns the name of its result."""

    def __init__(self, proto: onnx.ModelProto | None = None) -> None:
        self.proto = proto or onnx.ModelProto(opset_import=[helper.make_opsetid("", 22)])
        self.nodes: list[onnx.NodeProto] = []
        self._caches: dict[str, tuple[int, int]] = {}
        self._attended = 0
        tokens = self.Gather(self.Shape(IDS, name="positions.shape"), 1, name="positions.count")
        counting = self.Range(0, tokens, 1, name="positions.counting")
        self.positions = self.Add(counting, START, name="positions")

    def __getattr__(self, operator: str) -> Callable[..., str]:
        if not operator[0].isupper():
            raise AttributeError(operator)

        def add(*operands: Any, name: str, **attributes: Any) -> str:
            inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
            domain = support.domain_of(operator)
            self.nodes.append(
                helper.make_node(operator, inputs, [name], name, domain=domain, **attributes)
            )
            return name

        return add

    def _constant(self, value: Any) -> str:
        name = f"constant {len(self.proto.graph.initializer)}"
        self.proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def attention(
        self,
        name: str,
        qkv: Sequence[str],
        turn: Sequence[str],
        shape: tuple[int, int],
        firsts: Sequence[int] = (0, 0),
        **options: Any,
    ) -> str:
        """Add a cache with this many heads of this width, and attention over it."""
        self._caches[cache := f"{name}.cache"] = shape
        rotation = {"interleaved": options.get("interleaved", 0), "firsts": firsts}
        cache = self.UpdateCache(*qkv[1:], cache, START, ROOM, *turn, name=f"{cache}d", **rotation)
        result = self.CachedAttention(qkv[0], cache, START, *turn, name=name, **options)
        self._attended = len(self.nodes)
        return result

    def _for_the_last_token(self) -> None:
        """Compute nothing more for the other tokens, once all their keys and values are cached."""
        before, rest = self.nodes[: self._attended], self.nodes[self._attended :]
        is_by_token = all(node.op_type in {"Constant", *_BY_TOKEN} for node in rest)
        computed = {IDS}
        for node in (node for node in before if not computed.isdisjoint(node.input)):
            computed.update(filter(None, node.output))
        read = dict.fromkeys(x for node in rest for x in node.input if x in computed)
        self.nodes = before
        for name in read if is_by_token else ():
            last = self.Slice(name, [-1], [1 << 62], [1], name=f"{name}.last")
            for node in rest:
                node.input[:] = [last if x == name else x for x in node.input]
        self.nodes += rest

    def finish(self, logits: str) -> None:
        self._for_the_last_token()
        last = self.Slice(logits, [-1], [1 << 62], [1], name="logits.last")
        self.Cast(last, to=onnx.TensorProto.FLOAT, name=_LOGITS)

    def source(self, cache_type: str, path: Path, data: Mapping[str, Blob] | None = None) -> Source:
        def declared(name: str, dtype: str, *shape: int | str) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, support.element_type(dtype), shape)

        graph, caches = self.proto.graph, self._caches
        inputs = [
            declared(IDS, "int64", 1, TOKENS),
            declared(START, "int64", 1),
            declared(ROOM, "uint8", ROOM, 0),
            *(declared(name, cache_type, ROWS, 2, *shape) for name, shape in caches.items()),
        ]
        outputs = [onnx.ValueInfoProto(name=x) for x in (_LOGITS, *(f"{x}d" for x in caches))]
        whole = onnx.GraphProto(node=self.nodes, input=inputs, output=outputs)
        whole.initializer.extend(graph.initializer)
        proto = onnx.ModelProto(
            graph=whole, opset_import=self.proto.opset_import, functions=self.proto.functions
        )
        source = reader.in_place(proto, str(path), path, data)
        return replace(source, state=tuple(State(name, f"{name}d", 0) for name in caches))


@dataclass(frozen=True)
class Description:
    """This is what each kind of file is read as."""

    source: Callable[[str], Source]
    """This makes the graph, given the caches' type."""
    is_quantised: bool
    context: int
    tokens: int
    """The model has logits for so many tokens."""
    widest: int
    """A token has at most about this many activations in one tensor."""
    vocabulary: Callable[[], Vocabulary]
