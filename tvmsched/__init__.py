"""Compile a model with TVM and run it fast, with no tuning.

import tvmsched as ts

model = ts.compile("resnet50.onnx")
(logits,) = model(image)
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tvmsched.errors import (
    DeviceError,
    Error,
    FallbackWarning,
    InputError,
    ModelError,
    ScheduleError,
)

if TYPE_CHECKING:
    from tvmsched import builder, eager, llm, onnx_backend, ort, partition, relay, tc, te, tune
    from tvmsched.api import compile, load
    from tvmsched.frontends.custom import register_op
    from tvmsched.frontends.operators import (
        build,
        build_config,
        decl_buffer,
        lower,
        verify_gpu_code,
    )
    from tvmsched.model import Model
    from tvmsched.model.module import Module, load_module, system_lib
    from tvmsched.runtime.devices import context, device, devices
    from tvmsched.runtime.devices.arrays import Array, array, empty
    from tvmsched.runtime.devices.base import Device

# TVM and pyopencl can't be imported with nowhere to cache, so lend them a folder until exit.
if os.path.expanduser("~") == "~" and not os.environ.get("XDG_CACHE_HOME"):
    _caches = importlib.import_module("tempfile").TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["XDG_CACHE_HOME"] = _caches.name

__version__ = "0.1.0"
__all__ = [
    "Array",
    "Device",
    "DeviceError",
    "Error",
    "FallbackWarning",
    "InputError",
    "Model",
    "ModelError",
    "Module",
    "ScheduleError",
    "array",
    "build",
    "build_config",
    "builder",
    "compile",
    "context",
    "decl_buffer",
    "device",
    "devices",
    "eager",
    "empty",
    "llm",
    "load",
    "load_module",
    "lower",
    "onnx_backend",
    "ort",
    "partition",
    "register_op",
    "relay",
    "system_lib",
    "tc",
    "te",
    "tune",
    "verify_gpu_code",
]

_HOMES = {
    "api": "compile load",
    "frontends.custom": "register_op",
    "frontends.operators": "build build_config decl_buffer lower verify_gpu_code",
    "model": "Model",
    "runtime.devices.arrays": "Array array empty",
    "runtime.devices": "Device context device devices",
    "model.module": "Module load_module system_lib",
}


def __getattr__(name: str) -> Any:
    if name in (
        "builder",
        "classic",
        "eager",
        "llm",
        "onnx_backend",
        "ort",
        "partition",
        "pytorch",
        "relay",
        "tc",
        "te",
        "tune",
    ):
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names.split():
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
