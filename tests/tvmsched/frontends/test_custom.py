import numpy as np
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close
from tvmsched import te
from tvmsched.frontends import custom


@pytest.fixture(autouse=True)
def _nothing_registered(monkeypatch):
    monkeypatch.setattr(custom, "_REGISTERED", {})


def _distances(a, b, power=2.0):
    k = te.reduce_axis((0, a.shape[1]))
    squares = te.compute(
        (a.shape[0], b.shape[0]), lambda i, j: te.sum((a[i, k] - b[j, k]) * (a[i, k] - b[j, k]), k)
    )
    return squares, te.compute(squares.shape, lambda i, j: te.power(squares[i, j], power / 2))


def _model(**attributes):
    net = Net()
    x, centres = net.input((5, 12), "x", ["n", 12]), net.random(7, 12)
    made = net.Distances(net.Relu(x), centres, domain="com.example", outputs=2, **attributes)
    return net, centres, net.model(made[0], net.Neg(made[1]))


def test_an_operator_with_attributes_free_sizes_and_two_results(compiles):
    net, centres, proto = _model(power=3.0)
    with pytest.raises(ts.ModelError, match=r"com\.example\.Distances.*register_op"):
        ts.compile(proto)
    ts.register_op("Distances", _distances, domain="com.example")
    model = ts.compile(proto)
    for x in (net.random(n, 12) for n in (5, 1, 40)):
        squares = ((x.clip(0)[:, None] - centres) ** 2).sum(-1)
        assert_close(model(x), [squares, -(squares**1.5)])
    assert len(compiles) == 1


def test_a_new_definition_is_never_served_stale(tmp_path):
    net = Net()
    proto = net.model(net.Scale(net.input(np.float32([1, 2]))))
    for factor in (2, 3):
        ts.register_op("Scale")(lambda x, n=factor: te.compute(x.shape, lambda i: x[i] * n))
        model = ts.compile(proto)
        assert model(**net.feed)[0].tolist() == [factor, 2 * factor]
    model.save(tmp_path / "m.tvms")
    custom._REGISTERED.clear()
    assert ts.load(tmp_path / "m.tvms")(**net.feed)[0].tolist() == [3, 6]
    with pytest.raises(ts.ModelError, match=r"Scale.*register_op"):
        ts.load(tmp_path / "m.tvms", pin={"*": "cpu:1"})


@pytest.mark.parametrize(
    ("compute", "attributes", "message"),
    [
        (_distances, {"metric": "l1"}, "Distances with metric, which its function lacks"),
        (lambda a, b: None, {}, "must return te tensors"),
        (lambda a: a, {}, "Distances.*takes 1 positional"),
        (lambda a, b: _distances(a, b)[0], {}, "its output"),
    ],
)
def test_a_function_that_does_not_fit(compute, attributes, message):
    ts.register_op("Distances", compute)
    with pytest.raises(ts.ModelError, match=message):
        ts.compile(_model(**attributes)[2], shapes={"x": (5, 12)})


def test_bad_arguments():
    for arguments in ((_distances,), ("Distances", 3)):
        with pytest.raises(ts.InputError, match="register_op"):
            ts.register_op(*arguments)
