"""Measure how the time and the memory of a cold compile grow with the graph. For Linux.

python -m benchmarks.scaling
"""

from __future__ import annotations

import importlib
import multiprocessing
import os
import resource
import tempfile
import time
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tvmsched as ts

_NODES = (200, 500, 1000, 2000)


def _network(count: int) -> onnx.ModelProto:
    """Build residual blocks that all differ in width, so that few kernels are alike."""
    rng = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [name := f"v{len(nodes)}"], **attributes))
        return name

    def weight(*shape: int) -> str:
        values = rng.standard_normal(shape, np.float32) / 8
        weights.append(numpy_helper.from_array(values, f"w{len(weights)}"))
        return weights[-1].name

    x, width = "x", 16
    while len(nodes) < count:
        y = add("MatMul", add("LayerNormalization", x, weight(32)), weight(32, width := width + 1))
        y = add("Add", y, weight(width))
        y = add("Softmax", add("Mul", y, add("Sigmoid", y)))
        x = add("Add", x, add("Tanh", add("Add", add("MatMul", y, weight(width, 32)), weight(32))))
    given = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", 32])
    graph = helper.make_graph(nodes, "net", [given], [onnx.ValueInfoProto(name=x)], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def _measure(count: int) -> tuple[float, float]:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

    proto = _network(count)
    importlib.import_module("tvmsched.compiler.pipeline")
    importlib.import_module("tvmsched.frontends.onnx.program")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TVMSCHED_CACHE_DIR"] = folder
        before, began = peak(), time.perf_counter()
        ts.compile(proto)(np.ones((8, 32), np.float32))
        return time.perf_counter() - began, peak() - before


def main() -> None:
    print("nodes  seconds  ms a node     MB  kB a node")
    for count in _NODES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, size = pool.apply(_measure, (count,))
        each = seconds * 1e3 / count, size * 1e3 / count
        print(f"{count:5} {seconds:8.1f} {each[0]:10.1f} {size:6.0f} {each[1]:10.0f}", flush=True)


if __name__ == "__main__":
    main()
