"""Ctrl-C ends calls that would take many minutes, and leaves everything usable."""

import contextlib
import signal
import time

import numpy as np
import pytest

import schedules
import tvmsched as ts
from tests.nets import Net, assert_close, python, reference
from tests.tvmsched.partition.test_automatic import chain
from tests.tvmsched.test_server import serving
from tvmsched import te
from tvmsched.runtime.host import cpu, driver_threads

pytestmark = pytest.mark.filterwarnings("error::tvmsched.FallbackWarning")


@contextlib.contextmanager
def signalled(handler, seconds, every=0):
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds, every)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def interrupt(call, *args):
    with signalled(signal.default_int_handler, 0.15), pytest.raises(KeyboardInterrupt):
        call(*args)
    assert all(job.done() for job in list(driver_threads._running))


def counting():
    """Returns a model that counts to its input."""
    net = Net()
    scalars = ("int64", ()), ("bool", ()), ("float32", ())
    body = net.subgraph(lambda _, going, total: [going, net.Add(total, 1.0)], *scalars)
    return net.model(net.Loop(net.input(np.array(3)), np.array(True), np.float32(0), body=body))


def distances(net, x, name):
    """Adds one kernel, whose work is the square of the length of `x`."""
    gaps = net.Sub(x, net.Transpose(x, name=f"{name}0"), name=f"{name}1")
    return net.ReduceMax(net.Abs(gaps, name=f"{name}2"), np.array([1]), name=f"{name}3")


def column(length):
    return np.arange(length, dtype=np.float32)[:, None]


def farthest(x):
    return np.abs(x - x.T).max(1, keepdims=True)


ENDLESS, SHORT, LONG = 1 << 62, column(300), column(1 << 22)


def test_a_loop(ts_device):
    model = ts.compile(counting(), pin={"*": ts_device})
    assert model(3) == [3]
    interrupt(model, ENDLESS)
    assert model(5) == [5]


@pytest.mark.parametrize("threads", [1, 2])
def test_one_long_kernel(threads):
    net = Net()
    y = distances(net, net.input(SHORT, "x", ["n", 1]), "a")
    model = ts.compile(net.model(y), threads=threads)
    model(SHORT)
    interrupt(model, LONG)
    np.testing.assert_array_equal(model(SHORT)[0], farthest(SHORT))


def test_two_devices_at_once(monkeypatch):
    monkeypatch.setattr(cpu, "usable_cores", lambda: 2)
    net = Net()
    ends = [distances(net, net.input(SHORT, x, [x, 1]), x) for x in "ab"]
    model = ts.compile(net.model(*ends), pin={"a?": "cpu:0", "b?": "cpu:1"}, threads=1)
    model(SHORT, SHORT)
    for inputs in ((LONG, SHORT), (SHORT, LONG), (LONG, LONG)):
        interrupt(model, *inputs)
        np.testing.assert_array_equal(model(SHORT, -SHORT), [farthest(SHORT)] * 2)


@pytest.mark.requires_device("opencl")
def test_a_gpu_is_not_given_all_of_a_long_call_at_once(launches, monkeypatch):
    stream, (net, y) = ts.device("opencl")._stream(), chain(layers=4)
    monkeypatch.setattr(stream, "burst", 1000)
    model = ts.compile(net.model(y), pin={"*": "opencl"})
    expected = reference(net.model(y), net.feed)
    assert_close(model(**net.feed), expected)
    whole, finish, waits = launches["count"], stream.finish, []

    def interrupted():
        finish()
        waits.append(launches["count"] - whole)
        if len(waits) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(stream, "finish", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model(**net.feed)
    assert 0 < waits[0] == waits[-1] <= whole / 4
    assert_close(model(**net.feed), expected)


def test_a_remote_device_stops_too_and_keeps_its_arrays():
    with serving("--threads", "1") as (_, device):
        model, array = ts.compile(counting(), pin={"*": device}), ts.array([7], device)
        assert model(3) == [3]
        interrupt(model, ENDLESS)
        assert (model(5), array.numpy()) == ([5], [7])


@pytest.mark.parametrize("schedule", [schedules.default, te.create_schedule])
def test_a_built_operator(schedule):
    n = te.var("n")
    a, k = te.placeholder((n, 1)), te.reduce_axis((0, n))
    b = te.compute((n, 1), lambda i, _: te.max(te.abs(a[i, 0] - a[k, 0]), axis=k))
    function, result = ts.build(schedule([b]), [a, b]), np.empty_like(SHORT)
    function(SHORT, np.empty_like(SHORT))
    interrupt(function, LONG, np.empty_like(LONG))
    function(SHORT, result)
    np.testing.assert_array_equal(result, farthest(SHORT))


def test_a_handler_that_returns_lets_the_call_go_on():
    model, seen = ts.compile(counting()), []

    def handler(*_):
        seen.append(model(2))
        if len(seen) == 3:
            raise TimeoutError

    model(2)
    with signalled(handler, 0.05, 0.05), pytest.raises(TimeoutError):
        model(ENDLESS)
    assert seen[:3] == [[2]] * 3


def test_a_stream_stops_when_it_is_interrupted_or_closed():
    model = ts.compile(counting())
    model(1)
    interrupt(list, model.stream([ENDLESS] * 4))

    def requests():
        yield 1
        time.sleep(0.1)  # or the endless one might be the first to have the CPU
        yield ENDLESS

    with contextlib.closing(model.stream(requests())) as results:
        assert next(results) == [1]
    assert list(model.stream([2, 3])) == [[2], [3]]


def test_a_stream_that_is_left_lets_the_process_exit(tmp_path):
    ts.compile(counting()).save(tmp_path / "m.tvms")
    script = """
        import sys, time, tvmsched as ts
        def requests():
            yield 1
            time.sleep(0.1)
            yield 1 << 62
        results = ts.load(sys.argv[1]).stream(requests())
        print(*next(results))
    """
    assert python(script, tmp_path / "m.tvms") == "1.0\n"
