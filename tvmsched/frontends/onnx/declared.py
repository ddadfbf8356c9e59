"""This module reads what a model says of itself: the types of its outputs, and its metadata."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import onnx

from tvmsched.errors import Error
from tvmsched.frontends.onnx import support
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan.signature import Input


def _text(value: str | bytes) -> str:
    """Return a field as text. Protobuf gives bytes for one that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def copy_description(model: onnx.ModelProto, program: onnx.ModelProto) -> None:
    """Give a program its model's metadata, producer, version and names."""
    program.metadata_props.extend(model.metadata_props)
    program.model_version = model.model_version
    for source, target, fields in (
        (model, program, ("producer_name", "domain", "doc_string")),
        (model.graph, program.graph, ("name", "doc_string")),
    ):
        for field in fields:
            setattr(target, field, _text(getattr(source, field)))


def metadata(source: Source) -> dict[str, str]:
    entries = onnx.ModelProto.FromString(source.program).metadata_props
    return {_text(entry.key): _text(entry.value) for entry in entries}


def outputs(source: Source) -> list[Input]:
    """Return each output as declared, completed by ONNX's inference. An unknown dtype is ''."""
    model = onnx.ModelProto.FromString(source.program)
    for value, spec in zip(model.graph.input, source.inputs, strict=True):
        value.type.CopyFrom(
            onnx.helper.make_tensor_type_proto(support.element_type(spec.dtype), spec.shape)
        )
    model.opset_import.extend(
        onnx.helper.make_opsetid(domain, 1)
        for domain in {x.domain for x in model.graph.node} - {""}
    )
    with contextlib.suppress(Exception):  # it raises many types, and the compiler gives the reason
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    known = {x.name: x for x in (*model.graph.output, *model.graph.value_info, *model.graph.input)}
    known |= {x.name: x for x in model.graph.output if x.type.tensor_type.elem_type}
    found = []
    for name in source.outputs:
        try:
            spec = support.spec_of(known[name])
        except Error:
            spec = Input(name, "", None)
        # The inference makes up names for the sizes that it can't tell.
        shape = spec.shape and tuple(None if str(x).startswith("unk__") else x for x in spec.shape)
        found.append(replace(spec, shape=shape))
    return found
