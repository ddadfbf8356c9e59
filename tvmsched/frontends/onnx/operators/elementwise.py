"""TVM converts these element-wise operators wrongly, slowly or for float32 alone."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from tvm import relax, tirx
from tvm.relax import op
from tvm.tirx import Expr, Select

from topi_ext.math import expm1
from topi_ext.transform import elementwise
from tvmsched.frontends.onnx import support
from tvmsched.frontends.onnx.node import Node, constant, converts
from tvmsched.runtime.plan.dtypes import carrier

_VARIADIC = {"Sum": op.add, "Mean": op.add, "Max": op.maximum, "Min": op.minimum}


def _formula(node: Node, function: Callable[..., Expr], *numbers: float) -> relax.Expr:
    """Apply `function` to each element of the input and to `numbers`, in the input's type."""
    constants = [tirx.const(number, node.dtype()) for number in numbers]
    return node.te(elementwise, lambda x: function(x, *constants), node[0])


def _is_float(node: Node, position: int = 0) -> bool:
    return node.dtype(position).startswith("float")


@converts(*_VARIADIC)
def _variadic(node: Node) -> relax.Expr:
    combine = _VARIADIC[node.operator]
    result = functools.reduce(lambda a, b: node.emit(combine(a, b)), node.every())
    return op.divide(result, node.scalar(len(node.inputs))) if node.operator == "Mean" else result


@converts("Cast", "CastLike")
def _cast(node: Node) -> relax.Expr:
    is_like = node.operator == "CastLike"
    dtype = node.dtype(1) if is_like else support.dtype_name(node.get("to"), str(node))
    mode = node.get("round_mode", "up")
    node.require(mode in ("up", "down", "nearest"), f"there is no round_mode {mode!r}")
    return node.cast(node[0], dtype, saturate=bool(node.get("saturate", 1)), mode=mode)


@converts("Require")
def _require(node: Node) -> relax.Expr | np.ndarray:
    """Return the first input, and fail the call with `fault` unless all of the second is true."""
    node.check_range(1, node[1], 1, 1, node.get("fault"))
    known, _ = node.elements[0], node[0]
    return known if known is not None and known.dtype == object else node[0]


@converts("Identity", "OptionalGetElement")
def _identity(node: Node) -> relax.Expr:
    return node[0]


@converts("Dropout", knowing=[1, 2])
def _dropout(node: Node) -> list[relax.Expr]:
    if node.number(1, "ratio", 0.5) != 0 and node.number(2, default=False):
        raise node.unsupported("training_mode on: export the model in evaluation mode")
    node.ignore(2)
    one = tirx.const(1, "bool" if node.opset >= 10 else node.dtype())
    return [node[0], node.formula(node.shape(), lambda *_: one)]


@converts("Clip")
def _clip(node: Node) -> relax.Expr:
    result = node[0]
    for position, name, limit in ((1, "min", op.maximum), (2, "max", op.minimum)):
        if name in node.attributes:
            result = limit(result, node.scalar(node.get(name)))
        elif node[position] is not None:
            result = limit(result, node[position])
    return result


@converts("Pow")
def _pow(node: Node) -> relax.Expr:
    # pow of a float64 is exact for integer results below 2**53.
    working = node.dtype() if _is_float(node) else "float64"
    if node.dtype() == "int64" and not _is_float(node, 1):
        return _integer_power(node)
    return node.cast(op.power(*(node.cast(x, working) for x in node.every())), node.dtype())


def _integer_power(node: Node) -> relax.Expr:
    """Raise to a power by squaring, since int64 results can pass what a float64 holds exactly."""
    one, zero = node.scalar(1), node.scalar(0)
    exponent = node.cast(node[1], "int64")
    # Only 0, 1 and -1 can take more than 63 without overflow, and for them parity is all.
    bits = node.emit(op.abs(exponent))
    bits = node.emit(op.minimum(bits, op.add(node.scalar(62), op.bitwise_and(bits, one))))
    result, square = one, node[0]
    for bit in range(6):
        is_set = op.not_equal(op.bitwise_and(bits, node.scalar(1 << bit)), zero)
        result = node.emit(op.multiply(result, op.where(is_set, square, one)))
        square = node.emit(op.multiply(square, square))
    vanishes = op.logical_and(op.less(exponent, zero), op.greater(op.abs(node[0]), one))
    return op.where(vanishes, zero, result)


@converts("Div", "Mod")
def _divide(node: Node) -> relax.Expr:
    a, b = node[0], node[1]
    is_floored = node.operator == "Mod" and not node.get("fmod", 0)
    divide = op.divide if node.operator == "Div" else op.floor_mod if is_floored else op.mod
    if _is_float(node):
        return _floored_remainder(node) if is_floored else divide(a, b)
    known = node.known(1)
    zero, one = node.scalar(0), node.scalar(1)
    zeros = node.emit(op.equal(b, zero)) if known is None else constant(np.asarray(known == 0))
    node.check_range(1, zeros, 0, 0, "an integer is divided by zero")
    if known is not None and not (known == -1).any():
        return divide(a, b)
    # The CPU traps on a division by 0, and on the lowest integer divided by -1.
    if node.dtype().startswith("uint"):
        return divide(a, op.where(zeros, one, b))
    negates = node.emit(op.equal(b, node.scalar(-1)))
    result = divide(a, op.where(op.logical_or(zeros, negates), one, b))
    return op.where(negates, op.subtract(zero, a), result) if node.operator == "Div" else result


def _floored_remainder(node: Node) -> relax.Expr:
    """Compute Python's `%`. TVM's `a - floor(a / b) * b` is inexact, and fails at infinity."""
    b, zero = node[1], node.scalar(0)
    rest = node.emit(op.mod(node[0], b))
    differs = op.logical_xor(op.less(rest, zero), op.less(b, zero))
    return op.where(op.logical_and(differs, op.not_equal(rest, zero)), op.add(rest, b), rest)


@converts("Sign")
def _sign(node: Node) -> relax.Expr:
    if node.dtype().startswith("uint"):
        return op.minimum(node[0], node.scalar(1))
    return _formula(node, lambda x, one: Select(x > 0, one, Select(x < 0, -one, x)), 1)


@converts("IsInf")
def _isinf(node: Node) -> relax.Expr:
    signs = {"detect_positive": np.inf, "detect_negative": -np.inf}
    tests = [op.equal(node[0], node.scalar(x)) for name, x in signs.items() if node.get(name, 1)]
    return (
        functools.reduce(op.logical_or, tests)
        if tests
        else node.formula(node.shape(), lambda *_: tirx.const(False))
    )


@converts("Elu", "Selu", "Celu")
def _elu(node: Node) -> relax.Expr:
    is_selu = node.operator == "Selu"
    alpha = node.get("alpha", 1.6732631921768188 if is_selu else 1.0)
    gamma = node.get("gamma", 1.0507010221481323 if is_selu else 1.0)

    def elu(x: Expr, alpha: Expr, gamma: Expr, width: Expr) -> Expr:
        return gamma * Select(x > 0, x, tirx.Mul(alpha, tirx.exp(x / width) - 1))

    return _formula(node, elu, alpha, gamma, alpha if node.operator == "Celu" else 1.0)


@converts("ThresholdedRelu")
def _thresholded_relu(node: Node) -> relax.Expr:
    return _formula(node, lambda x, at, zero: Select(x <= at, zero, x), node.get("alpha", 1.0), 0)


@converts("LeakyRelu", "PRelu")
def _leaky_relu(node: Node) -> relax.Expr:
    slope = node[1] if node.operator == "PRelu" else node.scalar(node.get("alpha", 0.01))
    return op.where(op.less(node[0], node.scalar(0)), op.multiply(node[0], slope), node[0])


@converts("Softplus", "Mish")
def _softplus(node: Node) -> relax.Expr:
    result = _formula(
        node, lambda x, zero: tirx.Max(x, zero) + tirx.log1p(tirx.exp(-tirx.abs(x))), 0
    )
    return op.multiply(node[0], op.tanh(result)) if node.operator == "Mish" else result


@converts("Log1p", "Expm1")
def _exact_near_zero(node: Node) -> relax.Expr:
    node.require(_is_float(node), "it takes floats")
    return _formula(node, tirx.log1p if node.operator == "Log1p" else expm1)


@converts("BitCast")
def _bit_cast(node: Node) -> relax.Expr:
    dtype = support.dtype_name(node.get("to"), str(node))
    stored = "uint8" if dtype == "bool" else carrier(dtype)
    x = node.cast(node[0], "uint8") if node.dtype() == "bool" else node[0]
    x = node.te(elementwise, functools.partial(tirx.reinterpret, stored), x)
    return node.cast(x, dtype) if dtype == "bool" else x


@converts("BitShift")
def _bit_shift(node: Node) -> relax.Expr:
    direction, bits = node.get("direction"), 8 * np.dtype(node.dtype()).itemsize
    node.require(direction in ("LEFT", "RIGHT"), f"there is no direction {direction!r}")
    zero, most = node.scalar(0), node.scalar(bits - 1)
    fits = node.emit(op.logical_and(op.greater_equal(node[1], zero), op.less_equal(node[1], most)))
    shift = op.left_shift if direction == "LEFT" else op.right_shift
    shifted = shift(node[0], op.where(fits, node[1], most))
    extends_sign = direction == "RIGHT" and node.dtype().startswith("int")
    return shifted if extends_sign else op.where(fits, shifted, zero)
