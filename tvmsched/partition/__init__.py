"""Which device each node runs on, and why. `solve` answers that for any graph of tasks."""

from tvmsched.partition.problem import Task
from tvmsched.partition.solver import solve

__all__ = ["Task", "solve"]
