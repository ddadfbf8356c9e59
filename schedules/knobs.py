"""Knobs are the choices that a tuner may make in place of a schedule's rules."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
Config = Mapping[str, Any]
"""A config gives a value for each knob that is not left to the rules."""
Space = dict[str, list[Any]]
"""A space lists the values that each knob may take."""

_current = contextvars.ContextVar[tuple[Config, Space] | None]("knobs", default=None)


def choose(name: str, default: T, options: Iterable[T]) -> T:
    """Return the tuner's value for a knob, or else `default`.

    Every option must give the right answer. All of a kernel's nests share a knob's value.
    """
    if (current := _current.get()) is None:
        return default
    (config, space), options = current, list(options)
    plain = [list(x) if isinstance(x, tuple) else x for x in options]  # as JSON has them
    space[name] = space.get(name, []) + [x for x in plain if x not in space.get(name, ())]
    return options[plain.index(config[name])] if config.get(name) in plain else default


@contextlib.contextmanager
def set_to(config: Config) -> Iterator[Space]:
    """Apply `config` inside the `with`, and yield a space that collects the knobs met there."""
    token = _current.set((config, space := Space()))
    try:
        yield space
    finally:
        _current.reset(token)
