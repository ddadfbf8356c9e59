"""This non-maximum suppression runs on any device. TOPI's needs the CPU sort in TVM's runtime."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Expr, Stmt, Var

from topi_ext.library import require_rank, require_same
from topi_ext.serial import by_loops, cells, each, when
from topi_ext.sizes import Extent, to_tir
from topi_ext.transform import shape_of
from tvmsched.errors import InputError


def non_max_suppression(
    data: te.Tensor,
    valid_count: te.Tensor,
    max_output_size: int = -1,
    iou_threshold: float = 0.5,
    force_suppress: bool = False,
    top_k: int = -1,
    *,
    return_indices: bool = True,
) -> te.Tensor:
    """Keep the best of boxes that overlap.

    `data` is `[batch, boxes, 6]`: class, score, and two opposite corners. Of each image's first
    `valid_count` boxes, less those of a negative class, the `top_k` best are taken in order of
    score. One is dropped if its intersection over union with a kept one of its class, or with
    `force_suppress` of any class, is at least `iou_threshold`.

    Returns the kept boxes' int32 indices, or their rows, best first and followed by -1.
    """
    require_rank("non_max_suppression: data", data, 3)
    require_rank("non_max_suppression: valid_count", valid_count, 1)
    require_same("non_max_suppression: the batch sizes", data.shape[0], valid_count.shape[0])
    if not isinstance(data.shape[2], tirx.IntImm) or data.shape[2].value < 6:
        raise InputError(f"non_max_suppression: a box needs 6 numbers, not {data.shape[2]}")
    dtype = str(data.dtype)

    def select(inputs: Sequence[Var], outputs: Sequence[Var]) -> Stmt:
        boxes, counts, kept = *inputs, *outputs
        size = boxes.shape[1].astype("int32")
        with IRBuilder() as builder, T.parallel(0, boxes.shape[0]) as image:
            state = T.buffer_proxy(T.alloc_buffer((4,), "int32", scope="local"))
            scores = T.buffer_proxy(T.alloc_buffer((2,), dtype, scope="local"))
            result = T.buffer_proxy(kept)
            total, previous, best, survives = range(4)

            def score(i: Expr) -> Expr:
                return tirx.BufferLoad(boxes, [image, i, 1])

            def row(i: Expr) -> list[Expr]:
                return [tirx.BufferLoad(boxes, [image, i, column]) for column in range(6)]

            valid = tirx.max(tirx.min(tirx.BufferLoad(counts, [image]).astype("int32"), size), 0)
            room = tirx.min(size, max_output_size) if max_output_size > 0 else size
            with T.serial(0, size) as i:
                result[image, i] = tirx.const(-1)
            state[total], state[previous], scores[0] = 0, -1, tirx.const(math.inf, dtype)
            with (
                T.serial(0, tirx.min(valid, top_k) if top_k > 0 else valid),
                T.If(state[total] < room),
                T.Then(),
            ):
                # The next in order of score, and then of index. There is no need to sort them all.
                state[best], scores[1] = -1, tirx.const(-math.inf, dtype)
                with T.serial(0, valid) as i:
                    is_later = tirx.any(
                        score(i) < scores[0], tirx.all(score(i) <= scores[0], i > state[previous])
                    )
                    is_better = tirx.any(state[best] < 0, score(i) > scores[1])
                    with T.If(tirx.all(is_later, is_better, row(i)[0] >= 0)), T.Then():
                        state[best], scores[1] = i, score(i)
                with T.If(state[best] >= 0), T.Then():
                    state[previous], scores[0], state[survives] = state[best], scores[1], 1
                    with T.serial(0, state[total]) as i:
                        a, b = row(state[best]), row(result[image, i])
                        competes = tirx.any(tirx.const(bool(force_suppress)), a[0] == b[0])
                        overlaps = overlap(a[2:], b[2:]) >= tirx.const(iou_threshold, dtype)
                        with T.If(tirx.all(competes, overlaps)), T.Then():
                            state[survives] = 0
                    with T.If(state[survives] > 0), T.Then():
                        result[image, state[total]] = state[best]
                        state[total] = state[total] + 1
        return builder.get()

    indices = te.extern([list(data.shape)[:2]], [data, valid_count], select, "nms", "int32")
    if return_indices:
        return indices

    def gather(image: Expr, i: Expr, column: Expr) -> Expr:
        chosen = indices[image, i]
        return tirx.if_then_else(chosen >= 0, data[image, chosen, column], tirx.const(-1, dtype))

    return te.compute(data.shape, gather, "nms_boxes")


def overlap(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """Return the intersection over union of two boxes, or 0 if they have no area."""
    zero = tirx.const(0, str(a[0].ty))
    spans = [
        [(tirx.min(x[i], x[i + 2]), tirx.max(x[i], x[i + 2])) for i in range(2)] for x in (a, b)
    ]
    width, height = (
        tirx.max(tirx.min(p[1], q[1]) - tirx.max(p[0], q[0]), zero)
        for p, q in zip(*spans, strict=True)
    )
    first, second = ((x[1] - x[0]) * (y[1] - y[0]) for x, y in spans)
    union = first + second - width * height
    return tirx.Select(union > zero, width * height / union, zero)


Clash = Callable[[Sequence[Expr], Sequence[Expr], Expr], Expr]
"""This tests whether a box must give way to a kept one, given their rows and the threshold."""


def suppress(
    boxes: te.Tensor,
    order: te.Tensor,
    threshold: te.Tensor,
    most: Extent,
    clash: Clash = lambda a, b, threshold: overlap(a, b) > threshold,
) -> te.Tensor:
    """Return, for each row of `order`, up to `most` of its boxes and then -1.

    A box is dropped if it clashes with a kept one, which by default means that they overlap by
    more than `threshold`. Each image of `boxes` has the same number of rows.
    """
    (rows, count), (images, _, columns) = shape_of(order), shape_of(boxes)

    def write(boxes: Any, order: Any, threshold: Any, kept: Any) -> None:
        with each(rows, T.parallel) as row:
            state = cells(3)
            total, seen, rival = range(3)

            def corners(i: Expr) -> list[Expr]:
                return [boxes[row // (rows // images), i, column] for column in range(columns)]

            with each(most) as i:
                kept[row, i] = to_tir(-1)
            state[total], state[seen] = to_tir(0), to_tir(0)
            with T.While(tirx.all(state[total] < most, state[seen] < count)):
                box = order[row, state[seen]]
                with when(box >= 0):
                    state[rival] = to_tir(0)
                    with T.While(state[rival] < state[total]):
                        pair = corners(box), corners(kept[row, state[rival]])
                        step = tirx.Select(clash(*pair, threshold[()]), state[total] + 1, to_tir(1))
                        state[rival] = state[rival] + step
                    with when(state[rival] <= state[total]):
                        kept[row, state[total]] = box
                        state[total] = state[total] + 1
                state[seen] = state[seen] + 1

    return by_loops(write, [boxes, order, threshold], [((rows, most), "int64")])
