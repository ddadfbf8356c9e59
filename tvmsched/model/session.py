"""A session keeps a model's state between calls, on the devices that compute it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmsched.errors import DeviceError, InputError
from tvmsched.model import arguments
from tvmsched.model.specialiser import Allocate
from tvmsched.model.untraced import untraced
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.devices.arrays import Array, Tensor
from tvmsched.runtime.execution.executor import Resources
from tvmsched.runtime.execution.holdings import Held, OverBudgetError
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Result, layout, signature

Run = Callable[[Sequence[Tensor], Allocate], Mapping[str, Any]]
"""This runs the model on all its inputs, with state in stored order, and names the results."""

# State that grows starts with this much room, so that its first steps need no copy.
_FIRST_BYTES = 256 << 10


@dataclass
class _Slot:
    """A slot has one state's value, and the memory that the session holds for it.

    A call never writes over the value: it appends to it, or fills the spare memory. So a call that
    fails, for whatever reason, leaves the state as it was.
    """

    value: Tensor
    memory: Held | None = None
    spare: Held | None = None
    device: str = ""


class Session:
    """A session calls a model with `state=`. Get one from `model.session()`."""

    def __init__(
        self, source: Source, resources: Resources, run: Run, initial: Mapping[str, Any]
    ) -> None:
        self._source, self._resources, self._run = source, resources, run
        self._states = {state.input: state for state in source.state}
        self._specs = {spec.name: spec for spec in source.inputs if spec.name in self._states}
        self._inputs = [spec for spec in source.inputs if spec.name not in self._states]
        replacing = {state.output for state in source.state}
        self._outputs = [name for name in source.outputs if name not in replacing]
        for name in (name for name in initial if name not in self._specs):
            raise signature.unknown_name(name, list(self._specs), "state")
        given = {
            name: arrays.to_numpy(arguments.as_input(self._specs[name], x))
            for name, x in initial.items()
        }
        signature.check_shapes(
            [self._specs[name] for name in given], [x.shape for x in given.values()]
        )
        self._shapes = {name: x.shape for name, x in given.items()}
        self._initial = {
            name: x.transpose(self._states[name].order(x.ndim)).copy() for name, x in given.items()
        }
        for spec in (x for x in self._specs.values() if x.shape is None and x.name not in given):
            raise InputError(
                f"the state {spec.name!r} has no declared shape: give session() its first value"
            )
        self._slots: dict[str, _Slot] = {}
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<tvmsched.Session of {', '.join(self._states) or 'no state'}>"

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> list[np.ndarray]:
        """Run one step on inputs given by position or name, and return the other outputs."""
        return self._step(args, kwargs, arguments.Destinations(self._outputs, ()))

    @untraced
    def run(
        self, inputs: Any, *, device: Any = None, outputs: Any = None, out: Any = None
    ) -> list[Any]:
        """Run one step, with arguments and results as `Model.run` has them."""
        args, kwargs = arguments.split(inputs)
        where = arguments.Destinations(
            self._outputs, (*args, *kwargs.values()), device, outputs, out
        )
        return self._step(args, kwargs, where)

    def reset(self) -> None:
        """Go back to the state that the session began with, and let go of its memory."""
        with self._lock:
            self._slots = {}

    @property
    def state(self) -> dict[str, Array]:
        """Return a copy of each state, by its input's name, on the device that holds it."""
        with self._lock:
            found = {}
            for name, slot in (self._slots or self._first({})).items():
                stored = self._read(name, slot)
                order = np.argsort(self._states[name].order(stored.ndim))
                found[name] = arrays.array(stored.transpose(order), slot.device or "cpu")
            return found

    def _read(self, name: str, slot: _Slot) -> np.ndarray:
        try:
            return arrays.to_numpy(slot.value)
        except DeviceError as error:
            raise DeviceError(
                f"the state {name!r} is lost, so reset the session: {error}"
            ) from None

    def _first(self, given: Mapping[str, Tensor]) -> dict[str, _Slot]:
        """Return the first state: as it was given, or else zeros that suit the first inputs."""
        known = self._shapes | {name: x.shape for name, x in given.items()}
        shapes = signature.first_shapes(self._source.inputs, self._source.state, known)

        def zeros(name: str) -> np.ndarray:
            order = self._states[name].order(len(shapes[name]))
            return np.zeros([shapes[name][axis] for axis in order], self._specs[name].dtype)

        return {x: _Slot(self._initial[x] if x in self._initial else zeros(x)) for x in self._specs}

    def _step(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], where: arguments.Destinations
    ) -> list[Any]:
        names = (spec.name for spec in self._inputs)
        given = dict(zip(names, arguments.bind(self._inputs, args, kwargs), strict=True))
        with self._lock:
            slots = self._slots or self._first(given)
            try:
                try:
                    return self._advance(slots, given, where)
                except OverBudgetError:
                    if not any(slot.memory for slot in slots.values()):
                        raise
                # The budget has no room for the old memory beside the new.
                for name, slot in slots.items():
                    slots[name] = _Slot(self._read(name, slot).copy())
                del slot
                return self._advance(slots, given, where)
            except DeviceError:
                for name, slot in slots.items():
                    self._read(name, slot)  # if the state is lost, the error should say so
                raise

    def _advance(
        self, slots: Mapping[str, _Slot], given: Mapping[str, Tensor], where: arguments.Destinations
    ) -> list[Any]:
        updated: dict[str, _Slot] = {}

        def allocate(result: Result, is_whole: bool) -> Tensor | None:
            if not result.replaces:
                return where.allocate(result, is_whole)
            updated.pop(result.replaces, None)  # it is from a try on a device that failed
            updated[result.replaces] = self._next(slots[result.replaces], result)
            return updated[result.replaces].value

        inputs = [
            slots[x.name].value if x.name in slots else given[x.name] for x in self._source.inputs
        ]
        outputs = where.deliver(self._run(inputs, allocate))
        self._slots = updated
        return outputs

    def _next(self, slot: _Slot, result: Result) -> _Slot:
        """Return the slot that a state moves to, which has the same memory if it grows in place."""
        name, device, shape = result.replaces, result.device, tuple(result.shape)
        is_in_place = result.extends and (slot.device, slot.value.shape) == (device, shape)
        if is_in_place and not arrays.place_of(slot.value)[0].is_stale:
            return slot
        spec, state = self._specs[name], self._states[name]
        may_grow = (
            result.extends and spec.shape and not isinstance(spec.shape[state.axis or 0], int)
        )
        if not may_grow and (shape != slot.value.shape or result.dtype != spec.dtype):
            signature.check_result(spec, state, result)
        size = math.prod(shape) * np.dtype(result.dtype).itemsize
        own, other = (slot.memory, None) if result.extends else (slot.spare, slot.memory)
        if slot.device != device or arrays.place_of(slot.value)[0].is_stale:
            own = other = None
        machine, holdings = self._resources.machine, self._resources.holdings[device]
        if own is None or own.handle.size < size:
            room = size
            if state.axis is not None:
                roomy = (
                    max(2 * size, _FIRST_BYTES)
                    if holdings.budget is None
                    else layout.state_capacity(size)
                )
                room = max(size, min(roomy, machine.limits(device).largest_buffer))
            own = self._resources.allocate(device, room, f"the state {name!r}")
        value = Array(
            shape, result.dtype, machine.devices[device], machine.stream(device), own.handle.memory
        )
        return _Slot(arrays.unwrapped(value), own, other, device)
