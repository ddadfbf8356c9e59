"""Each test does the same to ONNX Runtime and to its stand-in, and compares what they do."""

import json
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, devices_of, python
from tvmsched import ort

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def both(make):
    return make(ort), make(onnxruntime)


def described(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = session.get_modelmeta()
    about = {x: getattr(meta, x) for x in dir(onnxruntime.ModelMetadata) if x[0] != "_"}
    return [[(x.name, x.type, x.shape) for x in each] for each in lists], about


@pytest.mark.parametrize("form", [bytes, str, Path, "saved"])
def test_a_model_is_described_and_run(form, data, feed, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(data)
    if form == "saved":
        ts.compile(path).save(path := tmp_path / "m.tvms")
    ours = ort.InferenceSession(data if form is bytes else str(path) if form is str else path)
    theirs = onnxruntime.InferenceSession(data)
    assert described(ours) == described(theirs)
    for names in (None, [], ["z"], ("q", "y", "q"), ["y", "z", "q", "size"]):
        assert_close(ours.run(names, feed), theirs.run(names, feed))


@pytest.mark.parametrize(
    "change",
    [
        {"x": [[1, 2]], "i": [0]},
        {"w": np.array([5, 7], np.float32)},
        {"w": None},
        {"x": np.ones((2, 3), np.float32).T},
        {"s": np.array([[[3]]], np.float32)},
    ],
    ids=["lists", "a default", "None for a default", "strided", "a scalar of rank 3"],
)
def test_inputs_that_onnx_runtime_takes(change, data, feed):
    ours, theirs = both(lambda x: x.InferenceSession(data))
    for given in (feed | change, feed):
        assert_close(ours.run(None, given), theirs.run(None, given))
    assert described(ours) == described(theirs)


def test_some_outputs_of_a_large_model_skip_the_kernels_of_the_others(data, feed):
    session, x = ort.InferenceSession(data), np.ones((1 << 18, 2), np.float32)
    for _ in range(2):
        assert_close(session.run(["q"], feed | {"x": x}), [2 * x])
    assert not any("Add" in step.operators for step in session.get_model().placement)


def test_sizes_keep_their_spelling_and_containers_their_types():
    text = """<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 3]>
    g (float[1, k] x, float[] any, seq(float[2]) s, optional(float[2]) o) => (y, t, has, r, m) {
        y = Relu(x)  t = Identity(s)  has = OptionalHasElement(o)  r = Neg(any)
        m = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 5]> (x) }"""
    proto = onnx.parser.parse_model(text)
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "?"
    for position, spec in ((0, proto.graph.input[0]), (1, proto.graph.input[2])):
        proto.graph.output[position].type.CopyFrom(spec.type)
    ours, theirs = both(lambda x: x.InferenceSession(proto.SerializeToString()))
    assert described(ours)[0][0] == described(theirs)[0][0]
    assert [x.type for x in ours.get_outputs()] == [x.type for x in theirs.get_outputs()]
    assert ours.get_outputs()[0].shape == [1, "?"]
    x = np.array([[1, 2]], np.float32)
    feed = {"x": x, "any": x, "s": [x[0]]}
    assert ours.run(["has", "m"], feed) == theirs.run(["has", "m"], feed)


@pytest.mark.parametrize(
    "action",
    [
        lambda m, s, feed: s.run(None, feed | {"x": feed["x"].astype(float)}),
        lambda m, s, feed: s.run(None, feed | {"x": feed["x"].T}),
        lambda m, s, feed: s.run(None, feed | {"i": np.array([3])}),
        lambda m, s, feed: s.run(None, feed | {"other": feed["x"]}),
        lambda m, s, feed: s.run(None, {"x": feed["x"]}),
        lambda m, s, feed: s.run(["other"], feed),
        lambda m, s, feed: s.run("y", feed),
        lambda m, s, feed: m.InferenceSession("there is none.onnx"),
        lambda m, s, feed: m.InferenceSession(b"junk"),
        lambda m, s, feed: m.InferenceSession(3),
        lambda m, s, feed: setattr(m.SessionOptions(), "misspelt", 1),
        lambda m, s, feed: m.SessionOptions().get_session_config_entry("unset"),
        lambda m, s, feed: s.run_with_iobinding(s.io_binding()),
        lambda m, s, feed: s.io_binding().bind_cpu_input("other", feed["x"]),
        lambda m, s, feed: m.OrtValue.ortvalue_from_numpy(feed["x"]).update_inplace(feed["x"][1:]),
    ],
)
def test_what_catches_its_errors_catches_ours(action, data, feed):
    with pytest.raises(Exception, match=r"\w") as theirs:
        action(onnxruntime, onnxruntime.InferenceSession(data), feed)
    caught = getattr(ort.capi.onnxruntime_pybind11_state, theirs.typename, theirs.type)
    with pytest.raises(caught):
        action(ort, ort.InferenceSession(data), feed)


def test_options_have_its_names_and_defaults():
    for kind in ("SessionOptions", "RunOptions"):
        ours, theirs = both(lambda x, kind=kind: getattr(x, kind)())
        for name in (x for x in dir(theirs) if x[0] != "_" and not callable(getattr(theirs, x))):
            value = getattr(theirs, name)
            assert getattr(ours, name) == getattr(value, "value", value), name
    for kind in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        ours, theirs = both(lambda x, kind=kind: getattr(x, kind).__members__)
        assert ours == {name: int(x) for name, x in theirs.items()}


@pytest.mark.parametrize("by", ["name", "denotation"])
def test_sizes_and_initializers_are_overridden(by, proto, feed):
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    w = np.array([5, 6], np.float32)

    def make(module):
        options = module.SessionOptions()
        add = getattr(options, f"add_free_dimension_override_by_{by}")
        add("n" if by == "name" else "data_batch", 3)
        options.add_initializer("w", value := module.OrtValue.ortvalue_from_numpy(w))
        options.intra_op_num_threads = 1
        return module.InferenceSession(proto.SerializeToString(), options), value

    (ours, _), (theirs, _) = both(make)
    assert ours.get_inputs()[0].shape == theirs.get_inputs()[0].shape == [3, 2]
    assert_close(ours.run(None, feed), theirs.run(None, feed))
    assert ours.get_model().threads == 1
    with pytest.raises(ts.InputError, match=r"takes float32\[3, 2\]"):
        ours.run(None, feed | {"x": feed["x"][1:]})


def test_large_and_external_initializers(tmp_path):
    net = Net()
    proto = net.model(net.MatMul(net.input((2, 160)), weights := net.weight(160, 160)))
    options = ort.SessionOptions()
    options.add_external_initializers(["c0"], [ort.OrtValue.ortvalue_from_numpy(2 * weights)])
    (twice,) = ort.InferenceSession(proto.SerializeToString(), options).run(None, net.feed)
    assert_close([twice], [2 * net.feed["x0"] @ weights])
    options.add_initializer("c0", ort.OrtValue.ortvalue_from_numpy(weights[1:]))
    with pytest.raises(ts.ModelError, match=r"'c0' is float32\[160, 160\]"):
        ort.InferenceSession(proto.SerializeToString(), options)

    onnx.save(proto, path := tmp_path / "m.onnx", save_as_external_data=True)
    options = ort.SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    assert_close(ort.InferenceSession(path.read_bytes(), options).run(None, net.feed), [twice / 2])


def test_options_that_may_change_the_answer_are_honoured_or_refused(data):
    options = ort.SessionOptions()
    for key in ("session.set_denormal_as_zero", "optimization.enable_gelu_approximation"):
        options.add_session_config_entry(key, "0")
        with pytest.raises(ts.ModelError, match=f"can't honour {key}=1"):
            options.add_session_config_entry(key, "1")
    with pytest.raises(ts.ModelError, match="can't honour"):
        options.add_session_config_entry("session.of_a_later_release", "0")
    with pytest.raises(ts.ModelError, match="register_op"):
        options.register_custom_ops_library("operators.so")
    for key in ("session.intra_op.allow_spinning", "the client's own"):
        options.add_session_config_entry(key, "1")
        assert options.get_session_config_entry(key) == "1"
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = "optimised.onnx"
    with pytest.warns(UserWarning, match="writes no optimised ONNX"):
        assert ort.InferenceSession(data, options).get_model()._source.request.exact


@pytest.mark.parametrize("absent", [(CUDA, {"device_id": 7}), "DmlExecutionProvider"])
def test_an_absent_provider_is_passed_over(absent, data, feed):
    with pytest.warns(UserWarning, match="not available") as warned:
        session = ort.InferenceSession(data, providers=[absent])
    assert warned[0].filename == __file__
    assert (session.get_providers(), session.get_provider_options()) == ([CPU], {CPU: {}})
    assert_close(session.run(["q"], feed), [2 * feed["x"]])
    assert ort.get_available_providers()[-1] == CPU
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(ts.InputError, match="no other provider"):
        ort.InferenceSession(data, options)


@pytest.mark.requires_device("opencl")
def test_the_first_provider_takes_all_that_it_can():
    net, name = Net(), "OpenCLExecutionProvider"
    x = net.CumSum(net.Exp(net.input((2, 8)), name="exp"), np.array(1), name="sum")
    data = net.model(x).SerializeToString()
    with pytest.warns(ts.FallbackWarning, match="CumSum"):
        session = ort.InferenceSession(data, None, [name], [{"gpu_mem_limit": 1 << 20}])
    assert_close(session.run(None, net.feed), [np.exp(net.feed["x0"]).cumsum(1)])
    assert devices_of(session.get_model()) == {"exp": "opencl:0", "sum": "cpu:0"}
    assert session.get_providers() == [name, CPU]
    assert session.get_model()._source.request.budgets == {"opencl:0": 1 << 20}
    session.set_providers([CPU, name])
    assert set(devices_of(session.get_model()).values()) == {"cpu:0"}
    with pytest.raises(ts.ModelError, match="can't honour trt_int8_enable=True"):
        session.set_providers([(name, {"trt_int8_enable": True})])
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(ts.DeviceError, match="fallback is off"):
        ort.InferenceSession(data, options, [name])


def test_terminate_stops_a_run_and_a_callback_is_told():
    text = """<ir_version: 10, opset_import: ["": 18]>
    g (int64 n, float[4] x) => (y) { yes = Constant <value = bool {1}> ()
        y = Loop(n, yes, x) <body = b (int64 i, bool c, float[4] a) => (bool d, float[4] e) {
            d = Identity(c)  e = Neg(a) }> }"""
    session = ort.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    options, told = ort.RunOptions(), queue.SimpleQueue()
    feed = {"n": np.array(3), "x": np.ones(4, np.float32)}
    assert_close(session.run(None, feed, options), [-feed["x"]])
    endless = feed | {"n": np.array(1 << 60)}
    session.run_async(None, endless, lambda *x: told.put(x), "mine", options)
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    outputs, own, message = told.get()
    assert (outputs, own, "terminate" in message) == ([], "mine", True)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail):
        session.run(None, feed, options)
    options.terminate = False
    session.run_async(None, feed, lambda *x: told.put(x), None, options)
    assert_close(told.get()[0], [-feed["x"]])


def test_profiling_writes_a_timeline(data, feed, tmp_path):
    options = ort.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    session = ort.InferenceSession(data, options)
    session.run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text())["traceEvents"]
    assert any("Gather" in x["name"] for x in events)
    assert session.end_profiling() == ""


def test_a_program_runs_unchanged(data, tmp_path):
    (tmp_path / "m.onnx").write_bytes(data)
    (tmp_path / "beside.py").write_text("import onnxruntime")
    (script := tmp_path / "client.py").write_text(
        "import sys, beside\n"
        "from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument\n"
        "try: beside.onnxruntime.InferenceSession(sys.argv[1]).run(None, {})\n"
        "except InvalidArgument as error: print(__name__, beside.onnxruntime.__name__, error)"
    )
    start = "import runpy; runpy.run_module('tvmsched.ort', run_name='__main__')"
    assert python(start, script, tmp_path / "m.onnx").startswith("__main__ tvmsched.ort missing")
    with pytest.raises(ts.Error, match="imported already"):
        ort.install()
