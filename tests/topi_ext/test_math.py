import math

import numpy as np
import pytest

from tests.nets import Net

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-30, -1e-30, 3e38, -3e38, 88.7, 88.8, -103.9, -105]
EXACT = {
    "Exp": np.exp,
    "Erf": np.vectorize(math.erf),
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("operator", EXACT)
def test_polynomials_are_within_a_few_ulps_and_keep_special_values(operator, any_cpu):
    tiny = np.geomspace(1e-20, 1, 2001)
    ramps = np.linspace(-110, 100, 50001), np.linspace(-11, 11, 50001), tiny, -tiny
    x = np.concatenate([SPECIAL, *ramps, SPECIAL]).astype(np.float32)
    net = Net()
    (result,) = net.run(getattr(net, operator)(net.input(x)))
    with np.errstate(all="ignore"):
        expected = EXACT[operator](x.astype(np.float64)).astype(np.float32)
    smallest = 1e-44 if operator == "Exp" else np.finfo(np.float32).tiny
    np.testing.assert_allclose(result, expected, rtol=6e-7, atol=smallest)


@pytest.mark.parametrize(
    ("operator", "exact"), [("Log", np.log), ("Softplus", lambda x: np.logaddexp(x, 0))]
)
def test_logarithms(operator, exact, any_cpu):
    wide = np.geomspace(1e-45, 3e38, 50001)
    x = np.concatenate([SPECIAL, wide, -wide, np.linspace(0.5, 2, 50001)]).astype(np.float32)
    net = Net()
    (result,) = net.run(getattr(net, operator)(net.input(x)))
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(result, expected, rtol=6e-7, atol=1e-44)


def test_softmax_keeps_special_values(any_cpu):
    x = np.tile(np.linspace(-40, 40, 75, dtype=np.float32), (6, 1))
    x[0, 74], x[1, 0], x[2, 3], x[3, 1:], x[4] = np.nan, np.nan, np.inf, -np.inf, -np.inf
    net = Net()
    (result,) = net.run(net.Softmax(net.input(x)))
    with np.errstate(all="ignore"):
        powers = np.exp((x - x.max(1, keepdims=True)).astype(np.float64))
    np.testing.assert_allclose(result, powers / powers.sum(1, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("operator", ["Erf", "Tanh"])
def test_saturation_is_exact(operator):
    """GELU multiplies `1 + erf(x)` by x, so a large x would magnify any error."""
    x = np.concatenate([np.linspace(0, 10, 10001), np.geomspace(10, 1e38, 100)]).astype(np.float32)
    net = Net()
    (result,) = net.run(getattr(net, operator)(net.input(np.stack([x, -x]))))
    assert np.abs(result).max() == 1
    np.testing.assert_array_equal(result[:, -100:], np.repeat([[1], [-1]], 100, axis=1))
