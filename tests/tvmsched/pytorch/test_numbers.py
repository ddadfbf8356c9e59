"""Exact cases, narrow types and long sums, against eager PyTorch."""

import numpy as np
import pytest

import tvmsched as ts
from tvmsched import relay

torch = pytest.importorskip("torch")
F, inf, nan = torch.nn.functional, float("inf"), float("nan")

from tvmsched import pytorch  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_pytorch")


def check(function, *given, **tolerances):
    fast = torch.compile(function, backend="tvmsched")
    torch.testing.assert_close(fast(*given), function(*given), equal_nan=True, **tolerances)
    assert pytorch.report(fast).left_in_torch == []


def test_exact_cases_stay_exact():
    def function(twos, tens, whole):
        return (
            (2.0 ** torch.arange(30)).log2().floor(),
            *(twos.log2(), twos.double().log2(), twos.log2().exp2(), *twos.frexp()),
            *(tens.log10(), tens.float().log10(), torch.logspace(0, 9, 10)),
            torch.ldexp(twos[:40], torch.tensor(140)),
            F.avg_pool2d(whole, 3, 2, 1, ceil_mode=True, divisor_override=1),
            torch.tensor([-inf, -0.0, 4]) ** -0.5,
        )

    tens = torch.tensor([float(f"1e{n}") for n in range(-37, 39)], dtype=torch.float64)
    whole = torch.randint(99, (2, 9, 8)).float()
    check(function, 2.0 ** torch.arange(-126, 128), tens, whole, rtol=0, atol=0)


def test_logarithms_between_the_exact_cases():
    edges = torch.tensor([0, -1, inf, nan, 1e-44])
    x = torch.cat([edges, (torch.randn(5000) * 20).exp(), 1 + torch.randn(5000) / 1000])
    check(lambda x: (x.log2(), x.log10()), x, rtol=4e-7, atol=0)


def test_float16_overflows_only_if_the_result_does():
    def function(a, wide):
        return (
            torch.baddbmm(a, a, a, alpha=1 / 64),
            torch.addbmm(a[0], a[:1], a[:1], alpha=1 / 64),
            torch.addmm(a[0] * -1500, a[0], a[0]),
            torch.addmv(a[0, 0], a[0], a[0, 0], alpha=1 / 64),
            *torch.std_mean(wide),
            *(wide.norm(), wide.hypot(wide), torch.addcmul(wide, wide, wide, value=1e-3)),
            (wide.float() * 1e20).std(),
        )

    check(function, torch.full((2, 64, 64), 40.0).half(), torch.linspace(-900, 800, 50).half())


@pytest.mark.parametrize("n", [3, 9])
def test_a_factor_of_zero_hides_a_nan_where_pytorch_does(n):
    def function(x, bad):
        return [
            how(*given, **{name: 0})
            for how, first, second, third in (
                (torch.addmm, 0, 0, 0),
                (torch.addmv, (0, 0), 0, (0, 0)),
                (torch.addbmm, 0, ..., ...),
                (torch.baddbmm, ..., ..., ...),
            )
            for name, given in (
                ("alpha", (x[first], bad[second], x[third])),
                ("beta", (bad[first], x[second], x[third])),
            )
        ]

    check(function, torch.randn(2, n, n), torch.full((2, n, n), nan))


def test_long_sums_do_not_drift():
    def function(x):
        columns = x.view(-1, 2)
        return (
            *(x.cumsum(0), columns.cumsum(0), x[:9000].half().cumsum(0), x.logcumsumexp(0)),
            *((1 + x / 2**18).cumprod(0), x.sum(), x.mean(), columns.sum(0), *torch.var_mean(x)),
        )

    check(function, x := torch.full((2_000_000,), 0.1))
    torch.testing.assert_close(
        pytorch.DeviceTensor(x).sum().item(), x.sum().item(), rtol=1e-6, atol=0
    )
    total = ts.eager.Tensor(x.numpy()).reshape(-1, 2).sum(0).numpy()
    torch.testing.assert_close(torch.tensor(total), x.view(-1, 2).sum(0))


def test_a_running_total_over_ragged_blocks_of_columns():
    check(lambda x: (x.cumsum(1), x.cummax(0)), torch.randn(2, 3, 2500))


def test_the_other_front_doors_share_the_fixes():
    twos, halves = 2.0 ** torch.arange(30), torch.linspace(-400, 400, 500).half()
    tenths, large = torch.full((2_000_000,), 0.1), torch.full((8,), 2**30, dtype=torch.int32)
    cases = [
        (relay.log2, twos, twos.log2()),
        (relay.log10, 10.0 ** torch.arange(9), torch.arange(9.0)),
        (relay.variance, halves, halves.var(correction=0)),
        (relay.std, halves * 2, (halves * 2).std(correction=0)),
        (relay.mean, large, large[0]),
        (lambda x: relay.cumsum(x), tenths, tenths.cumsum(0)),
    ]
    variables = [relay.var("x", shape=tuple(x.shape), dtype=x.numpy().dtype) for _, x, _ in cases]
    results = relay.Tuple([how(x) for (how, _, _), x in zip(cases, variables, strict=True)])
    found = ts.compile(relay.Function(variables, results))(*(x.numpy() for _, x, _ in cases))
    for result, (_, _, due) in zip(found, cases, strict=True):
        np.testing.assert_array_equal(result, due.numpy())
    eager = ts.eager.Tensor(halves.numpy())
    found = ts.eager.Tensor(twos.numpy()).log2(), eager.var(), (eager * 2).std()
    for result, case in zip(found, (cases[0], cases[2], cases[3]), strict=True):
        np.testing.assert_array_equal(result.numpy(), case[2].numpy())


def test_special_functions_in_float64():
    names = "digamma erfc erfcx gammaln i0 i0e i1 i1e log_ndtr modified_bessel_k0".split()
    names += "modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1".split()

    def function(x, p):
        return {name: getattr(torch.special, name)(x) for name in names} | {
            "erfinv": (p * 2 - 1).erfinv(),
            "ndtri": torch.special.ndtri(p),
            "polygamma": x.polygamma(2),
            "zeta": torch.special.zeta(x[:, None].round(decimals=1), x[::20]),
        }

    edges = torch.tensor([0, -0.0, 1, -1, 2, 8, -3, 1e-9, 500, nan], dtype=torch.float64)
    x = torch.cat([edges, torch.randn(300, dtype=torch.float64) * 6])
    p = torch.cat([edges, torch.rand(200).double(), 10 ** -torch.arange(1.0, 300, 7).double()])
    check(function, x, p, rtol=1e-9, atol=0)


def test_small_matrices_and_short_transforms():
    def function(a, b):
        spectrum, linalg = torch.fft.rfft2(b, norm="ortho"), torch.linalg
        return (
            *(linalg.solve(a, b), *linalg.slogdet(a), *linalg.qr(b), linalg.pinv(b)),
            *(linalg.cholesky(a @ a.mT), linalg.svdvals(b), linalg.eigvalsh(a, "U")),
            *(spectrum, spectrum.abs(), torch.fft.irfft(spectrum.conj(), 5)),
        )

    check(function, torch.randn(2, 4, 4) + 4 * torch.eye(4), torch.randn(2, 4, 3))


def test_gradients_through_factorisations():
    def function(a):
        return torch.linalg.solve(a, a[0]).sum() + a.det() + a.inverse()[0, 1] + a.norm("nuc")

    a = (torch.randn(3, 3).double() + 3 * torch.eye(3)).requires_grad_()
    fast = torch.compile(function, backend="tvmsched")
    torch.testing.assert_close(*(torch.autograd.grad(f(a), a) for f in (fast, function)))


def test_sorts_and_scatters_of_other_types_and_of_sizes_that_vary():
    def function(x, i):
        return (
            *(*x.sort(0), *i.cummax(0), i.cumprod(0), (i > 0).sort(stable=True)[1]),
            x.index_put((i[:, 0],), x, accumulate=True),
            i.scatter_reduce(0, i, i - 2, "mean"),
            torch.searchsorted(x[0].sort()[0], i),
        )

    fast = torch.compile(function, backend="tvmsched", dynamic=True)
    for rows in (5, 8):
        given = torch.randint(-40, 40, (rows, 3)).half() / 4, torch.randint(4, (rows, 3))
        torch.testing.assert_close(fast(*given), function(*given))
    assert pytorch.report(fast).left_in_torch == []
