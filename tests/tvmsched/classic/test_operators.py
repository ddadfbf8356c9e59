"""Classic Relay's operators against NumPy, with fixed and with dynamic shapes."""

import functools

import numpy as np
import pytest

import tvmsched as ts
from tests.classic_cases import CASES
from tests.nets import assert_close
from tvmsched import classic as tvm
from tvmsched import relay as released
from tvmsched.classic import relay
from tvmsched.frontends.ops.table import OPERATORS
from tvmsched.frontends.relay import types

# Only sorts, scans and scatters may leave OpenCL.
pytestmark = pytest.mark.filterwarnings(
    "error::tvmsched.FallbackWarning", "ignore:.*whose loops are serial"
)


def _check(name, target, shape_of):
    build = functools.reduce(getattr, name.split("."), relay)
    for operands, args, kwargs, expected in CASES[name]:
        feed = {}

        def parameter(value, feed=feed):
            if isinstance(value, list) and isinstance(value[0], np.ndarray):
                return list(map(parameter, value))
            if not isinstance(value, np.ndarray | np.generic):
                return value
            feed[var := relay.var("x", shape=shape_of(value), dtype=value.dtype)] = value
            return var

        call = build(*map(parameter, (*operands, *args)), **kwargs)
        function = relay.Function(list(feed), call)
        results = relay.create_executor("vm", target=target).evaluate(function)(*feed.values())
        is_tuple = len(expected) > 1
        assert_close([x.numpy() for x in (results if is_tuple else [results])], expected)
        due = [relay.TensorType(x.shape, x.dtype) for x in expected]
        assert types.admits(relay.TupleType(due) if is_tuple else due[0], call.checked_type)


def test_every_operator_has_a_case_here_or_is_tested_with_relay():
    def is_released(name):
        home, _, own = name.rpartition(".")
        return own in getattr(getattr(released, home, None) if home else released, "__all__", ())

    assert {name for name in OPERATORS if not is_released(name)} - CASES.keys() == {"if"}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", sorted(CASES))
def test_on_the_cpu(name):
    _check(name, "llvm", np.shape)


@pytest.mark.sampled(12)
@pytest.mark.requires_device("opencl")
@pytest.mark.parametrize("name", sorted(CASES))
def test_on_opencl(name):
    _check(name, "opencl", np.shape)


@pytest.mark.sampled(11)
@pytest.mark.parametrize("name", sorted(CASES))
def test_with_dynamic_shapes(name):
    _check(name, "llvm", lambda value: [relay.Any()] * value.ndim)


@pytest.mark.parametrize(
    ("make", "given"),
    [
        (lambda x, i: relay.vision.roi_pool(x, i, (1, 1), 1.0), np.float32([[2, 0, 0, 1, 1]])),
        (lambda x, i: relay.gather(x, 0, i), np.full((1, 1, 1, 1), 2)),
        (
            lambda x, i: relay.nn.sparse_dense(
                relay.reshape(x, (2, -1)), [np.float32([1]), i, np.int32([0, 1])]
            ),
            np.int32([4]),
        ),
    ],
)
def test_an_index_out_of_range_is_refused(make, given):
    x, i = relay.var("x", shape=(2, 1, 2, 2)), relay.var("i", shape=given.shape, dtype=given.dtype)
    run = relay.create_executor(
        mod=tvm.IRModule({"main": relay.Function([x, i], make(x, i))})
    ).evaluate()
    with pytest.raises(ts.InputError, match="out of range"):
        run(np.ones((2, 1, 2, 2)), given)
