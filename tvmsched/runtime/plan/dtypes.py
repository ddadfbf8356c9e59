"""A narrow type is one that NumPy lacks and `ml_dtypes` adds. Kernels see only its bits."""

from __future__ import annotations

import importlib
from collections.abc import Iterable

NARROW = {
    "bfloat16": 16,
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 8),
    "float8_e8m0fnu": 8,
    **dict.fromkeys(("float4_e2m1fn", "int4", "uint4"), 4),
    **dict.fromkeys(("int2", "uint2"), 2),
}
"""This has each type's bits. An element takes a whole byte or two, except in a stored weight."""


def carrier(dtype: str) -> str:
    """Return the type that kernels hold a type's elements in."""
    return dtype if dtype not in NARROW else "uint16" if NARROW[dtype] > 8 else "uint8"


def register(dtypes: Iterable[str]) -> None:
    """Make NumPy know these types by name. Most models need no import for that."""
    if not NARROW.keys().isdisjoint(dtypes):
        importlib.import_module("ml_dtypes")
