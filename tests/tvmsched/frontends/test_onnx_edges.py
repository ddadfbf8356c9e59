"""Sizes that floats decide, integers that overflow, and forms that only ONNX's checker refuses."""

import gzip
import io
import itertools
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, reference, small_cnn

REPORTED = Path(__file__).parents[4] / "shared" / "reported"


@pytest.mark.skipif(not REPORTED.exists(), reason="needs ../shared")
@pytest.mark.thorough
def test_the_reported_models():
    paths = sorted(REPORTED.glob("*.onnx"))
    assert paths
    for path in paths:
        feed = dict(np.load(path.with_suffix(".npz")))
        due = feed.pop("expected")
        assert_close(ts.compile(path)(**feed)[:1], [due])


def _check_calls(net, output, feeds):
    model = ts.compile(proto := net.model(output))
    for feed in feeds:
        assert_close(model(**feed), reference(proto, feed))
    return model


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor"])
@pytest.mark.parametrize("mode", ["half_pixel", "asymmetric"])
def test_nearest_pixels_at_ties(mode, rounding, compiles):
    net = Net()
    x, sizes = net.input(np.float32(0), "x", ["n"]), net.input([1], "sizes")
    y = net.Resize(x, "", "", sizes, nearest_mode=rounding, coordinate_transformation_mode=mode)
    pairs = itertools.permutations(range(2, 40, 2), 2)
    _check_calls(net, y, ({"x": np.arange(a, dtype="f"), "sizes": np.array([b])} for a, b in pairs))
    assert len(compiles) == 2


def test_a_tie_of_fixed_sizes():
    net = Net()
    net.check(net.Resize(net.input((20, 20)), "", "", [26, 26]))


@pytest.mark.parametrize("scale", [0.7, 1 / 300, 300.0, 1.1, 1 / 3])
def test_decimal_scales_of_symbolic_sizes(scale, compiles):
    net = Net()
    y = net.Resize(
        net.input(np.float32(0), "x", [2, "n"]), "", np.float32([1, scale]), mode="linear"
    )
    unit = 300 if scale < 0.01 else 10
    _check_calls(net, y, ({"x": net.random(2, n)} for n in (4 * unit, 9 * unit, 7 * unit + 1)))
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "options",
    [{"mode": "nearest"}, {"mode": "linear", "antialias": 1}, {"mode": "cubic", "antialias": 1}],
    ids=str,
)
@pytest.mark.parametrize("by", ["scales", "sizes"])
@pytest.mark.sampled(5)
def test_computed_scales_and_sizes_compile_once(by, options, compiles):
    net = Net()
    x, given = (
        net.input((1, 2, 21, 40), "x"),
        net.input(np.zeros(2, "f" if by == "scales" else "q"), by),
    )
    y = net.Resize(x, "", *[""] * (by == "sizes"), given, axes=[2, 3], **options)
    values = (
        np.float32([[0.7, 0.35], [0.2, 0.7], [0.5, 0.15]])
        if by == "scales"
        else np.array([[9, 30], [4, 7], [17, 3]])
    )
    model = _check_calls(net, y, (net.feed | {by: each} for each in values))
    assert len(compiles) == 2
    with pytest.raises(ts.InputError, match=r"not a positive number|can't resize|not valid"):
        model(net.feed["x"], -values[0])


def test_ranges_of_floats(compiles):
    net = Net()
    bounds = [(0, 1, 0.01), (0.1, 1, 0.3), (5, -2.5, -0.7), (0, 0.3, 0.1)]
    net.check(*(net.Range(*map(np.float32, each)) for each in bounds))
    compiles.clear()
    y = net.Range(*(net.input(np.float32(0), name) for name in "abc"))
    feeds = ({k: np.array(x, "f") for k, x in zip("abc", each, strict=True)} for each in bounds)
    model = _check_calls(net, y, feeds)
    assert len(compiles) == 2
    assert model(3, 1, 1)[0].shape == (0,)
    for wrong in ((0, 1, 0), (0, np.nan, 1), (0, 1e30, 1)):
        with pytest.raises(ts.InputError, match="its step is 0, or"):
            model(*wrong)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_the_mean_of_integers_does_not_overflow(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high, high, high - 1], [low, low + 1, low + 1], [high, low, 2], [low // 2, 7, 0]]
    net = Net()
    (result,) = net.run(net.ReduceMean(net.input(np.array(rows, dtype)), [1], keepdims=0))
    assert result.tolist() == [abs(sum(x)) // 3 * (1 if sum(x) > 0 else -1) for x in rows]


@pytest.mark.parametrize(("dtype", "factor"), [("int32", 2**30 + 5), ("int64", 2**62 + 5)])
def test_arithmetic_on_sizes_wraps(dtype, factor):
    net = Net()
    size = net.Shape(net.input(np.float32(0), "x", ["n"]))
    size = net.Cast(size, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    y = net.Add(net.Mul(size, np.array([factor], dtype)), size)
    _check_calls(net, y, ({"x": net.random(n)} for n in (1, 4, 7)))


@pytest.mark.parametrize("opset", [18, 19])
def test_a_window_may_be_larger_than_its_input(opset):
    net = Net(opset=opset)
    x, window = net.input((1, 2, 2, 5)), {"kernel_shape": [3, 3], "strides": [3, 2]}
    counted = (net.AveragePool(x, count_include_pad=1, ceil_mode=i, **window) for i in range(2))
    empty = net.MaxPool(x, kernel_shape=[3, 3])
    net.check(
        net.MaxPool(x, **window),
        net.AveragePool(x, **window),
        net.LpPool(x, **window),
        *counted,
        empty,
    )


def test_nothing_to_compute():
    net = Net()
    empty, x = net.input((0, 2, 4, 4)), net.input((3, 5))
    resized = (
        net.Resize(empty, "", "", [0, 2, 8, 8]),
        net.Resize(empty, "", np.float32([1, 1, 2, 2])),
    )
    net.check(
        *resized, *net.TopK(x, [0], outputs=2), *net.TopK(x, net.input([0]), axis=0, outputs=2)
    )


def test_forms_that_the_checker_refuses():
    net = Net()
    signal, x = net.input((2, 100)), net.input((2, 6, 3, 3))
    norm = net.GroupNormalization(x, *net.random(2, 2), num_groups=2)
    a, b = (net.input(net.random(1, n), shape=["batch", "length"]) for n in (3, 7))
    net.check(net.STFT(signal, 8, net.random(16)), norm, net.Concat(a, b, axis=1))


def test_the_lowest_and_highest_frequencies_of_a_real_signal_are_real():
    net = Net()
    (spectra,) = net.run(net.STFT(net.input((1, 100, 1)), 5, net.random(20)))
    assert not spectra[:, :, [0, 10], 1].any()


def test_batch_statistics_and_determinants():
    net = Net()
    given = net.input((4, 3, 5)), *np.abs(net.random(4, 3))
    net.check(*net.BatchNormalization(*given, training_mode=1, momentum=0.8, outputs=3))
    x = net.random(4, 9, 9)
    x[1, 0, 0], x[2, :, 3] = 0, 0
    net = Net()
    assert_close(net.run(net.Det(net.input(x))), [np.linalg.det(x)])


def test_constants_past_the_limit_are_refused():
    net = Net()
    y = net.ReduceSum(net.Sin(net.Range(0.0, 2.0**39, 1.0)))
    with pytest.raises(ts.ModelError, match=r"its constants take .* \(Sin\), and the limit is"):
        net.run(y)


def test_a_split_into_hundreds_shares_its_kernel():
    net = Net()
    model = net.check(*net.Split(net.input((3, 1200)), axis=1, num_outputs=400, outputs=400))
    assert len(model.placement._plan.objects) < 5


def _zipped(data):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("model.onnx", data)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (gzip.compress, "gunzip"),
        (_zipped, "unzip it"),
        (lambda data: b"\x14\0\0\0ORTM" + data, r"\.ort format"),
        (lambda _: b"<!DOCTYPE html>\n<title>model.onnx</title>", "is text"),
        (lambda data: str(onnx.ModelProto.FromString(data)).encode(), "is text"),
        (lambda _: "ir_version: 10".encode("utf-16"), "is text"),
    ],
)
def test_another_kind_of_file_is_named(change, message, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(change(small_cnn()[1].SerializeToString()))
    with pytest.raises(ts.ModelError, match=message):
        ts.compile(path)
