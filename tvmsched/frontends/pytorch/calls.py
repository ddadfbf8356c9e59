"""This module writes one call of an ATen operator, and checks it against PyTorch's result types."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import _decomp

from tvmsched.errors import UnsupportedError, reason
from tvmsched.frontends.ops.table import Tensor, Writer
from tvmsched.frontends.pytorch import layers, maths, shapes  # noqa: F401  (they fill the table)
from tvmsched.frontends.pytorch.table import ATEN

DTYPES = {
    getattr(torch, name): name
    for name in "bool uint8 int8 int16 int32 int64 float16 float32 float64".split()
}
# Beside those that PyTorch spells out in its core operators.
_ALSO_DECOMPOSED = """
    _native_batch_norm_legit _native_batch_norm_legit_functional linalg_vector_norm
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d
"""


def name_of(operator: Any) -> str:
    return str(operator).removeprefix("aten.")


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return PyTorch's own definitions of the operators that the table lacks."""
    more = _decomp.get_decompositions(
        [getattr(torch.ops.aten, x) for x in _ALSO_DECOMPOSED.split()]
    )
    every = {**_decomp.core_aten_decompositions(), **more}
    every |= {x: _of_floats(how) for x, how in every.items() if "upsample" in name_of(x)}
    return {operator: how for operator, how in every.items() if name_of(operator) not in ATEN}


def _of_floats(how: Callable[..., Any]) -> Callable[..., Any]:
    """Limit a definition of resizing to floats: on bytes it rounds unlike PyTorch's kernels."""
    return lambda x, *args, **kwargs: (
        how(x, *args, **kwargs) if x.is_floating_point() else NotImplemented
    )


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
    dtype = (result[0] if isinstance(result, list | tuple) else result).dtype
    if name_of(operator).partition(".")[0] in maths.COMPARISONS:
        pair = (example(x) if isinstance(x, torch.SymInt) else x for x in examples[:2])
        return DTYPES[torch.result_type(*pair)]
    is_arithmetic = not operator.is_view and name_of(operator) not in (
        "cat.default",
        "copy.default",
    )
    return "float32" if dtype == torch.float16 and is_arithmetic else DTYPES[dtype]


def write(
    g: Writer, operator: Any, dtype: str, arguments: Sequence[Any], due: Sequence[Any]
) -> list[Tensor]:
    """Write and check a call. `due` has each result's shape, or None for any, and its dtype."""
    if (definition := ATEN.get(name_of(operator))) is None:
        raise UnsupportedError("there is no kernel for it")
    try:
        made = definition(g, dtype, *arguments)
        pairs = list(zip(made if isinstance(made, list) else [made], due, strict=True))
        results = [g.cast(g.Identity(x), name) for x, (_, name) in pairs]
    except Exception as error:  # a definition need not foresee every argument
        raise UnsupportedError(reason(error)) from None
    if any(shape not in (None, x.shape) for x, (shape, _) in zip(results, due, strict=True)):
        raise UnsupportedError("it would give another shape")
    return results
