"""A PyTorch tensor whose elements are on one of our devices."""

from __future__ import annotations

import copy
from typing import Any

import torch

from tvmsched.eager import Tensor
from tvmsched.errors import InputError
from tvmsched.frontends.pytorch.calls import DTYPES
from tvmsched.pytorch.memory import Memory, Window
from tvmsched.runtime.plan import HOST


def can_hold(tensor: Any) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return (
        is_ordinary and tensor.dtype in DTYPES and tensor.layout == torch.strided and tensor.is_cpu
    )


class DeviceTensor(torch.Tensor):
    """A copy of `tensor` on `device`. To PyTorch it is on the CPU."""

    _memory: Memory
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, tensor: Any, device: Any = HOST) -> DeviceTensor:
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"DeviceTensor takes a torch.Tensor, not {type(tensor).__name__}")
        with torch._C._DisableTorchDispatch():
            if not (isinstance(tensor, DeviceTensor) or can_hold(tensor := tensor.cpu())):
                what = f"a {tensor.layout} tensor of {tensor.dtype}"
                raise InputError(f"DeviceTensor can't hold {what}: use .float() or .to_dense()")
            elements = Tensor(tensor.numpy(force=True), device)
            window = Window.of(torch.empty(elements.shape, device="meta"))
        return wrapped(Memory(elements.reshape(-1)), window).requires_grad_(tensor.requires_grad)

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        from tvmsched.pytorch.dispatch import dispatch

        return dispatch(operator, args, kwargs or {}, None)

    @property
    def elem(self) -> Tensor:
        """Its elements as they are now, as an eager tensor."""
        return self._memory.read(Window.of(self))

    @property
    def data(self) -> Any:
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other: Any) -> None:
        other = other if isinstance(other, DeviceTensor) else DeviceTensor(other, self._place)
        torch.Tensor.data.__set__(self, other)
        self._memory = other._memory

    @property
    def _place(self) -> str:
        return self._memory.flat._kind.device

    def numpy(self, *, force: bool = False) -> Any:
        """A copy, where PyTorch's would share its memory."""
        return self.elem.to_host()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __repr__(self) -> str:
        return f"Device{self.elem!r}".replace("\n ", "\n" + " " * 7)

    def __deepcopy__(self, memo: dict[int, Any]) -> DeviceTensor:
        memory = memo.setdefault(id(self._memory), Memory(self._memory.flat))
        result = memo[id(self)] = wrapped(memory, Window.of(self))
        result.__dict__.update(copy.deepcopy(vars(self), memo))
        return result.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a plain tensor."""
        with torch._C._DisableTorchDispatch():
            return (
                torch.from_numpy(self.numpy())
                .requires_grad_(self.requires_grad)
                .__reduce_ex__(protocol)
            )


def wrapped(memory: Memory, window: Window) -> DeviceTensor:
    result = torch.Tensor._make_wrapper_subclass(
        DeviceTensor,
        *window,
        dtype=getattr(torch, memory.flat.dtype.name),
        device="cpu",
        storage_size=memory.flat.size * memory.flat.dtype.itemsize,
    )
    result._memory = memory
    return result
