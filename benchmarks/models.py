"""The benchmark's models: downloaded or exported once, then kept in a folder."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

Feed = dict[str, np.ndarray]
FOLDER = platformdirs.user_cache_path("tvmsched-benchmarks")
_IMAGE = (1, 3, 224, 224)


@dataclass(frozen=True)
class Benchmark:
    """How to get one model, and what to feed it."""

    name: str
    write: Callable[[Path], None]
    feed: Callable[[], Feed]

    def path(self, folder: Path) -> Path:
        path = folder / f"{self.name}.onnx"
        if not path.exists():
            print(f"preparing {path}", file=sys.stderr)
            folder.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            self.write(partial)
            os.replace(partial, path)
        return path


def _image() -> Feed:
    return {"pixel_values": np.random.default_rng(0).standard_normal(_IMAGE, np.float32)}


def tokens(shape: tuple[int, int] = (1, 128)) -> Feed:
    return {
        "input_ids": np.random.default_rng(0).integers(1000, 30000, shape),
        "attention_mask": np.ones(shape, np.int64),
        "token_type_ids": np.zeros(shape, np.int64),
    }


def _seeded(build: Callable[[], Any]) -> Any:
    """Random weights, with batch norm's statistics fitted so that activations keep their scale."""
    import torch

    torch.manual_seed(0)
    net = build().train()
    for layer in net.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        net(torch.randn(4, *_IMAGE[1:]))
    return net


def _export(net: Any, path: Path, feed: Feed) -> None:
    import torch

    class Positional(torch.nn.Module):
        """The exporter passes every default by position, which some models can't take."""

        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, *inputs: Any) -> Any:
            return self.net(*inputs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Positional().eval(),
            tuple(map(torch.from_numpy, feed.values())),
            str(path),
            input_names=list(feed),
            opset_version=17,
            dynamo=False,
        )


def _pretrained(repo: str, config: str, **options: Any) -> Callable[[Path], None]:
    def write(path: Path) -> None:
        import transformers

        auto = transformers.AutoModelForImageClassification
        try:
            net = auto.from_pretrained(repo, **options)
        except OSError:
            print(f"{repo} did not download: using seeded random weights", file=sys.stderr)
            net = _seeded(lambda: auto.from_config(getattr(transformers, config)(num_labels=1000)))
        _export(net, path, _image())

    return write


def _torchvision(name: str) -> Callable[[Path], None]:
    def write(path: Path) -> None:
        import torchvision

        _export(_seeded(lambda: torchvision.models.get_model(name)), path, _image())

    return write


def _minilm(path: Path) -> None:
    from huggingface_hub import hf_hub_download

    try:
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    except OSError:
        import torch
        from transformers import BertConfig, BertModel

        print("MiniLM did not download: using seeded random weights", file=sys.stderr)
        torch.manual_seed(0)
        config = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        _export(BertModel(config, add_pooling_layer=False), path, tokens())


MODELS = {
    model.name: model
    for model in (
        Benchmark("resnet50", _pretrained("microsoft/resnet-50", "ResNetConfig"), _image),
        Benchmark("resnet18", _torchvision("resnet18"), _image),
        Benchmark("mobilenetv2", _torchvision("mobilenet_v2"), _image),
        Benchmark("minilm", _minilm, tokens),
        Benchmark("vit", _pretrained("google/vit-base-patch16-224", "ViTConfig"), _image),
    )
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where to keep the models")


def chosen(parser: argparse.ArgumentParser, options: argparse.Namespace) -> dict[str, Path]:
    """The files of the models asked for, all made before anything is timed."""
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"no model {min(unknown)!r}: choose from {', '.join(MODELS)}")
    try:
        return {name: MODELS[name].path(options.folder) for name in options.models or MODELS}
    except ImportError as error:
        parser.error(f'{error.name} is missing: pip install ".[benchmarks]"')
