"""This package decides which device runs each node. `solve` does so for any graph of tasks."""

from tvmsched.partition.problem import Task
from tvmsched.partition.solver import solve

__all__ = ["Task", "solve"]
