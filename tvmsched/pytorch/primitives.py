"""This module turns a call of an ATen operator into an eager primitive, using no tensor's data."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from tvmsched.eager import kernels
from tvmsched.frontends.ops import table
from tvmsched.frontends.ops.table import OPERATORS, Writer
from tvmsched.frontends.pytorch import calls
from tvmsched.pytorch.memory import Window

_REDUCTIONS = "amax amin any argmax argmin max mean min prod sum".split()


@dataclass(frozen=True)
class Slot:
    """A Slot stands for a tensor, or a number, that is the kernel's next operand."""

    order: tuple[int, ...] = ()


@dataclass(frozen=True)
class Literal:
    """A Literal compares by text, since Python takes 1, 1.0 and True as equal, and 0.0 and -0.0."""

    text: str
    value: Any = field(compare=False)


@dataclass(frozen=True)
class Like:
    window: Window
    dtype: Any


@functools.lru_cache(kernels.MOST_KERNELS)
def prepared(operator: Any, pure: Any, arguments: Any, examples: Any, _: Any) -> Any:
    """Return a call's primitive, each result's window, and whether there is only one result.

    PyTorch says what the results are like. If it objects, return None: PyTorch will say why when it
    runs the call.
    """

    def thaw(value: Any) -> Any:
        if isinstance(value, Like):
            return torch.empty_strided(*value.window[:2], dtype=value.dtype)
        return (
            list(map(thaw, value)) if isinstance(value, tuple) else getattr(value, "value", value)
        )

    try:
        with _disable_current_modes(), _quietly(), FakeTensorMode():
            given = dict(zip(operator._schema.arguments, thaw(examples), strict=True))
            args = [x for parameter, x in given.items() if not parameter.kwarg_only]
            kwargs = {parameter.name: x for parameter, x in given.items() if parameter.kwarg_only}
            result, likes = pure(*args, **kwargs), tree_leaves(operator(*args, **kwargs))
            dtype = calls.working_type(pure, args, result)
            if operator is not pure and not (
                result.shape == args[0].shape and torch.can_cast(result.dtype, args[0].dtype)
            ):
                return None
        due, windows = tuple(map(calls.type_of, likes)), list(map(Window.of, likes))
    except Exception:  # PyTorch raises many types
        return None
    if operator is pure and not all(
        x.fills(int(np.prod(x.shape))) or 0 in x.shape for x in windows
    ):
        return None
    name = calls.name_of(pure).partition(".")[0]
    is_general = torch.Tag.pointwise in pure.tags or name in _REDUCTIONS
    is_general &= name not in ("fill", "full_like")
    types = tuple((None if is_general else shape, each) for shape, each in due)
    attributes = pure, dtype, arguments, types, tuple(x.order for x in windows)
    primitive = kernels.Primitive(name, _write, attributes, is_general=is_general)
    return primitive, windows, torch.is_tensor(result)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the stack trace that PyTorch logs for each call that its fake tensors refuse."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def _write(g: Writer, operands: Sequence[table.Tensor], *attributes: Any) -> list[table.Tensor]:
    operator, dtype, arguments, due, orders = attributes
    remaining = iter(operands)

    def thaw(value: Any) -> Any:
        if isinstance(value, Slot):
            return OPERATORS["transpose"](g, next(remaining), value.order)
        return list(map(thaw, value)) if isinstance(value, tuple) else value.value

    results = calls.write(g, operator, dtype, thaw(arguments), due)
    return list(map(OPERATORS["transpose"], itertools.repeat(g), results, orders))
