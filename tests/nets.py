"""Builds ONNX models for tests, and checks them against ONNX Runtime."""

import itertools
import os
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tvmsched as ts


class Net:
    """`net.Relu(x)` adds a node and returns its output's name. Arrays become initializers."""

    def __init__(self, seed=0, opset=18):
        self.rng = np.random.default_rng(seed)
        self.opset, self.numbers = opset, itertools.count()
        self.nodes, self.inputs, self.initializers, self.feed = [], [], [], {}

    def random(self, *shape, dtype=np.float32):
        return self.rng.standard_normal(shape).astype(dtype)

    def weight(self, *shape):
        return self.random(*shape) / np.float32(max(np.prod(shape[1:]), 1) ** 0.5)

    def input(self, value, name=None, shape=None):
        """An input with this value, or with a random one if given a shape."""
        value = self.random(*value) if isinstance(value, tuple) else np.asarray(value)
        name = name or f"x{len(self.inputs)}"
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element, shape or value.shape))
        self.feed[name] = value
        return name

    def _name(self, operand):
        if isinstance(operand, str | None):
            return operand or ""
        array = np.float32(operand) if type(operand) is float else operand
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)

        def add(*operands, outputs=1, name=None, **attributes):
            number = next(self.numbers)
            results = [f"v{number}_{i}" for i in range(outputs)]
            inputs = list(map(self._name, operands))
            self.nodes.append(helper.make_node(operator, inputs, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def model(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.initializers)
        versions = {"": self.opset, "com.microsoft": 1, "ai.onnx.ml": 3}
        used = {"", *(node.domain for node in self.nodes)}
        opsets = [helper.make_opsetid(x, versions.get(x, 1)) for x in sorted(used)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def subgraph(self, build, *inputs, outputs=()):
        """`build` adds nodes on inputs of these dtypes and shapes, and returns the outputs.

        `outputs` has the dtypes and shapes to declare for those.
        """

        def declared(name, dtype, shape):
            element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, element, shape)

        first, names = len(self.nodes), [f"in{next(self.numbers)}" for _ in inputs]
        made = [self.Identity(name) for name in build(*names)]
        nodes, self.nodes = self.nodes[first:], self.nodes[:first]
        results = [declared(name, *kind) for name, kind in zip(made, outputs, strict=False)]
        results += [onnx.ValueInfoProto(name=name) for name in made[len(outputs) :]]
        given = [declared(name, *kind) for name, kind in zip(names, inputs, strict=True)]
        return helper.make_graph(nodes, "inner", given, results)

    def run(self, *outputs, **options):
        return ts.compile(self.model(*outputs), **options)(**self.feed)

    def check(self, *outputs, **options):
        """Compile, compare with ONNX Runtime, and return the compiled model."""
        proto = self.model(*outputs)
        model = ts.compile(proto, **options)
        assert_close(model(**self.feed), reference(proto, self.feed))
        return model


def reference(proto, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)


def assert_close(results, expected):
    """Within 1e-4 of the largest finite output; integers, NaN and infinity exactly."""
    for result, due in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (due.dtype, due.shape)
        if due.dtype.kind == "f":
            scale = np.abs(due[np.isfinite(due)]).max(initial=0)
            np.testing.assert_allclose(result, due, rtol=0, atol=1e-4 * scale)
        else:
            np.testing.assert_array_equal(result, due)


def devices_of(model):
    return {node: str(step.device) for step in model.placement for node in step.nodes}


def small_cnn(seed=0, batch=1):
    """A network with weights to pack, temporaries, and enough work to use several threads."""
    net = Net(seed)
    x = net.input(net.random(1, 3, 32, 32), "image", [batch, 3, 32, 32])
    x = net.Relu(net.Conv(x, net.weight(24, 3, 3, 3), net.random(24), name="stem"), name="relu")
    y = net.Conv(x, net.weight(24, 24, 3, 3), pads=[1] * 4, name="body")
    x = net.Flatten(net.GlobalAveragePool(net.Add(x, y, name="skip"), name="pool"))
    return net, net.model(net.Gemm(x, net.weight(10, 24), transB=1, name="head"))


def python(script, *args, **environment):
    """Run a script in a new process, and return what it printed."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, args)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
