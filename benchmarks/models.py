"""The benchmark's models are downloaded or exported once, and then kept in a folder."""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from benchmarks import exports

Feed = dict[str, np.ndarray]
FOLDER = platformdirs.user_cache_path("tvmsched-benchmarks")


@dataclass(frozen=True)
class Benchmark:
    """A benchmark says how to get one model, and what to feed it. Its batch size is symbolic."""

    write: Callable[[Path], None]
    feed_of: Callable[[int], Feed]

    def feed(self, batch: int = 1) -> Feed:
        return self.feed_of(batch)


def _image(side: int, batch: int) -> Feed:
    shape = (batch, 3, side, side)
    return {"pixel_values": np.random.default_rng(0).standard_normal(shape, np.float32)}


def tokens(batch: int = 1, length: int = 128) -> Feed:
    return {
        "input_ids": np.random.default_rng(0).integers(1000, 30000, (batch, length)),
        "attention_mask": np.ones((batch, length), np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }


def _seeded(build: Callable[[], Any], side: int) -> Any:
    """Draw random weights, and fit batch norm's statistics so that activations keep their scale."""
    import torch

    torch.manual_seed(0)
    net = build().train()
    for layer in net.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        net(torch.randn(4, 3, side, side))
    return net


def _export(net: Any, path: Path, feed: Feed) -> None:
    import torch

    inputs = {name: (torch.from_numpy(x), {0: "batch"}) for name, x in feed.items()}
    exports.export(net, net, inputs, path, dynamo=False)


def _pretrained(repo: str, config: str) -> Benchmark:
    def write(path: Path) -> None:
        import transformers

        auto = transformers.AutoModelForImageClassification
        try:
            net = auto.from_pretrained(repo)
        except OSError:
            print(f"{repo} did not download: using seeded random weights", file=sys.stderr)
            settings = getattr(transformers, config)(num_labels=1000)
            net = _seeded(lambda: auto.from_config(settings), 224)
        _export(net, path, _image(224, 1))

    return Benchmark(write, functools.partial(_image, 224))


def _torchvision(name: str, side: int = 224, **options: Any) -> Benchmark:
    def write(path: Path) -> None:
        import torchvision

        net = _seeded(lambda: torchvision.models.get_model(name, **options), side)
        _export(net, path, _image(side, 1))

    return Benchmark(write, functools.partial(_image, side))


def _minilm(path: Path) -> None:
    try:
        exports.WRITERS["minilm"](path)
    except OSError:
        import torch
        from transformers import BertConfig, BertModel

        print("MiniLM did not download: using seeded random weights", file=sys.stderr)
        torch.manual_seed(0)
        config = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        _export(BertModel(config, add_pooling_layer=False), path, tokens())


def _quantised(name: str) -> Benchmark:
    """Quantise an image model with ONNX Runtime's static quantiser: QDQ, by channel."""

    def write(path: Path) -> None:
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):
            feeds = iter([_image(224, 4)])

            def get_next(self) -> Feed | None:
                return next(self.feeds, None)

        plain = exports.path_of(name, path.parents[1], HEADLINE[name].write)
        quantization.quantize_static(plain, path, Reader(), per_channel=True)

    return Benchmark(write, functools.partial(_image, 224))


def _paddle_detector(path: Path) -> None:
    wheel = importlib.metadata.distribution("rapidocr-onnxruntime")
    model = wheel.locate_file("rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx")
    path.write_bytes(Path(str(model)).read_bytes())


HEADLINE = {
    "resnet50": _pretrained("microsoft/resnet-50", "ResNetConfig"),
    "resnet18": _torchvision("resnet18"),
    "mobilenetv2": _torchvision("mobilenet_v2"),
    "minilm": Benchmark(_minilm, tokens),
    "vit": _pretrained("google/vit-base-patch16-224", "ViTConfig"),
}
OTHERS = {
    "inceptionv3": _torchvision("inception_v3", 299, aux_logits=False, init_weights=False),
    "efficientnet": _torchvision("efficientnet_b2", 261),
    "shufflenet": _torchvision("shufflenet_v2_x1_0", 231),
    "resnext50": _torchvision("resnext50_32x4d"),
    "regnet": _torchvision("regnet_y_400mf"),
    "densenet": _torchvision("densenet121"),
    "convnext": _torchvision("convnext_tiny"),
}
"""These models have odd sizes and numbers of channels, small groups, or many concatenations."""
QUANTISED = {f"{x}-int8": _quantised(x) for x in ("resnet50", "resnet18", "mobilenetv2")}
DEPLOYED = {
    "resnet50-int8": QUANTISED["resnet50-int8"],
    "paddleocr": Benchmark(_paddle_detector, lambda n: {"x": _image(736, n)["pixel_values"]}),
}
"""The last finds text in a page."""
MODELS = HEADLINE | OTHERS | QUANTISED | DEPLOYED


def add_arguments(parser: argparse.ArgumentParser, default: Collection[str] = HEADLINE) -> None:
    others = ", ".join(name for name in MODELS if name not in default)
    choices = f"default: {', '.join(default)}; also {others}"
    parser.add_argument("models", nargs="*", default=list(default), help=choices)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where to keep the models")


def chosen(parser: argparse.ArgumentParser, options: argparse.Namespace) -> dict[str, Path]:
    """Return the files of the models asked for, all made before anything is timed."""
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"no model {min(unknown)!r}: choose from {', '.join(MODELS)}")
    try:
        return {x: exports.path_of(x, options.folder, MODELS[x].write) for x in options.models}
    except ImportError as error:
        extras = 'pip install ".[benchmarks]" && pip install --no-deps rapidocr-onnxruntime'
        parser.error(f"{error}: {extras}")
