"""Each of Relay's operators against NumPy or SciPy."""

import functools
import pickle

import numpy as np
import pytest
import scipy.signal
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

import tvmsched as ts
from tests.nets import assert_close
from tvmsched import relay
from tvmsched.frontends.relay import operators
from tvmsched.relay import nn

_rng = np.random.default_rng(0)


def _random(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


A, B, IMAGE = _random(2, 3, 4), _random(3, 1), _random(2, 4, 6, 8)
UNIT = np.abs(np.tanh(A)) * 0.9 + 0.05
I, J = np.int32([[7, -7, 6, 0, -1]]), np.int32([[2], [-2], [3]])  # noqa: E741
P, Q = A > 0, B > 0
HALVES = np.float32([-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, np.inf, np.nan])
VECTORS = [_random(4), _random(4), _random(4), _random(4) ** 2 + 0.5]
CASES = {}
OPERATORS = [*operators.__all__, *(f"nn.{name}" for name in nn.__all__)]


def case(name, operands, expected, **attributes):
    CASES.setdefault(name, []).append((operands, attributes, expected))


for name in "abs negative sign exp log sqrt sin cos tan asin acos atan sinh cosh tanh".split():
    case(name, [UNIT], getattr(np, name)(UNIT))
for name in "log2 log10 copy zeros_like ones_like".split():
    case(name, [UNIT], getattr(np, name)(UNIT))
for name in "floor ceil trunc isnan isinf".split():
    case(name, [HALVES], getattr(np, name)(HALVES))
case("round", [HALVES], np.float32([-3, -1, 0, 1, 2, 3, np.inf, np.nan]))
case("erf", [A], scipy.special.erf(A))
case("sigmoid", [A], scipy.special.expit(A))
case("rsqrt", [UNIT], UNIT**-0.5)
case("logical_not", [P], ~P)
case("bitwise_not", [I], ~I)
case("cast", [A * 5], (A * 5).astype(np.int8), dtype=np.int8)
case("clip", [A], A.clip(-0.5, 1), a_min=-0.5, a_max=1)
case("where", [P, A, B], np.where(P, A, B))
case("power", [UNIT, B], UNIT**B)
for name in "add subtract multiply divide maximum minimum floor_divide".split():
    case(name, [A, B], getattr(np, name)(A, B))
for name in "equal not_equal less less_equal greater greater_equal floor_divide".split():
    case(name, [I, J], getattr(np, name)(I, J))
for name in ("and", "or", "xor"):
    case(f"logical_{name}", [P, Q], getattr(np, f"logical_{name}")(P, Q))
    case(f"bitwise_{name}", [I, J], getattr(np, f"bitwise_{name}")(I, J))
case("divide", [I, J], np.trunc(I / J).astype(np.int32))
for pair in ([I, J], [A, B]):
    case("mod", pair, np.fmod(*pair))
    case("floor_mod", pair, np.mod(*pair))

_reductions = {name: getattr(np, name) for name in "sum prod max min mean std".split()}
for name, reduce in (
    _reductions | {"variance": np.var, "logsumexp": scipy.special.logsumexp}
).items():
    case(name, [A], np.float32(reduce(A)))
    case(name, [A], reduce(A, (0, 2), keepdims=True), axis=-2, keepdims=True, exclude=True)
for name in ("all", "any"):
    case(name, [P], getattr(np, name)(P, 0), axis=0)
for name in ("argmax", "argmin"):
    case(name, [A], np.int32(getattr(np, name)(A)))
    case(name, [A], np.int32(getattr(np, name)(A, 1, keepdims=True)), axis=1, keepdims=True)
case("cumsum", [A], A.cumsum(1), axis=1)
case("cumsum", [A], A.cumsum())

for codes, shape in (((0, -1), (2, 12)), ((-3, -2), (6, 4)), ((0, 0, -4, -1, 2), (2, 3, 2, 2))):
    case("reshape", [A], A.reshape(shape), newshape=codes)
case("reshape_like", [A, _random(4, 6)], A.reshape(4, 6))
case("transpose", [A], A.T)
case("transpose", [A], A.transpose(1, 2, 0), axes=(1, -1, 0))
case("expand_dims", [A], A[..., None, None], axis=-1, num_newaxis=2)
case("squeeze", [B], B[:, 0])
case("broadcast_to", [B], np.broadcast_to(B, A.shape), shape=A.shape)
case("concatenate", [[A, UNIT]], np.concatenate([A, UNIT], -1), axis=-1)
case("stack", [[A, UNIT]], np.stack([A, UNIT], 1), axis=1)
case("split", [A], np.split(A, 2, 2), indices_or_sections=2, axis=2)
case("split", [A], np.split(A, [1, 3], -1), indices_or_sections=[1, 3], axis=-1)
case("strided_slice", [A], A[1:, :-1], begin=[1, 0], end=[99, -1])
case(
    "strided_slice",
    [A],
    A[:, 2:1, ::-2],
    begin=[2, None],
    end=[1, None],
    strides=[1, -2],
    axes=[1, 2],
)
case("reverse", [A], A[:, ::-1], axis=1)
for mode in ("clip", "wrap"):
    case("take", [A, I], A.take(I, 1, mode=mode), axis=1, mode=mode)
case("take", [A, np.abs(I)], A.take(np.abs(I)), mode="fast")
case("tile", [B], np.tile(B, (2, 1, 3)), reps=(2, 1, 3))
case("tile", [A], np.tile(A, 2), reps=2)
case("repeat", [A], A.repeat(2, 1), repeats=2, axis=1)
case("zeros", [], np.zeros((2, 3), np.int32), shape=(2, 3), dtype="int32")
case("ones", [], np.ones(4, np.float32), shape=4)
case("full", [np.float32(3)], np.full((2, 2), 3), shape=(2, 2), dtype="int64")
case("arange", [], np.float32([1, 3, 5]), start=1, stop=6, step=2)
case("shape_of", [A], np.int32(A.shape))

case("nn.relu", [A], np.maximum(A, 0))
case("nn.leaky_relu", [A], np.where(P, A, A * 0.2), alpha=0.2)
case("nn.prelu", [A, B[:, 0]], np.where(P, A, A * B))
case("nn.gelu", [A], A * np.float32(scipy.special.ndtr(A)))
case("nn.dropout", [A], A)
case("nn.softmax", [A], scipy.special.softmax(A, 1), axis=1)
case("nn.log_softmax", [A], scipy.special.log_softmax(A, -1))
case("nn.batch_flatten", [A], A.reshape(2, 12))
case("nn.bias_add", [A, B[:, 0]], A + B)
case("nn.dense", [A, UNIT[0]], A @ UNIT[0].T, units=3)
case("nn.dense", [np.int8([[100, 100]])] * 2, np.int32([[20000]]), out_dtype="int32")
case("nn.matmul", [B, A[0]], B.T @ A[0], transpose_a=True)
case("nn.batch_matmul", [A, UNIT], A @ UNIT.mT)
_widths = (0, 0), (1, 2), (3, 0)
case("nn.pad", [A], np.pad(A, _widths, constant_values=2), pad_width=_widths, pad_value=2)
case("nn.pad", [A], np.pad(A, _widths, "reflect"), pad_width=_widths, pad_mode="reflect")
case("nn.global_avg_pool2d", [IMAGE], IMAGE.mean((1, 2), keepdims=True), layout="NHWC")
case("nn.global_max_pool2d", [IMAGE], IMAGE.max((2, 3), keepdims=True))
case("nn.adaptive_avg_pool2d", [IMAGE], IMAGE.reshape(2, 4, 2, 3, 2, 4).mean((3, 5)), output_size=2)
case("nn.upsampling", [IMAGE], IMAGE.repeat(2, 2).repeat(3, 3), scale_h=2, scale_w=3)
_ramp = np.float32([[[[0, 3]]]])
case(
    "nn.upsampling",
    [_ramp],
    np.float32([[[[0, 1, 2, 3]]]]),
    scale_w=2,
    method="bilinear",
    align_corners=True,
)
_gamma, _beta, _mean, _variance = VECTORS
_normal = (A - _mean) / np.sqrt(_variance + np.float32(1e-5))
case("nn.batch_norm", [A, *VECTORS], [_normal * _gamma + _beta, _mean, _variance], axis=-1)
case("nn.batch_norm", [A, *VECTORS], [_normal, _mean, _variance], axis=2, center=False, scale=False)
_normal = (IMAGE - IMAGE.mean(1, keepdims=True)) / np.sqrt(IMAGE.var(1, keepdims=True) + 1e-5)
_normal = _normal * _gamma[:, None, None] + _beta[:, None, None]
case("nn.layer_norm", [IMAGE, _gamma, _beta], _normal, axis=1)

for rank in (1, 2, 3):
    data, weight = _random(2, 4, *[5, 6, 7][:rank]), _random(3, 4, *[2] * rank)
    space, every_other = tuple(range(2, 2 + rank)), (..., *[slice(None, None, 2)] * rank)
    padded = np.pad(data, [(0, 0)] * 2 + [(1, 1)] * rank)
    images = [[scipy.signal.correlate(x, w, "valid", "direct")[0] for w in weight] for x in padded]
    case(f"nn.conv{rank}d", [data, weight], np.array(images)[every_other], strides=2, padding=1)
    windows = sliding_window_view(data, [3] * rank, space)[(slice(None),) * 2 + every_other[1:]]
    inside = tuple(range(-rank, 0))
    case(f"nn.max_pool{rank}d", [data], windows.max(inside), pool_size=3, strides=2)
    case(f"nn.avg_pool{rank}d", [data], windows.mean(inside), pool_size=3, strides=2)
_image, _filters = _random(1, 5, 6, 4), _random(3, 2, 1, 4)
_windows = sliding_window_view(np.pad(_image, [(0, 0), (1, 0), (2, 3), (0, 0)]), (3, 2), (1, 2))
case(
    "nn.conv2d",
    [_image, _filters],
    np.einsum("nhwcij,ijc->nhwc", _windows, _filters[:, :, 0]),
    **{"padding": (1, 2, 0, 3), "groups": 4, "data_layout": "NHWC", "kernel_layout": "HWIO"},
)
_filters = _random(4, 3, 2, 2)
_spread = np.einsum("nchw,coij->nohiwj", IMAGE, _filters).reshape(2, 3, 12, 16)
case("nn.conv2d_transpose", [IMAGE, _filters], _spread, strides=2, channels=3)


def test_each_function_is_bound_to_the_operator_of_its_name():
    for name in OPERATORS:
        build = functools.reduce(getattr, name.split("."), relay)
        assert f"{build.__module__}.{build.__name__}" == f"tvmsched.relay.{name}"
        assert pickle.loads(pickle.dumps(build)) is build


@pytest.mark.parametrize("name", sorted(OPERATORS))
def test_operator(name):
    build = getattr(nn, name[3:]) if name.startswith("nn.") else getattr(relay, name)
    for operands, attributes, expected in CASES[name]:
        feed = {}

        def parameter(value, feed=feed):
            if isinstance(value, list):
                return list(map(parameter, value))
            feed[var := relay.var("x", shape=value.shape, dtype=value.dtype)] = value
            return var

        call = build(*map(parameter, operands), **attributes)
        results = ts.compile(relay.Function(list(feed), call))(*feed.values())
        several = expected if isinstance(expected, list) else [expected]
        assert_close(results, list(map(np.asarray, several)))


def test_python_operators_take_numbers_and_arrays():
    def formulas(a, i):
        return [
            -a + 1,
            2 - a * B,
            B / a,
            abs(a) ** 2,
            2**a,
            a @ A[0].T,
            i // 2,
            7 % (i * 2 + 1),
            a < 0.5,
        ]

    a, i = relay.var("a", shape=A.shape), relay.var("i", shape=I.shape, dtype="int32")
    assert_close(ts.compile(relay.Function([a, i], formulas(a, i)))(A, I), formulas(A, I))


def test_a_python_number_keeps_its_precision():
    a = relay.var("a", shape=(), dtype="float64")
    assert ts.compile(relay.Function([a], a + 0.1))(0.0)[0] == 0.1
