"""This module offers tensor expressions and their schedules, on classic tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te

from schedules.stages import schedule as _schedule
from schedules.stages.stage import Stage
from tvmsched.classic import names, tir
from tvmsched.classic.tensors import lifted


def _scope(scope: str) -> str:
    """Return a scope that we have. A warp's memory, and a block's dynamic memory, are shared."""
    return "shared" if scope in ("warp", "shared.dyn") else scope or "global"


class Schedule(_schedule.Schedule):
    @lifted
    def cache_read(self, tensor: te.Tensor, scope: str, readers: Any) -> te.Tensor:
        return super().cache_read(tensor, _scope(scope), readers)

    @lifted
    def cache_write(self, tensor: Any, scope: str) -> Any:
        return super().cache_write(tensor, _scope(scope))

    rfactor = lifted(_schedule.Schedule.rfactor)

    @property
    def outputs(self) -> list[Any]:
        return list(dict.fromkeys(x.op for x in self._outputs))

    def normalize(self) -> Schedule:
        return self


def create_schedule(ops: Any) -> Schedule:
    return Schedule(ops)


@lifted
def placeholder(shape: Any, dtype: Any = None, name: str = "placeholder") -> te.Tensor:
    shape = shape if isinstance(shape, Sequence) else [shape]
    return te.placeholder(shape, names.dtype_of(dtype), name)


@dataclass(frozen=True)
class TensorIntrin:
    """An intrinsic says how to compute `op`. `tensorize` accepts it, and compiles `op` itself."""

    op: Any
    name: str

    __call__ = names.refusal("calls of an intrinsic", "write its formula in te.compute")


def decl_tensor_intrin(
    op: Any, fcompute: Any, name: str = "tensor_intrin", **_: Any
) -> TensorIntrin:
    return TensorIntrin(op, name)


_MEMBERS = names.public(te) | {
    **{name: lifted(getattr(te, name)) for name in ("compute", "extern", "scan")},
    **{x.__name__: x for x in (Schedule, Stage, TensorIntrin, create_schedule, decl_tensor_intrin)},
    "gradient": names.refusal("te.gradient", "use the gradients of tvmsched.tc or tvmsched.eager"),
    "placeholder": placeholder,
    "round": tir.round,
    "size_var": te.var,
}
vars().update(_MEMBERS)
operation, schedule, tensor = (
    names.namespace(f"te.{name}", **_MEMBERS) for name in ("operation", "schedule", "tensor")
)
hybrid = names.left_out("te.hybrid", "write the loops with tir.ir_builder, in a te.extern")
__all__ = [*_MEMBERS, "hybrid", "operation", "schedule", "tensor"]
