import copy
import subprocess
import sys

import numpy as np
import pytest

import tvmsched as ts

torch = pytest.importorskip("torch")
nn, close = torch.nn, torch.testing.assert_close

from tvmsched import pytorch  # noqa: E402
from tvmsched.pytorch import compiled as internals  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_pytorch")


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="tvmsched", dynamic=dynamic, options=options)


def cnn():
    body = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)
    )
    return nn.Sequential(body, nn.Flatten(), nn.Linear(128, 200))


def test_it_is_found_with_no_import():
    script = "import torch; assert torch.compile(torch.neg, backend='tvmsched')(torch.ones(1)) < 0"
    subprocess.run([sys.executable, "-c", script], check=True)


@torch.no_grad()
def test_pins_match_module_paths():
    model, x = cnn().eval(), torch.randn(2, 3, 8, 8)
    close((fast := compiled(model, pin={"*": "cpu", "0": "cpu:1", "0.3": "cpu"}))(x), model(x))
    report = pytorch.report(fast)
    moved = {
        name.partition("@")[0] for name, on in report.placements[0].pins.items() if on == "cpu:1"
    }
    assert (moved, report.left_in_torch) == ({"0.0", "0.1", "0.2"}, [])
    with pytest.raises(ts.InputError, match=r"'0\.22' matches no node: did you mean '0\.2'"):
        compiled(model, pin={"0.22": "cpu"})(x)
    with pytest.raises(ts.InputError, match="no option 'device'"):
        compiled(model, device="cpu")(x)
    with pytest.warns(ts.FallbackWarning, match="cuda:99 is absent"):
        close(compiled(model, devices=["cuda:99"])(x), model(x))


class Broken(nn.Module):
    """After the break, PyTorch names the layers from the inner module, as `0` and `1`."""

    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner or nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        x = x + 1
        torch._dynamo.graph_break()
        return self.inner(x)


def _compiled_in_place(model, **options):
    model.compile(backend="tvmsched", options=options)
    return model


@torch.no_grad()
@pytest.mark.filterwarnings("error:cannot tell which")
@pytest.mark.parametrize("how", [compiled, _compiled_in_place])
def test_paths_are_from_the_root_after_a_graph_break(how):
    fast = how(Broken(Broken()), pin={"*": "cpu", "inner.inner.1": "cpu:1"})
    fast(torch.ones(2, 4))
    pins = pytorch.report(fast).placements[-1].pins
    found = {name.partition("@")[0]: on for name, on in pins.items()}
    assert found == {"inner.inner.0": "cpu:0", "inner.inner.1": "cpu:1"}


@pytest.mark.parametrize("make", [nn.Tanh, Broken])
def test_pytorchs_wrapper_holds_the_model_and_is_on_the_stack(make):
    seen, model = [], make()

    def backend(module, examples):
        seen.append(dict(internals._caller()))
        return lambda *given: seen.append(dict(internals._caller())) or module(*given)

    (fast := torch.compile(model, backend=backend))(torch.ones(4))
    assert len(seen) >= 2
    for wrapper in seen:
        assert internals._root(wrapper) is model
        assert wrapper["self"] is internals._closure(fast)["self"]
    assert internals._is_wrapper_known()


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "stand_in", "can_report"),
    [("_WRAPPER", "renamed", False), ("_root", lambda _: None, False), ("_caller", dict, True)],
)
def test_a_wrapper_that_has_changed_is_not_passed_over(name, stand_in, can_report, monkeypatch):
    monkeypatch.setattr(internals, name, stand_in)
    monkeypatch.setattr(internals, "_is_wrapper_known", internals._is_wrapper_known.__wrapped__)
    fast, x = compiled(nn.Tanh()), torch.ones(4)
    with pytest.warns(UserWarning, match="pins may match the wrong modules.*supports PyTorch 2"):
        close(fast(x), x.tanh())
    if not can_report:
        with pytest.raises(ts.Error, match=r"report can't read.*supports PyTorch 2"):
            pytorch.report(fast)


def _swap_rows(model):
    model[2].weight.data[:2] = model[2].weight.data[[1, 0]]


CHANGES = [
    lambda model: model[2].weight.mul_(2),
    lambda model: model[0][0].weight.data.add_(1),
    lambda model: model[2].weight.detach().numpy()[100].fill(0),
    _swap_rows,
    lambda model: setattr(model[2].weight, "data", torch.randn(200, 128)),
    lambda model: setattr(model[2], "bias", nn.Parameter(torch.randn(200))),
    lambda model: model[0][1].running_mean.add_(1),
    lambda model: model.load_state_dict(cnn().state_dict()),
]


@torch.no_grad()
def test_no_weight_is_served_stale():
    for changes in (CHANGES[:2], CHANGES[2:3], CHANGES[3:]):
        torch.compiler.reset()
        fast, x = compiled(model := cnn().eval()), torch.randn(40, 3, 8, 8)
        for change in (lambda _: None, *changes):
            change(model)
            close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    close((other := compiled(twin := cnn().eval()))(x), twin(x))
    assert len(pytorch.report(other).placements) == 1


@torch.no_grad()
@pytest.mark.parametrize(("rows", "is_packed"), [(5, False), (1, False), (33, True)])
def test_a_matrix_with_few_rows_is_read_where_it_lies(rows, is_packed, monkeypatch):
    from tvmsched.pytorch import weights

    watched, watch = [], weights.Watch

    def noted(tensors, *rest, **options):
        watched.extend(x.ndim for x in tensors.values())
        return watch(tensors, *rest, **options)

    monkeypatch.setattr(weights, "Watch", noted)
    model = nn.Sequential(nn.Linear(128, 200), nn.GELU(), nn.Linear(200, 96))
    fast, x = compiled(model), torch.randn(1, rows, 128)
    for _ in range(2):
        close(fast(x), model(x))
        model[0].weight.data[7] += 1
    assert (2 in watched) == is_packed


def test_a_checksum_sees_any_one_bit_of_its_spans_and_no_other():
    from tvmsched.pytorch.checksums import Checksums

    data = np.random.default_rng(0).integers(0, 256, 30_000, np.uint8)
    data[8000:20_000] = 0
    spans = {3: (1, 5), 7: (19, 4096), 8: (5001, 20_003)}
    sums = Checksums({i: (data.ctypes.data + at, size) for i, (at, size) in spans.items()}, 2)
    ends = [x + step for at, size in spans.values() for x in (at, at + size) for step in (-1, 0)]
    for at in (*ends, *range(9000, 9017), *range(0, len(data), 211)):
        data[at] ^= 1 << at % 8
        assert sums.changed() == [i for i, (a, n) in spans.items() if a <= at < a + n]
        data[at] ^= 1 << at % 8


@torch.no_grad()
def test_frozen_weights_are_not_read_but_counted_changes_are_seen(monkeypatch):
    from tvmsched.pytorch import weights

    monkeypatch.delattr(weights, "Checksums")
    model, x = (
        nn.Sequential(nn.Linear(128, 200), nn.GELU(), nn.Linear(200, 96)),
        torch.randn(1, 128),
    )
    fast = torch.compile(model, backend="tvmsched", options={"frozen": True})
    close(fast(x), before := model(x))
    model[2].weight.data.add_(1)
    close(fast(x), before)
    model[0].weight.mul_(2)
    close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    with pytest.raises(ts.InputError, match="True or False"):
        torch.compile(nn.ReLU(), backend="tvmsched", options={"frozen": "no"})(x)


def test_training_gets_pytorchs_gradients_and_statistics():
    models = (model := cnn().double()), copy.deepcopy(model)
    for net in (compiled(models[0]), models[1]):
        torch.manual_seed(1)
        optimiser = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            nn.functional.cross_entropy(
                net(torch.randn(4, 3, 8, 8).double()), torch.arange(4)
            ).backward()
            optimiser.step()
    close(*(each.state_dict() for each in models))


def test_what_is_left_and_what_shares_memory():
    def function(x, y):
        y[1:].mul_(2)
        turned = x.T.exp()
        ranked = turned.igamma(x.T.abs()) * torch.fft.fft(x, 100).abs().sum()
        torch._dynamo.graph_break()
        return (
            ranked + 1,
            x[1],
            (z := y + 1),
            z.T[1:],
            turned.as_strided((2, 2), (1, 3), 1) * 2,
            x.T.sin(),
        )

    x, y = torch.randn(2, 4, 3)
    fast, (a, b) = compiled(function), (y.clone(), y.clone())
    found, due = fast(x, a), function(x, b)
    for results in (found, due):
        results[2].add_(1)
    close((found, a), (due, b), check_stride=True)
    assert found[1].data_ptr() == x[1].data_ptr()
    assert pytorch.report(fast).left_in_torch[:2] == [
        "aten.igamma.default",
        "aten._fft_r2c.default",
    ]
    with pytest.raises(ts.InputError, match="report takes what"):
        pytorch.report(function)


@torch.no_grad()
def test_sizes_that_vary_compile_once(compiles):
    linear = nn.Linear(8, 8)

    def function(x, n):
        y = linear(x).view(x.shape[0] * x.shape[1], 8) / x.shape[1]
        return y.softmax(0)[:n] + torch.arange(n)[:, None]

    fast = compiled(function, dynamic=True)
    for batch, length, n in ((2, 5, 4), (3, 7, 6), (4, 33, 9)):
        close(fast(x := torch.randn(batch, length, 8), n), function(x, n))
        count = len(compiles) if batch == 2 else count  # noqa: F821
    assert (pytorch.report(fast).left_in_torch, len(compiles)) == ([], count)


@pytest.mark.requires_device("opencl")
@torch.no_grad()
def test_on_opencl():
    model, x = cnn().eval(), torch.randn(2, 3, 8, 8)
    close((fast := compiled(model, devices=["opencl"], fallback=None))(x), model(x))
    assert set(pytorch.report(fast).placements[0].pins.values()) == {"opencl:0"}


@pytest.mark.requires_device("opencl")
def test_what_only_a_cpu_can_run_is_left_to_pytorch_on_opencl():
    def function(x):
        y = x.sort()[0]
        return y.log2(), y.exp2().log10(), y.atan2(x), y.hypot(x).copysign(y)

    fast, x = compiled(function, devices=["opencl"], fallback=None), torch.randn(3, 5)
    close(fast(x), function(x), equal_nan=True)
    assert pytorch.report(fast).left_in_torch == ["aten.sort.default"]


@pytest.mark.filterwarnings("error:.*Dynamo")
def test_it_does_not_trace_our_own_front_doors():
    square = ts.tc.define("def f(float(N) A) -> (B) { B(i) = A(i) * A(i) }", training=True).f
    double, seen = ts.builder.register("double", lambda x: x * 2), []

    def backend(module, examples):
        seen.extend(node.target for node in module.graph.nodes if node.op.startswith("call"))
        return module

    function = torch.compile(lambda x: double(square(x.sin()).cos()).sum(), backend=backend)
    x = torch.randn(5, requires_grad=True)
    due = (2 * x.sin().square().cos()).sum()
    close(torch.autograd.grad(function(x), x), torch.autograd.grad(due, x))
    assert seen == ["sin", "cos", "sum"]
    x = torch.randn(5)
    close(compiled(lambda x: x + 1)(pytorch.DeviceTensor(x)).numpy(), (x + 1).numpy())
