"""This module converts the operators that quantise and dequantise."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr

from topi_ext import blocks, packed
from topi_ext.math import ROUNDER, shared
from tvmsched.frontends.onnx import support
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.frontends.onnx.operators import parameters
from tvmsched.frontends.onnx.operators.parameters import Parameter, combined, mapped
from tvmsched.graph.graph import dtype_of

_NONE = np.zeros((), np.float32)


def spread(node: Node, position: int, like: int, axis: int) -> Parameter:
    """Return a scale or a zero point, shaped to broadcast against the input at position `like`."""
    own, shape, value = node.shape(position), node.shape(like), parameters.parameter(node[position])
    if block := node.get("block_size", 0):
        axis = node.axis(axis)
        due = (*shape[:axis], (shape[axis] + block - 1) // block, *shape[axis + 1 :])
        node.require(own == due, f"{own} is not a value for each block of {block} in {shape}")

        def element(x: te.Tensor, *at: Expr) -> Expr:
            return x(*at[:axis], at[axis] // block, *at[axis + 1 :])

        return node.formula(shape, element, node[position])
    if len(own) > 1:
        return value
    if own in ((), (1,)):
        return parameters.reshaped(node, value, [])
    node.require(-len(shape) <= axis < len(shape), f"axis {axis} is out of range for {shape}")
    node.require(
        own[0] == shape[axis], f"{own} is not a value for each step of axis {axis} of {shape}"
    )
    return parameters.reshaped(node, value, [*own, *[1] * (len(shape) - 1 - axis % len(shape))])


def zero_point(node: Node, position: int, like: int, axis: int, dtype: str) -> Parameter:
    """Return a zero point as `spread` does, or 0 if it is left out."""
    if node[position] is None:
        return np.zeros((), dtype)
    return parameters.cast(node, spread(node, position, like, axis), dtype)


def centred(node: Node, position: int, zero: int, axis: int, dtype: str) -> relax.Expr:
    x, point = node.cast(node[position], dtype), zero_point(node, zero, position, axis, dtype)
    return x if parameters.is_zero(point) else mapped(node, tirx.Sub, x, point)


def in_range_of(node: Node, codes: relax.Expr, dtype: str) -> relax.Expr:
    """Return signed bytes as unsigned ones that are 128 greater, or the reverse."""
    if dtype_of(codes) == dtype:
        return codes

    def flipped(x: Expr) -> Expr:
        return (x.astype("int32") ^ packed.integer(0x80)).astype(dtype)

    made = node.builder.once((dtype, codes), lambda: mapped(node, flipped, codes))
    node.builder.once((dtype_of(codes), made), lambda: codes)
    return made


def stored(node: Node, codes: relax.Expr) -> relax.Expr:
    """Return the unsigned bytes that stand for signed ones, if there are any, or else `codes`."""
    return in_range_of(node, codes, "uint8") if node.builder.has(("uint8", codes)) else codes


def rounded(node: Node, x: relax.Expr, zero: Parameter, dtype: str) -> relax.Expr:
    """Round `x`, add a zero point in float32, and saturate.

    Signed bytes are made from unsigned ones, which are what a product then reads.
    """
    x = node.cast(x, "float32")
    if dtype == "int8":
        unsigned = rounded(node, x, combined(node, lambda z: z + 128, zero), "uint8")
        return in_range_of(node, unsigned, dtype)
    more = [] if parameters.is_zero(zero) else [zero]
    if "float" in dtype:
        x = mapped(node, tirx.Add, x, zero) if more else x
        return node.cast(x, dtype, saturate=bool(node.get("saturate", 1)))
    limits = ml_dtypes.iinfo(dtype)
    low, high = (tirx.const(ROUNDER + int(x), "float32") for x in (limits.min, limits.max))

    def code(x: Expr, *zeros: Expr) -> Expr:
        """A NaN becomes the lowest value, as in ONNX Runtime."""
        x = tirx.Add(x, tirx.const(ROUNDER, "float32"))
        x = shared(tirx.Add(x, *zeros) if zeros else x, lambda x: tirx.Select(x > low, x, low))
        return packed.whole(shared(x, lambda x: tirx.Select(x < high, x, high)))

    return node.cast(mapped(node, code, x, *more), dtype)


def _named_type(node: Node, attribute: str, default: str) -> str:
    return support.dtype_name(node.get(attribute), str(node)) if node.get(attribute) else default


def code_type(node: Node) -> str:
    """Return the type of a QuantizeLinear's result."""
    return _named_type(node, "output_dtype", "uint8") if node[2] is None else node.dtype(2)


@converts("QuantizeLinear")
def _quantise(node: Node) -> relax.Expr:
    axis, scale_type, dtype = node.get("axis", 1), node.dtype(1), code_type(node)
    working = _named_type(node, "precision", scale_type if "float" in scale_type else "float32")
    working = "float32" if working.startswith("float8") else working
    # Rounding the operands and the quotient to the working type is dividing in that type.
    for i, x in enumerate(node.inputs[:2]):
        node.inputs[i] = node.cast(node.cast(node.cast(x, "float32"), working), "float32")
    quotient = node.cast(mapped(node, tirx.Div, node[0], spread(node, 1, 0, axis)), working)
    return rounded(node, quotient, zero_point(node, 2, 0, axis, "float32"), dtype)


@converts("DequantizeLinear")
def dequantise(node: Node) -> relax.Expr:
    axis, exact = node.get("axis", 1), "float32" if "float" in node.dtype() else "int32"
    x, zero = stored(node, node[0]), zero_point(node, 2, 0, axis, exact)
    zero = zero if dtype_of(x) == node.dtype() else combined(node, lambda z: z + 128, zero)
    x = node.cast(x, exact)
    x = x if parameters.is_zero(zero) else mapped(node, tirx.Sub, x, zero)
    return mapped(node, tirx.Mul, node.cast(x, "float32"), spread(node, 1, 0, axis))


@converts("DequantizePacked")
def _dequantise_blocks(node: Node) -> relax.Expr:
    name, shape = node.get("format", ""), node.get("shape")
    if not name.startswith("gguf:") or (form := blocks.FORMATS.get(name[5:])) is None:
        raise node.unsupported(f"the format {name!r}")
    fits = form.fits(node.shape(), shape)
    node.require(fits, f"its bytes are not whole blocks of {name} for a shape of {shape}")
    values = node.te(lambda x: blocks.dequantise(x, form, shape), node[0])
    return node.cast(values, _named_type(node, "output_dtype", "float32"))


@converts("DynamicQuantizeLinear")
def _quantise_dynamically(node: Node) -> list[relax.Expr]:
    zero = node.scalar(0)
    low, high = node.emit(op.minimum(op.min(node[0]), zero)), op.maximum(op.max(node[0]), zero)
    span = node.emit(op.subtract(high, low))
    scale = op.where(op.equal(span, zero), node.scalar(1), op.divide(span, node.scalar(255)))
    offset = rounded(node, op.negative(op.divide(low, scale := node.emit(scale))), _NONE, "uint8")
    codes = rounded(node, op.divide(node[0], scale), node.cast(offset, "float32"), "uint8")
    return [codes, scale, offset]
