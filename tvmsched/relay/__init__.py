"""This package offers Relay's way of writing graphs, and of annotating them for mixed devices."""

from tvmsched.frontends.relay import operators as _operators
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
from tvmsched.frontends.relay.operators import *  # noqa: F403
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
__all__ += _operators.__all__
