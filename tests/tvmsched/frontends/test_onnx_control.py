"""Branches, loops and shapes that depend on the values of the inputs."""

import pickle
import sys

import numpy as np
import pytest
from onnx import numpy_helper

import tvmsched as ts
from tests.nets import Net, assert_close, devices_of, python, reference

STEP, FLAG = ("int64", ()), ("bool", ())


def _check(net, proto, *changes, **options):
    model = ts.compile(proto, **options)
    for change in ({}, *changes):
        feed = net.feed | {name: np.asarray(value) for name, value in change.items()}
        assert_close(model(**feed), reference(proto, feed))
    return model


def _branching():
    net = Net()
    x = net.input(np.abs(net.random(3, 40)), "x", ["n", 40])
    weights, y = net.Transpose(net.weight(30, 40)), net.Tanh(x, name="before")
    own = numpy_helper.from_array(net.weight(40, 7))
    first = net.subgraph(lambda: [net.MatMul(y, weights, name="first")])
    second = net.subgraph(lambda: [net.MatMul(y, net.Constant(value=own), name="second")])
    is_positive = net.Greater(net.ReduceSum(x, keepdims=0), 0.0)
    z = net.If(is_positive, then_branch=first, else_branch=second)
    return net, net.model(net.Add(z, net.ReduceMax(y), name="after"), y)


def test_a_branch_on_a_value(compiles):
    net, proto = _branching()
    others = [{"x": sign * np.abs(net.random(n, 40))} for n in (1, 9) for sign in (1, -1)]
    model = _check(net, proto, *others)
    assert len(compiles) == 3
    nodes = [node for step in model.placement for node in step.nodes]
    assert {"before", "second", "after"} <= set(nodes)
    assert "first" not in nodes
    assert "first" in {node for kernel in model.profile(**net.feed) for node in kernel.nodes}


def test_parts_are_saved_drawn_and_pinned(tmp_path, compiles):
    net, proto = _branching()
    model = _check(net, proto, pin={"*": "cpu", "first": "cpu:1"})
    assert {str(x.device) for x in model.placement if "first" in x.nodes} == {"cpu:1"}
    model.placement.draw(tmp_path / "m.svg")
    assert "first" in (tmp_path / "m.svg").read_text()
    copy, count = pickle.loads(pickle.dumps(model)), len(compiles)
    for sign, more in ((1, 0), (-1, 1)):
        feed = {"x": sign * net.feed["x"]}
        assert_close(copy(**feed), reference(proto, feed))
        assert len(compiles) == count + more


def test_a_loop_that_stops_itself(compiles):
    net = Net()
    x, trips = net.input((2, 24), "x", ["n", 24]), net.input(np.array(50), "trips")
    weights, bias = net.weight(24, 24), net.Exp(net.input((24,)))

    def body(step, _, state, history):
        new = net.Add(net.Tanh(net.MatMul(state, weights)), bias)
        return net.Less(step, 6), new, net.Concat(history, new, axis=0), net.ReduceSum(new, [0])

    row = ("float32", (None, 24))
    graph = net.subgraph(body, STEP, FLAG, row, row, outputs=[FLAG, row, row, ("float32", (1, 24))])
    last, history, sums = net.Loop(trips, np.array(True), x, x, body=graph, outputs=3)
    proto = net.model(last, net.MatMul(history, weights), sums)
    model = _check(net, proto, {"trips": 3}, {"x": net.random(5, 24)})
    assert len(compiles) <= 4
    assert model(**net.feed | {"trips": 0})[2].shape == (0, 1, 24)


def test_loops_and_branches_within_a_loop():
    net = Net()
    x, total = net.input((5,), "x"), ("float32", ())

    def outer(i, going, value):
        def inner(j, going, value):
            more = net.subgraph(lambda: [net.Add(value, net.Gather(x, j))])
            less = net.subgraph(lambda: [net.Mul(value, 0.5)])
            return going, net.If(
                net.Greater(net.Gather(x, j), 0.0), then_branch=more, else_branch=less
            )

        return going, net.Loop(i, "", value, body=net.subgraph(inner, STEP, FLAG, total))

    y = net.Loop(np.array(5), "", 1.0, body=net.subgraph(outer, STEP, FLAG, total), name="sum")
    _check(net, net.model(y), {"x": net.random(5)})


@pytest.mark.parametrize(("axis", "backwards"), [(0, 0), (1, 1), (-1, 0)])
def test_scan(axis, backwards):
    net = Net()
    x, row = net.input((4, 4), "x"), ("float32", (4,))

    def body(state, item):
        return [net.Add(net.Mul(state, 0.5), item)] * 2

    options = {f"scan_{end}_axes": [axis] for end in ("input", "output")}
    options |= {"scan_input_directions": [backwards], "scan_output_directions": [1 - backwards]}
    graph = net.subgraph(body, row, row, outputs=[row, row])
    net.check(*net.Scan(net.random(4), x, body=graph, num_scan_inputs=1, outputs=2, **options))


def test_shapes_that_arrive_as_inputs(compiles):
    net = Net()
    x, shape = net.input((6, 8)), net.input(np.array([4, -1]), "shape")
    start, k = net.input(np.array([1]), "start"), net.input(np.array([2]), "k")
    y = net.Slice(net.Reshape(x, shape, name="bend"), start, [1 << 62], [1])
    changes = {"shape": [2, -1], "start": [20], "k": [4]}, {"shape": [8, -1], "k": [1]}
    model = _check(net, net.model(*net.TopK(y, k, outputs=2, name="best")), *changes)
    assert len(compiles) == 2
    for change, message in (({"shape": [5, -1]}, "'bend'"), ({"k": [99]}, "'best'")):
        with pytest.raises(ts.InputError, match=message):
            model(**net.feed | change)


def test_work_after_a_data_dependent_shape(compiles):
    net = Net()
    x = net.input((30, 20), "x", ["n", 20])
    rows = net.Squeeze(net.NonZero(net.Greater(net.ReduceSum(x, [1], keepdims=0), 0.0)), [0])
    proto = net.model(net.Relu(net.MatMul(net.Gather(x, rows), net.weight(20, 33))))
    model = _check(net, proto, *({"x": net.random(n, 20) + 0.1} for n in (9, 200, 17)))
    assert len(compiles) == 2
    assert model(-np.ones((4, 20), np.float32))[0].shape == (0, 33)


def test_nesting_past_the_limit(tmp_path):
    net = Net()
    flag = net.input(np.array(True))

    def nested(depth):
        if not depth:
            return net.Not(flag)
        inner, other = net.subgraph(lambda: [nested(depth - 1)]), net.subgraph(lambda: [flag])
        return net.If(flag, then_branch=inner, else_branch=other)

    assert net.run(nested(24)) == [False]
    with pytest.raises(ts.ModelError, match="nest over 24 deep"):
        ts.compile(net.model(nested(25)))


def stepping(stops=False):
    """A loop that gathers by its count, branches, swaps two carried values and stacks a third."""
    net, row = Net(), ("float32", (4,))
    x, trips = net.input((600, 4), "x", ["n", 4]), net.input(np.array(7), "trips")
    weights = net.weight(4, 4) / 2

    def body(step, going, a, b, c):
        new = net.Tanh(
            net.Add(net.MatMul(a, weights, name="mix"), net.Gather(x, step)), name="tanh"
        )
        sides = [net.subgraph(lambda f=f: [f(new, b)]) for f in (net.Sub, net.Mul)]
        is_up = net.Greater(net.ReduceSum(net.Gather(x, step), keepdims=0), 0.0)
        chosen = net.If(is_up, then_branch=sides[0], else_branch=sides[1])
        return net.Less(step, 4) if stops else going, net.Tanh(chosen), c, b, new

    graph = net.subgraph(body, STEP, FLAG, row, row, row, outputs=[FLAG, row, row, row, row])
    starts = net.input((4,), "start"), net.random(4), net.random(4)
    return net, net.model(*net.Loop(trips, np.array(True), *starts, body=graph, outputs=4))


def _python_calls(function):
    events = []
    sys.setprofile(lambda *event: events.append(None))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(events)


def test_a_loop_takes_its_steps_with_no_python():
    net, proto = stepping()
    model = _check(net, proto, {"trips": 500}, {"trips": 1}, {"x": net.random(9, 4)})
    few, many = ({"trips": np.array(n)} for n in (7, 500))
    assert _python_calls(lambda: model(**net.feed | many)) < 2 * _python_calls(
        lambda: model(**net.feed | few)
    )
    assert model(**net.feed | {"trips": 0})[3].shape == (0, 4)
    with pytest.raises(ts.InputError, match="index 600 is out of range for an axis of size 600"):
        model(**net.feed | {"trips": 603})
    assert "mix" in {node for kernel in model.profile(**net.feed) for node in kernel.nodes}


opencl = pytest.mark.requires_device("opencl")


@pytest.mark.parametrize(
    ("pin", "stops"),
    [
        ({"*": "cpu:1"}, True),
        ({"*": "cpu", "mix": "cpu:1"}, False),
        pytest.param({"*": "opencl:0"}, True, marks=opencl),
        pytest.param({"*": "cpu", "mix": "opencl:0", "tanh": "opencl:0"}, False, marks=opencl),
    ],
    ids=str,
)
def test_the_body_of_a_loop_is_placed(pin, stops):
    net, proto = stepping(stops)
    model = _check(net, proto, {"trips": 3}, {"trips": 30}, pin=pin, fallback=None)
    assert devices_of(model)["mix"] == pin.get("mix", pin["*"])


@opencl
def test_a_counted_loop_on_a_device_copies_nothing_for_a_step(transfers):
    net, row = Net(), ("float32", (4,))
    graph = net.subgraph(
        lambda total, item: [net.Add(total, item)] * 2, row, row, outputs=[row, row]
    )
    x = net.input((300, 4), "x", ["n", 4])
    proto = net.model(*net.Scan(net.random(4), x, body=graph, num_scan_inputs=1, outputs=2))
    model = _check(net, proto, pin={"*": "opencl"}, fallback=None)
    transfers.clear()
    model(**net.feed)
    assert len(transfers) < 8
    assert set(devices_of(model).values()) == {"opencl:0"}


def test_branches_of_one_shape_are_one_plan_and_check_only_their_own_indices(compiles):
    net = Net()
    x, at = net.input((5, 3), "x", ["n", 3]), net.input(np.array(9), "at")
    y = net.Exp(x)
    for _ in range(3):
        sides = (
            net.subgraph(lambda y=y: [net.Add(y, net.Gather(x, at))]),
            net.subgraph(lambda y=y: [y]),
        )
        y = net.If(net.input(np.array(False)), then_branch=sides[0], else_branch=sides[1])
    model = _check(net, net.model(y), {"x2": True, "at": 1}, {"x3": True, "x4": True, "at": -1})
    assert len(compiles) == 1
    with pytest.raises(ts.InputError, match="index 9 is out of range"):
        model(**net.feed | {"x3": np.array(True)})


def test_a_loop_that_runs_off_its_data_stops_and_one_that_never_ends_can_be_interrupted():
    python("""
        import signal, numpy as np, pytest, tvmsched as ts
        from tests.nets import Net

        net, signal_after = Net(), lambda: signal.setitimer(signal.ITIMER_REAL, 0.2)
        x, stride = net.input(np.ones(5, np.float32)), net.input(np.array(1))
        def body(step, _, at):
            return net.Greater(net.Gather(x, at), 0.0), net.Add(at, stride)
        graph = net.subgraph(body, ("int64", ()), ("bool", ()), ("int64", ()))
        model = ts.compile(net.model(net.Loop("", np.array(True), np.array(0), body=graph)))
        with pytest.raises(ts.InputError, match="index 5 is out of range"):
            model(np.ones(5, np.float32), 1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal_after(), model(np.ones(5, np.float32), 0)
        assert model(np.float32([1, 1, 0, 1, 1]), 1) == [3]
    """)


def test_a_random_operator_draws_anew_in_each_step():
    net = Net()
    graph = net.subgraph(
        lambda _, going: [going, net.RandomUniform(shape=[3])],
        STEP,
        FLAG,
        outputs=[FLAG, ("float32", (3,))],
    )
    (drawn,) = net.run(net.Loop(np.array(4), "", body=graph))
    assert len(np.unique(drawn, axis=0)) == 4
