"""This module writes short Fourier transforms, and the operators on complex tensors around them.

A complex tensor is a pair of real ones. It enters and leaves a model with a last axis of size 2.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tvmsched.errors import UnsupportedError
from tvmsched.frontends.ops.table import Tensor, Writer, ints
from tvmsched.frontends.pytorch import calls
from tvmsched.frontends.pytorch.table import ATEN, filled, overloads, require, sizes

# A transform is a matmul here, which past this length is more work than PyTorch's FFT.
_LONGEST = 64
_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}
# These do the same to each part.
_LINEAR = overloads(
    """
    _unsafe_view alias clone constant_pad_nd detach expand permute select.int slice.Tensor
    squeeze.dims unsqueeze view
    """
)


class Pair(NamedTuple):
    real: Tensor
    imaginary: Tensor


def is_complex(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _PARTS


def as_real(value: Any) -> Any:
    """Return a value, or an example of one, as a model takes it."""
    is_plain = is_complex(value) and value.layout == torch.strided
    return torch.view_as_real(value.resolve_conj()) if is_plain else value


def restored(result: Any, like: Any) -> Any:
    return torch.view_as_complex(result).detach() if is_complex(like) else result


def apart(g: Writer, x: Tensor) -> Pair:
    parts = (ATEN["select.int"](g, x.dtype, x, -1, i) for i in (0, 1))
    return Pair(*(Tensor(part.name, x.dtype, x.shape[:-1]) for part in parts))


def together(g: Writer, x: Tensor | Pair) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return g.Concat(*(g.Unsqueeze(part, ints(-1)) for part in x), axis=-1)


def _waves(length: int, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the cosines and the sines of a transform, with their zeros exact."""
    require(length <= _LONGEST, f"a length over {_LONGEST}")
    angles = np.outer(np.arange(rows), np.arange(columns)) % length * (2 * math.pi / length)
    cos, sin = (np.where(abs(x) < 1e-12, 0, x) for x in (np.cos(angles), np.sin(angles)))
    return cos, sin


def _times(g: Writer, x: Tensor, matrix: np.ndarray, axis: int) -> Tensor:
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    return g.Transpose(g.MatMul(g.Transpose(x, perm=order), matrix.astype(x.dtype)), perm=order)


def _transformed(g: Writer, x: Pair, axes: Sequence[int], shape: Any, norm: int, sign: int) -> Pair:
    """Transform along each axis. `norm` is twice the power of its length to divide by."""
    for axis in axes:
        cos, sin = _waves(n := shape[axis], n, n)
        cos, sin = cos / n ** (norm / 2), sign * sin / n ** (norm / 2)
        (a, b), (c, d) = ([_times(g, part, wave, axis) for wave in (cos, sin)] for part in x)
        x = Pair(g.Sub(a, d), g.Add(b, c))
    return x


def _from_real(g: Writer, x: Tensor, axes: Sequence[int], norm: int, is_half: bool) -> Pair:
    *others, last = axes
    cos, sin = _waves(n := x.shape[last], n, n // 2 + 1 if is_half else n)
    pair = Pair(*(_times(g, x, wave / n ** (norm / 2), last) for wave in (cos, -sin)))
    return _transformed(g, pair, others, x.shape, norm, -1)


def _to_real(g: Writer, x: Pair, axes: Sequence[int], norm: int, n: int) -> Tensor:
    (*others, last), shape = axes, x.real.shape
    real, imaginary = _transformed(g, x, others, shape, norm, 1)
    cos, sin = _waves(n, shape[last], n)
    # Each frequency also stands for its mirror image, if it has one.
    twice = 2 * np.arange(shape[last])[:, None]
    shares = ((twice <= n) * 1.0 + (twice < n) * (twice > 0)) / n ** (norm / 2)
    return g.Sub(_times(g, real, cos * shares, last), _times(g, imaginary, sin * shares, last))


def _broadcast(g: Writer, real: Tensor, imaginary: Tensor) -> Pair:
    return Pair(g.Expand(real, g.Shape(imaginary)), g.Expand(imaginary, g.Shape(real)))


def _converted(g: Writer, x: Tensor | Pair, dtype: Any, *_: Any) -> Pair:
    require(dtype is None or dtype in _PARTS, "a real result")
    return x if isinstance(x, Pair) else Pair(x, filled(g, 0, sizes(g, x), x.dtype))


def _conjugate(g: Writer, x: Pair) -> Pair:
    return Pair(x.real, g.Mul(x.imaginary, -1))


_DEFINITIONS: dict[str, Callable[..., Any]] = {
    "_conj.default": _conjugate,
    "_conj_physical.default": _conjugate,
    "_fft_c2c.default": lambda g, x, axes, norm, is_forward: _transformed(
        g, x, axes, x.real.shape, norm, -1 if is_forward else 1
    ),
    "_fft_c2r.default": _to_real,
    "_fft_r2c.default": _from_real,
    "_to_copy.default": _converted,
    "abs.default": lambda g, x: g.Maths(*x, function="hypot"),
    "complex.default": _broadcast,
    "polar.default": lambda g, size, turn: Pair(g.Mul(size, g.Cos(turn)), g.Mul(size, g.Sin(turn))),
    "view_as_complex.default": apart,
    "view_as_real.default": together,
}


def write(
    g: Writer, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], like: Any
) -> Tensor | Pair:
    """Write and check a call that takes or gives a complex tensor."""
    if (name := calls.name_of(operator)) not in (*_DEFINITIONS, *_LINEAR):
        raise UnsupportedError("there is no kernel for it on complex tensors")
    (shape, dtype), given = calls.type_of(as_real(like)), calls.in_order(operator, args, kwargs)
    shape = shape[:-1] if is_complex(like) else shape
    require(name != "constant_pad_nd.default" or given[2] == 0, "a value other than 0")

    def make() -> list[Tensor]:
        if name in _LINEAR:
            return [ATEN[name](g, dtype, part, *given[1:]) for part in given[0]]
        made = _DEFINITIONS[name](g, *given)
        return list(made) if isinstance(made, Pair) else [made]

    due = [(shape, dtype)] * (2 if is_complex(like) else 1)
    parts = [calls.masked(part, like) for part in calls.checked(g, make, due)]
    return Pair(*parts) if is_complex(like) else parts[0]
