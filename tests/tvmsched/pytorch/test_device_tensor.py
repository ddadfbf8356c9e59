import copy
import pickle
import random

import pytest

import tvmsched as ts

torch = pytest.importorskip("torch")
nn = torch.nn

from tvmsched import pytorch  # noqa: E402
from tvmsched.pytorch import DeviceTensor, EagerMode  # noqa: E402


def same(found, due, **options):
    assert type(found) is DeviceTensor
    torch.testing.assert_close(torch.from_numpy(found.elem.to_host()), due.detach(), **options)


VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[..., 1:] if x.ndim and x.shape[-1] > 1 else x,
    lambda x: x[None][:, ::2] if x.ndim else x,
    lambda x: x[-1] if x.ndim else x,
    lambda x: x.reshape(-1),
    lambda x: x.diagonal() if x.ndim > 1 else x.detach(),
    lambda x: x + 1,
    lambda x: x.contiguous(),
]
WRITES = [
    lambda x: x.mul_(1.5),
    lambda x: x.add_(x.sum(), alpha=0.01),
    lambda x: x.copy_(torch.arange(x.numel()).view(x.shape)),
    lambda x: x.masked_fill_(x > 5, -1),
    lambda x: x.unsqueeze_(0),
    lambda x: x.erfc_(),
    lambda x: torch.neg(x.clone(), out=x),
]


def _check_random(seed, device, steps):
    rng, x = random.Random(seed), torch.arange(60.0).view(3, 4, 5)
    pairs = [(DeviceTensor(x, device), x)]
    for _ in range(steps):
        pairs.append(tuple(map(rng.choice(VIEWS), rng.choice(pairs[-2:]))))
        list(map(rng.choice(WRITES), rng.choice(pairs[-2:])))
    for found, due in pairs:
        assert found.elem.device == ts.device(device)
        same(found, due)


@pytest.mark.parametrize("seed", range(16))
def test_views_and_writes(seed):
    _check_random(seed, "cpu", 6)


@pytest.mark.requires_device("opencl")
@pytest.mark.filterwarnings("error::tvmsched.FallbackWarning")
def test_views_and_writes_on_opencl():
    _check_random(2, "opencl", 4)


def test_the_rest_falls_back_and_is_counted():
    t, before = DeviceTensor(x := torch.tensor([3.0, 1, 2])), pytorch.report().counts
    same(t.igamma(t), x.igamma(x))
    same(t[t > 1].igamma(t[0]), x[x > 1].igamma(x[0]))
    assert pytorch.report().counts - before == {"aten.igamma.default": 2, "aten.index.Tensor": 1}
    same(torch.fft.fft(t).abs() + t, torch.fft.fft(x).abs() + x)
    assert x.clone().add_(t).tolist() == [6, 2, 4]
    same(torch.add(t, t, out=DeviceTensor(torch.empty(0))), x + x)
    for mistake in (
        lambda: t + torch.ones(2),
        lambda: t.long().mul_(0.5),
        lambda: t[:1].expand(3).add_(1),
    ):
        with pytest.raises(RuntimeError):
            mistake()
    with pytest.raises(ts.InputError, match="bfloat16"):
        DeviceTensor(x.bfloat16())


def test_copies():
    t = DeviceTensor(x := torch.arange(6).view(2, 3))
    twins, saved = copy.deepcopy([t, t.T]), pickle.dumps(t)
    twins[0].mul_(2)
    t.data = t + 1
    same(twins[1], 2 * x.T)
    same(t, x + 1)
    assert (pickle.loads(saved).tolist(), t[1, 2].item()) == (x.tolist(), 6)
    assert repr(t[0]) == "DeviceTensor([1 2 3], int64, cpu:0)"


def test_new_numbers_and_sizes_compile_nothing(compiles):
    for n in range(2, 30):
        same(
            DeviceTensor(torch.ones(n, dtype=torch.int32)) * (n / 7 + 2),
            torch.full((n,), n / 7 + 2),
        )
    assert len(compiles) <= 1


def _cnn():
    torch.manual_seed(0)
    body = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(36, 3), nn.LogSoftmax(1)), torch.randn(
        2, 1, 8, 8
    )


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("opencl", marks=pytest.mark.requires_device("opencl"))]
)
def test_a_cnn(device):
    model, x = _cnn()
    with EagerMode(device) as mode, torch.inference_mode(device == "cpu"):
        found = model.eval()(x)
    assert (pytorch.report(mode).left_in_torch, found.elem.device) == ([], ts.device(device))
    same(found, model(x))


def test_a_cnn_that_is_made_and_trained_in_the_mode():
    def trained():
        model, x = _cnn()
        optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        for _ in range(2):
            optimiser.zero_grad()
            nn.functional.nll_loss(model(x), torch.tensor([0, 2])).backward()
            optimiser.step()
        return model.state_dict().values()

    with EagerMode():
        found = trained()
    for pair in zip(found, trained(), strict=True):
        same(*pair)


def test_a_mode_lasts_until_it_is_deleted():
    def place():
        return str(x.elem.device) if isinstance(x := torch.ones(2, 2), DeviceTensor) else None

    mode = EagerMode("cpu:1")
    assert place() == "cpu:1"
    with pytest.warns(ts.FallbackWarning):
        mode = EagerMode("cuda:99")
    with EagerMode("cpu:2"):
        assert place() == "cpu:2"
    assert place() == "cpu:0"
    mode.device = "cpu:3"
    assert place() == "cpu:3"
    del mode
    assert place() is None
