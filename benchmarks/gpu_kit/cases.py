"""This is the table of the kit's cases, in the order that they run. Add a case by adding a row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from benchmarks.gpu_kit import checks, networks
from benchmarks.gpu_kit.records import COMPILED, CUBLAS, EAGER
from benchmarks.gpu_kit.seeds import Call, Integers, Shape
from benchmarks.gpu_kit.trial import GPU, Case
from tvmsched.runtime.plan import HOST, Fault

T = TypeVar("T")

# Measuring a device needs the compiler, so a model that chooses between two is given figures. These
# make the GPU the better choice for any kernel, so that only a budget keeps work off it.
_COSTS = {
    GPU: {"gflops": 15000, "memory_gbps": 2000, "launch_us": 3, "copy_gbps": 20, "copy_us": 15},
    HOST: {"gflops": 500, "memory_gbps": 50, "launch_us": 99, "copy_gbps": 20, "copy_us": 1},
}
_MATMUL = partial(networks.Function, torch.matmul)


def _beside_peers(
    network: Callable[[], nn.Module], *inputs: Shape | Integers, eager: str = EAGER
) -> Case:
    """Return a case that runs wholly on the GPU, beside eager PyTorch and `torch.compile`."""
    return Case(checks.on_the_gpu, network, [inputs], peers=(eager, COMPILED))


def _operator(function: Callable[..., torch.Tensor], *inputs: Shape) -> Case:
    return _beside_peers(partial(networks.Function, function), *inputs)


def _matmul(m: int, k: int, n: int) -> Case:
    return _beside_peers(_MATMUL, (m, k), (k, n), eager=CUBLAS)


def _in_float16(case: Case) -> Case:
    """The result, and attention's weights, are rounded to 11 bits."""
    return replace(case, dtype="float16", tolerance=2.0**-10)


def _with_precision(case: Case, precision: str, bits: int) -> Case:
    """Each factor is rounded to this many bits, and a deep network adds up a few such errors."""
    options = {**case.options, "precision": precision}
    return replace(case, options=options, tolerance=2.0 ** (3 - bits))


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def _conv(image: Shape, channels: int, window: int, **more: Any) -> Case:
    return _beside_peers(
        partial(nn.Conv2d, image[1], channels, window, 1, window // 2, **more), image
    )


def _language(heads: int, width: int, tokens: int, rows: int) -> Case:
    """The activations of each of three products are rounded to 8 bits."""
    start = Integers((1,), rows - tokens, rows - tokens + 1)
    inputs: Call = (1, tokens, heads * width), (rows, 2, heads // 4, width), start
    layer = partial(networks.QuantisedLayer, heads, heads // 4, width)
    return Case(checks.on_the_gpu, layer, [inputs], tolerance=2.0**-6)


def table(is_small: bool) -> dict[str, Case]:
    """Return the cases by name. The small forms are for the simulated driver, which is slow."""

    def size(full: T, small: T) -> T:
        return small if is_small else full

    resnet = size(partial(networks.ResNet), partial(networks.ResNet, [1], 8, 10))
    image, images = size((1, 3, 224, 224), (1, 3, 16, 16)), size((32, 3, 224, 224), (1, 3, 16, 16))
    bert = size(partial(networks.Bert), partial(networks.Bert, 50, 32, 2, 1))
    text, words = size((8, 128), (2, 8)), size(30522, 50)
    width, heads, rows = size(768, 32), size(12, 2), size((8192, 4096), (6, 80))
    perceptron = partial(networks.perceptron, width, size(32768, 256))
    # The shortcut runs on the CPU while the GPU has the rest of its block.
    pins = {"*": GPU, "stages.0.0.shortcut": HOST, size("stages.2", "head"): HOST}
    caches = [(1, heads, past, width // heads) for past in range(size(200, 4))]
    steps: list[Call] = [[(1, 1, width), cache, cache] for cache in caches]
    trips = [Integers((), x, x + 1) for x in size((1, 37, 300), (1, 5))]
    recurrent = (16, width), (size(300, 5), 16, width)
    sides = size([(1, 5), (77, 300), (2048, 3072)], [(1, 5), (19, 40)])
    queries, keys = (size((4, n, 1024, 64), (1, n // 4, 20, 16)) for n in (16, 4))
    attention, large = _operator(_attention, queries, keys, keys), _matmul(*[size(4096, 16)] * 3)

    return {
        "resnet50": _beside_peers(resnet, image),
        "resnet50-batch32": _beside_peers(resnet, images),
        "bert": _beside_peers(bert, Integers(text, 0, words), Integers(text, 0, 2)),
        "split": Case(checks.split, resnet, [[image]], {"pin": pins, "fallback": None}),
        "budget": Case(
            checks.budget,
            resnet,
            [[image]],
            {"devices": [GPU, HOST], "memory": {GPU: size(48 << 20, 6 << 10)}}
            | {"costs": _COSTS, "fallback": None},
        ),
        "out-of-memory": Case(
            checks.out_of_memory,
            perceptron,
            [[(8, width)], [(2 * width, width)]],
            {"devices": GPU},
            faults=[Fault(GPU, "memory", f"{GPU} has no room")],
            peers=(),
        ),
        "session": Case(
            checks.session,
            partial(networks.Decoder, width, heads),
            steps,
            {"devices": GPU, "fallback": None, "state": {"keys": "output_1", "values": "output_2"}},
        ),
        "loop": Case(
            checks.on_the_gpu, partial(networks.Recurrence, width), [[x, *recurrent] for x in trips]
        ),
        "language-int4-token": _language(*size((16, 128, 1, 1024), (4, 16, 1, 9))),
        "language-int4-prompt": _language(*size((16, 128, 256, 1024), (4, 16, 9, 12))),
        "dlpack": Case(checks.dlpack, partial(nn.Linear, width, width), [[(64, width)]], peers=()),
        "matmul-1024": _matmul(*[size(1024, 16)] * 3),
        "matmul-2048": _matmul(*[size(2048, 16)] * 3),
        "matmul-4096": large,
        "matmul-float16": _in_float16(large),
        "matmul-tf32": _with_precision(large, "tf32", 11),
        "matmul-bfloat16": _with_precision(large, "bfloat16", 8),
        "matmul-vector": _matmul(1, *[size(8192, 64)] * 2),
        "attention": attention,
        "attention-float16": _in_float16(attention),
        "resnet50-float16": _with_precision(_beside_peers(resnet, images), "float16", 11),
        "matmul-ragged": _matmul(*size((1021, 769, 3001), (19, 23, 9))),
        "matmul-dynamic": Case(
            checks.on_the_gpu,
            _MATMUL,
            [[(m, width), (width, n)] for m, n in sides],
            peers=(CUBLAS,),
        ),
        "conv-3x3": _conv(size((32, 128, 28, 28), (1, 4, 6, 6)), size(128, 8), 3),
        "conv-1x1": _conv(size((32, 1024, 14, 14), (1, 8, 4, 4)), size(256, 8), 1),
        "conv-depthwise": _conv(
            size((32, 144, 56, 56), (1, 4, 6, 6)), size(144, 4), 3, groups=size(144, 4)
        ),
        "softmax": _operator(lambda x: x.softmax(-1), rows),
        "layer-norm": _beside_peers(partial(nn.LayerNorm, rows[1]), rows),
        "reduce-rows": _operator(lambda x: x.sum(1), rows),
        "reduce-columns": _operator(lambda x: x.sum(0), rows),
        "reduce-all": _operator(lambda x: (x * x).sum(), rows),
        "cpu-scaling": Case(
            checks.cpu_scaling, resnet, [[image]], {"devices": HOST}, peers=(), seconds=90
        ),
    }
