"""This package runs programs that were written for TVM 0.8, with only their imports changed.

from tvmsched import classic as tvm
from tvmsched.classic import relay, te, topi

It is a layer of names over tvmsched's compiler and executor, and it changes nothing in `tvm`.
"""

from __future__ import annotations

import sys
from typing import Any

import tvm

from tvmsched import errors
from tvmsched.classic import (
    contrib,
    driver,
    ir,
    names,
    nd,
    relay,
    runtime,
    target,
    te,
    testing,
    tir,
    topi,
    transform,
)
from tvmsched.classic.driver import build, lower
from tvmsched.classic.ir import IRModule
from tvmsched.classic.nd import *  # noqa: F403

TVMError, DataType = errors.Error, tvm.DataType
get_global_func, register_func = tvm.get_global_func, runtime.register_func


def _pass_instrument(pi_cls: Any = None) -> Any:
    """Return a class as it is. A PassContext calls whichever of an instrument's methods exist."""
    return pi_cls or _pass_instrument


_ERRORS = {
    **dict.fromkeys(("InternalError", "OpError", "TVMError"), errors.Error),
    **dict.fromkeys(("DiagnosticError", "OpAttributeInvalid"), errors.ModelError),
    **dict.fromkeys(("OpAttributeUnImplemented", "OpNotImplemented"), errors.UnsupportedError),
}
error = names.namespace("error", **_ERRORS)
_ffi = names.namespace("_ffi", base=names.namespace("_ffi.base", **_ERRORS), **_ERRORS)
arith = names.namespace("arith", tvm.sym)
instrument = names.namespace("instrument", PassInstrument=object, pass_instrument=_pass_instrument)
vars(driver)["build_module"] = names.namespace("driver.build_module", driver)
vars(ir).update(
    PrimExpr=vars(tir)["PrimExpr"],
    TensorType=vars(relay)["TensorType"],
    instrument=instrument,
    module=names.namespace("ir.module", IRModule=IRModule),
    transform=transform,
)
sys.modules.update({f"{ir.__name__}.instrument": instrument, f"{ir.__name__}.transform": transform})

_TUNING = "nothing needs tuning, so just build; or use tvmsched.tune"
auto_scheduler, autotvm, meta_schedule = (
    names.left_out(name, _TUNING) for name in ("auto_scheduler", "autotvm", "meta_schedule")
)
micro = names.left_out("micro", "tvmsched compiles for x86-64 and aarch64 hosts, CUDA and OpenCL")
parser = names.left_out("parser", "build the function with relay's operators")
rpc = names.left_out("rpc", 'use a remote device of tvmsched, such as "rpc://host:port/cpu:0"')

__all__ = [
    "DataType", "IRModule", "TVMError", "arith", "auto_scheduler", "autotvm", "build", "contrib",
    "driver", "error", "get_global_func", "instrument", "ir", "lower", "meta_schedule", "micro",
    "nd", "parser", "register_func", "relay", "rpc", "runtime", "target", "te", "testing", "tir",
    "topi", "transform",
]  # fmt: skip
__all__ += [name for name in nd.__all__ if name not in ("NDArray", "array", "empty", "from_dlpack")]
