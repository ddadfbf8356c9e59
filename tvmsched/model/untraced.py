"""This module keeps `torch.compile` out of our own Python, when a traced function calls us."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """Hide a function from Dynamo, which would trace our compiler and copy the kernels' arrays."""
    hidden: list[Callable[P, T]] = []

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        dynamo: Any = sys.modules.get("torch._dynamo")
        if not (hidden or hasattr(dynamo, "disable")):
            return function(*args, **kwargs)
        if not hidden:
            hidden.append(dynamo.disable(function))
        return hidden[0](*args, **kwargs)

    return call
