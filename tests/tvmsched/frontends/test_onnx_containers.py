"""Sequences, optionals, and inputs that have defaults, against ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, reference


def _parsed(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')


def _check(model, proto, **feed):
    for result, due in zip(model(**feed), reference(proto, feed), strict=True):
        assert type(result) is type(due)
        if due is not None:
            assert_close(*(x if isinstance(x, list) else [x] for x in (result, due)))


def test_fixed_sequences_are_part_of_one_plan(compiles):
    net = Net()
    x = net.input(net.random(6, 10), "x", ["n", 10])
    even, uneven = (net.SplitToSequence(x, split, axis=1) for split in (5, [3, 0, 7]))
    made = net.SequenceConstruct(net.SequenceAt(uneven, -1), net.SequenceAt(even, 1))
    made = net.SequenceErase(net.SequenceInsert(made, net.Neg(x), 1), 0)
    joined = net.ConcatFromSequence(made, axis=-1), net.ConcatFromSequence(even, axis=1, new_axis=1)
    model = ts.compile(proto := net.model(*joined, net.SequenceLength(made)))
    for rows in (6, 2):
        _check(model, proto, x=net.random(rows, 10))
    assert [x.continuation for x in compiles] == [None]


_STACKING = """g (float[n, 3] x, int64 trips) => (float[a, b] y, seq(float[3]) all) {
    rows = SplitToSequence <keepdims = 0> (x)
    none = SequenceEmpty ()
    all = Loop (trips, "", none) <body = b (int64 i, bool c, seq(float[3]) s)
        => (bool d, seq(float[3]) t) {
        d = Identity(c)  row = SequenceAt(rows, i)  e = Exp(row)  t = SequenceInsert(s, e) }>
    y = ConcatFromSequence <axis = 1, new_axis = 1> (all)
}"""


def test_a_loop_that_appends_needs_no_plan_for_each_length(compiles):
    model, x = ts.compile(proto := _parsed(_STACKING)), Net().random(9, 3)
    _check(model, proto, x=x, trips=np.array(4))
    count = len(compiles)
    for rows, trips in ((9, 7), (5, 5)):
        _check(model, proto, x=x[:rows], trips=np.array(trips))
    assert len(compiles) == count
    with pytest.raises(ts.InputError, match="position is outside its sequence"):
        model(x, 10)


_EDITING = """g (seq(float[?, ?]) s, int64 at, optional(float[2, 2]) more)
    => (seq(float[?, ?]) t, float[?, ?] y) {
    y = SequenceAt(s, at)
    has = OptionalHasElement(more)
    t = If (has) <
        then_branch = a () => (seq(float[?, ?]) u) {
            m = OptionalGetElement(more)  u = SequenceInsert(s, m, at) },
        else_branch = b () => (seq(float[?, ?]) v) { v = SequenceErase(s, at) }>
}"""


def test_containers_as_inputs_and_outputs(tmp_path):
    ts.compile(proto := _parsed(_EDITING)).save(tmp_path / "model.tvms")
    model, net = ts.load(tmp_path / "model.tvms"), Net()
    assert [str(x) for x in model.inputs] == [
        "sequence of float32[?, ?]",
        "int64[]",
        "optional of float32[2, 2]",
    ]
    assert model.output_names == tuple(x.name for x in model.outputs) == ("t", "y")
    s = [net.random(2, 3), net.random(1, 5), net.random(4, 1)]
    _check(model, proto, s=s, at=np.array(1), more=net.random(2, 2))
    _check(model, proto, s=s, at=np.array(-1))
    assert_close(model.run([s, -1, None], outputs=["t"])[0], s[:2])
    assert_close(next(model.stream([(s, -1)]))[0], s[:2])
    for given, message in ((s[0], "pass a list of arrays"), ([s[0][0]], r"has shape \(3,\)")):
        with pytest.raises(ts.InputError, match=message):
            model(given, 0)


def test_an_empty_optional_is_none_and_has_no_element():
    proto = _parsed("g (optional(float[2]) x) => (optional(float[2]) y) { y = Identity(x) }")
    assert ts.compile(proto)() == [None]
    proto = _parsed("g (optional(float[2]) x) => (float[2] y) { y = OptionalGetElement(x) }")
    with pytest.raises(ts.InputError, match="its optional is empty"):
        ts.compile(proto)(None)


def test_scan_of_opset_8_with_lengths():
    text = """g (int64[2] n, float[2, 3] h, float[2, 4, 3] x)
        => (float[2, 3] y, float[2, 4, 3] all) {
        y, all = Scan (n, h, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[3] s, float[3] e) => (float[3] t, float[3] o) {
                t = Add(s, e)  o = Neg(t) }> }"""
    net, proto = Net(), _parsed(text, 8)
    _check(ts.compile(proto), proto, n=np.array([4, 2]), h=net.random(2, 3), x=net.random(2, 4, 3))


def test_an_initializer_that_is_an_input_is_a_default(tmp_path):
    net = Net()
    y = net.Add(net.MatMul(net.input((4, 9), "x"), net.weight(9, 9)), net.random(9))
    for name, shape in (("c0", (9, 9)), ("c1", (9,))):
        net.inputs.append(onnx.helper.make_tensor_value_info(name, 1, shape))
    ts.compile(proto := net.model(y)).save(tmp_path / "model.tvms")
    model = ts.load(tmp_path / "model.tvms")
    assert [x.name for x in model.inputs] == ["x"]
    for more in ({"c0": net.random(9, 9)}, {}, {"c0": net.random(9, 9), "c1": net.random(9)}):
        _check(model, proto, **net.feed, **more)
    assert_close(model.run(net.feed | more), reference(proto, net.feed | more))
    with pytest.raises(ts.InputError, match="'c1' has shape"):
        model(**net.feed, c1=net.random(8))
