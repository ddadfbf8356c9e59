"""This module writes one call of an ATen operator, and checks it against PyTorch's result types."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tvmsched.errors import UnsupportedError, reason
from tvmsched.frontends.ops.maths import LONGEST_FLOAT32_SUM
from tvmsched.frontends.ops.table import Tensor, Writer
from tvmsched.frontends.pytorch import (  # noqa: F401  (they fill the table)
    indexing,
    layers,
    maths,
    matrices,
    ordering,
    shapes,
    special,
)
from tvmsched.frontends.pytorch.table import ATEN

DTYPES = {
    getattr(torch, name): name
    for name in "bool uint8 int8 int16 int32 int64 float16 float32 float64".split()
}
_SUMS = ("mean", "sum", "var", "var_mean")
_AS_STORED = ("cat.default", "copy.default", "nextafter.default")


def name_of(operator: Any) -> str:
    return str(operator).removeprefix("aten.")


def in_order(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    rest = operator._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(x.name, x.default_value) for x in rest)]


def example(size: Any) -> int:
    """Return a size's example value. Calling `int` on a symbolic size would tie the graph to it."""
    if (value := size.node.hint if isinstance(size, torch.SymInt) else size) is None:
        raise UnsupportedError("a size depends on computed values")
    return int(value)


def type_of(value: Any) -> tuple[tuple[int, ...], str]:
    if isinstance(value, int | torch.SymInt):
        return (), "int64"
    if not isinstance(value, torch.Tensor):
        raise UnsupportedError(f"it takes or gives a {type(value).__name__}")
    if (
        value.dtype not in DTYPES
        or value.layout != torch.strided
        or not (value.is_cpu or value.is_cuda)
    ):
        raise UnsupportedError(f"it has a {value.layout} tensor of {value.dtype} on {value.device}")
    return tuple(map(example, value.shape)), DTYPES[value.dtype]


def masked(tensor: Tensor, like: Any) -> Tensor:
    """Return `tensor` with None for each symbolic size, so that no definition builds one in."""
    shape: Any = tuple(x if isinstance(x, int) else None for x in getattr(like, "shape", ()))
    return Tensor(tensor.name, tensor.dtype, shape)


def working_type(operator: Any, examples: Sequence[Any], result: Any) -> str:
    dtype = (first := result[0] if isinstance(result, list | tuple) else result).dtype
    if name_of(operator).partition(".")[0] in maths.COMPARISONS:
        pair = (example(x) if isinstance(x, torch.SymInt) else x for x in examples[:2])
        return DTYPES[torch.result_type(*pair)]
    if name_of(operator).partition(".")[0] in _SUMS and dtype.is_floating_point and first.is_cpu:
        counts = (math.prod(map(example, x.shape)) for x in (examples[0], first))
        if next(counts) > LONGEST_FLOAT32_SUM * next(counts):
            return "float64"
    is_arithmetic = not operator.is_view and name_of(operator) not in _AS_STORED
    return "float32" if dtype == torch.float16 and is_arithmetic else DTYPES[dtype]


def write(
    g: Writer, operator: Any, dtype: str, arguments: Sequence[Any], due: Sequence[Any]
) -> list[Tensor]:
    """Write and check a call. `due` has each result's shape, or None for any, and its dtype."""
    if (definition := ATEN.get(name_of(operator))) is None:
        raise UnsupportedError("there is no kernel for it")
    return checked(g, lambda: definition(g, dtype, *arguments), due)


def checked(g: Writer, make: Callable[[], Any], due: Sequence[Any]) -> list[Tensor]:
    """Return the tensors that `make` writes, in their `due` types, or refuse them."""
    try:
        made = make()
        pairs = list(zip(made if isinstance(made, list) else [made], due, strict=True))
        results = [g.cast(g.Identity(x), name) for x, (_, name) in pairs]
    except Exception as error:  # a definition need not foresee every argument
        raise UnsupportedError(reason(error)) from None
    if any(shape not in (None, x.shape) for x, (shape, _) in zip(results, due, strict=True)):
        raise UnsupportedError("it would give another shape")
    return results
