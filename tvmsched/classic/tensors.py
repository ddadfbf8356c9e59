"""A classic tensor is TVM's, with a dtype that is a string, so that NumPy accepts it.

TVM's own class is left as it is. So tensors are wrapped on their way out of its functions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, te
from tvm.te import _ffi_api

from tvmsched.errors import Error, InputError, reason


class DType(str):
    """A DType is a dtype's name, and has the attributes of TVM's type too."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(ir.PrimType(str(self)), name)


def _retyped(value: Any, kind: type) -> Any:
    if isinstance(value, te.Tensor):
        tensor = kind.__new__(kind)  # type: ignore[call-overload]
        tensor.__init_handle_by_constructor__(_ffi_api.OpGetOutput, value.op, value.value_index)
        return tensor
    if isinstance(value, tvm_ffi.Array) and any(isinstance(x, te.Tensor) for x in value):
        value = list(value)
    if type(value) in (list, tuple):
        return type(value)(_retyped(x, kind) for x in value)
    if isinstance(value, np.generic | np.dtype | DType):
        return value.item() if isinstance(value, np.generic) else str(value)
    return value


def lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return one of TVM's functions, made to take and to give classic tensors."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        named = {key: _retyped(x, te.Tensor) for key, x in kwargs.items()}
        try:
            return _retyped(function(*_retyped(args, te.Tensor), **named), Tensor)
        except Error:
            raise
        except (tvm_ffi.core.Error, RuntimeError, AssertionError) as error:
            raise InputError(f"{call.__name__}: {reason(error)}") from error

    return call


class Tensor(te.Tensor):
    __slots__ = ()

    @property
    def dtype(self) -> DType:
        return DType(super().dtype)

    def expr_ty(self) -> Any:
        return super().dtype

    def __hash__(self) -> int:
        return int(super().__hash__())


for _name in "add radd sub rsub mul rmul truediv rtruediv neg".split():
    setattr(Tensor, f"__{_name}__", lifted(getattr(te.Tensor, f"__{_name}__")))
Tensor.astype = lifted(te.Tensor.astype)
