"""This module writes a Relax function in the table's operators.

Most of them have the same names and attributes as Relax's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, relax, tirx

from tvmsched.errors import Error, ModelError, UnsupportedError, reason
from tvmsched.frontends.ops import definitions  # noqa: F401  (it fills the table)
from tvmsched.frontends.ops.table import OPERATORS, Tensor, flattened, ints
from tvmsched.frontends.ops.transform import shaped
from tvmsched.frontends.ops.writer import Writer
from tvmsched.graph.graph import dtype_of
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Origin

_SAME = """
    abs acos add argmax argmin asin atan bitwise_and bitwise_not bitwise_or bitwise_xor broadcast_to
    ceil clip cos cosh divide equal erf exp floor floor_divide floor_mod greater greater_equal isinf
    isnan less less_equal log logical_and logical_not logical_or logical_xor max maximum mean min
    minimum mod multiply negative not_equal ones power prod rsqrt sigmoid sign sin sinh split sqrt
    squeeze stack std subtract sum take tan tanh trunc variance where zeros nn.conv1d nn.conv2d
    nn.conv2d_transpose nn.conv3d nn.gelu nn.log_softmax nn.relu nn.softmax
"""
_RENAMED = {"astype": "cast", "concat": "concatenate", "permute_dims": "transpose"}
_RENAMED |= {"nn.leakyrelu": "nn.leaky_relu"}
_POOLS = ["nn.adaptive_avg_pool2d", *(f"nn.{x}_pool{n}d" for x in ("avg", "max") for n in "123")]


def _pool(name: str) -> Callable[..., Tensor]:
    def definition(g: Writer, x: Tensor, out_layout: str, **attributes: Any) -> Tensor:
        if out_layout != attributes["layout"]:
            raise UnsupportedError("it changes the layout")
        return OPERATORS[name](g, x, **attributes)

    return definition


def _normalised(g: Writer, x: Tensor, axes: Sequence[int], epsilon: float, *given: Any) -> Tensor:
    if list(map(x.axis, axes)) != list(range(x.rank - len(axes), x.rank)):
        raise UnsupportedError("its axes are not the last ones")
    return g.LayerNormalization(x, *given, axis=-len(axes), epsilon=epsilon)


def _layer_norm(g: Writer, x: Tensor, gamma: Tensor, beta: Tensor, **given: Any) -> Tensor:
    if not (given["center"] and given["scale"]):
        raise UnsupportedError("center or scale is off")
    return _normalised(g, x, given["axes"], given["epsilon"], gamma, beta)


def _batch_norm(g: Writer, *operands: Tensor, training: bool, momentum: float, **given: Any) -> Any:
    if training:
        raise UnsupportedError("it is training: give training=False")
    return OPERATORS["nn.batch_norm"](g, *operands, **given)


def _slice(g: Writer, x: Tensor, axes: Any, *bounds: Any, assume_inbound: bool) -> Tensor:
    return OPERATORS["strided_slice"](g, x, *bounds, axes=axes)


_DEFINITIONS: dict[str, Callable[..., Any]] = {
    **{name: OPERATORS[_RENAMED.get(name, name)] for name in (*_SAME.split(), *_RENAMED)},
    **{name: _pool(name) for name in _POOLS},
    "expand_dims": lambda g, x, axis: g.Unsqueeze(x, ints(axis)),
    "flatten": lambda g, x: shaped(g, x, [-1]),
    "full": lambda g, shape, value, dtype: OPERATORS["full"](g, value, shape, dtype),
    "matmul": lambda g, a, b, out_dtype: g.MatMul(g.cast(a, out_dtype), g.cast(b, out_dtype)),
    "reshape": shaped,
    "round": lambda g, x: g.Round(x),
    "square": lambda g, x: g.Mul(x, x),
    "strided_slice": _slice,
    "tril": lambda g, x, k: g.Trilu(x, np.array(k), upper=0),
    "triu": lambda g, x, k: g.Trilu(x, np.array(k), upper=1),
    "nn.batch_norm": _batch_norm,
    "nn.gelu_tanh": lambda g, x: g.Gelu(x, approximate="tanh"),
    "nn.layer_norm": _layer_norm,
    "nn.silu": lambda g, x: g.Mul(x, g.Sigmoid(x)),
}


def _plain(value: Any) -> Any:
    if isinstance(value, tvm_ffi.Array | tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return value.value
    if isinstance(value, ir.Expr):
        raise UnsupportedError(f"the size {value} is dynamic: fix it with bind_symbolic_vars")
    return str(value) if isinstance(value, str | tvm_ffi.dtype) else value


def _type_of(value: relax.Expr) -> tuple[tuple[int, ...], str]:
    if not isinstance(value.ty, relax.TensorType) or value.ty.shape is None:
        raise UnsupportedError(f"it has the type {value.ty}, not a tensor's with a shape")
    return _plain(value.ty.shape.values), dtype_of(value)


def to_source(module: Any) -> Source:
    """Return a function, or a module's `main`, as a Source whose nodes have variables' names."""
    function = module
    if isinstance(module, ir.IRModule):
        function = {name.name_hint: each for name, each in module.functions.items()}.get("main")
    if not isinstance(function, relax.Function):
        raise ModelError("expected a Relax function, or a module with one called main")
    g, nodes, values = Writer(), list[Origin](), dict[relax.Var, Any]()

    def find(node: Any) -> Any:
        if isinstance(node, ir.GenericConst):
            return g.constant(node.value.numpy())
        if isinstance(node, ir.Tuple):
            return list(map(find, node.fields))
        if isinstance(node, ir.TupleGetItem):
            return find(node.tuple_value)[node.index]
        if isinstance(node, ir.Call):
            return call(node)
        if isinstance(node, relax.ShapeExpr | tirx.IntImm | tirx.FloatImm):
            return _plain(getattr(node, "values", node))
        if node not in values:
            raise UnsupportedError(f"it has a {type(node).__name__}")
        return values[node]

    def call(node: ir.Call) -> Any:
        operator = node.op.name.removeprefix("relax.") if isinstance(node.op, ir.Op) else "a call"
        if operator not in _DEFINITIONS:
            raise UnsupportedError(
                f"{operator} is not supported: docs/relay.md lists those that are"
            )
        fields = () if node.attrs is None else type(node.attrs).__tvm_ffi_type_info__.fields
        attributes = {x.name: _plain(getattr(node.attrs, x.name)) for x in fields}
        nodes.append(Origin(g.name, operator))
        result = _DEFINITIONS[operator](g, *map(find, node.args), **attributes)
        if isinstance(result, list):
            return result
        shape, dtype = _type_of(node)
        if result.shape != shape:
            raise UnsupportedError(f"it would have the shape {result.shape}, not {shape}")
        return g.cast(result, dtype)

    try:
        for var in function.params:
            g.name = var.name
            values[var] = g.input(var.name, *_type_of(var))
        inputs = {x: x.shape for x in values.values()}
        for binding in (x for block in function.body.blocks for x in block.bindings):
            g.name = g.fresh(binding.var.name)
            values[binding.var] = find(binding.value)
        outputs = flattened(find(function.body.body))
    except (Error, TypeError, ValueError) as error:
        raise UnsupportedError(f"cannot compile Relax's {g.name!r}: {reason(error)}") from None
    return g.source("the Relax function", inputs, outputs, nodes)
