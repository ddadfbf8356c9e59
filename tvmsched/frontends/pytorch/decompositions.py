"""This module lists the operators that are spelled out in others before they are compiled.

PyTorch's own decompositions serve where it has a right one. Ours are in `composites` and `solvers`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import _decomp

from tvmsched.frontends.pytorch import calls, composites, solvers
from tvmsched.frontends.pytorch.table import ATEN

# Beside those that PyTorch spells out in its core operators.
_ALSO_DECOMPOSED = """
    _batch_norm_no_update _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d as_strided_copy dist linalg_vector_norm narrow_copy new_empty_strided
    permute_copy tril_indices triu_indices unbind_copy upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""


@functools.cache
def decompositions(*, for_inference: bool = False) -> dict[Any, Callable[..., Any]]:
    """Return definitions in PyTorch of the operators that the table lacks.

    One that returns NotImplemented leaves its operator whole.
    """
    more = _decomp.get_decompositions(
        [getattr(torch.ops.aten, x) for x in _ALSO_DECOMPOSED.split()]
    )
    every = {**_decomp.core_aten_decompositions(), **more}
    every |= {x: _of_floats(how) for x, how in every.items() if "upsample" in calls.name_of(x)}
    every |= composites.TABLE | solvers.TABLE | (solvers.FOR_INFERENCE if for_inference else {})
    return {x: how for x, how in every.items() if calls.name_of(x) not in ATEN}


def _of_floats(how: Callable[..., Any]) -> Callable[..., Any]:
    """Limit a definition of resizing to floats: on bytes it rounds unlike PyTorch's kernels."""
    return lambda x, *args, **kwargs: (
        how(x, *args, **kwargs) if x.is_floating_point() else NotImplemented
    )
