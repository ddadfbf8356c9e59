"""These helpers give things the names, and the places, that they had in classic TVM."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from tvmsched.errors import UnsupportedError

ROOT = "tvmsched.classic"


def public(home: object) -> dict[str, Any]:
    """Return what a module offers: its `__all__`, or else its functions and classes."""
    if hasattr(home, "__all__"):
        return {name: getattr(home, name) for name in home.__all__}
    return {name: x for name, x in vars(home).items() if name[0] != "_" and callable(x)}


def namespace(path: str, *homes: object, **members: Any) -> Any:
    """Return a module that can be imported by `path`, with all that `homes` offer and `members`."""
    module = sys.modules[f"{ROOT}.{path}"] = types.ModuleType(f"{ROOT}.{path}")
    offered = {name: x for home in homes for name, x in public(home).items()} | members
    vars(module).update(offered, __all__=sorted(offered))
    return module


def refusal(name: str, instead: str) -> Callable[..., Any]:
    """Return a function that says that `name` is left out, and what to use `instead`."""

    def refuse(*_: Any, **__: Any) -> Any:
        raise UnsupportedError(f"tvmsched.classic leaves out {name}: {instead}")

    return refuse


class _Absent:
    """This stands for a part of a module that is left out. It can be named, but not used."""

    def __init__(self, refuse: Callable[..., Any]) -> None:
        self._refuse = self.__mro_entries__ = refuse

    def __call__(self, *_: Any, **__: Any) -> Any:
        return self._refuse()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self


def left_out(path: str, instead: str) -> Any:
    """Return a module that can be imported, but whose functions and classes refuse any use.

    Reading an attribute can't be refused, since `pickle` and `inspect` look through every module.
    """
    absent = _Absent(refusal(path, instead))

    def attribute(name: str) -> Any:
        is_importing = sys._getframe(1).f_code.co_name == "_find_and_load_unlocked"
        return absent() if is_importing and name == "__path__" else absent.__getattr__(name)

    module = namespace(path)
    module.__getattr__ = attribute
    return module


def alias(name: str, make: Callable[..., Any], test: type | Callable[[object], bool]) -> Any:
    """Return a class whose call is `make`, and whose instances are a class's or pass a test."""

    def holds(_: type, value: object) -> bool:
        return isinstance(value, test) if isinstance(test, type) else test(value)

    methods = {"__instancecheck__": holds, "__call__": lambda _, *x, **y: make(*x, **y)}
    return type("Alias", (type,), methods)(name, (), {"__doc__": make.__doc__})


def renames(order: str) -> dict[str, str]:
    """Map the classic parameters in `order` to ours. One that differs is written `old=new`."""
    return {x.partition("=")[0]: x.rpartition("=")[2] for x in order.split()}


def dtype_of(dtype: Any) -> Any:
    """Return a dtype as NumPy knows it. To TVM, a kind with no width has 32 bits."""
    return f"{dtype}32" if isinstance(dtype, str) and dtype in ("int", "uint", "float") else dtype
