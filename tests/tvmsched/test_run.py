"""`model.run`: data that stays on its device, chosen outputs, and outputs written in place."""

import numpy as np
import onnx
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, reference
from tests.tvmsched.test_symbolic_sizes import _feed, attention

pytestmark = pytest.mark.filterwarnings("error::tvmsched.FallbackWarning")
opencl = pytest.mark.requires_device("opencl")
DEVICES = ["cpu:1", pytest.param("opencl:0", marks=opencl)]


def two_outputs():
    net = Net()
    x = net.input((3, 8), "x", ["n", 8])
    hidden = net.Tanh(net.MatMul(x, net.weight(8, 8), name="first"), name="tanh")
    y = net.Add(net.MatMul(hidden, net.weight(8, 8), name="second"), x, name="skip")
    return net, net.model(y, hidden), (y, hidden)


def arrays_of(results):
    return [np.asarray(x) for x in results]


@opencl
def test_two_models_pass_a_tensor_with_no_copy_through_the_host(transfers):
    net, proto, (y, _) = two_outputs()
    first, second = (ts.compile(proto, devices="opencl") for _ in range(2))
    for rows in (3, 9, 9):
        given = ts.array(x := net.random(rows, 8), "opencl")
        transfers.clear()
        (middle,) = first.run([given], device="opencl", outputs=[y])
        results = second.run({"x": middle}, device="opencl")
        moved = list(transfers)
        assert {str(each.device) for each in results} == {"opencl:0"}
        assert_close(arrays_of(results), reference(proto, {"x": reference(proto, {"x": x})[0]}))
    assert max(moved) < 8 * 8 * 4  # only the tables of sizes
    assert sum(step.bytes_copied for step in second.placement) == moved[-1]


@opencl
@pytest.mark.parametrize("there", [(), ("first", "tanh"), ("second", "skip"), ("*",)])
def test_arrays_may_lie_anywhere_whatever_the_placement(there):
    net, proto, (_, hidden) = two_outputs()
    model = ts.compile(proto, pin={"*": "cpu"} | dict.fromkeys(there, "opencl"))
    expected = reference(proto, net.feed)
    for source in ("cpu", "opencl"):
        x = ts.array(net.feed["x"], source)
        assert_close(model(x), expected)
        for target in ("cpu:1", "opencl:0"):
            results = model.run([x], device=target)
            assert {str(each.device) for each in results} == {target}
            assert_close(arrays_of(results), expected)
            out = {hidden: ts.empty((3, 8), device=target)}
            assert_close(arrays_of(model.run([x], out=out)), expected)


def test_only_the_outputs_asked_for_are_computed():
    net, proto, (y, hidden) = two_outputs()
    model, expected = ts.compile(proto), reference(proto, net.feed)
    assert_close(model.run(net.feed, outputs=[hidden, y]), expected[::-1])
    assert_close(model.run(net.feed, outputs=[hidden]), expected[1:])
    assert [step.nodes for step in model.placement] == [("first", "tanh")]


class Lent:
    """An array that only DLPack can read."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_outputs_are_written_in_place():
    net, proto, (y, hidden) = two_outputs()
    model, expected = ts.compile(proto), reference(proto, net.feed)
    plain, strided = np.zeros((3, 8), np.float32), np.zeros((3, 16), np.float32)[:, ::2]
    results = model.run([Lent(net.feed["x"])], out={y: strided, hidden: Lent(plain)})
    assert results[0] is strided
    assert_close([strided, plain], expected)
    assert_close(model.run([ts.eager.Tensor(net.feed["x"])]), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_bad_destination_is_refused_before_anything_is_written(device):
    net, proto, (y, hidden) = two_outputs()
    model, x = ts.compile(proto, devices=[device]), ts.array(net.feed["x"], device)
    good, block = ts.array(np.full((3, 8), 7, np.float32), device), np.zeros(40, np.float32)
    frozen = np.frombuffer(bytes(96), np.float32).reshape(3, 8)
    for inputs, options, message in (
        ([x], {"out": {hidden: ts.empty((3, 9), device=device)}}, r"float32\[3, 8\], but out= has"),
        ([x], {"out": {hidden: np.zeros((3, 8))}}, r"out= has float64\[3, 8\]"),
        ([x], {"out": {hidden: x}}, "overlaps an input"),
        ([x], {"out": {hidden: good}}, "overlaps out"),
        ([block[:24].reshape(3, 8)], {"out": {hidden: block[16:].reshape(3, 8)}}, "overlaps an"),
        ([x], {"out": {hidden: frozen}}, "can be written"),
        ([x], {"out": {hidden: ts.eager.Tensor(frozen)}}, "never changes"),
        ([x], {"out": {"nonesuch": good}}, "no output 'nonesuch'"),
        ([x], {"outputs": [hidden]}, "leaves it out"),
        ([x], {"outputs": y}, "list of names"),
        ([x], {"device": "cpu:2"}, "but device= is cpu:2"),
        (x, {}, "list of the inputs"),
        ([ts.empty((3, 8), "int32", device)], {}, "is int32, but the model takes float32"),
    ):
        with pytest.raises(ts.InputError, match=message):
            model.run(inputs, **options | {"out": {y: good} | options.get("out", {})})
    with pytest.raises(ts.DeviceError, match="cuda:63 is absent"):
        model.run([x], device="cuda:63")
    assert (good.numpy() == 7).all()
    np.testing.assert_array_equal(x.numpy(), net.feed["x"])


@opencl
def test_tensors_stay_on_the_device_across_a_computed_shape(transfers):
    net = Net()
    big = net.Tanh(net.input((64, 64), "x"))
    y = net.Neg(net.Reshape(big, net.Add(net.input(np.array([8, -2]), "shape"), np.int64(1))))
    proto = net.model(y, big)
    model, x = ts.compile(proto, devices="opencl"), ts.array(net.feed["x"], "opencl")
    feed, untouched = net.feed | {"shape": np.array([7, -2])}, ts.array(x, "opencl")
    transfers.clear()
    results = model.run(feed | {"x": x}, device="opencl")
    assert max(transfers) < 100
    assert_close(arrays_of(results), reference(proto, feed))
    with pytest.raises(ts.InputError, match="but out= has"):
        model.run(feed, out={big: untouched, y: np.zeros(3, np.float32)})
    np.testing.assert_array_equal(untouched.numpy(), net.feed["x"])


@opencl
def test_index_notation_and_eager_tensors_hand_over_device_memory(transfers):
    square = ts.tc.define("def f(float(N) A) -> (B) { B(i) = A(i) * A(i) }").f
    net = Net()
    model = ts.compile(net.model(net.Neg(net.input((500,)))), devices="opencl")
    x, out = ts.array(values := net.random(500), "opencl"), ts.empty(500, device="opencl")
    transfers.clear()
    doubled = ts.eager.Tensor(square(x), "opencl") * 2
    square(*model.run([doubled], device="opencl"), outputs=out)
    assert max(transfers) < 100
    assert_close([out.numpy()], [4 * values**4])


def test_outputs_and_metadata(tmp_path):
    _, proto, (y, hidden) = two_outputs()
    onnx.helper.set_model_props(proto, {"labels": "cat, chien, 犬"})
    ts.compile(proto).save(tmp_path / "m.tvms")
    model = ts.load(tmp_path / "m.tvms")
    assert model.metadata == {"labels": "cat, chien, 犬"}
    described = [(x.name, x.dtype, x.shape) for x in model.outputs]
    assert described == [(y, "float32", ("n", 8)), (hidden, "float32", ("n", 8))]
    assert [x.shape for x in ts.compile(proto, shapes={"x": (5, 8)}).outputs] == [(5, 8)] * 2


@pytest.mark.parametrize("device", DEVICES)
def test_sizes_share_an_arena_that_shrinks_after_a_huge_call(device):
    net, proto = attention()
    longest, model = (ts.compile(proto, devices=[device]) for _ in range(2))
    # Short calls may keep all their scores, up to the size of a cache, so the longest is well past.
    longest(**_feed(net, 1, 600, 600))
    for tokens in (*range(6, 601, 66), 40, 70):
        model(**_feed(net, 1, tokens, tokens))
    assert model.memory[device] <= 1.05 * longest.memory[device]
    for tokens in range(1, 11):
        assert_close(model(**(feed := _feed(net, 1, tokens, 2))), reference(proto, feed))
    assert model.memory[device] < longest.memory[device] / 3
