"""A front door takes NumPy's, PyTorch's or our arrays, and gives results of the same kind."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmsched.errors import DeviceError, InputError, reason
from tvmsched.model import Model
from tvmsched.model.untraced import untraced
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.plan import HOST, Result


def pytorch() -> Any:
    """Return PyTorch if it is in use: whoever has one of its tensors has imported it."""
    return sys.modules.get("torch")


def is_torch(value: Any) -> bool:
    return pytorch() is not None and isinstance(value, pytorch().Tensor)


def shared(value: Any) -> Any:
    """Return what a model can take for a value, which stays on its device."""
    if not is_torch(value) or hasattr(value, "_elements"):
        return arrays.shared(value)
    try:
        if value.is_cuda:
            return arrays.shared(value.detach().resolve_neg().contiguous())
        is_plain = value.is_cpu and not (value.is_neg() or value.is_conj())
        return _lent(value if is_plain else value.detach().cpu().resolve_conj().resolve_neg())
    except (BufferError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot read a tensor of {value.dtype}: {reason(error)}") from None


def _lent(tensor: Any) -> np.ndarray:
    """Return a tensor's memory as an array. Its own `numpy()` forbids resizing it ever after."""
    torch = pytorch()
    with torch._C._DisableTorchDispatch():
        return torch._C._from_dlpack(torch._C._to_dlpack(tensor)).numpy()


@untraced
def _run_for_pytorch(model: Model, given: Sequence[Any]) -> list[Any]:
    """Run a model into tensors that PyTorch allocates, since only those can be resized."""
    torch, made = pytorch(), dict[int, tuple[np.ndarray, Any]]()

    def allocate(result: Result, is_whole: bool) -> np.ndarray:
        try:
            with torch._C._DisableTorchDispatch():
                tensor = torch.empty(result.shape, dtype=getattr(torch, result.dtype), device="cpu")
        except RuntimeError as error:
            raise DeviceError(f"cpu:0 has no room for the outputs: {reason(error)}") from None
        array = _lent(tensor)
        made[id(array)] = array, tensor
        return array

    inputs = model._bind(given, {})
    results = model._run(model._prepare(inputs), inputs, allocate)
    return [made.pop(id(x))[1] if id(x) in made else torch.tensor(x, device="cpu") for x in results]


def to_numpy(value: Any) -> Any:
    """Return an array on the host. Python's numbers are left to take the type that is declared."""
    return found.numpy() if isinstance(found := shared(value), arrays.Array) else found


def leader(values: Sequence[Any]) -> Any:
    """Return the argument whose kind and device the results take."""
    return next((x for x in values if is_torch(x) or isinstance(x, arrays.Array)), None)


def device_of(value: Any) -> str:
    return (
        str(value.device)
        if isinstance(value, arrays.Array) or (is_torch(value) and value.is_cuda)
        else HOST
    )


def run(model: Model, inputs: Sequence[Any], example: Any) -> list[Any]:
    """Run a model, and return arrays of the kind of `example` and on its device."""
    given, device = list(map(shared, inputs)), device_of(example)
    if not is_torch(example):
        return model(*given) if example is None else model.run(given, device=device)
    if example.is_cuda:
        return list(map(pytorch().from_dlpack, model.run(given, device=device)))
    return [result.to(example.device) for result in _run_for_pytorch(model, given)]


def run_into(model: Model, inputs: Sequence[Any], outputs: Any) -> list[Any]:
    """Run a model and then fill the caller's arrays, which may be its inputs too, or else none."""
    targets, names = (
        list(outputs) if isinstance(outputs, list | tuple) else [outputs],
        model.output_names,
    )
    if len(targets) != len(names):
        raise InputError(f"outputs= needs an array for each of: {', '.join(names)}")
    results = model.run(list(map(shared, inputs)), device=device_of(targets[0]))
    for target, result, name in zip(targets, results, names, strict=True):
        is_array = is_torch(target) or isinstance(target, arrays.Array)
        if not (is_array or (isinstance(target, np.ndarray) and target.flags.writeable)):
            raise InputError(f"the output {name} must be an array that can be written")
        dtype, shape = str(target.dtype).removeprefix("torch."), tuple(target.shape)
        if (dtype, shape) != (result.dtype, result.shape):
            due = f"{result.dtype}{list(result.shape)}"
            raise InputError(f"the output {name} is {due}, but {dtype}{list(shape)} was given")
    for target, result in zip(targets, results, strict=True):
        if is_torch(target):
            is_lent = result.device.kind == "cuda" and target.is_cuda
            target.detach().copy_(pytorch().from_dlpack(result if is_lent else to_numpy(result)))
        elif isinstance(target, arrays.Array):
            target.copyfrom(result)
        else:
            target[...] = to_numpy(result)
    return targets
