"""The kit's networks are written in plain `torch.nn`, since the other machine may have no more."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Function(nn.Module):
    """This is a network with no weights, which applies a function to its inputs."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def perceptron(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def _convolution(before: int, after: int, window: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, window, stride, window // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class _Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        after = 4 * width
        self.narrow = _convolution(before, width, 1)
        self.mix = _convolution(width, width, 3, stride)
        self.widen = _convolution(width, after, 1)
        is_same = (before, stride) == (after, 1)
        self.shortcut = nn.Identity() if is_same else _convolution(before, after, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.widen(self.mix(self.narrow(x).relu()).relu()) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    """With the default arguments this is ResNet-50, with strides in its 3×3 convolutions."""

    def __init__(
        self, depths: Sequence[int] = (3, 4, 6, 3), width: int = 64, classes: int = 1000
    ) -> None:
        super().__init__()
        self.stem = nn.Sequential(_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.stages, channels = nn.Sequential(), width
        for stage, depth in enumerate(depths):
            self.stages.append(blocks := nn.Sequential())
            for block in range(depth):
                blocks.append(
                    _Bottleneck(channels, width << stage, 2 if stage and not block else 1)
                )
                channels = 4 * width << stage
        self.head = nn.Linear(channels, classes)

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.stages(self.stem(image)).mean((2, 3)))


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


class _Layer(nn.Module):
    """This is a transformer's layer, which normalises after each residual sum as BERT's does."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.feed_forward = perceptron(width, 4 * width)
        self.first_norm, self.second_norm = (nn.LayerNorm(width, 1e-12) for _ in range(2))

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _split_heads(self.key(x), self.heads), _split_heads(self.value(x), self.heads)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        queries = _split_heads(self.query(x), self.heads)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, mask)
        x = self.first_norm(x + self.merge(mixed.transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.feed_forward(x))


class Bert(nn.Module):
    """With the default arguments this has the layers of BERT-base, for one segment of text."""

    def __init__(
        self, words: int = 30522, width: int = 768, heads: int = 12, layers: int = 12
    ) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(512, width)
        self.norm, self.pooler = nn.LayerNorm(width, 1e-12), nn.Linear(width, width)
        self.layers = nn.ModuleList(_Layer(width, heads) for _ in range(layers))

    def forward(self, tokens: Tensor, is_padding: Tensor) -> tuple[Tensor, Tensor]:
        x = self.norm(self.words(tokens) + self.positions.weight[: tokens.shape[1]])
        mask = is_padding[:, None, None].to(x.dtype) * -1e4
        for layer in self.layers:
            x = layer(x, *layer.keys_and_values(x), mask)
        return x, self.pooler(x[:, 0]).tanh()


class Decoder(nn.Module):
    """This layer takes one token, and returns its result and the caches with the token added."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.layer = _Layer(width, heads)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        key, value = self.layer.keys_and_values(x)
        keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        return self.layer(x, keys, values, None), keys, values


class Recurrence(nn.Module):
    """This folds the first `trips` rows into a state, and returns the last one and their sum."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Linear(width, width, bias=False)

    def forward(self, trips: Tensor, state: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        total = state
        for row in rows[: int(trips)]:
            state = (self.mix(state) + row).tanh()
            total = total + state
        return state, total

    def to_onnx(self, trips: Tensor, state: Tensor, rows: Tensor) -> Any:
        """Return the same computation as an ONNX Loop, since exporting would unroll it."""
        import onnx.parser

        one, many = (f"float{list(x.shape)}" for x in (state, rows))
        model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["" : 18]>
            recurrence (int64 trips, {one} first, {many} rows) => ({one} last, {one} sum) {{
                last, sum = Loop (trips, "", first, first) <
                    body = step (int64 count, bool going, {one} state, {one} total)
                        => (bool still, {one} next, {one} more) {{
                        row = Gather (rows, count)
                        mixed = Gemm <transB = 1> (state, mix, row)
                        next = Tanh (mixed)
                        more = Add (total, next)
                        still = Identity (going)
                    }}>
            }}
        """)
        model.graph.initializer.append(onnx.numpy_helper.from_array(self.mix.weight.numpy(), "mix"))
        return model


class QuantisedLayer(nn.Module):
    """This is a language model's layer in 4 bits, for the tokens in the last rows of its cache."""

    def __init__(self, heads: int, groups: int, width: int) -> None:
        super().__init__()
        self.counts, hidden = (heads, groups, groups), heads * width
        self.qkv = nn.Linear(hidden, sum(self.counts) * width, bias=False)
        self.up, self.down = (
            nn.Linear(hidden, 4 * hidden, False),
            nn.Linear(4 * hidden, hidden, False),
        )
        self._rounded: dict[object, Tensor] = {}

    def _linear(self, x: Tensor, layer: nn.Linear) -> Tensor:
        if (key := (layer.weight.shape, x.device, x.dtype)) not in self._rounded:
            runs = layer.weight.float().reshape(-1, 32)
            scales = (runs.gather(1, runs.abs().argmax(1, True)) / -8).half().float()
            rounded = (runs / scales).round().clamp(-8, 7) * scales
            self._rounded[key] = rounded.reshape(key[0]).to(x.dtype)
        return functional.linear(x, self._rounded[key])

    def forward(self, x: Tensor, cache: Tensor, start: Tensor) -> Tensor:
        tokens, (rows, _, _, width) = x.shape[1], cache.shape
        q, *new = self._linear(x, self.qkv).reshape(tokens, -1, width).split(self.counts, 1)
        k, v = (torch.cat([cache[: rows - tokens, i], new[i]]).transpose(0, 1) for i in range(2))
        is_seen = torch.ones(tokens, rows, dtype=torch.bool, device=x.device).tril(rows - tokens)
        y = functional.scaled_dot_product_attention(
            q.transpose(0, 1), k, v, is_seen, enable_gqa=True
        )
        y = self._linear(y.transpose(0, 1).reshape(x.shape), self.up)
        return x + self._linear(functional.relu(y), self.down)

    def to_onnx(self, x: Tensor, cache: Tensor, start: Tensor) -> Any:
        import onnx.parser

        def product(name: str, of: str) -> str:
            n, k = getattr(self, name).weight.shape
            return f"tvmsched.PackedMatMul <N = {n}, K = {k}, bits = 4, rounds = 1> ({of}, {name})"

        (heads, groups, _), width = self.counts, cache.shape[3]
        firsts, kind = [heads * width, (heads + groups) * width], f"float{list(x.shape)}"
        model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["" : 18]>
            layer ({kind} x, float{list(cache.shape)} cache, int64[1] start) => ({kind} y) {{
                all = {product("qkv", "x")}
                new = tvmsched.UpdateCache <firsts = {firsts}> (all, all, cache, start, cache)
                attended = tvmsched.CachedAttention <heads = {heads}> (all, new, start)
                wide = {product("up", "attended")}
                active = Relu (wide)
                more = {product("down", "active")}
                y = Add (x, more)
            }}
        """)
        for name in ("qkv", "up", "down"):
            weight = getattr(self, name).weight.numpy()
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
        return model
