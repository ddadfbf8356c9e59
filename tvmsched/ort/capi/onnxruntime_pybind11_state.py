"""These are the exceptions of `tvmsched.ort`, where ONNX Runtime keeps its own.

Python loads this file again under the name `onnxruntime`, so the classes are defined elsewhere.
"""

from tvmsched.ort.errors import (
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    RuntimeException,
)
from tvmsched.ort.errors import Unimplemented as NotImplemented

__all__ = [
    "EPFail",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]
