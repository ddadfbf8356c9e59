"""This package defines operators in index notation, with the calls of Tensor Comprehensions.

matmul = tc.define('''
    def matmul(float(M, K) A, float(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }
''', name="matmul")
"""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmsched.errors import InputError, ModelError, reason
from tvmsched.frontends.tc import lowering, syntax
from tvmsched.model import foreign
from tvmsched.model.autograd import make_autograd
from tvmsched.tc.operator import Operator
from tvmsched.tc.options import (
    Options,
    TunerConfig,
    make_autotuned_options_factory,
    make_load_from_cache_options_factory,
    make_naive_options_factory,
)

__all__ = [
    "Operator",
    "Options",
    "TunerConfig",
    "assert_almost_equal",
    "define",
    "make_autograd",
    "make_autotuned_options_factory",
    "make_load_from_cache_options_factory",
    "make_naive_options_factory",
]

tclib = mapping_options = types.SimpleNamespace(Options=Options, MappingOptions=Options)
_SETTINGS = {
    "autotuner_default_options": {"generations": 2, "pop_size": 10},
    "autotuner_settings": {"generations": 2, "pop_size": 10},
    "small_sizes_autotuner_settings": {"generations": 1, "pop_size": 10},
}


def __getattr__(name: str) -> dict[str, int]:
    if name not in _SETTINGS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return dict(_SETTINGS[name])  # programs add to what they get


def define(
    source: str,
    options: Any = None,
    *,
    name: str | None = None,
    constants: Mapping[str, Any] | None = None,
    device: Any = None,
    training: bool = False,
    backward: str | None = None,
) -> Any:
    """Return an object with an Operator for each def of `source`, or the one that `name` names.

    `constants` are filled in as by `str.format`. With `training`, PyTorch tensors get gradients:
    from the def that `backward` names, or else derived ones.
    """
    if not isinstance(source, str):
        raise InputError(f"define takes the text of some defs, not {type(source).__name__}")
    try:
        text = source if constants is None else source.format(**constants)
    except (KeyError, IndexError, ValueError, AttributeError, TypeError) as error:
        what = f"it lacks {error}" if isinstance(error, KeyError) else reason(error)
        hint = "write a def's own braces as {{ and }}"
        raise ModelError(f"cannot fill in constants=: {what}; {hint}") from None
    found = syntax.parse(text)
    for wanted in (x for x in (name, backward) if x is not None):
        if not isinstance(wanted, str) or wanted not in found:
            raise InputError(f"the source has no def {wanted!r}, but: {', '.join(found)}")
    if backward and not (name and training):
        raise InputError("backward= needs name= and training=True")

    def operator(called: str, **more: Any) -> Operator:
        lowering.check(found[called])
        return Operator(found[called], options, device, **more)

    if name is None:
        return types.SimpleNamespace(**{x: operator(x, is_training=training) for x in found})
    return operator(name, is_training=training, backward=operator(backward) if backward else None)


def assert_almost_equal(
    actual: Any, expected: Any, *inputs: Any, operations: int = 1, precision: float = 1e-7
) -> None:
    """Assert that two arrays differ by at most `operations` roundings of the largest input."""
    a, b, *given = map(foreign.to_numpy, (actual, expected, *inputs))
    largest = max((float(np.abs(x).max(initial=0)) for x in given), default=1.0)
    np.testing.assert_allclose(a, b, rtol=0, atol=operations * precision * largest)
