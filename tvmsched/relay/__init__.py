"""Relay's way of writing graphs, and of annotating them for mixed devices."""

from tvmsched.frontends.ops import maths as _maths
from tvmsched.frontends.ops import transform as _transform
from tvmsched.frontends.ops.maths import *  # noqa: F403
from tvmsched.frontends.ops.transform import *  # noqa: F403
from tvmsched.frontends.relay.annotation import device_copy
from tvmsched.frontends.relay.expr import (
    Call,
    Constant,
    Expr,
    Function,
    FuncType,
    TensorType,
    Tuple,
    TupleGetItem,
    TupleType,
    Var,
    const,
    var,
)
from tvmsched.relay import annotation, backend, graph_executor, ir_pass, nn
from tvmsched.relay import graph_executor as graph_runtime
from tvmsched.relay.graph_executor import GraphModule, build, build_config
from tvmsched.relay.ir_pass import alpha_equal, free_vars, infer_type, rewrite_annotated_ops

__all__ = [
    "Call",
    "Constant",
    "Expr",
    "FuncType",
    "Function",
    "GraphModule",
    "TensorType",
    "Tuple",
    "TupleGetItem",
    "TupleType",
    "Var",
    "alpha_equal",
    "annotation",
    "backend",
    "build",
    "build_config",
    "const",
    "device_copy",
    "free_vars",
    "graph_executor",
    "graph_runtime",
    "infer_type",
    "ir_pass",
    "nn",
    "rewrite_annotated_ops",
    "var",
]
__all__ += _maths.__all__
__all__ += _transform.__all__
