"""This module holds Relay's expressions, and prints them. A value used twice is one object."""

from __future__ import annotations

import copy
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from tvmsched.errors import ModelError
from tvmsched.frontends.relay.types import Fixed, dtype_name
from tvmsched.frontends.relay.types import FuncType as FuncType
from tvmsched.frontends.relay.types import TensorType as TensorType
from tvmsched.frontends.relay.types import TupleType as TupleType
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.devices.base import Device

MARKERS = ("on_device", "device_copy")
"""These operators only say where values lie, and compute nothing."""


def _binary(name: str, *, reflected: bool = False) -> Callable[[Expr, Any], Expr]:
    def method(self: Expr, other: Any) -> Expr:
        return Call(name, (other, self) if reflected else (self, other))

    return method


class Expr:
    operands: tuple[Expr, ...] = ()
    span: Any = None
    _type: Any = None
    _infer: ClassVar[Callable[[Any], object]]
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
            Expr._infer(self)
        return self._type

    def __repr__(self) -> str:
        return _to_text(self)

    def astext(self, show_meta_data: bool = False, annotate: Any = None) -> str:
        """Return Relay's text. A constant shows only its type, whatever the arguments."""
        return _to_text(self)


class Var(Expr):
    def __init__(self, name_hint: str, type_annotation: Any = None) -> None:
        if not isinstance(name_hint, str) or not name_hint:
            raise ModelError(f"a variable's name is text, not {name_hint!r}")
        if not isinstance(type_annotation, TensorType | TupleType | None):
            raise ModelError(f"the type of {name_hint!r} must be a TensorType: or give shape=")
        self.name_hint, self.type_annotation = name_hint, type_annotation


class Applicable(Expr):
    """Such an expression may be a function. Others can't be called, lest TVM take them for one."""

    def __call__(self, *args: Any) -> Expr:
        return Call(self, args)


class GlobalVar(Applicable):
    """A GlobalVar names a function of a module."""

    def __init__(self, name_hint: str) -> None:
        self.name_hint = name_hint


class _Data(np.ndarray):
    """A constant's array is NumPy's, and also answers as a device's array does."""

    def numpy(self) -> np.ndarray:
        return np.array(self)

    asnumpy = numpy

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)


class Constant(Expr):
    """A Constant holds an array.

    One made from a bare Python number `is_loose`: it takes the dtype of the tensor that it meets.
    """

    def __init__(self, data: Any, *, is_loose: bool = False) -> None:
        values = arrays.to_numpy(data)
        self.data = np.array(values, dtype_name(values.dtype), order="C").view(_Data)
        self.data.flags.writeable, self.is_loose = False, is_loose


class Op(str):
    """An Op is an operator's name."""

    @property
    def name(self) -> str:
        return str(self)


class _Attributes(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the call has no attribute {name!r}, but: {', '.join(self)}")
        return self[name]


class Call(Expr):
    """A Call applies an operator, or a function. An operator's attribute may be an expression."""

    type_args: tuple[Any, ...] = ()

    def __init__(
        self,
        op: Any,
        args: Iterable[Any],
        attrs: Mapping[str, Any] | None = None,
        device: Device | None = None,
    ) -> None:
        self.op: Any = op if isinstance(op, Expr) else Op(op)
        self.attrs = _Attributes(attrs or {})
        is_applied = isinstance(op, Expr)
        self.args = tuple(x if is_applied and isinstance(x, Function) else as_expr(x) for x in args)
        self.operands = (*self.args, *self.computed.values(), *[op] * is_applied)
        self.device = device
        """`rewrite_annotated_ops` put the call here. This is no part of the graph's structure."""

    @property
    def computed(self) -> dict[str, Expr]:
        """Return the attributes that are expressions."""
        return {key: value for key, value in self.attrs.items() if isinstance(value, Expr)}


class TupleCall(Call):
    """A TupleCall is a call with `size` results, which can be indexed and unpacked."""

    size = 0

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Expr:
        return TupleGetItem(self, range(len(self))[index])

    def astuple(self) -> Expr:
        return self

    tuple_value = property(astuple)


def call(op: str, args: Iterable[Any], attrs: Mapping[str, Any], size: int) -> Call:
    """Return a call that gives a tuple of `size` results, or if that is 0 a tensor."""
    made = (TupleCall if size else Call)(op, args, attrs)
    vars(made).update({"size": size} if size else {})
    return made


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


class Let(Expr):
    def __init__(self, variable: Var, value: Any, body: Any) -> None:
        if not isinstance(variable, Var):
            raise ModelError(f"a Let binds a variable, not {type(variable).__name__}")
        self.var, self.body = variable, as_expr(body)
        self.value = value if isinstance(value, Function) else as_expr(value)
        self.operands = (self.var, self.value, self.body)


class If(Expr):
    def __init__(self, cond: Any, true_branch: Any, false_branch: Any) -> None:
        self.operands = tuple(map(as_expr, (cond, true_branch, false_branch)))
        self.cond, self.true_branch, self.false_branch = self.operands


class Function(Applicable):
    type_params: tuple[Any, ...] = ()
    attrs: Any = None

    def __init__(self, params: Iterable[Var], body: Any, ret_type: Any = None) -> None:
        self.params = tuple(params) if isinstance(params, Iterable) else (params,)
        if not all(isinstance(x, Var) for x in self.params):
            raise ModelError("a Function's parameters are made by relay.var")
        if len(set(self.params)) < len(self.params):
            raise ModelError("a Function has the same parameter twice")
        self.body, self.ret_type = as_expr(body), ret_type
        self.operands = (*self.params, self.body)

    def with_attr(self, key: str, value: Any) -> Function:
        """Return a copy that has a note for passes to read. The compiler takes no notice of it."""
        noted = copy.copy(self)
        noted.attrs = _Attributes({**(self.attrs or {}), key: value})
        return noted


def rebuilt(node: Expr, operands: Sequence[Any]) -> Any:
    """Return a node like `node` with other operands, or `node` itself if they are the same."""
    if tuple(operands) == node.operands:
        return node
    if isinstance(node, Call):
        count = len(node.args)
        attributes = node.attrs | dict(zip(node.computed, operands[count:], strict=False))
        op = operands[-1] if isinstance(node.op, Expr) else node.op
        made = call(op, operands[:count], attributes, getattr(node, "size", 0))
        made.device = node.device
        return made
    if isinstance(node, Function):
        function = Function(operands[:-1], operands[-1], node.ret_type)
        function.attrs = node.attrs
        return function
    if isinstance(node, TupleGetItem):
        return TupleGetItem(operands[0], node.index)
    return Tuple(operands) if isinstance(node, Tuple) else type(node)(*operands)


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
    if dtype is None and type(value) in (int, Fixed, float, list, tuple):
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
    if hasattr(value, "astuple"):
        return as_expr(value.astuple())
    if type(value) in (bool, int, Fixed, float):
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
    nodes = (x for x in post_order(root) if isinstance(x, Call | Tuple | TupleGetItem | Let | If))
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
        if isinstance(node, GlobalVar | Function):
            return f"@{node.name_hint}" if isinstance(node, GlobalVar) else _to_text(node)
        if isinstance(node, Constant):
            data = node.data
            return str(data) if data.ndim == 0 else f"const({data.dtype}{list(data.shape)})"
        return f"%{numbers[node]}"

    def shown(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(shown, value))}]"
        if isinstance(value, Expr | str):
            return name(value) if isinstance(value, Expr) else json.dumps(value)
        return str(value)

    def definition(node: Expr) -> str:
        operands = list(map(name, node.args if isinstance(node, Call) else node.operands))
        if isinstance(node, TupleGetItem):
            return f"{operands[0]}.{node.index}"
        if isinstance(node, Let | If):
            form = (
                "let {} = {} in {}" if isinstance(node, Let) else "if ({}) {{ {} }} else {{ {} }}"
            )
            return form.format(*operands)
        if not isinstance(node, Call):
            return f"({', '.join(operands)}{',' * (len(operands) == 1)})"
        attributes = (f"{key}={shown(x)}" for key, x in node.attrs.items() if x is not None)
        called = name(node.op) if isinstance(node.op, Expr) else node.op
        return f"{called}({', '.join([*operands, *attributes])})"

    lines = [f"{name(node)} = {definition(node)};" for node in numbers]
    if not isinstance(root, Function):
        return "\n".join([*lines, name(root)])
    params = (
        name(x) + (f": {x.type_annotation}" if x.type_annotation else "") for x in root.params
    )
    result = f" -> {root.ret_type}" if root.ret_type else ""
    body = "".join(f"  {line}\n" for line in (*lines, name(root.body)))
    return f"fn ({', '.join(params)}){result} {{\n{body}}}"
