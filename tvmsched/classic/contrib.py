"""This module offers the parts of `tvm.contrib` that programs use around a build."""

from __future__ import annotations

import dataclasses
from typing import Any

from tvm.contrib import pickle_memoize as _memoize
from tvm.support import cc as _cc
from tvm.support import clang as _clang
from tvm.support import nvcc as _nvcc
from tvm.support import utils as _utils

from topi_ext import sparse as _sparse
from tvmsched.classic import driver, executors, names
from tvmsched.classic.tensors import lifted


def _placeholder(
    shape: Any,
    nonzeros: Any = None,
    dtype: Any = None,
    name: str = "placeholder",
    stype: Any = None,
) -> Any:
    made = _sparse.placeholder(shape, nonzeros, dtype or "float32", name)
    parts = lifted(lambda: (made.data, made.indices, made.indptr))()
    return dataclasses.replace(made, **dict(zip(("data", "indices", "indptr"), parts, strict=True)))


def _array(source_array: Any, device: Any = None, shape: Any = None, stype: Any = None) -> Any:
    return _sparse.array(source_array, device or "cpu", shape)


def _executor(path: str) -> Any:
    return names.namespace(
        f"contrib.{path}", GraphModule=executors.GraphModule, create=executors.create
    )


_LIBRARIES = "cblas cublas cudnn miopen mkl mkldnn nnpack rocblas thrust"
_MODULES = {
    "cc": names.namespace("contrib.cc", _cc, create_shared=driver.create_shared),
    "clang": names.namespace("contrib.clang", _clang),
    "debugger": names.namespace(
        "contrib.debugger",
        **{x: _executor(f"debugger.{x}") for x in ("debug_executor", "debug_runtime")},
    ),
    "nvcc": names.namespace("contrib.nvcc", _nvcc),
    "pickle_memoize": names.namespace("contrib.pickle_memoize", _memoize),
    "sparse": names.namespace("contrib.sparse", array=_array, placeholder=_placeholder),
    **{x: _executor(x) for x in ("graph_executor", "graph_runtime")},
    **{x: names.namespace(f"contrib.{x}", _utils) for x in ("util", "utils")},
    **{
        x: names.left_out(f"contrib.{x}", "use TOPI's operator, with any schedule_* function")
        for x in _LIBRARIES.split()
    },
}
vars().update(_MODULES)
__all__ = list(_MODULES)
