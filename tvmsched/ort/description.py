"""This module describes a model's inputs, outputs and metadata in ONNX Runtime's terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx

from tvmsched.frontends.onnx import declared, support
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan.signature import OPTIONAL, SEQUENCE, Container, Dimension, Input

# Before this version of the format, every initializer had to be listed as an input.
_OVERRIDES_SINCE = 4


@dataclass(frozen=True)
class NodeArg:
    """This describes an input or an output. The shape is empty if its rank is unknown."""

    name: str
    type: str
    shape: list[Dimension]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def tensor_type(dtype: str) -> str:
    element = support.element_type(dtype) if dtype else onnx.TensorProto.UNDEFINED
    return f"tensor({onnx.TensorProto.DataType.Name(element).lower()})"


def _type(spec: Input) -> str:
    if not isinstance(spec, Container):
        return tensor_type(spec.dtype)
    if spec.layers == ("strings",):
        return "tensor(string)"
    if spec.layers == ("maps",):
        key = "string" if isinstance(spec.labels[0], str) else "int64"
        return f"seq(map({key},tensor(float)))"
    text = tensor_type(spec.dtype)
    for layer in reversed(spec.layers):
        text = f"{({OPTIONAL: 'optional', SEQUENCE: 'seq'})[layer]}({text})"
    return text


class Description:
    """A description reads what a source's file declared."""

    def __init__(self, source: Source) -> None:
        self._source, self._model = source, onnx.ModelProto.FromString(source.program)
        values = (*self._model.graph.output, *self._model.graph.input)
        self._dimensions = {x.name: x.type.tensor_type.shape.dim for x in values}

    def argument(self, spec: Input) -> NodeArg:
        """Describe a tensor. A size such as "?" keeps its spelling, since clients test for it."""
        shape = [] if SEQUENCE in getattr(spec, "layers", ()) else list(spec.shape or ())
        for axis, given in enumerate(self._dimensions.get(spec.name, [])[: len(shape)]):
            if given.dim_param and not isinstance(shape[axis], int):
                shape[axis] = given.dim_param
        return NodeArg(spec.name, _type(spec), shape)

    def overridable(self) -> list[NodeArg]:
        is_allowed = self._model.ir_version >= _OVERRIDES_SINCE
        return [self.argument(x) for x in self._source.defaults if is_allowed]

    def metadata(self) -> ModelMetadata:
        model, graph = self._model, self._model.graph
        names = model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string
        return ModelMetadata(*names, model.model_version, declared.metadata(self._source))

    def with_sizes(self, named: Mapping[str, int], denoted: Mapping[str, int]) -> Source:
        """Return the source with the symbolic dimensions of these names and denotations fixed."""

        def fixed(spec: Input) -> Input:
            shape = list(spec.shape or ())
            for axis, given in enumerate(self._dimensions[spec.name][: len(shape)]):
                size = denoted.get(given.denotation.upper(), named.get(given.dim_param))
                if size is not None and not isinstance(shape[axis], int):
                    shape[axis] = size
            return replace(spec, shape=spec.shape and tuple(shape))

        return replace(self._source, inputs=tuple(map(fixed, self._source.inputs)))
