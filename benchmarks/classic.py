"""Time ResNet-18 as a classic Relay program, beside the same network from ONNX.

python -m benchmarks.classic
"""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tvmsched as ts
from benchmarks.models import MODELS, add_arguments, chosen
from benchmarks.run import check, compared, compiler
from tvmsched.classic import executors
from tvmsched.classic import relay as _relay

relay: Any = _relay
_ROUNDS = 25


def _network(path: Path, batch: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the file's network as Relay's were written, with a batch norm for each bias."""
    graph, params = onnx.load(path).graph, dict[str, np.ndarray]()
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    values = {graph.input[0].name: relay.var("data", shape=(batch, 3, 224, 224))}

    def parameter(array: np.ndarray) -> Any:
        params[name := f"p{len(params)}"] = array
        return relay.var(name, shape=array.shape)

    def convolution(x: Any, weight: np.ndarray, bias: np.ndarray) -> Any:
        x = relay.nn.conv2d(x, parameter(weight), given["strides"], given["pads"])
        vectors = np.ones_like(bias), bias, np.zeros_like(bias), np.ones_like(bias)
        return relay.nn.batch_norm(x, *map(parameter, vectors), epsilon=0)[0]

    layers: dict[str, Any] = {
        "Add": relay.add,
        "Conv": convolution,
        "Flatten": relay.nn.batch_flatten,
        "Gemm": lambda x, w, b: relay.nn.bias_add(relay.nn.dense(x, parameter(w)), parameter(b)),
        "GlobalAveragePool": relay.nn.global_avg_pool2d,
        "MaxPool": lambda x: relay.nn.max_pool2d(x, (3, 3), (2, 2), padding=(1, 1)),
        "Relu": relay.nn.relu,
    }
    for node in graph.node:
        given = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        operands = (values[x] if x in values else weights[x] for x in node.input)
        values[node.output[0]] = layers[node.op_type](*operands)
    return values[graph.output[0].name], params


def _answer(module: executors.GraphModule, image: np.ndarray) -> np.ndarray:
    module.set_input("data", image)
    module.run()
    return module.get_output(0).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, ["resnet18"])
    print("Relay through a GraphModule, ONNX, and the ratio of their times.")
    for name, path in chosen(parser, parser.parse_args()).items():
        (image,) = (feed := MODELS[name].feed()).values()
        for batch, model in ((1, compiler(path, feed)()), (relay.Any(), ts.compile(path))):
            body, params = _network(path, batch)
            module = executors.GraphModule(relay.build(body, "llvm", params=params)["default"]())
            check(_answer(module, image), model(image)[0])
            module.model.wait()
            model.wait()
            calls = functools.partial(_answer, module, image), functools.partial(model, image)
            print(f"{name}, batch {batch}", compared(*calls, _ROUNDS))


if __name__ == "__main__":
    main()
