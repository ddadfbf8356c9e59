import numpy as np
import onnxruntime
import pytest

import tvmsched as ts
from tests.nets import assert_close
from tvmsched import ort


def test_values_answer_as_its_own_do():
    def answers(module):
        x = np.arange(6, dtype=np.float32).reshape(3, 2)
        value = module.OrtValue.ortvalue_from_numpy(x)
        value.update_inplace(-x.reshape(2, 3))
        made = [
            value,
            module.OrtValue.ortvalue_from_shape_and_type([2, 0], np.int32),
            module.OrtValue.ortvalue_from_shape_and_type([5], 10),
            module.OrtValue.ortvalue_from_numpy_with_onnx_type(np.ones(3, np.uint16), 16),
            module.OrtValue.from_dlpack(x[1:]),
        ]
        questions = """shape data_type element_type device_name tensor_size_in_bytes has_value
            is_tensor is_sparse_tensor is_tensor_sequence""".split()
        is_shared = value.data_ptr() == x.ctypes.data, np.shares_memory(value.numpy(), x)
        found = [[getattr(each, name)() for name in questions] for each in made]
        return found, is_shared, x.tolist(), np.asarray(made[-1]).tolist()

    assert answers(ort) == answers(onnxruntime)


def test_a_binding_reads_and_writes_the_same_memory_at_each_run(data, feed):
    def results(module):
        session, x = module.InferenceSession(data), feed["x"].copy()
        binding, y = session.io_binding(), np.zeros((3, 2), np.float32)
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("i", feed["i"])
        binding.bind_ortvalue_input(
            "s", scale := module.OrtValue.ortvalue_from_numpy(np.ones((), "f"))
        )
        binding.bind_output("z")
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        binding.bind_ortvalue_output("q", module.OrtValue.ortvalue_from_shape_and_type((3, 2), 1))
        session.run_with_iobinding(binding)
        held, first = binding.get_outputs(), [x.copy() for x in binding.copy_outputs_to_cpu()]
        x += 10
        scale.update_inplace(np.array(3, np.float32))
        session.run_with_iobinding(binding)
        given = {name: module.OrtValue.ortvalue_from_numpy(x) for name, x in feed.items()}
        later = [*held, *session.run_with_ort_values(["q"], given)]
        return [*first, y, *(x.numpy().copy() for x in later), *session.run(["z"], given)]

    assert_close(results(ort), results(onnxruntime))


@pytest.mark.parametrize(
    "where", ["cpu", pytest.param("opencl", marks=pytest.mark.requires_device("opencl"))]
)
def test_an_output_may_lie_over_an_input_or_change_its_shape(where, data, feed):
    provider = {"cpu": "CPU", "opencl": "OpenCL"}[where] + "ExecutionProvider"
    session = ort.InferenceSession(data, providers=[provider])
    binding, x = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(feed["x"].copy(), where)
    binding.bind_cpu_input("s", feed["s"])
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", x)
    binding.bind_output("z", where)
    for step, rows in enumerate(([0], [2, 1]), 1):
        binding.bind_cpu_input("i", np.array(rows))
        session.run_with_iobinding(binding)
        due = feed["x"] + step * np.array([1, 2], np.float32)
        assert_close(binding.copy_outputs_to_cpu(), [due, due[rows]])
        assert [each.device_name() for each in binding.get_outputs()] == [where] * 2
    binding.bind_ortvalue_output("q", ort.OrtValue.ortvalue_from_shape_and_type((6,), np.float32))
    with pytest.raises(ts.InputError, match=r"'q' is float32\[3, 2\]"):
        session.run_with_iobinding(binding)
    with pytest.raises(ts.InputError, match="address 0"):
        binding.bind_input("x", "cpu", 0, np.float32, (3, 2), 0)
