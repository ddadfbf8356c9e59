"""This module defines the operators of object detectors, which `topi_ext.detection` describes."""

from __future__ import annotations

from typing import Any

from tvmsched.errors import ModelError
from tvmsched.frontends.ops.indexing import in_range
from tvmsched.frontends.ops.layouts import in_layout
from tvmsched.frontends.ops.table import (
    OPERATORS,
    Tensor,
    Writer,
    as_scalar,
    library,
    listed,
    one_of,
    operator,
)
from tvmsched.frontends.ops.transform import cut


@operator("vision.get_valid_counts", either="score_threshold", results=3)
def get_valid_counts(
    g: Writer, data: Tensor, score_threshold: Any, id_index: int = 0, score_index: int = 1
) -> list[Tensor]:
    if 0 in data.shape:
        count, indices = (OPERATORS["zeros"](g, data.shape[:n], "int32") for n in (1, 2))
        return [count, data, indices]
    least, columns = as_scalar(g, score_threshold, data.dtype), {"id_index": id_index}
    return library(
        g, "get_valid_counts", data, least, outputs=3, score_index=score_index, **columns
    )


@operator(
    "vision.non_max_suppression",
    3,
    either="max_output_size iou_threshold",
    results=lambda _, attributes: 2 * bool(attributes["return_indices"]),
)
def non_max_suppression(
    g: Writer,
    data: Tensor,
    valid_count: Tensor,
    indices: Tensor,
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
    if 0 in data.shape:
        shapes = data.shape[:2], (data.shape[0], 1)
        return [OPERATORS["zeros"](g, x, "int32") for x in shapes] if return_indices else data
    return library(
        g,
        "non_max_suppression",
        *(data, valid_count, indices),
        *(as_scalar(g, max_output_size, "int64"), as_scalar(g, iou_threshold, data.dtype)),
        outputs=2 * bool(return_indices),
        force_suppress=force_suppress,
        top_k=top_k,
        coord_start=coord_start,
        score_index=score_index,
        id_index=id_index,
        return_indices=return_indices,
        invalid_to_bottom=invalid_to_bottom,
    )


@operator(
    "vision.all_class_non_max_suppression",
    2,
    either="max_output_boxes_per_class iou_threshold score_threshold",
    results=lambda _, attributes: 2 + (attributes["output_format"] != "onnx"),
)
def all_class_non_max_suppression(
    g: Writer,
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Any = -1,
    iou_threshold: Any = -1.0,
    score_threshold: Any = -1.0,
    output_format: str = "onnx",
) -> list[Tensor]:
    count = one_of("output_format", output_format, {"onnx": 2, "tensorflow": 3})
    if 0 in scores.shape and count == 2:
        return [OPERATORS["zeros"](g, shape, "int64") for shape in ((0, 3), (1,))]
    most = as_scalar(g, max_output_boxes_per_class, "int64")
    given = (
        boxes,
        scores,
        most,
        *(as_scalar(g, x, boxes.dtype) for x in (iou_threshold, score_threshold)),
    )
    name = "all_class_non_max_suppression"
    return library(g, name, *given, outputs=count, output_format=output_format)


@operator("vision.multibox_prior")
def multibox_prior(
    g: Writer,
    data: Tensor,
    sizes: Any = (1.0,),
    ratios: Any = (1.0,),
    steps: Any = (-1.0, -1.0),
    offsets: Any = (0.5, 0.5),
    clip: bool = False,
) -> Tensor:
    options = {"sizes": sizes, "ratios": ratios, "steps": steps, "offsets": offsets, "clip": clip}
    return g.cast(library(g, "multibox_prior", data, **options), data.dtype)


@operator("vision.multibox_transform_loc", 3, results=2)
def multibox_transform_loc(
    g: Writer,
    cls_prob: Tensor,
    loc_pred: Tensor,
    anchor: Tensor,
    clip: bool = True,
    threshold: float = 0.01,
    variances: Any = (0.1, 0.1, 0.2, 0.2),
) -> list[Tensor]:
    options = {"clip": clip, "threshold": threshold, "variances": variances}
    return library(g, "multibox_transform_loc", cls_prob, loc_pred, anchor, outputs=2, **options)


def _pooled(
    g: Writer, function: str, data: Tensor, rois: Tensor, layout: str, **options: Any
) -> Tensor:
    """Pool regions, each a row of its image and two corners."""
    if rois.shape[1:] != (5,):
        raise ModelError(f"each region is a row of 5 numbers, but their shape is {rois.shape}")

    def layer(x: Tensor) -> Tensor:
        images = in_range(g, cut(g, rois, 1, 0, 1), x.shape[0])
        return library(
            g, function, x, g.Concat(images, cut(g, rois, 1, 1, None), axis=1), **options
        )

    return in_layout(g, data, layout, layer)


@operator("vision.roi_align", 2)
def roi_align(
    g: Writer,
    data: Tensor,
    rois: Tensor,
    pooled_size: Any,
    spatial_scale: float,
    sample_ratio: int = -1,
    layout: str = "NCHW",
    mode: str = "avg",
) -> Tensor:
    options = {"mode": one_of("mode", mode, ("avg", "max")), "sample_ratio": sample_ratio}
    options |= {"pooled_size": listed(pooled_size, 2), "spatial_scale": spatial_scale}
    return _pooled(g, "roi_align_nchw", data, rois, layout, **options)


@operator("vision.roi_pool", 2)
def roi_pool(
    g: Writer,
    data: Tensor,
    rois: Tensor,
    pooled_size: Any,
    spatial_scale: float,
    layout: str = "NCHW",
) -> Tensor:
    options = {"pooled_size": listed(pooled_size, 2), "spatial_scale": spatial_scale}
    return _pooled(g, "roi_pool_nchw", data, rois, layout, **options)


@operator("vision.proposal", 3)
def proposal(
    g: Writer,
    cls_prob: Tensor,
    bbox_pred: Tensor,
    im_info: Tensor,
    scales: Any,
    ratios: Any,
    feature_stride: int,
    threshold: float,
    rpn_pre_nms_top_n: int,
    rpn_post_nms_top_n: int,
    rpn_min_size: int,
    iou_loss: bool,
) -> Tensor:
    return library(
        g,
        "proposal",
        *(cls_prob, bbox_pred, im_info),
        scales=scales,
        ratios=ratios,
        feature_stride=feature_stride,
        threshold=threshold,
        rpn_pre_nms_top_n=rpn_pre_nms_top_n,
        rpn_post_nms_top_n=rpn_post_nms_top_n,
        rpn_min_size=rpn_min_size,
        iou_loss=iou_loss,
    )


operator("vision.yolo_reorg")(lambda g, data, stride: library(g, "reorg", data, stride=stride))
