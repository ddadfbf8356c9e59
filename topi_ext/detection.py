"""These are the operators of object detectors: they make, decode, filter and suppress boxes.

A result's shape never depends on the data. The rows that are in use come first, and -1 fills the
rest. A threshold or a limit may be a number, or a tensor of one element.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx
from tvm.tirx import Expr, Select

from topi_ext import nms, serial, sorting, transform
from topi_ext.library import require_rank
from topi_ext.sizes import Extent
from topi_ext.transform import clamp, compute, reduce_axis, shape_of, size
from tvmsched.errors import InputError


def _scalar(value: Any, dtype: object) -> Expr:
    if isinstance(value, te.Tensor):
        return value(*[0] * value.ndim).astype(str(dtype))
    return value.astype(str(dtype)) if isinstance(value, Expr) else tirx.const(value, str(dtype))


def _choose(position: Expr, values: Sequence[Expr]) -> Expr:
    steps = reversed(list(enumerate(values[:-1])))
    return functools.reduce(lambda rest, x: Select(position <= x[0], x[1], rest), steps, values[-1])


def _require(name: str, *shapes: tuple[te.Tensor, Sequence[Extent]]) -> None:
    for tensor, due in shapes:
        if shape_of(tensor) != tuple(due):
            raise InputError(f"{name} needs the shape {tuple(due)}, not {shape_of(tensor)}")


def _require_columns(name: str, data: te.Tensor, *columns: int) -> None:
    require_rank(f"{name}: data", data, 3)
    if max(columns) >= shape_of(data)[2] or columns[0] < 0:
        raise InputError(
            f"{name}: a box of {shape_of(data)[2]} numbers lacks a column of {columns}"
        )


def _count(rows: Extent, n: Extent, test: Callable[[Expr, Expr], Expr]) -> te.Tensor:
    k = reduce_axis(n)
    return compute([rows], lambda i: te.sum(test(i, k.var).astype("int32"), axis=k), "count")


def _passing(rows: Extent, n: Extent, test: Callable[[Expr, Expr], Expr]) -> list[te.Tensor]:
    """Return the positions in each row that pass a test, followed by -1, and their number."""
    flags = compute([rows, n], lambda i, j: test(i, j).astype("int32"), "passes")
    order = sorting.argsort(flags, is_ascend=False, dtype="int64")
    count = _count(rows, n, lambda i, j: flags(i, j) > 0)
    return [
        compute([rows, n], lambda i, j: Select(j < count(i), order(i, j), size(-1)), "at"),
        count,
    ]


def _rows_at(data: te.Tensor, order: te.Tensor) -> te.Tensor:
    """Return each image's rows in a given order, in which -1 stands for a row of -1."""
    _, n, columns = shape_of(data)

    def element(i: Expr, j: Expr, k: Expr) -> Expr:
        return Select(order(i, j) >= 0, data(i, clamp(order(i, j), n), k), _scalar(-1, data.dtype))

    return compute([*shape_of(order), columns], element, "rows")


def get_valid_counts(
    data: te.Tensor, score_threshold: Any = 0, id_index: int = 0, score_index: int = 1
) -> list[te.Tensor]:
    """Find the boxes that have a class and a score above the threshold.

    Returns their number in each image, their rows, and their int32 indices.
    """
    _require_columns("get_valid_counts", data, score_index, id_index)

    def is_valid(i: Expr, j: Expr) -> Expr:
        scores = data(i, j, score_index) > _scalar(score_threshold, data.dtype)
        return tirx.all(scores, data(i, j, id_index) >= 0) if id_index >= 0 else scores

    images, n, _ = shape_of(data)
    order, count = _passing(images, n, is_valid)
    return [count, _rows_at(data, order), transform.elementwise(lambda x: x.astype("int32"), order)]


def non_max_suppression(
    data: te.Tensor,
    valid_count: te.Tensor,
    indices: te.Tensor,
    max_output_size: Any = -1,
    iou_threshold: Any = 0.5,
    force_suppress: bool = False,
    top_k: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = 0,
    return_indices: bool = True,
    invalid_to_bottom: bool = False,
) -> Any:
    """Sort each image's valid boxes by score, and drop those that overlap a better one.

    Returns the kept boxes' entries of `indices` and their number, or else their rows. A dropped
    row leaves a row of -1 in its place unless `invalid_to_bottom`.
    """
    _require_columns("non_max_suppression", data, score_index, id_index, coord_start + 3)
    (images, n, _), dtype = shape_of(data), str(data.dtype)
    _require("non_max_suppression", (valid_count, [images]))
    threshold = compute([], lambda: _scalar(iou_threshold, dtype), "threshold")

    def key(i: Expr, j: Expr) -> Expr:
        score = Select(threshold() > 0, data(i, j, score_index), _scalar(0, dtype))
        return Select(j < valid_count(i), score, _scalar(-math.inf, dtype))

    def candidate(i: Expr, j: Expr) -> Expr:
        is_top = tirx.any(threshold() <= 0, j < (top_k if top_k > 0 else size(n)))
        return Select(tirx.all(j < valid_count(i), is_top), j, size(-1))

    def clash(a: Sequence[Expr], b: Sequence[Expr], least: Expr) -> Expr:
        tests = [least > 0, a[score_index] > 0, b[score_index] > 0]
        if id_index >= 0:
            tests += [b[id_index] >= 0] + [tirx.EQ(a[id_index], b[id_index])] * (not force_suppress)
        return tirx.all(*tests, nms.overlap(a[coord_start:], b[coord_start:]) >= least)

    def place(i: Expr, j: Expr) -> Expr:
        """Return where the next kept box lies among the sorted ones, or `n` after the last."""
        most = _scalar(max_output_size, "int64")
        is_within = tirx.any(most < 0, j < most, threshold() <= 0)
        return Select(tirx.all(kept(i, j) >= 0, is_within), kept(i, j), size(n))

    def indexed(element: Callable[[Expr, Expr], Expr]) -> te.Tensor:
        return compute([images, n], element, "nms")

    order = sorting.argsort(indexed(key), is_ascend=False, dtype="int64")
    kept = nms.suppress(ranked := _rows_at(data, order), indexed(candidate), threshold, n, clash)
    places = indexed(place)
    if return_indices:
        _require("non_max_suppression", (indices, [images, n]))

        def original(i: Expr, j: Expr) -> Expr:
            index = indices(i, order(i, clamp(places(i, j), n))).astype("int32")
            return Select(places(i, j) < n, index, tirx.const(-1))

        count = _count(images, n, lambda i, j: places(i, j) < n)
        return [indexed(original), transform.reshape(count, [images, 1])]
    if invalid_to_bottom:
        return _rows_at(
            ranked, indexed(lambda i, j: Select(places(i, j) < n, places(i, j), size(-1)))
        )
    found = serial.search(places, indexed(lambda _, j: j), right=False)
    return _rows_at(
        ranked,
        indexed(lambda i, j: Select(tirx.EQ(places(i, clamp(found(i, j), n)), j), j, size(-1))),
    )


def all_class_non_max_suppression(
    boxes: te.Tensor,
    scores: te.Tensor,
    max_output_boxes_per_class: Any,
    iou_threshold: Any,
    score_threshold: Any,
    output_format: str = "onnx",
) -> list[te.Tensor]:
    """Suppress `[images, boxes, 4]` for each class of `[images, classes, boxes]` on its own.

    The format "onnx" gives rows of an image, a class and a box, and their number. "tensorflow"
    gives for each image rows of a class and a box, their scores, and their number.
    """
    require_rank("all_class_non_max_suppression: scores", scores, 3)
    (images, classes, n), dtype = shape_of(scores), str(boxes.dtype)
    _require("all_class_non_max_suppression", (boxes, [images, n, 4]))
    if output_format not in ("onnx", "tensorflow"):
        raise InputError(f"the output_format is onnx or tensorflow, not {output_format!r}")
    floor = compute([], lambda: _scalar(score_threshold, scores.dtype), "floor")
    order = serial.select(
        transform.reshape(scores, [images * classes, n, 1]), n, floor, largest=True
    )
    threshold = compute([], lambda: _scalar(iou_threshold, dtype), "threshold")
    kept = nms.suppress(
        boxes, order, threshold, n, lambda a, b, x: tirx.all(x > 0, nms.overlap(a, b) >= x)
    )
    rows, length = (1, images * classes * n) if output_format == "onnx" else (images, classes * n)
    kept, most = (
        transform.reshape(kept, [rows, length]),
        _scalar(max_output_boxes_per_class, "int64"),
    )
    at, count = _passing(
        rows, length, lambda i, j: tirx.all(kept(i, j) >= 0, tirx.any(most <= 0, j % n < most))
    )

    def fields(i: Expr, j: Expr) -> list[Expr]:
        flat = tirx.max(at(i, j), 0)
        return [i + flat // (classes * n), flat // n % classes, tirx.max(kept(i, flat), 0)]

    def field(i: Expr, j: Expr, k: Expr) -> Expr:
        return Select(at(i, j) >= 0, _choose(k, fields(i, j)), size(-1))

    def score(i: Expr, j: Expr) -> Expr:
        return Select(at(i, j) >= 0, scores(*fields(i, j)), _scalar(0, scores.dtype))

    total = transform.elementwise(lambda x: x.astype("int64"), count)
    if output_format == "onnx":
        return [compute([length, 3], lambda j, k: field(size(0), j, k), "selected"), total]
    selected = compute([rows, length, 2], lambda i, j, k: field(i, j, k + 1), "selected")
    return [selected, compute([rows, length], score, "scores"), total]


def _clipped(x: Expr, high: Any) -> Expr:
    return tirx.max(tirx.min(x, high), 0)


def multibox_prior(
    data: te.Tensor,
    sizes: Sequence[float] = (1,),
    ratios: Sequence[float] = (1,),
    steps: Sequence[float] = (-1, -1),
    offsets: Sequence[float] = (0.5, 0.5),
    clip: bool = False,
) -> te.Tensor:
    """Return SSD's anchors for each pixel of `data`: one of each size and each further ratio."""
    require_rank("multibox_prior: data", data, 4)
    height, width = shape_of(data)[2:]
    shapes = [(x, 1.0) for x in sizes] + [(sizes[0], math.sqrt(x)) for x in ratios[1:]]
    halves = np.array([(x * stretch / 2, x / stretch / 2) for x, stretch in shapes], object)
    table = transform.table(halves, "float32")

    def element(_: Expr, i: Expr, k: Expr) -> Expr:
        pixel, extents = i // len(shapes), [size(x).astype("float32") for x in (height, width)]
        y, x = (
            (at.astype("float32") + offset) * (step if step > 0 else 1 / extent)
            for at, offset, step, extent in zip(
                (pixel // width, pixel % width), offsets, steps, extents, strict=True
            )
        )
        across, down = (table(i % len(shapes), side) for side in range(2))
        across = across * extents[0] / extents[1]
        corner = _choose(k, [x - across, y - down, x + across, y + down])
        return _clipped(corner, 1) if clip else corner

    return compute([1, height * width * len(shapes), 4], element, "multibox_prior")


def multibox_transform_loc(
    cls_prob: te.Tensor,
    loc_pred: te.Tensor,
    anchor: te.Tensor,
    clip: bool = True,
    threshold: float = 0.01,
    variances: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
) -> list[te.Tensor]:
    """Decode SSD's boxes whose best class but the background, 0, scores at least `threshold`.

    Returns rows of a class, a score and two corners, and their number in each image.
    """
    require_rank("multibox_transform_loc: cls_prob", cls_prob, 3)
    images, classes, n = shape_of(cls_prob)
    _require("multibox_transform_loc", (loc_pred, [images, n * 4]), (anchor, [1, n, 4]))
    objects = compute([images, n, classes - 1], lambda i, j, k: cls_prob(i, k + 1, j), "objects")
    score, kind = sorting.topk(objects)

    def element(i: Expr, j: Expr, k: Expr) -> Expr:
        lows, highs = [], []
        for side in range(2):
            low, high = anchor(0, j, side), anchor(0, j, side + 2)
            shift, growth = (loc_pred(i, j * 4 + x) * variances[x] for x in (side, side + 2))
            centre, half = (
                shift * (high - low) + (low + high) / 2,
                tirx.exp(growth) * (high - low) / 2,
            )
            lows.append(centre - half)
            highs.append(centre + half)
        corners = [_clipped(x, 1) if clip else x for x in (*lows, *highs)]
        return _choose(k, [kind(i, j, 0).astype(loc_pred.dtype), score(i, j, 0), *corners])

    order, count = _passing(images, n, lambda i, j: score(i, j, 0) >= threshold)
    return [_rows_at(compute([images, n, 6], element, "boxes"), order), count]


def multibox_detection(
    cls_prob: te.Tensor,
    loc_pred: te.Tensor,
    anchor: te.Tensor,
    clip: bool = True,
    threshold: float = 0.01,
    nms_threshold: float = 0.5,
    force_suppress: bool = False,
    variances: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    nms_topk: int = -1,
) -> te.Tensor:
    """Decode SSD's boxes, and then suppress them."""
    boxes, count = multibox_transform_loc(cls_prob, loc_pred, anchor, clip, threshold, variances)
    return non_max_suppression(
        boxes, count, count, -1, nms_threshold, force_suppress, nms_topk, return_indices=False
    )


def proposal(
    cls_prob: te.Tensor,
    bbox_pred: te.Tensor,
    im_info: te.Tensor,
    scales: Sequence[float],
    ratios: Sequence[float],
    feature_stride: int,
    threshold: float,
    rpn_pre_nms_top_n: int,
    rpn_post_nms_top_n: int,
    rpn_min_size: int,
    iou_loss: bool,
) -> te.Tensor:
    """Return Faster R-CNN's regions, as rows of an image and two corners in pixels.

    `im_info` has each image's height, width and scale. If too few regions are kept, they repeat.
    """
    require_rank("proposal: cls_prob", cls_prob, 4)
    (images, _, *grid), dtype, kinds = (
        shape_of(cls_prob),
        str(bbox_pred.dtype),
        len(scales) * len(ratios),
    )
    due = [images, 2 * kinds, *grid], [images, 4 * kinds, *grid], [images, 3]
    _require("proposal", *zip((cls_prob, bbox_pred, im_info), due, strict=True))

    def sides(ratio: float, scale: float) -> tuple[float, float]:
        width = math.floor(math.sqrt(feature_stride**2 // ratio) + 0.5)
        return width * scale, math.floor(width * ratio + 0.5) * scale

    anchors = np.array(list(itertools.starmap(sides, itertools.product(ratios, scales))), object)
    table, n = transform.table(anchors, dtype), math.prod(grid) * kinds

    def element(i: Expr, j: Expr, column: Expr) -> Expr:
        kind, y, x = j % kinds, j // kinds // grid[1], j // kinds % grid[1]
        least, lows, highs, is_outside = im_info(i, 2) * rpn_min_size, [], [], []
        for side, at in enumerate((x, y)):
            length, limit = table(kind, side), im_info(i, 1 - side)
            centre = (at * feature_stride).astype(dtype) + (feature_stride - 1) / 2
            first, second = (bbox_pred(i, kind * 4 + k, y, x) for k in (side, side + 2))
            if iou_loss:
                ends = centre - (length - 1) / 2 + first, centre + (length - 1) / 2 + second
            else:
                centre, half = centre + first * length, (tirx.exp(second) * length - 1) / 2
                ends = centre - half, centre + half
            lows.append(_clipped(ends[0], limit - 1))
            highs.append(_clipped(ends[1], limit - 1))
            is_outside.append(at >= (limit / feature_stride).astype("int64"))
        is_small = tirx.any(*(b - a + 1 < least for a, b in zip(lows, highs, strict=True)))
        margin = Select(is_small, least / 2, _scalar(0, dtype))
        score = Select(
            tirx.any(is_small, *is_outside), _scalar(-1, dtype), cls_prob(i, kinds + kind, y, x)
        )
        return _choose(column, [*(x - margin for x in lows), *(x + margin for x in highs), score])

    def clash(a: Sequence[Expr], b: Sequence[Expr], most: Expr) -> Expr:
        """A region includes the pixels of both its corners."""
        return nms.overlap(*([x[0], x[1], x[2] + 1, x[3] + 1] for x in (a, b))) > most

    boxes, count = compute([images, n, 5], element, "regions"), rpn_post_nms_top_n
    scores = compute([images, n], lambda i, j: boxes(i, j, 4), "scores")
    order = sorting.topk(scores, rpn_pre_nms_top_n, ret_type="indices")
    kept = nms.suppress(
        boxes, order, compute([], lambda: _scalar(threshold, dtype), "most"), count, clash
    )
    total = _count(images, count, lambda i, j: kept(i, j) >= 0)

    def region(row: Expr, k: Expr) -> Expr:
        i = row // count
        box = clamp(kept(i, row % count % tirx.max(total(i), 1)), n)
        return Select(k < 1, i.astype(dtype), boxes(i, box, tirx.max(k - 1, 0)))

    return compute([images * count, 5], region, "proposal")


def reorg(data: te.Tensor, stride: int) -> te.Tensor:
    """Fold squares of pixels into channels, in the order of Darknet's layer of this name."""
    require_rank("reorg: data", data, 4)
    batch, channels, height, width = shape_of(data)
    if stride < 1 or channels % stride**2 or height % stride or width % stride:
        raise InputError(f"reorg: the stride {stride} doesn't fit the shape {shape_of(data)}")
    fewer = channels // stride**2
    spread = transform.reshape(data, [batch, fewer, height, stride, width, stride])
    folded = compute(
        [batch, stride, stride, fewer, height, width],
        lambda b, dy, dx, c, y, x: spread(b, c, y, dy, x, dx),
        "reorg",
    )
    return transform.reshape(
        folded, [batch, channels * stride**2, height // stride, width // stride]
    )
