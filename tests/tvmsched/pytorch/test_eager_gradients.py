"""Random programs of eager tensors, and the builder's gradients, against PyTorch's autograd."""

import numpy as np
import pytest

import tvmsched as ts
from tvmsched import builder as xb
from tvmsched import eager
from tvmsched.eager import Tensor

torch = pytest.importorskip("torch")

# Each takes two matrices of one shape, of either library, and gives a third.
STEPS = [
    lambda a, b: (a * b + a) * a + b,
    lambda a, b: a / (b * b + 1) - 2 * b,
    lambda a, b: (a.abs() + 0.5) ** b.tanh(),
    lambda a, b: a.sigmoid().log() * b.sin() + (a * 0).relu(),
    lambda a, b: a.maximum(b) + (-a).erf().exp().sqrt(),
    lambda a, b: a - b.mean(0) * b.sum(),
    lambda a, b: a * b[:, 1:2] + b[-1],
    lambda a, b: a + b[::2, 1:].prod(1).sum() + b.max(),
    lambda a, b: (a @ b.T).tanh() @ b,
    lambda a, b: a.T.reshape(a.shape) * b[0, 0].broadcast_to(a.shape),
    lambda a, b: a % 0.75 + (b**2 / 0.5).floor(),
]


def _check(seed, device, count, wrap=lambda function: function):
    rng = np.random.default_rng(seed)
    steps = [
        (STEPS[(seed // 2 * 3 + i) % len(STEPS)], *rng.integers(i + 2, size=2))
        for i in range(count)
    ]

    def program(*values):
        for step, i, _ in steps:
            values = (*values, step(values[-1], values[i]).tanh())
        return values[-1]

    *given, head = rng.standard_normal((3, *rng.integers(2, 20, 2)))
    theirs, ours = (
        [torch.tensor(x, requires_grad=True) for x in given],
        [Tensor(x, device) for x in given],
    )
    due, found = program(*theirs), wrap(program)(*ours)
    slopes = torch.autograd.grad(due, theirs, torch.tensor(head), materialize_grads=True)
    for a, b in zip((found, *found.grad(*ours)(head)), (due, *slopes), strict=True):
        assert a.device == ts.device(device)
        np.testing.assert_allclose(a.np(), b.detach().numpy(), rtol=1e-9, atol=1e-11, strict=True)


@pytest.mark.parametrize("seed", range(16))
def test_random_programs(seed):
    _check(seed, "cpu", 3)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_under_jit(seed):
    _check(seed, "cpu", 3, eager.jit)


@pytest.mark.requires_device("opencl")
@pytest.mark.filterwarnings("error::tvmsched.FallbackWarning")
@pytest.mark.parametrize("seed", [0, 1, 3, 4, 5, 7])
def test_random_programs_on_opencl(seed):
    _check(seed, "opencl", 2)


def test_a_second_derivative_in_float32():
    x = Tensor(given := np.linspace(-2, 2, 9, dtype=np.float32))
    found = (x**3).sin().grad(x)().grad(x)()
    t = torch.tensor(given, requires_grad=True)
    (slope,) = torch.autograd.grad((t**3).sin().sum(), t, create_graph=True)
    torch.testing.assert_close(torch.from_dlpack(found), torch.autograd.grad(slope.sum(), t)[0])


def test_a_registered_op_on_pytorchs_tensors():
    def both(a, b):
        return (a * b).sin(), a.pad(
            Op.constant(a.builder(), torch.tensor(1.0).double()), [(1, 0, 0)] * 2
        )

    Op, op = xb.Op, xb.register("both", both)
    assert xb.tensor_shape(torch.ones(2, 3)) == xb.mkshape("f32", (2, 3))
    assert torch.autograd.gradcheck(op, list(torch.randn(2, 3, 2).double().requires_grad_()))
