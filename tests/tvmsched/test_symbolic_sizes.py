"""A model with symbolic sizes is compiled once, and is right at every size or refuses it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, python, reference, small_cnn
from tests.random_graphs import RandomNet


def attention():
    """With its shapes computed as exporters do it, and a cache to append to."""
    net = Net()
    x = net.input((1, 1, 24), "x", ["batch", "tokens", 24])
    past = net.input((1, 3, 1, 8), "past", ["batch", 3, "past", 8])
    mask = net.input((1, 2), "mask", ["batch", "past + tokens"])
    batch, tokens = (net.Unsqueeze(net.Gather(net.Shape(x), i), [0]) for i in (0, 1))
    rows = net.Reshape(net.LayerNormalization(x, *net.random(2, 24)), [-1, 24])

    def heads():
        projected = net.Gemm(rows, net.weight(24, 24), net.random(24))
        split = net.Reshape(projected, net.Concat(batch, tokens, [3, -1], axis=0))
        return net.Transpose(split, perm=[0, 2, 1, 3])

    keys = net.Concat(past, heads(), axis=2)
    scores = net.MatMul(heads(), net.Transpose(keys, perm=[0, 1, 3, 2]))
    mixed = net.MatMul(net.Softmax(net.Add(scores, net.Unsqueeze(mask, [1, 2]))), keys)
    y = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), net.Shape(x))
    return net, net.model(net.Erf(net.MatMul(y, net.weight(24, 37))), keys)


def _feed(net, batch, tokens, past):
    shapes = {"x": (tokens, 24), "past": (3, past, 8), "mask": (past + tokens,)}
    return {name: net.random(batch, *shape) for name, shape in shapes.items()}


SIZES = [(1, 1, 1), (2, 7, 3), (1, 2, 14), (3, 1, 64), (8, 33, 100), (1, 5, 2), (1, 130, 1)]


def test_attention_compiles_once(any_cpu, compiles):
    net, proto = attention()
    model = ts.compile(proto)
    for sizes in SIZES:
        assert_close(model(**(feed := _feed(net, *sizes))), reference(proto, feed))
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "pin", [{"*": "opencl"}, {"op:MatMul": "opencl"}, {"op:Softmax": "cpu:1"}], ids=str
)
def test_on_other_devices(pin, compiles):
    if not all(ts.device(name).exist for name in pin.values()):
        pytest.skip("there is no OpenCL device")
    net, proto = attention()
    pin = {"*": "cpu"} | pin
    model = ts.compile(proto, pin=pin, fallback=None)
    for sizes in SIZES[:5]:
        assert_close(model(**(feed := _feed(net, *sizes))), reference(proto, feed))
    assert len(compiles) == 1


def test_images_of_any_size(any_cpu, compiles):
    net = Net()
    x = net.input((1, 3, 9, 9), "image", ["n", 3, "height", "width"])
    y = net.Conv(x, net.weight(20, 3, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER")
    y = net.Relu(net.BatchNormalization(y, *net.random(4, 20) ** 2))
    y = net.Add(y, net.Conv(y, net.weight(20, 1, 3, 3), pads=[1] * 4, group=20))
    y = net.MaxPool(y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    z = net.Resize(y, "", np.float32([1, 1, 2, 1.5]), mode="linear")
    z = net.ConvTranspose(z, net.weight(20, 2, 4, 4), strides=[2, 2], pads=[1] * 4)
    size = net.Concat(net.Shape(z, end=2), net.Shape(x, start=2), axis=0)
    proto = net.model(net.Concat(x, net.Resize(z, "", "", size), axis=1), net.GlobalAveragePool(y))
    model = ts.compile(proto)
    for batch, *space in ((1, 9, 9), (2, 1, 1), (1, 30, 7), (3, 64, 81)):
        feed = {"image": net.random(batch, 3, *space)}
        assert_close(model(**feed), reference(proto, feed))
    assert len(compiles) == 1


def check_random_model(seed, **options):
    """Every size is symbolic. Those that the model depends on must be refused if they change."""
    net = RandomNet(seed)
    proto = net.model(*net.grow(4))
    for spec in proto.graph.input:
        for size in spec.type.tensor_type.shape.dim:
            size.dim_value = -1
    model, shape = ts.compile(proto, **options), net.feed["x0"].shape
    assert_close(model(**net.feed), reference(proto, net.feed))
    for axis in range(len(shape)):
        other = (*shape[:axis], shape[axis] + net.pick((1, 2, 9, 40)), *shape[axis + 1 :])
        feed = net.feed | {"x0": net.random(*other)}
        try:
            expected = reference(proto, feed)
        except Exception:
            with pytest.raises(ts.InputError):
                model(**feed)
        else:
            assert_close(model(**feed), expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_models(seed):
    check_random_model(seed)


def test_what_was_assumed_of_one_call_is_not_of_the_next():
    net = Net()
    a, b = (net.input((4,), name, [None]) for name in "ab")
    model = ts.compile(net.model(net.Add(a, b), net.Slice(a, [-3], [1 << 62])))
    for m, n in ((4, 4), (2, 2), (4, 1), (1, 5), (0, 1), (6, 6)):
        x, y = net.random(m), net.random(n)
        for result, expected in zip(model(x, y), (x + y, x[-3:]), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
    with pytest.raises(ts.InputError, match=r"'a' \(4,\), 'b' \(3,\).*Add"):
        model(net.random(4), net.random(3))


def test_an_index_is_checked_against_the_size_at_hand(compiles):
    net = Net()
    x, at = net.input((9,), "x", ["n"]), net.input(np.array([5]))
    model = ts.compile(net.model(net.Gather(x, at)))
    assert model(np.arange(9, dtype=np.float32), [-2])[0] == [7]
    with pytest.raises(ts.InputError, match="index 5 is out of range for an axis of size 4"):
        model(net.random(4), [5])
    assert len(compiles) == 1


def test_an_empty_batch_and_fixed_shapes():
    net, proto = small_cnn(batch="n")
    assert ts.compile(proto)(net.random(0, 3, 32, 32))[0].shape == (0, 10)
    fixed = ts.compile(proto, shapes={"image": (2, 3, 32, 32)})
    with pytest.raises(ts.InputError, match="the model takes"):
        fixed(net.random(3, 3, 32, 32))


def test_sizes_from_several_threads():
    net, proto = attention()
    model, feeds = ts.compile(proto), [_feed(net, 1 + i % 3, 1 + i, 40 - i) for i in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for feed, results in zip(feeds, pool.map(lambda x: model(**x), feeds), strict=True):
            assert_close(results, reference(proto, feed))


def test_a_saved_model_serves_new_sizes_with_no_compiler(tmp_path):
    net, proto = attention()
    model = ts.compile(proto)
    model(**_feed(net, 1, 4, 4))
    model.save(tmp_path / "m.tvms")
    np.savez(tmp_path / "in.npz", **(feed := _feed(net, 2, 19, 31)))
    script = """
        import sys, numpy as np, tvmsched as ts
        np.savez(sys.argv[3], *ts.load(sys.argv[1])(**np.load(sys.argv[2])))
        print("tvm" in sys.modules)
    """
    paths = (tmp_path / name for name in ("m.tvms", "in.npz", "out.npz"))
    assert python(script, *paths, TVMSCHED_CACHE_DIR=str(tmp_path)) == "False\n"
    assert_close(np.load(tmp_path / "out.npz").values(), reference(proto, feed))
