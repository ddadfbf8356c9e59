"""A DeviceTensor is a PyTorch tensor whose elements are on one of our devices.

An ATen operator on one runs as a view, as a kernel, through its decomposition, or in PyTorch.
"""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tvmsched.eager import Tensor, kernels, values
from tvmsched.errors import InputError, UnsupportedError
from tvmsched.frontends.pytorch import calls
from tvmsched.frontends.pytorch.decompositions import decompositions
from tvmsched.frontends.pytorch.table import ATEN, CPU_ONLY
from tvmsched.model import foreign
from tvmsched.model.untraced import untraced
from tvmsched.pytorch import threads
from tvmsched.pytorch.memory import Memory, Window
from tvmsched.pytorch.primitives import Like, Literal, Slot, prepared
from tvmsched.runtime.plan import HOST, is_cpu

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
FALLBACKS = Counter[str]()
"""This counts how often each operator has been left to PyTorch."""
# Their numbers are inputs, so that a new one, such as a learning rate, needs no new code.
_TAKE_NUMBERS = "add sub mul div eq ne lt le gt ge clamp fill full full_like scalar_tensor".split()


def can_hold(tensor: Any) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return (
        is_ordinary
        and tensor.dtype in calls.DTYPES
        and tensor.layout == torch.strided
        and tensor.is_cpu
    )


class DeviceTensor(torch.Tensor):
    """A DeviceTensor is a copy of `tensor` on `device`. To PyTorch it is on the CPU."""

    _memory: Memory
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, tensor: Any, device: Any = HOST) -> DeviceTensor:
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"DeviceTensor takes a torch.Tensor, not {type(tensor).__name__}")
        with torch._C._DisableTorchDispatch():
            if not (isinstance(tensor, DeviceTensor) or can_hold(tensor := tensor.cpu())):
                what = f"a {tensor.layout} tensor of {tensor.dtype}"
                raise InputError(f"DeviceTensor can't hold {what}: use .float() or .to_dense()")
            elements = Tensor(foreign.to_numpy(tensor), device)
            window = Window.of(torch.empty(elements.shape, device="meta"))
        return wrapped(Memory(elements.reshape(-1)), window).requires_grad_(tensor.requires_grad)

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return dispatch(operator, args, kwargs or {}, None)

    @property
    def elem(self) -> Tensor:
        """Return the elements as they are now, as an eager tensor."""
        return self._memory.read(Window.of(self))

    def _elements(self) -> Any:
        return self.elem._elements()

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
        """Return a copy of the elements, where PyTorch's own method would share their memory."""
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
        """Pickle this tensor as a plain PyTorch tensor."""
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


@dataclass
class Scope:
    """A Scope holds an EagerMode's device, and its count of the operators left to PyTorch."""

    device: str
    fallbacks: Counter[str] = field(default_factory=Counter)


class Wrapping(TorchDispatchMode):
    """This mode dispatches each operator in the last of `scopes`.

    The scopes may end in any order, which PyTorch's modes may not.
    """

    def __init__(self, scopes: list[Scope]) -> None:
        super().__init__()
        self.scopes = scopes

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return dispatch(operator, args, kwargs or {}, self.scopes[-1] if self.scopes else None)


@untraced
def dispatch(operator: Any, args: Any, kwargs: Mapping[str, Any], scope: Scope | None) -> Any:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    ours = [x for x in tensors if isinstance(x, DeviceTensor)]
    if not (ours or scope):
        return operator(*args, **kwargs)
    device = scope.device if scope else ours[0]._place
    if _is_composite(operator):  # autograd spells these out, unless it is off
        with Wrapping([scope or Scope(device)]):
            return operator._op_dk(_COMPOSITE, *args, **kwargs)
    is_aliasing = operator.is_view or operator._schema.is_mutable
    if operator is aten.lift_fresh.default and not ours:
        return DeviceTensor(args[0], device) if can_hold(args[0]) else args[0]
    if is_aliasing and not ours:
        return operator(*args, **kwargs)
    if operator is aten._local_scalar_dense.default:
        return args[0].elem.item() if ours else args[0].item()
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    if is_view or operator is aten._unsafe_view.default:
        result = _view(operator, args, kwargs) if len(tensors) == 1 else NotImplemented
    elif all(isinstance(x, DeviceTensor) or can_hold(x) for x in tensors):
        result = _compute(operator, args, kwargs, device, scope)
    else:
        result = NotImplemented
    if result is not NotImplemented:
        return result
    for counts in (FALLBACKS, *([scope.fallbacks] if scope else [])):
        counts[str(operator)] += 1
    return _in_pytorch(operator, args, kwargs, device)


@functools.cache
def _is_composite(operator: Any) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has(_COMPOSITE) and not has(torch._C.DispatchKey.CPU)


def _view(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    base = args[0]
    with _disable_current_modes():
        whole = torch.empty(base._memory.flat.size, dtype=base.dtype, device="meta")
        result = operator(whole.as_strided(*Window.of(base)), *args[1:], **kwargs)
    storage = whole.untyped_storage()
    if storage.nbytes() != whole.nbytes or not all(
        x.untyped_storage() is storage and x.dtype == base.dtype and not x.is_neg()
        for x in tree_leaves(result)
    ):
        return NotImplemented
    if operator.is_view or not operator._schema.is_mutable:
        return tree_map_only(torch.Tensor, lambda x: wrapped(base._memory, Window.of(x)), result)
    _reshape_in_place(base, base._memory, Window.of(result))
    return base


def _reshape_in_place(tensor: DeviceTensor, memory: Memory, window: Window) -> None:
    torch.Tensor.data.__set__(tensor, wrapped(memory, window))
    tensor._memory = memory


def _compute(operator: Any, args: Any, kwargs: Any, device: str, scope: Scope | None) -> Any:
    name, _, overload = calls.name_of(operator).partition(".")
    pure, target = operator, None
    if operator._schema.is_mutable:
        pure = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
        target = args[0] if args and name.endswith("_") else None
        if not (pure and isinstance(target, DeviceTensor) and Window.of(target).is_nested):
            return NotImplemented
    if calls.name_of(pure) in CPU_ONLY and not is_cpu(device):
        return NotImplemented
    if calls.name_of(pure) in ATEN:
        return _by_kernel(operator, pure, calls.in_order(operator, args, kwargs), target, device)
    if pure not in decompositions() or torch.Tag.nondeterministic_seeded in pure.tags:
        return NotImplemented
    with Wrapping([scope or Scope(device)]):
        result = decompositions()[pure](*args, **kwargs)
    if target is None or result is NotImplemented:
        return result
    fits = result.shape == target.shape and torch.can_cast(result.dtype, target.dtype)
    return dispatch(aten.copy_.default, (target, result), {}, scope) if fits else NotImplemented


def _by_kernel(operator: Any, pure: Any, given: Sequence[Any], target: Any, device: str) -> Any:
    operands: list[Tensor] = []
    takes_numbers = calls.name_of(pure).partition(".")[0] in _TAKE_NUMBERS

    def freeze(value: Any, is_number: bool = False) -> Any:
        if isinstance(value, DeviceTensor):
            elements, order = value._memory.in_its_order(Window.of(value))
            operands.append(values.moved(elements, device))
        elif isinstance(value, torch.Tensor):
            operands.append(Tensor(foreign.to_numpy(value), device))
            order = tuple(range(value.ndim))
        elif is_number:
            dtype = np.dtype(np.float64 if isinstance(value, float) else np.int64)
            operands.append(values.number(Tensor, value, dtype, device))
            return Slot(), type(value)(2)
        elif isinstance(value, list | tuple):
            return tuple(zip(*map(freeze, value), strict=True)) or ((), ())
        else:
            return (Literal(repr(value), value),) * 2
        return Slot(order), Like(Window.of(value)._replace(offset=0), value.dtype)

    # PyTorch checks that a number fits a narrow type.
    types = [x.dtype if torch.is_tensor(x) else x for x in given]
    is_wide = all(x.itemsize >= 4 for x in types if isinstance(x, torch.dtype))
    pairs = [
        freeze(x, takes_numbers and is_wide and _is_plain_number(x, parameter))
        for x, parameter in zip(given, operator._schema.arguments, strict=True)
    ]
    arguments, examples = zip(*pairs, strict=True)
    if (found := prepared(operator, pure, arguments, examples, torch.get_default_dtype())) is None:
        return NotImplemented
    primitive, windows, is_single = found
    try:
        kernel = kernels.kernel(threads.limited(primitive), device, *(x._kind for x in operands))
    except UnsupportedError:
        return NotImplemented
    results = [values.made(Tensor, *each) for each in kernel.run([x._data for x in operands])]
    if target is not None:
        target._memory.write(Window.of(target), results[0])
        return target
    made = [wrapped(Memory(x.reshape(x.size)), w) for x, w in zip(results, windows, strict=True)]
    return made[0] if is_single else tuple(made)


def _is_plain_number(value: Any, parameter: Any) -> bool:
    is_number = str(parameter.type) in ("number", "Optional[number]", "Tensor")
    return is_number and type(value) in (int, float) and value != 1 and abs(value) < 1 << 31


def _in_pytorch(operator: Any, args: Any, kwargs: Mapping[str, Any], device: str) -> Any:
    """Run an operator in PyTorch, on copies that share memory as the originals do.

    Whatever the operator changes is copied back.
    """
    copies: dict[Memory, Any] = {}
    originals: list[tuple[DeviceTensor, Any]] = []

    def plain(tensor: DeviceTensor) -> Any:
        if tensor._memory not in copies:
            copies[tensor._memory] = torch.tensor(values.on_host(tensor._memory.flat))
        originals.append((tensor, copies[tensor._memory].as_strided(*Window.of(tensor))))
        return originals[-1][1]

    def elements(tensor: Any) -> np.ndarray:
        return tensor.new_empty(0).set_(tensor.untyped_storage()).numpy()

    def ours(tensor: Any) -> Any:
        known = (x for x, twin in originals if twin is tensor)
        if (original := next(known, None)) is not None:
            return original
        if not can_hold(tensor) or any(tensor is x for x in tree_leaves((args, kwargs))):
            return tensor
        return wrapped(memory_of(tensor), Window.of(tensor))

    def memory_of(tensor: Any) -> Memory:
        for memory, twin in copies.items():
            if twin.untyped_storage() is tensor.untyped_storage() and twin.dtype == tensor.dtype:
                return memory
        return Memory(Tensor(elements(tensor), device))

    with _disable_current_modes():
        result = operator(
            *tree_map_only(DeviceTensor, plain, args), **tree_map_only(DeviceTensor, plain, kwargs)
        )
        # A schema doesn't own up to every write: batch norm's hides those to its statistics.
        for memory, twin in copies.items():
            if (now := elements(twin)).tobytes() != values.on_host(memory.flat).tobytes():
                memory.flat = Tensor(now, memory.flat.device)
        for tensor, twin in originals if operator._schema.is_mutable else ():
            memory = memory_of(twin)
            if memory is not tensor._memory or Window.of(twin) != Window.of(tensor):
                _reshape_in_place(tensor, memory, Window.of(twin))
        return tree_map_only(torch.Tensor, ours, result)
