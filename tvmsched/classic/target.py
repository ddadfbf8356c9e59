"""A Target says what to compile for. In its `with` block it is the current one."""

from __future__ import annotations

import contextvars
import json
import shlex
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from tvmsched.classic.nd import DEVICE_TYPES
from tvmsched.errors import DeviceError

__all__ = ["Target", "arm_cpu", "create", "cuda", "intel_graphics", "mali", "rocm", "target"]

_HOSTS = ("llvm", "c", "stackvm")
_LIMITS = {
    "cuda": {"max_num_threads": 1024, "thread_warp_size": 32},
    "opencl": {"max_num_threads": 256, "thread_warp_size": 1},
}
# The other options chose among libraries and schedules, which are no longer choices.
_OBEYED = {"llvm": ("mcpu", "mtriple", "target", "mattr", "system-lib"), "cuda": ("arch",)}
_entered = contextvars.ContextVar[tuple["Target", ...]]("targets", default=())


def _options(words: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for before, word in zip(["", *words], words, strict=False):
        if word.startswith("-"):
            key, has_value, value = word.lstrip("-").partition("=")
            options[key] = value if has_value else True
        else:
            options[before.lstrip("-")] = word
    return {k: int(x) if isinstance(x, str) and x.isdecimal() else x for k, x in options.items()}


class Target:
    """A Target is made from a string such as "llvm -mcpu=skylake", a dictionary or another."""

    def __init__(self, target: Any, host: Any = None) -> None:
        if isinstance(target, Target):
            target = {**target.export(), "host": target.host}
        elif isinstance(target, str) and target.lstrip().startswith("{"):
            target = json.loads(target)
        elif isinstance(target, str):
            kind, *words = shlex.split(target) or [""]
            target = {"kind": kind, **_options(words)}
        if not isinstance(target, Mapping) or target.get("kind") not in DEVICE_TYPES:
            raise DeviceError(f"unknown target {target!r}: use llvm, opencl or cuda")
        name: Any = {"cpu": "llvm", "gpu": "cuda", "cl": "opencl"}.get(
            target["kind"], target["kind"]
        )
        self.kind = SimpleNamespace(name=name, device_type=DEVICE_TYPES[name])
        self.attrs = {k: x for k, x in target.items() if k not in ("kind", "host")}
        self.host: Target | None = None
        if host := host or target.get("host"):
            self.host = Target(host)

    def _listed(self, option: str) -> list[str]:
        value = self.attrs.get(option, ())
        return value.split(",") if isinstance(value, str) else list(value)

    @property
    def keys(self) -> list[str]:
        """Return the families that the target belongs to, the narrowest first."""
        usual = ["cpu"] if self.kind.name in _HOSTS else [self.kind.name, "gpu"]
        return list(dict.fromkeys([*self._listed("keys"), *self._listed("device"), *usual]))

    def _limit(self, name: str) -> int:
        return int(self.attrs.get(name, _LIMITS.get(self.kind.name, {}).get(name, 1)))

    libs = property(lambda self: self._listed("libs"))
    mattr = property(lambda self: self._listed("mattr"))
    mcpu = property(lambda self: self.attrs.get("mcpu", ""))
    arch = property(lambda self: self.attrs.get("arch", ""))
    model = property(lambda self: self.attrs.get("model", "unknown"))
    device_name = property(lambda self: self.attrs.get("device", ""))
    max_num_threads = property(lambda self: self._limit("max_num_threads"))
    thread_warp_size = property(lambda self: self._limit("thread_warp_size"))

    def export(self) -> dict[str, Any]:
        return {"kind": self.kind.name, **self.attrs}

    def with_host(self, host: Any = None) -> Target:
        return Target(self, host)

    def _words(self, keys: Any) -> str:
        given = ((key, self.attrs[key]) for key in keys if self.attrs.get(key, False) is not False)
        values = ((k, ",".join(x) if isinstance(x, list | tuple) else x) for k, x in given)
        return "".join(f" -{k}" if x is True else f" -{k}={x}" for k, x in values)

    def __repr__(self) -> str:
        return self.kind.name + self._words(self.attrs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and self.export() == other.export()

    def __hash__(self) -> int:
        return hash(self.kind.name)

    def __enter__(self) -> Target:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        if not (_entered.get() or allow_none):
            raise DeviceError('there is no current target: use `with tvm.target.Target("llvm"):`')
        return next(reversed(_entered.get()), None)

    @staticmethod
    def list_kinds() -> list[str]:
        return ["llvm", "cuda", "opencl"]

    @staticmethod
    def check_and_update_host_consist(target: Any, host: Any = None) -> tuple[Target, Any]:
        joined = Target(target, host)
        return joined, joined.host


def spelled(given: Any) -> str:
    """Return a target, by default the current one, as the compiler takes it."""
    found = Target(given or Target.current() or "llvm")
    name = "llvm" if found.kind.name == "stackvm" else found.kind.name
    return name + found._words(_OBEYED.get(name, ()))


def _preset(words: str) -> Callable[..., Target]:
    def make(model: str = "unknown", options: Any = None, **named: Any) -> Target:
        more = [options] if isinstance(options, str) else options or []
        more = [*more, *(f"-{key}={value}" for key, value in named.items() if value)]
        return Target(" ".join([words, f"-model={model}", *more]))

    return make


create = Target
cuda, rocm, arm_cpu = _preset("cuda"), _preset("rocm"), _preset("llvm -device=arm_cpu")
mali, intel_graphics = _preset("opencl -device=mali"), _preset("opencl -device=intel_graphics")
target = SimpleNamespace(Target=Target)
