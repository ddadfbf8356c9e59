"""The programs of Tensor Comprehensions' users, as they wrote them. They skip without `shared`."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

from tests.nets import assert_close
from tvmsched import tc

PROGRAMS = Path(__file__).parents[4] / "shared" / "prior-art" / "tensor-comprehensions.txt"
CONSTANTS = {"momentum": 0.25, "eps": 1e-5, "sh": 1, "sw": 1, "constant": 0.3}
SIZES = {"B": 3, "C": 4, "D": 2, "F": 5, "G": 3, "H": 7, "K": 6, "M": 5, "N": 2, "O": 3, "W": 8}
SIZES |= {"KH": 1, "KW": 1}  # their gradients are right for no other window


def _normalised(x, gamma, beta, mean=None, variance=None):
    total, squares = x.sum((2, 3, 4)), (x * x).sum((2, 3, 4))
    moments = (x.mean((2, 3, 4)), x.var((2, 3, 4))) if mean is None else (mean, variance)
    centre, spread, scale, shift = (
        y.reshape(*y.shape, 1, 1) for y in (*(z[..., None] for z in moments), gamma, beta)
    )
    result = (x - centre) / np.sqrt(spread + 1e-5) * scale + shift
    return [total, squares, result] if mean is None else [result]


def _batch_norm(x, old_mean, old_variance):
    running = 0.75 * old_mean + 0.25 * (mean := x.mean((0, 2, 3)))
    centred = x - running[:, None, None]
    variance = (centred**2).mean((0, 2, 3)) + 1e-5
    factor = (0.75 * old_variance + 0.25 * variance) ** -0.5
    result = centred * factor[:, None, None]
    return [result, running, factor, mean, centred, centred**2, variance, result]


def _convolution(x, w, *bias):
    plain = np.einsum("nchw,mc->nmhw", x, w[..., 0, 0])
    return [plain, *(plain + each[:, None, None] for each in bias)]


def _by_input(w, head):
    return [np.einsum("nmhw,mc->nchw", head, w[..., 0, 0])]


def _by_weights(x, head):
    return [np.einsum("nmhw,nchw->mc", head, x)[..., None, None]]


ORACLES = {
    "moments": lambda x: [x.mean(1), x.var(1)],
    "group_normalization": _normalised,
    "indexed_matmul_2_tc": lambda x, y, i: [
        np.einsum("bmok,bmof->bmfk", y, x[np.arange(3)[:, None, None], i])
    ],
    "batchnorm": _batch_norm,
    "convolution": _convolution,
    "convolution_grad": lambda x, w, *more: [
        *_by_input(w, more[-1]),
        *_by_weights(x, more[-1]),
        *[more[-1].sum((0, 2, 3))] * (len(more) - 1),
    ],
    "convolution_igrad": _by_input,
    "convolution_wgrad": _by_weights,
    "convolution_biasgrad": lambda bias: [bias],
    "copy": lambda x: [x],
    "Tanh": lambda x: [np.tanh(x)],
    "sigmoid": lambda x: [expit(x)],
    "abs": lambda x: [abs(x)],
    "relu": lambda x: [x.clip(0)],
    "cast": lambda x: [np.int32(x + 0.3)],
    "matmul": lambda a, b: [a @ b],
}


@pytest.mark.skipif(not PROGRAMS.exists(), reason="needs ../shared")
@pytest.mark.parametrize("name", ORACLES)
def test_as_written(name):
    rng = np.random.default_rng(0)
    sources = [x for x in PROGRAMS.read_text().split('"""')[1::2] if f"def {name}(" in x]
    assert sources
    for source in sources:
        op = tc.define(source, name=name, constants=CONSTANTS if "{{" in source else None)
        header, inputs = source.partition(f"def {name}(")[2].partition("->")[0], []
        for dtype, sizes, own in re.findall(r"(\w+)\(([^)]*)\) (\w+)", header):
            shape = [SIZES[size.strip()] for size in sizes.split(",")]
            x = rng.uniform(-2 * ("var" not in own.lower() and dtype == "float"), 2, shape)
            inputs.append(x.astype(np.float32 if dtype == "float" else dtype))
        found = found if isinstance(found := op(*inputs), tuple) else [found]
        assert_close(found, ORACLES[name](*inputs)[-len(found) :])
