"""Download real models with symbolic sizes, or export them once with PyTorch's two exporters."""

from __future__ import annotations

import functools
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

GPT2_LAYERS, GPT2_HEADS, GPT2_HEAD_SIZE = 6, 12, 64
GPT2_CACHE = [f"{part}_{i}" for i in range(GPT2_LAYERS) for part in ("key", "value")]


def _download(repo: str, name: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repo, name), path)


def export(
    net: Any,
    forward: Callable[..., Any],
    inputs: Mapping[str, tuple[Any, Mapping[int, str]]],
    path: Path,
    dynamo: bool,
) -> None:
    """Export a model. `inputs` has an example of each, and the names of its symbolic axes."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, *values: Any) -> Any:
            return forward(*values)

    examples = tuple(example for example, _ in inputs.values())
    axes = {name: dict(free) for name, (_, free) in inputs.items()}
    options: dict[str, Any] = {"dynamic_axes": axes, "opset_version": 17}
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes.values()),), "external_data": False}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        module = Wrapper().eval()
        torch.onnx.export(module, examples, path, input_names=list(axes), dynamo=dynamo, **options)


def _gpt2(path: Path, dynamo: bool) -> None:
    import torch
    import transformers

    net = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(ids: Any, mask: Any, positions: Any, *past: Any) -> Sequence[Any]:
        cache = transformers.DynamicCache()
        for layer in range(GPT2_LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = net(ids, cache, attention_mask=mask, position_ids=positions, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    free = {0: "batch", 1: "tokens"}
    inputs = {
        "input_ids": (torch.ones(2, 3, dtype=torch.int64), free),
        "attention_mask": (torch.ones(2, 8, dtype=torch.int64), {0: "batch", 1: "total"}),
        "position_ids": (torch.arange(5, 8).repeat(2, 1), free),
    }
    for name in GPT2_CACHE:
        inputs[name] = torch.zeros(2, GPT2_HEADS, 5, GPT2_HEAD_SIZE), {0: "batch", 2: "past"}
    export(net, forward, inputs, path, dynamo)


def _whisper(path: Path, dynamo: bool) -> None:
    import torch
    import transformers

    net = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"input_features": (torch.zeros(2, 80, 3000), {0: "batch"})}
    export(net, lambda x: net(x).last_hidden_state, inputs, path, dynamo)


def _detr(path: Path, dynamo: bool) -> None:
    import torch
    import transformers

    net = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")

    def forward(image: Any) -> Sequence[Any]:
        found = net(image)
        return found.logits, found.pred_boxes

    inputs = {"pixel_values": (torch.zeros(1, 3, 256, 320), {2: "height", 3: "width"})}
    export(net, forward, inputs, path, dynamo)


_PIPER = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WRITERS: dict[str, Callable[[Path], None]] = {
    "minilm": functools.partial(_download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-quantised": functools.partial(
        _download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
    ),
    "piper": functools.partial(_download, "rhasspy/piper-voices", _PIPER),
    **{
        f"{name}-{exporter}": functools.partial(write, dynamo=exporter == "dynamo")
        for name, write in (("distilgpt2", _gpt2), ("whisper", _whisper), ("detr", _detr))
        for exporter in ("script", "dynamo")
    },
}


def path_of(name: str, folder: Path, write: Callable[[Path], None] | None = None) -> Path:
    path = folder / f"{name}.onnx"
    if not path.exists():
        print(f"preparing {path}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            (write or WRITERS[name])(partial := Path(staging, path.name))
            os.replace(partial, path)
    return path
