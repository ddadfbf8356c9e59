"""Built operators on bfloat16, on types that are refused, and on integers that can't be divided."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from tvm import tirx

import schedules
import topi_ext
import tvmsched as ts
from tvmsched import te


@pytest.fixture(params=["default", "by hand"])
def build(request, ts_device):
    """Builds the last of some tensors, and returns a function from the inputs to it."""

    def build(*args):
        out = args[-1]
        if request.param == "default":
            s = schedules.default([out], ts_device)
        else:
            s = te.create_schedule(out.op)
            for stage in (x for x in s.stages if isinstance(x.op, te.ComputeOp)):
                outer, inner = stage.split(stage.op.axis[-1], factor=4)
                stage.reorder(*stage.op.axis[:-1], outer, *stage.op.reduce_axis, inner)
                stage.vectorize(inner)
                if ts_device.kind != "cpu":
                    stage.bind(outer, te.thread_axis("blockIdx.x"))
        function = ts.build(s, args, ts_device)

        def call(*inputs, shape=None):
            result = np.empty(shape or inputs[0].shape, str(out.dtype.dtype))
            function(*inputs, result)
            return result

        return call

    return build


def _assert_same(result, expected):
    assert result.dtype == expected.dtype
    np.testing.assert_array_equal(result.astype("float32"), expected.astype("float32"))


@np.errstate(all="ignore")
def test_every_bfloat16_is_computed_in_float32_and_rounded_to_even(build):
    x = np.arange(1 << 16, dtype=np.uint16).view(bfloat16)
    y = np.random.default_rng(0).permutation(x)
    a, b = (te.placeholder(x.shape, "bfloat16") for _ in "ab")
    three = tirx.const(3, "bfloat16")
    c = te.compute(a.shape, lambda i: te.max(a[i] * three + b[i], b[i]))
    wide = np.maximum(x.astype("float32") * 3 + y.astype("float32"), y.astype("float32"))
    _assert_same(build(a, b, c)(x, y), wide.astype(bfloat16))


@np.errstate(all="ignore")
def test_a_cast_to_bfloat16_rounds(build):
    bits = [0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF, 0x00008001]
    x = np.array(bits, np.uint32).view(np.float32)
    a = te.placeholder((te.var("n"),))
    b = te.compute(a.shape, lambda i: a[i].astype("bfloat16").astype("float32"))
    _assert_same(build(a, b)(x), x.astype(bfloat16).astype(np.float32))


def test_a_long_sum_of_bfloat16_is_rounded_once(build):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(0, 4, shape).astype(bfloat16) for shape in ((9, 700), (700, 18)))
    a, b = (te.placeholder(each.shape, "bfloat16") for each in (x, y))
    k = te.reduce_axis((0, 700))
    c = te.compute((9, 18), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))
    expected = (x.astype("float32") @ y.astype("float32")).astype(bfloat16)
    _assert_same(build(a, b, c)(x, y, shape=(9, 18)), expected)


def test_functions_and_maxima_of_bfloat16(build):
    x = np.random.default_rng(0).normal(size=(6, 300)).astype(bfloat16)
    x[1], x[2, 7] = -np.inf, np.nan
    a, k = te.placeholder(x.shape, "bfloat16"), te.reduce_axis((0, 300))
    top = te.compute((6,), lambda i: te.max(a[i, k], axis=k))
    b = te.compute((6,), lambda i: te.tanh(te.exp(top[i]) / top[i]) + top[i])
    wide = x.astype("float32").max(1)
    expected = (np.tanh(np.exp(wide) / wide) + wide).astype(bfloat16)
    _assert_same(build(a, b)(x, shape=(6,)), expected)


def test_bfloat16_in_loops_written_by_hand_and_in_a_library(tmp_path):
    a, i = te.placeholder((5,), "bfloat16"), tirx.Var("i", "int32")

    def loop(ins, outs):
        half = tirx.BufferLoad(ins[0], [i]) * tirx.const(0.5, "bfloat16")
        return tirx.For(i, 0, 5, tirx.ForKind.SERIAL, tirx.BufferStore(outs[0], half, [i]))

    b = topi_ext.add(te.extern((5,), [topi_ext.add(a, a)], loop, dtype="bfloat16"), a)
    ts.build(schedules.default([b]), [a, b]).export_library(tmp_path / "f.tvml")
    x, result = np.arange(5).astype(bfloat16), ts.empty(5, "bfloat16")
    ts.load_module(tmp_path / "f.tvml")(ts.array(x), result)
    _assert_same(result.numpy(), x + x)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float4_e2m1fn", "int4", "uint24", "int128"])
@pytest.mark.parametrize("schedule", [schedules.default, te.create_schedule])
def test_other_types_are_refused_by_name(schedule, dtype):
    a, odd = te.placeholder((4,)), te.placeholder((4,), dtype, name="odd")
    copy = te.compute((4,), lambda i: odd[i])
    through = te.compute((4,), lambda i: a[i].astype(dtype).astype("float32"), name="through")
    for args in ([odd, copy], [a, through]):
        with pytest.raises(ts.ScheduleError, match=f"(odd|through) has the type {dtype},"):
            ts.build(schedule(args[1:]), args)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint32"])
@np.errstate(all="ignore")
def test_no_integer_division_traps(build, dtype):
    edges = np.array([np.iinfo(dtype).min, -7, -2, -1, 0, 1, 2, 7]).astype(dtype)
    x, y = (each.ravel() for each in np.meshgrid(*[[*edges, np.iinfo(dtype).max]] * 2))
    x, y = x.astype(dtype), y.astype(dtype)
    a, b = (te.placeholder(x.shape, dtype) for _ in "ab")
    ways = tirx.floordiv, tirx.floormod, tirx.truncdiv, tirx.truncmod

    def element(way, i):
        value = ways[0](a[i], b[i])
        for number, divide in enumerate(ways[1:], 1):
            value = tirx.Select(way == number, divide(a[i], b[i]), value)
        return value

    c = te.compute((4, x.size), element)
    expected = [x // y, x % y, (x - np.fmod(x, y)) // y, np.fmod(x, y)]
    np.testing.assert_array_equal(build(a, b, c)(x, y, shape=(4, x.size)), expected)


@np.errstate(all="ignore")
def test_nor_does_one_by_a_scalar_an_index_or_minus_one(build):
    x, at = np.array([np.iinfo("int64").min, -7, 0, 7, 100]), np.arange(5)
    a, k = te.placeholder((te.var("n"),), "int64"), te.var("k", "int64")
    b = te.compute(a.shape, lambda i: (a[i] // k) ^ (a[i] % i) ^ (9 // i) ^ (i // k) ^ (a[i] // -1))
    function = build(a, k, b)
    for by in (0, -1, 3):
        expected = (x // by) ^ (x % at) ^ (9 // at) ^ (at // by) ^ (x // -1)
        np.testing.assert_array_equal(function(x, by), expected)


def test_nor_does_a_length_that_is_divided_by_zero(build):
    a, k = te.placeholder((te.var("n"),)), te.var("k")
    part, r = te.compute((a.shape[0] // k,), lambda i: a[i]), te.reduce_axis((0, a.shape[0] // k))
    b = te.compute((4,), lambda _: te.sum(part[r], axis=r))
    function, x = build(a, k, b), np.arange(6, dtype=np.float32)
    assert [function(x, by, shape=(4,))[0] for by in (0, 2)] == [0, 3]


def test_a_shape_that_is_divided_by_zero_is_an_error(build):
    a, k = te.placeholder((te.var("n"),)), te.var("k")
    part = te.compute((a.shape[0] // k,), lambda i: a[i] + 1)
    function = build(a, k, te.compute(part.shape, lambda i: part[i] * part[0]))
    x = np.arange(6, dtype=np.float32)
    np.testing.assert_array_equal(function(x, 2, shape=(3,)), x[:3] + 1)
    with pytest.raises(ts.InputError, match="divides by zero"):
        function(x, 0, shape=(3,))


def test_division_by_a_constant_is_left_as_it_is():
    a = te.placeholder((8, 6), "int32")
    b = te.compute(a.shape, lambda i, j: a[i, j] // 3)
    s = te.create_schedule(b.op)
    s[b].fuse(*b.op.axis)
    assert "T.min" not in str(ts.lower(s, [a, b]))
