"""This module has the interface of `onnx.backend`, so that ONNX's `BackendTest` runs on us."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from tvmsched import api
from tvmsched.compiler import driver
from tvmsched.errors import DeviceError, InputError, UnsupportedError
from tvmsched.model import Model
from tvmsched.runtime import devices

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# BackendTest hands a case's options to `prepare`, with those that are meant for its comparison.
_TOLERANCES = ("atol", "rtol")


class Prepared(BackendRep):
    """This runs a prepared model, which `model` holds."""

    def __init__(self, model: Model) -> None:
        self.model, self._outputs = model, namedtupledict("Outputs", model.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return the outputs, by position or by name, for a list, a mapping or the only input."""
        for name in kwargs:
            raise InputError(f"run has no option {name!r}: give options to prepare")
        is_several = isinstance(inputs, list | tuple | Mapping)
        return self._outputs(*self.model.run(inputs if is_several else [inputs]))


def supports_device(device: str) -> bool:
    """Return whether a device such as "CPU", "CUDA:1" or "opencl" is present."""
    try:
        return devices.device(device).exist
    except DeviceError:
        return False


def is_compatible(model: Any, device: str = "CPU", **kwargs: Any) -> bool:
    """Return whether the device is present, and tvmsched has the model's operators and types."""
    try:
        driver.read(model)
    except UnsupportedError:
        return False
    return supports_device(device)


def prepare(model: Any, device: str = "CPU", **kwargs: Any) -> Prepared:
    """Compile a model for a device that is present, with any other arguments of `ts.compile`."""
    options = {name: value for name, value in kwargs.items() if name not in _TOLERANCES}
    api.check_options("prepare", options.keys() - {"shapes"})
    if why := (found := devices.device(device)).why_absent:
        raise DeviceError(f"{found} is absent: {why}")
    return Prepared(api.compile(model, **dict[str, Any](devices=found) | options))


def run_model(model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Run one node on tensors, by default in the newest opset. Its outputs' types are inferred."""
    names = list(filter(None, node.input))
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise InputError(f"got {len(inputs)} inputs, but the node has {len(names)}")
        inputs = dict(zip(names, inputs, strict=True))
    feed, helper = {name: np.asarray(value) for name, value in inputs.items()}, onnx.helper
    given = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    versions = {node.domain: 1, "": opset_version or onnx.defs.onnx_opset_version()}
    opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
    graph = helper.make_graph([node], node.op_type, given, results)
    return run_model(helper.make_model(graph, opset_imports=opsets), feed, device, **kwargs)
