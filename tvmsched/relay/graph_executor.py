"""This module holds `build`, and the GraphModule that runs what `build` compiles."""

from __future__ import annotations

import contextlib
import contextvars
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tvmsched import api
from tvmsched.codegen import gpu, operators
from tvmsched.errors import DeviceError, InputError, ModelError
from tvmsched.frontends.relay import analysis, export, expr
from tvmsched.frontends.relay.expr import Expr, Function
from tvmsched.model import Model, arguments
from tvmsched.runtime import devices
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.devices.base import Device
from tvmsched.runtime.devices.machine import Threads
from tvmsched.runtime.formats.saved import Request, Source
from tvmsched.runtime.plan import HOST, signature

__all__ = ["GraphModule", "create"]

_fallback_device: contextvars.ContextVar[Any] = contextvars.ContextVar("device", default=None)


@contextlib.contextmanager
def build_config(opt_level: int = 2, fallback_device: Any = None) -> Iterator[None]:
    """Give `build` its `fallback_device` in a `with` block. Every `opt_level` optimises fully."""
    token = _fallback_device.set(fallback_device)
    try:
        yield
    finally:
        _fallback_device.reset(token)


def device_for(target: Any) -> Device:
    return gpu.device_of(operators.target_of(target))


def as_function(value: object) -> Function:
    body = expr.checked(value, "build")
    return body if isinstance(body, Function) else Function(analysis.free_vars(body), body)


def build(
    func: Expr,
    target: Any = "llvm",
    target_host: Any = None,
    params: Mapping[str, Any] | None = None,
    *,
    fallback_device: Any = None,
    fallback: Any = "cpu",
    threads: Threads = None,
) -> GraphModule:
    """Compile a function, annotated or not, for this machine. `params` become constants.

    `target` is one target, or maps each device to its own. Operators with no annotation go to
    `fallback_device`: by default the CPU if the targets have it, or else the first of them.
    """
    function = as_function(func)
    bound = export.bound_params(function, params or {})
    module = compiled(export.to_source(function, bound), target, fallback_device, fallback, threads)
    module._params = {var.name_hint: value for var, value in bound.items()}
    return module


def compiled(
    source: Source,
    target: Any,
    fallback_device: Any,
    fallback: Any = "cpu",
    threads: Threads = None,
) -> GraphModule:
    """Compile a source, whose pins are annotations, with the arguments of `build`."""
    if isinstance(target, Mapping) and "kind" not in target:
        chosen = {devices.device(name): device_for(each) for name, each in target.items()}
    else:
        chosen = dict.fromkeys([only := device_for(target)], only)
    if not chosen:
        raise DeviceError('the targets are empty: give one, such as {"cpu": "llvm"}')

    def resolve(name: Any) -> str:
        """Return the device that takes the work annotated for the device `name`.

        A target stands for every device of its kind, and may be of another kind.
        """
        device = devices.device(name)
        if device in chosen.values() and device not in chosen:
            return str(device)
        found = chosen.get(device) or chosen.get(devices.device(device.kind)) or device
        if device.kind != "cpu" and device.kind not in {each.kind for each in chosen}:
            example = f"{{'cpu': 'llvm', '{device.kind}': '{device.kind}'}}"
            raise DeviceError(f"{device} is used, but has no target: give target={example}")
        return str(device if str(found) == f"{device.kind}:0" else found)

    default = _fallback_device.get() if fallback_device is None else fallback_device
    if default is None:
        default = HOST if devices.device(HOST) in chosen else next(iter(chosen))
    pins = tuple((name, resolve(device)) for name, device in source.request.pins)
    rest = [("*", resolve(default))] * bool(source.nodes)
    source = replace(source, request=Request(pins=(*rest, *pins)))
    return GraphModule(api.prepare(source, (), None, threads, fallback=fallback))


class GraphModule:
    """A GraphModule holds a model's inputs and latest outputs. `model` is the `ts.Model` inside.

    `build` returns one. A GraphModule also unpacks as `graph, lib, params`, and `lib["default"]()`
    makes another over the same model, so that programs for either old interface work.
    """

    def __init__(self, module: GraphModule | Model) -> None:
        if not isinstance(module, GraphModule | Model):
            raise ModelError(f"expected what relay.build returns, not {type(module).__name__}")
        self.model: Model = module.model if isinstance(module, GraphModule) else module
        self._params: dict[str, np.ndarray] = getattr(module, "_params", {})
        self._inputs: dict[str, np.ndarray] = {}
        self._outputs: list[np.ndarray] | None = None

    def __iter__(self) -> Iterator[Any]:
        steps = [{"nodes": x.nodes, "device": str(x.device)} for x in self.model.placement]
        return iter((json.dumps({"steps": steps}), self, {}))

    def __getitem__(self, name: str) -> Callable[..., GraphModule]:
        if name != "default":
            raise InputError(f"the library has no module {name!r}, but 'default'")
        return lambda *devices: GraphModule(self)

    def _spec(self, key: str | int) -> signature.Input:
        specs = self.model.inputs
        for position, spec in enumerate(specs):
            if key in (spec.name, position):
                return spec
        raise signature.unknown_name(key, [spec.name for spec in specs])

    def set_input(self, key: str | int | None = None, value: Any = None, **inputs: Any) -> None:
        """Copy inputs in, by name or by position."""
        given: dict[Any, Any] = inputs | ({} if key is None else {key: value})
        for name, array in given.items():
            if name in self._params:
                if not np.array_equal(arrays.to_numpy(array), self._params[name], equal_nan=True):
                    raise InputError(f"{name!r} is a constant, since it was in params: build again")
                continue
            spec = self._spec(name)
            checked = arrays.to_numpy(arguments.as_input(spec, array))
            signature.check_shapes([spec], [checked.shape])
            if spec.name in self._inputs and self._inputs[spec.name].shape == checked.shape:
                self._inputs[spec.name][...] = checked  # new memory is slow to touch
            else:
                self._inputs[spec.name] = checked.copy()

    def get_input(self, key: str | int) -> arrays.Array:
        if (name := self._spec(key).name) not in self._inputs:
            raise InputError(f"input {name!r} has not been set")
        return arrays.array(self._inputs[name])

    def run(self, **inputs: Any) -> None:
        self._outputs = None
        self.set_input(**inputs)
        self._outputs = self.model(**self._inputs)

    def get_output(self, index: int, out: arrays.Array | None = None) -> arrays.Array:
        """Return a copy of an output on the CPU, or in `out`. Nested tuples are flattened."""
        if self._outputs is None:
            raise InputError("there are no outputs yet: call run() first")
        if index not in range(len(self._outputs)):
            raise InputError(f"there is no output {index!r}: the model has {len(self._outputs)}")
        if out is None:
            return arrays.array(self._outputs[index])
        if not isinstance(out, arrays.Array):
            raise InputError(f"out must come from ts.empty, not be a {type(out).__name__}")
        return out.copyfrom(self._outputs[index])

    def get_num_inputs(self) -> int:
        return len(self.model.inputs)

    def get_num_outputs(self) -> int:
        return len(self.model.output_names)


def create(graph: str, lib: GraphModule, ctx: Any = None) -> GraphModule:
    """Make a GraphModule from the parts that `build` unpacks to. `build` settled the devices."""
    return GraphModule(lib)
