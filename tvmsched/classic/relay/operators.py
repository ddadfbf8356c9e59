"""Each operator of the table has a function here, with classic Relay's parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from tvmsched.classic import names, nd
from tvmsched.frontends.ops.table import OPERATORS
from tvmsched.frontends.relay import annotation, expr, operators
from tvmsched.frontends.relay.expr import Expr

_WINDOW = (
    "data weight strides padding dilation groups channels kernel_size data_layout kernel_layout"
)
_POOL = "data pool_size strides dilation padding layout out_layout ceil_mode"
# These differ from their definitions in order. In `old=new`, the definition's name is the second.
_ORDERS = {
    "cumsum": "data axis dtype exclusive",
    "gather": "data axis indices",
    "reshape_like": "data shape_like=like",
    "sparse_to_dense": "sparse_indices output_shape sparse_values default_value",
    "take": "data indices axis batch_dims mode",
    "nn.batch_matmul": "tensor_a=a tensor_b=b",
    "nn.matmul": "tensor_a=a tensor_b=b",
    **{f"nn.conv{n}d_transpose": f"{_WINDOW} out_layout output_padding" for n in "123"},
    **{f"nn.{kind}_pool{n}d": _POOL for kind in ("avg", "max") for n in "123"},
}
_DEFAULTS = {"keeps_empty": True, "output_size": None}


def _function(name: str, order: str = "", **defaults: Any) -> Callable[..., Any]:
    """Return the function that builds calls of an operator, with every parameter positional."""
    own = operators.parameters_of(name)
    renames = names.renames(order or _ORDERS.get(name, ""))
    renames |= {x: x for x in own if x not in renames.values()}
    defaults = _DEFAULTS | defaults
    signature = inspect.Signature(
        [
            inspect.Parameter(
                old,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=defaults.get(new, own[new].default),
            )
            for old, new in renames.items()
        ]
    )

    def build(*args: Any, **kwargs: Any) -> Any:
        given = {renames[k]: x for k, x in operators.bound(name, signature, args, kwargs).items()}
        given |= {k: names.dtype_of(x) for k, x in given.items() if k.endswith("dtype")}
        return operators.call_of(name, given)

    vars(build)["__signature__"] = signature
    build.__name__ = build.__qualname__ = name.rpartition(".")[2]
    build.__doc__ = OPERATORS[name].__doc__
    return build


_PLAIN = {name: _function(name) for name in OPERATORS if name != "if"}


def _strided(name: str) -> Callable[..., Expr]:
    def build(*args: Any, **kwargs: Any) -> Expr:
        """A lone stride is the first axis's alone, and the others' is 1."""
        given = operators.bound(name, inspect.signature(_PLAIN[name]), args, kwargs)
        begin, strides = (operators.plain(given[key]) for key in ("begin", "strides"))
        if isinstance(begin, tuple) and isinstance(strides, tuple):
            given["strides"] = (*strides, *[1] * (len(begin) - len(strides)))
        return _PLAIN[name](**given)

    return build


def _resize(name: str) -> Callable[..., Expr]:
    order = """data size roi layout method coordinate_transformation_mode rounding_method
        cubic_alpha cubic_exclude extrapolation_value out_dtype"""
    later = _function(name, order)

    def resize(*args: Any, **kwargs: Any) -> Expr:
        """Resize images. After TVM 0.8, `roi` came before `layout`."""
        is_later = len(args) > 2 and not isinstance(args[2], str)
        return (later if is_later else _PLAIN[name])(*args, **kwargs)

    return resize


def _parts(matrix: Any) -> list[Any]:
    """Return the data, indices and indptr of a sparse matrix, which has or lists them."""
    if hasattr(matrix, "indptr"):
        return [matrix.data, matrix.indices, matrix.indptr]
    return [matrix[i] for i in range(3)]


def _sparse_dense(dense_mat: Any, sparse_mat: Any, sparse_lhs: bool = False) -> Expr:
    return _PLAIN["nn.sparse_dense"](dense_mat, *_parts(sparse_mat), sparse_lhs)


def _segment_sum(data: Any, segment_ids: Any, num_segments: Any = None) -> Expr:
    count = _PLAIN["max"](segment_ids) + 1 if num_segments is None else num_segments
    return _PLAIN["segment_sum"](data, segment_ids, count)


def _fill_rows(
    sparse_indices: Any, sparse_values: Any, dense_shape: Any, default_value: Any
) -> Expr:
    rows = _PLAIN["take"](dense_shape, expr.const(0))
    return _PLAIN["sparse_fill_empty_rows"](sparse_indices, sparse_values, default_value, rows)


def _dense_pack(
    data: Any, weight: Any, weight_layout: str = "NC", units: Any = None, out_dtype: Any = ""
) -> Expr:
    plain = _PLAIN["layout_transform"](weight, weight_layout, "NC")
    return _PLAIN["nn.dense"](data, plain, units, out_dtype)


def on_device(data: Any, device: Any, is_fixed: bool = False, **_: Any) -> Expr:
    """Put the operator that makes `data` on a device."""
    return annotation.on_device(data, nd.device(device))


def device_copy(data: Any, src_dev: Any, dst_dev: Any) -> Expr:
    return annotation.device_copy(data, nd.device(src_dev), nd.device(dst_dev))


def _unmarked(data: Any, *_: Any, **__: Any) -> Expr:
    """Return an expression as it is. The compiler decides what to fuse and what to keep."""
    return expr.as_expr(data)


_blocked = _function("nn.conv2d", "data kernel=weight", data_layout="NCHW8c")
_BYOC = "place the operators on a device with on_device"
FUNCTIONS: Mapping[str, Callable[..., Any]] = _PLAIN | {
    **{f"image.resize{n}d": _resize(f"image.resize{n}d") for n in "123"},
    **{name: _strided(name) for name in ("strided_set", "strided_slice")},
    "annotation.checkpoint": _unmarked,
    "annotation.compiler_begin": names.refusal("compiler_begin", _BYOC),
    "annotation.compiler_end": names.refusal("compiler_end", _BYOC),
    "annotation.on_device": on_device,
    "annotation.stop_fusion": _unmarked,
    "device_copy": device_copy,
    "image.resize": _PLAIN["image.resize2d"],
    "nn.contrib_conv2d_nchwc": _blocked,
    "nn.contrib_dense_pack": _dense_pack,
    "nn.contrib_depthwise_conv2d_nchwc": _blocked,
    "nn.fast_softmax": _PLAIN["nn.softmax"],
    "nn.sparse_add": lambda dense_mat, sparse_mat: _PLAIN["nn.sparse_add"](
        dense_mat, *_parts(sparse_mat)
    ),
    "nn.sparse_dense": _sparse_dense,
    "nn.sparse_transpose": lambda x: _PLAIN["nn.sparse_transpose"](*_parts(x)),
    "segment_sum": _segment_sum,
    "sparse_fill_empty_rows": _fill_rows,
    "trunc_divide": _PLAIN["divide"],
    "trunc_mod": _PLAIN["mod"],
}


def under(prefix: str) -> dict[str, Callable[..., Any]]:
    """Return the functions of one of Relay's modules, such as "nn", or with "" its own."""
    parts = ((name.rpartition("."), function) for name, function in FUNCTIONS.items())
    return {name: function for (home, _, name), function in parts if home == prefix}
