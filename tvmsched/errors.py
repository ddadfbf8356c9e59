"""Every error that a user can cause is one of these."""


class Error(Exception):
    """Every error that tvmsched raises is a subclass of this one."""


class ModelError(Error):
    """A model or its file can't be read, compiled or saved."""


class InputError(Error):
    """An input or an argument has the wrong name, shape, type or value."""


class BadIndexError(InputError, IndexError):
    """An index is out of range."""


class DeviceError(Error):
    """A device is absent, or can't do what was asked."""


class ScheduleError(Error):
    """A schedule is not valid."""


class FallbackWarning(UserWarning):
    """Work went to another device than the one asked for."""


class UnsupportedError(ModelError):
    """The model is valid, but uses something that tvmsched lacks, whatever its inputs."""


class UnreadableError(ModelError):
    """A file is not in the format of a model, or is cut short."""


class NodeError(ModelError):
    """A node can't take its operands. Where a call chose their shapes, the call is at fault."""


def reason(error: BaseException) -> str:
    """Describe an error from the OS, TVM or ONNX in one line, with no stack or source location."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0] if lines else type(error).__name__
    if text.startswith("Check failed:"):
        text = text.partition(" is false: ")[2] or text.partition(") : ")[2] or text
    return text if len(text) <= 300 else text[:300] + "..."
