"""A compiled function behaves as the eager one does, in more than its numbers."""

import pytest

import tvmsched as ts

torch = pytest.importorskip("torch")
nn, close = torch.nn, torch.testing.assert_close

from tvmsched import pytorch  # noqa: E402
from tvmsched.pytorch import segments, threads  # noqa: E402
from tvmsched.runtime.host import thread_pool  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_pytorch")


def compiled(function, **options):
    return torch.compile(function, backend="tvmsched", **options)


@pytest.mark.parametrize(("dynamic", "trains"), [(False, False), (True, False), (False, True)])
def test_results_have_eagers_strides(dynamic, trains):
    def function(x, mask):
        filled = x.t().clone().masked_fill_(mask, 0)
        return (
            *(filled, filled[1:], filled.t().view(-1) * 2, x.t().clone().tril_()),
            *(x.t().clone().cumsum_(0), x.t().masked_fill(mask, 1), x.t().roll(1, 0)),
            *(x.t().sort(0)[0], x.t().flip(0), x.t().softmax(0), x.t().cumprod(1)),
        )

    x, mask = torch.randn(3, 4, requires_grad=trains), torch.rand(4, 3) > 0.5
    found, due = compiled(function, dynamic=dynamic)(x, mask), function(x, mask)
    close(found, due, check_stride=True)
    assert found[1].data_ptr() == found[0][1:].data_ptr()
    if trains:
        close(*(torch.autograd.grad(sum(y.sum() for y in each[:7]), x) for each in (found, due)))


@torch.no_grad()
def test_storage_stays_resizable():
    layer, x = nn.Linear(4, 4), torch.randn(40, 4)
    square = ts.tc.define("def f(float(N) A) -> (B) { B(i) = A(i) * A(i) }").f
    results = [compiled(layer)(x), square(x[0])]
    results += [compiled(torch.fft.fft)(x)]
    pytorch.DeviceTensor(x) + x
    ts.compile(torch.export.export(layer, (x,)))(x)
    close(results, [layer(x), x[0] * x[0], torch.fft.fft(x)])
    for tensor in (x, *results, layer.weight.data, layer.bias.data):
        before = tensor.flatten().clone()
        close(tensor.resize_(1000)[: len(before)], before)


BAD = {
    "index": lambda x, i: x[i],
    "embedding": lambda x, i: nn.functional.embedding(i, x),
    "put": lambda x, i: x.index_put((i,), x[0]),
    "constant": lambda x, i: x[torch.arange(2) + 3],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_index_raises_index_error(name):
    x, i = torch.randn(4, 3), torch.tensor([1, 4])
    with pytest.raises(IndexError):
        BAD[name](x, i)
    for function, given in ((compiled(BAD[name]), x), (BAD[name], pytorch.DeviceTensor(x))):
        with pytest.raises(IndexError, match="index 4 is out of range") as caught:
            function(given, i)
        assert isinstance(caught.value, ts.InputError)


def test_values_that_do_not_fit_are_refused():
    x, counts = torch.arange(4.0), torch.tensor([1, 0, 2, 1])
    with pytest.raises(ts.InputError, match="true once for each value"):
        compiled(lambda x: x.index_put((x > 0,), x[:2]))(x)
    with pytest.raises(ts.InputError, match="add up to output_size"):
        compiled(lambda x, n: x.repeat_interleave(n, output_size=5))(x, counts)
    with pytest.raises(ts.InputError, match="NaN or an infinity"):
        compiled(torch.linalg.svdvals)(x.view(2, 2).log())
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        compiled(torch.linalg.inv)(torch.ones(3, 3))
    with pytest.raises(torch.linalg.LinAlgError, match="order 2 is not positive"):
        compiled(torch.linalg.cholesky)(torch.ones(3, 3))


@torch.no_grad()
def test_the_number_of_threads_is_obeyed(monkeypatch):
    used, borrow, before = [], thread_pool.borrow, torch.get_num_threads()
    monkeypatch.setattr(thread_pool, "borrow", lambda *x: used.append(x[1]) or borrow(*x))
    monkeypatch.setattr(threads, "_usable_cores", lambda: 8)
    layer, x = nn.Linear(512, 512), torch.randn(256, 512)
    fast = compiled(layer)
    try:
        for count in (2, 1):
            torch.set_num_threads(count)
            for run in (lambda: fast(x), lambda: pytorch.DeviceTensor(x).sin()):
                used.clear()
                run()
                assert max(used, default=1) == count
        used.clear()
        compiled(layer, options={"threads": 2})(x)
        assert max(used) == 2
    finally:
        torch.set_num_threads(before)


@pytest.fixture
def built(monkeypatch):
    """The number of weights that are packed in each model that a segment compiles."""
    found, build = [], segments.Segment._compile

    def noted(*given):
        found.append(len((ready := build(*given)).watch.marks))
        return ready

    monkeypatch.setattr(segments.Segment, "_compile", noted)
    return found


@torch.no_grad()
def test_instances_keep_their_own_weights_and_code(built):
    models, x = [nn.Conv2d(3, 4, 3) for _ in range(3)], torch.randn(1, 3, 8, 8)
    pairs = [(compiled(model), model) for model in models]
    for fast, model in pairs * 3:
        close(fast(x), model(x))
    assert built == [2, 2, 2]
    models[1].weight.mul_(2)
    for fast, model in pairs * 2:
        close(fast(x), model(x))
    assert built == [2, 2, 2, 2]


@torch.no_grad()
def test_weights_that_are_new_in_each_call_stop_being_packed(built):
    fast, x = compiled(model := nn.Conv2d(3, 4, 3)), torch.randn(1, 3, 8, 8)
    for _ in range(8):
        close(fast(x), model(x))
        model.bias.data = torch.randn(4)
    assert built == [2, 2, 2, 0]
