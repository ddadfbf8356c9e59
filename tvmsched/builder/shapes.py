"""This module holds XLA's shapes, which include the element type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvmsched.errors import ModelError
from tvmsched.frontends.relay.types import TensorType, dtype_name

_DTYPES = {"pred": "bool"} | {
    f"{letter}{bits}": f"{name}{bits}"
    for letter, name in (("s", "int"), ("u", "uint"), ("f", "float"))
    for bits in (8, 16, 32, 64)[letter == "f" :]
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def numpy_name(dtype: Any) -> str:
    """Return NumPy's name for a type, given XLA's name for it, or NumPy's or PyTorch's type."""
    text = str(dtype)
    if text in _DTYPES:
        return _DTYPES[text]
    return dtype_name(text.removeprefix("torch.") if text.startswith("torch.") else dtype)


@dataclass(frozen=True, repr=False)
class Shape:
    """A Shape is an element type with sizes. Get one from `mkshape`.

    A tuple's shape has the dtype "tuple", and its elements' shapes are in `shapes`.
    """

    dtype: str
    sizes: tuple[int, ...] = ()
    shapes: tuple[Shape, ...] = ()

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def is_tuple(self) -> bool:
        return self.dtype == "tuple"

    def __repr__(self) -> str:
        if self.is_tuple():
            return f"({', '.join(map(repr, self.shapes))})"
        return f"{self.dtype}[{','.join(map(str, self.sizes))}]"


def mkshape(dtype: Any, dims: Sequence[int]) -> Shape:
    """Make a shape.

    `dtype` is XLA's name, such as "f32", "s32" or "pred", or a type of NumPy's or PyTorch's.
    """
    checked = TensorType(dims, numpy_name(dtype))
    return Shape(_NAMES[checked.dtype], checked.concrete_shape)


def tensor_shape(tensor: Any) -> Shape:
    """Return the shape of an array, or of a list or tuple of arrays."""
    if isinstance(tensor, list | tuple):
        return Shape("tuple", (), tuple(map(tensor_shape, tensor)))
    if not (hasattr(tensor, "dtype") and hasattr(tensor, "shape")):
        raise ModelError(f"expected an array, not {type(tensor).__name__}")
    return mkshape(tensor.dtype, tensor.shape)


def leaves(shape: Shape) -> list[Shape]:
    return [x for each in shape.shapes for x in leaves(each)] if shape.is_tuple() else [shape]


def nested(shape: Shape, values: Any, kind: type[Any]) -> Any:
    """Take a value from the iterator `values` for each leaf of `shape`, and nest them alike."""
    return kind(nested(x, values, kind) for x in shape.shapes) if shape.is_tuple() else next(values)
