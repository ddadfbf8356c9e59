"""Runs an ATen operator on DeviceTensors: as a view, as a kernel, spelled out, or in PyTorch."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tvmsched.eager import Tensor, kernels, values
from tvmsched.errors import UnsupportedError
from tvmsched.frontends.ops import table
from tvmsched.frontends.ops.table import OPERATORS, Writer
from tvmsched.frontends.pytorch import calls
from tvmsched.frontends.pytorch.table import ATEN
from tvmsched.model.untraced import untraced
from tvmsched.pytorch.device_tensor import DeviceTensor, can_hold, wrapped
from tvmsched.pytorch.memory import Memory, Window

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
FALLBACKS = Counter[str]()
"""How often each operator has been left to PyTorch."""
# Their numbers are inputs, so that a new one, such as a learning rate, needs no new code.
_TAKE_NUMBERS = "add sub mul div eq ne lt le gt ge clamp fill full full_like scalar_tensor".split()
_REDUCTIONS = "amax amin any argmax argmin max mean min prod sum".split()


@dataclass
class Scope:
    """An EagerMode's device, and its own count."""

    device: str
    fallbacks: Counter[str] = field(default_factory=Counter)


@untraced
def dispatch(operator: Any, args: Any, kwargs: Mapping[str, Any], scope: Scope | None) -> Any:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    ours = [x for x in tensors if isinstance(x, DeviceTensor)]
    if not (ours or scope):
        return operator(*args, **kwargs)
    device = scope.device if scope else ours[0]._place
    if _is_composite(operator):  # autograd spells these out, unless it is off
        with _within(scope or Scope(device)):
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
    if calls.name_of(pure) in ATEN:
        return _by_kernel(operator, pure, calls.in_order(operator, args, kwargs), target, device)
    if pure not in calls.decompositions() or torch.Tag.nondeterministic_seeded in pure.tags:
        return NotImplemented
    with _within(scope or Scope(device)):
        result = calls.decompositions()[pure](*args, **kwargs)
    if target is None or result is NotImplemented:
        return result
    fits = result.shape == target.shape and torch.can_cast(result.dtype, target.dtype)
    return dispatch(aten.copy_.default, (target, result), {}, scope) if fits else NotImplemented


@contextlib.contextmanager
def _within(scope: Scope) -> Iterator[None]:
    from tvmsched.pytorch.mode import Wrapping

    with Wrapping([scope]):
        yield


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor, or a number, that is the kernel's next operand."""

    order: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Literal:
    """Python takes 1, 1.0 and True as equal, and 0.0 and -0.0."""

    text: str
    value: Any = field(compare=False)


def _by_kernel(operator: Any, pure: Any, given: Sequence[Any], target: Any, device: str) -> Any:
    operands: list[Tensor] = []
    takes_numbers = calls.name_of(pure).partition(".")[0] in _TAKE_NUMBERS

    def freeze(value: Any, is_number: bool = False) -> Any:
        if isinstance(value, DeviceTensor):
            elements, order = value._memory.in_its_order(Window.of(value))
            operands.append(values.moved(elements, device))
        elif isinstance(value, torch.Tensor):
            operands.append(Tensor(value.numpy(force=True), device))
            order = tuple(range(value.ndim))
        elif is_number:
            dtype = np.dtype(np.float64 if isinstance(value, float) else np.int64)
            operands.append(values.number(Tensor, value, dtype, device))
            return _Slot(), type(value)(2)
        elif isinstance(value, list | tuple):
            return tuple(zip(*map(freeze, value), strict=True)) or ((), ())
        else:
            return (_Literal(repr(value), value),) * 2
        return _Slot(order), _Like(Window.of(value)._replace(offset=0), value.dtype)

    # PyTorch checks that a number fits a narrow type.
    types = [x.dtype if torch.is_tensor(x) else x for x in given]
    is_wide = all(x.itemsize >= 4 for x in types if isinstance(x, torch.dtype))
    pairs = [
        freeze(x, takes_numbers and is_wide and _is_plain_number(x, parameter))
        for x, parameter in zip(given, operator._schema.arguments, strict=True)
    ]
    arguments, examples = zip(*pairs, strict=True)
    if (found := _prepared(operator, pure, arguments, examples, torch.get_default_dtype())) is None:
        return NotImplemented
    primitive, windows, is_single = found
    try:
        kernel = kernels.kernel(primitive, device, *(x._kind for x in operands))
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


@dataclass(frozen=True)
class _Like:
    window: Window
    dtype: Any


@functools.lru_cache(kernels.MOST_KERNELS)
def _prepared(operator: Any, pure: Any, arguments: Any, examples: Any, _: Any) -> Any:
    """The primitive, each result's window, and whether there is only one.

    PyTorch says what the results are like. If it objects, it will say why when it runs the call.
    """

    def thaw(value: Any) -> Any:
        if isinstance(value, _Like):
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
    """PyTorch logs a stack trace for each call that its fake tensors refuse."""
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
        if isinstance(value, _Slot):
            return OPERATORS["transpose"](g, next(remaining), value.order)
        return list(map(thaw, value)) if isinstance(value, tuple) else value.value

    results = calls.write(g, operator, dtype, thaw(arguments), due)
    return list(map(OPERATORS["transpose"], itertools.repeat(g), results, orders))


def _in_pytorch(operator: Any, args: Any, kwargs: Mapping[str, Any], device: str) -> Any:
    """On copies that share memory as the originals do. What it changes is copied back."""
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
        known = (x for x, copy in originals if copy is tensor)
        if (original := next(known, None)) is not None:
            return original
        if not can_hold(tensor) or any(tensor is x for x in tree_leaves((args, kwargs))):
            return tensor
        return wrapped(memory_of(tensor), Window.of(tensor))

    def memory_of(tensor: Any) -> Memory:
        for memory, copy in copies.items():
            if copy.untyped_storage() is tensor.untyped_storage() and copy.dtype == tensor.dtype:
                return memory
        return Memory(Tensor(elements(tensor), device))

    with _disable_current_modes():
        result = operator(
            *tree_map_only(DeviceTensor, plain, args), **tree_map_only(DeviceTensor, plain, kwargs)
        )
        # A schema doesn't own up to every write: batch norm's hides those to its statistics.
        for memory, copy in copies.items():
            if (now := elements(copy)).tobytes() != values.on_host(memory.flat).tobytes():
                memory.flat = Tensor(now, memory.flat.device)
        for tensor, copy in originals if operator._schema.is_mutable else ():
            memory = memory_of(copy)
            if memory is not tensor._memory or Window.of(copy) != Window.of(tensor):
                _reshape_in_place(tensor, memory, Window.of(copy))
        return tree_map_only(torch.Tensor, ours, result)
