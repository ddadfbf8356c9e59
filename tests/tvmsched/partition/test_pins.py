import warnings

import numpy as np
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, devices_of, reference, small_cnn
from tests.random_graphs import RandomNet

pytestmark = pytest.mark.filterwarnings("error::tvmsched.FallbackWarning")


def _check(**options):
    net, proto = small_cnn()
    return net.check(proto.graph.output[0].name, **options)


def test_the_last_match_wins():
    pin = {"*": "cpu:3", "s*": "cpu:2", "op:Conv": "CPU:1", "b?dy": ts.device("cpu:2")}
    model = _check(pin=pin, devices=["cpu:3", "cpu:1", "cpu:2"])
    placed = devices_of(model)
    assert [placed[x] for x in ("stem", "relu", "body", "skip")] == [
        "cpu:1",
        "cpu:3",
        "cpu:2",
        "cpu:2",
    ]
    assert {step.nodes[0]: step.reason for step in model.placement if step.nodes} == {
        "stem": "pinned by 'op:Conv'",
        "relu": "pinned by '*'",
        "body": "pinned by 'b?dy'",
        "pool": "pinned by '*'",
        "Flatten_5": "pinned by '*'",
    }


@pytest.mark.parametrize("moved", ["conv", "norm", "view", "relu"])
def test_neither_fusion_nor_folding_crosses_a_pin(moved):
    net = Net()
    x = net.Conv(net.input((1, 3, 8, 8)), net.weight(4, 3, 3, 3), name="conv")
    x = net.BatchNormalization(x, *net.random(3, 4), net.random(4) ** 2, name="norm")
    model = net.check(
        net.Relu(net.Transpose(x, name="view"), name="relu"), pin={"*": "cpu:0", moved: "cpu:1"}
    )
    due = dict.fromkeys(("conv", "norm", "view", "relu"), "cpu:0") | {moved: "cpu:1"}
    assert devices_of(model) == due


def test_names_with_glob_signs_and_nodes_that_are_folded_can_be_pinned():
    net = Net()
    two = net.Constant(value_float=2.0, name="two")
    net.Neg(x := net.input((3,)), name="unused")
    y = net.Abs(net.Mul(x, two, name="layers[0]"), name="layers0")
    model = net.check(y, pin=dict.fromkeys(("two", "unused", "layers[0]"), "cpu:1"))
    assert devices_of(model) == {"layers[0]": "cpu:1", "layers0": "cpu:0"}
    assert "2 other nodes" in str(model.placement)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pin": {"stme": "cpu"}}, ts.InputError, "'stme' matches no node: did you mean 'stem'"),
        ({"pin": {"op:conv": "cpu"}}, ts.InputError, "did you mean 'op:Conv'"),
        ({"pin": {"Gemm": "cpu"}}, ts.InputError, "did you mean 'op:Gemm'"),
        ({"pin": {"*/haed/*": "cpu"}}, ts.InputError, r"did you mean '\*head\*'"),
        ({"pin": {"stem": "tpu"}}, ts.DeviceError, "'stem' is pinned to an unknown device 'tpu'"),
        ({"pin": {3: "cpu"}}, ts.InputError, "pattern is text"),
        ({"pin": ["stem"]}, ts.InputError, "pin= maps patterns"),
        ({"pin": "missing.toml"}, ts.InputError, "cannot read missing.toml"),
        ({"pin": {"stem": "cpu:1"}, "devices": ["cpu"]}, ts.InputError, "add it to them"),
        ({"devices": []}, ts.InputError, "empty"),
        ({"devices": ["cpu", "npu"]}, ts.DeviceError, "unknown device 'npu'"),
        ({"fallback": "none"}, ts.DeviceError, "unknown device 'none'"),
        ({"memory": {"cpu": "lots"}}, ts.InputError, "bytes, or such as '64MiB', not 'lots'"),
        ({"memory": {"cpu": -1}}, ts.InputError, "not -1"),
        ({"memory": {"cuda": 1}}, ts.InputError, "cuda:0 has a budget, but"),
        ({"memory": 5}, ts.InputError, "memory= maps"),
        ({"costs": {"cuda": {"flops": 1}}}, ts.InputError, "flops of cuda:0 is not known"),
        ({"costs": {"cuda": {"gflops": 0}}}, ts.InputError, "must be a positive number"),
        ({"devices": ["rpc://nowhere/cpu"]}, ts.DeviceError, "write rpc://HOST:PORT/cpu:0"),
        ({"threads": {"opencl": 2}}, ts.InputError, "for CPU devices"),
    ],
)
def test_mistakes_are_refused_before_any_shapes_are_known(options, error, message):
    with pytest.raises(error, match=message):
        ts.compile(small_cnn(batch="n")[1], **options)


def test_each_cpu_device_has_its_threads():
    assert _check(pin={"body": "cpu:1"}, threads={"cpu:0": 1, "cpu:1": 3}).threads == 1


def test_symbolic_sizes_have_a_placement_before_and_after_a_call():
    net, proto = small_cnn(batch="n")
    model = ts.compile(proto, pin={"head": "cpu:1", "Flatten_5": "cpu:1"})
    assert sum(step.bytes_copied for step in model.placement) == 24 * 4
    x = net.random(3, 3, 32, 32)
    assert_close(model(x), reference(proto, {"image": x}))
    assert sum(step.bytes_copied for step in model.placement) == 3 * 24 * 4


def _random_graph(seed, choices):
    """Diamonds and several outputs, among them repeats and inputs. No node is a mere view."""
    net = RandomNet(seed)
    shape = net.sizes(1, 17) * 2
    values, pin = [net.input(shape), net.input(shape)], {}
    for number in range(net.pick(range(3, 10))):
        name = net.pick(("Add", "Mul", "Max", "MatMul", "Tanh", "Softmax"))
        operands = [net.pick(values[-4:]) for _ in range(1 + (name not in ("Tanh", "Softmax")))]
        values.append(getattr(net, name)(*operands, name=f"n{number}"))
        pin[f"n{number}"] = net.pick(choices)
    return net, [values[-1], *(net.pick(values) for _ in range(net.pick(range(4))))], pin


def _copies_due(net, outputs, device_of):
    """One for each value and other device that reads it. CPUs share the caller's arrays."""
    needed, readers = set(outputs), {}
    for node in reversed(net.nodes):
        if node.output[0] in needed:
            needed.update(node.input)
            for value in node.input:
                readers.setdefault(value, set()).add(device_of[node.name])
    homes = {node.output[0]: device_of[node.name] for node in net.nodes}
    count = 0
    for value in needed:
        home, others = homes.get(value, "cpu:0"), readers.get(value, set())
        if value in outputs or value not in homes:
            others = {device for device in others if not device.startswith("cpu")}
        in_place = value in homes and value in outputs and home.startswith("cpu")
        count += len(others - {home}) + outputs.count(value) - in_place
    return count


@pytest.mark.requires_device("opencl")
@pytest.mark.parametrize("seed", range(24))
def test_random_pins_are_kept_with_the_fewest_copies(seed):
    net, outputs, pin = _random_graph(seed, ("cpu:0", "cpu:1", "opencl:0", "cuda:63"))
    due = {name: device.replace("cuda:63", "cpu:0") for name, device in pin.items()}
    with warnings.catch_warnings(action="ignore", category=ts.FallbackWarning):
        model = net.check(*outputs, pin=pin, threads=seed % 2 + 1)  # one thread each, or shared
    assert devices_of(model).items() <= due.items()
    assert sum(not step.nodes for step in model.placement) == _copies_due(net, outputs, due)
    net.feed = {name: -value for name, value in net.feed.items()}
    assert_close(model(**net.feed), reference(net.model(*outputs), net.feed))


@pytest.mark.requires_device("opencl")
@pytest.mark.parametrize("seed", range(16))
def test_random_networks_on_opencl(seed):
    """Wholly, and split so that every layout crosses devices."""
    net = RandomNet(seed)
    outputs = net.grow(5)
    names = [f"{node.op_type}_{number}" for number, node in enumerate(net.nodes)]
    pin = {name: net.pick(("cpu:0", "cpu:1", "opencl:0")) for name in names} if seed % 2 else {}
    net.check(*outputs, pin={"*": "opencl"} | pin)


def test_empty_tensors_and_constant_outputs(ts_device):
    net = Net()
    empty, x = net.input(np.zeros((0, 3), np.float32)), net.input((2, 3))
    joined = net.Concat(net.Neg(empty), net.Exp(x), axis=0)
    net.check(joined, empty, net.Sqrt(net.random(40) ** 2), x, devices=[ts_device])
