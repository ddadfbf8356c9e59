"""This module offers TVM's tensor expressions, with the schedules that TVM used to have."""

from typing import Any

from tvm import te as _te
from tvm.te import *  # noqa: F403

from schedules.stages.schedule import Schedule


def create_schedule(outputs: Any) -> Schedule:
    """Return a schedule that computes one or several tensors, or their `.op`, in plain loops."""
    return Schedule(outputs)


placeholder, compute, extern = _te.placeholder, _te.compute, _te.extern
var = size_var = _te.var
reduce_axis, thread_axis, sum = _te.reduce_axis, _te.thread_axis, _te.sum

__all__ = [
    "Schedule",
    "create_schedule",
    "size_var",
    *(name for name, value in vars(_te).items() if callable(value) and not name.startswith("_")),
]
