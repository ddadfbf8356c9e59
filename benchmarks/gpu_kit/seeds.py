"""Weights and inputs come from seeds, and have the same bits on every machine.

NumPy promises that PCG64's raw integers never change, but makes no such promise for its
distributions, and neither does PyTorch. So floats are made from the integers here.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Integers:
    """This describes an int64 input whose values are in `range(low, high)`."""

    shape: Shape
    low: int
    high: int


Call = Sequence[Shape | Integers]
"""A call describes each input of a network. A plain shape stands for float32 values."""


def _words(seed: str, shape: Shape) -> np.ndarray:
    count = math.prod(shape)
    raw = np.random.PCG64(zlib.crc32(seed.encode())).random_raw((count + 1) // 2)
    return raw.astype("<u8", copy=False).view("<u4")[:count]


def uniform(seed: str, shape: Shape, reach: float, centre: float = 0) -> np.ndarray:
    """Return float32 values that are spread evenly within `reach` of `centre`."""
    values = (_words(seed, shape) >> 8).astype(np.float32)  # 24 bits convert exactly
    values -= np.float32(1 << 23)
    values *= np.float32(reach / (1 << 23))
    values += np.float32(centre)
    return values.reshape(shape)


def inputs(seed: str, call: Call, dtype: str = "float32") -> list[np.ndarray]:
    """Return the arrays for a call. The floats have a variance of 1."""

    def one(seed: str, spec: Shape | Integers) -> np.ndarray:
        if not isinstance(spec, Integers):
            return uniform(seed, spec, math.sqrt(3)).astype(dtype, copy=False)
        values = _words(seed, spec.shape).astype(np.int64) % (spec.high - spec.low) + spec.low
        return values.reshape(spec.shape)

    return [one(f"{seed} {position}", spec) for position, spec in enumerate(call)]


def _weight(name: str, shape: Shape) -> np.ndarray:
    """Return a weight that keeps the scale of activations, so that every layer affects the end."""
    if len(shape) > 1:
        gain = 2 if len(shape) == 4 else 1  # a ReLU halves the variance after each convolution
        return uniform(name, shape, math.sqrt(3 * gain / math.prod(shape[1:])))
    is_scale = name.endswith(("weight", "running_var"))
    return uniform(name, shape, 0.25, 1) if is_scale else uniform(name, shape, 0.1)


def fill(network: torch.nn.Module) -> dict[str, np.ndarray]:
    """Give a network the weights that their names seed, and return those by name."""
    floats = {name: x for name, x in network.state_dict().items() if x.is_floating_point()}
    weights = {name: _weight(name, tuple(x.shape)) for name, x in floats.items()}
    for name, tensor in floats.items():
        tensor.copy_(torch.from_numpy(weights[name]))
    network.eval().requires_grad_(False)
    return weights
