"""Two operators of our own domain reach what Relay has and ONNX lacks.

Library is one of the tensor expressions listed here. Padded is an ONNX operator whose results'
lengths depend on the data, but it gives them at their greatest length, and then the true one.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from tvm import topi

from topi_ext import detection, sparse_layers
from tvmsched.frontends.onnx.node import CONVERTERS, Node, Prefix, converts

_HOMES = {
    detection: """all_class_non_max_suppression get_valid_counts multibox_prior
        multibox_transform_loc non_max_suppression proposal reorg""",
    sparse_layers: "sparse_add sparse_dense sparse_transpose",
    topi: "left_shift reinterpret right_shift",
    topi.image: "affine_grid crop_and_resize dilation2d_nchw",
    topi.nn: """adaptive_pool adaptive_pool1d adaptive_pool3d bitpack conv correlation_nchw
        dilate pool1d pool2d pool3d pool_grad""",
    topi.vision: "roi_align_nchw roi_pool_nchw",
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(home, name) for home, names in _HOMES.items() for name in names.split()
}


@converts("Library")
def _library(node: Node) -> Any:
    node.require(node.get("function") in _FUNCTIONS, f"there is no {node.get('function')!r}")
    return node.te(
        _FUNCTIONS[node.get("function")], *node.every(), **json.loads(node.get("options"))
    )


@converts("Padded")
def _padded(node: Node) -> list[Any]:
    node.require(node.get("function") in ("NonZero", "Unique"), "it takes NonZero or Unique")
    results = CONVERTERS[node.get("function")](node)
    results = results if isinstance(results, list) else [results]
    return [*(x.padded if isinstance(x, Prefix) else x for x in results), results[0].count]
