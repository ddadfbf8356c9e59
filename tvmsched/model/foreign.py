"""Takes NumPy, PyTorch and device arrays, and gives results of the same kind."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmsched.errors import InputError, reason
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.plan import HOST


def pytorch() -> Any:
    """Whoever has one of its tensors has imported it."""
    return sys.modules.get("torch")


def is_torch(value: Any) -> bool:
    return pytorch() is not None and isinstance(value, pytorch().Tensor)


def to_numpy(value: Any) -> Any:
    """Python's numbers are left as they are, to take the type that is declared."""
    if not is_torch(value):
        return value.numpy() if isinstance(value, arrays.Array) else value
    try:
        return value.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"cannot read a tensor of {value.dtype}: {reason(error)}") from None


def leader(values: Sequence[Any]) -> Any:
    """The argument whose kind and device the results take."""
    return next((x for x in values if is_torch(x) or isinstance(x, arrays.Array)), None)


def device_of(value: Any) -> str:
    is_here = value is None or (is_torch(value) and not value.is_cuda)
    return HOST if is_here else str(value.device)


def like(result: np.ndarray, example: Any) -> Any:
    if is_torch(example):
        return pytorch().from_numpy(result).to(example.device)
    return result if example is None else arrays.array(result, example.device)


def fill(given: Any, results: Sequence[np.ndarray], names: Sequence[str]) -> list[Any]:
    """Write the results into the caller's arrays, or else into none."""
    targets = list(given) if isinstance(given, list | tuple) else [given]
    if len(targets) != len(results):
        raise InputError(f"outputs= needs an array for each of: {', '.join(names)}")
    for target, result, name in zip(targets, results, names, strict=True):
        is_array = is_torch(target) or isinstance(target, arrays.Array)
        if not (is_array or (isinstance(target, np.ndarray) and target.flags.writeable)):
            raise InputError(f"the output {name} must be an array that can be written")
        dtype, shape = str(target.dtype).removeprefix("torch."), tuple(target.shape)
        if (dtype, shape) != (result.dtype.name, result.shape):
            due = f"{result.dtype}{list(result.shape)}"
            raise InputError(f"the output {name} is {due}, but {dtype}{list(shape)} was given")
    for target, result in zip(targets, results, strict=True):
        if is_torch(target):
            target.detach().copy_(pytorch().from_numpy(result))
        elif isinstance(target, arrays.Array):
            target.copyfrom(result)
        else:
            target[...] = result
    return targets
