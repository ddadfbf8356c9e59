"""The builder against NumPy, by XLA's definitions."""

import functools

import numpy as np
import pytest

import tvmsched as ts
from tests.nets import assert_close
from tvmsched import builder as xb
from tvmsched.builder import Op

F32 = xb.mkshape("f32", ())


def of(function, *arrays, **kwargs):
    return xb.create_computation("f", function, list(map(xb.tensor_shape, arrays)), **kwargs)


def _padded(x, value, config):
    for axis, (low, high, gap) in enumerate(config):
        rows = list(np.moveaxis(x, axis, 0))
        fill = np.full_like(rows[0], value)
        rows = [each for row in rows for each in [fill] * gap + [row]][gap:]
        rows = ([fill] * low + rows + [fill] * high)[max(-low, 0) : min(high, 0) or None]
        x = np.stack(rows, axis)
    return x


def _folded(x, start, step, axes):
    others = [i for i in range(x.ndim) if i not in axes]
    columns = x.transpose(*sorted(axes), *others).reshape(-1, *(x.shape[i] for i in others))
    return np.asarray(functools.reduce(step, columns, np.float32(start)))


def _step(rng, op, x):
    """A random operation on each."""
    builder, rank, choice = op.builder(), x.ndim, rng.integers(8) if x.ndim else 1
    order, axis = rng.permutation(rank).tolist(), rng.integers(max(rank, 1))
    if choice == 0:
        sizes = [x.shape[axis], x.size // x.shape[axis]]
        return op.reshape(sizes, order), x.transpose(order).reshape(sizes)
    if choice == 1:
        return op.broadcast([3]), np.broadcast_to(x, (3, *x.shape))
    if choice == 2:
        config = [
            (rng.integers(-(n > 2), 3), rng.integers(-(n > 2), 3), rng.integers(3)) for n in x.shape
        ]
        return op.pad(Op.constant(builder, 0.5), config), _padded(x, 0.5, config)
    if choice == 3:
        start, stride = rng.integers(x.shape[axis]), rng.integers(1, 3)
        due = x.take(range(start, x.shape[axis], stride), axis)
        return op.slice_in_dim(start, x.shape[axis], axis, stride), due
    if choice in (4, 5):
        sizes, starts = rng.integers(1, np.add(x.shape, 1)), rng.integers(-3, 9, rank)
        box = tuple(
            slice(s, s + n) for s, n in zip(starts.clip(0, x.shape - sizes), sizes, strict=True)
        )
        places = [Op.constant(builder, int(each)) for each in starts]
        if choice == 4:
            return op.dynamic_slice(places, sizes), x[box]
        (due := x.copy())[box] *= 2
        return op.dynamic_update_slice(op.dynamic_slice(places, sizes) * 2, places), due
    if choice == 6:
        step = [lambda a, b: a + b, lambda a, b: a / 2 + b * b][rng.integers(2)]
        axes, scalar = order[: axis + 1], xb.create_computation("step", step, [F32, F32])
        return op.reduce(3.0, scalar, axes), _folded(x, 3, step, axes)
    return (op.rev([axis]).sin() - 1).max(op / 3), np.maximum(np.sin(np.flip(x, axis)) - 1, x / 3)


def _check_random(seed, device):
    rng, builder = np.random.default_rng(seed), xb.create_builder("random")
    given = due = rng.standard_normal(rng.integers(2, 7, 3)).astype(np.float32)
    op, pairs = xb.mkparam(builder, 0, xb.tensor_shape(given)), []
    for _ in range(4):
        pairs.append(_step(rng, op, due))
        op, due = pairs[-1]
        assert op.shape() == xb.tensor_shape(due)
    ops, values = zip(*pairs, strict=True)
    assert_close(Op.tuple(ops).build("random")(given, device=device), values)


@pytest.mark.parametrize("seed", range(24))
def test_random_computations(seed):
    _check_random(seed, "cpu")


@pytest.mark.requires_device("opencl")
@pytest.mark.filterwarnings("error::tvmsched.FallbackWarning")
@pytest.mark.parametrize("seed", range(30, 36))
def test_random_computations_on_opencl(seed):
    _check_random(seed, "opencl")


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("opencl", marks=pytest.mark.requires_device("opencl"))]
)
def test_a_long_reduction_keeps_its_order(device):
    x, s32 = np.arange(6000, dtype=np.int32).reshape(20, 300), xb.mkshape("s32", ())
    step = xb.create_computation("hash", lambda a, b: (a * 31 + b) % 10007, [s32, s32])
    found = of(lambda x: x.transpose([1, 0]).reduce_all(7, step), x)(x, device=device)
    assert found == functools.reduce(lambda a, b: (a * 31 + b) % 10007, x.T.ravel().tolist(), 7)


def test_arrays_reduced_together():
    def larger(best, where, value, index):
        return (value > best).select(value, best), (value > best).select(index, where)

    x, s32 = np.random.default_rng(0).random((5, 9), np.float32), xb.mkshape("s32", ())
    step = xb.create_computation("larger", larger, [F32, s32] * 2)

    def argmax(x):
        indices = Op.constant(b := x.builder(), np.arange(9), "s32").broadcast([5])
        starts = Op.tuple([Op.constant(b, -np.inf), Op.constant(b, -1)])
        return Op.tuple([x, indices]).reduce(starts, step, [1])

    assert_close(of(argmax, x)(x), [x.max(1), np.int32(x.argmax(1))])


def test_integer_division_and_starts_that_are_inputs():
    a, b = np.int32([7, -7, 7, -(1 << 31)]), np.int32([2, 2, 0, -1])
    quotient, rest = of(lambda a, b: (a / b, a % b), a, b)(a, b)
    assert (quotient.tolist(), rest.tolist()) == ([3, -3, -1, -(1 << 31)], [1, -1, 7, 0])
    window = of(lambda x, at: x.dynamic_slice([at], [2]), a, np.int64(0))
    assert [window(b, at).tolist() for at in (-5, 1, 99)] == [[2, 2], [2, 0], [0, -1]]


def test_calls_text_and_compile(tmp_path):
    x, builder = np.float32([[1, 2], [3, 4]]), xb.create_builder("b")
    scaled = of(lambda a, b, by: (a + b) * by, x, x, by=11)
    q, p = (xb.mkparam(builder, i, xb.mkshape("f32", (2, 2))) for i in (1, 0))
    last = xb.create_computation("last", lambda _, b: b, [F32, F32])
    p.cos()
    whole = Op.tuple([Op.call(scaled, [p @ q, q]), Op.tuple([q.reduce(0.0, last, [0])])]).build(
        "whole"
    )
    lines = xb.get_computation_hlo(whole).splitlines()
    assert lines[0] == "f (f32[2,2], f32[2,2]) -> f32[2,2] {"
    assert "  call.4 = f32[2,2] call(dot.3, parameter.0, to_apply=f)" in lines
    assert not any("cos" in line for line in lines)
    first, (second,) = whole(ts.array(2 * x), x)
    assert_close([first.numpy(), second.numpy()], due := [(2 * x @ x + x) * 11, x[1]])
    ts.compile(whole, pin={"op:dot": "cpu:1"}).save(tmp_path / "whole.tvms")
    assert_close(ts.load(tmp_path / "whole.tvms", pin=None)(p0=2 * x, p1=x), due)


def test_a_registered_op_is_built_once_for_each_shape():
    built = []
    scale = xb.register("scale", lambda x, by=1: built.append(by) or x * by)
    for size, by in [(2, 3), (2, 3), (5, 3), (2, 0.0), (2, -0.0)] * 2:
        found = scale(np.ones(size), by=by)
        assert found.tobytes() == np.full(size, by, float).tobytes()
    assert len(built) == 4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + x.transpose([1, 0]), r"add\(f32\[2,3\], f32\[3,2\]\) is not valid"),
        (lambda x: x + x.reshape([6]), "ranks differ"),
        (lambda x: x * x.convert("f64"), "types differ"),
        (lambda x: x.convert("s32") + 0.5, "not a value of int32"),
        (lambda x: x.convert("s32").sin(), "sin"),
        (lambda x: x.reshape([5]), "numbers of elements"),
        (lambda x: x.reshape([6], [0, 0]), "and differ"),
        (lambda x: x.pad(0.0, [(-2, -1, 0), (0, 0, 0)]), "crops more"),
        (lambda x: x.pad(0.0, [(0, 0, -1), (0, 0, 0)]), "at least 0"),
        (lambda x: x.slice_in_dim(0, 4, 1), "limit <= size"),
        (lambda x: x.slice_in_dim(0, 1, 2), "no dimension 2"),
        (lambda x: x.dynamic_slice([Op.constant(x.builder(), 0)] * 2, [3, 1]), "must fit"),
        (lambda x: x.reduce(0.0, of(abs, np.float32(0)), [0]), "it needs"),
        (lambda x: x.reduce(0.0, max, [0]), "takes a computation"),
        (lambda x: Op.call(of(abs, np.float32(0)), [x]), "f takes"),
        (lambda x: Op.tuple([x]).exp(), "get_tuple_element"),
        (lambda x: x + Op.constant(xb.create_builder("other"), 1.0), "takes Ops of"),
        (lambda x: xb.mkparam(x.builder(), 0, F32), "already"),
        (lambda x: xb.mkparam(x.builder(), 2, F32).build("f"), "no parameter 1"),
        (lambda x: x.broadcast([-1]), "sizes that are known"),
    ],
)
def test_a_mistake_is_raised_by_the_call_that_makes_it(mistake, message):
    x = xb.mkparam(xb.create_builder("b"), 0, xb.mkshape("f32", (2, 3)))
    with pytest.raises(ts.ModelError, match=message):
        mistake(x)
