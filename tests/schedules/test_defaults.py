"""One build of a default schedule must serve every size, with 0 and 1 among them."""

import numpy as np
import pytest
from tvm import tirx, topi

import schedules
import topi_ext
import tvmsched as ts
from tests.operators import call, check_default, random
from topi_ext import serial
from tvmsched import te

SIZES = [(0, 3), (3, 0), (1, 1), (2, 37), (19, 1), (45, 70)]


def _sum(start, stop, term):
    k = te.reduce_axis((start, stop), "k")
    return te.sum(term(k), axis=k)


def _running_totals(x):
    def write(x, totals):
        with serial.each(x.shape[0]) as i, serial.each(x.shape[1]) as j:
            totals[i, j] = x[i, j] + tirx.if_then_else(j > 0, totals[i, j - 1], 0.0)

    return serial.by_loops(write, [x], [(x.shape, x.dtype)])


def _softmax(a):
    return np.exp(a) / np.exp(a).sum(1, keepdims=True)


def contraction(x, m, n):
    return [topi_ext.gemm(x, x, trans_b=True)], lambda a: [a @ a.T]


def rows(x, m, n):
    return [topi.nn.softmax(x), topi_ext.sum(x)], lambda a: [_softmax(a), a.sum()]


def computed_extents(x, m, n):
    def padded(i, j):
        return tirx.if_then_else(i < m, x[i, 2 * j + 1], tirx.const(5, "float32"))

    outputs = [
        te.compute((m + 1, n // 2), padded),
        te.compute((m,), lambda i: _sum(2, n, lambda k: x[i, k])),
        te.compute((m * n,), lambda i: x[i // n, i % n] + n.astype("float32")),
    ]
    return outputs, lambda a: [
        np.pad(a[:, 1::2], [(0, 1), (0, 0)], constant_values=5),
        a[:, 2:].sum(1),
        a.ravel() + a.shape[1],
    ]


def ragged(x, m, n):
    count = topi_ext.sum(te.compute((m,), lambda i: (i % 2).astype(m.ty)))
    outputs = [
        te.compute((m, n), lambda i, j: _sum(0, i + 1, lambda k: x[k, j])),
        te.compute((m, n), lambda i, j: _sum(0, j + 1, lambda k: x[i, k] * x[i, j])),
        te.compute((), lambda: _sum(0, count() * n, lambda k: x[k // n, k % n])),
    ]
    return outputs, lambda a: [a.cumsum(0), a.cumsum(1) * a, a[: len(a) // 2].sum()]


def around_loops(x, m, n):
    total = topi_ext.sum(x, 1, keepdims=True)
    y = _running_totals(_running_totals(x - total) * 2) + total
    return [y], lambda a: [
        2 * (a - a.sum(1)[:, None]).cumsum(1).cumsum(1) + a.sum(1)[:, None],
    ]


def _assert_close(result, due):
    np.testing.assert_allclose(result, due, rtol=0, atol=1e-5 * np.abs(due).max(initial=0))


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (contraction, "int32"),
        (rows, "int64"),
        (computed_extents, "int32"),
        (computed_extents, "int64"),
        (ragged, "int32"),
        (around_loops, "int64"),
    ],
)
def test_every_size(case, dtype, ts_device):
    m, n = te.var("m", dtype), te.var("n", dtype)
    x = te.placeholder((m, n))
    outputs, oracle = case(x, m, n)
    function = ts.build(schedules.default(outputs, ts_device), [x, *outputs])
    for shape in SIZES:
        a = random(*shape)
        expected = [np.float32(due) for due in oracle(np.float64(a))]
        results = call(function, ts_device, a, outputs=expected)
        for result, due in zip(results, expected, strict=True):
            _assert_close(result, due)


def test_a_scalar_argument_as_a_length(ts_device):
    x, k = te.placeholder((9,)), te.var("k")
    outputs = [te.compute((), lambda: _sum(0, k, x)), te.compute((), lambda: _sum(0, 9 // k, x))]
    function, a = ts.build(schedules.default(outputs, ts_device), [x, k, *outputs]), random(9)
    for length in (-2, 1, 4):
        expected = [a[: max(stop, 0)].sum() for stop in (length, 9 // length)]
        _assert_close(call(function, ts_device, a, length, outputs=expected), expected)


@pytest.mark.parametrize("ragged", [False, True])
def test_data_may_say_which_rows_read_the_next(ragged):
    x, more = te.placeholder((te.var("m"), 20)), te.placeholder((70,), "int32")
    y = topi.nn.softmax(x)
    stored = te.compute(x.shape, lambda i, j: _sum(0, 2, lambda _: y[i, j]))

    def element(i, j):
        if ragged:
            return _sum(0, more[i], lambda k: stored[i + 1 + k, j])
        return tirx.if_then_else(more[i] > 0, stored[i + 1, j], tirx.const(0, "float32"))

    z, a = te.compute(x.shape, element), random(70, 20)
    expected = np.pad(2 * _softmax(a)[1:], [(0, 1), (0, 0)])
    check_default(z, [x, more], "cpu", [a, np.int32([1] * 69 + [0])], expected)


@pytest.mark.parametrize("case", ["map", "contraction", "rows", "fixed rows"])
def test_an_output_may_overwrite_the_elements_that_it_reads(case):
    """The last vector, tile or block of rows must not go over earlier ones again."""
    m, n = (
        (19, 21) if case == "fixed rows" else (te.var("m"), 21 if case == "rows" else te.var("n"))
    )
    x, u, w = te.placeholder((m, n)), te.placeholder((m, 5)), te.placeholder((5, n))
    a, b, c = random(19, 21), random(19, 5), random(5, 21)
    y, due = {
        "map": (x + 1, a + 1),
        "contraction": (x + topi_ext.gemm(u, w), a + b @ c),
    }.get(case, (topi.nn.softmax(x), _softmax(a)))
    ts.build(schedules.default([y]), [x, u, w, y])(both := ts.array(a), b, c, both)
    _assert_close(both.numpy(), due)


def test_strided_binds(ts_device):
    m, n = te.var("m"), te.var("n")
    x = te.placeholder((m, n))
    y = x * 2
    z = topi_ext.sum(y, 0)
    binds = {t: ts.decl_buffer(t.shape, strides=[te.var("s") for _ in t.shape]) for t in (x, y, z)}
    function = ts.build(schedules.default([z], ts_device), [x, y, z], binds=binds)
    for shape in SIZES:
        a = random(*shape)
        expected = [a * 2, 2 * a.sum(0)]
        for pair in zip(call(function, ts_device, a, outputs=expected), expected, strict=True):
            _assert_close(*pair)


def test_a_shape_that_is_read_from_an_input():
    x, count = te.placeholder((9,)), te.placeholder((1,), "int32")
    sums = te.compute((count[0],), lambda i: _sum(0, 2, lambda k: x[i + k]))
    y = te.compute((), lambda: _sum(0, count[0], lambda i: sums[i]))
    function, a = ts.build(schedules.default([y]), [x, count, y]), random(9)
    due = a[:4].sum() + a[1:5].sum()
    _assert_close(call(function, "cpu", a, np.int32([4]), outputs=[due]), [due])
    with pytest.raises(ts.ScheduleError, match="a shape reads"):
        ts.lower(schedules.default([y], "opencl"), [x, count, y])
