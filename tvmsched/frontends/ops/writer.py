"""The Writer writes the table's operators as ONNX, converting each node at once for its type."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper
from tvm import relax

from topi_ext import sizes
from tvmsched.codegen import cache
from tvmsched.errors import ModelError
from tvmsched.frontends.onnx import importer, reader, support
from tvmsched.frontends.onnx.node import constant
from tvmsched.graph.graph import dtype_of, shape_of, tensor_type
from tvmsched.runtime.devices.arrays import as_dtype
from tvmsched.runtime.formats.saved import Request, Source
from tvmsched.runtime.host import locks
from tvmsched.runtime.plan import Origin
from tvmsched.runtime.plan.signature import Dimension

OPSET = 21


@dataclass(eq=False)
class Tensor:
    """A Tensor is a value of the model being written. A variable's shape may still be unknown."""

    name: str
    dtype: str
    known_shape: tuple[Any, ...] | None
    is_late: bool = False
    """Its shape or its value waits for a call, so what reads it is written by `late`."""

    @property
    def shape(self) -> tuple[Any, ...]:
        if self.known_shape is None:
            raise ModelError(f"the variable {self.name!r} has no shape: give it shape=")
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, axis: int, extra: int = 0) -> int:
        """Return `axis` counted from the front, as if this tensor had `extra` more axes."""
        if not -self.rank - extra <= axis < self.rank + extra:
            raise ModelError(f"axis {axis} is out of range for rank {self.rank + extra}")
        return axis % (self.rank + extra)


class Writer:
    """A Writer builds an ONNX model, to which a call such as `g.Add(a, b)` adds a node.

    A number among a node's operands takes the dtype of a tensor among them.
    """

    def __init__(self, into: importer.Importer | None = None, scope: str = "") -> None:
        """If given an importer, the writer adds to what that holds, with names in `scope`."""
        self._importer, self._scope = into or importer.Importer(), scope
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._taken: set[str] = set()
        self.name = ""
        """New nodes take this name, which is that of the call being written."""

    def fresh(self, hint: str) -> str:
        numbers = itertools.count(1 if hint else len(self._taken))
        names = itertools.chain(
            [hint] * bool(hint), (f"{hint or self._scope + '%'}_{i}" for i in numbers)
        )
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name

    def declare(self, tensor: Tensor, shape: Sequence[Any], dtype: str) -> None:
        """Give a variable that has no shape the one that its use implies, if that is known."""
        if tensor.known_shape is None and None not in shape:
            tensor.known_shape, tensor.dtype = tuple(shape), dtype
            if not tensor.is_late:
                self._importer.values[tensor.name] = relax.Var("x", tensor_type(shape, dtype))

    def input(
        self, hint: str, shape: Sequence[int], dtype: str, example: np.ndarray | None = None
    ) -> Tensor:
        """Return a new input, which needs an `example` if its value decides a shape."""
        self.declare(tensor := Tensor(self.fresh(hint), dtype, None), shape, dtype)
        if example is not None:
            self._importer.reveal(tensor.name, example)
        return tensor

    def constant(self, array: np.ndarray) -> Tensor:
        """Return a constant. An array of objects holds symbolic sizes, and becomes int64."""
        if array.dtype == object:
            name = self.fresh("")
            self._importer.define(name, array, "int64", Origin(self.name, "Shape"))
            return Tensor(name, "int64", array.shape)
        tensor = self.input("", array.shape, array.dtype.name)
        if self._scope or reader.is_small(tensor.dtype, array.shape):
            self._importer.values[tensor.name] = constant(array)
        self._constants[tensor.name] = array
        return tensor

    def scalar(self, value: Any, dtype: str) -> Tensor:
        if isinstance(value := sizes.current(value), sizes.Size):
            (held := np.empty((), object))[()] = value
            return self.cast(self.constant(held), dtype)
        with np.errstate(all="ignore"):
            array = np.array(value).astype(dtype)
        if array.dtype.kind != "f" and array != value:
            raise ModelError(f"{value} is not a value of {dtype}: cast the tensor first")
        return self.constant(array)

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        name = as_dtype(dtype or tensor.dtype).name
        return tensor if name == tensor.dtype else self.Cast(tensor, to=support.element_type(name))

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self._add, operator)

    def _add(
        self, operator: str, *given: Any, outputs: int | None = None, **attributes: Any
    ) -> Any:
        dtype = next((x.dtype for x in given[::-1] if isinstance(x, Tensor)), "float32")
        operands = [self._operand(each, dtype) for each in given]
        dtypes = [x.dtype for x in operands if x]
        if wide := _wider(operator, dtypes[0]) if dtypes else None:
            operands = [
                x and self.cast(x, wide if x.dtype == dtypes[0] else None) for x in operands
            ]
        names = [self.fresh("") for _ in range(outputs or 1)]
        inputs, domain = [x.name if x else "" for x in operands], support.domain_of(operator)
        node = helper.make_node(operator, inputs, names, self.name, None, domain, **attributes)
        with locks.TVM.held():
            self._importer.convert([importer.Item(node, OPSET)])
            values = list(map(self._importer.value, names))
        self._nodes.append(node)
        made = [Tensor(n, dtype_of(x), shape_of(x)) for n, x in zip(names, values, strict=True)]
        if wide and made[0].dtype == wide and not operator.startswith("Arg"):
            made[0] = self.cast(made[0], dtypes[0])
        return made if outputs else made[0]

    def unconverted(
        self,
        operator: str,
        operands: Sequence[Tensor],
        results: Sequence[Tensor],
        **attributes: Any,
    ) -> None:
        """Add a node whose results' types the caller has worked out."""
        inputs, outputs = ([x.name for x in each] for each in (operands, results))
        domain = support.domain_of(operator)
        self._nodes.append(
            helper.make_node(operator, inputs, outputs, self.name, None, domain, **attributes)
        )

    def _operand(self, operand: Any, dtype: str) -> Tensor | None:
        if isinstance(operand, list):
            raise ModelError("it takes a tensor, not a tuple: choose one with [0]")
        if isinstance(operand, Tensor):
            operand.shape  # noqa: B018  (it raises if there is none)
        if isinstance(operand, Tensor | None):
            return operand
        is_array = isinstance(operand, np.ndarray)
        return self.constant(operand) if is_array else self.scalar(operand, dtype)

    def body(self, function: Callable[..., Sequence[Tensor]], like: Sequence[Tensor]) -> bytes:
        """Serialise `function(g, tensors)`, on tensors typed as `like`, as a node's attribute."""
        inner = Writer()
        inner.name = self.name
        inputs = [inner.input("x", x.shape, x.dtype, self._numbers(x)) for x in like]
        outputs = dict(enumerate(function(inner, inputs)))
        model = inner._model({x: x.shape for x in inputs}, outputs)
        return model.graph.SerializeToString(deterministic=True)

    def _numbers(self, tensor: Tensor) -> np.ndarray | None:
        return self._importer.elements(tensor.name) if tensor.dtype == "int64" else None

    def _model(
        self, inputs: Mapping[Tensor, Sequence[Dimension]], outputs: Mapping[Any, Tensor]
    ) -> onnx.ModelProto:
        model = onnx.ModelProto(opset_import=[helper.make_opsetid("", OPSET)])
        (graph := model.graph).node.extend(self._nodes)
        for x, shape in inputs.items():
            element = support.element_type(x.dtype)
            graph.input.append(helper.make_tensor_value_info(x.name, element, shape))
        for hint, result in outputs.items():
            name = graph.output.add(name=self.fresh(str(hint))).name
            graph.node.append(helper.make_node("Identity", [result.name], [name]))
        for name, array in self._constants.items():
            element, data = support.element_type(array.dtype.name), array.tobytes()
            graph.initializer.add(name=name, data_type=element, dims=array.shape, raw_data=data)
        return model

    def source(
        self,
        name: str,
        inputs: Mapping[Tensor, Sequence[Dimension]],
        outputs: Sequence[Tensor],
        nodes: Sequence[Origin],
        pins: Sequence[tuple[str, str]] = (),
    ) -> Source:
        """Return the model that has been written, as a Source.

        A dimension in `inputs` may be symbolic if only late calls depend on it.
        """
        model = self._model(inputs, {f"output_{i}": x for i, x in enumerate(outputs)})
        return replace(
            reader.read(model, [cache.folder(), None]),
            name=name,
            language="relay",
            nodes=tuple(nodes),
            request=Request(pins=tuple(pins)),
        )


@functools.cache
def _wider(operator: str, dtype: str) -> str | None:
    """Return an integer type with the same answers, if ONNX lacks the operator for `dtype`."""
    if dtype.startswith("float") or support.domain_of(operator):
        return None
    schema = onnx.defs.get_schema(operator, OPSET)
    allowed = schema.inputs[0].types
    is_lacking = f"tensor({dtype})" not in allowed and "tensor(int64)" in allowed
    return "int64" if is_lacking else None
