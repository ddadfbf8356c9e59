"""Branches, loops and shapes that depend on the values of the inputs."""

import pickle

import numpy as np
import pytest
from onnx import numpy_helper

import tvmsched as ts
from tests.nets import Net, assert_close, reference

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
