"""An ONNX model becomes a module of one function, which the ONNX front end compiles whole."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tvmsched.classic import names
from tvmsched.classic.executors import Imported
from tvmsched.classic.ir import IRModule
from tvmsched.compiler import driver
from tvmsched.frontends.relay import expr, types
from tvmsched.runtime.plan import signature

__all__ = ["from_onnx"]


def _type_of(spec: signature.Input) -> types.TensorType | None:
    if spec.shape is None or not spec.dtype:
        return None
    return types.TensorType(
        [x if isinstance(x, int) else types.Any() for x in spec.shape], spec.dtype
    )


def from_onnx(
    model: Any,
    shape: Mapping[str, Any] | None = None,
    dtype: Any = "float32",
    opset: int | None = None,
    freeze_params: bool = False,
    convert_config: Any = None,
) -> tuple[IRModule, dict[str, Any]]:
    """Return a module and its parameters, which are none: the weights stay in the module.

    The types and the opset are those that the model states.
    """
    source = driver.read(model)
    given = {name: types.TensorType(x).shape for name, x in (shape or {}).items()}
    fixed = {name: x for name, x in given.items() if types.is_fixed(x)}
    source = replace(source, inputs=signature.fix_shapes(source.inputs, fixed))
    params = [expr.Var(spec.name, _type_of(spec)) for spec in source.inputs]
    outputs = list(map(_type_of, driver.declared().outputs(source)))
    result: Any = outputs[0] if len(outputs) == 1 else types.TupleType(outputs)
    body = expr.call("from_onnx", params, {}, len(outputs) * (len(outputs) > 1))
    function = Imported(params, body, result)
    function.source, body._type = source, result
    for var in params:
        var._type = var.type_annotation
    function._type = types.FuncType(tuple(x._type for x in params), result)
    return IRModule({"main": function}), {}


for _name in "caffe caffe2 coreml darknet keras mxnet paddle tensorflow tflite".split():
    vars()[f"from_{_name}"] = names.refusal(f"from_{_name}", "convert the model to ONNX")
from_pytorch = names.refusal("from_pytorch", "give ts.compile what torch.export.export returns")
