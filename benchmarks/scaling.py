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


def _measure(count: int) -> tuple[float, float, float]:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

    proto = _network(count)
    importlib.import_module("tvmsched.compiler.pipeline")
    importlib.import_module("tvmsched.frontends.onnx.program")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TVMSCHED_CACHE_DIR"] = folder
        before, began = peak(), time.perf_counter()
        (model := ts.compile(proto))(np.ones((8, 32), np.float32))
        first = time.perf_counter() - began
        model.wait()
        return first, time.perf_counter() - began, peak() - before


def main() -> None:
    print("nodes  first answer, and ms a node  optimised, and ms a node     MB")
    for count in _NODES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            *times, size = pool.apply(_measure, (count,))
        columns = (f"{seconds:12.1f} s {seconds * 1e3 / count:11.1f}" for seconds in times)
        print(f"{count:5}", *columns, f"{size:7.0f}", flush=True)


if __name__ == "__main__":
    main()
