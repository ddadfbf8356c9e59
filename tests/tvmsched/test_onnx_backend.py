import unittest
import warnings

import numpy as np
import onnx
import onnx.backend.test
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close
from tvmsched import onnx_backend


@pytest.mark.thorough
def test_onnxs_own_runner(tmp_path, monkeypatch):
    """The node cases are all run by `test_onnx_conformance`, so this takes some of each kind."""
    monkeypatch.setenv("ONNX_HOME", str(tmp_path))
    names = "gemm_all_attributes loop11 sequence_insert_at_back cast_FLOAT_to_BFLOAT16 squeezenet"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runner = onnx.backend.test.BackendTest(onnx_backend, __name__)
    wanted = {f"test_{x}_cpu" for x in names.split()}
    cases = [kind(x) for kind in runner.test_cases.values() for x in wanted if hasattr(kind, x)]
    unittest.TestSuite(cases).run(result := unittest.TestResult())
    assert (result.errors, result.failures, result.skipped) == ([], [], [])
    assert result.testsRun == len(wanted)


def test_models_and_nodes_run():
    net = Net()
    proto, x = net.model(y := net.Neg(net.input((2, 3)))), net.feed["x0"]
    for inputs in (x, [x], net.feed):
        outputs = onnx_backend.prepare(proto, threads=1, rtol=1e-3).run(inputs)
        assert_close([outputs[y], *outputs], [-x, -x])
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert_close(onnx_backend.run_node(node, [x, np.float32(0)]), [np.minimum(x, 0)])
    node = onnx.helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0])
    assert_close(onnx_backend.run_node(node, [x], opset_version=11), [x[None]])


def test_what_is_absent_or_unsupported_is_said_so():
    net = Net()
    good, bad = net.model(net.Neg(net.input((2,)))), net.model(net.Unheard("x0"))
    assert [onnx_backend.supports_device(x) for x in ("CPU", "CUDA:7", "TPU")] == [
        True,
        False,
        False,
    ]
    assert (onnx_backend.is_compatible(good), onnx_backend.is_compatible(bad)) == (True, False)
    with pytest.raises(ts.DeviceError, match="cuda:7 is absent"):
        onnx_backend.run_model(good, net.feed, "CUDA:7")
    with pytest.raises(ts.InputError, match="no option 'thread'"):
        onnx_backend.prepare(good, thread=1)
