"""This package stands in for the `onnxruntime` module. docs/onnxruntime.md lists what it has.

from tvmsched import ort

(logits,) = ort.InferenceSession("resnet50.onnx").run(None, {"image": image})
"""

import sys

from tvmsched.errors import Error
from tvmsched.ort import capi as capi
from tvmsched.ort.binding import IOBinding
from tvmsched.ort.description import ModelMetadata, NodeArg
from tvmsched.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tvmsched.ort.providers import get_all_providers, get_available_providers, get_device
from tvmsched.ort.session import InferenceSession
from tvmsched.ort.values import OrtValue

__version__ = "1.32.0"
"""Clients compare this with ONNX Runtime's versions, so it names the release that we follow."""
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def install() -> None:
    """Make `import onnxruntime` give this package, in this process."""
    if sys.modules.setdefault("onnxruntime", sys.modules[__name__]).__name__ != __name__:
        raise Error(
            "onnxruntime has been imported already, and its users would keep it: "
            "call tvmsched.ort.install() before importing them"
        )


def disable_telemetry_events() -> None:
    """Do nothing, since tvmsched has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Do nothing, since tvmsched uses none of those libraries."""


def set_default_logger_severity(level: int, /) -> None:
    """Do nothing, since tvmsched logs through Python's `logging`."""


def set_default_logger_verbosity(level: int, /) -> None:
    """Do nothing, since tvmsched logs through Python's `logging`."""
