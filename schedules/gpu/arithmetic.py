"""This module chooses the units that multiply two factors, and the type that their tiles hold."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from schedules.gpu.kernel import Kernel
from schedules.gpu.sums import Shape, Sums, ThreadSums, WarpSums
from schedules.gpu.tiles import BFLOAT16
from schedules.hardware import WARP, Gpu, TensorCore
from topi_ext import expr

_STORED_AS = {"float16": "float16", "bfloat16": BFLOAT16, "tf32": "float32", "int8": "int8"}


@dataclass(frozen=True)
class Arithmetic:
    total: str
    """The sums have this type."""
    core: TensorCore | None = None
    types: tuple[str, str] = ("", "")
    """The tensor cores take the two factors as these types."""

    @property
    def dtype(self) -> str:
        return _STORED_AS[self.core.operands] if self.core else self.total

    @property
    def needs_k(self) -> bool:
        """Return whether tiles must lie along the sum, since only 16 bits can be transposed."""
        return self.core is not None and expr.element_bytes(self.dtype) != 2

    @property
    def step(self) -> int:
        """Return the number of which a tile's depth must be a multiple."""
        return 32 // expr.element_bytes(self.dtype) if self.core else 4

    def threads(self, shape: Shape) -> int:
        return shape.parts * (WARP if self.core else 1)

    def sums(self, kernel: Kernel, shape: Shape, along_k: tuple[bool, bool]) -> Sums:
        if self.core:
            return WarpSums(kernel, shape, self.core, self.types)
        return ThreadSums(kernel, shape, self.total, along_k)

    def rounded(self, value: Expr) -> Expr:
        """Return a constant as a tile holds it, if that takes less memory, in plain arithmetic."""
        if not self.core or expr.element_bytes(self.dtype) >= expr.element_bytes(
            expr.dtype_of(value)
        ):
            return value
        if self.dtype != BFLOAT16:
            return value.astype(self.dtype)
        bits = tirx.reinterpret("uint32", value)
        is_nan = (bits & _word(0x7FFFFFFF)) > _word(0x7F800000)
        even = bits + _word(0x7FFF) + (bits >> _word(16) & _word(1))
        return tirx.Select(is_nan, _word(0x7FFF), even >> _word(16)).astype(BFLOAT16)

    def widened(self, value: Expr) -> Expr:
        """Return a factor, which may have been `rounded`, in the type of the sums."""
        if self.core and expr.dtype_of(value) == BFLOAT16:
            return tirx.reinterpret("float32", value.astype("uint32") << _word(16))
        return value.astype(self.total)


def _word(number: int) -> Expr:
    return tirx.const(number, "uint32")


def narrowest(factor: Expr) -> Expr:
    """Return a factor without its conversion to the type of the sums, which can come later."""
    if (parts := expr.branches(factor)) and expr.is_zero(parts[2]):  # padding
        inner = narrowest(parts[1])
        return tirx.if_then_else(parts[0], inner, tirx.const(0, expr.dtype_of(inner)))
    return factor.value if type(factor) is tirx.Cast else factor


def choose(a: Expr, b: Expr, gpu: Gpu, precision: str | None) -> Arithmetic:
    """Use tensor cores if they are exact for these factors, or if `precision` lets them round."""
    total, (first, second) = expr.dtype_of(a), (expr.dtype_of(narrowest(x)) for x in (a, b))
    if total == "int32" and {first, second} <= {"int8", "uint8"}:
        operands, types = "int8", (first, second)
    elif total == "float32" and first == second == "float16":
        operands, types = "float16", (first, second)
    elif total == first == second == "float32" and precision:
        operands, types = precision, (precision, precision)
    else:
        return Arithmetic(total)
    core = gpu.tensor_core(operands) if gpu.threads >= 4 * WARP else None
    return Arithmetic(total, core, types)
