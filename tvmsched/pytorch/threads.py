"""This module makes our kernels obey `torch.set_num_threads`."""

from __future__ import annotations

import functools

import torch

from tvmsched.eager.kernels import Primitive
from tvmsched.runtime.host import cpu

_usable_cores = functools.cache(cpu.usable_cores)


def count() -> int:
    """Return PyTorch's number of threads. Its default may be more than a container can run."""
    return min(torch.get_num_threads(), _usable_cores())


def limited(primitive: Primitive) -> Primitive:
    return primitive._replace(threads=count())
