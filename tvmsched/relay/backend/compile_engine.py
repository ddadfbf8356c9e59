"""This module compiles whole functions for one target, once for each structure."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tvmsched import api
from tvmsched.compiler import driver
from tvmsched.errors import InputError
from tvmsched.frontends.relay import analysis
from tvmsched.frontends.relay.expr import Expr, Function
from tvmsched.model import foreign
from tvmsched.partition.placer import Constraints, Placer
from tvmsched.relay.graph_executor import as_function, device_for
from tvmsched.runtime.devices.base import Device
from tvmsched.runtime.formats.saved import Request
from tvmsched.runtime.plan import signature

__all__ = ["get"]


class CachedFunc:
    """This holds a function's code for one device, which need not be present."""

    def __init__(self, function: Function, device: Device) -> None:
        self.func, self.target = function, device
        request = Request((str(device),), fallback=None)
        self._source = replace(driver.read(function), request=request)
        call = signature.CallSignature(next(signature.likely_shapes(self._source.inputs)))
        placer = Placer(Constraints(request, self._source.nodes))
        self._plan = driver.compiler(self._source)(
            call, placer, lambda plan: call.served_by(plan) is not None
        )

    def same_as(self, other: object) -> bool:
        return self is other

    def get_source(self) -> str:
        """Return the source of the function's CUDA or OpenCL kernels."""
        return "\n".join(kernel.source for kernel in self._plan.kernels.values())


class _Jitted:
    """This function takes the inputs, and then an array to fill for each output."""

    def __init__(self, lowered: CachedFunc) -> None:
        self._model = api.prepare(lowered._source, [lowered._plan], None, None)

    def same_as(self, other: object) -> bool:
        return self is other

    def __call__(self, *args: Any) -> None:
        count, wanted = len(self._model.inputs), len(self._model.output_names)
        if len(args) != count + wanted:
            raise InputError(
                f"it takes {count} inputs and {wanted} outputs, not {len(args)} arrays"
            )
        foreign.run_into(self._model, args[:count], args[count:])


class CompileEngine:
    """Functions that are `alpha_equal` get one object for a target, whatever their devices."""

    def __init__(self) -> None:
        self._lowered: dict[tuple[bytes, Device], CachedFunc] = {}
        self._jitted: dict[CachedFunc, _Jitted] = {}
        self._lock = threading.RLock()

    def lower(self, source_func: Expr, target: Any = "llvm") -> CachedFunc:
        function, device = as_function(source_func), device_for(target)
        key = analysis.digest(function), device
        with self._lock:
            if key not in self._lowered:
                self._lowered[key] = CachedFunc(function, device)
            return self._lowered[key]

    def jit(self, source_func: Expr, target: Any = "llvm") -> Callable[..., None]:
        with self._lock:
            lowered = self.lower(source_func, target)
            if lowered not in self._jitted:
                self._jitted[lowered] = _Jitted(lowered)
            return self._jitted[lowered]

    def dump(self) -> str:
        """Return a listing of each function that the engine holds, with its target."""
        entries = [f"target={x.target}\n{x.func}" for x in list(self._lowered.values())]
        return "\n".join([f"{len(entries)} functions in the compile engine", *entries])

    def clear(self) -> None:
        with self._lock:
            self._lowered.clear()
            self._jitted.clear()


_engine = CompileEngine()


def get() -> CompileEngine:
    """Return the process's engine."""
    return _engine
