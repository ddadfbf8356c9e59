"""This module reads and checks an ONNX model, and sets its weights aside on disk.

The program that remains is the model with its nodes named and sorted, and with each large tensor
an initializer that holds no data. Reading needs no TVM, so a cached model is quick to open.
"""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter
from google.protobuf.message import DecodeError

from tvmsched.errors import ModelError, UnsupportedError, reason
from tvmsched.frontends.onnx import functions, support
from tvmsched.runtime.formats import archive
from tvmsched.runtime.formats.archive import Blob, File, Spool
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Origin
from tvmsched.runtime.plan.signature import Dimension, Input

# Protobuf's limit, which is why larger models have external data.
_LARGEST_FILE = 1 << 31
# Protobuf reads few more.
_MOST_NESTING = 24
_TOO_DEEP = f"its loops and branches nest over {_MOST_NESTING} deep: flatten some"
_ANONYMOUS = frozenset(("", "?", "None", "none", "-1"))


def is_small(dtype: str, shape: Sequence[int]) -> bool:
    """Return whether the importer should know a constant, which may be a shape or an index."""
    return math.prod(shape) <= (16 if dtype.startswith("float") else 4096)


def read(model: object, spool_folders: Sequence[Path | None]) -> Source:
    if isinstance(model, str | os.PathLike):
        path = Path(os.fsdecode(model))
        name, folder, proto = str(path), path.parent, _parse(path)
    elif isinstance(model, onnx.ModelProto):
        name, folder, proto = f"model {model.graph.name!r}", None, model
    else:
        hint = ": give it to torch.export.export first" * hasattr(model, "named_modules")
        raise ModelError(
            f"expected a path or an onnx.ModelProto, not {type(model).__name__}" + hint
        )
    try:
        _check_nesting([*proto.graph.node, *(x for each in proto.functions for x in each.node)])
        return _Reader(_upgraded(proto), folder, Spool(spool_folders)).source(name)
    except ModelError as error:
        raise type(error)(f"{name}: {error}") from None


def _parse(path: Path) -> onnx.ModelProto:
    file = File.open(path)
    if archive.has_magic(file):
        raise ModelError(f"{path} is a saved tvmsched model, not ONNX: open it with ts.load")
    if not 0 < file.size < _LARGEST_FILE:
        raise ModelError(
            f"{path} is not an ONNX model: it is {'over 2 GB' if file.size else 'empty'}"
        )
    try:
        data = file.stream.read()
        if data.startswith(b"version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer, not the model: run `git lfs pull`")
        return onnx.ModelProto.FromString(data)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {reason(error)}") from None
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise UnsupportedError(f"{path}: {_TOO_DEEP}") from None
        raise ModelError(
            f"{path} is not an ONNX model, or is cut short: download or export it again"
        ) from None


def _check_nesting(nodes: Sequence[onnx.NodeProto]) -> None:
    for _ in range(_MOST_NESTING + 1):
        nodes = [x for node in nodes for graph in support.subgraphs(node) for x in graph.node]
    if nodes:
        raise UnsupportedError(_TOO_DEEP)


def _upgraded(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Bring an old model up to date. What ONNX's converter can't is left, to be refused by name."""
    opset = functions.opset_of(proto, support.OLDEST_OPSET)
    if not any(support.is_obsolete(x.op_type, opset) for x in support.all_nodes(proto.graph)):
        return proto
    try:
        onnx.checker.check_model(proto)  # the converter trusts what it is given
        return onnx.version_converter.convert_version(proto, support.OLDEST_OPSET)
    except Exception:  # it raises many types
        return proto


class _Reader:
    def __init__(self, proto: onnx.ModelProto, folder: Path | None, spool: Spool) -> None:
        self._proto, self._folder, self._spool = proto, folder, spool
        self._program = onnx.ModelProto(ir_version=proto.ir_version)
        self._weights: dict[str, Blob] = {}

    def source(self, name: str) -> Source:
        graph, program = self._proto.graph, self._program.graph
        opset = self._opset()
        self._program.opset_import.add(domain="", version=opset)
        if graph.sparse_initializer:
            raise UnsupportedError("sparse initializers are not supported: export them as dense")
        initializers = {tensor.name: tensor for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in initializers]
        every = list(functions.LocalFunctions(self._proto, opset).expanded(graph.node))
        _check_nesting(every)
        for node in self._live_nodes(every, {*initializers, *(value.name for value in inputs)}):
            if (tensor := _constant(node)) is not None:
                initializers[node.output[0]] = tensor
            else:
                _hoist(node, initializers)
                program.node.append(node)
        support.check(program, opset)
        specs = tuple(map(spec_of, inputs))
        outputs = tuple(value.name for value in graph.output)
        if not all(isinstance(x, str) for x in (*outputs, *initializers, *(x.name for x in specs))):
            raise ModelError("a name in it is not UTF-8: download or export it again")
        used = {*outputs, *(each for node in program.node for each in support.mentions(node))}
        for key, tensor in initializers.items():
            if key in used:
                self._add_constant(key, tensor)
        program.input.extend(inputs)
        program.output.extend(graph.output)
        self._program.metadata_props.extend(self._proto.metadata_props)
        encoded = self._program.SerializeToString(deterministic=True)
        inner = (
            x for node in every for each in support.subgraphs(node) for x in support.all_nodes(each)
        )
        origins = (Origin(node.name, str(node.op_type)) for node in (*every, *inner))
        return Source(name, "onnx", encoded, specs, outputs, self._weights, tuple(origins))

    def _opset(self) -> int:
        # Protobuf takes a file that ends between two fields for a whole one.
        if not self._proto.graph.output or not self._proto.opset_import:
            lacks = "opset" if self._proto.graph.output else "graph outputs"
            raise ModelError(f"it has no {lacks}, so it is cut short or not ONNX: export it again")
        newest = onnx.defs.onnx_opset_version()
        version = functions.opset_of(self._proto, newest)
        if not 1 <= version <= newest:
            raise UnsupportedError(f"opset {version} is unknown: export with {newest} or less")
        return version

    def _live_nodes(self, nodes: Sequence[onnx.NodeProto], given: set[str]) -> list[onnx.NodeProto]:
        """Return the nodes that the outputs need, each after those that it reads."""
        makers: dict[str, int] = {}
        for number, node in enumerate(nodes):
            for name in filter(None, node.output):
                if name in given or makers.setdefault(name, number) != number:
                    raise ModelError(f"the tensor {name!r} is defined twice")
        wanted = [value.name for value in self._proto.graph.output]
        needs: dict[int, set[int]] = {}
        while wanted:
            name = wanted.pop()
            if name not in makers and name not in given:
                raise ModelError(f"nothing defines the tensor {name!r}")
            if name in makers and makers[name] not in needs:
                node = nodes[makers[name]]
                made = [each for each in support.mentions(node) if each in makers]
                needs[makers[name]] = {makers[each] for each in made}
                wanted += support.mentions(node)
        return [nodes[number] for number in _in_order(needs, nodes)]

    def _add_constant(self, name: str, tensor: onnx.TensorProto) -> None:
        dtype = support.dtype_name(tensor.data_type, f"the tensor {name!r}")
        size = math.prod(tensor.dims) * np.dtype(dtype).itemsize
        data: bytes | Blob
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external(name, tensor, size)
        elif tensor.HasField("raw_data"):
            data = tensor.raw_data
        else:
            try:
                data = onnx.numpy_helper.to_array(tensor).tobytes()
            except ValueError:
                data = b"?" * (size == 0)
        if min(tensor.dims, default=0) < 0 or (isinstance(data, bytes) and len(data) != size):
            raise ModelError(f"the data of {name!r} doesn't fit its shape {tuple(tensor.dims)}")
        kept = self._program.graph.initializer.add(
            name=name, data_type=tensor.data_type, dims=tensor.dims
        )
        if is_small(dtype, tensor.dims):
            kept.raw_data = b"".join(archive.chunks(data))
        else:
            kept.data_location = onnx.TensorProto.EXTERNAL
            self._weights[name] = self._spool.add(data)

    def _external(self, name: str, tensor: onnx.TensorProto, size: int) -> Blob:
        if self._folder is None:
            raise ModelError(f"the data of {name!r} is in another file: pass the model's path")
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = Path(os.path.normpath(str(entries.get("location", ""))))
        # Links are followed, since Hugging Face's cache is made of them.
        if location.is_absolute() or ".." in location.parts:
            raise ModelError(f"the data of {name!r} is outside the model's folder: {location}")
        offset, length = str(entries.get("offset", 0)), str(entries.get("length", size))
        file = File.open(self._folder / location)
        if not offset.isdecimal() or length != str(size) or int(offset) + size > file.size:
            raise ModelError(f"{file.name} doesn't hold all of {name!r}: download it again")
        return Blob(file, int(offset), size)


def _constant(node: onnx.NodeProto) -> onnx.TensorProto | None:
    values = [a.t for a in node.attribute if a.name == "value" and a.HasField("t")]
    return values[0] if node.op_type == "Constant" and not node.domain and values else None


def _hoist(node: onnx.NodeProto, initializers: dict[str, onnx.TensorProto]) -> None:
    """Move the constants of its subgraphs out, where they are weights like any other."""
    for graph in support.subgraphs(node):
        own = {tensor.name: tensor for tensor in graph.initializer}
        kept = []
        for inner in graph.node:
            if (tensor := _constant(inner)) is None:
                kept.append(inner)
            else:
                own[inner.output[0]] = tensor
        given = {value.name for value in graph.input}
        names = {x: f"(constant {len(initializers)}){x}" for x in own if x not in given}
        for x, name in names.items():
            initializers[name] = copy.deepcopy(own[x])
        graph.CopyFrom(
            onnx.GraphProto(name=graph.name, input=graph.input, output=graph.output, node=kept)
        )
        functions.rename(graph, lambda x, names=names: names.get(x, x))  # type: ignore[misc]
        for inner in graph.node:
            _hoist(inner, initializers)


def _in_order(needs: dict[int, set[int]], nodes: Sequence[onnx.NodeProto]) -> list[int]:
    """Return the file's own order, except that what a node needs is brought before it."""
    done: dict[int, None] = {}
    started: set[int] = set()
    stack = sorted(needs, reverse=True)
    while stack:
        waiting = {number for number in needs[stack[-1]] if number not in done}
        if not waiting:
            done[stack.pop()] = None
        elif waiting & started:
            node = nodes[stack[-1]]
            raise ModelError(f"node {node.name!r} ({node.op_type}) depends on itself")
        else:
            started.add(stack[-1])
            stack += sorted(waiting, reverse=True)
    return list(done)


def spec_of(value: onnx.ValueInfoProto) -> Input:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"input {value.name!r} is not a tensor")
    tensor = value.type.tensor_type
    dtype = support.dtype_name(tensor.elem_type, f"input {value.name!r}")

    def dimension(size: onnx.TensorShapeProto.Dimension) -> Dimension:
        if size.HasField("dim_value"):
            return size.dim_value if size.dim_value >= 0 else None
        return None if size.dim_param in _ANONYMOUS else str(size.dim_param)

    shape = tuple(map(dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Input(value.name, dtype, shape)
