"""These exceptions have ONNX Runtime's names, and each is one of tvmsched's too."""

from __future__ import annotations

from tvmsched.errors import (
    DeviceError,
    Error,
    InputError,
    ModelError,
    UnreadableError,
    UnsupportedError,
)


class Fail(Error):
    """A run was terminated."""


class InvalidArgument(InputError, ValueError, RuntimeError):
    """An input or an option is wrong. For some of these, ONNX Runtime raises Python's classes."""


class NoSuchFile(ModelError):
    """The model's file doesn't exist."""


class InvalidProtobuf(ModelError):
    """The model's file is not ONNX, or is damaged."""


class InvalidGraph(ModelError):
    """The model is not valid."""


class Unimplemented(UnsupportedError):
    """The model or an option needs something that tvmsched lacks."""


class RuntimeException(DeviceError):
    """A device is absent or has failed."""


EPFail = RuntimeException


def translated(error: Error) -> Error:
    """Return one of tvmsched's errors as the class that ONNX Runtime's clients catch."""
    if type(error).__module__ == __name__:
        return error
    kinds = {
        InputError: InvalidArgument,
        UnsupportedError: Unimplemented,
        UnreadableError: InvalidProtobuf,
        ModelError: InvalidGraph,
        DeviceError: RuntimeException,
    }
    return next((y for x, y in kinds.items() if isinstance(error, x)), Fail)(str(error))
