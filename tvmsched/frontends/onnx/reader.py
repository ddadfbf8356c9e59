"""This module reads and checks an ONNX model, and sets its weights aside on disk.

The program that remains is the model with its nodes named and sorted, and with each large tensor
an initializer that holds no data. Reading needs no TVM, so a cached model is quick to open.
"""

from __future__ import annotations

import copy
import functools
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter
from google.protobuf.message import DecodeError

from tvmsched.errors import ModelError, UnreadableError, UnsupportedError, reason
from tvmsched.frontends.onnx import allowed, containers, declared, functions, support, wire
from tvmsched.runtime.formats import archive
from tvmsched.runtime.formats.archive import Blob, File, Spool
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Origin
from tvmsched.runtime.plan.dtypes import NARROW
from tvmsched.runtime.plan.signature import Input

# Protobuf's limit, which is why larger models have external data.
_LARGEST_FILE = 1 << 31
# Protobuf reads few more.
_MOST_NESTING = 24
_TOO_DEEP = f"its loops and branches nest over {_MOST_NESTING} deep: flatten some"
_TEXT = re.compile(rb"[\t\n\r -\xff]+|(\xff\xfe|\xfe\xff).*", re.DOTALL)
# Each kind of file has these bytes at this offset.
_OTHER_FILES = {
    (0, b"version https://git-lfs"): "a Git LFS pointer, not the model: run `git lfs pull`",
    (0, b"\x1f\x8b"): "compressed with gzip: unpack it with gunzip, or tar if it is a .tar.gz",
    (0, b"BZh"): "compressed with bzip2: unpack it first",
    (0, b"\xfd7zXZ"): "compressed with xz: unpack it first",
    (0, b"\x28\xb5\x2f\xfd"): "compressed with zstd: unpack it first",
    (0, b"PK\x03\x04"): "a zip archive: unzip it, or if PyTorch saved it, export the model to ONNX",
    (257, b"ustar"): "a tar archive: unpack it, and pass the .onnx file inside",
    (4, b"ORTM"): "in ONNX Runtime's own .ort format: use the .onnx file that it was made from",
    (4, b"TFL3"): "a TensorFlow Lite model: convert it to ONNX",
    (0, b"GGUF"): "a GGUF file, not ONNX: open it with tvmsched.llm.load",
    (0, b"\x89HDF"): "an HDF5 file: export the model to ONNX",
    (8, b'{"'): "a safetensors file: export the model to ONNX, or use tvmsched.llm.load",
}


def is_small(dtype: str, shape: Sequence[int]) -> bool:
    """Return whether the importer should know a constant, which may be a shape or an index."""
    return dtype not in NARROW and math.prod(shape) <= (16 if dtype.startswith("float") else 4096)


def read(
    model: object,
    spool_folders: Sequence[Path | None],
    initializers: Mapping[str, np.ndarray] | None = None,
    folder: Path | None = None,
) -> Source:
    """Read a path, a file's bytes or a ModelProto, with other values for some `initializers`.

    External data lies beside a path, and otherwise in `folder`.
    """
    if isinstance(model, str | os.PathLike):
        path = Path(os.fsdecode(model))
        name, folder, (proto, left) = str(path), path.parent, _parse(File.open(path))
    elif isinstance(model, bytes):
        file = Spool(spool_folders).add(model).file
        name = file.name = "the model in memory"
        proto, left = _parse(file)
    elif isinstance(model, onnx.ModelProto):
        name, proto, left = f"model {model.graph.name!r}", model, {}
    else:
        hint = ": give it to torch.export.export first" * hasattr(model, "named_modules")
        raise ModelError(
            f"expected a path, bytes or an onnx.ModelProto, not {type(model).__name__}" + hint
        )
    try:
        _check_nesting([*proto.graph.node, *(x for each in proto.functions for x in each.node)])
        if initializers:
            proto = _with_initializers(proto, left, initializers)
        return _Reader(_upgraded(proto, left), left, folder, Spool(spool_folders)).source(name)
    except ModelError as error:
        raise type(error)(f"{name}: {error}") from None


def in_place(
    proto: onnx.ModelProto, name: str, folder: Path, data: Mapping[str, Blob] | None = None
) -> Source:
    """Read a model whose weights are too large to copy. `data` has some, by initializer."""
    names = (tensor.name for tensor in proto.graph.initializer)
    left = {i: data[x] for i, x in enumerate(names) if data and x in data}
    try:
        return _Reader(proto, left, folder, Spool([None]), copies=False).source(name)
    except ModelError as error:
        raise type(error)(f"{name}: {error}") from None


def _parse(file: File) -> tuple[onnx.ModelProto, dict[int, Blob]]:
    path = file.name
    if archive.has_magic(file):
        raise ModelError(f"{path} is a saved tvmsched model, not ONNX: open it with ts.load")
    if not 0 < file.size < _LARGEST_FILE:
        raise UnreadableError(
            f"{path} is not an ONNX model: it is {'over 2 GB' if file.size else 'empty'}"
        )
    try:
        data = Blob(file, 0, min(file.size, 512)).read()
        for what in (x for (at, mark), x in _OTHER_FILES.items() if _has(data, at, mark)):
            raise UnreadableError(f"{path} is {what}")
        return wire.parse(file)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {reason(error)}") from None
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise UnsupportedError(f"{path}: {_TOO_DEEP}") from None
        if _TEXT.fullmatch(data[:256]):
            raise UnreadableError(
                f"{path} is text, not binary ONNX: if it is a web page, download the file itself; "
                "if it is a model, pass what onnx.load or onnx.parser makes of it"
            ) from None
        raise UnreadableError(
            f"{path} is not an ONNX model, or is cut short: download or export it again"
        ) from None


def _has(data: bytes, at: int, mark: bytes) -> bool:
    """Return whether a file has a mark. ONNX starts with its version, then holds anything."""
    return data.startswith(mark, at) and not (data[0] == 8 and 0 < data[1] < 32 and data[2] > 8)


def _check_nesting(nodes: Sequence[onnx.NodeProto]) -> None:
    for _ in range(_MOST_NESTING + 1):
        nodes = [x for node in nodes for graph in support.subgraphs(node) for x in graph.node]
    if nodes:
        raise UnsupportedError(_TOO_DEEP)


def _with_initializers(
    proto: onnx.ModelProto, left: dict[int, Blob], given: Mapping[str, np.ndarray]
) -> onnx.ModelProto:
    """Return a model in which the initializers of these names, in any graph, have these values."""
    graph = (proto := copy.deepcopy(proto)).graph
    inner = (x for node in support.all_nodes(graph) for x in support.subgraphs(node))
    for position, tensor in enumerate([x for each in (graph, *inner) for x in each.initializer]):
        if tensor.name in given:
            new = onnx.numpy_helper.from_array(value := given[tensor.name], tensor.name)
            if (new.data_type, new.dims) != (tensor.data_type, tensor.dims):
                dtype = support.dtype_name(tensor.data_type, f"the tensor {tensor.name!r}")
                raise ModelError(
                    f"the initializer {tensor.name!r} is {dtype}{list(tensor.dims)}, so "
                    f"{value.dtype}{list(value.shape)} can't replace it"
                )
            tensor.CopyFrom(new)
            left.pop(position, None)
    return proto


def _upgraded(proto: onnx.ModelProto, left: dict[int, Blob]) -> onnx.ModelProto:
    """Bring an old model up to date. What ONNX's converter can't is left, to be refused by name."""
    opset = functions.opset_of(proto, allowed.OLDEST_OPSET)
    if not any(support.is_obsolete(x.op_type, opset) for x in support.all_nodes(proto.graph)):
        return proto
    while left:
        position, data = left.popitem()
        proto.graph.initializer[position].raw_data = data.read()
    try:
        onnx.checker.check_model(proto)  # the converter trusts what it is given
        return onnx.version_converter.convert_version(proto, allowed.OLDEST_OPSET)
    except Exception:  # it raises many types
        return proto


class _Reader:
    def __init__(
        self,
        proto: onnx.ModelProto,
        left: Mapping[int, Blob],
        folder: Path | None,
        spool: Spool,
        *,
        copies: bool = True,
    ) -> None:
        """The data of the initializers at the positions in `left` is still in the file."""
        self._left = {x.name: left.get(i) for i, x in enumerate(proto.graph.initializer)}
        self._proto, self._folder, self._spool = proto, folder, spool
        self._program = onnx.ModelProto(ir_version=proto.ir_version)
        self._weights: dict[str, Blob] = {}
        self._copies, self._open = copies, functools.cache(File.open)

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
        names = (*initializers, *(x.name for x in (*inputs, *graph.output)))
        if not all(isinstance(name, str) for name in names):
            raise ModelError("a name in it is not UTF-8: download or export it again")
        program.input.extend(inputs)
        program.output.extend(graph.output)
        wholes = tuple(containers.flatten(program))
        specs = tuple(map(support.spec_of, program.input))
        outputs = tuple(value.name for value in program.output)
        used = {*outputs, *(each for node in program.node for each in support.mentions(node))}
        for key, tensor in initializers.items():
            if key in used:
                self._add_constant(key, tensor)
        overridable = (x for x in graph.input if x.name in used and x.name in initializers)
        defaults = tuple(_default(x, initializers[x.name]) for x in overridable)
        declared.copy_description(self._proto, self._program)
        encoded = self._program.SerializeToString(deterministic=True)
        inner = (
            x for node in every for each in support.subgraphs(node) for x in support.all_nodes(each)
        )
        origins = (Origin(node.name, str(node.op_type)) for node in (*every, *inner))
        parts = encoded, specs, outputs, self._weights, tuple(origins)
        return Source(name, "onnx", *parts, containers=wholes, defaults=defaults)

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
        size = -(-math.prod(tensor.dims) * NARROW.get(dtype, 8 * np.dtype(dtype).itemsize) // 8)
        data: bytes | Blob
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external(name, tensor, size)
        elif tensor.HasField("raw_data"):
            data = self._left.get(name) or tensor.raw_data
        else:
            try:
                data = onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)).raw_data
            except ValueError:
                data = b"?" * (size == 0)
        if min(tensor.dims, default=0) < 0 or size != (
            len(data) if isinstance(data, bytes) else data.size
        ):
            raise ModelError(f"the data of {name!r} doesn't fit its shape {tuple(tensor.dims)}")
        kept = self._program.graph.initializer.add(
            name=name, data_type=tensor.data_type, dims=tensor.dims
        )
        if is_small(dtype, tensor.dims):
            kept.raw_data = data if isinstance(data, bytes) else data.read()
        else:
            kept.data_location = onnx.TensorProto.EXTERNAL
            self._weights[name] = (
                data if isinstance(data, Blob) and not self._copies else self._spool.add(data)
            )

    def _external(self, name: str, tensor: onnx.TensorProto, size: int) -> Blob:
        if self._folder is None:
            raise ModelError(f"the data of {name!r} is in another file: pass the model's path")
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = Path(os.path.normpath(str(entries.get("location", ""))))
        # Links are followed, since Hugging Face's cache is made of them.
        if location.is_absolute() or ".." in location.parts:
            raise ModelError(f"the data of {name!r} is outside the model's folder: {location}")
        offset, length = str(entries.get("offset", 0)), str(entries.get("length", size))
        file = self._open(self._folder / location)
        if not offset.isdecimal() or length != str(size) or int(offset) + size > file.size:
            raise ModelError(f"{file.name} doesn't hold all of {name!r}: download it again")
        return Blob(file, int(offset), size)


def _default(value: onnx.ValueInfoProto, tensor: onnx.TensorProto) -> Input:
    """Describe an input that has an initializer. Its type may be declared only by that."""
    if not value.type.tensor_type.elem_type:
        value = onnx.helper.make_tensor_value_info(value.name, tensor.data_type, tensor.dims)
    return support.spec_of(value)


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
