"""This operator walks decision trees."""

from __future__ import annotations

from typing import Any

from tvm import te, tirx
from tvm.script.ir_builder import tirx as T

from topi_ext import serial
from topi_ext.math import isnan
from topi_ext.transform import shape_of

BELOW, EQUAL, ABOVE, MISSING = 1, 2, 4, 8
"""A branch's test is the sum of the outcomes of its comparison that count as true."""


def descend(x: te.Tensor, roots: te.Tensor, branches: te.Tensor, splits: te.Tensor) -> te.Tensor:
    """Return the leaf that each row of `x` reaches in each tree. The trees must have no cycle.

    A row of `branches` has a feature, a test against its split, and where to go if that is false
    and if true. A place of `n` is a branch, and one of `-1 - n` is a leaf.
    """
    (rows, _), (count,) = shape_of(x), shape_of(roots)

    def write(x: Any, roots: Any, branches: Any, splits: Any, leaves: Any) -> None:
        with serial.each(rows, T.parallel) as row, serial.each(count) as tree:
            place, side = serial.cells(1), serial.cells(1)
            place[0] = roots[tree].astype("int64")
            with T.While(place[0] >= 0):
                value, split = x[row, branches[place[0], 0].astype("int64")], splits[place[0]]
                outcome = tirx.Select(
                    value < split, BELOW, tirx.Select(value > split, ABOVE, EQUAL)
                )
                is_true = (tirx.Select(isnan(value), MISSING, outcome) & branches[place[0], 1]) > 0
                # TVM simplifies an index, and would take a NaN in one to equal itself.
                side[0] = is_true.astype("int64")
                place[0] = branches[place[0], 2 + side[0]].astype("int64")
            leaves[row, tree] = -1 - place[0]

    return serial.by_loops(write, [x, roots, branches, splits], [((rows, count), "int64")])
