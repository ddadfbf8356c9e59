"""This module gives the frequencies of a rotary embedding, scaled as a model's settings say."""

from __future__ import annotations

import math

import numpy as np

from tvmsched.errors import UnsupportedError
from tvmsched.llm.files import Settings

# Dynamic scaling changes nothing within a model's stated context.
_UNSCALED = ("default", "none", "dynamic")


def frequencies(rope: Settings, width: int, context: int) -> tuple[np.ndarray, float]:
    """Return each pair's angle for one position, and the factor of the cosines and sines.

    The settings have the names that Transformers gives them.
    """
    kind, base = rope.get("rope_type", rope.get("type", "default")), rope.number("rope_theta", 1e4)
    pairs = np.arange(width // 2)
    plain = float(base) ** (-2 * pairs / width)
    if kind in _UNSCALED:
        return plain, 1.0
    if kind not in ("linear", "llama3", "yarn"):
        raise UnsupportedError(
            f"{rope.where}: the rotary scaling {kind!r} is not supported, but linear, llama3, "
            "yarn and dynamic are"
        )
    trained = rope.number("original_max_position_embeddings", context)
    factor, gain = rope.number("factor", context / trained), 1.0
    # This is the share of each frequency that is slowed down.
    slowed = np.ones(len(pairs))
    if kind == "llama3":
        low, high = rope.number("low_freq_factor", 1), rope.number("high_freq_factor", 4)
        slowed = (high - trained * plain / math.tau) / (high - low or 1e-3)
    elif kind == "yarn":
        turns = np.array([rope.number("beta_fast", 32), rope.number("beta_slow", 1)])
        low, high = width * np.log(trained / turns / math.tau) / (2 * math.log(base))
        low, high = (
            (math.floor(low), math.ceil(high)) if rope.get("truncate", True) else (low, high)
        )
        low, high = max(low, 0), min(high, width - 1)
        slowed = (pairs - low) / (high - low or 1e-3)
        scales = rope.get("mscale", 0), rope.get("mscale_all_dim", 0)
        above, below = (
            1 + 0.1 * x * math.log(max(factor, 1)) for x in (scales if all(scales) else (1, 0))
        )
        gain = rope.number("attention_factor", above / below)
    return plain * (1 - np.clip(slowed, 0, 1) * (1 - 1 / factor)), gain
