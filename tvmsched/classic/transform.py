"""A pass maps a module to a module. A PassContext holds the options of passes and of builds."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tvmsched.classic.ir import IRModule
from tvmsched.errors import ModelError

__all__ = ["ModulePass", "Pass", "PassContext", "PassInfo", "PrintIR", "Sequential", "module_pass"]

_entered = contextvars.ContextVar[tuple["PassContext", ...]]("pass contexts", default=())


class PassContext:
    """A build optimises fully at any `opt_level`, which only decides what a Sequential runs."""

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Iterable[str] | None = None,
        disabled_pass: Iterable[str] | None = None,
        instruments: Iterable[Any] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.opt_level, self.config = opt_level, dict(config or {})
        self.required_pass, self.disabled_pass = (
            list(required_pass or ()),
            list(disabled_pass or ()),
        )
        self.instruments = list(instruments or ())

    def _tell(self, event: str, *args: Any) -> list[Any]:
        return [getattr(x, event)(*args) for x in self.instruments if hasattr(x, event)]

    def __enter__(self) -> PassContext:
        self._tell("enter_pass_ctx")
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])
        self._tell("exit_pass_ctx")

    @staticmethod
    def current() -> PassContext:
        return next(reversed(_entered.get()), None) or PassContext()


@dataclass(frozen=True)
class PassInfo:
    opt_level: int
    name: str
    required: Any = ()


class Pass:
    """A pass is called on a module, and leaves that one as it was."""

    def __init__(self, run: Callable[[IRModule, PassContext], Any], info: PassInfo) -> None:
        self._run, self.info = run, info

    def __call__(self, mod: IRModule) -> IRModule:
        if not isinstance(mod, IRModule):
            raise ModelError(f"{self.info.name} takes a module, as from IRModule.from_expr(expr)")
        context = PassContext.current()
        is_required = self.info.name in context.required_pass
        if not (is_required or all(context._tell("should_run", mod, self.info))):
            return mod
        context._tell("run_before_pass", mod, self.info)
        result = self._run(IRModule(mod.functions), context)
        if not isinstance(result, IRModule):
            raise ModelError(f"{self.info.name} must return a module, not {type(result).__name__}")
        context._tell("run_after_pass", result, self.info)
        return result


ModulePass = Pass


class Sequential(Pass):
    """This runs passes in turn, but for those that the context disables or its level excludes."""

    def __init__(
        self,
        passes: Iterable[Pass] | None = None,
        opt_level: int = 0,
        name: str = "sequential",
        required: Any = None,
    ) -> None:
        self.passes = list(passes or ())
        super().__init__(self._each, PassInfo(opt_level, name, required or ()))

    def _each(self, mod: IRModule, context: PassContext) -> IRModule:
        for each in (x for x in self.passes if x.info.name not in context.disabled_pass):
            if each.info.name in context.required_pass or each.info.opt_level <= context.opt_level:
                mod = each(mod)
        return mod


def decorator(method: str, adapt: Callable[[Any], Any]) -> Callable[..., Any]:
    """Return what makes passes of a function, or of a class that has `method`."""

    def make(
        pass_func: Any = None, opt_level: int = 0, name: str | None = None, required: Any = None
    ) -> Any:
        if pass_func is None:
            return functools.partial(make, opt_level=opt_level, name=name, required=required)
        info = PassInfo(opt_level, name or pass_func.__name__, required or ())
        if not isinstance(pass_func, type):
            return Pass(adapt(pass_func), info)

        def start(self: Any, *args: Any, **kwargs: Any) -> None:
            pass_func.__init__(self, *args, **kwargs)  # type: ignore[misc]
            Pass.__init__(self, adapt(getattr(self, method)), info)

        return type(pass_func.__name__, (Pass, pass_func), {"__init__": start})

    return make


module_pass = decorator("transform_module", lambda run: run)


def PrintIR(header: str = "", show_meta_data: bool = False) -> Pass:
    def run(mod: IRModule, _: PassContext) -> IRModule:
        print(header, mod, sep="\n")
        return mod

    return Pass(run, PassInfo(0, "PrintIR"))
