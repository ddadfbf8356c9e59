"""Each kind of fallback, with the fault caused and the result checked."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvmsched as ts
from schedules.gpu import direct
from tests.nets import Net, assert_close, devices_of, python, reference, small_cnn

pytestmark = pytest.mark.filterwarnings("error::tvmsched.FallbackWarning")
opencl = pytest.mark.requires_device("opencl")
ABSENT = "cuda:63"


def _falls_back(net, proto, message, **options):
    """It warns once and is right, or with no fallback it raises. Returns the nodes that moved."""
    with pytest.raises(ts.DeviceError, match=message):
        ts.compile(proto, fallback=None, **options)(**net.feed)
    with pytest.warns(ts.FallbackWarning, match=message) as caught:  # noqa: PT031
        model = ts.compile(proto, **options)
        for _ in range(2):
            assert_close(model(**net.feed), reference(proto, net.feed))
    assert [warning.filename for warning in caught] == [__file__]
    moved = [step for step in model.placement if step.reason.startswith("fallback")]
    assert all(message in step.reason and str(step.device) == "cpu:0" for step in moved)
    return {node for step in moved for node in step.nodes}


def test_an_absent_device():
    pin = {"op:Conv": ABSENT}
    assert _falls_back(*small_cnn(), f"{ABSENT} is absent", pin=pin) >= {"stem", "body"}


def test_unpinned_nodes_take_the_next_device_and_pinned_ones_the_fallback():
    net, proto = small_cnn(batch="n")
    with pytest.warns(ts.FallbackWarning, match="falling back to cpu:1 and cpu:2"):
        model = ts.compile(proto, devices=[ABSENT, "cpu:1"], pin={"head": ABSENT}, fallback="cpu:2")
    assert_close(model(**net.feed), reference(proto, net.feed))
    assert (devices_of(model)["stem"], devices_of(model)["head"]) == ("cpu:1", "cpu:2")
    with pytest.raises(ts.DeviceError, match=r"no device can run 'stem'.*cuda:62 is absent"):
        ts.compile(proto, devices=[ABSENT], fallback="cuda:62")


@opencl
def test_an_operator_that_the_device_lacks():
    net = Net()
    y = net.Exp(net.CumSum(net.Tanh(net.input((5, 7))), np.int64(1), name="scan"))
    assert _falls_back(net, net.model(y), "not support CumSum", devices="opencl") == {"scan"}


@opencl
def test_a_dtype_that_the_device_lacks():
    if "float16" not in ts.device("opencl")._describe().lacks:
        pytest.skip("this OpenCL device has float16")
    net = Net()
    x = net.Cast(net.Neg(net.input(np.float16([1, 2.5])), name="half"), to=1, name="widen")
    moved = _falls_back(net, net.model(net.Exp(x)), "not support float16", devices="opencl")
    assert moved == {"half", "widen"}


@opencl
def test_a_kernel_that_cannot_be_scheduled(monkeypatch, cache_dir):
    monkeypatch.setattr(direct, "schedule", lambda *_: 1 / 0)
    moved = _falls_back(*small_cnn(), "cannot build a kernel", devices="opencl")
    assert moved == {"stem", "relu", "body", "skip"}


def _in_pocl(script, **environment):
    """PoCL reads its settings once, and they make real faults."""
    if not ts.device("opencl").name.startswith(("pthread", "cpu")):
        pytest.skip("opencl:0 is not PoCL")
    python("from tests.tvmsched.test_fallback import Net, _falls_back" + script, **environment)


@opencl
def test_a_kernel_that_the_driver_cannot_build():
    """A macro breaks the source of products, and of nothing else."""
    script = """
net = Net()
y = net.Tanh(net.MatMul(net.Softmax(net.input((9, 9)), name="soft"), net.weight(9, 9)), name="t")
moved = _falls_back(net, net.model(y), "cannot build a kernel", devices="opencl")
assert moved == {"MatMul_1", "t"}, moved
"""
    _in_pocl(script, POCL_EXTRA_BUILD_FLAGS="-Dcolumns_ptr=0")


@opencl
def test_a_tensor_that_does_not_fit():
    script = """
net = Net()
x = net.MatMul(net.input((8,)), net.weight(8, 9000), name="small")
wide = net.Mul(net.Unsqueeze(x, [1]), x, name="outer")
y = net.MatMul(wide, net.weight(9000, 1), name="reader")
moved = _falls_back(net, net.model(y), "cannot hold 324,000,000 bytes", devices="opencl")
assert "small" not in moved and {"outer", "reader"} <= moved, moved
"""
    _in_pocl(script, POCL_MEMORY_LIMIT="1")


@opencl
def test_small_devices_get_kernels_and_arenas_that_fit():
    script = """
net = Net()
x = net.input((6000, 8))
a, b = (net.MatMul(x, net.weight(8, 6000)) for _ in range(2))
outputs = [net.MatMul(y, net.weight(6000, 1)) for y in (b, a)]
net.check(*outputs, devices="opencl", fallback=None)
"""
    _in_pocl(script, POCL_MEMORY_LIMIT="1", POCL_MAX_WORK_GROUP_SIZE="100")


@opencl
def test_memory_that_runs_out(monkeypatch):
    import pyopencl

    allocate = pyopencl.Buffer
    monkeypatch.setattr(
        pyopencl, "Buffer", lambda context, flags, _: allocate(context, flags, 1 << 50)
    )
    assert "stem" in _falls_back(*small_cnn(), "cannot allocate", devices="opencl")


@opencl
def test_a_failure_during_a_run(launches):
    net, proto = small_cnn(batch="n")
    model = ts.compile(proto, pin={"*": "cpu", "op:Conv": "opencl", "head": "cpu:1"})
    feeds = [{"image": net.random(n, 3, 32, 32)} for n in (1, 2)]
    model(**feeds[1])
    launches["failing"] = launches["count"] + 2  # the second of the next call
    with pytest.warns(ts.FallbackWarning, match="opencl:0 cannot run a kernel"):
        assert_close(model(**feeds[0]), reference(proto, feeds[0]))
    for feed in feeds:
        assert_close(model(**feed), reference(proto, feed))
    assert launches["count"] == launches["failing"]
    assert set(devices_of(model).values()) == {"cpu:0", "cpu:1"}
    assert "stem" in _falls_back(net, proto, "cannot run a kernel", devices="opencl")


@opencl
def test_threads_share_a_model_while_its_device_fails(launches):
    net, proto = small_cnn()
    model = ts.compile(proto, pin={"*": "cpu", "op:Conv": "opencl"})
    images = [net.random(1, 3, 32, 32) for _ in range(48)]
    launches["failing"] = 70
    with pytest.warns(ts.FallbackWarning) as caught, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, images))
    assert len(caught) == 1
    for image, result in zip(images, results, strict=True):
        assert_close(result, reference(proto, {"image": image}))


@opencl
def test_a_forked_child_falls_back():
    python("""
        import os, warnings, tvmsched as ts
        from tests.nets import assert_close, small_cnn
        net, proto = small_cnn()
        model = ts.compile(proto, devices="opencl")
        expected = model(**net.feed)
        if (child := os.fork()) == 0:
            with warnings.catch_warnings(record=True) as caught:
                assert_close(model(**net.feed), expected)
            os._exit("forked" not in str(caught[0].message))
        assert os.waitpid(child, 0)[1] == 0
    """)


@opencl
def test_weights_are_uploaded_once_and_copies_do_not_block(monkeypatch):
    import pyopencl

    copies, copy = [], pyopencl.enqueue_copy

    def noted(queue, target, source, **options):
        copies.append((getattr(source, "nbytes", None), options["is_blocking"]))
        return copy(queue, target, source, **options)

    monkeypatch.setattr(pyopencl, "enqueue_copy", noted)
    net = Net()
    weights, x = net.weight(32, 48), net.random(16, 32)
    model = ts.compile(net.model(net.MatMul(net.input(x), weights)), devices="opencl")
    for _ in range(3):
        assert_close(model(x), [x @ weights])
    assert copies == [(weights.nbytes, False), *[(x.nbytes, False), (None, False)] * 3]


@opencl
def test_a_bad_input_is_no_fault_of_the_device():
    net = Net()
    index, divisor = net.input(np.int64([1, 2]), "index"), net.input(np.int64([1, 2]), "divisor")
    y = net.Gather(net.weight(5, 4), net.Div(index, divisor))
    model = net.check(y, devices="opencl")
    for change, message in (
        ({"index": np.int64([1 << 40, 0])}, "check input"),
        ({"divisor": np.int64([1, 0])}, "zero"),
        ({"index": np.int64([1])}, "shape"),
    ):
        with pytest.raises(ts.InputError, match=message):
            model(**net.feed | change)
    assert_close(model(**net.feed), reference(net.model(y), net.feed))
    assert set(devices_of(model).values()) == {"opencl:0"}


def test_a_model_saved_for_an_absent_gpu_keeps_its_code(tmp_path):
    net, proto = small_cnn()
    with pytest.warns(ts.FallbackWarning):
        ts.compile(proto, pin={"head": ABSENT}).save(path := tmp_path / "gpu.tvms")
    assert b"__global__" in path.read_bytes()
    with pytest.warns(ts.FallbackWarning, match=f"{ABSENT} is absent"):
        model = ts.load(path)
    assert_close(model(**net.feed), reference(proto, net.feed))
    model.save(tmp_path / "again.tvms")
    assert (tmp_path / "again.tvms").read_bytes() == path.read_bytes()
    with pytest.raises(ts.DeviceError, match=f"{ABSENT} is absent"):
        ts.load(path, fallback=None)
    with warnings.catch_warnings(action="error"):
        assert devices_of(ts.load(path, pin={"stem": "cpu:1"}))["stem"] == "cpu:1"
