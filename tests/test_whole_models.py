"""ResNet-50 and MiniLM on OpenCL, on mixed devices, and compiled for CUDA."""

import functools
import warnings

import numpy as np
import onnx
import pytest

import tvmsched as ts
from benchmarks.models import MODELS
from tests.nets import assert_close, devices_of, reference
from tests.networks import resnet50
from tvmsched.runtime.devices import cuda_compiler
from tvmsched.runtime.formats import saved


@pytest.fixture(scope="module", params=["minilm", "resnet50"])
def case(request):
    """The model, what compiles it, its inputs, and ONNX Runtime's outputs."""
    is_resnet = request.param == "resnet50"
    proto = resnet50()[1] if is_resnet else onnx.load(request.getfixturevalue("minilm"))
    feed = MODELS[request.param].feed()
    compile_ = functools.partial(ts.compile, proto, shapes={k: x.shape for k, x in feed.items()})
    return proto, compile_, feed, reference(proto, feed)


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=pytest.mark.requires_device(x)) for x in ("opencl", "cuda")]
)
def test_wholly_on_a_gpu(case, kind):
    _, compile_, feed, expected = case
    model = compile_(devices=[kind], fallback=None)
    assert_close(model(**feed), expected)
    assert set(devices_of(model).values()) == {f"{kind}:0"}


@pytest.mark.requires_device("opencl")
@pytest.mark.thorough
def test_under_random_pins(case):
    proto, compile_, feed, expected = case
    names = [node.name or f"{node.op_type}_{i}" for i, node in enumerate(proto.graph.node)]
    choices = np.random.default_rng(0).choice(["cpu:0", "cpu:1", "opencl:0", "cuda:0"], len(names))
    pin = dict(zip(names, choices.tolist(), strict=True))
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = compile_(pin=pin)
        assert_close(model(**feed), expected)
    assert len(caught) == (not ts.device("cuda").exist)
    due = {name: device if ts.device(device).exist else "cpu:0" for name, device in pin.items()}
    assert devices_of(model).items() <= due.items()


@pytest.mark.thorough
def test_every_cuda_kernel_compiles_for_sm_90(case, tmp_path):
    """A kernel that nvcc refused, or that passed CUDA's limits, would leave no such plan."""
    if not cuda_compiler.is_available():
        pytest.skip("nvcc is not installed")
    with pytest.warns(ts.FallbackWarning):
        case[1](devices=["cuda:63"]).save(tmp_path / "model.tvms")
    (plan,) = (x for x in saved.load(tmp_path / "model.tvms")[1] if not x.faults)
    assert {step.device for step in plan.steps if step.launches} == {"cuda:63"}
    assert all(kernel.binaries and kernel.block[0] <= 1024 for kernel in plan.kernels.values())


@pytest.mark.requires_device("opencl")
@pytest.mark.thorough
def test_resnet50_within_a_quarter_of_its_weights():
    proto, feed = resnet50()[1], MODELS["resnet50"].feed()
    budget = sum(len(weight.raw_data) for weight in proto.graph.initializer) // 4
    costs = {"opencl": {"gflops": 5000, "memory_gbps": 400}}
    model = ts.compile(proto, devices=["cpu", "opencl"], memory={"opencl": budget}, costs=costs)
    assert_close(model(**feed), reference(proto, feed))
    assert budget * 0.8 < model.memory["opencl:0"] <= budget
    reasons = {step.reason for step in model.placement if str(step.device) == "cpu:0"}
    assert "doesn't fit in the budget of opencl:0" in reasons
