"""The operator library says what to compute. `schedules.default` says how, for any device.

Where TOPI's definition is right, it is TOPI's.
"""

import tvmsched.errors  # noqa: F401  (with no home directory, TOPI can't be imported before this)

# isort: split
from tvm.topi import (
    add,
    broadcast_to,
    divide,
    equal,
    floor_divide,
    floor_mod,
    greater,
    greater_equal,
    less,
    less_equal,
    max,
    maximum,
    min,
    minimum,
    mod,
    not_equal,
    power,
    prod,
    subtract,
    sum,
)

from topi_ext import sparse
from topi_ext.library import argmax, argmin, conv2d_NCHWc, gemm, mean, multiply
from topi_ext.nms import non_max_suppression

__all__ = [
    "add",
    "argmax",
    "argmin",
    "broadcast_to",
    "conv2d_NCHWc",
    "divide",
    "equal",
    "floor_divide",
    "floor_mod",
    "gemm",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mod",
    "multiply",
    "non_max_suppression",
    "not_equal",
    "power",
    "prod",
    "sparse",
    "subtract",
    "sum",
]
