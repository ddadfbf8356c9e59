"""A Sampler picks the next token from a model's logits."""

from __future__ import annotations

import math
import numbers

import numpy as np

from tvmsched.errors import InputError, ModelError


def is_count(value: object, least: int) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= least


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real)


class Sampler:
    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, seed: int | None
    ) -> None:
        if not (_is_number(temperature) and 0 <= temperature < math.inf):
            raise InputError(f"temperature is a number, 0 or more, not {temperature!r}")
        if not (_is_number(top_p) and 0 < top_p <= 1):
            raise InputError(f"top_p is a number over 0 and up to 1, not {top_p!r}")
        for name, value in (("top_k", top_k), ("seed", seed)):
            if value is not None and not is_count(value, 0):
                raise InputError(f"{name} is None or a whole number, 0 or more, not {value!r}")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        """Sample among the `top_k` likeliest, or the fewest of them with `top_p` of the chance."""
        if not np.isfinite(logits[best := int(logits.argmax())]):
            raise ModelError("the model's logits are not finite: its weights may be damaged")
        if not self._temperature:
            return best
        count = min(self._top_k or len(logits), len(logits))
        tokens = np.argpartition(-logits, count - 1)[:count] if self._top_k else np.arange(count)
        if self._top_k or self._top_p < 1:
            tokens = tokens[np.argsort(-logits[tokens])]
        with np.errstate(over="ignore"):
            totals = np.exp(
                (logits[tokens] - np.float64(logits[best])) / self._temperature
            ).cumsum()
        whole = totals[np.searchsorted(totals, self._top_p * totals[-1])]
        return int(tokens[np.searchsorted(totals, self._random.random() * whole, "right")])
