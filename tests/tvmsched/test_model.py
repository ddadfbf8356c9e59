import numpy as np
import pytest
from tvm.runtime.module import BenchmarkResult

import tvmsched as ts
from tests.nets import Net, python, small_cnn


@pytest.fixture(scope="module")
def difference():
    net = Net()
    a, b = (net.input(net.random(2, 3), name, ["rows", 3]) for name in ("left.0", "self"))
    return net.model(net.Sub(a, b))


def test_inputs_by_position_or_any_name(difference):
    model = ts.compile(difference)
    a, b = Net().random(2, 4, 3)
    for result in (model(a, b), model(a, self=b), model(**{"self": b, "left.0": a})):
        np.testing.assert_array_equal(result, [a - b])
    assert [(x.name, x.dtype, x.shape) for x in model.inputs] == [
        ("left.0", "float32", ("rows", 3)),
        ("self", "float32", ("rows", 3)),
    ]


GOOD = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([GOOD], {}, "missing input 'self'"),
        ([GOOD] * 3, {}, "got 3 inputs"),
        ([GOOD], {"sefl": GOOD}, "no input 'sefl': did you mean 'self'"),
        ([GOOD, GOOD], {"self": GOOD}, "'self' is given twice"),
        ([GOOD, GOOD.T], {}, r"'self' has shape \(3, 2\).*float32\[rows, 3\]"),
        ([GOOD, GOOD[0]], {}, r"'self' has shape \(3,\)"),
        ([GOOD, GOOD[[0, 1, 0]]], {}, "'self' has rows = 3, but 'left.0' has rows = 2"),
        ([GOOD, GOOD.astype(float)], {}, "'self' is float64.*astype"),
        ([GOOD, None], {}, "'self' is object"),
        ([GOOD, "text"], {}, "'self' is str"),
        ([GOOD, [[1.0], []]], {}, "'self' is not a float32"),
    ],
)
def test_bad_inputs(args, kwargs, message, difference):
    with pytest.raises(ts.InputError, match=message):
        ts.compile(difference)(*args, **kwargs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"left": (2, 3)}}, "did you mean 'left.0'"),
        ({"shapes": {"self": (2, 4)}}, r"'self' has shape \(2, 4\)"),
        ({"shapes": {"self": (-1, 3)}}, "negative"),
        ({"shapes": {"self": (2.5, 3)}}, "must be integers"),
        ({"shapes": [(2, 3)]}, "maps input names"),
        ({"threads": 0}, "threads"),
        ({"threads": "2"}, "threads"),
    ],
)
def test_bad_options(options, message, difference):
    with pytest.raises(ts.InputError, match=message):
        ts.compile(difference, **options)


def test_fixing_a_named_size_fixes_it_everywhere(difference):
    model = ts.compile(difference, shapes={"self": (5, 3)})
    assert [x.shape for x in model.inputs] == [(5, 3), (5, 3)]


def test_a_size_that_a_node_cannot_take():
    net = Net()
    x = net.input(net.random(1, 2, 9), "signal", [1, 2, -1])
    model = ts.compile(net.model(net.Conv(x, net.weight(3, 2, 5), name="filter")))
    with pytest.raises(ts.InputError, match=r"'signal' \(1, 2, 3\).*'filter'"):
        model(net.random(1, 2, 3))


def test_an_instruction_set_that_the_cpu_lacks(difference, monkeypatch):
    monkeypatch.setenv("TVMSCHED_CPU_ISA", "mmx")
    with pytest.raises(ts.DeviceError, match="TVMSCHED_CPU_ISA is 'mmx'"):
        ts.compile(difference)


def test_time_evaluator_and_profile():
    net, proto = small_cnn()
    model = ts.compile(proto)
    result = model.time_evaluator(number=2, repeat=4)(**net.feed)
    assert isinstance(result, BenchmarkResult)
    assert len(result.results) == 4
    assert result.min > 0
    profile = model.profile(**net.feed)
    assert sum(kernel.share for kernel in profile) == pytest.approx(1)
    body = profile[1]
    assert body.gflops * 1e9 * body.seconds == pytest.approx(30 * 30 * 24 * (2 * 24 * 9 + 1))
    assert "body, skip" in str(profile)
    with pytest.raises(ts.InputError, match="number"):
        model.time_evaluator(number=0)


def test_importing_is_silent_and_light():
    script = "import sys, tvmsched; print(sorted({'tvm', 'onnx', 'numpy'} & sys.modules.keys()))"
    assert python(script) == "[]\n"
    assert all(hasattr(ts, name) for name in ts.__all__)
