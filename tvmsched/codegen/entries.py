"""This module reads a function's parameters and its launches off the host code, as plain data."""

from __future__ import annotations

from typing import Any

from tvm import tirx
from tvm.tirx import Expr, Var

from schedules.lowered import Lowered, product
from topi_ext import expr
from tvmsched.errors import ScheduleError
from tvmsched.runtime.formats.library import Entry, Parameter
from tvmsched.runtime.plan import sizes


def describe(lowered: Lowered, host: tirx.PrimFunc, with_launches: bool) -> Entry:
    return _Describer(lowered, host).entry(with_launches)


class _Describer:
    def __init__(self, lowered: Lowered, host: tirx.PrimFunc) -> None:
        self._lowered, self._host = lowered, host
        self._sizes: dict[Var, sizes.Size] = {}

    def _size(self, node: Expr) -> sizes.Size:
        if type(node) is Var:
            # Variables may share a name.
            taken = list(self._sizes.values())
            names = (node.name + "'" * primes for primes in range(len(taken) + 1))
            return self._sizes.setdefault(node, next(name for name in names if name not in taken))
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return node.value
        if type(node) is tirx.Cast:
            return self._size(node.value)
        if type(node).__name__ not in sizes.OPERATIONS:
            raise ScheduleError(f"{self._lowered.name}: the size {node} is not plain arithmetic")
        return [type(node).__name__, self._size(node.a), self._size(node.b)]

    def entry(self, with_launches: bool) -> Entry:
        parameters = [
            Parameter(
                x.name,
                x.dtype,
                None,
                [list(map(self._size, shape)) for shape in x.sizes],
                list(map(self._size, x.var.strides)),
                x.written,
            )
            if x.sizes
            else Parameter(x.name, x.dtype, self._size(x.var))
            for x in self._lowered.parameters
        ]
        return Entry(self._lowered.name, parameters, *(self._launches() if with_launches else ()))

    def _launches(self) -> tuple[list[sizes.Size], list[dict[str, Any]]]:
        memory = {var: number for number, var in enumerate(self._host.params)}
        temporaries: list[sizes.Size] = []
        launches = []

        def argument(value: Expr) -> tuple[Any, str | None]:
            if expr.is_call(value, "tirx.buffer_data"):
                return memory[value.args[0]], None
            return self._size(value), expr.dtype_of(value)

        for statement in tirx.stmt_list(self._host.body):
            if isinstance(statement, tirx.AllocBuffer):
                buffer = statement.buffer
                memory[buffer] = len(self._host.params) + len(temporaries)
                temporaries.append(
                    self._size(product(buffer.shape) * expr.element_bytes(str(buffer.dtype)))
                )
            elif isinstance(statement, tirx.DeclBuffer):
                memory[statement.buffer] = argument(statement.data)[0]
            elif isinstance(statement, tirx.Bind):
                self._sizes[statement.var] = self._size(statement.value)
            elif (
                isinstance(statement, tirx.Evaluate) and expr.constant(statement.value) is not None
            ):
                continue
            elif isinstance(statement, tirx.Evaluate) and expr.is_call(
                statement.value, "tirx.call_ffi_kernel"
            ):
                name, *values = statement.value.args
                tags = list(map(str, statement.value.attrs.launch_params))
                count = len(values) - len(tags)
                extents = dict(zip(tags, map(self._size, values[count:]), strict=True))
                launch = {
                    "kernel": str(name.value),
                    "arguments": list(map(argument, values[:count])),
                }
                for key, tag in (("blocks", "blockIdx"), ("threads", "threadIdx")):
                    launch[key] = [extents.get(f"{tag}.{axis}", 1) for axis in "xyz"]
                launches.append(launch)
            else:
                what = type(statement).__name__
                raise ScheduleError(f"{self._lowered.name}: OpenCL runs no {what} outside a kernel")
        return temporaries, launches
