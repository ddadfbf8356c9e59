"""This module holds a converter's view of a node, and the table of converters."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from tvm import ir, relax, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from topi_ext import narrow, nn, sizes, transform
from topi_ext.sizes import Extent
from tvmsched.errors import NodeError, UnsupportedError
from tvmsched.frontends.onnx import support
from tvmsched.graph.graph import Graph, GraphBuilder, dtype_of, shape_of
from tvmsched.runtime.plan import Check
from tvmsched.runtime.plan.dtypes import NARROW, carrier

Types = Sequence[tuple[Sequence[Extent], str]]
Elements = Sequence[np.ndarray | None]
Converter = Callable[["Node"], Any]
"""A converter returns a Relax expression, a NumPy array or a Prefix, or a list of them."""

CONVERTERS: dict[str, Converter] = {}
"""These converters serve the operators that TVM's converter can't be left to do alone."""
PARAMETERS: dict[str, Sequence[int]] = {"If": [0]}
"""This lists the inputs of each operator whose values must be known before it can be converted."""

_tvm_converters = functools.cache(onnx_frontend._get_convert_map)


def converts(*operators: str, knowing: Sequence[int] = ()) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        PARAMETERS.update(dict.fromkeys(operators, knowing))
        return converter

    return register


def constant(array: np.ndarray) -> relax.Expr:
    return relax.const(np.array(array, order="C"), array.dtype.name)


@dataclass(frozen=True)
class Prefix:
    """A Prefix is a result of computed length: the first `count[0]` of `padded` along `axis`."""

    padded: relax.Expr
    count: relax.Expr
    axis: int = 0


@dataclass
class Node:
    proto: onnx.NodeProto
    opset: int
    builder: GraphBuilder
    inputs: list[relax.Expr | None]
    elements: Elements
    """These are the inputs' values, where known. An array of objects holds symbolic sizes."""
    fed_by: Sequence[frozenset[str]]
    """This lists, for each input of the node, the model's inputs that it depends on."""
    import_body: Callable[[onnx.GraphProto, int, Types, Elements], Graph]
    """This converts a graph that the node holds, given the opset and its inputs' types and data."""
    checks: list[tuple[relax.Expr, Check]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.attributes = {
            attribute.name: onnx.helper.get_attribute_value(attribute)
            for attribute in self.proto.attribute
        }
        self.unread = {i for i, value in enumerate(self.inputs) if value is not None}

    def __str__(self) -> str:
        return f"node {self.proto.name!r} ({self.operator})"

    @property
    def operator(self) -> str:
        return support.operator_of(self.proto)

    def get(self, attribute: str, default: Any = None) -> Any:
        value = self.attributes.get(attribute, default)
        if isinstance(value, list) and value and isinstance(value[0], bytes):
            return [each.decode(errors="replace") for each in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def __getitem__(self, position: int) -> Any:
        """Return an input, or None if it is left out."""
        self.ignore(position)
        return self.inputs[position] if position < len(self.inputs) else None

    def every(self) -> list[Any]:
        return [self[position] for position in range(len(self.inputs))]

    def ignore(self, position: int) -> None:
        """Mark an input as unneeded. A node is refused if an input is neither read nor marked."""
        self.unread.discard(position)

    def gives(self, position: int) -> bool:
        return any(self.proto.output[position : position + 1])

    def shape(self, position: int = 0) -> tuple[Extent, ...]:
        return shape_of(self[position])

    def dtype(self, position: int = 0) -> str:
        return dtype_of(self[position])

    def scalar(self, value: Any, dtype: str | None = None) -> relax.Expr:
        dtype = dtype or self.dtype()
        if isinstance(value, sizes.Size):
            return self.formula((), lambda: sizes.to_tir(value).astype(dtype))
        return constant(np.array(value, dtype))

    def axis(self, axis: int, extra: int = 0) -> int:
        """Count `axis` from the front of the first input, as if that had `extra` more axes."""
        axis, rank = operator.index(axis), len(self.shape()) + extra
        self.require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def known(self, position: int) -> np.ndarray | None:
        value = self[position]
        return value.value.numpy() if isinstance(value, ir.GenericConst) else None

    def parameter(self, position: int, name: str = "") -> Any:
        """Return a list or number that is an attribute in old opsets, and an input in new ones."""
        if self[position] is None:
            return self.get(name)
        if (value := self.elements[position]) is None:
            raise self.unsupported(f"an input {self.proto.input[position]!r} that is not constant")
        return value.tolist()

    def number(self, position: int, name: str = "", default: Any = None) -> Any:
        """Return the value of a parameter that has one element."""
        if (value := self.parameter(position, name)) is None:
            return default
        values = np.array(value, object).ravel()
        self.require(len(values) == 1, f"its input {position} must be one number, not {value}")
        return values[0]

    def require(self, condition: bool, otherwise: str) -> None:
        if not condition:
            raise NodeError(f"{self}: {otherwise}")

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self} is not supported with {what}")

    def emit(self, value: relax.Expr) -> relax.Expr:
        return self.builder.emit(value) if isinstance(value, ir.Call) else value

    def te(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Emit a tensor expression, and return its result or a list of its results."""
        result = self.builder.emit_te(function, *args, **kwargs)
        if isinstance(result.ty, ir.TupleType):
            return [
                self.builder.emit(ir.TupleGetItem(result, i)) for i in range(len(result.ty.fields))
            ]
        return result

    def formula(
        self, shape: Sequence[Extent], element: Callable[..., tirx.Expr], *operands: relax.Expr
    ) -> relax.Expr:
        """Emit a tensor. `element` is given the operands as tensors, and then the indices."""
        name = self.operator.lower()
        return self.te(
            lambda *xs: transform.compute(shape, lambda *at: element(*xs, *at), name), *operands
        )

    def reshape(self, value: relax.Expr, shape: Sequence[Extent]) -> relax.Expr:
        return self.te(transform.reshape, value, shape)

    def constant(self, array: np.ndarray) -> relax.Expr:
        """Return a constant of any type. One of a narrow type is not known to later nodes."""
        bits = constant(array.view(carrier(array.dtype.name)))
        return self.builder.retyped(bits, array.dtype.name)

    def cast(self, value: relax.Expr, dtype: str, **rounding: Any) -> relax.Expr:
        """Convert a tensor. `rounding` is for a narrow type, as `narrow.encode` takes it."""
        if (given := dtype_of(value := self.emit(value))) == dtype:
            return value
        if given in NARROW:
            decode = functools.partial(narrow.decode, dtype=given)
            return self.cast(self.te(transform.elementwise, decode, value), dtype, **rounding)
        if dtype in NARROW:

            def encode(x: tirx.Expr) -> tirx.Expr:
                return narrow.encode(x, dtype, **rounding).astype(carrier(dtype))

            wide = self.cast(value, "float32" if "float" in dtype else "int32")
            return self.builder.retyped(self.te(transform.elementwise, encode, wide), dtype)
        if isinstance(value, ir.GenericConst):
            return constant(value.value.numpy().astype(dtype))
        return self.emit(relax.op.astype(value, dtype))

    def aligned(self, *values: relax.Expr) -> list[relax.Expr]:
        """Return the values, shaped so that Relax can see how their symbolic sizes broadcast."""
        values = tuple(map(self.emit, values))
        whole, results = sizes.broadcast(*map(shape_of, values)), []
        for value in values:
            pairs = list(zip(shape_of(value), whole[len(whole) - value.ty.ndim :], strict=True))
            shape = [
                1 if sizes.example(a) != sizes.example(b) or sizes.same(a, 1) else b
                for a, b in pairs
            ]
            if not all(map(sizes.same, shape, shape_of(value))):
                value = self.formula(shape, lambda x, *at: x(*at), value)
            results.append(self.builder.tidied(value))
        return results

    def by_tvm(self) -> Any:
        """Convert this node with TVM's own converter."""
        attributes = {k: tuple(v) if isinstance(v, list) else v for k, v in self.attributes.items()}
        attributes["tvm_custom"] = {"name": self.proto.name, "num_outputs": len(self.proto.output)}
        convert = _tvm_converters()[self.operator].get_converter(self.opset)
        return convert(self.builder, onnx_frontend.onnx_input(self.every()), attributes, [{}, {}])

    def check_range(
        self, position: int, values: relax.Expr, low: Extent, high: Extent, fault: str
    ) -> None:
        """Refuse a call in which some of `values`, made from an input, lie outside `low..high`.

        `fault` is as in a Check. The kernels run regardless, so they must be safe.
        """
        names = ", ".join(map(repr, sorted(self.fed_by[position])))
        check = Check(low, high, fault, str(self) + (f": check input {names}" if names else ""))
        if isinstance(values, ir.GenericConst):
            array = values.value.numpy()
            for value in map(int, (array.min(), array.max()) if array.size else ()):
                if not low <= value <= high:
                    raise NodeError(check.about(value))
        elif 0 not in shape_of(values):
            self.checks.append((self.te(nn.outlier, self.cast(values, "int64"), low, high), check))
