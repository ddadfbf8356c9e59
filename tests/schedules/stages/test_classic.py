"""The things that people did with classic TE schedules."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import tirx

import tvmsched as ts
from tests.operators import call, check, matmul, random, spread
from topi_ext import serial
from tvmsched import te


def _nodes(lowered, kind):
    found = []
    tvm_ffi.structural_walk(lowered.body, (kind, found.append))
    return found


def _chain(n=48):
    a = te.placeholder((n,), name="A")
    b = te.compute((n,), lambda i: a[i] + 1, "B")
    c = te.compute((n,), lambda i: b[i] * 2, "C")
    return a, b, c, te.create_schedule(c.op)


@pytest.fixture
def gpu(ts_device):
    if ts_device.kind == "cpu":
        pytest.skip("binds GPU threads")
    return ts_device


def shared_memory_gemm(m, n, k):
    a, b, c = matmul(m, n, k)
    s = te.create_schedule(c.op)
    shared = [s.cache_read(x, "shared", [c]) for x in (a, b)]
    local = [s.cache_read(x, "local", [c]) for x in shared]
    sums = s.cache_write(c, "local")
    parts = []
    for axis, tag in zip(c.op.axis, "yx", strict=True):
        block, rest = s[c].split(axis, factor=32)
        virtual, rest = s[c].split(rest, nparts=2)
        thread, rest = s[c].split(rest, nparts=8)
        s[c].bind(block, te.thread_axis(f"blockIdx.{tag}"))
        s[c].bind(virtual, te.thread_axis((0, 2), "vthread", name=f"v{tag}"))
        s[c].bind(thread, te.thread_axis((0, 8), f"threadIdx.{tag}"))
        parts.append((block, virtual, thread, rest))
    s[c].reorder(*(loop for pair in zip(*parts, strict=True) for loop in pair))
    s[sums].compute_at(s[c], parts[1][2])
    outer, inner = s[sums].split(s[sums].op.reduce_axis[0], factor=8)
    s[sums].reorder(outer, inner, *s[sums].op.axis)
    s[sums].unroll(inner)
    for copy in local:
        s[copy].compute_at(s[sums], inner)
    for copy in shared:
        s[copy].compute_at(s[sums], outer)
        rest, lane = s[copy].split(s[copy].fuse(*s[copy].op.axis), factor=4)
        y, x = s[copy].split(rest, nparts=8)
        s[copy].bind(y, te.thread_axis("threadIdx.y"))
        s[copy].bind(x, te.thread_axis("threadIdx.x"))
        s[copy].vectorize(lane)
    return s, [a, b, c]


@pytest.mark.parametrize("sizes", [(64, 96, 32), (45, 70, 19), "symbolic"])
def test_gemm_with_shared_memory_and_virtual_threads(sizes, gpu):
    m, n, k = (33, 5, 10) if sizes == "symbolic" else sizes
    s, args = shared_memory_gemm(*(map(te.var, "mnk") if sizes == "symbolic" else sizes))
    a, b = random(m, k), random(k, n)
    source = check(s, args, gpu, [a, b], a @ b).get_source()
    assert ("__local" if gpu.kind == "opencl" else "__shared__") in source


def test_threads_reduce_together(gpu):
    m, n = te.var("m"), te.var("n")
    a, k = te.placeholder((m, n), name="A"), te.reduce_axis((0, n), "k")
    b = te.compute((m,), lambda i: te.sum(a[i, k], axis=k), "B")
    s = te.create_schedule(b.op)
    partial = s.rfactor(b, s[b].split(k, factor=12)[1])
    block, row = s[b].split(s[b].op.axis[0], factor=4)
    x = te.thread_axis("threadIdx.x")
    s[b].bind(block, te.thread_axis("blockIdx.x"))
    s[b].bind(row, te.thread_axis("threadIdx.y"))
    s[b].bind(s[b].op.reduce_axis[0], x)
    s[partial].compute_at(s[b], s[b].op.reduce_axis[0])
    s[b].set_store_predicate(x.var.equal(0))
    values = random(10, 101)
    check(s, [a, b], gpu, [values], values.sum(1))


def test_scalars_symbolic_sizes_and_several_kernels(ts_device):
    n, scale, shift = te.var("n"), te.var("scale", "float32"), te.var("shift")
    a = te.placeholder((n + 1,), name="A")
    b = te.compute((n + 1,), lambda i: a[i] * scale + shift, "B")
    c = te.compute((n,), lambda i: b[i + 1] - b[i] + b[0], "C")
    s = te.create_schedule(c.op)
    for stage in (s[b], s[c]):
        spread(stage) if ts_device.kind != "cpu" else stage.parallel(stage.op.axis[0])
    function = ts.build(s, [a, scale, shift, c], ts_device)
    for size in (1, 2, 33, 1001):
        x = random(size)
        expected = np.diff(x * 0.5) + x[0] * 0.5 + 3
        (result,) = call(function, ts_device, x, 0.5, 3, outputs=[expected])
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_tuple_reduction(ts_device):
    a, k = te.placeholder((5, 37), name="A"), te.reduce_axis((0, 37), "k")
    best = te.comm_reducer(
        lambda x, y: tuple(tirx.Select(x[1] >= y[1], p, q) for p, q in zip(x, y, strict=True)),
        lambda index, value: (tirx.const(-1, index), te.min_value(value)),
    )
    where, most = te.compute((5,), lambda i: best((k.var, a[i, k]), axis=k), "best")
    s = te.create_schedule(where.op)
    partial, _ = s.rfactor(where, s[where].split(k, factor=4)[1])
    s[partial].compute_at(s[where], s[where].op.reduce_axis[0])
    if ts_device.kind != "cpu":
        s[where].bind(s[where].op.reduce_axis[0], te.thread_axis("threadIdx.x"))
    x = random(5, 37)
    check(s, [a, where, most], ts_device, [x], [x.argmax(1).astype("int32"), x.max(1)])


def test_special_values_and_long_constants(ts_device):
    a = te.placeholder((4,), "float64", "A")
    third = te.const(1 / 3, "float64")
    b = te.compute((4,), lambda i: te.max(a[i], third) + tirx.Sub(a[i], a[i]), "B")
    s = te.create_schedule(b.op)
    spread(s[b]) if ts_device.kind != "cpu" else s[b].vectorize(b.op.axis[0])
    x = np.array([np.nan, np.inf, 0, 2])
    (result,) = call(ts.build(s, [a, b], ts_device), ts_device, x, outputs=[x])
    np.testing.assert_array_equal(result, [np.nan, np.nan, 1 / 3, 2])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tiny_and_huge_constants(dtype, ts_device):
    a, x = te.placeholder((4,), dtype, "A"), np.array([0, 1, -3, 1e-9], dtype)
    b = te.compute((4,), lambda i: a[i] * te.const(1e25 / 7, dtype), "B")
    c = te.compute((4,), lambda i: te.max(a[i], te.const(1e-20, dtype)), "C")
    s = te.create_schedule([b.op, c.op])
    for stage in (s[b], s[c]) if ts_device.kind != "cpu" else ():
        spread(stage)
    results = call(ts.build(s, [a, b, c], ts_device), ts_device, x, outputs=[x, x])
    np.testing.assert_array_equal(results, [x * (1e25 / 7), np.maximum(x, 1e-20)])


@pytest.mark.parametrize("is_argument", [True, False])
def test_partitioning_leaves_no_test(is_argument):
    a, b, c, s = _chain()
    s[b].split(b.op.axis[0], factor=10)
    s[b].compute_at(s[c], s[c].split(c.op.axis[0], 32)[0])
    args = [a, b, c] if is_argument else [a, c]
    assert _nodes(ts.lower(s, args), tirx.IfThenElse)
    with ts.build_config(partition_const_loop=True):
        lowered = ts.lower(s, args, name="twice", simple_mode=False)
    assert not _nodes(lowered, tirx.IfThenElse)
    assert "if " not in str(lowered)
    x = random(48)
    check(lowered, None, "llvm", [x], [x + 1, (x + 1) * 2][-len(args) + 1 :])


def test_lower_prints_the_loops_and_only_the_region_needed():
    a, b, c, s = _chain(64)
    outer, inner = s[c].split(c.op.axis[0], factor=8)
    s[b].compute_at(s[c], outer)
    s[c].parallel(outer)
    s[c].vectorize(inner)
    lowered = ts.lower(s, [a, c], "scale")
    assert all(word in str(lowered) for word in ("def scale", "parallel", "vectorized"))
    assert [int(x.buffer.shape[0]) for x in _nodes(lowered, tirx.AllocBuffer)] == [8]
    s[b].compute_inline()
    assert not _nodes(ts.lower(s, [a, c]), tirx.AllocBuffer)
    s[b].compute_root()
    assert [int(x.buffer.shape[0]) for x in _nodes(ts.lower(s, [a, c]), tirx.AllocBuffer)] == [64]


def test_calls_in_an_order_that_classic_te_refused():
    a, b, c = matmul(13, 11, 9)
    s = te.create_schedule(c.op)
    outer, _ = s[c].split(c.op.reduce_axis[0], 4)
    early = s.cache_read(a, "local", [c])
    s[early].compute_at(s[c], outer)
    sums = s.cache_write(c, "local")
    s[sums].compute_at(s[c], c.op.axis[0])
    s[s.cache_read(b, "local", [c])].compute_at(s[sums], outer)
    s[c].tile(*c.op.axis, 4, 3)
    x, y = random(13, 9), random(9, 11)
    check(s, [a, b, c], "llvm", [x, y], x @ y)


def test_binds_fix_a_size_and_give_strides():
    n = te.var("n")
    a = te.placeholder((2, n), name="A")
    b = te.compute((n,), lambda i: a[0, i] - a[1, i], "B")
    buffer = ts.decl_buffer((2, 5), a.dtype, "fixed", strides=[te.var("pitch"), 1])
    x = random(2, 5)
    function = check(te.create_schedule(b.op), [a, b], "llvm", [x], x[0] - x[1], binds={a: buffer})
    with pytest.raises(ts.InputError, match="A has shape"):
        call(function, "cpu", random(2, 6), outputs=[random(6)])


def test_lowering_passes_run_in_phase_order_and_may_rewrite():
    a, _, c, s = _chain()
    order = []

    def flip(x):
        return tirx.BufferStore(x.buffer, -x.value, x.indices) if x.buffer.name == "C" else x

    def negate(body):
        order.append("negate")
        return tvm_ffi.structural_map(body, (tirx.BufferStore, flip))

    passes = [
        (2, negate),
        (0, lambda body: order.append("first") or body),
        (1, tvm.tirx.transform.RemoveNoOp()),
    ]
    x = random(48)
    with ts.build_config(add_lower_pass=passes):
        check(s, [a, c], "llvm", [x], -2 * (x + 1))
    check(s, [a, c], "llvm", [x], 2 * (x + 1))
    assert order == ["first", "negate"]


def _thread(tag="threadIdx.x"):
    return te.thread_axis(tag)


MISTAKES = {
    "C: split: the factor": lambda s, a, c: s[c].split(c.op.axis[0], 0),
    "C: split: give one": lambda s, a, c: s[c].split(c.op.axis[0], 2, 2),
    "C: split: i has been split": lambda s, a, c: [s[c].split(c.op.axis[0], 2) for _ in "12"],
    "C: split: expected a loop": lambda s, a, c: s[c].split(0, 2),
    "C: fuse: .* not neighbours": lambda s, a, c: s[c].fuse(c.op.axis[0], c.op.reduce_axis[0]),
    "C: fuse: .* mix": lambda s, a, c: s[c].fuse(c.op.axis[1], c.op.reduce_axis[0]),
    "C: reorder: .* twice": lambda s, a, c: s[c].reorder(c.op.axis[0], c.op.axis[0]),
    "C: parallel: k is a reduction": lambda s, a, c: s[c].parallel(c.op.reduce_axis[0]),
    "C: vectorize: k is a reduction": lambda s, a, c: s[c].vectorize(c.op.reduce_axis[0]),
    "C: vectorize: i has no constant": lambda s, a, c: s[c].vectorize(c.op.axis[0]),
    "C: bind: another": lambda s, a, c: [s[c].bind(x, _thread()) for x in c.op.axis],
    "C: bind: 'warp'": lambda s, a, c: s[c].bind(c.op.axis[0], _thread("warp")),
    "C: compute_inline: it is an output": lambda s, a, c: s[c].compute_inline(),
    "C: rfactor: j is not": lambda s, a, c: s.rfactor(c, c.op.axis[1]),
    "C: set_scope": lambda s, a, c: s[c].set_scope("texture"),
    "C: cache_read: it doesn't read": lambda s, a, c: s.cache_read(c, "local", [c]),
    "A: unroll: it is a placeholder": lambda s, a, c: s[a].unroll(c.op.axis[0]),
    "C.local: compute_inline: a reduction": lambda s, a, c: s[
        s.cache_write(c, "local")
    ].compute_inline(),
    "A.local: compute_at: stage C: z is not": lambda s, a, c: s[
        s.cache_read(a, "local", [c])
    ].compute_at(s[c], te.reduce_axis((0, 2), "z")),
    "A.local: compute_at: stage C.local reads it outside": lambda s, a, c: s[
        s.cache_read(a, "local", [s.cache_write(c, "local")])
    ].compute_at(s[c], c.op.axis[0]),
    "not part of this schedule": lambda s, a, c: s[te.placeholder((1,))],
    "binds GPU threads": lambda s, a, c: s[c].bind(c.op.axis[1], _thread()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_the_stage_and_the_call(message):
    def attempt():
        a, b, c = matmul(te.var("m"), 8, 8)
        s = te.create_schedule(c.op)
        MISTAKES[message](s, a, c)
        ts.build(s, [a, b, c], "llvm")

    with pytest.raises(ts.ScheduleError, match=message):
        attempt()


def test_mistakes_in_the_arguments():
    a, b, c, s = _chain()
    scale = te.var("scale", "float32")
    scaled = te.compute((48,), lambda i: a[i] * scale, "S")
    for schedule, args, message in (
        (s, [c], "input A is missing"),
        (s, [a], "output C is missing"),
        (s, [a, a, c], "A is in the arguments twice"),
        (s, [a, scaled, c], "S is not computed"),
        (s, [a, 3, c], "must be a tensor"),
        (te.create_schedule(scaled.op), [a, scaled], "variable scale is missing"),
    ):
        with pytest.raises(ts.ScheduleError, match=message):
            ts.lower(schedule, args)
    with pytest.raises(ts.ScheduleError, match=r"stage B .* must bind"):
        ts.build(s, [a, c], "cuda")
    half = te.compute((24,), lambda i: b[2 * i], "half")
    s = te.create_schedule(half.op)
    s[b].compute_at(s[half], half.op.axis[0])
    with pytest.raises(ts.ScheduleError, match="B: compute_at: it is an argument"):
        ts.lower(s, [a, b, half])


@pytest.mark.parametrize("width", [10, 12])
def test_vectors_in_rows_that_may_not_be_aligned(width, ts_device):
    """CUDA faults on a `float4` that starts at 40 bytes, as the second row of 10 would."""
    a = te.placeholder((8, width), name="A")
    b = te.compute((8, width), lambda i, j: a[i, j] + 1, "B")
    s = te.create_schedule(b.op)
    s[b].vectorize(s[b].split(b.op.axis[1], 4)[1])
    if ts_device.kind != "cpu":
        s[b].bind(b.op.axis[0], te.thread_axis("threadIdx.x"))
    function = check(s, [a, b], ts_device, [x := random(8, width)], x + 1)
    if ts_device.kind == "cuda":
        assert ("(float4*)(B" in function.get_source()) == (width == 12)


def test_the_outputs_of_an_extern_may_differ_in_shape():
    def write(x, total, squares):
        with serial.each(1):
            total[0] = x[0, 0]
            with serial.each(40) as i, serial.each(50) as j:
                squares[i, j] = x[i, j] * x[i, j]

    a = te.placeholder((40, 50), name="A")
    first, squares = serial.by_loops(write, [a], [((1,), "float32"), ((40, 50), "float32")])
    b = te.compute((40, 50), lambda i, j: squares[i, j] + first[0], "B")
    check(te.create_schedule(b.op), [a, b], "cpu", [x := random(40, 50)], x * x + x[0, 0])
