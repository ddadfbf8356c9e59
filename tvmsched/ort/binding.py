"""An IOBinding ties a session's inputs and outputs to memory on any device."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tvmsched.model import Model
from tvmsched.ort import values
from tvmsched.ort.errors import InvalidArgument
from tvmsched.ort.values import OrtValue
from tvmsched.runtime.devices import arrays, cuda
from tvmsched.runtime.devices.arrays import Array, Tensor
from tvmsched.runtime.devices.base import Device
from tvmsched.runtime.plan import signature


class IOBinding:
    """Get a binding from `session.io_binding()`. Each run reads its inputs' memory anew."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._devices: dict[str, Device] = {}
        """The outputs that were given no memory are to lie on these devices."""

    def _check(self, name: str, known: Collection[str], what: str) -> None:
        if name not in known:
            raise InvalidArgument(str(signature.unknown_name(name, list(known), what)))

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._check(name, self._session._input_names, "input")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue._value)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = values.device_of(device_type, device_id)
        self.bind_ortvalue_input(name, values.at_address(device, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._check(name, self._session._output_names, "output")
        self._outputs[name] = ortvalue
        self._devices.pop(name, None)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Have an output written at an address, or else allocated on a device."""
        device = values.device_of(device_type, device_id)
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, OrtValue(None))
            self._devices[name] = device
        elif element_type is None or shape is None:
            raise InvalidArgument("an output at buffer_ptr needs its element_type and its shape")
        else:
            value = values.at_address(device, element_type, shape, buffer_ptr)
            self.bind_ortvalue_output(name, value)

    def get_outputs(self) -> list[OrtValue]:
        """Return the outputs in the order that they were bound."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [x.numpy().copy() if x.is_tensor() else x._value for x in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._devices.clear()

    def synchronize_inputs(self) -> None:
        """Wait for whatever any library has started on the CUDA devices that have bound memory."""
        bound = (*self._inputs.values(), *(x._value for x in self._outputs.values()))
        for stream in {x._stream for x in bound if isinstance(x, Array)}:
            if isinstance(stream, cuda.CudaStream):
                stream.finish_all()

    def synchronize_outputs(self) -> None:
        """Do nothing, since a run returns when its outputs are ready."""

    def _run(self, model: Model, feed: dict[str, Any]) -> None:
        if not self._outputs:
            raise InvalidArgument("no output is bound: call bind_output first")
        self.synchronize_inputs()
        feed = {name: _aligned(x) for name, x in feed.items()}
        read = [x for x in feed.values() if isinstance(x, np.ndarray | Array)]
        given = {name: x._tensor for name, x in self._outputs.items() if name not in self._devices}
        # A cache's output may be bound over its input. That one is computed apart, and copied.
        out = {k: x for k, x in given.items() if not any(arrays.overlap(x, y) for y in read)}
        homes = {*map(str, self._devices.values()), *map(arrays.device_of, given.values())}
        device = homes.pop() if len(homes) == 1 else None
        results = model.run(feed, device=device, outputs=list(self._outputs), out=out)
        for name, result in zip(list(self._outputs), results, strict=True):
            if name not in out:
                self._deliver(name, OrtValue(result))

    def _deliver(self, name: str, result: OrtValue) -> None:
        """Fill an output's memory. Ours is kept while it fits, since a client may hold on to it."""
        bound, device = self._outputs[name], self._devices.get(name)
        is_numeric = result.is_tensor() and arrays.dtype_of(result._tensor) != "object"
        if is_numeric and bound.is_tensor() and bound.shape() == result.shape():
            bound.update_inplace(result)
        elif device is None:
            raise InvalidArgument(
                f"the output {name!r} has shape {result.shape()}, but is bound to {bound.shape()}"
            )
        elif is_numeric and arrays.device_of(result._tensor) != str(device):
            self._outputs[name] = OrtValue(arrays.array(result._tensor, device))
        else:
            self._outputs[name] = result


def _aligned(value: Tensor) -> Tensor:
    is_usable = not isinstance(value, Array) or arrays.is_aligned(value)
    return value if is_usable else arrays.array(value, arrays.device_of(value))
