"""Scales and zero points differ in every layer, so kernels read them, and layers share their code.

Those that are known are combined here, with NumPy. The rest are combined by kernels, which for
weights run once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from tvm import ir, relax, te
from tvm.tirx import Expr

from topi_ext import sizes, transform
from tvmsched.frontends.onnx.node import Node
from tvmsched.graph.graph import shape_of

Parameter: TypeAlias = np.ndarray | relax.Expr
"""A parameter is a tensor, as an array if its elements are known."""


def parameter(value: relax.Expr) -> Parameter:
    return value.value.numpy() if isinstance(value, ir.GenericConst) else value


def shape(value: Parameter) -> tuple[sizes.Extent, ...]:
    return value.shape if isinstance(value, np.ndarray) else shape_of(value)


def is_zero(value: Parameter) -> bool:
    return isinstance(value, np.ndarray) and not value.any()


def reshaped(node: Node, value: Parameter, to: list[sizes.Extent]) -> Parameter:
    return value.reshape(to) if isinstance(value, np.ndarray) else node.reshape(value, to)


def cast(node: Node, value: Parameter, dtype: str) -> Parameter:
    return value.astype(dtype) if isinstance(value, np.ndarray) else node.cast(value, dtype)


def combined(node: Node, function: Callable[..., Any], *values: Parameter) -> Parameter:
    """Return arithmetic on parameters. `function` must suit both arrays and TIR's scalars."""
    if all(isinstance(x, np.ndarray) for x in values):
        return np.asarray(function(*values))
    return mapped(node, function, *values)


def mapped(node: Node, function: Callable[..., Expr], *values: Parameter) -> relax.Expr:
    """Return a tensor that is `function` of the elements of `values`, which broadcast."""
    shapes = list(map(shape, values))
    whole = sizes.broadcast(*shapes)

    def stored(value: Parameter) -> relax.Expr:
        if not isinstance(value, np.ndarray):
            return value
        # A constant of one element would be written into the code, so this stores it twice.
        return node.constant(np.repeat(value, 2) if value.size == 1 else value)

    is_pair = [isinstance(x, np.ndarray) and x.size == 1 for x in values]

    def define(*tensors: te.Tensor) -> te.Tensor:
        def read(i: int, at: tuple[Expr, ...]) -> Expr:
            own = zip(at[len(at) - len(shapes[i]) :], shapes[i], strict=True)
            return tensors[i](
                *([0] if is_pair[i] else (0 if sizes.same(n, 1) else k for k, n in own))
            )

        return transform.compute(
            whole, lambda *at: function(*(read(i, at) for i in range(len(tensors)))), "map"
        )

    return node.te(define, *map(stored, values))
