"""The loops of a `te.extern`, written by hand over buffers of their own, are spliced in here."""

from __future__ import annotations

from collections.abc import Mapping

import tvm_ffi
from tvm import te, tirx
from tvm.tirx import Stmt, Var

from schedules.loops import Loops
from schedules.lowered import HAND_WRITTEN, Parameters
from schedules.stages.schedule import as_tensors
from topi_ext import tensors
from tvmsched.errors import ScheduleError


def splice(op: te.ExternOp, parameters: Parameters, stored: Mapping[tensors.Key, Var]) -> Stmt:
    operands = zip(
        (*op.inputs, *as_tensors(op)),
        (*op.input_placeholders, *op.output_placeholders),
        strict=True,
    )
    strided = {key for key, buffer in parameters.buffers.items() if buffer.strides}
    body = Loops()
    for tensor, placeholder in operands:
        if tensors.key(tensor) not in stored or tensors.key(tensor) in strided:
            raise ScheduleError(f"stage {op.name} needs {tensor.name} stored, and with no strides")
        body.alias(placeholder, stored[tensors.key(tensor)])

    def unmarked(scope: tirx.AttrStmt) -> Stmt:
        return scope.body if scope.attr_key == "pragma_scope" else scope  # LLVM would warn

    body.emit(tvm_ffi.structural_map(op.body, (tirx.AttrStmt, unmarked)))
    return tirx.AttrStmt(0, HAND_WRITTEN, tirx.const(1), body.finish())
