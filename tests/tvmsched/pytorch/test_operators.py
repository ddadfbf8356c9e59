"""ATen's operators, as DeviceTensors and as exported programs, against PyTorch's own."""

import pytest

import tvmsched as ts

torch = pytest.importorskip("torch")
F, inf = torch.nn.functional, float("inf")

from tvmsched import pytorch  # noqa: E402

attend = F.scaled_dot_product_attention
# Each takes floats of (2, 4, 6, 5), and integers of (4, 5) from 0 to 3.
CASES = {
    "arithmetic": lambda x, i: (x.add(i[0], alpha=3), 2 - x, i / 2, i * 2.5, x.pow(3), 2**i, -i),
    "division": lambda x, i: (
        x % 0.7,
        x.fmod(0.7),
        (i - 2) // 3,
        (i - 2).div(2, rounding_mode="trunc"),
    ),
    "functions": lambda x, i: (
        x.expm1(),
        i.sqrt(),
        x.abs().rsqrt(),
        (x * 2).round(),
        x.log().sign(),
        i.floor(),
    ),
    "logic": lambda x, i: (
        i < 1.5,
        (i > 1) + (i == 0),
        ~i,
        x.log().isnan(),
        x.masked_fill(x > 0, -inf),
    ),
    "activations": lambda x, i: (
        F.gelu(x),
        F.silu(x),
        F.hardswish(x),
        F.elu(x),
        F.relu6(x * 9),
        F.softplus(x),
    ),
    "halves": lambda x, i: (
        x.half() * 1e-5 * 1e5,
        i.half().sum(),
        x.half().view(-1),
        (x * 9).to(torch.int8),
    ),
    "reductions": lambda x, i: (
        x.sum(),
        (i > 0).sum(0),
        x.mean((1, -1), True),
        x.var(2),
        i.prod(1),
        x.norm(),
    ),
    "extrema": lambda x, i: (
        *i.max(1),
        x.argmin(),
        x.amax((0, 2)),
        (i > 2).any(0),
        i.all(),
        *x.topk(2),
    ),
    "softmax": lambda x, i: (x.softmax(1), x.log_softmax(-1), x.logsumexp(2), i.cumsum(0)),
    "views": lambda x, i: (
        x[1, 1::2, -1].T + 1,
        x.flatten(1).chunk(3, 1)[1] + 1,
        x[:, :1].squeeze(1) + 1,
    ),
    "joins": lambda x, i: (
        torch.cat([x[0, 0], i]),
        torch.stack([x, x]),
        i.repeat(2, 1, 2),
        x.flip(1, 3),
    ),
    "making": lambda x, i: (
        torch.arange(x.shape[2]) * 0.5,
        torch.ones_like(i),
        x.new_full((2,), 7),
        i.tril(),
    ),
    "padding": lambda x, i: (F.pad(x, (1, -2, 0, 3), value=2), F.pad(x, (1, 2, 2, 1), "reflect")),
    "indexing": lambda x, i: (
        x[:, i - 4],
        x[:, i[0], :, i[1]],
        x[:, i, i[0]],
        F.embedding(i, x[0, 0]),
    ),
    "scatter": lambda x, i: (
        x[0, 0].gather(0, i),
        x[0, 0].scatter_add(0, i, x[1, 1]),
        x.slice_scatter(x[:, :2], 1, 0, 4, 2),
    ),
    "putting": lambda x, i: (
        x.index_put((i[0] % 2, i[1]), x[0, 0], accumulate=True),
        x.index_add(2, i[0], x[:, :, :5]),
        x.masked_scatter(x > 0, x.flip(0)),
        x[0, 0].scatter_reduce(0, i, x[1, 1], "mean", include_self=False),
        i.scatter_reduce(0, i, i - 2, "amax", include_self=False),
    ),
    "ordering": lambda x, i: (
        *i.sort(dim=0, descending=True, stable=True),
        *x.log().median(2),
        *i.cummin(1),
        x.cumprod(-1),
        torch.bucketize(x, i[0].sort()[0], right=True),
    ),
    "sampling": lambda x, i: (
        F.grid_sample(x, x[..., :2], padding_mode="border", align_corners=False),
        *F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
        F.interpolate(x, (4, 3), mode="bilinear", antialias=True),
    ),
    "products": lambda x, i: (
        F.linear(x, i.float(), x[0, 0, :4, 0]),
        x @ x.mT,
        i @ i.T,
        x[0, 0] @ x[0, 0, 0],
    ),
    "convolution": lambda x, i: (
        F.conv2d(x, x[:, :2, :3, :2], None, 2, 1, (1, 2), 2),
        F.conv_transpose2d(x, x[0, :, None, :3], x[0, 0, 0, :1], 2, 1, 1),
    ),
    "pools": lambda x, i: (
        *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.avg_pool2d(x[0], 3, 2, 1, ceil_mode=True),
        F.adaptive_avg_pool2d(x, (4, 3)),
    ),
    "resize": lambda x, i: (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (4, 9), mode="bilinear"),
    ),
    "norms": lambda x, i: (
        F.layer_norm(x, (6, 5), x[0, 0]),
        F.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
        F.batch_norm(x, x[0, :, 0, 0], x[1, :, 0, 0].abs()),
    ),
    "attention": lambda x, i: (
        attend(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
        attend(x, x, x, (x[0, 0, :, :1] > 0) & (x[0, 1, :, 0] > -0.5)),
    ),
}


def _inputs():
    torch.manual_seed(0)
    return torch.randn(2, 4, 6, 5), torch.randint(4, (4, 5))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, i):
        return self.function(x, i)


@pytest.mark.parametrize("name", CASES)
def test_exported(name):
    model = ts.compile(torch.export.export(Function(CASES[name]), given := _inputs()))
    found = tuple(map(torch.from_numpy, model(*given)))
    torch.testing.assert_close(found, CASES[name](*given), equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_on_device_tensors(name):
    given = _inputs()
    with pytorch.EagerMode() as mode:
        found = CASES[name](*map(pytorch.DeviceTensor, given))
    assert pytorch.report(mode).left_in_torch == []
    found = tuple(torch.from_numpy(x.elem.to_host()) for x in found)
    torch.testing.assert_close(found, CASES[name](*given), equal_nan=True)


def test_an_exported_program_with_free_sizes(compiles, tmp_path):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    free = {"src": {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}}
    program = torch.export.export(layer, (torch.randn(2, 5, 16),), dynamic_shapes=free)
    ts.compile(program, pin={"*": "cpu", "linear?": "cpu:1"}).save(tmp_path / "layer.tvms")
    model = ts.load(tmp_path / "layer.tvms")
    for x in (torch.randn(3, 7, 16), torch.randn(2, 30, 16)):
        torch.testing.assert_close(torch.from_numpy(model(src=x)[0]), layer(x))
    moved = {name.partition("@")[0] for name, on in model.placement.pins.items() if on == "cpu:1"}
    assert (moved, len(compiles)) == ({"linear1", "linear2"}, 1)


def test_what_an_exported_program_cannot_have():
    with pytest.raises(ts.ModelError, match=r"aten.igamma.*torch.compile"):
        ts.compile(torch.export.export(Function(lambda x, i: x.igamma(x)), _inputs()))
    with pytest.raises(ts.ModelError, match=r"changes running_mean: use .eval\(\)"):
        ts.compile(torch.export.export(torch.nn.BatchNorm2d(4), _inputs()[:1]))
    table = ts.compile(torch.export.export(torch.nn.Embedding(9, 2), (torch.tensor([0]),)))
    with pytest.raises(ts.InputError, match="out of range"):
        table([-1])
