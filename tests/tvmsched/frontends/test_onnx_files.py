import numpy as np
import onnx
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, reference, small_cnn


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"<!DOCTYPE html><html>Not found</html>", "is text, not binary ONNX"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_files_that_are_not_models(content, message, tmp_path):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ts.ModelError, match=rf"m\.onnx.*{message}"):
        ts.compile(tmp_path / "m.onnx")


def test_things_that_are_not_files(tmp_path):
    for model, message in ((tmp_path, "not a regular file"), (42, "not int"), ("a\0b", "null")):
        with pytest.raises(ts.ModelError, match=message):
            ts.compile(model)


def test_a_file_cut_at_any_byte(tmp_path):
    net = Net()
    data = net.model(net.Add(net.input((4,)), net.random(4))).SerializeToString()
    for length in range(len(data)):
        (tmp_path / "cut.onnx").write_bytes(data[:length])
        with pytest.raises(ts.ModelError, match=r"cut\.onnx"):
            ts.compile(tmp_path / "cut.onnx")


def test_corrupt_files_give_results_or_our_errors(tmp_path):
    net = Net()
    x = net.Conv(net.input((1, 2, 5, 5)), net.weight(2, 2, 2, 2), strides=[1, 2], pads=[1] * 4)
    x = net.Gather(net.MaxPool(x, kernel_shape=[2, 2]), [1], axis=2)
    data = net.model(net.Softmax(net.Reshape(x, [2, -1]))).SerializeToString()
    refused = 0
    for at, byte in zip(range(len(data)), net.rng.integers(256, size=len(data)), strict=True):
        (tmp_path / "m.onnx").write_bytes(data[:at] + bytes([byte]) + data[at + 1 :])
        try:
            ts.compile(tmp_path / "m.onnx")(*net.feed.values())
        except ts.Error:
            refused += 1
    assert len(data) / 2 < refused < len(data)


def test_all_that_is_unsupported_is_listed_at_once():
    net = Net()
    x = net.Frobnicate(net.input((2, 2)), name="first")
    x = net.Relu(net.RegexFullMatch(net.RegexFullMatch(x, name="second")), domain="com.example")
    with pytest.raises(ts.ModelError) as caught:
        ts.compile(net.model(net.Abs(x, scale=2.0)))
    for part in (
        "Frobnicate (node 'first')",
        "RegexFullMatch (node 'second' and 1 more)",
        "com.example.Relu",
        "Abs with scale",
    ):
        assert part in str(caught.value)


def test_malformed_graphs():
    net = Net()
    x = net.input((2, 3))
    for output, message in (
        (net.Add(x, "nowhere"), "nothing defines the tensor 'nowhere'"),
        (net.Add(x, "v1_0", name="loop"), "'loop'.*depends on itself"),
        (net.MatMul(x, x, name="square"), r"'square' \(MatMul\)"),
        (net.Reshape(x, [4, 2], name="bend"), r"'bend' \(Reshape\)"),
        (net.Add(x, [1], name="mixed"), r"'mixed' \(Add\)"),
        (net.BatchNormalization(x, *net.random(4, 2)), "BatchNormalization"),
    ):
        with pytest.raises(ts.ModelError, match=message) as caught:
            ts.compile(net.model(output))
        assert "\n" not in str(caught.value)


def test_models_as_exporters_leave_them(capfd):
    net, proto = small_cnn()
    expected = reference(proto, net.feed)
    net.RegexFullMatch("image")  # unsupported, but dead
    net.nodes.reverse()
    net.input(np.zeros(2, np.int8), "unused/入力 1")
    for node in net.nodes:
        node.name = "same"
    for tensor in net.initializers:
        net.inputs.append(onnx.helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    untidy = net.model(proto.graph.output[0].name)
    before = untidy.SerializeToString()
    assert_close(ts.compile(untidy)(**net.feed), expected)
    assert untidy.SerializeToString() == before
    assert capfd.readouterr() == ("", "")


def test_external_data(tmp_path):
    net, proto = small_cnn()
    expected, path = reference(proto, net.feed), tmp_path / "m.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert_close(ts.compile(path)(**net.feed), expected)
    with pytest.raises(ts.ModelError, match="pass the model's path"):
        ts.compile(proto)
    (tmp_path / "m.data").write_bytes(bytes(100))
    with pytest.raises(ts.ModelError, match=r"m\.data doesn't hold"):
        ts.compile(path)
    proto.graph.initializer[0].external_data[0].value = "../m.data"
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(ts.ModelError, match="outside the model's folder"):
        ts.compile(path)
