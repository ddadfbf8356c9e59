"""This module offers TOPI. Its operators are the installed TVM's, or ours where that one differs.

Every `schedule_*` function, for any kind of device, gives the default schedule.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from tvm import te, tirx, topi

import topi_ext
from schedules.defaults import DefaultSchedule, default
from topi_ext import detection, sorting, sparse_layers
from topi_ext.sparse import CSRPlaceholder
from tvmsched.classic import names, tir
from tvmsched.classic.target import spelled
from tvmsched.classic.tensors import lifted
from tvmsched.errors import InputError


def _functions(home: object, **own: Callable[..., Any]) -> dict[str, Any]:
    found = {k: x for k, x in names.public(home).items() if inspect.isfunction(x)}
    return {name: lifted(x) for name, x in (found | own).items()}


def _respelled(function: Callable[..., Any], order: str, **fixed: Any) -> Callable[..., Any]:
    """Return a function with its classic parameters, in `order`, where `old=new` renames one."""
    renames = names.renames(order)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > len(renames):
            raise InputError(f"{function.__name__} takes ({', '.join(renames)})")
        given = dict(zip(renames, args, strict=False)) | kwargs
        return function(**fixed | {renames.get(key, key): x for key, x in given.items()})

    return call


def _pool(space: str) -> Callable[..., Any]:
    def pool(
        data: te.Tensor,
        kernel: Any,
        stride: Any,
        dilation: Any,
        padding: Any,
        pool_type: str,
        ceil_mode: bool = False,
        layout: str = "NC" + space,
        count_include_pad: bool = True,
    ) -> te.Tensor:
        """Pool. With `ceil_mode`, a last window that has only padding is kept."""
        given = kernel, stride, dilation, padding, pool_type, ceil_mode, layout, count_include_pad
        pooled = getattr(topi.nn, f"pool{len(space)}d")(data, *given)
        if not ceil_mode:
            return pooled
        extra, rank = [0] * data.ndim, len(space)
        kernel, stride, dilation = ([x] * rank if isinstance(x, int) else x for x in given[:3])
        for i, axis in enumerate(map(re.sub(r"\d", "", layout).index, space)):
            room = data.shape[axis] + padding[i] + padding[rank + i] - (kernel[i] - 1) * dilation[i]
            extra[axis] = (room + stride[i] - 2) // stride[i] + 1 - pooled.shape[axis]
        fill = (
            tirx.min_value(str(data.dtype))
            if pool_type == "max"
            else tirx.const(0, str(data.dtype))
        )
        return topi.nn.pad(pooled, [0] * data.ndim, extra, fill)

    return pool


def _resize(rank: int) -> Callable[..., Any]:
    order = """data size layout method coordinate_transformation_mode rounding_method bicubic_alpha
        bicubic_exclude out_dtype output_shape"""
    function = getattr(topi.image, f"resize{rank}d")
    return _respelled(function, order, roi=[0.0] * 2 * rank, bicubic_alpha=-0.5)


def _with_bias(product: te.Tensor, bias: te.Tensor | None, axis: int) -> te.Tensor:
    if bias is None:
        return product
    return te.compute(product.shape, lambda *at: product(*at) + bias(at[axis]), "biased")


def _parts(matrix: CSRPlaceholder) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    return matrix.data, matrix.indices, matrix.indptr


def _csrmm(a: CSRPlaceholder, b: te.Tensor, c: te.Tensor | None = None) -> te.Tensor:
    return _with_bias(sparse_layers.matmul(*_parts(a), b), c, 0)


def _sparse_dense(data: Any, weight: Any, bias: te.Tensor | None = None) -> te.Tensor:
    """Return `data @ weight.T + bias`, where one of the two matrices is sparse."""
    is_left = isinstance(data, CSRPlaceholder)
    dense, matrix = (weight, data) if is_left else (data, weight)
    return _with_bias(sparse_layers.sparse_dense(dense, *_parts(matrix), is_left), bias, 1)


def _sparse_conv2d(*args: Any, kernel_size: int = 1, **kwargs: Any) -> te.Tensor:
    if (args[5] if args[5:] else kernel_size) != 1:
        raise InputError("sparse_conv2d has only a kernel_size of 1: use a dense convolution")
    return sparse_layers.sparse_conv2d(*args[:5], **kwargs)


def _argsort(
    data: te.Tensor,
    valid_count: Any = None,
    axis: int = -1,
    is_ascend: bool = True,
    dtype: str = "float32",
) -> te.Tensor:
    if valid_count is not None:
        raise InputError("argsort has no valid_count: use vision.non_max_suppression")
    return sorting.argsort(data, axis, is_ascend, dtype)


def _conv(function: Callable[..., Any], order: str, **fixed: Any) -> Callable[..., Any]:
    return _respelled(function, f"Input Filter stride padding dilation {order}", **fixed)


_GENERAL = _functions(
    topi,
    argsort=_argsort,
    multiply=topi_ext.multiply,
    ndarray_size=topi.tensor_size,
    round=lambda x: te.compute(x.shape, lambda *at: tir.round(x(*at)), "round"),
    scatter=topi.scatter_elements,
    scatter_add=functools.partial(topi.scatter_elements, reduction="add"),
    sort=sorting.sort,
    strided_slice=functools.partial(topi.strided_slice, assume_inbound=False),
    take=_respelled(topi.take, "a indices axis batch_dims mode", mode="clip"),
    topk=sorting.topk,
)
_NN = _functions(
    topi.nn,
    conv1d=_respelled(
        topi.nn.conv1d, "data kernel strides padding dilation layout=data_layout out_dtype"
    ),
    conv2d=_respelled(
        topi.nn.conv2d, "input filter strides padding dilation layout=data_layout out_dtype"
    ),
    conv3d_ncdhw=_conv(topi.nn.conv3d_ncdhw, "out_dtype", groups=1),
    conv3d_ndhwc=_conv(topi.nn.conv3d_ndhwc, "out_dtype", groups=1),
    depthwise_conv2d_nhwc=_conv(topi.nn.depthwise_conv2d_nhwc, "out_dtype"),
    pool1d=_pool("W"),
    pool2d=_pool("HW"),
    pool3d=_pool("DHW"),
    sparse_add=sparse_layers.sparse_add,
    sparse_conv2d=_sparse_conv2d,
    sparse_dense=sparse_layers.sparse_dense,
    sparse_transpose=sparse_layers.sparse_transpose,
)
_IMAGE = _functions(
    topi.image,
    crop_and_resize=functools.partial(topi.image.crop_and_resize, extrapolation_value=0.0),
    **{f"resize{rank}d": _resize(rank) for rank in (1, 2, 3)},
)
_DETECTION = """all_class_non_max_suppression get_valid_counts multibox_detection multibox_prior
    multibox_transform_loc non_max_suppression proposal reorg"""
_VISION = _functions(topi.vision, **{x: getattr(detection, x) for x in _DETECTION.split()})
_EVERYTHING = _IMAGE | _VISION | _NN | _GENERAL | {"matmul": _NN["matmul"]}
# These named one device's way of computing an operator.
_VARIANTS = re.compile(
    "(?<=^dense)_(pack|int8)$|_(nopack|(small|large)_batch|spatial_pack|winograd|tensorcore|cublas"
    "|cudnn|cblas|mkl|mkldnn|rocblas|thrust)$"
)


def _schedule(outs: Any, *_: Any, **__: Any) -> DefaultSchedule:
    """Return the default schedule, which `build` fits to its target."""
    return default(outs, spelled(None))


def _for_device(kind: str) -> Any:
    def attribute(name: str) -> Any:
        if name.startswith("schedule_") or name == "default_schedule":
            return _schedule
        if (plain := _VARIANTS.sub("", name)) not in _EVERYTHING:
            raise AttributeError(f"topi.{kind} has no {name!r}: use the operator of topi.nn")
        return _EVERYTHING[plain]

    module = names.namespace(f"topi.{kind}")
    module.__getattr__ = attribute
    for part in ("dense", "injective", "nn", "reduction", "ssd", "vision"):
        names.namespace(f"topi.{kind}.{part}").__getattr__ = attribute
    vars(module).update(dict.fromkeys(("injective", "nn", "reduction", "ssd", "vision"), module))
    return module


_DEVICES = "adreno arm_cpu bifrost cuda generic gpu hexagon hls intel_graphics mali rocm x86"
_MODULES = {kind: _for_device(kind) for kind in _DEVICES.split()} | {
    "image": names.namespace("topi.image", **_IMAGE),
    "nn": names.namespace("topi.nn", utils=names.namespace("topi.nn.utils", topi.nn.utils), **_NN),
    "sparse": names.namespace(
        "topi.sparse", csrmm=lifted(_csrmm), csrmv=lifted(_csrmm), dense=lifted(_sparse_dense)
    ),
    "tag": names.namespace("topi.tag", **{k: x for k, x in vars(topi.tag).items() if k[0] != "_"}),
    "vision": names.namespace(
        "topi.vision",
        **_VISION,
        **{x: names.namespace(f"topi.vision.{x}", **_VISION) for x in ("nms", "rcnn", "ssd")},
    ),
    **{x: names.namespace(f"topi.{x}", **_functions(topi.utils)) for x in ("util", "utils")},
    **{
        x: names.namespace(f"topi.{x}", **_GENERAL)
        for x in ("broadcast", "math", "reduction", "transform")
    },
}
vars().update(_GENERAL | _MODULES)
__all__ = [*_GENERAL, *_MODULES]
