"""Placement by cost. The figures are given, so that no test depends on a timing."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, devices_of, reference, small_cnn
from tvmsched.compiler import calibration
from tvmsched.runtime.host import cpu

pytestmark = pytest.mark.filterwarnings("error::tvmsched.FallbackWarning")

SLOW = {"gflops": 10, "memory_gbps": 10, "launch_us": 1, "copy_gbps": 10, "copy_us": 1}
FAST = SLOW | {"gflops": 1000, "memory_gbps": 1000}
LAYER = 256 * 256 * 4


def chain(rows=64, layers=6, branches=1):
    net = Net()
    x = net.input(net.random(64, 256), "x", [rows, 256])
    ends = []
    for side in "abc"[:branches]:
        y = x
        for i in range(layers):
            y = net.MatMul(y, net.weight(256, 256), name=f"{side}{i}")
        ends.append(y)
    return net, net.Sum(*ends, name="join") if branches > 1 else ends[0]


def _reasons(model):
    return {
        step.nodes[0]: (str(step.device), step.reason) for step in model.placement if step.nodes
    }


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(cpu, "usable_cores", lambda: 2)
    return {"devices": ["cpu:0", "cpu:1"], "threads": 1, "costs": {"cpu:0": SLOW, "cpu:1": SLOW}}


@pytest.mark.requires_device("opencl")
def test_compute_is_weighed_against_copies():
    net, y = chain(layers=2)
    y = net.ReduceSum(net.Concat(y, net.input((4096, 256)), axis=0), [1], name="light")
    costs = {"cpu": SLOW, "opencl": FAST | {"copy_gbps": 1}}
    placed = _reasons(net.check(y, devices=["cpu", "opencl"], costs=costs))
    assert placed["a0"][0] == placed["a1"][0] == "opencl:0"
    assert placed["a0"][1].startswith("faster than cpu:0 by 0.8")  # 8.4 MFLOP at 10 GFLOP/s
    assert placed["Concat_2"][0] == "cpu:0"
    assert placed["Concat_2"][1].startswith("a copy would cost more than")


def test_a_pin_is_kept_and_the_rest_is_optimised():
    net, y = chain()
    placed = _reasons(
        net.check(y, pin={"a2": "cpu:0", "a5": "cpu:1"}, costs={"cpu": SLOW, "cpu:1": FAST})
    )
    assert placed.pop("a2") == ("cpu:0", "pinned")
    assert {device for device, _ in placed.values()} == {"cpu:1"}


@pytest.mark.requires_device("opencl")
def test_offloading_that_does_not_pay_is_said():
    net, y = chain()
    model = net.check(y, devices=["opencl", "cpu"], costs={"cpu": FAST, "opencl": SLOW})
    assert set(devices_of(model).values()) == {"cpu:0"}
    assert "offloading to opencl:0 doesn't pay" in str(model.placement)
    assert model.memory["opencl:0"] == 0


def test_the_prediction_follows_the_table():
    net, y = chain(layers=1)
    (step,) = (placement := net.check(y, costs={"cpu": SLOW}).placement)
    due = 1e-6 + 2 * 64 * 256 * 256 / 10e9 + (LAYER + 2 * 64 * 256 * 4) / 10e9
    assert step.seconds == placement.seconds == pytest.approx(due)


@pytest.mark.parametrize("budget", [0, 0.9, 1.2, 2.1, 2.6, 4, 6.2, 7])
@pytest.mark.parametrize(
    "fast", ["cpu:1", pytest.param("opencl:0", marks=pytest.mark.requires_device("opencl"))]
)
def test_a_budget_covers_everything_held(fast, budget):
    net, y = chain()
    costs, memory = {"cpu": SLOW, fast: FAST}, {fast: f"{budget * LAYER / 1024}KiB"}
    model = net.check(y, devices=["cpu", fast], costs=costs, memory=memory)
    count = list(devices_of(model).values()).count(fast)
    assert count * LAYER <= model.memory[fast] <= budget * LAYER
    assert count >= min(int(budget - 0.75), 6)  # three activations are three quarters of a layer
    left = [reason for device, reason in _reasons(model).values() if device != fast]
    assert all(reason == f"doesn't fit in the budget of {fast}" for reason in left)


def test_large_activations_stay_off_a_small_device():
    net = Net()
    wide = net.MatMul(net.input((256, 8)), net.weight(8, 4096), name="widen")
    y = net.MatMul(
        net.MatMul(wide, net.weight(4096, 8), name="narrow"), net.weight(8, 900), name="end"
    )
    model = net.check(
        net.ReduceSum(y),
        devices=["cpu", "cpu:1"],
        memory={"cpu:1": "2MB"},
        costs={"cpu": SLOW, "cpu:1": FAST},
    )
    assert [devices_of(model)[x] for x in ("widen", "narrow", "end")] == ["cpu:0", "cpu:0", "cpu:1"]
    assert model.memory["cpu:1"] <= 2e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"pin": {"a[012]": "cpu:1"}, "memory": {"cpu:1": 2 * LAYER}},
            r"cpu:1.*pinned there: 'a0'.*by 262,144:",
        ),
        (
            {"pin": {"a[012]": "cpu:1"}, "memory": {"cpu:1": 3 * LAYER}},
            r"the pin 'a\[012\]'.*above all 'a.*budget of 786,432, by [1-9]",
        ),
        ({"memory": {"cpu": LAYER}}, "budget of cpu:0.*by 1,310,720:"),
        ({"devices": ["cpu:1"], "memory": {"cpu:1": LAYER}, "fallback": None}, "budget of cpu:1"),
    ],
)
def test_no_room_names_the_budget_and_the_pins(options, message):
    net, y = chain()
    with pytest.raises(ts.DeviceError, match=message):
        net.check(y, costs={"cpu": SLOW, "cpu:1": SLOW}, **options)


def test_what_fits_none_of_its_devices_falls_back():
    net, y = chain()
    message = r"cpu:1 has no room in its budget of 786,432 for 'a\d'.* [1-9][\d,]+ too many"
    with pytest.warns(ts.FallbackWarning, match=message):
        model = net.check(y, devices=["cpu:1"], memory={"cpu:1": 3 * LAYER})
    assert sorted(devices_of(model).values()) == ["cpu:0"] * 4 + ["cpu:1"] * 2


def test_the_allocator_holds_threads_and_shapes_to_the_budget():
    net, y = chain(rows="n", layers=3)
    proto, budget = net.model(y), 3 * LAYER + 3 * 256 * 256 * 4
    model = ts.compile(proto, memory={"cpu": budget}, threads=1)

    def call(rows):
        x = np.full((rows, 256), rows, np.float32)
        assert_close(model(x), reference(proto, {"x": x}))
        return model._specialiser.resources.holdings["cpu:0"].held

    with ThreadPoolExecutor(6) as pool:
        assert max(pool.map(call, [256] * 12 + [200] * 12 + [256] * 3)) <= budget
    with pytest.raises(ts.DeviceError, match="budget"):
        call(4096)


def test_branches_run_at_once_only_on_cores_of_their_own(two_cores, tmp_path):
    net, y = chain(branches=2)
    model = net.check(y, **two_cores)
    placed = devices_of(model)
    assert [len({placed[f"{side}{i}"] for i in range(6)}) for side in "ab"] == [1, 1]
    assert placed["a0"] != placed["b0"]
    assert "runs beside other work" in str(model.placement)
    assert model.placement.seconds < 0.6 * sum(step.seconds for step in model.placement)
    assert set(devices_of(net.check(y, **two_cores | {"threads": 2})).values()) == {"cpu:0"}

    model.profile(**net.feed).save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {(x["pid"], x["tid"]): x["args"]["name"] for x in events if x["name"] == "thread_name"}
    spans = {(x["cat"], x["name"]): x for x in events if x["ph"] == "X"}
    for kind in ("measured", "predicted"):
        first, second = spans[kind, "a0"], spans[kind, "a1"]
        assert lanes[first["pid"], first["tid"]] == placed["a0"]
        assert first["ts"] + first["dur"] <= second["ts"] + 1e-3
    assert spans["predicted", "b0"]["ts"] == spans["predicted", "a0"]["ts"] == 0
    assert spans["measured", "a0"]["args"]["predicted_us"] == pytest.approx(
        spans["predicted", "a0"]["dur"]
    )


def test_a_stream_is_in_order_and_takes_only_a_few_ahead(two_cores):
    net, y = chain()
    proto, taken = net.model(y), []
    model, buffer = ts.compile(proto, **two_cores), np.empty((64, 256), np.float32)
    assert set(devices_of(model).values()) == {"cpu:0"}

    def requests():
        for i in range(30):
            buffer[:] = net.random(64, 256)
            taken.append(buffer.copy())
            yield (buffer, [buffer], {"x": buffer})[i % 3]

    for done, outputs in enumerate(model.stream(requests())):
        assert len(taken) <= done + 4
        assert_close(outputs, reference(proto, {"x": taken[done]}))
    assert done == 29
    assert sorted(devices_of(model).values()) == ["cpu:0"] * 3 + ["cpu:1"] * 3


def test_a_bad_request_fails_in_its_turn(two_cores):
    net, y = chain(layers=2)
    model, x = ts.compile(net.model(y), **two_cores), net.feed["x"]
    stream = model.stream([x, x, x[:3], x])
    assert_close([next(stream)[0], next(stream)[0]], model(x) * 2)
    with pytest.raises(ts.InputError, match="shape"):
        next(stream)
    assert list(model.stream([])) == []
    with pytest.raises(ts.InputError, match="sequence of requests"):
        model.stream(net.feed)


def test_a_laptop_plans_for_a_gpu(tmp_path):
    net, y = chain()
    options = {"devices": ["cuda:63", "cpu"], "memory": {"cuda:63": 3 * LAYER}}
    with pytest.warns(ts.FallbackWarning, match="absent"):
        model = net.check(y, costs=Path(__file__).with_name("costs_version1.toml"), **options)
    assert set(devices_of(model).values()) == {"cpu:0"}
    assert list(model.intended_placement.pins.values()).count("cuda:63") == 2
    assert model.costs["cuda:63"]["gflops"] == 9000


@pytest.mark.calibrates
@pytest.mark.requires_device("opencl")
def test_identical_devices_cost_the_same(cache_dir):
    net, y = chain()
    figures = net.check(y, devices=["cpu:0", "cpu:1", "opencl"], threads=1).costs
    assert figures["cpu:0"] == figures["cpu:1"] != figures["opencl:0"]
    assert all(0 < value < np.inf for each in figures.values() for value in each.values())


@pytest.mark.calibrates
def test_measurements_are_cached_and_can_be_saved(cache_dir, monkeypatch, tmp_path):
    _, proto = small_cnn(batch="n")
    options = {"devices": ["cpu:0", "cpu:1"], "shapes": {"image": (1, 3, 32, 32)}}
    model = ts.compile(proto, measure=True, **options)
    kernels = model.costs["cpu:0"]["kernels"]
    assert [step.seconds for step in model.placement] == list(kernels.values())
    assert list(kernels)[:2] == ["stem, relu", "body, skip"]
    model.costs.save(tmp_path / "costs.toml")
    monkeypatch.delattr(calibration.Calibrator, "_run")
    assert ts.compile(proto, measure=True, **options).costs == model.costs
    assert ts.compile(proto, costs=tmp_path / "costs.toml", **options).costs == model.costs
    other = ts.compile(proto, costs=tmp_path / "costs.toml", shapes={"image": (2, 3, 32, 32)})
    assert "kernels" not in other.costs["cpu:0"]


def test_the_request_is_saved(tmp_path):
    net, y = chain()
    options = {"memory": {"cpu:1": 3 * LAYER}, "costs": {"cpu": SLOW, "cpu:1": FAST}}
    (model := net.check(y, devices=["cpu", "cpu:1"], **options)).save(tmp_path / "m.tvms")
    with warnings.catch_warnings(action="error"):
        assert list(ts.load(tmp_path / "m.tvms").placement) == list(model.placement)
    assert set(devices_of(ts.load(tmp_path / "m.tvms", memory=None)).values()) == {"cpu:1"}


def test_estimates_know_of_tensor_cores():
    def seconds(dtype, **options):
        net = Net()
        x = net.input(np.zeros((2048, 2048), dtype))
        costs = {"cuda:63": {"memory_gbps": 1e9, "launch_us": 0}}
        with pytest.warns(ts.FallbackWarning):
            model = ts.compile(
                net.model(net.MatMul(x, x)), pin={"*": "cuda:63"}, costs=costs, **options
            )
        return sum(step.seconds for step in model.intended_placement if step.nodes)

    # An absent card is taken for sm_75, which has tensor cores for float16 but not for tf32.
    plain = seconds("float32")
    assert seconds("float32", precision="tf32") == plain
    assert seconds("float32", precision="float16") == pytest.approx(plain / 4, rel=0.01)
    assert seconds("float16") == pytest.approx(plain / 4, rel=0.01)
