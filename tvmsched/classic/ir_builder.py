"""The IR builder writes the loops of a `te.extern`, a statement at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import ir, tirx
from tvm.tirx import Expr, ForKind, Stmt, Var

from schedules.loops import Loops
from schedules.lowered import product
from topi_ext import expr
from tvmsched.errors import ScheduleError

__all__ = ["BufferVar", "IRBuilder", "create"]

_KINDS = {"serial": ForKind.SERIAL, "parallel": ForKind.PARALLEL}
_KINDS |= {"vectorize": ForKind.VECTORIZED, "unroll": ForKind.UNROLLED}
_LAUNCHES = ("thread_extent", "virtual_thread")


def _expression(value: Any, dtype: str | None = None) -> Expr:
    if isinstance(value, tirx.IterVar):
        return value.var
    if isinstance(value, bool | int | float) and dtype:
        return tirx.const(value, dtype)
    return value.asobject() if hasattr(value, "asobject") else tirx.convert(value)


class BufferVar:
    """A BufferVar reads and writes a buffer, by one flat index or by one for each axis."""

    def __init__(self, loops: Loops, buffer: Var, shape: Sequence[Any]) -> None:
        self._loops, self._buffer, self._shape = loops, buffer, list(shape)
        self.dtype = str(buffer.dtype)

    def _indices(self, given: Any) -> list[Expr]:
        at = [_expression(x) for x in (given if isinstance(given, tuple) else [given])]
        if len(at) not in (1, len(self._shape)):
            raise ScheduleError(f"{self._buffer.name} takes 1 or {len(self._shape)} indices")
        flat = at[0] if at else tirx.const(0)
        for index, size in zip(at[1:], self._shape[1:], strict=False):
            flat = flat * size + index
        # The buffer is dense, so an index on its last axis alone is an offset from its start.
        return [*[tirx.const(0)] * (len(self._buffer.shape) - 1), flat][: len(self._buffer.shape)]

    def __getitem__(self, index: Any) -> Expr:
        return tirx.BufferLoad(self._buffer, self._indices(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        if (dtype := expr.dtype_of(value := _expression(value, self.dtype))) != self.dtype:
            raise ScheduleError(f"{self._buffer.name} holds {self.dtype}, not {dtype}: use astype")
        self._loops.emit(tirx.BufferStore(self._buffer, value, self._indices(index)))

    def asobject(self) -> Expr:
        return self._buffer.data


class IRBuilder:
    """Statements go in order into the innermost open scope, and `get` returns them all."""

    def __init__(self) -> None:
        self._loops = Loops()
        # An attribute lasts to the end of its scope, so each scope has those that it must close.
        self._scopes = [contextlib.ExitStack()]

    @contextlib.contextmanager
    def _scope(self, block: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
        with block, contextlib.ExitStack() as inside:
            self._scopes.append(inside)
            yield
            self._scopes.pop()

    def _wrapped(self, wrap: Callable[[Stmt], Stmt]) -> contextlib.AbstractContextManager[None]:
        return self._scope(self._loops.block(wrap))

    def emit(self, stmt: Any) -> None:
        self._loops.emit(stmt)

    def scope_attr(self, node: Any, attr_key: str, value: Any) -> None:
        """Launch the rest of the scope on GPU threads. Any other attribute is an ignored hint."""
        if attr_key in _LAUNCHES:
            extent = _expression(value).astype(expr.dtype_of(node.var))
            domain = ir.Range(tirx.const(0, expr.dtype_of(extent)), extent)
            axis = tirx.IterVar(domain, node.var, node.iter_type, node.thread_tag)
            block = self._loops.block(lambda body: tirx.AttrStmt(axis, attr_key, extent, body))
            self._scopes[-1].enter_context(block)

    @contextlib.contextmanager
    def for_range(
        self,
        begin: Any,
        end: Any,
        name: str = "i",
        dtype: str | None = None,
        kind: str = "serial",
        for_type: str | None = None,
    ) -> Iterator[Var]:
        if (kind := for_type or kind) not in _KINDS:
            raise ScheduleError(f"a loop is one of {', '.join(_KINDS)}, not {kind!r}")
        begin, end = _expression(begin), _expression(end)
        var = Var(name, dtype := dtype or expr.dtype_of(end - begin))
        bounds = begin.astype(dtype), (end - begin).astype(dtype)
        with self._wrapped(lambda body: tirx.For(var, *bounds, _KINDS[kind], body)):
            yield var

    def while_loop(self, condition: Any) -> contextlib.AbstractContextManager[None]:
        return self._scope(self._loops.repeat_while(_expression(condition)))

    def if_scope(self, cond: Any) -> contextlib.AbstractContextManager[None]:
        return self._scope(self._loops.when(_expression(cond, "bool").astype("bool")))

    def else_scope(self) -> contextlib.AbstractContextManager[None]:
        if not self._loops.follows_if():
            raise ScheduleError("an else_scope must come straight after an if_scope")
        return self._scope(self._loops.otherwise())

    def new_scope(self) -> contextlib.AbstractContextManager[None]:
        return self._wrapped(lambda body: body)

    def let(self, var_name: str, value: Any) -> Var:
        var = Var(var_name, expr.dtype_of(value := _expression(value)))
        self._loops.emit(tirx.Bind(var, value))
        return var

    def allocate(self, dtype: str, shape: Any, name: str = "buf", scope: str = "") -> BufferVar:
        shape = [_expression(x) for x in (shape if isinstance(shape, Sequence) else [shape])]
        scope = "shared" if scope.startswith(("shared", "warp")) else scope or "global"
        buffer = self._loops.allocate(expr.buffer(name, product(shape), str(dtype), scope))
        return BufferVar(self._loops, buffer, shape)

    def buffer_ptr(self, buf: Var, shape: Any = None) -> BufferVar:
        return BufferVar(self._loops, buf, buf.shape if shape is None else shape)

    def likely(self, expr: Any) -> Expr:
        return _expression(expr)

    def get(self) -> Stmt:
        if len(self._scopes) > 1:
            raise ScheduleError("get() must come after every scope has ended")
        self._scopes[0].close()
        return self._loops.finish()


create = IRBuilder
