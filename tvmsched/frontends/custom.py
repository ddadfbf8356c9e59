"""This module keeps the operators that users supply as tensor expressions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from tvmsched.errors import InputError

_REGISTERED: dict[tuple[str, str | None], Callable[..., Any]] = {}


def register_op(
    op_type: str, compute: Callable[..., Any] | None = None, *, domain: str | None = None
) -> Any:
    """Have ONNX nodes of a type computed as `compute(*inputs, **attributes)`.

    `compute` is given `te` tensors, or None for an input that is left out, and returns one or
    several. With no `domain` it serves any. With no `compute`, this is a decorator.
    """
    if not (isinstance(op_type, str) and op_type and isinstance(domain, str | None)):
        raise InputError('register_op takes an operator\'s type first, as in register_op("Det", f)')
    if compute is None:
        return functools.partial(register_op, op_type, domain=domain)
    if not callable(compute):
        raise InputError(f"register_op needs a function of tensors for {op_type}, not {compute!r}")
    _REGISTERED[op_type, domain and _plain(domain)] = compute
    return compute


def _plain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def find(op_type: str, domain: str) -> Callable[..., Any] | None:
    return _REGISTERED.get((op_type, _plain(domain))) or _REGISTERED.get((op_type, None))


def takes(compute: Callable[..., Any], attribute: str) -> bool:
    try:
        inspect.signature(compute).bind_partial(**{attribute: None})
    except (TypeError, ValueError):
        return False
    return True


def is_among(op_types: Iterable[str]) -> bool:
    return bool(_REGISTERED) and not {name for name, _ in _REGISTERED}.isdisjoint(op_types)
