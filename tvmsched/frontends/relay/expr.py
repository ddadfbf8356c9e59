"""This module holds Relay's expressions and their types, and prints and type-checks them.

A value that is used twice is one object.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tvmsched.errors import Error, ModelError, reason
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.devices.base import Device

if TYPE_CHECKING:
    from tvmsched.frontends.ops.writer import Writer

E = TypeVar("E", bound="Expr")
MARKERS = ("on_device", "device_copy")
"""These operators only say where values lie, and compute nothing."""


def dtype_name(dtype: Any) -> str:
    return arrays.as_dtype(dtype).name


@dataclass(frozen=True, init=False, repr=False)
class TensorType:
    shape: tuple[int, ...]
    dtype: str

    def __init__(self, shape: Any, dtype: Any = "float32") -> None:
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        except TypeError:
            sizes = (-1,)
        if min(sizes, default=0) < 0:
            raise ModelError(f"a shape is made of sizes that are known, not {shape!r}")
        vars(self).update(shape=sizes, dtype=dtype_name(dtype))

    def __repr__(self) -> str:
        return f"Tensor[({', '.join(map(str, self.shape))}), {self.dtype}]"


@dataclass(frozen=True, init=False, repr=False)
class TupleType:
    fields: tuple[Any, ...]

    def __init__(self, fields: Iterable[Any]) -> None:
        vars(self).update(fields=tuple(fields))

    def __repr__(self) -> str:
        return f"({', '.join(map(str, self.fields))})"


@dataclass(frozen=True)
class FuncType:
    arg_types: tuple[TensorType, ...]
    ret_type: TensorType | TupleType


def _binary(name: str, *, reflected: bool = False) -> Callable[[Expr, Any], Expr]:
    def method(self: Expr, other: Any) -> Expr:
        return Call(name, (other, self) if reflected else (self, other))

    return method


class Expr:
    operands: tuple[Expr, ...] = ()
    _type: Any = None
    __array_ufunc__ = None  # so that `array + expr` comes here

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", reflected=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", reflected=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", reflected=True)
    __mod__, __rmod__ = _binary("floor_mod"), _binary("floor_mod", reflected=True)
    __pow__, __rpow__ = _binary("power"), _binary("power", reflected=True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")

    def __matmul__(self, other: Any) -> Expr:
        return Call("nn.matmul", (self, other), {"transpose_a": False, "transpose_b": False})

    def __neg__(self) -> Expr:
        return Call("negative", [self])

    def __abs__(self) -> Expr:
        return Call("abs", [self])

    def __bool__(self) -> bool:
        return True

    def astype(self, dtype: Any) -> Expr:
        return Call("cast", [self], {"dtype": dtype_name(dtype)})

    def same_as(self, other: object) -> bool:
        return self is other

    @property
    def checked_type(self) -> Any:
        if self._type is None:
            infer_type(self)
        return self._type

    def __repr__(self) -> str:
        return _to_text(self)

    astext = __repr__


class Var(Expr):
    def __init__(self, name_hint: str, type_annotation: TensorType | None = None) -> None:
        if not isinstance(name_hint, str) or not name_hint:
            raise ModelError(f"a variable's name is text, not {name_hint!r}")
        if not isinstance(type_annotation, TensorType | None):
            raise ModelError(f"the type of {name_hint!r} must be a TensorType: or give shape=")
        self.name_hint, self.type_annotation = name_hint, type_annotation


class Constant(Expr):
    """A Constant holds an array.

    One made from a bare Python number `is_loose`: it takes the dtype of the tensor that it meets.
    """

    def __init__(self, data: Any, *, is_loose: bool = False) -> None:
        values = arrays.to_numpy(data)
        self.data = np.array(values, dtype_name(values.dtype), order="C")
        self.data.flags.writeable, self.is_loose = False, is_loose


class Op(str):
    """An Op is an operator's name."""

    @property
    def name(self) -> str:
        return str(self)


class Call(Expr):
    def __init__(
        self,
        op: str,
        args: Iterable[Any],
        attrs: Mapping[str, Any] | None = None,
        device: Device | None = None,
    ) -> None:
        self.op, self.attrs = Op(op), dict(attrs or {})
        self.args = self.operands = tuple(map(as_expr, args))
        self.device = device
        """`rewrite_annotated_ops` put the call here. This is no part of the graph's structure."""


class TupleCall(Call):
    """A TupleCall is a call with several results, which can be indexed and unpacked."""

    def __len__(self) -> int:
        if self.op == "on_device":
            return len(self.args[0])  # type: ignore[arg-type]
        parts = self.attrs.get("indices_or_sections", 3)  # else batch norm
        return len(parts) + 1 if isinstance(parts, tuple) else int(parts)

    def __getitem__(self, index: int) -> Expr:
        return TupleGetItem(self, range(len(self))[index])

    def astuple(self) -> Expr:
        return self


class Tuple(Expr):
    def __init__(self, fields: Iterable[Any]) -> None:
        if not isinstance(fields, Iterable | Tuple | TupleCall):
            raise ModelError(f"a Tuple takes a list of expressions, not {type(fields).__name__}")
        self.fields = self.operands = tuple(map(as_expr, fields))

    def __len__(self) -> int:
        return len(self.fields)

    def __getitem__(self, index: int) -> Expr:
        return self.fields[index]


class TupleGetItem(Expr):
    def __init__(self, tuple_value: Expr, index: int) -> None:
        self.tuple_value, self.index = as_expr(tuple_value), operator.index(index)
        self.operands = (self.tuple_value,)


class Function(Expr):
    def __init__(self, params: Iterable[Var], body: Any, ret_type: Any = None) -> None:
        self.params = tuple(params) if isinstance(params, Iterable) else (params,)
        if not all(isinstance(x, Var) for x in self.params):
            raise ModelError("a Function's parameters are made by relay.var")
        if len(set(self.params)) < len(self.params):
            raise ModelError("a Function has the same parameter twice")
        self.body, self.ret_type = as_expr(body), ret_type
        self.operands = (*self.params, self.body)


def var(
    name_hint: str, type_annotation: Any = None, shape: Any = None, dtype: Any = "float32"
) -> Var:
    """Make a parameter. A layer's weights may have no shape, and take what the layer implies."""
    if isinstance(type_annotation, str):
        type_annotation = TensorType(shape or (), type_annotation)
    elif isinstance(type_annotation, tuple | list) and shape is None:
        type_annotation = TensorType(type_annotation, dtype)
    elif shape is not None:
        if type_annotation is not None:
            raise ModelError(f"give {name_hint!r} a type or a shape, not both")
        type_annotation = TensorType(shape, dtype)
    return Var(name_hint, type_annotation)


def const(value: Any, dtype: Any = None) -> Constant:
    """Make a constant. Python's numbers become int32 or float32, and an array keeps its dtype."""
    if dtype is None and type(value) in (int, float, list, tuple):
        dtype = {"i": "int32", "f": "float32"}.get(arrays.to_numpy(value).dtype.kind)
    if dtype is None:
        return Constant(value)
    try:
        return Constant(np.asarray(value, dtype_name(dtype)))
    except (OverflowError, ValueError, TypeError) as error:
        raise ModelError(f"cannot make a {dtype} constant: {error}") from None


def as_expr(value: Any) -> Expr:
    if isinstance(value, Function):
        raise ModelError("a Function can't be an operand: use its body")
    if isinstance(value, Expr):
        return value
    if type(value) in (bool, int, float):
        return Constant(value, is_loose=True)
    if isinstance(value, np.ndarray | np.generic | arrays.Array):
        return Constant(value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return Tuple(value)
    raise ModelError(f"expected an expression, an array or a number, not {type(value).__name__}")


def post_order(root: Expr) -> Iterator[Expr]:
    """Yield each node once, after its operands. With no recursion, a graph may be any depth."""
    seen: set[Expr] = set()
    stack = [(root, False)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((each, False) for each in reversed(node.operands))]


def numbered(root: Expr) -> dict[Expr, int]:
    """Number the values, as in the text and at the ends of the names that pins match."""
    nodes = (x for x in post_order(root) if isinstance(x, Call | Tuple | TupleGetItem))
    return {node: number for number, node in enumerate(nodes)}


def checked(value: object, function: str) -> Expr:
    if not isinstance(value, Expr):
        raise ModelError(f"{function} takes an expression or Function, not {type(value).__name__}")
    return value


def _to_text(root: Expr) -> str:
    """Print an expression as Relay did, with a line for each value."""
    numbers = numbered(root)

    def name(node: Expr) -> str:
        if isinstance(node, Var):
            return f"%{node.name_hint}"
        if isinstance(node, Constant):
            data = node.data
            return str(data) if data.ndim == 0 else f"const({data.dtype}{list(data.shape)})"
        return f"%{numbers[node]}"

    def definition(node: Expr) -> str:
        operands = list(map(name, node.operands))
        if isinstance(node, TupleGetItem):
            return f"{operands[0]}.{node.index}"
        if not isinstance(node, Call):
            return f"({', '.join(operands)}{',' * (len(operands) == 1)})"
        attributes = (f"{key}={value!r}" for key, value in node.attrs.items() if value is not None)
        return f"{node.op}({', '.join([*operands, *attributes])})"

    lines = [f"{name(node)} = {definition(node)};" for node in numbers]
    if not isinstance(root, Function):
        return "\n".join([*lines, name(root)])
    params = (
        name(x) + (f": {x.type_annotation}" if x.type_annotation else "") for x in root.params
    )
    result = f" -> {root.ret_type}" if root.ret_type else ""
    body = "".join(f"  {line}\n" for line in (*lines, name(root.body)))
    return f"fn ({', '.join(params)}){result} {{\n{body}}}"


def write(root: Expr, params: Mapping[Var, np.ndarray]) -> tuple[Writer, dict[Expr, Any]]:
    """Write a graph through the table. Return the Writer, and each node's Tensor or Tensors."""
    # The table imports TVM, which `ts.compile` does without when a model is in the cache.
    from tvmsched.frontends.ops import maths, nn, table, transform  # noqa: F401

    g, numbers = table.Writer(), numbered(root)
    nodes = list(post_order(root))
    values: dict[Expr, Any] = {}
    for var in (node for node in nodes if isinstance(node, Var) and node not in params):
        values[var] = table.Tensor(g.fresh(var.name_hint), "float32", None)
        if given := var.type_annotation:
            g.declare(values[var], given.shape, given.dtype)
    for node in (node for node in nodes if node not in values):
        operands = [values[each] for each in node.operands]
        if isinstance(node, Var):
            values[node] = g.constant(params[node])
        elif isinstance(node, Constant):
            values[node] = g.constant(
                const(node.data.item()).data if _is_narrow(node) else node.data
            )
        elif isinstance(node, Call):
            g.name = f"{node.op}_{numbers[node]}"
            values[node] = operands[0] if node.op in MARKERS else _call(g, node, operands)
        elif isinstance(node, TupleGetItem):
            if not isinstance(operands[0], list) or not 0 <= node.index < len(operands[0]):
                raise ModelError(f"{_type_of(operands[0])} has no field {node.index}")
            values[node] = operands[0][node.index]
        else:
            values[node] = operands[-1] if isinstance(node, Function) else operands
    return g, values


def _is_narrow(node: Constant) -> bool:
    """Return whether a constant is a Python number that, on its own, is an int32 or a float32."""
    return node.is_loose and (node.data.dtype.kind == "f" or abs(node.data.item()) < 1 << 31)


def _call(g: Writer, call: Call, operands: list[Any]) -> Any:
    from tvmsched.frontends.ops.table import OPERATORS, Tensor

    try:
        loose = [
            x.data.item() if isinstance(x, Constant) and x.is_loose else None for x in call.args
        ]
        firm = [x for x, number in zip(operands, loose, strict=True) if number is None]
        for position, number in enumerate(loose):
            partners = firm[1:] if call.op == "where" else firm
            if number is not None and partners and isinstance(partners[0], Tensor):
                operands[position] = g.scalar(number, partners[0].dtype)
        return OPERATORS[call.op](g, *operands, **call.attrs)
    except Exception as error:  # an attribute may be anything
        if isinstance(error, Error) and repr(g.name) in str(error):
            raise ModelError(str(error)) from None
        why = str(error) if isinstance(error, Error) else f"{call.attrs}: {reason(error)}"
        raise ModelError(f"{g.name} is not valid: {why}") from None


def _type_of(value: Any) -> Any:
    if isinstance(value, list):
        return TupleType(map(_type_of, value))
    return TensorType(value.shape, value.dtype)


def infer_type(value: E) -> E:
    """Check a graph, and give every node its `checked_type`."""
    _, values = write(checked(value, "infer_type"), {})
    for node, written in values.items():
        node._type = _type_of(written)
    if isinstance(value, Function):
        result = value.body._type
        if value.ret_type not in (None, result):
            raise ModelError(f"the function returns {result}, not {value.ret_type}")
        value.ret_type = result
        value._type = FuncType(tuple(x._type for x in value.params), result)
    return value
