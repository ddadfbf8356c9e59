"""This module checks a call's inputs and finds its outputs' memory, before anything is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvmsched.errors import DeviceError, InputError, reason
from tvmsched.runtime import devices
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.devices.arrays import Array, Tensor
from tvmsched.runtime.plan import Result, is_cpu, signature
from tvmsched.runtime.plan.signature import Input


def bind(inputs: Sequence[Input], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return a call's arguments in the model's order, as tensors that kernels can read."""
    return list(map(as_input, inputs, signature.in_order(inputs, args, kwargs)))


def split(inputs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Return the inputs of `run` as arguments by position and by name."""
    if not isinstance(inputs, list | tuple | Mapping):
        raise InputError("run takes a list of the inputs, such as [x], or a mapping by their names")
    return ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})


def as_input(spec: Input, value: Any) -> Tensor:
    array = value if type(value) is np.ndarray else _converted(spec, value)
    if array.dtype != spec.dtype and arrays.dtype_of(array) != spec.dtype:
        raise InputError(
            f"input {spec.name!r} is {arrays.dtype_of(array)}, but the model takes {spec.dtype}: "
            f"convert it with .astype({spec.dtype!r})"
        )
    if isinstance(array, Array) or _is_plain(array):
        return array
    return np.array(array, spec.dtype, order="C")


def _is_plain(array: np.ndarray) -> bool:
    """Any address will do, as for weights in a mapped file: no load here needs alignment."""
    return array.flags.c_contiguous and array.dtype.isnative


def _converted(spec: Input, value: Any) -> Tensor:
    if isinstance(value, Mapping):
        raise InputError(f"input {spec.name!r} is a dict: pass inputs by name, as model(**inputs)")
    try:
        if isinstance(array := arrays.shared(value), Array):
            return array
        array = np.asarray(array)
        # Python's numbers have no width of their own.
        if type(value) in (list, tuple, int, float) and array.dtype.kind in "if":
            is_exact = array.dtype.kind == "i" and np.dtype(spec.dtype).kind in "iu"
            if is_exact or np.dtype(spec.dtype).kind == "f":
                array = np.asarray(value, spec.dtype)
    except (InputError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"input {spec.name!r} is not a {spec} array: {reason(error)}") from None
    return array


def on_host(result: Result, is_whole: bool = True) -> np.ndarray:
    try:
        return np.empty(result.shape, result.dtype)
    except (MemoryError, ValueError) as error:
        raise DeviceError(f"cpu:0 has no room for the outputs: {error}") from None


class Destinations:
    """These are the `device=`, `outputs=` and `out=` of one call of `run`."""

    def __init__(
        self,
        names: Sequence[str],
        given: Sequence[Any],
        device: Any = None,
        outputs: Any = None,
        out: Any = None,
    ) -> None:
        """The model's outputs have these `names`, and the call's inputs were `given`."""
        if not (isinstance(outputs, list | tuple | None) and isinstance(out, Mapping | None)):
            raise InputError('outputs= is a list of names, and out= a mapping such as {"y": array}')
        self._wanted, self._out = names if outputs is None else outputs, out or {}
        for name in (x for x in (*self._wanted, *self._out) if x not in names):
            raise signature.unknown_name(name, names, "output")
        for name in (x for x in self._out if x not in self._wanted):
            raise InputError(f"out= has {name!r}, but outputs= leaves it out")
        self._device = None if device is None else devices.device(device)
        self._stream = self._device and self._device._stream()
        self._targets: dict[str, Tensor] = {}
        others = [("an input", arrays.shared(x)) for x in given] if out else []
        for name, value in self._out.items():
            target = self._targets[name] = self._writable(name, value)
            for what, other in others:
                if isinstance(other, np.ndarray | Array) and arrays.overlap(target, other):
                    raise InputError(f"out[{name!r}] overlaps {what}: give it memory of its own")
            others.append((f"out[{name!r}]", target))

    def _writable(self, name: str, value: Any) -> Tensor:
        target = arrays.shared(value, for_writing=True)
        if not (
            isinstance(target, Array) or (isinstance(target, np.ndarray) and target.flags.writeable)
        ):
            raise InputError(f"out[{name!r}] must be an array that can be written")
        on = value.device if isinstance(value, Array) else devices.device(arrays.device_of(target))
        is_anywhere = not isinstance(value, Array) and is_cpu(str(on)) and is_cpu(str(self._device))
        if self._device not in (None, on) and not is_anywhere:
            raise InputError(
                f"out[{name!r}] is on {on}, but device= is {self._device}: make them agree"
            )
        return target

    def _check(self, name: str, shape: Sequence[int], dtype: str) -> None:
        target = self._targets[name]
        if (target.shape, arrays.dtype_of(target)) != (tuple(shape), dtype):
            given = f"{arrays.dtype_of(target)}{list(target.shape)}"
            raise InputError(f"the output {name!r} is {dtype}{list(shape)}, but out= has {given}")

    def allocate(self, result: Result, is_whole: bool) -> Tensor | None:
        """Return where a result goes. If its plan is not the whole model, `out` is filled last."""
        if result.name not in self._wanted:
            return None
        if (target := self._targets.get(result.name)) is not None:
            self._check(result.name, result.shape, result.dtype)
            if isinstance(target, Array):
                return (
                    target
                    if is_whole and arrays.is_aligned(target)
                    else arrays.allocate(result.shape, result.dtype, target.device)
                )
            return target if is_whole and _is_plain(target) else on_host(result)
        if self._device is None:
            return on_host(result)
        return arrays.unwrapped(arrays.allocate(result.shape, result.dtype, self._device))

    def deliver(self, results: Mapping[str, Any]) -> list[Any]:
        """Return the outputs as the caller asked for them."""
        for name, target in self._targets.items():
            if isinstance(target, Array):
                arrays.copy(target, results[name])
            elif target is not results[name]:
                target[...] = results[name]
        return [self._out[x] if x in self._out else self._wrapped(results[x]) for x in self._wanted]

    def _wrapped(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Array) or not (self._device and self._stream):
            return tensor
        return Array(tensor.shape, tensor.dtype.name, self._device, self._stream, tensor)
